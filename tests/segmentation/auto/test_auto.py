import itertools
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import lesionfield as lf
from lesionfield import phantoms
from lesionfield.errors import Refusal
from lesionfield.imageops.filters import blur, downsample_mean
from lesionfield.model import BImage, Grid, Prompt, Scan, Volume
from lesionfield.model.flags import Flag
from lesionfield.segmentation import auto
from lesionfield.segmentation.auto import flags
from lesionfield.segmentation.auto.inputs import Guidance, Images
from lesionfield.segmentation.auto.network import WEIGHTS, load_network
from lesionfield.segmentation.auto.search import Search


@pytest.fixture(scope="module")
def lung():
    return phantoms.simulate_lung_pet_ct(size="small")


@pytest.fixture(scope="module")
def liver():
    return phantoms.simulate_liver_dwi(size="small")


def run_auto(scan, *at, **prompt):
    return auto.outline(scan, Prompt(at=at, **prompt), auto.Settings())


def make_sphere_pet(diameter_mm, centres=((0, 0, 0),), core=0.0):
    """Return a PET of spheres with cold cores of relative radius `core`, and their masks."""
    from scipy.ndimage import gaussian_filter

    voxel_mm = max(1.5, diameter_mm / 40)
    grid = Grid.centred((0, 0, 0), (100,) * 3, (voxel_mm,) * 3)
    depths = [2 * grid.distances_mm(centre) / diameter_mm for centre in centres]
    uptake = 1 + sum(8 * (depth < 1) - 8.5 * (depth < core) for depth in depths)
    image = gaussian_filter(uptake, 2.2 / voxel_mm) + np.random.default_rng(0).normal(0, 0.1, grid.shape)
    return Scan(pet=Volume(grid, image.astype(np.float32))), [depth < 1 for depth in depths]


def compute_dice(membership, grid, truth):
    mask = membership.sample(grid, fill=0.0) >= 0.5
    return 2 * (mask & truth).sum() / (mask.sum() + truth.sum())


def reorient(volume, order, flips):
    """Return the same image with its axes permuted and flipped."""
    grid, signs = volume.grid, np.where(np.isin(range(3), flips), -1, 1)
    origin = grid.to_patient((signs < 0) * (np.array(grid.shape) - 1))
    axes = (np.array(grid.axes) * signs[:, None])[order]
    moved = Grid.of(np.array(grid.shape)[order], np.array(grid.spacing_mm)[order], origin, axes)
    return Volume(moved, np.flip(volume.array, flips).transpose(order))


@pytest.mark.parametrize("images", [("pet", "ct"), ("pet",), ("ct",)])
@pytest.mark.parametrize("has_box", [False, True])
def test_lung_tumour_is_segmented_on_pet_ct_or_both(lung, images, has_box):
    scan = Scan(**{name: getattr(lung.scan, name) for name in images})
    result = run_auto(scan, lung.click, box=lung.box if has_box else None)
    assert compute_dice(result.membership, lung.truth.grid, lung.truth.array) > 0.88
    assert result.flags == ()


@pytest.mark.parametrize("b_images", [slice(None), slice(-1, None)])
@pytest.mark.parametrize("box", [None, "box", "slice_box"])
def test_liver_lesion_is_segmented_with_any_box(liver, box, b_images):
    scan = Scan(dwi=liver.scan.dwi[b_images])
    result = run_auto(scan, liver.click, box=box and getattr(liver.truths[0], box))
    assert compute_dice(result.membership, liver.truth.grid, liver.truth.array) > 0.85


@pytest.mark.parametrize(("diameter_mm", "core"), [(12, 0), (30, 0), (80, 0.6), (150, 0), (250, 0.6)])
def test_off_centre_click_segments_lesion_of_any_size(diameter_mm, core):
    scan, [truth] = make_sphere_pet(diameter_mm, core=core)
    assert compute_dice(run_auto(scan, (0.25 * diameter_mm, 0, 0)).membership, scan.grid, truth) > 0.82


@pytest.mark.parametrize("half_mm", [90, 1e9])
def test_oversized_box_is_ignored(half_mm):
    scan, [truth] = make_sphere_pet(16)
    result = run_auto(scan, (0, 0, 0), box=((-half_mm,) * 3, (half_mm,) * 3))
    assert compute_dice(result.membership, scan.grid, truth) > 0.85


