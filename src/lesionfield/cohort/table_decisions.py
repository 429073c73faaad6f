"""A reader's decisions as columns of the case table, so that a study can be rerun from its table."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from lesionfield.cohort import spreadsheet
from lesionfield.errors import Refusal
from lesionfield.longitudinal.annotations import apply_annotations
from lesionfield.model import Point, Reason, Result, Review
from lesionfield.model.coordinates import Coordinates
from lesionfield.model.course import Course
from lesionfield.model.flags import Flag
from lesionfield.segmentation.detection.decisions import apply_decisions
from lesionfield.storage.course_record import VisitRecord
from lesionfield.storage.json_files import hash_values
from lesionfield.storage.record import LesionRecord, ResultRecord

_VERDICTS = {
    "accept": Review.ACCEPTED,
    "accepted": Review.ACCEPTED,
    "reject": Review.REJECTED,
    "rejected": Review.REJECTED,
}
_LPS_PREFIX = "lps "
_DOUBT_FLAGS = (  # `find` leaves a region with one of these undecided, or sets it aside
    *(Flag.MAY_BE_NORMAL_UPTAKE, Flag.SMALL_HOT_FOCUS, Flag.IN_UNNAMED_LABEL),
    *(Flag.LIVER_OVER_THRESHOLD, Flag.OTHER_TRACER),
)


@dataclass(frozen=True)
class TablePoints:
    """The points of one cell. They are in LPS if `is_lps`, and otherwise in the table's coordinate system."""

    points: tuple[Point, ...] | str
    is_lps: bool


@dataclass(frozen=True)
class Decisions:
    """The decisions on one case. Each field is a column, and None is an empty cell.

    Attributes:
        exclude_lesions: As `exclude` of `review`.
        include_lesions: As `include` of `review`.
        review: The verdict, and the start of the edits digest that it is limited to, which may be empty.
        new_lesions: As for `follow`, for this visit. So are `normal_uptake`, `liver_at` and `blood_pool_at`.
    """

    exclude_lesions: tuple[str, ...] | None = None
    include_lesions: tuple[str, ...] | None = None
    review: tuple[Review, str] | None = None
    new_lesions: bool | None = None
    normal_uptake: TablePoints | None = None
    liver_at: TablePoints | None = None
    blood_pool_at: TablePoints | None = None

    def apply_to_result(self, result: Result) -> Result:
        """Return `result` with these exclusions, inclusions and verdict."""
        result = apply_decisions(result, self.exclude_lesions or (), self.include_lesions or ())
        if self.review and _compute_digest(ResultRecord.from_result(result, Path())).startswith(
            self.review[1]
        ):
            return replace(result, review=self.review[0], reviewed_digest="")
        return result

    def annotate_visit(self, course: Course, index: int, coordinates: Coordinates) -> Course:
        """Return `course` with these reference points and this answer on new lesions at visit `index`."""
        if self.new_lesions is not None and index:
            course = apply_annotations(course, new_lesions={index: self.new_lesions})
        course = _annotate_points(course, index, "liver", self.liver_at, coordinates)
        return _annotate_points(course, index, "blood_pool", self.blood_pool_at, coordinates)

    def dismiss_uptake(self, course: Course, index: int, coordinates: Coordinates) -> Course:
        """Return the tracked `course` with `normal_uptake` dismissed at visit `index`."""
        return _annotate_points(course, index, "normal_uptake", self.normal_uptake, coordinates)


def hash_decisions(decisions: Decisions, coordinates: Coordinates) -> str:
    """Return a digest of `decisions`, whose points may be in `coordinates`."""
    return hash_values(asdict(decisions), coordinates)


def clear_decisions(result: Result) -> Result:
    """Return `result` without its verdict, and with the regions that a user excluded as lesions again."""
    excluded = [uptake.name for uptake in result.normal_uptake if uptake.reason is Reason.USER]
    return replace(apply_decisions(result, include=excluded), review=None)


def _annotate_points(
    course: Course, index: int, option: str, cell: TablePoints | None, coordinates: Coordinates
) -> Course:
    if cell is None:
        return course
    return apply_annotations(
        course, coordinates="lps" if cell.is_lps else coordinates, **{option: {index: cell.points}}
    )


def _parse_selectors(cell: str) -> tuple[str, ...]:
    """Split `cell` at semicolons or line breaks, or at commas and spaces if it has only numbers."""
    if re.fullmatch(r"\d+\.\d+", cell):
        template = (
            "A spreadsheet may have turned a list into a number. Write whole numbers, with spaces between."
        )
        raise Refusal("ambiguous-cell", template)
    separators = r"[\s,;|]+" if re.fullmatch(r"[\d\s,;|]+", cell) else r"[;|\n]|,(?=\s*lesion \d)"
    return tuple(filter(None, (part.strip() for part in re.split(separators, cell, flags=re.IGNORECASE))))


def _parse_verdict(cell: str) -> tuple[Review, str]:
    match = re.fullmatch(r"(\w+)(?:\s+([0-9a-f]{8}))?", cell.casefold())
    if not match or match[1] not in _VERDICTS:
        raise Refusal(
            "bad-cell", 'Write accepted or rejected. If the column is your own, call it "own review".'
        )
    return _VERDICTS[match[1]], match[2] or ""


def _parse_points(cell: str) -> TablePoints:
    is_lps = cell.casefold().startswith(_LPS_PREFIX)
    return TablePoints(spreadsheet.parse_point_list(cell[len(_LPS_PREFIX) * is_lps :]), is_lps)


PARSERS: Mapping[str, Callable[[str], Any]] = {
    "exclude_lesions": _parse_selectors,
    "include_lesions": _parse_selectors,
    "review": _parse_verdict,
    "new_lesions": spreadsheet.parse_boolean,
    "normal_uptake": lambda cell: (
        TablePoints("all", True) if cell.casefold() == "all" else _parse_points(cell)
    ),
    "liver_at": _parse_points,
    "blood_pool_at": _parse_points,
}
"""The parser of each column's cells."""


def format_decisions(record: ResultRecord, visit: VisitRecord | None) -> dict[str, str]:
    """Return the cells that repeat the decisions in `record` and, for a visit of a course, in `visit`.

    Regions are named by ID and an acceptance by the digest of its outlines, so that neither can apply to
    something else in a rerun.
    """
    excluded = [uptake.id for uptake in record.normal_uptake or () if uptake.reason is Reason.USER]
    cells = {
        "exclude_lesions": "; ".join(excluded),
        "include_lesions": "; ".join(lesion.id for lesion in record.lesions if _was_included(lesion)),
        "review": f"accepted {_compute_digest(record)}"
        if record.review is Review.ACCEPTED
        else record.review or "",
    }
    if visit is None:
        return cells
    return cells | {
        "new_lesions": {True: "yes", False: "no", None: ""}[visit.new_lesions],
        "normal_uptake": _format_points(visit.normal_uptake),
        "liver_at": _format_points([visit.liver] if visit.liver else []),
        "blood_pool_at": _format_points([visit.blood_pool] if visit.blood_pool else []),
    }


def _was_included(lesion: LesionRecord) -> bool:
    return not lesion.undecided and any(flag.is_in(lesion.parse_flags()) for flag in _DOUBT_FLAGS)


def _compute_digest(record: ResultRecord) -> str:
    return record.compute_edits_digest()[:8]


def _format_points(points: Sequence[Point]) -> str:
    return (_LPS_PREFIX + "; ".join(" ".join(f"{value:g}" for value in point) for point in points)) * bool(
        points
    )
