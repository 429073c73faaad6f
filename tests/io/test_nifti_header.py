"""The header that `write_nifti` packs, against nibabel's."""

import nibabel
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from lesionfield.io.nifti_writer import write_nifti
from lesionfield.model import Grid
from lesionfield.model.grid import AXIAL, build_ras_affine

OBLIQUE = Rotation.from_rotvec((0.3, -1.1, 2.0)).as_matrix()


@pytest.mark.parametrize("axes", [AXIAL, np.negative(AXIAL), np.eye(3), OBLIQUE, -OBLIQUE])
@pytest.mark.parametrize(("dtype", "volumes"), [("u1", None), ("u2", None), ("i2", 2), ("f4", 2)])
def test_nibabel_reads_geometry_and_values(tmp_path, axes, dtype, volumes):
    grid = Grid.of((2, 3, 4), (3.3, 2, 1.5), (10, -20, 30), axes)
    values = np.arange((volumes or 1) * grid.size).reshape(-1, *grid.shape)

    write_nifti(tmp_path / "a.nii.gz", grid, values, dtype, volumes=volumes, slope=0.5, description="SUV")

    image = nibabel.load(tmp_path / "a.nii.gz")
    for affine, code in (image.header.get_qform(coded=True), image.header.get_sform(coded=True)):
        assert affine == pytest.approx(build_ras_affine(grid.steps, grid.origin), abs=1e-4) and code == 1
    assert np.array_equal(image.get_fdata().T, values.squeeze() / 2)
    assert (image.get_data_dtype(), image.header["descrip"], image.header.get_xyzt_units()[0]) == (
        dtype,
        b"SUV",
        "mm",
    )
