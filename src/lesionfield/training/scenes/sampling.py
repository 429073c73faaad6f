"""The random variates and noise fields from which training scenes are generated."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from lesionfield.imageops.filters import apply_per_axis
from lesionfield.segmentation.auto.inputs import Floats

Vector = NDArray[np.float64]


class RandomSampler:
    """Returns Python floats, which do not promote float32 arrays to float64."""

    def __init__(self, seed: int | list[int]) -> None:
        self.generator = np.random.default_rng(seed)

    def uniform(self, low: float, high: float) -> float:
        """Return a uniform variate."""
        return low + (high - low) * self.generator.random()

    def log_uniform(self, low: float, high: float) -> float:
        """Return a log-uniform variate between two positive bounds."""
        return low * (high / low) ** self.generator.random()

    def bernoulli(self, probability: float) -> bool:
        """Return true with `probability`."""
        return self.generator.random() < probability

    def integer(self, low: int, high: int) -> int:
        """Return a uniform integer, both bounds included."""
        return int(self.generator.integers(low, high + 1))

    def choice(self, *options: float) -> float:
        """Return one of the arguments, uniformly."""
        return self.element(options)

    def element[T](self, options: Sequence[T]) -> T:
        """Return one of `options`, uniformly."""
        return options[self.integer(0, len(options) - 1)]

    def direction(self, across: float = 1.0) -> Vector:
        """Return a unit vector. `across` under 1 biases it towards the plane of the slices."""
        vector = self.generator.normal(size=3) * (across, 1, 1)
        return vector / np.linalg.norm(vector)

    def rotation(self, tilt: float | None = None) -> Vector:
        """Return any rotation, or one whose first axis tilts by about `tilt` radians."""
        axes = self.generator.normal(size=(3, 3))
        if tilt is not None:
            axes[:, 0] = (1, *(tilt * axes[1:, 0]))
        return np.linalg.qr(axes)[0]


@cache
def _get_noise_block() -> Floats:
    return np.random.default_rng(0).standard_normal((192, 192, 192), dtype=np.float32)


def sample_white_noise(rng: RandomSampler, shape: tuple[int, ...]) -> Floats:
    """Return independent standard normal values, cropped from a cached block."""
    starts = [rng.integer(0, 192 - side) for side in shape]
    return _get_noise_block()[tuple(slice(a, a + side) for a, side in zip(starts, shape, strict=True))]


def sample_smooth_noise(rng: RandomSampler, shape: tuple[int, ...], widths_voxels: Vector) -> Floats:
    """Return noise of unit variance, smoothed by a Gaussian of `widths_voxels`."""
    matrices = []
    for side, width in zip(shape, np.maximum(widths_voxels, 0.25), strict=True):
        step = max(1.0, 1.4 * width)
        knots = np.arange(-step * (1 + (step > 1) * rng.uniform(0, 1)), side + 1.5 * step, step)
        matrix = evaluate_gaussian((np.arange(side)[:, None] - knots) / width)
        matrices.append((matrix / np.linalg.norm(matrix, axis=1, keepdims=True)).astype("f4"))
    return apply_per_axis(sample_white_noise(rng, tuple(m.shape[1] for m in matrices)), matrices)


def evaluate_gaussian(sigmas: np.ndarray) -> np.ndarray:
    """Return a Gaussian of height 1. Its tails are set to zero, since denormal floats are slow."""
    return np.exp(-0.5 * np.minimum(sigmas**2, 40)) * (np.abs(sigmas) < 5)
