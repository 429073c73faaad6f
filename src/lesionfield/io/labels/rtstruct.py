"""The structures of an RT Structure Set (DICOM PS3.3 C.8.8.5 and C.8.8.6)."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from pydicom import Dataset
from pydicom.dataelem import RawDataElement

from lesionfield.errors import Refusal
from lesionfield.io import slabs
from lesionfield.io.labels.selection import Structure
from lesionfield.model import Grid, Volume

_XOR = "CLOSEDPLANAR_XOR"
_MIN_NESTED_FRACTION = 0.9  # a contour with this fraction of its pixels inside larger ones is a hole
_PATH_TOLERANCE_PIXELS = 2e-3
_SLICE_TOLERANCE = 0.03  # of the slice spacing
_PLANARITY_TOLERANCE_MM = 0.2  # out-of-plane error due to rounding
_MIN_ORDERED_PLANES = 3  # fewer are in order in any list
_MAX_SPACING_RATIO = 10  # between the thickest and the thinnest slices of a series


def read_rtstruct_structures(dataset: Dataset) -> list[Structure]:
    """Return the ROIs of `dataset`. Points, open lines and contours of under three points are ignored."""
    if "RTROIObservationsSequence" not in dataset and _is_truncated(dataset):
        raise EOFError
    contours: dict[int, list[Dataset]] = {}
    for item in dataset.get("ROIContourSequence", []):
        contours.setdefault(int(item.ReferencedROINumber), []).extend(
            contour for contour in item.get("ContourSequence", []) if _is_closed(contour)
        )
    series_uids = get_referenced_series(dataset)
    structures = []
    for roi in dataset.StructureSetROISequence:
        number = int(roi.ROINumber)
        name = str(roi.get("ROIName") or f"ROI {number}").strip()
        frame_uid = roi.get("ReferencedFrameOfReferenceUID") or dataset.get("FrameOfReferenceUID", "")
        is_own = str(roi.get("ROIGenerationDescription")).startswith("lesionfield")
        written_ml = float(roi.get("ROIVolume") or 0) if is_own else 0.0
        draw = partial(_rasterise_contours, name, contours.get(number, []), dataset, written_ml)
        structures.append(
            Structure(number, name, draw, not contours.get(number), frame_uid, series_uids, is_contours=True)
        )
    return structures


def get_referenced_series(dataset: Dataset) -> set[str]:
    """Return the UIDs of the series that the structure set `dataset` references."""
    return {series.get("SeriesInstanceUID") for series in _list_series_references(dataset)}


def _list_series_references(dataset: Dataset) -> list[Dataset]:
    return [
        series
        for frame in dataset.get("ReferencedFrameOfReferenceSequence", [])
        for study in frame.get("RTReferencedStudySequence", [])
        for series in study.get("RTReferencedSeriesSequence", [])
    ]


def _is_truncated(dataset: Dataset) -> bool:
    """Return whether the file ends inside its contour sequence. pydicom does not detect that."""
    raw = dataset.get_item("ROIContourSequence")
    return raw is None or (isinstance(raw, RawDataElement) and len(raw.value or b"") < raw.length)


def _is_closed(contour: Dataset) -> bool:
    kind = contour.get("ContourGeometricType", "CLOSED_PLANAR")
    return kind in ("CLOSED_PLANAR", _XOR) and _get_raw_contour_data(contour).count(b"\\") >= 8


def _get_raw_contour_data(contour: Dataset) -> bytes:
    """Return the raw coordinates of `contour`. pydicom would wrap each number, and reject long ones."""
    element = contour.get_item("ContourData")
    return (element.value or b"") if element is not None else b""


def _infer_listed_slabs(
    dataset: Dataset, planes: Sequence[Dataset], heights: np.ndarray
) -> np.ndarray | None:
    """Return the faces at `heights` from the series' image list in `dataset`, if that is in slice order.

    The list tells a thick slice from a skipped one without the images. `planes` has a contour per height.
    """
    uids = [
        image.get("ReferencedSOPInstanceUID")
        for series in _list_series_references(dataset)
        for image in series.get("ContourImageSequence", [])
    ]
    positions = {uid: position for position, uid in enumerate(uids)}
    images = [(contour.get("ContourImageSequence") or [Dataset()])[0] for contour in planes]
    steps = np.diff([positions.get(image.get("ReferencedSOPInstanceUID"), np.nan) for image in images])
    # A list of the contoured images alone says nothing about the slices between them.
    if not (_MIN_ORDERED_PLANES <= len(planes) < len(uids) and ((steps > 0).all() or (steps < 0).all())):
        return None
    spacings_mm = np.diff(heights) / np.abs(steps)
    if spacings_mm.max() > min(slabs.MAX_SLICE_THICKNESS_MM, _MAX_SPACING_RATIO * spacings_mm.min()):
        return None
    half_mm = np.pad(spacings_mm / 2, 1, "edge")
    return np.column_stack([heights - half_mm[:-1], heights + half_mm[1:]])


def _rasterise_contours(
    name: str,
    contours: Sequence[Dataset],
    dataset: Dataset,
    written_ml: float,
    target_grid: Grid | None,
    images: Sequence[Volume],
) -> Volume:
    """Rasterise `contours`. `written_ml` is the ROI's volume if lesionfield wrote it, else 0."""
    # A duplicate contour is not a hole.
    by_text = {_get_raw_contour_data(contour).strip(b" \0"): contour for contour in contours}
    polygons = [np.array(text.split(b"\\"), dtype=float).reshape(-1, 3) for text in by_text]
    if not all(np.isfinite(polygon).all() for polygon in polygons):
        raise Refusal(
            "damaged-outline", '"{name}" has coordinates that are not numbers. Export it again.', name=name
        )
    lattice = _select_lattice(name, polygons, target_grid or _build_fine_lattice(polygons))
    normal = np.array(lattice.axes[0])
    heights, plane_indices = slabs.group_planes(np.array([(polygon @ normal).mean() for polygon in polygons]))
    faces = slabs.find_referenced_slabs(heights, normal, images, get_referenced_series(dataset))
    if faces is None:
        by_plane = dict(zip(plane_indices.tolist(), by_text.values(), strict=True))
        faces = _infer_listed_slabs(dataset, [by_plane[index] for index in sorted(by_plane)], heights)
    if faces is None:
        slice_indices = (heights - normal @ lattice.origin) / lattice.spacing_mm[0]
        is_on_target_slices = (
            lattice is target_grid and np.abs(slice_indices - np.rint(slice_indices)).max() < _SLICE_TOLERANCE
        )
        faces = slabs.build_spaced_slabs(
            heights,
            lattice.spacing_mm[0] if is_on_target_slices else slabs.estimate_spacing_mm(heights, target_grid),
        )
    if target_grid is None:  # match the slices to the thinnest slab
        thinnest = faces[np.ptp(faces, axis=1).argmin()]
        spacing_mm = (np.ptp(thinnest), *lattice.spacing_mm[1:])
        lattice = Grid.of(lattice.shape, spacing_mm, thinnest.mean() * normal, lattice.axes)
    is_xor = any(contour.get("ContourGeometricType") == _XOR for contour in contours)

    def rasterise_slab(number: int, grid: Grid) -> np.ndarray:
        in_plane = [
            grid.to_index(polygons[index])[:, 1:] for index in np.flatnonzero(plane_indices == number)
        ]
        return rasterise_plane(in_plane, grid.shape[1:], is_xor=is_xor)

    points = np.concatenate(polygons)
    in_plane, numbers = (
        points @ np.transpose(lattice.axes[1:]),
        np.repeat(plane_indices, list(map(len, polygons))),
    )
    in_planes = [in_plane[numbers == number] for number in range(len(heights))]
    bounds = np.array([(plane_points.min(axis=0), plane_points.max(axis=0)) for plane_points in in_planes])
    skipped = slabs.find_skipped_gaps(faces, bounds)
    # lesionfield contours every slice, so its gaps are real unless another program has removed contours.
    candidates = [np.zeros_like(skipped), skipped] if written_ml and skipped.any() else [skipped]
    masks = [slabs.stack_slabs(lattice, points, normal, faces, rasterise_slab, gaps) for gaps in candidates]
    return min(masks, key=lambda mask: abs(np.count_nonzero(mask.array) * mask.grid.voxel_ml - written_ml))


