import numpy as np
import pytest

import lesionfield as lf
from lesionfield import phantoms
from lesionfield.imageops.antialiasing import sample_antialiased
from lesionfield.imageops.morphology import dilate_mask
from lesionfield.model import Grid, Modality, Scan, Volume
from lesionfield.segmentation.auto.inputs import CHANNEL_COUNT
from lesionfield.training.datasets import Datasets
from lesionfield.training.examples import ROW_CHANNEL_COUNT, sample_examples, write_examples
from lesionfield.training.producers import start_producers
from lesionfield.training.scenes.anatomy import build_host
from lesionfield.training.scenes.canvas import Canvas
from lesionfield.training.scenes.mixture import list_procedural_families, list_real_families
from lesionfield.training.scenes.real_lesion import RealLesion, sample_real_scene
from lesionfield.training.scenes.sampling import RandomSampler
from lesionfield.training.scenes.sarcoma import sample_sarcoma_scene
from lesionfield.training.scenes.scanner import Scanner
from lesionfield.training.scenes.tubes import rasterise_tubes

PROCEDURAL_FAMILIES = list_procedural_families(Modality.PET) | list_procedural_families(Modality.DWI)


@pytest.fixture
def canvas():
    return Canvas(RandomSampler(0), Grid.centred((0, 0, 0), (32,) * 3, (1,) * 3), np.full(3, 60.0))


def check_examples(sample_scene, scene_count=4):
    """Assert that inputs are bounded, targets are fractions, and prompts agree with the mask."""
    rng = RandomSampler(1)
    for _ in range(scene_count):
        scene = sample_scene(rng)
        rows = np.zeros((2, ROW_CHANNEL_COUNT, *np.floor_divide(scene.view.cube.shape, 2)), np.int16)
        write_examples(rng, scene, rows)
        cells, target = np.split((rows.astype(np.int32) << 16).view(np.float32), [CHANNEL_COUNT], axis=1)
        assert np.abs(cells).max() < 12
        assert 0 <= target.min() < target.max() < 1.01
        for example in sample_examples(rng, scene, 2):
            truth, guidance = scene.truth, example.guidance
            assert truth.array[truth.grid.nearest(guidance.click)] >= 0.5 * truth.array.max()
            for axis in guidance.closed_axes:
                assert guidance.box[0, axis] < guidance.click[axis] < guidance.box[1, axis]


def test_shapes_have_their_analytic_volumes(canvas):
    ellipsoid = canvas.compute_coverage(canvas.make_ellipsoid(np.zeros(3), np.array([10.0, 14, 20])))
    assert ellipsoid.sum() * canvas.voxel_mm**3 == pytest.approx(4 / 3 * np.pi * 10 * 14 * 20, rel=0.02)
    tube = rasterise_tubes(canvas, [(np.array([-15.0, 0, 0]), np.array([15.0, 0, 0]), 4, 4)])
    assert tube.sum() * canvas.voxel_mm**3 == pytest.approx(np.pi * 16 * 30 + 4 / 3 * np.pi * 64, rel=0.03)


def test_noise_has_unit_variance(canvas):
    assert canvas.sample_noise(1.5).std() == pytest.approx(1, abs=0.05)


def test_scanner_conserves_activity_and_applies_shift(canvas):
    phantom, shift_mm = (
        canvas.compute_coverage(canvas.sample_ellipsoid(np.zeros(3), 9)),
        np.array([4.0, -3, 0]),
    )
    image = Scanner.sample(canvas, 3.3, 4.1).acquire(phantom, 6.0, shift_mm)
    activity = image.array.sum() * image.grid.voxel_ml * 1000
    assert activity == pytest.approx(phantom.sum() * canvas.voxel_mm**3, 0.01)
    centroid = np.average(np.argwhere(image.array > 0), axis=0, weights=image.array[image.array > 0])
    assert image.grid.to_patient(centroid) == pytest.approx(shift_mm, abs=0.1)


@pytest.mark.parametrize("name", PROCEDURAL_FAMILIES)
def test_procedural_family_gives_valid_examples(name):
    check_examples(PROCEDURAL_FAMILIES[name][1])


def test_families_in_real_anatomy_give_valid_examples(shared):
    chest = build_host(lf.read(ct=shared / "data/training/chest-nlst-101287.nii.gz").ct, is_enhanced=False)
    lung_hu = chest.maps[..., 0][chest.maps[..., 1] > 0]
    assert 3000 < lung_hu.size * 0.008 < 7000  # mL at full inspiration
    assert np.median(lung_hu) < -750

    grid = Grid.centred((0, 0, 0), (46, 92, 92), (2, 1, 1))
    tumour = grid.distances_mm((0, 0, 0)) < 12
    ct = Volume(grid, np.where(tumour | (grid.offsets_mm((0, 0, 0))[1] > 25), 30.0, -850))
    crop = build_host(ct, is_enhanced=True, tumour_masks=(grid.distances_mm((0, 0, 0)) < 15, tumour))
    lesions = [RealLesion.extract(Scan(pet=Volume(grid, 1.0 + 5 * tumour), ct=ct), Volume(grid, tumour))]
    for _, sample_scene in list_real_families(
        Modality.PET, Datasets([chest], [], [crop], lesions, [], [])
    ).values():
        check_examples(sample_scene, scene_count=2)


def test_augmentation_leaves_source_lesion_unchanged():
    lung = phantoms.simulate_lung_pet_ct(size="small")
    lesion, rng = RealLesion.extract(lung.scan, lung.truth), RandomSampler(0)
    originals = {name: image.array.copy() for name, image in lesion.views[0].by_name.items()}
    scenes = [sample_sarcoma_scene(rng, [lesion]) for _ in range(40)]
    assert {tuple(scene.images.by_name) for scene in scenes} == {("pet", "ct"), ("pet",), ("ct",)}
    assert all(scene.images.pet is None or scene.images.pet.array.min() >= 0 for scene in scenes)
    assert all(
        np.array_equal(originals[name], image.array) for name, image in lesion.views[0].by_name.items()
    )


@pytest.mark.parametrize("is_oblique", [False, True])
def test_warped_mask_stays_aligned_with_warped_image(is_oblique):
    truth = phantoms.simulate_lung_pet_ct(size="small").truth
    if is_oblique:
        rotation = phantoms.make_rigid_transform((0, 0, 0), (20, 10, 30), (0, 0, 0))
        truth = Volume(truth.grid.moved(rotation).flipped([1]), truth.array)
    lesion = RealLesion.extract(Scan(ct=Volume(truth.grid, 1000.0 * truth.array - 1000)), truth)
    rng = RandomSampler(0)
    for _ in range(12):
        scene = sample_real_scene(rng, [lesion])
        bright = sample_antialiased(scene.images.ct, scene.view.cube, floor=-1e4, thick_slices=True) > -520
        target = sample_antialiased(scene.truth, scene.view.cube, thick_slices=True) > 0.5
        bright &= dilate_mask(target, 3)  # beyond the scan's edge there are mirror images
        assert 2 * (bright & target).sum() / (bright.sum() + target.sum()) > 0.9


@pytest.mark.parametrize("worker_count", [0, 1])
def test_seed_determines_examples(worker_count):
    def produce_first_chunk(seed):
        chunks = []
        with start_producers(PROCEDURAL_FAMILIES["DWI"][1], 24, seed, worker_count) as poll:
            poll(lambda rows, labels: chunks.append(np.array(rows)), True)
        return chunks[0]

    first = produce_first_chunk(3)
    assert np.array_equal(first, produce_first_chunk(3))
    assert not np.array_equal(first, produce_first_chunk(4))
