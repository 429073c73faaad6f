"""Lesion identity across a course: one ID, one number and one name at every visit.

The ID decides. A lesion with an unknown ID is matched by name or, with a default name, by position.
"""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lesionfield.longitudinal.redetection import compute_equivalent_radius_mm
from lesionfield.longitudinal.visit_matching import VisitRegistrar, compute_mask_distance_mm, transform_point
from lesionfield.model import Lesion, Point, Request
from lesionfield.model.course import Course, Status, Visit

_MAX_MATCH_DISTANCE_MM = 10.0
_DEFAULT_NAME = re.compile(r"(lesion|label|segment)[ _]?\d+", re.IGNORECASE)


class SiteMatch(NamedTuple):
    """The position of an outline relative to the lesion `name`. Without a site, the distances are None.

    Attributes:
        distance_mm: From the lesion's site to the outline's centre.
        gap_mm: 0 if the outline covers the site or its centre is within the lesion's radius of the site.
            Otherwise the shorter distance by which it misses either.
    """

    name: str
    distance_mm: float | None = None
    gap_mm: float | None = None


def generate_unused_names(course: Course) -> Iterator[str]:
    """Yield the default names that no visit of `course` uses."""
    used_names = {lesion.name for visit in course.visits for lesion in visit.result.lesions}
    used_names |= {spot.name for visit in course.visits for spot in visit.result.normal_uptake}
    return (name for number in itertools.count(1) if (name := f"lesion {number}") not in used_names)


def apply_earlier_names(visit: Visit, earlier: Sequence[Visit], free_names: Iterator[str]) -> Visit:
    """Rename the lesions and tracks of `visit` whose IDs have another name in the `earlier` visits."""
    names_by_id = {request.tracking_id: name for name, request in _index_requests(earlier).items()}
    ids = {name: track.tracking_id for name, track in {**visit.dormant, **visit.tracks}.items()}
    ids |= {lesion.name: lesion.tracking_id for lesion in visit.result.lesions}
    names = {name: names_by_id[key] for name, key in ids.items() if names_by_id.get(key, name) != name}
    # A lesion that holds one of the new names is another lesion.
    names |= {name: next(free_names) for name in ids if name in names.values() and name not in names}
    return visit.rename_lesions(names) if names else visit


def apply_earlier_identities(visit: Visit, earlier: Sequence[Visit]) -> Visit:
    """Give each lesion and track of `visit` the ID and number that its name has in the `earlier` visits.

    A new lesion keeps its own, unless an earlier lesion has them.
    """
    requests = _index_requests(earlier)
    uptakes = [uptake.request for other in earlier for uptake in other.result.normal_uptake]
    ids_by_number = {request.number: request.tracking_id for request in (*uptakes, *requests.values())}
    used_ids = {request.tracking_id for request in requests.values()}
    last_number = max(
        number or 0
        for number in (
            0,
            *ids_by_number,
            *(lesion.number for lesion in visit.result.lesions if lesion.name not in requests),
        )
    )
    free_numbers = itertools.count(last_number + 1)

    def identify(lesion: Lesion) -> Lesion:
        tracking_id, number = lesion.tracking_id, lesion.request.number
        if first := requests.get(lesion.name):
            tracking_id, number = first.tracking_id, first.number
        elif tracking_id in used_ids or ids_by_number.get(number, tracking_id) != tracking_id:
            tracking_id, number = "" if tracking_id in used_ids else tracking_id, next(free_numbers)
        request = replace(lesion.request, tracking_id=tracking_id, number=number)
        return (
            lesion
            if (tracking_id, number) == (lesion.tracking_id, lesion.number)
            else replace(lesion, request=request)
        )

    lesions = tuple(map(identify, visit.result.lesions))
    result = visit.result if lesions == visit.result.lesions else replace(visit.result, lesions=lesions)
    requests |= {lesion.name: lesion.request for lesion in result.lesions}
    tracks = {
        name: replace(track, tracking_id=requests[name].tracking_id)
        for name, track in visit.tracks.items()
        if name in requests
    }
    return replace(visit, result=result, tracks={**visit.tracks, **tracks})


def _index_requests(visits: Sequence[Visit]) -> dict[str, Request]:
    """Return the request of each lesion at the first of `visits` that has it, by name."""
    return {lesion.name: lesion.request for visit in reversed(visits) for lesion in visit.result.lesions}


