"""`batch`: write a result directory per case of a table, and a course per patient with several visits."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lesionfield.cohort import batch_tables, outcomes, run_cache
from lesionfield.cohort.batch_index import CACHE_DIRECTORY, IndexedCase, IndexedRow
from lesionfield.cohort.case_jobs import CaseJob, JobOptions, Outcome
from lesionfield.cohort.case_table import (
    TABLE_FORMATTER,
    Case,
    MethodChoice,
    check_shared_settings,
    merge_shared_settings,
    parse_method,
    read_table,
)
from lesionfield.cohort.course_jobs import Job, run_job
from lesionfield.cohort.directory_names import assign_directory_names
from lesionfield.cohort.outcomes import Record, format_redacted
from lesionfield.cohort.visit_grouping import group_visits
from lesionfield.cohort.workers import Workers, run_jobs
from lesionfield.errors import Refusal
from lesionfield.export import parse_export_kinds
from lesionfield.model.coordinates import Coordinates
from lesionfield.segmentation.detection import search as finding
from lesionfield.storage.manifest import FIGURE_DIRECTORY
from lesionfield.storage.record import read_record


def batch(
    table: str | Path,
    out: str | Path,
    *,
    method: str = "auto",
    settings: Mapping[str, Any] | None = None,
    model: str | Path | None = None,
    find: bool = False,
    rule: str = "suv4",
    min_ml: float = 3.0,
    split: bool = False,
    by: str | None = None,
    coordinates: Coordinates = "lps",
    pet_units: str | None = None,
    export: Iterable[str] = (),
    jobs: int | None = None,
    scheduler: str | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> list[Record]:
    """Segment and measure every row of a case table. A rerun processes only new or changed cases.

    A row has a click in `at`, an outline in `mask`, or with `find` neither. Cases that share a `patient` are
    visits: the baseline's lesions are tracked to the later visits, unless all of those have clicks.

    Args:
        table: The CSV file of cases.
        out: Receives a result directory per case, the tables, the summary and a contact sheet.
        method: The default for rows with an empty `method` cell.
        settings: Each setting applies to the rows whose method has it, unless the row overrides it.
        model: The weights directory that `adapt` wrote, for `auto`.
        find: Run `find` on the cases that have neither `at` nor `mask`.
        rule: As for `find`.
        min_ml: As for `find`.
        split: Make a lesion of each connected component of a mask, where the row's `split` is empty.
        by: A column of the table to group the summary and its figures by.
        coordinates: The coordinate system of the table's points: "lps", "ras" or "voxel".
        pet_units: "suv" declares that each PET whose files state no units is in SUV by body weight.
        export: Any of "rtstruct", "seg", "sr" and "seg.nrrd".
        jobs: The number of worker processes, by default one per core.
        scheduler: The address of a Dask scheduler whose workers run the jobs.
        overwrite: Also recompute corrected or reviewed results, after backing them up.
        progress: Print progress and failures to standard error.

    Returns:
        The rows of `results.csv`, one per lesion. Only those whose `status` is "ok" count.

    Raises:
        Refusal: The table as a whole, an option or the output directory is invalid.
    """
    workers, default_method, shared_values = (
        Workers(jobs, scheduler),
        parse_method(method),
        merge_shared_settings(settings, model),
    )
    search = {"rule": finding.check_rule(rule, min_ml), "min_ml": min_ml} if find else None
    cohort, out = read_table(table, pet_units, coordinates), Path(out).absolute()
    if not (find or cohort.titles.keys() & {"at", "mask"}):
        template = "The table has no column at or mask. Add one of them. Or add <find=True>."
        raise Refusal("no-column", template)
    group_column = by and cohort.find_group_column(by)
    check_shared_settings(shared_values, (row.method.name or default_method.name for row in cohort.rows))
    run_cache.check_output_directory(out, batch_tables.FILES, Path(table), overwrite=overwrite)

    options = JobOptions(coordinates, parse_export_kinds(export), overwrite)
    groups = group_visits(cohort.cases, out / CACHE_DIRECTORY / "visits.json", workers)
    course_names = {group[0].name: f"{group[0].patient}-course" for group in groups if len(group) > 1}
    directory_names = assign_directory_names(
        [*(case.name for case in cohort.cases), *course_names.values()],
        (*batch_tables.FILES, FIGURE_DIRECTORY),
    )
    jobs_by_case, cases = {}, {}
    for group in groups:
        case_jobs = []
        for case in group:
            cases[case.name] = case = _validate_case(case, find=find, is_later=case is not group[0])
            case_jobs.append(
                _build_case_job(
                    case, out / directory_names[case.name], default_method, shared_values, search, split
                )
            )
        if case_jobs[0].has_work or len(case_jobs) > 1:
            course_directory = out / directory_names[course_names[group[0].name]] if len(group) > 1 else None
            jobs_by_case[group[0].name] = Job(tuple(case_jobs), course_directory, options)
    responses = run_jobs(run_job, jobs_by_case, workers, progress=progress)

    case_outcomes: dict[str, Outcome] = {}
    for name, response in responses.items():
        names = [case_job.name for case_job in jobs_by_case[name].cases]
        case_outcomes |= (
            dict.fromkeys(names, Outcome(error=response)) if isinstance(response, Refusal) else response
        )
    copied_columns, failures = cohort.select_copied_columns(reserved=batch_tables.COLUMNS), []
    index = []
    visit_positions = {
        case.name: (group[0].name, position)
        for group in groups
        if len(group) > 1
        for position, case in enumerate(group)
    }
    for case in (cases[table_case.name] for table_case in cohort.cases):
        outcome, rows = case_outcomes.get(case.name, Outcome()), []
        for row in case.rows:
            if error := row.error or outcome.error or outcome.failed.get(row.lesion):
                failures.append((f"{case.name}, {row.lesion}" if row.has_click else case.name, error))
            names = [row.lesion] if row.has_click else outcome.names.get(row.lesion, [])
            method = (row.method.name or default_method.name) if row.has_click else ""
            error_text = format_redacted(error.message) if error else ""
            cause = error.format_for(TABLE_FORMATTER) if error else ""
            rows.append(
                IndexedRow(row.line.number, names, method, error_text, row.cells(copied_columns), cause)
            )
        relative_directory, fingerprint = None, ""
        if outcome.directory:
            relative_directory, fingerprint = (
                outcome.directory.relative_to(out).as_posix(),
                read_record(outcome.directory).fingerprint,
            )
        course_name = outcome.course.name if outcome.course else None
        baseline, position = visit_positions.get(case.name, (None, 0))
        index.append(
            IndexedCase(case.name, relative_directory, course_name, fingerprint, rows, baseline, position)
        )
    if progress:
        outcomes.print_failures(cohort, failures)
    return batch_tables.write_tables(
        out, index, group_column and copied_columns.get(group_column, group_column)
    )


def _validate_case(case: Case, *, find: bool, is_later: bool) -> Case:
    """Return `case` with an error on each row that has no click or mask, unless it covers the whole scan."""
    template = "at is empty. Give a point inside the lesion, or a mask."
    if len(case.rows) == 1 and not (case.rows[0].prompt.box or case.rows[0].prompt.not_at):
        if is_later and case.exclude:
            template = "a later visit takes no exclude. Set its normal uptake aside in the viewer."
            return replace(case, rows=(case.rows[0].with_error("exclude-in-visit", template),))
        if find or is_later:
            return case
        template += " Or add <find=True>."
    rows = (row if row.prompt.at or row.mask else row.with_error("no-click", template) for row in case.rows)
    return replace(case, rows=tuple(rows))


def _build_case_job(
    case: Case,
    directory: Path,
    default_method: MethodChoice,
    shared_values: Mapping[str, Any],
    search: Mapping[str, Any] | None,
    split: bool,
) -> CaseJob:
    rows = [row for row in case.rows if not row.error]
    clicks = tuple(
        row.request(row.resolve_method(default_method, shared_values)) for row in rows if row.has_click
    )
    masks = {
        row.lesion: (
            replace(row.mask, split=split if row.mask.split is None else row.mask.split),
            row.prompt.b,
            bool(row.line.cells.get("lesion")),
        )
        for row in rows
        if row.mask
    }
    is_bare = bool(rows) and not (clicks or masks)
    find_options = (
        {**search, "exclude": case.exclude, "exclude_roi": case.exclude_roi} if search and is_bare else None
    )
    return CaseJob(
        case.name,
        directory,
        case.inputs,
        clicks,
        masks,
        find_options,
        is_bare,
        case.same_patient,
        case.decisions,
    )
