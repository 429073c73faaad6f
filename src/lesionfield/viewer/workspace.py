"""The input of `view`: a scan, a result, a course, a cohort, or an unresolved series selection."""

import os
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lesionfield.cohort.batch_index import find_parent_batch, is_batch
from lesionfield.errors import Refusal
from lesionfield.io import OpenChoice
from lesionfield.model import Inputs, Result
from lesionfield.model.lesion import Review
from lesionfield.outputs.result_directory import OWNED_PATTERNS
from lesionfield.outputs.result_loading import load
from lesionfield.segmentation.scans import open_scan
from lesionfield.storage.course_record import find_parent_course, is_course
from lesionfield.storage.record import get_result_directory, is_result
from lesionfield.viewer.formatting import format_for_page
from lesionfield.viewer.history import HistoryArchive
from lesionfield.viewer.planning import Planner
from lesionfield.viewer.session import OUTDATED, Session, State
from lesionfield.viewer.stores import CHANGED_ELSEWHERE, CourseStore, ResultStore, find_unused_path
from lesionfield.viewer.worklist import Worklist

_DEFAULT_OUTPUT = Path("lesionfield-result")
_INITIAL_RENDER_DELAY_S = 0.5  # background work waits for the displayed case's first planes
_SCAN_CLOSED_MESSAGE = "The page showed a scan that is no longer open. It is now up to date."
_REOPENED_MESSAGE = (
    "Another program changed this directory, and the page now shows what it holds. Check your last edit."
)


@dataclass(frozen=True)
class ViewerOption:
    """An option that applies `changes` to the inputs. Without any, `value` names a demo or a directory."""

    value: str
    title: str
    detail: str
    changes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Question:
    """A heading, a line of help, and the answers."""

    heading: str
    text: str
    choices: tuple[ViewerOption, ...] = ()


@dataclass(frozen=True)
class Screen:
    """What the page shows: open scans, or else a question.

    Attributes:
        first_id: The ID of the first scan. IDs are never reused, so a stale page cannot reach a scan that it
            does not show.
        answers: The inputs as given, and after each answer.
        why: The message for a page that still shows the previous screen.
    """

    shows: Session | Question
    first_id: int = 0
    answers: tuple[Inputs, ...] = ()
    why: str = _SCAN_CLOSED_MESSAGE

    @property
    def session(self) -> Session | None:
        return self.shows if isinstance(self.shows, Session) else None

    @property
    def choices(self) -> tuple[ViewerOption, ...]:
        """The question's answers or, beside a scan, the ways to open it otherwise."""
        if isinstance(self.shows, Question):
            return self.shows.choices
        return (_PET_ALONE,) if self.answers and self.shows.scans[0].display.uncovered_mm else ()


_DEMO = Question(
    "Try it on a demo scan",
    "Both are simulated. To open your own, run “lesionfield view DIRECTORY”.",
    (
        ViewerOption("lung", "Lung tumour, PET/CT", "A tumour in the right lung and a nodule in the left"),
        ViewerOption("liver", "Liver metastases, diffusion MRI", "Two lesions, at four b-values"),
    ),
)
_PET_ALONE = ViewerOption(
    "pet-alone", "Open the PET alone", "Choose again returns to the outlines made so far", {"ct": "none"}
)


