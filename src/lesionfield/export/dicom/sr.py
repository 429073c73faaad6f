"""The measurement report (DICOM PS3.16 TID 1500)."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from highdicom import sr
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from lesionfield.export.dicom.export import (
    MANUFACTURER,
    Export,
    derive_tracking_uid,
    derive_uid,
    format_flags,
)
from lesionfield.export.dicom.seg import FINDING, FINDING_CATEGORY
from lesionfield.export.dicom.source import build_placeholder_header
from lesionfield.model import Lesion, Modality, quantities
from lesionfield.model.quantities import B_VALUE, METABOLIC_VOLUME, QUANTITIES, DicomCoding
from lesionfield.model.roi import Roi
from lesionfield.version import __version__


def build_measurement_report(export: Export, seg: Dataset) -> Dataset:
    """Build an SR with one measurement group (TID 1411) per lesion of `export`, referencing `seg`."""
    source = export.source
    device = sr.DeviceObserverIdentifyingAttributes(
        uid=derive_uid("device"), name=MANUFACTURER, model_name=MANUFACTURER
    )
    procedures = dict.fromkeys(modality.procedure for modality in export.lesions[0].scan.modalities)
    content = sr.MeasurementReport(
        observation_context=sr.ObservationContext(
            observer_device_context=sr.ObserverContext(codes.DCM.Device, device)
        ),
        procedure_reported=[Code(code, "LN", name) for code, name in procedures],
        imaging_measurements=[
            _build_measurement_group(export, seg, *entry) for entry in export.iter_entries()
        ],
        title=codes.DCM.ImagingMeasurementReport,
    )
    frames = [frame for lesion in export.lesions for frame in source.get_mask_frames(lesion.mask)]
    files = dict.fromkeys(
        (frame.sop_class_uid, frame.sop_instance_uid, uid)
        for uid, series_frames in source.group_by_series(frames).items()
        for frame in series_frames
    )
    return sr.ComprehensiveSR(
        evidence=[*(build_placeholder_header(source, *file) for file in files), seg],
        content=content[0],
        series_instance_uid=export.derive_uid("sr series"),
        series_number=1,
        sop_instance_uid=export.derive_uid("sr"),
        instance_number=1,
        manufacturer=MANUFACTURER,
        is_complete=True,
        is_verified=False,
    )


def _build_measurement_group(export: Export, seg: Dataset, number: int, roi: Roi, lesion: Lesion) -> Any:
    series = sr.SourceSeriesForSegmentation(
        next(iter(export.source.group_by_series(export.source.get_mask_frames(lesion.mask))))
    )
    group = sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
        tracking_identifier=sr.TrackingIdentifier(derive_tracking_uid(lesion), roi.name),
        referenced_segment=sr.ReferencedSegment(
            seg.SOPClassUID, seg.SOPInstanceUID, number, source_series=series
        ),
        finding_category=FINDING_CATEGORY,
        finding_type=FINDING,
        algorithm_id=sr.AlgorithmIdentification(f"{MANUFACTURER} {lesion.request.method}", __version__),
        measurements=_build_measurements(lesion, export.lesions),
    )
    coded_rows = (row for name in lesion.measurements.as_dict() if (row := QUANTITIES[name]).coded)
    if remarks := " ".join([format_flags(roi.flags, 8192), *quantities.collect_notes(coded_rows)]).strip():
        comment = sr.TextContentItem(codes.DCM.Comment, remarks, sr.RelationshipTypeValues.CONTAINS)
        group[0].ContentSequence.append(comment)
    return group


def _build_measurements(lesion: Lesion, lesions: Sequence[Lesion]) -> list[sr.Measurement]:
    values = lesion.measurements.as_dict()
    measurements = {
        name: _build_measurement(coded, value)
        for name, value in values.items()
        if (coded := QUANTITIES[name].coded)
    }
    # Only a PET-only outline is a metabolic volume: on PET/CT it can include tumour without uptake.
    if lesion.scan.modalities == (Modality.PET,):
        measurements["metabolic volume"] = _build_measurement(METABOLIC_VOLUME, values["volume_ml"])
    # An ADC depends on the b-values of its fit, so record them.
    for name in (name for name in measurements if name.startswith("adc_")):
        for b in sorted({float(signal.b) for signal in lesion.measurements.signals}):
            inferred = sr.RelationshipTypeValues.INFERRED_FROM
            b_value = sr.NumContentItem(
                Code(*B_VALUE.quantity), b, Code(*B_VALUE.unit), relationship_type=inferred
            )
            measurements[name][0].ContentSequence.append(b_value)
    # 3D Slicer fills its table by position, so measurements that some lesions lack go last.
    missing_counts = Counter(
        name for other in lesions for name in values.keys() - other.measurements.as_dict().keys()
    )
    return [measurements[name] for name in sorted(measurements, key=lambda name: missing_counts[name])]


def _build_measurement(coded: DicomCoding, value: float) -> sr.Measurement:
    derivation, method = (code and Code(*code) for code in (coded.derivation, coded.method))
    quantity, unit = Code(*coded.quantity), Code(*coded.unit)
    return sr.Measurement(quantity, float(value), unit, derivation=derivation, method=method)
