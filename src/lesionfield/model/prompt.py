"""The user's points, box and corrections for one lesion."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from lesionfield.errors import Refusal
from lesionfield.model.grid import Grid, Point, Window, make_window, to_point

_ROUNDING_TOLERANCE_MM = 0.06  # a corner rounded to one decimal still includes its voxel centre


@dataclass(frozen=True)
class Stroke:
    """One drag of a round brush.

    Attributes:
        points: The path of its centre.
        radius_mm: Its radius.
        erase: Whether it removes voxels or adds them.
        normal: Restricts the brush to the voxel plane with this normal. If None, it is a sphere.
    """

    points: tuple[Point, ...]
    radius_mm: float
    erase: bool = False
    normal: Point | None = None


@dataclass(frozen=True)
class PointEdit:
    """A point of `Prompt.at`, which adds, or of `Prompt.not_at`, which erases."""

    point: Point
    erase: bool = False


Box = tuple[Point, Point]


@dataclass(frozen=True)
class BoxEdit:
    """A change from the box `previous` to a `box` that cuts off nothing of the outline. It only adds."""

    previous: Box | None
    box: Box | None


Edit = PointEdit | Stroke | BoxEdit
EDIT_FIELDS = ("at", "not_at", "strokes", "previous_boxes")


@dataclass(frozen=True)
class Prompt:
    """Points, box and corrections for one lesion, in LPS millimetres.

    Attributes:
        at: Points inside the lesion. The first is the click.
        not_at: Points outside it.
        box: Two opposite corners of a loose box, whose edges follow the image's axes.
        b: The b-value of the image that the points refer to, by default the highest.
        tightness: From -1 (looser) to 1 (tighter).
        strokes: Brush strokes, applied in order.
        order: The field ("at", "not_at", "strokes" or "previous_boxes") of each edit, in chronological
            order. Edits that it omits are applied last, in that field order.
        other_reading: If the click is ambiguous between a part and the whole, use the alternative extent.
        previous_boxes: The boxes that `loosen_box` replaced, oldest first. None stands for no box.
    """

    at: tuple[Point, ...] = ()
    not_at: tuple[Point, ...] = ()
    box: Box | None = None
    b: float | None = None
    tightness: float = 0.0
    strokes: tuple[Stroke, ...] = ()
    order: tuple[str, ...] = ()
    other_reading: bool = False
    previous_boxes: tuple[Box | None, ...] = ()

    @property
    def click(self) -> Point:
        """The first point inside the lesion."""
        return self.at[0]

    @cached_property
    def edits(self) -> tuple[Edit, ...]:
        """All points, strokes and box changes in order of application, including the click."""
        pending: dict[str, Iterator[Edit]] = {
            "at": map(PointEdit, self.at),
            "not_at": (PointEdit(point, erase=True) for point in self.not_at),
            "strokes": iter(self.strokes),
            "previous_boxes": itertools.starmap(
                BoxEdit, itertools.pairwise((*self.previous_boxes, self.box))
            ),
        }
        ordered = [edit for name in self.order if (edit := next(pending[name], None))]
        return (*ordered, *(edit for remaining in pending.values() for edit in remaining))

    def with_edits(self, edits: Iterable[Edit]) -> Prompt:
        """Return this prompt with its edits replaced by `edits`, in that order."""
        edits = tuple(edits)
        points = [edit for edit in edits if isinstance(edit, PointEdit)]
        box_edits = [edit for edit in edits if isinstance(edit, BoxEdit)]
        order = list(map(_get_field_name, edits))
        return replace(
            self,
            at=tuple(edit.point for edit in points if not edit.erase),
            not_at=tuple(edit.point for edit in points if edit.erase),
            box=box_edits[-1].box if box_edits else self.box,
            strokes=tuple(edit for edit in edits if isinstance(edit, Stroke)),
            order=() if order == sorted(order, key=EDIT_FIELDS.index) else tuple(order),
            previous_boxes=tuple(edit.previous for edit in box_edits),
        )

    def truncate_edits(self, count: int) -> Prompt:
        """Return this prompt as it was after its first `count` edits."""
        boxes = (edit.previous for edit in self.edits[count:] if isinstance(edit, BoxEdit))
        return replace(self, box=next(boxes, self.box)).with_edits(self.edits[:count])

    def loosen_box(self, box: Box) -> Prompt:
        """Return this prompt with `box`. The outline keeps its voxels, and may gain further parts."""
        return self.then(BoxEdit(self.box, box))

    def then(self, edit: Edit) -> Prompt:
        """Return this prompt with `edit` appended. It takes precedence over all earlier edits."""
        return self.with_edits((*self.edits, edit))

    def open_axis(self, grid: Grid) -> int | None:
        """Return the axis of `grid` along which a single-slice box is unbounded, or None."""
        if self.box is None:
            return None
        is_flat = np.ptp(grid.to_index(self.box), axis=0) <= 0.5
        # A file may store its slices along any axis: also try the axial and the thickest axis.
        candidates = (0, grid.axial_axis, int(np.argmax(grid.spacing_mm)))
        return next((axis for axis in candidates if is_flat[axis]), None)

    def box_window(self, grid: Grid) -> Window:
        """Return the window of `grid` inside the box: unbounded along an open axis, or without a box."""
        if self.box is None:
            return grid.whole
        corners, tolerance = grid.to_index(self.box), _ROUNDING_TOLERANCE_MM / np.array(grid.spacing_mm)
        start = np.maximum(np.ceil(corners.min(0) - tolerance), 0)
        stop = np.minimum(np.floor(corners.max(0) + tolerance) + 1, grid.shape)
        is_large_enough = stop - start >= np.minimum([1, 2, 2], grid.shape)
        if (axis := self.open_axis(grid)) is not None:
            start[axis], stop[axis] = 0, grid.shape[axis]
            is_large_enough = stop - start >= np.minimum(2, grid.shape)
        if not is_large_enough.all():
            raise Refusal(
                "empty-box",
                "The box is empty or outside the scan: {box}. Give two opposite corners around the lesion.",
                box=" to ".join(",".join(f"{value:g}" for value in corner) for corner in self.box),
            )
        return make_window(start, stop)


def _get_field_name(edit: Edit) -> str:
    """Return the field of `Prompt` that stores `edit`."""
    if isinstance(edit, PointEdit):
        return "not_at" if edit.erase else "at"
    return "strokes" if isinstance(edit, Stroke) else "previous_boxes"


def to_box(corners: Any) -> Box | None:
    """Convert two `corners` to tuples of floats. None, for no box, is passed through."""
    if corners is None:
        return None
    first, second = map(to_point, corners)
    return first, second
