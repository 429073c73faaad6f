"""The grid on which a scene is rendered, with random shapes and textures.

Shapes are signed distances in millimetres, negative inside, so a scene can be drawn at any
resolution. The lesion's centre is the origin, and the first axis runs across slices.
"""

import numpy as np

from lesionfield.model import Grid
from lesionfield.segmentation.auto.inputs import Floats
from lesionfield.training.scenes.sampling import RandomSampler, Vector, sample_smooth_noise

_MEAN_SIDE = 56
_LONGEST_SIDE = 96


def blend(image: Floats, coverage: Floats, value: Floats | float) -> None:
    """Blend `value` into `image` in place, with `coverage` as the opacity."""
    image += coverage * (value - image)


def apply_ramp(values: Floats) -> Floats:
    """Return 0 below -0.5, 1 above 0.5, and a linear ramp between them."""
    return np.clip(values + 0.5, 0, 1)


def unite_smoothly(first: Floats, second: Floats, fillet_mm: float) -> Floats:
    """Return the union of two shapes, with a fillet at their intersection."""
    overlap = np.maximum(fillet_mm - np.abs(first - second), 0)
    return np.minimum(first, second) - overlap * overlap * (0.25 / fillet_mm)


class Canvas:
    """About 175,000 cubic voxels that cover a cube. `neighbours_mm` lists the other lesions on them."""

    def __init__(self, rng: RandomSampler, cube: Grid, extent_mm: Vector) -> None:
        self.rng = rng
        self.voxel_mm = float(max(np.cbrt(extent_mm.prod()) / _MEAN_SIDE, extent_mm.max() / _LONGEST_SIDE))
        self.shape = tuple(int(side) for side in np.ceil(extent_mm / self.voxel_mm))
        self.origin_mm = cube.centre - self.voxel_mm * (np.array(self.shape) - 1) / 2
        self.axes_mm = [
            (start + self.voxel_mm * np.arange(side)).astype(np.float32)
            for start, side in zip(self.origin_mm, self.shape, strict=True)
        ]
        self.neighbours_mm: list[Vector] = []
        self.reach_mm = float(extent_mm.mean() / 2)

    def make_constant(self, value: float) -> Floats:
        """Return a constant image."""
        return np.full(self.shape, value, np.float32)

    def compute_coverage(self, distance_mm: Floats, edge_mm: float = 0.0) -> Floats:
        """Return the fraction of each voxel that a shape fills, with an edge width of `edge_mm`."""
        return apply_ramp(distance_mm * (-1 / max(self.voxel_mm, edge_mm)))

    def sample_noise(self, correlation_mm: float, stretch: float = 1.0) -> Floats:
        """Return smooth noise of unit variance, or less if it is finer than a voxel. `stretch` scales z."""
        width = correlation_mm / self.voxel_mm
        field = sample_smooth_noise(self.rng, self.shape, np.array([width * stretch, width, width]))
        return field if width > 0.4 else field * (width / 0.4)

    def get_offsets_mm(self, centre_mm: Vector) -> list[Floats]:
        """Return each voxel's offset from a point, as three arrays that broadcast together."""
        z, y, x = (axis - float(at) for axis, at in zip(self.axes_mm, centre_mm, strict=True))
        return [z[:, None, None], y[None, :, None], x[None, None, :]]

    def project_mm(self, direction: Vector) -> Floats:
        """Return the dot product of each voxel's position with `direction`."""
        z, y, x = self.get_offsets_mm(np.zeros(3))
        return z * float(direction[0]) + y * float(direction[1]) + x * float(direction[2])

    def make_ellipsoid(self, centre_mm: Vector, radii_mm: Vector, rotation: Vector | None = None) -> Floats:
        """Return the approximate signed distance to an ellipsoid whose axes are `rotation`'s columns."""
        rotation = self.rng.rotation() if rotation is None else rotation
        form = ((rotation / radii_mm**2) @ rotation.T).astype(np.float32)
        z, y, x = self.get_offsets_mm(centre_mm)
        squared = (2 * form[0, 2] * z + 2 * form[1, 2] * y) + form[2, 2] * x
        squared *= x
        squared += form[0, 0] * z * z + 2 * form[0, 1] * z * y + form[1, 1] * y * y
        distance = np.sqrt(np.abs(squared, out=squared), out=squared)
        distance -= 1
        distance *= float(np.sort(radii_mm)[:2].mean())
        return distance

    def sample_ellipsoid(self, centre_mm: Vector, radius_mm: float, eccentricity: float = 0.2) -> Floats:
        """Return a random ellipsoid of about `radius_mm`."""
        return self.make_ellipsoid(
            centre_mm, radius_mm * np.exp(self.rng.generator.normal(0, eccentricity, 3))
        )

    def sample_cylinder(self, centre_mm: Vector, radius_mm: float, tilt: float | None = None) -> Floats:
        """Return an infinite, slightly elliptic cylinder."""
        radii_mm = radius_mm * np.array([1e3, *np.exp(self.rng.generator.normal(0, 0.13, 2))])
        return self.make_ellipsoid(centre_mm, radii_mm, self.rng.rotation(tilt))
