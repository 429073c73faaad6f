"""Links from in-memory lesions to the result directories that hold them.

They let an output that is made from a `Result` object record that directory as its input.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from weakref import WeakKeyDictionary

from lesionfield.errors import Refusal
from lesionfield.model import Lesion, Result
from lesionfield.storage.dependencies import compute_source_digest
from lesionfield.storage.manifest import Aspect, Dependency
from lesionfield.storage.record import read_record

_directories: WeakKeyDictionary[Lesion, Path] = WeakKeyDictionary()


def link_to_directory(result: Result, directory: Path) -> None:
    """Note that `result` was loaded from, or saved to, `directory`."""
    _directories.update(dict.fromkeys(result.lesions, directory.resolve()))


def list_dependencies(
    results: Sequence[Result], aspect: Aspect, output_directory: Path, directories: Sequence[Path | None] = ()
) -> list[Dependency]:
    """Return the dependencies of `output_directory` on `aspect` of those `results` that are stored.

    `directories` gives those that are known. Any other result counts as stored if its linked directory still
    holds its lesions.
    """
    known = [*directories, *[None] * (len(results) - len(directories))]
    sources = (directory or _find_directory(result) for result, directory in zip(results, known, strict=True))
    return [
        Dependency.from_external(aspect, compute_source_digest(aspect, source), source, output_directory)
        for source in sources
        if source
    ]


def _find_directory(result: Result) -> Path | None:
    if result.lesions and (directory := _directories.get(result.lesions[0])):
        with suppress(Refusal):
            stored_digests = {lesion.digest for lesion in read_record(directory).record.lesions}
            return directory if {lesion.digest for lesion in result.lesions} <= stored_digests else None
    return None
