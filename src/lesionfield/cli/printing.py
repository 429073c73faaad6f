"""Save a result and print its main measurements."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import click

from lesionfield.errors import COMMAND_FORMATTER

if TYPE_CHECKING:
    from lesionfield.model import Result

# A Windows pipe cannot encode superscripts or the Unicode minus sign.
_ASCII_REPLACEMENTS = {" ×10⁻³": "e-3", "²": "2", "−": "-"}


def save_and_print(
    result: Result, output_directory: Path, *, export: tuple[str, ...], overwrite: bool, explain: bool = False
) -> None:
    """Save and print `result`. Update the course and the batch that contain `output_directory`, if any."""
    from lesionfield.api.results import update_parent_batch
    from lesionfield.storage.course_record import find_parent_course

    result.save(output_directory, export=export, explain=explain, overwrite=overwrite)
    print_result(result, output_directory)
    if course := find_parent_course(output_directory):
        from lesionfield.api.courses import update_course

        update_course(course, overwrite=overwrite)
        click.echo(f"Updated the course in {course}.")
    else:
        update_parent_batch(output_directory)


def print_result(result: Result, output_directory: Path) -> None:
    """Print a line per lesion of `result`, its flags, and the output paths."""
    undecided = set(result.undecided)
    for lesion in result.lesions:
        numbers = (
            format_measurements(lesion.measurements.as_dict())
            if lesion.found
            else "no lesion found, so no numbers"
        )
        kind = "undecided" if lesion in undecided else lesion.request.method
        click.echo(f"{lesion.name} ({kind}): {numbers}")
        for flag in lesion.flags:
            click.echo(f"  ! {flag.format_for(COMMAND_FORMATTER)}")
    if result.search:
        _print_search(result)
    image_name = "projection.png" if result.search else "overlay.png"
    click.echo(
        f"Written to {output_directory}. "
        f"See {output_directory / image_name} and {output_directory / 'report.html'}."
    )


def _print_search(result: Result) -> None:
    from lesionfield.model.quantities import QUANTITIES, format_total_ranges
    from lesionfield.reports.whole_body import describe_references, describe_search

    for uptake in result.normal_uptake:
        numbers = {"volume_ml": uptake.volume_ml, "suv_max": uptake.suv_max or 0.0}
        click.echo(f"{uptake.name} is set aside ({uptake.reason}): {format_measurements(numbers)}")
    totals = result.totals()
    ranges = (
        f"{QUANTITIES[name].label} {text} {QUANTITIES[name].unit}"
        for name, text in format_total_ranges(totals).items()
    )
    click.echo(f"Total: {', '.join(filter(None, (*ranges, format_measurements(totals))))}")
    for text in (*describe_references(result), *describe_search(result)):
        click.echo(to_ascii(text))


def format_measurements(numbers: Mapping[str, float]) -> str:
    """Format the main measurements in `numbers`, of a lesion or of a scan's totals."""
    from lesionfield.model.quantities import DetailLevel, format_measurements

    return to_ascii(", ".join(format_measurements(numbers, DetailLevel.LINE)))


def to_ascii(text: str) -> str:
    """Replace the non-ASCII signs and units in `text`."""
    for sign, replacement in _ASCII_REPLACEMENTS.items():
        text = text.replace(sign, replacement)
    return text
