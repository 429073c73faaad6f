"""Structure sets as other programs write them."""

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import DataElement, uid

import lesionfield as lf
from lesionfield.errors import Refusal
from lesionfield.io.labels import read_labels, read_truth
from lesionfield.model import Scan, Volume
from tests.support import external_validators
from tests.support.outlines import (
    AXES,
    CENTRE,
    compute_dice,
    compute_ml,
    compute_shell_depth,
    compute_sphere_depth,
    get_voxel_positions,
    has_same_voxels,
    make_ct_grid,
    make_dataset,
    write_ct,
)

GRID = make_ct_grid()


@pytest.fixture(scope="module")
def ct(tmp_path_factory):
    return write_ct(tmp_path_factory.mktemp("scan") / "ct")


def make_square(index, low, high, grid=GRID):
    return grid.to_patient([(index, low, low), (index, low, high), (index, high, high), (index, high, low)])


def make_sphere_contours(grid, diameter_mm=30):
    """Return a sphere as circles on the slices of `grid`."""
    angles = np.linspace(0, 2 * np.pi, 90, endpoint=False)
    circle = np.outer(np.cos(angles), grid.axes[1]) + np.outer(np.sin(angles), grid.axes[2])
    heights = grid.offsets_mm(CENTRE)[0].ravel().astype(float)
    return [
        CENTRE + height * np.array(grid.axes[0]) + np.sqrt(diameter_mm**2 / 4 - height**2) * circle
        for height in heights[np.abs(heights) < diameter_mm / 2]
    ]


def write_rtstruct(directory, rois, *, kind="CLOSED_PLANAR", frame="1.2.840.99.3", series="1.2.840.99.2"):
    """Write `rois` without a preamble, and with decimal strings of over 16 bytes."""

    def build_contour(polygon):
        text = "\\".join(f"{value:.17f}" for value in np.ravel(polygon)).encode()
        entry = make_dataset(
            ContourGeometricType="POINT" if len(polygon) == 1 else kind, NumberOfContourPoints=len(polygon)
        )
        entry.add(DataElement("ContourData", "OB", text + b" " * (len(text) % 2)))
        return entry

    study = make_dataset(RTReferencedSeriesSequence=[make_dataset(SeriesInstanceUID=series)])
    numbered = [(10 * n, name, polygons) for n, (name, polygons) in enumerate(rois, 1)]
    make_dataset(
        SOPClassUID=uid.RTStructureSetStorage,
        ReferencedFrameOfReferenceSequence=[
            make_dataset(FrameOfReferenceUID=frame, RTReferencedStudySequence=[study])
        ],
        StructureSetROISequence=[
            make_dataset(ROINumber=n, ROIName=name, ReferencedFrameOfReferenceUID=frame)
            for n, name, _ in numbered
        ],
        ROIContourSequence=[
            make_dataset(ReferencedROINumber=n, ContourSequence=list(map(build_contour, polygons)))
            for n, _, polygons in numbered[::-1]
        ],
    ).save_as(directory / "RS.1.2.3", implicit_vr=True, little_endian=True)
    return directory / "RS.1.2.3"


def import_contours(directory, scan, polygons, **options):
    (label,) = read_labels(write_rtstruct(directory, [("GTV", polygons)], **options), scan)
    return label.mask.mask_on(scan.grid)


@pytest.mark.parametrize("axes", AXES)
def test_contours_rasterise_without_shift_or_flip(tmp_path, axes):
    grid = make_ct_grid(axes)
    scan = write_ct(tmp_path / "ct", grid)
    corner = grid.to_patient([(4, 2.5, 6.5), (4, 2.5, 11.7), (4, 7.7, 6.5)])
    expected = {(4, row, column) for row in range(3, 8) for column in range(7, 12) if row + column <= 14}
    positions = scan.grid.to_patient(np.argwhere(import_contours(tmp_path, scan, [corner])))
    assert set(map(tuple, np.rint(grid.to_index(positions)).astype(int).tolist())) == expected


@pytest.mark.parametrize("kind", ["CLOSED_PLANAR", "CLOSEDPLANAR_XOR"])
def test_nested_contours_alternate_between_hole_and_island(ct, tmp_path, kind):
    mask = import_contours(
        tmp_path,
        ct,
        [make_square(5, 9.5, 19.5), make_square(5, 4.5, 24.5), make_square(5, 12.5, 14.5)],
        kind=kind,
    )
    assert mask.sum() == 20**2 - 10**2 + 2**2 and mask[5, 13, 13] and not mask[5, 11, 11]


