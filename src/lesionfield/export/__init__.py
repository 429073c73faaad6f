"""Files for other programs: DICOM objects, 3D Slicer's segmentation file and CSV."""

import warnings
from collections.abc import Iterable
from pathlib import Path

from lesionfield.errors import Refusal
from lesionfield.model import Result, Scan
from lesionfield.model.palette import get_label_colour

_SLICER_KIND = "seg.nrrd"
EXPORT_FILES = {
    "rtstruct": "rtstruct.dcm",
    "seg": "seg.dcm",
    "sr": "sr.dcm",
    _SLICER_KIND: "segmentation.seg.nrrd",
}
"""The file name of each kind of export."""


def parse_export_kinds(kinds: Iterable[str]) -> tuple[str, ...]:
    """Parse `kinds`, a sequence or a comma-separated string. Raise `Refusal` for an unknown kind.

    "sr" implies "seg", because an SR references the segments of the SEG.
    """
    names = {kind.strip().lower() for kind in (kinds.split(",") if isinstance(kinds, str) else kinds)} - {""}
    if unknown := sorted(names - set(EXPORT_FILES)):
        raise Refusal(
            "unknown-export",
            'Unknown export kind "{name}". Choose from {known}.',
            name=unknown[0],
            known=", ".join(EXPORT_FILES),
        )
    return tuple(kind for kind in EXPORT_FILES if kind in names or (kind == "seg" and "sr" in names))


def check_exportable(scan: Scan, kinds: Iterable[str]) -> tuple[str, ...]:
    """Return the parsed `kinds`. Raise `Refusal` if a DICOM export cannot reference the images of `scan`."""
    requested_kinds = parse_export_kinds(kinds)
    if set(requested_kinds) - {_SLICER_KIND}:
        from lesionfield.export.dicom.source import ReferencedSeries

        with warnings.catch_warnings(action="ignore"):
            ReferencedSeries.from_scan(scan)
    return requested_kinds


def write_exports(result: Result, kinds: Iterable[str], directory: Path) -> list[Path]:
    """Write the detected lesions of `result` to `directory` in each of `kinds`, and return the paths."""
    paths = {kind: Path(directory) / EXPORT_FILES[kind] for kind in parse_export_kinds(kinds)}
    if dicom_paths := {kind: path for kind, path in paths.items() if kind != _SLICER_KIND}:
        from lesionfield.export.dicom import write_dicom_exports

        write_dicom_exports(result, dicom_paths)
    if _SLICER_KIND in paths:
        _write_slicer_segmentation(result, paths[_SLICER_KIND])
    return list(paths.values())


def _write_slicer_segmentation(result: Result, path: Path) -> None:
    from lesionfield.io.segmentation_nrrd import Segment, write_segmentation_nrrd
    from lesionfield.storage.masks import assign_layers

    segments = [
        Segment(lesion.name, lesion.number, layer - 1, get_label_colour(lesion.number), lesion.mask)
        for lesion, layer in zip(result.found, assign_layers(result.found), strict=True)
    ]
    write_segmentation_nrrd(path, result.scan.grid, segments)
