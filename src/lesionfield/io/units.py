"""Validates that image values match the modality: a CT in HU, a PET in SUV, an ADC map in a known unit.

Header units are often missing or wrong, so sampled slices are compared with physiological ranges.
"""

import re
from dataclasses import replace

import numpy as np

from lesionfield.errors import Message, Refusal
from lesionfield.io.deferred_errors import raise_or_collect
from lesionfield.io.voxels import LazyVoxels
from lesionfield.model import Modality, Volume

_SAMPLED_SLICES = 3
_SAMPLED_SIDE = 128  # pixels
_AIR_HU = (-1030, -950)
_BELOW_AIR_HU = -1200  # only padding is lower, and padding is constant
_FAT_HU = -50
_BONE_HU = 600
_MAX_ORGAN_WIDTH_MM = 250.0
_MAX_TISSUE_SUV = 100.0  # values in Bq/mL are in the thousands

# Ranges of the 90th percentile of a map's positive values, in mm²/s. A wrong unit falls outside them.
_TYPICAL_ADC_RANGE, _POSSIBLE_ADC_RANGE = (0.5e-3, 5e-3), (0.1e-3, 10e-3)
_VENDOR_ADC_UNITS_MM2_S = (1e-6, 1e-3, 1.0, 1e6)
_ADC_TEST_SLICES, _ADC_TILE_SIZE, _MIN_ADC_TILES = 32, 4, 20
# Real maps have a lower quartile of at least 0.57e-3 mm²/s, and a maximum of at most 5.7 times the median.
_MIN_ADC_QUARTILE_MM2_S, _MAX_ADC_PEAK_RATIO = 0.5e-3, 7.5
_POWER = r"(?:(?:10\^?|1?e)\(?(-\d+)\)?)"
_ADC_UNIT = re.compile(rf"{_POWER}?[ .*x]*(?<![a-z])([mu]?m)\^?2 ?/ ?(m?s)")
_AREAS_MM2 = {"m": 1e6, "mm": 1.0, "um": 1e-6}
_TO_ASCII = str.maketrans("²µμ−×", "2uu-x")