def match_default_names(
    visit: Visit, origins: Mapping[str, Sequence[Lesion]], aligner: VisitRegistrar, free_names: Iterator[str]
) -> Visit:
    """Rename the default-named lesions of a user-supplied `visit` after the `origins` at their sites.

    "lesion 1" of one scan need not be "lesion 1" of another. User-chosen names are kept.
    """
    result, known_ids = visit.result, {first.tracking_id for first, *_ in origins.values()}
    numbered = [
        lesion
        for lesion in result.lesions
        if _DEFAULT_NAME.fullmatch(lesion.name) and lesion.tracking_id not in known_ids
    ]
    user_names = {lesion.name for lesion in result.lesions if lesion not in numbered}
    pairs = []
    for name, (*_, origin) in origins.items() if numbered else ():
        if (
            name not in user_names
            and (transform := aligner.find_local_transform(origin, result.scan)) is not None
        ):
            site = transform_point(origin.centre_mm, transform)
            for lesion in numbered:
                centre_distance_mm = float(np.linalg.norm(np.subtract(lesion.centre_mm, site)))
                if (
                    min(
                        centre_distance_mm,
                        compute_mask_distance_mm(lesion.mask, site, _MAX_MATCH_DISTANCE_MM),
                    )
                    <= _MAX_MATCH_DISTANCE_MM
                ):
                    pairs.append((centre_distance_mm, name, lesion))
    names: dict[Lesion, str] = {}
    for _, name, lesion in sorted(pairs, key=lambda pair: pair[0]):
        if name not in names.values():
            names.setdefault(lesion, name)
    names |= {
        lesion: next(free_names) for lesion in numbered if lesion not in names and lesion.name in origins
    }
    lesions = (
        replace(lesion, request=replace(lesion.request, name=names.get(lesion, lesion.name)))
        for lesion in result.lesions
    )
    return replace(visit, result=replace(result, lesions=tuple(lesions))) if names else visit


def find_site(course: Course, index: int, name: str, aligner: VisitRegistrar) -> Point | None:
    """Return the centre of the lesion `name` in visit `index`, else its registered site, else None."""
    visit, origin = course.visits[index], course.first_seen(name)[1]
    if lesion := visit.lesion(name):
        return lesion.centre_mm
    if (track := visit.tracks.get(name)) and track.source.startswith(origin.digest):
        return track.site
    transform = aligner.find_local_transform(origin, visit.result.scan)
    return None if transform is None else transform_point(origin.centre_mm, transform)


def match_sites(
    course: Course, index: int, outline: Lesion, names: Iterable[str], aligner: VisitRegistrar
) -> list[SiteMatch]:
    """Compare `outline` with the sites of the lesions `names` in visit `index`, the nearest first."""

    def match_site(name: str) -> SiteMatch:
        if (site := find_site(course, index, name, aligner)) is None:
            return SiteMatch(name)
        distance_mm = math.dist(site, outline.centre_mm)
        gap_mm = max(distance_mm - compute_equivalent_radius_mm(course.first_seen(name)[1]), 0.0)
        return SiteMatch(name, distance_mm, min(gap_mm, compute_mask_distance_mm(outline.mask, site)))

    return sorted(map(match_site, names), key=lambda match: (match.distance_mm is None, match.distance_mm))


def reassign_lesion(
    course: Course, index: int, name: str, identity: Request, *, include_later: bool = False
) -> Course:
    """Give the outline `name` of visit `index` the name, ID and number of `identity`.

    It replaces any outline that `identity` has there. With `include_later`, a lesion that begins at this
    visit takes its later manual outlines along, except to a visit that has a manual one of `identity`.
    """

    def reassign(visit: Visit) -> Visit:
        fields = {key: getattr(identity, key) for key in ("name", "tracking_id", "number")}
        lesions = (
            replace(lesion, request=replace(lesion.request, **fields)) if lesion.name == name else lesion
            for lesion in visit.result.lesions
            if lesion.name != identity.name
        )
        ordered = tuple(sorted(lesions, key=lambda lesion: lesion.number))
        return replace(visit, result=replace(visit.result, lesions=ordered))

    def is_manual(visit: Visit, lesion_name: str) -> bool:
        return visit.status(lesion_name) in (Status.CORRECTED, Status.NEW) and bool(visit.lesion(lesion_name))

    earlier, (current, *later) = course.visits[:index], course.visits[index:]
    if include_later and not any(visit.lesion(name) for visit in earlier):
        later = [
            reassign(visit) if is_manual(visit, name) and not is_manual(visit, identity.name) else visit
            for visit in later
        ]
    return replace(course, visits=(*earlier, reassign(current), *later))
