"""Spheres as plain regions, for normal tissue or a phantom. They are placed, never segmented."""

from typing import Any

import numpy as np

from lesionfield.errors import Refusal
from lesionfield.model import Grid, Lesion, MaskSource, Point, Prompt, Request, Scan, Segmentation, Volume
from lesionfield.model.coordinates import Coordinates, flatten_numbers, to_lps
from lesionfield.model.grid import to_point
from lesionfield.model.lesion import SPHERE, compute_mask_digest


def parse_spheres(scan: Scan, spheres: Any, coordinates: Coordinates, b: float | None) -> list[Request]:
    """Return a request per sphere in `spheres`: X,Y,Z,DIAMETER_MM as text or numbers, or a list of those."""
    try:
        rows = np.reshape(flatten_numbers(spheres, group_size=4), (-1, 4))
        if not (np.isfinite(rows).all() and (rows[:, 3] > 0).all()):
            raise ValueError
    except TypeError, ValueError:
        template = "<sphere> needs X,Y,Z,DIAMETER_MM with a positive diameter, got {given}."
        raise Refusal("bad-sphere", template, given=repr(spheres)) from None
    centres = to_lps(tuple(map(to_point, rows[:, :3])), coordinates, scan)
    return [
        build_sphere_request(f"sphere {number}", scan, centre, diameter_mm, b)
        for number, (centre, diameter_mm) in enumerate(zip(centres, rows[:, 3].tolist(), strict=True), 1)
    ]


def build_sphere_request(
    name: str, scan: Scan, centre: Point, diameter_mm: float, b: float | None
) -> Request:
    """Return the request for a sphere at the LPS position `centre`, which must lie within `scan`."""
    if not _is_sphere_in_view(scan, centre, diameter_mm):
        raise Refusal(
            "sphere-outside-scan",
            "The sphere of {diameter_mm:g} mm at {point} extends outside the scan. Move or shrink it. "
            "Positions are in LPS millimetres, unless you give <coordinates=ras> or <coordinates=voxel>.",
            diameter_mm=diameter_mm,
            point=",".join(f"{value:g}" for value in centre),
        )
    membership = rasterise_sphere(scan.grid, centre, diameter_mm)
    source = MaskSource("", "", membership, sphere=(*centre, diameter_mm))
    return Request(name, Prompt(b=b), SPHERE, imported=source)


def get_unedited_sphere(lesion: Lesion) -> tuple[Point, float] | None:
    """Return the centre and diameter of `lesion` if it is a sphere whose mask has not been corrected."""
    if not (lesion.request.imported and (sphere := lesion.request.imported.sphere)):
        return None
    mask = Segmentation(rasterise_sphere(lesion.scan.grid, sphere[:3], sphere[3])).mask
    return (sphere[:3], sphere[3]) if compute_mask_digest(lesion.scan, mask) == lesion.digest else None


def _is_sphere_in_view(scan: Scan, centre: Point, diameter_mm: float) -> bool:
    """Return whether the sphere at `centre` lies within the mask grid and the primary image of `scan`."""
    return all(
        grid.contains(centre + sign * diameter_mm / 2 * np.array(axis))
        for grid in (scan.grid, scan.primary_image().grid)
        for axis in grid.axes
        for sign in (-1, 1)
    )


def rasterise_sphere(grid: Grid, centre: Point, diameter_mm: float) -> Volume:
    """Return the membership of the voxels of `grid` nearest to `centre` that add up to the sphere's volume.

    Equally distant voxels are treated alike, so that the mask is as symmetric as the grid.
    """
    crop = grid.crop(grid.window_round(centre, diameter_mm / 2 + 2 * np.array(grid.spacing_mm)))
    distances_mm = crop.distances_mm(centre).round(3)
    radii_mm, counts = np.unique(distances_mm, return_counts=True)
    errors_ml = counts.cumsum() * grid.voxel_ml - np.pi / 6000 * diameter_mm**3
    radius_mm = radii_mm[np.abs(errors_ml).argmin()] + 5e-4
    membership = 0.5 + (radius_mm - distances_mm) / (2 * min(grid.spacing_mm))
    return Volume(crop, membership.clip(0, 1).astype(np.float32))
