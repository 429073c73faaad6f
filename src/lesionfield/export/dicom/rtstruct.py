"""The RT Structure Set (DICOM PS3.3 A.19): a new one, or a copy of the user's with structures added."""

import itertools
from datetime import datetime
from pathlib import Path

import numpy as np
from pydicom import DataElement, Dataset, FileMetaDataset
from pydicom.uid import ImplicitVRLittleEndian, RTStructureSetStorage
from pydicom.valuerep import CUSTOMIZABLE_CHARSET_VR

from lesionfield.export.dicom.contours import extract_contours
from lesionfield.export.dicom.export import MANUFACTURER, NOTICE, Export, format_flags
from lesionfield.export.dicom.source import ReferencedSeries, build_image_references
from lesionfield.export.dicom.values import build_code_sequence, build_item, format_text
from lesionfield.model import Frame
from lesionfield.model.roi import TARGET_CODES, Roi

_DETACHED_STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"  # retired, but planning systems expect it
_CONTOUR_DATA_TAG = 0x30060050
_INSTANCE_SPECIFIC_KEYWORDS = (
    *("ReviewDate", "ReviewTime", "ReviewerName", "InstanceCreatorUID", "DeviceSerialNumber"),
    *("DigitalSignaturesSequence", "MACParametersSequence"),
)
_WORD_BYTES = {"OW": 2, "OF": 4, "OL": 4, "OD": 8, "OV": 8}
_ROI_SEQUENCES = ("StructureSetROISequence", "ROIContourSequence", "RTROIObservationsSequence")


def build_structure_set(export: Export) -> Dataset:
    """Build a new, unapproved structure set from `export`."""
    dataset = build_item(
        StructureSetLabel=MANUFACTURER,
        StructureSetName=f"{MANUFACTURER} outlines",
        StructureSetDescription=NOTICE,
    )
    return _append_rois(dataset, export)


def save_extended_structure_set(original: Dataset, export: Export, path: Path) -> Path:
    """Write an unapproved copy of `original` to `path`, with the structures of `export` appended."""
    for roi in original.get("ROIContourSequence", ()):
        for contour in roi.get("ContourSequence", ()):
            if (points := contour.get_item(_CONTOUR_DATA_TAG)) is not None:
                contour.add(_build_contour_data(points.value or b""))  # byte for byte
    original.decode()
    if original.original_encoding[1] is False:
        _convert_to_little_endian(original)
    texts = [str(element.value) for element in original.iterall() if element.VR in CUSTOMIZABLE_CHARSET_VR]
    for keyword in _INSTANCE_SPECIFIC_KEYWORDS:
        original.pop(keyword, None)
    if uid := original.get("SOPInstanceUID"):
        predecessor = build_item(ReferencedSOPClassUID=RTStructureSetStorage, ReferencedSOPInstanceUID=uid)
        original.PredecessorStructureSetSequence = [predecessor]
    original.StructureSetLabel = original.get("StructureSetLabel") or MANUFACTURER
    return export.save(_append_rois(original, export), path, texts)


def _convert_to_little_endian(dataset: Dataset) -> None:
    """Swap the bytes of the binary values of the big-endian `dataset`, which pydicom leaves to its caller."""
    for element in dataset.iterall():
        if element.value and (size := _WORD_BYTES.get(element.VR)):
            element.value = np.frombuffer(element.value, f"u{size}").byteswap().tobytes()
    dataset.set_original_encoding(None, None)


def _append_rois(dataset: Dataset, export: Export) -> Dataset:
    source, now = export.source, datetime.now()
    dataset.update(
        build_item(
            SOPClassUID=RTStructureSetStorage,
            SOPInstanceUID=export.derive_uid("rtstruct"),
            SeriesInstanceUID=export.derive_uid("rtstruct series"),
            Modality="RTSTRUCT",
            OperatorsName="",
            FrameOfReferenceUID=source.series.frame_of_reference_uid,
            PositionReferenceIndicator=format_text(source.header.get("PositionReferenceIndicator")),
            StructureSetDate=f"{now:%Y%m%d}",
            StructureSetTime=f"{now:%H%M%S}",
            ApprovalStatus="UNAPPROVED",
        )
    )
    _add_image_references(dataset, source)
    sequences = [_get_or_create_sequence(dataset, keyword) for keyword in _ROI_SEQUENCES]
    keywords = ("ROINumber", "ReferencedROINumber", "ObservationNumber")
    used_numbers = [
        int(entry.get(keyword) or 0) for items in sequences for entry in items for keyword in keywords
    ]
    numbers = [lesion.number for lesion in export.lesions] or itertools.count(max([0, *used_numbers]) + 1)
    for number, roi in zip(numbers, export.rois, strict=False):
        for sequence, roi_item in zip(sequences, _build_roi_items(number, roi, source), strict=True):
            sequence.append(roi_item)
    dataset.file_meta = FileMetaDataset()
    # Explicit VR would limit a contour to 64 kB.
    dataset.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
    return dataset


