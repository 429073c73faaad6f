"""Correction of the b-images around a lesion for the Rician noise floor and for slice dropout."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from lesionfield.imageops.filters import blur, downsample_mean
from lesionfield.model import BImage, Grid

_CONTEXT_MM = (15.0, 35.0, 35.0)  # beyond the crop: the region in which noise and dropout are estimated
_NOISE_LAG_MM = 4.5
_LOCAL_MM = 2.5
_CELL_MM = 6.0
_MIN_SNR = 1.5
_CORRELATED_NOISE_FACTOR = 1.4  # for noise that is correlated between cells, or affects the mask and shifts
_MAD_TO_SD = 1.4826

_MIN_SLICES = 7
_UNWEIGHTED_B = 10.0  # s/mm²
_TISSUE_RELATIVE_SD = 0.04  # of one tissue's signal between neighbouring slices
_SMOOTH_SLICES = 1.5  # slower change than this is anatomy and coil profile
_JUMP_PRIOR_PRECISION = 100.0  # shrinks a jump to zero where there is no tissue
_LOSS_PER_SD = 1.32  # the mean of a half-normal loss, in its standard deviations


@dataclass(frozen=True, eq=False)
class Dropout:
    """The fraction of its signal that each slice of each image retains.

    Attributes:
        factors: The retained fractions, as (image, slice).
        slice_error: Per image, the relative standard error of one slice's factor.
        shared_error: Per image, the relative standard error that is common to all its slices.
        axis: The grid's slice axis.
    """

    factors: np.ndarray
    slice_error: np.ndarray
    shared_error: np.ndarray
    axis: int = 0


@dataclass(frozen=True, eq=False)
class CorrectedImages:
    """Corrected b-images on one crop.

    Attributes:
        images: As (image, slice, row, column).
        sigmas: Per image, the Rician noise in each channel.
        voxel_noise: Per image, the standard deviation that independent voxels would need for their means to
            be as noisy as this image's. Interpolation makes it larger than sigma.
        dropout: The loss that was corrected in the crop's slices.
    """

    images: np.ndarray
    sigmas: np.ndarray
    voxel_noise: np.ndarray
    dropout: Dropout


def correct_signal(dwi: Sequence[BImage], crop: Grid) -> CorrectedImages:
    """Read the images of `dwi` on `crop`, a crop of their grid, and correct them."""
    grid = dwi[0].volume.grid
    spacing_mm = np.array(grid.spacing_mm)
    slice_axis = grid.slice_axis
    context = grid.window_round(crop.corners(), np.roll(_CONTEXT_MM, slice_axis))
    inner = grid.crop(context).window_of(crop)
    context_images = np.stack([np.asarray(image.volume.voxels[context], np.float32) for image in dwi])
    context_images[~np.isfinite(context_images)] = 0  # masked background; NaN at the lesion has been refused

    # A file may store its slices along any axis. From here to the return, they are along the first.
    images, context_images = (
        context_images[:, *inner].swapaxes(1, 1 + slice_axis),
        context_images.swapaxes(1, 1 + slice_axis),
    )
    plane_mm = np.where(np.arange(3) == slice_axis, spacing_mm[0], spacing_mm)[1:]
    rows, columns = np.ceil(_NOISE_LAG_MM / plane_mm).astype(int)
    block = np.clip(np.rint(_CELL_MM / plane_mm), 1, context_images.shape[2:]).astype(int)
    cells = downsample_mean(context_images, (1, *block))
    observed_sigmas = [
        min(estimate_rician_sigma(image, (rows, columns)), _estimate_noise_ceiling(means))
        for image, means in zip(context_images, cells, strict=True)
    ]
    if len(dwi) > 1:
        observed_sigmas[-1] *= _estimate_noise_fraction(
            context_images[-1], context_images[-2], (rows, columns)
        )
    sigmas = _cap_noise_by_higher_b(dwi, observed_sigmas, 1.0)
    cells = _subtract_noise_floor(cells, cells, sigmas)
    cell_noise = _cap_noise_by_higher_b(dwi, [_estimate_noise_sd(image, (1, 1))[0] for image in cells], 1.5)
    cell_noise = np.minimum(cell_noise, sigmas)  # a mean is no noisier than a voxel: the rest is texture
    context_dropout = _estimate_dropout(
        cells, cell_noise, _MIN_SNR * sigmas, np.array([image.b for image in dwi])
    )
    dropout = Dropout(
        context_dropout.factors[:, inner[slice_axis]],
        context_dropout.slice_error,
        context_dropout.shared_error,
        slice_axis,
    )

    images = _subtract_noise_floor(images, blur(images, (0, *(_LOCAL_MM / plane_mm))), sigmas)
    voxel_noise = _CORRELATED_NOISE_FACTOR * cell_noise * np.sqrt(block.prod())
    images /= dropout.factors[:, :, None, None].astype(np.float32)
    return CorrectedImages(images.swapaxes(1, 1 + slice_axis), sigmas, voxel_noise, dropout)


def _estimate_noise_ceiling(cells: np.ndarray) -> float:
    """Return an upper bound on sigma: the noise floor keeps all non-zeroed `cells` above it."""
    positive = cells[cells > 0]
    return float(np.percentile(positive, 10)) if positive.size else 0.0


def _cap_noise_by_higher_b(dwi: Sequence[BImage], noise: Sequence[float], factor: float) -> np.ndarray:
    """Cap each image's `noise` at `factor` times that at higher b, where texture inflates it less."""
    return np.array(
        [
            min(
                [image_noise]
                + [
                    factor * other_noise
                    for other, other_noise in zip(dwi, noise, strict=True)
                    if other.group == image.group and other.b > image.b
                ]
            )
            for image, image_noise in zip(dwi, noise, strict=True)
        ]
    )


