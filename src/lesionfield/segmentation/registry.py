"""The methods by name. Each is a module with a frozen `Settings` and `outline(scan, prompt, settings)`."""

import dataclasses
import importlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from lesionfield.errors import Refusal
from lesionfield.model import Modality, Request, Scan

DEFAULT_METHOD = Request.method
_PET_ONLY = (Modality.PET,)
_ALL_MODALITIES = tuple(Modality)


@dataclass(frozen=True)
class Method:
    """A row of the `METHODS` registry.

    Attributes:
        module: The module's name in this package. It is imported on first use.
        modalities: The supported modalities of a scan's primary image.
        summary: A one-line description for users.
        needs_box: Whether a box is required in addition to the click.
        is_exact: Whether its rule decides every voxel. It handles the points itself, and the pipeline neither
            drops components nor forces a point inside.
        is_learned: Whether it accepts the clicks of neighbours and `other_reading`. Its module also defines
            `correct` and `model_id`.
    """

    module: str
    modalities: tuple[Modality, ...]
    summary: str
    needs_box: bool = True
    is_exact: bool = False
    is_learned: bool = False

    def load(self) -> ModuleType:
        """Import and return the method's module."""
        return importlib.import_module(f"lesionfield.segmentation.{self.module}")


METHODS = {
    "auto": Method(
        "auto", _ALL_MODALITIES, "A small 3-D network, from one click", needs_box=False, is_learned=True
    ),
    "guo2014": Method("guo2014", _PET_ONLY, "Fuzzy Markov random field on PET and CT"),
    "jha2010": Method("jha2010", _ALL_MODALITIES, "Gaussian mixture and Markov random field, slice by slice"),
    "guo2014-pet": Method("baselines.guo2014_pet", _PET_ONLY, "Fuzzy Markov random field on PET alone"),
    "gaussian-mrf": Method(
        "baselines.gaussian_mrf", _ALL_MODALITIES, "Fuzzy Markov random field with a Gaussian likelihood"
    ),
    "fcm": Method("baselines.fcm", _ALL_MODALITIES, "Fuzzy C-means"),
    "hmrf-em": Method(
        "baselines.hmrf_em", _ALL_MODALITIES, "Hidden Markov random field, fitted by expectation-maximisation"
    ),
    "kupinski": Method(
        "baselines.kupinski", _ALL_MODALITIES, "The most likely of nested regions round the click"
    ),
    "snakes": Method("baselines.snakes", _ALL_MODALITIES, "An active contour"),
    "threshold": Method(
        "baselines.threshold",
        _ALL_MODALITIES,
        "A percentage of the maximum, a fixed SUV, or adaptive",
        is_exact=True,
    ),
    "isocontour": Method(
        "detection.hot_spots", _PET_ONLY, "The region at or over an SUV, as in find", needs_box=False
    ),
}


def get_method(name: str) -> Method:
    """Return the row of `METHODS` for `name`. Raises `Refusal` listing the known names."""
    if name not in METHODS:
        raise Refusal(
            "unknown-method",
            "There is no method {name!r}. Choose from: {known}.",
            name=name,
            known=", ".join(METHODS),
        )
    return METHODS[name]


def is_learned(name: str) -> bool:
    """Return whether `name` is a learned method. An imported outline has no row, and is not."""
    return name in METHODS and METHODS[name].is_learned


def supports_scan(name: str, scan: Scan) -> bool:
    """Return whether the method `name` supports the modality of `scan`."""
    return scan.modality in get_method(name).modalities


def parse_settings(name: str, overrides: Mapping[str, Any]) -> Any:
    """Return the `Settings` of the method `name`, with `overrides` (values or text) applied."""
    settings_class = get_method(name).load().Settings
    defaults = dataclasses.asdict(settings_class())
    values = {}
    for raw_key, value in overrides.items():
        key = raw_key.strip().lower().replace("-", "_")
        if key not in defaults:
            raise Refusal(
                "unknown-setting",
                "{method} has no setting {name!r}. Its settings: {known}.",
                method=name,
                name=raw_key,
                known=", ".join(defaults) or "none",
            )
        values[key] = _parse_value(defaults[key], value, key)
    return settings_class(**values)


def _parse_value(default: Any, value: Any, key: str) -> Any:
    """Convert `value` to the type of `default`. A default of None denotes an optional number."""
    text = str(value).strip().lower()
    if isinstance(default, str):
        return str(value)
    if isinstance(default, bool):
        if text not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
            raise _create_setting_error(key, "true or false", value)
        return text in ("true", "yes", "on", "1")
    if default is None and text == "none":
        return None
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    is_integer = isinstance(default, int)
    if not math.isfinite(number) or (is_integer and not number.is_integer()):
        raise _create_setting_error(key, "a whole number" if is_integer else "a number", value)
    return int(number) if is_integer else number


def check_ranges(settings: object, **ranges: tuple[float, float]) -> None:
    """Raise `Refusal` if a field of `settings` is outside its inclusive range in `ranges`."""
    for name, (low, high) in ranges.items():
        if not low <= (value := getattr(settings, name)) <= high:
            raise _create_setting_error(name, f"a value from {low:.10g} to {high:.10g}", value)


def _create_setting_error(name: str, expected: str, value: Any) -> Refusal:
    return Refusal(
        "bad-setting",
        "The setting {name} needs {wanted}, not {given}.",
        name=name,
        wanted=expected,
        given=repr(value),
    )
