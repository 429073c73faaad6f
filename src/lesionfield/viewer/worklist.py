"""The cases of a `batch` output, to be reviewed one after the other."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from lesionfield.cohort.batch_tables import update_tables
from lesionfield.cohort.review import WorkItem, build_worklist, set_review
from lesionfield.errors import Refusal
from lesionfield.model.lesion import Review
from lesionfield.viewer.memory import release_memory
from lesionfield.viewer.session import Session


class Worklist:
    """The cases, flagged ones first. The case after the displayed one is prefetched.

    Args:
        output_directory: The output of `batch`.
        open_session: Opens a case's directory.
        start: The directory of the initial case. By default it is the first without a verdict.

    Attributes:
        cases: The cases, in their initial order.
        current: The index of the displayed case.
        tables: The latest update of the cohort's tables.
    """

    def __init__(
        self, output_directory: Path, open_session: Callable[[Path], Session], start: Path | None = None
    ) -> None:
        self.out, self.cases = output_directory, build_worklist(output_directory)
        start_indices = (
            n
            for n, item in enumerate(self.cases)
            if start and item.directory and item.directory.samefile(start)
        )
        self.current = next(start_indices, self._find_next_unreviewed(-1) or 0)
        self._open_session = open_session
        self._opener, self._writer = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self.tables: Future[None] = self._writer.submit(lambda: None)
        self._prefetched: dict[int, Future[Session]] = {}

    @property
    def case(self) -> WorkItem:
        """The displayed case."""
        return self.cases[self.current]

    def get_case_index(self, name: str) -> int:
        """Return the index of the case `name`."""
        for index, item in enumerate(self.cases):
            if item.case == name:
                return index
        raise Refusal("no-such-case", "There is no case named {name!r}.", name=name)

    def open_case(self, index: int) -> Session:
        """Open the case at `index`. Raises `Refusal` with the cause if it failed or its files are missing."""
        self.current, prefetched = index, self._prefetched.pop(index, None)
        session = prefetched.result() if prefetched and not prefetched.exception() else None
        return session if session and session.store.is_unchanged() else self._create_session(index)

    def prefetch_next_case(self) -> None:
        """Open the next case and decode its initial planes in the background."""
        index = self._find_next_unreviewed(self.current) or self.current + 1
        if index < len(self.cases) and index not in self._prefetched:
            for stale in self._prefetched.values():
                stale.cancel()
            self._prefetched = {
                index: self._opener.submit(lambda: self._create_session(index).preload_slices())
            }

    def record_verdict(self, verdict: Review | None) -> int:
        """Record `verdict` for the displayed case, and return the index of the next case without one."""
        set_review(self.out, self.case.case, verdict)
        self.cases = [replace(item, review=verdict) if item is self.case else item for item in self.cases]
        next_index = self._find_next_unreviewed(self.current) if verdict else None
        return self.current if next_index is None else next_index

    def update_tables(self, delay_s: float = 0.0) -> None:
        """Synchronise the cohort's tables and `cases` with the case directories, after `delay_s`."""

        def update() -> None:
            time.sleep(delay_s)
            before = self.cases
            update_tables(self.out)
            release_memory()
            current_items = {item.case: item for item in build_worklist(self.out)}
            if self.cases is before:
                self.cases = [current_items.get(item.case, item) for item in before]

        self.tables = self._writer.submit(update)

    def has_failed(self) -> bool:
        """Return whether writing the tables failed, for example because another program locks one."""
        return self.tables.done() and self.tables.exception() is not None

    def _find_next_unreviewed(self, after: int) -> int | None:
        indices = (*range(after + 1, len(self.cases)), *range(max(after, 0)))
        return next((index for index in indices if self.cases[index].review is None), None)

    def _create_session(self, index: int) -> Session:
        case = self.cases[index]
        if case.directory is None:
            raise Refusal("case-failed", "{cause}", cause=case.error)
        return self._open_session(case.directory)
