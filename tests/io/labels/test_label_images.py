import json

import numpy as np
import pytest
import SimpleITK as sitk

import lesionfield as lf
from lesionfield.errors import Refusal
from lesionfield.io.labels import read_labels, read_truth
from lesionfield.io.nifti_writer import write_volume
from lesionfield.model import Grid, Scan, Volume
from tests.support.external_validators import to_itk_image
from tests.support.outlines import (
    AXES,
    CENTRE,
    compute_ml,
    compute_sphere_depth,
    get_voxel_positions,
    has_same_voxels,
    make_ct_grid,
)


def make_scan(grid):
    return Scan(ct=Volume(grid, np.zeros(grid.shape, np.int16)))


def make_two_labels(grid, first=1, second=2):
    return Volume(
        grid,
        first * (compute_sphere_depth(grid, 14, CENTRE - 9) > 0)
        + second * (compute_sphere_depth(grid, 9, CENTRE + 9) > 0),
    )


def to_image(volume, dtype=np.uint8):
    return to_itk_image(Volume(volume.grid, volume.array.astype(dtype)))


@pytest.mark.parametrize("axes", AXES)
def test_result_mask_round_trip_preserves_voxels_and_names(tmp_path, axes):
    grid = make_ct_grid(axes)
    labels = Volume(grid, np.random.default_rng(1).integers(0, 3, grid.shape, np.uint8))
    write_volume(tmp_path / "mask.nii.gz", labels)
    lesions = [{"name": "2", "label": 1}, {"name": "Läsion, links", "label": 2}]
    (tmp_path / "result.json").write_text(json.dumps({"lesions": lesions}))
    imported = read_labels(tmp_path / "mask.nii.gz", make_scan(grid))
    assert [label.name for label in imported] == ["2", "Läsion, links"]
    for number, label in enumerate(imported, 1):
        assert has_same_voxels(label.mask, Volume(grid, labels.array == number)) and not label.flags
        assert has_same_voxels(read_labels(tmp_path, make_scan(grid), label.roi)[0].mask, label.mask)


def test_foreign_mask_in_result_directory_does_not_use_result_names(tmp_path):
    sitk.WriteImage(to_image(make_two_labels(make_ct_grid(), 1, 255)), tmp_path / "edited.nrrd")
    (tmp_path / "result.json").write_text(json.dumps({"lesions": [{"name": "node", "label": 1}]}))
    imported = read_labels(str(tmp_path / "edited.nrrd"), make_scan(make_ct_grid()))
    assert [label.name for label in imported] == ["lesion 1", "lesion 255"]


@pytest.mark.parametrize(
    ("roi", "names"), [("7", [7]), ("Lesion 3", [3]), (" 7, 3", [7, 3]), ("ALL", [3, 7])]
)
def test_roi_selects_labels(roi, names):
    imported = read_labels(
        to_image(make_two_labels(make_ct_grid(), 3, 7), np.float32), make_scan(make_ct_grid()), roi
    )
    assert [label.name for label in imported] == [f"lesion {number}" for number in names]


def test_axis_order_does_not_affect_mask():
    labels = make_two_labels(make_ct_grid("oblique"))
    reoriented = sitk.DICOMOrient(to_image(labels), "SAR")
    assert has_same_voxels(
        read_labels(reoriented, make_scan(labels.grid), "2")[0].mask, Volume(labels.grid, labels.array == 2)
    )


@pytest.mark.parametrize(
    "grid",
    [
        make_ct_grid(spacing_mm=(3.3, 4.7, 4.7), shape=(30, 30, 30)),
        make_ct_grid("oblique", (0.6, 0.5, 0.5), (70, 80, 80)),
        make_ct_grid(shape=(23, 60, 53)),
    ],
    ids=["coarse and wider", "fine and oblique", "half a voxel off"],
)
def test_mask_on_other_grid_is_resampled_by_patient_coordinates(grid):
    source = Volume(grid, compute_sphere_depth(grid, 28, CENTRE + 2) > 0)
    (label,) = read_labels(to_image(source), make_scan(make_ct_grid()))
    change = abs(compute_ml(label.mask) / compute_ml(source) - 1)
    assert change < 0.05 and bool(label.flags) == (change > 0.03)
    offset = get_voxel_positions(label.mask).mean(axis=0) - get_voxel_positions(source).mean(axis=0)
    assert (np.abs(offset) <= np.array(make_ct_grid().spacing_mm[::-1]) / 2 + 0.01).all()


def test_subvoxel_label_gets_one_voxel_and_flag():
    coarse, fine = make_ct_grid(spacing_mm=(5, 5, 5), shape=(9, 9, 9)), make_ct_grid(spacing_mm=(1, 1, 1))
    (label,) = read_labels(
        to_image(Volume(fine, compute_sphere_depth(fine, 3, CENTRE + 5) > 0)), make_scan(coarse)
    )
    assert get_voxel_positions(label.mask) == pytest.approx(np.array([CENTRE + 5]))
    assert "on its own grid" in label.flags[0]


@pytest.mark.parametrize(("beyond_mm", "percentage"), [(0, "50%"), (20, "100%")])
def test_label_outside_scan_is_rejected(beyond_mm, percentage):
    wide = make_ct_grid(shape=(60, 61, 54))
    image = to_image(
        Volume(wide, compute_sphere_depth(wide, 20, CENTRE + np.array([0, 0, 30 + beyond_mm])) > 0)
    )
    with pytest.raises(Refusal, match=f'{percentage} of "lesion 1" lies outside the CT'):
        read_labels(image, make_scan(make_ct_grid()))


