import numpy as np
import pytest
from scipy import ndimage

from lesionfield.imageops.morphology import compute_distance_map_mm, dilate_mask, erode_mask


@pytest.mark.parametrize("seed", range(8))
def test_dilation_and_erosion_agree_with_scipy(seed):
    rng = np.random.default_rng(seed)
    mask, steps = rng.random(rng.integers(1, 14, 3)) < 0.03, 1 + seed % 3
    np.testing.assert_array_equal(dilate_mask(mask, steps), ndimage.binary_dilation(mask, iterations=steps))
    np.testing.assert_array_equal(
        dilate_mask(mask, steps, diagonal=True), ndimage.maximum_filter(mask, 2 * steps + 1)
    )
    np.testing.assert_array_equal(erode_mask(~mask, steps), ndimage.binary_erosion(~mask, iterations=steps))


def test_distance_map_is_in_millimetres_and_infinite_for_empty_mask():
    mask = np.zeros((3, 5, 1), bool)
    assert np.isinf(compute_distance_map_mm(mask, (3, 1, 1))).all()
    mask[0, 0] = True
    assert compute_distance_map_mm(mask, (3, 1, 1))[1, 4, 0] == 5
