"""Registration of real CTs under known rigid transforms and deformations."""

import numpy as np
import pytest

import lesionfield as lf
from benchmarks.deformation import Deformation
from lesionfield.registration import match_bodies, match_lesion, transform_points
from tests.support.external_validators import read_itk_mask
from tests.support.outlines import get_voxel_positions


def load_case(shared, name):
    directory = shared / "data/cases" / name
    return lf.read(ct=directory / "ct.nii.gz").ct, read_itk_mask(directory / "truth.nii.gz").trimmed()


@pytest.mark.parametrize("name", ["lung-gtv/gtv4", "sarcoma/STS_003"])
def test_match_lesion_error_is_below_one_millimetre(shared, name):
    ct, mask = load_case(shared, name)
    deformation, points = Deformation(7, ct.grid.centre), get_voxel_positions(mask)[::7]
    deformed_ct = deformation.simulate_ct(ct, (3, 2, 2))
    transform = match_lesion(ct, deformed_ct, match_bodies(ct, deformed_ct), mask, "GTV").transform
    assert (
        np.linalg.norm((transform_points(transform, points) - deformation.map_forward(points)).mean(axis=0))
        < 1
    )


@pytest.mark.parametrize(
    "names", [("lung-gtv/gtv3", "lung-gtv/gtv4"), ("sarcoma/STS_043", "sarcoma/STS_045")]
)
def test_match_bodies_rejects_different_patients(shared, names):
    with pytest.raises(lf.Refusal) as error:
        match_bodies(*(load_case(shared, name)[0] for name in names))
    assert error.value.code == "poor-match"