def test_overlapping_and_duplicate_contours_are_united_unless_xor(ct, tmp_path):
    polygons = [make_square(5, 4.5, 14.5), make_square(5, 9.5, 19.5)]
    assert import_contours(tmp_path, ct, [*polygons, polygons[0]]).sum() == 175
    assert import_contours(tmp_path, ct, polygons, kind="CLOSEDPLANAR_XOR").sum() == 150


def test_pixel_centres_on_contour_path_are_inside(ct, tmp_path):
    """As the standard says, and as programs assume that trace the centres of a mask's outer pixels."""
    assert import_contours(tmp_path, ct, [make_square(5, 4, 13), make_square(5, 7, 10)]).sum() == 10**2 - 2**2


def test_degenerate_contours_are_ignored(ct, tmp_path):
    assert (
        import_contours(
            tmp_path, ct, [make_square(5, 4.5, 7.5), make_square(6, 3, 9)[:2], make_square(7, 3, 9)[:1]]
        ).sum()
        == 9
    )


@pytest.mark.parametrize("series", ["1.2.840.99.2", "1.2.840.99.8"], ids=["the scan's", "another"])
@pytest.mark.parametrize(
    "selection", [slice(0, None, 2), slice(1, None, 2), [0, 2, 5, 7, 9, 11], [0, 1, 2, 3, 5, 7, 9, 11]]
)
def test_sparse_contours_are_interpolated_to_full_volume(ct, tmp_path, selection, series):
    mask = Volume(
        GRID, import_contours(tmp_path, ct, np.array(make_sphere_contours(GRID))[selection], series=series)
    )
    assert compute_ml(mask) == pytest.approx(np.pi / 6 * 3**3, rel=0.04)
    assert compute_dice(mask, Volume(GRID, compute_sphere_depth(GRID, 30) > 0)) > 0.9


@pytest.mark.parametrize(
    "locations",
    [[(3, 4.5), (4, 4.5), (5, 4.5), (7, 4.5), (8, 4.5), (9, 4.5)], [(3, 4.5), (5, 14.5), (7, 24.5)]],
    ids=["two nodes, one above the other", "specks side by side"],
)
def test_gap_between_components_is_not_interpolated(ct, tmp_path, locations):
    mask = import_contours(tmp_path, ct, [make_square(index, low, low + 3) for index, low in locations])
    assert np.flatnonzero(mask.any(axis=(1, 2))).tolist() == [index for index, _ in locations]


@pytest.mark.parametrize(
    "drawn_on",
    [
        make_ct_grid(spacing_mm=(5, 1, 1)),
        make_ct_grid(spacing_mm=(1, 1, 1), shape=(41, 9, 9)),
        make_ct_grid("oblique"),
        make_ct_grid("coronal"),
    ],
    ids=["thicker", "thinner", "oblique", "coronal"],
)
def test_contours_from_other_series_preserve_volume_and_position(ct, tmp_path, drawn_on):
    mask = Volume(GRID, import_contours(tmp_path, ct, make_sphere_contours(drawn_on), series="1.2.840.99.8"))
    assert compute_ml(mask) == pytest.approx(np.pi / 6 * 3**3, rel=0.03)
    assert get_voxel_positions(mask).mean(axis=0) == pytest.approx(CENTRE, abs=0.5)
    assert compute_dice(mask, Volume(GRID, compute_sphere_depth(GRID, 30) > 0)) > 0.92


def test_roi_selects_structure_by_name_or_number(ct, tmp_path):
    rois = [
        ("GTV", [make_square(3, 1.5, 4.5)]),
        ("iso", [[CENTRE]]),
        ("CTV", [make_square(3, 0.5, 5.5)]),
        ("PTV", []),
    ]
    path = write_rtstruct(
        tmp_path, [*rois, ("node", [make_square(8, 1.5, 2.5)]), ("node", [make_square(9, 1.5, 3.5)])]
    )
    for roi, size in [("GTV", 9), ("ctv ", 25), ("30", 25), ("#60", 4)]:
        (label,) = read_labels(path, ct, roi)
        assert label.mask.array.sum() == size == read_labels(path, ct, label.roi)[0].mask.array.sum()
    assert read_truth(path, ct, "GTV,50").array.sum() == 10
    assert [label.mask.array.sum() for label in read_labels(path, ct, "GTV,CTV")] == [9, 25]  # they overlap
    for roi, cause in [
        (None, r'several structures.*"GTV" \(#10\), "CTV" \(#30\), "node"'),
        ("GTV1", 'no structure "GTV1".*"CTV"'),
        ("PTV", "is empty"),
        ("node", "Several structures are called"),
    ]:
        with pytest.raises(Refusal, match=cause):
            read_labels(path, ct, roi)
    assert read_labels(write_rtstruct(tmp_path, rois[:2]), ct)[0].name == "GTV"  # a point is not selectable


