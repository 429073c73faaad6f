"""The dependency model: which files are current, stale or modified, and how staged files replace them.

The masks and the user's decisions are the sources. Every other file records their digests in the manifest.
"""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from enum import Flag, auto
from functools import cache
from pathlib import Path
from typing import Any

from lesionfield.errors import Refusal
from lesionfield.storage.course_record import read_course
from lesionfield.storage.json_files import hash_values, read_json, write_json
from lesionfield.storage.manifest import (
    FIGURE_DIRECTORY,
    FORMAT,
    MANIFEST_FILE,
    UNVERIFIED,
    Aspect,
    Dependency,
    Entry,
    Manifest,
)
from lesionfield.storage.masks import list_mask_files
from lesionfield.storage.migration.manifests import migrate_manifest
from lesionfield.storage.record import read_record
from lesionfield.storage.staging import (
    RESULT_FILE,
    Transaction,
    compute_file_digest,
    open_transaction,
    recover_journal,
)
from lesionfield.version import __version__

_logger = logging.getLogger("lesionfield")
_SUMMARY_PATTERNS = ("*.csv", "*.html", f"{FIGURE_DIRECTORY}/*.svg")


class FileState(Flag):
    """The state of a file. It can be both stale and modified."""

    CURRENT = 0
    STALE = auto()  # an input has changed since it was written
    MODIFIED = auto()  # another program has changed or made it
    MISSING = auto()


def read_manifest(directory: Path) -> Manifest:
    """Read the manifest of `directory`. Without a readable one, every file in it counts as the user's."""
    recover_journal(directory)
    manifest = Manifest(FORMAT, __version__, {})
    with suppress(Refusal):
        manifest = read_json(directory / MANIFEST_FILE, Manifest, FORMAT)
    return migrate_manifest(manifest, directory)


def compute_source_digest(aspect: Aspect, directory: Path) -> str:
    """Return the digest of `aspect` of `directory` as it is on disk, or "" if there is no such source."""
    try:
        if aspect is Aspect.COURSE:
            course = read_course(directory)
            digests = [compute_source_digest(Aspect.RESULT, visit) for visit in course.directories]
            return course.record.compute_digest(digests)
        record = read_record(directory).record
    except Refusal:
        return ""
    digest = record.compute_outlines_digest() if aspect is Aspect.OUTLINES else record.compute_digest()
    modified_masks = find_modified_masks(directory)
    return hash_values(digest, modified_masks) if modified_masks else digest


def find_modified_masks(directory: Path) -> dict[str, str]:
    """Return the content digests of the masks in `directory` that another program changed, by name."""
    entries = read_manifest(directory).files
    digests = {path.name: compute_file_digest(path) for path in list_mask_files(directory)}
    return {
        name: digest
        for name, digest in digests.items()
        if name not in entries or entries[name].content != digest
    }


def check_revision(aspect: Aspect, directory: Path, expected: str | None) -> None:
    """Raise `Refusal` if `expected` is given and is not the digest of `aspect` of `directory`."""
    if expected is not None and expected != compute_source_digest(aspect, directory):
        template = "{path} was changed by another program. Open it again."
        raise Refusal("changed-elsewhere", template, path=str(directory))


def classify_files(
    directory: Path, names: Iterable[str] | None = None, *, sources: Collection[Path] | None = None
) -> dict[str, FileState]:
    """Return the state of each of `names` in `directory`, by default of every file in its manifest.

    An input that no longer exists cannot be compared, and does not make a file stale. With `sources`, only
    the inputs in those resolved directories are compared.
    """
    entries, get_digest = read_manifest(directory).files, cache(compute_source_digest)

    @cache
    def has_changed(dependency: Dependency) -> bool:
        if dependency.aspect is Aspect.PARAMETERS:
            return False
        source = dependency.locate(directory)
        return (sources is None or source in sources) and get_digest(dependency.aspect, source) not in (
            "",
            dependency.digest,
        )

    def classify(name: str) -> FileState:
        if not (directory / name).exists():
            return FileState.MISSING
        if name not in entries or not (directory / name).is_file():
            return FileState.MODIFIED
        state = FileState.STALE if any(map(has_changed, entries[name].inputs)) else FileState.CURRENT
        return (
            state
            if _compute_content_digest(directory / name) == entries[name].content
            else state | FileState.MODIFIED
        )

    return {name: classify(name) for name in (entries if names is None else names)}


def check_not_stale(directory: Path, names: Iterable[str], advice: str) -> None:
    """Raise `Refusal`, with the sentence `advice`, if any of `names` in `directory` is stale."""
    for name, state in classify_files(directory, names).items():
        if FileState.STALE in state:
            template = (
                "{path} is out of date: the outlines or results that it was made from have changed. {advice}"
            )
            raise Refusal("stale-export", template, path=str(directory / name), advice=advice)


