"""Lesion ADC with correction for motion between b-images, partial volume and the noise floor."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from lesionfield.errors import Message
from lesionfield.imageops.filters import shift_array
from lesionfield.measurement import rim
from lesionfield.measurement.decay import AdcFit, compute_slope_weights, compute_voxel_adc, fit_adc
from lesionfield.measurement.ivim import measure_ivim
from lesionfield.measurement.motion import MAX_SHIFT_MM, find_shifts
from lesionfield.measurement.signal_correction import CorrectedImages, correct_signal
from lesionfield.measurement.statistics import compute_intensity_statistics
from lesionfield.model import Analysis, BImage, Measurements, Point, Scan, Volume
from lesionfield.model.flags import Flag
from lesionfield.model.grid import to_point
from lesionfield.model.measurements import Signal

_MARGIN_MM = MAX_SHIFT_MM + 7.0
_FINITE_MARGIN_MM = 8.0  # NaN this near to the lesion is refused
_RIM_PLACEMENT_ERROR = 0.05  # the standard error of the rim correction in one image, relative to it
_MIN_SNR = 1.5
_MAX_RELATIVE_MARGIN = 0.27  # QIBA's limit for a real change in the liver
_PLAUSIBLE_ADC_RANGE = (1e-4, 4e-3)  # mm²/s


def measure_diffusion(scan: Scan, mask: Volume, b: float | None) -> Analysis:
    """Measure the ADC, IVIM, ADC map and per-image position of `mask`, drawn at b-value `b`."""
    dwi, reference_index = scan.dwi, scan.dwi.index(scan.b_image(b))
    fitted = [index for index, image in enumerate(dwi) if image.is_fitted]
    slope = compute_slope_weights([dwi[index] for index in fitted])
    if slope is None:
        has_incompatible_series = Flag.UNEQUAL_GAINS.is_in(scan.flags) or Flag.UNEQUAL_ECHO_TIMES.is_in(
            scan.flags
        )
        return Analysis(
            flags=() if has_incompatible_series else (Flag.SINGLE_B_VALUE(),),
            by_b={image.name: mask for image in dwi},
        )
    for image in (dwi[index] for index in fitted):
        if not (image.volume.read(scan.grid.window_round(mask.grid.corners(), _FINITE_MARGIN_MM)) > 0).any():
            return Analysis(flags=(Flag.BLANK_B_IMAGE(image=image.name),))

    grid = scan.grid.crop(scan.grid.window_round(mask.grid.corners(), _MARGIN_MM))
    inside, spacing_mm = mask.mask_on(grid), np.array(grid.spacing_mm)
    corrected = correct_signal(dwi, grid)
    # Breathing moves a lesion mostly through the slices. A single slice shows neither motion nor rim.
    is_single_slice = 1 in scan.grid.shape
    shifts = np.zeros((len(dwi), 3))
    if not is_single_slice:
        shifts = find_shifts(
            corrected.images, inside, spacing_mm, np.array([image.b for image in dwi]), reference_index
        )

    region = grid.window_round(mask.grid.corners(), np.abs(shifts).max(axis=0) * spacing_mm + rim.MARGIN_MM)
    corrected, inside, grid = (
        replace(corrected, images=corrected.images[:, *region]),
        inside[region],
        grid.crop(region),
    )
    images = corrected.images[fitted]
    adc = compute_voxel_adc(_align_images(images, shifts[fitted], corrected.sigmas[fitted]), slope)
    if is_single_slice:
        weightings = (np.broadcast_to(inside / np.float32(inside.sum()), images.shape),) * 2
    else:
        weightings = rim.compute_signal_weights(
            inside, corrected.images[reference_index], images, shifts[fitted], spacing_mm, slope, adc
        )
    signals = tuple(
        _measure_signal(
            dwi[index],
            corrected,
            index,
            (corrected_weights, mean_weights),
            to_point(shifts[index] @ grid.steps + 0.0),
        )
        for index, corrected_weights, mean_weights in zip(fitted, *weightings, strict=True)
    )
    fit = fit_adc(signals)
    assert fit is not None

    # A scanner that masks its background writes 0 at every b-value. Such voxels have no ADC.
    raw_region = scan.grid.window_of(grid)
    has_signal = np.any([dwi[index].volume.voxels[raw_region] > 0 for index in fitted], axis=0)
    adc[~has_signal] = 0
    measured = inside & has_signal if (inside & has_signal).any() else inside
    values = compute_intensity_statistics(adc[measured], "adc") | measure_ivim(signals)
    values |= {
        "adc_voxel_mean_mm2_s": values["adc_mean_mm2_s"],
        "adc_mean_mm2_s": fit.adc_mm2_s,
        "adc_low_mm2_s": fit.low_mm2_s,
        "adc_high_mm2_s": fit.high_mm2_s,
    }
    blurred_mask = rim.blur_mask_edge(inside, spacing_mm)
    by_b = {
        image.name: Volume(grid, _shift_mask(inside, blurred_mask, shift)).trimmed(1)
        for image, shift in zip(dwi, shifts, strict=True)
    }
    return Analysis(
        Measurements(**values, signals=signals),
        _collect_flags(fit, signals, corrected.sigmas[fitted]),
        by_b,
        Volume(grid, adc),
    )


def _measure_signal(
    image: BImage,
    corrected: CorrectedImages,
    index: int,
    weighting: tuple[np.ndarray, np.ndarray],
    shift_mm: Point,
) -> Signal:
    """Return the lesion's corrected mean signal in `image`, with its standard error."""
    weights, mean_weights = weighting
    mixed, corrected_mean = (
        float(np.vdot(voxel_weights, corrected.images[index])) for voxel_weights in (mean_weights, weights)
    )
    noise = corrected.voxel_noise[index] * np.sqrt(np.vdot(weights, weights))
    mixed = max(mixed, noise, 1e-12)
    corrected_mean = max(corrected_mean, mixed / 2)
    dropout = corrected.dropout
    by_slice = weights.sum(axis=tuple(axis for axis in range(3) if axis != dropout.axis))
    dropout_error = corrected_mean * np.hypot(
        dropout.slice_error[index] * np.linalg.norm(by_slice), dropout.shared_error[index]
    )
    error = float(np.linalg.norm([noise, dropout_error, _RIM_PLACEMENT_ERROR * (corrected_mean - mixed)]))
    return Signal(image.name, image.b, image.group, float(corrected_mean), error, float(mixed), shift_mm)


