"""`lesionfield info`."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from lesionfield.cli.scan_options import add_scan_options
from lesionfield.errors import COMMAND_FORMATTER, Message

if TYPE_CHECKING:
    from lesionfield.model import Inputs


@click.command("info")
@add_scan_options
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(inputs: Inputs, as_json: bool) -> None:
    """List the series, which would be used, and how the SUV is derived."""
    from lesionfield.api.info import info

    description = _format_messages(info(inputs))
    click.echo(
        json.dumps(description, indent=2)
        if as_json
        else "\n".join([*_format_series(description), *_format_scan(description)])
    )


def _format_messages(data: Any) -> Any:
    """Return the nested `data` with each `Message` formatted for the command line."""
    if isinstance(data, dict):
        return {key: _format_messages(value) for key, value in data.items()}
    if isinstance(data, list):
        return list(map(_format_messages, data))
    return data.format_for(COMMAND_FORMATTER) if isinstance(data, Message) else data


def _format_series(description: dict[str, Any]) -> Iterator[str]:
    group, width = None, max((len(series["series"]) for series in description["series"]), default=0)
    for series in description["series"]:
        if group != (group := (series["patient"], series["study"])):
            yield "Patient {}, study {}".format(*group)
        remark = f"used as the {series['role'].upper()}" if series["used"] else series["note"]
        line = f"{'*' if series['used'] else ' '} {series['series']:>{width}}  {series['description']}"
        yield f"{line}: {remark}" if remark else line
    for key, name in (("other_files", "Files that are not DICOM"), ("damaged_files", "Damaged files")):
        if description[key]:
            yield f"{name}: {description[key]}"
    if description["series"]:
        yield ""


def _format_scan(description: dict[str, Any]) -> Iterator[str]:
    if (scan := description["scan"]) is None:
        yield description["problem"]
        return
    for role, image in scan.items():
        if isinstance(image, dict) and "size" in image:
            size, spacing = (" x ".join(f"{n:.4g}" for n in image[key]) for key in ("size", "spacing_mm"))
            start, stop = (",".join(f"{n:g}" for n in image[key]) for key in ("from_mm", "to_mm"))
            yield f"{role.upper()}: {size} voxels of {spacing} mm, from {start} to {stop}"
    if "b_values" in scan:
        yield "b-values: " + " ".join(f"{b:g}" for b in scan["b_values"])
    if (suv := scan.get("suv")) and suv["is_suv"]:
        yield "SUV:"
        yield from (f"  {step}" for step in suv["derivation"])
        if suv["lean_factor"]:
            yield f"  SUV by lean body mass (James) is {suv['lean_factor']:.4f} times SUV by body weight."
    yield from (f"! {flag}" for flag in scan["flags"])
