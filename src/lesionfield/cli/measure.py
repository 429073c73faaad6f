"""`lesionfield measure`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from lesionfield.cli.options import (
    add_coordinates_options,
    add_export_option,
    add_output_options,
    add_split_option,
)
from lesionfield.cli.printing import save_and_print
from lesionfield.cli.scan_options import add_scan_options

if TYPE_CHECKING:
    from lesionfield.model import Inputs
    from lesionfield.model.coordinates import Coordinates


@click.command("measure")
@add_scan_options
@click.option("--mask", metavar="FILE", help="A label image, an RTSTRUCT or a DICOM SEG.")
@click.option(
    "--sphere",
    multiple=True,
    metavar="X,Y,Z,DIAMETER_MM",
    help="A plain spherical region, as in normal liver or a phantom. Repeat it for several.",
)
@add_coordinates_options
@click.option("--roi", metavar="NAME", help="A structure's name or number, several with commas, or 'all'.")
@click.option(
    "--b", type=float, metavar="B", help="The b-image that it was drawn on. Default: the highest b."
)
@click.option(
    "--drawn-on",
    type=click.Choice(["pet", "ct"], case_sensitive=False),
    help="With --register: whose coordinates the mask has, where the files do not show it.",
)
@add_split_option
@add_export_option
@add_output_options
def command(
    inputs: Inputs,
    mask: str | None,
    sphere: tuple[str, ...],
    coordinates: Coordinates,
    roi: str | None,
    b: float | None,
    drawn_on: str | None,
    split: bool,
    export: tuple[str, ...],
    out: Path,
    overwrite: bool,
) -> None:
    """Measure outlines that were made elsewhere, or plain spheres."""
    from lesionfield.api.segmentation import measure
    from lesionfield.export import check_exportable
    from lesionfield.segmentation.scans import open_scan

    scan = open_scan(inputs)
    check_exportable(scan, export)
    result = measure(
        scan, mask, roi, b=b, drawn_on=drawn_on, split=split, sphere=sphere, coordinates=coordinates
    )
    save_and_print(result, out, export=export, overwrite=overwrite)
