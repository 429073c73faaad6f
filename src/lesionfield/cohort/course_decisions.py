"""Applying the case table's decisions to a patient's course."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from lesionfield.cohort.provenance import CourseProvenance, read_provenance
from lesionfield.cohort.table_decisions import Decisions, clear_decisions, hash_decisions
from lesionfield.errors import Refusal
from lesionfield.model.coordinates import Coordinates
from lesionfield.model.course import Course, Visit
from lesionfield.outputs.course_directory import write_course
from lesionfield.outputs.course_update import load_course, retrack_course
from lesionfield.storage.course_record import read_course
from lesionfield.storage.dependencies import write_provenance
from lesionfield.storage.json_files import hash_values, to_builtins
from lesionfield.storage.record import read_record
from lesionfield.storage.staging import lock_directory


def sync_course_decisions(
    directory: Path, cases: Mapping[str, tuple[Path, Decisions | None]], coordinates: Coordinates
) -> dict[str, Refusal]:
    """Apply the decisions of `cases` to the course in `directory`, and return the errors by case name.

    `cases` has the result directory and the decisions of each visit by case name, the baseline first.
    Cells that have changed since the last run replace the earlier decisions of their visit.
    """
    with lock_directory(directory):
        provenance = read_provenance(directory, CourseProvenance)
        digests = {
            name: hash_decisions(decisions, coordinates)
            for name, (_, decisions) in cases.items()
            if decisions
        }
        if provenance is None or not (digests or provenance.decisions):
            return {}
        baseline = read_record(read_course(directory).directories[0]).record
        inputs_digest = hash_values(digests, to_builtins(provenance.visits), baseline.compute_edits_digest())
        if inputs_digest == provenance.decisions_inputs:
            return {}
        course, errors = load_course(directory), {}
        directories = [visit.folder for visit in course.visits]
        for name, (visit_directory, decisions) in cases.items():
            is_changed = provenance.decisions.get(name) not in (None, digests.get(name))
            if decisions or is_changed:
                index = directories.index(visit_directory.resolve())
                try:
                    course = _decide_visit(course, index, decisions or Decisions(), coordinates, is_changed)
                except Refusal as error:
                    errors[name] = error
        write_course(course, directory)
        provenance = structs.replace(
            provenance, decisions=digests, decisions_inputs="" if errors else inputs_digest
        )
        write_provenance(directory, to_builtins(provenance))
    return errors


def _decide_visit(
    course: Course, index: int, decisions: Decisions, coordinates: Coordinates, is_changed: bool
) -> Course:
    """Apply `decisions` to visit `index`. The baseline's result has had its own applied already."""
    visit = course.visits[index]
    if is_changed:
        visit = replace(visit, liver=None, blood_pool=None, new_lesions=None, normal_uptake=())
    if index:
        result = clear_decisions(visit.result) if is_changed else visit.result
        visit = replace(visit, result=decisions.apply_to_result(result))
    course = decisions.annotate_visit(_replace_visit(course, index, visit), index, coordinates)
    return decisions.dismiss_uptake(retrack_course(course), index, coordinates)


def _replace_visit(course: Course, index: int, visit: Visit) -> Course:
    return replace(course, visits=(*course.visits[:index], visit, *course.visits[index + 1 :]))
