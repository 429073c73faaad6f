"""A lesion's shape, heterogeneity and neighbours, and an observer's delineation error."""

from dataclasses import dataclass

import numpy as np

from lesionfield.segmentation.auto.inputs import Floats
from lesionfield.training.scenes.canvas import Canvas, apply_ramp, blend, unite_smoothly
from lesionfield.training.scenes.sampling import RandomSampler, Vector

ORIGIN = np.zeros(3)


@dataclass(frozen=True)
class Ellipsoid:
    """A lesion's size and orientation, which determine its canvas."""

    radii_mm: Vector
    rotation: Vector

    @classmethod
    def sample(cls, rng: RandomSampler, diameter_mm: float, eccentricity: float) -> Ellipsoid:
        """Return an ellipsoid with the volume of a sphere of `diameter_mm`."""
        stretch = rng.generator.normal(0, eccentricity, 3)
        return cls(diameter_mm / 2 * np.exp(stretch - stretch.mean()), rng.rotation())

    @property
    def radius_mm(self) -> float:
        """The radius of a sphere of the same volume."""
        return float(self.radii_mm.prod() ** (1 / 3))

    @property
    def half_extent_mm(self) -> Vector:
        """Half the bounding box."""
        return np.linalg.norm(self.rotation * self.radii_mm, axis=1)

    def get_surface_point_mm(self, direction: Vector) -> Vector:
        """Return the intersection of the surface with a ray from the centre."""
        return direction / np.linalg.norm(direction @ self.rotation / self.radii_mm)


def make_lobulated_shape(canvas: Canvas, body: Ellipsoid, roughness: float) -> Floats:
    """Return the ellipsoid with lobes, concavities and ripples. `roughness` is from 0 to 1.5."""
    rng, radius_mm = canvas.rng, body.radius_mm
    lobes = rng.integer(1, 4) if rng.bernoulli(0.75 * roughness + 0.05) else 0
    shape = canvas.make_ellipsoid(ORIGIN, body.radii_mm * (1 - 0.06 * lobes), body.rotation)
    for _ in range(lobes):
        centre_mm = body.get_surface_point_mm(rng.direction()) * rng.uniform(0.4, 0.85)
        lobe = canvas.sample_ellipsoid(centre_mm, radius_mm * rng.uniform(0.25, 0.6), 0.25)
        shape = unite_smoothly(shape, lobe, radius_mm * rng.uniform(0.05, 0.4))
    for _ in range(rng.integer(1, 2) if rng.bernoulli(0.35 * roughness) else 0):
        dent_mm = radius_mm * rng.uniform(0.4, 1.2)
        direction = rng.direction()
        centre_mm = body.get_surface_point_mm(direction) * rng.uniform(0.45, 0.8) + direction * dent_mm
        shape = -unite_smoothly(-shape, canvas.sample_ellipsoid(centre_mm, dent_mm), 0.2 * radius_mm)
    ripples = canvas.sample_noise(radius_mm * rng.uniform(0.3, 0.55)) * rng.uniform(0.04, 0.17)
    ripples += canvas.sample_noise(radius_mm * rng.uniform(0.08, 0.2)) * rng.uniform(0.01, 0.1)
    if roughness > 0.6 and rng.bernoulli(0.5):
        ripples += canvas.sample_noise(radius_mm * rng.uniform(0.04, 0.09)) * rng.uniform(0.02, 0.07)
    return shape + ripples * (roughness * radius_mm)


def make_necrotic_core(canvas: Canvas, body: Ellipsoid, shape: Floats, irregularity: float) -> Floats:
    """Return the coverage of a necrotic core. A high `irregularity` interrupts the viable rim."""
    rng, radius_mm = canvas.rng, float(np.sort(body.radii_mm)[:2].mean())
    rim_mm = radius_mm * rng.uniform(0.18, 0.6)
    core = shape + rim_mm + canvas.sample_noise(radius_mm * rng.uniform(0.18, 0.5)) * (irregularity * rim_mm)
    core += canvas.project_mm(rng.direction() * rng.uniform(0, 0.5) * irregularity)
    return canvas.compute_coverage(core, radius_mm * rng.uniform(0.03, 0.35))


def make_heterogeneity(canvas: Canvas, radius_mm: float, strength: float) -> Floats:
    """Return a log-normal factor with a coarse and a fine component."""
    rng = canvas.rng
    field = canvas.sample_noise(radius_mm * rng.uniform(0.3, 0.8)) * (strength * rng.uniform(0.4, 1))
    field += canvas.sample_noise(radius_mm * rng.uniform(0.08, 0.22)) * (strength * rng.uniform(0.2, 0.9))
    return np.exp(field)


def place_neighbour(canvas: Canvas, body: Ellipsoid, radius_mm: float) -> Floats:
    """Return an ellipsoid that touches the lesion or lies near it, and record its centre."""
    rng = canvas.rng
    direction = rng.direction()
    gap_mm = rng.log_uniform(1, max(12.0, 0.7 * canvas.reach_mm)) + 0.04 * body.radius_mm
    canvas.neighbours_mm.append(body.get_surface_point_mm(direction) + direction * (radius_mm + gap_mm))
    return canvas.sample_ellipsoid(canvas.neighbours_mm[-1], radius_mm, 0.12)


def add_hot_neighbours(
    canvas: Canvas, body: Ellipsoid, uptake: Floats, level: float, probability: float
) -> Floats:
    """Add nodes, other lesions or an avid organ to `uptake`. Return their coverage."""
    rng, total_coverage = canvas.rng, canvas.make_constant(0)
    for _ in range(rng.integer(1, 3) if rng.bernoulli(probability) else 0):
        radius_mm = rng.log_uniform(3, 12) if rng.bernoulli(0.65) else rng.log_uniform(10, 45)
        coverage = canvas.compute_coverage(place_neighbour(canvas, body, radius_mm))
        blend(uptake, coverage, level * rng.log_uniform(0.4, 2.5))
        np.maximum(total_coverage, coverage, out=total_coverage)
    return total_coverage


def extend_across_slices(canvas: Canvas, shape: Floats, reach_mm: float) -> Floats:
    """Extend a shape by up to two voxels at both ends, as slice-wise delineation does."""
    longer = shape.copy()
    longer[2:-2] = np.minimum(shape[2:-2], np.minimum(shape[4:], shape[:-4]))
    return shape + min(1.0, reach_mm / (2 * canvas.voxel_mm)) * (longer - shape)


def add_observer_error(canvas: Canvas, body: Ellipsoid, shape: Floats, error_scale: float) -> Floats:
    """Return a shape with a smooth random error, an offset and up to two local errors."""
    rng, radius_mm = canvas.rng, body.radius_mm
    error_mm = error_scale * (1.2 + 0.035 * radius_mm)
    reference = shape + canvas.sample_noise(radius_mm * rng.uniform(0.25, 0.6)) * error_mm
    reference += canvas.project_mm(rng.direction() * rng.uniform(0, 2) * error_mm / radius_mm)
    for _ in range(rng.integer(1, 2) if rng.bernoulli(0.55 * error_scale) else 0):
        centre_mm = body.get_surface_point_mm(rng.direction(across=1.7))
        patch = apply_ramp(
            canvas.sample_ellipsoid(centre_mm, radius_mm * rng.uniform(0.5, 1)) / -(0.7 * radius_mm)
        )
        reference += patch * (radius_mm * rng.uniform(0.15, 0.45) * rng.choice(-1, 1))
    return reference
