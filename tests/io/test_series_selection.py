"""Series selection in hospital exports, and `OpenChoice` for ambiguous input."""

import pickle
import shutil
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from pydicom import uid
from pydicom.fileset import FileSet

from lesionfield import Refusal
from lesionfield.errors import COMMAND_FORMATTER
from lesionfield.io import OpenChoice, read_scan
from lesionfield.model import Grid, Inputs
from tests.support import dicom
from tests.support.dicom import GRID, make_ct, make_pet, read_paths, save_datasets

PLANNING = {"FrameOfReferenceUID": "9.9", "StudyInstanceUID": "9.8"}
CORONAL = Grid.of(GRID.shape, GRID.spacing_mm, GRID.origin, ((0, 1, 0), (0, 0, -1), (1, 0, 0)))


def assert_expected_pet_ct(scan):
    np.testing.assert_allclose(scan.pet.array, dicom.make_suv(), rtol=1e-5)
    np.testing.assert_array_equal(scan.ct.array, dicom.make_pattern())


def list_candidates(*paths, **options):
    with pytest.raises(OpenChoice) as raised:
        read_paths(*paths, **options)
    choice = pickle.loads(pickle.dumps(raised.value))
    assert not any(identifier in str(choice) for identifier in ("Roe", "Jane", "ID4711", "19610203"))
    return [f"{candidate.role} {candidate.value}" for candidate in choice.candidates]


@pytest.fixture
def export(tmp_path):
    """A PET/CT study with scouts, screenshots, duplicates and non-DICOM files."""
    directory, other = tmp_path / "export", dicom.make_pattern() // 2
    save_datasets(make_pet(9, number=1, CorrectedImage=["DECY"]), directory / "a")
    paths = save_datasets(make_pet() + make_ct(), directory / "b" / "c")
    shutil.copy(paths[2], directory / "a copy")
    (directory / "half a copy").write_bytes(paths[3].read_bytes()[:-20])
    save_datasets(make_ct(other, number=4, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]), directory)
    save_datasets(make_ct(other, number=5, ImageType=["DERIVED", "SECONDARY", "SCREEN SAVE"]), directory)
    save_datasets(
        make_ct(other, CORONAL, number=6, ImageType=["DERIVED", "SECONDARY", "REFORMATTED"]), directory
    )
    save_datasets(make_ct(other, number=7, FrameOfReferenceUID="9.9"), directory)
    save_datasets(make_pet(9, number=8, ImageType=["DERIVED", "SECONDARY", "MIP"]), directory)
    save_datasets(
        make_pet(9, number=9, SOPClassUID=uid.SecondaryCaptureImageStorage, PhotometricInterpretation="RGB"),
        directory,
    )
    report = dicom.set_attributes(
        make_ct(number=501)[:1], SOPClassUID=uid.XRayRadiationDoseSRStorage, Modality="SR", PixelData=None
    )
    save_datasets(report, directory)
    save_datasets(make_pet(9, number=10, SOPClassUID=uid.SecondaryCaptureImageStorage), directory)
    for name, content in {"README.txt": b"Hello", "empty": b"", "viewer.exe": b"MZ" * 999}.items():
        (directory / name).write_bytes(content)
    return directory


def test_read_selects_pet_ct_among_unrelated_series(export):
    scan = read_paths(export)
    assert_expected_pet_ct(scan)
    assert not scan.flags


def test_read_nested_zip_without_extracting_members(export, tmp_path):
    inner = shutil.make_archive(tmp_path / "inner", "zip", export)
    with zipfile.ZipFile(tmp_path / "study", "w") as archive:
        archive.write(inner, "disc/inner.ZIP")
        archive.writestr("../escaped", "x")
        archive.writestr("__MACOSX/disc/._inner.ZIP", "x")
    before = sorted(tmp_path.rglob("*"))
    assert_expected_pet_ct(read_paths(tmp_path / "study"))
    assert read_paths(inner).fingerprint == read_paths(export).fingerprint
    assert sorted(tmp_path.rglob("*")) == before


def test_dicomdir_path_reads_parent_directory(tmp_path):
    files = FileSet()
    for path in save_datasets(
        dicom.set_attributes(make_pet() + make_ct(), StudyTime="10", StudyID="1"), tmp_path / "loose"
    ):
        files.add(path)
    files.write(tmp_path / "disc")
    assert_expected_pet_ct(read_paths(tmp_path / "disc"))
    assert_expected_pet_ct(read_paths(tmp_path / "disc" / "DICOMDIR"))


