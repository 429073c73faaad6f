"""Structure sets that lesionfield wrote, read back with and without their images."""

import pydicom
import pytest

import lesionfield as lf
from lesionfield.io.labels import read_labels
from tests.support.outlines import (
    compute_ml,
    compute_sphere_depth,
    has_same_voxels,
    make_ct_grid,
    make_result,
    write_ct,
)


def export_rtstruct(directory, scan, depth):
    result = make_result(scan, {"GTV": depth}, blur_mm=0)
    result.save(directory / "result", export=["rtstruct"])
    return next((directory / "result").glob("*.dcm")), result.lesions[0].mask


@pytest.mark.parametrize("first", [0, 1])
def test_contours_removed_by_other_program_are_interpolated(tmp_path, first):
    scan = write_ct(tmp_path / "ct")
    path, mask = export_rtstruct(tmp_path, scan, compute_sphere_depth(scan.grid, 30))
    dataset = pydicom.dcmread(path)
    roi = dataset.ROIContourSequence[0]
    roi.ContourSequence = roi.ContourSequence[first::2]
    dataset.save_as(tmp_path / "sparse.dcm")
    (label,) = read_labels(tmp_path / "sparse.dcm", scan)
    assert compute_ml(label.mask) == pytest.approx(compute_ml(mask), rel=0.04)
    assert lf.compare(tmp_path / "sparse.dcm", path)["dice"] > 0.95


def test_gaps_in_unedited_structure_are_not_filled(tmp_path):
    scan = write_ct(tmp_path / "ct")
    depth = compute_sphere_depth(scan.grid, 30)
    depth[::2] = -1
    path, mask = export_rtstruct(tmp_path, scan, depth)
    assert has_same_voxels(read_labels(path, scan)[0].mask, mask)


@pytest.mark.parametrize("transition", [8, 11, 14])
@pytest.mark.parametrize("thickness", [2, 3])
@pytest.mark.parametrize("writer", ["lesionfield", "other"])
def test_uneven_slices_keep_their_volume_without_images(tmp_path, transition, thickness, writer):
    grid = make_ct_grid(spacing_mm=(1.5, 1, 1), shape=(36, 44, 44))
    indices = [*range(transition + 6, -1, -thickness)[::-1], *range(transition + 7, 36)]
    scan = write_ct(tmp_path / "ct", grid, places=indices)
    path, mask = export_rtstruct(tmp_path, scan, compute_sphere_depth(scan.grid, 30))
    dataset = pydicom.dcmread(path)
    dataset.StructureSetROISequence[0].ROIGenerationDescription = writer
    dataset.save_as(tmp_path / "copy.dcm")
    for reference in (tmp_path / "result/mask.nii.gz", tmp_path / "copy.dcm"):
        scores = lf.compare(tmp_path / "copy.dcm", reference)
        assert scores["volume_ml"] == pytest.approx(compute_ml(mask), rel=0.03)
        assert scores["dice"] > 0.95
