"""The network's input grid: a cube of fixed shape whose voxel spacing follows the lesion's size.

Each function takes the shape and axes from the grid `like`.
"""

import numpy as np
from numpy.typing import ArrayLike

from lesionfield.model import Grid
from lesionfield.model.grid import find_bounding_box

_CONTEXT_FACTOR = 1.5
_CONTEXT_MM = 11.0
_MAX_ANISOTROPY = 1.8


def centre_cube(centre: ArrayLike, spacing_mm: ArrayLike, like: Grid) -> Grid:
    """Return the cube centred on a position. `spacing_mm` has one value or three."""
    return Grid.centred(centre, like.shape, np.full(3, spacing_mm), like.axes)


def fit_cube(positions: ArrayLike, like: Grid) -> Grid:
    """Return the cube that contains the bounding box of `positions` and a context margin."""
    projected_mm = np.asarray(positions) @ np.transpose(like.axes)
    low_mm, high_mm = projected_mm.min(axis=0), projected_mm.max(axis=0)
    extent_mm = (high_mm - low_mm) * _CONTEXT_FACTOR + _CONTEXT_MM
    extent_mm = np.maximum(extent_mm, extent_mm.max() / _MAX_ANISOTROPY)
    return centre_cube((low_mm + high_mm) / 2 @ np.array(like.axes), extent_mm / like.shape, like)


def get_bounding_corners(mask: np.ndarray, grid: Grid) -> np.ndarray:
    """Return two opposite outer corners of the bounding box of a non-empty mask."""
    bounds = [(side.start - 0.5, side.stop - 0.5) for side in find_bounding_box(mask)]
    return grid.to_patient(np.transpose(bounds))
