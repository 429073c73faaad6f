"""User annotations of visits: reference points, new lesions and normal uptake."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from lesionfield.errors import Refusal
from lesionfield.longitudinal.survey import list_unresolved_foci, restore_foci
from lesionfield.measurement.references import BLOOD_POOL_MM, LIVER_MM, sphere_at
from lesionfield.model import Point
from lesionfield.model.coordinates import Coordinates, parse_points, to_lps
from lesionfield.model.course import BASELINE, Course, Visit

_BOOLEAN_ANSWERS = {
    "yes": True,
    "y": True,
    "true": True,
    "no": False,
    "n": False,
    "false": False,
    "unknown": None,
}


def apply_annotations(
    course: Course,
    *,
    liver: Any = None,
    blood_pool: Any = None,
    new_lesions: Any = None,
    normal_uptake: Any = None,
    restore_uptake: Any = None,
    coordinates: Coordinates = "lps",
) -> Course:
    """Return `course` with annotated visits. Each argument is a mapping by visit, or else as follows.

    Args:
        course: Its baseline is visit 0.
        liver: One point for each visit, the baseline's first. In a mapping, None clears the point.
        blood_pool: One point for each later visit.
        new_lesions: Yes or no for each later visit, or one answer for them all.
        normal_uptake: For the baseline: points in uptake that is no lesion, or "all" that has no outline.
            They add to those given before, and None in a mapping clears all.
        restore_uptake: Likewise, dismissed uptake that is to count as unresolved again.
        coordinates: How the points are given.
    """
    visits = list(course.visits)
    for name, value, first_index, diameter_mm in (
        ("liver", liver, 0, LIVER_MM),
        ("blood_pool", blood_pool, 1, BLOOD_POOL_MM),
    ):
        values = value if isinstance(value, Mapping) else parse_points(value, "A reference point")
        for index, point in index_by_visit(values, first_index, len(visits), name).items():
            changes: dict[str, Any] = {
                name: _parse_reference_point(visits[index], point, coordinates, diameter_mm)
            }
            visits[index] = replace(visits[index], **changes)
    for index, answer in index_by_visit(new_lesions, 1, len(visits), "new_lesions").items():
        if answer is not None and str(answer).strip().lower() not in _BOOLEAN_ANSWERS:
            raise Refusal("bad-answer", "<new_lesions> is yes, no or unknown, not {word!r}.", word=answer)
        visits[index] = replace(visits[index], new_lesions=_BOOLEAN_ANSWERS.get(str(answer).strip().lower()))
    course = replace(course, visits=tuple(visits))
    for index, points in _parse_focus_points(course, restore_uptake, "restore_uptake", coordinates):
        course = restore_foci(course, index, points)
    for index, points in _parse_focus_points(course, normal_uptake, "normal_uptake", coordinates):
        visit = course.visits[index]
        added = [focus.peak_mm for focus in list_unresolved_foci(course, visit)] if points is None else points
        all_points = () if points == () else tuple(dict.fromkeys((*visit.normal_uptake, *added)))
        visits = list(course.visits)
        visits[index] = replace(visit, normal_uptake=all_points)
        course = replace(course, visits=tuple(visits))
    return course


def _parse_focus_points(
    course: Course, values: Any, option: str, coordinates: Coordinates
) -> Iterator[tuple[int, tuple[Point, ...] | None]]:
    """Yield each visit index in `values` with its points, or None for "all". A bare value is visit 0's."""
    values = values if isinstance(values, Mapping) else {0: values} if values else {}
    for index, value in sorted(index_by_visit(values, 0, len(course.visits), option).items()):
        if isinstance(value, str) and value.strip().lower() == "all":
            yield index, None
        else:
            points = parse_points(value, "A point of uptake")
            yield index, to_lps(points, coordinates, course.visits[index].result.scan)


def index_by_visit(values: Any, first_index: int, visit_count: int, option: str) -> dict[int, Any]:
    """Return the `values` of an option by visit index.

    Args:
        values: A mapping by visit, a sequence from `first_index` on, or one value for all those visits.
        first_index: 0 if the baseline takes a value, else 1.
        visit_count: The number of visits, including the baseline.
        option: The option's keyword, for error messages.
    """
    if isinstance(values, Mapping):
        return {_parse_visit_index(key, visit_count, option): value for key, value in values.items()}
    if values is not None and (isinstance(values, str) or not isinstance(values, Sequence)):
        values = [values] * (visit_count - first_index)
    if values and len(values) != visit_count - first_index:
        scope = "each later visit" if first_index else "the baseline and each later visit"
        template = f"Give <{option}> once for {scope}, not {{count}} times, or name each value's visit."
        raise Refusal("values-per-visit", template, count=len(values))
    return dict(enumerate(values or (), first_index))


def _parse_visit_index(key: Any, visit_count: int, option: str) -> int:
    match = re.fullmatch(r"(?:visit[- ]?)?(\d{1,4})", str(key).strip().lower().replace(BASELINE, "0"))
    if not match or int(match[1]) >= visit_count:
        template = f"<{option}> names the visit {{key!r}}. The visits are 0 (the baseline) to {{last}}."
        raise Refusal("no-such-visit", template, key=key, last=visit_count - 1)
    return int(match[1])


def _parse_reference_point(
    visit: Visit, value: Any, coordinates: Coordinates, diameter_mm: float
) -> Point | None:
    scan = visit.result.scan
    points = to_lps(parse_points(value, "A reference point"), coordinates, scan)
    if not points:
        return None
    if scan.pet is None:
        template = "A reference point needs a PET, and {visit} has none. Leave it out."
        raise Refusal("reference-without-pet", template, visit=visit.name)
    if len(points) > 1 or not scan.pet.grid.contains(points[0]):
        template = "A reference of {visit} must be one point within its PET, but is {given!r}."
        raise Refusal("reference-outside-pet", template, visit=visit.name, given=value)
    if scan.uptake.is_suv:
        try:
            sphere_at(scan, points[0], diameter_mm)
        except Refusal as cause:
            raise Refusal(cause.code, "In {visit}: {cause}", visit=visit.name, cause=cause) from cause
    return points[0]
