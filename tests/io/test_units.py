"""An image whose values do not match its modality is rejected."""

import nibabel
import numpy as np
import pytest

from lesionfield import phantoms
from tests.support import dicom


@pytest.fixture(scope="module")
def lung():
    scan = phantoms.simulate_lung_pet_ct(size="small").scan
    return scan.ct.array.astype(np.float32), scan.pet.array


def make_image(values, spacing_mm=4.0):
    return nibabel.Nifti1Image(np.asarray(values, np.float32).T, np.diag([spacing_mm] * 3 + [1]))


NOT_HU = {
    "stored values": lambda hu, suv: hu + 1024,
    "shifted twice": lambda hu, suv: hu - 1024,
    "windowed to a byte": lambda hu, suv: np.rint((hu.clip(-160, 240) + 160) * 255 / 400),
    "from 0 to 1": lambda hu, suv: (hu - hu.min()) / np.ptp(hu),
    "standard scores": lambda hu, suv: (hu - hu.mean()) / hu.std(),
    "a PET in SUV": lambda hu, suv: suv,
    "a PET in Bq/mL": lambda hu, suv: suv * 4000,
}


@pytest.mark.parametrize("spacing_mm", [0.5, 4.0])
@pytest.mark.parametrize("name", NOT_HU)
def test_read_rejects_ct_not_in_hu(name, spacing_mm, lung):
    assert dicom.get_error_code(ct=make_image(NOT_HU[name](*lung), spacing_mm)) == "not-hounsfield"


def test_read_accepts_cropped_or_padded_ct_in_hu(lung):
    rng = np.random.default_rng(0)
    padded = np.pad(lung[0], [(0, 0), (20, 20), (20, 20)], constant_values=-3024)
    for hu in (lung[0], padded, rng.normal(110, 15, (9, 30, 30)), rng.normal(-850, 30, (9, 30, 30))):
        np.testing.assert_allclose(dicom.read_paths(ct=make_image(hu, 1.0)).ct.array, hu, rtol=1e-6)


@pytest.mark.parametrize(
    "attributes", [{"RescaleIntercept": 0}, {"RescaleIntercept": None}, {"RescaleType": "MGML"}]
)
def test_read_rejects_dicom_ct_not_in_hu(attributes, tmp_path):
    dicom.save_datasets(dicom.set_attributes(dicom.make_ct(), **attributes) + dicom.make_pet(), tmp_path)
    assert dicom.get_error_code(tmp_path) == "not-hounsfield"
    assert dicom.read_paths(tmp_path, ct="none").uptake.is_suv


def test_read_rejects_ct_as_other_modality(lung):
    for key in ("pet", "adc"):
        assert dicom.get_error_code(**{key: make_image(lung[0])}) == "wrong-modality"


def test_bq_ml_values_declared_as_suv_give_no_suv(lung):
    assert dicom.get_flag_codes(dicom.read_paths(pet=make_image(lung[1] * 4000), pet_units="suv")) == [
        "no-suv"
    ]
