"""Put a patient's visits in chronological order, from acquisition dates and `visit` labels."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from lesionfield.errors import Refusal

_UNIT_DAYS = {  # the shortest and the longest duration of each unit
    "h|hrs?|hours?": (1 / 24, 1 / 24),
    "d|days?": (1, 1),
    "w|wks?|weeks?": (7, 7),
    "m|mos?|mths?|months?": (28, 31),
    "y|yrs?|years?": (365, 366),
}
_BASELINE_STAGE = 1
_STAGES = {
    "screening": 0,
    "baseline|base|bl|(pre|before)( ?(treatment|therapy|tx))?": _BASELINE_STAGE,
    "interim|(mid|during|on) ?(treatment|therapy|tx)|mid": 2,
    "eot|end( of)?( (treatment|therapy))?|(post|after)( ?(treatment|therapy|tx))?": 3,
    "follow ?up|fu": 4,
}
_NUMBER = r"(?P<number>-?\d{1,5}(?:[.,]\d)?)"
_NAMED_MONTH_FORMATS = ("%d %b %Y", "%d %B %Y", "%d %b %y", "%b %d %Y", "%B %d %Y", "%b %Y", "%B %Y")
_COMMON_FORMATS = ("%Y %m %d", "%Y %m", "%m %Y", *_NAMED_MONTH_FORMATS)
_DATE_CONVENTIONS = (
    ("%y %m %d", "%Y%m%d", "%y%m%d"),
    ("%d %m %Y", "%d %m %y", "%d%m%Y", "%d%m%y"),
    ("%m %d %Y", "%m %d %y", "%m%d%Y", "%m%d%y"),
)


class TimePoint(NamedTuple):
    """The interval that a label denotes. Only labels with the same `scale` are compared numerically."""

    scale: str
    start: tuple[float, ...]
    end: tuple[float, ...]

    def is_before(self, other: TimePoint) -> bool:
        """Return whether this time point certainly precedes `other`."""
        if self.scale == other.scale:
            return self.end < other.start
        if self.scale == "stage" and self.end <= (_BASELINE_STAGE,):
            # A date or a number up to 0 may precede the baseline or denote it.
            return other.scale != "date" and other.start > (0,)
        return other == ("stage", (_BASELINE_STAGE,), (_BASELINE_STAGE,)) and self.end < (0,)


type Interpretation = Mapping[str, TimePoint | None]


def interpret_labels(labels: Iterable[str]) -> list[Interpretation]:
    """Return each consistent interpretation of a table's `labels`, such as day-first and month-first dates.

    A hyphen, as in "day-7", is a separator if every numbered label has one. Otherwise it may be a minus sign.
    """
    texts = {label: label.casefold().replace("−", "-").strip() for label in labels}
    numbered = [text for text in texts.values() if re.fullmatch(r"[^\W\d]+[ -]*\d+", text)]
    separators = (" ",) if all(re.search(r"\w-\d", text) for text in numbered) else (" ", " -")
    interpretations: list[Interpretation] = [
        {label: _parse_date(text, formats) or _parse_label(text, separator) for label, text in texts.items()}
        for formats, separator in itertools.product(_DATE_CONVENTIONS, separators)
    ]
    # One date such as 29/04/2024 rules out month-first for the whole column.
    known = {label for points in interpretations for label, point in points.items() if point}
    return [points for points in interpretations if all(map(points.get, known))] or interpretations


def _parse_date(text: str, formats: Sequence[str]) -> TimePoint | None:
    fields = re.findall(r"[^\W_]+", re.sub(r"[ t]\d\d?:\d\d.*", "", text))
    if len(fields) == 1 and len(fields[0]) not in (6, 8):
        return None
    for date_format in (*_COMMON_FORMATS, *formats):
        with suppress(ValueError):
            date = datetime.strptime(" ".join(fields), date_format)
            if date.year >= 1900:
                first_day, last_day = (date.day, date.day) if "%d" in date_format else (1, 31)
                return TimePoint(
                    "date", (date.year, date.month, first_day), (date.year, date.month, last_day)
                )
    return None


def _parse_label(text: str, separator: str) -> TimePoint | None:
    """Parse a stage, a duration, a cycle and day, or a numbered name. `separator` replaces "-" in "day-7"."""
    text = re.sub(r"(?<=[^\W\d])-(?=\d)", separator, text.replace("_", " "))
    text = " ".join(re.sub(r"(?<=\w)-(?=[^\W\d])|\+", " ", text).split())
    for pattern, stage in _STAGES.items():
        if re.fullmatch(pattern, text):
            return TimePoint("stage", (stage,), (stage,))
    if match := re.fullmatch(r"c(?:ycle)? ?(\d+),? ?d(?:ay)? ?(\d+)", text):
        cycle_day = tuple(map(float, match.groups()))
        return TimePoint("cycle and day", cycle_day, cycle_day)
    if not (match := re.fullmatch(rf"(?P<prefix>[^\d-]*?) ?{_NUMBER} ?(?P<suffix>[^\W\d]*)", text)):
        return None
    number, name = float(match["number"].replace(",", ".")), match["prefix"] + match["suffix"]
    for pattern, durations in _UNIT_DAYS.items():
        if re.fullmatch(pattern, name):
            start, end = sorted(number * days for days in durations)
            return TimePoint("days", (start,), (end,))
    return None if match["suffix"] else TimePoint(f"{name} number", (number,), (number,))


class DatedVisit(NamedTuple):
    """A case's name, its `visit` label or "", and its acquisition time in days from any origin's midnight."""

    case: str
    label: str
    time: float | None = None


def sort_visits(visits: Sequence[DatedVisit], interpretations: Iterable[Interpretation]) -> list[DatedVisit]:
    """Return `visits` in chronological order, given the `interpretations` of their labels.

    Acquisition dates and labels both constrain the order. The time of day breaks the remaining ties, and the
    given order does so if no visit has a label.

    Raises:
        Refusal: The labels contradict the acquisition dates, or the order is ambiguous.
    """
    orders, cycle = [], []
    for points in interpretations:
        graph = TopologicalSorter({visit: _find_predecessors(visit, visits, points) for visit in visits})
        try:
            graph.prepare()
        except CycleError as error:
            cycle = error.args[1][1:]
        else:
            orders.append(_resolve_order(graph, visits))
    if not orders:
        template = (
            "The order of the visits {visits} contradicts the acquisition dates of their scans. "
            "Correct the column visit or the scans' paths, or leave visit empty to order by date."
        )
        raise Refusal("visit-order-conflict", template, visits=_format_visits(cycle))
    if any(order != orders[0] for order in orders):
        raise _build_ambiguity_error(visits)
    return orders[0]


def _find_predecessors(
    visit: DatedVisit, visits: Sequence[DatedVisit], points: Interpretation
) -> list[DatedVisit]:
    def is_earlier(other: DatedVisit) -> bool:
        # Anonymisers may set all dates to one day and keep the times, so only whole days constrain the order.
        if other.time is not None and visit.time is not None and other.time // 1 < visit.time // 1:
            return True
        other_point, point = points.get(other.label), points.get(visit.label)
        return bool(other_point and point and other_point.is_before(point))

    return list(filter(is_earlier, visits))


def _resolve_order(graph: TopologicalSorter[DatedVisit], visits: Sequence[DatedVisit]) -> list[DatedVisit]:
    order: list[DatedVisit] = []
    ready: list[DatedVisit] = []
    while ready := [*ready, *graph.get_ready()]:
        if len({visit.time for visit in ready} - {None}) == len(ready):
            ready.sort(key=lambda visit: visit.time or 0)
        elif len(ready) > 1 and any(visit.label for visit in visits):
            raise _build_ambiguity_error(ready)
        else:
            ready.sort(key=visits.index)
        order.append(ready.pop(0))
        graph.done(order[-1])
    return order


def _build_ambiguity_error(visits: Iterable[DatedVisit]) -> Refusal:
    template = (
        "The order of the visits {visits} is ambiguous, and the scans have no distinct acquisition dates. "
        "In the column visit, write numbers, durations such as week 8, or dates as YYYY-MM-DD."
    )
    return Refusal("ambiguous-visit-order", template, visits=_format_visits(visits))


def _format_visits(visits: Iterable[DatedVisit]) -> str:
    return " and ".join(f'"{visit.label}" (case {visit.case})' for visit in visits)
