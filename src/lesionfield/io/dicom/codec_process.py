"""Runs the JPEG codecs in a child process, because corrupt data can crash them."""

import atexit
import faulthandler
import os
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from lesionfield.worker import Worker, WorkerDied

_TIMEOUT_S = 60  # for one frame


class CodecError(Exception):
    """The frame is damaged, or no codec can decode it."""


def decode_frame(syntax: str, frame: bytes, options: dict[str, Any]) -> np.ndarray:
    """Decode the compressed `frame` in transfer `syntax`, with pydicom's decoding `options`."""
    with suppress(WorkerDied):
        if (values := _get_worker(os.getpid()).call(_decode_in_worker, syntax, frame, options)) is not None:
            return values
    raise CodecError


@cache
def _get_worker(parent_pid: int) -> Worker:
    """Return the worker for `parent_pid`. A forked process must not use its parent's worker."""
    worker = Worker(quiet=True)
    atexit.register(worker.close)
    return worker


def _decode_in_worker(syntax: str, frame: bytes, options: dict[str, Any]) -> np.ndarray | None:
    from pydicom import uid
    from pydicom.encaps import encapsulate
    from pydicom.pixels import get_decoder

    if syntax == uid.JPEGExtended12Bit and options["bits_stored"] > 8:
        syntax = uid.JPEGLossless  # bypasses pydicom's check; GDCM detects the process from the stream
    faulthandler.dump_traceback_later(_TIMEOUT_S, exit=True)
    try:
        return get_decoder(syntax).as_array(encapsulate([frame]), index=0, raw=True, **options)[0]
    except Exception:  # the exception classes depend on the codec
        return None
    finally:
        faulthandler.cancel_dump_traceback_later()
