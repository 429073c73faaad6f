"""Scanner models: blur, voxel averaging, misregistration and noise."""

from dataclasses import dataclass, replace

import numpy as np

from lesionfield.imageops.filters import apply_per_axis
from lesionfield.model import Grid, Volume
from lesionfield.segmentation.auto.inputs import Floats
from lesionfield.training.scenes.canvas import Canvas
from lesionfield.training.scenes.sampling import Vector, evaluate_gaussian, sample_smooth_noise
from lesionfield.training.scenes.scene import AXES

_FWHM_PER_SIGMA = 2.355


@dataclass(frozen=True)
class Scanner:
    """A voxel grid over a canvas. Along an axis where it would be finer, it is the canvas's own."""

    canvas: Canvas
    nominal_mm: Vector
    axes_mm: list[Vector]

    @classmethod
    def sample(cls, canvas: Canvas, slice_mm: float, pixel_mm: float) -> Scanner:
        """Return a scanner with these voxels, at a random offset."""
        nominal_mm = np.array([slice_mm, pixel_mm, pixel_mm])
        axes_mm = []
        for axis_mm, step_mm in zip(canvas.axes_mm, nominal_mm, strict=True):
            if step_mm <= canvas.voxel_mm:
                axes_mm.append(axis_mm.astype(float))
            else:
                start_mm = axis_mm[0] + step_mm * canvas.rng.uniform(-0.5, 0.5)
                axes_mm.append(np.arange(start_mm, axis_mm[-1] + step_mm / 2, step_mm))
        return cls(canvas, nominal_mm, axes_mm)

    @property
    def spacing_mm(self) -> Vector:
        """The size of the grid's voxels."""
        return np.maximum(self.nominal_mm, self.canvas.voxel_mm)

    def acquire(
        self, phantom: Floats, fwhm_mm: Vector | float = 0.0, shift_mm: Vector | float = 0.0
    ) -> Volume:
        """Return `phantom` blurred, shifted and averaged over each voxel."""
        voxel_mm, matrices = self.canvas.voxel_mm, []
        sigmas_mm, shifts_mm = np.ones(3) * fwhm_mm / _FWHM_PER_SIGMA, np.ones(3) * shift_mm
        for axis, source_mm in enumerate(self.canvas.axes_mm):
            target_mm = np.clip(self.axes_mm[axis] - shifts_mm[axis], source_mm[0], source_mm[-1])
            reach_mm = (self.spacing_mm[axis] + voxel_mm) / 2
            average = np.clip(reach_mm - np.abs(target_mm[:, None] - source_mm), 0, voxel_mm)
            blur = evaluate_gaussian((source_mm[:, None] - source_mm) / max(sigmas_mm[axis], 1e-3))
            matrix = average @ (blur / blur.sum(axis=1, keepdims=True))
            matrices.append((matrix / matrix.sum(axis=1, keepdims=True)).astype(np.float32))
        origin_mm = np.array([axis_mm[0] for axis_mm in self.axes_mm])
        return Volume(
            Grid.of([len(m) for m in matrices], self.spacing_mm, origin_mm, AXES),
            apply_per_axis(phantom, matrices),
        )

    def sample_noise(self, correlation_mm: Vector) -> Floats:
        """Return noise that has unit variance in the nominal voxels, and less in larger ones."""
        shape = tuple(len(axis_mm) for axis_mm in self.axes_mm)
        cell_mm = np.maximum(self.nominal_mm, 3 * correlation_mm)
        averaging = float(np.sqrt(np.minimum(cell_mm / self.spacing_mm, 1).prod()))
        return sample_smooth_noise(self.canvas.rng, shape, correlation_mm / self.spacing_mm) * averaging

    def rasterise(self, coverage: Floats, min_fill: float) -> Volume:
        """Return the voxels filled by over `min_fill`, or the fill itself if the canvas is too coarse."""
        filled = self.acquire(coverage)
        mask = filled.array > min_fill
        if self.canvas.voxel_mm > 2 * self.nominal_mm[1] or mask.sum() < 3:
            return filled
        return replace(filled, voxels=mask.astype(np.float32))


def rasterise_exactly(canvas: Canvas, shape: Floats) -> Volume:
    """Return a shape's coverage on the canvas's grid."""
    return Volume(
        Grid.of(canvas.shape, np.full(3, canvas.voxel_mm), canvas.origin_mm, AXES),
        canvas.compute_coverage(shape),
    )


