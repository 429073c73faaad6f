"""Description of an input and of the series that `read` would select."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from lesionfield.errors import Refusal
from lesionfield.io import OpenChoice
from lesionfield.io.inputs import build_inputs, validate_inputs
from lesionfield.io.scans import assemble_scan, find_series
from lesionfield.model import Scan, Volume

if TYPE_CHECKING:
    from lesionfield.io.dicom.catalogue import SeriesEntry


def info(*paths: Any, **options: Any) -> dict[str, Any]:
    """Describe an input as plain data, without a patient's name, ID or birth date.

    Args:
        *paths: As for `read`, or one `Inputs`.
        **options: As for `read`.

    Returns:
        `series` lists all DICOM series, and `scan` describes what `read` would give. Where `read` would
        refuse, `scan` is None, `problem` is its message, and `candidates` lists any series to choose from.

    Raises:
        Refusal: There is nothing to list.
    """
    inputs = validate_inputs(build_inputs(paths, options))
    selection = find_series(inputs)
    catalogues = (
        list(dict.fromkeys([selection.main, *selection.image_catalogues.values()])) if selection else []
    )
    entries = [entry for catalogue in catalogues for entry in catalogue.entries]
    description: dict[str, Any] = {"scan": None, "problem": None, "candidates": []}
    try:
        description["scan"] = _describe_scan(assemble_scan(inputs, selection))
    except Refusal as refusal:
        if not entries:
            raise
        description["problem"] = refusal.message
        if isinstance(refusal, OpenChoice):
            description["candidates"] = [asdict(candidate) for candidate in refusal.candidates]
    used = {entry for option in selection.selected.values() for entry in option} if selection else set()
    return {
        "series": [_describe_series(entry, entry in used) for entry in entries],
        "other_files": sum(catalogue.other_files for catalogue in catalogues),
        "damaged_files": sum(len(catalogue.unreadable) for catalogue in catalogues),
        **description,
    }


def _describe_series(entry: SeriesEntry, is_used: bool) -> dict[str, Any]:
    return {
        "series": entry.key,
        "patient": entry.patient_number,
        "study": entry.study_number,
        "modality": entry.header.get_free_text("Modality"),
        "description": entry.description,
        "files": len(entry.files),
        "slices": len(entry.slices),
        "role": entry.modality and entry.modality.key,
        "used": is_used,
        "note": entry.problem or None,
    }


def _describe_scan(scan: Scan) -> dict[str, Any]:
    description: dict[str, Any] = {"kind": scan.kind}
    description |= {modality.key: _describe_image(scan.image(modality)) for modality in scan.modalities}
    if scan.pet:
        description["suv"] = vars(scan.uptake) | {"derivation": list(scan.uptake.derivation)}
    if scan.dwi:
        description["b_values"] = [image.b for image in scan.dwi]
    return description | {"scanner": scan.study.scanner, "flags": list(scan.flags)}


def _describe_image(volume: Volume) -> dict[str, Any]:
    """Describe `volume`, with sizes in column, row, slice order and positions in LPS."""
    grid, corners = volume.grid, volume.grid.corners()
    return {
        "size": list(grid.shape[::-1]),
        "spacing_mm": [round(step, 4) for step in grid.spacing_mm[::-1]],
        "from_mm": corners.min(0).round(1).tolist(),
        "to_mm": corners.max(0).round(1).tolist(),
    }
