"""Linear filters for small crops, in NumPy alone: importing SciPy would take longer than all measuring."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

_AXES = (-3, -2, -1)


def correlate(values: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """Sum `values` times `kernel` at each offset where the kernel fits. Leading axes broadcast."""
    size = [_get_fast_length(length) for length in values.shape[-3:]]
    spectra = [np.fft.rfftn(array.astype(np.float32), size, _AXES) for array in (values, kernel)]
    sums = np.fft.irfftn(spectra[0] * spectra[1].conj(), size, _AXES)
    slices, rows, columns = np.subtract(values.shape[-3:], kernel.shape[-3:]) + 1
    return sums[..., :slices, :rows, :columns]


def _get_fast_length(length: int) -> int:
    """Return the smallest FFT length of at least `length` that has no prime factor above 5."""
    while 30**12 % length:
        length += 1
    return length


def blur(values: np.ndarray, sigma: ArrayLike) -> np.ndarray:
    """Smooth the last three axes of `values` by a Gaussian of `sigma` voxels, renormalised at the edges."""
    matrices = []
    for length, width in zip(values.shape[-3:], np.asarray(sigma), strict=True):
        distances = np.abs(np.arange(length)[:, None] - np.arange(length)) / max(width, 1e-3)
        weights = np.exp(-0.5 * np.minimum(distances, 5) ** 2) * (distances < 4)
        matrices.append(weights / weights.sum(axis=1, keepdims=True))
    return apply_per_axis(values, matrices)


def shift_array(values: np.ndarray, offset: ArrayLike, variances: ArrayLike = (0, 0, 0)) -> np.ndarray:
    """Shift the last three axes of `values` by `offset` voxels, with linear interpolation and repeated edges.

    `variances`, in voxels² up to 1/2, add a slight blur along each axis.
    """
    matrices = []
    for length, step, variance in zip(
        values.shape[-3:], np.asarray(offset), np.asarray(variances), strict=True
    ):
        sources = np.clip(np.arange(length) - step + [[-1], [0], [1]], 0, length - 1)
        before, at, after = np.maximum(1 - np.abs(sources[..., None] - np.arange(length)), 0)
        matrices.append(at + variance / 2 * (before - 2 * at + after))
    return apply_per_axis(values, matrices)


def apply_per_axis(values: np.ndarray, matrices: Sequence[np.ndarray]) -> np.ndarray:
    """Apply a separable filter: one (output, input) matrix of `matrices` per last three axes of `values`.

    The products are in float64 and the result in float32. BLAS's order of summation depends on its thread
    count, and the final rounding removes that difference.
    """
    slices, rows, columns = (matrix.astype(np.float64, copy=False) for matrix in matrices)
    lines = values.astype(np.float64, copy=False).reshape(-1, values.shape[-1]) @ columns.T
    planes = rows @ lines.reshape(*values.shape[:-1], -1)
    stacked = slices @ planes.reshape(*planes.shape[:-2], -1)
    return stacked.astype(np.float32).reshape(*stacked.shape[:-1], *planes.shape[-2:])


def downsample_mean(values: np.ndarray, factors: ArrayLike) -> np.ndarray:
    """Average blocks of `factors` voxels along the last three axes. Incomplete blocks are dropped."""
    sizes = zip(values.shape[-3:], np.asarray(factors), strict=True)
    return apply_per_axis(
        values,
        [
            (np.arange(length) // factor == np.arange(length // factor)[:, None]) / factor
            for length, factor in sizes
        ],
    )


def shift_spline(values: np.ndarray, offset: ArrayLike) -> np.ndarray:
    """Like `shift_array`, but by a quadratic B-spline, whose blur is the same for every `offset`."""
    matrices = []
    for length, step in zip(values.shape[-3:], np.asarray(offset), strict=True):
        distances = np.abs(np.clip(np.arange(length) - step, 0, length - 1)[:, None] - np.arange(length))
        weights = np.where(distances < 0.5, 0.75 - distances**2, 0.5 * np.maximum(1.5 - distances, 0) ** 2)
        matrices.append(weights / weights.sum(axis=1, keepdims=True))
    return apply_per_axis(values, matrices)
