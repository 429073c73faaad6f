"""`lesionfield send`."""

from pathlib import Path

import click

from lesionfield.cli.options import add_node_options


@click.command("send")
@click.argument("result", type=click.Path(path_type=Path))
@add_node_options(required=True)
@click.option(
    "--timeout-s", default=30.0, show_default=True, metavar="S", help="How long the node may stall."
)
def command(result: Path, to: str, calling_aet: str, timeout_s: float) -> None:
    """Store the DICOM exports on a planning system or an archive.

    RESULT is a directory that structures wrote, a result directory or course with exports, or one DICOM file.
    """
    from lesionfield.api.send import send

    for response in send(result, to, calling_aet=calling_aet, timeout_s=timeout_s):
        click.echo(response)
