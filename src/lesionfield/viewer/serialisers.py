"""Serialises the workspace for the page. `web/src/types.ts` declares the same structures."""

import base64
import inspect
import re
from collections.abc import Mapping
from dataclasses import asdict
from functools import cache
from pathlib import Path

import numpy as np

from lesionfield.longitudinal.changes import TOTALS
from lesionfield.longitudinal.survey import get_reference_point
from lesionfield.measurement.lesion import compute_result_totals
from lesionfield.measurement.references import sphere_at
from lesionfield.model import Lesion, Result, Scan, Volume
from lesionfield.model.course import Visit
from lesionfield.model.lesion import NormalUptake, Reason, Review
from lesionfield.model.palette import get_css_colour
from lesionfield.model.prompt import PointEdit
from lesionfield.model.quantities import (
    QUANTITIES,
    DetailLevel,
    Quantity,
    collect_notes,
    format_total_ranges,
    select_quantities,
)
from lesionfield.segmentation.registry import METHODS, get_method, is_learned, supports_scan
from lesionfield.viewer.command import build_equivalent_command
from lesionfield.viewer.comparison import Comparison
from lesionfield.viewer.course_table import serialise_course
from lesionfield.viewer.display import Display, compute_contour_path
from lesionfield.viewer.edits import find_central_point
from lesionfield.viewer.formatting import Data, format_for_page, serialise_number
from lesionfield.viewer.layers import Layer, get_layer_name
from lesionfield.viewer.planning import Planner, StructureSet
from lesionfield.viewer.session import SPHERES, OpenScan, Session, State
from lesionfield.viewer.stores import CourseStore
from lesionfield.viewer.workspace import Question, Workspace

_FILES = {"report.html": "Report", "mask.nii.gz": "Mask", "result.json": "Numbers"}
_DICOM_FILES = {"rtstruct.dcm": "RTSTRUCT", "seg.dcm": "SEG", "sr.dcm": "SR"}
_COMPARISON_COLOURS = ("#ffffff", "#ffd166", "#ff9e9e", "#b9c7ff")
_DISTANCES = {
    "surface_dice": Quantity("Surface Dice", "", 2),
    "hausdorff95_mm": Quantity("HD95", "mm", 1),
    "centre_distance_mm": Quantity("Centres apart", "mm", 1),
}
_REASONS = {Reason.USER: "Set aside by you", Reason.EXCLUDED: "In the organ map"}
_PARTIAL_COVERAGE_MESSAGE = (
    "The CT leaves out {mm:.0f} mm of the PET's length. Lesions are outlined only where both reach."
)


def serialise_screen(workspace: Workspace) -> Data:
    """Serialise the current screen of `workspace`: a question, or the open scans."""
    current_screen = workspace.screen
    common = {
        "choices": [
            {"value": choice.value, "title": choice.title, "detail": choice.detail}
            for choice in current_screen.choices
        ],
        "can_go_back": len(current_screen.answers) > 1,
        "worklist": serialise_worklist(workspace),
    }
    if isinstance(session := current_screen.shows, Question):
        return common | {"kind": "question", "heading": session.heading, "text": session.text}
    state, first_lesion = session.state, session.get_initial_lesion()
    scans = [
        _serialise_scan(scan, visit) | {"id": number}
        for number, (scan, visit) in enumerate(
            zip(session.scans, state.course.visits, strict=True), current_screen.first_id
        )
    ]
    return common | {
        "kind": "scans",
        "scans": scans,
        "snapshot": serialise_snapshot(session, state),
        "active": session.store.initial_visit % len(scans),
        "selected": first_lesion and first_lesion.name,
    }


def serialise_worklist(workspace: Workspace) -> Data | None:
    """Serialise the cases of `workspace`, or return None if no cohort is open."""
    if workspace.worklist is None:
        return None
    return {
        "current": workspace.worklist.current,
        "cases": [
            {
                "name": case.case,
                "flagged": bool(case.flags),
                "failed": case.directory is None,
                "review": case.review,
            }
            for case in workspace.worklist.cases
        ],
    }