def _subtract_noise_floor(images: np.ndarray, local_means: np.ndarray, sigmas: np.ndarray) -> np.ndarray:
    return images - np.stack([compute_noise_floor(*pair) for pair in zip(local_means, sigmas, strict=True)])


# The noise of a magnitude image, and the floor that it adds to weak signals


def _estimate_noise_sd(image: np.ndarray, lag: tuple[int, int]) -> tuple[float, float]:
    """Return the noise SD and the median signal in the brighter half of `image`.

    It is taken from the corners of in-plane squares, in which ramps and straight edges cancel.
    `lag` is their side in rows and columns: large enough to avoid correlation from interpolation.
    """
    differences, levels = _sample_squares(image, lag)
    if levels.size == 0:
        return 0.0, 0.0
    bright = levels >= np.median(levels)
    return _MAD_TO_SD * float(np.median(np.abs(differences[bright]))) / 2, float(np.median(levels[bright]))


def _estimate_noise_fraction(image: np.ndarray, other: np.ndarray, lag: tuple[int, int]) -> float:
    """Return the noise fraction of the scatter in `image`. Unlike noise, texture correlates with `other`."""
    (differences, levels), (other_differences, other_levels) = (
        _sample_squares(image, lag),
        _sample_squares(other, lag),
    )
    bright = (levels >= np.median(levels)) & (other_levels > 0) if levels.size else np.zeros(0, bool)
    if not bright.any() or not (scatter := np.median(np.abs(differences[bright]))):
        return 1.0
    gains = (levels / other_levels.clip(1e-12))[bright]
    residual = np.median(np.abs(differences[bright] - gains * other_differences[bright]) / np.hypot(1, gains))
    return float(min(residual / scatter, 1))


