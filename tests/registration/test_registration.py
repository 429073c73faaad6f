import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image as PillowImage

import lesionfield as lf
from lesionfield import phantoms
from lesionfield.registration import (
    RegistrationImage,
    align_b_images,
    align_pet,
    match_globally,
    match_locally,
    transform_points,
)
from lesionfield.reports.alignment import render_alignment_png


@pytest.fixture(scope="module")
def lung():
    return phantoms.simulate_lung_pet_ct(size="small")


def displace_pet(scan, transform):
    return replace(scan, pet=replace(scan.pet, grid=scan.pet.grid.moved(transform)))


def compute_residual_mm(scan, aligned, point):
    """Return the offset from `point` of the PET voxel that belongs there, after registration."""
    return aligned.pet.grid.to_patient(scan.pet.grid.to_index(point)) - point


@pytest.mark.parametrize("seed", range(2))
def test_align_pet_recovers_large_displacement_within_2_mm(lung, seed):
    rng = np.random.default_rng(seed)
    transform = phantoms.make_rigid_transform(rng.uniform(-900, 900, 3), rng.uniform(-6, 6, 3))
    aligned = align_pet(align_pet(displace_pet(lung.scan, transform), None), lung.click)
    assert np.linalg.norm(compute_residual_mm(lung.scan, aligned, lung.click)) < 2
    assert [flag.code for flag in aligned.flags] == ["registered"]
    assert transform_points(aligned.pet_motion @ transform, np.array(lung.click)) == pytest.approx(
        lung.click, abs=2
    )
    assert aligned.pet.voxels is lung.scan.pet.voxels


def test_align_pet_refines_around_lesion(lung):
    """The tumour's lung lies 9 mm lower on the PET than the rest of the body does."""
    lower = phantoms.simulate_lung_pet_ct(
        size="small", pet_motion=phantoms.make_rigid_transform((0, 0, -9))
    ).scan.pet
    pet = np.where(lower.grid.distances_mm(lung.click) < 85, lower.array, lung.scan.pet.array)
    scan = replace(lung.scan, pet=lf.Volume(lower.grid, pet))
    assert compute_residual_mm(scan, align_pet(scan, lung.click), lung.click) == pytest.approx(
        (0, 0, 9), abs=2
    )


def test_align_pet_rejects_unrelated_pet(lung):
    noise = lf.Volume(lung.scan.pet.grid, np.random.default_rng(0).random(lung.scan.pet.grid.shape))
    with pytest.raises(lf.Refusal, match="could not be aligned") as error:
        align_pet(replace(lung.scan, pet=noise), None)
    assert error.value.code == "not-aligned"


def test_align_pet_requires_both_images(lung):
    with pytest.raises(lf.Refusal) as error:
        align_pet(replace(lung.scan, ct=None), None)
    assert error.value.code == "register-needs-both"


def test_align_pet_rejects_longitudinally_uniform_images(lung):
    ct, pet = (
        lf.Volume(
            image.grid, np.repeat(image.array[[image.grid.nearest(lung.click)[0]]], len(image.array), 0)
        )
        for image in (lung.scan.ct, lung.scan.pet)
    )
    with pytest.raises(lf.Refusal, match="too little of the body"):
        align_pet(replace(lung.scan, ct=ct, pet=pet), None)


@pytest.mark.parametrize("case", ["STS_019", "STS_023", "STS_051"])
def test_align_pet_rejects_ambiguous_cropped_limb(shared, case):
    directory = shared / "data/cases/sarcoma" / case
    with pytest.raises(lf.Refusal) as error:
        lf.read(pet=directory / "pet.nii.gz", ct=directory / "ct.nii.gz", register=True)
    assert error.value.code == "alignment-not-fixed"


def test_real_whole_body_pet_registers_to_partial_ct(shared):
    scan, click = lf.read(shared / "data/scans/pet-ct/dicom"), (58.6, 16.4, -773.4)
    transforms = np.eye(4), phantoms.make_rigid_transform((120, -80, 400), (2, -3, 4))
    undisplaced_error, displaced_error = (
        compute_residual_mm(scan, align_pet(displace_pet(scan, transform), click), click)
        for transform in transforms
    )
    assert np.linalg.norm(displaced_error - undisplaced_error) < 2
    assert np.linalg.norm(displaced_error) < 3  # from the scanner's own alignment, which is not exact either


def test_local_match_tracks_liver_displaced_by_respiration():
    before = phantoms.simulate_liver_dwi(0, b_values=(150,))
    transform = phantoms.make_rigid_transform((15, -20, 12), (6, -5, 6), (0, 0, -140))
    after = phantoms.simulate_liver_dwi(1, b_values=(150,), inhaled_mm=12, motion=transform)
    fixed, moving = (
        RegistrationImage(before.scan.primary_image()),
        RegistrationImage(after.scan.primary_image()),
    )
    match = match_locally(fixed, moving, match_globally(fixed, moving), before.click, skip_mm=19)
    assert np.linalg.norm(transform_points(match.transform, np.array(before.click)) - after.click) < 3


def test_align_b_images_registers_to_highest_b_value():
    moving, still = (
        phantoms.simulate_liver_dwi(3, size="small", breathing_mm=mm, noise=5).scan.dwi for mm in (5, 0)
    )
    aligned = align_b_images(moving)
    assert aligned[-1] is moving[-1]
    for before, after, truth in zip(moving[:-1], aligned, still, strict=False):
        error_before, error_after = (
            (image.volume.array - truth.volume.array)[3:-3].std() for image in (before, after)
        )
        assert error_after < 0.6 * error_before


def test_alignment_figure_shows_misregistration(lung):
    good, bad = (
        np.asarray(PillowImage.open(io.BytesIO(render_alignment_png(scan, lung.click))), float)
        for scan in (lung.scan, displace_pet(lung.scan, phantoms.make_rigid_transform((25, 0, 0))))
    )
    middle = good.shape[0] // 4, good.shape[1] // 6
    assert good[middle].sum() > bad[middle].sum() + 100
