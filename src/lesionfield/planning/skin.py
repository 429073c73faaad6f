"""Segmentation of the body on a CT, for margins that stop at the skin."""

import numpy as np

from lesionfield.imageops.components import extract_components
from lesionfield.imageops.filters import blur
from lesionfield.imageops.morphology import dilate_mask, erode_mask
from lesionfield.model import Grid, Volume

_SKIN_HU = -450.0  # halfway between air and subcutaneous tissue
_MAX_AIR_HU = -940.0  # for the 10th percentile after smoothing; lungs at full inspiration reach −910
_OPENING_RADIUS_MM = 3.0  # removes couch shells and immobilisation masks


def segment_body(ct: Volume, grid: Grid) -> np.ndarray:
    """Return which voxels of `grid` lie inside the skin on `ct`. Lungs and other enclosed air are inside.

    `grid` is on the lattice of `ct`. Beyond `ct` the edge is repeated, since the edge of a scan is not skin.
    """
    axis, region = ct.grid.axial_axis, list(ct.grid.whole)
    region[axis] = ct.grid.window_round(grid.corners())[axis]
    slab = ct.crop((region[0], region[1], region[2]))
    radius = max(round(_OPENING_RADIUS_MM / np.delete(ct.grid.spacing_mm, axis).max()), 1)
    planes = [_segment_plane(plane, radius) for plane in np.moveaxis(slab.array, axis, 0)]
    return Volume(slab.grid, np.stack(planes, axis)).sample(grid, nearest=True) > 0.5


def _segment_plane(hu: np.ndarray, radius: int) -> np.ndarray:
    """Return the axial plane `hu` without the air that reaches its border, after an opening by `radius`."""
    hu = np.nan_to_num(hu.astype(np.float32), nan=-1000.0).clip(-1000, 100)
    smoothed = blur(hu[None], (1, radius / 2, radius / 2))[0]
    is_tissue = dilate_mask(erode_mask(hu > _SKIN_HU, radius), radius)
    body, is_border = np.ones(hu.shape, bool), np.ones(hu.shape, bool)
    is_border[1:-1, 1:-1] = False
    for region, component in extract_components(~is_tissue[None]):
        # On a cropped CT a lung can reach the border too.
        box, is_member = region[1:], component[0]
        if is_border[box][is_member].any() and np.percentile(smoothed[box][is_member], 10) < _MAX_AIR_HU:
            body[box] &= ~is_member
    return body
