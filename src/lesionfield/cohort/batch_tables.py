"""A batch's tables, derived from its index and its result directories."""

import csv
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import msgspec

from lesionfield.cohort.batch_index import (
    CACHE_DIRECTORY,
    INDEX_NAME,
    CaseResult,
    IndexedCase,
    get_failure_review,
    read_case_result,
    read_index,
)
from lesionfield.cohort.cohort_summary import SUMMARY_FILES, CohortSummary
from lesionfield.cohort.contact_sheet import build_card, render_contact_sheet
from lesionfield.cohort.outcomes import (
    FAILED,
    FLAG_SEPARATOR,
    NO_LESION,
    OK,
    REJECTED,
    REMOVED,
    Record,
    format_redacted,
)
from lesionfield.cohort.run_cache import read_cache_entry, replace_overview_files, write_cache_entry
from lesionfield.cohort.table_decisions import format_decisions
from lesionfield.errors import Refusal
from lesionfield.export.tables import write_table
from lesionfield.model import Review
from lesionfield.model.flags import Flag
from lesionfield.model.lesion import CENTRE_COLUMNS
from lesionfield.model.quantities import (
    QUANTITIES,
    TOTAL_BOUNDS,
)
from lesionfield.outputs.course_directory import TABLE as COURSE_TABLE
from lesionfield.outputs.course_update import load_course, refresh_course
from lesionfield.outputs.result_directory import needs_refresh
from lesionfield.outputs.result_loading import refresh_result
from lesionfield.reports.course_table import course_rows
from lesionfield.storage.course_record import StoredVisit, read_course
from lesionfield.storage.dependencies import (
    FileState,
    classify_files,
    compute_source_digest,
)
from lesionfield.storage.json_files import to_builtins
from lesionfield.storage.manifest import Aspect, Dependency
from lesionfield.storage.record import LesionRecord, ResultRecord

RESULTS = "results.csv"


TOTALS = "totals.csv"


COURSES = "courses.csv"


CONTACT_SHEET = "contact-sheet.html"


DECISIONS = "decisions.csv"


FILES = (RESULTS, TOTALS, COURSES, DECISIONS, CONTACT_SHEET, *SUMMARY_FILES)


_TOTAL_TITLES = {"longest_axial_diameter_mm": "axial_diameter_sum_mm"}  # a sum of diameters is no diameter


_LEADING_COLUMNS = ("case", "lesion", "status", "error", "method")


_TRAILING_COLUMNS = ("flags", "corrected", "review", "result_folder", "mask_label")


_CASE_LEADING_COLUMNS = ("case", "status", "error", "lesions")


_CASE_TRAILING_COLUMNS = (
    *(
        "reviewed",
        "review",
        "corrected",
        "flagged",
        "undecided",
        "set_aside",
        "rule",
        "threshold_suv",
        "min_ml",
    ),
    *("liver_suv_mean", "blood_pool_suv_mean", "tracer", "uptake_min", "scanner", "result_folder"),
)


_BOUND_COLUMNS = tuple(name for names in TOTAL_BOUNDS.values() for name in names)


COLUMNS = {
    *_LEADING_COLUMNS,
    *QUANTITIES,
    *_BOUND_COLUMNS,
    *_TOTAL_TITLES.values(),
    *CENTRE_COLUMNS,
    *_TRAILING_COLUMNS,
    *_CASE_LEADING_COLUMNS,
    *_CASE_TRAILING_COLUMNS,
} | {"day"}  # reserved: a user's column with one of these names is renamed


_VISIT_COLUMN_PATTERN = re.compile(
    r"day|total_.*(change_percent|note)|percist.*"
)  # among the columns of course.csv


def update_tables(out: str | os.PathLike[str]) -> list[Record]:
    """Regenerate the tables, pages and figures of the batch `out`, and return the lesion rows."""
    by = read_cache_entry(Path(out) / CACHE_DIRECTORY / INDEX_NAME).get("by")
    return write_tables(Path(out), read_index(Path(out)), by)


