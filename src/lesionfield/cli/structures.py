"""`lesionfield structures`."""

from pathlib import Path
from typing import Any

import click

from lesionfield.cli.options import add_output_options, add_planning_options
from lesionfield.errors import COMMAND_FORMATTER


@click.command("structures")
@click.argument("result", type=click.Path(path_type=Path))
@add_planning_options
@click.option(
    "--margin",
    multiple=True,
    metavar="NAME=MM",
    help="Grow a structure from the lesions, or from the margin before. Also NAME=LR,AP,SI or "
    "NAME=R,L,A,P,I,S. A negative size contracts. May be repeated.",
)
@click.option(
    "--inside-skin",
    multiple=True,
    metavar="NAME[=MM]",
    help="Crop this margin to the body, optionally MM inside the skin. May be repeated.",
)
@click.option("--roi", metavar="NAME", help="Take only these lesions: names or labels with commas.")
@add_output_options
def command(result: Path, out: Path, **options: Any) -> None:
    """Carry outlines onto a planning CT, grow margins, and write a structure set.

    RESULT is the output of segment, measure, find or view. On a 4-D CT each lesion is followed through
    the phases, and their union is the ITV. On a CT in NIfTI the structures are written as masks.
    """
    from lesionfield.api.structures import structures

    structure_set = structures(result, out=out, **options)
    for roi in structure_set.rois:
        click.echo(f"{roi.name} ({roi.kind or 'no type'}, {roi.derivation}): {roi.volume_ml:.2f} mL")
        for flag in roi.flags:
            click.echo(f"  ! {flag.format_for(COMMAND_FORMATTER)}")
    for note in structure_set.notes:
        click.echo(note.format_for(COMMAND_FORMATTER))
    product = out / "rtstruct.dcm" if out / "rtstruct.dcm" in structure_set.files else "the masks"
    click.echo(f"Written to {out}. Check {out / 'structures.png'} before you use {product}.")
