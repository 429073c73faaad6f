"""Atomic, mutually exclusive changes to a directory.

A writer locks the directory and writes to a hidden staging directory. A new output directory is created by
renaming the staging directory. An existing one may contain user files or be a mount point, so the staging
directory becomes a journal inside it and its files are moved one by one. `recover_journal` completes an
interrupted journal.
"""

import contextlib
import filecmp
import hashlib
import itertools
import json
import logging
import shutil
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from lesionfield.errors import Refusal

RESULT_FILE, COURSE_FILE = "result.json", "course.json"

_JOURNAL = ".lesionfield-journal"
_logger = logging.getLogger("lesionfield")


def compute_file_digest(path: Path) -> str:
    """Return the truncated SHA-256 of the file `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def _get_working_path(directory: Path, suffix: str) -> Path:
    """Return a hidden path ending in `suffix`: inside `directory` if that exists, else beside it."""
    if directory.is_dir():
        return directory / f".lesionfield-{suffix}"
    return directory.parent / f".lesionfield-{zlib.crc32(bytes(Path(directory.name))):08x}-{suffix}"


@contextlib.contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Block until the reentrant lock of `directory` is acquired. Visits share their course's lock."""
    root = directory.resolve()
    if root.exists() and not root.is_dir():
        raise Refusal(
            "not-a-folder", "{path} is a file. Give a directory for the output.", path=str(directory)
        )
    if (root.parent / COURSE_FILE).is_file() and not (root / COURSE_FILE).is_file():
        root = root.parent
    try:
        while True:
            path = _get_working_path(root, "lock")
            with FileLock(path, is_singleton=True, poll_interval=0.02) as lock:
                try:
                    # The paths differ if the directory was created while this call was blocked.
                    if path == _get_working_path(root, "lock"):
                        _apply_journal(root)
                        yield
                        return
                finally:
                    if lock.lock_counter == 1:
                        with contextlib.suppress(OSError):  # on Windows, filelock removes it
                            path.unlink()
    except OSError as error:
        raise Refusal(
            "cannot-write",
            "Cannot write {path}: {cause}. Nothing was changed.",
            path=str(directory),
            cause=error.strerror or str(error),
        ) from error


@dataclass
class Transaction:
    """The pending changes to a directory.

    Attributes:
        output_directory: The directory to change.
        staging_directory: Receives new files. Its subdirectories are merged with existing ones.
        moves: Source to target paths, applied before the new files. A target of None deletes the source.
        notices: Warnings to log after the commit.
    """

    output_directory: Path
    staging_directory: Path
    moves: dict[Path, Path | None] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)

    def create_backup(self, path: Path, directory: Path) -> None:
        """Schedule the user's `path` to be moved to an unused `kept-*` name in `directory`."""
        names = (f"kept-{f'{number}-' * (number > 1)}{path.name}" for number in itertools.count(1))
        self.moves[path] = backup_path = directory / next(
            name for name in names if not (path.parent / name).exists()
        )
        self.notices.append(f"{path} may contain manual edits, so it was kept as {backup_path.name}.")

    def get_staging_path(self, path: Path) -> Path:
        """Return where to write what is to appear at `path`, which lies in the output directory."""
        return self.staging_directory / path.relative_to(self.output_directory)


@contextlib.contextmanager
def open_transaction(output_directory: Path, inputs: Iterable[str | Path] = ()) -> Iterator[Transaction]:
    """Lock `output_directory` and commit the yielded changes unless an exception is raised.

    Args:
        output_directory: Need not exist.
        inputs: Paths that must not be replaced or moved.
    """
    with lock_directory(output_directory):
        output_directory = output_directory.resolve()
        _apply_journal(output_directory)
        staging_directory = _get_working_path(output_directory, "stage")
        shutil.rmtree(staging_directory, ignore_errors=True)  # left by a killed run
        try:
            (staging_directory / "new").mkdir(parents=True)
            yield (changes := Transaction(output_directory, staging_directory / "new"))
            _check_inputs_not_overwritten(inputs, list(changes.moves))
            if output_directory.exists():
                # A replaced file leaves first, since only that step can be rolled back.
                replaced = (output_directory / path.name for path in changes.staging_directory.iterdir())
                changes.moves = {path: None for path in replaced if path.is_file()} | changes.moves
                moves = [
                    [path and path.relative_to(output_directory).as_posix() for path in move]
                    for move in changes.moves.items()
                ]
                (staging_directory / "leaving.json").write_text(json.dumps(moves), "utf-8")
                staging_directory.rename(output_directory / _JOURNAL)
                if error := _apply_journal(output_directory):
                    raise error
            else:
                changes.staging_directory.rename(output_directory)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
    for notice in changes.notices:
        _logger.warning(notice)


def recover_journal(directory: Path) -> None:
    """Complete any journal of `directory` or its course, or wait for the process that is applying it."""
    for candidate in (directory.resolve().parent, directory):
        if (candidate / _JOURNAL).is_dir():
            with lock_directory(candidate):
                _apply_journal(candidate)


