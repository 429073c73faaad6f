"""`lesionfield refresh`."""

from pathlib import Path

import click

from lesionfield.cli.follow import print_course
from lesionfield.cli.printing import print_result


@click.command("refresh")
@click.argument("directory", type=click.Path(path_type=Path), metavar="RESULT")
@click.option("--overwrite", is_flag=True, help="Back up a changed export or table, and regenerate it.")
def command(directory: Path, overwrite: bool) -> None:
    """Measure masks that were edited in another program, and update the files beside them.

    RESULT is a result directory or a course.
    """
    from lesionfield.api.courses import update_course
    from lesionfield.api.results import refresh
    from lesionfield.storage.course_record import find_parent_course, is_course

    if course := directory if is_course(directory) else find_parent_course(directory):
        print_course(update_course(course, overwrite=overwrite), course)
    else:
        print_result(refresh(directory, overwrite=overwrite), directory)
