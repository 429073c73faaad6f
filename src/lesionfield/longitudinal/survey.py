"""The survey of a visit's PET: PERCIST's references, and the foci of uptake that are in no normal organ.

A focus is never taken for a lesion, since bowel, muscle and inflammation resemble one. It is proposed to the
user if it is new, and it withholds a response category that it could change.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from enum import Enum, auto

import numpy as np

from lesionfield.errors import Refusal
from lesionfield.longitudinal.sites import (
    SITE_TOLERANCE_MM,
    Interval,
    get_footprint,
    measure_site,
    sample_peak_means,
)
from lesionfield.longitudinal.visit_matching import VisitRegistrar, compute_mask_distance_mm
from lesionfield.measurement.references import LIVER_MM, place_references, sphere_at
from lesionfield.measurement.uptake import measure_uptake
from lesionfield.model import Grid, Lesion, Point, Reason, Scan, Sphere, Volume
from lesionfield.model.course import Course, Focus, Status, Survey, Visit
from lesionfield.segmentation.detection.hot_spots import HotSpot, find_hot_spots

_MAX_THRESHOLD_SUV = 4.0
_VERSION = 2  # of the survey's method; a stored survey of another version is recomputed
_MIN_VOLUME_ML = 1.0  # the volume of the SULpeak sphere
_SPILL_OVER_MM = 8.0  # a peak this close to an outline belongs to that lesion
_REGISTRATION_TOLERANCE_MM = 20.0  # organ motion that a rigid transform leaves

# Rebounding marrow is sampled in a vertical column, in segments of about one vertebra.
_COLUMN_SHAPE, _COLUMN_STEP_MM, _SEGMENT_COUNT = (63, 9, 9), 4.0, 9
_MIN_COLUMN_FRACTION = 0.75  # of the focus's SUVpeak, for the median segment
_MIN_COLUMN_RISE = 1.2  # of the median segment since the baseline
_MAX_MARROW_TO_LIVER = 2.0  # brighter marrow may be infiltrated, and is proposed


class FocusState(Enum):
    """What accounts for a focus. `DISMISSED` is the user's decision; `NORMAL` and `MARROW` are automatic."""

    LESION = auto()
    DISMISSED = auto()
    NORMAL = auto()
    MARROW = auto()
    UNRESOLVED = auto()


def survey_course(course: Course, aligner: VisitRegistrar) -> Course:
    """Return `course` with a survey of each PET in SUV. A survey whose inputs are unchanged is reused."""
    baseline, *later = course.visits
    if not (_has_suv(baseline) and any(_has_suv(visit) and visit.same_patient for visit in later)):
        return course
    visits = [
        _survey_visit(baseline, visit, aligner)
        if _has_suv(visit) and visit.same_patient is not False
        else visit
        for visit in course.visits
    ]
    return replace(course, visits=tuple(visits))


def _has_suv(visit: Visit) -> bool:
    return visit.result.scan.uptake.is_suv


def _survey_visit(baseline: Visit, visit: Visit, aligner: VisitRegistrar) -> Visit:
    scan, baseline_scan, liver_point = (
        visit.result.scan,
        baseline.result.scan,
        _get_user_point(visit, "liver"),
    )
    basis = f"{_VERSION} {baseline_scan.fingerprint} {scan.fingerprint} {liver_point}"
    if visit.survey and visit.survey.basis == basis:
        return visit
    references = place_references(scan, [lesion.mask for lesion in visit.result.found])
    liver = sphere_at(scan, liver_point, LIVER_MM) if liver_point else references.liver
    spots = find_hot_spots(scan, _compute_threshold_suv(liver), _MIN_VOLUME_ML)
    foci = [_build_focus(spot, scan, baseline_scan, aligner, liver) for spot in spots if not spot.organ]
    foci.sort(key=lambda focus: -focus.suv_peak)
    centres = (sphere.centre_mm if sphere else None for sphere in (references.liver, references.blood_pool))
    return replace(visit, survey=Survey(basis, tuple(foci), *centres))


def _compute_threshold_suv(liver: Sphere | None) -> float:
    """Return PERCIST's minimum measurable uptake for `liver`, capped at the threshold of `find`."""
    if liver is None or liver.suv_mean < 1:
        return _MAX_THRESHOLD_SUV
    return min(1.5 * liver.suv_mean + 2 * liver.suv_sd, _MAX_THRESHOLD_SUV)


