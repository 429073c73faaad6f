"""Tests common to the RTSTRUCT, SEG and SR exports."""

from dataclasses import replace

import numpy as np
import pydicom
import pytest

import lesionfield as lf
from lesionfield import phantoms
from lesionfield.errors import Message, Refusal
from lesionfield.export import check_exportable, write_exports
from lesionfield.export.dicom import values
from lesionfield.io.labels import read_labels
from lesionfield.model import Result
from lesionfield.model.flags import Flag
from tests.support import external_validators
from tests.support.outlines import (
    CENTRE,
    compute_shell_depth,
    compute_sphere_depth,
    has_same_voxels,
    make_ct_grid,
    make_result,
    write_ct,
)

DICOM_KINDS = ("rtstruct", "seg", "sr")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydicom")
OPTIONAL = [
    "PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyDate", "StudyTime", "StudyID",
    "AccessionNumber", "ReferringPhysicianName",
]  # fmt: skip
INVALID = {
    "StudyID": "IBSI_1_STS_001_CT", "AccessionNumber": "0123456789abcdefgh", "PatientSex": "female",
    "PatientBirthDate": "00000000", "StudyDate": "2024.03.01", "StudyTime": "10:15:00", "PatientAge": "64",
    "StudyDescription": "x" * 80, "PatientName": "a^b^c^d^e^f", "ReferringPhysicianName": "Who\\Else",
    "PatientIdentityRemoved": "YES", "PositionReferenceIndicator": "line\nbreak",
}  # fmt: skip


def export_and_validate(result, directory):
    """Write all three exports of `result` to `directory`, validate them with dciodvfy and read them back."""
    paths = write_exports(result, DICOM_KINDS, directory)
    assert [path.name for path in paths] == ["rtstruct.dcm", "seg.dcm", "sr.dcm"]
    assert [external_validators.get_dciodvfy_errors(path) for path in paths] == [[], [], []]
    return [pydicom.dcmread(path) for path in paths]


@pytest.mark.parametrize(
    "source",
    [
        {"grid": make_ct_grid("oblique")},
        {"tilt": 0.7},
        {"enhanced": True},
        dict.fromkeys(OPTIONAL, ""),
        dict.fromkeys(OPTIONAL),
    ],
    ids=["oblique", "tilted", "enhanced", "blank tags", "absent tags"],
)
def test_dciodvfy_finds_no_error(tmp_path, source):
    scan = write_ct(tmp_path / "ct", **source)
    for dataset in export_and_validate(
        make_result(
            scan, {"shell": compute_shell_depth(scan.grid)}, flags=(Message("look", "Look ≥ twice."),)
        ),
        tmp_path,
    ):
        assert dataset.PatientID == (source.get("PatientID", "P-17") or "")
        assert (dataset.StudyInstanceUID, dataset.SpecificCharacterSet) == ("1.2.840.99.1", "ISO_IR 100")


def test_invalid_source_tags_are_repaired_or_blanked(tmp_path):
    scan = write_ct(tmp_path / "ct", **INVALID)
    for dataset in export_and_validate(
        make_result(scan, {"ball": compute_sphere_depth(scan.grid, 10)}), tmp_path
    ):
        assert (dataset.StudyID, dataset.AccessionNumber, dataset.PatientSex) == ("IBSI_1_STS_001_C", "", "F")
        assert (dataset.StudyDate, dataset.StudyTime, dataset.PatientBirthDate) == ("20240301", "101500", "")


def test_invalid_patient_id_and_uids_are_preserved(tmp_path):
    tags = {"PatientID": "7" * 70, "StudyInstanceUID": "1.02.3", "FrameOfReferenceUID": "1.2." + "4" * 70}
    scan = write_ct(tmp_path / "ct", SeriesInstanceUID="1.2.abc", **tags)
    for path in write_exports(
        make_result(scan, {"ball": compute_sphere_depth(scan.grid, 10)}), DICOM_KINDS, tmp_path
    ):
        dataset = pydicom.dcmread(path)
        assert all(dataset.get(keyword, value) == value for keyword, value in tags.items())
        assert b"1.2.abc" in path.read_bytes()


