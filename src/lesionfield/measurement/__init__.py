"""Measurements of a mask on a scan."""

from lesionfield.measurement.decay import AdcFit, adc_map, fit_adc
from lesionfield.measurement.ivim import ivim_maps
from lesionfield.measurement.lesion import measure_lesion, totals
from lesionfield.measurement.references import SphereUptake, sul_in_sphere

__all__ = [
    "AdcFit",
    "SphereUptake",
    "adc_map",
    "fit_adc",
    "ivim_maps",
    "measure_lesion",
    "sul_in_sphere",
    "totals",
]
