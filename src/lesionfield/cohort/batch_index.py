"""The index of a batch's rows and result directories.

`batch` stores it in the output directory, so that the tables can be regenerated after a correction or review
without opening a scan.
"""

import os
from dataclasses import dataclass
from pathlib import Path

import msgspec

from lesionfield.cohort.outcomes import (
    format_redacted,
)
from lesionfield.cohort.provenance import CaseProvenance, read_provenance
from lesionfield.cohort.run_cache import read_cache_entry
from lesionfield.errors import Refusal
from lesionfield.model import Review
from lesionfield.storage.course_record import StoredVisit, read_course
from lesionfield.storage.dependencies import find_modified_masks
from lesionfield.storage.record import ResultRecord, read_record

CACHE_DIRECTORY = ".batch"


INDEX_NAME = "index.json"


REJECTED_FAILURES_NAME = "rejected-failures.json"  # by case, the error that the reviewer has seen


@dataclass(frozen=True)
class IndexedRow:
    """A row of the table of cases.

    Attributes:
        names: The lesion names that it requested. Empty for a `find` row or a later visit.
        error: The error text, or "".
        cells: The user's cells by output column title.
        cause: The error text with its paths, for the viewer.
    """

    line: int
    names: list[str]
    method: str
    error: str
    cells: dict[str, str]
    cause: str = ""


class IndexedCase(msgspec.Struct, frozen=True, rename={"directory": "folder"}):
    """A case. `directory` and `course` are relative to the output.

    A patient's visits have the same `baseline` case, and a `visit_index` that counts from 0 chronologically.
    """

    name: str
    directory: str | None
    course: str | None
    fingerprint: str
    rows: list[IndexedRow]
    baseline: str | None = None
    visit_index: int = 0

    @property
    def is_later_visit(self) -> bool:
        """Whether its result lies in its course's directory."""
        return self.directory is not None and Path(self.directory).parent.name == self.course


@dataclass(frozen=True)
class CaseResult:
    """A case's record, and whether a person has corrected it."""

    record: ResultRecord
    is_corrected: bool


def is_batch(directory: str | os.PathLike[str]) -> bool:
    """Return whether `directory` is an output of `batch`."""
    return (Path(directory) / CACHE_DIRECTORY / INDEX_NAME).is_file()


def find_parent_batch(case_directory: str | os.PathLike[str]) -> Path | None:
    """Return the `batch` output that contains the result or course `case_directory`, or None."""
    directory = Path(case_directory).resolve()
    for output_directory in filter(is_batch, directory.parents[:2]):
        if any(
            directory.relative_to(output_directory).as_posix() in (case.directory, case.course)
            for case in read_index(output_directory)
        ):
            return output_directory
    return None


def get_failure_review(output_directory: Path, case: IndexedCase, error: str) -> Review | None:
    """Return the verdict on the failed `case`. It lapses if a rerun gives anything but the same `error`."""
    errors = read_cache_entry(output_directory / CACHE_DIRECTORY / REJECTED_FAILURES_NAME).get("errors", {})
    return Review.REJECTED if errors.get(case.name) == error else None


def read_index(output_directory: Path) -> list[IndexedCase]:
    if not (cases := read_cache_entry(output_directory / CACHE_DIRECTORY / INDEX_NAME).get("cases")):
        raise Refusal(
            "not-a-batch", "{path} has no index of its cases. Run batch again.", path=str(output_directory)
        )
    index = msgspec.convert(cases, list[IndexedCase])
    paths = [Path(path) for case in index for path in (case.directory, case.course) if path]
    if any(path.anchor or ".." in path.parts for path in paths):
        raise Refusal(
            "not-a-batch", "The index of {path} is damaged. Run batch again.", path=str(output_directory)
        )
    return index


def read_case_result(output_directory: Path, case: IndexedCase) -> tuple[CaseResult | None, str]:
    """Return the result of `case` and "", or None and an error text."""
    if case.directory is None:
        return None, next((row.error for row in case.rows if row.error), "")
    directory = output_directory / case.directory
    try:
        stored = read_record(directory)
        if stored.fingerprint != case.fingerprint:
            raise Refusal("other-images", "Its directory has another scan's result. Run batch again.")
        if case.is_later_visit:
            visits = read_course(directory.parent).visits
            is_corrected = any(
                _is_corrected(visit) for visit in visits if visit.directory.name == directory.name
            )
        else:
            provenance = read_provenance(directory, CaseProvenance)
            is_corrected = provenance is None or provenance.is_corrected(stored)
    except Refusal as error:
        return None, format_redacted(error.message)
    return CaseResult(stored.record, is_corrected), ""


def _is_corrected(visit: StoredVisit) -> bool:
    return any(track.searched is not track for track in visit.record.tracks.values())


def has_manual_edits(course: Path) -> bool:
    """Return whether any later visit of `course` was corrected or reviewed."""
    return any(
        _is_corrected(visit)
        or read_record(visit.directory).record.review
        or find_modified_masks(visit.directory)
        for visit in read_course(course).visits[1:]
    )