def test_small_fraction_outside_scan_is_flagged():
    wide = make_ct_grid(shape=(60, 61, 54))
    mask = compute_sphere_depth(wide, 20) > 0
    mask[0, 0, 0] = True
    (label,) = read_labels(to_image(Volume(wide, mask)), make_scan(make_ct_grid()))
    assert label.mask.array.sum() == mask.sum() - 1 and "outside the CT" in label.flags[0]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ([0], "empty"),
        ([0, 0.3, 1], "fractional"),
        ([-1000, 40], "negative"),
        ([1, np.nan], "NaN"),
        (range(999), "an image"),
    ],
)
def test_non_label_image_is_rejected(values, cause):
    grid = make_ct_grid()
    with pytest.raises(Refusal, match=cause):
        read_labels(to_image(Volume(grid, np.resize(values, grid.shape)), np.float32), make_scan(grid))


def test_missing_file_and_text_file_are_rejected(tmp_path):
    (tmp_path / "notes.txt").write_text("not a mask, but long enough to look for tags in\n" * 9)
    for name, cause in [("absent.nii.gz", "does not exist"), ("notes.txt", "not a mask")]:
        with pytest.raises(Refusal, match=cause):
            read_labels(tmp_path / name, make_scan(make_ct_grid()))


def test_truth_retains_its_grid_and_must_overlap_scan():
    labels = make_two_labels(make_ct_grid(spacing_mm=(4, 4, 4)))
    truth = read_truth(to_image(labels), make_scan(make_ct_grid()))
    assert truth.grid.matches(labels.grid) and np.array_equal(truth.array, labels.array > 0)
    assert np.array_equal(
        read_truth(to_image(labels), make_scan(make_ct_grid()), "2").array, labels.array == 2
    )
    with pytest.raises(Refusal, match="wholly outside"):
        read_truth(to_image(labels), make_scan(Grid.of((9, 9, 9), (1, 1, 1))))


@pytest.mark.parametrize("name", ["Segmentation", "SegmentationOverlapping"])
def test_slicer_segmentation_retains_names_and_layers(shared, name):
    directory = shared / "data/scans/slicer"
    labels = {
        label.name: label
        for label in read_labels(directory / f"{name}.seg.nrrd", lf.read(ct=directory / "CTChest4.nrrd"))
    }
    assert compute_ml(labels["right lung"].mask) == pytest.approx(3198, abs=1)
    if name == "SegmentationOverlapping":
        sphere, lung = labels["overlapping sphere"].mask, labels["right lung"].mask
        assert (sphere.array & lung.mask_on(sphere.grid)).any()


def test_legacy_slicer_layers_are_read_and_empty_segment_is_skipped(tmp_path):
    grid = make_ct_grid()
    masks = [
        compute_sphere_depth(grid, 20) > 0,
        compute_sphere_depth(grid, 10) > 0,
        compute_sphere_depth(grid, -1) > 0,
    ]
    image = sitk.Compose([to_image(Volume(grid, mask)) for mask in masks])
    for n, name in enumerate(["Ödem", "GTV", "unused"]):
        image.SetMetaData(f"Segment{n}_ID", f"Segment_{n}")
        image.SetMetaData(f"Segment{n}_Name", name)
    sitk.WriteImage(image, tmp_path / "old.seg.nrrd")
    imported = read_labels(tmp_path / "old.seg.nrrd", make_scan(grid))
    assert [(label.name, label.mask.array.sum()) for label in imported] == [
        ("Ödem", masks[0].sum()),
        ("GTV", masks[1].sum()),
    ]


def test_mask_with_skipped_slices_is_rejected():
    mask = compute_sphere_depth(make_ct_grid(), 30) > 0
    mask[::2] = False
    with pytest.raises(Refusal) as error:
        read_labels(to_image(Volume(make_ct_grid(), mask)), make_scan(make_ct_grid()))
    assert error.value.code == "mask-skips-slices"


def test_many_labels_are_accepted_unless_speckled():
    grid = Grid((6, 40, 60), (2, 2, 2))
    blocks = np.arange(1, 301).reshape(2, 10, 15).repeat(3, 0).repeat(4, 1).repeat(4, 2)
    imported = read_labels(to_image(Volume(grid, blocks), np.uint16), make_scan(grid))
    assert [label.mask.array.sum() for label in imported] == [48] * 300
    noise = np.random.default_rng(0).permutation(blocks.ravel()).reshape(grid.shape)
    with pytest.raises(Refusal) as refusal:
        read_labels(to_image(Volume(grid, noise), np.uint16), make_scan(grid))
    assert refusal.value.code == "too-many-labels"


@pytest.mark.parametrize(("diameter_mm", "levels"), [(10, 255), (40, 255), (40, 100)])
def test_blurred_mask_with_grey_levels_is_rejected(diameter_mm, levels):
    grid = make_ct_grid()
    depth = compute_sphere_depth(grid, diameter_mm, CENTRE + 0.3)
    blurred = Volume(grid, np.rint(levels * np.clip(0.5 + depth / 3, 0, 1)))
    with pytest.raises(Refusal, match="blurred mask"):
        read_labels(blurred, make_scan(grid))