def _build_focus(
    spot: HotSpot, scan: Scan, baseline: Scan, aligner: VisitRegistrar, liver: Sphere | None
) -> Focus:
    """Measure `spot` in `scan`, and compare it with the same position in `baseline`."""
    x, y, z = (round(value, 1) + 0.0 for value in spot.peak)
    suv_peak = measure_uptake(scan, spot.mask)[0]["suv_peak"]
    focus = Focus((x, y, z), spot.volume_ml, spot.suv_max, suv_peak, (x, y, z), is_new=False)
    if scan is baseline:
        return focus
    pet, position = baseline.primary_image(), aligner.map_to_earlier(baseline, scan, focus.peak_mm)
    if position is None or not pet.grid.contains(position):
        return replace(focus, baseline_mm=position, is_new=True)
    nearby = pet.crop(pet.grid.window_round(position, _REGISTRATION_TOLERANCE_MM))
    is_near = nearby.grid.distances_mm(position) <= _REGISTRATION_TOLERANCE_MM
    is_marrow = (
        liver is not None
        and suv_peak <= _MAX_MARROW_TO_LIVER * liver.suv_mean
        and _measure_column(scan.primary_image(), focus.peak_mm)
        >= max(_MIN_COLUMN_FRACTION * suv_peak, _MIN_COLUMN_RISE * _measure_column(pet, position))
    )
    return replace(
        focus,
        baseline_mm=position,
        is_new=bool(nearby.array[is_near].max() < _compute_threshold_suv(liver)),
        baseline_suv_peak=float(sample_peak_means(pet, nearby.grid)[is_near].max()),
        is_marrow=is_marrow,
    )


def _measure_column(pet: Volume, centre: Point) -> float:
    """Return the median SUVpeak of the segments of a vertical column of `pet` through `centre`."""
    column = Grid.centred(centre, _COLUMN_SHAPE, [_COLUMN_STEP_MM] * 3)
    return float(np.median(sample_peak_means(pet, column).reshape(_SEGMENT_COUNT, -1).max(axis=1)))


def _get_user_point(visit: Visit, name: str) -> Point | None:
    sphere = getattr(visit.result.references, name)
    return getattr(visit, name) or (sphere and sphere.centre_mm)


def get_reference_point(visit: Visit, name: str) -> Point | None:
    """Return the centre of the reference `name` at `visit`: the user's, the result's or the survey's."""
    return _get_user_point(visit, name) or getattr(visit.survey, name, None)


def list_confirmed_lesions(course: Course, visit: Visit) -> list[Lesion]:
    """Return the lesions of `visit`, without those that began as a proposal which nobody has confirmed."""
    return [lesion for lesion in visit.result.found if is_confirmed(course, lesion.name)]


def is_confirmed(course: Course, name: str) -> bool:
    """Return whether the lesion `name` is from the baseline, from the user, or an accepted proposal."""
    first_visit = course.first_seen(name)[0]
    return first_visit.status(name) != Status.PROPOSED or bool(first_visit.new_lesions)


def list_site_foci(course: Course, visit: Visit, name: str) -> list[Focus]:
    """Return the foci of `visit` that peak at the site of the lesion `name`, unless the user outlined it."""
    footprint = get_footprint(course, visit, name)
    if not (footprint and visit.survey) or visit.status(name) == Status.CORRECTED:
        return []
    return [
        focus for focus in visit.survey.foci if is_near_mask(focus.peak_mm, [footprint], SITE_TOLERANCE_MM)
    ]


def measure_residual_uptake(course: Course, visit: Visit, name: str) -> Interval | None:
    """Return `measure_site` for the lesion `name`, without a lower bound if an organ covers the site."""
    site = measure_site(course, visit, name)
    if site and visit.survey and site.low > _MAX_THRESHOLD_SUV and not list_site_foci(course, visit, name):
        return site._replace(low=0.0)
    return site


