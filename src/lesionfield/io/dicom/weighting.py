"""Vendor-specific parsing of a diffusion slice's b-value, gradient direction and derivation."""

import math
import re
from collections.abc import Sequence

from lesionfield.io.bvalues import MAX_B
from lesionfield.io.dicom import tags
from lesionfield.io.dicom.file import DicomFile
from lesionfield.io.dicom.header import Header, Key
from lesionfield.io.dicom.slices import Slice, get_csa_values
from lesionfield.io.dicom.stacks import get_rescale
from lesionfield.io.dicom.value_mapping import Rescale, group_mappings, parse_mapping
from lesionfield.io.units import parse_adc_unit_mm2_s

_MAP = re.compile(
    r"E?ADC|EXP|(COL)?FA\b|TENSOR|CALC|COMPUTED|SYNTH|CDWI|ATTNTD|.*ANISO|.*\bMAP\b|MIP|PROJECTION"
)
_ADC_TYPE = re.compile(r"ADC(_.*)?|DIFFUSION_ADC")
_ADC_TITLE = re.compile(r"(?i)(?<![a-z])d?adc(?![a-z])|apparent.diff")
_OTHER_MAP_TITLE = re.compile(r"(?i)(?<![a-z])(e.?adc|exp|(col)?fa(?![a-z]))")
_NOT_MAGNITUDE = {"P", "R", "I", "PHASE", "REAL", "IMAGINARY"}
_ACQUIRED_NAME = re.compile(r"_b(\d+)(t|[prs]|#\d+)?$")  # *ep_b800t, *ep_b1000#3, *re_b0
_COMPUTED_NAME = re.compile(r"_b(\d+)_(\d+)")  # *ep_b50_800: fitted to that range of b-values
_COMMENT = re.compile(r"b=(\d+)")
_B_VALUE_KEYS: tuple[Key, ...] = ("DiffusionBValue", tags.SIEMENS_B, tags.PHILIPS_B)
_IMAGING_GRADIENTS_B = 5.0  # UIH reports the applied b-value, which includes the imaging gradients
_GE_OFFSET = 10**9
_GE_UNWEIGHTED, _GE_TRACE = 14, 15


def get_b_value(header: Header) -> float | None:
    """Return the b-value in `header` in s/mm², or None."""
    b = next((b for b in map(header.get_number, _B_VALUE_KEYS) if b is not None), None)
    if b is None and (applied := header.get_number(tags.UIH_B)) is not None:
        b = float(round(applied)) * (applied >= _IMAGING_GRADIENTS_B)
    private = header.get_number(tags.GE_B)
    if private is not None and b is None and not _may_be_ge_diffusion(header):
        private = None
    candidates = {value % _GE_OFFSET for value in (b, private) if value is not None and value >= 0}
    if b is None and private is None and (b := _parse_b_from_text(header)) is not None:
        candidates = {b}
    if b and private == 0 and any(_get_gradient(header)):
        candidates.discard(0)  # an attribute that an anonymiser blanked
    if not candidates or min(candidates) > MAX_B:
        return None
    b = min(candidates)
    # Either of GE's attributes may hold the series' highest b. Where both do, the gradient is shortened.
    is_shortened = header.matches_manufacturer("GE") and len(candidates) == 1 and not is_trace(header)
    if is_shortened and 0.03 < (length := math.hypot(*_get_gradient(header))) < 0.97:
        return 5.0 * round(b * length**2 / 5)
    return b


def get_direction_key(header: Header) -> tuple[object, ...]:
    """Return a key that identifies the gradient direction in `header` within its shell."""
    return *(_get_gradient(header) or header.get_numbers(tags.SIEMENS_GRADIENT)), header.get_text(
        "SequenceName"
    )


def is_trace(header: Header) -> bool:
    """Return whether `header` belongs to a trace-weighted (direction-averaged) slice at b > 0."""
    gradient = _get_gradient(header)
    return (
        "ISOTROPIC"
        in (header.get_text("DiffusionDirectionality"), header.get_text(tags.SIEMENS_DIRECTIONALITY))
        or header.get_text(tags.PHILIPS_DIRECTION) == "I"
        or header.get_number(tags.GE_DIRECTION_KIND) == _GE_TRACE
        or (len(gradient) == 3 and not any(gradient))
        or not {"TRACEW", "TRACE", "ISOTROPIC", "ISODWI"}.isdisjoint(
            header.get_codes("FrameType") or header.get_codes("ImageType")
        )
    )


def is_computed(slice_: Slice) -> bool:
    """Return whether `slice_` is a parameter map, a synthetic b-image, or not a magnitude image."""
    header, image_types = slice_.header, slice_.image_type[2:]
    return (
        any(_MAP.match(image_type) for image_type in image_types)
        or not _NOT_MAGNITUDE.isdisjoint([*image_types, header.get_text("ComplexImageComponent")])
        or bool(header.get_number(tags.GE_COMPONENT))
        or bool(
            _COMPUTED_NAME.search(header.get_text("SequenceName") or header.get_text("PulseSequenceName"))
        )
    )