def _build_fine_lattice(polygons: Sequence[np.ndarray]) -> Grid:
    """Return an axial lattice for `polygons` without images: 0.5 mm, or 1 mm if they are organ-sized."""
    return Grid.of((1, 1, 1), [0.5 if np.ptp(np.concatenate(polygons), axis=0).max() < 150 else 1.0] * 3)


def _select_lattice(name: str, polygons: Sequence[np.ndarray], grid: Grid) -> Grid:
    """Return `grid` if `polygons` are parallel to its slices, else a finer lattice in their plane."""

    def are_planar(normal: np.ndarray) -> bool:
        return all(np.ptp(polygon @ normal) <= _PLANARITY_TOLERANCE_MM for polygon in polygons)

    if are_planar(np.array(grid.axes[0])):
        return grid
    centred = np.concatenate([polygon - polygon.mean(axis=0) for polygon in polygons])
    axes = np.linalg.eigh(centred.T @ centred).eigenvectors.T
    if not are_planar(axes[0]):
        raise Refusal(
            "contours-not-parallel",
            'The contours of "{name}" do not lie in parallel planes. Export it as a SEG or label image.',
            name=name,
        )
    return Grid.of((1, 1, 1), [max(min(grid.spacing_mm) / 2, 0.5)] * 3, grid.origin, axes)


