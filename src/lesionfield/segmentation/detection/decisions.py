"""A reader's decisions on a result, given as text: on the command line, or in a table of cases."""

import re
from collections.abc import Iterable

from lesionfield.errors import Refusal
from lesionfield.model import Lesion, NormalUptake, Result
from lesionfield.segmentation.detection.search import bring_back, set_aside

UNDECIDED = "undecided"
"""Selects every undecided region that no other selector names."""

_MAX_LISTED = 20


def apply_decisions(
    result: Result, exclude: Iterable[str | int] = (), include: Iterable[str | int] = ()
) -> Result:
    """Return `result` with the regions in `exclude` as normal uptake, and those in `include` as lesions.

    A region is selected by its name, number or ID. A decision that already holds changes nothing.
    """
    selectors = [[str(selector).strip() for selector in group] for group in (exclude, include)]
    excluded, included = (
        {_select_region(result, selector).name for selector in group if not _is_keyword(result, selector)}
        for group in selectors
    )
    undecided = {lesion.name for lesion in result.lesions if lesion.request.undecided} - excluded - included
    for names, group in zip((excluded, included), selectors, strict=True):
        names |= undecided if any(_is_keyword(result, selector) for selector in group) else set()
    if conflicts := sorted(excluded & included):
        raise Refusal("contradictory-decisions", "{name!r} is both excluded and included.", name=conflicts[0])
    for name in [lesion.name for lesion in result.lesions if lesion.name in excluded]:
        result = set_aside(result, name)
    pending = [uptake.name for uptake in result.normal_uptake]
    pending += [lesion.name for lesion in result.lesions if lesion.request.undecided]
    for name in filter(included.__contains__, pending):
        result = bring_back(result, name)
    return result


def _is_keyword(result: Result, selector: str) -> bool:
    return selector.casefold() == UNDECIDED and all(lesion.name != selector for lesion in result.lesions)


def _select_region(result: Result, selector: str) -> Lesion | NormalUptake:
    """Return the lesion or normal uptake of `result` whose name, or else number or ID, is `selector`."""
    regions: list[Lesion | NormalUptake] = [*result.lesions, *result.normal_uptake]
    key = re.sub(r"\s+", " ", selector.casefold())
    for matches in (
        [region for region in regions if region.name == selector],
        [region for region in regions if key in (region.name.casefold(), region.request.tracking_id)],
        [region for region in regions if key == str(region.number)],
    ):
        if len(matches) == 1:
            return matches[0]
    known = ", ".join(region.name for region in regions[:_MAX_LISTED]) or "there are none"
    template = "The result has no lesion with the name, number or ID {name!r}. Choose from: {known}."
    raise Refusal("no-such-lesion", template, name=selector, known=known)