def test_series_selection_by_number_uid_directory_or_files(export, tmp_path):
    assert not read_paths(export, pet=1).uptake.is_suv
    assert read_paths(export, ct="none").kind == "PET"
    assert_expected_pet_ct(read_paths(export, pet=read_paths(export).pet.series.uid, ct="2"))
    assert_expected_pet_ct(read_paths(pet=export, ct=export / "b"))
    assert_expected_pet_ct(read_paths(*(export / "b" / "c").iterdir()))
    for options, message in (
        ({"pet": "77"}, "no series 77"),
        ({"ct": "4"}, "scout"),
        ({"pet": "2"}, "cannot be"),
    ):
        with pytest.raises(Refusal, match=message):
            read_paths(export, **options)


def test_open_choice_lists_candidates(tmp_path):
    save_datasets(
        make_pet(SeriesDescription="Jane Roe ID4711") + make_pet(number=4) + make_ct() + make_ct(number=2),
        tmp_path,
    )
    assert list_candidates(tmp_path) == ["pet 3", "pet 4"]
    assert (
        list_candidates(tmp_path, pet="4")
        == list_candidates(tmp_path, pet="4", ct="2")
        == ["ct 2-1", "ct 2-2"]
    )
    assert_expected_pet_ct(read_paths(tmp_path, pet="4", ct="2-2"))


def test_read_rejects_series_of_different_patients(tmp_path):
    save_datasets(make_pet(), tmp_path / "pet")
    save_datasets(make_ct(PatientID="other"), tmp_path / "ct")
    assert list_candidates(tmp_path) == ["pet 3", "ct 2"]
    assert read_paths(tmp_path, pet="3").kind == "PET"
    for options in ({"pet": "3", "ct": "2"}, {"pet": tmp_path / "pet", "ct": tmp_path / "ct"}):
        with pytest.raises(Refusal, match="different patients"):
            read_paths(tmp_path, register=True, **options)


def test_read_rejects_different_patients_with_same_id(tmp_path):
    save_datasets(make_pet() + make_ct(StudyInstanceUID="9.8", PatientName="Doe^John"), tmp_path)
    with pytest.raises(Refusal, match="different patients"):
        read_paths(tmp_path, pet="3", ct="2")


def test_series_of_different_studies_require_explicit_selection(tmp_path):
    save_datasets(make_pet() + make_ct(StudyInstanceUID="9.8"), tmp_path)
    pet_only = read_paths(tmp_path)
    assert pet_only.kind == "PET" and "--pet 3 --ct 2" in pet_only.flags[0].format_for(COMMAND_FORMATTER)
    assert list_candidates(tmp_path, ct="2") == ["pet 3", "pet none"]
    assert_expected_pet_ct(read_paths(tmp_path, pet="3", ct="2"))


def test_different_frames_of_reference_require_register(tmp_path):
    save_datasets(make_pet() + make_ct(FrameOfReferenceUID="9.9"), tmp_path / "one")
    save_datasets(make_pet() + make_ct(**PLANNING), tmp_path / "two")
    for directory, options in (("one", {}), ("two", {"pet": "3", "ct": "2"})):
        assert dicom.get_error_code(tmp_path / directory, **options) == "different-frames"
        assert_expected_pet_ct(read_paths(tmp_path / directory, register=True, **options))


def enumerate_resolutions(inputs):
    """Return the series keys of every scan reachable from `inputs` through candidates. None may fail."""
    try:
        return {" ".join(series.series for series in read_scan(inputs).series_in_use)}
    except OpenChoice as choice:
        return {
            keys
            for candidate in choice.candidates
            for keys in enumerate_resolutions(replace(inputs, **candidate.changes))
        }


def test_every_candidate_resolves_to_scan(tmp_path):
    other_frame = {"FrameOfReferenceUID": "9.9"}
    pets, cts, both = (str(tmp_path / name) for name in ("pets", "cts", ""))
    save_datasets(make_pet() + make_pet(number=4), tmp_path / "pets")
    save_datasets(make_ct(**other_frame) + make_ct(number=6, **other_frame), tmp_path / "cts")
    pairs = {"3 2", "3 6", "4 2", "4 6", "3", "4"}
    assert (
        enumerate_resolutions(Inputs((both,)))
        == enumerate_resolutions(Inputs(pet=pets, ct=cts))
        == enumerate_resolutions(Inputs((cts,), pet=pets))
        == pairs
    )
    assert enumerate_resolutions(Inputs(pet=both)) == {"3", "4"}
    with pytest.raises(OpenChoice) as raised:
        read_paths(both, pet="3")
    assert "--ct 6 --register  CT, 8 slices, in another frame" in raised.value.format_for(COMMAND_FORMATTER)


