"""A batch worker's job for one patient: the baseline's result, and the course of any later visits."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lesionfield.cohort.batch_index import has_manual_edits
from lesionfield.cohort.case_jobs import (
    OVERWRITE_HINT,
    CaseJob,
    JobOptions,
    Outcome,
    compute_input_digests,
    create_backup,
    has_same_rows,
    segment_case,
    try_run_case,
)
from lesionfield.cohort.course_decisions import sync_course_decisions
from lesionfield.cohort.outcomes import to_refusal
from lesionfield.cohort.provenance import CourseProvenance, VisitProvenance, read_provenance
from lesionfield.errors import Refusal
from lesionfield.model import Result, Scan
from lesionfield.outputs.course_update import create_course
from lesionfield.segmentation.scans import open_scan
from lesionfield.storage.course_record import is_course, read_course
from lesionfield.storage.dependencies import write_provenance
from lesionfield.storage.json_files import to_builtins
from lesionfield.storage.record import read_record


@dataclass(frozen=True)
class Job:
    """A worker's input: one case, or a patient's visits and their `course` directory."""

    cases: tuple[CaseJob, ...]
    course: Path | None
    options: JobOptions


def run_job(job: Job) -> dict[str, Outcome]:
    """Run `job` and return each case's outcome by case name."""
    baseline_case, *later_cases = job.cases
    baseline = try_run_case(baseline_case, job.options, job.course)
    if not (later_cases and job.course):
        return {baseline_case.name: baseline}
    if baseline.directory and any(
        lesion.measurements.get("volume_ml") for lesion in read_record(baseline.directory).record.lesions
    ):
        visit_outcomes = _sync_course(baseline.directory, later_cases, job.course, job.options)
        course = job.course if is_course(job.course) else None
        case_outcomes = {baseline_case.name: replace(baseline, course=course)} | visit_outcomes
        visits = {
            case.name: (outcome.directory, case.decisions)
            for case in job.cases
            if (outcome := case_outcomes.get(case.name)) and outcome.directory
        }
        errors = sync_course_decisions(course, visits, job.options.coordinates) if course else {}
        if error := errors.pop(baseline_case.name, None):  # every later visit depends on the baseline
            errors = dict.fromkeys(visit_outcomes, error)
        return case_outcomes | {name: Outcome(error=error) for name, error in errors.items()}
    template = "The patient's first visit, {case}, has no lesion to follow."
    no_baseline = Outcome(error=Refusal("no-baseline", template, case=baseline_case.name))
    return {baseline_case.name: baseline} | {
        case.name: try_run_case(case, job.options) if case.has_work else no_baseline for case in later_cases
    }


def _sync_course(
    baseline: Path, later: Sequence[CaseJob], course: Path, options: JobOptions
) -> dict[str, Outcome]:
    """Update `course` from `baseline` and the `later` visits. An invalid visit fails only itself."""
    provenance = read_provenance(course, CourseProvenance) or CourseProvenance("", {})
    input_digests = {case.name: compute_input_digests(case, options) for case in later}
    stored_visits = read_course(course).visits[1:] if is_course(course) else ()
    stored = {visit.record.fingerprint: visit.directory for visit in stored_visits}
    cached_visits = {name: entry for name, entry in provenance.visits.items() if entry.fingerprint in stored}
    has_same_baseline = provenance.baseline == read_record(baseline).fingerprint and not options.overwrite
    if (
        has_same_baseline
        and {name: entry.inputs for name, entry in cached_visits.items()} == input_digests
        and [cached_visits[case.name].fingerprint for case in later] == list(stored)  # the same order
    ):
        return {
            name: Outcome(course / stored[entry.fingerprint].name, entry.names, course=course)
            for name, entry in cached_visits.items()
        }

    visit_outcomes, visits = {}, {}
    for case in (case for case in later if case.is_bare or case.has_work):
        try:
            scan = _match_baseline_mask_grid(open_scan(case.inputs), baseline)
            result, names, failed = (
                (Result(scan, ()), {}, {}) if case.is_bare else segment_case(case, scan, options)
            )
            visit_outcomes[case.name] = Outcome(names=names, failed=failed)
            if case.is_bare or result.lesions:
                visits[case.name] = result
        except Exception as error:
            visit_outcomes[case.name] = Outcome(error=to_refusal(error))
    fingerprints = {name: result.scan.fingerprint for name, result in visits.items()}
    has_changed = (
        (stored and not has_same_baseline)
        or stored.keys() - fingerprints.values()
        or any(
            not has_same_rows(cached_visits[case.name].inputs, case, options)
            for case in later
            if case.name in cached_visits and case.name in visits
        )
    )
    if has_changed and not options.overwrite and has_manual_edits(course):
        template = "{path} was corrected or reviewed, and its visits have changed since." + OVERWRITE_HINT
        conflict = Outcome(error=Refusal("corrected-result", template, path=str(course)))
        return visit_outcomes | dict.fromkeys(visits, conflict)
    if has_changed:
        if has_manual_edits(course):
            create_backup(course)
        stored = {}

    def add_visits(names: Iterable[str], same_patient: bool = False) -> dict[str, Path | None]:
        later_inputs = (visits[name] if visits[name].lesions else visits[name].scan for name in names)
        is_rebuild = bool(has_changed) and not directories
        followed = create_course(
            baseline,
            *later_inputs,
            out=course,
            export=options.export,
            overwrite=is_rebuild,
            same_patient=same_patient,
        )
        return {visit.result.scan.fingerprint: visit.folder for visit in followed.visits[1:]}

    directories: dict[str, Path | None] = {}
    try:
        directories = add_visits(visits) if visits else {}
    except Refusal:
        same_patient_names = {case.name for case in later if case.same_patient}
        accepted_names = [name for name in visits if fingerprints[name] in stored]
        for name in sorted(visits, key=lambda name: name not in accepted_names):
            try:
                in_order = [other for other in visits if other in (*accepted_names, name)]
                directories = add_visits(in_order, name in same_patient_names)
                accepted_names.append(name)
            except Refusal as error:
                visit_outcomes[name] = Outcome(error=error)
    cached_visits = {}
    for name, fingerprint in fingerprints.items():
        if not visit_outcomes[name].error and (directory := directories.get(fingerprint)):
            visit_outcomes[name] = replace(
                visit_outcomes[name], directory=course / directory.name, course=course
            )
            visit_digests = input_digests[name] | ({"program": ""} if visit_outcomes[name].failed else {})
            cached_visits[name] = VisitProvenance(
                visit_digests, dict(visit_outcomes[name].names), fingerprint
            )
    if is_course(course):
        write_provenance(
            course,
            to_builtins(
                CourseProvenance(read_record(baseline).fingerprint, cached_visits, provenance.decisions)
            ),
        )
    return visit_outcomes


def _match_baseline_mask_grid(scan: Scan, baseline: Path) -> Scan:
    """Return `scan` with `masks_on_pet` set if the `baseline` result has it."""
    on_pet = any(inputs.masks_on_pet for inputs in read_record(baseline).inputs)
    return replace(scan, inputs=replace(scan.inputs, masks_on_pet=True)) if on_pet else scan
