"""A mask's volume and diameters."""

import math

import numpy as np
from numpy.typing import ArrayLike

from lesionfield.model import Grid, Measurements, Point, Volume
from lesionfield.model.grid import to_point

_BLOCK_POINTS = 256  # rows of the distance matrix that are computed at once
_EDGE_ERROR_VOXELS = 0.08  # the between-scan SD of the whole boundary's position


def measure_size(mask: Volume, edge_grid: Grid) -> dict[str, float]:
    """Measure the volume of `mask`, its longest 3-D diameter, and that in the plane nearest to axial.

    Diameters run between the centres of outer voxel faces, which are the vertices of IBSI's surface mesh.
    `edge_grid` is the grid of the image that shows the lesion's edge.
    """
    faces = _find_outer_faces(mask.array, (0, 1, 2)) * mask.grid.spacing_mm
    return {
        "volume_ml": compute_volume_ml(mask),
        "volume_error_ml": _compute_surface_mm2(mask)
        * _EDGE_ERROR_VOXELS
        * math.cbrt(1000 * edge_grid.voxel_ml)
        / 1000,
        "longest_diameter_mm": compute_max_distance(faces),
        "longest_axial_diameter_mm": _compute_pair_distance(_find_farthest_axial_pair(mask)),
    }


def compute_volume_ml(mask: Volume) -> float:
    """Return the voxel count of `mask` times the voxel volume."""
    return int(np.count_nonzero(mask.array)) * mask.grid.voxel_ml


def compute_volume_change_interval(
    before: Measurements, after: Measurements, rc_percent: float | None = None
) -> tuple[float, float]:
    """Return the 95% interval of the volume change in percent. `rc_percent` overrides the error model."""
    errors = (measurements.volume_error_ml / measurements.volume_ml for measurements in (before, after))
    half_width = rc_percent / 100 if rc_percent else 1.96 * math.hypot(*errors)
    low, high = (
        100 * (after.volume_ml / before.volume_ml * math.exp(offset) - 1)
        for offset in (-half_width, half_width)
    )
    return low, high


def _compute_surface_mm2(mask: Volume) -> float:
    """Return 2/3 of the outer face area of `mask`: voxel faces overestimate a smooth surface by 50%."""
    padded, voxel_mm3 = np.pad(mask.array, 1), 1000 * mask.grid.voxel_ml
    faces = [np.count_nonzero(np.diff(padded, axis=axis)) for axis in range(3)]
    return float(np.dot(faces, voxel_mm3 / np.array(mask.grid.spacing_mm))) / 1.5


def find_axial_diameter_ends(mask: Volume) -> tuple[Point, Point]:
    """Return the endpoints of the longest axial diameter of `mask`."""
    start, end = mask.grid.to_patient(_find_farthest_axial_pair(mask) / mask.grid.spacing_mm)
    return to_point(start), to_point(end)


def compute_max_distance(points: ArrayLike) -> float:
    """Return the maximum pairwise distance between `points`."""
    return _compute_pair_distance(_find_farthest_pair(np.asarray(points)))


def _find_outer_faces(voxels: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """Return the face centres, as indices, of the `voxels` that are on the boundary along all `axes`."""
    ends = voxels.copy()
    for axis in axes:
        line = voxels.swapaxes(0, axis)
        ends.swapaxes(0, axis)[1:-1] &= ~(line[:-2] & line[2:])
    centres = np.transpose(np.unravel_index(np.flatnonzero(ends), ends.shape))
    half_steps = np.eye(3)[list(axes)] / 2
    return (centres[:, None] + np.concatenate([half_steps, -half_steps])).reshape(-1, 3)


def _find_farthest_axial_pair(mask: Volume) -> np.ndarray:
    """Return the longest axial chord of `mask`, in mm along its axes. The widest slices go first."""
    axial_axis = mask.grid.axial_axis
    faces = _find_outer_faces(mask.array, tuple(axis for axis in range(3) if axis != axial_axis))
    faces = faces[np.argsort(faces[:, axial_axis], kind="stable")] * mask.grid.spacing_mm
    starts = np.flatnonzero(np.diff(faces[:, axial_axis], prepend=-1))
    planes = np.split(faces, starts[1:])
    bounds = np.linalg.norm(np.maximum.reduceat(faces, starts) - np.minimum.reduceat(faces, starts), axis=1)
    pair = faces[[0, 0]]
    for plane in np.argsort(-bounds):
        if bounds[plane] <= _compute_pair_distance(pair):
            break
        pair = _find_farthest_pair(planes[plane], pair)
    return pair


def _find_farthest_pair(points: np.ndarray, *candidates: np.ndarray) -> np.ndarray:
    """Return the exact farthest pair of `points`, or one of `candidates` if that is longer.

    An initial estimate prunes the points that are too near the centre to be in a longer pair.
    """
    extreme = points[_compute_squared_norms(points - points[0]).argmax()]
    pair = max(
        np.array([extreme, points[_compute_squared_norms(points - extreme).argmax()]]),
        *candidates,
        points[[0, 0]],
        key=_compute_pair_distance,
    )
    centre = (points.min(0) + points.max(0)) / 2
    radii = np.sqrt(_compute_squared_norms(points - centre))
    outer = np.flatnonzero(radii + radii.max() > _compute_pair_distance(pair))
    outer = outer[np.argsort(-radii[outer])]
    points, radii = points[outer] - centre, radii[outer]
    for start in range(0, len(points), _BLOCK_POINTS):
        block = slice(start, start + _BLOCK_POINTS)
        partners = slice(start, int(np.count_nonzero(radii + radii[start] > _compute_pair_distance(pair))))
        if partners.stop <= start:
            break
        squares = radii[block, None] ** 2 + radii[partners] ** 2 - 2 * points[block] @ points[partners].T
        best = start + np.array(np.unravel_index(squares.argmax(), squares.shape))
        pair = max(pair, points[best] + centre, key=_compute_pair_distance)
    return pair


def _compute_pair_distance(pair: np.ndarray) -> float:
    return math.dist(*pair)


def _compute_squared_norms(vectors: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", vectors, vectors)
