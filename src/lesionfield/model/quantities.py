"""The quantity registry: how each measurement is named, rounded, displayed, totalled and coded.

A new measurement needs only an entry here and the function that computes it. `Measurements`, the files,
the terminal, the reports, the viewer and the DICOM report are all derived from this registry.
"""

from collections.abc import Callable, Container, Iterable, Mapping
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

ADC_UNIT = "×10⁻³ mm²/s"


class DetailLevel(IntEnum):
    """The least detailed view that displays a quantity. Every more detailed view displays it too."""

    CAPTION = 1  # beside a figure
    LINE = 2  # in the terminal
    CARD = 3  # in the viewer, and in a report's tiles and summary
    TABLE = 4  # in a report's tables
    FILE = 5  # in result.json and the CSV files


Code = tuple[str, str, str]
"""A DICOM code's value, scheme and meaning."""


class DicomCoding(NamedTuple):
    """DICOM codes (PS3.16, CID 7464, 7466, 7469 and 7181) for a quantity, its unit, statistic and method."""

    quantity: Code
    unit: Code
    derivation: Code | None = None
    method: Code | None = None


class Quantity(NamedTuple):
    """The definition of one measurement.

    Attributes:
        label: The display name.
        unit: The display unit.
        decimals: The number of decimals in that unit.
        factor: The conversion factor from the stored value to that unit.
        group: The title of the report table that contains it.
        rank: The detail level from which it is displayed.
        total: The function that aggregates it over a scan's lesions, if any.
        change: The `course.csv` column of its change, if any. Unless the name ends in "_percent", the
            change is a difference.
        coded: Its DICOM codes. The DICOM report omits a quantity without them.
        note: A caveat to display with it.
    """

    label: str
    unit: str
    decimals: int
    factor: float = 1.0
    group: str = ""
    rank: DetailLevel = DetailLevel.TABLE
    total: Callable[[Iterable[float]], float] | None = None
    change: str = ""
    coded: DicomCoding | None = None
    note: str = ""

    def number(self, value: float) -> str:
        """Format the stored `value` in the display unit, with a typographic minus sign."""
        value *= self.factor
        decimals = self.decimals + (0 < abs(value) < 1 and self.unit in ("mL", "g", ADC_UNIT))
        return f"{value:z.{decimals}f}".replace("-", "−")

    @property
    def changes_in_percent(self) -> bool:
        """False for a quantity that can be zero or negative, whose change is a difference."""
        return self.change.endswith("_percent")

    def text(self, value: float) -> str:
        """Format `value` followed by the unit."""
        return f"{self.number(value)} {self.unit}".strip()


_MM, _ML, _G = (("mm", "UCUM", "mm"), ("ml", "UCUM", "ml"), ("g", "UCUM", "g"))
_VOXEL_SUM = ("126030", "DCM", "Sum of segmented voxel method for volume")
_DERIVATIONS = {
    "min": ("255605001", "SCT", "Minimum"),
    "median": ("373099004", "SCT", "Median"),
    "mean": ("373098007", "SCT", "Mean"),
    "max": ("56851009", "SCT", "Maximum"),
    "sd": ("386136009", "SCT", "Standard Deviation"),
    "peak": ("126031", "DCM", "Peak Value Within ROI"),
}
METABOLIC_VOLUME = DicomCoding(("126032", "DCM", "Metabolic Volume"), _ML, method=_VOXEL_SUM)
B_VALUE = DicomCoding(("113240", "DCM", "Source image diffusion b-value"), ("s/mm2", "UCUM", "s/mm2"))

