"""`python -m benchmarks.adaptation DIRECTORY` cross-validates `adapt` on `lung1`, and scores other sets."""

from pathlib import Path
from statistics import fmean

import click

import lesionfield as lf
from benchmarks.cases import PUBLIC, copy_table
from benchmarks.pages import format_markdown_table
from benchmarks.scores import cross_validate
from lesionfield.training.datasets import FOLD_COUNT, assign_folds

OTHER_SETS = ("lung-nodules", "lung-sim", "nema", "node-clusters")  # `lung-gtv` shares patients with `lung1`


@click.command(context_settings={"show_default": True})
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
@click.option("--minutes", default=10.0, help="For each fold that DIRECTORY has no model for.")
def main(directory: Path, minutes: float) -> None:
    """Adapt once without each fold of `lung1`, and print the mean Dice on each set."""
    table = PUBLIC["lung1"].table
    folds = assign_folds(table)
    for fold in range(FOLD_COUNT):
        if not (model := directory / str(fold)).exists():
            cases = [case for case in folds if folds[case] != fold]
            lf.adapt(copy_table(table, directory / "cases.csv", cases=cases), model, minutes=minutes)
    rows = []
    for name in ("lung1", *OTHER_SETS):
        table, cells = PUBLIC[name].table, [f"`{name}`"]
        models = {case: str(directory / str(fold)) for case, fold in assign_folds(table).items()}
        for click_only in (True, False):
            for case_models in (dict.fromkeys(models, ""), models):
                scores = cross_validate(table, case_models, click_only=click_only, jobs=1)
                cells.append(f"{fmean(row['dice'] for row in scores):.3f}")
        rows.append(cells)
    headers = ["Set", "Click, shipped", "Click, adapted", "Box, shipped", "Box, adapted"]
    click.echo(format_markdown_table(headers, rows))


if __name__ == "__main__":
    main()
