"""`lesionfield follow`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lesionfield.cli.options import add_coordinates_options, add_export_option, add_model_option
from lesionfield.cli.printing import to_ascii

if TYPE_CHECKING:
    from lesionfield.model.course import Course

_CHANGE_LABELS = {"volume_ml": "volume", "suv_max": "SUVmax", "adc_mean_mm2_s": "ADC"}


def _parse_visit_values(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> Any:
    """Parse VISIT=VALUE pairs to a mapping, bare `values` to a list, and one bare value to a string."""
    has_visit = ["=" in text for text in values]
    if any(has_visit) != all(has_visit) and values:
        raise click.BadParameter("name the visit every time, or never.")
    if any(has_visit):
        return dict(text.split("=", 1) for text in values)
    return values[0] if len(values) == 1 else list(values)


def _parse_visit_points(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    points: dict[str, list[str]] = {}
    for visit, _sign, point in (text.rpartition("=") for text in values):
        points.setdefault(visit or "0", []).append(point)
    return {visit: ";".join(visit_points) for visit, visit_points in points.items()}


def _parse_b_values(_: click.Context, __: click.Parameter, text: str | None) -> list[float]:
    return [click.FLOAT(word) for word in (text or "").replace(",", " ").replace(";", " ").split()]


def _make_visit_option(name: str, metavar: str, help_text: str) -> Any:
    return click.option(
        name, multiple=True, callback=_parse_visit_values, metavar=f"[VISIT=]{metavar}", help=help_text
    )


@click.command("follow")
@click.argument("baseline", type=click.Path(path_type=Path), metavar="BASELINE_OUT")
@click.argument("later", nargs=-1, type=click.Path(path_type=Path), metavar="LATER...")
@_make_visit_option(
    "--liver", "X,Y,Z", "PERCIST's liver reference, if not the automatic one. Visit 0 is the baseline."
)
@_make_visit_option(
    "--new-lesions", "yes|no", "Whether a visit shows any since the baseline. A bare value applies to all."
)
@_make_visit_option("--blood-pool", "X,Y,Z", "A point in the aorta, if not the automatic one.")
@click.option(
    "--normal-uptake",
    multiple=True,
    callback=_parse_visit_points,
    metavar="[VISIT=]X,Y,Z|all",
    help="Uptake without an outline that is no lesion. Without a visit it is the baseline's.",
)
@click.option(
    "--restore-uptake",
    multiple=True,
    callback=_parse_visit_points,
    metavar="[VISIT=]X,Y,Z|all",
    help="Undo the dismissal of uptake by --normal-uptake or --new-lesions no.",
)
@add_coordinates_options
@_make_visit_option("--uptake-min", "MIN", "Minutes from injection to scan, where the files do not say.")
@_make_visit_option("--weight-kg", "KG", "The patient's weight, in place of the header's.")
@_make_visit_option("--height-cm", "CM", "The patient's height, in place of the header's.")
@click.option(
    "--same-patient", is_flag=True, help="Take the visits as one patient's, though they seem not to be."
)
@click.option(
    "--organ", metavar="NAME", help="For QIBA's limit on ADC: liver (default), prostate, breast, brain."
)
@click.option(
    "--repeatability",
    multiple=True,
    metavar="PERCENT|DIRECTORY",
    help="Your own coefficient, instead of QIBA's limit: 12, volume=25, or what 'repeatability -o' wrote.",
)
@click.option("--pet-units", metavar="suv", help="Declare that later PET files are in SUV by body weight.")
@click.option(
    "--b-values", metavar="B,B,...", callback=_parse_b_values, help="For later DWI files that have no .bval."
)
@click.option(
    "--use-b", metavar="B,B,...", callback=_parse_b_values, help="Fit these b-values only, at every visit."
)
@click.option("--adc-units", metavar="UNIT", help="The unit of later ADC maps, where it is ambiguous.")
@click.option(
    "--register", is_flag=True, help="Align each later PET with a CT from another frame of reference."
)
@add_model_option
@add_export_option
@click.option("-o", "--out", type=click.Path(path_type=Path), metavar="OUT", help="The course's directory.")
@click.option(
    "--overwrite",
    is_flag=True,
    help="Replace a different course, and seek removed lesions again. Your own work is kept.",
)
def command(
    baseline: Path, later: tuple[Path, ...], out: Path | None, overwrite: bool, **options: Any
) -> None:
    """Follow lesions through later visits, and report their change.

    BASELINE_OUT is a result directory. Each LATER is one visit: a directory, zip, image file or result.

    To update a course after a correction, or add visits to it, give it instead of BASELINE_OUT.
    """
    from lesionfield.api.courses import follow, update_course
    from lesionfield.storage.course_record import is_course

    if is_course(baseline):
        if out and out.resolve() != baseline.resolve():
            raise click.UsageError("A course is updated where it lies: leave out -o.")
        print_course(
            update_course(baseline, *later, afresh=overwrite, overwrite=overwrite, **options), baseline
        )
    elif out is None:
        raise click.UsageError("Name a directory for the course with -o.")
    else:
        print_course(follow(baseline, *later, out=out, overwrite=overwrite, **options), out)


def print_course(course: Course, output_directory: Path) -> None:
    """Print each later visit's changes and response categories, and the output paths."""
    from lesionfield.longitudinal.changes import Change, compute_change
    from lesionfield.reports.course_table import course_rows

    table = course_rows(course)
    for visit in course.visits[1:]:
        click.echo(visit.name + ("" if visit.day is None else f", day {visit.day}"))
        rows = [row for row in table if row["visit"] == visit.name]
        for row in rows:
            lesion_change = (
                compute_change(course, visit, row["lesion"]) if row["lesion"] in course.names else Change()
            )
            changes = [
                f"{label} {to_ascii(text)}"
                for key, label in _CHANGE_LABELS.items()
                if (text := lesion_change.format_measurement(key))
            ]
            click.echo(
                f"  {row['lesion']}: {', '.join([row['status'], *changes])}. {row['qiba'] or ''}".rstrip()
            )
            for text in filter(None, (row["note"], row["flags"])):
                click.echo(f"    ! {text}")
        if rows and (volume_ml := rows[0].get("total_volume_ml")) is not None:
            change_percent = rows[0].get("total_volume_change_percent")
            suffix = (
                f". {rows[0]['total_note'] or ''}"
                if change_percent is None
                else f", {change_percent:+z.0f}%."
            )
            click.echo(f"  Total: {volume_ml:.1f} mL{suffix}".rstrip())
        elif rows and rows[0].get("total_volume_max_ml"):
            template = "  Total: {total_volume_min_ml:.1f} to {total_volume_max_ml:.1f} mL. {total_note}"
            click.echo(template.format_map(rows[0]))
        if rows and rows[0].get("percist_note"):
            category, change_percent = rows[0]["percist"], rows[0]["percist_sul_peak_change_percent"]
            prefix = (
                f"{category}. "
                if category
                else ""
                if change_percent is None
                else f"SULpeak {change_percent:+z.0f}%. "
            )
            click.echo(f"  PERCIST: {prefix}{rows[0]['percist_note']}")
    click.echo(
        f"Written to {output_directory}. "
        f"See {output_directory / 'report.html'} and {output_directory / 'course.csv'}."
    )
