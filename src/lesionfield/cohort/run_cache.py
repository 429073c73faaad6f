"""The cache that lets a rerun skip unchanged cases: input digests and JSON entries in the output."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from lesionfield.errors import Refusal
from lesionfield.storage.dependencies import FileState, classify_files, stage_manifest
from lesionfield.storage.json_files import hash_values
from lesionfield.storage.manifest import FIGURE_DIRECTORY, Dependency
from lesionfield.storage.staging import compute_file_digest, open_transaction

FORMAT = 1
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_SIDECAR_SUFFIXES = (".bval", ".bvals", ".bval.txt", ".BVAL", ".json", ".raw", ".raw.gz", ".zraw", ".img")


@cache
def hash_program() -> str:
    """Return a digest of the code and weights, which can differ between installs of one version."""
    files = sorted(
        (path for kind in ("*.py", "*.onnx", "*.npz") for path in _PACKAGE_DIRECTORY.rglob(kind)),
        key=Path.as_posix,
    )
    return hash_values([compute_file_digest(path) for path in files])


def hash_file_stats(paths: Iterable[str], output_directory: Path) -> str:
    """Hash the names, sizes and mtimes of the files under `paths`, excluding `output_directory`.

    The digest is unchanged when a parent directory is moved.
    """
    stats = []
    for index, path in enumerate(paths):
        prefix_length = len(str(Path(path).parent))
        for file in _walk_files(path, output_directory):
            with suppress(OSError, ValueError):
                status = os.stat(file)  # noqa: PTH116 (a scan has thousands of files, and Path is slow)
                stats.append((index, file[prefix_length:], status.st_size, status.st_mtime_ns))
    return hash_values(sorted(stats))


def collect_paths(value: Any) -> list[str]:
    """Return the absolute paths in the nested `value`, such as a scan's inputs or a method's settings."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [path for item in value for path in collect_paths(item)]
    return [value] if isinstance(value, str) and Path(value).is_absolute() else []


def strip_paths(value: Any) -> Any:
    """Return `value` with absolute paths replaced by a placeholder and unset options removed."""
    if isinstance(value, Mapping):
        return {key: strip_paths(item) for key, item in value.items() if item not in (None, ())}
    if isinstance(value, list | tuple):
        return list(map(strip_paths, value))
    return "[path]" if collect_paths(value) else value


def _walk_files(path: str, output_directory: Path) -> Iterator[str]:
    if not os.path.isdir(path):  # noqa: PTH112
        stem = os.path.splitext(path.removesuffix(".gz"))[0]  # noqa: PTH122
        yield from (path, *(stem + suffix for suffix in _SIDECAR_SUFFIXES))
        return
    visited = {os.path.realpath(output_directory)} - {os.path.realpath(path)}
    for directory, subdirectories, names in os.walk(path, followlinks=True):
        if (real_path := os.path.realpath(directory)) in visited:
            subdirectories.clear()
        else:
            visited.add(real_path)
            yield from (directory + os.sep + name for name in names)


def read_cache_entry(file: Path) -> dict[str, Any]:
    """Return the entry in `file`, or {} if it is missing, corrupt or of another format version."""
    with suppress(OSError, ValueError):
        entry = json.loads(file.read_bytes())
        if isinstance(entry, dict) and entry.get("format") == FORMAT:
            return entry
    return {}


def write_cache_entry(file: Path, entry: Mapping[str, Any]) -> None:
    """Write `entry` to `file` atomically as JSON."""
    file.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = file.with_name(f".{file.name}")
    try:
        temporary_path.write_text(json.dumps({"format": FORMAT, **entry}), "utf-8")
        temporary_path.replace(file)
    finally:
        temporary_path.unlink(missing_ok=True)


def check_output_directory(
    output_directory: Path, names: Iterable[str], table: Path, *, overwrite: bool
) -> None:
    """Raise `Refusal` before any work if the files `names` in `output_directory` cannot be replaced."""
    existing_parent = next(path for path in (output_directory, *output_directory.parents) if path.exists())
    if not (existing_parent.is_dir() and os.access(existing_parent, os.W_OK)):
        template = "{path} is not a writable directory. Choose another output directory."
        raise Refusal("cannot-write", template, path=str(existing_parent))
    try:
        for name, state in classify_files(output_directory, names, sources=()).items():
            path = output_directory / name
            if path.resolve() == table.resolve():
                template = "The output would replace the table {path}. Choose another output directory."
                raise Refusal("replaces-input", template, path=str(table))
            if FileState.MODIFIED in state and not overwrite:
                raise Refusal(
                    "edited-file",
                    "{path} was changed by hand, or written by another command. Rename it, choose another "
                    "output directory, or pass <overwrite=True> to back it up and replace it.",
                    path=str(path),
                )
    except OSError as error:
        template = "Cannot write {path}: {cause}. Choose another output directory."
        raise Refusal("cannot-write", template, path=str(output_directory), cause=error.strerror) from error


def replace_overview_files(
    output_directory: Path,
    output: str,
    write_files: Callable[[Path], None],
    inputs: Sequence[Dependency] = (),
) -> None:
    """Atomically replace the `output` files in `output_directory` with those that `write_files` stages.

    They depend on `inputs`. A file that the user changed is backed up first.
    """
    with open_transaction(output_directory) as changes:
        write_files(changes.staging_directory)
        stage_manifest(
            changes, output, lambda _: list(inputs), overwrite=True, subdirectories=[FIGURE_DIRECTORY]
        )
