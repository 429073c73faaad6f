"""Estimation of a lesion's respiratory displacement between b-images."""

import numpy as np

from lesionfield.imageops.filters import blur, correlate, downsample_mean, shift_array
from lesionfield.model.grid import find_bounding_box, make_window

MAX_SHIFT_MM = 15.0  # along each axis
_TYPICAL_SHIFT_MM = 5.0
_CONTEXT_MM = 7.0  # the width of the Gaussian that weights the tissue around the lesion
_SMOOTH_MM = 1.0
_CELL_MM = 2.5
_MAX_CELLS = 14  # across the lesion
_SAMPLE_MM3 = 200.0  # the tissue volume of one independent observation, if the residual is only noise
_MAX_SAMPLES = 400
_MAX_RELATIVE_INTENSITY = 1.2  # times the lesion's level


def find_shifts(
    images: np.ndarray, mask: np.ndarray, spacing_mm: np.ndarray, b_values: np.ndarray, reference_index: int
) -> np.ndarray:
    """Estimate the shift in voxels of each of `images` from image `reference_index`, which `mask` fits.

    The lesion and its surroundings are matched to the mean of the images aligned so far, in order of
    distance in b. Contrast can vanish or reverse with b, so the score is the variance of one image that a
    quadratic function of the other explains. A prior penalises long shifts.
    """
    extent_mm = (
        np.array([axis_slice.stop - axis_slice.start for axis_slice in find_bounding_box(mask)]) * spacing_mm
    )
    factors = np.rint(np.maximum(_CELL_MM, extent_mm / _MAX_CELLS) / spacing_mm)
    factors = np.clip(factors, 1, mask.shape).astype(int)
    cell_mm, coarse_mask = spacing_mm * factors, downsample_mean(mask, factors)
    shifts = np.zeros((len(images), 3))
    if not coarse_mask.any():  # the mask lies in edge voxels that binning discards
        return shifts
    context = blur(coarse_mask, _CONTEXT_MM / cell_mm)
    weights = np.clip(8 * context / context.max() - 0.2, 0, 1)
    coarse = [
        _normalise_image(image, coarse_mask, weights)
        for image in blur(downsample_mean(images, factors), _SMOOTH_MM / cell_mm)
    ]
    window = find_bounding_box(weights > 0)
    samples = min(weights.sum() * cell_mm.prod() / _SAMPLE_MM3, _MAX_SAMPLES)
    weights = weights[window] / weights.sum()

    search_radius = np.ceil(MAX_SHIFT_MM / cell_mm).astype(int)
    search_window = tuple(
        slice(axis_slice.start, axis_slice.stop + 2 * n)
        for axis_slice, n in zip(window, search_radius, strict=True)
    )
    steps = np.ix_(*(np.arange(-n, n + 1) * mm for n, mm in zip(search_radius, cell_mm, strict=True)))
    # The negative log of a heavy-tailed prior: most shifts are short, a bad breath-hold is not.
    penalty = 4 * np.log1p(sum(step**2 for step in steps) / _TYPICAL_SHIFT_MM**2)

    # Amplifying the noise-free mask component of the image stabilises the match of a small lesion.
    mask_component = _build_basis(blur(coarse_mask, _SMOOTH_MM / cell_mm)[window], weights)[1]
    template = coarse[reference_index][window] + 2 * mask_component * np.vdot(
        weights * mask_component, coarse[reference_index][window]
    )
    for index in np.argsort(np.abs(b_values - b_values[reference_index]), kind="stable"):
        if index == reference_index:
            continue
        target = np.pad(coarse[index], search_radius[:, None], "edge")[search_window]
        fit = _compute_log_likelihood(target, template, weights)
        best = _find_peak_index(samples * fit - penalty)
        candidate = target[make_window(best, best + weights.shape)]
        noise_fraction = _estimate_noise_fraction(candidate, template, weights, int(spacing_mm.argmax()))
        # A poor match that leaves anatomy unexplained, as at the cortex, is weak evidence of motion.
        confidence = max(noise_fraction**3, (-np.expm1(-2 * fit.max())) ** 3)
        shifts[index] = (
            _refine_peak(fit, _find_peak_index(samples * confidence * fit - penalty), confidence)
            - search_radius
        )
        template = template + shift_array(coarse[index], -shifts[index])[window]
    return shifts * factors


