"""Voxel positions in the patient are invariant to slice order, orientation, spacing and encoding."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pydicom
import pytest
from pydicom import uid
from scipy.spatial.transform import Rotation

import lesionfield as lf
from lesionfield.io import voxels
from lesionfield.io.dicom.file import DicomFile
from lesionfield.model import Grid, Volume
from tests.support import dicom
from tests.support.dicom import GRID

SYNTAXES = [
    uid.ImplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
    uid.DeflatedExplicitVRLittleEndian,
    uid.RLELossless,
    uid.JPEGLosslessSV1,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
]
WIDE = Grid.of((4, 36, 40), (3, 2, 2.5))  # the JPEG 2000 encoder needs 32 pixels


def compute_ramp(positions):
    return np.asarray(positions) @ (4.0, 6.0, 10.0)


def get_voxel_centres(grid):
    return grid.to_patient(np.moveaxis(np.indices(grid.shape), 0, -1))


def read_ramp_ct(directory, positions, grid=GRID):
    """Write and read a CT with slices at `positions`, whose values are a linear function of position."""
    in_plane_offsets = get_voxel_centres(grid)[0] - grid.origin
    dicom.save_datasets(
        dicom.make_ct(
            compute_ramp(np.asarray(positions)[:, None, None] + in_plane_offsets), grid, positions=positions
        ),
        directory,
    )
    return dicom.read_paths(directory)


def make_axial_positions(heights_mm):
    return np.array(GRID.origin) + np.outer(heights_mm, (0, 0, 1))


@pytest.mark.parametrize("is_enhanced", [False, True])
@pytest.mark.parametrize("syntax", SYNTAXES, ids=lambda syntax: syntax.keyword)
def test_transfer_syntaxes(syntax, is_enhanced, tmp_path):
    hu = dicom.make_pattern(WIDE) - 1650  # some stored values are negative
    slices = dicom.make_ct(hu, WIDE)
    dicom.save_datasets(dicom.make_enhanced(slices) if is_enhanced else slices, tmp_path, syntax)
    ct = dicom.read_paths(tmp_path).ct
    np.testing.assert_array_equal(ct.array, hu)
    assert ct.grid.matches(WIDE)
    assert [frame.number for frame in ct.series.frames] == ([1, 2, 3, 4] if is_enhanced else [None] * 4)
    assert ct.series.frames[0].header().PatientID == "ID4711"


def test_files_without_a_preamble_and_with_unused_bits(tmp_path):
    for number, dataset in enumerate(
        dicom.make_ct(np.full(GRID.shape, 0x7005 - 1024), BitsStored=12, HighBit=11)
    ):
        pydicom.dcmwrite(tmp_path / str(number), dataset, implicit_vr=True)
    assert (dicom.read_paths(tmp_path).ct.array == 5 - 1024).all()


def test_monochrome1_is_not_inverted(tmp_path):
    dicom.save_datasets(dicom.make_ct(PhotometricInterpretation="MONOCHROME1"), tmp_path)
    np.testing.assert_array_equal(dicom.read_paths(tmp_path).ct.array, dicom.make_pattern())


@pytest.mark.parametrize("is_enhanced", [False, True])
def test_instance_numbers_and_frames_out_of_spatial_order(is_enhanced, tmp_path):
    slices = dicom.make_pet(dicom.compute_bq_per_suv(3600) * np.arange(1, 9))
    slices = dicom.number_instances([slices[index] for index in (3, 0, 7, 1, 6, 2, 5, 4)])
    dicom.save_datasets(dicom.make_enhanced(slices) if is_enhanced else slices, tmp_path)
    pet = dicom.read_paths(tmp_path).pet
    assert pet.grid.matches(GRID)
    np.testing.assert_allclose(pet.array, dicom.make_suv() * np.arange(1, 9)[:, None, None], rtol=1e-5)


def test_gantry_tilt(tmp_path):
    tilted = Grid.of(
        (8, 30, 10), (3, 2, 2.5), GRID.origin, Rotation.from_euler("x", 20, True).apply(GRID.axes)
    )
    scan = read_ramp_ct(tmp_path, make_axial_positions(np.arange(8) * 3.0), tilted)
    inside = np.s_[:, 5:-5]
    np.testing.assert_allclose(
        scan.ct.array[inside], compute_ramp(get_voxel_centres(scan.grid))[inside], atol=0.51
    )
    assert scan.grid.spacing_mm[0] == pytest.approx(3 * np.cos(np.radians(20)))
    assert "tilted" in scan.flags[0]
    np.testing.assert_allclose(
        [frame.position for frame in scan.ct.series.frames], make_axial_positions(np.arange(8) * 3.0)
    )


@pytest.mark.parametrize(
    "gaps_mm",
    [
        [2] * 5 + [4] * 5,
        [5] * 4 + [1.25] * 8 + [3] * 4,
        [3, 2.5, 3.2, 2.8, 3, 3.5],
        [2, 1.5, 4.5, 2.4, 3, 1.8, 2.2, 5],
    ],
)
def test_uneven_spacing_preserves_slice_positions(gaps_mm, tmp_path):
    scan = read_ramp_ct(tmp_path, make_axial_positions(np.cumsum([0, *gaps_mm])))
    np.testing.assert_allclose(scan.ct.array, compute_ramp(get_voxel_centres(scan.grid)), atol=0.51)
    assert np.ptp(scan.grid.corners()[:, 2]) == pytest.approx(sum(gaps_mm))
    assert not scan.ct.missing_slices
    assert "unevenly" in scan.flags[0]


def test_rounded_positions_are_not_uneven(tmp_path):
    scan = read_ramp_ct(tmp_path, make_axial_positions(np.round(np.arange(40) * 0.625, 2)))
    assert scan.grid.shape[0] == 40 and not scan.flags


def test_pet_values_are_never_interpolated(tmp_path):
    heights = np.cumsum([0, 3, 2.5, 3.2, 2.8, 3, 3.5, 3])
    dicom.save_datasets(
        dicom.make_pet(
            1, Units="GML", positions=make_axial_positions(heights) + np.outer(heights, (0, 0.3, 0))
        ),
        tmp_path,
    )
    assert set(np.rint(dicom.read_paths(tmp_path).pet.array * 1000).flat) <= set(dicom.make_pattern().flat)


@pytest.mark.parametrize("removed", [(4,), (1,), (5, 6, 7, 8, 9, 10, 11), (3, 5), (2, 14)])
def test_missing_slices_and_bed_positions_are_marked_missing(removed, tmp_path):
    scan = read_ramp_ct(tmp_path, make_axial_positions(np.delete(np.arange(16) * 3.0, removed)))
    assert scan.ct.missing_slices == removed and scan.grid.shape[0] == 16
    np.testing.assert_allclose(scan.ct.array, compute_ramp(get_voxel_centres(scan.grid)), atol=0.51)
    assert "missing" in scan.flags[0]


def make_sphere_pet(grid, centre):
    return 0.5 + 8 / (1 + np.exp(grid.distances_mm(centre) - 11))


def test_segment_rejects_gap_only_within_lesion(tmp_path):
    grid = Grid.centred((0, 0, 0), (41, 24, 24), (3, 3, 3))
    paths = dicom.save_datasets(dicom.make_pet(grid=grid, values=make_sphere_pet(grid, (0, 0, 0))), tmp_path)
    prompt = {"at": (0, 0, 0), "box": ((-24,) * 3, (24,) * 3), "method": "threshold"}
    expected_ml = lf.segment(lf.read(tmp_path), **prompt).measurements.volume_ml
    paths[2].unlink()
    assert lf.segment(lf.read(tmp_path), **prompt).measurements.volume_ml == expected_ml
    paths[22].unlink()
    with pytest.raises(lf.Refusal, match="missing"):
        lf.segment(lf.read(tmp_path), **prompt)


@pytest.mark.parametrize("method", ["auto", "threshold"])
@pytest.mark.parametrize("seed", range(8))
def test_mask_is_invariant_to_slice_order_orientation_and_encoding(seed, method, tmp_path):
    rng = np.random.default_rng(seed)
    grid = Grid.centred(rng.normal(0, 100, 3), (32,) * 3, (2, 2.5, 3), Rotation.random(rng=rng).as_matrix())
    centre = grid.centre + rng.normal(0, 3, 3)
    original = Volume(grid, np.round(make_sphere_pet(grid, centre) * rng.normal(1, 0.03, grid.shape), 3))
    prompt = {"at": centre, "box": grid.to_patient([(3,) * 3, (28,) * 3]), "method": method}
    expected = lf.segment(lf.Scan(original), **prompt).mask

    order, signs = rng.permutation(3), rng.choice([-1, 1], (3, 1))
    reoriented = Grid.centred(
        grid.centre, grid.shape, np.array(grid.spacing_mm)[order], np.array(grid.axes)[order] * signs
    )
    slices = dicom.make_pet(grid=reoriented, values=original.sample(reoriented, nearest=True))
    rng.shuffle(slices)
    slices = dicom.number_instances(slices)
    dicom.save_datasets(
        dicom.make_enhanced(slices) if seed % 2 else slices, tmp_path, SYNTAXES[seed % len(SYNTAXES)]
    )
    actual = lf.segment(lf.read(tmp_path), **prompt).mask
    assert expected.array.sum() > 200
    np.testing.assert_array_equal(actual.mask_on(grid), expected.mask_on(grid))


def test_region_read_decodes_only_required_slices_within_cache_budget(tmp_path, monkeypatch):
    dicom.save_datasets(dicom.make_ct(), tmp_path)
    decoded, decode = [], DicomFile.decode_frame
    monkeypatch.setattr(
        DicomFile, "decode_frame", lambda file, frame: decoded.append(file) or decode(file, frame)
    )
    monkeypatch.setattr(voxels, "CACHE_BYTES", 3 * 12 * 10 * 2)
    ct = dicom.read_paths(tmp_path).ct
    decoded.clear()
    for _ in range(2):
        np.testing.assert_array_equal(ct.read(np.s_[2:4, 1:5, 3:]), dicom.make_pattern()[2:4, 1:5, 3:])
    assert len(decoded) == 2
    with ThreadPoolExecutor(4) as pool:
        assert all(
            np.array_equal(array, dicom.make_pattern()) for array in pool.map(lambda _: ct.array, range(16))
        )
    assert len(decoded) > 8
    other = dicom.read_paths(tmp_path).ct
    assert other.array.size and not ct.voxels._cache and len(other.voxels._cache) == 3  # one budget for all
    with voxels.disable_caching():
        assert np.array_equal(ct.array, dicom.make_pattern()) and len(other.voxels._cache) == 3