def remove_stale_summaries(directory: Path) -> None:
    """Delete the reports and tables that a change to the result or course in `directory` has made stale.

    They are its own, its course's and its batch's. Nothing can refuse to open them, so they must not stay.
    One that the user modified is kept.
    """
    directory = directory.resolve()
    dependents = [directory, *directory.parents[:2]]
    if course := (read_manifest(directory).provenance or {}).get("course"):
        dependents.insert(1, directory.parent / Path(course).name)
    for dependent in dependents:
        # A batch's manifest grows with its cases, so it is read only if there is a file to delete.
        paths = (path for pattern in _SUMMARY_PATTERNS for path in dependent.glob(pattern))
        if not (names := [path.relative_to(dependent).as_posix() for path in paths]):
            continue
        for name, state in classify_files(dependent, names, sources=dependents).items():
            if state is FileState.STALE:
                _logger.info("%s was out of date, and was removed.", dependent / name)
                with suppress(OSError):  # on Windows it may be open; it still classifies as stale
                    (dependent / name).unlink()


def stage_manifest(
    changes: Transaction,
    output: str,
    get_inputs: Callable[[str], list[Dependency]],
    *,
    overwrite: bool,
    source: Path | None = None,
    target: Path | None = None,
    replaceable: Collection[str] = (),
    retained: Collection[str] = (),
    subdirectories: Collection[str] = (),
    provenance: Mapping[str, Any] | None = None,
) -> list[str]:
    """Let the staged files of a directory replace those that `output` wrote before, and stage its manifest.

    A file that the user modified stays while its inputs are unchanged, and is never lost.

    Args:
        changes: The transaction on the directory or on its parent.
        output: The kind of output. Entries of other kinds are kept.
        get_inputs: Gives the inputs of a staged file by name.
        overwrite: Back up a modified, stale file instead of raising `Refusal`.
        source: The directory's present path, which need not exist. By default that of the transaction.
        target: Its path after the commit, by default `source`.
        replaceable: Files that are replaced even if modified, since the new ones hold their content.
        retained: Files that stay although they are not staged.
        subdirectories: Staged subdirectories whose files this manifest lists too.
        provenance: Replaces the manifest's own.

    Returns:
        The names of the files that `output` now has.
    """
    source = source or changes.output_directory
    target = target or source
    staging_directory, previous = changes.get_staging_path(target), read_manifest(source)
    staged = {
        path.relative_to(staging_directory).as_posix(): path
        for subdirectory in ("", *subdirectories)
        for path in sorted((staging_directory / subdirectory).glob("*"))
        if path.is_file()
    }
    entries = {
        name: Entry(output, _compute_content_digest(path), get_inputs(name)) for name, path in staged.items()
    }
    unchanged = {
        name: entry for name, entry in previous.files.items() if entry.output != output or name in retained
    }
    for name in sorted({*entries, *previous.files.keys() - unchanged.keys()}):
        if not (path := source / name).exists():
            continue
        old, new = previous.files.get(name), entries.get(name)
        content = _compute_content_digest(path) if path.is_file() else None
        if name in replaceable or any(entry and entry.content == content for entry in (old, new)):
            changes.moves[path] = None
        elif old and new and (old.content == new.content or (new.inputs and _has_same_inputs(old, new))):
            (staging_directory / name).unlink()
            new.content = old.content
            changes.notices.append(f"{path} may contain manual edits, so it was left as it is.")
        elif overwrite or (old and old.content == UNVERIFIED):
            changes.create_backup(path, (target / name).parent)
        else:
            raise Refusal(
                "edited-file",
                "{path} was changed or made by another program, and is out of date. Rename it. "
                "Or add <overwrite=True>, which keeps it under another name.",
                path=str(path),
            )
    manifest = Manifest(
        FORMAT, __version__, unchanged | entries, dict(provenance) if provenance else previous.provenance
    )
    write_json(staging_directory / MANIFEST_FILE, manifest)
    return [name for name, entry in manifest.files.items() if entry.output == output]


def _compute_content_digest(file: Path) -> str:
    """Return the digest of `file`. That of a result's record omits its timings, which vary between runs."""
    with suppress(Refusal):
        if file.name == RESULT_FILE:
            return read_record(file).record.compute_digest()
    return compute_file_digest(file)


def _has_same_inputs(old: Entry, new: Entry) -> bool:
    return [dependency.digest for dependency in old.inputs] == [
        dependency.digest for dependency in new.inputs
    ]


def write_provenance(directory: Path, provenance: Mapping[str, Any]) -> None:
    """Replace the provenance in the manifest of `directory`."""
    with open_transaction(directory) as changes:
        stage_manifest(changes, "", lambda _: [], overwrite=False, provenance=provenance)
