import subprocess
import sys

import numpy as np
import pydicom
import pytest
from matplotlib.path import Path
from scipy.ndimage import gaussian_filter

from lesionfield.export import write_exports
from lesionfield.io.labels import read_labels
from lesionfield.model.flags import Flag
from lesionfield.model.palette import get_label_colour
from tests.support import external_validators
from tests.support.outlines import (
    AXES,
    CENTRE,
    compute_area_mm2,
    compute_dice,
    compute_ml,
    compute_shell_depth,
    compute_sphere_depth,
    get_voxel_positions,
    has_same_voxels,
    make_ct_grid,
    make_result,
    read_polygons,
    write_ct,
)


def export_rtstruct(result, directory):
    (path,) = write_exports(result, ["rtstruct"], directory)
    return pydicom.dcmread(path)


def compute_enclosed_ml(rtstruct, thickness_mm, number=1):
    return sum(map(compute_area_mm2, read_polygons(rtstruct, number))) * thickness_mm / 1000


@pytest.fixture(scope="module")
def ct(tmp_path_factory):
    return write_ct(tmp_path_factory.mktemp("scan") / "ct")


@pytest.mark.parametrize("spacing_mm", [(1, 0.7, 0.7), (3, 0.98, 0.98), (3.27, 4.69, 4.69), (5, 1.5, 2)])
@pytest.mark.parametrize("blur_mm", [0, 2])
def test_plastimatch_rasterises_contours_to_mask(tmp_path, spacing_mm, blur_mm):
    shape = np.rint(np.array([44, 44, 110]) / spacing_mm)
    scan = write_ct(tmp_path / "ct", make_ct_grid(spacing_mm=spacing_mm, shape=shape))
    offsets = {10: (-45, 0.7, 1.1), 16: (-26, 2.2, -0.6), 24: (-2, -1.3, 0.4), 36: (33, 0.2, 0.9)}
    spheres = {
        f"d{mm}": compute_sphere_depth(scan.grid, mm, CENTRE + offset) for mm, offset in offsets.items()
    }
    result = make_result(scan, spheres, blur_mm=blur_mm)
    rtstruct = export_rtstruct(result, tmp_path)
    rasterised = external_validators.rasterise_with_plastimatch(tmp_path / "rtstruct.dcm", tmp_path / "ct")
    for number, lesion in enumerate(result.lesions, 1):
        assert has_same_voxels(rasterised[lesion.name], lesion.mask)  # so Dice is 1, with no half-voxel shift
        assert compute_enclosed_ml(rtstruct, spacing_mm[0], number) == pytest.approx(
            compute_ml(lesion.mask), rel=0.005
        )


@pytest.mark.parametrize("axes", AXES)
def test_holes_and_islands_round_trip_in_any_orientation(tmp_path, axes):
    scan = write_ct(tmp_path / "ct", make_ct_grid(axes))
    result = make_result(scan, {"shell": compute_shell_depth(scan.grid, CENTRE + np.array([4, -3, 2]))})
    mask = result.lesions[0].mask
    assert compute_enclosed_ml(export_rtstruct(result, tmp_path), 2.5) == pytest.approx(
        compute_ml(mask), rel=0.005
    )
    assert has_same_voxels(read_labels(tmp_path / "rtstruct.dcm", scan)[0].mask, mask)
    assert has_same_voxels(
        external_validators.rasterise_with_plastimatch(tmp_path / "rtstruct.dcm", tmp_path / "ct")["shell"],
        mask,
    )