# Templates for related quantities.
_VOLUME = Quantity("", "mL", 1, group="Size", total=sum)
_LENGTH = Quantity("", "mm", 1, group="Size")
_MTV = _VOLUME._replace(group="Metabolic volume")
_TLG = Quantity("", "g", 1, group=_MTV.group, total=sum)
_NECROSIS_NOTE = (
    "TLG and volume are those of the whole outline, and auto's outline includes dead tissue. "
    "The 41% values count only the voxels at or over 41% of SUVmax."
)
_SUV = Quantity(
    "SUV",
    "",
    2,
    group="Uptake",
    coded=DicomCoding(
        ("126401", "DCM", "SUVbw"), ("g/ml{SUVbw}", "UCUM", "Standardized Uptake Value body weight")
    ),
)
_SUL = Quantity(
    "SUL",
    "",
    2,
    group="Uptake by lean mass",
    coded=DicomCoding(
        ("126406", "DCM", "SUVlbm(James128)"),
        ("g/ml{SUVlbm(James128)}", "UCUM", "Standardized Uptake Value lean body mass (James 128 multiplier)"),
    ),
)
_HU = Quantity(
    "CT",
    "HU",
    0,
    group="Density",
    coded=DicomCoding(("112031", "DCM", "Attenuation Coefficient"), ("[hnsf'U]", "UCUM", "Hounsfield unit")),
)
_ADC = Quantity(
    "ADC",
    ADC_UNIT,
    2,
    1000,
    "Diffusion",
    coded=DicomCoding(("113041", "DCM", "Apparent Diffusion Coefficient"), ("mm2/s", "UCUM", "mm2/s")),
)
HISTOGRAM, IVIM = "ADC histogram", "IVIM"  # these groups are comparable only at equal b-values
_IVIM = _ADC._replace(group=IVIM, coded=None)
_SCANNER_ADC = _ADC._replace(label="Scanner's ADC", group="The scanner's ADC map", coded=None)

# The images that have intensity statistics, by name prefix.
_IMAGE_TEMPLATES = {"hu": _HU, "suv": _SUV, "adc": _ADC, "scanner_adc": _SCANNER_ADC}
# IBSI's intensity statistics: a label, and the power of the image's unit.
_STATISTICS = {
    "mean": ("mean", 1),
    "sd": ("SD", 1),
    "variance": ("variance", 2),
    "skewness": ("skewness", 0),
    "kurtosis": ("excess kurtosis", 0),
    "min": ("minimum", 1),
    "p10": ("10th percentile", 1),
    "p25": ("25th percentile", 1),
    "median": ("median", 1),
    "p75": ("75th percentile", 1),
    "p90": ("90th percentile", 1),
    "max": ("maximum", 1),
    "iqr": ("interquartile range", 1),
    "range": ("range", 1),
    "mad": ("mean absolute deviation", 1),
    "rmad": ("robust mean absolute deviation", 1),
    "medad": ("median absolute deviation", 1),
    "cov": ("coefficient of variation", 0),
    "qcod": ("quartile coefficient of dispersion", 0),
    "energy": ("energy", 2),
    "rms": ("root mean square", 1),
}


@cache
def get_statistic_names(image: str) -> dict[str, str]:
    """Map each intensity statistic to its name for `image`: "hu", "suv", "adc" or "scanner_adc"."""
    units = ("", "_mm2_s", "_mm4_s2") if _IMAGE_TEMPLATES[image].unit == ADC_UNIT else ("", "", "")
    return {name: f"{image}_{name}{units[power]}" for name, (_, power) in _STATISTICS.items()}


def _define_statistics(image: str, statistics: Iterable[str], **overrides: Any) -> dict[str, Quantity]:
    """Define the intensity `statistics` of `image`, with field `overrides`."""
    template, quantities = _IMAGE_TEMPLATES[image], {}
    for statistic in statistics:
        label, power = _STATISTICS[statistic]
        quantity = _define_quantity(
            template, f"{template.label} {label}", statistic, factor=template.factor**power, **overrides
        )
        unit = ("", template.unit, template.unit and f"({template.unit})²")[power]
        change = quantity.change.format(statistic + "_change" + "_percent" * (power > 0))
        quantities[get_statistic_names(image)[statistic]] = quantity._replace(
            unit=unit, decimals=template.decimals if power else 2, change=change
        )
    return quantities


def _define_quantity(template: Quantity, label: str, statistic: str = "", **overrides: Any) -> Quantity:
    """Define a quantity from `template`. It is coded if DICOM has a derivation code for `statistic`."""
    derivation = _DERIVATIONS.get(statistic)
    coded = template.coded._replace(derivation=derivation) if template.coded and derivation else None
    return template._replace(label=label, coded=coded)._replace(**overrides)