def sample_ct_scanner(canvas: Canvas, with_pet: bool) -> Scanner:
    """Return a diagnostic CT's grid, or the coarser one of a PET/CT."""
    rng = canvas.rng
    if with_pet:
        slice_mm = rng.choice(1, 1.5, 2, 2.5, 3, 3, 3, 3.27, 3.75, 5)
        return Scanner.sample(canvas, slice_mm, rng.choice(0.8, 0.98, 0.98, 0.98, 1.17, 1.37))
    slice_mm = rng.choice(0.7, 1, 1.25, 1.25, 2, 2.5, 2.5, 2.5, 3, 5)
    return Scanner.sample(canvas, slice_mm, rng.uniform(0.55, 0.98))


def simulate_ct(scanner: Scanner, hu: Floats, max_noise_hu: float) -> Volume:
    """Return a CT with a soft or an edge-enhancing kernel, noise, streaks and shading."""
    rng = scanner.canvas.rng
    pixel_mm = rng.uniform(0.5, 1.7)
    fwhm_mm = np.array([scanner.nominal_mm[0] * rng.uniform(0.1, 0.9), pixel_mm, pixel_mm])
    image = scanner.acquire(hu, fwhm_mm)
    values = image.array
    if scanner.canvas.voxel_mm < 1.2 and rng.bernoulli(0.25):
        wider = scanner.acquire(hu, fwhm_mm * (1, 2.2, 2.2)).array
        values = values + rng.uniform(0.3, 1.2) * (values - wider)
    correlation_mm = np.array([0.2, *rng.generator.uniform(0.3, 1.0, 2)])
    values = values + scanner.sample_noise(correlation_mm) * rng.log_uniform(7, max_noise_hu)
    for correlation_mm in (
        rng.generator.permutation([1, rng.log_uniform(1, 8)]) * rng.log_uniform(1.5, 4),
        np.full(2, 15),
    ):
        widths_voxels = np.array([rng.log_uniform(1.5, 10), *correlation_mm]) / scanner.spacing_mm
        values += sample_smooth_noise(rng, values.shape, widths_voxels) * rng.log_uniform(0.8, 7)
    return replace(image, voxels=values + rng.uniform(-10, 10))


def simulate_pet(
    canvas: Canvas, uptake: Floats, shift_mm: float, breathing_mm: float = 0, modern: bool = False
) -> Volume:
    """Return a PET, smooth or with edge overshoot, misregistered by about `shift_mm`."""
    rng = canvas.rng
    scanner = Scanner.sample(canvas, rng.uniform(1.3, 4.3), rng.uniform(1.3, 3.2 if modern else 5.5))
    width_mm = rng.uniform(3, 7) if modern else rng.uniform(3.8, 8.5)
    fwhm_mm = np.array([np.hypot(width_mm * rng.uniform(0.8, 1.1), breathing_mm), *[width_mm] * 2])
    shift = rng.generator.normal(0, shift_mm, 3) * (1.3, 0.85, 0.85)
    image = scanner.acquire(uptake, fwhm_mm, shift)
    values = image.array
    if rng.bernoulli(0.6 if modern else 0.2):
        wider = scanner.acquire(uptake, 1.7 * fwhm_mm, shift).array
        values = np.maximum(values + rng.uniform(0.2, 1.4) * (values - wider), 0.5 * values)
    noise = scanner.sample_noise(fwhm_mm / _FWHM_PER_SIGMA * rng.uniform(0.2, 1))
    values = values + noise * np.sqrt(np.maximum(values, 0)) * rng.log_uniform(0.04, 0.5 if modern else 0.3)
    return replace(image, voxels=np.maximum(values, 0))


def simulate_dwi(scanner: Scanner, signal: Floats, sigma: float, shift_mm: Vector) -> Volume:
    """Return a magnitude image with Rician noise and signal dropout per slice."""
    rng, pixel_mm = scanner.canvas.rng, scanner.nominal_mm[1]
    blur_mm = pixel_mm * rng.uniform(0.5, 2.0)
    fwhm_mm = np.array([scanner.nominal_mm[0] * rng.uniform(0, 0.5), blur_mm, blur_mm])
    image = scanner.acquire(signal, fwhm_mm, shift_mm)
    loss = np.abs(rng.generator.normal(0, rng.choice(0, 0.04, 0.08, 0.15), len(image.array)))
    values = image.array * np.exp(-loss).astype(np.float32)[:, None, None]
    correlation_mm = np.array([0.1, 1, 1]) * pixel_mm * rng.uniform(0.3, 0.9)
    real, imaginary = (scanner.sample_noise(correlation_mm) for _ in range(2))
    # Where the canvas averages many voxels, the noise shrinks but its floor stays.
    floor = 2 * sigma**2 * max(0.0, 1 - float(real.var()))
    magnitude = np.sqrt((values + sigma * real) ** 2 + (sigma * imaginary) ** 2 + floor)
    return replace(image, voxels=magnitude)
