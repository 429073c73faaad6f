"""Run one job per case in this process, in worker processes or on a Dask cluster, with progress output.

A job that crashes its process does not affect other jobs.
"""

import os
import queue
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from lesionfield.cohort.outcomes import to_refusal
from lesionfield.cohort.run_cache import hash_program
from lesionfield.errors import Refusal
from lesionfield.worker import Worker, WorkerDied

MAX_JOBS = 256
_MAX_ATTEMPTS = 2
_CONNECT_TIMEOUT_S = 10


@dataclass(frozen=True)
class Workers:
    """Where the jobs run: on `jobs` processes (by default one per core), or on a Dask scheduler's workers."""

    jobs: int | None = None
    scheduler: str | None = None

    def __post_init__(self) -> None:
        if self.jobs is not None and not 1 <= self.jobs <= MAX_JOBS:
            raise Refusal(
                "bad-jobs", "<jobs> must be from 1 to {most}, got {jobs}.", most=MAX_JOBS, jobs=self.jobs
            )
        if self.jobs is not None and self.scheduler:
            raise Refusal("bad-jobs", "A cluster has its own number of workers. Give <jobs> or <scheduler>.")


def run_jobs[Job, Response](
    function: Callable[[Job], Response], jobs: Mapping[str, Job], workers: Workers, *, progress: bool
) -> dict[str, Response | Refusal]:
    """Call `function` on each of `jobs`, and return its result or error by job name."""
    crash_error = Refusal(
        "worker-died", "Its process died, perhaps for lack of memory. Run this again with fewer <jobs>."
    )
    names, responses = list(jobs), {}
    with (
        show_progress(len(jobs), is_enabled=progress) as update_progress,
        closing(
            _dispatch_jobs(partial(_run_catching_errors, function), list(jobs.values()), workers)
        ) as finished,
    ):
        for index, response in finished:
            responses[names[index]] = crash_error if response is None else response
            update_progress(len(responses), f"{len(responses)}/{len(jobs)} done")
    return responses


def _run_catching_errors[Job, Response](function: Callable[[Job], Response], job: Job) -> Response | Refusal:
    try:
        return function(job)
    except Exception as error:
        return to_refusal(error)


def _dispatch_jobs[Job](
    function: Callable[[Job], Any], jobs: Sequence[Job], workers: Workers
) -> Generator[tuple[int, Any]]:
    count = min(workers.jobs or count_cores(), len(jobs))
    if workers.scheduler:
        yield from run_on_cluster(function, jobs, workers.scheduler)
    elif count > 1:
        yield from run_in_processes(function, jobs, count)
    else:
        yield from enumerate(map(function, jobs))


@contextmanager
def show_progress(total: int, *, is_enabled: bool) -> Iterator[Callable[[int, str], None]]:
    """Yield a callback `(completed, text)` that updates a terminal bar or logs up to 20 lines."""
    if is_enabled and sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(f"0/{total} done", total=total)
            yield lambda completed, text: bar.update(task, description=text, completed=completed)
        return

    def log_progress(completed: int, text: str) -> None:
        if is_enabled and completed % max(total // 20, 10) == 0:
            print(text, file=sys.stderr, flush=True)

    yield log_progress


# Local processes


def count_cores() -> int:
    """Return the number of cores available to this process."""
    return os.process_cpu_count() or 1


def run_in_processes[Job, Response](
    function: Callable[[Job], Response], jobs: Sequence[Job], worker_count: int
) -> Iterator[tuple[int, Response | None]]:
    """Yield each job's index and result as it finishes. The result is None if it crashed two workers."""
    pending: queue.SimpleQueue[tuple[int, Job]] = queue.SimpleQueue()
    finished: queue.SimpleQueue[tuple[int, Response | None]] = queue.SimpleQueue()
    for indexed_job in enumerate(jobs):
        pending.put(indexed_job)

    def dispatch_pending(worker: Worker) -> None:
        with suppress(queue.Empty):
            while not worker.closed:
                index, job = pending.get_nowait()
                response = None
                try:
                    response = _call_with_retry(worker, function, job)
                finally:
                    finished.put((index, response))

    workers = [Worker() for _ in range(worker_count)]
    threads = [threading.Thread(target=dispatch_pending, args=(worker,), daemon=True) for worker in workers]
    try:
        for thread in threads:
            thread.start()
        for _ in jobs:
            yield _wait_for_item(finished)
    finally:
        for worker in workers:
            worker.close()


def _wait_for_item[Response](finished: queue.SimpleQueue[Response]) -> Response:
    while True:  # on Windows, Ctrl-C does not interrupt a wait without a timeout
        with suppress(queue.Empty):
            return finished.get(timeout=0.5)


def _call_with_retry[Job, Response](
    worker: Worker, function: Callable[[Job], Response], job: Job
) -> Response | None:
    for _ in range(_MAX_ATTEMPTS):
        with suppress(WorkerDied):
            return worker.call(function, job)
    return None


# Dask cluster. Its workers must see the scans and the output at the caller's paths.


def run_on_cluster[Job, Response](
    function: Callable[[Job], Response], jobs: Sequence[Job], address: str
) -> Iterator[tuple[int, Response | None]]:
    """Yield each job's index and result as it finishes. The result is None if it keeps crashing workers.

    Dask attributes a worker's crash to all tasks queued on it, so each such job is retried alone.
    """
    try:
        from distributed import Client, KilledWorker, as_completed
    except ImportError:
        template = "A cluster needs Dask. Install lesionfield's extra cluster, as in: ./install cluster"
        raise Refusal("no-dask", template) from None
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
    except OSError, ValueError:
        template = "No Dask scheduler answers at {address}. Give it as tcp://HOST:PORT."
        raise Refusal("no-scheduler", template, address=address) from None

    def submit_jobs(indices: Sequence[int]) -> Iterator[tuple[int, Any]]:
        futures = client.map(_run_task, [_Task(function, jobs[index]) for index in indices], pure=False)
        by_key = {future.key: index for index, future in zip(indices, futures, strict=True)}
        for future in as_completed(futures, loop=client.loop):
            try:
                response = future.result()
            except KilledWorker:
                response = None
            except Refusal:
                raise
            except Exception as error:
                raise Refusal(
                    "cluster-failed",
                    "The cluster at {address} failed ({cause}). Check that it is up and its workers have "
                    "lesionfield, then run this again: finished cases are kept.",
                    address=address,
                    cause=f"{type(error).__name__}: {error}",
                ) from None
            future.release()
            yield by_key[future.key], response

    with client:
        retry_indices = []
        for index, response in submit_jobs(range(len(jobs))):
            if response is None:
                retry_indices.append(index)
            else:
                yield index, response
        for index in retry_indices:
            yield from submit_jobs([index])


class _Task:
    """A job, wrapped so that Dask does not search it for tasks."""

    def __init__[Job, Response](self, function: Callable[[Job], Response], job: Job) -> None:
        self.work, self.job, self.program = function, job, hash_program()


def _run_task(task: _Task) -> object:
    if task.program != hash_program():
        template = "A worker has another release of lesionfield. Install the same one on every machine."
        raise Refusal("other-release", template)
    return task.work(task.job)
