"""The segments of a DICOM Segmentation (DICOM PS3.3 C.8.20): binary, fractional or a label map."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from pydicom import Dataset
from pydicom.pixels import iter_pixels

from lesionfield.errors import Refusal
from lesionfield.io import slabs
from lesionfield.io.labels.selection import Structure
from lesionfield.model import Grid, Volume
from lesionfield.model.grid import to_point


def read_seg_structures(dataset: Dataset) -> list[Structure]:
    """Return the segments of `dataset`. Frames are located by position, so may be sparse or unordered."""
    is_fractional = dataset.get("SegmentationType") == "FRACTIONAL"
    frames = _read_segment_frames(dataset, _choose_threshold(dataset) if is_fractional else 1)
    frame_uid = dataset.get("FrameOfReferenceUID", "")
    series_uids = {series.get("SeriesInstanceUID") for series in dataset.get("ReferencedSeriesSequence", [])}
    structures = []
    for segment in dataset.SegmentSequence:
        number = int(segment.SegmentNumber)
        name = str(segment.get("SegmentLabel") or f"segment {number}").strip()
        draw = partial(_stack_frames, name, frames[number], dataset, series_uids)
        structures.append(Structure(number, name, draw, not frames[number], frame_uid, series_uids))
    return structures


def _choose_threshold(dataset: Dataset) -> float:
    """Return the foreground threshold of the fractional `dataset`. Some writers store a 0/1 mask unscaled."""
    full_scale, peak = int(dataset.MaximumFractionalValue), 0
    for pixels in _iter_frames(dataset):
        if (peak := max(peak, int(pixels.max()))) >= full_scale / 2:
            return full_scale / 2
    if peak > 1:
        raise Refusal(
            "empty-mask",
            "The fractional SEG is empty at one half: its largest value is {peak} of {full_scale}. "
            "Export it as a binary SEG, at the threshold that you intend.",
            peak=peak,
            full_scale=full_scale,
        )
    return 1


def _read_segment_frames(dataset: Dataset, threshold: float) -> dict[int, list[Volume]]:
    """Return each segment's frames in `dataset` that reach `threshold`, cropped to their foreground."""
    kind = dataset.get("SegmentationType")
    frames = defaultdict(list)
    for index, pixels in enumerate(_iter_frames(dataset)):
        if pixels.max() < threshold:
            continue
        if kind == "LABELMAP":
            numbers = set(np.unique(pixels).tolist()) - {0, dataset.get("PixelPaddingValue")}
            masks = {number: pixels == number for number in numbers}
        else:
            number = _get_functional_group(
                dataset, index, "SegmentIdentificationSequence"
            ).ReferencedSegmentNumber
            masks = {int(number): pixels >= threshold}
        grid = _build_frame_grid(dataset, index)
        for number, mask in masks.items():
            frame = Volume(grid, mask[None]).trimmed()
            frames[number].append(Volume(frame.grid, frame.array.copy()))  # frees the full frame
    return frames


