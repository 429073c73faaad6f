import numpy as np
import pytest
from scipy.spatial.distance import pdist
from skimage.measure import marching_cubes

import lesionfield as lf
from lesionfield.errors import Refusal
from lesionfield.measurement import measure_lesion
from lesionfield.measurement.size import find_axial_diameter_ends
from lesionfield.model import Grid, Scan, Volume
from tests.support.measuring import ORIENTATIONS


def measure_mask(mask):
    return measure_lesion(Scan(ct=Volume(mask.grid, np.zeros(mask.grid.shape))), mask).measurements


@pytest.mark.parametrize("seed", range(12))
def test_diameters_match_marching_cubes_mesh(seed):
    rng = np.random.default_rng(seed)
    grid = Grid.of(rng.integers(1, 12, 3), rng.uniform(0.5, 5, 3))
    voxels = rng.random(grid.shape) < rng.uniform(0.05, 0.9)
    voxels.flat[0] = True
    vertices = marching_cubes(np.pad(voxels, 1), 0.5, method="lorensen")[0].astype(float)
    in_planes = [vertices[vertices[:, 0] == plane + 1] for plane in np.flatnonzero(voxels.any(axis=(1, 2)))]

    measurements = measure_mask(Volume(grid, voxels))

    assert measurements.volume_ml == pytest.approx(voxels.sum() * grid.voxel_ml)
    assert measurements.longest_diameter_mm == pytest.approx(pdist(vertices * grid.spacing_mm).max())
    widest = max(pdist(points * grid.spacing_mm).max() for points in in_planes)
    assert measurements.longest_axial_diameter_mm == pytest.approx(widest)
    ends = np.array(find_axial_diameter_ends(Volume(grid, voxels)))
    assert (np.linalg.norm(ends[0] - ends[1]), ends[0, 2]) == pytest.approx((widest, ends[1, 2]))
    assert all(np.isclose(vertices - 1, end).all(axis=1).any() for end in grid.to_index(ends))


@pytest.mark.parametrize("name", ["axial", "flipped", "sagittal"])
def test_axial_diameter_is_independent_of_storage_order(name):
    grid = Grid.centred((0, 0, 0), (70, 70, 70), (1, 1, 1), ORIENTATIONS[name])
    positions = grid.to_patient(np.moveaxis(np.indices(grid.shape), 0, -1))
    measurements = measure_mask(Volume(grid, np.linalg.norm(positions / (10, 20, 30), axis=-1) <= 1))
    assert measurements.longest_axial_diameter_mm == pytest.approx(40, abs=1)
    assert measurements.longest_diameter_mm == pytest.approx(60, abs=1)
    assert measurements.volume_ml == pytest.approx(4 / 3 * np.pi * 6, rel=0.01)


def test_mean_hu_uses_only_mask_voxels():
    grid = Grid.of((3, 3, 3), (1, 1, 1))
    ct = np.arange(27, dtype=np.int16).reshape(grid.shape) - 20
    measurements = measure_lesion(Scan(ct=Volume(grid, ct)), Volume(grid, ct % 20 == 0)).measurements
    assert measurements.hu_mean == -10
    assert "suv_max" not in measurements.as_dict()


def test_empty_mask_is_rejected():
    with pytest.raises(Refusal, match="empty"):
        measure_mask(Volume(Grid.of((2, 2, 2), (1, 1, 1)), np.zeros((2, 2, 2), bool)))


@pytest.mark.parametrize(("outline", "roi"), [("mask.nii.gz", None), ("dicom/RS/DCM_RS_00060.dcm", "GTV-1")])
def test_real_lung_tumour_volume_matches_reference(shared, outline, roi):
    directory = shared / "data" / "scans" / "lung-ct"
    (lesion,) = lf.measure(lf.read(directory / "dicom"), directory / outline, roi).lesions
    assert lesion.measurements.volume_ml == pytest.approx(358.7, abs=0.1)
