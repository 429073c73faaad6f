"""The `lesionfield` command. Each subcommand is a module with a `command`, and has no image logic."""

import atexit
import gc
import importlib
import os
import sys

import click

from lesionfield.errors import COMMAND_FORMATTER, Refusal
from lesionfield.version import __version__

COMMANDS = (
    "demo",
    "view",
    "serve",
    "segment",
    "find",
    "measure",
    "follow",
    "repeatability",
    "review",
    "refresh",
    "structures",
    "compare",
    "send",
    "info",
    "convert",
    "batch",
    "evaluate",
    "adapt",
)


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return (
            importlib.import_module(f"lesionfield.cli.{cmd_name}").command if cmd_name in COMMANDS else None
        )

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except Refusal as refusal:
            message = refusal.format_for(COMMAND_FORMATTER)
        except click.UsageError as error:
            message = f"{error.format_message()} See '{(error.ctx or ctx).command_path} --help'."
        click.echo(f"lesionfield: {message}", err=True)
        sys.exit(2)


@click.group(
    cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(__version__, prog_name="lesionfield")
def main() -> None:
    """Outline and measure tumours on PET/CT and diffusion MRI.

    Start with 'lesionfield demo' or 'lesionfield view'. Research software, not a medical device.
    """
    # The matrices here are small: a pool of BLAS threads costs more to start than it saves.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports and headers create many long-lived objects. Cycle detection takes a sixth of a short run.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
