"""Tracking of lesions across the visits of a course."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lesionfield.errors import Refusal
from lesionfield.export import check_exportable
from lesionfield.longitudinal.annotations import apply_annotations
from lesionfield.longitudinal.changes import ADC_LIMITS
from lesionfield.longitudinal.tracking import track_course
from lesionfield.longitudinal.visit_matching import (
    VisitRegistrar,
    find_body_size_mismatch,
    find_identity_mismatch,
    sort_visits,
)
from lesionfield.model import Lesion, Result
from lesionfield.model.admission import Difference, Operand, allow_all_but, check_admission
from lesionfield.model.coordinates import Coordinates
from lesionfield.model.course import Course, Visit
from lesionfield.outputs.coefficients import merge_coefficients
from lesionfield.outputs.course_directory import lock_baseline, write_course
from lesionfield.outputs.result_directory import contains_result
from lesionfield.outputs.result_loading import DirectoryPath
from lesionfield.outputs.visit_loading import (
    VisitSource,
    load_visits,
    open_baseline,
    open_visits,
    reread_visits,
    resume_visit,
)
from lesionfield.segmentation.detection.reference_moves import depends_on_liver, move_reference
from lesionfield.segmentation.runner import SegmentationPipeline
from lesionfield.storage.course_record import StoredCourse, is_course, read_course
from lesionfield.storage.dependencies import compute_source_digest
from lesionfield.storage.manifest import Aspect
from lesionfield.storage.record import get_result_directory, is_result
from lesionfield.storage.staging import lock_directory

# `sort_visits` checks the modality and `find_identity_mismatch` the patient.
# Another tracer or an earlier date only withholds the changes.
_ALLOWED_IN_NEW_VISIT = allow_all_but(Difference.REJECTED)


def create_course(
    baseline: DirectoryPath | Result | Lesion,
    *later: VisitSource | Sequence[VisitSource],
    out: DirectoryPath | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Course:
    """Track the lesions of `baseline` into `later`. `lesionfield.follow` has the parameters."""
    revision = isinstance(baseline, str | os.PathLike) and compute_source_digest(
        Aspect.RESULT, get_result_directory(baseline)
    )
    baseline_visit = open_baseline(baseline)
    check_admission(Operand.from_result("the baseline", baseline_visit.result))
    course = Course((baseline_visit, *open_visits(later, baseline_visit.result.scan, options)))
    if len(course.visits) == 1:
        raise Refusal("no-visits", "Give at least one later visit.")
    if out is None:
        return _track_course(course, **options)
    with lock_directory(out := Path(out)), lock_baseline(baseline_visit.folder):
        # The baseline may have changed while the visits were read, or while waiting for the lock.
        if baseline_visit.folder and compute_source_digest(Aspect.RESULT, baseline_visit.folder) != revision:
            course = replace(course, visits=(open_baseline(baseline_visit.folder), *course.visits[1:]))
        if is_result(out):
            template = "{path} holds the result of one scan. Choose another directory for the course."
            raise Refusal("holds-result", template, path=str(out))
        if is_course(out):
            course = _resume_course(course, out, overwrite)
        return _track_and_save(course, out, overwrite, afresh=overwrite, **options)


def load_course(out: DirectoryPath) -> Course:
    """Load the course in `out` from its current masks, without tracking or writing."""
    return _load_course(read_course(Path(out)))


def _load_course(stored: StoredCourse) -> Course:
    baseline, *later = load_visits(stored.visits)
    return Course(sort_visits(baseline, later, keep_order=True), **stored.record.get_settings())


def refresh_course(
    out: DirectoryPath,
    *later: VisitSource | Sequence[VisitSource],
    afresh: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> Course:
    """Bring the course in `out` up to date. `lesionfield.update_course` has the parameters."""
    with lock_directory(out := Path(out)), lock_baseline((stored := read_course(out)).directories[0]):
        course, unmatched = _load_course(stored), list(stored.visits[1:])
        opened = open_visits(later, course.visits[0].result.scan, options)
        added = [visit for visit in opened if resume_visit(visit, unmatched, load=False) is None]
        return _track_and_save(
            replace(course, visits=(*course.visits, *added)), out, overwrite, afresh=afresh, **options
        )


def retrack_course(course: Course, aligner: VisitRegistrar | None = None, *, afresh: bool = False) -> Course:
    """Propagate changes in the results of `course` to its later visits, without writing.

    Args:
        course: A visit that needs no change keeps its `result` object.
        aligner: Caches registrations between calls.
        afresh: As for `update_course`.
    """
    return track_course(course, SegmentationPipeline, aligner or VisitRegistrar(), afresh=afresh)


def _resume_course(course: Course, output_directory: Path, overwrite: bool) -> Course:
    """Merge the state that an earlier run stored in `output_directory` into `course`."""
    stored, (baseline, *later) = read_course(output_directory), course.visits
    stored_baseline, unmatched = stored.visits[0], list(stored.visits[1:])
    is_same = stored_baseline.record.fingerprint == baseline.result.scan.fingerprint
    if is_same:
        later = [resume_visit(visit, unmatched, replaces=overwrite) or visit for visit in later]
        baseline = replace(baseline, **stored_baseline.record.get_visit_fields())
        if baseline.folder is None and stored_baseline.directory.parent == output_directory.resolve():
            is_same = contains_result(stored_baseline.directory, baseline.result)
            baseline = replace(baseline, folder=stored_baseline.directory if is_same else None)
        course = Course((baseline, *later), **stored.record.get_settings())
    if (unmatched or not is_same) and not overwrite:
        template = "{path} holds a different course. Choose another directory, or add <overwrite=True>."
        raise Refusal("different-course", template, path=str(output_directory))
    return course


def _track_and_save(course: Course, output_directory: Path, overwrite: bool, **options: Any) -> Course:
    """Track `course` and write it to `output_directory`. A concurrent change raises `Refusal`."""
    expected = compute_source_digest(Aspect.COURSE, output_directory) if is_course(output_directory) else None
    return write_course(
        _track_course(course, **options), output_directory, overwrite=overwrite, expected=expected
    )


def _track_course(
    course: Course,
    *,
    afresh: bool = False,
    organ: str | None = None,
    repeatability: Any = (),
    export: Iterable[str] = (),
    model: DirectoryPath | None = None,
    normal_uptake: Any = None,
    same_patient: bool = False,
    uptake_min: Any = None,
    weight_kg: Any = None,
    height_cm: Any = None,
    use_b: Sequence[float] | None = None,
    coordinates: Coordinates = "lps",
    **statements: Any,
) -> Course:
    organ = (organ or course.organ).strip().lower()
    if organ not in ADC_LIMITS:
        template = "QIBA has no limit for {organ!r}. Choose from: {known}."
        raise Refusal("unknown-organ", template, organ=organ, known=", ".join(ADC_LIMITS))
    visits, kinds, aligner = sort_visits(course.visits[0], course.visits[1:]), course.export, VisitRegistrar()
    for visit in visits[1:]:
        kinds = check_exportable(visit.result.scan, export or course.export)
    baseline, *later = reread_visits(
        visits, use_b, uptake_min=uptake_min, weight_kg=weight_kg, height_cm=height_cm
    )
    later = [_admit_visit(baseline, visit, aligner, same_patient) for visit in later]
    weights = str(Path(model).resolve()) if model else course.model
    course = replace(course, visits=(baseline, *later), organ=organ, export=kinds, model=weights)
    course = replace(course, repeatability=merge_coefficients(repeatability, course))
    course = _apply_liver_to_rule(apply_annotations(course, coordinates=coordinates, **statements))
    course = retrack_course(course, aligner, afresh=afresh)
    return apply_annotations(course, normal_uptake=normal_uptake, coordinates=coordinates)


def _apply_liver_to_rule(course: Course) -> Course:
    """Move the baseline's liver sphere to the user's point, if the threshold of `find` depends on it."""
    baseline, *later = course.visits
    sphere = baseline.result.references.liver
    if not (
        baseline.liver and sphere and depends_on_liver(baseline.result) and sphere.centre_mm != baseline.liver
    ):
        return course
    return replace(
        course,
        visits=(replace(baseline, result=move_reference(baseline.result, "liver", baseline.liver)), *later),
    )


def _admit_visit(baseline: Visit, visit: Visit, aligner: VisitRegistrar, same_patient: bool) -> Visit:
    """Validate a new `visit` against `baseline`: patient identity, weight and height."""
    if visit.folder is None:
        check_admission(baseline.to_operand(), visit.to_operand(), allow=_ALLOWED_IN_NEW_VISIT)
        if not (same_patient or visit.same_patient) and (
            mismatch := find_identity_mismatch(baseline, visit, aligner)
        ):
            template = "{doubt} Give the scans of one patient. If they are, add <same_patient=True>."
            raise Refusal(mismatch.code, template, doubt=mismatch)
        if mismatch := find_body_size_mismatch(baseline, visit):
            option = "weight_kg" if mismatch.code == "implausible-weight" else "height_cm"
            raise Refusal(
                mismatch.code,
                f"{{doubt}} Give the right one, and its visit, with <{option}>.",
                doubt=mismatch,
            )
    return replace(visit, same_patient=True) if same_patient or visit.folder is None else visit
