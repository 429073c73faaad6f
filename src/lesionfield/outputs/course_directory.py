"""The course directory: its visits, `course.json`, the table and the report, written in one transaction."""

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

from lesionfield.errors import Refusal
from lesionfield.export.tables import write_table
from lesionfield.model.course import BASELINE, Course, Visit
from lesionfield.outputs import result_directory as results
from lesionfield.reports.course_report import render_course_html
from lesionfield.reports.course_table import course_rows
from lesionfield.storage.course_record import CourseRecord, StoredCourse, StoredVisit, is_course, read_course
from lesionfield.storage.dependencies import (
    check_revision,
    read_manifest,
    remove_stale_summaries,
    stage_manifest,
)
from lesionfield.storage.json_files import write_json
from lesionfield.storage.manifest import Aspect, Dependency
from lesionfield.storage.record import ResultRecord, list_source_paths, read_record
from lesionfield.storage.staging import (
    COURSE_FILE,
    Transaction,
    build_replaces_input_error,
    compute_file_digest,
    lock_directory,
    open_transaction,
)

TABLE, REPORT = "course.csv", "report.html"


def lock_baseline(directory: Path | None) -> AbstractContextManager[None]:
    """Lock the baseline `directory` unless it is read-only. Acquire the course's lock first."""
    return (
        lock_directory(directory)
        if directory and directory.is_dir() and os.access(directory, os.W_OK)
        else nullcontext()
    )


def write_course(
    course: Course, output_directory: Path, *, overwrite: bool = False, expected: str | None = None
) -> Course:
    """Write the changes to `course` atomically, and return it with each visit's `folder` set.

    Args:
        course: A visit's `folder` is its current path, if any. An external baseline is not moved.
        output_directory: Visits in it that `course` lacks are deleted, unless they have manual edits.
        overwrite: Back up edited or foreign files instead of raising `Refusal`.
        expected: The course's revision when it was read. On a mismatch nothing is written.
    """
    baseline = course.visits[0]
    inputs = [path for visit in course.visits for path in list_source_paths(visit.result)]
    inputs += [str(baseline.folder)] if baseline.folder else []
    with (
        lock_directory(output_directory),
        lock_baseline(baseline.folder),
        open_transaction(output_directory, inputs) as changes,
    ):
        stored = read_course(output_directory) if is_course(output_directory) else None
        check_revision(Aspect.COURSE, output_directory, expected)
        targets = [
            baseline.folder or changes.output_directory / BASELINE,
            *(changes.output_directory / visit.name for visit in course.visits[1:]),
        ]
        if targets[0] in targets[1:]:
            raise build_replaces_input_error(targets[0])
        _remove_stale_visits(changes, stored, course, targets, overwrite)
        for visit, target in zip(course.visits, targets, strict=True):
            if target.parent == changes.output_directory:
                _stage_visit(changes, visit, target, () if visit is baseline else course.export, overwrite)
        _stage_overview(changes, stored, course, targets, overwrite)
        if targets[0].parent != changes.output_directory and os.access(targets[0], os.W_OK):
            results.update_result(baseline.result, targets[0], overwrite=overwrite)
    remove_stale_summaries(output_directory)
    visits = (replace(visit, folder=target) for visit, target in zip(course.visits, targets, strict=True))
    return replace(course, visits=tuple(visits))


def _remove_stale_visits(
    changes: Transaction, stored: StoredCourse | None, course: Course, targets: list[Path], overwrite: bool
) -> None:
    """Remove the `stored` visits that `course` no longer has, and anything else that occupies `targets`."""
    retained = {visit.folder for visit in course.visits}
    previous_visits = {
        visit.directory: visit
        for visit in (stored.visits if stored else ())
        if visit.directory.parent == changes.output_directory
    }
    for directory in sorted({*previous_visits, *targets} - retained):
        if not directory.exists() or (
            directory in previous_visits and directory.name == BASELINE and directory not in targets
        ):
            continue
        if directory in previous_visits and _is_automatic(previous_visits[directory]):
            changes.moves[directory] = None
        elif overwrite:
            changes.create_backup(directory, changes.output_directory)
        else:
            template = "{path} is not part of the course. Move it, and give it as a later visit."
            raise Refusal("foreign-visit", template, path=str(directory))


def _is_automatic(visit: StoredVisit) -> bool:
    """Return whether the directory of `visit` contains only unedited automatic results."""
    automatic_tracks = [track.searched for track in visit.record.tracks.values()]
    automatic_digests = {track.outlined for track in automatic_tracks if track and track.outlined}
    return (
        results.is_unmodified(visit.directory)
        and {lesion.digest for lesion in read_record(visit.directory).record.lesions} == automatic_digests
    )


def _stage_visit(
    changes: Transaction, visit: Visit, target: Path, export: tuple[str, ...], overwrite: bool
) -> None:
    source = visit.folder
    if source and source != target:
        changes.moves[source] = target
    if not (source and results.is_current(source, visit.result, export)):
        export = (*export, *(results.list_exports(source) if source else ()))
        # A new visit has no present path: what lies at `target` now is another visit's.
        source = source or changes.staging_directory.with_name("absent")
        results.stage_result(changes, visit.result, source, target, export=export, overwrite=overwrite)


def _stage_overview(
    changes: Transaction, stored: StoredCourse | None, course: Course, targets: list[Path], overwrite: bool
) -> None:
    """Stage the table, the report and `course.json` of `course`, unless those of `stored` are the same."""
    directory, staging_directory = changes.output_directory, changes.staging_directory
    record = CourseRecord.from_course(course, directory, targets[0])
    result_digests = [
        ResultRecord.from_result(visit.result, target).compute_digest()
        for visit, target in zip(course.visits, targets, strict=True)
    ]
    inputs = [Dependency(Aspect.COURSE, record.compute_digest(result_digests))]
    write_table(staging_directory / TABLE, course_rows(course))
    entry = read_manifest(directory).files.get(TABLE)
    if (
        stored
        and stored.record.baseline == record.baseline
        and entry
        and (entry.content, entry.inputs) == (compute_file_digest(staging_directory / TABLE), inputs)
        and all((directory / name).exists() for name in (TABLE, REPORT))
    ):
        (staging_directory / TABLE).unlink()
        return
    (staging_directory / REPORT).write_text(render_course_html(course), "utf-8")
    write_json(staging_directory / COURSE_FILE, record)
    stage_manifest(changes, "course", lambda _: inputs, overwrite=overwrite, replaceable=[COURSE_FILE])
