"""The options and exit status that `batch` and `evaluate` share."""

import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from lesionfield.cli.options import add_coordinates_options, add_output_options


def add_cohort_options[F: Callable[..., Any]](function: F) -> F:
    """Add `table`, `coordinates`, `pet_units`, `jobs`, `scheduler`, `out` and `overwrite`."""
    for option in (
        add_output_options,
        click.option("--scheduler", metavar="ADDRESS", help="Run on the Dask cluster at this address."),
        click.option("-j", "--jobs", type=int, metavar="N", help="Scans at once. Default: one per core."),
        click.option(
            "--pet-units",
            type=click.Choice(["suv"], case_sensitive=False),
            help="The units of PET files that state none.",
        ),
        add_coordinates_options,
        click.argument("table", type=click.Path(path_type=Path), metavar="CASES.CSV"),
    ):
        function = option(function)
    return function


def exit_if_failed(rows: Sequence[Mapping[str, Any]]) -> None:
    """Exit with status 1 if any of `rows` has an error. The errors are already printed."""
    if any(row["error"] for row in rows):
        sys.exit(1)
