"""Dilation, erosion and distances of a mask."""

import numpy as np
from numpy.typing import ArrayLike


def dilate_mask(mask: np.ndarray, steps: int = 1, *, diagonal: bool = False) -> np.ndarray:
    """Dilate `mask` by `steps` voxels, with face connectivity or, if `diagonal`, a cubic element.

    It uses NumPy, because importing SciPy would add 20% to a command's time.
    """
    output = mask.copy()
    for _ in range(steps):
        previous = output.copy()
        for axis in range(mask.ndim):
            source, target = (
                (output.copy() if diagonal else previous).swapaxes(axis, 0),
                output.swapaxes(axis, 0),
            )
            target[1:] |= source[:-1]
            target[:-1] |= source[1:]
    return output


def erode_mask(mask: np.ndarray, steps: int = 1) -> np.ndarray:
    """Erode `mask` by `steps` voxels with face connectivity. Voxels beyond the array are background."""
    return ~dilate_mask(~np.pad(mask, 1), steps)[(slice(1, -1),) * mask.ndim]


def compute_distance_map_mm(mask: np.ndarray, spacing_mm: ArrayLike) -> np.ndarray:
    """Return each voxel's Euclidean distance to the nearest voxel of `mask`, centre to centre."""
    from scipy.ndimage import distance_transform_edt

    return distance_transform_edt(~mask, spacing_mm) if mask.any() else np.full(mask.shape, np.inf)
