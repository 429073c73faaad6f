"""Imported outlines, measured on a PET that is registered to a planning CT."""

import shutil
from dataclasses import replace

import pytest

import lesionfield as lf
from lesionfield import phantoms
from tests.support.external_validators import to_itk_image


@pytest.fixture(scope="module")
def visit(tmp_path_factory):
    """The PET/CT's result, the registered scan and the truth on its CT. Both CTs have the same grid."""
    directory, first = tmp_path_factory.mktemp("visit"), phantoms.simulate_lung_pet_ct(size="small")
    later = phantoms.simulate_lung_pet_ct(
        2, size="small", motion=phantoms.make_rigid_transform((12, -9, 20), (1, 0, 3))
    )
    phantoms.write_dicom(first.scan, directory / "first")
    phantoms.write_dicom(replace(later.scan, pet=None), directory / "planning")
    lf.measure(lf.read(directory / "first"), to_itk_image(first.truth)).save(
        directory / "out", export=["rtstruct", "seg"]
    )
    return (
        directory / "out",
        lf.read(pet=directory / "first/pet", ct=directory / "planning", register=True),
        later.truths[0],
    )


@pytest.mark.parametrize("name", ["", "mask.nii.gz", "rtstruct.dcm", "seg.dcm"])
def test_outline_from_pet_ct_is_transformed_with_registered_pet(visit, name):
    result_directory, scan, truth = visit
    (lesion,) = lf.measure(scan, result_directory / name).lesions
    assert truth.dice(lesion.mask) > 0.85
    assert lesion.measurements.suv_mean == pytest.approx(
        lf.load(result_directory).lesions[0].measurements.suv_mean, rel=0.05
    )


def test_outline_on_planning_ct_is_not_transformed(visit):
    _, scan, truth = visit
    assert truth.dice(lf.measure(scan, to_itk_image(truth.mask)).lesions[0].mask) == 1


def test_mask_with_unknown_frame_requires_drawn_on(visit, tmp_path):
    result_directory, scan, truth = visit
    copy = shutil.copy(result_directory / "mask.nii.gz", tmp_path / "gtv.nii.gz")
    with pytest.raises(lf.Refusal) as error:
        lf.measure(scan, copy)
    assert error.value.code == "mask-frame-unknown"
    lf.measure(scan, copy, drawn_on="pet").save(tmp_path / "again")
    assert truth.dice(lf.replay(tmp_path / "again", scan).lesions[0].mask) > 0.85
