"""`lesionfield view`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lesionfield.cli.options import add_model_option, add_node_options, add_planning_options
from lesionfield.cli.scan_options import add_scan_options

if TYPE_CHECKING:
    from lesionfield.model import Inputs


@click.command("view")
@add_scan_options
@add_model_option
@click.option(
    "-o",
    "--out",
    type=click.Path(path_type=Path),
    metavar="OUT",
    help="The directory that edits are saved in. Default: the one opened, or a new lesionfield-result.",
)
@click.option("--overwrite", is_flag=True, help="Replace an earlier result in OUT, at the first edit.")
@click.option("--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="Default: a free one.")
@click.option("--no-browser", is_flag=True, help="Only print the address.")
@add_planning_options
@add_node_options(required=False)
def command(
    inputs: Inputs,
    model: str | None,
    out: Path | None,
    overwrite: bool,
    port: int,
    no_browser: bool,
    **planning: Any,
) -> None:
    """Open a scan in the browser, to click and correct lesions.

    INPUT is a directory of DICOM files, a zip of one or DICOM files, or else a directory that segment, find,
    measure, follow or view wrote. The output of batch opens as a worklist. Without INPUT, the page offers the
    demo scans.
    """
    from lesionfield.viewer.planning import Planner

    os.environ.setdefault("NUMPY_MADVISE_HUGEPAGE", "0")  # huge pages cost the server 180 MB
    from lesionfield.viewer.memory import limit_memory
    from lesionfield.viewer.server import serve
    from lesionfield.viewer.workspace import Workspace

    def print_address(address: str) -> None:
        click.echo(address)
        click.echo("Edits are saved as you make them. Press Ctrl+C to stop.", err=True)

    limit_memory()
    workspace = Workspace(inputs, out, overwrite=overwrite, model=model or "", planner=Planner(**planning))
    serve(workspace, print_address, port=port, browser=not no_browser)
    for directory in workspace.saved_directories:
        click.echo(f"Saved in {directory}", err=True)
