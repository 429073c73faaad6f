"""Damaged or oversized input raises `Refusal`, never a traceback, a crash or a hang."""

import contextlib
import os
import shutil
import zipfile

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import uid

from lesionfield import Refusal
from lesionfield.io import limits
from lesionfield.io.dicom import codec_process
from lesionfield.model import Grid
from tests.support import dicom
from tests.support.cohorts import crash_process

ROUNDS = int(os.environ.get("LESIONFIELD_GARBLE_ROUNDS", "25"))
GRID = Grid.of((5, 32, 32), (3, 2, 2))

SCANS = {
    "PET": lambda directory: dicom.save_datasets(
        dicom.make_pet(grid=GRID), directory, uid.ImplicitVRLittleEndian
    ),
    "CT": lambda directory: dicom.save_datasets(dicom.make_ct(grid=GRID), directory),
    "DWI": lambda directory: dicom.save_datasets(dicom.make_dwi(0, 800, grid=GRID), directory),
    "enhanced": lambda directory: dicom.save_datasets(
        dicom.make_enhanced(dicom.make_pet(grid=GRID)), directory
    ),
} | {
    syntax.keyword: lambda directory, syntax=syntax: dicom.save_datasets(
        dicom.make_ct(grid=GRID), directory, syntax
    )
    for syntax in (
        uid.DeflatedExplicitVRLittleEndian,
        uid.RLELossless,
        uid.JPEGLosslessSV1,
        uid.JPEGLSLossless,
        uid.JPEG2000Lossless,
    )
}


def decode_sample_slices(*paths, **options):
    images = dicom.read_paths(*paths, **options).images.values()
    return [image.voxels[index] for image in images for index in (0, 1, 2, -1) if index < image.grid.shape[0]]


def corrupt_bytes(data, rng, max_offset):
    changed = np.frombuffer(data, np.uint8).copy()
    offsets = rng.integers(0, min(max_offset, len(data)), rng.integers(1, 6))
    changed[offsets] = rng.choice([0, 255, *b"019.-\\e", *rng.integers(0, 256, 9)], len(offsets))
    return changed.tobytes()