def list_downloads(scan: Scan) -> dict[str, str]:
    """Return the labels of the downloadable files by name. DICOM exports need a DICOM `scan`."""
    return _FILES | (_DICOM_FILES if scan.image(scan.mask_modality).series else {})


def serialise_snapshot(session: Session, state: State) -> Data:
    """Serialise the findings of every scan in `state`."""
    return {
        "revision": state.revision,
        "findings": [_serialise_findings(scan, state, n) for n, scan in enumerate(session.scans)],
    }


def serialise_saved_state(session: Session, state: State) -> Data:
    """Serialise a saved `state` with its directories, equivalent commands and course table."""
    directories = [session.store.get_saved_directory(index) for index in range(len(session.scans))]
    return {
        "snapshot": serialise_snapshot(session, state),
        "directories": [directory and str(directory) for directory in directories],
        "commands": [
            build_equivalent_command(visit.result, directory) if directory and visit.result.lesions else None
            for visit, directory in zip(state.course.visits, directories, strict=True)
        ],
        "course": serialise_course(state.course) if isinstance(session.store, CourseStore) else None,
    }


def serialise_contours(
    display: Display, state: State, visit: int, layer: Layer, axis: int, index: int
) -> list[Data]:
    """Return the contours in one plane. In a b-image, each lesion's mask for that image is used."""
    result = state.get_result(visit)
    outlines: list[tuple[Data, Volume | None]] = [
        *(({"lesion": uptake.name}, uptake.outline.membership) for uptake in result.normal_uptake),
        *(({"lesion": lesion.name}, _get_layer_membership(lesion, layer)) for lesion in result.found),
        *(
            ({"comparison": n}, _get_layer_membership(comparison.outline, layer))
            for n, comparison in enumerate(state.comparisons[visit])
        ),
    ]
    return [
        owner | {"path": path}
        for owner, membership in outlines
        if membership and (path := compute_contour_path(membership, display.frame, axis, index))
    ]


def serialise_voxel_values(display: Display, layer: Layer, position: np.ndarray) -> list[Data]:
    """Return the values at `position` of `layer` and of the other layers that are not b-images."""
    layers = [other for other in display.layers.values() if other is layer or other.b_image is None]
    readings = [(other.quantity, other.read_voxel_value(position)) for other in layers]
    return [serialise_number(quantity, value) for quantity, value in readings if value is not None]


def serialise_distances(comparison: Comparison, result: Result) -> list[Data]:
    """Serialise the surface and centre distances of `comparison` from the overlapping lesions of `result`."""
    measurements = comparison.compute_distances(result.found)
    return [
        serialise_number(row, measurements[name])
        for name, row in _DISTANCES.items()
        if measurements.get(name) is not None
    ]


def serialise_plan(planner: Planner, result: Result) -> Data:
    """Serialise the options of `planner`, and its structure set if that was made from `result`."""
    onto, add_to = (path and Path(path).resolve().name for path in (planner.onto, planner.add_to))
    structure_set = planner.find_structures(result)
    return {
        "onto": onto,
        "add_to": add_to,
        "to": planner.to,
        "made": structure_set and _serialise_structures(structure_set),
    }


def serialise_structure_contours(structure_set: StructureSet, axis: int, index: int) -> list[Data]:
    """Return the contours of `structure_set` in one plane of its display."""
    paths = (
        compute_contour_path(roi.membership, structure_set.display.frame, axis, index)
        for roi in structure_set.rois
    )
    return [{"comparison": n, "path": path} for n, path in enumerate(paths) if path]


def _serialise_structures(structure_set: StructureSet) -> Data:
    return {
        "id": structure_set.id,
        "parameters": {"lesions": structure_set.numbers, "margins": structure_set.margins},
        "directory": str(structure_set.directory),
        "display": _serialise_display(structure_set.display, structure_set.result.scan),
        "rois": [
            {
                "name": roi.name,
                "source": roi.kind,
                "colour": "#" + bytes(roi.colour).hex(),
                "centre": roi.centre_mm.tolist(),
                "numbers": _serialise_numbers({"volume_ml": roi.volume_ml}),
                "scores": [],
            }
            for roi in structure_set.rois
        ],
        "notes": list(map(format_for_page, structure_set.notes)),
        "picture": "data:image/png;base64,"
        + base64.b64encode(structure_set.files["structures.png"]).decode(),
        "files": [name for name in structure_set.files if name.endswith((".dcm", ".nii.gz"))],
    }


