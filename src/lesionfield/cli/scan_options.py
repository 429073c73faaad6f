"""The arguments that name a scan, shared by every command that opens one."""

import functools
from collections.abc import Callable
from typing import Any

import click

_IMAGE_HELP = "a NIfTI, NRRD or MetaImage file, a DICOM directory, or a series number in INPUT"

_OPTIONS: dict[str, dict[str, Any]] = {
    "pet": {"metavar": "IMAGE", "help": f"The PET: {_IMAGE_HELP}."},
    "ct": {"metavar": "IMAGE", "help": "The CT, likewise. 'none' leaves it out."},
    "dwi": {
        "metavar": "IMAGE",
        "help": "The DWI, likewise. Several series numbers, as in 5,6,7, are joined.",
    },
    "adc": {"metavar": "IMAGE", "help": "The scanner's ADC map, likewise: alone, or beside the DWI."},
    "adc_units": {"metavar": "UNIT", "help": "The map's unit, where it is ambiguous: mm2/s, 1e-3, 1e-6, ..."},
    "use_b": {"metavar": "B,B,...", "help": "Fit these b-values only."},
    "b_values": {"metavar": "B,B,...", "help": "One b-value per volume of a DWI file, in s/mm²."},
    "pet_units": {"metavar": "suv", "help": "Declare that a PET file is in SUV by body weight."},
    "weight_kg": {"type": float, "help": "The patient's weight, in place of the header's."},
    "height_cm": {"type": float, "help": "The patient's height, for SUV by lean body mass."},
    "sex": {"metavar": "M|F|O", "help": "The patient's sex, for SUV by lean body mass."},
    "dose_mbq": {"type": float, "help": "The injected activity, in place of the header's."},
    "injection_time": {"metavar": "HH:MM[:SS]", "help": "The time of injection. A date may come first."},
    "half_life_s": {"type": float, "help": "The nuclide's half-life, in place of the header's."},
    "uptake_min": {"type": float, "help": "Minutes from injection to scan, for a PET file."},
    "register": {"is_flag": True, "help": "Align a PET with a CT from another frame of reference."},
}


def add_scan_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add INPUT..., --pet, --ct, --dwi and the rest to a command, which receives them as `inputs`."""

    @functools.wraps(command)
    def collect_inputs(*args: Any, paths: tuple[str, ...], **options: Any) -> Any:
        from lesionfield.model import Inputs

        values = {name: options.pop(name) for name in _OPTIONS}
        values |= {
            name: _parse_numbers(values[name], name)
            for name in ("b_values", "use_b")
            if values[name] is not None
        }
        return command(*args, inputs=Inputs(paths=paths, **values), **options)

    decorated: Callable[..., Any] = collect_inputs
    for name, settings in reversed(_OPTIONS.items()):
        decorated = click.option(_to_option_name(name), **settings)(decorated)
    return click.argument("paths", nargs=-1, metavar="INPUT...")(decorated)


def _to_option_name(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _parse_numbers(text: str, name: str) -> tuple[float, ...]:
    try:
        return tuple(float(word) for word in text.replace(",", " ").replace(";", " ").split())
    except ValueError:
        raise click.BadParameter(
            f"expected numbers such as 0,400,800, got {text!r}", param_hint=_to_option_name(name)
        ) from None
