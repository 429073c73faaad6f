"""`lesionfield find`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lesionfield.cli.options import (
    add_coordinates_options,
    add_export_option,
    add_output_options,
    add_rule_options,
)
from lesionfield.cli.printing import save_and_print
from lesionfield.cli.scan_options import add_scan_options

if TYPE_CHECKING:
    from lesionfield.model import Inputs


@click.command("find")
@add_scan_options
@add_rule_options
@click.option(
    "--exclude",
    multiple=True,
    metavar="LABELS",
    help="A label map of organs whose uptake is normal, such as TotalSegmentator's. May be repeated.",
)
@click.option("--exclude-roi", metavar="NAME,NAME...", help="The labels of that map to exclude.")
@click.option("--liver", metavar="X,Y,Z", help="The centre of the liver's reference. Default: automatic.")
@add_coordinates_options
@add_export_option
@add_output_options
def command(inputs: Inputs, export: tuple[str, ...], out: Path, overwrite: bool, **options: Any) -> None:
    """Outline and measure every lesion of a PET, with no clicks.

    Normal uptake in the brain, heart, kidneys, ureters and bladder is set aside. Where undecided regions
    could change a total, only its range is given: decide them with 'lesionfield view OUT'.
    """
    from lesionfield.segmentation.detection.search import find
    from lesionfield.segmentation.scans import open_scan

    save_and_print(find(open_scan(inputs), **options), out, export=export, overwrite=overwrite)
