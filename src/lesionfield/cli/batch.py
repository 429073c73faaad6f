"""`lesionfield batch`."""

from pathlib import Path
from typing import Any

import click

from lesionfield.cli.cohort_options import add_cohort_options, exit_if_failed
from lesionfield.cli.options import add_export_option, add_method_options, add_rule_options, add_split_option


@click.command("batch")
@add_method_options
@click.option("--find", is_flag=True, help="Run 'find' on the cases that have neither at nor mask.")
@add_rule_options
@add_split_option
@click.option("--by", metavar="COLUMN", help="Group the summary and its figures by this column.")
@add_export_option
@add_cohort_options
def command(table: Path, out: Path, **options: Any) -> None:
    """Outline and measure every row of a table of cases.

    The table has the columns case, and input or any of pet, ct, dwi and adc. A row has a click in at, an
    outline in mask, or with --find neither. Cases that share a patient are followed as visits. A rerun does
    only what is missing or has changed, and keeps corrected and reviewed results.
    """
    from lesionfield.cohort.batch_tables import CONTACT_SHEET, RESULTS, TOTALS
    from lesionfield.cohort.batching import batch
    from lesionfield.cohort.cohort_summary import CASE_TABLE, PAGE
    from lesionfield.cohort.outcomes import FAILED, NO_LESION, OK

    rows = batch(table, out, progress=True, **options)
    ok_rows = [row for row in rows if row["status"] == OK]
    no_lesion_rows = [row for row in rows if row["status"] == NO_LESION]
    for row in no_lesion_rows:
        click.echo(f"No lesion: {row['case']}, {row['lesion']}: {row['error']}", err=True)
    flagged_count = sum(bool(row["flags"]) for row in ok_rows)
    failed_count = sum(row["status"] == FAILED for row in rows)
    empty_text = f"{len(no_lesion_rows)} without a lesion; " * bool(no_lesion_rows)
    click.echo(
        f"Lesions: {len(ok_rows)} outlined, {flagged_count} of them flagged; "
        f"{empty_text}{failed_count} failed."
    )
    if undecided_cases := {row["case"] for row in ok_rows if row.get("undecided")}:
        click.echo(f"Cases with undecided regions: {len(undecided_cases)}. They may have no totals.")
    click.echo(f"Summary:    {out / PAGE} and {out / CASE_TABLE}")
    click.echo(f"Per lesion: {out / RESULTS}\nPer case:   {out / TOTALS}")
    click.echo(f"Review:     {out / CONTACT_SHEET}, or 'lesionfield view {out}'")
    exit_if_failed(rows)