def _serialise_scan(open_scan: OpenScan, visit: Visit) -> Data:
    scan, display = open_scan.scan, open_scan.display
    return _serialise_display(display, scan) | {
        "fingerprint": scan.fingerprint,
        "title": visit.title or scan.kind,
        "sources": _list_sources(scan),
        "has_projection": display.has_projection,
        "zoom": display.zoom,
        "projection_window": display.projection_window,
        "start": display.start,
        "methods": {name: method.summary for name, method in METHODS.items() if supports_scan(name, scan)},
        "downloads": [{"name": name, "label": label} for name, label in list_downloads(scan).items()],
        "flags": [
            *map(format_for_page, scan.flags),
            *[_PARTIAL_COVERAGE_MESSAGE.format(mm=display.uncovered_mm)] * bool(display.uncovered_mm),
        ],
    }


def _serialise_display(display: Display, scan: Scan) -> Data:
    return {
        "frame": asdict(display.frame),
        "layers": [_serialise_layer(layer, scan) for layer in display.layers.values()],
        "primary": display.primary.name,
        "beneath": display.beneath and display.beneath.name,
    }


def _list_sources(scan: Scan) -> list[str]:
    series = {item.modality: str(item) for item in scan.series_in_use}
    return [
        series.get(modality) or f"{modality.name}: {Path(str(getattr(scan.inputs, modality.key))).name}"
        for modality in scan.modalities
    ]


def _serialise_layer(layer: Layer, scan: Scan) -> Data:
    return {
        "name": layer.name,
        "caption": f"{layer.name} {layer.detail}".strip(),
        "scale": layer.name if layer.calibrated else f"{layer.name} {scan.fingerprint}",
        "unit": layer.quantity.unit,
        "b": layer.b,
        "window": next(iter(layer.presets.values())),
        "presets": layer.presets,
    }


def _serialise_findings(open_scan: OpenScan, state: State, index: int) -> Data:
    result, history = state.get_result(index), state.histories[index]
    comparisons = state.comparisons[index]
    return {
        "lesions": [_serialise_lesion(lesion, open_scan) for lesion in result.lesions],
        "set_aside": result.search and [_serialise_normal_uptake(uptake) for uptake in result.normal_uptake],
        "undecided": [lesion.name for lesion in result.undecided],
        "reviewed": result.review is Review.ACCEPTED,
        "totals": _serialise_totals(result),
        "references": _serialise_references(state.course.visits[index])
        if result.search or len(state.course.visits) > 1
        else [],
        "comparisons": [
            _serialise_comparison(comparison, result, comparisons[:n])
            for n, comparison in enumerate(comparisons)
        ],
        "alignment": str(result.scan.primary_image().grid.origin),
        "can_undo": bool(history.past),
        "can_redo": bool(history.future),
    }


def _serialise_totals(result: Result) -> list[Data]:
    sums = compute_result_totals(result) if result.found else {}
    ranges = [
        serialise_number(QUANTITIES[name], 0) | {"value": text}
        for name, text in format_total_ranges(sums).items()
    ]
    return ranges + _serialise_numbers({name: sums[name] for name in TOTALS if name in sums})


def _serialise_candidate(name: str, number: int, mask: Volume, measurements: Mapping[str, float]) -> Data:
    return {
        "name": name,
        "number": number,
        "centre": find_central_point(mask),
        "diameter_mm": 20 * np.cbrt(measurements.get("volume_ml", 0) * 3 / (4 * np.pi)),
        "numbers": _serialise_numbers(measurements),
    }


