import numpy as np
import pytest

from lesionfield.model import Grid, Volume
from lesionfield.segmentation.partial_volume import add_end_caps
from tests.support.measuring import ORIENTATIONS, make_sphere_mask


def simulate_sphere(offset_mm, noise, axes=ORIENTATIONS["axial"]):
    """Return the image of a 4.4 mL sphere on 5 mm slices, and its fraction of each voxel."""
    grid = Grid.centred((0, 0, 0), (11, 30, 30), (5, 2, 2), axes)
    fine = make_sphere_mask(grid.respaced([0.5] * 3), offset_mm * np.array(grid.axes[0]), 10.2).array
    fraction = fine.reshape(11, 10, 30, 4, 30, 4).mean(axis=(1, 3, 5))
    image = 130 + 210 * fraction + np.random.default_rng(0).normal(0, noise, grid.shape)
    return Volume(grid, image), Volume(grid, fraction)


def compute_volume_ml(membership):
    return np.count_nonzero(membership.array >= 0.5) * membership.grid.voxel_ml


@pytest.mark.parametrize("axes", ["axial", "sagittal"])
def test_volume_is_independent_of_slice_offset(axes):
    scans = [simulate_sphere(offset_mm, 10, ORIENTATIONS[axes]) for offset_mm in (0, 1, 2.5)]
    assert compute_volume_ml(scans[0][1]) < 0.95 * 4.445
    assert [compute_volume_ml(add_end_caps(*scan)) for scan in scans] == pytest.approx([4.445] * 3, rel=0.05)


def test_cap_within_noise_is_not_added():
    image, membership = simulate_sphere(0, 80)
    assert compute_volume_ml(add_end_caps(image, membership)) == compute_volume_ml(membership)