def test_distant_click_does_not_segment_lesion():
    scan, [truth] = make_sphere_pet(24)
    lesion = lf.segment(scan, (36, 36, 36))
    assert not (lesion.mask.mask_on(scan.grid) & truth).any()
    assert Flag.NO_LESION() in lesion.flags


def test_5_mm_nodule_is_segmented_on_ct():
    grid = Grid.centred((0, 0, 0), (100, 140, 140), (1.0, 0.7, 0.7))
    fill = np.clip(0.5 + (2.5 - grid.distances_mm((0, 0, 0))), 0, 1)
    hu = -850 + 870 * fill + np.random.default_rng(0).normal(0, 20, grid.shape)
    assert compute_dice(run_auto(Scan(ct=Volume(grid, hu)), (0, 0, 0)).membership, grid, fill >= 0.5) > 0.75


def test_adjacent_lesion_is_excluded_unless_clicked():
    centres = (-17, 0, 0), (17, 0, 0)
    scan, (first, second) = make_sphere_pet(28, centres)
    draft = run_auto(scan, centres[0]).membership
    assert compute_dice(draft, scan.grid, first) > 0.88
    assert (
        compute_dice(
            auto.correct(scan, Prompt(at=centres), auto.Settings(), draft), scan.grid, first | second
        )
        > 0.8
    )


def test_network_excludes_outside_point():
    scan, [truth] = make_sphere_pet(80)
    draft = run_auto(scan, (0, 0, 0)).membership
    corrected_membership = auto.correct(
        scan, Prompt(at=((0, 0, 0),), not_at=((34, 0, 0),)), auto.Settings(), draft
    )
    original, corrected = (
        membership.sample(scan.grid, fill=0.0) >= 0.5 for membership in (draft, corrected_membership)
    )
    voxel = scan.grid.nearest((34, 0, 0))
    assert original[voxel]
    assert not corrected[voxel]
    assert (corrected & truth).sum() > 0.6 * truth.sum()


@pytest.mark.parametrize(
    ("order", "flips"),
    list(zip(itertools.permutations(range(3)), [(0,), (1, 2), (), (0, 1, 2), (2,), (1,)], strict=True)),
)
def test_result_is_invariant_to_axis_order(lung, order, flips):
    pet, ct = reorient(lung.scan.pet, list(order)[::-1], ()), reorient(lung.scan.ct, list(order), flips)
    original, reoriented = (
        run_auto(scan, lung.click).membership for scan in (lung.scan, Scan(pet=pet, ct=ct))
    )
    assert original.grid.matches(reoriented.grid)
    assert np.abs(original.array - reoriented.array).max() < 1e-3


def test_oblique_pet_is_resampled_to_ct(lung):
    pet = lung.scan.pet
    grid = Grid.centred(lung.click, (60,) * 3, (3.5,) * 3).moved(
        phantoms.make_rigid_transform((0, 0, 0), (20, 10, 30), lung.click)
    )
    scan = Scan(pet=Volume(grid, pet.sample(grid)), ct=lung.scan.ct)
    assert compute_dice(run_auto(scan, lung.click).membership, lung.truth.grid, lung.truth.array) > 0.88


@pytest.mark.parametrize("factor", [1, 1e-6, 4e4])
def test_result_is_invariant_to_uptake_scale(lung, factor):
    scaled = replace(lung.scan, pet=Volume(lung.scan.pet.grid, lung.scan.pet.array * factor))
    original, other = (run_auto(scan, lung.click).membership.array for scan in (lung.scan, scaled))
    assert np.abs(original - other).max() <= (0 if factor == 1 else 1e-3)


def test_nan_in_ct_is_refused_only_at_lesion(lung):
    def insert_nan(point):
        hu = lung.scan.ct.array.astype(np.float32)
        hu[lung.scan.grid.nearest(point)] = np.nan
        return replace(lung.scan, ct=Volume(lung.scan.grid, hu))

    far = run_auto(insert_nan(np.add(lung.click, (0, 70, 0))), lung.click)
    assert compute_dice(far.membership, lung.truth.grid, lung.truth.array) > 0.88
    with pytest.raises(Refusal, match="NaN"):
        run_auto(insert_nan(lung.click), lung.click)


