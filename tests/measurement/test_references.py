"""Placement of the reference spheres. Positions in real scans are model-labelled from their slices."""

from dataclasses import replace

import numpy as np
import pytest

import lesionfield as lf
from benchmarks.whole_bodies import read_pet
from lesionfield import phantoms
from lesionfield.measurement.references import place_references
from lesionfield.model import Uptake, Volume
from lesionfield.phantoms.anatomy import BLOOD, LIVER
from tests.support.bodies import crop_heights, hold_out_patient, make_scan
from tests.support.measuring import make_sphere_mask
from training.organs.bodies import read_landmarks


def get_distance_mm(sphere, position):
    return np.linalg.norm(np.subtract(sphere.centre_mm, position))


def get_axial_distance_mm(position, start, end):
    """Return the distance, within its axial plane, of `position` from the line through two points."""
    fraction = (position[2] - start[2]) / (end[2] - start[2])
    return np.linalg.norm(start + fraction * np.subtract(end, start) - position)


@pytest.fixture(scope="module")
def chest():
    return phantoms.simulate_lung_pet_ct(size="small").scan


@pytest.fixture
def pet(shared):
    return read_pet("pet-ct")


@pytest.mark.parametrize("has_ct", [True, False])
def test_spheres_have_phantom_uptake(chest, has_ct):
    references = place_references(chest if has_ct else replace(chest, ct=None))

    assert references.liver.suv_mean == pytest.approx(LIVER.suv, rel=0.04)
    assert references.blood_pool.suv_mean == pytest.approx(BLOOD.suv, rel=0.08)
    assert references.blood_pool.centre_mm[:2] == pytest.approx((23, 35), abs=4)
    assert not references.absent


def test_spheres_avoid_lesions_and_user_point_is_unchanged(chest):
    first = place_references(chest)
    spheres = (first.liver, first.blood_pool)
    lesions = [make_sphere_mask(chest.grid, sphere.centre_mm, 6).trimmed() for sphere in spheres]

    moved = place_references(chest, lesions)

    assert get_distance_mm(moved.liver, first.liver.centre_mm) >= 21
    assert get_distance_mm(moved.blood_pool, first.blood_pool.centre_mm) >= 11
    assert place_references(chest, lesions, liver=first.liver.centre_mm).liver == first.liver


def test_ct_that_shows_lung_overrules_pet(chest):
    lung = Volume(chest.ct.grid, np.full(chest.ct.grid.shape, -800))
    references = place_references(replace(chest, ct=lung))
    assert [cause.code for cause in references.absent.values()] == ["no-normal-liver", "no-aorta"]


def test_spheres_are_absent_without_suv(chest):
    references = place_references(replace(chest, uptake=Uptake()))
    assert (references.liver, references.absent["liver"].code) == (None, "no-suv")


@pytest.mark.parametrize("name", [name for name in read_landmarks() if name != "phantom"])
def test_both_spheres_are_placed_in_held_out_body(shared, name):
    landmarks = read_landmarks()[name]
    with hold_out_patient(name):
        references = place_references(make_scan(read_pet(name)))

    assert get_distance_mm(references.liver, landmarks["liver"]) < 35
    aorta = landmarks["aorta_top"], landmarks["aorta_bottom"]
    assert get_axial_distance_mm(references.blood_pool.centre_mm, *aorta) < 16


@pytest.mark.parametrize(("has_ct", "tolerance_mm"), [(True, 7), (False, 12)])
def test_spheres_in_real_chest(shared, has_ct, tolerance_mm):
    directory = shared / "data/scans/lung-pet-ct"
    references = place_references(lf.read(directory / "pet", ct=directory / "ct.nii.gz" if has_ct else None))

    assert get_distance_mm(references.liver, (-90, -35, -262)) < 20
    assert references.blood_pool.centre_mm[:2] == pytest.approx((37, 14), abs=tolerance_mm)


@pytest.mark.parametrize(("scale", "degrees"), [(1, 0), (0.7, 10), (1.8, -10), (4, 0)])
def test_spheres_follow_rotated_and_rescaled_body(pet, scale, degrees):
    transform = phantoms.make_rigid_transform((20, -15, 7), (0, 0, degrees), (0, 0, -380))

    references = place_references(make_scan(Volume(pet.grid.moved(transform), scale * pet.array)))

    spheres = references.liver, references.blood_pool
    liver_mm, blood_mm = (np.linalg.solve(transform, (*sphere.centre_mm, 1))[:3] for sphere in spheres)
    assert np.linalg.norm(liver_mm - (-65, 12, -375)) < 20  # the centre of the right lobe in both projections
    assert get_axial_distance_mm(blood_mm, (55, 38, -245), (46, 48, -290)) < 12
    assert [sphere.suv_mean / scale for sphere in spheres] == pytest.approx((1.9, 1.7), rel=0.15)


@pytest.mark.parametrize("factor", [0.2, 1.4, 4])
def test_liver_sphere_avoids_cyst_or_metastasis(pet, factor):
    usual = place_references(make_scan(pet)).liver
    gain = np.where(pet.grid.distances_mm(usual.centre_mm) < 22, np.float32(factor), 1)

    liver = place_references(make_scan(Volume(pet.grid, pet.array * gain))).liver

    assert get_distance_mm(liver, usual.centre_mm) >= 22 + 15
    assert liver.suv_mean == pytest.approx(usual.suv_mean, rel=0.15)


@pytest.mark.parametrize("view", ["legs", "chest", "mirrored"])
def test_spheres_are_absent_without_liver(pet, view):
    if view == "mirrored":
        part = Volume(pet.grid, pet.array[..., ::-1])
    else:
        part = crop_heights(pet, *{"legs": (-881, -460), "chest": (-305, 0)}[view])

    references = place_references(make_scan(part))

    assert (references.liver, references.blood_pool, len(references.absent)) == (None, None, 2)
