import highdicom as hd
import numpy as np
import pydicom
import pytest

from lesionfield.export import write_exports
from lesionfield.io.labels import read_labels
from lesionfield.model.palette import get_label_colour
from tests.support import external_validators
from tests.support.outlines import (
    AXES,
    CENTRE,
    compute_sphere_depth,
    has_same_voxels,
    make_ct_grid,
    make_result,
    write_ct,
)

GEOMETRIES = {axes: {"grid": make_ct_grid(axes)} for axes in AXES} | {
    "tilted": {"tilt": 0.7},
    "uneven": {"places": [*np.arange(0, 12, 1.3), *np.arange(12.5, 24, 0.8)]},
    "enhanced": {"enhanced": True},
}


def make_three_lesion_result(scan):
    """Make two lesions that share slices, and one whose two components are separated by empty slices."""
    centres = [
        CENTRE + np.array(offset) @ scan.grid.axes
        for offset in [(0, 0, -12), (2, 3, 12), (-21, 9, 0), (20, 0, 0)]
    ]
    components = np.maximum(
        compute_sphere_depth(scan.grid, 8, centres[2]), compute_sphere_depth(scan.grid, 9, centres[3])
    )
    return make_result(
        scan,
        {
            "a": compute_sphere_depth(scan.grid, 16, centres[0]),
            "b": compute_sphere_depth(scan.grid, 11, centres[1]),
            "c": components,
        },
    )


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_seg_round_trips_exactly_through_dcmqi_and_lesionfield(tmp_path, geometry):
    scan = write_ct(tmp_path / "ct", **GEOMETRIES[geometry])
    result = make_three_lesion_result(scan)
    (path,) = write_exports(result, ["seg"], tmp_path)
    for label, lesion in zip(read_labels(path, scan, "all"), result.lesions, strict=True):
        assert label.name == lesion.name and has_same_voxels(label.mask, lesion.mask) and not label.flags
    segments = external_validators.read_dcmqi_segments(path)
    for number, lesion in enumerate(result.lesions, 1):
        attributes, mask = segments[number]
        assert has_same_voxels(mask, lesion.mask)
        assert (attributes["SegmentLabel"], attributes["SegmentAlgorithmType"]) == (
            lesion.name,
            "SEMIAUTOMATIC",
        )
        assert attributes["recommendedDisplayRGBValue"] == pytest.approx(get_label_colour(number), abs=3)


def test_single_slice_lesion_keeps_its_thickness(tmp_path):
    scan = write_ct(tmp_path / "ct")
    depth = np.full(scan.grid.shape, -1.0)
    depth[5, 7:12, 20:23] = 1
    result = make_result(scan, {"flat": depth})
    (path,) = write_exports(result, ["seg"], tmp_path)
    assert has_same_voxels(read_labels(path, scan)[0].mask, result.lesions[0].mask)
    assert has_same_voxels(external_validators.read_dcmqi_segments(path)[1][1], result.lesions[0].mask)


@pytest.mark.parametrize("geometry", ["feet first", "enhanced", "tilted"])
def test_each_frame_is_full_slice_with_source_reference(tmp_path, geometry):
    scan = write_ct(tmp_path / "ct", **GEOMETRIES[geometry])
    (path,) = write_exports(make_three_lesion_result(scan), ["seg"], tmp_path)
    seg = pydicom.dcmread(path)
    files = {file.SOPInstanceUID: file for file in map(pydicom.dcmread, (tmp_path / "ct").iterdir())}
    assert (seg.Rows, seg.Columns) == scan.grid.shape[1:] and seg.pixel_array.any(axis=(1, 2)).all()
    assert seg.FrameOfReferenceUID == "1.2.840.99.3" and seg.SegmentsOverlap == "NO"
    referenced_uids = set()
    for groups in seg.PerFrameFunctionalGroupsSequence:
        (image,) = groups.DerivationImageSequence[0].SourceImageSequence
        source = files[image.ReferencedSOPInstanceUID]
        assert image.ReferencedSOPClassUID == source.SOPClassUID
        if geometry == "enhanced":
            source = source.PerFrameFunctionalGroupsSequence[image.ReferencedFrameNumber - 1]
            source = source.PlanePositionSequence[0]
        offset = np.subtract(
            source.ImagePositionPatient, groups.PlanePositionSequence[0].ImagePositionPatient
        )
        assert np.abs(offset[2] if geometry == "tilted" else offset).max() < 1e-3
        assert image.SpatialLocationsPreserved == ("NO" if geometry == "tilted" else "YES")
        referenced_uids.add(image.ReferencedSOPInstanceUID)
    (series,) = seg.ReferencedSeriesSequence
    assert series.SeriesInstanceUID == "1.2.840.99.2"
    assert sorted(file.ReferencedSOPInstanceUID for file in series.ReferencedInstanceSequence) == sorted(
        referenced_uids
    )
    assert hd.seg.segread(path).number_of_segments == 3