@pytest.mark.parametrize(("slices", "min_dice"), [(slice(0, 51), 0.9), (slice(50, 51), 0.8)])
def test_truncated_lesion_is_segmented_to_scan_edge_and_flagged(slices, min_dice):
    scan, [truth] = make_sphere_pet(30)
    part = scan.pet.crop((slices, slice(None), slice(None)))
    lesion = lf.segment(Scan(pet=part), (0, 0, 0.75))
    assert compute_dice(lesion.membership, part.grid, truth[slices]) > min_dice
    assert Flag.SCAN_EDGE() in lesion.flags


def test_click_in_healthy_tissue_is_flagged(lung, liver):
    assert run_auto(lung.scan, phantoms.LUNG_NODULE.centre).flags == (Flag.NO_LESION(),)
    assert run_auto(liver.scan, liver.liver).flags


def test_each_uncertainty_measure_raises_its_flag(lung):
    search = Search(load_network(WEIGHTS / "pet_ct.onnx"), Images.list_views(lung.scan), 2)
    ensemble = search.segment(Guidance(np.array(lung.click)))
    membership = ensemble.mean.membership

    def make_prediction(values):
        return replace(ensemble.mean, membership=Volume(membership.grid, values))

    def get_codes(**changes):
        return [flag.code for flag in flags.compute_flags(replace(ensemble, **changes))]

    small = make_prediction(0.6 * (membership.grid.distances_mm(lung.click) < 5))
    assert get_codes(members=[*ensemble.members, small]) == ["unsteady"]
    assert get_codes(extent_dice=0.3) == ["unclear-extent"]
    assert get_codes(mean=make_prediction(0.5 * (membership.array > 0.5) + 0.1)) == ["unclear-edge"]


@pytest.mark.parametrize("thread_count", ["1", "2"])
def test_membership_is_independent_of_thread_count(lung, monkeypatch, thread_count):
    expected = run_auto(lung.scan, lung.click).membership.array
    monkeypatch.setenv("OMP_NUM_THREADS", thread_count)
    assert np.array_equal(run_auto(lung.scan, lung.click).membership.array, expected)


def test_other_reading_of_node_is_its_cluster():
    scan, nodes = make_sphere_pet(20, ((0, 0, 0), (21, 0, 0), (-6, 20, 0)))
    node, cluster = (run_auto(scan, (0, 0, 0), other_reading=other).membership for other in (False, True))
    assert compute_dice(node, scan.grid, nodes[0]) > 0.85
    assert compute_dice(cluster, scan.grid, np.any(nodes, axis=0)) > 0.8


def test_isolated_sphere_has_no_other_reading():
    with pytest.raises(Refusal) as refusal:
        run_auto(make_sphere_pet(30)[0], (0, 0, 0), other_reading=True)
    assert refusal.value.code == "no-other-reading"


def test_neighbour_click_separates_fused_lesions():
    centres = (-10, 0, 0), (10, 0, 0)
    scan, (first, second) = make_sphere_pet(24, centres)
    scan = Scan(pet=Volume(scan.grid, np.minimum(scan.pet.array, 9)))
    expected = first & (scan.grid.distances_mm(centres[0]) < scan.grid.distances_mm(centres[1]))
    single, joint = (
        auto.outline(scan, Prompt(at=centres[:1]), auto.Settings(), neighbours=others).membership
        for others in ((), centres[1:])
    )
    assert compute_dice(single, scan.grid, first | second) > 0.85
    assert compute_dice(joint, scan.grid, expected) > 0.8


@pytest.mark.parametrize("margin_mm", [0, 25])
def test_large_cavitating_mass_is_segmented_whole_from_tight_or_loose_box(margin_mm):
    grid = Grid.centred((0, 0, 0), (60, 90, 90), (3, 2, 2))
    truth, cavity = grid.distances_mm((0, 0, 0)) < 42, grid.distances_mm((5, -5, 0)) < 24
    hu = np.where(cavity, -950, np.where(truth, 35, -830)) + np.random.default_rng(0).normal(
        0, 15, grid.shape
    )
    box = ((-42 - margin_mm,) * 3, (42 + margin_mm,) * 3)
    membership = run_auto(Scan(ct=Volume(grid, hu)), (-30, 10, 0), box=box).membership
    assert compute_dice(membership, grid, truth) > 0.9
    assert np.mean(membership.sample(grid, fill=0.0)[cavity] >= 0.5) > 0.9


