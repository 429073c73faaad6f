"""The report of a course: a self-contained page without paths, dates, patient names or IDs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from markupsafe import Markup
from PIL import Image, ImageDraw

from lesionfield.longitudinal.changes import (
    ADC,
    TOTALS,
    Change,
    compute_change,
    compute_total_change,
    get_change_limits,
)
from lesionfield.longitudinal.percist import assess_percist
from lesionfield.longitudinal.survey import FocusState, list_foci, list_proposed_foci
from lesionfield.measurement.lesion import compute_result_totals
from lesionfield.model import Grid, Lesion, Point, Scan, Volume
from lesionfield.model.course import Course, Focus, Visit
from lesionfield.model.palette import GREY, get_css_colour, get_label_colour
from lesionfield.model.quantities import (
    QUANTITIES,
    Quantity,
    collect_notes,
    format_total_ranges,
    select_longitudinal_quantities,
)
from lesionfield.reports.course_table import format_dismissal_note, format_for_file, format_proposal_note
from lesionfield.reports.overlay import (
    ImageLayer,
    build_lesion_layers,
    build_signal_layer,
    render_plane,
    select_planes,
)
from lesionfield.reports.pages import encode_data_url, render_template
from lesionfield.reports.plots import PlotSeries, render_plot
from lesionfield.reports.report import format_settings

_PIXELS = 240
_MAX_LESION_IMAGES = 30  # further lesions appear only in the tables
_MAX_PROPOSAL_IMAGES = 8  # per visit
_FOCUS_WIDTH_MM = 300.0
_Changes = dict[tuple[Visit, str], Change]


def render_course_html(course: Course) -> str:
    """Render the page with the contours, measurements, changes and verdicts of each lesion of `course`."""
    changes = {
        (visit, name): compute_change(course, visit, name) for visit in course.visits for name in course.names
    }
    scans, names = [visit.result.scan for visit in course.visits], course.names
    last_day = course.visits[-1].day
    flags = [
        f"{visit.title}: {format_for_file(flag)}"
        for visit in course.visits
        for flag in visit.result.scan.flags
    ]
    if not all(scan.study.patient for scan in scans):
        flags.append("The files do not identify the patient. Check that all scans are of the same patient.")
    return render_template(
        "course.html",
        title=f"{scans[0].kind} course report",
        subtitle=f"{len(names)} lesion{'s' * (len(names) != 1)} · {len(scans)} visits"
        + (f" over {last_day} days" if last_day and last_day > 1 else ""),
        flags=flags,
        plots=[
            figure for key in ("volume_ml", ADC, "suv_max") if (figure := _plot_changes(course, changes, key))
        ],
        percist=[
            (visit.title, verdict, format_for_file(verdict.note))
            for visit in course.visits
            if (verdict := assess_percist(course, visit))
        ],
        totals=_build_totals_table(course),
        focus_groups={
            "Proposed new lesions": _build_focus_cards(course, list_proposed_foci, format_proposal_note),
            "Uptake that is not counted": _build_focus_cards(
                course, _list_dismissed_foci, format_dismissal_note
            ),
        },
        lesions=[
            _build_lesion_section(course, changes, name, index < _MAX_LESION_IMAGES)
            for index, name in enumerate(names)
        ],
        visits=[_build_visit_row(visit) for visit in course.visits],
    )


def _list_dismissed_foci(course: Course, visit: Visit) -> list[Focus]:
    return list_foci(course, visit, FocusState.DISMISSED) + list_foci(course, visit, FocusState.MARROW)


def _build_focus_cards(
    course: Course, select_foci: Callable[[Course, Visit], list[Focus]], format_note: Callable[[Focus], str]
) -> list[tuple[str, str, str]]:
    """Return the visit's title, the note and the image of each focus that `select_foci` gives in `course`."""
    return [
        (
            visit.title,
            format_note(focus),
            _render_focus_image(visit.result.scan, focus) if index < _MAX_PROPOSAL_IMAGES else "",
        )
        for visit in course.visits
        for index, focus in enumerate(select_foci(course, visit))
    ]


