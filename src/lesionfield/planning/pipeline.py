"""The pipeline of `structures`: read the planning image, propagate the lesions, and derive the targets."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from pydicom import Dataset

from lesionfield.errors import Message, Refusal
from lesionfield.export.dicom.export import Export, build_lesion_rois
from lesionfield.export.dicom.source import ReferencedSeries
from lesionfield.export.dicom.values import make_unique_names
from lesionfield.io.labels.dicom import read_structure_set
from lesionfield.io.labels.rtstruct import get_referenced_series
from lesionfield.io.labels.selection import list_lesion_structures, select_structures
from lesionfield.io.planning_ct import PlanningScan, read_planning_ct
from lesionfield.model import Modality, Result, Scan, Volume
from lesionfield.model.admission import Difference, Operand, allow_all_but, check_admission
from lesionfield.model.lesion import SPHERE
from lesionfield.model.roi import Roi, compute_roi_digest
from lesionfield.model.scan import Study
from lesionfield.planning.margins import Margin, build_itv, build_margin_rois
from lesionfield.planning.propagation import propagate_lesions, require_slices
from lesionfield.version import __version__

_STRUCTURE_ID_LENGTH = 16  # some planning systems truncate names to this
_ALLOWED = allow_all_but(Difference.REJECTED, Difference.PATIENT)  # registration bridges the others
_RENAMED_TEMPLATE = '"{old}" is called "{new}" in the structure set.'
_TRAVEL_TEMPLATE = (
    '"{name}" moves {mm[0]:.1f} mm left-right, {mm[1]:.1f} front-back and {mm[2]:.1f} head-foot.'
)
_SHARED_FRAME_TEMPLATE = (
    "Both scans have one frame of reference, which a Spatial Registration cannot map to itself, so there is "
    "no reg.dcm. Registration moved the lesions by up to {shift_mm:.1f} mm: see structures.json."
)
_TWO_SERIES_TEXT = (
    "The structure set was drawn on another series of this frame of reference. The copy references both."
)


@dataclass(frozen=True, eq=False)
class Plan:
    """Structures on a planning image, ready to be written.

    Attributes:
        scan: The scan on which the lesions were outlined.
        image: The planning image.
        modality: The modality of `image`.
        rois: The lesions, then any ITV, then the margins, with unique names.
        source: The DICOM series of `image`, or None if it is an image file.
        structure_set: The user's RTSTRUCT to extend, if any.
        notes: Warnings and remarks for the user.
    """

    scan: Scan
    image: Volume
    modality: Modality
    rois: tuple[Roi, ...]
    source: ReferencedSeries | None
    structure_set: Dataset | None
    notes: tuple[Message, ...] = ()

    @cached_property
    def export(self) -> Export | None:
        """The structures prepared for DICOM, or None if the planning image is an image file."""
        original = Path(self.structure_set.filename).read_bytes() if self.structure_set else b""
        metadata = hashlib.sha256(original).hexdigest() if original else None
        return Export.from_rois(self.source, self.rois, metadata) if self.source else None

    @property
    def digest(self) -> str:
        """A hash of the content of the output files."""
        if self.export:
            return self.export.digest
        return compute_roi_digest(self.rois, (__version__, self.image.grid))

    @property
    def moving_image(self) -> Volume:
        """The image of `scan` that was registered to the planning image."""
        return self.scan.ct or self.scan.primary_image()

    @property
    def transforms(self) -> dict[str, np.ndarray]:
        """The rigid transform of each lesion by name. Empty if no lesion moved."""
        transforms = {roi.name: roi.motion for roi in self.rois if roi.motion is not None}
        return {} if all(np.array_equal(matrix, np.eye(4)) for matrix in transforms.values()) else transforms

    @property
    def shares_frame(self) -> bool:
        """Whether the moving image and the planning image have the same Frame of Reference UID."""
        moving, fixed = self.moving_image.series, self.image.series
        return bool(moving and fixed and moving.frame_of_reference_uid == fixed.frame_of_reference_uid)


def build_plan(
    result: Result,
    margins: Sequence[Margin],
    *,
    onto: str | os.PathLike[str] | None = None,
    add_to: str | os.PathLike[str] | None = None,
    roi: str | None = None,
    series: str | None = None,
    phases: str | None = None,
) -> Plan:
    """Propagate the lesions of `result` and apply `margins`. The options are those of `structures`."""
    check_admission(operand := Operand.from_result("the result", result))
    scan, lesions = result.scan, _select_lesions(result, roi)
    structure_set = None if add_to is None else read_structure_set(add_to)
    if onto is not None:
        preferred_uids = get_referenced_series(structure_set) if structure_set else ()
        planning = read_planning_ct(onto, series, phases, preferred_uids)
        check_admission(operand, Operand.from_scan("the planning CT", planning.scan), allow=_ALLOWED)
        notes = list(planning.scan.flags)
    elif series or phases:
        raise Refusal("needs-onto", "<series> and <phases> select from a planning CT. Give it with <onto>.")
    else:
        planning, notes = PlanningScan(scan), []
    modality = Modality.CT if planning.scan.ct and planning.scan.ct.series else planning.scan.mask_modality
    image = planning.scan.image(modality, result.found[0].request.prompt.b)
    source = ReferencedSeries.from_image(image, modality.name) if image.series else None
    if structure_set:
        notes += _check_structure_set(structure_set, source)
    if modality is not Modality.CT and any(margin.skin_depth_mm is not None for margin in margins):
        raise Refusal(
            "skin-needs-ct",
            "The skin is found on a CT, but the structures lie on the {image}. Give a CT with <onto>.",
            image=modality.name,
        )

    rois, phase_masks = propagate_lesions(scan, lesions, image, planning)
    masks = [*(lesion.mask for lesion in rois), *phase_masks]
    if phase_masks:
        rois.append(replace(build_itv(masks, image.grid, len(planning.phases)), flags=planning.phase_flags))
    rois += build_margin_rois(masks, image, margins)
    for structure in rois:
        require_slices(structure, image)

    renamed_rois = _make_names_unique(rois, structure_set)
    for old, new in zip(rois, renamed_rois, strict=True):
        if old.name != new.name:
            notes.append(Message("renamed", _RENAMED_TEMPLATE, old=old.name, new=new.name))
        if new.travel_mm:
            notes.append(Message("travel", _TRAVEL_TEMPLATE, name=new.name, mm=new.travel_mm))
    plan = Plan(scan, image, modality, renamed_rois, source, structure_set)
    if plan.transforms and plan.shares_frame:
        shifts = [new.centre_mm - old.centre_mm for old, new in zip(lesions, rois, strict=False)]
        shift_mm = float(np.linalg.norm(shifts, axis=1).max())
        notes.append(Message("shared-frame", _SHARED_FRAME_TEMPLATE, shift_mm=shift_mm))
    return replace(plan, notes=tuple(notes))


def _select_lesions(result: Result, roi: str | None) -> list[Roi]:
    if not result.found:
        raise Refusal("nothing-to-export", "The result has no lesion to export. Outline one first.")
    rois = {lesion_roi.name: lesion_roi for lesion_roi in build_lesion_rois(result)}
    # A sphere beside an outline may mark normal tissue, so it is a target only if `roi` selects it.
    outlines = {lesion.name for lesion in result.found if lesion.request.method != SPHERE}
    selected = select_structures(list_lesion_structures(result), roi or "all")
    if outlines and not roi:
        selected = [structure for structure in selected if structure.name in outlines]
    return [rois[structure.name] for structure in selected]


def _make_names_unique(rois: Sequence[Roi], structure_set: Dataset | None) -> tuple[Roi, ...]:
    """Rename the `rois` that a planning system would confuse with each other or with `structure_set`'s."""
    items = structure_set.StructureSetROISequence if structure_set else ()
    reserved_names = [str(item.get("ROIName", "")) for item in items]
    names = make_unique_names((roi.name for roi in rois), reserved_names, _STRUCTURE_ID_LENGTH)
    return tuple(replace(roi, name=name) for roi, name in zip(rois, names, strict=True))


def _check_structure_set(structure_set: Dataset, source: ReferencedSeries | None) -> list[Message]:
    """Validate the patient and frame of `structure_set` against `source`. Return a note if series differ."""
    if source is None:
        raise Refusal(
            "export-needs-dicom",
            "A structure set references DICOM images, but the planning image is an image file. "
            "Give its DICOM directory with <onto>. Or omit <add_to> to get masks.",
        )
    frames = structure_set.get("ReferencedFrameOfReferenceSequence", ())
    frame_uids = {item.get("ReferencedFrameOfReferenceUID") for item in structure_set.StructureSetROISequence}
    frame_uids |= {item.get("FrameOfReferenceUID") for item in frames}
    check_admission(
        Operand(
            "the planning CT",
            study=Study(source.header.get("PatientID")),
            frames=frozenset([source.series.frame_of_reference_uid]),
        ),
        Operand(
            "the structure set",
            study=Study(structure_set.get("PatientID")),
            frames=frozenset(map(str, frame_uids)),
        ),
    )
    uids = get_referenced_series(structure_set)
    return [Message("two-series", _TWO_SERIES_TEXT)] if uids and source.series.uid not in uids else []
