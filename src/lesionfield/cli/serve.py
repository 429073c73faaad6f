"""`lesionfield serve`."""

import signal
from pathlib import Path
from typing import TYPE_CHECKING

import click

from lesionfield.cli.options import add_export_option, add_model_option
from lesionfield.cli.scan_options import add_scan_options

if TYPE_CHECKING:
    from lesionfield.model import Inputs


@click.command("serve")
@add_scan_options
@add_model_option
@add_export_option
@click.option(
    "-o",
    "--out",
    type=click.Path(path_type=Path),
    default="lesionfield-labels",
    metavar="OUT",
    help="The directory for the results of saved labels. Default: lesionfield-labels.",
)
@click.option("--port", type=click.IntRange(0, 65535), default=0, metavar="PORT", help="Default: a free one.")
def command(inputs: Inputs, model: str | None, export: tuple[str, ...], out: Path, port: int) -> None:
    """Serve click-to-outline to 3D Slicer's MONAI Label extension.

    The first line of output is the server address to give it. INPUT is a scan to offer, as for segment.
    Without one, the extension uploads the volume that is loaded.
    """
    from lesionfield.server import serve

    def print_address(address: str) -> None:
        click.echo(address)
        click.echo(f"Saved labels go to {out}. Press Ctrl+C to stop.", err=True)

    for name in {"SIGTERM", "SIGHUP"} & set(dir(signal)):  # so that the uploads are deleted then too
        signal.signal(getattr(signal, name), signal.default_int_handler)
    options = {name: value for name, value in vars(inputs).items() if name != "paths"}
    serve(*inputs.paths, out=out, port=port, export=export, model=model, announce=print_address, **options)
