"""Computes the slope and intercept that convert each PET slice's stored values to SUV by body weight.

No defaults are assumed: headers with missing or contradictory values give no SUV.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lesionfield.errors import Message, Refusal
from lesionfield.io import body
from lesionfield.io.dicom import tags
from lesionfield.io.dicom.header import Header
from lesionfield.io.dicom.injection import Injection, SuvUnavailable, Timing, get_or_none
from lesionfield.io.dicom.stacks import get_rescale
from lesionfield.io.dicom.value_mapping import Rescale, group_mappings, parse_mapping
from lesionfield.io.units import check_declared_suv
from lesionfield.model import Inputs, Uptake
from lesionfield.model.flags import Flag

# The UCUM codes of context groups 84 and 85, in order of preference, as Units and SUV Type.
_UNIT_CODES = {
    "g/ml{suvbw}": ("GML", "BW"),
    "g/ml{suvlbm}": ("GML", "LBM"),
    "g/ml{suvlbm(james128)}": ("GML", "LBMJAMES128"),
    "g/ml{suvlbm(janma)}": ("GML", "LBMJANMA"),
    "g/ml{suvibw}": ("GML", "IBW"),
    "cm2/ml{suvbsa}": ("CM2ML", "BSA"),
    "bq/ml": ("BQML", ""),
}
_UNSPECIFIC_UNIT_CODES = ("", "1", "gml")  # normalised; such values may be an SUV
# A dose outside these may be in mCi or µCi, or the weight may be mistyped. The tissue SUV is then checked.
_TYPICAL_DOSE_MBQ, _TYPICAL_DOSE_MBQ_PER_KG = (31.0, 999.0), (0.4, 25.0)
_TISSUE_SUV = (0.15, 6.0)  # such errors change it by a factor of 27 or more
_UPTAKE_ROUNDING_MIN = 1.0
_UNCORRECTED_TITLE = re.compile(r"(?i)(?<![a-z])(nac|no[n _-]*ac|uncorr|non?[ _-]*(atten|corr))")


@dataclass(frozen=True)
class Scale:
    """`rescale` converts stored values to `units`: a DICOM defined term or UCUM code, or empty if unknown."""

    rescale: Rescale
    units: str
    suv_type: str


def get_scale(header: Header) -> Scale:
    """Return the scale in `header`: from Units and the rescale, or from the real world value mapping."""
    units, suv_type = header.get_text("Units").upper(), header.get_text("SUVType").upper()
    if not units:
        items_by_unit = group_mappings(header)
        codes = {_normalise_unit_code(code): code for code in items_by_unit}
        for known_code, unit_and_type in _UNIT_CODES.items():
            if code := codes.get(_normalise_unit_code(known_code)):
                return Scale(parse_mapping(items_by_unit[code], header), *unit_and_type)
        if (rescale_type := header.get_text("RescaleType").upper()) in ("BQML", "GML", "CM2ML"):
            units = rescale_type
        elif items_by_unit:
            code, items = next(iter(items_by_unit.items()))
            units = "" if _normalise_unit_code(code) in _UNSPECIFIC_UNIT_CODES else code
            return Scale(parse_mapping(items, header), units, suv_type)
    return Scale(Rescale(*get_rescale(header)), units, suv_type)


def is_attenuation_corrected(header: Header) -> bool:
    """Return whether `header` is attenuation-corrected, by its attributes or else its series description."""
    if value := header.get_text("AttenuationCorrected"):
        return value == "YES"
    if corrections := header.get_codes("CorrectedImage"):
        return "ATTN" in corrections
    return not _UNCORRECTED_TITLE.search(header.get_text("SeriesDescription"))


def _normalise_unit_code(code: str) -> str:
    """Normalise a UCUM `code`. Writers differ in annotation position and in brackets."""
    annotation = "".join(re.findall(r"\{(.*?)\}", code))
    return re.sub(r"[^a-z0-9]", "", (re.sub(r"\{.*?\}", "", code) + annotation).lower())


@dataclass(frozen=True, eq=False)
class Calibration:
    """The (slope, intercept) of each slice: to SUV, or to the header units if SUV is unavailable."""

    scales: np.ndarray
    uptake: Uptake
    flags: list[Message]


def calibrate_suv(
    headers: Sequence[Header],
    scales: Sequence[Scale],
    inputs: Inputs,
    estimate_tissue_level: Callable[[np.ndarray], float],
) -> Calibration:
    """Compute the SUV calibration of a PET series.

    Args:
        headers: The header of every slice.
        scales: The scale of every slice.
        inputs: User overrides.
        estimate_tissue_level: Returns the typical tissue value for given slopes and intercepts.
    """
    pairs = np.array([(scale.rescale.slope, scale.rescale.intercept) for scale in scales])
    injection = Injection(headers, inputs)
    derivation = _Derivation(injection)
    try:
        injection.require_consistent()
        to_suv = pairs * np.reshape(derivation.compute_factors(scales), (-1, 1))
        if not scales[0].units and (error := check_declared_suv(estimate_tissue_level(to_suv))):
            raise SuvUnavailable(error.code, error.template, **error.parameters)
        _require_plausible_dose(injection, lambda: estimate_tissue_level(to_suv))
    except SuvUnavailable as cause:
        flag = Flag.NO_SUV(cause=cause.message)
        return Calibration(pairs, _build_uptake(injection, derivation.timing, False, [flag]), [flag])
    return Calibration(
        to_suv, _build_uptake(injection, derivation.timing, True, derivation.steps), derivation.flags
    )


def _build_uptake(injection: Injection, timing: Timing, is_suv: bool, steps: Sequence[str]) -> Uptake:
    uptake_s, dose_bq = get_or_none(timing.get_uptake_s), get_or_none(injection.get_dose_bq)
    weight_kg, height_cm = get_or_none(injection.get_weight_kg), get_or_none(injection.get_height_cm)
    return Uptake(
        is_suv=is_suv,
        lean_factor=body.compute_lean_factor(weight_kg, height_cm, get_or_none(injection.get_sex)),
        minutes=_resolve_uptake_min(uptake_s, injection.inputs.uptake_min),
        tracer=injection.get_tracer(),
        derivation=tuple(steps),
        weight_kg=weight_kg,
        height_cm=height_cm if body.is_plausible_bmi(weight_kg, height_cm) else None,
        dose_mbq=dose_bq and dose_bq / 1e6,
    )


def _resolve_uptake_min(header_s: float | None, user_min: float | None) -> float | None:
    """Return the uptake time from `header_s`, on which the SUV is based, or else `user_min`."""
    if header_s is None:
        return user_min
    if user_min is not None and abs(user_min - header_s / 60) > _UPTAKE_ROUNDING_MIN:
        raise Refusal(
            "uptake-against-headers",
            "The PET's headers give an uptake time of {stated_min:.1f} min, not {given_min:g}. "
            "Leave out <uptake_min>. If they are wrong, read the scan with <injection_time>.",
            stated_min=header_s / 60,
            given_min=user_min,
        )
    return header_s / 60


def _require_plausible_dose(injection: Injection, estimate_tissue_suv: Callable[[], float]) -> None:
    """Reject an atypical dose, unless the user supplied it or it gives a tissue SUV near 1."""
    inputs, dose_bq, weight_kg = (
        injection.inputs,
        get_or_none(injection.get_dose_bq),
        get_or_none(injection.get_weight_kg),
    )
    if not (dose_bq and weight_kg):
        return
    dose_mbq = dose_bq / 1e6
    is_atypical = not inputs.dose_mbq and not _TYPICAL_DOSE_MBQ[0] <= dose_mbq <= _TYPICAL_DOSE_MBQ[1]
    is_atypical_for_weight = (
        not _TYPICAL_DOSE_MBQ_PER_KG[0] <= dose_mbq / weight_kg <= _TYPICAL_DOSE_MBQ_PER_KG[1]
    )
    is_confirmed = inputs.dose_mbq and inputs.weight_kg
    if (
        (is_atypical or is_atypical_for_weight)
        and not is_confirmed
        and not _TISSUE_SUV[0] <= (suv := estimate_tissue_suv()) <= _TISSUE_SUV[1]
    ):
        raise SuvUnavailable(
            "implausible-dose",
            "a dose of {dose_mbq:.4g} MBq for {weight_kg:g} kg would give the body an SUV of {suv:.2g}. "
            "The dose may be in mCi or µCi, or the weight mistyped. "
            "Give them with <dose_mbq> and <weight_kg>.",
            dose_mbq=dose_mbq,
            weight_kg=weight_kg,
            suv=suv,
        )


class _Derivation:
    """Computes the SUV per rescaled value, and records a description of each step."""

    def __init__(self, injection: Injection) -> None:
        self.injection, self.timing = injection, Timing(injection)
        self.steps: list[str] = []
        self.flags: list[Message] = []

    def compute_factors(self, scales: Sequence[Scale]) -> np.ndarray | float:
        unit_pairs = {(scale.units, scale.suv_type) for scale in scales}
        if len(unit_pairs) > 1:
            raise SuvUnavailable(
                "slices-disagree", "the slices differ in their units. Export the series again."
            )
        if not is_attenuation_corrected(self.injection.headers[0]):
            raise SuvUnavailable(
                "not-attenuation-corrected",
                "the PET is not corrected for attenuation. Use the corrected series.",
            )
        if min(scale.rescale.slope for scale in scales) < 0:
            raise SuvUnavailable(
                "unusable-rescale", "a slice has a negative rescale slope. Export the series again."
            )
        if len({bool(header.get_bytes("RescaleSlope")) for header in self.injection.headers}) > 1:
            raise SuvUnavailable(
                "unusable-rescale", "some slices lack their rescale slope. Export the series again."
            )
        units, suv_type = unit_pairs.pop()
        if units == "BQML":
            self.steps.append("The values are in Bq/mL, after each slice's own slope.")
            return self._convert_activity()
        if units == "GML" and suv_type != "BSA":
            return self._convert_suv(suv_type or "BW")
        if units == "CM2ML" and suv_type in ("", "BSA"):
            return self._convert_suv("BSA")
        if units in ("GML", "CM2ML"):
            raise SuvUnavailable(
                "units-against-suv-type", "the PET's units contradict its type of SUV. Export it in Bq/mL."
            )
        if units == "CNTS":
            return self._convert_counts()
        if units:
            units_text = re.sub(r"[^\w/]", "", units)
            raise SuvUnavailable(
                "not-an-activity",
                "the PET's units, {units}, are neither Bq/mL nor an SUV. Export it in Bq/mL.",
                units=units_text,
            )
        if self.injection.inputs.pet_units != "suv":
            raise SuvUnavailable(
                "no-pet-units", "the PET does not state its units. If it is in SUV, give <pet_units=suv>."
            )
        self.steps.append("The values were declared to be SUV by body weight.")
        return 1.0

    def _convert_activity(self) -> np.ndarray:
        injection = self.injection
        weight_kg, dose_bq = injection.get_weight_kg(), injection.get_dose_bq()
        decay_s, reference = self.timing.get_decay_s()
        self.steps.append(f"The weight is {weight_kg:g} kg and the injected dose {dose_bq / 1e6:.5g} MBq.")
        if decay_s.any():
            half_life_s = injection.get_half_life_s()
            doses_bq = dose_bq * 0.5 ** (decay_s / half_life_s)
            self.steps.append(
                f"The dose is decayed for {_format_range(decay_s / 60)} min, to {reference}, "
                f"with a half-life of {half_life_s:g} s."
            )
        else:
            doses_bq = np.full(len(decay_s), dose_bq)
            self.steps.append("The values refer to the time of injection, so the dose is not decayed.")
        factors = weight_kg * 1000 / doses_bq
        self.steps += [*self.timing.flags, f"SUV by body weight is {_format_range(factors)} per Bq/mL."]
        self.flags += self.timing.flags
        return factors

    def _convert_counts(self) -> np.ndarray:
        to_suv, to_bqml = (
            np.array([header.get_number(tag) or 0.0 for header in self.injection.headers])
            for tag in (tags.PHILIPS_TO_SUV, tags.PHILIPS_TO_BQML)
        )
        if to_bqml.min() > 0:
            self.steps.append("The values are counts, which Philips' private factor turns into Bq/mL.")
            try:
                factors = to_bqml * self._convert_activity()
            except SuvUnavailable:
                if to_suv.min() <= 0:
                    raise
            else:
                if to_suv.min() > 0 and not np.allclose(factors, to_suv, rtol=0.02, atol=0):
                    self.flags.append(Flag.STALE_SUV_FACTOR())
                return factors
        if to_suv.min() <= 0:
            raise SuvUnavailable(
                "not-an-activity", "the PET is in counts, with no factor to Bq/mL or SUV. Export it in Bq/mL."
            )
        self.steps = ["The values are counts, which Philips' private factor turns into SUV."]
        return to_suv * self._convert_suv("BW")

    def _convert_suv(self, suv_type: str) -> np.ndarray | float:
        """Convert from `suv_type` to SUVbw using the header values, then apply the user overrides."""
        if suv_type not in body.SUV_TYPE_NAMES:
            raise SuvUnavailable(
                "unknown-suv-type", "the PET is in a type of SUV that is not known. Export it in Bq/mL."
            )
        injection, scanner = self.injection, Injection(self.injection.headers, Inputs())
        self.steps.append(f"The scanner gave SUV by {body.SUV_TYPE_NAMES[suv_type]}.")
        factor = 1.0
        if suv_type != "BW" or injection.inputs.weight_kg:
            size = weight_kg = get_or_none(scanner.get_weight_kg) or injection.get_weight_kg()
            if suv_type != "BW":
                height_cm = get_or_none(scanner.get_height_cm) or injection.get_height_cm()
                if suv_type == "BSA":
                    size = body.compute_surface_area_cm2(weight_kg, height_cm) / 1000
                else:
                    size = body.compute_mass_kg(
                        suv_type, weight_kg, height_cm, get_or_none(scanner.get_sex) or injection.get_sex()
                    )
            if size <= 0:
                raise SuvUnavailable(
                    "no-lean-mass",
                    "the patient's weight and height give no lean mass. Export the PET in Bq/mL.",
                )
            factor = injection.get_weight_kg() / size
            self.steps.append(
                f"SUV by a body weight of {injection.get_weight_kg():g} kg is {factor:.5g} times that."
            )
        return factor * self._compute_injection_correction(scanner)

    def _compute_injection_correction(self, scanner: Injection) -> np.ndarray | float:
        """Return the factor by which dose, time and half-life overrides change the SUV of `scanner`."""
        injection, inputs = self.injection, self.injection.inputs
        if not (inputs.dose_mbq or inputs.injection_time or inputs.half_life_s):
            return 1.0
        try:
            factors = np.array([scanner.get_dose_bq() / injection.get_dose_bq() if inputs.dose_mbq else 1.0])
            if inputs.injection_time or inputs.half_life_s:
                header_half_lives, user_half_lives = (
                    Timing(source).get_decay_s()[0] / source.get_half_life_s()
                    for source in (scanner, injection)
                )
                factors = factors * 2 ** (user_half_lives - header_half_lives)
        except SuvUnavailable:
            self.flags.append(Flag.INJECTION_UNUSED())
            return 1.0
        self.steps.append(
            f"The dose, time or half-life that was given multiplies it by {_format_range(factors)}."
        )
        return factors


def _format_range(values: np.ndarray) -> str:
    low, high = f"{values.min():.5g}", f"{values.max():.5g}"
    return low if low == high else f"{low} to {high}"
