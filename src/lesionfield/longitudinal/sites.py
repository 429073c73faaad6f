"""The uptake at a lesion's site in a later PET, measured without an outline.

A lesion that falls under a threshold still counts for a response. Its site may also contain spill-over from
an organ, or only background. So the measurement is an interval, which is a single value where the site has a
distinct maximum and nothing hotter beside it.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from scipy import ndimage

from lesionfield.imageops.filters import correlate
from lesionfield.imageops.morphology import compute_distance_map_mm
from lesionfield.measurement.coverage import compute_sphere_coverage
from lesionfield.measurement.uptake import PEAK_RADIUS_MM
from lesionfield.model import Grid, Lesion, Point, Volume
from lesionfield.model.course import Course, Status, Visit

SITE_TOLERANCE_MM = 5.0  # a maximum this close to the registered outline is the lesion's
_MAX_REGISTRATION_ERROR_MM = 13.0  # and one this close may be
_SHELL_MM, _SHELL_PERCENTILE = (8.0, 18.0), 70  # the background, which may have bright neighbours in 30%
_MIN_AVID_FRACTION = 0.5  # of the first outline's peak
_MIN_CONTRAST = 1.2  # the noise maxima of 1 mL means in the liver stay below this


class Interval(NamedTuple):
    """The lowest and highest value that a lesion's peak uptake can have."""

    low: float
    high: float


_cache: WeakKeyDictionary[Visit, dict[str, Interval]] = WeakKeyDictionary()


def sample_peak_means(pet: Volume, grid: Grid) -> np.ndarray:
    """Return the mean of `pet` in a 1 mL sphere around each voxel of `grid`. SUVpeak is its maximum."""
    sphere = compute_sphere_coverage(grid.spacing_mm, PEAK_RADIUS_MM)
    padded = Grid.centred(grid.centre, np.add(grid.shape, sphere.shape) - 1, grid.spacing_mm, grid.axes)
    return correlate(pet.sample(padded), sphere)


def get_footprint(course: Course, visit: Visit, name: str) -> Volume | None:
    """Return the first outline of the lesion `name` at its site in `visit`, or None without a site."""
    track = visit.tracks.get(name)
    if not (track and track.site and track.status != Status.OUTSIDE and name in course.names):
        return None
    lesion = course.first_seen(name)[1]
    return Volume(_translate_grid(lesion.mask.grid, lesion.centre_mm, track.site), lesion.mask.array)


def measure_site(course: Course, visit: Visit, name: str) -> Interval | None:
    """Return the SUVpeak at the site of the lesion `name` in `visit`, or None without a site or an SUV."""
    footprint = get_footprint(course, visit, name)
    if footprint is None or not visit.result.scan.uptake.is_suv:
        return None
    first_lesion, intervals = course.first_seen(name)[1], _cache.setdefault(visit, {})
    if (key := f"{name} {first_lesion.digest}") not in intervals:
        intervals[key] = _measure_footprint(first_lesion, visit, footprint)
    return intervals[key]


def _measure_footprint(first_lesion: Lesion, visit: Visit, footprint: Volume) -> Interval:
    pet, earlier_pet = visit.result.scan.primary_image(), first_lesion.scan.pet
    grid = pet.grid.crop(pet.grid.window_round(footprint.trimmed().grid.corners(), _SHELL_MM[1]))
    coverage = footprint.sample(grid, fill=0.0)
    is_inside = (coverage >= min(0.5, coverage.max())) & (coverage > 0)
    is_inside[grid.nearest(footprint.trimmed().grid.centre)] |= not is_inside.any()
    distance_mm = compute_distance_map_mm(is_inside, grid.spacing_mm)
    depth_mm = compute_distance_map_mm(~is_inside, grid.spacing_mm)
    means = sample_peak_means(pet, grid)

    shell = means[(distance_mm >= _SHELL_MM[0]) & (distance_mm <= _SHELL_MM[1])]
    is_maximum = means >= ndimage.maximum_filter(means, 3)
    for lesion in visit.result.found:
        is_maximum &= ~lesion.mask.mask_on(grid)
    is_distinct = is_maximum & (means > _MIN_CONTRAST * np.percentile(shell, _SHELL_PERCENTILE))
    is_own = is_distinct & (distance_mm <= SITE_TOLERANCE_MM)

    is_nearby, is_certain = is_distinct & (distance_mm <= _MAX_REGISTRATION_ERROR_MM), is_own
    if earlier_pet and first_lesion.scan.uptake.is_suv:
        # A ridge that was as bright before is a neighbouring structure, not the lesion's slope.
        before = sample_peak_means(
            earlier_pet, _translate_grid(grid, footprint.grid.origin, first_lesion.mask.grid.origin)
        )
        is_nearby &= before < np.maximum(0.7 * means, 0.85 * ndimage.maximum_filter(before, 3))
        # An anatomical outline can include normal uptake: fainter than the lesion, and not rising.
        was_avid = before >= _MIN_AVID_FRACTION * before[is_inside].max()
        is_certain = is_own & (was_avid | (before < 0.7 * means))
    # Beside a hotter organ a lesion has no maximum, and only its core is free of spill-over.
    is_core = is_inside & (depth_mm >= min(PEAK_RADIUS_MM + min(grid.spacing_mm), depth_mm.max()))
    is_possible = is_own | is_nearby | is_core | (is_maximum & is_inside)
    return Interval(float(means[is_certain].max(initial=0.0)), float(means[is_possible].max()))


def _translate_grid(grid: Grid, start: Point, end: Point) -> Grid:
    transform = np.eye(4)
    transform[:3, 3] = np.subtract(end, start)
    return grid.moved(transform)