@pytest.mark.parametrize(
    ("character_set", "patient", "lesion"),
    [
        ("ISO_IR 100", "Müller^Jürgen", "Läsion"),
        ("ISO_IR 100", "Müller^Jürgen", "肺腫瘍"),
        ("ISO_IR 144", "Константинопольская^Александра^Владимировна", "GTV"),
        ("ISO_IR 144", "Иванова^Мария", "Опухоль"),
        (["", "ISO 2022 IR 87"], "Yamada^Tarou=山田^太郎=やまだ^たろう", "ورم"),
    ],
)
def test_names_round_trip_in_any_character_set(tmp_path, character_set, patient, lesion):
    identity = patient.split("^")[-1]
    scan = write_ct(
        tmp_path / "ct", SpecificCharacterSet=character_set, PatientName=patient, PatientID=identity
    )
    rtstruct, seg, sr = export_and_validate(
        make_result(scan, {lesion: compute_sphere_depth(scan.grid, 10)}), tmp_path
    )
    assert all((item.PatientName, item.PatientID) == (patient, identity) for item in (rtstruct, seg, sr))
    assert rtstruct.StructureSetROISequence[0].ROIName == seg.SegmentSequence[0].SegmentLabel == lesion
    assert external_validators.read_dcmqi_segments(tmp_path / "seg.dcm")[1][0]["SegmentLabel"] == lesion
    assert (
        external_validators.read_dcmqi_report(tmp_path / "sr.dcm")["Measurements"][0]["TrackingIdentifier"]
        == lesion
    )
    assert read_labels(tmp_path / "rtstruct.dcm", scan, lesion)[0].name == lesion


def test_long_and_backslash_lesion_names_stay_valid_and_unique(tmp_path):
    scan = write_ct(tmp_path / "ct")
    names = ["腫" * 63 + "a", "腫" * 63 + "b", "left\\right", "LEFT/RIGHT"]
    lesions = {name: compute_sphere_depth(scan.grid, 6, CENTRE + 8 * n - 12) for n, name in enumerate(names)}
    rtstruct, _, _ = export_and_validate(make_result(scan, lesions), tmp_path)
    written = [roi.ROIName for roi in rtstruct.StructureSetROISequence]
    assert written == ["腫" * 21, "腫" * 19 + " 2", "left/right", "LEFT/RIGHT 2"]


@pytest.mark.parametrize(
    ("format_value", "value", "expected"),
    [
        (values.format_date, "2024-02-30", ""),
        (values.format_date, "01/03/2024", ""),
        (values.format_time, "101500.1234567", "101500.123456"),
        (values.format_time, "1015", "1015"),
        (values.format_time, "251500", ""),
        (values.format_time, "10150", ""),
    ],
)
def test_invalid_dates_and_times_are_blanked(format_value, value, expected):
    assert format_value(value) == expected


def test_uids_are_deterministic_and_change_with_content(tmp_path):
    scan = write_ct(tmp_path / "ct")
    other_scan = write_ct(tmp_path / "other", SeriesInstanceUID="1.2.840.99.9")

    def export_uids(result, kinds=DICOM_KINDS):
        files = map(pydicom.dcmread, write_exports(result, kinds, tmp_path))
        return {uid for file in files for uid in (file.SOPInstanceUID, file.SeriesInstanceUID)}

    depth = compute_sphere_depth(scan.grid, 10)
    (lesion,) = (result := make_result(scan, {"a": depth})).lesions
    first = export_uids(result)
    assert len(first) == 6 and first == export_uids(make_result(scan, {"a": depth}))
    remeasured = replace(lesion.analysis, measurements=replace(lesion.measurements, suv_max=3.0))
    for changed in (
        make_result(scan, {"b": depth}),
        make_result(scan, {"a": np.roll(depth, 1, axis=2)}),
        make_result(scan, {"a": depth}, blur_mm=2),
        make_result(other_scan, {"a": depth}),
        Result(scan, (replace(lesion, analysis=remeasured),)),
    ):
        assert not first & export_uids(changed)


def test_undetected_lesion_is_omitted_from_exports(tmp_path):
    scan = write_ct(tmp_path / "ct")
    (undetected,) = make_result(
        scan, {"nothing": compute_sphere_depth(scan.grid, 4, CENTRE + 15)}, flags=(Flag.NO_LESION(),)
    ).lesions
    (node,) = make_result(scan, {"node": compute_sphere_depth(scan.grid, 10)}).lesions
    rtstruct, seg, _ = export_and_validate(Result(scan, (undetected, node)), tmp_path)
    assert [roi.ROIName for roi in rtstruct.StructureSetROISequence] == ["node"]
    assert [(item.SegmentNumber, item.SegmentLabel) for item in seg.SegmentSequence] == [(1, "node")]
    assert [
        item["TrackingIdentifier"]
        for item in external_validators.read_dcmqi_report(tmp_path / "sr.dcm")["Measurements"]
    ] == ["node"]


