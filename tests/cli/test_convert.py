import numpy as np
import pytest
import SimpleITK as sitk
from click.testing import CliRunner

import lesionfield as lf
from lesionfield import phantoms
from lesionfield.cli import main
from lesionfield.io.nifti_writer import write_parts
from tests.support import dicom


def invoke_convert(directory, *args):
    return CliRunner().invoke(main, ["convert", str(directory / "in"), "-o", str(directory / "out"), *args])


def list_output_names(directory):
    return sorted(path.name for path in (directory / "out").iterdir())


def read_array(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


@pytest.mark.parametrize("slope", [1, 0.5])
def test_convert_preserves_suv_and_geometry(slope, tmp_path):
    hu = dicom.make_pattern() - 1500
    paths = dicom.save_datasets(
        dicom.make_pet() + dicom.set_attributes(dicom.make_ct(hu), RescaleSlope=slope), tmp_path / "in"
    )
    before = [path.read_bytes() for path in paths]
    assert invoke_convert(tmp_path).exit_code == 0
    assert list_output_names(tmp_path) == ["ct.nii.gz", "pet_suv.nii.gz"]
    pet, ct = tmp_path / "out/pet_suv.nii.gz", tmp_path / "out/ct.nii.gz"
    np.testing.assert_allclose(read_array(pet), dicom.make_suv(), rtol=1e-5)
    np.testing.assert_array_equal(read_array(ct), (hu + 1024) * slope - 1024)
    assert sitk.ReadImage(pet).TransformIndexToPhysicalPoint((1, 1, 1)) == (-7.5, -18, 33)
    assert lf.read(pet=pet, ct=ct).uptake.is_suv
    assert [path.read_bytes() for path in paths] == before


def test_pet_without_suv_is_not_named_suv(tmp_path):
    dicom.save_datasets(dicom.make_pet(PatientWeight=None), tmp_path / "in")
    assert "--weight-kg" in invoke_convert(tmp_path).output
    assert list_output_names(tmp_path) == ["pet.nii.gz"]
    assert not lf.read(pet=tmp_path / "out/pet.nii.gz").uptake.is_suv
    assert invoke_convert(tmp_path, "--weight-kg", "70").exit_code == 2
    assert invoke_convert(tmp_path, "--weight-kg", "70", "--overwrite").exit_code == 0
    assert list_output_names(tmp_path) == ["pet_suv.nii.gz"]


def test_convert_preserves_missing_slices(tmp_path):
    dicom.save_datasets(dicom.make_pet(), tmp_path / "in")[3].unlink()
    assert "missing" in invoke_convert(tmp_path).output
    assert lf.read(pet=tmp_path / "out/pet_suv.nii.gz").pet.missing_slices == (3,)


def test_convert_writes_adc_in_mm2_s_and_preserves_groups(tmp_path):
    dicom.save_datasets(dicom.make_dwi(0, 400) + dicom.make_dwi(0, 800, number=6, gain=1.5), tmp_path / "in")
    assert invoke_convert(tmp_path).exit_code == 0
    assert (tmp_path / "out/dwi.bval").read_text() == "0 400 0 800\n"
    np.testing.assert_allclose(read_array(tmp_path / "out/adc.nii.gz"), dicom.ADC_MM2_S, rtol=2e-3)
    assert [image.group for image in lf.read(dwi=tmp_path / "out/dwi.nii.gz").dwi] == [0, 1, 0, 1]


def test_unequal_gains_prevent_adc_after_conversion(tmp_path):
    dicom.save_datasets(
        dicom.make_dwi(0) + dicom.make_dwi(400, number=6) + dicom.make_dwi(800, number=7, gain=0.5),
        tmp_path / "in",
    )
    assert "gains differ" in invoke_convert(tmp_path).output
    assert list_output_names(tmp_path) == ["dwi.bval", "dwi.nii.gz"]
    assert [image.group for image in lf.read(dwi=tmp_path / "out/dwi.nii.gz").dwi] == [0, 1, 2]
    scan = lf.read(tmp_path / "in")
    write_parts(
        tmp_path / "mask.nii.gz",
        scan.grid,
        [lf.Volume(scan.grid, np.ones(scan.grid.shape, np.uint8))],
        np.uint8,
    )
    (lesion,) = lf.measure(scan, tmp_path / "mask.nii.gz").lesions
    assert {flag.code for flag in lesion.flags} - {"scan-edge"} == {"unequal-gains"}


def test_single_b_value_writes_no_adc(tmp_path):
    dicom.save_datasets(dicom.make_dwi(1000), tmp_path / "in")
    assert invoke_convert(tmp_path).exit_code == 0
    assert list_output_names(tmp_path) == ["dwi.bval", "dwi.nii.gz"]


def test_motion_correction_is_opt_in(tmp_path):
    phantoms.write_dicom(phantoms.simulate_liver_dwi(size="small", breathing_mm=8).scan, tmp_path / "in")

    def compute_similarity(*args):
        assert invoke_convert(tmp_path, "--overwrite", *args).exit_code == 0
        images = read_array(tmp_path / "out/dwi.nii.gz")
        return np.corrcoef(images[-2].ravel(), images[-1].ravel())[0, 1]

    assert compute_similarity("--motion-correct") > compute_similarity()
