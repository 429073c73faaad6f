import numpy as np
import pytest

from lesionfield import phantoms
from lesionfield.imageops.antialiasing import sample_antialiased
from lesionfield.model import Grid, Volume


def compute_positions(grid):
    return grid.to_patient(np.moveaxis(np.indices(grid.shape), 0, -1))


@pytest.mark.parametrize("seed", range(12))
def test_linear_ramp_is_preserved_on_any_grid(seed):
    rng = np.random.default_rng(seed)
    gradient, spacing_mm = rng.uniform(-1, 1, 3), np.exp(rng.uniform(0, 1.7, 3))
    source = Grid.centred((0, 0, 0), np.ceil(120 / spacing_mm), spacing_mm).transposed(rng.permutation(3))
    grid = Grid.centred(rng.uniform(-5, 5, 3), (16,) * 3, rng.uniform(0.5, 4.5, 3))
    grid = grid.flipped(np.flatnonzero(rng.random(3) < 0.5).tolist())
    if seed % 4 == 0:
        grid = grid.moved(phantoms.make_rigid_transform((0, 0, 0), (10, 20, 30), (0, 0, 0)))
    sampled = sample_antialiased(Volume(source, compute_positions(source) @ gradient), grid, floor=-1e3)
    assert np.abs(sampled - compute_positions(grid) @ gradient).max() < 0.15 * max(grid.spacing_mm)


def test_stripes_above_nyquist_frequency_are_averaged():
    stripes = Volume(Grid.centred((0, 0, 0), (4, 4, 99), (1, 1, 1)), np.ones((4, 4, 1)) * (np.arange(99) % 2))
    sampled = sample_antialiased(stripes, Grid.centred((0, 0, 0), (2, 2, 20), (1, 1, 3.3)))
    assert sampled == pytest.approx(0.5, abs=0.05)


def test_thick_slices_are_not_interpolated():
    slices = Volume(Grid.of((5, 1, 1), (6, 1, 1)), np.arange(5.0).reshape(5, 1, 1))
    grid = Grid.of((32, 1, 1), (1, 1, 1), (0, 0, -2.5))
    line = sample_antialiased(slices, grid, thick_slices=True).ravel()
    assert line == pytest.approx(np.clip(np.rint((np.arange(32) - 2.5) / 6), 0, 4))


def test_extend_selects_edge_or_zero_padding():
    ones = Volume(Grid.centred((0, 0, 0), (4,) * 3, (1,) * 3), np.ones((4, 4, 4)))
    grid = Grid.centred((0, 0, 0), (32,) * 3, (1,) * 3)
    assert sample_antialiased(ones, grid) == pytest.approx(1)
    assert sample_antialiased(ones, grid, extend=False).sum() == pytest.approx(64)