@pytest.mark.parametrize("name", SCANS)
def test_read_rejects_truncated_file(name, tmp_path):
    path = SCANS[name](tmp_path)[-1]  # a dropped end slice would leave no detectable gap
    data = path.read_bytes()
    for size in (140, 200, 400, 700, len(data) // 2, len(data) - 10):
        path.write_bytes(data[:size])
        with pytest.raises(Refusal, match="truncated"):
            dicom.read_paths(tmp_path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SCANS)
def test_corrupt_dicom_raises_only_refusal(name, tmp_path):
    rng, paths = np.random.default_rng(ROUNDS), SCANS[name](tmp_path)
    originals, rejection_count = [path.read_bytes() for path in paths], 0
    for _ in range(ROUNDS):
        index = rng.integers(len(paths))
        paths[index].write_bytes(corrupt_bytes(originals[index], rng, 1300))
        try:
            decode_sample_slices(tmp_path)
        except Refusal:
            rejection_count += 1
        paths[index].write_bytes(originals[index])
    assert rejection_count


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".nrrd", ".mha", ".zip"])
def test_truncated_or_corrupt_image_files_raise_only_refusal(suffix, tmp_path):
    rng, path = np.random.default_rng(ROUNDS), tmp_path / f"image{suffix}"
    if suffix == ".zip":
        shutil.make_archive(tmp_path / "image", "zip", SCANS["CT"](tmp_path / "ct")[0].parent)
    else:
        sitk.WriteImage(sitk.GetImageFromArray(dicom.make_pattern().astype(np.int16)), path)
    data = path.read_bytes()
    for size in (0, 100, len(data) // 2, len(data) - 3):
        path.write_bytes(data[:size])
        with pytest.raises(Refusal):
            decode_sample_slices(ct=path)
    for _ in range(ROUNDS):
        path.write_bytes(corrupt_bytes(data, rng, len(data) if suffix == ".zip" else 352))
        with contextlib.suppress(Refusal):
            decode_sample_slices(ct=path)


def test_read_rejects_missing_and_empty_inputs(tmp_path):
    for paths, message in (
        ([tmp_path / "absent"], "does not exist"),
        ([tmp_path], "no DICOM"),
        ([], "No scan"),
    ):
        with pytest.raises(Refusal, match=message):
            dicom.read_paths(*paths)


def test_symlink_cycle_is_traversed_once(tmp_path):
    dicom.save_datasets(dicom.make_ct(), tmp_path)
    try:
        (tmp_path / "again").symlink_to(tmp_path)
    except OSError:
        pytest.skip("links are not allowed here")
    assert dicom.read_paths(tmp_path).grid.matches(dicom.GRID)


@pytest.mark.parametrize(
    "limit",
    ["MAX_FILES", "MAX_VOXELS", "MAX_PLANE_PIXELS", "MAX_UNPACKED_BYTES", "MAX_DEFLATED_BYTES", "MAX_FRAMES"],
)
def test_read_enforces_each_limit(limit, tmp_path, monkeypatch):
    dicom.save_datasets(
        dicom.make_enhanced(dicom.make_ct()) + dicom.make_pet(),
        tmp_path / "scan",
        uid.DeflatedExplicitVRLittleEndian,
    )
    archive = shutil.make_archive(tmp_path / "scan", "zip", tmp_path / "scan")
    monkeypatch.setattr(limits, limit, 5)
    with pytest.raises(Refusal, match="over the limit"):
        dicom.read_paths(archive)


def test_read_rejects_deeply_nested_zips(tmp_path):
    data = b""
    for _ in range(limits.MAX_ZIP_DEPTH + 1):
        with zipfile.ZipFile(tmp_path / "nest.zip", "w") as archive:
            archive.writestr("nest.zip", data)
        data = (tmp_path / "nest.zip").read_bytes()
    with pytest.raises(Refusal, match="nested zips"):
        dicom.read_paths(tmp_path)


def test_huge_declared_size_is_rejected_before_allocation(tmp_path):
    header = nibabel.Nifti1Image(np.zeros((2, 2, 2)), np.eye(4)).header
    header.set_data_shape((30_000,) * 3)
    (tmp_path / "huge.nii").write_bytes(header.binaryblock + bytes(400))
    (tmp_path / "huge.mha").write_text(
        "NDims = 3\nDimSize = 30000 30000 30000\nElementType = MET_SHORT\nElementDataFile = LOCAL\n"
    )
    far = dicom.make_ct()
    far[-1].ImagePositionPatient = [-10, -20, 1e5]
    dicom.save_datasets(far, tmp_path / "far")
    for path in tmp_path.iterdir():
        with pytest.raises(Refusal, match="over the limit"):
            dicom.read_paths(ct=path)


def test_codec_crash_raises_refusal_and_restarts_worker(tmp_path, monkeypatch):
    SCANS["JPEGLSLossless"](tmp_path)
    with monkeypatch.context() as patch, pytest.raises(Refusal, match="cannot be decoded"):
        patch.setattr(codec_process, "_decode_in_worker", crash_process)
        decode_sample_slices(tmp_path)
    np.testing.assert_array_equal(dicom.read_paths(tmp_path).ct.array, dicom.make_pattern(GRID))


@pytest.mark.parametrize("suffix", [".mha", ".mhd", ".nrrd", ".nii.gz"])
def test_read_rejects_corrupt_compressed_voxels(suffix, tmp_path):
    path = tmp_path / f"image{suffix}"
    sitk.WriteImage(sitk.GetImageFromArray(dicom.make_pattern().astype(np.int16)), path, useCompression=True)
    np.testing.assert_array_equal(dicom.read_paths(pet=path).pet.array, dicom.make_pattern())
    compressed_path = path.with_suffix(".zraw") if suffix == ".mhd" else path
    data = compressed_path.read_bytes()
    compressed_path.write_bytes(data[:900] + b"xx" + data[902:])
    with pytest.raises(Refusal, match="damaged"):
        dicom.read_paths(ct=path)


def test_read_rejects_metaimage_header_that_crashes_itk(tmp_path):
    (tmp_path / "a.mha").write_text("NDims = -3\nOffset = 0 0 0\nDimSize = 1 1 1\nElementDataFile = LOCAL\n")
    with pytest.raises(Refusal, match="damaged"):
        dicom.read_paths(ct=tmp_path / "a.mha")