def _normalise_image(image: np.ndarray, coarse_mask: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Scale `image` by the lesion's intensity, and clip it so that bright structures do not dominate."""
    level = max(
        np.percentile(image[coarse_mask >= coarse_mask.max() / 2], 75), np.median(image[weights > 0]), 1e-12
    )
    return np.minimum(image / np.float32(level), _MAX_RELATIVE_INTENSITY) - np.float32(0.75)


def _build_basis(template: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Orthonormalise a constant, `template` and its square under `weights`. Degenerate vectors are zero."""
    basis = [np.ones_like(template)]
    for power in (template, template**2):
        for earlier in basis:
            power = power - np.vdot(weights * earlier, power) * earlier
        length = np.sqrt(np.vdot(weights * power, power))
        basis.append(power / length if length > 1e-4 else 0 * power)
    return np.stack(basis)


def _compute_log_likelihood(target: np.ndarray, template: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return, per shift, the log-likelihood per observation of a quadratic relation between the images."""
    kernels = weights * _build_basis(template, weights)
    squares = target**2
    (mean, linear, quadratic), (second, cross_moment) = (
        correlate(target, kernels),
        correlate(squares, kernels[:2]),
    )
    third, fourth = correlate(np.stack([squares * target, squares**2]), weights)
    variance = np.maximum(second - mean**2, 1e-4)
    skew = (third - mean * second) / variance
    quadratic_variance = np.maximum(fourth - second**2 - skew**2 * variance, 1e-4)
    forward = (linear**2 + quadratic**2) / variance
    backward = linear**2 / variance + (cross_moment - skew * linear) ** 2 / quadratic_variance
    return -np.log1p(-np.clip([forward, backward], 0, 0.999)).mean(axis=0) / 2


def _estimate_noise_fraction(
    target: np.ndarray, template: np.ndarray, weights: np.ndarray, slice_axis: int
) -> float:
    """Return the noise fraction of the residual, 0..1. Unlike noise, anatomy correlates across slices."""
    basis = _build_basis(template, weights)
    residual = target - np.tensordot((basis * weights * target).sum(axis=(1, 2, 3)), basis, 1)
    residual = (residual * np.sqrt(weights)).swapaxes(0, slice_axis)
    autocorrelation = max(float(np.vdot(residual[1:], residual[:-1])), 0) / (
        float(np.vdot(residual, residual)) + 1e-12
    )
    return 1 - autocorrelation


def _find_peak_index(scores: np.ndarray) -> np.ndarray:
    return np.array(np.unravel_index(scores.argmax(), scores.shape))


def _refine_peak(fit: np.ndarray, peak_index: np.ndarray, confidence: float) -> np.ndarray:
    """Refine `peak_index` in `fit` by linear peak interpolation. A parabola is biased to whole slices.

    If the prior rejected a better neighbour, the index moves towards it only at high `confidence`.
    """
    explained, refined = -np.expm1(-2 * fit), peak_index.astype(float)
    for axis, step in enumerate(np.eye(3, dtype=int)):
        if 0 < peak_index[axis] < fit.shape[axis] - 1:
            before, centre, after = (explained[tuple(peak_index + k * step)] for k in (-1, 0, 1))
            if (slope := centre - min(before, after)) > 1e-4 and max(
                before, after
            ) < centre + 0.02 + confidence**2:
                refined[axis] += np.clip((after - before) / (2 * slope), -0.5, 0.5)
    return refined