def test_overlapping_lesions_keep_all_voxels(tmp_path):
    scan = write_ct(tmp_path / "ct")
    result = make_result(
        scan,
        {
            "GTV_Edema": compute_sphere_depth(scan.grid, 24),
            "GTV_Mass": compute_sphere_depth(scan.grid, 14, CENTRE + 3),
        },
    )
    assert export_and_validate(result, tmp_path)[1].SegmentsOverlap == "YES"
    segments, rasterised = (
        external_validators.read_dcmqi_segments(tmp_path / "seg.dcm"),
        external_validators.rasterise_with_plastimatch(tmp_path / "rtstruct.dcm", tmp_path / "ct"),
    )
    for number, lesion in enumerate(result.lesions, 1):
        assert has_same_voxels(segments[number][1], lesion.mask) and has_same_voxels(
            rasterised[lesion.name], lesion.mask
        )


def test_export_rejects_non_dicom_scan_and_unknown_kind():
    scan = phantoms.simulate_lung_pet_ct(1, size="small").scan
    check_exportable(scan, ())
    with pytest.raises(Refusal, match="CT was not read from DICOM") as error:
        check_exportable(scan, ["sr"])
    assert error.value.code == "export-needs-dicom"
    with pytest.raises(Refusal, match="Unknown export kind") as error:
        check_exportable(scan, ["stl"])
    assert error.value.code == "unknown-export"


@pytest.mark.parametrize("keyword", ["FrameOfReferenceUID", "StudyInstanceUID", "SeriesInstanceUID"])
def test_export_rejects_scan_without_uids(tmp_path, keyword):
    with pytest.raises(Refusal, match=r"has no .* UID") as error:
        check_exportable(write_ct(tmp_path / "ct", **{keyword: None}), DICOM_KINDS)
    assert error.value.code == "export-needs-uids"


def test_mosaic_is_exported_in_patient_coordinates(tmp_path):
    write_ct(tmp_path / "plain", make_ct_grid("oblique", (4, 2, 2), (2, 60, 60)))
    (tmp_path / "dwi").mkdir()
    for b, file in zip((0, 800), map(pydicom.dcmread, sorted((tmp_path / "plain").iterdir())), strict=True):
        file.SOPClassUID, file.Modality, file.Manufacturer = pydicom.uid.MRImageStorage, "MR", "SIEMENS"
        file.ImageType, file.DiffusionBValue = ["ORIGINAL", "PRIMARY", "DIFFUSION", "MOSAIC"], b
        file.ImagePositionPatient = [10, 20, 30]
        file.private_block(0x0019, "SIEMENS MR HEADER", create=True).add_new(0x0A, "US", 9)
        file.save_as(tmp_path / "dwi" / f"{b}.dcm", enforce_file_format=True)
    scan = lf.read(tmp_path / "dwi")
    assert scan.grid.shape == (9, 20, 20)
    result = make_result(scan, {"ball": compute_sphere_depth(scan.grid, 18, scan.grid.centre)})
    rtstruct, seg, _ = export_and_validate(result, tmp_path)
    assert not any("ContourImageSequence" in item for item in rtstruct.ROIContourSequence[0].ContourSequence)
    assert {item.value for item in seg.iterall() if item.keyword == "SpatialLocationsPreserved"} == {"NO"}
    assert has_same_voxels(
        external_validators.read_dcmqi_segments(tmp_path / "seg.dcm")[1][1], result.lesions[0].mask
    )
    assert has_same_voxels(read_labels(tmp_path / "rtstruct.dcm", scan)[0].mask, result.lesions[0].mask)


def test_measuring_export_reproduces_measurements(tmp_path):
    phantom = phantoms.simulate_lung_pet_ct(2, size="small")
    scan = lf.read(phantoms.write_dicom(phantom.scan, tmp_path / "scan"))
    lesion = lf.segment(scan, phantom.click, box=phantom.box, method="threshold", name="GTVp")
    result_directory = lesion.save(tmp_path / "out", export=DICOM_KINDS)
    for name in ("rtstruct.dcm", "seg.dcm", "mask.nii.gz"):
        (remeasured,) = lf.measure(scan, result_directory / name).lesions
        assert (remeasured.name, remeasured.measurements) == ("GTVp", lesion.measurements)