def _sample_squares(image: np.ndarray, lag: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Return a − b − c + d and the mean for the corners of about 8000 in-plane squares of side `lag`."""
    rows, columns = (max(1, min(step, n - 1)) for step, n in zip(lag, image.shape[1:], strict=True))
    stride = max(1, int(np.sqrt(image.size / 8000)))
    a, b, c, d = (
        image[:, row_slice, column_slice][:, ::stride, ::stride].ravel()
        for row_slice in (slice(rows, None), slice(None, -rows))
        for column_slice in (slice(columns, None), slice(None, -columns))
    )
    return a - b - c + d, (a + b + c + d) / 4


def estimate_rician_sigma(image: np.ndarray, lag: tuple[int, int]) -> float:
    """Estimate the per-channel noise of `image`, correcting for the lower SD of weak magnitudes."""
    sd, level = _estimate_noise_sd(image, lag)
    if sd == 0:
        return 0.0
    _, means, sds = _tabulate_rician_moments()
    return sd / float(np.interp(level / sd, means / sds, sds))


def compute_noise_floor(local_means: np.ndarray, sigma: float) -> np.ndarray:
    """Return the Rician bias in each of the magnitudes `local_means`, for noise `sigma`."""
    if sigma == 0:
        return np.zeros_like(local_means)
    signals, means, _ = _tabulate_rician_moments()
    steps = np.linspace(0, means[-1], 512)
    floors = (sigma * (steps - np.interp(steps, means, signals))).astype(np.float32)
    indices = np.clip(local_means * np.float32(511 / means[-1] / sigma) + 0.5, 0, 511)
    return floors.take(indices.astype(np.intp))


@cache
def _tabulate_rician_moments() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return true signals, and the mean and SD of their magnitude, all in units of sigma."""
    signals = np.concatenate([np.linspace(0, 5, 26), np.geomspace(5.5, 40, 14)])
    noise = np.linspace(-5, 5, 40)
    density = np.exp(-0.5 * (noise[:, None] ** 2 + noise**2))
    means = (np.hypot(signals[:, None, None] + noise[:, None], noise) * density).sum(
        axis=(1, 2)
    ) / density.sum()
    return signals, means, np.sqrt(signals**2 + 2 - means**2)


# Signal that single slices lose to the heartbeat and other motion while diffusion gradients are on


def _estimate_dropout(
    cells: np.ndarray, noise: np.ndarray, floors: np.ndarray, b_values: np.ndarray
) -> Dropout:
    """Estimate the loss from intensity jumps between adjacent slices around the lesion.

    Anatomy makes the same jumps in every image, and noise makes jumps of a known size. Only what exceeds
    both counts as loss. Motion never adds signal, so the least affected slices are the reference.

    Args:
        cells: In-plane block means without the noise floor, as (image, slice, row, column).
        noise: Per image, the standard deviation of a block mean.
        floors: Per image, the signal below which a block is ignored.
        b_values: Per image.
    """
    image_count, slice_count = cells.shape[:2]
    weighted = b_values > _UNWEIGHTED_B
    if slice_count < _MIN_SLICES or not weighted.any():
        return Dropout(np.ones((image_count, slice_count)), np.zeros(image_count), np.zeros(image_count))

    jumps, jump_variances = _estimate_slice_jumps(cells, noise, floors)
    second_differences = np.diff(np.eye(slice_count), 2, axis=0)
    high_pass = np.eye(slice_count) - np.linalg.inv(
        np.eye(slice_count) + _SMOOTH_SLICES**4 * second_differences.T @ second_differences
    )
    deviations = np.pad(jumps.cumsum(axis=1), ((0, 0), (1, 0))) @ high_pass
    degrees_of_freedom = float(np.sum(high_pass**2))

    noise_variance = float(np.median(jump_variances[weighted])) / 2
    total = np.sum(deviations[weighted] ** 2) / weighted.sum() / degrees_of_freedom
    anatomy_variance = 0.0
    if not weighted.all():
        anatomy_variance = np.sum(deviations[~weighted] ** 2) / (~weighted).sum() / degrees_of_freedom
    if weighted.sum() > 1:
        anatomy_variance = max(
            anatomy_variance, total - deviations[weighted].var(axis=0, ddof=1).sum() / degrees_of_freedom
        )
    baseline_variance = anatomy_variance + noise_variance
    loss = max(total - baseline_variance, 0.0)

    shrinkage = loss / (loss + baseline_variance + 1e-12)
    mean_loss = _LOSS_PER_SD * np.sqrt(loss)
    factors = np.exp(weighted[:, None] * (shrinkage * deviations - mean_loss))

    # A loss common to all images does not change the slope, so it matters only relative to b = 0.
    loss_error = total * np.sqrt(2 / (degrees_of_freedom * weighted.sum()))
    shared = 0.0 if weighted.all() else _LOSS_PER_SD * (np.sqrt(loss + loss_error) - np.sqrt(loss)) / 2
    residual_sd = np.sqrt(loss * (1 - shrinkage * degrees_of_freedom / slice_count))
    return Dropout(factors, weighted * residual_sd, weighted * shared)


def _estimate_slice_jumps(
    cells: np.ndarray, noise: np.ndarray, floors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the robust relative change in `cells` between adjacent slices, and its variance.

    Blocks in which the tissue changes are outliers in every image, and are weighted down.
    """
    cells = cells.reshape(*cells.shape[:2], -1)
    levels = (cells[:, 1:] + cells[:, :-1]) / 2
    is_above_floor = levels > floors[:, None, None]
    levels = np.where(is_above_floor, levels, np.inf)
    changes = np.diff(cells, axis=1) / levels
    precision = is_above_floor / (
        2 * (noise[:, None, None].astype(np.float32) / levels) ** 2 + _TISSUE_RELATIVE_SD**2
    )
    jumps = np.zeros_like(changes[..., :1])
    for _ in range(4):
        residual = (changes - jumps) ** 2 * precision
        weights = precision / (1 + (residual + residual.mean(axis=0)) / 6) ** 2
        evidence = weights.sum(axis=2, keepdims=True) + _JUMP_PRIOR_PRECISION
        jumps = (weights * changes).sum(axis=2, keepdims=True) / evidence
    return jumps[..., 0], 1 / evidence[..., 0]