class Workspace:
    """Opens the input of `view`, and handles navigation. Edits are saved before a scan is closed.

    Args:
        inputs: A scan; the output of `segment`, `find`, `follow` or `batch`; or nothing.
        output_directory: Where edits are saved. By default the opened directory, or a new one.
        overwrite: Whether an earlier result in `output_directory` may be replaced.
        model: The directory of the weights for new lesions, if not the shipped ones.
        planner: The destination of radiotherapy structures.

    Attributes:
        saved_directories: The directories with findings of scans that were closed.
    """

    def __init__(
        self,
        inputs: Inputs,
        output_directory: Path | None = None,
        *,
        overwrite: bool = False,
        model: str = "",
        planner: Planner | None = None,
    ) -> None:
        self.planner = planner or Planner()
        self._model = model
        self.screen = Screen(_DEMO, answers=(inputs,))
        self.worklist: Worklist | None = None
        self.saved_directories: list[Path] = []
        self._output_directory, self._replaces = (
            output_directory or find_unused_path(_DEFAULT_OUTPUT.resolve()),
            overwrite,
        )
        self._initial_output = self._output_directory
        self._navigation_lock = threading.RLock()
        self._is_serving = False
        self._archive = HistoryArchive()
        self._closed_scans: dict[
            Path, tuple[Inputs, ...]
        ] = {}  # the answers that opened each directory's scan
        stored = _find_stored_directory(inputs)
        if stored and (output_directory is None or output_directory.resolve() == stored.resolve()):
            if cohort := stored if is_batch(stored) else find_parent_batch(stored):
                self.worklist = Worklist(
                    cohort, lambda case: Session(_open_store(case, stays=True), model), stored
                )
                self._show_case(self.worklist, self.worklist.current)
            else:
                self._set_screen(Session(_open_store(stored), model))
            return
        _check_output(self._output_directory, overwrite)
        if stored and not is_result(stored):
            raise Refusal(
                "edited-in-place", "A course or cohort is corrected in its own directory. Leave out <out>."
            )
        if stored:
            self._set_screen(self._create_session(load(stored)))
        else:
            self._open_inputs((inputs,))

    def choose_option(self, value: str) -> None:
        """Select the option `value`, which opens a scan or leads to another question."""
        with self._navigation_lock:
            screen = self.screen
            choice = next((choice for choice in screen.choices if choice.value == value), None)
            if choice is None:
                raise Refusal(OUTDATED, "That is not one of the choices any more.")
            self.save_current()
            if choice.changes:
                self._open_inputs((*screen.answers, replace(screen.answers[-1], **choice.changes)))
            elif Path(value) in self._closed_scans:
                self._reopen_scan(Path(value))
            else:
                self._open_demo(value)

    def go_back(self) -> None:
        """Revert the last answer. Outlines made since then remain in their directory."""
        with self._navigation_lock:
            if len(self.screen.answers) > 1:
                self.save_current()
                self._open_inputs(self.screen.answers[:-1])

    def open_case(self, name: str) -> None:
        """Open the worklist's case `name`."""
        with self._navigation_lock:
            index = self._get_worklist().get_case_index(name)
            self.save_current()
            self._show_case(self._get_worklist(), index)

    def review_case(self, name: str, verdict: Review | None) -> None:
        """Record `verdict` for the displayed case `name`, and open the next case without one."""
        with self._navigation_lock:
            if self._get_worklist().case.case != name:
                raise Refusal(OUTDATED, _SCAN_CLOSED_MESSAGE)
            self.save_current()
            self._show_case(self._get_worklist(), self._get_worklist().record_verdict(verdict))
            if not self.screen.session:  # otherwise the session's first save updates them
                self._get_worklist().update_tables()

    @contextmanager
    def use_scan(self, scan_id: int) -> Iterator[tuple[Session, int]]:
        """Yield the session that contains the scan `scan_id`, and the scan's index in it.

        If the block detects that another program has changed the directory, the directory is reopened.
        """
        screen = self.screen
        if scan_id < screen.first_id:
            raise Refusal(OUTDATED, "{why}", why=screen.why)
        if not (session := screen.session) or scan_id - screen.first_id >= len(session.scans):
            raise Refusal("no-such-scan", "There is no scan with the ID {scan_id}.", scan_id=scan_id)
        try:
            yield session, scan_id - screen.first_id
        except Refusal as refusal:
            if refusal.code != CHANGED_ELSEWHERE:
                raise
            with self._navigation_lock:
                if self.screen.session is session:
                    path = (self.worklist.case.directory if self.worklist else None) or session.store.path
                    self._set_screen(
                        Session(_open_store(path, stays=True), self._model, session), why=_REOPENED_MESSAGE
                    )
            raise Refusal(OUTDATED, _REOPENED_MESSAGE) from refusal

    def save(self, session: Session) -> State:
        """Save `session`, and the cohort's tables if it is a case, and return the saved state."""
        with self._navigation_lock:
            if session is not self.screen.session:
                raise Refusal(OUTDATED, "{why}", why=self.screen.why)
            state = self._save_session(session)
        if self.worklist:
            self.worklist.tables.result()  # without the lock, so that the next case does not wait for them
        return state

    def save_current(self) -> None:
        """Save the open session, and record its directory in `saved_directories`."""
        if self.screen.session:
            with self.use_scan(self.screen.first_id) as (session, _):
                self._save_session(session)
                if (directory := session.get_saved_directory()) and directory not in self.saved_directories:
                    self.saved_directories.append(directory)

    def close(self) -> None:
        """Save the open session, on top of any changes that another program made to its directory."""
        try:
            self.save_current()
        except Refusal as refusal:
            if refusal.code != OUTDATED:
                raise
            self.save_current()
        if self.worklist:
            self.worklist.tables.result()

    def warm_up(self) -> None:
        """Enable background loading for the first click and the next case."""

        def load_all(session: Session, is_first: bool) -> None:
            if is_first:
                session.scans[-1].warm_up()
            if self.worklist:
                time.sleep(_INITIAL_RENDER_DELAY_S)
                self.worklist.prefetch_next_case()

        if session := self.screen.session:
            is_first = not (self.worklist and self._is_serving)
            threading.Thread(target=load_all, args=[session, is_first], daemon=True).start()
        self._is_serving = True

    def _save_session(self, session: Session) -> State:
        session.check_unchanged()
        state = session.save()
        if self.worklist and (session.store.poll_changes() or self.worklist.has_failed()):
            self.worklist.update_tables(0.0 if state.revision else _INITIAL_RENDER_DELAY_S)
        return state

    def _get_worklist(self) -> Worklist:
        if self.worklist is None:
            raise Refusal("no-worklist", "This is not a cohort.")
        return self.worklist

    def _set_screen(
        self, shows: Session | Question, answers: tuple[Inputs, ...] = (), why: str = _SCAN_CLOSED_MESSAGE
    ) -> None:
        previous_session = self.screen.session
        if previous_session:
            previous_session.is_closed = True
            state = previous_session.state
            self._archive.store_histories(previous_session.store.path, state.course, state.histories)
            if self.screen.answers and (directory := previous_session.get_saved_directory()):
                self._closed_scans[directory] = self.screen.answers
        if isinstance(shows, Session) and not shows.state.revision:
            histories = self._archive.pop_histories(shows.store.path, shows.state.course)
            shows.state = replace(shows.state, histories=histories)
        elif isinstance(shows, Question) and answers:
            shows = replace(shows, choices=(*self._list_return_options(), *shows.choices))
        self.screen = Screen(
            shows,
            self.screen.first_id + (len(previous_session.scans) if previous_session else 0),
            answers,
            why,
        )
        if self._is_serving:
            self.warm_up()

    def _list_return_options(self) -> list[ViewerOption]:
        """Return an option for each closed scan whose outlines are on disk, the most recent first."""
        return [
            ViewerOption(str(directory), "Return to your outlines", f"Saved in {directory.name}")
            for directory in reversed(self._closed_scans)
            if is_result(directory)
        ]

    def _reopen_scan(self, directory: Path) -> None:
        """Open the outlines in `directory` again, with the answers that first led to their scan."""
        self._set_screen(Session(ResultStore(directory), self._model), self._closed_scans[directory])

    def _show_case(self, cases: Worklist, index: int) -> None:
        try:
            self._set_screen(cases.open_case(index))
        except Refusal as refusal:
            self._set_screen(Question(f"{cases.case.case} cannot be shown", format_for_page(refusal)))

    def _get_free_output(self) -> Path:
        """Return the output directory, or a new sibling if it contains the findings of a closed scan."""
        if self._output_directory.resolve() in self.saved_directories:
            self._output_directory, self._replaces = find_unused_path(self._initial_output), False
        return self._output_directory

    def _create_session(self, result: Result) -> Session:
        """Create a session for `result`, which is not yet in the output directory."""
        return Session(ResultStore(self._get_free_output(), result, replaces=self._replaces), self._model)

    def _open_inputs(self, answers: tuple[Inputs, ...]) -> None:
        if answers[-1] == Inputs():
            self._set_screen(_DEMO, answers)
            return
        for directory, earlier_answers in self._closed_scans.items():
            if earlier_answers[-1] == answers[-1] and is_result(directory):
                self._reopen_scan(directory)
                return
        try:
            self._set_screen(self._create_session(Result(open_scan(answers[-1]), ())), answers)
        except OpenChoice as choice:
            self._set_screen(_create_series_question(choice), answers)

    def _open_demo(self, name: str) -> None:
        """Open the demo scan `name`, which is saved with the result so that the result can be reopened."""
        from lesionfield.api.demo import write_demo_scan

        phantom = write_demo_scan(name, directory := find_unused_path(self._get_free_output() / "demo-scan"))
        session = self._create_session(Result(open_scan(inputs := Inputs((str(directory),))), ()))
        session.scans[0].display.start = phantom.click
        self._set_screen(session, (Inputs(), inputs))


