"""The output directory of `structures`."""

from collections.abc import Sequence
from pathlib import Path

from lesionfield.errors import Refusal
from lesionfield.planning.files import serialise_plan, write_plan_files
from lesionfield.planning.pipeline import Plan
from lesionfield.storage.dependencies import read_manifest, stage_manifest
from lesionfield.storage.json_files import write_json
from lesionfield.storage.manifest import Aspect, Dependency
from lesionfield.storage.staging import (
    COURSE_FILE,
    RESULT_FILE,
    build_different_output_error,
    open_transaction,
)
from lesionfield.version import __version__

STRUCTURES_FILE = "structures.json"


def write_structures(
    plan: Plan,
    output_directory: Path,
    sources: Sequence[Dependency],
    input_paths: Sequence[Path],
    overwrite: bool,
) -> tuple[Path, ...]:
    """Write `plan`, made from the results `sources`, to `output_directory` atomically, and return the paths.

    With `overwrite`, a different earlier output is replaced, and files that the user modified are backed up.
    `input_paths` are never replaced.
    """
    parameters = Dependency(Aspect.PARAMETERS, plan.digest)
    with open_transaction(output_directory, input_paths) as changes:
        if any((output_directory / name).exists() for name in (RESULT_FILE, COURSE_FILE)):
            template = "{path} holds a result or a course. Choose another output directory."
            raise Refusal("holds-result", template, path=str(output_directory))
        is_unchanged = any(
            parameters in entry.inputs for entry in read_manifest(output_directory).files.values()
        )
        if (output_directory / STRUCTURES_FILE).exists() and not (is_unchanged or overwrite):
            raise build_different_output_error(output_directory)
        write_plan_files(plan, changes.staging_directory)
        write_json(
            changes.staging_directory / STRUCTURES_FILE, {"version": __version__, **serialise_plan(plan)}
        )
        names = stage_manifest(
            changes,
            "structures",
            lambda _: [parameters, *sources],
            overwrite=overwrite,
            replaceable=[STRUCTURES_FILE],
        )
    return tuple(output_directory / name for name in names)