def write_tables(output_directory: Path, index: Sequence[IndexedCase], by: str | None) -> list[Record]:
    """Write `index` and the files derived from it, grouping the summary `by` a column. Return the rows."""
    rows_with_line: list[tuple[int, Record]] = []
    totals, cards, decisions = [], [], []
    errors = {
        course: _try_update_course(output_directory / course)
        for course in {case.course for case in index}
        if course
    }
    inputs = [_build_dependency(Aspect.COURSE, output_directory, course) for course in sorted(errors)]
    for case in index:
        error = errors[case.course] if case.course and case.is_later_visit else ""
        error = error or _try_refresh_case(output_directory, case)
        inputs += (
            [_build_dependency(Aspect.RESULT, output_directory, case.directory)] if case.directory else []
        )
        result, error = (None, error) if error else read_case_result(output_directory, case)
        case_rows = list(_build_lesion_rows(case, result, error))
        rows_with_line += case_rows
        totals.append(_build_totals_row(case, result, error, [row for _, row in case_rows]))
        if result:
            decisions.append(_build_decisions_row(output_directory, case, result.record))
            cards.append(build_card(totals[-1], [row for _, row in case_rows]))
        elif verdict := get_failure_review(output_directory, case, error):
            for row in (totals[-1], *(row for _, row in case_rows)):
                row["review"] = verdict.value
    rows = [row for _, row in sorted(rows_with_line, key=lambda pair: pair[0])]
    copied_columns = list(index[0].rows[0].cells)
    courses = list(
        _read_course_rows(output_directory, [case for case in index if not errors.get(case.course or "")])
    )
    changes = {
        row["case"]: {k: v for k, v in row.items() if _VISIT_COLUMN_PATTERN.fullmatch(k)} for row in courses
    }
    totals = [row | changes.get(row["case"], {}) if row["status"] == OK else row for row in totals]

    def write_files(directory: Path) -> None:
        numeric_columns = [
            name for name in (*QUANTITIES, *CENTRE_COLUMNS) if name == "volume_ml" or _has_column(name, rows)
        ]
        write_table(
            directory / RESULTS,
            rows,
            [
                *_LEADING_COLUMNS,
                *numeric_columns,
                *["undecided"] * _has_column("undecided", rows),
                *_TRAILING_COLUMNS,
                *copied_columns,
            ],
        )
        total_titles = (_TOTAL_TITLES.get(name, name) for name in (*QUANTITIES, *_BOUND_COLUMNS))
        total_columns = [name for name in total_titles if name == "volume_ml" or _has_column(name, totals)]
        change_columns = [name for row in changes.values() for name in row]
        write_table(
            directory / TOTALS,
            totals,
            list(
                dict.fromkeys(
                    [
                        *_CASE_LEADING_COLUMNS,
                        *total_columns,
                        *change_columns,
                        *_CASE_TRAILING_COLUMNS,
                        *copied_columns,
                    ]
                )
            ),
        )
        if any(any(cell for column, cell in row.items() if column != "case") for row in decisions):
            write_table(directory / DECISIONS, decisions)
        if courses:
            write_table(directory / COURSES, courses)
        (directory / CONTACT_SHEET).write_text(render_contact_sheet(rows, cards), "utf-8")
        CohortSummary(totals, rows, courses, _list_patients(index), copied_columns, by).write_files(directory)
        write_cache_entry(directory / CACHE_DIRECTORY / INDEX_NAME, {"cases": to_builtins(index), "by": by})

    replace_overview_files(output_directory, "batch", write_files, inputs)
    return rows


def _list_patients(index: Sequence[IndexedCase]) -> list[list[str]]:
    """Return the case names of each patient with visits, in chronological order."""
    patients: dict[str, list[str]] = {}
    for case in sorted(index, key=lambda case: (case.visit_index, case.is_later_visit)):
        if key := case.baseline or case.course:
            patients.setdefault(key, []).append(case.name)
    return list(patients.values())


def _build_decisions_row(output_directory: Path, case: IndexedCase, record: ResultRecord) -> Record:
    """Return the row of `decisions.csv` for `case`, whose result is `record`."""
    visits: Sequence[StoredVisit] = ()
    with suppress(Refusal):  # `totals.csv` reports a course that cannot be read
        visits = read_course(output_directory / case.course).visits if case.course else ()
    visit = next((visit.record for visit in visits if visit.record.fingerprint == case.fingerprint), None)
    return {"case": case.name, **format_decisions(record, visit)}


def _has_column(column: str, rows: Iterable[Record]) -> bool:
    return any(column in row for row in rows)


def _build_dependency(aspect: Aspect, output_directory: Path, path: str) -> Dependency:
    return Dependency(aspect, compute_source_digest(aspect, output_directory / path), path)


def _try_refresh_case(output_directory: Path, case: IndexedCase) -> str:
    """Refresh the result of `case` if it has stale files. Return the error text, or ""."""
    try:
        if case.directory and needs_refresh(output_directory / case.directory):
            refresh_result(output_directory / case.directory)
    except Refusal as error:
        return format_redacted(error.message)
    return ""


def _try_update_course(course: Path) -> str:
    """Update `course` if its table is stale or missing. Return the error text, or ""."""
    try:
        if classify_files(course, [COURSE_TABLE])[COURSE_TABLE] & (FileState.STALE | FileState.MISSING):
            refresh_course(course)
    except Refusal as error:
        return format_redacted(error.message)
    return ""


