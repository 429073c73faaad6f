"""Validation and normalisation of `Inputs`, and the `OpenChoice` error for ambiguous input."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from lesionfield.errors import Message, Refusal
from lesionfield.io.body import is_plausible_bmi
from lesionfield.io.formats import get_image_suffix
from lesionfield.io.times import parse_user_time
from lesionfield.io.units import parse_adc_unit_mm2_s
from lesionfield.model import Inputs, Modality

NONE = "none"
"""Value of an image option that excludes that image."""

_SERIES_KEYS = re.compile(r"-?\d[-\d.]*([,+ ]+\d[-\d.]*)*")
_VALID_RANGES = {
    "weight_kg": (0.005, 500),
    "height_cm": (30, 260),
    "dose_mbq": (0.01, 10_000),
    "half_life_s": (10, 1e9),
    "uptake_min": (0, 30_000),
}
_SEXES = {"M": "M", "MALE": "M", "F": "F", "FEMALE": "F", "O": "O", "OTHER": "O"}
_MAX_LISTED = 20


def build_inputs(paths: Sequence[Any], options: Mapping[str, Any]) -> Inputs:
    """Build `Inputs` from the arguments of `read`. `paths` may instead contain a single `Inputs`."""
    options = {name: v.item() if isinstance(v, np.generic) else v for name, v in options.items()}
    if len(paths) == 1 and isinstance(paths[0], Inputs):
        return replace(paths[0], **options)
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise Refusal(
            "not-a-path",
            "Give each path as its own argument. Name an image in memory with {options}.",
            options=format_image_options(),
        )
    return Inputs(tuple(map(os.fspath, paths)), **options)


def validate_inputs(inputs: Inputs) -> Inputs:
    """Validate `inputs`, and return them with absolute paths and normalised values."""
    paths = tuple(_make_absolute_path(path) for path in inputs.paths)
    if image := next((path for path in paths if get_image_suffix(path) and Path(path).is_file()), None):
        raise Refusal(
            "unnamed-image",
            "{path} does not say what kind of image it is. {way_out}",
            path=image,
            way_out=format_image_file_hint(),
        )
    changes = {
        modality.key: _normalise_image_option(getattr(inputs, modality.key), inputs) for modality in Modality
    }
    images = get_named_images(inputs)
    if not paths and not images:
        raise Refusal(
            "no-scan",
            "No scan was given. Give a DICOM directory or zip. {way_out}",
            way_out=format_image_file_hint(),
        )
    if len({modality.is_mr for modality in images}) > 1:
        raise Refusal(
            "mixed-modalities",
            "A scan is a PET, a CT or both, or else a DWI, an ADC map or both. Leave out the {image}.",
            image=next(reversed(images)).name,
        )

    for name, (low, high) in _VALID_RANGES.items():
        if (value := getattr(inputs, name)) is not None and not low <= value <= high:
            raise Refusal(
                "implausible-option",
                "{option} is not plausible. Give {low:g} to {high:g}.",
                option=format_option(name, f"{value:g}"),
                low=low,
                high=high,
            )
    if not is_plausible_bmi(inputs.weight_kg, inputs.height_cm):
        raise Refusal(
            "implausible-option",
            "A weight of {weight_kg:g} kg is implausible at a height of {height_cm:g} cm. Check both.",
            weight_kg=inputs.weight_kg,
            height_cm=inputs.height_cm,
        )
    if inputs.sex:
        changes["sex"] = _require_parsed(_SEXES.get(inputs.sex.strip().upper()), inputs, "sex", "M, F or O")
    if inputs.pet_units:
        is_suv = inputs.pet_units.strip().lower() in ("suv", "suvbw")
        changes["pet_units"] = _require_parsed(
            "suv" * is_suv, inputs, "pet_units", "suv, for SUV by body weight"
        )
    if inputs.adc_units is not None:
        changes["adc_units"] = str(inputs.adc_units)
        _require_parsed(
            parse_adc_unit_mm2_s(changes["adc_units"]), inputs, "adc_units", "mm2/s, or a factor such as 1e-6"
        )
    if inputs.injection_time:
        parse_user_time(inputs.injection_time)
    for name in ("b_values", "use_b"):
        if (b_values := getattr(inputs, name)) is not None:
            changes[name] = _require_parsed(
                _parse_floats(b_values), inputs, name, "numbers such as 0,400,800"
            )
    return replace(inputs, paths=paths, **changes)


def get_named_images(inputs: Inputs) -> dict[Modality, Any]:
    """Return the image options of `inputs` that are set and are not "none", by modality."""
    values = {modality: getattr(inputs, modality.key) for modality in Modality}
    return {modality: value for modality, value in values.items() if value is not None and not is_none(value)}


def is_none(value: Any) -> bool:
    """Return whether the image option `value` is "none"."""
    return isinstance(value, str) and value.strip().lower() == NONE


def is_series_key(value: Any, inputs: Inputs) -> bool:
    """Return whether the image option `value` is a series number or UID within `inputs.paths`."""
    return bool(inputs.paths) and isinstance(value, str) and bool(_SERIES_KEYS.fullmatch(value.strip()))


def is_dicom(value: Any) -> bool:
    """Return whether the image option `value` refers to DICOM, not to an image file or in-memory image."""
    return (
        isinstance(value, str)
        and not is_none(value)
        and (not get_image_suffix(value) or Path(value).is_dir())
    )


def format_option(name: str, value: Any = None) -> Message:
    """Format the `Inputs` field `name`, with an optional `value`, as a message parameter."""
    if value is None or value is True:
        return Message("option", f"<{name}{'=True' * bool(value)}>")
    return Message("option", f"<{name}={{value}}>", value=value)


def format_image_options() -> Message:
    """Format the list of image options as a message parameter."""
    *first, last = (f"<{modality.key}>" for modality in Modality)
    return Message("image-options", f"{', '.join(first)} or {last}")


def format_image_file_hint() -> Message:
    """Format the hint for an image file that was passed as a DICOM path."""
    return Message(
        "name-the-image", f"Name a NIfTI, NRRD or MetaImage file with {format_image_options().template}."
    )


def _require_parsed(parsed: Any, inputs: Inputs, name: str, expected: str) -> Any:
    if not parsed:
        raise Refusal(
            "unknown-value",
            "{option} is not known. Give {expected}.",
            option=format_option(name, getattr(inputs, name)),
            expected=expected,
        )
    return parsed


def _parse_floats(value: Any) -> tuple[float, ...]:
    try:
        return tuple(map(float, re.findall(r"[^\s,;]+", value) if isinstance(value, str) else value))
    except TypeError, ValueError:
        return ()


def _normalise_image_option(value: Any, inputs: Inputs) -> Any:
    if isinstance(value, int):
        value = str(value)
    elif isinstance(value, list | tuple) and all(
        np.isscalar(item) or isinstance(item, os.PathLike) for item in value
    ):
        value = ",".join(map(str, value))
    if is_none(value):
        return NONE
    is_path = isinstance(value, str | os.PathLike) and not is_series_key(value, inputs)
    return _make_absolute_path(value) if is_path else value


def _make_absolute_path(path: str | os.PathLike[str]) -> str:
    if not os.fspath(path) or "\0" in os.fspath(path):
        raise Refusal(
            "not-a-path",
            "The path {path!r} is empty or invalid. Give a DICOM directory, a zip or an image file.",
            path=os.fspath(path),
        )
    return os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111 - symlinks are not resolved


@dataclass(frozen=True)
class Candidate:
    """One way to resolve an `OpenChoice`.

    Attributes:
        role: The ambiguous field of `Inputs`, such as "ct".
        value: The value for that field: a series key, or "none" to exclude the image.
        description: Human-readable description of the series.
        also: Other fields that must change with it, such as `register` for a CT in another frame.
    """

    role: str
    value: str
    description: str
    also: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @property
    def title(self) -> str:
        """Short label for a button."""
        image = self.role.upper()
        if self.value == NONE:
            return f"No {image}"
        series = f", series {self.value}" if _SERIES_KEYS.fullmatch(self.value) else ""
        return image + series + ", aligned" * bool(self.also.get("register"))

    @property
    def changes(self) -> dict[str, Any]:
        """The field values that select this candidate, for `dataclasses.replace(inputs, **changes)`."""
        return {self.role: self.value, **self.also}


class OpenChoice(Refusal):
    """The input is ambiguous, and the user must select one of `candidates`.

    Attributes:
        question: The message without the list of candidates.
        candidates: The possible selections.
        role: The first candidate's role. Roles differ only if the input contains different kinds of scan.
    """

    def __init__(self, question: Message, candidates: Sequence[Candidate]) -> None:
        self.question, self.candidates, self.role = question, tuple(candidates), candidates[0].role
        lines = {
            f"line_{n}": _format_candidate(candidate) for n, candidate in enumerate(candidates[:_MAX_LISTED])
        }
        paths = candidates[0].also.get("paths", ())
        template = (
            "{question} Give {path} as the input, and choose one:" if paths else "{question} Choose one:"
        )
        template += "".join(f"\n  {{{name}}}" for name in lines)
        template += "\n  and more: see `lesionfield info`" * (len(candidates) > _MAX_LISTED)
        super().__init__(question.code, template, question=question, path=" ".join(paths), **lines)


def _format_candidate(candidate: Candidate) -> Message:
    options = {
        name: format_option(name, value) for name, value in candidate.changes.items() if name != "paths"
    }
    template = " ".join(f"{{{name}}}" for name in options) + "  {description}"
    return Message("candidate", template, description=candidate.description, **options)
