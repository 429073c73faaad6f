import numpy as np
import pytest
import SimpleITK as sitk

import lesionfield as lf
from lesionfield import phantoms
from tests.support import external_validators

OBLIQUE = phantoms.make_rigid_transform(degrees=(8, -5, 12))[:3, :3] @ np.diag([-1, 1, 1]) @ np.eye(3)[::-1]


@pytest.fixture(scope="module")
def dicom_phantoms(tmp_path_factory):
    by_name = {
        "lung": phantoms.simulate_lung_pet_ct(size="small"),
        "liver": phantoms.simulate_liver_dwi(size="small", axes=OBLIQUE.T),
    }
    return {
        name: (phantom, phantoms.write_dicom(phantom.scan, tmp_path_factory.mktemp(name)))
        for name, phantom in by_name.items()
    }


def test_noise_is_determined_by_seed():
    first, repeated, other = (
        phantoms.simulate_liver_dwi(seed, size="small", b_values=(0,)).scan for seed in (1, 1, 2)
    )
    assert first.fingerprint == repeated.fingerprint != other.fingerprint


def test_truth_follows_body_motion_and_lesion_size():
    moved, shrunk = (
        phantoms.make_rigid_transform((10, -20, 5), (4, 0, 9)),
        phantoms.LUNG_TUMOUR.treated(diameter=0.5),
    )
    before, after = (
        phantoms.simulate_lung_pet_ct(size="small"),
        phantoms.simulate_lung_pet_ct(size="small", tumours=[shrunk], motion=moved),
    )
    assert after.click == pytest.approx((moved @ (*before.click, 1))[:3], abs=0.06)
    assert after.truth.array.sum() / before.truth.array.sum() == pytest.approx(1 / 8, rel=0.15)
    assert np.median(after.scan.ct.sample(after.truth.grid)[after.truth.array]) > -50


def test_lesion_signal_decays_at_true_adc():
    phantom = phantoms.simulate_liver_dwi(size="small", noise=0, breathing_mm=0, b_values=(0, 800))
    low, high = (image.volume.array[phantom.scan.grid.nearest(phantom.click)] for image in phantom.scan.dwi)
    assert np.log(low / high) / 800 == pytest.approx(phantom.truths[0].tumour.adc_mm2_s, rel=0.01)


@pytest.mark.parametrize("name", ["lung", "liver"])
def test_dicom_round_trip_preserves_scan(dicom_phantoms, name):
    phantom, directory = dicom_phantoms[name]
    scan = lf.read(directory)
    assert scan.images.keys() == phantom.scan.images.keys()
    assert scan.flags == ()
    for key, image in phantom.scan.images.items():
        np.testing.assert_allclose(scan.images[key].sample(image.grid, nearest=True), image.array, atol=0.005)
    assert scan.uptake.lean_factor == pytest.approx(phantom.scan.uptake.lean_factor)


def test_gdcm_reads_ct_at_same_position(dicom_phantoms):
    phantom, directory = dicom_phantoms["lung"]
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory / "ct")))
    assert image.GetOrigin() == pytest.approx(phantom.scan.grid.origin)
    assert np.array_equal(sitk.GetArrayFromImage(image), phantom.scan.ct.array)


@pytest.mark.parametrize(("name", "series"), [("lung", "ct"), ("lung", "pet"), ("liver", "dwi")])
def test_dicom_passes_dciodvfy(dicom_phantoms, name, series):
    output = external_validators.run_program(
        "dciodvfy", dicom_phantoms[name][1] / series / "0010.dcm", check=False
    )
    assert [line for line in output.splitlines() if "Error" in line] == []
