"""Interpolation of an array along an affine map of indices."""

import numpy as np

_SNAP_TOLERANCE_VOXELS = 1e-3  # files store positions with about this much rounding


def resample_array(
    values: np.ndarray,
    matrix: np.ndarray,
    offset: np.ndarray,
    shape: tuple[int, int, int],
    *,
    nearest: bool,
    fill: float | None,
) -> np.ndarray:
    """Return an array of `shape` whose voxel `i` is `values` at `i @ matrix + offset`.

    The edge value is repeated within half a voxel of the edge, and beyond that if `fill` is None.
    """
    if (source_axes := find_parallel_axes(matrix, shape)) is None:
        return _resample_oblique(values, matrix, offset, shape, nearest, fill)

    output = values.transpose(source_axes)
    axis_coordinates = [
        offset[axis] + matrix[i, axis] * np.arange(shape[i]) for i, axis in enumerate(source_axes)
    ]
    outside = [
        (coordinates < -0.5) | (coordinates > n - 0.5)
        for coordinates, n in zip(axis_coordinates, output.shape, strict=True)
    ]
    # Process downsampled axes first, then the columns, which are the most expensive to gather.
    for axis in sorted((2, 1, 0), key=lambda a: min(shape[a] / output.shape[a], 1)):
        output = _interpolate_axis(output, axis, axis_coordinates[axis], nearest)
    if fill is not None:
        output[outside[0]] = output[:, outside[1]] = output[:, :, outside[2]] = fill
    return np.ascontiguousarray(output)


def find_parallel_axes(matrix: np.ndarray, shape: tuple[int, int, int]) -> np.ndarray | None:
    """Return the source axis of each row of a `Grid.index_map` `matrix`, or None if any is oblique."""
    steps = np.abs(matrix)
    source_axes = steps.argmax(axis=1)
    drift = (steps.sum(axis=1) - steps.max(axis=1)) @ shape
    return source_axes if drift <= _SNAP_TOLERANCE_VOXELS and len(set(source_axes)) == 3 else None


def _interpolate_axis(values: np.ndarray, axis: int, coordinates: np.ndarray, nearest: bool) -> np.ndarray:
    last = values.shape[axis] - 1
    coordinates = np.clip(coordinates, 0, last)
    closest = np.floor(coordinates + 0.5).astype(np.intp)
    if nearest or np.abs(coordinates - closest).max() < _SNAP_TOLERANCE_VOXELS:
        return values.take(closest, axis)
    lower = coordinates.astype(np.intp)
    output, step = values.take(lower, axis), values.take(np.minimum(lower + 1, last), axis)
    step -= output
    step *= (coordinates - lower).astype(np.float32).reshape([-1 if a == axis else 1 for a in range(3)])
    output += step
    return output


def _resample_oblique(
    values: np.ndarray,
    matrix: np.ndarray,
    offset: np.ndarray,
    shape: tuple[int, int, int],
    nearest: bool,
    fill: float | None,
) -> np.ndarray:
    """Resample in NumPy, which is as fast as SciPy's `affine_transform` and avoids a 0.5 s import."""
    last, flat = np.array(values.shape)[:, None] - 1, values.ravel()
    strides = np.array([values.shape[1] * values.shape[2], values.shape[2], 1])
    in_plane = matrix[1:].T @ np.indices(shape[1:]).reshape(2, -1)
    output = np.empty((shape[0], shape[1] * shape[2]), values.dtype)
    for plane, start in zip(output, offset + np.arange(shape[0])[:, None] * matrix[0], strict=True):
        sample_indices = in_plane + start[:, None]
        index = sample_indices.clip(0, last)
        lower = (index + 0.5 * nearest).astype(np.intp)
        corners = strides[0] * lower[0] + strides[1] * lower[1] + lower[2]
        if nearest:
            plane[:] = flat.take(corners)
        else:
            for step in (strides[:, None] * (lower < last))[::-1]:
                corners = np.stack([corners, corners + step])
            cube = flat.take(corners)
            for fraction in (index - lower).astype(np.float32):
                cube = cube[0] + fraction * (cube[1] - cube[0])
            plane[:] = cube
        if fill is not None:
            plane[(np.abs(sample_indices - index) > 0.5).any(axis=0)] = fill
    return output.reshape(shape)
