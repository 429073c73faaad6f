"""Decides which lesion of a course an edited outline is: by its position, or else by the user's answer."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

from lesionfield.errors import Refusal
from lesionfield.longitudinal.identity import SiteMatch, match_sites, reassign_lesion
from lesionfield.longitudinal.visit_matching import VisitRegistrar
from lesionfield.model import Lesion, Request
from lesionfield.model.course import Course
from lesionfield.model.lesion import generate_new_requests
from lesionfield.viewer.edits import Edit, get_lesion
from lesionfield.viewer.history import list_requests

NEW_LESION = ""
"""The `identity` of an edit whose outline is none of the course's lesions."""

_CERTAIN_GAP_MM = 5.0  # the usual error of a registered site
_MAX_GAP_MM = 30.0  # organ motion that a rigid transform can leave


class AmbiguousLesion(Refusal):
    """An outline may be one of `candidates`, or new. The edit must be repeated with an `identity`."""

    def __init__(self, candidates: Sequence[SiteMatch]) -> None:
        names = ", ".join(candidate.name for candidate in candidates)
        super().__init__("ambiguous-lesion", "This may be {names}, or a new lesion.", names=names)
        self.candidates = candidates


def match_outline(before: Course, index: int, outline: Lesion, edit: Edit, aligner: VisitRegistrar) -> str:
    """Return the name of the lesion that `outline` is, or `NEW_LESION`.

    The selection never decides. It only makes a missing lesion a candidate at any distance.

    Args:
        before: The course before `edit`.
        index: The index of the edited visit.
        outline: The lesion that `edit` created or changed.
        edit: The page's edit.
        aligner: Registers the visits.

    Raises:
        AmbiguousLesion: The position does not decide, and `edit` has no `identity`.
    """
    visit = before.visits[index]
    previous = visit.lesion(outline.name)
    if previous and (previous.mask.mask_on(outline.mask.grid) & outline.mask.array).any():
        return outline.name
    names = [
        name for name in _list_shared_names(before, index) if name == outline.name or not visit.lesion(name)
    ]
    matches = match_sites(before, index, outline, names, aligner)
    nearby = [match for match in matches if match.gap_mm is not None and match.gap_mm <= _MAX_GAP_MM]
    if not outline.found:  # it has no numbers, and is matched again once it has
        return nearby[0].name if nearby and outline.name not in names else outline.name
    certain = [match for match in nearby if (match.gap_mm or 0) <= _CERTAIN_GAP_MM]
    if len(certain) == 1:
        return certain[0].name
    candidates = [
        match
        for match in matches
        if match in nearby or match.gap_mm is None or match.name in (outline.name, edit.get("selected"))
    ]
    if candidates and "identity" not in edit:
        raise AmbiguousLesion(candidates)
    return str(edit.get("identity", NEW_LESION))


def apply_identity(
    course: Course, index: int, name: str, identity: str, *, include_later: bool = False
) -> tuple[Course, str]:
    """Make the outline `name` of visit `index` the lesion `identity`. Return the course and its new name."""
    request, shared_names = (
        get_lesion(course.visits[index].result, name).request,
        _list_shared_names(course, index),
    )
    if identity == name or (identity == NEW_LESION and name not in shared_names):
        return course, name
    if identity == NEW_LESION:
        target = _create_identity(course, request)
    elif identity in shared_names:
        target = course.first_seen(identity)[1].request
    else:
        raise Refusal("no-such-lesion", "No other visit has a lesion named {name!r}.", name=identity)
    return reassign_lesion(course, index, name, target, include_later=include_later), target.name


def _create_identity(course: Course, old: Request) -> Request:
    """Return a request with an unused identity. An ID from the click could be that of `old` again."""
    new = next(generate_new_requests(list_requests(course), old.prompt))
    return replace(new, tracking_id=hashlib.sha256(f"{old.tracking_id} {new.name}".encode()).hexdigest()[:32])


def _list_shared_names(course: Course, index: int) -> tuple[str, ...]:
    """Return the names of the lesions that a visit other than `index` has."""
    return replace(course, visits=(*course.visits[:index], *course.visits[index + 1 :])).names
