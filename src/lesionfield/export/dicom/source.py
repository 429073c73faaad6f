"""The DICOM series that exports reference: its slices, patient and study."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from pydicom import Dataset

from lesionfield.errors import Refusal
from lesionfield.export.dicom import values
from lesionfield.export.dicom.values import build_item
from lesionfield.io.slabs import get_acquired_slabs
from lesionfield.model import Frame, Grid, Scan, Series, Volume

_POSITION_TOLERANCE = 0.1  # in voxels
_SEXES = {"M": "M", "MALE": "M", "F": "F", "FEMALE": "F", "O": "O", "OTHER": "O"}
_BLANK_KEYWORDS = ("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID")


@dataclass(frozen=True, eq=False)
class ReferencedSeries:
    """The image on which masks are defined, its series, and the header of its first file."""

    image: Volume
    series: Series
    header: Dataset

    @classmethod
    def from_scan(cls, scan: Scan, b: float | None = None) -> ReferencedSeries:
        """Select the CT, PET or b-image (at `b`) of `scan` on which masks are defined."""
        return cls.from_image(scan.image(scan.mask_modality, b), scan.mask_modality.name)

    @classmethod
    def from_image(cls, image: Volume, name: str) -> ReferencedSeries:
        """Wrap `image`, called `name` in messages. Raise `Refusal` if it lacks DICOM files or UIDs."""
        if image.series is None:
            raise Refusal(
                "export-needs-dicom",
                "DICOM exports must reference DICOM images, and the {image} was not read from DICOM. "
                "Open its DICOM files. Or leave out <export>.",
                image=name,
            )
        series, header = image.series, image.series.frames[0].header()
        uids = {
            "Study Instance UID": header.get("StudyInstanceUID"),
            "Series Instance UID": header.get("SeriesInstanceUID"),
            "Frame of Reference UID": series.frame_of_reference_uid,
            "SOP Class UID": all(frame.sop_class_uid for frame in series.frames),
            "SOP Instance UID": all(frame.sop_instance_uid for frame in series.frames),
        }
        for uid_name, is_present in uids.items():
            if not is_present:
                raise Refusal(
                    "export-needs-uids",
                    "The {image} has no {uid}, so an export cannot reference it. "
                    "Anonymise it with a tool that replaces UIDs rather than removes them.",
                    image=name,
                    uid=uid_name,
                )
        return cls(image, series, header)

    @property
    def grid(self) -> Grid:
        """The grid on which masks are defined."""
        return self.image.grid

    @cached_property
    def identity(self) -> Dataset:
        """The Patient and General Study modules with invalid values repaired. IDs and UIDs are unchanged."""
        return _build_identity(self.header)

    @cached_property
    def slabs(self) -> tuple[np.ndarray, np.ndarray]:
        """The centre and the two faces of each frame, as fractional slice indices of the grid."""
        normal = np.array(self.grid.axes[0])
        positions, faces = get_acquired_slabs(self.image, normal)
        first_position, step = normal @ self.grid.origin, self.grid.spacing_mm[0]
        return (positions - first_position) / step, (faces - first_position) / step

    @property
    def is_mosaic(self) -> bool:
        """Whether the slices are tiles of larger stored images, whose header gives a different plane."""
        return (self.header.get("Rows"), self.header.get("Columns")) != self.series.plane_shape

    def group_by_series(self, frames: Iterable[Frame]) -> dict[str, list[Frame]]:
        """Group `frames` by Series Instance UID, which can differ between stations of a whole-body DWI."""
        grouped: dict[str, list[Frame]] = {}
        for frame in frames:
            grouped.setdefault(frame.series_uid or self.series.uid, []).append(frame)
        return grouped

    def build_instance_references(self, frames: Iterable[Frame]) -> list[Dataset]:
        """Build Referenced Series Sequence items (PS3.3 C.12.2) for the files that contain `frames`."""
        return [
            build_item(
                SeriesInstanceUID=uid,
                ReferencedInstanceSequence=build_image_references(series_frames, whole_files=True),
            )
            for uid, series_frames in self.group_by_series(frames).items()
        ]

    def get_nearest_frame(self, index: int) -> Frame:
        """Return the acquired slice nearest to slice `index` of the grid."""
        return self.series.frames[np.abs(self.slabs[0] - index).argmin()]

    def is_acquired(self, index: int) -> bool:
        """Return whether slice `index` of the grid coincides with a stored image, pixel for pixel."""
        offset = self.grid.to_index(self.get_nearest_frame(index).position) - (index, 0, 0)
        is_aligned = (
            np.abs(offset).max() < _POSITION_TOLERANCE and self.series.plane_shape == self.grid.shape[1:]
        )
        return bool(is_aligned) and not self.is_mosaic

    def get_mask_frames(self, mask: Volume) -> list[Frame]:
        """Return the acquired slices that `mask` intersects."""
        return list(dict.fromkeys(self.get_nearest_frame(index) for index in self.get_mask_slices(mask)))

    def get_mask_slices(self, mask: Volume) -> list[int]:
        """Return the indices of the grid slices that `mask` intersects."""
        first_slice = self.grid.window_of(mask.grid)[0].start
        return (first_slice + np.flatnonzero(mask.array.any(axis=(1, 2)))).tolist()


def build_image_references(frames: Iterable[Frame], *, whole_files: bool = False) -> list[Dataset]:
    """Build one Image SOP Instance Reference item per file of `frames`. `whole_files` omits frame numbers."""
    numbers_by_file: dict[tuple[str, str], set[int]] = {}
    for frame in frames:
        file_frame_numbers = numbers_by_file.setdefault((frame.sop_class_uid, frame.sop_instance_uid), set())
        if frame.number is not None and not whole_files:
            file_frame_numbers.add(frame.number)
    return [
        build_item(
            ReferencedSOPClassUID=sop_class_uid,
            ReferencedSOPInstanceUID=uid,
            ReferencedFrameNumber=sorted(frame_numbers) or None,
        )
        for (sop_class_uid, uid), frame_numbers in numbers_by_file.items()
    ]


def _build_identity(header: Dataset) -> Dataset:
    accession = values.format_text(header.get("AccessionNumber"))
    identity = values.build_item(
        PatientName=values.format_person_name(header.get("PatientName")),
        PatientID=header.get("PatientID") or "",
        IssuerOfPatientID=values.format_text(header.get("IssuerOfPatientID")) or None,
        PatientBirthDate=values.format_date(header.get("PatientBirthDate")),
        PatientSex=_SEXES.get(values.format_text(header.get("PatientSex")).upper(), ""),
        StudyInstanceUID=header.StudyInstanceUID,
        StudyDate=values.format_date(header.get("StudyDate")),
        StudyTime=values.format_time(header.get("StudyTime")),
        StudyID=values.format_text(header.get("StudyID"), 16),
        StudyDescription=values.format_text(header.get("StudyDescription")) or None,
        # A truncated accession number could match another patient's order.
        AccessionNumber=accession if len(accession.encode()) <= 16 else "",
        ReferringPhysicianName=values.format_person_name(header.get("ReferringPhysicianName")),
    )
    if values.format_text(header.get("PatientIdentityRemoved")).upper() == "YES":
        identity.PatientIdentityRemoved = "YES"
        identity.DeidentificationMethod = "As in the referenced images"
    return identity


def build_placeholder_header(
    source: ReferencedSeries, sop_class_uid: str, sop_instance_uid: str, series_uid: str, **attributes: Any
) -> Dataset:
    """Build a header for one file of `source` that contains only the given UIDs and `attributes`.

    highdicom copies from the source headers and fails on anonymised or invalid ones. It receives these
    placeholders instead; `Export.save` inserts the real patient and study.
    """
    return build_item(
        **dict.fromkeys((*_BLANK_KEYWORDS, "StudyDate", "StudyTime"), ""),
        SpecificCharacterSet="ISO_IR 192",
        StudyInstanceUID=source.header.StudyInstanceUID,
        SeriesInstanceUID=series_uid,
        SOPClassUID=sop_class_uid,
        SOPInstanceUID=sop_instance_uid,
        **attributes,
    )
