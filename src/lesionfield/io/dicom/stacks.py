"""Sorts the slices of a series into volumes, and maps each volume onto a regular grid."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lesionfield.errors import Refusal
from lesionfield.io.dicom.header import Header
from lesionfield.io.dicom.slices import Slice
from lesionfield.io.layout import Layout, build_slice_grid, compute_layout
from lesionfield.io.limits import check_voxel_count
from lesionfield.io.voxels import LazyVoxels
from lesionfield.model import Frame, Series, Volume
from lesionfield.model.grid import to_point

_POSITION_TOLERANCE_MM = 0.02


def group_by_position(slices: Sequence[Slice]) -> list[list[Slice]]:
    """Group parallel `slices` by position, in ascending order along their normal."""
    normal = np.cross(slices[0].orientation[:3], slices[0].orientation[3:])
    heights = np.array([slice_.position for slice_ in slices]) @ normal
    order = np.argsort(heights, kind="stable")
    levels: list[list[Slice]] = []
    for index, step_mm in zip(order.tolist(), np.diff(heights[order], prepend=-np.inf).tolist(), strict=True):
        if step_mm > _POSITION_TOLERANCE_MM:
            levels.append([])
        levels[-1].append(slices[index])
    return [sorted(level, key=lambda slice_: slice_.order) if len(level) > 1 else level for level in levels]


def deduplicate_slices(slices: Sequence[Slice]) -> list[Slice]:
    """Remove `slices` at one position that duplicate another's pixels under a different UID."""
    return list(
        {(slice_.decode_pixels().tobytes(), get_rescale(slice_.header)): slice_ for slice_ in slices}.values()
    )


def get_rescale(header: Header) -> tuple[float, float]:
    """Return the rescale (slope, intercept) in `header`."""
    slope, intercept = header.get_number("RescaleSlope"), header.get_number("RescaleIntercept")
    if (slope is None and header.get_text("RescaleSlope")) or (
        intercept is None and header.get_text("RescaleIntercept")
    ):
        raise Refusal(
            "unusable-rescale",
            "A slice's rescale slope ({slope!r}) or intercept ({intercept!r}) is not a number. "
            "Export the series again.",
            slope=header.get_free_text("RescaleSlope"),
            intercept=header.get_free_text("RescaleIntercept"),
        )
    return 1.0 if slope is None else slope, intercept or 0.0


@dataclass(frozen=True, eq=False)
class SliceStack:
    """The slice positions of a series, and the regular grid that contains them."""

    layout: Layout

    @classmethod
    def from_slices(cls, slices: Sequence[Slice], name: str) -> SliceStack:
        """Build the stack of `slices`, which are in ascending order with unique positions."""
        first_slice_ = slices[0]
        check_voxel_count((len(slices), *first_slice_.shape), f"The {name}")
        row_direction, column_direction = np.reshape(first_slice_.orientation, (2, 3))
        lengths = np.linalg.norm([column_direction, row_direction], axis=1)
        if np.abs(lengths - 1).max() > 0.01 or min(first_slice_.spacing_mm) <= 0:
            raise Refusal(
                "unusable-geometry",
                "The {name} has no usable orientation or pixel size. Export it again.",
                name=name,
            )
        steps = np.array([column_direction, row_direction]) * (first_slice_.spacing_mm / lengths)[:, None]
        thickness_mm = abs(first_slice_.header.get_number("SliceThickness") or 0)
        if len(slices) == 1 and not thickness_mm:
            raise Refusal(
                "unusable-geometry",
                "The {name} is one slice of unknown thickness. Export the whole series.",
                name=name,
            )
        thickness_mm = thickness_mm if len(slices) == 1 else 1.0
        first_grid = build_slice_grid(
            first_slice_.shape, np.array(first_slice_.position), steps, thickness_mm, f"The {name}"
        )
        return cls(
            compute_layout(np.array([slice_.position for slice_ in slices]), first_grid, f"The {name}")
        )

    def build_volume(
        self, slices: Sequence[Slice], scales: np.ndarray, *, nearest: bool, absent: Sequence[int] = ()
    ) -> Volume:
        """Build the volume of `slices` on this stack's grid.

        Args:
            slices: One for each position.
            scales: The slope and intercept of each.
            nearest: Never interpolate, even where the series is tilted or uneven.
            absent: Indices of slices that are placeholders for missing ones.
        """
        layout, shape = self.layout, slices[0].shape
        voxels = LazyVoxels((len(slices), *shape), lambda index: slices[index].decode_pixels(), *scales.T)
        if not layout.is_regular:
            read_slice = voxels.__getitem__
            voxels = LazyVoxels(
                layout.grid.shape, lambda index: layout.interpolate_plane(index, read_slice, nearest=nearest)
            )
        missing = {*layout.missing, *(round(layout.offsets[index, 0]) for index in absent)}
        frames = tuple(_make_frame(slice_) for index, slice_ in enumerate(slices) if index not in absent)
        header = slices[0].file.header
        series = Series(
            header.get_text("SeriesInstanceUID"), header.get_text("FrameOfReferenceUID"), frames, shape
        )
        return Volume(layout.grid, voxels, series, tuple(sorted(missing)))