def is_adc(slice_: Slice) -> bool:
    """Return whether `slice_` belongs to an ADC map, by image type, unit, or title of a derived series."""
    image_types, title = slice_.image_type[2:], slice_.header.get_text("SeriesDescription")
    if any(map(_ADC_TYPE.fullmatch, image_types)):
        return not _OTHER_MAP_TITLE.search(title) or is_original(slice_)
    if is_original(slice_) and not _ADC_TITLE.search(title):
        return False
    is_other = any(map(_MAP.match, image_types)) or _OTHER_MAP_TITLE.search(title) or "TRACEW" in image_types
    if is_other or (is_original(slice_) and get_b_value(slice_.header) is not None):
        return False
    return bool(_ADC_TITLE.search(title) or _find_adc_unit(slice_.header)[0])


def get_adc_rescale(header: Header) -> tuple[Rescale, float | None]:
    """Return the rescale in the `header` of an ADC map slice, and its unit in mm²/s or None."""
    unit, items = _find_adc_unit(header)
    return parse_mapping(items, header) if items else Rescale(*get_rescale(header)), unit


def _find_adc_unit(header: Header) -> tuple[float | None, list[Header]]:
    """Return the diffusivity unit in `header`, and the real world value mapping items that have it.

    The series description is ignored: GE's says mm²/s or m²/s for values in 10⁻⁶ mm²/s.
    """
    for code, items in group_mappings(header).items():
        if unit := parse_adc_unit_mm2_s(code, needs_name=True):
            return unit, items
    return parse_adc_unit_mm2_s(header.get_free_text("RescaleType"), needs_name=True), []


def describe_fitted_b_values(header: Header) -> str:
    """Describe the b-value range of the fit from the `header` of an ADC map. Empty if unknown."""
    if match := _COMPUTED_NAME.search(
        header.get_text("SequenceName") or header.get_text("PulseSequenceName")
    ):
        return f"b = {match[1]} to {match[2]}"
    return f"b up to {b:g}" if (b := get_b_value(header)) else ""


def may_be_diffusion(file: DicomFile) -> bool:
    """Return whether the unreadable MR `file` may belong to a DWI."""
    return bool(get_b_value(file.header)) or "DIFFUSION" in file.header.get_codes("ImageType")


def is_original(slice_: Slice) -> bool:
    """Return whether the image type of `slice_` is not DERIVED."""
    return slice_.image_type[:1] != ["DERIVED"]


def select_weighted_slices(slices: Sequence[Slice]) -> list[tuple[float, Slice]]:
    """Return (b-value, slice) for the acquired diffusion `slices` of a series."""
    pairs = _assign_b_values([slice_ for slice_ in slices if not is_computed(slice_)])
    if any(b >= 0.5 and is_original(slice_) for b, slice_ in pairs):
        pairs = [
            (b, slice_)
            for b, slice_ in pairs
            if b < 0.5 or is_original(slice_) or is_named_as_acquired(slice_)
        ]
    traces = {slice_ for b, slice_ in pairs if b >= 0.5 and is_trace(slice_.header)}
    directional = {round(b) for b, slice_ in pairs if slice_ not in traces}
    return [(b, slice_) for b, slice_ in pairs if not (slice_ in traces and round(b) in directional)]


def is_named_as_acquired(slice_: Slice) -> bool:
    """Return whether `slice_` has an acquired sequence name. Siemens marks acquired traces as DERIVED."""
    return bool(_ACQUIRED_NAME.search(slice_.header.get_text("SequenceName")))


def _assign_b_values(slices: list[Slice]) -> list[tuple[float, Slice]]:
    b_by_slice = {slice_: b for slice_ in slices if (b := get_b_value(slice_.header)) is not None}
    # GE may give the b = 0 image the b-value of the rest, and Canon gives it none.
    unweighted = {
        slice_ for slice_ in b_by_slice if slice_.header.get_number(tags.GE_DIRECTION_KIND) == _GE_UNWEIGHTED
    }
    others = {b for slice_, b in b_by_slice.items() if slice_ not in unweighted}
    b_by_slice |= {slice_: 0.0 for slice_ in unweighted if b_by_slice[slice_] in others}
    is_canon = bool(slices) and slices[0].header.matches_manufacturer(("CANON", "TOSHIBA"))
    if (b_by_slice or is_canon) and all(b >= 0.5 for b in b_by_slice.values()):
        b_by_slice = dict.fromkeys(slices, 0.0) | b_by_slice
    return [(b, slice_) for slice_, b in b_by_slice.items()]


def _get_gradient(header: Header) -> tuple[float, ...]:
    gradient = header.get_numbers("DiffusionGradientOrientation") or header.get_numbers(tags.UIH_GRADIENT)
    return gradient or (
        sum(map(header.get_numbers, tags.GE_GRADIENT), ()) if header.matches_manufacturer("GE") else ()
    )


def _may_be_ge_diffusion(header: Header) -> bool:
    """Return whether `header` may be a diffusion sequence. GE's b-value tag has other uses elsewhere."""
    sequence = header.get_codes("ScanningSequence")
    return (
        not sequence
        or "EP" in sequence
        or bool(re.search("(?i)dw|diff|dti", header.get_text("SeriesDescription")))
    )


def _parse_b_from_text(header: Header) -> float | None:
    if values := get_csa_values(header, "B_value"):
        return float(values[0])
    match = _ACQUIRED_NAME.search(header.get_text("SequenceName")) or _COMMENT.match(
        header.get_text("ImageComments")
    )
    return float(match[1]) if match else None
