"""`lesionfield adapt`."""

import atexit
import gc
import json
from pathlib import Path
from statistics import fmean
from typing import Any

import click

from lesionfield.cli.options import add_model_option, add_output_options


@click.command("adapt")
@click.argument("table", type=click.Path(path_type=Path), metavar="CASES.CSV")
@click.option("--minutes", type=float, metavar="N", help="How long to train. Default: 5.")
@click.option("--roi", metavar="NAME", help="The structure or label in each truth, where a row names none.")
@click.option(
    "--pet-units", type=click.Choice(["suv"], case_sensitive=False), help="Of PET files that state none."
)
@add_model_option
@add_output_options
def command(table: Path, out: Path, **options: Any) -> None:
    """Fine-tune the default method on your own outlines.

    Each row has case, the images and truth; or result, a result directory. A quarter of the patients are held
    back, and their Dice is printed before and after. If it does not rise, the initial weights are written.
    With --model, training starts from those weights.
    """
    from lesionfield.training.adaptation import SUMMARY, adapt

    atexit.unregister(gc.freeze)  # nanobind would report the frozen objects of PyTorch's Triton as leaks
    rows = adapt(
        table, out, progress=True, **{name: value for name, value in options.items() if value is not None}
    )
    before, after = (fmean(row[key] for row in rows) for key in ("dice_before", "dice_after"))
    table_rows = [(f"{row['case']}, {row['lesion']}", row["dice_before"], row["dice_after"]) for row in rows]
    table_rows.append(("Mean", before, after))
    title = "Held back: Dice from one click"
    width = max(len(title), *(len(name) for name, _, _ in table_rows))
    click.echo(f"{title:{width}}  before  after")
    for name, old, new in table_rows:
        click.echo(f"{name:{width}}  {old:6.3f}  {new:5.3f}")
    for name in json.loads((out / SUMMARY).read_text("utf-8"))["unchanged_files"]:
        click.echo(
            f"The training did not raise the Dice, so {name} has the initial weights. Add cases or minutes."
        )
    click.echo(f"Written to {out}. Outline with it by adding --model {out}.")