def _define_with_interval(name: str, quantity: Quantity) -> dict[str, Quantity]:
    """Return `quantity` and its 95% limits, keyed by the `name` pattern."""
    limits = {"_low": "lower", "_high": "upper"}
    return {name.format(""): quantity} | {
        name.format(limit): quantity._replace(label=f"{quantity.label}, {bound} 95% limit", change="")
        for limit, bound in limits.items()
    }


QUANTITIES = {
    "volume_ml": _define_quantity(
        _VOLUME,
        "Volume",
        rank=DetailLevel.CAPTION,
        change="volume_change_percent",
        coded=DicomCoding(("118565006", "SCT", "Volume"), _ML, method=_VOXEL_SUM),
    ),
    "longest_diameter_mm": _define_quantity(
        _LENGTH,
        "3-D diameter",
        rank=DetailLevel.LINE,
        coded=DicomCoding(("L0JK", "IBSI", "Maximum 3D Diameter of a Mesh"), _MM),
    ),
    "longest_axial_diameter_mm": _define_quantity(
        _LENGTH,
        "Axial diameter",
        rank=DetailLevel.CARD,
        total=sum,
        change="axial_diameter_change_percent",
        coded=DicomCoding(("103339001", "SCT", "Long axis"), _MM),
    ),
    "volume_error_ml": _define_quantity(_VOLUME, "Volume, standard error", total=None),
    "hu_mean": _define_quantity(_HU, "Mean CT", "mean", rank=DetailLevel.CARD),
    **_define_statistics("hu", ["sd"]),
    "suv_min": _define_quantity(_SUV, "SUVmin", "min"),
    "suv_median": _define_quantity(_SUV, "SUVmedian", "median"),
    "suv_mean": _define_quantity(_SUV, "SUVmean", "mean", rank=DetailLevel.LINE),
    "suv_max": _define_quantity(
        _SUV, "SUVmax", "max", rank=DetailLevel.CAPTION, total=max, change="suv_max_change_percent"
    ),
    "suv_peak": _define_quantity(
        _SUV, "SUVpeak", "peak", rank=DetailLevel.LINE, total=max, change="suv_peak_change_percent"
    ),
    **_define_statistics("suv", ["sd"]),
    "tlg_g": _define_quantity(
        _TLG,
        "TLG",
        rank=DetailLevel.CARD,
        change="tlg_change_percent",
        coded=DicomCoding(("126033", "DCM", "Total Lesion Glycolysis"), _G),
        note=_NECROSIS_NOTE,
    ),
    "mtv_41_ml": _define_quantity(_MTV, "MTV, 41%", rank=DetailLevel.CARD),
    "tlg_41_g": _define_quantity(_TLG, "TLG, 41%", rank=DetailLevel.CARD, change="tlg_41_change_percent"),
    "mtv_suv4_ml": _define_quantity(_MTV, "MTV, SUV ≥ 4"),
    "sul_min": _define_quantity(_SUL, "SULmin", "min"),
    "sul_median": _define_quantity(_SUL, "SULmedian", "median"),
    "sul_mean": _define_quantity(_SUL, "SULmean", "mean"),
    "sul_max": _define_quantity(_SUL, "SULmax", "max", total=max),
    "sul_peak": _define_quantity(_SUL, "SULpeak", "peak", total=max, change="sul_peak_change_percent"),
    "tlg_lean_g": _define_quantity(_TLG, "TLG, lean", group=_SUL.group, note=_NECROSIS_NOTE),
    "adc_mean_mm2_s": _define_quantity(
        _ADC, "ADC", "mean", rank=DetailLevel.CAPTION, change="adc_change_percent"
    ),
    "adc_low_mm2_s": _define_quantity(_ADC, "ADC, lower 95% limit"),
    "adc_high_mm2_s": _define_quantity(_ADC, "ADC, upper 95% limit"),
    "adc_median_mm2_s": _define_quantity(
        _ADC,
        "Median ADC",
        "median",
        group=HISTOGRAM,
        rank=DetailLevel.CARD,
        change="adc_median_change_percent",
    ),
    **_define_statistics(
        "adc", ["sd", "p10", "p90", "skewness", "kurtosis"], group=HISTOGRAM, change="adc_{}"
    ),
    **_define_statistics("adc", ["p25", "p75"], group=HISTOGRAM, change="adc_{}", rank=DetailLevel.FILE),
    "adc_voxel_mean_mm2_s": _define_quantity(_ADC, "Mean of the voxels' ADCs", rank=DetailLevel.FILE),
    **_define_with_interval("ivim_d{}_mm2_s", _define_quantity(_IVIM, "D", change="ivim_d_change_percent")),
    **_define_with_interval(
        "ivim_f{}", _define_quantity(_IVIM, "f", unit="", factor=1.0, decimals=3, change="ivim_f_change")
    ),
    **_define_with_interval(
        "ivim_d_star{}_mm2_s", _define_quantity(_IVIM, "D*", decimals=0, change="ivim_d_star_change_percent")
    ),
    "scanner_adc_mean_mm2_s": _define_quantity(
        _SCANNER_ADC, "Scanner's ADC", rank=DetailLevel.LINE, change="scanner_adc_change_percent"
    ),
    **_define_statistics("scanner_adc", ["median", "sd", "p10", "p90", "skewness", "kurtosis"]),
}
for _image in _IMAGE_TEMPLATES:
    QUANTITIES |= {
        name: quantity._replace(coded=None)
        for name, quantity in _define_statistics(_image, _STATISTICS, rank=DetailLevel.FILE).items()
        if name not in QUANTITIES
    }

