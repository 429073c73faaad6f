import numpy as np
import pytest
from scipy.ndimage import distance_transform_edt, gaussian_filter

from lesionfield.imageops.margins import Solid
from lesionfield.model.grid import find_bounding_box

SPACINGS = [(1, 1, 1), (3, 0.98, 0.98), (5, 1.2, 0.7)]


def apply_chain(mask, spacing_mm, *margins_mm):
    solid = Solid.from_mask(mask)
    for margin_mm in margins_mm:
        solid = solid.apply_margin(spacing_mm, np.reshape(margin_mm, (min(np.size(margin_mm), 3), -1)))
    return solid.mask


def make_sphere_mask(spacing_mm):
    z, y, x = np.ix_(*(np.arange(-35, 35, step) + 0.3 for step in spacing_mm))
    return z**2 + y**2 + x**2 < 14**2


def measure_growth_mm(before, after, spacing_mm):
    """Return the growth of the bounding box towards lower and higher indices, of shape (3, 2)."""
    old, new = np.argwhere(before), np.argwhere(after)
    return (np.array([old.min(axis=0) - new.min(axis=0), new.max(axis=0) - old.max(axis=0)]) * spacing_mm).T


def make_random_mask(seed):
    noise = gaussian_filter(np.random.default_rng(seed).normal(size=(8, 24, 24)), 2)
    return np.pad(noise > np.percentile(noise, 85), 14)


@pytest.mark.parametrize("spacing_mm", SPACINGS)
@pytest.mark.parametrize("margin_mm", [(0.4,) * 3, (5,) * 3, (8.5,) * 3, (9, 3, 6)])
def test_margin_is_within_half_voxel_of_exact_distance_transform(spacing_mm, margin_mm):
    mask, scaled = make_random_mask(len(str(margin_mm))), np.divide(spacing_mm, margin_mm)
    grown = apply_chain(mask, spacing_mm, margin_mm)
    exact = distance_transform_edt(~mask, scaled)  # in margins
    assert grown[exact <= 1].all() and exact[grown].max() <= 1 + scaled.max() / 2


@pytest.mark.parametrize("spacing_mm", SPACINGS)
@pytest.mark.parametrize("margin_mm", [(5, 5, 5), (8, 0, 3), (0, 0, 0), (2, 7, 4)])
def test_margin_rounds_to_nearest_voxel_count_per_axis(spacing_mm, margin_mm):
    mask = make_random_mask(1)
    before, after = (
        np.ptp(np.argwhere(voxels), axis=0) for voxels in (mask, apply_chain(mask, spacing_mm, margin_mm))
    )
    assert (np.abs((after - before) / 2 - np.divide(margin_mm, spacing_mm)) <= 0.5).all()


@pytest.mark.parametrize("spacing_mm", SPACINGS)
@pytest.mark.parametrize(
    "chain",
    [
        [(5, 5, 5), (8, 5, 5)],
        [(2, 2, 2)] * 4,
        [(0, 5, 5), (8, 0, 0)],
        [(11, 11, 11), (-4, -4, -4)],
        [(-4, -4, -4)],
        [(0, 9, -3, 2, 4, 0)],
    ],
)
def test_chain_is_rounded_once_in_each_direction(spacing_mm, chain):
    mask = make_sphere_mask(spacing_mm)
    mask[find_bounding_box(mask)] = True  # a contraction would also remove the thin caps of a sphere
    growth_mm = measure_growth_mm(mask, apply_chain(mask, spacing_mm, *chain), spacing_mm)
    expected_mm = sum(np.reshape(margin_mm, (3, -1)) for margin_mm in chain)
    assert (np.array(spacing_mm) / 2 + 1e-6 >= np.abs(growth_mm - expected_mm).T).all()


@pytest.mark.parametrize("spacing_mm", SPACINGS)
@pytest.mark.parametrize("chain", [(5, 5), (13, -3)])
def test_chain_has_volume_of_single_margin(spacing_mm, chain):
    mask = make_sphere_mask(spacing_mm)
    assert apply_chain(mask, spacing_mm, *chain).sum() == pytest.approx(
        apply_chain(mask, spacing_mm, 10).sum(), rel=0.03
    )
