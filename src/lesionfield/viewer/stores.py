"""The directories that edits are saved to: that of one result, or that of a course."""

import itertools
from pathlib import Path

from lesionfield.errors import Refusal
from lesionfield.export import EXPORT_FILES
from lesionfield.longitudinal.visit_matching import VisitRegistrar
from lesionfield.model import Result
from lesionfield.model.course import Course, Visit
from lesionfield.outputs.course_directory import write_course
from lesionfield.outputs.course_update import load_course, refresh_course, retrack_course
from lesionfield.outputs.result_directory import write_result
from lesionfield.outputs.result_loading import load, refresh_result
from lesionfield.storage.dependencies import compute_source_digest
from lesionfield.storage.manifest import Aspect
from lesionfield.storage.record import is_result

CHANGED_ELSEWHERE = "changed-elsewhere"


def find_unused_path(path: Path) -> Path:
    """Return `path` if it does not exist, otherwise the first unused of `path-2`, `path-3` and so on."""
    numbered = (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))
    return next(candidate for candidate in itertools.chain([path], numbered) if not candidate.exists())


class ResultStore:
    """A result directory. It overwrites only the result that it was opened with, and its own output.

    Args:
        path: The directory, which need not exist.
        result: The initial result. If None, the result in `path` is loaded.
        replaces: Whether the current content of `path` may be overwritten.
        stays: Whether edits must be saved to `path`, as for a cohort's case. Otherwise they are saved to a
            new sibling directory once another program has written to `path`.

    Attributes:
        course: The findings at the time of opening.
        initial_visit: The index of the visit that the page opens at. By default the last.
        aligner: Caches the registrations between visits.
        saved_course: The findings that need no saving: those on disk, or an empty result.
    """

    def __init__(
        self, path: Path, result: Result | None = None, *, replaces: bool = True, stays: bool = False
    ) -> None:
        self.path, self.stays = path.resolve(), stays
        self._replaces, self._is_written = replaces, result is None
        self.initial_visit, self.aligner = -1, VisitRegistrar()
        self._polled_revision: str | None = None
        if result is None:
            self.course, self.saved_course = self._open_course()
        else:
            self.course = _wrap_in_course(result)
            self.saved_course = None if result.lesions else self.course
            self._revision = self._read_revision()

    def is_unchanged(self) -> bool:
        """Return whether no other program has changed the directory."""
        return self._read_revision() == self._revision

    def poll_changes(self) -> bool:
        """Return whether the directory was opened or changed since the previous call."""
        previous_revision, self._polled_revision = self._polled_revision, self._revision
        return previous_revision != self._revision

    def get_saved_directory(self, index: int = 0) -> Path | None:
        """Return the directory that contains the findings of visit `index`, or None if they are unsaved."""
        return self.path if self._is_written and self.is_unchanged() else None

    def propagate_edits(self, course: Course) -> Course:
        """Return `course` with its edits propagated to later visits."""
        return course

    def save(self, course: Course) -> None:
        """Write `course`, and delete stale exports."""
        self._write(course, 0, [])

    def get_file_path(self, course: Course, index: int, name: str) -> Path:
        """Return the path of the file `name` of visit `index`, writing a missing DICOM export first."""
        if name.endswith(".dcm") and not course.visits[index].result.found:
            raise Refusal(
                "no-lesion", "There is no outline to export as {name}. Outline a lesion first.", name=name
            )
        if not ((directory := self.get_saved_directory(index)) and (directory / name).is_file()):
            self._write(course, index, [kind for kind in EXPORT_FILES if name == EXPORT_FILES[kind]])
        return (self.get_saved_directory(index) or self.path) / name

    def _open_course(self) -> tuple[Course, Course | None]:
        """Load the course and rewrite its stale files. If that fails, the course counts as unsaved."""
        try:
            before, course = None, self._refresh_course()
        except Refusal:
            before, course = self._read_revision(), self._load_course()
        self._revision = before or self._read_revision()
        return course, None if before else course

    def _read_revision(self) -> str:
        return compute_source_digest(Aspect.RESULT, self.path)

    def _refresh_course(self) -> Course:
        return _wrap_in_course(refresh_result(self.path, overwrite=True))

    def _load_course(self) -> Course:
        return _wrap_in_course(load(self.path))

    def _write(self, course: Course, index: int, export: list[str]) -> None:
        if not (self.stays or self.is_unchanged()):
            if is_result(self.path):
                self.path = find_unused_path(self.path)
            self._revision, self._replaces = self._read_revision(), False
        write_result(
            course.visits[index].result,
            self.path,
            export=export,
            overwrite=self._replaces,
            expected=self._revision,
        )
        self.saved_course, self._revision = course, self._read_revision()
        self._is_written = self._replaces = True


class CourseStore(ResultStore):
    """The output of `follow`. Its visits, table and report are written together."""

    def __init__(self, path: Path, visit_directory: Path) -> None:
        super().__init__(path, stays=True)
        directories = [visit.folder for visit in self.course.visits]
        self.initial_visit = (
            directories.index(visit_directory.resolve()) if visit_directory.resolve() in directories else -1
        )

    def get_saved_directory(self, index: int = 0) -> Path | None:
        return self.course.visits[index].folder

    def propagate_edits(self, course: Course) -> Course:
        return retrack_course(course, self.aligner)

    def _read_revision(self) -> str:
        return compute_source_digest(Aspect.COURSE, self.path)

    def _refresh_course(self) -> Course:
        return refresh_course(self.path, overwrite=True)

    def _load_course(self) -> Course:
        return load_course(self.path)

    def _write(self, course: Course, index: int, export: list[str]) -> None:
        write_course(course, self.path, expected=self._revision, overwrite=True)
        if export and (directory := self.get_saved_directory(index)):
            write_result(course.visits[index].result, directory, export=export, overwrite=True)
        self.saved_course, self._revision = course, self._read_revision()


def _wrap_in_course(result: Result) -> Course:
    return Course((Visit("", result),))
