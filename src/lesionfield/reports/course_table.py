"""`course.csv`: one row for each lesion at each visit."""

from collections.abc import Iterable
from typing import Any

from lesionfield.errors import COMMAND_FORMATTER, Message, MessageFormatter
from lesionfield.longitudinal.changes import TOTALS, compute_change, compute_total_change
from lesionfield.longitudinal.percist import assess_percist
from lesionfield.longitudinal.survey import list_proposed_foci
from lesionfield.measurement.lesion import compute_result_totals
from lesionfield.model.course import SINGLE_SCAN_OPTIONS, Course, Focus, Status, Visit
from lesionfield.model.quantities import QUANTITIES, TOTAL_BOUNDS

_LEADING_COLUMNS = ("lesion", "visit", "day", "status")
_TRAILING_COLUMNS = (
    "exceeds_qiba",
    "qiba",
    "percist",
    "percist_sul_peak_change_percent",
    "percist_note",
    "note",
    "flags",
)


def course_rows(course: Course) -> list[dict[str, Any]]:
    """Return the rows of `course.csv` for `course`, by lesion. All have the same keys; None means absent."""
    verdicts = {
        visit: _build_total_cells(course, visit) | _build_percist_cells(course, visit)
        for visit in course.visits
    }
    rows = [
        _build_lesion_row(course, visit, name) | verdicts[visit]
        for name in course.names
        for visit in course.visits
        if visit.lesion(name) or name in visit.tracks
    ]
    rows += [
        _build_proposal_row(visit, number, focus) | verdicts[visit]
        for visit in course.visits
        for number, focus in enumerate(list_proposed_foci(course, visit), 1)
    ]
    used_columns = dict.fromkeys(key for row in rows for key in row)
    columns = [
        *_LEADING_COLUMNS,
        *(key for key in used_columns if key not in _LEADING_COLUMNS + _TRAILING_COLUMNS),
        *(key for key in _TRAILING_COLUMNS if key in used_columns),
    ]
    return [{key: row.get(key) for key in columns} for row in rows]


def _build_lesion_row(course: Course, visit: Visit, name: str) -> dict[str, Any]:
    lesion, track, visit_change = (
        visit.lesion(name),
        visit.tracks.get(name),
        compute_change(course, visit, name),
    )
    row: dict[str, Any] = {"lesion": name, "visit": visit.name, "day": visit.day}
    row["status"] = str(visit.status(name))
    row |= lesion.measurements.as_dict() if lesion else {}
    row |= {QUANTITIES[key].change: round(value, 2) for key, value in visit_change.percent.items()}
    row |= {QUANTITIES[key].change: round(value, 4) for key, value in visit_change.difference.items()}
    if visit_change.volume_interval:
        low, high = (round(value, 2) for value in visit_change.volume_interval)
        row |= {"volume_change_low_percent": low, "volume_change_high_percent": high}
    if site_suv_peak := visit_change.site_suv_peak:
        lean_factor = visit.result.scan.uptake.lean_factor
        row |= {"site_suv_peak": site_suv_peak, "site_sul_peak": lean_factor and lean_factor * site_suv_peak}
    if visit_change.adc:
        row["shared_b_values"] = " ".join(f"{b:g}" for b in visit_change.adc[1].b_values)
        row["shared_adc_before_mm2_s"], row["shared_adc_mm2_s"] = (fit.adc_mm2_s for fit in visit_change.adc)
    return row | {
        "exceeds_qiba": {True: "yes", False: "no", None: None}[visit_change.exceeds_qiba],
        "qiba": _join_sentences([visit_change.verdict]),
        "note": _join_sentences([track.note if track else "", *visit_change.notes]),
        "flags": _join_sentences(lesion.flags if lesion else ()),
    }


def _build_proposal_row(visit: Visit, number: int, focus: Focus) -> dict[str, Any]:
    """Build the row for `focus`, which has no outline. Its threshold-dependent volume goes in the note."""
    row = {
        "lesion": f"proposed {number}",
        "visit": visit.name,
        "day": visit.day,
        "status": str(Status.PROPOSED),
    }
    return row | {"suv_max": focus.suv_max, "suv_peak": focus.suv_peak, "note": format_proposal_note(focus)}


def format_dismissal_note(focus: Focus) -> str:
    """Describe the uptake `focus`, which the user dismissed or which counts as marrow."""
    uptake = f"Uptake of about {focus.volume_ml:.0f} mL at {focus.position}, with SUVmax {focus.suv_max:.1f}"
    return f"{uptake}, {'is part of a diffuse rise in the marrow' if focus.is_marrow else 'was dismissed'}."


def format_proposal_note(focus: Focus) -> str:
    """Describe the new uptake `focus` for the user."""
    return (
        f"New uptake of about {focus.volume_ml:.0f} mL at {focus.position}, with SUVmax {focus.suv_max:.1f}. "
        "If it is a lesion, outline it."
    )


def _build_total_cells(course: Course, visit: Visit) -> dict[str, Any]:
    totals, visit_change = compute_total_change(course, visit)
    cells: dict[str, Any] = {
        f"{TOTALS[key]}_{key.rpartition('_')[2]}": value for key, value in totals.items()
    }
    cells |= {f"{TOTALS[key]}_change_percent": round(value, 2) for key, value in visit_change.percent.items()}
    bounds = compute_result_totals(visit.result) if visit.result.undecided else {}
    cells |= {f"total_{key}": bounds[key] for key in TOTAL_BOUNDS["volume_ml"] if key in bounds}
    return cells | ({"total_note": _join_sentences([visit_change.verdict])} if cells else {})


def _join_sentences(sentences: Iterable[str]) -> str | None:
    return " ".join(format_for_file(sentence) for sentence in sentences if sentence) or None


def _format_option(name: str, value: str) -> str:
    remark = " (to segment or find, whose result is then the visit)"
    return f"{COMMAND_FORMATTER.format_option(name, value)}{remark * (name in SINGLE_SCAN_OPTIONS)}"


def format_for_file(text: str) -> str:
    """Format `text`, a note or verdict, with the command-line option names that files use."""
    return text.format_for(MessageFormatter(_format_option)) if isinstance(text, Message) else text


def _build_percist_cells(course: Course, visit: Visit) -> dict[str, Any]:
    if (verdict := assess_percist(course, visit)) is None:
        return {}
    change_percent = verdict.change_percent
    return {
        "percist": verdict.category and verdict.category.value,
        "percist_sul_peak_change_percent": None if change_percent is None else round(change_percent, 2),
        "percist_note": _join_sentences([verdict.note]),
    }