@pytest.mark.parametrize("radii_mm", [(2.6, 2.6, 2.6), (2.0, 2.2, 6.0)])
def test_punctate_dwi_lesion_has_plausible_volume(radii_mm):
    fine = Grid.centred((0, 0, 0), (120,) * 3, (0.5,) * 3)
    inside = (
        sum(
            (offset / radius) ** 2
            for offset, radius in zip(fine.offsets_mm((0.4, 0.3, 0.6)), radii_mm, strict=True)
        )
        < 1
    )
    signal = blur(downsample_mean(1 + 1.2 * inside, (4, 4, 4)), (0.4,) * 3)
    signal += np.random.default_rng(0).normal(0, 0.05, signal.shape)
    scan = Scan(dwi=(BImage(1000.0, Volume(fine.respaced(2), signal), "1000"),))
    result = run_auto(scan, (0.4, 0.3, 0.6)).membership.sample(fine, fill=0.0) >= 0.5
    assert 0.6 < result.sum() / inside.sum() < 1.6


def test_last_step_is_membership(lung):
    result = run_auto(lung.scan, lung.click)
    *passes, last = result.steps()
    assert passes[0].image.grid.centre == pytest.approx(lung.click)
    assert np.array_equal(last.image.array, result.membership.array)


def test_settings_are_checked(lung):
    assert (
        lung.truths[0].dice(lf.segment(lung.scan, lung.click, settings={"opinions": 7}).outline.mask) > 0.88
    )
    with pytest.raises(Refusal, match="opinions"):
        auto.Settings(opinions=8)


def test_weights_fit_size_limit_and_import_is_light():
    assert sum(file.stat().st_size for file in WEIGHTS.iterdir()) < 25e6
    code = "import sys, lesionfield.segmentation.auto; print({'torch', 'numba', 'scipy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_onnx_runtime_keeps_no_telemetry(tmp_path):
    """With its telemetry on, it writes a device ID and an upload queue under the home directory."""
    code = "from lesionfield.segmentation.auto.network import *; Network(WEIGHTS / 'dwi.onnx')"
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(("ORT_", "XDG_", "CI"))
    }
    subprocess.run([sys.executable, "-c", code], check=True, env=inherited | {"HOME": str(tmp_path)})
    assert not list(tmp_path.rglob("Microsoft"))


def test_model_without_metadata_reads_adc_map_as_synthetic_dwi(liver, tmp_path):
    """Earlier versions of `adapt` wrote such files."""
    onnx = pytest.importorskip("onnx")
    model = onnx.load(WEIGHTS / "dwi.onnx")
    del model.metadata_props[:]
    onnx.save(model, tmp_path / "dwi.onnx")
    scan = Scan(adc=Volume(liver.truth.grid, np.where(liver.truth.array, 0.6e-3, 1.2e-3)))
    result = auto.outline(scan, Prompt(at=(liver.click,)), auto.Settings(model=str(tmp_path)))
    assert result.steps()[0].image.array.max() == pytest.approx(np.exp(-0.6), abs=0.01)
    assert compute_dice(result.membership, liver.truth.grid, liver.truth.array) > 0.8


@pytest.mark.parametrize(("content", "code"), [(None, "model-missing"), (b"not a model", "model-unreadable")])
def test_missing_or_invalid_model_is_refused(lung, tmp_path, content, code):
    if content:
        (tmp_path / "pet_ct.onnx").write_bytes(content)
    with pytest.raises(Refusal) as refusal:
        auto.outline(lung.scan, Prompt(at=(lung.click,)), auto.Settings(model=str(tmp_path)))
    assert refusal.value.code == code


@pytest.mark.parametrize(
    ("name", "min_dice"),
    [("lung-gtv", 0.65), ("lung", 0.7), ("stroke", 0.8), ("nema", 0.9), ("prostate", 0.47)],
)
def test_real_scans_from_one_click(shared, name, min_dice):
    rows = lf.evaluate(shared / "data" / "cases" / name / "cases.csv", click_only=True, jobs=1)
    assert np.mean([row["dice"] for row in rows]) > min_dice


def test_other_reading_of_real_lung_mass_includes_adjoining_lobe(shared):
    directory = shared / "data" / "scans" / "lung-pet-ct"
    scan = lf.read(directory / "pet", ct=directory / "ct.nii.gz")
    part, whole = (lf.segment(scan, (-40, -26, -99), other_reading=other) for other in (False, True))
    assert part.measurements.volume_ml < 12
    assert 33 < whole.measurements.volume_ml < 70
