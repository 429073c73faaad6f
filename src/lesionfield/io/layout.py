"""Maps parallel slices, possibly tilted or unevenly spaced, onto a regular grid in patient coordinates."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lesionfield.errors import Message, Refusal
from lesionfield.io.limits import MAX_SLICES, check_voxel_count
from lesionfield.model import Grid
from lesionfield.model.flags import Flag
from lesionfield.model.resampling import resample_array

_POSITION_TOLERANCE = 0.05  # voxels; smaller deviations are rounding errors
_MAX_POSITION_MM = 1e6
# A distance between slices above this multiple of the local spacing means that slices are missing.
_REGULAR_GAP_FACTOR, _IRREGULAR_GAP_FACTOR = 1.75, 3.0
_MEDIAN_WINDOW = 7  # a wider spacing that persists for over half of the window is intentional


@dataclass(frozen=True, eq=False)
class Layout:
    """Positions of acquired slices on a regular grid.

    Attributes:
        grid: Parallel to the acquired slices, with the same pixel spacing.
        offsets: The fractional index of each acquired slice's first pixel, in ascending slice order.
        missing: Indices of grid slices that lie in a gap of the series.
        is_tilted: Whether the slices have in-plane offsets relative to each other.
        is_uneven: Whether the slice spacing varies, not counting gaps.
    """

    grid: Grid
    offsets: np.ndarray
    missing: tuple[int, ...] = ()
    is_tilted: bool = False
    is_uneven: bool = False

    @property
    def is_regular(self) -> bool:
        """Whether the acquired slices map one-to-one to the grid slices."""
        return not (self.is_tilted or self.is_uneven or self.missing)

    def get_flags(self, name: str) -> list[Message]:
        """Return the regridding and missing-slice flags for the image `name`."""
        flags, step_mm = [], self.grid.spacing_mm[0]
        if self.is_tilted or self.is_uneven:
            irregularity = " and ".join(["tilted"] * self.is_tilted + ["unevenly spaced"] * self.is_uneven)
            flags.append(Flag.REGRIDDED(image=name, fault=irregularity, step_mm=step_mm))
        if self.missing:
            flags.append(Flag.MISSING_SLICES(image=name, length_mm=len(self.missing) * step_mm))
        return flags

    def interpolate_plane(
        self, index: int, read_slice: Callable[[int], np.ndarray], *, nearest: bool
    ) -> np.ndarray:
        """Interpolate grid slice `index` from the adjacent acquired slices, which `read_slice` returns."""
        heights = self.offsets[:, 0]
        fractional_index = float(np.interp(index, heights, np.arange(len(heights))))
        if nearest or abs(fractional_index - round(fractional_index)) < 1e-3:
            return self._shift_plane(round(fractional_index), read_slice, nearest)
        below, above = (
            self._shift_plane(int(fractional_index) + side, read_slice, nearest) for side in (0, 1)
        )
        return below + np.float32(fractional_index % 1) * (above - below)

    def _shift_plane(self, index: int, read_slice: Callable[[int], np.ndarray], nearest: bool) -> np.ndarray:
        values = np.asarray(read_slice(index), np.float32)
        if not self.is_tilted:
            return values
        offset, shape = -self.offsets[index] * (0, 1, 1), (1, *self.grid.shape[1:])
        return resample_array(
            values[None], np.eye(3), offset, shape, nearest=nearest, fill=float(values.min())
        )[0]


def compute_layout(positions: np.ndarray, first_grid: Grid, name: str) -> Layout:
    """Compute the layout of slices whose first pixels are at `positions`.

    Args:
        positions: Unique, and ascending along `first_grid.axes[0]`.
        first_grid: The grid of the first slice.
        name: The image name for error messages.
    """
    if not np.abs(positions).max() < _MAX_POSITION_MM:
        raise Refusal(
            "over-limit",
            "{name} has a slice position of {position_mm:.3g} mm, over the limit of 1 km. Export it again.",
            name=name,
            position_mm=float(np.abs(positions).max()),
        )
    indices = first_grid.to_index(positions)
    heights_mm, in_plane_offsets = indices[:, 0] * first_grid.spacing_mm[0], indices[:, 1:]
    step_mm, heights, find_missing, is_uneven = _compute_slice_lattice(heights_mm, first_grid.spacing_mm[0])

    is_tilted = bool(np.abs(in_plane_offsets).max() > 2 * _POSITION_TOLERANCE)
    low = np.floor(in_plane_offsets.min(0) + 0.5) * is_tilted
    high = np.floor(in_plane_offsets.max(0) + 0.5) * is_tilted
    shape = (round(heights[-1]) + 1, *(first_grid.shape[1:] + high - low))
    if shape[0] > MAX_SLICES:
        raise Refusal(
            "over-limit",
            "{name} spans {count:,} slices, over the limit of {limit:,}. Check their positions, or crop it.",
            name=name,
            count=shape[0],
            limit=MAX_SLICES,
        )
    check_voxel_count(shape, name)
    grid = Grid.of(
        shape, (step_mm, *first_grid.spacing_mm[1:]), first_grid.to_patient((0, *low)), first_grid.axes
    )
    return Layout(
        grid, np.column_stack([heights, in_plane_offsets - low]), find_missing(), is_tilted, is_uneven
    )


def _compute_slice_lattice(
    heights_mm: np.ndarray, thickness_mm: float
) -> tuple[float, np.ndarray, Callable[[], tuple[int, ...]], bool]:
    """Return (grid step, slice indices, function listing gap indices, is_uneven) for `heights_mm`.

    Gap indices are computed lazily, so that the caller can check the grid size first.
    """
    if len(heights_mm) == 1:
        return thickness_mm, np.zeros(1), tuple, False
    gaps_mm = np.diff(heights_mm)
    median_mm, is_regular = _compute_running_median(gaps_mm)
    is_gap = gaps_mm > np.where(is_regular, _REGULAR_GAP_FACTOR, _IRREGULAR_GAP_FACTOR) * median_mm
    min_spacing_mm = median_mm.min()
    # Rounding the step count per gap prevents position rounding errors from accumulating.
    min_spacing_mm = gaps_mm[np.abs(gaps_mm - min_spacing_mm) <= 0.1 * min_spacing_mm].mean()
    counts = np.concatenate([[0], np.maximum(np.rint(gaps_mm / min_spacing_mm), 1).cumsum()])
    on_lattice = np.abs(heights_mm / heights_mm[-1] * counts[-1] - counts).max() <= _POSITION_TOLERANCE
    step_mm = heights_mm[-1] / (counts[-1] if on_lattice else max(round(heights_mm[-1] / min_spacing_mm), 1))
    heights = counts if on_lattice else heights_mm / step_mm

    def find_missing() -> tuple[int, ...]:
        half_spacing = median_mm[is_gap] / step_mm / 2
        starts, stops = (
            np.floor(heights[:-1][is_gap] + half_spacing) + 1,
            np.ceil(heights[1:][is_gap] - half_spacing),
        )
        return tuple(i for a, b in zip(starts, stops, strict=True) for i in range(int(a), int(max(b, a + 1))))

    return step_mm, heights, find_missing, not on_lattice or bool((np.diff(counts)[~is_gap] > 1).any())


def _compute_running_median(gaps_mm: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the running median of `gaps_mm`, and whether at least half of each window equals it."""
    if len(gaps_mm) < 4:  # too few for a median
        return np.full_like(gaps_mm, gaps_mm.min()), np.ones(len(gaps_mm), bool)
    starts = np.clip(np.arange(len(gaps_mm)) - _MEDIAN_WINDOW // 2, 0, max(len(gaps_mm) - _MEDIAN_WINDOW, 0))
    windows = np.sort(gaps_mm[starts[:, None] + np.arange(min(_MEDIAN_WINDOW, len(gaps_mm)))])
    medians = windows[:, (windows.shape[1] - 1) // 2]
    equal = (np.abs(windows / medians[:, None] - 1) < _POSITION_TOLERANCE).sum(axis=1)
    return medians, 2 * equal >= windows.shape[1]


def build_slice_grid(
    shape: tuple[int, int], position: np.ndarray, steps: np.ndarray, thickness_mm: float, name: str
) -> Grid:
    """Build a single-slice grid. `steps` contains the displacement per row and per column."""
    spacing_mm = np.linalg.norm(steps, axis=1)
    if not (np.abs(position).max() < _MAX_POSITION_MM and 1e-3 < spacing_mm.min() <= spacing_mm.max() < 1e3):
        raise Refusal(
            "unusable-geometry", "{name} has no usable position or pixel size. Export it again.", name=name
        )
    column_direction, row_direction = steps / spacing_mm[:, None]
    if abs(column_direction @ row_direction) > 2e-3:
        raise Refusal(
            "unusable-geometry",
            "The rows and columns of {name} are not at right angles. Resample or export it again.",
            name=name,
        )
    column_direction = column_direction - (column_direction @ row_direction) * row_direction
    column_direction /= np.linalg.norm(column_direction)
    return Grid.of(
        (1, *shape),
        (thickness_mm, *spacing_mm),
        position,
        (np.cross(row_direction, column_direction), column_direction, row_direction),
    )
