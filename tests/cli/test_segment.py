"""End-to-end tests of `segment`: DICOM and a click in, a result directory out."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import SimpleITK as sitk
from click.testing import CliRunner

import lesionfield as lf
from lesionfield import phantoms
from lesionfield.cli import main
from lesionfield.io.nifti_writer import write_volume


def invoke_command(*args):
    return CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)


def format_points(*points):
    return ",".join(map(str, np.ravel(points)))


def read_result_json(output_directory):
    return json.loads((output_directory / "result.json").read_text())


def read_array(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


@pytest.fixture(scope="module", params=["lung", "liver"])
def case(request, tmp_path_factory):
    """A phantom, its DICOM directory, and the result of a click on each of its two lesions."""
    if request.param == "lung":
        phantom = phantoms.simulate_lung_pet_ct(1, tumours=(phantoms.LUNG_TUMOUR, phantoms.LUNG_NODULE))
    else:
        phantom = phantoms.simulate_liver_dwi(
            1, tumours=(phantoms.LIVER_METASTASIS, phantoms.LIVER_SATELLITE)
        )
    directory = tmp_path_factory.mktemp(request.param)
    phantoms.write_dicom(phantom.scan, directory / "dicom")
    first, second = (format_points(truth.click) for truth in phantom.truths)
    process = invoke_command(
        "segment",
        directory / "dicom",
        "--at",
        first,
        "--lesion",
        "<b>",
        "--at",
        second,
        "-o",
        directory / "out",
    )
    assert process.exit_code == 0, process.output
    return phantom, directory / "dicom", directory / "out"


def test_masks_match_result_json(case):
    phantom, _, output_directory = case
    mask = sitk.ReadImage(output_directory / "mask.nii.gz")
    assert sitk.GetArrayViewFromImage(mask).shape == phantom.scan.grid.shape
    assert [lesion["name"] for lesion in read_result_json(output_directory)["lesions"]] == ["lesion 1", "<b>"]
    for lesion, truth in zip(read_result_json(output_directory)["lesions"], phantom.truths, strict=True):
        assert mask[mask.TransformPhysicalPointToIndex(truth.click)] == lesion["label"]
        count = (sitk.GetArrayViewFromImage(mask) == lesion["label"]).sum()
        assert lesion["measurements"]["volume_ml"] == pytest.approx(
            count * np.prod(mask.GetSpacing()) / 1000, 1e-4
        )
    membership = sitk.ReadImage(output_directory / "membership.nii.gz")
    degree = sitk.GetArrayFromImage(sitk.Resample(membership, mask, interpolator=sitk.sitkNearestNeighbor))
    assert 0.9 < degree.max() <= 1
    np.testing.assert_array_equal(degree >= 0.5, sitk.GetArrayViewFromImage(mask) > 0)
    assert len(list(output_directory.glob("mask_b*.nii.gz"))) == len(phantom.scan.dwi)


def test_replay_and_load_reproduce_result(case, tmp_path):
    output_directory = case[2]
    assert (
        invoke_command(
            "segment", "--replay", output_directory / "result.json", "-o", tmp_path / "replayed"
        ).exit_code
        == 0
    )
    lf.load(output_directory).save(tmp_path / "loaded")
    for replayed in tmp_path.iterdir():
        for path in output_directory.glob("mask*.nii.gz"):
            assert (replayed / path.name).read_bytes() == path.read_bytes()
        for new, old in zip(
            read_result_json(replayed)["lesions"], read_result_json(output_directory)["lesions"], strict=True
        ):
            assert new | {"seconds": 0} == old | {"seconds": 0}


def test_measure_on_result_mask_reproduces_measurements(case, tmp_path):
    _, dicom, output_directory = case
    assert (
        invoke_command(
            "measure", dicom, "--mask", output_directory / "mask.nii.gz", "-o", tmp_path / "m"
        ).exit_code
        == 0
    )
    assert invoke_command("segment", "--replay", tmp_path / "m", "-o", tmp_path / "again").exit_code == 0
    for directory in tmp_path.iterdir():
        measurements = [lesion["measurements"] for lesion in read_result_json(directory)["lesions"]]
        assert measurements == [
            lesion["measurements"] for lesion in read_result_json(output_directory)["lesions"]
        ]


def test_ras_and_voxel_coordinates_give_same_point(case, tmp_path):
    phantom, dicom, _ = case
    grid = lf.read(dicom).primary_image().grid
    index = grid.nearest(phantom.click)
    x, y, z = grid.to_patient(index)
    assert (
        invoke_command(
            "segment", dicom, "--voxel", "--at", format_points(index[::-1]), "-o", tmp_path / "v"
        ).exit_code
        == 0
    )
    assert (
        invoke_command(
            "segment", dicom, "--ras", "--at", format_points(-x, -y, z), "-o", tmp_path / "r"
        ).exit_code
        == 0
    )
    for name in "vr":
        assert read_result_json(tmp_path / name)["lesions"][0]["prompt"]["at"][0] == pytest.approx([x, y, z])


def test_different_result_is_replaced_only_with_overwrite(case, tmp_path):
    phantom, dicom, output_directory = case
    shutil.copytree(output_directory, tmp_path / "out")
    args = "segment", dicom, "--at", format_points(phantom.click), "-o", tmp_path / "out"
    assert "--overwrite" in invoke_command(*args).stderr
    assert read_array(tmp_path / "out/mask.nii.gz").max() == 2
    assert invoke_command(*args, "--overwrite").exit_code == 0
    assert invoke_command(*args).exit_code == 0
    assert read_array(tmp_path / "out/mask.nii.gz").max() == 1


def test_replay_accepts_moved_images_and_refuses_other_images(case, tmp_path):
    phantom, dicom, output_directory = case
    shutil.copytree(dicom, tmp_path / "moved")
    assert (
        invoke_command(
            "segment", tmp_path / "moved", "--replay", output_directory, "-o", tmp_path / "a"
        ).exit_code
        == 0
    )
    other = (phantoms.simulate_liver_dwi if phantom.scan.dwi else phantoms.simulate_lung_pet_ct)(
        2, size="small"
    )
    phantoms.write_dicom(other.scan, tmp_path / "other")
    assert (
        "not those"
        in invoke_command(
            "segment", tmp_path / "other", "--replay", output_directory, "-o", tmp_path / "b"
        ).stderr
    )


@pytest.mark.parametrize(
    ("image", "args", "cause"),
    [
        ("good", ["--at", "0,0,900"], "outside the PET"),
        ("good", ["--at", "0,0"], "three numbers"),
        ("good", [], "--at"),
        ("good", ["--at", "0,0,0", "--box", "0,0,0,0,0,0"], "box is empty"),
        ("good", ["--at", "0,0,0", "--box", "9,9,9,30,30,30"], "outside the box"),
        ("good", ["--at", "0,0,0", "--not-at", "0,0,0"], "both inside and outside"),
        ("good", ["--at", "0,0,0", "--method", "magic"], "guo2014"),
        ("good", ["--at", "0,0,0", "--method", "fcm"], "--box"),
        ("good", ["--at", "0,0,0", "--export", "rtstruct"], "DICOM"),
        ("flat", ["--at", "0,0,0"], "flat"),
        ("nan", ["--at", "0,0,0"], "NaN"),
        ("truncated", ["--at", "0,0,0"], "truncated.nii.gz"),
        ("missing", ["--at", "0,0,0"], "missing.nii.gz"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_nothing(tmp_path, image, args, cause):
    grid = lf.Grid.centred((0, 0, 0), (21, 21, 21), (4, 4, 4))
    good = 1 + 5 * (grid.distances_mm((0, 0, 0)) < 12) + np.random.default_rng(0).random(grid.shape)
    for name, values in {
        "good": good,
        "flat": good * 0 + 1,
        "nan": np.where(good > 6.9, np.nan, good),
    }.items():
        write_volume(tmp_path / f"{name}.nii.gz", lf.Volume(grid, values))
    (tmp_path / "truncated.nii.gz").write_bytes((tmp_path / "good.nii.gz").read_bytes()[:9000])
    before = set(tmp_path.iterdir())
    process = invoke_command("segment", "--pet", tmp_path / f"{image}.nii.gz", *args, "-o", tmp_path / "out")
    assert (process.exit_code, process.stderr.count("\n")) == (2, 1)
    assert cause in process.stderr
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize("text", ["", "[]", '{"format": 1}', '{"format": 99, "version": "9"}'])
def test_invalid_record_is_refused(tmp_path, text):
    (tmp_path / "result.json").write_text(text)
    with pytest.raises(lf.Refusal, match="Upgrade" if "99" in text else "damaged"):
        lf.replay(tmp_path)


def test_help_does_not_import_numpy():
    code = "import sys, lesionfield.cli as c; c.main(['-h'], standalone_mode=False)"
    code += "; assert 'numpy' not in sys.modules"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "segment" in process.stdout


def test_guo2014_segments_real_export(shared, tmp_path):
    process = invoke_command(
        *("segment", shared / "data/scans/pet-ct/dicom", "--method", "guo2014", "-o", tmp_path),
        *("--at", "58.6,16.4,-773.4", "--box", "-17.8,-61.9,-868.2,158.8,102.2,-724.5"),
    )
    assert process.exit_code == 0
    numbers = read_result_json(tmp_path)["lesions"][0]["measurements"]
    assert numbers["suv_max"] == pytest.approx(7.91, abs=0.01)
    assert 100 < numbers["volume_ml"] < 600  # the oncologist's outline is 366 mL


def test_numpy_values_are_stored_as_builtin_types(tmp_path):
    liver = phantoms.simulate_liver_dwi(size="small")
    scan = lf.read(phantoms.write_dicom(liver.scan, tmp_path / "scan"), weight_kg=np.int64(70))
    prompt = lf.Prompt([np.float32(liver.click)], b=np.int64(scan.b_image().b), tightness=np.float32(0.25))
    result = lf.segment_many(scan, [lf.Request("one", prompt)])
    replayed = lf.replay(result.save(tmp_path / "out"))
    assert replayed.lesions[0].request == result.lesions[0].request
    assert replayed.lesions[0].measurements.volume_ml == result.lesions[0].measurements.volume_ml


def test_points_apply_and_replay_in_command_line_order(tmp_path):
    grid = lf.Grid.centred((0, 0, 0), (21, 31, 31), (2, 2, 2))
    write_volume(
        tmp_path / "pet.nii.gz", lf.Volume(grid, np.float32(1 + 9 * (grid.distances_mm((0, 0, 0)) < 14)))
    )
    inside = {}
    for first, last in (("--at", "--not-at"), ("--not-at", "--at")):
        output_directory = tmp_path / last.strip("-")
        invoke_command(
            "segment",
            "--pet",
            tmp_path / "pet.nii.gz",
            "--at",
            "0,0,0",
            first,
            "10,0,0",
            last,
            "10,0,0",
            "-o",
            output_directory,
        )
        inside[last] = read_array(output_directory / "mask.nii.gz")[grid.nearest((10, 0, 0))]
        np.testing.assert_array_equal(
            lf.replay(output_directory).lesions[0].mask.mask_on(grid),
            read_array(output_directory / "mask.nii.gz"),
        )
    assert inside == {"--at": 1, "--not-at": 0}
