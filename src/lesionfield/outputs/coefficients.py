"""Parsing of the study-specific repeatability coefficients that `follow` accepts."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lesionfield.errors import Refusal
from lesionfield.longitudinal.changes import ADC
from lesionfield.model import Modality
from lesionfield.model.course import Course
from lesionfield.storage.dependencies import check_not_stale

FILE = "repeatability.json"
_MEASUREMENT_ALIASES = {
    "adc": ADC,
    "suv": "suv_max",
    "suvmax": "suv_max",
    "suv_max": "suv_max",
    "volume": "volume_ml",
}
_MEASUREMENT_ALIASES |= {name: name for name in _MEASUREMENT_ALIASES.values()}
_PRIMARY_MEASUREMENTS = {
    Modality.PET: "suv_max",
    Modality.CT: "volume_ml",
    Modality.DWI: ADC,
    Modality.ADC: ADC,
}
_MAX_PERCENT = 200.0


def merge_coefficients(specification: Any, course: Course) -> dict[str, float]:
    """Return the coefficients of `course` in percent by measurement, updated from `specification`."""
    merged, primary_measurement = (
        dict(course.repeatability),
        _PRIMARY_MEASUREMENTS[course.visits[0].result.scan.modality],
    )
    for item in (
        specification
        if isinstance(specification, list | tuple)
        else [specification] * (specification is not None)
    ):
        if isinstance(item, str) and item.lower() == "qiba":
            merged = {}
            continue
        parsed = _parse_coefficients(item, primary_measurement)
        if not parsed.keys() & {primary_measurement, "volume_ml"}:
            template = "{given} has no coefficient for what this course measures, which is {judged}."
            raise Refusal(
                "other-coefficient",
                template,
                given=", ".join(parsed) or "The study",
                judged=primary_measurement,
            )
        merged |= parsed
    return merged


def _parse_coefficients(specification: Any, primary_measurement: str) -> dict[str, float]:
    if hasattr(specification, "pooled"):
        specification = {
            name: statistics.rc_percent
            for name, statistics in specification.pooled.items()
            if name in _MEASUREMENT_ALIASES and statistics.rc_percent
        }
    elif isinstance(specification, os.PathLike) or (
        isinstance(specification, str) and Path(specification).exists() and not specification.isdigit()
    ):
        specification = _read_coefficients(Path(specification))
    elif not isinstance(specification, Mapping):
        name, _, value = str(specification).rpartition("=")
        specification = {name or primary_measurement: value}
    try:
        parsed = {
            _MEASUREMENT_ALIASES[name.strip().lower()]: float(str(value).strip("% "))
            for name, value in specification.items()
        }
    except KeyError, ValueError:
        parsed = {primary_measurement: 0}
    if not all(0 < value <= _MAX_PERCENT for value in parsed.values()):
        template = (
            "{given} is not a repeatability coefficient. Give a percentage from 0 to {most:g}, such as 12, "
            "suv_max=20 or volume=25; or the output directory of repeatability."
        )
        raise Refusal(
            "bad-coefficient", template, given=", ".join(map(str, specification.values())), most=_MAX_PERCENT
        )
    return parsed


def _read_coefficients(path: Path) -> dict[str, float]:
    file = path / FILE if path.is_dir() else path
    check_not_stale(file.parent, [file.name], "Run repeatability again.")
    try:
        pooled = json.loads(file.read_bytes())["pooled"]
        return {
            name: statistics["rc_percent"]
            for name, statistics in pooled.items()
            if name in _MEASUREMENT_ALIASES and statistics["rc_percent"]
        }
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        template = "{path} is not an output of repeatability. Give its directory, or a percentage."
        raise Refusal("not-repeatability", template, path=str(path)) from error
