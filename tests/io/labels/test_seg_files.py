"""Segmentations as dcmqi and highdicom write them."""

import json

import highdicom as hd
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom.sr.codedict import codes

from lesionfield.errors import Refusal
from lesionfield.io.labels import read_labels
from lesionfield.model import Volume
from tests.support import external_validators
from tests.support.outlines import (
    CENTRE,
    compute_ml,
    compute_sphere_depth,
    get_voxel_positions,
    has_same_voxels,
    make_ct_grid,
    write_ct,
)

GRID = make_ct_grid()
SPLIT = (compute_sphere_depth(GRID, 9, CENTRE - 15) > 0) | (
    compute_sphere_depth(GRID, 12, CENTRE + 15) > 0
)  # with empty slices between
ROUND = compute_sphere_depth(GRID, 14) > 0
LABELS = (SPLIT + 3 * ROUND).astype(np.uint8)  # segment 2 is empty


def write_seg(directory, pixels, kind="BINARY", names=("split", "nothing", "round"), **options):
    sources = sorted(map(pydicom.dcmread, (directory / "ct").iterdir()), key=lambda file: file.InstanceNumber)
    descriptions = [
        hd.seg.SegmentDescription(number, name, codes.SCT.Tissue, codes.SCT.Neoplasm, "MANUAL")
        for number, name in enumerate(names, 1)
    ]
    seg = hd.seg.Segmentation(
        sources, pixels, kind, descriptions, hd.UID(), 9, hd.UID(), 1, *"abcd", **options
    )
    seg.save_as(directory / "seg.dcm")
    return directory / "seg.dcm"


def assert_both_segments_match(path, scan):
    split, sphere = read_labels(path, scan, "all")
    assert (split.name, sphere.name) == ("split", "round")
    assert has_same_voxels(split.mask, Volume(GRID, SPLIT)) and has_same_voxels(
        sphere.mask, Volume(GRID, ROUND)
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"omit_empty_frames": False},
        {"kind": "LABELMAP", "transfer_syntax_uid": pydicom.uid.RLELossless},
        {"kind": "FRACTIONAL"},
    ],
    ids=["omitted frames", "all frames", "compressed label map", "fractional"],
)
def test_empty_segments_and_omitted_frames_are_read(tmp_path, options):
    scan = write_ct(tmp_path / "ct")
    path = write_seg(tmp_path, LABELS, **options)
    assert_both_segments_match(path, scan)
    with pytest.raises(Refusal, match=r'several structures.*"split" \(#1\), "round" \(#3\)\.'):
        read_labels(path, scan)
    with pytest.raises(Refusal, match='"nothing" is empty'):
        read_labels(path, scan, "nothing")


def test_fractional_segment_is_thresholded_at_half(tmp_path):
    scan = write_ct(tmp_path / "ct")
    path = write_seg(tmp_path, 0.45 * SPLIT + 0.55 * ROUND, "FRACTIONAL", names=["likely"])
    assert has_same_voxels(read_labels(path, scan)[0].mask, Volume(GRID, ROUND))


def test_fractional_segment_stored_as_zero_and_one_is_binary(tmp_path):
    scan = write_ct(tmp_path / "ct")
    seg = pydicom.dcmread(path := write_seg(tmp_path, LABELS, "FRACTIONAL"))
    is_foreground = (seg.pixel_array > 0).astype(np.uint8)
    seg.PixelData = is_foreground.tobytes()
    seg.save_as(path)
    assert_both_segments_match(path, scan)
    seg.PixelData = (100 * is_foreground).tobytes()
    seg.save_as(path)
    with pytest.raises(Refusal, match="largest value is 100 of 255"):
        read_labels(path, scan, "all")


def test_seg_without_orientation_is_rejected(tmp_path):
    scan = write_ct(tmp_path / "ct")
    seg = pydicom.dcmread(path := write_seg(tmp_path, LABELS))
    del seg.SharedFunctionalGroupsSequence[0].PlaneOrientationSequence
    seg.save_as(path)
    with pytest.raises(Refusal) as error:
        read_labels(path, scan, "all")
    assert error.value.code == "seg-without-geometry"


