"""NIfTI, NRRD and MetaImage files, images in memory, and b-values."""

import gc
import subprocess
import sys

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from lesionfield import Refusal
from lesionfield.errors import COMMAND_FORMATTER
from lesionfield.io.bvalues import parse_b_values
from lesionfield.io.formats import nifti, read_image
from lesionfield.measurement import adc_map
from tests.support import dicom


def make_oblique_image(seed):
    rng = np.random.default_rng(seed)
    image = sitk.GetImageFromArray(dicom.make_pattern().astype(np.int16))
    image.SetSpacing(rng.uniform(0.5, 4, 3))
    image.SetOrigin(rng.normal(0, 100, 3))
    image.SetDirection((Rotation.random(rng=rng).as_matrix() * rng.choice([-1, 1], 3)).ravel())
    return image


def save_nifti(path, values, affine=None):
    nibabel.save(
        nibabel.Nifti1Image(values.T.astype(np.float32), np.eye(4) if affine is None else affine), path
    )
    return path


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd"])
def test_geometry_of_each_format_matches_simpleitk(suffix, seed, tmp_path):
    image, path = make_oblique_image(seed), tmp_path / f"image{suffix}"
    sitk.WriteImage(image, path)
    sources = [path, make_oblique_image(seed)] + ([nibabel.load(path)] if "nii" in suffix else [])
    volumes = [read_image(sources.pop()) for _ in range(len(sources))]
    gc.collect()
    for volume in volumes:
        np.testing.assert_array_equal(volume.array, dicom.make_pattern())
        expected = image.TransformIndexToPhysicalPoint((9, 4, 7))
        np.testing.assert_allclose(volume.grid.to_patient((7, 4, 9)), expected, atol=1e-3)