def test_tracking_uid_is_constant_across_visits(tmp_path):
    tumours = (phantoms.LIVER_METASTASIS, phantoms.LIVER_SATELLITE)
    visits = [phantoms.simulate_liver_dwi(day, size="small", tumours=tumours, day=day) for day in (0, 9)]
    first, later = (
        phantoms.write_dicom(visit.scan, tmp_path / f"scan-{n}") for n, visit in enumerate(visits)
    )
    requests = [lf.Request(truth.tumour.name, lf.Prompt((truth.click,))) for truth in visits[0].truths]
    lf.segment_many(lf.read(first), requests).save(tmp_path / "baseline", export=["sr"])
    lf.follow(tmp_path / "baseline", later, out=tmp_path / "course", export=["sr"])
    tracked = set()
    for directory in (tmp_path / "baseline", tmp_path / "course/visit-1"):
        segments = pydicom.dcmread(directory / "seg.dcm").SegmentSequence
        groups = external_validators.read_dcmqi_report(directory / "sr.dcm")["Measurements"]
        assert len(segments) == len(groups) == 2
        tracked |= {(segment.TrackingID, segment.TrackingUID) for segment in segments}
        tracked |= {(group["TrackingIdentifier"], group["TrackingUniqueIdentifier"]) for group in groups}
    assert len(tracked) == len({uid for _, uid in tracked}) == 2


def test_joined_stations_reference_each_slice_under_its_series(tmp_path):
    scan = write_ct(tmp_path / "ct")
    frames = tuple(
        replace(frame, series_uid=f"1.2.3.{n // 12}") for n, frame in enumerate(scan.ct.series.frames)
    )
    scan = replace(scan, ct=replace(scan.ct, series=replace(scan.ct.series, frames=frames)))
    series_by_instance = {frame.sop_instance_uid: frame.series_uid for frame in frames}
    for dataset in export_and_validate(
        make_result(scan, {"ball": compute_sphere_depth(scan.grid, 20)}), tmp_path
    ):
        lists = [
            item
            for element in dataset.iterall()
            if element.keyword.endswith("SeriesSequence")
            for item in element.value
        ]
        referenced = {
            (image.value, item.SeriesInstanceUID)
            for item in lists
            for image in item.iterall()
            if image.value in tuple(series_by_instance)
        }
        assert referenced <= series_by_instance.items() and {series for _, series in referenced} == {
            "1.2.3.0",
            "1.2.3.1",
        }


def test_dwi_exports_reference_prompted_b_image(tmp_path):
    phantom = phantoms.simulate_liver_dwi(1, size="small")
    scan = lf.read(phantoms.write_dicom(phantom.scan, tmp_path / "scan"))
    b_of = {
        file.SOPInstanceUID: file.DiffusionBValue
        for file in map(pydicom.dcmread, tmp_path.glob("scan/dwi/*"))
    }
    depth = compute_sphere_depth(scan.grid, 20, phantom.click)
    results = {b: make_result(scan, {"a": depth}, b=b) for b in (150, None)}
    for b, result in results.items():
        for dataset in export_and_validate(result, tmp_path):
            referenced = {
                item.value for item in dataset.iterall() if item.keyword == "ReferencedSOPInstanceUID"
            }
            assert {b_of[uid] for uid in referenced & b_of.keys()} == {b or max(b_of.values())}
    with pytest.raises(Refusal, match="different b-values") as error:
        write_exports(Result(scan, results[150].lesions + results[None].lesions), DICOM_KINDS, tmp_path)
    assert error.value.code == "export-of-several-b-values"


@pytest.mark.parametrize(
    "directory",
    ["scans/pet-ct/dicom", "scans/lung-ct/dicom", "cases/nema/pet_recon_1"]
    + [f"scans/dwi/{vendor}/dicom" for vendor in ("ge", "philips", "siemens-enhanced", "canon", "prostate")],
)
def test_real_scanner_exports(shared, tmp_path, directory):
    scan = lf.read(shared / "data" / directory)
    result = make_result(scan, {"ball": compute_sphere_depth(scan.grid, 22, scan.grid.centre + 0.3)})
    export_and_validate(result, tmp_path)
    mask = result.lesions[0].mask
    assert has_same_voxels(external_validators.read_dcmqi_segments(tmp_path / "seg.dcm")[1][1], mask)
    for name in ("rtstruct.dcm", "seg.dcm"):
        assert has_same_voxels(read_labels(tmp_path / name, scan)[0].mask, mask)
    if scan.ct:
        rasterised = external_validators.rasterise_with_plastimatch(
            tmp_path / "rtstruct.dcm", shared / "data" / directory / "CT"
        )
        assert has_same_voxels(rasterised["ball"], mask)
