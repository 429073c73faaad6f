"""Voxel geometry in patient space. Only this module converts between indices, LPS and RAS."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lesionfield.errors import Refusal

Point = tuple[float, float, float]
Window = tuple[slice, slice, slice]

AXIAL = ((0.0, 0.0, 1.0), (0.0, 1.0, 0.0), (1.0, 0.0, 0.0))
_ORTHONORMAL_TOLERANCE = 1e-2


def to_point(values: ArrayLike) -> Point:
    """Convert the three numbers in `values` to a hashable tuple of floats."""
    x, y, z = np.asarray(values, dtype=float).tolist()
    return x, y, z


def swap_lps_ras(vectors: ArrayLike) -> np.ndarray:
    """Convert `vectors` of shape (..., 3) from RAS to LPS, or from LPS to RAS."""
    return np.asarray(vectors, dtype=float) * (-1, -1, 1) + 0.0


def build_ras_affine(steps: ArrayLike, origin: ArrayLike) -> np.ndarray:
    """Return the NIfTI affine, from (column, row, slice) to RAS, of `Grid.steps` and `Grid.origin`."""
    affine = np.eye(4)
    affine[:3] = swap_lps_ras(np.vstack([np.asarray(steps)[::-1], origin])).T
    return affine


def split_affine(affine: ArrayLike, *, is_ras: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """Return the LPS steps and origin of `affine`, which may be sheared. See `build_ras_affine`."""
    vectors = np.asarray(affine, dtype=float)[:3].T
    vectors = swap_lps_ras(vectors) if is_ras else vectors
    return vectors[2::-1], vectors[3]


@lru_cache(maxsize=64)
def _are_orthonormal(axes: tuple[Point, ...]) -> bool:
    return bool(np.abs(np.inner(axes, axes) - np.eye(3)).max() < _ORTHONORMAL_TOLERANCE)


# Per field of `Grid`: the conversion of each element, the validity test and its description.
_FIELD_RULES: tuple[tuple[str, Callable[[Any], Any], Callable[[Any], bool], str], ...] = (
    ("shape", int, lambda shape: min(shape) >= 0, "three non-negative sizes"),
    (
        "spacing_mm",
        float,
        lambda spacing: min(spacing) > 0 and math.isfinite(sum(spacing)),
        "three positive numbers (a flip belongs in axes)",
    ),
    ("origin", float, lambda origin: math.isfinite(sum(origin)), "three finite numbers"),
    ("axes", to_point, _are_orthonormal, "three perpendicular unit vectors"),
)


@dataclass(frozen=True)
class Grid:
    """A regular lattice of voxels with perpendicular axes.

    Indices, `shape`, `spacing_mm` and `axes` are in array order: slice, row, column.
    Positions are LPS millimetres: x, y, z.

    Attributes:
        shape: Voxels along each axis.
        spacing_mm: Distance between neighbouring voxel centres along each axis.
        origin: The centre of voxel (0, 0, 0).
        axes: The unit vector along which each index grows. The three may be of either handedness.

    Raises:
        Refusal: A size is negative, a spacing is not positive, or the axes are not orthonormal.
    """

    shape: tuple[int, int, int]
    spacing_mm: Point
    origin: Point = (0.0, 0.0, 0.0)
    axes: tuple[Point, Point, Point] = AXIAL

    def __post_init__(self) -> None:
        for name, convert, is_valid, expected in _FIELD_RULES:
            value = getattr(self, name)
            try:
                converted = tuple(map(convert, value))
                if len(converted) != 3 or not is_valid(converted):
                    raise ValueError
            except TypeError, ValueError, OverflowError:
                template = "A grid's {field} must be {expected}, got {given}."
                given = np.array2string(value) if isinstance(value, np.ndarray) else repr(value)
                raise Refusal("bad-grid", template, field=name, expected=expected, given=given) from None
            object.__setattr__(self, name, converted)

    @classmethod
    def of(
        cls, shape: ArrayLike, spacing_mm: ArrayLike, origin: ArrayLike = (0, 0, 0), axes: ArrayLike = AXIAL
    ) -> Grid:
        """Build a grid from array-like `shape`, `spacing_mm`, `origin` and `axes`."""
        fields: list[Any] = [shape, spacing_mm, origin, axes]
        return cls(*fields)

    @classmethod
    def centred(
        cls, centre: ArrayLike, shape: ArrayLike, spacing_mm: ArrayLike, axes: ArrayLike = AXIAL
    ) -> Grid:
        """Build a grid whose geometric centre is at `centre`."""
        centre_offset = ((np.asarray(shape) - 1) / 2 * np.asarray(spacing_mm)) @ np.asarray(axes)
        return cls.of(shape, spacing_mm, np.asarray(centre) - centre_offset, axes)

    @cached_property
    def steps(self) -> np.ndarray:
        """A 3×3 matrix whose rows are the patient-space displacement for one step of each index."""
        return np.array(self.axes) * np.array(self.spacing_mm)[:, None]

    @cached_property
    def _inverse(self) -> np.ndarray:
        return np.linalg.inv(self.steps)

    @property
    def voxel_ml(self) -> float:
        """The volume of one voxel."""
        return self.spacing_mm[0] * self.spacing_mm[1] * self.spacing_mm[2] / 1000

    @property
    def size(self) -> int:
        """The number of voxels."""
        return self.shape[0] * self.shape[1] * self.shape[2]

    @property
    def whole(self) -> Window:
        """The window (a tuple of slices) that covers every voxel."""
        return make_window((0, 0, 0), self.shape)

    @property
    def centre(self) -> np.ndarray:
        """The position of the grid's geometric centre."""
        return self.to_patient((np.array(self.shape) - 1) / 2)

    def corners(self, *, outer: bool = False) -> np.ndarray:
        """Return the positions of the eight corner voxels' centres or, if `outer`, of their outer corners."""
        padding = 0.5 * outer
        return self.to_patient(list(itertools.product(*((-padding, n - 1 + padding) for n in self.shape))))

    def to_patient(self, indices: ArrayLike) -> np.ndarray:
        """Convert `indices` of shape (..., 3), which may be fractional, to LPS positions."""
        return np.asarray(indices, dtype=float) @ self.steps + self.origin

    def to_index(self, positions: ArrayLike) -> np.ndarray:
        """Convert LPS `positions` of shape (..., 3) to fractional indices."""
        return (np.asarray(positions, dtype=float) - self.origin) @ self._inverse

    def nearest(self, position: ArrayLike) -> tuple[int, int, int]:
        """Return the index of the voxel that is nearest to `position`."""
        index = np.clip(np.floor(self.to_index(position) + 0.5 + 1e-6), 0, np.array(self.shape) - 1)
        return int(index[0]), int(index[1]), int(index[2])

    def contains(self, position: ArrayLike) -> bool:
        """Return whether `position` lies in one of the voxels."""
        index = self.to_index(position)
        return bool(np.all((index >= -0.5) & (index <= np.array(self.shape) - 0.5)))

    def offsets_mm(self, position: ArrayLike) -> tuple[np.ndarray, ...]:
        """Return each voxel's offset from `position` along the three axes, as broadcastable arrays."""
        axis_geometry = zip(self.shape, self.to_index(position), self.spacing_mm, strict=True)
        return np.ix_(
            *(((np.arange(n) - index) * step).astype(np.float32) for n, index, step in axis_geometry)
        )

    def distances_mm(self, position: ArrayLike) -> np.ndarray:
        """Return each voxel's distance from `position`."""
        slices, rows, columns = self.offsets_mm(position)
        return np.sqrt(slices**2 + rows**2 + columns**2)

    def window_round(self, positions: ArrayLike, margin_mm: ArrayLike = 0.0) -> Window:
        """Return the smallest window whose voxel centres span `positions` plus `margin_mm`.

        It is clipped to the grid, and always contains at least the nearest voxel.
        """
        indices = self.to_index(positions).reshape(-1, 3)
        margin = np.asarray(margin_mm) / np.array(self.spacing_mm)
        last = np.array(self.shape) - 1
        low = np.clip(np.floor(indices.min(0) - margin + 1e-3), 0, last)
        high = np.clip(np.ceil(indices.max(0) + margin - 1e-3), low, last)
        return make_window(low, high + 1)

    def window_of(self, part: Grid) -> Window:
        """Return the window that `part`, a crop of this grid, occupies."""
        start = np.rint(self.to_index(part.origin))
        return make_window(start, start + part.shape)

    def meeting(self, parts: Sequence[Grid]) -> list[list[int]]:
        """Return, for each of the crops in `parts`, the indices of the others that intersect it."""
        start = np.rint(self.to_index(np.reshape([crop.origin for crop in parts], (-1, 3))))
        intersects = (start[:, None] < start + np.reshape([crop.shape for crop in parts], (-1, 3))).all(
            axis=2
        )
        return [
            np.flatnonzero(row).tolist()
            for row in intersects & intersects.T & ~np.eye(len(parts), dtype=bool)
        ]

    def enclose_box(self, positions: ArrayLike) -> tuple[Point, Point]:
        """Return two opposite corners of the smallest box along this grid's axes around `positions`."""
        indices = self.to_index(positions)
        low, high = self.to_patient([indices.min(0), indices.max(0)]).round(6)
        return to_point(low), to_point(high)

    def crop(self, window: Window) -> Grid:
        """Return the grid of the voxels in `window`."""
        start, stop = np.array(
            [region.indices(n)[:2] for region, n in zip(window, self.shape, strict=True)]
        ).T
        return Grid.of(stop - start, self.spacing_mm, self.to_patient(start), self.axes)

    def spanning(self, positions: ArrayLike) -> Grid:
        """Return the grid on this lattice whose centres span `positions`. It may exceed this grid."""
        indices = self.to_index(positions)
        low, high = np.floor(indices.min(0)), np.ceil(indices.max(0))
        return Grid.of(high - low + 1, self.spacing_mm, self.to_patient(low), self.axes)

    def respaced(self, spacing_mm: ArrayLike) -> Grid:
        """Return a grid with the same field of view and a spacing of approximately `spacing_mm`."""
        extent_mm = np.array(self.shape) * self.spacing_mm
        shape = np.maximum(np.rint(extent_mm / np.asarray(spacing_mm)), 1)
        return Grid.centred(self.centre, shape, extent_mm / shape, self.axes)

    def axes_along(self, directions: ArrayLike = AXIAL) -> list[int]:
        """Return, for each of three perpendicular `directions`, the most nearly parallel axis."""
        cosines = np.abs(np.asarray(directions) @ np.transpose(self.axes)).tolist()
        orders = itertools.permutations(range(3))
        return list(max(orders, key=lambda order: sum(cosines[i][axis] for i, axis in enumerate(order))))

    @property
    def axial_axis(self) -> int:
        """The axis that is most nearly parallel to the head-foot direction."""
        return self.axes_along()[0]

    @property
    def slice_axis(self) -> int:
        """The axis with the largest spacing or, in a tie, the one nearest to head-foot."""
        thickest_axes = [axis for axis in range(3) if self.spacing_mm[axis] > 0.9 * max(self.spacing_mm)]
        return max(thickest_axes, key=lambda axis: abs(self.axes[axis][2]))

    def reoriented(self, directions: ArrayLike = AXIAL, first: int | None = None) -> Grid:
        """Return the same voxels with each index increasing along the nearest of `directions`.

        The result is independent of the axis order and flips in which a file stores them.

        Args:
            directions: By default superior, posterior and left.
            first: An axis of this grid to put first regardless, such as `slice_axis`.
        """
        order = self.axes_along(directions)
        reversed_axes = [
            axis
            for axis, direction in zip(order, np.asarray(directions), strict=True)
            if direction @ self.axes[axis] < 0
        ]
        return self.flipped(reversed_axes).transposed(sorted(order, key=lambda axis: axis != first))

    def flipped(self, axes: Sequence[int]) -> Grid:
        """Return the grid of `np.flip(array, axes)`."""
        if not len(axes):
            return self
        signs = [[-1 if axis in axes else 1] for axis in range(3)]
        return Grid.centred(self.centre, self.shape, self.spacing_mm, np.multiply(self.axes, signs))

    def transposed(self, order: Sequence[int]) -> Grid:
        """Return the grid of `np.transpose(array, order)`."""
        if list(order) == [0, 1, 2]:
            return self
        shape, spacing_mm, axes = (
            np.take(values, order, 0) for values in (self.shape, self.spacing_mm, self.axes)
        )
        return Grid.of(shape, spacing_mm, self.origin, axes)

    def moved(self, rigid: np.ndarray) -> Grid:
        """Return this grid transformed by `rigid`, a 4×4 matrix that acts on (x, y, z, 1)."""
        first, second, third = map(to_point, np.array(self.axes) @ rigid[:3, :3].T)
        origin = to_point(rigid[:3, :3] @ self.origin + rigid[:3, 3])
        return replace(self, origin=origin, axes=(first, second, third))

    def index_map(self, other: Grid) -> tuple[np.ndarray, np.ndarray]:
        """Return the matrix and offset that map an index of `other` to this grid: index @ matrix + offset."""
        return other.steps @ self._inverse, self.to_index(other.origin)

    def matches(self, other: Grid, tolerance_mm: float = 0.01) -> bool:
        """Return whether `other` has the same shape, and voxel positions within `tolerance_mm`."""
        return self.shape == other.shape and np.allclose(self.corners(), other.corners(), 0, tolerance_mm)


def make_window(start: ArrayLike, stop: ArrayLike) -> Window:
    """Return the window from index `start` (inclusive) to index `stop` (exclusive)."""
    a, b, c = (slice(int(i), int(j)) for i, j in zip(np.asarray(start), np.asarray(stop), strict=True))
    return a, b, c


def find_bounding_box(mask: np.ndarray, margin: int | Sequence[int] = 0) -> Window:
    """Return the bounding box of the non-empty `mask`, padded by `margin` voxels (scalar or per axis)."""
    plane = np.asarray(mask.any(axis=0))
    occupied = [
        np.flatnonzero(projection)
        for projection in (mask.any(axis=(1, 2)), plane.any(axis=1), plane.any(axis=0))
    ]
    start, stop = np.array([(indices[0], indices[-1] + 1) for indices in occupied]).T
    return make_window(np.maximum(start - margin, 0), np.minimum(stop + margin, mask.shape))
