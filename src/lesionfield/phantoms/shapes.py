"""Implicit solids in body coordinates, and their rasterisation on any grid."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from lesionfield.model import Grid
from lesionfield.model.grid import make_window

_SLAB_VOXELS = 1 << 20


@dataclass(frozen=True, eq=False)
class Shape:
    """A solid.

    Attributes:
        low: The lowest x, y and z that it reaches.
        high: The highest x, y and z.
        depth: The approximate signed distance in mm of x, y, z from the surface, positive inside.
    """

    low: np.ndarray
    high: np.ndarray
    depth: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]

    def shift_down(self, by_mm: float) -> Shape:
        """Return this shape translated towards the feet by `by_mm`."""
        shift = np.array([0, 0, by_mm])
        return Shape(self.low - shift, self.high - shift, lambda x, y, z: self.depth(x, y, z + by_mm))

    def intersect(self, other: Shape) -> Shape:
        """Return the intersection of this shape with `other`."""
        return Shape(self.low, self.high, lambda *at: np.minimum(self.depth(*at), other.depth(*at)))


def make_ellipsoid(centre: ArrayLike, radii_mm: ArrayLike) -> Shape:
    """Return an axis-aligned ellipsoid at `centre` with `radii_mm`."""
    centre_mm, radii = np.asarray(centre, np.float32), np.broadcast_to(np.asarray(radii_mm, np.float32), 3)

    def depth(*xyz: np.ndarray) -> np.ndarray:
        squares = [
            ((coordinate - c) / r) ** 2 for coordinate, c, r in zip(xyz, centre_mm, radii, strict=True)
        ]
        return (1 - np.sqrt(squares[0] + squares[1] + squares[2])) * np.median(radii)

    return Shape(centre_mm - radii, centre_mm + radii, depth)


def make_tube(start: ArrayLike, end: ArrayLike, radius_mm: float) -> Shape:
    """Return a capsule of `radius_mm` from `start` to `end`."""
    ends = np.array([start, end], np.float32)
    line = ends[1] - ends[0]

    def depth(*xyz: np.ndarray) -> np.ndarray:
        x, y, z = (coordinate - c for coordinate, c in zip(xyz, ends[0], strict=True))
        fraction = np.clip((x * line[0] + y * line[1] + z * line[2]) / (line @ line), 0, 1)
        squared = (
            (x - fraction * line[0]) ** 2 + (y - fraction * line[1]) ** 2 + (z - fraction * line[2]) ** 2
        )
        return float(radius_mm) - np.sqrt(squared)

    return Shape(ends.min(0) - radius_mm, ends.max(0) + radius_mm, depth)


def make_column(sections: ArrayLike) -> Shape:
    """Return a vertical solid through rounded `sections`, each: z, half width, half depth, centre y."""
    heights, widths, depths, centres = np.asarray(sections, float).T

    def depth(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
        a, b, centre_mm = (
            np.interp(z, heights, line).astype(np.float32) for line in (widths, depths, centres)
        )
        u, v = (x / a) ** 2, ((y - centre_mm) / b) ** 2
        side = (1 - np.sqrt(np.sqrt(u * (u + 1.2 * v) + v * v))) * b
        return np.minimum(side, np.minimum(z - float(heights[0]), float(heights[-1]) - z))

    low = np.array([-widths.max(), (centres - depths).min(), heights[0]])
    return Shape(low, np.array([widths.max(), (centres + depths).max(), heights[-1]]), depth)


def make_lobed_sphere(centre: ArrayLike, diameter_mm: float, seed: int) -> Shape:
    """Return a lobed sphere whose form depends only on `seed`, and not on `diameter_mm`."""
    rng = np.random.default_rng(seed)
    waves = rng.normal(0, 2.0, (6, 3)).astype(np.float32)
    phases = rng.uniform(0, 2 * np.pi, 6).astype(np.float32)
    centre_mm, radius = np.asarray(centre, np.float32), diameter_mm / 2

    def depth(*xyz: np.ndarray) -> np.ndarray:
        offsets = np.stack(np.broadcast_arrays(*xyz), axis=-1) - centre_mm
        distance = np.linalg.norm(offsets, axis=-1) + 1e-6
        lobes = np.sin((offsets / distance[..., None]) @ waves.T + phases).mean(axis=-1)
        return radius * (1 + 0.3 * lobes) - distance

    return Shape(centre_mm - 1.3 * radius, centre_mm + 1.3 * radius, depth)


def make_vessel_tree(
    root: ArrayLike, direction: ArrayLike, length_mm: float, radius_mm: float, inside: Shape, seed: int
) -> list[Shape]:
    """Return tubes that branch and narrow from `root`, and end within the shape `inside`."""
    rng = np.random.default_rng(seed)
    tubes, tips = [], [(np.asarray(root, float), np.asarray(direction, float), length_mm, radius_mm)]
    while tips:
        start, unit_direction, length, radius = tips.pop()
        unit_direction = unit_direction / np.linalg.norm(unit_direction)
        end = start + length * unit_direction
        if radius < 0.9 or inside.depth(*end) < 3:
            continue
        tubes.append(make_tube(start, end, radius))
        lateral = np.cross(unit_direction, rng.normal(size=3))
        lateral *= 0.65 / np.linalg.norm(lateral)
        tips += [(end, unit_direction + side * lateral, 0.78 * length, 0.73 * radius) for side in (-1, 1)]
    return tubes


def compute_positions(grid: Grid) -> list[np.ndarray]:
    """Return the x, y and z of each voxel of `grid`, as broadcastable arrays."""
    indices = np.ix_(*(np.arange(n, dtype=np.float32) for n in grid.shape))
    coordinates = [np.full((1, 1, 1), at, np.float32) for at in grid.origin]
    for (index_axis, patient_axis), step in np.ndenumerate(grid.steps):
        if step:
            coordinates[patient_axis] = coordinates[patient_axis] + indices[index_axis] * float(step)
    return coordinates


def rasterise_shapes(
    grid: Grid, layers: Sequence[tuple[Shape, float]], background: float, dtype: type
) -> np.ndarray:
    """Rasterise `layers` of (shape, value) on `grid` in order, with edges one voxel wide."""
    image: np.ndarray = np.empty(grid.shape, dtype)
    edge_mm = float(np.median(grid.spacing_mm))
    centres = grid.to_index([[(shape.low + shape.high) / 2] for shape, _ in layers])[:, 0]
    sizes = np.array([shape.high - shape.low for shape, _ in layers]) / 2 + edge_mm
    half_extents = sizes @ np.abs(np.array(grid.axes)).T / grid.spacing_mm
    starts, stops = (
        np.maximum(np.ceil(centres - half_extents), 0),
        np.minimum(np.floor(centres + half_extents) + 1, grid.shape),
    )
    thickness = max(_SLAB_VOXELS // (grid.shape[1] * grid.shape[2]), 1)
    for first in range(0, grid.shape[0], thickness):
        slab_grid = grid.crop((slice(first, first + thickness), slice(None), slice(None)))
        slab = np.full(slab_grid.shape, background, np.float32)
        low, high = np.maximum(starts - (first, 0, 0), 0), np.minimum(stops - (first, 0, 0), slab.shape)
        for layer in np.flatnonzero((high > low).all(axis=1)).tolist():
            (shape, value), window = layers[layer], make_window(low[layer], high[layer])
            coverage = np.clip(shape.depth(*compute_positions(slab_grid.crop(window))) / edge_mm + 0.5, 0, 1)
            slab[window] += coverage * (float(value) - slab[window])
        image[first : first + thickness] = slab
    return image
