"""`lesionfield convert`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from lesionfield.cli.options import add_output_options
from lesionfield.cli.scan_options import add_scan_options
from lesionfield.errors import COMMAND_FORMATTER

if TYPE_CHECKING:
    from lesionfield.model import Inputs


@click.command("convert")
@add_scan_options
@click.option("--motion-correct", is_flag=True, help="Align a DWI's b-images before the ADC is fitted.")
@click.option("--ivim", is_flag=True, help="Also write a DWI's IVIM maps: D, f and D*.")
@add_output_options
def command(inputs: Inputs, motion_correct: bool, ivim: bool, out: Path, overwrite: bool) -> None:
    """Write a scan as NIfTI: PET in SUV, CT, DWI and ADC."""
    from lesionfield.api.convert import convert

    converted = convert(inputs, out=out, motion_correct=motion_correct, ivim=ivim, overwrite=overwrite)
    for path in converted.files:
        click.echo(path)
    for flag in converted.flags:
        click.echo(f"  ! {flag.format_for(COMMAND_FORMATTER)}")