def _get_or_create_sequence(dataset: Dataset, keyword: str) -> list[Dataset]:
    return dataset.setdefault(keyword, []).value


def _get_or_create_item(dataset: Dataset, sequence: str, keyword: str, uid: str) -> Dataset:
    """Return the item of `sequence` in `dataset` whose `keyword` equals `uid`, appending it if absent."""
    items = _get_or_create_sequence(dataset, sequence)
    if not any(entry.get(keyword) == uid for entry in items):
        items.append(build_item(**{keyword: uid}))
    return next(entry for entry in items if entry.get(keyword) == uid)


def _add_image_references(dataset: Dataset, source: ReferencedSeries) -> None:
    """Reference every slice of `source` in `dataset`: planning systems build the image set from the list."""
    frame_uid, study_uid = source.series.frame_of_reference_uid, source.header.StudyInstanceUID
    frame = _get_or_create_item(
        dataset, "ReferencedFrameOfReferenceSequence", "FrameOfReferenceUID", frame_uid
    )
    study = _get_or_create_item(frame, "RTReferencedStudySequence", "ReferencedSOPInstanceUID", study_uid)
    study.ReferencedSOPClassUID = study.get("ReferencedSOPClassUID") or _DETACHED_STUDY_CLASS
    for uid, frames in source.group_by_series(source.series.frames).items():
        series = _get_or_create_item(study, "RTReferencedSeriesSequence", "SeriesInstanceUID", uid)
        images = _get_or_create_sequence(series, "ContourImageSequence")
        referenced_uids = {image.get("ReferencedSOPInstanceUID") for image in images}
        images.extend(
            build_image_references(frame for frame in frames if frame.sop_instance_uid not in referenced_uids)
        )


def _build_roi_items(number: int, roi: Roi, source: ReferencedSeries) -> tuple[Dataset, Dataset, Dataset]:
    """Build the item of `roi` for each of `_ROI_SEQUENCES`, with ROI `number`, on `source`."""
    definition = build_item(
        ROINumber=number,
        ReferencedFrameOfReferenceUID=source.series.frame_of_reference_uid,
        ROIName=roi.name,
        ROIDescription=format_flags(roi.flags) or None,
        ROIVolume=f"{roi.volume_ml:.6g}",
        ROIGenerationAlgorithm="SEMIAUTOMATIC",
        ROIGenerationDescription=format_text(f"{MANUFACTURER} {roi.derivation}"),
    )
    roi_contour = build_item(
        ReferencedROINumber=number,
        ROIDisplayColor=list(roi.colour),
        ContourSequence=[
            _build_contour(contour_number, source, *polygon)
            for contour_number, polygon in enumerate(extract_contours(roi, source), 1)
        ],
    )
    observation = build_item(
        ObservationNumber=number,
        ReferencedROINumber=number,
        RTROIInterpretedType=roi.kind,
        RTROIIdentificationCodeSequence=build_code_sequence(*TARGET_CODES[roi.kind], roi.kind)
        if roi.kind
        else None,
        ROIInterpreter="",
    )
    return definition, roi_contour, observation


def _build_contour(number: int, source: ReferencedSeries, frame: Frame, points: np.ndarray) -> Dataset:
    contour = build_item(
        ContourNumber=number,
        ContourImageSequence=None if source.is_mosaic else build_image_references([frame]),
        ContourGeometricType="CLOSED_PLANAR",
        NumberOfContourPoints=len(points),
    )
    contour.add(_build_contour_data((b"%.4f\\" * points.size % tuple(points.ravel().tolist()))[:-1]))
    return contour


def _build_contour_data(decimals: bytes) -> DataElement:
    """Wrap `decimals` as raw bytes, avoiding one pydicom object per number. Implicit VR omits the "OB"."""
    return DataElement(_CONTOUR_DATA_TAG, "OB", decimals + b" " * (len(decimals) % 2))
