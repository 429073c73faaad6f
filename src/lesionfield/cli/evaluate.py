"""`lesionfield evaluate`."""

from pathlib import Path
from typing import Any

import click

from lesionfield.cli.cohort_options import add_cohort_options, exit_if_failed
from lesionfield.cli.options import add_settings_option


@click.command("evaluate")
@click.option(
    "--method",
    multiple=True,
    metavar="NAME,NAME...",
    help="The methods to compare, each with its own settings if need be: auto,fcm,fcm:use_ct=false. "
    "Default: each row's own, or auto.",
)
@add_settings_option
@click.option("--click-only", is_flag=True, help="Give the methods the click alone, without the box.")
@click.option("--by", metavar="COLUMN", help="Also summarise each value of this column.")
@click.option("--roi", metavar="NAME", help="The structure or label in each truth, where a row names none.")
@click.option(
    "--tolerance-mm", type=float, metavar="MM", help="The tolerance of the surface Dice. Default: 2."
)
@click.option("--pictures/--no-pictures", default=True, help="Draw the page's gallery (default).")
@add_cohort_options
def command(table: Path, out: Path, **options: Any) -> None:
    """Score methods or existing masks against the truth in a table of cases.

    The table is that of 'batch', with the column truth: each lesion's reference mask. A row with a mask needs
    no at. With reader_masks, methods are set beside the readers' own agreement. A failed row has Dice 0.
    """
    from lesionfield.cohort.evaluation import REPORT, RESULTS, SUMMARY, evaluate
    from lesionfield.cohort.summary import format_summary_table, summarise

    user_options = {name: value for name, value in options.items() if value is not None}
    rows = evaluate(table, out, progress=True, **user_options)
    click.echo(format_summary_table(summarise(rows)))
    click.echo(f"\nPer lesion: {out / RESULTS}\nSummary:    {out / SUMMARY}\nGallery:    {out / REPORT}")
    exit_if_failed(rows)
