"""The Spatial Registration (DICOM PS3.3 A.39.1 and C.20.2)."""

from datetime import datetime

import numpy as np
from pydicom import Dataset, FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, SpatialRegistrationStorage

from lesionfield.export.dicom.export import Export
from lesionfield.export.dicom.source import ReferencedSeries, build_image_references
from lesionfield.export.dicom.values import build_code_sequence, build_item, format_decimals, format_text

_IDENTITY_CODE = ("125021", "DCM", "Frame of Reference Identity")
_CONTENT_BASED_CODE = ("125024", "DCM", "Image Content-based Alignment")


def build_spatial_registration(
    export: Export, moving: ReferencedSeries | str, transform: np.ndarray, name: str
) -> Dataset:
    """Build a rigid REG dataset that maps `moving` to the frame of reference of `export`.

    Args:
        export: Provides the fixed image.
        moving: The moving image or, if it is not DICOM, a placeholder Frame of Reference UID.
        transform: A 4×4 matrix that acts on (x, y, z, 1).
        name: The structure around which `transform` is valid.
    """
    fixed, now = export.source, datetime.now()
    dataset = build_item(
        SOPClassUID=SpatialRegistrationStorage,
        SOPInstanceUID=export.derive_uid("reg", name),
        SeriesInstanceUID=export.derive_uid("reg series", name),
        Modality="REG",
        Laterality="",
        FrameOfReferenceUID=fixed.series.frame_of_reference_uid,
        PositionReferenceIndicator=format_text(fixed.header.get("PositionReferenceIndicator")),
        ContentDate=f"{now:%Y%m%d}",
        ContentTime=f"{now:%H%M%S}",
        ContentLabel="RIGID",
        ContentDescription=format_text(f"Rigid, around {name}"),
        ContentCreatorName="",
        RegistrationSequence=[
            _build_registration_item(fixed, np.eye(4), _IDENTITY_CODE),
            _build_registration_item(moving, transform, _CONTENT_BASED_CODE),
        ],
        ReferencedSeriesSequence=fixed.build_instance_references(fixed.series.frames),
    )
    if isinstance(moving, ReferencedSeries):
        study, series = moving.header.StudyInstanceUID, moving.build_instance_references(moving.series.frames)
        if study == fixed.header.StudyInstanceUID:
            dataset.ReferencedSeriesSequence += series
        else:
            other_study = build_item(StudyInstanceUID=study, ReferencedSeriesSequence=series)
            dataset.StudiesContainingOtherReferencedInstancesSequence = [other_study]
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    return dataset


def _build_registration_item(
    image: ReferencedSeries | str, transform: np.ndarray, method: tuple[str, str, str]
) -> Dataset:
    """Build the item for `image`. `transform` maps it to the registered frame and is stored row-major."""
    matrix = build_item(
        FrameOfReferenceTransformationMatrixType="RIGID",
        FrameOfReferenceTransformationMatrix=format_decimals(transform),
    )
    return build_item(
        FrameOfReferenceUID=image if isinstance(image, str) else image.series.frame_of_reference_uid,
        ReferencedImageSequence=None
        if isinstance(image, str)
        else build_image_references(image.series.frames),
        MatrixRegistrationSequence=[
            build_item(RegistrationTypeCodeSequence=build_code_sequence(*method), MatrixSequence=[matrix])
        ],
    )
