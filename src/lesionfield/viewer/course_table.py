"""Serialises a course's changes and response categories for the page: `Course` in types.ts."""

from collections.abc import Mapping
from functools import lru_cache

from lesionfield.longitudinal.changes import Change, compute_change, compute_total_change
from lesionfield.longitudinal.percist import assess_percist
from lesionfield.longitudinal.survey import list_unresolved_foci
from lesionfield.model.course import Course, Visit
from lesionfield.model.quantities import QUANTITIES, collect_notes, select_longitudinal_quantities
from lesionfield.segmentation.registry import is_learned
from lesionfield.viewer.formatting import Data, format_for_page, serialise_number

COURSE_FILES = {"course.html": ("Course report", "report.html"), "course.csv": ("Course table", "course.csv")}
"""By the name of the download: its label, and its file in the course's directory."""

_ADC = QUANTITIES["adc_mean_mm2_s"]


@lru_cache(maxsize=1)
def serialise_course(course: Course) -> Data:
    """Serialise each lesion of `course` at each visit, the totals of a `find` baseline, and PERCIST."""
    return {
        "lesions": [
            {
                "name": name,
                "since": course.visits.index(course.first_seen(name)[0]),
                "visits": _build_lesion_cells(course, name),
            }
            for name in course.names
        ],
        "totals": [_build_cell(*compute_total_change(course, visit)) for visit in course.visits]
        if course.visits[0].result.search
        else None,
        "notes": collect_notes(
            row
            for visit in course.visits
            for lesion in visit.result.found
            if is_learned(lesion.request.method)
            for row in select_longitudinal_quantities(lesion.measurements.as_dict()).values()
        ),
        "percist": [_serialise_percist(course, visit) for visit in course.visits],
        "downloads": [{"name": name, "label": label} for name, (label, _) in COURSE_FILES.items()],
    }


def _serialise_percist(course: Course, visit: Visit) -> Data | None:
    """Serialise the PERCIST category of `visit` and its open questions. The baseline has only questions."""
    if not (verdict := assess_percist(course, visit)) and not visit.result.scan.uptake.is_suv:
        return None
    return {
        "verdict": verdict and (verdict.category or "no verdict").capitalize(),
        "note": verdict and format_for_page(verdict.note).removeprefix("No category. "),
        "new_lesions": visit.new_lesions,
        "foci": [
            {"position": focus.peak_mm, "is_new": focus.is_new, "value": f"SUVmax {focus.suv_max:.1f}"}
            for focus in list_unresolved_foci(course, visit)
        ],
    }


def _build_lesion_cells(course: Course, name: str) -> list[Data]:
    """Build the cell of lesion `name` for each visit. ADCs from different b-values get separate rows."""
    cells, b_value_sets = [], set()
    changes = [compute_change(course, visit, name) for visit in course.visits]
    first_index = course.visits.index(course.first_seen(name)[0])
    for visit, visit_change in zip(course.visits, changes, strict=True):
        lesion, track = visit.lesion(name), visit.tracks.get(name)
        cell = _build_cell(lesion.measurements.as_dict() if lesion else {}, visit_change)
        warnings = [*lesion.flags, track.note if track else ""] if lesion else []
        if track and not lesion:
            cell["notes"] = [
                f"{track.status.capitalize()} in this visit. {format_for_page(track.note)}",
                *cell["notes"],
            ]
        texts = (format_for_page(text) for text in warnings if text and text not in visit.result.scan.flags)
        cell["warnings"] = [text for text in dict.fromkeys(texts) if text not in " ".join(cell["notes"])]
        cells.append(cell)
        b_value_sets |= {_format_b_values(visit)} if lesion else set()
    for visit, visit_change, cell in (
        zip(course.visits, changes, cells, strict=True) if len(b_value_sets) > 1 else ()
    ):
        for adc_number in [number for number in cell["numbers"] if number["label"] == _ADC.label]:
            percent, adc_number["change"], adc_number["label"] = (
                adc_number["change"],
                "",
                f"{_ADC.label}, b = {_format_b_values(visit)}",
            )
            if not visit_change.adc:
                continue
            shared = _ADC._replace(
                label=f"{_ADC.label}, b = {', '.join(f'{b:g}' for b in visit_change.adc[1].b_values)}"
            )
            for target, fit, text in zip(
                (cells[first_index], cell), visit_change.adc, ("", percent), strict=True
            ):
                target["numbers"] = [
                    number for number in target["numbers"] if number["label"] != shared.label
                ]
                target["numbers"].append(serialise_number(shared, fit.adc_mm2_s) | {"change": text})
    return cells


def _format_b_values(visit: Visit) -> str:
    return ", ".join(dict.fromkeys(f"{image.b:g}" for image in visit.result.scan.dwi if image.is_fitted))


def _build_cell(measurements: Mapping[str, float], visit_change: Change) -> Data:
    rows = select_longitudinal_quantities(measurements)
    return {
        "numbers": [
            serialise_number(row, measurements[key]) | {"change": visit_change.format_measurement(key)}
            for key, row in rows.items()
        ],
        "notes": [
            *dict.fromkeys(map(format_for_page, filter(None, (visit_change.verdict, *visit_change.notes))))
        ],
        "warnings": [],
    }
