"""The files of a plan: a structure set with registrations, or masks; a figure; and the record."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lesionfield.errors import COMMAND_FORMATTER
from lesionfield.export.dicom.export import Export, derive_uid
from lesionfield.export.dicom.reg import build_spatial_registration
from lesionfield.export.dicom.rtstruct import build_structure_set, save_extended_structure_set
from lesionfield.export.dicom.source import ReferencedSeries
from lesionfield.export.dicom.values import make_unique_names
from lesionfield.model import Modality
from lesionfield.model.roi import Roi
from lesionfield.planning.pipeline import Plan
from lesionfield.reports.planning import build_grey_layer, render_structures_png


def write_plan_files(plan: Plan, directory: Path) -> None:
    """Write all files of `plan` except its record to the empty `directory`."""
    if plan.export:
        _write_dicom(plan, plan.export, directory)
    else:
        from lesionfield.io.nifti_writer import write_parts

        for roi, file_name in zip(plan.rois, _name_mask_files(plan.rois), strict=True):
            write_parts(directory / file_name, plan.image.grid, [roi.mask], "u1")
    moving = plan.moving_image
    png = render_structures_png(
        build_grey_layer(plan.image, plan.rois[0].mask, is_ct=plan.modality is Modality.CT),
        [replace(moving, grid=moving.grid.moved(transform)) for transform in plan.transforms.values()],
        plan.rois,
        sum(roi.motion is not None for roi in plan.rois),
        is_ct=plan.scan.ct is not None,
    )
    (directory / "structures.png").write_bytes(png)


def serialise_plan(plan: Plan) -> dict[str, Any]:
    """Return the `structures` and `notes` entries of `structures.json` for `plan`."""
    file_names = ["rtstruct.dcm"] * len(plan.rois) if plan.export else _name_mask_files(plan.rois)
    return {
        "structures": list(map(_serialise_roi, plan.rois, file_names, strict=True)),
        "notes": [note.format_for(COMMAND_FORMATTER) for note in plan.notes],
    }


def _write_dicom(plan: Plan, export: Export, directory: Path) -> None:
    if plan.structure_set is None:
        export.save(build_structure_set(export), directory / "rtstruct.dcm")
    else:
        save_extended_structure_set(plan.structure_set, export, directory / "rtstruct.dcm")
    if plan.shares_frame or not plan.transforms:
        return
    moving = (
        ReferencedSeries.from_image(plan.moving_image, "result's scan")
        if plan.moving_image.series
        else derive_uid("frame", plan.scan.fingerprint)
    )
    for number, (name, transform) in enumerate(plan.transforms.items(), 1):
        file_name = "reg.dcm" if number == 1 else f"reg-{number}.dcm"
        export.save(build_spatial_registration(export, moving, transform, name), directory / file_name)


def _name_mask_files(rois: Sequence[Roi]) -> list[str]:
    """Return a file name for each of `rois` that is valid and unique on every file system."""
    stems = make_unique_names(re.sub(r"[^\w+-]", " ", roi.name) for roi in rois)
    return [f"roi-{re.sub(r'[^\w+-]', '_', stem)}.nii.gz" for stem in stems]


def _serialise_roi(roi: Roi, file_name: str) -> dict[str, Any]:
    return {
        "name": roi.name,
        "file": file_name,
        "type": roi.kind,
        "derivation": roi.derivation,
        "volume_ml": round(roi.volume_ml, 4),
        "centre_mm": roi.centre_mm.round(2).tolist(),
        "flags": [flag.format_for(COMMAND_FORMATTER) for flag in roi.flags],
        "motion": None if roi.motion is None else roi.motion.round(6).tolist(),
        "travel_mm": roi.travel_mm,
    }
