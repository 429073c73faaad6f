"""The admission check, which every operation calls before it combines two things or passes a result on.

An operation lists the differences that it allows. Any other raises `Refusal`, so the default is strict.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from enum import Enum, auto
from typing import Self

import numpy as np

from lesionfield.errors import Message, Refusal
from lesionfield.model.lesion import Result, Review
from lesionfield.model.scan import Scan, Study
from lesionfield.model.volume import Volume

_MAX_SESSION_LENGTH = timedelta(hours=12)
_MAX_RETEST_DAYS = 30
_MAX_COPY_RESIDUAL = 0.003  # relative RMS: above 16-bit rounding, and below the noise of a repeat scan
_FDG = "fdg"


class Difference(Enum):
    """A way in which two operands can fail to belong together."""

    REJECTED = auto()  # a person rejected either of them
    PATIENT = auto()
    MODALITY = auto()  # they have no modality in common
    TRACER = auto()
    SESSION = auto()  # they were acquired at different visits
    FRAME = auto()  # they have no frame of reference in common
    ORDER = auto()  # the second was acquired before the first
    INTERVAL = auto()  # they lie too far apart in time to be repeats
    DUPLICATE = auto()  # they are one acquisition


@dataclass(frozen=True)
class Operand:
    """What is known of a scan, a result or a file of outlines. What is unknown raises no conflict.

    Attributes:
        name: Names it in messages.
        frames: Its frame of reference UIDs.
    """

    name: str
    scan: Scan | None = None
    review: Review | None = None
    study: Study = field(default_factory=Study)
    frames: frozenset[str] = frozenset()

    @classmethod
    def from_scan(cls, name: str, scan: Scan, review: Review | None = None) -> Self:
        """Describe `scan`, with the `review` of a result on it."""
        frames = {image.series.frame_of_reference_uid for image in scan.images.values() if image.series}
        return cls(name, scan, review, scan.study, frozenset(frames))

    @classmethod
    def from_result(cls, name: str, result: Result) -> Self:
        """Describe `result` and its scan."""
        return cls.from_scan(name, result.scan, result.review)


def check_admission(
    first: Operand, second: Operand | None = None, *, allow: Collection[Difference] = ()
) -> None:
    """Raise `Refusal` for the first difference between `first` and `second` that is not in `allow`."""
    for conflict in find_conflicts(first, second, allow=allow):
        raise Refusal(conflict.code, conflict.template, **conflict.parameters)


def find_conflicts(
    first: Operand, second: Operand | None = None, *, allow: Collection[Difference] = ()
) -> Iterator[Message]:
    """Yield a message for each difference between `first` and `second` that is not in `allow`."""
    second = second or Operand("")
    for difference, check in _CHECKS.items():
        if difference not in allow and (conflict := check(first, second)):
            yield conflict


def allow_all_but(*checked: Difference) -> frozenset[Difference]:
    """Return every difference but those in `checked`, for a caller that asks about a few of them."""
    return frozenset(Difference) - set(checked)


def may_be_fdg(tracer: str | None) -> bool:
    """Return whether `tracer` is FDG or does not name a compound."""
    return _normalise_tracer(tracer) in ("", _FDG)


def has_same_voxels(first: Volume, second: Volume) -> bool:
    """Return whether `second` is a copy of `first` up to a linear rescaling, judged on three slices."""
    grid, samples = first.grid, []
    for index in grid.shape[0] * np.arange(1, 4) // 4:
        plane = grid.crop((slice(index, index + 1), *grid.whole[1:]))
        values = np.array(
            [image.sample(plane, nearest=True, fill=np.nan).ravel() for image in (first, second)]
        )
        samples.append(values[:, np.isfinite(values).all(axis=0)])
    values = np.hstack(samples)
    if not (values.size and values.std(axis=1).all()):
        return False
    return bool(1 - np.corrcoef(values)[0, 1] ** 2 < _MAX_COPY_RESIDUAL**2)


def _normalise_tracer(tracer: str | None) -> str:
    letters = "".join(filter(str.isalpha, tracer or "")).lower()
    if any(word in letters for word in (_FDG, "glucos", "glukos")):
        return _FDG
    return "" if letters in ("f", "fluorine", "fluorinef") else letters


def _get_interval(first: Operand, second: Operand) -> timedelta:
    """Return the time from `first` to `second`, or zero if either date is unknown."""
    start, end = first.study.acquired, second.study.acquired
    return end.replace(tzinfo=None) - start.replace(tzinfo=None) if start and end else timedelta()


def _list_series_uids(operand: Operand) -> set[str]:
    images = operand.scan.images.values() if operand.scan else ()
    return {image.series.uid for image in images if image.series}


def _check_review(first: Operand, second: Operand) -> Message | None:
    name = next((operand.name for operand in (first, second) if operand.review == Review.REJECTED), None)
    template = "A reviewer rejected {name}. Correct its outlines, or withdraw the verdict."
    return None if name is None else Message("rejected-result", template, name=name)


def _check_patient(first: Operand, second: Operand) -> Message | None:
    if not (what := first.study.find_patient_mismatch(second.study)):
        return None
    template = "The scans of {first} and {visit} seem to be of different patients: the {what} differs."
    return Message("other-patient", template, first=first.name, visit=second.name, what=what)


def _check_modality(first: Operand, second: Operand) -> Message | None:
    if not (first.scan and second.scan) or set(first.scan.modalities) & set(second.scan.modalities):
        return None
    template = "A {kind} cannot be compared with the {baseline} of {first}. Leave it out."
    return Message(
        "other-modality", template, kind=second.scan.kind, baseline=first.scan.kind, first=first.name
    )


def _check_tracer(first: Operand, second: Operand) -> Message | None:
    before, after = (operand.scan.uptake.tracer if operand.scan else None for operand in (first, second))
    shorter, longer = sorted(map(_normalise_tracer, (before, after)), key=len)
    if shorter in longer:
        return None
    template = "The tracer differs: {before} in {first}, and {after} in {second}."
    return Message("other-tracer", template, before=before, after=after, first=first.name, second=second.name)


def _check_session(first: Operand, second: Operand) -> Message | None:
    interval = abs(_get_interval(first, second))
    if interval <= _MAX_SESSION_LENGTH or _list_series_uids(first) & _list_series_uids(second):
        return None
    template = (
        "The acquisitions of {first} and {second} are {days:.0f} days apart. Use follow for another visit."
    )
    return Message(
        "other-visit", template, first=first.name, second=second.name, days=interval / timedelta(1)
    )


def _check_frame(first: Operand, second: Operand) -> Message | None:
    first_frames, second_frames = first.frames - {""}, second.frames - {""}
    if not (first_frames and second_frames) or first_frames & second_frames:
        return None
    template = (
        "The coordinates of {second} are in another frame of reference than those of {first}. "
        "Give the images that the outlines were drawn on, or carry the outlines over with structures."
    )
    return Message("another-frame-of-reference", template, first=first.name, second=second.name)


def _check_order(first: Operand, second: Operand) -> Message | None:
    if _get_interval(first, second) >= -_MAX_SESSION_LENGTH:
        return None
    template = "The scan of {second} is dated before that of {first}."
    return Message("before-baseline", template, first=first.name, second=second.name)


def _check_interval(first: Operand, second: Operand) -> Message | None:
    if (days := abs(_get_interval(first, second)).days) <= _MAX_RETEST_DAYS:
        return None
    template = (
        "The scans of {first} and {second} are {days} days apart, over the {most} of a test and retest."
    )
    return Message(
        "long-interval", template, first=first.name, second=second.name, days=days, most=_MAX_RETEST_DAYS
    )


def _check_duplicate(first: Operand, second: Operand) -> Message | None:
    if not (first.scan and second.scan and first.scan.modality is second.scan.modality):
        return None
    is_same_scan = bool(first.scan.fingerprint) and first.scan.fingerprint == second.scan.fingerprint
    if not (is_same_scan or has_same_voxels(first.scan.primary_image(), second.scan.primary_image())):
        return None
    template = "The images of {first} and {second} are the same scan, or copies of it. Give separate scans."
    return Message("same-scan", template, first=first.name, second=second.name)


_CHECKS: dict[Difference, Callable[[Operand, Operand], Message | None]] = {
    Difference.REJECTED: _check_review,
    Difference.PATIENT: _check_patient,
    Difference.MODALITY: _check_modality,
    Difference.TRACER: _check_tracer,
    Difference.SESSION: _check_session,
    Difference.FRAME: _check_frame,
    Difference.DUPLICATE: _check_duplicate,
    Difference.ORDER: _check_order,
    Difference.INTERVAL: _check_interval,
}