def _build_totals_table(course: Course) -> dict[str, Any] | None:
    """Build the headers and rows of the per-visit totals of `course`, whose baseline comes from `find`."""
    rows = []
    for visit in course.visits:
        values, visit_change = compute_total_change(course, visit)
        texts = format_total_ranges(compute_result_totals(visit.result)) if visit.result.undecided else {}
        texts |= {key: QUANTITIES[key].number(value) for key, value in values.items()}
        cells = [(texts[key], visit_change.format_measurement(key)) for key in TOTALS if key in texts]
        rows += [(visit.title, cells, format_for_file(visit_change.verdict))] * bool(cells)
    return {"heads": [QUANTITIES[key] for key in TOTALS], "rows": rows} if rows else None


def _plot_changes(course: Course, changes: _Changes, key: str) -> Markup | None:
    """Plot the `changes` of quantity `key` over time, with the QIBA limits where they apply."""
    if not any(key in visit_change.percent for visit_change in changes.values()):
        return None
    days = [visit.day for visit in course.visits if visit.day is not None]
    has_dates = len(set(days)) == len(course.visits) and days == sorted(days)
    times = days if has_dates else list(range(len(course.visits)))
    series = []
    if key != "volume_ml" and any(visit_change.exceeds_qiba is not None for visit_change in changes.values()):
        source = "Your coefficient" if key in course.repeatability else "QIBA limits"
        series = [
            PlotSeries([times[0], times[-1]], [limit] * 2, "dashes", "#8b95a3", label=source * (limit > 0))
            for limit in get_change_limits(course, key)
        ]
    for name in course.names[:_MAX_LESION_IMAGES]:
        colour = get_css_colour(course.first_seen(name)[1].number, on_white=True)
        first_visit, _ = course.first_seen(name)
        values = [
            0.0 if visit is first_visit else changes[visit, name].percent.get(key) for visit in course.visits
        ]
        series.append(PlotSeries(times, values, "joined", colour, label=name))
    ticks = {float(time): str(time) for time in times} if len(times) < 9 else None
    return render_plot(
        series,
        "Day" if has_dates else "Visit",
        f"Change in {QUANTITIES[key].label}, %".replace("Vol", "vol"),
        x_ticks=ticks,
    )


def _build_lesion_section(course: Course, changes: _Changes, name: str, has_images: bool) -> dict[str, Any]:
    visits = [visit for visit in course.visits if visit.lesion(name) or name in visit.tracks]
    lesions = [lesion for visit in visits if (lesion := visit.lesion(name))]
    available_keys = {key for lesion in lesions for key in lesion.measurements.as_dict()}
    quantities, detail_quantities = (
        select_longitudinal_quantities(available_keys),
        select_longitudinal_quantities(available_keys, in_detail=True),
    )
    width_mm = max(90.0, 2.2 * max(lesion.measurements.longest_diameter_mm or 0 for lesion in lesions))
    rows, flags = [], []
    for visit in visits:
        lesion, track, visit_change = visit.lesion(name), visit.tracks.get(name), changes[visit, name]
        values = lesion.measurements.as_dict() if lesion else {}
        lesion_flags = [flag for flag in lesion.flags if flag not in lesion.scan.flags] if lesion else []
        flags += [
            f"{visit.title}: {format_for_file(text)}"
            for text in (track and track.note, *visit_change.notes, *lesion_flags)
            if text
        ]
        rows.append(
            {
                "title": visit.title,
                "status": track.status if track else "",
                "cells": _format_cells(quantities, values, visit_change),
                "details": _format_cells(detail_quantities, values, visit_change),
                "verdict": format_for_file(visit_change.verdict),
                "exceeds": visit_change.exceeds_qiba,
                "picture": has_images and _render_lesion_image(visit, lesions[0], width_mm),
            }
        )
    request = lesions[0].request
    settings = format_settings(request)
    method = request.method + f" ({settings})" * bool(settings)
    return {
        "name": name,
        "number": lesions[0].number,
        "heads": quantities.values(),
        "details": detail_quantities.values(),
        "rows": rows,
        "flags": flags,
        "method": method,
        "notes": collect_notes(quantities.values()),
    }