def list_foci(course: Course, visit: Visit, state: FocusState) -> list[Focus]:
    """Return the foci of `visit` in `state`, the hottest first. A lesion's site is never dismissed."""
    masks = [lesion.mask for lesion in list_confirmed_lesions(course, visit)]
    names = [name for name in course.names if is_confirmed(course, name)]
    site_foci = {focus for name in names for focus in list_site_foci(course, visit, name)}

    def classify_focus(focus: Focus) -> FocusState:
        if focus in site_foci or is_near_mask(focus.peak_mm, masks):
            return FocusState.LESION
        reason = _find_exclusion(visit, focus.peak_mm, _SPILL_OVER_MM)
        if reason is None and focus.baseline_mm and not focus.is_new:
            reason = _find_exclusion(course.visits[0], focus.baseline_mm, _REGISTRATION_TOLERANCE_MM)
        if reason is not None:
            return FocusState.DISMISSED if reason is Reason.USER else FocusState.NORMAL
        if focus.is_marrow:
            return FocusState.MARROW
        return FocusState.DISMISSED if focus.is_new and visit.new_lesions is False else FocusState.UNRESOLVED

    return [focus for focus in (visit.survey.foci if visit.survey else ()) if classify_focus(focus) is state]


def list_unresolved_foci(course: Course, visit: Visit) -> list[Focus]:
    """Return the foci of `visit` that are neither a lesion's nor normal uptake, the hottest first."""
    return list_foci(course, visit, FocusState.UNRESOLVED)


def restore_foci(course: Course, index: int, points: Sequence[Point] | None) -> Course:
    """Return `course` with the dismissal undone of the foci near `points` in visit `index`, or of all.

    A focus may be dismissed by a point in that visit or in the baseline, or by the answer on new lesions.
    """
    visits, visit = list(course.visits), course.visits[index]
    foci = list_foci(course, visit, FocusState.DISMISSED)
    for point in points or ():
        if not any(_is_same_position(point, focus.peak_mm) for focus in foci):
            template = "{visit} has no dismissed uptake at {point}. Its dismissed uptake is at: {known}."
            known = "; ".join(focus.position for focus in foci) or "none"
            raise Refusal("not-dismissed", template, visit=visit.name, point=point, known=known)
    if points is None:
        visits[index] = replace(visit, normal_uptake=())
    else:
        foci = [min(foci, key=lambda focus: math.dist(point, focus.peak_mm)) for point in points]
    for focus in foci:
        visits[index] = _remove_points(visits[index], focus.peak_mm, _SPILL_OVER_MM)
        if focus.is_new and visit.new_lesions is False:
            visits[index] = replace(visits[index], new_lesions=None)
        if index and focus.baseline_mm and not focus.is_new:
            visits[0] = _remove_points(visits[0], focus.baseline_mm, _REGISTRATION_TOLERANCE_MM)
    restored = replace(course, visits=tuple(visits))
    if points and set(foci) & set(list_foci(restored, visits[index], FocusState.DISMISSED)):
        template = "That uptake of {visit} was set aside in a result. Include it with 'lesionfield review'."
        raise Refusal("set-aside-in-result", template, visit=visit.name)
    return restored


def _is_same_position(first: Point, second: Point) -> bool:
    return math.dist(first, second) <= _REGISTRATION_TOLERANCE_MM


def _remove_points(visit: Visit, position: Point, tolerance_mm: float) -> Visit:
    points = tuple(point for point in visit.normal_uptake if math.dist(point, position) > tolerance_mm)
    return replace(visit, normal_uptake=points)


def list_proposed_foci(course: Course, visit: Visit) -> list[Focus]:
    """Return the unresolved foci of `visit` that are new since the baseline and have no outline."""
    masks = [lesion.mask for lesion in visit.result.found]
    foci = list_unresolved_foci(course, visit)
    return [focus for focus in foci if focus.is_new and not is_near_mask(focus.peak_mm, masks)]


def is_normal_uptake(visit: Visit, position: Point) -> bool:
    """Return whether the uptake at `position` is excluded in the result of `visit`, or was dismissed."""
    return _find_exclusion(visit, position, _REGISTRATION_TOLERANCE_MM) is not None


def _find_exclusion(visit: Visit, position: Point, tolerance_mm: float) -> Reason | None:
    """Return why the uptake at `position` is no lesion. `tolerance_mm` applies to the user's points."""
    if any(math.dist(position, point) <= tolerance_mm for point in visit.normal_uptake):
        return Reason.USER
    regions = visit.result.normal_uptake
    return next((region.reason for region in regions if is_near_mask(position, [region.outline.mask])), None)


def is_near_mask(position: Point, masks: Iterable[Volume], tolerance_mm: float = _SPILL_OVER_MM) -> bool:
    """Return whether `position` is within `tolerance_mm` of any of `masks`."""
    return any(compute_mask_distance_mm(mask, position, tolerance_mm) <= tolerance_mm for mask in masks)
