"""A child process that executes functions, so that a crash fails only the current call.

The library pools are unsuitable. `multiprocessing` re-runs the caller's script unless it has a `__main__`
guard. In `ProcessPoolExecutor` and loky one dead worker fails every pending job, and a busy worker outlives
a killed parent.
"""

import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO

_SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"),
    "1",
)
_BOOTSTRAP_CODE = (
    f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve_requests; serve_requests()"
)


class WorkerDied(Exception):
    """The worker process exited before it responded."""


class Worker:
    """One process, started on first use and restarted after it dies. It exits with its parent.

    Args:
        quiet: Discard the process's output, which otherwise goes to standard error.
    """

    def __init__(self, *, quiet: bool = False) -> None:
        self.closed = False
        self._quiet = quiet
        self._process: subprocess.Popen[bytes] | None = None
        self._call_lock, self._process_lock = threading.Lock(), threading.Lock()

    def call[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Return `function(*arguments)` from the process, which exits if the importable `function` raises."""
        request = pickle.dumps((function, arguments))
        with self._call_lock:
            if (previous := self._process) and previous.poll() is not None:
                self._kill_process()
            try:
                process = self._ensure_process()
                assert process.stdin and process.stdout
                process.stdin.write(request)
                process.stdin.flush()
                return pickle.load(process.stdout)
            except EOFError, OSError, ValueError, pickle.UnpicklingError:
                self._kill_process()
                raise WorkerDied from None
            except BaseException:  # Ctrl-C: an unread response would be returned by the next call
                self._kill_process()
                raise

    def close(self) -> None:
        """Terminate the process permanently, even during another thread's call."""
        self.closed = True
        self._kill_process()

    def _ensure_process(self) -> subprocess.Popen[bytes]:
        with self._process_lock:
            if self.closed:
                raise EOFError
            self._process = self._process or subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP_CODE, *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL if self._quiet else None,
                env=_SINGLE_THREAD_ENVIRONMENT | os.environ,
                start_new_session=True,  # Ctrl-C reaches the parent alone
            )
            return self._process

    def _kill_process(self) -> None:
        with self._process_lock:
            process, self._process = self._process, None
            if process is not None:
                with suppress(OSError), process:  # closes the pipes and waits
                    process.kill()


def serve_requests() -> None:
    """Run in the child: execute requests from standard input until it closes."""
    request_stream, response_stream = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # library output must not enter the pipe
    pending: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_read_requests, args=(request_stream, pending), daemon=True).start()
    try:
        while True:
            function, arguments = pending.get()
            pickle.dump(function(*arguments), response_stream)
            response_stream.flush()
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        os._exit(1)  # a normal exit would block on the reader thread


def _read_requests(request_stream: BinaryIO, pending: queue.SimpleQueue[Any]) -> None:
    try:
        while True:
            pending.put(pickle.load(request_stream))
    finally:
        os._exit(0)