def _iter_frames(dataset: Dataset) -> Iterator[np.ndarray]:
    """Yield the frames of `dataset`. pydicom 3.0 misreads 1-bit frames that are not byte-aligned."""
    if dataset.BitsAllocated != 1 or dataset.file_meta.TransferSyntaxUID.is_encapsulated:
        yield from iter_pixels(dataset, raw=True)
        return
    packed, size = np.frombuffer(dataset.PixelData, np.uint8), dataset.Rows * dataset.Columns
    for start in range(0, size * int(dataset.NumberOfFrames), size):
        bits = np.unpackbits(packed[start // 8 : (start + size + 7) // 8], bitorder="little")
        yield bits[start % 8 :][:size].reshape(dataset.Rows, dataset.Columns)


def _get_functional_group(dataset: Dataset, index: int, keyword: str) -> Any:
    """Return the functional group `keyword` of frame `index`, or else the shared one."""
    for groups in (dataset.PerFrameFunctionalGroupsSequence[index], *dataset.SharedFunctionalGroupsSequence):
        if groups.get(keyword):
            return groups[keyword][0]
    raise Refusal(
        "seg-without-geometry",
        "The SEG does not say where its frames lie in the patient: frame {frame} has no {keyword}. "
        "Export it again from the 3-D series.",
        frame=index + 1,
        keyword=keyword,
    )


def _build_frame_grid(dataset: Dataset, index: int) -> Grid:
    """Return the grid of frame `index`."""
    measures = _get_functional_group(dataset, index, "PixelMeasuresSequence")
    orientation = np.array(
        _get_functional_group(dataset, index, "PlaneOrientationSequence").ImageOrientationPatient, float
    )
    along_row, along_column = (axis / np.linalg.norm(axis) for axis in orientation.reshape(2, 3))
    return Grid.of(
        (1, dataset.Rows, dataset.Columns),
        (1.0, *measures.PixelSpacing),
        _get_functional_group(dataset, index, "PlanePositionSequence").ImagePositionPatient,
        (np.cross(along_row, along_column), along_column, along_row),
    )


def _stack_frames(
    name: str,
    frames: list[Volume],
    dataset: Dataset,
    series_uids: set[str],
    target_grid: Grid | None,
    images: Sequence[Volume],
) -> Volume:
    first_grid = frames[0].grid
    normal = np.array(first_grid.axes[0])
    if not all(slabs.is_parallel(frame.grid, normal) for frame in frames):
        raise Refusal(
            "contours-not-parallel",
            'The frames of "{name}" are not parallel. Export it again from one series.',
            name=name,
        )
    heights, plane_indices = slabs.group_planes(np.array([frame.grid.origin for frame in frames]) @ normal)
    faces = _compute_slab_bounds(
        heights, slabs.find_referenced_slabs(heights, normal, images, series_uids), dataset, target_grid
    )
    # Slices that match the thinnest slab represent a uniform series exactly.
    thinnest = np.ptp(faces, axis=1).argmin()
    spacing_mm = (
        np.ptp(faces[thinnest]) if np.ptp(np.ptp(faces, axis=1)) > 0.05 else np.ptp(faces, axis=1).mean()
    )
    origin = first_grid.origin + (heights[thinnest] - first_grid.origin @ normal) * normal
    lattice = Grid.of(first_grid.shape, (spacing_mm, *first_grid.spacing_mm[1:]), origin, first_grid.axes)

    def rasterise_slab(number: int, grid: Grid) -> np.ndarray:
        level = to_point(grid.origin + (heights[number] - grid.origin @ normal) * normal)
        masks = [
            frames[index].mask_on(replace(grid, origin=level))
            for index in np.flatnonzero(plane_indices == number)
        ]
        return np.any(masks, axis=(0, 1))

    corners = np.concatenate([frame.grid.corners() for frame in frames])
    return slabs.stack_slabs(lattice, corners, normal, faces, rasterise_slab)


def _compute_slab_bounds(
    heights: np.ndarray, acquired: np.ndarray | None, dataset: Dataset, target_grid: Grid | None
) -> np.ndarray:
    """Return the frames' slab bounds from, in order: spacing, source series, thickness, gaps."""
    measures = _get_functional_group(dataset, 0, "PixelMeasuresSequence")

    def read_stated_bounds(keyword: str) -> np.ndarray | None:
        step_mm = abs(float(measures.get(keyword) or 0))
        if not step_mm:
            return None
        steps = np.diff(heights) / step_mm
        return (
            slabs.build_spaced_slabs(heights, step_mm)
            if np.allclose(steps, np.rint(steps), 0, 0.05)
            else None
        )

    candidates = (
        read_stated_bounds("SpacingBetweenSlices"),
        acquired,
        read_stated_bounds("SliceThickness"),
        slabs.build_spaced_slabs(heights, slabs.estimate_spacing_mm(heights, target_grid)),
    )
    return next(faces for faces in candidates if faces is not None)
