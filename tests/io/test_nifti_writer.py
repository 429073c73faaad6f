import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from lesionfield.io.nifti_writer import write_nifti, write_volume
from lesionfield.model import Grid, Volume


@pytest.mark.parametrize("seed", range(6))
def test_written_geometry_and_values_match_in_simpleitk(tmp_path, seed):
    rng = np.random.default_rng(seed)
    axes = Rotation.random(random_state=rng).as_matrix() * rng.choice([-1, 1], (3, 1))
    grid = Grid.of((4, 5, 6), rng.uniform(0.5, 5, 3), rng.normal(0, 300, 3), axes)
    values = rng.random(grid.shape, np.float32)
    write_volume(tmp_path / "a.nii.gz", Volume(grid, values))
    image = sitk.ReadImage(tmp_path / "a.nii.gz")
    np.testing.assert_array_equal(sitk.GetArrayFromImage(image), values)
    np.testing.assert_allclose(
        image.TransformIndexToPhysicalPoint((5, 2, 3)), grid.to_patient((3, 2, 5)), atol=1e-3
    )


@pytest.mark.parametrize("seed", range(12))
def test_written_header_is_valid_in_nibabel(tmp_path, seed):
    rng = np.random.default_rng(seed)
    rotation = Rotation.random(random_state=seed).as_matrix() if seed % 2 else rng.permutation(np.eye(3))
    grid = Grid.of(
        (2, 3, 4), rng.uniform(1, 5, 3), rng.normal(0, 99, 3), rotation * rng.choice([-1, 1], (3, 1))
    )
    dtype = (np.uint8, np.uint16, np.int16, np.float32)[seed % 4]
    write_nifti(
        tmp_path / "a.nii.gz", grid, [np.ones((4, 3, 4))], dtype, volumes=2, slope=0.5, description="SUV"
    )

    image = nibabel.load(tmp_path / "a.nii.gz")

    ras = np.diag([-1, -1, 1]) @ np.column_stack([*grid.steps[::-1], grid.origin])
    for affine in (image.get_qform(), image.get_sform()):
        np.testing.assert_allclose(affine[:3], ras, atol=2e-3)
    assert (image.shape, image.get_data_dtype(), image.header["descrip"]) == ((4, 3, 2, 2), dtype, b"SUV")
    assert (image.get_fdata() == 0.5).all() and image.header.get_xyzt_units()[0] == "mm"
    assert not nibabel.Nifti1Header.diagnose_binaryblock(image.header.binaryblock)
