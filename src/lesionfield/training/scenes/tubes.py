"""Vessels and spicules: many thin, tapering tubes."""

import numba
import numpy as np

from lesionfield.segmentation.auto.inputs import Floats
from lesionfield.training.scenes.canvas import Canvas
from lesionfield.training.scenes.sampling import Vector

Tube = tuple[Vector, Vector, float, float]
"""Start and end, then the radius at each, all in millimetres."""


def rasterise_tubes(canvas: Canvas, tubes: list[Tube]) -> Floats:
    """Return the fraction of each voxel that `tubes` fill."""
    coverage = canvas.make_constant(0)
    if tubes:
        rows = np.array([(*start, *end, first, last) for start, end, first, last in tubes])
        rows[:, :6] -= np.tile(canvas.origin_mm, 2)
        _rasterise(coverage, rows / canvas.voxel_mm)
    return coverage


def grow_vessel_tree(canvas: Canvas, start_mm: Vector, heading: Vector, radius_mm: float) -> list[Tube]:
    """Return a vessel that bends, branches and tapers."""
    rng = canvas.rng
    tubes: list[Tube] = []
    tips = [(start_mm, heading, radius_mm)]
    while tips and len(tubes) < 9:
        start_mm, heading, radius_mm = tips.pop(0)
        end_mm = start_mm + heading * rng.uniform(4, 9) * (radius_mm + 0.7)
        tubes.append((start_mm, end_mm, radius_mm, 0.85 * radius_mm))
        for _ in range(rng.integer(1, 2) if radius_mm > 0.35 else 0):
            turned = heading + 0.6 * rng.direction()
            tips.append((end_mm, turned / np.linalg.norm(turned), radius_mm * rng.uniform(0.55, 0.85)))
    return tubes


def scatter_vessels(canvas: Canvas, trees: int, max_radius_mm: float) -> list[Tube]:
    """Return vessel trees at random positions on the canvas."""
    rng, tubes = canvas.rng, []
    for _ in range(trees):
        heading = rng.direction()
        start_mm = canvas.reach_mm * (rng.generator.uniform(-1, 1, 3) - 0.4 * heading)
        tubes += grow_vessel_tree(
            canvas, start_mm, heading, rng.log_uniform(0.25 * max_radius_mm, max_radius_mm)
        )
    return tubes


@numba.njit(cache=True, fastmath=True)
def _rasterise(coverage: Floats, rows: Vector) -> None:
    for z0, y0, x0, z1, y1, x1, first, last in rows:
        pad = max(first, last) + 1
        dz, dy, dx = z1 - z0, y1 - y0, x1 - x0
        inverse = 1 / (dz * dz + dy * dy + dx * dx + 1e-9)
        depth, height, width = coverage.shape
        for z in range(max(0, int(min(z0, z1) - pad)), min(depth, int(max(z0, z1) + pad) + 1)):
            for y in range(max(0, int(min(y0, y1) - pad)), min(height, int(max(y0, y1) + pad) + 1)):
                for x in range(max(0, int(min(x0, x1) - pad)), min(width, int(max(x0, x1) + pad) + 1)):
                    a, b, c = z - z0, y - y0, x - x0
                    t = min(1.0, max(0.0, (a * dz + b * dy + c * dx) * inverse))
                    squared = (a - t * dz) ** 2 + (b - t * dy) ** 2 + (c - t * dx) ** 2
                    if squared < pad * pad:
                        radius = first + t * (last - first)
                        # A tube thinner than a voxel is rendered wider and fainter.
                        reference = max(radius, 0.6)
                        filled = min(1.0, reference + 0.5 - np.sqrt(squared)) * (radius / reference) ** 2
                        coverage[z, y, x] = max(coverage[z, y, x], filled)
