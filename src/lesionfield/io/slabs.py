"""Converts the planar outlines of an RTSTRUCT or SEG to a 3-D mask.

Each outline represents a slab with the thickness of the slice that it was drawn on. A height is a
coordinate along the plane normal, and a slab's faces are its lower and upper heights.
"""

from collections.abc import Callable, Collection, Sequence

import numpy as np
from numpy.typing import ArrayLike

from lesionfield.errors import Refusal
from lesionfield.imageops.morphology import compute_distance_map_mm
from lesionfield.model import Grid, Volume

SAME_PLANE_MM = 0.1
_SLICE_TOLERANCE = 0.06  # of a slice
MAX_SLICE_THICKNESS_MM = 12.0
_DEFAULT_SLICE_THICKNESS_MM = 3.0
_MAX_SKIPPED_GAP_MM = 25.0
_MAX_VOXELS = 2**30


def is_parallel(grid: Grid, normal: np.ndarray) -> bool:
    """Return whether the slices of `grid` are perpendicular to `normal`."""
    return bool(np.linalg.norm(np.cross(grid.axes[0], normal)) < 1e-3)


def get_acquired_slabs(image: Volume, normal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the heights along `normal` of the DICOM frames of `image`, in frame order, and their faces."""
    assert image.series is not None
    heights = np.array([frame.position for frame in image.series.frames]) @ normal
    missing = [image.grid.to_patient((index, 0, 0)) @ normal for index in image.missing_slices]
    all_heights = np.sort(np.concatenate([heights, missing]))
    gaps = np.diff(all_heights) if len(all_heights) > 1 else np.array([image.grid.spacing_mm[0]])
    faces = np.concatenate(
        [
            [all_heights[0] - gaps[0] / 2],
            all_heights[:-1] + np.diff(all_heights) / 2,
            [all_heights[-1] + gaps[-1] / 2],
        ]
    )
    index = np.searchsorted(all_heights, heights)
    return heights, np.column_stack([faces[index], faces[index + 1]])


def group_planes(heights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct `heights`, and the index into them of each input height."""
    ordered = np.sort(heights)
    distinct = ordered[np.diff(ordered, prepend=-np.inf) > SAME_PLANE_MM]
    return distinct, np.searchsorted(distinct, heights, side="right") - 1


def find_referenced_slabs(
    heights: np.ndarray, normal: np.ndarray, images: Sequence[Volume], series_uids: Collection[str]
) -> np.ndarray | None:
    """Return the faces at `heights` if they match the slices of an image in `series_uids`, else None."""
    for image in images:
        if image.series and image.series.uid in series_uids and is_parallel(image.grid, normal):
            acquired, faces = get_acquired_slabs(image, normal)
            distances = np.abs(heights[:, None] - acquired)
            if distances.min(axis=1).max() <= 2 * SAME_PLANE_MM:
                return faces[distances.argmin(axis=1)]
    return None


def estimate_spacing_mm(heights: np.ndarray, grid: Grid | None) -> float:
    """Return the median spacing of sorted `heights`, or that of `grid` if they are too few or too sparse."""
    gaps = np.sort(np.diff(heights))
    gaps = gaps[gaps <= MAX_SLICE_THICKNESS_MM]
    return (
        float(gaps[(len(gaps) - 1) // 2])
        if len(gaps)
        else grid.spacing_mm[0]
        if grid
        else _DEFAULT_SLICE_THICKNESS_MM
    )


def build_spaced_slabs(heights: np.ndarray, spacing_mm: float) -> np.ndarray:
    """Return faces for sorted `heights`: midway to a neighbour, or `spacing_mm` / 2 next to a gap."""
    gaps = np.diff(heights, prepend=-np.inf, append=np.inf)
    half = np.where(gaps < 1.5 * spacing_mm, gaps, spacing_mm) / 2
    return np.column_stack([heights - half[:-1], heights + half[1:]])


def find_skipped_gaps(faces: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return which gaps between adjacent slabs are skipped slices, as opposed to separate components.

    Users often contour every second or third slice, and the planning system interpolates. That appears as
    a sequence of isolated outlines that overlap in-plane.

    Args:
        faces: The lower and upper face of each outline, in order.
        bounds: The lowest and the highest in-plane coordinates of each, of shape (n, 2, 2).
    """
    gaps_mm = faces[1:, 0] - faces[:-1, 1]
    is_gap = gaps_mm > SAME_PLANE_MM
    runs = np.concatenate([[0], is_gap.cumsum()])
    lengths = np.bincount(runs)
    is_isolated = lengths[runs] <= (2 if len(lengths) > 3 and lengths.max() == 2 else 1)
    is_overlapping = (
        np.maximum(bounds[1:, 0], bounds[:-1, 0]) < np.minimum(bounds[1:, 1], bounds[:-1, 1])
    ).all(1)
    skipped = is_gap & is_overlapping & (gaps_mm < _MAX_SKIPPED_GAP_MM) & (is_isolated[1:] | is_isolated[:-1])
    return skipped & (skipped.sum() >= min(2, len(skipped)))


def stack_slabs(
    lattice: Grid,
    points: np.ndarray,
    normal: np.ndarray,
    slabs: np.ndarray,
    rasterise_plane: Callable[[int, Grid], np.ndarray],
    skipped: ArrayLike = (),
) -> Volume:
    """Rasterise `slabs` on a grid aligned with `lattice`, extending it if necessary.

    Args:
        lattice: Defines the axes, spacing and voxel positions. Parallel to the slabs.
        points: Points that span the in-plane extent of the outlines.
        normal: The axis along which heights are measured.
        slabs: The lower and upper face of each outline, in order.
        rasterise_plane: Rasterises the outline with a given index on a single-slice grid.
        skipped: For each gap between slabs, whether to interpolate across it.
    """
    ends = points[0] + np.outer([slabs[0, 0], slabs[-1, 1]] - points[0] @ normal, normal)
    indices = lattice.to_index(np.concatenate([points, ends]))
    start, stop = np.floor(indices.min(axis=0)) - 1, np.ceil(indices.max(axis=0)) + 2
    if np.prod(stop - start) > _MAX_VOXELS:
        raise Refusal(
            "structure-too-large",
            "The structure spans {count:.3g} voxels, over the limit of a billion voxels. "
            "Check that it belongs to this scan.",
            count=float(np.prod(stop - start)),
        )
    grid = Grid.of(stop - start, lattice.spacing_mm, lattice.to_patient(start), lattice.axes)
    origins = grid.to_patient(np.outer(np.arange(grid.shape[0]), (1, 0, 0)))
    faces = (slabs - origins[0] @ normal) / (grid.steps[0] @ normal)
    weights = compute_slice_overlaps(np.sort(faces, axis=1), grid.shape[0]).T
    for gap in np.flatnonzero(np.asarray(skipped)):
        between = np.array([faces[gap, 1], faces[gap + 1, 0]])
        gap_weight = compute_slice_overlaps(np.sort(between)[None], grid.shape[0])[0]
        span = np.diff(between) + np.sign(np.diff(between))  # from the slice below the gap to the one above
        upper = np.clip((np.arange(grid.shape[0]) - between.mean()) / span + 0.5, 0, 1)
        weights[:, gap : gap + 2] += gap_weight[:, None] * np.column_stack([1 - upper, upper])
    mask = np.zeros(grid.shape, bool)
    for index in np.flatnonzero(weights.any(axis=1)):
        slice_grid = Grid.of((1, *grid.shape[1:]), grid.spacing_mm, origins[index], grid.axes)
        slab_indices = np.flatnonzero(weights[index])
        mask[index] = _blend_masks(
            [rasterise_plane(int(slab_index), slice_grid) for slab_index in slab_indices],
            weights[index, slab_indices],
        )
    return Volume(grid, mask)


def compute_slice_overlaps(faces: np.ndarray, slices: int) -> np.ndarray:
    """Return the fraction of each slice (column) inside each slab (row). `faces` are fractional indices."""
    edges = faces + 0.5
    is_rounded = (np.abs(edges - np.rint(edges)) < _SLICE_TOLERANCE) & (
        np.ptp(faces, axis=1, keepdims=True) > 0.5
    )
    edges = np.where(is_rounded, np.rint(edges), edges)
    lower = np.arange(slices)
    return np.maximum(np.minimum(edges[:, 1:], lower + 1) - np.maximum(edges[:, :1], lower), 0)


def _blend_masks(masks: list[np.ndarray], weights: np.ndarray) -> np.ndarray:
    """Interpolate `masks` by signed distance, preserving their area weighted by `weights`."""
    if len(masks) == 1 and weights[0] > 1 - _SLICE_TOLERANCE:
        return masks[0]
    depth, area = np.zeros(masks[0].shape), 0.0
    for mask, weight in zip(masks, weights, strict=True):
        if mask.any():
            depth += weight * (compute_distance_map_mm(~mask, 1) - compute_distance_map_mm(mask, 1))
            area += weight * np.count_nonzero(mask)
    depth[~np.any(masks, axis=0)] = -np.inf
    blend = np.zeros(depth.shape, bool)
    blend.flat[np.argsort(-depth, axis=None, kind="stable")[: round(area)]] = True
    return blend