def test_shuffled_frames_are_read_without_spacing_or_source(tmp_path):
    scan = write_ct(tmp_path / "ct")
    seg = pydicom.dcmread(path := write_seg(tmp_path, LABELS, "FRACTIONAL"))
    order = np.random.default_rng(1).permutation(seg.NumberOfFrames)
    seg.PixelData = seg.pixel_array[order].tobytes()
    seg.PerFrameFunctionalGroupsSequence = [seg.PerFrameFunctionalGroupsSequence[index] for index in order]
    seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].pop("SpacingBetweenSlices", None)
    del seg.ReferencedSeriesSequence
    seg.save_as(path)
    assert_both_segments_match(path, scan)


@pytest.mark.parametrize(
    "source",
    [
        {"grid": make_ct_grid("oblique", (3, 2, 2))},
        {"tilt": 0.7},
        {"places": [0, 2, 4, 6, 8, 10, *range(11, 24)]},
    ],
)
def test_frames_on_other_slices_preserve_volume_and_position(tmp_path, source):
    drawn_on = write_ct(tmp_path / "ct", **source)
    scan = write_ct(tmp_path / "axial") if "grid" in source else drawn_on
    grid = source.get("grid", GRID)
    slice_indices = source.get("places", range(grid.shape[0]))
    rows, columns = np.indices(grid.shape[1:])
    shifted = [
        (0 * rows + index, rows + source.get("tilt", 0) * (index - 11.5), columns) for index in slice_indices
    ]
    pixels = np.linalg.norm(grid.to_patient(np.moveaxis(shifted, 1, -1)) - CENTRE, axis=-1) < 15
    (label,) = read_labels(write_seg(tmp_path, pixels, names=["ball"]), scan)
    assert compute_ml(label.mask) == pytest.approx(np.pi / 6 * 3**3, rel=0.04)
    assert get_voxel_positions(label.mask).mean(axis=0) == pytest.approx(CENTRE, abs=0.7)


def test_invalid_or_mismatched_seg_is_rejected(tmp_path):
    scan = write_ct(tmp_path / "ct")
    path = write_seg(tmp_path, LABELS)
    with pytest.raises(Refusal, match="another frame of reference"):
        read_labels(path, write_ct(tmp_path / "other", FrameOfReferenceUID="1.2.840.99.7"), "round")
    path.write_bytes(path.read_bytes()[:-900])
    with pytest.raises(Refusal, match="damaged or incomplete"):
        read_labels(path, scan, "round")
    with pytest.raises(Refusal, match="is empty"):
        read_labels(write_seg(tmp_path, 0 * LABELS, omit_empty_frames=False), scan)
    with pytest.raises(Refusal, match="not a mask"):
        read_labels(tmp_path / "ct" / "1.dcm", scan)


def test_dcmqi_seg_is_read_exactly(tmp_path):
    scan = write_ct(tmp_path / "ct")
    sitk.WriteImage(external_validators.to_itk_image(Volume(GRID, LABELS)), tmp_path / "labels.nrrd")
    code = {"CodeValue": "52988006", "CodingSchemeDesignator": "SCT", "CodeMeaning": "Lesion"}
    kind = {"SegmentedPropertyCategoryCodeSequence": code, "SegmentedPropertyTypeCodeSequence": code}
    segments = [
        {"labelID": number, "SegmentLabel": name, "SegmentAlgorithmType": "MANUAL", **kind}
        for number, name in [(1, "split"), (3, "round")]
    ]
    (tmp_path / "meta.json").write_text(json.dumps({"SeriesNumber": "9", "segmentAttributes": [segments]}))
    external_validators.run_program(
        "itkimage2segimage",
        *("--inputImageList", tmp_path / "labels.nrrd", "--inputDICOMDirectory", tmp_path / "ct"),
        *("--inputMetadata", tmp_path / "meta.json", "--outputDICOM", tmp_path / "seg.dcm"),
    )
    assert_both_segments_match(tmp_path / "seg.dcm", scan)
