"""Tracking for a baseline from `find`: each visit gets the regions that meet the same rule.

A visit's total therefore equals that of `find` on its scan. Regions are assigned to lesions by position.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lesionfield.imageops.morphology import compute_distance_map_mm
from lesionfield.model import DetectionRule, Grid, Lesion, MaskSource, Prompt, Request, Scan, Volume
from lesionfield.model.lesion import IMPORTED
from lesionfield.segmentation.detection.hot_spots import HotSpot, find_hot_spots

METHOD = "isocontour"

_MAX_DISTANCE_MM = 8.0  # between a region and a lesion's registered outline
_MIN_OVERLAP_FRACTION = 0.25  # of the smaller volume, for a second lesion to receive part of a region


class RegionAssignment(NamedTuple):
    """A request per lesion that was assigned any voxels, and the unassigned regions."""

    requests: dict[str, Request]
    unclaimed: list[HotSpot]


def meets_rule(lesion: Lesion, rule: DetectionRule) -> bool:
    """Return whether `lesion` was outlined by `rule`. User-added lesions are tracked by redetection."""
    request = lesion.request
    is_region = request.method == METHOD and request.settings.get("suv") == rule.threshold_suv
    return is_region and (lesion.measurements.volume_ml or 0) >= rule.min_ml - 1e-6


def build_region_request(name: str, spot: HotSpot, rule: DetectionRule) -> Request:
    """Return the request named `name` for all of `spot`, as `find` builds it for `rule`."""
    return Request(
        name, Prompt(at=(spot.peak,)), METHOD, {"suv": rule.threshold_suv}, undecided=spot.doubt is not None
    )


def assign_regions(scan: Scan, footprints: Mapping[str, Volume], rule: DetectionRule) -> RegionAssignment:
    """Assign the regions of `scan` that meet `rule`, other than normal uptake, to lesions.

    A fragmented lesion gets all its regions. Where lesions merged, each voxel goes to the nearest.
    `footprints` are the lesions' earlier masks, registered to `scan`.
    """
    parts: dict[str, list[tuple[HotSpot, np.ndarray]]] = {}
    unclaimed = []
    for spot in find_hot_spots(scan, rule.threshold_suv, rule.min_ml):
        if spot.organ:
            continue
        if not (distances := _compute_footprint_distances(spot, footprints)):
            unclaimed.append(spot)
            continue
        nearest = np.argmin(list(distances.values()), axis=0)
        for index, name in enumerate(distances):
            if (part := spot.mask.array & (nearest == index)).any():
                parts.setdefault(name, []).append((spot, part))
    return RegionAssignment(
        {name: _build_merged_request(name, lesion_parts, rule) for name, lesion_parts in parts.items()},
        unclaimed,
    )


def _compute_footprint_distances(spot: HotSpot, footprints: Mapping[str, Volume]) -> dict[str, np.ndarray]:
    """Return the distance map of each of `footprints` that has a claim on `spot`."""
    grid, mask = spot.mask.grid, spot.mask.array
    padding = np.ceil(_MAX_DISTANCE_MM / np.array(grid.spacing_mm)).astype(int)
    padded_grid = Grid.centred(grid.centre, grid.shape + 2 * padding, grid.spacing_mm, grid.axes)
    inner = tuple(slice(width, -width) for width in padding)
    corners, distances, overlaps = padded_grid.corners(), {}, {}
    for name, footprint in footprints.items():
        footprint_corners = footprint.grid.corners()
        if (corners.min(0) <= footprint_corners.max(0)).all() and (
            footprint_corners.min(0) <= corners.max(0)
        ).all():
            distance_mm = compute_distance_map_mm(footprint.mask_on(padded_grid), grid.spacing_mm)[inner]
            if distance_mm[mask].min() <= _MAX_DISTANCE_MM:
                smaller_ml = min(spot.volume_ml, footprint.array.sum() * footprint.grid.voxel_ml)
                distances[name], overlaps[name] = (
                    distance_mm,
                    (distance_mm[mask] == 0).sum() * grid.voxel_ml / smaller_ml,
                )
    best = max(distances, key=lambda name: (overlaps[name], -distances[name][mask].min()), default=None)
    return {
        name: distance_mm
        for name, distance_mm in distances.items()
        if name == best or overlaps[name] >= _MIN_OVERLAP_FRACTION
    }


def _build_merged_request(
    name: str, parts: Sequence[tuple[HotSpot, np.ndarray]], rule: DetectionRule
) -> Request:
    (spot, voxels), *others = parts
    if not others and (voxels == spot.mask.array).all():
        return build_region_request(name, spot, rule)
    first_grid = spot.mask.grid
    indices = np.rint(
        first_grid.to_index(np.vstack([part_spot.mask.grid.corners() for part_spot, _ in parts]))
    )
    low, high = indices.min(axis=0), indices.max(axis=0)
    grid = Grid.of(high - low + 1, first_grid.spacing_mm, first_grid.to_patient(low), first_grid.axes)
    union = np.any([Volume(part_spot.mask.grid, part).mask_on(grid) for part_spot, part in parts], axis=0)
    return Request(
        name, Prompt(), IMPORTED, imported=MaskSource("", "", Volume(grid, union.astype(np.float32)))
    )
