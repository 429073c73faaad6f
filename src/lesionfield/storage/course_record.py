"""`course.json`: the user's decisions on a course, and the results of the automatic tracking."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec import Struct, field, structs

from lesionfield.errors import Refusal
from lesionfield.model import Point
from lesionfield.model.course import Course, Survey, Track, Visit
from lesionfield.storage.json_files import get_relative_path, hash_values, read_json, to_builtins
from lesionfield.storage.migration.records import migrate_course
from lesionfield.storage.record import read_record
from lesionfield.storage.staging import COURSE_FILE, RESULT_FILE, recover_journal
from lesionfield.version import __version__

FORMAT = 3


class VisitRecord(Struct, kw_only=True):
    """One visit. Every field but `fingerprint` is stored from, and restored to, that of `Visit`."""

    name: str
    fingerprint: str
    liver: Point | None = None
    blood_pool: Point | None = None
    new_lesions: bool | None = None
    normal_uptake: tuple[Point, ...] = ()
    same_patient: bool | None = None
    survey: Survey | None = None
    tracks: dict[str, Track] = field(name="lesions")
    dormant: dict[str, Track] = {}

    def get_visit_fields(self) -> dict[str, Any]:
        """Return the stored decisions and tracking results as keyword arguments of `Visit`."""
        return _get_shared_fields(self, Visit, "name")


class BaselinePaths(Struct):
    """The baseline's directory in both forms, so that either it or the course can move."""

    relative: str
    absolute: str


class CourseRecord(Struct, kw_only=True):
    """The contents of `course.json`. The first visit is the baseline."""

    format: int = FORMAT
    version: str = __version__
    baseline: BaselinePaths
    organ: str
    repeatability: dict[str, float] = {}
    export: tuple[str, ...]
    model: str | None = None
    visits: list[VisitRecord]

    def __post_init__(self) -> None:
        if not self.visits or not all(re.fullmatch(r"visit-\d+", visit.name) for visit in self.visits[1:]):
            raise ValueError("visits must be a baseline, followed by directories named visit-N")

    @classmethod
    def from_course(cls, course: Course, directory: Path, baseline: Path) -> Self:
        """Build the record of `course` for `directory`, with its baseline in the directory `baseline`."""
        record = cls(
            baseline=BaselinePaths(
                get_relative_path(baseline, directory) or baseline.as_posix(), str(baseline)
            ),
            visits=[
                VisitRecord(
                    fingerprint=visit.result.scan.fingerprint, **_get_shared_fields(visit, VisitRecord)
                )
                for visit in course.visits
            ],
            **_get_shared_fields(course, cls, "visits"),
        )
        return msgspec.convert(to_builtins(record), cls)  # as it is read back, so that the digests agree

    def get_settings(self) -> dict[str, Any]:
        """Return the keyword arguments of `Course` other than `visits`."""
        return _get_shared_fields(self, Course, "visits")

    def compute_digest(self, result_digests: Sequence[str]) -> str:
        """Return the digest of this record together with the `result_digests` of its visits."""
        return hash_values(self.get_settings(), self.visits, result_digests)


def _get_shared_fields(source: Any, target_type: Any, *excluded: str) -> dict[str, Any]:
    """Return the fields of `source` that `target_type` has too. One is a record and one a dataclass."""
    record_type, model_type = (
        (type(source), target_type) if isinstance(source, Struct) else (target_type, source)
    )
    names = {item.name for item in structs.fields(record_type)} & {item.name for item in fields(model_type)}
    return {name: getattr(source, name) for name in names - set(excluded)}


@dataclass(frozen=True)
class StoredVisit:
    """A visit's record and its result directory."""

    directory: Path
    record: VisitRecord


@dataclass(frozen=True)
class StoredCourse:
    """A course's record and its visits, the baseline first."""

    record: CourseRecord
    visits: tuple[StoredVisit, ...]

    @property
    def directories(self) -> list[Path]:
        """The visits' result directories."""
        return [visit.directory for visit in self.visits]


def is_course(directory: str | os.PathLike[str]) -> bool:
    """Return whether `directory` contains a course, after completing any interrupted save."""
    recover_journal(Path(directory))
    return (Path(directory) / COURSE_FILE).is_file()


def read_course(directory: Path) -> StoredCourse:
    """Read the `course.json` in `directory`."""
    if not is_course(directory):
        raise Refusal("not-a-course", "{path} holds no course. Make one with follow.", path=str(directory))
    record = read_json(directory / COURSE_FILE, CourseRecord, FORMAT, migrate_course)
    directory = directory.resolve()
    directories = [
        _locate_baseline(record, directory),
        *(directory / visit.name for visit in record.visits[1:]),
    ]
    return StoredCourse(record, tuple(map(StoredVisit, directories, record.visits, strict=True)))


def find_parent_course(result: str | os.PathLike[str]) -> Path | None:
    """Return the course directory that has the directory `result` as a visit, or None."""
    directory = Path(result).resolve()
    is_visit = is_course(directory.parent) and directory in read_course(directory.parent).directories
    return directory.parent if is_visit else None


def _locate_baseline(record: CourseRecord, directory: Path) -> Path:
    """Return the baseline directory of the course in `directory`, preferring one that has its scan."""
    candidates = [directory / record.baseline.relative, Path(record.baseline.absolute)]
    existing = [candidate for candidate in candidates if (candidate / RESULT_FILE).is_file()]
    for candidate in existing:
        with suppress(Refusal):
            if read_record(candidate).fingerprint == record.visits[0].fingerprint:
                return candidate.resolve()
    return (existing or candidates)[-1].resolve()
