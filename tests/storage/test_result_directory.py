"""Masks and user decisions are the source of truth, and manual edits are never lost."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

import lesionfield as lf
from lesionfield import phantoms
from lesionfield.model import Analysis, Segmentation
from lesionfield.phantoms import LUNG_NODULE, LUNG_TUMOUR
from lesionfield.storage.dependencies import compute_source_digest
from lesionfield.storage.manifest import Aspect
from lesionfield.storage.masks import read_masks, write_masks
from tests.support.courses import edit_mask, format_point, run_cli, snapshot_files, widen_label


def make_box_request(tumour):
    box = tuple(tuple(np.add(tumour.centre, side * tumour.diameter_mm)) for side in (-1, 1))
    return lf.Request(tumour.name, lf.Prompt((tumour.centre,), box=box), "threshold")


@pytest.fixture(scope="module")
def project_result(tmp_path_factory):
    project = tmp_path_factory.mktemp("made") / "project"
    scan = phantoms.simulate_lung_pet_ct(size="small", tumours=(LUNG_TUMOUR, LUNG_NODULE)).scan
    scan = lf.read(phantoms.write_dicom(scan, project / "scan"))
    result = lf.segment_many(scan, [make_box_request(LUNG_TUMOUR), make_box_request(LUNG_NODULE)])
    result.save(project / "out", export=["rtstruct"])
    return project, result


@pytest.fixture
def result_directory(project_result, tmp_path):
    """The result directory in a copy of its project."""
    return shutil.copytree(project_result[0], tmp_path / "copy") / "out"


def read_json(directory):
    return json.loads((directory / "result.json").read_bytes())


def get_volumes(result):
    return [lesion.measurements.volume_ml for lesion in result.lesions]


def approve_rtstruct(path):
    dataset = pydicom.dcmread(path)
    dataset.ApprovalStatus = "APPROVED"
    dataset.save_as(path)
    return path.read_bytes()


def test_refresh_updates_measurements_and_exports_from_edited_mask(project_result, result_directory):
    edited_ml = edit_mask(result_directory, widen_label)
    assert edited_ml[0] > 1.2 * get_volumes(project_result[1])[0]
    run_cli("refresh", result_directory)
    lesions = read_json(result_directory)["lesions"]
    assert [lesion["measurements"]["volume_ml"] for lesion in lesions] == pytest.approx(edited_ml)
    assert [lesion["method"] for lesion in lesions] == ["imported", "threshold"]
    scan = lf.read(result_directory.parent / "scan")
    assert get_volumes(lf.measure(scan, result_directory / "rtstruct.dcm", "all")) == pytest.approx(
        edited_ml, rel=0.02
    )
    assert get_volumes(lf.replay(result_directory)) == pytest.approx(edited_ml)
    assert not list(result_directory.glob("kept-*"))
    before = snapshot_files(result_directory)
    lf.refresh(result_directory)
    assert snapshot_files(result_directory) == before


def test_stroke_applies_to_edited_mask_and_replays(result_directory):
    edited_ml = edit_mask(result_directory, widen_label)[0]
    result = lf.load(result_directory)
    request = result.lesions[0].request
    erased = replace(request, prompt=request.prompt.then(lf.Stroke((LUNG_TUMOUR.centre,), 8.0, erase=True)))
    corrected = lf.segment_many(result.scan, [erased])
    assert edited_ml - get_volumes(corrected)[0] == pytest.approx(4 / 3 * np.pi * 0.8**3, rel=0.3)
    corrected.save(result_directory.parent / "again")
    assert get_volumes(lf.replay(result_directory.parent / "again")) == get_volumes(corrected)


@pytest.mark.parametrize(
    ("change", "names"),
    [
        (lambda labels: labels == 2, ["nodule"]),  # an editor that numbers the labels afresh
        (lambda labels: widen_label(labels == 2), ["nodule"]),
        (lambda labels: np.choose(labels, [0, 2, 1]), ["tumour", "nodule"]),
        (lambda labels: labels + 7 * np.roll(labels == 2, 9, axis=1), ["tumour", "nodule", "lesion 3"]),
    ],
)
def test_refresh_matches_erased_added_and_renumbered_labels(result_directory, change, names):
    edit_mask(result_directory, change, np.float32)
    result = lf.refresh(result_directory)
    assert [lesion["name"] for lesion in read_json(result_directory)["lesions"]] == names
    assert result.lesions[names.index("nodule")].centre_mm == pytest.approx(LUNG_NODULE.centre, abs=4)


def test_load_accepts_cropped_reoriented_mask_and_rejects_shifted_one(project_result, result_directory):
    image = sitk.ReadImage(result_directory / "mask.nii.gz")
    sitk.WriteImage(sitk.DICOMOrient(image[3:-2, 4:, :], "ASR"), result_directory / "mask.nii.gz")
    assert [lesion.digest for lesion in lf.load(result_directory).lesions] == [
        lesion.digest for lesion in project_result[1].lesions
    ]
    image.SetOrigin(np.add(image.GetOrigin(), 0.9))
    sitk.WriteImage(image, result_directory / "mask.nii.gz")
    assert "not on the scan's grid" in run_cli("refresh", result_directory, status=2)


def test_approved_rtstruct_is_never_replaced(project_result, result_directory):
    approved, result = approve_rtstruct(result_directory / "rtstruct.dcm"), project_result[1]
    for overwrite in (False, True):
        result.save(result_directory, export=["rtstruct"], overwrite=overwrite)
        assert (result_directory / "rtstruct.dcm").read_bytes() == approved

    edit_mask(result_directory, widen_label)
    before = snapshot_files(result_directory)
    assert "rtstruct.dcm was changed" in run_cli("refresh", result_directory, status=2)
    assert snapshot_files(result_directory) == before
    run_cli("refresh", result_directory, "--overwrite")
    assert (result_directory / "kept-rtstruct.dcm").read_bytes() == approved
    assert pydicom.dcmread(result_directory / "rtstruct.dcm").ApprovalStatus == "UNAPPROVED"


def test_overwrite_backs_up_edited_mask_and_keeps_user_files(project_result, result_directory):
    edit_mask(result_directory, widen_label)
    edited = (result_directory / "mask.nii.gz").read_bytes()
    for name in ("steps-1.png", "mask_b800_mine.nii.gz"):
        (result_directory / name).write_text("mine")
    with pytest.raises(lf.Refusal) as refusal:
        project_result[1].save(result_directory)
    assert refusal.value.code == "different-result"
    project_result[1].lesions[0].save(result_directory, overwrite=True)
    assert (result_directory / "kept-mask.nii.gz").read_bytes() == edited
    assert (
        (result_directory / "steps-1.png").read_text()
        == (result_directory / "mask_b800_mine.nii.gz").read_text()
        == "mine"
    )
    assert not (result_directory / "rtstruct.dcm").exists()


def test_save_rejects_stale_revision(project_result, result_directory):
    revision = compute_source_digest(Aspect.RESULT, result_directory)
    edit_mask(result_directory, widen_label)
    with pytest.raises(lf.Refusal) as refusal:
        project_result[1].save(result_directory, overwrite=True, expected=revision)
    assert refusal.value.code == "changed-elsewhere"


def test_result_loads_after_project_or_directory_is_moved(project_result, result_directory, tmp_path):
    assert lf.refresh(result_directory).scan.inputs.paths == (str(result_directory.parent / "scan"),)
    moved = result_directory.parent.rename(tmp_path / "renamed")
    assert get_volumes(lf.load(moved / "out")) == get_volumes(project_result[1])
    lf.refresh(moved / "out")
    alone = (moved / "out").rename(tmp_path / "alone")
    phantoms.write_dicom(
        phantoms.simulate_lung_pet_ct(1, size="small").scan, tmp_path / "scan"
    )  # another scan at the old relative path
    assert get_volumes(lf.load(alone)) == get_volumes(project_result[1])


def test_flags_are_stored_with_their_codes(project_result, tmp_path):
    scan = project_result[1].scan
    arguments = ["--lesion", "Adeno lesion", "--at", format_point(LUNG_TUMOUR.centre), "--lesion", "b"]
    run_cli(
        "segment",
        scan.inputs.paths[0],
        *arguments,
        "--at",
        format_point(np.add(LUNG_TUMOUR.centre, 7)),
        "-o",
        tmp_path,
    )
    stored, lesion = read_json(tmp_path)["lesions"][1], lf.load(tmp_path).lesions[1]
    assert stored["flag_parameters"][stored["flag_codes"].index("split")] == {"neighbour": "Adeno lesion"}
    assert ([flag.code for flag in lesion.flags], lesion.found) == (stored["flag_codes"], True)


def make_label_image(grid, labels):
    image = sitk.GetImageFromArray(labels)
    image.SetSpacing(grid.spacing_mm[::-1])
    image.SetOrigin(grid.origin)
    return image


def test_overlapping_outlines_are_stored_in_layers(project_result, tmp_path):
    scan = project_result[1].scan
    spheres = ((scan.grid.distances_mm(LUNG_TUMOUR.centre) < mm).astype(np.uint8) for mm in (12, 20))
    inner, outer = (
        lf.measure(scan, make_label_image(scan.grid, sphere)).lesions[0].request for sphere in spheres
    )
    result = lf.segment_many(scan, [replace(inner, name="mass"), replace(outer, name="edema")])
    result.save(tmp_path)
    assert get_volumes(lf.load(tmp_path)) == get_volumes(result) == pytest.approx([7.2, 33.5], rel=0.1)
    assert set(np.unique(sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "mask-layer2.nii.gz")))) == {0, 2}


def test_more_than_255_lesions_keep_their_labels(tmp_path):
    grid = lf.Grid.centred((0, 0, 0), (5, 40, 40), (4, 4, 4))
    labels = np.zeros(grid.shape, np.uint16)
    labels[2, 2:36:2, 2:36:2] = np.arange(1, 290).reshape(17, 17)
    scan = lf.Scan(pet=lf.Volume(grid, labels))
    outlines = (Segmentation(lf.Volume(grid, labels == n).trimmed()) for n in range(1, 290))
    lesions = (lf.Lesion(scan, lf.Request("", lf.Prompt()), outline, Analysis()) for outline in outlines)
    write_masks(lf.Result(scan, tuple(lesions)), tmp_path)
    assert np.array_equal(sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "mask.nii.gz")), labels)
    assert list(read_masks(tmp_path / "mask.nii.gz", grid)) == list(range(1, 290))