def _create_series_question(choice: OpenChoice) -> Question:
    """Create the question that selects one of the candidate series of `choice`."""
    choices = (
        ViewerOption(
            str(sorted(candidate.changes.items())), candidate.title, candidate.description, candidate.changes
        )
        for candidate in choice.candidates
    )
    return Question("Choose what to open", format_for_page(choice.question), tuple(choices))


def _open_store(directory: Path, *, stays: bool = False) -> ResultStore:
    """Open the result in `directory` or, if it is a visit, its whole course."""
    course = directory if is_course(directory) else find_parent_course(directory)
    return CourseStore(course, directory) if course else ResultStore(directory, stays=stays)


def _check_output(output_directory: Path, overwrite: bool) -> None:
    """Raise `Refusal` at start-up if the first edit could not be saved to `output_directory`."""
    nearest = next(
        directory
        for directory in (output_directory.resolve(), *output_directory.resolve().parents)
        if directory.exists()
    )
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise Refusal(
            "cannot-write",
            "Cannot write {path}. Name another directory with <out>.",
            path=str(output_directory),
        )
    if is_course(output_directory) or is_batch(output_directory):
        raise Refusal(
            "holds-course",
            "{path} holds a course or cohort. Name another directory with <out>.",
            path=str(output_directory),
        )
    if is_result(output_directory) and not overwrite:
        raise Refusal(
            "holds-result",
            "{path} holds a result. Go on with it with 'lesionfield view {path}', name another directory, "
            "or add <overwrite=True>.",
            path=str(output_directory),
        )
    if not overwrite and (
        file := next((file for name in OWNED_PATTERNS for file in output_directory.glob(name)), None)
    ):
        raise Refusal(
            "would-replace",
            "Saving would replace {path}. Name another directory, or add <overwrite=True>.",
            path=str(file),
        )


def _find_stored_directory(inputs: Inputs) -> Path | None:
    """Return the directory of the result, course or cohort that `inputs` names, or None."""
    if len(inputs.paths) != 1:
        return None
    path = Path(inputs.paths[0])
    directory = get_result_directory(path)
    if not (is_result(directory) or is_course(directory) or is_batch(directory)):
        return None
    if inputs != Inputs(inputs.paths):
        raise Refusal(
            "options-with-result",
            "{path} is a result, which says how its scan is read. Leave out the scan's options.",
            path=str(directory),
        )
    return directory