def sample_slice_indices(volume: Volume, count: int = _SAMPLED_SLICES) -> list[int]:
    """Return up to `count` evenly spaced slice indices of `volume`, excluding its ends and missing slices."""
    acquired = sorted(set(range(volume.grid.shape[0])) - set(volume.missing_slices))
    return sorted({acquired[len(acquired) * n // (count + 1)] for n in range(1, count + 1) if acquired})


def sample_values(volume: Volume, count: int = _SAMPLED_SLICES) -> np.ndarray:
    """Return the finite values of `count` subsampled slices of `volume`."""
    rows, columns = (slice(None, None, max(n // _SAMPLED_SIDE, 1)) for n in volume.grid.shape[1:])
    planes = [volume.voxels[index, rows, columns] for index in sample_slice_indices(volume, count)]
    values = np.asarray(planes, np.float32)
    return values[np.isfinite(values)]


def estimate_tissue_level(values: np.ndarray) -> float:
    """Return the median of the `values` above their mean, which excludes air."""
    return float(np.median(values[values >= values.mean()])) if values.any() else 0.0


def require_hounsfield(ct: Volume, *, has_ct_rescale: bool = False) -> None:
    """Reject a CT whose values are shifted, windowed, normalised, or those of another kind of image.

    Args:
        ct: The image.
        has_ct_rescale: Whether the headers have a CT rescale, so that only a repeated shift is possible.
    """
    values = sample_values(ct, 1 if has_ct_rescale else _SAMPLED_SLICES)
    if not values.size or values.min() == values.max():
        return
    _, counts = np.unique(values[values < _BELOW_AIR_HU], return_counts=True)
    if counts.sum() - np.sort(counts)[-2:].sum() > 0.1 * values.size or not (
        has_ct_rescale or _is_hu(values, ct)
    ):
        error = Refusal(
            "not-hounsfield",
            "The CT is not in Hounsfield units: its values run from {low:.4g} to {high:.4g}, where air is "
            "-1000 and water 0. Give the CT as the scanner wrote it. To do without it, give <ct=none>.",
            low=float(values.min()),
            high=float(values.max()),
        )
        raise_or_collect(error)


def _is_hu(values: np.ndarray, ct: Volume) -> bool:
    low, median, high = np.percentile(values, (0.1, 50, 95))
    if low < _FAT_HU:
        return bool(high < 5 * _BONE_HU)
    # Without air or fat, it can only be a small crop of soft tissue.
    is_wide = min(np.multiply(ct.grid.shape, ct.grid.spacing_mm)[1:]) > _MAX_ORGAN_WIDTH_MM
    is_near_zero = low > -8 and median < 15
    is_windowed = (values.min(), values.max()) == (0, 255)
    return not (is_wide or is_near_zero or is_windowed or high > _BONE_HU)


def has_ct_air(values: np.ndarray) -> bool:
    """Return whether a substantial fraction of `values` is at the Hounsfield value of air."""
    return bool(((values > _AIR_HU[0]) & (values < _AIR_HU[1])).sum() > 0.05 * values.size)


def require_not_ct(values: np.ndarray, modality: Modality) -> None:
    """Reject `values` that look like a CT if `modality` is not CT."""
    if modality is not Modality.CT and has_ct_air(values):
        error = Refusal(
            "wrong-modality",
            "The image given as the {image} looks like a CT: it has air at -1000. "
            "Check the order of the files.",
            image=modality.name,
        )
        raise_or_collect(error)


def check_declared_suv(tissue_level: float) -> Message | None:
    """Return why a PET with this `tissue_level` cannot be in SUV, or None if it can."""
    if tissue_level <= _MAX_TISSUE_SUV:
        return None
    template = "the PET's tissue is at {level:.0f}, so it is not in SUV. Convert it to SUV."
    return Message("not-suv", template, level=tissue_level)


def parse_adc_unit_mm2_s(text: str, *, needs_name: bool = False) -> float | None:
    """Parse a diffusivity unit in `text` to mm²/s. A bare factor counts as mm²/s unless `needs_name`.

    >>> [parse_adc_unit_mm2_s(text) for text in ("ADC (10^-6 mm²/s)", "um2/ms", "1e-3", "normalized")]
    [1e-06, 0.001, 0.001, None]
    """
    text = text.lower().translate(_TO_ASCII).strip()
    if match := _ADC_UNIT.search(text):
        return 10.0 ** _parse_exponent(match[1]) * _AREAS_MM2[match[2]] * (1000 if match[3] == "ms" else 1)
    if needs_name:
        return None
    if match := re.fullmatch(_POWER, text):
        return 10.0 ** _parse_exponent(match[1])
    return float(text) if re.fullmatch(r"1(\.0)?|0\.0+1", text) else None


def _parse_exponent(text: str | None) -> int:
    return max(int((text or "0")[:4]), -30)


def resolve_adc_scale(values: np.ndarray, user_unit: str | None, header_unit_mm2_s: float | None) -> float:
    """Return the factor that converts the values of an ADC map to mm²/s.

    Args:
        values: A sample of the map.
        user_unit: The `adc_units` option, which takes precedence.
        header_unit_mm2_s: The unit in the headers. Without either, a vendor unit is inferred from `values`.
    """
    positive = values[values > 0]
    level = float(np.percentile(positive, 90)) if positive.size else 0.0
    known_unit = parse_adc_unit_mm2_s(user_unit) if user_unit else header_unit_mm2_s
    low, high = _POSSIBLE_ADC_RANGE if known_unit else _TYPICAL_ADC_RANGE
    for unit in (known_unit,) if known_unit else _VENDOR_ADC_UNITS_MM2_S:
        if low <= level * unit < high:
            return unit
    if known_unit:
        raise Refusal(
            "wrong-adc-unit",
            "In its stated unit, the ADC map reaches {level:.3g} mm²/s, where tissue has about 0.001. "
            "Check that it is an ADC map. Give its true unit, as in <adc_units=1e-6>.",
            level=level * known_unit,
        )
    raise Refusal(
        "ambiguous-adc-unit",
        "The ADC map does not state its unit, and values of about {level:.3g} fit none that scanners use. "
        "Check that it is an ADC map. Give its unit in mm²/s, as in <adc_units=1e-5>.",
        level=level,
    )


def normalise_adc_map(adc: Volume, unit_mm2_s: float) -> Volume:
    """Return `adc` multiplied by `unit_mm2_s`, with 0 for non-finite values, which mark a failed fit."""

    def decode_slice(index: int) -> np.ndarray:
        return np.nan_to_num(adc.voxels[index], posinf=0, neginf=0)

    shape = adc.grid.shape
    return replace(adc, voxels=LazyVoxels(shape, decode_slice, np.full(shape[0], unit_mm2_s)))


def require_adc_distribution(adc: Volume) -> None:
    """Reject `adc`, in mm²/s by an inferred unit, if its values are distributed like another image's.

    Tile medians suppress noise. Tiles with a blank voxel or a constant value are background.
    """
    size = _ADC_TILE_SIZE
    rows, columns = (n // size for n in adc.grid.shape[1:])
    indices = sample_slice_indices(adc, _ADC_TEST_SLICES)
    planes = np.array([adc.voxels[index, : rows * size, : columns * size] for index in indices])
    tiles = planes.reshape(len(indices), rows, size, columns, size).swapaxes(2, 3).reshape(-1, size**2)
    medians = np.median(tiles[(tiles.min(axis=1) > 0) & (np.ptp(tiles, axis=1) > 0)], axis=1)
    if medians.size < _MIN_ADC_TILES:
        return
    quartile, median, peak = np.percentile(medians, (25, 50, 100)).tolist()
    if peak > _MAX_ADC_PEAK_RATIO * median:
        evidence = f"its peak is {peak / median:.0f} times its median, as in a PET"
    elif quartile < _MIN_ADC_QUARTILE_MM2_S:
        evidence = (
            f"a quarter of it would be under {quartile * 1e3:.2f} ×10⁻³ mm²/s, which is too low for tissue"
        )
    elif np.isclose(planes.max(), 1e-3, rtol=1e-4, atol=0):
        evidence = "its values are bounded like a fraction's"
    else:
        return
    error = Refusal(
        "wrong-modality",
        "The image given as the {image} does not look like an ADC map: {evidence}. An exponential ADC map, "
        "an anisotropy map, a DWI or a PET cannot be used as one. Only if it is an ADC map, give its unit "
        "with <adc_units>.",
        image=Modality.ADC.name,
        evidence=evidence,
    )
    raise_or_collect(error)
