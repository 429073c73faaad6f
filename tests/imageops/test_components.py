import numpy as np
import pytest
from scipy import ndimage

from lesionfield.imageops.components import (
    fill_holes,
    find_label_bounding_boxes,
    label_components,
    select_components_near,
)
from lesionfield.model import Grid


@pytest.mark.parametrize("seed", range(30))
def test_components_and_hole_filling_match_scipy(seed):
    rng = np.random.default_rng(seed)
    grid = Grid.of(rng.integers(1, 24, 3), (3, 1, 1))
    mask = rng.random(grid.shape) < rng.choice([0.2, 0.33, 0.5, 0.8, 1])
    points = grid.to_patient(rng.random((2, 3)) * (np.array(grid.shape) - 1))
    labels, _ = ndimage.label(mask)
    expected_labels = [
        labels[grid.nearest(p)] or labels[mask][grid.distances_mm(p)[mask].argmin()] for p in points
    ]
    np.testing.assert_array_equal(
        select_components_near(mask, grid, points), np.isin(labels, expected_labels)
    )
    np.testing.assert_array_equal(fill_holes(mask), ndimage.binary_fill_holes(mask))
    for diagonal, structure in ((False, None), (True, np.ones((3, 3, 3)))):
        np.testing.assert_equal(label_components(mask, diagonal=diagonal), ndimage.label(mask, structure))


def test_empty_mask_has_no_components():
    assert not select_components_near(
        np.zeros((3, 3, 3), bool), Grid((3, 3, 3), (1, 1, 1)), [(1, 1, 1)]
    ).any()


@pytest.mark.parametrize("density", [0, 0.02, 1])
def test_label_bounding_boxes_match_scipy(density):
    rng = np.random.default_rng(0)
    labels = rng.integers(1, 40, (5, 9, 9)) * (rng.random((5, 9, 9)) < density)
    expected = enumerate(ndimage.find_objects(labels), 1)
    assert find_label_bounding_boxes(labels) == {label: window for label, window in expected if window}
