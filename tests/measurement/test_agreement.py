import runpy

import numpy as np
import pytest
import SimpleITK as sitk
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

from lesionfield.errors import Refusal
from lesionfield.measurement.agreement import compute_agreement
from lesionfield.model import Grid, Volume


def make_random_mask(grid, rng, centre=(0, 0, 0)):
    bumps = gaussian_filter(rng.normal(size=grid.shape), 2)
    return Volume(grid, grid.distances_mm(centre) + 2 * bumps / bumps.std() < rng.uniform(9, 15))


def to_image(mask):
    image = sitk.GetImageFromArray(mask.array.astype(np.uint8))
    image.SetSpacing(mask.grid.spacing_mm[::-1])
    image.SetOrigin(mask.grid.origin)
    image.SetDirection(np.array(mask.grid.axes)[::-1].T.ravel().tolist())
    return image


@pytest.mark.parametrize("seed", range(6))
def test_every_measure_matches_medpy(seed):
    reference = pytest.importorskip("medpy.metric.binary")
    rng = np.random.default_rng(seed)
    grid = Grid.centred((0, 0, 0), (16, 36, 40), rng.uniform((2, 0.9, 0.9), (4, 1.5, 1.5)))
    mask, truth = make_random_mask(grid, rng, rng.uniform(-5, 5, 3)), make_random_mask(grid, rng)
    a, b, spacing = mask.array, truth.array, grid.spacing_mm

    actual = compute_agreement(mask.trimmed(), grid, truth, tolerance_mm=2.5)

    distances = getattr(reference, "__surface_distances")
    symmetric_distances = np.concatenate([distances(a, b, spacing), distances(b, a, spacing)])
    assert actual.dice == pytest.approx(reference.dc(a, b))
    assert actual.tanimoto == pytest.approx(reference.jc(a, b))
    assert actual.true_positive_fraction == pytest.approx(reference.sensitivity(a, b))
    assert actual.true_negative_fraction == pytest.approx(reference.specificity(a, b))
    assert actual.volume_error_percent == pytest.approx(100 * reference.ravd(a, b))
    assert actual.hausdorff95_mm == pytest.approx(reference.hd95(a, b, spacing))
    assert actual.surface_dice == pytest.approx(np.mean(symmetric_distances <= 2.5))


@pytest.mark.parametrize("seed", range(12))
def test_dice_across_grids_matches_public_scorer(shared, seed):
    """The truth's grid is oblique for odd seeds, and each grid's edge may cut the other's mask."""
    rng = np.random.default_rng(seed)
    axes = Rotation.random(random_state=seed).as_matrix() if seed % 2 else np.eye(3)[::-1]
    grid = Grid.centred(rng.uniform(-8, 8, 3), (12, 24, 24), rng.uniform(1.2, 3, 3))
    other = Grid.centred(rng.uniform(-4, 4, 3), (20, 22, 24), rng.uniform(0.8, 2, 3), axes)
    mask, truth = make_random_mask(grid, rng, rng.uniform(-6, 6, 3)), make_random_mask(other, rng)

    expected = runpy.run_path(shared / "peers/score.py")["dice"](to_image(mask), to_image(truth))

    assert compute_agreement(mask.trimmed(), grid, truth).dice == pytest.approx(expected, abs=1e-6)


def test_mask_outside_truth_field_of_view_counts_as_false_positive():
    grid = Grid.of((10, 10, 40), (1, 1, 1))
    truth = Volume(Grid.of((10, 10, 10), (1, 1, 1)), np.ones((10, 10, 10), bool))

    actual = compute_agreement(Volume(grid, np.ones(grid.shape, bool)), grid, truth)

    assert (actual.dice, actual.tanimoto, actual.true_positive_fraction) == (0.4, 0.25, 1)
    assert (actual.volume_error_percent, actual.hausdorff95_mm) == (pytest.approx(300), 29)


def test_mask_between_truth_voxel_centres_scores_zero():
    fine = Grid.of((40, 40, 40), (1, 1, 1))
    dot = Volume(fine.crop((slice(5, 6),) * 3), np.ones((1, 1, 1), bool))
    coarse = Grid.of((4, 4, 4), (10, 10, 10))

    actual = compute_agreement(dot, fine, Volume(coarse, np.ones(coarse.shape, bool)))

    assert (actual.dice, actual.surface_dice, actual.hausdorff95_mm) == (0, 0, None)
    with pytest.raises(Refusal, match="truth is empty"):
        compute_agreement(dot, fine, Volume(coarse, np.zeros(coarse.shape, bool)))
