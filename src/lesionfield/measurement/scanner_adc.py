"""Lesion ADC from the scanner's ADC map, in which a voxel without a fit (a blank) is not positive."""

import numpy as np

from lesionfield.errors import Message
from lesionfield.measurement import rim
from lesionfield.measurement.coverage import extract_masked_values, select_covered_voxels
from lesionfield.measurement.statistics import compute_intensity_statistics
from lesionfield.model import Scan, Volume
from lesionfield.model.flags import Flag
from lesionfield.model.modalities import Modality

_FLAGGED_BLANK_FRACTION, _MAX_BLANK_FRACTION = 0.02, 0.5
_NOMINAL_B = 500.0  # s/mm²
# A map lacks the signal that weights each tissue in a mixed voxel. Lesions are usually the brighter tissue,
# so their rim is less contaminated than its geometry implies.
_MAX_LEVER = 0.2


def measure_scanner_adc(scan: Scan, mask: Volume) -> tuple[dict[str, float], list[Message]]:
    """Measure the non-blank voxels of `mask` on the ADC map of `scan`. Without a DWI they give its ADC."""
    adc = scan.image(Modality.ADC)
    inside, view_fraction = select_covered_voxels(mask, adc.grid)
    if inside is None or view_fraction < 1:
        return {}, [Flag.OUTSIDE_ADC_MAP()]
    voxels = extract_masked_values(adc, inside)
    blank_fraction = float(np.mean(voxels <= 0))
    flags = [Flag.BLANK_ADC_MAP(share=blank_fraction)] if blank_fraction > _FLAGGED_BLANK_FRACTION else []
    if blank_fraction >= _MAX_BLANK_FRACTION:
        return {}, flags
    values = compute_intensity_statistics(voxels[voxels > 0], "scanner_adc" if scan.dwi else "adc")
    if not scan.dwi:
        values["adc_voxel_mean_mm2_s"] = values["adc_mean_mm2_s"]
        values["adc_mean_mm2_s"] = _estimate_lesion_adc(adc, inside)
    return values, flags


def _estimate_lesion_adc(adc: Volume, mask: Volume) -> float:
    """Return the ADC of the rim-corrected mean signal in `mask`, as on a DWI with a uniform b = 0 image."""
    region = adc.grid.window_round(mask.grid.corners(), rim.MARGIN_MM)
    inside, spacing_mm = mask.mask_on(adc.grid.crop(region)), np.array(adc.grid.spacing_mm)
    values = np.asarray(adc.voxels[region], np.float32)
    # Blanks take the lesion's median, so that they contribute no contrast to the unmixing.
    is_valid = np.isfinite(values) & (values > 0)
    values = np.where(is_valid, values, np.median(values[is_valid & inside]))
    signal = np.exp(-_NOMINAL_B * values)
    weights = inside
    if 1 not in adc.grid.shape:  # a single slice does not show the rim
        shifts, slope = np.zeros((1, 3)), np.array([-1 / _NOMINAL_B])
        (weights,), _ = rim.compute_signal_weights(
            inside, signal, signal[None], shifts, spacing_mm, slope, values, _MAX_LEVER
        )
    mean_signal = np.average(signal, weights=weights.astype(float))
    return float(-np.log(np.clip(mean_signal, signal[inside].min(), signal[inside].max())) / _NOMINAL_B)
