"""Conversion of a structure to polygons on the acquired slices.

The polygons are iso-contours of the membership, at the level at which they enclose the mask's volume.
They never cross a voxel centre, so rasterising them on the scan's grid reproduces the mask.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from contourpy import ContourGenerator, FillType, LineType, contour_generator

from lesionfield.export.dicom.source import ReferencedSeries
from lesionfield.io.slabs import compute_slice_overlaps
from lesionfield.model import Frame
from lesionfield.model.roi import Roi

_CLEARANCE = 0.02  # in membership units; keeps polygons about 2% of a voxel or more from any centre
_VOLUME_TOLERANCE = 0.003
_MAX_BISECTIONS = 12


def extract_contours(roi: Roi, source: ReferencedSeries) -> Iterator[tuple[Frame, np.ndarray]]:
    """Yield each polygon of `roi` as a frame of `source` and LPS points. The first point is not repeated."""
    grid = roi.membership.grid
    first_slice = source.grid.window_of(grid)[0].start
    positions, faces = source.slabs[0] - first_slice, source.slabs[1] - first_slice
    weights = compute_slice_overlaps(faces, grid.shape[0])
    frame_indices = np.flatnonzero(weights @ roi.mask.array.any(axis=(1, 2)))
    thickness = np.ptp(faces[frame_indices], axis=1)
    weights = weights[frame_indices] / thickness[:, None]

    is_resampled = not np.allclose(weights.max(axis=1), 1, atol=0.13) or np.count_nonzero(weights) > len(
        frame_indices
    )
    membership = np.asarray(roi.membership.array, np.float32)
    planes = np.tensordot(weights, membership, 1) if is_resampled else membership[weights.argmax(axis=1)]
    # Stack the zero-padded planes vertically and contour them as one 2-D image.
    planes = np.pad(planes, ((0, 0), (1, 1), (1, 1)))
    row_count = planes.shape[1]
    stacked_planes = planes.reshape(-1, planes.shape[2]).astype(float)

    def create_generator(level: float) -> ContourGenerator:
        inside = stacked_planes >= (level if is_resampled else 0.5)
        signed_offset = np.where(
            inside,
            np.maximum(stacked_planes - level, _CLEARANCE),
            np.minimum(stacked_planes - level, -_CLEARANCE),
        )
        return contour_generator(
            z=signed_offset, line_type=LineType.ChunkCombinedOffset, fill_type=FillType.OuterOffset
        )

    generator = _fit_contour_level(
        int(roi.mask.array.sum()), create_generator, np.repeat(thickness, row_count)
    )
    for points, offsets in zip(*generator.filled(0, np.inf), strict=True):
        outer, *holes = (ring[:-1] for ring in np.split(points, offsets[1:-1]))
        x, y = _merge_holes(outer, holes).T
        plane_index = int(y[0] // row_count)
        indices = np.column_stack(
            [np.full(len(x), positions[frame_indices[plane_index]]), y - plane_index * row_count - 1, x - 1]
        )
        yield source.series.frames[frame_indices[plane_index]], grid.to_patient(indices)


def _fit_contour_level(
    voxel_count: int, create_generator: Callable[[float], ContourGenerator], thickness: np.ndarray
) -> ContourGenerator:
    """Bisect the level passed to `create_generator` until its contours enclose `voxel_count` voxels."""
    low, high, trials = 0.0, 1.0, []
    for _ in range(_MAX_BISECTIONS):
        level = (low + high) / 2
        generator = create_generator(level)
        enclosed_volume = _compute_enclosed_volume(generator, thickness)
        error = enclosed_volume / voxel_count - 1
        trials.append((abs(error) if enclosed_volume else np.inf, level))
        if abs(error) < _VOLUME_TOLERANCE:
            return generator
        low, high = (level, high) if error > 0 else (low, level)
    return create_generator(min(trials)[1])


def _compute_enclosed_volume(generator: ContourGenerator, thickness: np.ndarray) -> float:
    """Compute the volume inside `generator`'s contours, in voxels, from the per-row slice `thickness`."""
    lines: Any = generator.lines(0)
    (points,), (offsets,) = lines
    if points is None or offsets is None:
        return 0.0
    x, y = points.T
    strips = (x[1:] + x[:-1]) / 2 * np.diff(y) * thickness[y[1:].astype(int)]
    strips[offsets[1:-1] - 1] = 0  # shoelace formula: skip the edges between consecutive rings
    return abs(float(strips.sum()))


def _merge_holes(outer: np.ndarray, holes: Sequence[np.ndarray]) -> np.ndarray:
    """Join `holes` to `outer` by zero-width channels (keyhole technique, DICOM PS3.3 C.8.8.6.3).

    Readers disagree on whether a nested contour is a hole, but agree on a single polygon. Points are (x, y),
    with voxel centres at integers, and `holes` wind opposite to `outer`. Each channel runs in +x between two
    rows of centres and crosses no other edge.
    """
    for hole in sorted(holes, key=lambda ring: -ring[:, 0].max()):
        rightmost_index = int(hole[:, 0].argmax())
        y = (hole[rightmost_index, 1] + hole[rightmost_index - 1, 1]) / 2
        edges, xs = _find_crossings(hole, y)
        channel_start, hole_edge = (xs.max(), y), edges[xs.argmax()] + 1
        edges, xs = _find_crossings(outer, y)
        nearest = np.where(xs > channel_start[0], xs, np.inf).argmin()
        channel_end, outer_edge = (xs[nearest], y), edges[nearest] + 1
        rotated_hole = np.roll(hole, -hole_edge, axis=0)
        outer = np.vstack(
            [
                outer[:outer_edge],
                channel_end,
                channel_start,
                rotated_hole,
                channel_start,
                channel_end,
                outer[outer_edge:],
            ]
        )
    return outer[(outer != np.roll(outer, 1, axis=0)).any(axis=1)]


def _find_crossings(ring: np.ndarray, y: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the start indices of the edges of `ring` that cross row `y`, and the x of each crossing."""
    below = ring[:, 1] <= y
    edges = np.flatnonzero(below != np.roll(below, -1))
    start, step = ring[edges], ring[(edges + 1) % len(ring)] - ring[edges]
    return edges, start[:, 0] + (y - start[:, 1]) / step[:, 1] * step[:, 0]
