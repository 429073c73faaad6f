"""Group a table's cases into each patient's visits, in chronological order."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import datetime, timedelta
from pathlib import Path

from lesionfield.cohort import run_cache
from lesionfield.cohort.case_table import IMAGES, Case
from lesionfield.cohort.visit_order import DatedVisit, interpret_labels, sort_visits
from lesionfield.cohort.workers import Workers, run_jobs
from lesionfield.errors import Refusal
from lesionfield.io import read_scan
from lesionfield.io.inputs import is_dicom
from lesionfield.model import Inputs


def group_visits(cases: Sequence[Case], cache_file: Path, workers: Workers) -> list[list[Case]]:
    """Group `cases` into each patient's visits, baseline first. Any other case is a group of one.

    If a patient's visits cannot be ordered, all their rows get the error. `cache_file` keeps the intervals
    between the scans, so that a rerun reads no headers.
    """
    by_patient: dict[object, list[Case]] = {}
    for case in cases:
        by_patient.setdefault(case.patient or (case.name,), []).append(case)
    groups, series = [], []
    for visits in by_patient.values():
        if len(visits) == 1 or _have_clicks(visits):
            groups += [[case] for case in visits]
        else:
            series.append(visits)

    interpretations = interpret_labels(case.visit or "" for visits in series for case in visits)
    for visits, times in zip(series, _read_acquisition_times(series, cache_file, workers), strict=True):
        by_visit = {
            DatedVisit(case.name, case.visit or "", None if isinstance(time, Refusal) else time): case
            for case, time in zip(visits, times, strict=True)
        }
        try:
            ordered = [by_visit[visit] for visit in sort_visits(list(by_visit), interpretations)]
        except Refusal as error:
            causes = (time if isinstance(time, Refusal) else error for time in times)
            groups.append(list(map(_fail_rows, visits, causes, strict=True)))
        else:
            groups += [[case] for case in ordered] if _have_clicks(ordered[1:]) else [ordered]
    positions = {case.name: index for index, case in enumerate(cases)}
    return sorted(groups, key=lambda group: positions[group[0].name])


def _have_clicks(cases: Sequence[Case]) -> bool:
    return all(row.has_click or row.error for case in cases for row in case.rows)


def _fail_rows(case: Case, error: Refusal) -> Case:
    return replace(case, rows=tuple(replace(row, error=row.error or error) for row in case.rows))


def _read_acquisition_times(
    series: Sequence[Sequence[Case]], cache_file: Path, workers: Workers
) -> list[list[float | Refusal | None]]:
    """Return the days from the first date of its patient to each scan, None if undated, or the read error."""
    keys = [_hash_inputs(visits, cache_file.parents[1]) for visits in series]
    cached = run_cache.read_cache_entry(cache_file).get("times", {})
    jobs = {
        case.name: case.inputs
        for key, visits in zip(keys, series, strict=True)
        for case in visits
        if key not in cached and (case.inputs.paths or any(is_dicom(getattr(case.inputs, k)) for k in IMAGES))
    }
    dates = run_jobs(_read_acquisition_date, jobs, workers, progress=False) if jobs else {}
    times = {
        key: cached.get(key) or _to_relative_days([dates.get(case.name) for case in visits])
        for key, visits in zip(keys, series, strict=True)
    }
    if jobs:
        complete = {key: row for key, row in times.items() if not any(isinstance(t, Refusal) for t in row)}
        run_cache.write_cache_entry(cache_file, {"times": complete})
    return [times[key] for key in keys]


def _hash_inputs(visits: Sequence[Case], output_directory: Path) -> str:
    inputs = [asdict(case.inputs) for case in visits]
    file_stats = run_cache.hash_file_stats(run_cache.collect_paths(inputs), output_directory)
    return run_cache.hash_values(run_cache.strip_paths(inputs), file_stats, run_cache.hash_program())


def _read_acquisition_date(inputs: Inputs) -> datetime | None:
    acquired = read_scan(inputs).study.acquired
    return acquired and acquired.replace(tzinfo=None)


def _to_relative_days(dates: Sequence[datetime | Refusal | None]) -> list[float | Refusal | None]:
    """Dates identify patients, so only intervals are stored."""
    first = min((date for date in dates if isinstance(date, datetime)), default=datetime.min)
    midnight = datetime.combine(first, datetime.min.time())
    return [(date - midnight) / timedelta(days=1) if isinstance(date, datetime) else date for date in dates]
