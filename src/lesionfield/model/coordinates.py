"""Parsing of user-supplied points and boxes, and their conversion to patient coordinates."""

import re
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from lesionfield.errors import Refusal
from lesionfield.model.grid import Point, swap_lps_ras, to_point
from lesionfield.model.prompt import Prompt, to_box
from lesionfield.model.scan import Scan

Coordinates = Literal["lps", "ras", "voxel"]


def parse_points(value: Any, description: str = "A point") -> tuple[Point, ...]:
    """Parse `value` (text, three numbers, or a sequence of either). Errors name it by `description`.

    >>> parse_points("(1.5, -2, 3); 4 5 6")
    ((1.5, -2.0, 3.0), (4.0, 5.0, 6.0))
    """
    try:
        numbers = np.array(flatten_numbers(value), dtype=float).reshape(-1, 3)
    except TypeError, ValueError:
        numbers = np.array([np.nan])
    if not np.isfinite(numbers).all():
        raise Refusal(
            "bad-point",
            "{what} needs three numbers for each position, as X,Y,Z, but is {given}.",
            what=description,
            given=repr(value),
        )
    return tuple(map(to_point, numbers))


def flatten_numbers(value: Any, group_size: int = 3) -> list[float]:
    """Return the numbers in `value`: text or nested sequences, each of a multiple of `group_size`."""
    if value is None:
        return []
    if isinstance(value, str):
        return [float(token) for token in re.findall(r"[^\s,;()\[\]]+", value.replace("−", "-"))]
    if not np.iterable(value):
        return [float(value)]
    parts = [flatten_numbers(part, group_size) for part in value]
    if any(len(part) > 1 and len(part) % group_size for part in parts):
        raise ValueError(f"a position in {value!r} does not have {group_size} numbers")
    return [number for part in parts for number in part]


def to_lps(points: tuple[Point, ...], coordinates: Coordinates, scan: Scan) -> tuple[Point, ...]:
    """Convert `points` to LPS mm from `coordinates`: RAS mm, or column, row, slice of the primary image."""
    if coordinates == "ras":
        return tuple(to_point(swap_lps_ras(point)) for point in points)
    if coordinates == "voxel":
        return tuple(to_point(scan.primary_image().grid.to_patient(point[::-1])) for point in points)
    if coordinates != "lps":
        raise Refusal(
            "bad-coordinates",
            "coordinates must be 'lps', 'ras' or 'voxel', got {given!r}.",
            given=coordinates,
        )
    return points


def parse_prompt(
    scan: Scan,
    at: Any,
    not_at: Any = None,
    box: Any = None,
    *,
    coordinates: Coordinates = "lps",
    b: float | None = None,
    tightness: float = 0.0,
) -> Prompt:
    """Build a prompt from `at`, `not_at` and `box`, each in any form that `parse_points` accepts.

    `box` is two opposite corners, or the eight corners of a box in any orientation.
    """
    inside, outside, corners = (
        to_lps(parse_points(value, description), coordinates, scan)
        for value, description in ((at, "A click"), (not_at, "A point outside the lesion"), (box, "The box"))
    )
    if len(corners) == 8:
        corners = scan.grid.enclose_box(corners)
    if len(corners) not in (0, 2):
        raise Refusal(
            "bad-box",
            "The box needs two opposite corners, as X0,Y0,Z0,X1,Y1,Z1, but is {given}.",
            given=repr(box),
        )
    pair = (corners[0], corners[1]) if corners else None
    return normalise_prompt(Prompt(inside, outside, pair, b, tightness))


def normalise_prompt(prompt: Prompt) -> Prompt:
    """Convert the lists and NumPy values in `prompt` to tuples and floats, for comparison and storage."""
    try:
        normalised = replace(
            prompt,
            at=tuple(map(to_point, prompt.at)),
            not_at=tuple(map(to_point, prompt.not_at)),
            box=to_box(prompt.box),
            previous_boxes=tuple(map(to_box, prompt.previous_boxes)),
            b=None if prompt.b is None else float(prompt.b),
            tightness=float(prompt.tightness),
            strokes=tuple(
                replace(stroke, points=tuple(map(to_point, stroke.points)))
                if isinstance(stroke.points, list | np.ndarray)
                else stroke
                for stroke in prompt.strokes
            ),
            other_reading=bool(prompt.other_reading),
        )
        return normalised.with_edits(normalised.edits)
    except (TypeError, ValueError, LookupError) as error:
        raise Refusal(
            "bad-prompt",
            "A prompt takes lists of X,Y,Z points, a number for b and tightness, "
            "and the names at, not_at and strokes in its order. Got {prompt}.",
            prompt=repr(prompt)[:300],
        ) from error