@pytest.mark.parametrize("seed", range(6))
def test_random_shapes_rasterise_to_their_mask(ct, tmp_path, seed):
    """Noise produces isolated voxels, adjacent holes, voxels on the image border and corner contacts."""
    noise = gaussian_filter(
        np.random.default_rng(seed).normal(size=(3, *ct.grid.shape[1:])), (0, seed / 4, seed / 4)
    )
    depth = np.full(ct.grid.shape, -9.0)
    depth[:3] = noise / noise.std() + 0.6 * (seed % 3 - 1)
    result = make_result(ct, {"noise": depth}, blur_mm=seed % 2)
    rtstruct = export_rtstruct(result, tmp_path)
    assert compute_enclosed_ml(rtstruct, 2.5) == pytest.approx(compute_ml(result.lesions[0].mask), rel=0.005)
    assert has_same_voxels(read_labels(tmp_path / "rtstruct.dcm", ct)[0].mask, result.lesions[0].mask)
    rasterised, centres = np.zeros(ct.grid.shape, int), np.argwhere(np.ones(ct.grid.shape[1:]))
    for ring in map(ct.grid.to_index, read_polygons(rtstruct)):
        assert len(np.unique(ring, axis=0)) >= 3
        rasterised[round(ring[0, 0])] += (
            Path(ring[:, 1:]).contains_points(centres).reshape(rasterised.shape[1:])
        )
    assert np.array_equal(rasterised, depth >= 0)


def test_contours_follow_the_membership_between_voxels(tmp_path):
    scan = write_ct(tmp_path / "ct", make_ct_grid(spacing_mm=(4, 4, 4), shape=(15, 16, 16)))

    def compute_error_mm(blur_mm):
        points = np.vstack(
            read_polygons(
                export_rtstruct(
                    make_result(scan, {"ball": compute_sphere_depth(scan.grid, 41)}, blur_mm=blur_mm),
                    tmp_path,
                )
            )
        )
        return np.abs(np.linalg.norm(points - CENTRE, axis=1) - 20.5).mean()

    assert compute_error_mm(blur_mm=4) < 0.2 < 0.5 < compute_error_mm(blur_mm=0)


def test_one_voxel_and_one_row_are_polygons_not_points_or_lines(ct, tmp_path):
    voxel, row = np.full((2, *ct.grid.shape), -1.0)
    voxel[3, 5, 5] = row[7, 9, 4:6] = 1
    result = make_result(ct, {"voxel": voxel, "row": row}, blur_mm=0)
    rtstruct = export_rtstruct(result, tmp_path)
    for number, lesion in enumerate(result.lesions, 1):
        assert len(read_polygons(rtstruct, number)[0]) >= 4
        assert compute_enclosed_ml(rtstruct, 2.5, number) == pytest.approx(compute_ml(lesion.mask), rel=0.01)


@pytest.mark.parametrize(
    "geometry",
    [
        {"tilt": 0.7},
        {"places": [0, 2, 4, 6, 8, 10, *range(11, 24)]},
        {"places": [*np.arange(0, 12, 1.3), *np.arange(12.5, 24, 0.8)], "tilt": -0.4},
        {"places": [0, 1, 2, 3, 4, *range(5, 20), 22, 23]},
        {"enhanced": True},
    ],
    ids=["tilted", "two spacings", "tilted and uneven", "a gap elsewhere", "enhanced"],
)
def test_each_contour_lies_on_its_referenced_slice(tmp_path, geometry):
    scan = write_ct(tmp_path / "ct", **geometry)
    result = make_result(scan, {"ball": compute_sphere_depth(scan.grid, 30)})
    rtstruct, mask = export_rtstruct(result, tmp_path), result.lesions[0].mask
    heights = {}
    for file in map(pydicom.dcmread, (tmp_path / "ct").iterdir()):
        for number, groups in enumerate(file.get("PerFrameFunctionalGroupsSequence", []), 1):
            heights[file.SOPInstanceUID, number] = groups.PlanePositionSequence[0].ImagePositionPatient[2]
        if "ImagePositionPatient" in file:
            heights[file.SOPInstanceUID, None] = file.ImagePositionPatient[2]
    ordered = sorted(heights.values())
    thickness = dict(zip(ordered, np.gradient(ordered), strict=True))
    volumes, centres = [], []
    for contour, ring in zip(
        rtstruct.ROIContourSequence[0].ContourSequence, read_polygons(rtstruct), strict=True
    ):
        (image,) = contour.ContourImageSequence
        height = heights[image.ReferencedSOPInstanceUID, image.get("ReferencedFrameNumber")]
        assert ring[:, 2] == pytest.approx(height, abs=1e-3)
        volumes.append(compute_area_mm2(ring) * thickness[height] / 1000)
        centres.append((ring.min(axis=0) + ring.max(axis=0)) / 2)
    assert sum(volumes) == pytest.approx(compute_ml(mask), rel=0.005)
    assert np.average(centres, axis=0, weights=volumes) == pytest.approx(
        get_voxel_positions(mask).mean(axis=0), abs=0.3
    )
    round_trip_mask = read_labels(tmp_path / "rtstruct.dcm", scan)[0].mask
    assert compute_dice(round_trip_mask, mask) > 0.94 and compute_ml(round_trip_mask) == pytest.approx(
        compute_ml(mask), rel=0.03
    )


