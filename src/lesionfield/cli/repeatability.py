"""`lesionfield repeatability`."""

import json
from dataclasses import asdict
from itertools import groupby
from pathlib import Path

import click


@click.command("repeatability")
@click.argument(
    "results", nargs=-1, required=True, type=click.Path(path_type=Path), metavar="RESULT RESULT..."
)
@click.option("--repeats", type=int, metavar="N", help="Take the results in order, N to a subject.")
@click.option("--json", "as_json", is_flag=True, help="Print all numbers as JSON.")
@click.option(
    "-o", "--out", type=click.Path(path_type=Path), metavar="OUT", help="A directory for tables and plots."
)
@click.option("--overwrite", is_flag=True, help="Replace different earlier files.")
def command(
    results: tuple[Path, ...], repeats: int | None, as_json: bool, out: Path | None, overwrite: bool
) -> None:
    """Give QIBA's repeatability of ADC, SUV and size from test-retest results.

    Each RESULT is the result directory of one scan, or a course. Results are grouped into subjects by patient
    ID, and lesions are matched by name.
    """
    from lesionfield.api.repeatability import REPORT, repeatability
    from lesionfield.model.quantities import QUANTITIES

    study = repeatability(*results, repeats=repeats, out=out, overwrite=overwrite)
    if as_json:
        click.echo(json.dumps(asdict(study), indent=2))
        return
    for name, pooled in study.pooled.items():
        click.echo(
            f"{QUANTITIES[name].label}: repeatability coefficient {pooled.rc_percent:.1f}% "
            f"({pooled.rc_low_percent:.1f} to {pooled.rc_high_percent:.1f}), "
            f"wCV {pooled.wcv_percent:.1f}% ({pooled.wcv_low_percent:.1f} to {pooled.wcv_high_percent:.1f}), "
            f"from {pooled.lesions} lesion{'s' * (pooled.lesions != 1)}"
        )
    for (subject, lesion), rows in groupby(study.rows, lambda row: (row["subject"], row["lesion"])):
        coefficients = ", ".join(
            f"{QUANTITIES[row['measurement']].label} {row['rc_percent']:.1f}%" for row in rows
        )
        click.echo(f"  Subject {subject}, {lesion}: {coefficients}")
    for note in study.notes:
        click.echo(f"  ! {note}")
    plot_hint = f"See {out / REPORT}." if out else "Add -o for tables and Bland-Altman plots."
    click.echo(f"Brackets hold 95% intervals. {plot_hint}")
