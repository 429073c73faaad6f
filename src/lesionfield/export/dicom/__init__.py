"""The DICOM exports: an RT Structure Set, a Segmentation and a measurement report."""

import warnings
from collections.abc import Mapping
from pathlib import Path

from lesionfield.model import Result


def write_dicom_exports(result: Result, paths: Mapping[str, Path]) -> None:
    """Write all lesions of `result` to `paths`, which are keyed by kind. "sr" requires "seg"."""
    from lesionfield.export.dicom.export import Export

    datasets = {}
    # pydicom warns about invalid source values, including invalid IDs that must be preserved.
    with warnings.catch_warnings(action="ignore"):
        export = Export.from_result(result)
        if "rtstruct" in paths:
            from lesionfield.export.dicom.rtstruct import build_structure_set

            datasets["rtstruct"] = build_structure_set(export)
        if "seg" in paths:
            from lesionfield.export.dicom.seg import build_segmentation

            datasets["seg"] = build_segmentation(export)
        if "sr" in paths:
            from lesionfield.export.dicom.sr import build_measurement_report

            datasets["sr"] = build_measurement_report(export, datasets["seg"])
        for kind, dataset in datasets.items():
            export.save(dataset, paths[kind])