def test_structures_have_names_colours_approval_status_and_references(ct, tmp_path):
    lesions = {
        "GTVp": compute_sphere_depth(ct.grid, 14, CENTRE - 10),
        "GTVn": compute_sphere_depth(ct.grid, 12, CENTRE + 10),
    }
    rtstruct = export_rtstruct(make_result(ct, lesions, flags=(Flag.BOX_EDGE(),)), tmp_path)
    assert (rtstruct.PatientID, rtstruct.PatientName, rtstruct.ApprovalStatus) == (
        "P-17",
        "Doe^Jane",
        "UNAPPROVED",
    )
    assert [roi.ROIName for roi in rtstruct.StructureSetROISequence] == ["GTVp", "GTVn"]
    assert [tuple(roi.ROIDisplayColor) for roi in rtstruct.ROIContourSequence] == [
        get_label_colour(1),
        get_label_colour(2),
    ]
    (frame,) = rtstruct.ReferencedFrameOfReferenceSequence
    assert frame.FrameOfReferenceUID == rtstruct.FrameOfReferenceUID == "1.2.840.99.3"
    for roi in rtstruct.StructureSetROISequence:
        assert roi.ReferencedFrameOfReferenceUID == "1.2.840.99.3"
        assert (roi.ROIGenerationAlgorithm, roi.ROIDescription) == ("SEMIAUTOMATIC", Flag.BOX_EDGE())
    (study,) = frame.RTReferencedStudySequence
    (series,) = study.RTReferencedSeriesSequence
    assert study.ReferencedSOPInstanceUID == rtstruct.StudyInstanceUID == "1.2.840.99.1"
    assert series.SeriesInstanceUID == "1.2.840.99.2"
    referenced_uids = [image.ReferencedSOPInstanceUID for image in series.ContourImageSequence]
    assert referenced_uids == [f"1.2.840.99.4.{number}" for number in range(1, 25)]


def test_decimal_strings_fit_16_bytes_and_contour_can_exceed_64_kb(tmp_path):
    scan = write_ct(tmp_path / "ct", make_ct_grid("oblique", (2, 1 / 3, 1 / 7), (3, 90, 90)))
    comb = np.full(scan.grid.shape, -1.0)
    comb[1, ::2] = comb[1, :, 0] = 1
    result = make_result(scan, {"comb": comb}, blur_mm=0)
    (contour,) = export_rtstruct(result, tmp_path).ROIContourSequence[0].ContourSequence
    stored = contour.get_item("ContourData").value
    assert len(stored) > 2**16 and max(map(len, stored.split(b"\\"))) <= 16
    assert len(contour.ContourData) == 3 * contour.NumberOfContourPoints
    assert has_same_voxels(read_labels(tmp_path / "rtstruct.dcm", scan)[0].mask, result.lesions[0].mask)


def test_rtstruct_export_does_not_import_highdicom():
    code = "import sys, lesionfield.export.dicom.rtstruct; sys.exit('highdicom' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
