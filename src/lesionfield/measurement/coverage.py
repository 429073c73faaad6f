"""Partial-volume coverage of voxels by a mask on another grid, or by a sphere."""

from functools import lru_cache

import numpy as np

from lesionfield.imageops.filters import apply_per_axis
from lesionfield.model import Grid, Point, Volume
from lesionfield.model.resampling import find_parallel_axes

_MIN_COVERAGE = 0.5 - 1e-3  # with a tolerance for positions that a file has rounded
_FULL_VIEW_FRACTION = 0.98
_SAMPLE_BUDGET = 2_000_000  # total sample points for mutually oblique grids
_QUASIRANDOM_STEPS = 1.2207440846 ** -np.arange(1.0, 4.0)  # a low-discrepancy sequence in 3-D
_CHORDS_PER_RADIUS = 48


def select_covered_voxels(mask: Volume, grid: Grid) -> tuple[Volume | None, float]:
    """Return the voxels of `grid` that `mask` covers by half, and the fraction of `mask` in view.

    A mask too small for that gets its best-covered voxel. A mask outside `grid` gets None.
    """
    if grid.crop(grid.window_of(mask.grid)) == mask.grid:
        return mask, 1.0
    crop = grid.crop(grid.window_round(mask.grid.corners(outer=True)))
    coverage = compute_mask_coverage(mask, crop)
    if coverage.max() <= 1e-6:
        return None, 0.0
    view_fraction = (
        float(coverage.sum(dtype=float)) * crop.voxel_ml / (np.count_nonzero(mask.array) * mask.grid.voxel_ml)
    )
    is_fully_in_view = view_fraction >= _FULL_VIEW_FRACTION or all(map(grid.contains, mask.grid.corners()))
    return Volume(
        crop, coverage >= min(_MIN_COVERAGE, coverage.max())
    ).trimmed(), 1.0 if is_fully_in_view else view_fraction


def extract_masked_values(image: Volume, mask: Volume) -> np.ndarray:
    """Return the values of `image` in `mask`, which lies on a crop of the image's grid."""
    return image.read(image.grid.window_of(mask.grid))[mask.array]


def compute_mask_coverage(mask: Volume, grid: Grid) -> np.ndarray:
    """Return the fraction of each voxel of `grid` inside `mask`. It is exact for parallel axes."""
    matrix, offset = mask.grid.index_map(grid)
    mask_axes = find_parallel_axes(matrix, grid.shape)
    if mask_axes is None:
        return _sample_coverage(mask.array, matrix, offset, grid.shape)

    voxels, overlaps = mask.array.transpose(mask_axes), []
    for axis, (n, mask_axis) in enumerate(zip(grid.shape, mask_axes, strict=True)):
        step = matrix[axis, mask_axis]
        distances = np.abs(offset[mask_axis] + step * np.arange(n)[:, None] - np.arange(voxels.shape[axis]))
        overlaps.append(np.clip((1 + abs(step)) / 2 - distances, 0, min(1, abs(step))) / abs(step))
    return apply_per_axis(voxels, overlaps)


def _sample_coverage(
    voxels: np.ndarray, matrix: np.ndarray, offset: np.ndarray, shape: tuple[int, int, int]
) -> np.ndarray:
    padded = np.pad(voxels, 1)
    centres = (np.indices(shape).reshape(3, -1).T @ matrix + offset + 1.5).astype(np.float32)
    count = int(np.clip(_SAMPLE_BUDGET // len(centres), 16, 256))
    samples = (((0.5 + np.arange(count)[:, None] * _QUASIRANDOM_STEPS) % 1 - 0.5) @ matrix).astype(np.float32)
    flat = np.zeros((count, len(centres)), np.int32)
    for axis, n in enumerate(padded.shape):
        flat *= n
        flat += np.clip(samples[:, axis, None] + centres[:, axis], 0, n - 1).astype(np.int32)
    return padded.ravel().take(flat).mean(axis=0).reshape(shape)


@lru_cache(maxsize=16)
def compute_sphere_coverage(
    spacing_mm: Point, radius_mm: float, offset_mm: Point = (0.0, 0.0, 0.0)
) -> np.ndarray:
    """Return the fraction of a sphere of `radius_mm` in each voxel of an odd-sized kernel.

    The sphere's centre is `offset_mm` from the central voxel's, along the grid's axes.
    """
    spacing, offset = np.array(spacing_mm), np.array(offset_mm)
    half_size = np.ceil((radius_mm + np.abs(offset)) / spacing - 0.5).astype(int)
    subdivisions = np.ceil(_CHORDS_PER_RADIUS * spacing / radius_mm).astype(int)
    rows, columns = (
        ((np.arange((2 * half_size[a] + 1) * subdivisions[a]) + 0.5) / subdivisions[a] - half_size[a] - 0.5)
        * spacing[a]
        - offset[a]
        for a in (1, 2)
    )
    half_chords = np.sqrt(np.maximum(radius_mm**2 - rows[:, None] ** 2 - columns**2, 0))
    faces = (np.arange(-half_size[0], half_size[0] + 2) - 0.5) * spacing[0] - offset[0]
    lengths = np.diff(np.clip(faces[:, None, None], -half_chords, half_chords), axis=0)
    weights = lengths.reshape(len(lengths), -1, subdivisions[1], 2 * half_size[2] + 1, subdivisions[2]).sum(
        axis=(2, 4)
    )
    weights /= weights.sum()
    weights.flags.writeable = False
    return weights