def _build_lesion_rows(
    case: IndexedCase, result: CaseResult | None, error: str
) -> Iterator[tuple[int, Record]]:
    """Yield each lesion's row with its source line. A lesion that no row names takes the last line."""
    lesions = {lesion.name: lesion for lesion in (result.record.lesions if result else ())}
    unnamed = [name for name in lesions if not any(name in row.names for row in case.rows)]
    common_cells = _get_common_cells(case)
    for row in case.rows:
        key_cells = {"case": case.name, "method": row.method, "error": ""}
        if row.error or not result:
            failure_cells = {
                "lesion": next(iter(row.names), ""),
                "status": FAILED,
                "error": row.error or error,
            }
            yield row.line, key_cells | failure_cells | row.cells
        if result is None:
            continue
        for name in row.names:
            if name in lesions and not (row.error and row.method):
                yield row.line, key_cells | _build_lesion_cells(case, result, lesions[name]) | row.cells
            elif not row.error:
                yield (
                    row.line,
                    key_cells
                    | {"lesion": name, "status": REMOVED}
                    | _build_case_cells(case, result)
                    | row.cells,
                )
    if result is None:
        return
    for name in unnamed:
        yield (
            case.rows[-1].line,
            {"case": case.name, "error": ""}
            | _build_lesion_cells(case, result, lesions[name])
            | common_cells,
        )


def _get_common_cells(case: IndexedCase) -> dict[str, str]:
    """Return the user cells on which all rows of `case` agree, ignoring empty cells."""
    texts = {title: {row.cells[title] for row in case.rows} - {""} for title in case.rows[0].cells}
    return {title: values.pop() if len(values) == 1 else "" for title, values in texts.items()}


def _build_case_cells(case: IndexedCase, result: CaseResult) -> Record:
    cells = {
        "corrected": "yes" if result.is_corrected else None,
        "review": result.record.review and result.record.review.value,
    }
    return {name: cell for name, cell in cells.items() if cell} | {"result_folder": case.directory}


def _build_lesion_cells(case: IndexedCase, result: CaseResult, lesion: LesionRecord) -> Record:
    flags = lesion.parse_flags()
    cells: Record = {"lesion": lesion.name, "method": lesion.method, "mask_label": lesion.label}
    cells |= {"flags": FLAG_SEPARATOR.join(map(format_redacted, flags))} | _build_case_cells(case, result)
    if Flag.NO_LESION.is_in(flags):
        return cells | {"status": NO_LESION, "error": str(Flag.NO_LESION())}
    status = REJECTED if result.record.review == Review.REJECTED else OK
    cells |= {"undecided": "yes"} if lesion.undecided and result.record.review != Review.ACCEPTED else {}
    centre = dict(zip(CENTRE_COLUMNS, lesion.centre_mm or (), strict=False))
    return cells | {"status": status} | lesion.measurements | centre


def _build_totals_row(
    case: IndexedCase, result: CaseResult | None, error: str, rows: Sequence[Record]
) -> Record:
    """Return the totals of `case`. They are omitted if a row failed, since they would be too small."""
    row: Record = {"case": case.name, "status": OK, "error": ""} | _get_common_cells(case)
    if result is None:
        return row | {"status": FAILED, "error": error}
    record, scan = result.record, msgspec.structs.asdict(result.record.scan)
    row |= {
        name: value for name, value in scan.items() if name in _CASE_TRAILING_COLUMNS and value is not None
    }
    row |= asdict(record.search) if record.search else {}
    row |= _build_case_cells(case, result) | {"reviewed": record.review == Review.ACCEPTED}
    row |= {
        f"{name}_suv_mean": sphere.suv_mean
        for name in ("liver", "blood_pool")
        if (sphere := getattr(record, name))
    }
    row |= {} if record.normal_uptake is None else {"set_aside": len(record.normal_uptake)}
    row |= {"undecided": len(record.list_undecided())} if record.search else {}
    counted_rows = [lesion_row for lesion_row in rows if lesion_row["status"] in (OK, REJECTED)]
    for lesion_row in rows:
        if lesion_row["status"] == FAILED or (lesion_row["error"] and not counted_rows):
            return row | {"status": lesion_row["status"], "error": lesion_row["error"]}
    flagged_count = sum(bool(lesion_row["flags"]) for lesion_row in counted_rows)
    row |= {_TOTAL_TITLES.get(name, name): value for name, value in record.totals.items()}
    row |= {"lesions": len(counted_rows), "flagged": flagged_count}
    return row | {"status": REJECTED if record.review == Review.REJECTED else OK}


def _read_course_rows(output_directory: Path, index: Sequence[IndexedCase]) -> Iterator[Record]:
    """Yield the rows of every `course.csv` with their case, for the visits in `index` only."""
    by_course: dict[str, dict[str, IndexedCase]] = {}
    for case in index:
        if case.course and case.directory:
            visit = Path(case.directory).name if case.is_later_visit else "baseline"
            by_course.setdefault(case.course, {})[visit] = case
    for course, cases in by_course.items():
        table = output_directory / course / COURSE_TABLE
        try:
            if classify_files(table.parent, [COURSE_TABLE])[COURSE_TABLE] is FileState.CURRENT:
                rows: list[Record] = list(csv.DictReader(table.read_text("utf-8").splitlines(keepends=True)))
            else:
                rows = course_rows(load_course(output_directory / course))
        except Refusal:
            continue  # the rows of its visits report the error
        for row in rows:
            if visit_case := cases.get(row["visit"]):
                yield {"course": course, "case": visit_case.name} | row
