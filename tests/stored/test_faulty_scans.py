"""A result whose scan only an earlier release accepted keeps its outlines but not its intensities."""

import nibabel
import numpy as np
import pytest

import lesionfield as lf
from lesionfield.io.deferred_errors import collect_validation_errors


def write_nifti(path, values, qform_shift_mm=0.0):
    image = nibabel.Nifti1Image(values.astype(np.float32), np.diag([4.0, 4, 4, 1]))
    image.set_qform(nibabel.affines.from_matvec(4 * np.eye(3), [qform_shift_mm, 0, 0]), code=1)
    image.set_sform(np.diag([4.0, 4, 4, 1]), code=1)
    nibabel.save(image, path)
    return path


SPHERE = np.linalg.norm(np.indices((40, 40, 24)).T - (20, 20, 12), axis=-1).T < 5


def write_shifted_qform(directory):
    return {"pet": write_nifti(directory / "pet.nii", 1 + 7 * SPHERE, 10.0), "pet_units": "suv"}


def write_ct_without_intercept(directory):
    return {
        "ct": write_nifti(directory / "ct.nii", 24 + 1030 * SPHERE + 2000 * (np.indices(SPHERE.shape)[0] < 4))
    }


def write_swapped_b_values(directory):
    images = np.stack([400 + 300 * SPHERE, 1000 + 300 * SPHERE], axis=-1)
    return {"dwi": write_nifti(directory / "dwi.nii", images), "b_values": (0, 800)}


@pytest.mark.parametrize(
    ("write_scan", "code"),
    [
        (write_shifted_qform, "qform-against-sform"),
        (write_ct_without_intercept, "not-hounsfield"),
        (write_swapped_b_values, "signal-rises"),
    ],
)
def test_result_on_faulty_scan_loads_with_outline_and_size_only(tmp_path, write_scan, code):
    read_options = write_scan(tmp_path)
    with collect_validation_errors():
        original = lf.measure(lf.read(**read_options), write_nifti(tmp_path / "mask.nii", SPHERE))
    original.save(tmp_path / "result")

    for open_result in (lf.load, lf.refresh):
        (lesion,) = open_result(tmp_path / "result").lesions
        assert lesion.digest == original.lesions[0].digest
        measurements = lesion.measurements
        assert measurements.volume_ml == pytest.approx(SPHERE.sum() * 0.064)
        assert (measurements.suv_max, measurements.hu_mean, measurements.adc_mean_mm2_s) == (None, None, None)
        assert [flag.parameters["cause"].code for flag in lesion.flags if flag.code == "faulty-scan"] == [
            code
        ]

    with pytest.raises(lf.Refusal) as refusal:
        lf.read(**read_options)
    assert refusal.value.code == code
    with pytest.raises(lf.Refusal, match="cannot be opened"):
        lf.replay(tmp_path / "result")