def _format_cells(
    quantities: dict[str, Quantity], values: dict[str, float], visit_change: Change
) -> list[tuple[str, str]]:
    return [
        (quantity.number(values[key]) if key in values else "–", visit_change.format_measurement(key))
        for key, quantity in quantities.items()
    ]


def _render_lesion_image(visit: Visit, first_lesion: Lesion, width_mm: float) -> tuple[str, str] | None:
    """Return the axial image of a lesion (or its empty site) at `visit`, `width_mm` wide, and a caption."""
    scan, lesion, track = (
        visit.result.scan,
        visit.lesion(first_lesion.name),
        visit.tracks.get(first_lesion.name),
    )
    if lesion:
        mask, b = lesion.mask, lesion.request.prompt.b
    elif track and track.site and scan.grid.contains(track.site):
        mask, b = _make_sphere_mask(scan, track.site), None
    else:
        return None
    layers, plane = _build_layers(visit, first_lesion, mask, b), _build_axial_plane(mask, width_mm)
    image = render_plane(
        layers, plane, [(lesion.membership, get_label_colour(lesion.number))] if lesion else []
    )
    if not lesion:
        _draw_dashed_circle(
            image, (first_lesion.measurements.longest_diameter_mm or 0) / 2 / plane.spacing_mm[1], "white"
        )
    return encode_data_url(image), f"b = {scan.b_image(b).b:g}" if scan.dwi else ""


def _render_focus_image(scan: Scan, focus: Focus) -> str:
    """Render the axial PET plane of `scan` through `focus`, wide enough to show its anatomical location."""
    plane = _build_axial_plane(_make_sphere_mask(scan, focus.peak_mm), _FOCUS_WIDTH_MM)
    image = render_plane([ImageLayer(scan.primary_image(), 0.0, focus.suv_max, GREY[::-1])], plane, [])
    _draw_dashed_circle(image, 20 / plane.spacing_mm[1], "red")
    return encode_data_url(image)


def _make_sphere_mask(scan: Scan, centre: Point) -> Volume:
    grid = scan.grid.crop(scan.grid.window_round(centre, 15.0))
    distances_mm = grid.distances_mm(centre)
    return Volume(grid, distances_mm <= max(15.0, distances_mm.min()))


def _build_axial_plane(mask: Volume, width_mm: float) -> Grid:
    axial = select_planes(mask, _PIXELS)["Axial"]
    return Grid.centred(axial.centre, axial.shape, [width_mm / _PIXELS] * 3, axial.axes)


def _draw_dashed_circle(image: Image.Image, radius: float, line_colour: str) -> None:
    box = (_PIXELS / 2 + radius * np.array([-1, -1, 1, 1])).tolist()
    for start in range(0, 360, 30):
        ImageDraw.Draw(image).arc(box, start, start + 15, line_colour)


def _build_layers(visit: Visit, first_lesion: Lesion, mask: Volume, b: float | None) -> list[ImageLayer]:
    """Build the image layers of `visit`. Calibrated images reuse the display windows of `first_lesion`."""
    scan, first_scan, lesion = visit.result.scan, first_lesion.scan, visit.lesion(first_lesion.name)
    has_scale = bool(scan.modality.unit) and scan.uptake.is_suv == first_scan.uptake.is_suv == bool(scan.pet)
    if has_scale and scan.modalities == first_scan.modalities:
        corresponding_images = {
            first_scan.image(modality): scan.image(modality) for modality in scan.modalities
        }
        return [
            replace(layer, image=corresponding_images[layer.image])
            for layer in build_lesion_layers(first_lesion)
        ]
    if lesion:
        return build_lesion_layers(lesion)
    shading = build_signal_layer(scan.primary_image(b), mask)
    return [replace(shading, high=1.8 * shading.high)]


def _build_visit_row(visit: Visit) -> list[str]:
    scan = visit.result.scan
    if scan.dwi:
        images = "DWI, b = " + ", ".join(dict.fromkeys(f"{image.b:g}" for image in scan.dwi))
    else:
        images = scan.kind + (
            "" if scan.uptake.minutes is None else f", {scan.uptake.minutes:.0f} min uptake"
        )
    return [visit.title, images, scan.study.scanner or "unknown", scan.study.protocol or "unknown"]