@pytest.mark.parametrize(("damaged", "intact"), [("pet", "ct"), ("ct", "pet")])
@pytest.mark.parametrize("damage", ["no positions", "truncated header", "truncated preamble", "no pixels"])
def test_read_rejects_pet_ct_with_unreadable_modality(damage, damaged, intact, tmp_path):
    builders = {"pet": make_pet, "ct": make_ct}
    save_datasets(builders[intact](), tmp_path / "intact")
    removed = {"no positions": {"ImagePositionPatient": None}, "no pixels": {"PixelData": None}}.get(
        damage, {}
    )
    for path in save_datasets(dicom.set_attributes(builders[damaged](), **removed), tmp_path / "damaged"):
        path.write_bytes(
            path.read_bytes()[: {"truncated header": 500, "truncated preamble": 140}.get(damage)]
        )
    assert dicom.get_error_code(tmp_path) == "unreadable-series"
    assert read_paths(tmp_path, **{damaged: "none"}).kind == intact.upper()


def test_series_in_use_has_key_and_date_and_redacts_patient(tmp_path):
    save_datasets(make_pet(SeriesDescription="Roe WB AC") + make_ct(), tmp_path)
    assert list(map(str, read_paths(tmp_path).series_in_use)) == [
        'PET: series 3, "… WB AC", 2025-03-14',
        "CT: series 2, 2025-03-14",
    ]


@pytest.mark.parametrize(
    "label", ["TemporalPositionIdentifier", "AcquisitionNumber", "NominalPercentageOfRespiratoryPhase", None]
)
def test_4d_ct_phases_are_separate_candidates(label, tmp_path):
    labels = [{label: phase * 10} if label else {} for phase in range(3)]
    phases = [make_ct(dicom.make_pattern() + n, SeriesInstanceUID="1.2.9", **labels[n]) for n in range(3)]
    save_datasets(make_pet() + dicom.number_instances(*phases), tmp_path)
    assert list_candidates(tmp_path) == ["ct 2.1", "ct 2.2", "ct 2.3"]
    np.testing.assert_array_equal(read_paths(tmp_path, ct="2.3").ct.array, dicom.make_pattern() + 2)


def test_duplicate_positions_are_merged_only_if_pixels_match(tmp_path):
    same = {"SeriesInstanceUID": "1.2.9"}
    save_datasets(make_ct(**same) + make_ct(**same)[2:5], tmp_path / "copies")
    np.testing.assert_array_equal(read_paths(tmp_path / "copies").ct.array, dicom.make_pattern())
    save_datasets(make_ct(**same) + make_ct(dicom.make_pattern() + 1, **same)[2:5], tmp_path / "different")
    with pytest.raises(Refusal, match="same position"):
        read_paths(tmp_path / "different")


def test_overview_image_in_series_is_excluded(tmp_path):
    save_datasets(
        make_ct(grid=CORONAL, SeriesInstanceUID="1.2.9")[:1] + make_ct(SeriesInstanceUID="1.2.9"), tmp_path
    )
    assert read_paths(tmp_path).grid.matches(GRID)


def test_pet_and_dwi_of_same_patient_raise_open_choice(tmp_path):
    save_datasets(make_pet() + make_ct() + dicom.make_dwi(0, 800), tmp_path)
    assert list_candidates(tmp_path) == ["pet 3", "dwi 5"]
    assert read_paths(tmp_path, dwi="5").kind == "DWI"


def test_fingerprint_depends_on_pixels_not_path(tmp_path, monkeypatch):
    slices = make_pet()
    save_datasets(slices, tmp_path / "here")
    save_datasets(slices[::-1], tmp_path / "there")
    slices[4].PixelData = bytes(2) + slices[4].PixelData[2:]
    save_datasets(slices, tmp_path / "changed")
    monkeypatch.chdir(tmp_path)
    scan = read_paths("here")
    assert scan.inputs.paths == (str(tmp_path / "here"),)
    assert scan.fingerprint == read_paths("there").fingerprint
    assert scan.fingerprint not in (
        read_paths("changed").fingerprint,
        read_paths("here", weight_kg=71).fingerprint,
    )
