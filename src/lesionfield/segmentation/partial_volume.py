"""Partial-volume correction of a lesion's end slices, for thick slices.

A mask contains the voxels that are at least half lesion. If a lesion extends slightly into one more slice,
that cap fills half of no voxel and is lost: up to a tenth of a 2 cm lesion on 5 mm slices. The volume
would then depend on the slice positions, and differ from visit to visit.
"""

import numpy as np

from lesionfield.imageops.filters import blur
from lesionfield.imageops.morphology import dilate_mask
from lesionfield.model import Volume
from lesionfield.model.grid import find_bounding_box

_MIN_ANISOTROPY = 1.5  # slice spacing divided by pixel spacing
_SMOOTH_MM = 2.0
_MIN_SIGNIFICANCE_SDS = 8.0  # a doubtful cap would cost more in overlap than it gains in volume
_CAP_AREA_FRACTION = 0.2  # an end slice with less of its neighbour's area is itself part of a cap
_CAP_MEMBERSHIP = 0.51


def add_end_caps(image: Volume, membership: Volume) -> Volume:
    """Extend `membership` beyond each end slice by as many voxels as the signal of `image` there implies."""
    slice_axis, spacing_mm = image.grid.slice_axis, np.array(image.grid.spacing_mm)
    mask = membership.array >= 0.5
    if spacing_mm[slice_axis] < _MIN_ANISOTROPY * spacing_mm.min() or not mask.any():
        return membership
    corners = membership.grid.crop(find_bounding_box(membership.array > 0.02)).corners()
    grid = image.grid.crop(image.grid.window_round(corners, 3 * spacing_mm))
    degree = membership.sample(grid, fill=0.0)
    planes, signal = np.moveaxis(degree, slice_axis, 0), np.moveaxis(image.sample(grid), slice_axis, 0)
    inside = planes >= 0.5
    slices = np.flatnonzero(inside.any(axis=(1, 2)))
    if slices.size == 0:
        return membership
    smooth = blur(signal, (0, *(_SMOOTH_MM / np.delete(spacing_mm, slice_axis))))
    level = np.percentile(smooth[inside], 75)
    areas = inside.sum(axis=(1, 2))
    for last, direction in ((slices[0], -1), (slices[-1], 1)):
        is_partial = len(slices) > 1 and areas[last] < _CAP_AREA_FRACTION * areas[last - direction]
        end = last - direction * is_partial
        cap_index = end + direction
        if 0 <= cap_index < len(planes):
            planes[cap_index][
                _find_cap_voxels(signal[cap_index], smooth[cap_index], inside[end], level)
                & ~inside[cap_index]
            ] = _CAP_MEMBERSHIP
    return Volume(grid, degree)


def _find_cap_voxels(
    signal: np.ndarray, smooth: np.ndarray, footprint: np.ndarray, level: float
) -> np.ndarray:
    """Return the brightest voxels in `footprint`: as many as the excess signal over background would fill."""
    surrounding = signal[dilate_mask(footprint, 3) & ~dilate_mask(footprint)]
    cap = np.zeros_like(footprint)
    if surrounding.size == 0 or (background := np.median(surrounding)) >= level:
        return cap
    fractions = np.minimum((smooth[footprint] - background) / (level - background), 0.5)
    noise = 1.48 * np.median(np.abs(surrounding - background)) / (level - background)
    count = round(float(fractions.sum()))
    if count > _MIN_SIGNIFICANCE_SDS * noise * np.sqrt(fractions.size):
        cap[footprint] = smooth[footprint] >= np.sort(smooth[footprint])[-count]
    return cap