# A property of the scan, not of a lesion.
QUANTITIES["dmax_mm"] = _define_quantity(_LENGTH, "Dmax", rank=DetailLevel.LINE)

TOTAL_BOUNDS = {
    "volume_ml": ("volume_min_ml", "volume_max_ml"),
    "tlg_g": ("tlg_min_g", "tlg_max_g"),
    "dmax_mm": ("dmax_min_mm", "dmax_max_mm"),
}
"""The keys of each total without and with the undecided regions."""


def select_quantities(measurements: Container[str], rank: DetailLevel) -> dict[str, Quantity]:
    """Return the definitions of the `measurements` displayed at level `rank`, in registry order."""
    return {
        name: quantity
        for name, quantity in QUANTITIES.items()
        if quantity.rank <= rank and name in measurements
    }


def format_measurements(measurements: Mapping[str, float], rank: DetailLevel) -> list[str]:
    """Format the `measurements` displayed at level `rank`, each with its label and unit.

    >>> format_measurements({"suv_max": 7.912, "suv_min": 0.4, "volume_ml": 366.04}, DetailLevel.LINE)
    ['Volume 366.0 mL', 'SUVmax 7.91']
    """
    return [
        f"{quantity.label} {quantity.text(measurements[name])}"
        for name, quantity in select_quantities(measurements, rank).items()
    ]


def collect_notes(quantities: Iterable[Quantity]) -> list[str]:
    """Return the distinct caveats of `quantities`."""
    return list(dict.fromkeys(quantity.note for quantity in quantities if quantity.note))


def select_longitudinal_quantities(
    measurements: Container[str], *, in_detail: bool = False
) -> dict[str, Quantity]:
    """Return the `measurements` whose change a course shows: the primary ones, or the rest if `in_detail`."""
    quantities = select_quantities(measurements, DetailLevel.TABLE).items()
    return {
        name: quantity
        for name, quantity in quantities
        if quantity.change and (quantity.group in (HISTOGRAM, IVIM)) == in_detail
    }


def format_total_ranges(totals: Mapping[str, float]) -> dict[str, str]:
    """Format the range, without its unit, of each absent total that has bounds in `totals`.

    >>> format_total_ranges({"volume_min_ml": 3.71, "volume_max_ml": 9.68})
    {'volume_ml': '3.7 to 9.7'}
    """
    return {
        name: " to ".join(QUANTITIES[name].number(totals[bound]) for bound in bounds)
        for name, bounds in TOTAL_BOUNDS.items()
        if name not in totals and bounds[0] in totals
    }
