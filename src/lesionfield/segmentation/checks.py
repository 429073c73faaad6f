"""Validation of a request before its method runs, and of the resulting mask."""

import math

import numpy as np

from lesionfield.errors import Refusal
from lesionfield.model import Grid, Point, Prompt, Request, Scan, Volume
from lesionfield.segmentation.registry import get_method, supports_scan

MAX_POINTS = 200
MAX_STROKE_POINTS = 200_000
MAX_BRUSH_MM = 100.0
_FLAT_CHECK_RADIUS_MM = 50.0  # around a click without a box, the image must not be constant


def check_request(scan: Scan, request: Request) -> None:
    """Raise `Refusal` if the method of `request` cannot give a meaningful outline on `scan`."""
    prompt, name, method = request.prompt, request.method, get_method(request.method)
    if not supports_scan(name, scan):
        raise Refusal(
            "unsuited-method",
            "{method} needs {needed}, not {kind}. Use auto.",
            method=name,
            needed=method.modalities[0].name,
            kind=scan.kind,
        )
    if not prompt.at:
        raise Refusal(
            "no-click", "{name} has no click. Give a point inside the lesion with <at>.", name=request.name
        )
    if method.needs_box and prompt.box is None:
        raise Refusal(
            "no-box",
            "{method} needs a loose box around the lesion, unlike auto. Give <box>.",
            method=name,
        )
    if prompt.other_reading and not method.is_learned:
        raise Refusal(
            "no-other-reading",
            "Only auto has another reading of a click, and {method} has none.",
            method=name,
        )
    check_prompt(scan, prompt)
    grid, voxel = scan.grid, scan.grid.nearest(prompt.click)
    if not all(
        side.start <= index < side.stop for side, index in zip(prompt.box_window(grid), voxel, strict=True)
    ):
        raise Refusal(
            "click-outside-box",
            "The click at {point} is outside the box. Widen the box or move the click.",
            point=_format_point(prompt.click),
        )
    image = scan.primary_image(prompt.b)
    window = image.grid.window_round(
        *((prompt.click, _FLAT_CHECK_RADIUS_MM) if prompt.box is None else (prompt.box,))
    )
    if np.ptp(image.read(window)) == 0:
        raise Refusal(
            "flat-image",
            "The image is flat around the click at {point}: there is nothing to outline. Check the position.",
            point=_format_point(prompt.click),
        )


def check_prompt(scan: Scan, prompt: Prompt, *, has_click: bool = True) -> None:
    """Raise `Refusal` if part of `prompt` lies outside `scan`, or a `not_at` point removes the click."""
    _check_ranges(prompt)
    if prompt.b is not None:
        scan.b_image(prompt.b)
    grid = scan.grid
    for point in prompt.at:
        _check_point_inside(point, scan.primary_image().grid, scan.modality.name)
        if not grid.contains(point):
            raise Refusal(
                "outside-ct",
                "The point {point} is in the PET but outside the {image}. "
                "To use the PET alone, give <ct=none>.",
                image=scan.mask_modality.name,
                point=_format_point(point),
            )
    for point in prompt.not_at:
        _check_point_inside(point, grid, "scan")
    prompt.box_window(grid)
    if has_click and prompt.at and grid.nearest(prompt.click) in map(grid.nearest, prompt.not_at):
        raise Refusal(
            "contradicting-points",
            "The voxel at {point} is marked both inside and outside. Remove one point.",
            point=_format_point(prompt.click),
        )


def _check_ranges(prompt: Prompt) -> None:
    painted = [point for stroke in prompt.strokes for point in stroke.points]
    if len(prompt.at) + len(prompt.not_at) > MAX_POINTS or len(painted) > MAX_STROKE_POINTS:
        raise Refusal(
            "too-many-points",
            "A lesion takes at most {points} points and {positions} brush positions, "
            "got {point_count} and {position_count}.",
            point_count=len(prompt.at) + len(prompt.not_at),
            position_count=len(painted),
            points=MAX_POINTS,
            positions=MAX_STROKE_POINTS,
        )
    for point in (*prompt.at, *prompt.not_at, *(prompt.box or ()), *painted):
        if not all(map(math.isfinite, point)):
            template = "The point {point} of at, not_at, box or strokes is not a finite number in each axis."
            raise Refusal("bad-point", template, point=_format_point(point))
    if not -1 <= prompt.tightness <= 1:
        raise Refusal(
            "bad-tightness",
            "The tightness is from -1 (looser) to 1 (tighter), not {given}.",
            given=prompt.tightness,
        )
    for stroke in prompt.strokes:
        if not (stroke.points and 0 < stroke.radius_mm <= MAX_BRUSH_MM):
            raise Refusal(
                "bad-stroke",
                "A brush stroke needs a position, and radius_mm in (0, {most_mm:g}]. "
                "Got {point_count} positions and radius_mm={radius_mm}.",
                most_mm=MAX_BRUSH_MM,
                point_count=len(stroke.points),
                radius_mm=stroke.radius_mm,
            )


def _check_point_inside(point: Point, grid: Grid, name: str) -> None:
    if not grid.contains(point):
        corners = grid.corners(outer=True)
        spans = zip("xyz", corners.min(0), corners.max(0), strict=True)
        raise Refusal(
            "outside-image",
            "The point {point} is outside the {image}, which spans {span}. "
            "Points are in LPS millimetres, unless you give <coordinates=ras> or <coordinates=voxel>.",
            point=_format_point(point),
            image=name,
            span=", ".join(f"{axis} {low:.0f} to {high:.0f}" for axis, low, high in spans),
        )


def _format_point(point: Point) -> str:
    return ",".join(f"{value:.6g}" for value in point)


def check_slices_acquired(scan: Scan, mask: Volume) -> None:
    """Raise `Refusal` if `mask` lies in or next to slices that are missing from an image of `scan`."""
    for name, image in scan.images.items():
        if image.missing_slices:
            slice_indices = image.grid.to_index(mask.grid.to_patient(np.argwhere(mask.array)))[:, 0]
            first, last = round(slice_indices.min()) - 1, round(slice_indices.max()) + 1
            if any(first <= index <= last for index in image.missing_slices):
                raise Refusal(
                    "missing-slices",
                    "Slices of the {image} are missing at the lesion. Export the whole series again.",
                    image=name,
                )
