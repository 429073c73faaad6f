"""`lesionfield review`."""

from pathlib import Path
from typing import Any

import click

from lesionfield.cli.printing import print_result


@click.command("review")
@click.argument("directory", type=click.Path(path_type=Path), metavar="RESULT")
@click.option("--accept", is_flag=True, help="Record that the outlines are right.")
@click.option("--reject", is_flag=True, help="Record that the result must not be used.")
@click.option("--clear", is_flag=True, help="Remove an earlier --accept or --reject.")
@click.option("--exclude", multiple=True, metavar="LESION", help="Set a lesion aside as normal uptake.")
@click.option("--include", multiple=True, metavar="LESION", help="Count a region as a lesion.")
@click.option("--overwrite", is_flag=True, help="Back up a changed export or table, and regenerate it.")
def command(directory: Path, **options: Any) -> None:
    """Record your decisions on a result, and update its files, its course and its batch.

    LESION is a name, a number, an ID, or 'undecided' for all undecided regions that you do not name.
    """
    from lesionfield.api.review import review

    result = review(directory, **options)
    click.echo(f"Review: {result.review or 'none'}.")
    print_result(result, directory)