def _serialise_lesion(lesion: Lesion, open_scan: OpenScan) -> Data:
    request, prompt, measurements = lesion.request, lesion.request.prompt, lesion.measurements.as_dict()
    points = [
        {
            "kind": "outside" if edit.erase else "inside" if index or request.imported else "click",
            "position": edit.point,
        }
        for index, edit in enumerate(prompt.edits)
        if isinstance(edit, PointEdit)
    ]
    methods = (
        request.method,
        *open_scan.editor.list_previous_methods(lesion),
        *(name for name in METHODS if supports_scan(name, lesion.scan)),
    )
    return _serialise_candidate(lesion.name, lesion.number, lesion.mask, measurements) | {
        "colour": get_css_colour(lesion.number),
        "method": request.method,
        "methods": list(dict.fromkeys(methods)),
        "settings": [
            {"name": name, "value": value, "help": _get_setting_help(request.method).get(name, "")}
            for name, value in request.settings.items()
        ],
        "layer": get_layer_name(lesion.scan, prompt.b),
        "tightness": prompt.tightness,
        "points": points,
        "box": prompt.box,
        "flags": [format_for_page(flag) for flag in lesion.flags if flag not in lesion.scan.flags],
        "notes": collect_notes(select_quantities(measurements, DetailLevel.CARD).values())
        if is_learned(request.method)
        else [],
        "other_reading": prompt.other_reading if is_learned(request.method) and lesion.found else None,
    }


@cache
def _get_setting_help(method: str) -> dict[str, str]:
    """Parse the help text of each setting from the docstrings of the `Settings` of `method` and its bases."""
    texts = (
        inspect.getdoc(settings_class) or ""
        for settings_class in reversed(get_method(method).load().Settings.__mro__)
    )
    entries = (
        entry for text in texts for entry in re.findall(r"^    (\w+): (.+(?:\n {8}.+)*)", text, re.MULTILINE)
    )
    return {name: " ".join(text.replace("`", "").split()) for name, text in entries}


def _serialise_normal_uptake(uptake: NormalUptake) -> Data:
    reason = _REASONS.get(uptake.reason, uptake.reason.capitalize())
    return _serialise_candidate(
        uptake.name, uptake.number, uptake.outline.mask, {"volume_ml": uptake.volume_ml}
    ) | {"reason": reason}


def _serialise_references(visit: Visit) -> list[Data]:
    result = visit.result
    if not (result.scan.pet and result.scan.uptake.is_suv):
        return []
    spheres = {
        name: (centre := get_reference_point(visit, name)) and sphere_at(result.scan, centre, diameter_mm)
        for name, (_, diameter_mm) in SPHERES.items()
    }
    return [
        {
            "name": name,
            "label": SPHERES[name][0],
            "centre": sphere and sphere.centre_mm,
            "diameter_mm": SPHERES[name][1],
            "value": f"SUV {sphere.suv_mean:.2f} ± {sphere.suv_sd:.2f}" if sphere else "not placed",
        }
        for name, sphere in spheres.items()
    ]


def _serialise_comparison(
    comparison: Comparison, result: Result, earlier_comparisons: tuple[Comparison, ...]
) -> Data:
    return {
        "name": comparison.name,
        "source": comparison.source,
        "colour": _COMPARISON_COLOURS[len(earlier_comparisons) % len(_COMPARISON_COLOURS)],
        "centre": find_central_point(comparison.outline.mask),
        "numbers": _serialise_numbers(comparison.outline.measurements.as_dict(), DetailLevel.CAPTION),
        "scores": [
            {"against": name, "dice": f"{dice:.2f}"}
            for name, dice in comparison.compute_dice_scores(result.found, earlier_comparisons)
        ],
    }


def _get_layer_membership(lesion: Lesion, layer: Layer) -> Volume | None:
    if layer.b_image is None or layer.name == get_layer_name(lesion.scan, lesion.request.prompt.b):
        return lesion.membership
    return lesion.masks_by_b.get(layer.b_image.name)


def _serialise_numbers(measurements: Mapping[str, float], rank: DetailLevel = DetailLevel.CARD) -> list[Data]:
    return [
        serialise_number(row, measurements[name])
        for name, row in select_quantities(measurements, rank).items()
    ]
