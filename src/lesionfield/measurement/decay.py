"""ADC as the negative slope of ln(signal) against b."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from lesionfield.errors import Refusal
from lesionfield.model import BImage, Volume, Window
from lesionfield.model.measurements import Signal

_B_TOLERANCE = 0.5  # s/mm²
RIM_RELATIVE_ERROR = 0.3  # the standard error of the partial-volume correction, relative to it
SCANNER_RELATIVE_ERROR = 0.01  # ringing, eddy currents and drift, relative to the ADC


@dataclass(frozen=True)
class AdcFit:
    """An ADC with its 95% interval, and the b-values that it was fitted to."""

    adc_mm2_s: float
    low_mm2_s: float
    high_mm2_s: float
    b_values: tuple[float, ...]


def compute_slope_weights(images: Sequence[BImage] | Sequence[Signal]) -> np.ndarray | None:
    """Return the weights whose product with ln(signal) is the least-squares ADC of `images`.

    Each group has its own intercept. Return None if no group has two b-values.
    """
    b, groups = np.array([image.b for image in images], float), np.array([image.group for image in images])
    is_same_group = groups[:, None] == groups
    centred = b - is_same_group @ b / is_same_group.sum(axis=1)
    return -centred / (centred @ centred) if (np.abs(centred) > _B_TOLERANCE).any() else None


def fit_adc(signals: Sequence[Signal], b_values: Iterable[float] | None = None) -> AdcFit | None:
    """Fit the ADC to `signals`, optionally only at `b_values`. Return None if fewer than two remain."""
    if b_values is not None:
        requested = tuple(b_values)
        signals = [signal for signal in signals if any(abs(signal.b - b) < _B_TOLERANCE for b in requested)]
    weights = compute_slope_weights(signals)
    if weights is None:
        return None
    mean, error, mixed = np.transpose([(signal.mean, signal.error, signal.mixed) for signal in signals])
    adc = float(weights @ np.log(mean))
    rim_error = RIM_RELATIVE_ERROR * (adc - weights @ np.log(mixed))
    margin = 1.96 * float(
        np.sqrt(np.sum((weights * error / mean) ** 2) + rim_error**2 + (SCANNER_RELATIVE_ERROR * adc) ** 2)
    )
    return AdcFit(adc, adc - margin, adc + margin, tuple(sorted({signal.b for signal in signals})))


def compute_voxel_adc(signals: Iterable[np.ndarray], weights: np.ndarray) -> np.ndarray:
    """Return each voxel's ADC from `signals` and slope `weights`, and 0 where a signal is not positive."""
    with np.errstate(divide="ignore", invalid="ignore"):
        terms = [np.float32(weight) * np.log(signal) for signal, weight in zip(signals, weights, strict=True)]
        return np.nan_to_num(np.sum(terms, axis=0), nan=0, posinf=0, neginf=0)


@dataclass(frozen=True)
class _FittedVoxels:
    dwi: Sequence[BImage]
    weights: np.ndarray

    def __getitem__(self, window: Window) -> np.ndarray:
        return compute_voxel_adc(
            (np.asarray(image.volume.voxels[window], np.float32) for image in self.dwi), self.weights
        )


def adc_map(dwi: Sequence[BImage]) -> Volume:
    """Return the lazy log-linear ADC map of `dwi` in mm²/s, without motion or noise correction."""
    dwi = [image for image in dwi if image.is_fitted]
    weights = compute_slope_weights(dwi)
    if weights is None:
        raise Refusal(
            "single-b-value",
            "An ADC map needs images at two b-values or more, got b = {b_values}.",
            b_values=", ".join(image.name for image in dwi) or "none",
        )
    return Volume(dwi[0].volume.grid, _FittedVoxels(dwi, weights))
