"""Export of a simulated scan as DICOM, with one file per slice."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset

from lesionfield.model import Scan, Volume
from lesionfield.phantoms.pet_ct import HEIGHT_CM, UPTAKE_MINUTES, WEIGHT_KG

_DOSE_BQ, _HALF_LIFE_S = 300e6, 6586.2
_Slice = tuple[Volume, int, np.ndarray]


def write_dicom(scan: Scan, directory: str | Path, *, same_frame: bool = True) -> Path:
    """Write the phantom `scan` into `ct/`, `pet/` or `dwi/` under `directory`, deterministically.

    If `same_frame` is false, the PET gets a separate frame of reference.
    """
    directory = Path(directory)
    if scan.ct:
        header = _build_header(scan, "CT", 2, uid.CTImageStorage, "Chest CT")
        _write_series(directory / "ct", header, _iter_ct_slices(scan.ct, header))
    if scan.pet:
        header = _build_header(scan, "PT", 3, uid.PositronEmissionTomographyImageStorage, "FDG PET AC")
        if not same_frame:
            header.FrameOfReferenceUID = _derive_uid(scan.fingerprint, "the PET's own frame")
        _write_series(
            directory / "pet", header, _iter_pet_slices(scan.pet, header, _get_acquisition_time(scan))
        )
    if scan.dwi:
        header = _build_header(scan, "MR", 4, uid.MRImageStorage, "Liver DWI")
        _write_series(directory / "dwi", header, _iter_dwi_slices(scan, header))
    return directory


def _derive_uid(*sources: object) -> str:
    return uid.generate_uid(entropy_srcs=[str(source) for source in sources])


def _get_acquisition_time(scan: Scan) -> datetime:
    return scan.study.acquired or datetime(2024, 1, 1, 12)


def _build_dataset(**values: Any) -> Dataset:
    dataset = Dataset()
    for keyword, value in values.items():
        setattr(dataset, keyword, value)
    return dataset


def _build_code_sequence(value: str, meaning: str) -> list[Dataset]:
    return [_build_dataset(CodeValue=value, CodingSchemeDesignator="SCT", CodeMeaning=meaning)]


def _format_decimals(values: Any) -> list[str]:
    return [f"{value + 0.0:.9g}" for value in np.ravel(values)]


def _build_header(scan: Scan, modality: str, number: int, sop_class: str, description: str) -> Dataset:
    date, time = f"{_get_acquisition_time(scan):%Y%m%d}", f"{_get_acquisition_time(scan):%H%M%S}"
    header = _build_dataset(
        SOPClassUID=sop_class, Modality=modality, ImageType=["ORIGINAL", "PRIMARY"],
        PatientName=f"Phantom^{scan.study.patient}", PatientID=scan.study.patient,
        PatientBirthDate="19600101", PatientSex="M", PatientWeight=WEIGHT_KG, PatientSize=HEIGHT_CM / 100,
        StudyInstanceUID=_derive_uid(scan.fingerprint, "study"), StudyID="1", AccessionNumber="",
        StudyDescription="Simulated", ReferringPhysicianName="", StudyDate=date, StudyTime=time,
        SeriesInstanceUID=_derive_uid(scan.fingerprint, modality), SeriesNumber=number,
        SeriesDescription=description, SeriesDate=date, SeriesTime=time,
        AcquisitionDate=date, AcquisitionTime=time,
        FrameOfReferenceUID=_derive_uid(scan.fingerprint, "frame"), PositionReferenceIndicator="",
        Manufacturer="lesionfield", ManufacturerModelName="phantom",
        BodyPartExamined="LIVER" if scan.dwi else "CHEST",
        SamplesPerPixel=1, PhotometricInterpretation="MONOCHROME2",
        BitsAllocated=16, BitsStored=16, HighBit=15, PixelRepresentation=1,
    )  # fmt: skip
    header.file_meta = FileMetaDataset()
    header.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return header


def _iter_ct_slices(ct: Volume, header: Dataset) -> Iterator[_Slice]:
    header.update(_build_dataset(
        ImageType=["ORIGINAL", "PRIMARY", "AXIAL"], PatientPosition="HFS", KVP=120, AcquisitionNumber=1,
        RescaleIntercept=-1024, RescaleSlope=1, WindowCenter=40, WindowWidth=400,
    ))  # fmt: skip
    for index, plane in enumerate(ct.array):
        yield ct, index, plane + 1024


def _iter_pet_slices(pet: Volume, header: Dataset, acquired: datetime) -> Iterator[_Slice]:
    injected = acquired - timedelta(minutes=UPTAKE_MINUTES)
    radiopharmaceutical = _build_dataset(
        Radiopharmaceutical="Fluorodeoxyglucose",
        RadionuclideCodeSequence=_build_code_sequence("77004003", "^18^Fluorine"),
        RadiopharmaceuticalStartTime=f"{injected:%H%M%S}",
        RadiopharmaceuticalStartDateTime=f"{injected:%Y%m%d%H%M%S}",
        RadionuclideTotalDose=_DOSE_BQ, RadionuclideHalfLife=_HALF_LIFE_S,
    )  # fmt: skip
    orientation = _build_code_sequence("102538003", "recumbent")
    orientation[0].PatientOrientationModifierCodeSequence = _build_code_sequence("40199007", "supine")
    header.update(_build_dataset(
        Units="BQML", CountsSource="EMISSION", SeriesType=["WHOLE BODY", "IMAGE"], DecayCorrection="START",
        CorrectedImage=["DECY", "ATTN", "SCAT"], ReconstructionMethod="OSEM", CollimatorType="NONE",
        RadiopharmaceuticalInformationSequence=[radiopharmaceutical], NumberOfSlices=pet.grid.shape[0],
        PatientOrientationCodeSequence=orientation,
        PatientGantryRelationshipCodeSequence=_build_code_sequence("102540008", "headfirst"),
        FrameReferenceTime=60000, ActualFrameDuration=120000, DecayFactor=1.00633, RescaleIntercept=0,
    ))  # fmt: skip
    bq_ml_per_suv = _DOSE_BQ * 0.5 ** (60 * UPTAKE_MINUTES / _HALF_LIFE_S) / (1000 * WEIGHT_KG)
    for index, plane in enumerate(pet.array):
        header.RescaleSlope = f"{max(float(plane.max()), 1e-3) * bq_ml_per_suv / 32000:.6g}"
        header.ImageIndex = index + 1
        yield pet, index, np.rint(plane * (bq_ml_per_suv / float(header.RescaleSlope)))


def _iter_dwi_slices(scan: Scan, header: Dataset) -> Iterator[_Slice]:
    header.update(_build_dataset(
        ImageType=["ORIGINAL", "PRIMARY", "DIFFUSION", "TRACEW"], PatientPosition="HFS",
        ScanningSequence="EP", SequenceVariant="NONE", ScanOptions="FS", MRAcquisitionType="2D",
        RepetitionTime=3000, EchoTime=60, EchoTrainLength=72, MagneticFieldStrength=1.5,
    ))  # fmt: skip
    for image in scan.dwi:
        header.DiffusionBValue = image.b
        for index, plane in enumerate(image.volume.array):
            yield image.volume, index, plane


def _write_series(directory: Path, header: Dataset, slices: Iterator[_Slice]) -> None:
    """Write `slices` to `directory`. The iterator updates `header` before it yields each slice."""
    directory.mkdir(parents=True, exist_ok=True)
    for number, (volume, index, pixels) in enumerate(slices, 1):
        grid = volume.grid
        if number == 1:
            header.Rows, header.Columns = pixels.shape
            header.PixelSpacing = _format_decimals(grid.spacing_mm[1:])
            header.SliceThickness = _format_decimals(grid.spacing_mm[0])[0]
            header.ImageOrientationPatient = _format_decimals([grid.axes[2], grid.axes[1]])
        header.InstanceNumber = number
        header.SOPInstanceUID = _derive_uid(header.SeriesInstanceUID, number)
        header.ImagePositionPatient = _format_decimals(grid.to_patient((index, 0, 0)))
        header.PixelData = pixels.astype("<i2").tobytes()
        header.save_as(directory / f"{number:04}.dcm", enforce_file_format=True)