@pytest.mark.parametrize("image_class", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize("in_memory_bytes", [0, 2**20])
def test_scaled_big_endian_qform_in_metres(image_class, in_memory_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(nifti, "_IN_MEMORY_BYTES", in_memory_bytes)
    image = image_class(dicom.make_suv().T, None, image_class.header_class(endianness=">"))
    image.set_data_dtype(np.int16)
    image.set_qform(np.diag([0.002, 0.002, 0.003, 1]), 1)
    image.header.set_xyzt_units("meter")
    nibabel.save(image, tmp_path / "a.nii.gz")
    volume = read_image(tmp_path / "a.nii.gz")
    np.testing.assert_allclose(volume.array, dicom.make_suv(), atol=1e-4)
    np.testing.assert_allclose(volume.grid.to_patient((1, 1, 1)), (-2, -2, 3), atol=1e-5)


def test_sheared_affine_is_not_read_as_rotation():
    affine, values = np.diag([-2.0, -2, 3, 1]), np.zeros((8, 12, 10))
    affine[1, 2], values[6, 5, 4] = -2, 1
    image = nibabel.Nifti1Image(values.T, affine)
    image.set_qform(affine, 1)  # the nearest rotation, as dcm2niix writes for a tilted gantry
    volume = read_image(image)
    np.testing.assert_allclose(volume.grid.to_patient(np.argwhere(volume.array)), [(8, 22, 18)])


@pytest.mark.parametrize(
    ("change", "is_refused"), [((0, 3, 10), True), ((0, 0, -2), True), ((0, 3, 0.1), False)]
)
def test_read_rejects_qform_inconsistent_with_sform(change, is_refused, tmp_path):
    sform = np.diag([2.0, 2, 3, 1])
    image, qform = nibabel.Nifti1Image(dicom.make_suv().T, sform), sform.copy()
    qform[change[:2]] = change[2]
    image.set_qform(qform, 1)
    nibabel.save(image, tmp_path / "a.nii")
    for source in (tmp_path / "a.nii", nibabel.load(tmp_path / "a.nii")):
        if is_refused:
            assert dicom.get_error_code(pet=source) == "qform-against-sform"
        else:
            assert dicom.read_paths(pet=source).grid.origin == (0, 0, 0)


def test_read_rejects_image_without_geometry(tmp_path):
    nibabel.save(nibabel.Nifti1Image(np.ones((4, 4, 4)), None), tmp_path / "a.nii")
    (tmp_path / "a.nrrd").write_bytes(
        b"NRRD0004\ntype: uchar\ndimension: 3\nsizes: 2 2 2\nencoding: raw\n\n12345678"
    )
    for source in (*tmp_path.iterdir(), nibabel.load(tmp_path / "a.nii")):
        with pytest.raises(Refusal, match="no position or orientation"):
            read_image(source)
    with pytest.raises(Refusal, match="no geometry"):
        read_image(np.ones((4, 4, 4)))


def test_pet_file_requires_pet_units_for_suv(tmp_path):
    path = save_nifti(tmp_path / "pet.nii", dicom.make_suv())
    assert "--pet-units suv" in dicom.read_paths(pet=path).flags[0].format_for(COMMAND_FORMATTER)
    assert not dicom.read_paths(pet=path).uptake.is_suv
    uptake = dicom.read_paths(
        pet=path, pet_units="suv", weight_kg=70, height_cm=175, sex="female", uptake_min=62
    ).uptake
    assert uptake.minutes == 62 and uptake.is_suv and uptake.lean_factor == pytest.approx(51.22 / 70)


def test_read_rejects_incompatible_images(tmp_path):
    far = np.eye(4)
    far[2, 3] = 500
    near, series = (
        save_nifti(tmp_path / "a.nii", dicom.make_suv()),
        save_nifti(tmp_path / "4d.nii", np.ones((2, 4, 4, 4))),
    )
    for options, message in (
        (
            {"pet": near, "ct": save_nifti(tmp_path / "b.nii", dicom.make_pattern() - 1500, far)},
            "do not overlap",
        ),
        ({"pet": near, "dwi": series}, "or else a DWI"),
        ({"pet": series}, "2 volumes"),
        ({"dwi": series}, "4d.bval"),
        ({"dwi": series, "b_values": (0, 1, 800)}, "3 b-values for 2"),
    ):
        with pytest.raises(Refusal, match=message):
            dicom.read_paths(**options)


@pytest.mark.parametrize("b_values", [(0, 800, 400), (800, 400, 0), (400, 0, 800)])
def test_read_rejects_misordered_b_values(b_values, tmp_path):
    path = save_nifti(tmp_path / "dwi.nii", np.stack([dicom.make_signal(b) for b in (0, 400, 800)]))
    assert dicom.get_error_code(dwi=path, b_values=b_values) == "signal-rises"


def test_use_b_selects_fitted_images_and_retains_all(tmp_path):
    path = save_nifti(
        tmp_path / "dwi.nii",
        np.stack([dicom.make_signal(0), 2 * dicom.make_signal(400), dicom.make_signal(800)]),
    )
    options = {"dwi": path, "b_values": (0, 400, 800)}
    scan = dicom.read_paths(**options, use_b="0, 800")
    assert [image.is_fitted for image in scan.dwi] == [True, False, True]
    np.testing.assert_allclose(adc_map(scan.dwi).array, dicom.ADC_MM2_S, rtol=1e-4)
    for use_b in ([800], [0, 700], [0, 400, 900]):
        assert dicom.get_error_code(**options, use_b=use_b) == "unusable-b-values"
    assert (
        dicom.get_error_code(pet=save_nifti(tmp_path / "pet.nii", dicom.make_suv()), use_b=[0, 800])
        == "unusable-b-values"
    )


def test_dwi_file_directions_are_combined(tmp_path):
    volumes = np.stack([dicom.make_signal(800) * 2, dicom.make_signal(0), dicom.make_signal(800) / 2])
    (tmp_path / "DWI.BVAL").write_text("800 0 800\n", "utf-8-sig")
    vector = sitk.GetImageFromArray(np.moveaxis(volumes, 0, -1), isVector=True)
    for options in (
        {"dwi": save_nifti(tmp_path / "dwi.nii.gz", volumes)},
        {"dwi": vector, "b_values": (800, 0, 800)},
    ):
        low, high = dicom.read_paths(**options).dwi
        assert (low.b, high.b) == (0, 800)
        np.testing.assert_allclose(high.volume.array, dicom.make_signal(800), rtol=1e-5)


@pytest.mark.parametrize(
    "text",
    [
        "0 50 1000",
        "0,50,1000,\r\n",
        "0, 50, 1000",
        "0;50;1000",
        "0,0;50,0;1000,0",
        "0,00\t50,00\t1000,00",
        "0.000 50.000 1000.000",
        "0.0e+00 5.0e+01 1.0E+03",
        "Liver, visit 2\n\nb-value\n0\n\n50\n1000\n;;\n",
        '"0","50","1000"',
        "b = [0 50 1000]  # s/mm2",
    ],
)
def test_parse_b_values_accepts_format_variants(text):
    assert parse_b_values(text, 3, "a.bval") == (0, 50, 1000)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0 50", "2 b-values for 3"),
        ("", "0 b-values"),
        ("0 5O 1000", "5O"),
        ("0 50 1,000", "thousands"),
        ("0 50 1.000", "thousands"),
        ("0 1,000", "2 b-values for 3"),
        ("0 0.05 1", "s/mm"),
        ("0 -50 1000", "s/mm"),
    ],
)
def test_parse_b_values_rejects_invalid_or_ambiguous_text(text, cause):
    with pytest.raises(Refusal, match=cause):
        parse_b_values(text, 3, "a.bval")


def test_reading_dicom_imports_no_heavy_library(tmp_path):
    dicom.save_datasets(dicom.make_pet() + dicom.make_ct(), tmp_path)
    code = f"import sys, lesionfield as lf; lf.read({str(tmp_path)!r}).ct.array; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"SimpleITK", "nibabel", "scipy", "numba"} & set(loaded)
