"""The open scans: their findings, the edits to them, and saving."""

import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from weakref import WeakSet

from lesionfield.errors import Refusal
from lesionfield.io.voxels import disable_caching
from lesionfield.measurement.references import BLOOD_POOL_MM, LIVER_MM
from lesionfield.model import Inputs, Lesion, Prompt, Request, Result, Scan, Segmentation
from lesionfield.model.course import Course, Visit
from lesionfield.model.lesion import Review, generate_new_requests
from lesionfield.segmentation.detection.reference_moves import move_reference
from lesionfield.segmentation.detection.search import bring_back, set_aside
from lesionfield.segmentation.runner import SegmentationPipeline
from lesionfield.segmentation.scans import open_scan
from lesionfield.viewer.comparison import Comparison
from lesionfield.viewer.display import Display
from lesionfield.viewer.edits import (
    Edit,
    Editor,
    find_central_point,
    find_pointed_uptake,
    get_lesion,
    parse_point,
)
from lesionfield.viewer.history import History, Step, Version, list_requests, revert_step
from lesionfield.viewer.matching import apply_identity, match_outline
from lesionfield.viewer.memory import release_memory
from lesionfield.viewer.stores import CHANGED_ELSEWHERE, ResultStore

OUTDATED = "outdated"
SPHERES = {"liver": ("Liver", LIVER_MM), "blood_pool": ("Blood pool", BLOOD_POOL_MM)}
"""By field of `References`: the label and the diameter."""


@dataclass(frozen=True, eq=False)
class State:
    """The editable state. It is immutable and replaced atomically, so readers need no lock.

    Attributes:
        version: The findings.
        histories: For each visit.
        comparisons: For each visit, the outlines that are shown beside its lesions. They are never saved.
        revision: A counter of state changes.
        edited: The revision of the user's last edit. Later revisions only track lesions into other visits.
    """

    version: Version
    histories: tuple[History, ...]
    comparisons: tuple[tuple[Comparison, ...], ...]
    revision: int = 0
    edited: int = 0

    @property
    def course(self) -> Course:
        return self.version.course

    def get_result(self, index: int) -> Result:
        """Return the result of the visit at `index`."""
        return self.course.visits[index].result


class OpenScan:
    """The display, editor and segmentation cache of one scan, which persist between edits."""

    def __init__(self, result: Result, model: str, display: Display | None = None) -> None:
        self.scan = result.scan
        self.display = display or Display(self.scan)
        self.editor = Editor(model)
        # A stored result's PET has been refined round its first click. A replay starts from before that.
        refined = self.scan.inputs.register and result.lesions
        self._outliner = SegmentationPipeline(open_scan(self.scan.inputs) if refined else self.scan)
        self._cached_outlines: WeakSet[Segmentation] = WeakSet()

    def segment_requests(self, result: Result, requests: Sequence[Request]) -> Result:
        """Return `result` with the lesions of `requests`. Unchanged lesions keep their outlines."""
        if not all(lesion.outline in self._cached_outlines for lesion in result.lesions):
            self._outliner.resume(result)
        segmented = self._outliner.run(requests)
        self._cached_outlines |= (lesion.outline for lesion in (*result.lesions, *segmented.lesions))
        return replace(result, scan=segmented.scan, lesions=segmented.lesions)

    def warm_up(self) -> None:
        """Run and discard one segmentation, so that the first click finds the method loaded."""
        scan = replace(self.scan, inputs=replace(self.scan.inputs, register=False))
        with suppress(Refusal), disable_caching():
            edit = {"kind": "new", "point": self.display.find_bright_voxel()}
            requests, _ = self.editor.build_requests(
                Result(scan, ()), edit, None, Request("warm-up", Prompt())
            )
            SegmentationPipeline(scan).run(requests)