def _apply_journal(output_directory: Path) -> Refusal | None:
    """Apply the journal in `output_directory`. Every step is idempotent.

    If an old file cannot be moved away, the journal is rolled back and discarded, and the error is returned.
    """
    journal = output_directory / _JOURNAL
    if not journal.is_dir():
        return None
    outgoing, incoming = journal / "leaving.json", journal / "arriving.json"
    if outgoing.exists():
        # result.json marks a directory as complete, so it is removed first and added last.
        moves = sorted(
            _read_moves(outgoing), key=lambda move: (move[1].name != RESULT_FILE, -len(move[1].parts))
        )
        pairs = [(output_directory / source, journal / number) for number, source, _ in moves]
        for path, parked_path in pairs:
            try:
                if path.exists() and not parked_path.exists():
                    path.rename(parked_path)
            except OSError as error:
                _roll_back(pairs, outgoing)
                template = (
                    "Cannot replace {path}: {cause}. Close it in any program that has it open, and run this "
                    "again. Nothing was changed."
                )
                return Refusal("cannot-write", template, path=str(path), cause=error.strerror or str(error))
        outgoing.rename(incoming)
    if incoming.exists():
        for number, _, target in sorted(_read_moves(incoming), key=lambda move: len(move[1].parts)):
            if target and (journal / number).exists():
                (journal / number).rename(output_directory / target)
        _merge_directory(journal / "new", output_directory)
        incoming.unlink()
    shutil.rmtree(journal)
    return None


def _roll_back(pairs: list[tuple[Path, Path]], outgoing: Path) -> None:
    """Move each parked file of `pairs` back to its path, and discard the journal of the plan `outgoing`."""
    for path, parked_path in reversed(pairs):
        if parked_path.exists():
            parked_path.rename(path)
    outgoing.unlink()  # a journal without a plan is only deleted
    shutil.rmtree(outgoing.parent)


def _read_moves(file: Path) -> list[tuple[str, Path, Path | None]]:
    """Read the numbered moves in the journal `file`, dropping any that point outside the directory."""
    moves = [
        (Path(source), Path(target) if target else None) for source, target in json.loads(file.read_bytes())
    ]
    return [
        (str(number), *move)
        for number, move in enumerate(moves)
        if not any(path and (path.anchor or ".." in path.parts) for path in move)
    ]


def _merge_directory(source: Path, output_directory: Path) -> None:
    for path in sorted(source.iterdir(), key=lambda path: path.name in (RESULT_FILE, COURSE_FILE)):
        if path.is_dir() and (output_directory / path.name).is_dir():
            _merge_directory(path, output_directory / path.name)
        else:
            path.replace(output_directory / path.name)


def _check_inputs_not_overwritten(inputs: Iterable[str | Path], moved_paths: list[Path]) -> None:
    for path in inputs:
        if any(map(Path(path).resolve().is_relative_to, moved_paths)):
            raise build_replaces_input_error(path)


def build_replaces_input_error(path: str | Path) -> Refusal:
    """Return the error for an output that would overwrite the input `path`."""
    template = "The output would replace the input {path}. Choose another output directory."
    return Refusal("replaces-input", template, path=str(path))


def build_different_output_error(output_directory: Path) -> Refusal:
    """Return the error for an `output_directory` that contains a different result."""
    return Refusal(
        "different-result",
        "{path} holds a different result. Choose another directory, or add <overwrite=True>.",
        path=str(output_directory),
    )


@contextlib.contextmanager
def stage_output(
    output_directory: Path,
    *,
    owned_patterns: Iterable[str],
    overwrite: bool = False,
    identity_patterns: Iterable[str] = ("**/*",),
    inputs: Iterable[str | Path] = (),
) -> Iterator[Path]:
    """Yield a staging directory whose contents replace the output in `output_directory` on success.

    Args:
        output_directory: Need not exist.
        owned_patterns: Glob patterns of the entries that belong to this kind of output. Others are untouched.
        overwrite: Replace a different existing output. An identical one is always replaced.
        identity_patterns: Glob patterns of the files that decide whether two outputs are identical.
        inputs: Paths that must not be replaced.
    """
    with open_transaction(Path(output_directory), inputs) as changes:
        yield changes.staging_directory
        replaced = {
            existing_path
            for path in changes.staging_directory.iterdir()
            if (existing_path := changes.output_directory / path.name).exists()
        }
        existing = replaced | {
            path for pattern in owned_patterns for path in changes.output_directory.glob(pattern)
        }
        if (
            existing
            and not overwrite
            and not _has_equal_files(changes.staging_directory, changes.output_directory, identity_patterns)
        ):
            raise build_different_output_error(output_directory)
        changes.moves |= dict.fromkeys(sorted(existing if overwrite else replaced))


def _has_equal_files(new_directory: Path, old_directory: Path, patterns: Iterable[str]) -> bool:
    pairs = [
        (path, old_directory / path.relative_to(new_directory))
        for pattern in patterns
        for path in new_directory.glob(pattern)
    ]
    return all(b.is_file() and filecmp.cmp(a, b, shallow=False) for a, b in pairs if a.is_file())
