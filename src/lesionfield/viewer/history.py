"""Undo and redo. Each visit has its own history, and an undo does not affect the other visits."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from lesionfield.errors import Refusal
from lesionfield.model import Lesion, Request, Result
from lesionfield.model.course import Course, Visit

_MAX_STEPS = 200
_MAX_ARCHIVED_HISTORIES = 10  # each retains its scan and its outlines
_DERIVED_FIELDS = ("scan", "lesions", "result", "tracks", "dormant", "survey", "name", "folder", "day")


@dataclass(frozen=True, eq=False)
class Version:
    """The findings at one moment. A single scan is a course of one visit.

    Attributes:
        course: The visits, with their results.
        edit: A token for the user's last edit. Tracking lesions into later visits does not change it.
    """

    course: Course
    edit: object = field(default_factory=object)

    def replace_course(self, course: Course) -> Version:
        """Return this version with `course`."""
        return replace(self, course=course)

    def replace_visit(self, index: int, visit: Visit) -> Version:
        """Return this version with the visit at `index` replaced by `visit`."""
        visits = self.course.visits
        return self.replace_course(
            replace(self.course, visits=(*visits[:index], visit, *visits[index + 1 :]))
        )

    def rename_lesion(self, old: str, new: str) -> Version:
        """Return this version with the lesion `old` renamed to `new` in every visit."""
        if any(request.name == new for request in list_requests(self.course)):
            raise Refusal("same-name", "Another lesion is named {name!r}. Give each its own name.", name=new)
        return replace(self, course=self.course.renamed(old, new))


@dataclass(frozen=True)
class Step:
    """An edit to one visit. `gesture` is shared by the edits of one drag of a slider, which are one step."""

    before: Version
    after: Version
    gesture: object = None


@dataclass(frozen=True)
class History:
    """One visit's undo stack (`past`) and redo stack (`future`), with the most recent step last."""

    past: tuple[Step, ...] = ()
    future: tuple[Step, ...] = ()

    def append_step(self, step: Step) -> History:
        """Push `step`, merging it with a previous step of the same gesture, and clear the redo stack."""
        past = self.past
        if past and step.gesture is not None and step.gesture == past[-1].gesture:
            past, step = past[:-1], replace(step, before=past[-1].before)
        return History((*past, step)[-_MAX_STEPS:])

    def swap_stacks(self) -> History:
        """Swap the undo and redo stacks, so that redo can be implemented as undo."""
        return History(self.future, self.past)


def list_requests(course: Course) -> list[Request]:
    """Return the request of every region in `course`, including empty lesions and excluded candidates."""
    results = [visit.result for visit in course.visits]
    lesions = [lesion.request for result in results for lesion in result.lesions]
    return lesions + [uptake.request for result in results for uptake in result.normal_uptake]


def revert_step(
    step: Step, current: Version, index: int, build_result: Callable[[Sequence[Lesion]], Result]
) -> Version:
    """Return `current` with `step` of one visit reverted.

    If `step` was the last edit in any visit, this is the version before it. Otherwise only what the step
    changed is restored.

    Args:
        step: The step to revert.
        current: The current version.
        index: The visit's index in `current`. The visits of `step` are matched by scan fingerprint.
        build_result: Builds the visit's result from lesions of several versions.
    """
    if current.edit is step.after.edit:
        return step.before
    visit = current.course.visits[index]
    before, after = (_find_matching_visit(version, visit) for version in (step.before, step.after))
    lesions_before, lesions_after, lesions = (
        {lesion.tracking_id: lesion for lesion in version_visit.result.lesions}
        for version_visit in (before, after, visit)
    )
    names = {request.tracking_id: request.name for request in list_requests(current.course)}
    current, tracks = replace(current, edit=object()), dict(visit.tracks)
    for tracking_id in sorted(lesions_before.keys() | lesions_after.keys()):
        old, new = lesions_before.get(tracking_id), lesions_after.get(tracking_id)
        if old and new and old.name != new.name:
            return current.rename_lesion(names[tracking_id], old.name)
        if old and new and old.request == new.request:
            continue
        name_at_step = (old or lesions_after[tracking_id]).name
        name = names.get(tracking_id, name_at_step)
        lesions.pop(tracking_id, None)
        tracks.pop(name, None)
        lesions |= {tracking_id: replace(old, request=replace(old.request, name=name))} if old else {}
        tracks |= {name: before.tracks[name_at_step]} if name_at_step in before.tracks else {}
    result = _restore_fields(
        build_result(sorted(lesions.values(), key=lambda lesion: lesion.number)), before.result, after.result
    )
    return current.replace_visit(
        index, replace(_restore_fields(visit, before, after), result=result, tracks=tracks)
    )


def _find_matching_visit(version: Version, visit: Visit) -> Visit:
    fingerprint = visit.result.scan.fingerprint
    return next(
        candidate for candidate in version.course.visits if candidate.result.scan.fingerprint == fingerprint
    )


def _restore_fields[T: (Visit, Result)](current: T, before: T, after: T) -> T:
    """Return `current` with the user-set fields that differ between `before` and `after` restored."""
    earlier_values: dict[str, Any] = {
        data_field.name: getattr(before, data_field.name)
        for data_field in fields(current)
        if data_field.name not in _DERIVED_FIELDS
    }
    return replace(
        current, **{name: value for name, value in earlier_values.items() if value != getattr(after, name)}
    )


class HistoryArchive:
    """The histories of closed scans, so that undo continues when one is opened again unchanged."""

    def __init__(self) -> None:
        self._histories: dict[Hashable, History] = {}

    def store_histories(self, directory: Path, course: Course, histories: Sequence[History]) -> None:
        """Keep the non-empty `histories` of the visits of `course`, which is saved in `directory`."""
        for visit, history in zip(course.visits, histories, strict=True):
            if history.past or history.future:
                self._histories[_get_archive_key(directory, visit)] = history
        self._histories = dict(list(self._histories.items())[-_MAX_ARCHIVED_HISTORIES:])

    def pop_histories(self, directory: Path, course: Course) -> tuple[History, ...]:
        """Return the history of each visit of `course`. It is empty if the outlines have changed."""
        return tuple(
            self._histories.pop(_get_archive_key(directory, visit), History()) for visit in course.visits
        )


def _get_archive_key(directory: Path, visit: Visit) -> Hashable:
    lesions = frozenset((lesion.tracking_id, lesion.digest) for lesion in visit.result.lesions)
    return directory, visit.result.scan.fingerprint, lesions