def rasterise_plane(polygons: Sequence[np.ndarray], shape: tuple[int, int], *, is_xor: bool) -> np.ndarray:
    """Rasterise the coplanar `polygons` into `shape`, including their paths (DICOM PS3.3 C.8.8.6.3).

    Points are (row, column) indices. A contour inside another is a hole, and one inside a hole is an island.
    Contours that merely overlap are joined, unless `is_xor`.
    """
    polygons = [
        np.where(np.abs(polygon - np.rint(polygon)) < _PATH_TOLERANCE_PIXELS, np.rint(polygon), polygon)
        for polygon in polygons
    ]
    region = np.zeros(shape, bool)
    for window, inside in sorted(
        map(_rasterise_polygon, polygons), key=lambda raster: -np.count_nonzero(raster[1])
    ):
        if is_xor:
            region[window] ^= inside
        elif np.count_nonzero(region[window] & inside) >= _MIN_NESTED_FRACTION * np.count_nonzero(inside):
            region[window] &= ~inside
        else:
            region[window] |= inside
    for polygon in polygons:
        region[tuple(_find_path_pixels(polygon).T)] = True
    return region


def _rasterise_polygon(polygon: np.ndarray) -> tuple[tuple[slice, slice], np.ndarray]:
    """Rasterise `polygon` by the even-odd rule, and return its bounding box and pixels."""
    top, left = np.floor(polygon.min(axis=0)).astype(int)
    bottom, right = np.ceil(polygon.max(axis=0)).astype(int) + 1
    rows, columns = _find_row_crossings(polygon)
    toggles = np.zeros((bottom - top, right - left), bool)
    np.logical_xor.at(toggles, (rows - top, np.ceil(columns - 1e-9).astype(int) - left), True)
    return (slice(top, bottom), slice(left, right)), np.logical_xor.accumulate(toggles, axis=1)


def _find_path_pixels(polygon: np.ndarray) -> np.ndarray:
    """Return the pixel centres that lie on the path of `polygon`."""
    points = np.vstack(
        [
            polygon,
            np.transpose(_find_row_crossings(polygon)),
            np.transpose(_find_row_crossings(polygon[:, ::-1])[::-1]),
        ]
    )
    nearest = np.rint(points)
    return nearest[(np.abs(points - nearest) < _PATH_TOLERANCE_PIXELS).all(axis=1)].astype(int)


def _find_row_crossings(polygon: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and fractional columns where `polygon` crosses pixel rows. A vertex counts once."""
    start, end = polygon, np.roll(polygon, -1, axis=0)
    swap = (start[:, 0] > end[:, 0])[:, None]
    first, last = np.where(swap, end, start), np.where(swap, start, end)
    first_row = np.ceil(first[:, 0]).astype(int)
    counts = np.ceil(last[:, 0]).astype(int) - first_row
    edge = np.repeat(np.arange(len(polygon)), counts)
    rows = first_row[edge] + np.arange(len(edge)) - np.repeat(counts.cumsum() - counts, counts)
    start, step = first[edge], (last - first)[edge]
    return rows, start[:, 1] + (rows - start[:, 0]) / step[:, 0] * step[:, 1]