def _make_frame(slice_: Slice) -> Frame:
    file = slice_.file
    number = slice_.frame + 1 if 0x52009230 in file.header.elements else None  # per-frame functional groups
    series_uid = file.header.get_text("SeriesInstanceUID")
    return Frame(
        file.sop_class, file.sop_instance, number, to_point(slice_.position), file.read_dataset, series_uid
    )


_MAX_ORIENTATIONS = 32  # a series with more, such as a rotating projection, is not a set of volumes

_PHASE_NAMES = {
    "NominalPercentageOfRespiratoryPhase": "respiratory phase {} %",
    "NominalPercentageOfCardiacPhase": "cardiac phase {} %",
    "TemporalPositionIdentifier": "time point {}",
    "TemporalPositionIndex": "time point {}",
    "TriggerTime": "trigger time {} ms",
    "FrameReferenceTime": "frame at {} ms",
    "AcquisitionNumber": "acquisition {}",
    "FrameAcquisitionNumber": "acquisition {}",
    "AcquisitionTime": "acquired at {}",
}


def group_parallel_slices(slices: Sequence[Slice]) -> list[list[Slice]]:
    """Group `slices` by orientation and size, largest group first, dropping a reformat's overview image."""
    groups: list[list[Slice]] = []
    for slice_ in slices:
        match = next((members for members in groups if slice_.is_parallel_to(members[0])), None)
        if match is not None:
            match.append(slice_)
        elif len(groups) < _MAX_ORIENTATIONS:
            groups.append([slice_])
    groups.sort(key=len, reverse=True)
    return groups[:1] + [members for members in groups[1:] if len(members) > 2]


def split_phases(slices: Sequence[Slice]) -> dict[str, list[Slice]] | None:
    """Split parallel `slices` into position-sorted volumes by label. Return None if they are ambiguous."""
    levels = group_by_position(slices)
    count = max(map(len, levels))
    if count == 1:
        return {"": [level[0] for level in levels]}
    for keyword, name in _PHASE_NAMES.items():
        labels = [[slice_.header.get_number(keyword) for slice_ in level] for level in levels]
        values = {label for level in labels for label in level}
        if (
            None not in values
            and len(values) == count
            and all(len(set(level_labels)) == len(level_labels) for level_labels in labels)
        ):
            return {
                name.format(f"{value:.10g}"): [
                    level[level_labels.index(value)]
                    for level, level_labels in zip(levels, labels, strict=True)
                    if value in level_labels
                ]
                for value in sorted(value for value in values if value is not None)
            }

    repeated = [level for level in levels if len(level) > 1]
    repeated.insert(0, repeated[len(repeated) // 2])  # the ends of two phases may both be blank
    if all(len(deduplicate_slices(level)) == 1 for level in repeated):
        return {"": [level[0] for level in levels]}
    if len(levels) > 1 and all(len({slice_.order for slice_ in level}) == count for level in levels):
        return {f"volume {n + 1} by image number": [level[n] for level in levels] for n in range(count)}
    return None
