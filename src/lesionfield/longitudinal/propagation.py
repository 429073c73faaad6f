"""Propagation of a lesion's prompt to its detected position in a later scan."""

import numpy as np

from lesionfield.longitudinal.redetection import Detection
from lesionfield.model import Grid, Lesion, MaskSource, Point, Prompt, Request, Scan, Volume
from lesionfield.model.grid import to_point
from lesionfield.model.lesion import IMPORTED, SPHERE
from lesionfield.registration import transform_points
from lesionfield.segmentation.registry import DEFAULT_METHOD, supports_scan
from lesionfield.segmentation.spheres import build_sphere_request, get_unedited_sphere

_MARGIN_MM = 5.0  # minimum distance between the detected region and its box


def propagate_request(lesion: Lesion, scan: Scan, transform: np.ndarray, detection: Detection) -> Request:
    """Return the request of `lesion` for the later `scan`, mapped by `transform`.

    The click moves to `detection` and the box is scaled to it. Other points are kept if still consistent.
    Brush strokes are specific to one outline and are dropped.
    """
    old_request, prompt = lesion.request, lesion.request.prompt
    keeps_method = old_request.imported is None and supports_scan(old_request.method, scan)
    inside, outside = (
        [to_point(transform_points(transform, np.array(point)).round(2)) for point in points]
        for points in (prompt.at[1:], prompt.not_at)
    )
    valid_points = [
        point for point in inside if _contains_point(detection.region, point) and _is_in_view(scan, point)
    ]
    new_prompt = Prompt(
        at=(detection.click, *valid_points),
        not_at=tuple(
            point
            for point in outside
            if _is_in_view(scan, point) and not _contains_point(detection.region, point, margin_mm=3)
        ),
        box=_propagate_box(lesion, scan.grid, detection, valid_points) if prompt.box else None,
        b=None if detection.b is None or detection.b == scan.b_values[-1] else detection.b,
        tightness=prompt.tightness,
    )
    return Request(
        old_request.name,
        new_prompt,
        old_request.method if keeps_method else DEFAULT_METHOD,
        old_request.settings if keeps_method else {},
    )


def propagate_outline(lesion: Lesion, scan: Scan, transform: np.ndarray) -> Request:
    """Return a request for the shape of `lesion`, mapped to `scan` by `transform`."""
    membership = Volume(lesion.membership.grid.moved(transform), lesion.membership.array)
    b = lesion.request.prompt.b
    prompt = Prompt(b=b if b in scan.b_values else None)
    if sphere := get_unedited_sphere(lesion):  # rasterised again, so that resampling does not change its size
        centre = to_point(transform_points(transform, np.array(sphere[0])).round(2))
        return build_sphere_request(lesion.name, scan, centre, sphere[1], prompt.b)
    method = SPHERE if lesion.request.method == SPHERE else IMPORTED
    return Request(lesion.name, prompt, method, imported=MaskSource("", "", membership))


def _is_in_view(scan: Scan, point: Point) -> bool:
    return scan.grid.contains(point) and scan.primary_image().grid.contains(point)


def _contains_point(region: Volume, point: Point, margin_mm: float = 0.0) -> bool:
    near = region.grid.distances_mm(point) <= margin_mm + region.grid.spacing_mm[0]
    return bool(region.array[near].any())


def _propagate_box(
    lesion: Lesion, grid: Grid, detection: Detection, points: list[Point]
) -> tuple[Point, Point]:
    """Return a box on the axes of `grid`, with the margin around `detection` that the box of `lesion` had."""
    prompt, old_grid = lesion.request.prompt, lesion.scan.grid
    axes, old_axes = np.array(grid.axes), np.array(old_grid.axes)
    matching_axes = old_grid.axes_along(axes)
    old_size = np.ptp(np.array(prompt.box) @ old_axes.T, axis=0)[matching_axes]
    coordinates = (
        np.vstack([detection.region.grid.to_patient(np.argwhere(detection.region.array)), *points]) @ axes.T
    )
    centre, half_size = (
        coordinates[: len(coordinates) - len(points)].mean(axis=0),
        max(detection.growth, 0.5) * old_size / 2,
    )
    margin = np.maximum(_MARGIN_MM, grid.spacing_mm)
    low, high = (
        np.minimum(centre - half_size, coordinates.min(0) - margin),
        np.maximum(centre + half_size, coordinates.max(0) + margin),
    )
    if prompt.open_axis(old_grid) == 0 == matching_axes[0]:
        low[0] = high[0] = detection.click @ axes[0]
    return to_point((low @ axes).round(2)), to_point((high @ axes).round(2))