class Session:
    """Applies edits to a scan or to the visits of a course, one at a time, and saves them.

    The findings of all visits are one value, which is tracked, saved and serialised as a whole. The screen,
    the directories and the table therefore cannot diverge.

    Args:
        store: The source and destination of the findings.
        model: The weights for new lesions, if not the shipped ones.
        previous: The session that this one replaces after another program changed the directory. Its unsaved
            edits are applied again.
    """

    def __init__(self, store: ResultStore, model: str = "", previous: Session | None = None) -> None:
        self.store = store
        visits = store.course.visits
        displays = {_get_scan_key(scan.scan): scan.display for scan in previous.scans} if previous else {}
        self.scans: list[OpenScan] = [
            OpenScan(visit.result, model, displays.get(_get_scan_key(visit.result.scan))) for visit in visits
        ]
        version = Version(store.course)
        self.state: State = State(version, (History(),) * len(visits), ((),) * len(visits))
        self.saved = self.state
        self.is_closed = False
        self._editing, self._saving = threading.Lock(), threading.Lock()
        if previous:
            self._reapply_unsaved_edits(previous)

    def get_initial_lesion(self) -> Lesion | None:
        """Return the lesion to select first: an undecided one, or in a single scan a flagged one."""
        result = self.state.get_result(0)
        lesions = result.undecided or result.lesions
        flagged = (
            lesion
            for lesion in lesions
            if len(self.scans) == 1 and set(lesion.flags) - set(lesion.scan.flags)
        )
        return next(flagged, next(iter(lesions), None))

    def preload_slices(self) -> Session:
        """Decode the slices of the page's initial planes, and return this session."""
        display, lesion = self.scans[0].display, self.get_initial_lesion()
        voxel = display.frame.nearest(find_central_point(lesion.mask) if lesion else display.start)
        display.get_projection()
        for layer in filter(None, (display.beneath, display.primary)):
            for axis, index in enumerate(voxel):
                display.sample_layer(layer, axis, index, voxel[0])
        release_memory()
        return self

    def apply_edit(
        self, index: int, revision: int, edit: Edit, b: float | None = None
    ) -> tuple[State, str | None]:
        """Apply `edit`, and return the state and the lesion to select. A rejected edit changes nothing.

        Args:
            index: The visit's index.
            revision: The revision that the page shows.
            edit: The page's edit.
            b: The b-value of the displayed b-image, if any.
        """
        with self._editing:
            if revision < self.state.edited or self.is_closed:
                raise Refusal(
                    OUTDATED, "The lesions were changed in another tab, and are now up to date. Try again."
                )
            state, selected = self._compute_next_state(self.state, index, edit, b)
            if state is not self.state:
                self._commit_state(replace(state, edited=state.revision + 1))
            return self.state, selected

    def precompute_edit(self, index: int, edit: Edit, b: float | None = None) -> None:
        """Compute `edit` without committing it, while the mouse button is down, to fill the cache."""
        with self._editing, suppress(Refusal):
            self._compute_next_version(self.state.version, index, edit, b)

    def add_comparisons(self, index: int, comparisons: Iterable[Comparison]) -> State:
        """Add `comparisons` to the visit at `index`."""
        with self._editing:
            return self._commit_state(_add_comparisons(self.state, index, comparisons))

    def check_unchanged(self) -> None:
        """Raise `Refusal` if another program has changed the directory."""
        if self.store.stays and self._saving.acquire(blocking=False):  # a running save does its own check
            try:
                if not self.store.is_unchanged():
                    raise Refusal(CHANGED_ELSEWHERE, "Another program has changed this directory.")
            finally:
                self._saving.release()

    def save(self) -> State:
        """Propagate the edits to later visits, write the findings, and return the saved state."""
        with self._saving:
            while (state := self.state).course is not self.store.saved_course:
                course = self.store.propagate_edits(state.course)
                with self._editing:
                    if self.state.version is not state.version:
                        continue
                    if course is not state.course:
                        self._commit_state(replace(self.state, version=state.version.replace_course(course)))
                    state = self.state
                self.store.save(course)
                break
            self.saved = state
            return state

    def read_file(self, index: int, name: str) -> bytes:
        """Save, then return the content of the file `name` of the visit at `index`."""
        self.save()
        with self._saving:
            return self.store.get_file_path(self.saved.course, index, name).read_bytes()

    def get_saved_directory(self) -> Path | None:
        """Return the directory that contains the findings, or None if they are unsaved."""
        return self.store.path if self.store.get_saved_directory() else None

    def decode_slices(self, display: Display, near: int) -> None:
        """Decode the images of `display` fully near axial slice `near`, pausing during edits."""

        def wait_for_edit() -> None:
            with self._editing:
                if self.is_closed:
                    raise Refusal(OUTDATED, "That scan is no longer open.")

        display.decode_slices(near, wait_for_edit)
        release_memory()

    def _commit_state(self, state: State) -> State:
        for scan, visit in zip(self.scans, state.course.visits, strict=True):
            scan.display.update_alignment(visit.result.scan)
        self.state = replace(state, revision=state.revision + 1)
        return self.state

    def _compute_next_state(
        self, state: State, index: int, edit: Edit, b: float | None
    ) -> tuple[State, str | None]:
        scan, history = self.scans[index], state.histories[index]
        match edit["kind"]:
            case "undo" | "redo":
                return self._undo_step(state, index, is_redo=edit["kind"] == "redo")
            case "compare":
                lesion = get_lesion(state.get_result(index), edit["lesion"])
                comparison = Comparison.from_method(lesion, scan.editor.switch_method(lesion, edit["value"]))
                return _add_comparisons(state, index, [comparison]), None
            case "uncompare":
                remaining = tuple(
                    comparison for n, comparison in enumerate(state.comparisons[index]) if n != edit["index"]
                )
                return replace(state, comparisons=_replace_item(state.comparisons, index, remaining)), None
        version, selected = self._compute_next_version(state.version, index, edit, b)
        if version is state.version:
            return state, selected
        version = replace(version, edit=object())
        history = history.append_step(Step(state.version, version, edit.get("gesture")))
        return replace(
            state, version=version, histories=_replace_item(state.histories, index, history)
        ), selected

    def _compute_next_version(
        self, version: Version, index: int, edit: Edit, b: float | None
    ) -> tuple[Version, str | None]:
        scan, visit = self.scans[index], version.course.visits[index]
        result, selected = visit.result, edit.get("lesion")
        match edit["kind"]:
            case "rename":
                old, new = get_lesion(result, edit["lesion"]), str(edit["value"]).strip()
                if new == old.name:
                    return version, new
                scan.segment_requests(
                    result, [replace(old.request, name=new)]
                )  # refuses a name that cannot be stored
                return version.rename_lesion(old.name, new), new
            case "identify":
                return self._apply_identity(
                    version, index, edit["lesion"], str(edit["value"]), include_later=True
                )
            case "new-lesions":
                return version.replace_visit(
                    index, replace(visit, new_lesions={True: True, False: False, None: None}[edit["value"]])
                ), None
            case "normal-uptake":
                normal = (*visit.normal_uptake, parse_point(edit["point"]))
                return version.replace_visit(index, replace(visit, normal_uptake=normal)), None
            case "reviewed":
                result = replace(result, review=Review.ACCEPTED if edit["value"] else None)
            case "reference":
                changes: dict[str, Any] = {edit["name"]: parse_point(edit["point"])}
                visit = replace(visit, **changes)
                result = move_reference(result, edit["name"], parse_point(edit["point"]))
            case "set-aside" | "bring-back":
                result = (set_aside if edit["kind"] == "set-aside" else bring_back)(result, edit["lesion"])
            case _:
                return self._edit_outline(version, index, edit, b)
        return version.replace_visit(index, replace(visit, result=result)), selected

    def _edit_outline(self, version: Version, index: int, edit: Edit, b: float | None) -> tuple[Version, str]:
        """Create, correct or delete an outline. One at a new position is matched to the course's lesions."""
        scan, visit = self.scans[index], version.course.visits[index]
        uptake = find_pointed_uptake(visit.result, edit)
        result = bring_back(visit.result, uptake.name) if uptake else visit.result
        new_request = next(generate_new_requests(list_requests(version.course), Prompt()))
        requests, name = scan.editor.build_requests(result, edit, b, new_request)
        if requests == [lesion.request for lesion in visit.result.lesions]:
            return version, name
        result = scan.segment_requests(result, requests)
        edited = version.replace_visit(index, replace(visit, result=result))
        if edit["kind"] == "delete":
            return edited, name
        identity = match_outline(version.course, index, get_lesion(result, name), edit, self.store.aligner)
        return self._apply_identity(edited, index, name, identity)

    def _apply_identity(
        self, version: Version, index: int, name: str, identity: str, *, include_later: bool = False
    ) -> tuple[Version, str]:
        course, new_name = apply_identity(version.course, index, name, identity, include_later=include_later)
        if course is version.course:
            return version, name
        visit = course.visits[index]  # a replaced outline may have bordered another one
        requests = [lesion.request for lesion in visit.result.lesions]
        visit = replace(visit, result=self.scans[index].segment_requests(visit.result, requests))
        return version.replace_course(course).replace_visit(index, visit), new_name

    def _undo_step(self, state: State, index: int, *, is_redo: bool) -> tuple[State, str | None]:
        history = state.histories[index].swap_stacks() if is_redo else state.histories[index]
        if not history.past:
            return state, None
        version = self._revert_step(history.past[-1], state.version, index)
        history = History(history.past[:-1], (*history.future, Step(state.version, version)))
        histories = _replace_item(state.histories, index, history.swap_stacks() if is_redo else history)
        before = [lesion.request for lesion in state.get_result(index).lesions]
        changed = (
            lesion.name
            for lesion in version.course.visits[index].result.lesions
            if lesion.request not in before
        )
        return replace(state, version=version, histories=histories), next(changed, None)

    def _revert_step(self, step: Step, current: Version, index: int) -> Version:
        def build_result(lesions: Sequence[Lesion]) -> Result:
            result = replace(current.course.visits[index].result, lesions=tuple(lesions))
            return self.scans[index].segment_requests(result, [lesion.request for lesion in lesions])

        return revert_step(step, current, index, build_result)

    def _reapply_unsaved_edits(self, previous: Session) -> None:
        with previous._editing:
            previous.is_closed = True
        inverse_step = Step(previous.state.version, previous.saved.version)
        pairs = zip(previous.state.course.visits, previous.saved.course.visits, strict=True)
        unsaved = {
            visit.result.scan.fingerprint
            for visit, saved in pairs
            if _get_user_decisions(visit) != _get_user_decisions(saved)
        }
        for index, scan in enumerate(self.scans):
            if scan.scan.fingerprint in unsaved:
                state = self.state
                version = self._revert_step(inverse_step, state.version, index)
                history = History((Step(state.version, version),))
                self._commit_state(
                    replace(state, version=version, histories=_replace_item(state.histories, index, history))
                )


def _get_scan_key(scan: Scan) -> tuple[str, Inputs]:
    return scan.fingerprint, scan.inputs


def _get_user_decisions(visit: Visit) -> tuple[object, ...]:
    return visit.result, visit.new_lesions, visit.normal_uptake


def _replace_item[T](items: tuple[T, ...], index: int, item: T) -> tuple[T, ...]:
    return (*items[:index], item, *items[index + 1 :])


def _add_comparisons(state: State, index: int, added: Iterable[Comparison]) -> State:
    """Append `added` to the comparisons of visit `index`, replacing those with the same name and source."""
    comparisons = {
        (comparison.name, comparison.source): comparison for comparison in (*state.comparisons[index], *added)
    }
    return replace(state, comparisons=_replace_item(state.comparisons, index, tuple(comparisons.values())))
