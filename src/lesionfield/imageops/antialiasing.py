"""Antialiased resampling of an image to a small grid of any spacing."""

import numpy as np

from lesionfield.imageops.filters import apply_per_axis
from lesionfield.model import Grid, Volume

_SAMPLES_PER_VOXEL = 2
_MAX_DRIFT_VOXELS = 0.05  # over the whole grid, for axes to count as parallel


def sample_antialiased(
    volume: Volume, grid: Grid, *, floor: float = 0.0, thick_slices: bool = False, extend: bool = True
) -> np.ndarray:
    """Resample `volume` to `grid`, interpolating along coarser axes and averaging along finer ones.

    A much finer image is read at a stride, so the cost is independent of the grid's extent.

    Args:
        volume: The image. Only the required region is decoded.
        grid: The target grid.
        floor: Replaces lower values, such as CT padding, and non-finite values.
        thick_slices: Do not interpolate between source voxels along the grid's first axis.
        extend: Repeat the edge value outside the image. Otherwise pad with zeros.
    """
    matrix, offset = volume.grid.index_map(grid)
    axes = np.abs(matrix).argmax(axis=1).tolist()
    steps = matrix[range(3), axes]
    if (np.abs(matrix).sum(axis=1) - np.abs(steps)) @ grid.shape > _MAX_DRIFT_VOXELS:
        spacing_mm = np.maximum(min(volume.grid.spacing_mm), np.divide(grid.spacing_mm, _SAMPLES_PER_VOXEL))
        fine_grid = grid.respaced(np.minimum(spacing_mm, grid.spacing_mm))
        return sample_antialiased(
            Volume(fine_grid, volume.sample(fine_grid, fill=None if extend else 0.0)), grid, floor=floor
        )

    window, weights = [slice(0)] * 3, []
    for index, (axis, step) in enumerate(zip(axes, steps.tolist(), strict=True)):
        positions = offset[axis] + step * np.arange(grid.shape[index])
        is_reversed = max(volume.grid.axes[axis], key=abs) < 0
        preserve_edges = thick_slices and index == 0
        window[axis], axis_weights = _compute_triangle_weights(
            positions, abs(step), volume.grid.shape[axis], is_reversed, preserve_edges, extend
        )
        weights.append(axis_weights)
    values = np.asarray(volume.voxels[tuple(window)]).transpose(axes).astype(np.float32, order="C")
    np.fmax(values, np.float32(floor), out=values)
    if not np.isfinite(values.max()):
        np.nan_to_num(values, copy=False, posinf=floor)
    return apply_per_axis(values, weights)


def _compute_triangle_weights(
    positions: np.ndarray, width: float, count: int, is_reversed: bool, preserve_edges: bool, extend: bool
) -> tuple[slice, np.ndarray]:
    """Return the slice to read along one axis, and its weights for `positions`. Lengths are in voxels."""
    stride = max(1, min(int(width / _SAMPLES_PER_VOXEL), count))
    radius = (1 + width) / 2 if preserve_edges and width < 1 else max(1.0, 0.85 * width)
    clamped = np.minimum(np.maximum(positions, 0), count - 1)
    low, high = sorted((clamped[0], clamped[-1]))
    start, last = max(int(np.ceil(low - radius)), 0), min(int(high + radius), count - 1)
    if is_reversed:  # read the same voxels regardless of the stored direction
        start += (last - start) % stride
    weights = np.maximum(radius - np.abs(clamped[:, None] - np.arange(start, last + 1, stride)), 0)
    weights /= weights.sum(axis=1, keepdims=True)
    if not extend:
        weights *= np.maximum(1 - np.abs(positions - clamped) / radius, 0)[:, None]
    return slice(start, last + 1, stride), weights
