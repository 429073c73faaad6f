"""What `batch` made a case or a course from. It is stored in that directory's manifest."""

from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from lesionfield.model import Review
from lesionfield.storage.dependencies import find_modified_masks, read_manifest
from lesionfield.storage.record import StoredResult


class CaseProvenance(Struct):
    """The origin of a case's result.

    Attributes:
        inputs: The digests of its rows, its scan's files and the program.
        original_digest: The result's `compute_edits_digest` before any correction.
        names: The lesion names that each mask row produced.
        failed: The names of the rows that gave no lesion.
        course: The name of the sibling course directory that has it as baseline.
        review: The verdict that the table gave it.
    """

    inputs: dict[str, str]
    original_digest: str
    names: dict[str, list[str]]
    failed: list[str]
    course: str | None = None
    review: Review | None = None

    def is_corrected(self, stored: StoredResult) -> bool:
        """Return whether a person has changed `stored` since `batch` wrote it."""
        is_edited = stored.record.compute_edits_digest() != self.original_digest
        return is_edited or bool(find_modified_masks(stored.directory))


class VisitProvenance(Struct):
    """The origin of a later visit. The fields are those of `CaseProvenance`, and its scan's fingerprint."""

    inputs: dict[str, str]
    names: dict[str, list[str]]
    fingerprint: str


class CourseProvenance(Struct):
    """The origin of a course.

    Attributes:
        baseline: The fingerprint of its baseline.
        visits: Its later visits by case name.
        decisions: The digest of each case's decisions in the table, as they were last applied.
        decisions_inputs: A digest of those and of the visits that they were applied to.
    """

    baseline: str
    visits: dict[str, VisitProvenance]
    decisions: dict[str, str] = {}
    decisions_inputs: str = ""


def read_provenance[T](directory: Path, provenance_type: type[T]) -> T | None:
    """Return the provenance of `directory`, or None if `batch` recorded none of `provenance_type`."""
    with suppress(msgspec.ValidationError):
        return msgspec.convert(read_manifest(directory).provenance, provenance_type)
    return None