def test_other_frame_of_reference_is_rejected(ct, tmp_path):
    path = write_rtstruct(tmp_path, [("GTV", make_sphere_contours(GRID))], frame="1.2.840.99.7")
    for read in (read_labels, read_truth):
        with pytest.raises(Refusal, match="another frame of reference"):
            read(path, ct)
    converted = Scan(ct=Volume(GRID, np.zeros(GRID.shape)))  # it has none to compare
    assert compute_ml(read_labels(path, converted)[0].mask) == pytest.approx(np.pi / 6 * 3**3, rel=0.02)


@pytest.mark.parametrize(
    ("polygons", "code"),
    [
        ([make_square(index, 4.5, 9.5) for index in range(20, 28)], "outline-outside-scan"),
        ([make_square(3, -1e6, 1e6)], "structure-too-large"),
        ([make_square(3, 4.2, 4.8)], "structure-too-small"),
        ([make_square(3, 4, 9), make_square(3, 4, 9, make_ct_grid("coronal"))], "contours-not-parallel"),
        ([make_square(3, 4, np.nan)], "damaged-outline"),
    ],
)
def test_invalid_contours_are_rejected(ct, tmp_path, polygons, code):
    with pytest.raises(Refusal) as error:
        import_contours(tmp_path, ct, polygons)
    assert error.value.code == code


@pytest.mark.parametrize("fraction", [0.02, 0.3, 0.6, 0.99])
def test_truncated_file_is_rejected(ct, tmp_path, fraction):
    path = write_rtstruct(tmp_path, [("GTV", make_sphere_contours(GRID))])
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(Refusal, match="damaged or incomplete"):
        read_labels(path, ct)


def test_plastimatch_rtstruct_is_read_exactly(tmp_path):
    scan = write_ct(tmp_path / "ct")
    mask = Volume(scan.grid, compute_shell_depth(scan.grid) > 0)
    (tmp_path / "masks").mkdir()
    sitk.WriteImage(external_validators.to_itk_image(mask), tmp_path / "masks" / "shell.mha")
    arguments = ["--input-prefix", tmp_path / "masks", "--referenced-ct", tmp_path / "ct"]
    external_validators.run_program("plastimatch", "convert", *arguments, "--output-dicom", tmp_path / "out")
    assert has_same_voxels(read_labels(tmp_path / "out", scan)[0].mask, mask)


@pytest.mark.parametrize(
    ("directory", "roi", "expected"),
    [
        ("pet-ct/dicom", "GTV_Mass", "cases/sarcoma/STS_001/truth.nii.gz"),
        ("pet-ct/dicom/PT", "GTV_Mass", "cases/sarcoma/STS_001/truth.nii.gz"),
        ("lung-ct/dicom", None, "scans/lung-ct/mask.nii.gz"),
    ],
)
def test_real_structure_sets_match_reference_masks(shared, directory, roi, expected):
    scans = shared / "data" / "scans"
    (label,) = read_labels(scans / directory.removesuffix("/PT") / "RS", lf.read(scans / directory), roi)
    truth = external_validators.read_itk_mask(shared / "data" / expected)
    on_truth = Volume(truth.grid, label.mask.sample(truth.grid, fill=0) >= 0.5)
    assert compute_dice(on_truth, truth) >= 0.99
    assert compute_ml(label.mask) == pytest.approx(compute_ml(truth), rel=0.015)


def test_real_structure_set_without_alternate_contours_preserves_volume(shared, tmp_path):
    directory = shared / "data/scans/lung-ct/dicom"
    dataset = pydicom.dcmread(next((directory / "RS").iterdir()), force=True)
    for roi in dataset.ROIContourSequence:
        heights = sorted({float(entry.ContourData[2]) for entry in roi.ContourSequence})[::2]
        roi.ContourSequence = [
            entry for entry in roi.ContourSequence if float(entry.ContourData[2]) in heights
        ]
    dataset.save_as(tmp_path / "sparse.dcm")
    assert compute_ml(read_labels(tmp_path / "sparse.dcm", lf.read(directory))[0].mask) == pytest.approx(
        358.7, rel=0.02
    )


def test_suv_reference_object_matches_through_structure_set(shared):
    directory = shared / "data" / "scans" / "suv" / "DRO_0_0" / "dicom"
    measurements = lf.measure(lf.read(directory), directory / "RS").lesions[0].measurements
    assert (measurements.suv_min, measurements.suv_median, measurements.suv_max) == pytest.approx(
        (0.2, 1, 4), abs=0.01
    )