def _align_images(images: np.ndarray, shifts: np.ndarray, sigmas: np.ndarray) -> Iterator[np.ndarray]:
    """Yield `images` with `shifts` undone, each blurred to match the largest interpolation blur.

    Unequal blur would bias the ADC at the rim. Signals are clamped above zero for the logarithm.
    """
    variances = (shifts % 1) * (-shifts % 1)
    for image, shift, variance, sigma in zip(images, shifts, variances, sigmas, strict=True):
        yield np.maximum(shift_array(image, -shift, variances.max(axis=0) - variance), np.float32(sigma / 4))


def _shift_mask(inside: np.ndarray, blurred_mask: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Translate the mask `inside` by `shift`, preserving its voxel count except where it leaves the scan."""
    covered, depth = shift_array(np.pad(np.stack([inside, blurred_mask]), [(0, 0), *[(1, 1)] * 3]), shift)[
        :, 1:-1, 1:-1, 1:-1
    ]
    scores = covered + 0.1 * depth
    candidates = scores[covered > 0]
    if candidates.size == 0:
        return inside
    count = int(np.clip(round(covered.sum(dtype=float)), 1, candidates.size))
    return (scores >= np.partition(candidates, -count)[-count]) & (covered > 0)


def _collect_flags(fit: AdcFit, signals: Sequence[Signal], sigmas: np.ndarray) -> tuple[Message, ...]:
    flags = []
    for signal, sigma in zip(signals, sigmas, strict=True):
        if (moved_mm := np.linalg.norm(signal.shift_mm)) > 0.7 * MAX_SHIFT_MM:
            flags.append(Flag.FAR_MOVED(shift_mm=float(moved_mm), b=signal.b))
        if signal.mixed < _MIN_SNR * sigma:
            flags.append(Flag.NEAR_NOISE(b=signal.b))
    if not _PLAUSIBLE_ADC_RANGE[0] < fit.adc_mm2_s < _PLAUSIBLE_ADC_RANGE[1]:
        flags.append(Flag.IMPLAUSIBLE_ADC())
    elif (margin := fit.high_mm2_s / fit.adc_mm2_s - 1) > _MAX_RELATIVE_MARGIN:
        flags.append(Flag.UNCERTAIN_ADC(margin=margin))
    return tuple(dict.fromkeys(flags))
