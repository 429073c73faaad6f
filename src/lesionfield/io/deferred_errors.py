"""Validation errors that reject a new scan but must not prevent a stored result from opening.

An earlier release may have accepted the scan. Its outlines then open without intensity measurements.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from lesionfield.errors import Refusal

_collected_errors: ContextVar[list[Refusal] | None] = ContextVar("collected_errors", default=None)


def raise_or_collect(refusal: Refusal) -> None:
    """Raise `refusal`, or append it to the list of an enclosing `collect_validation_errors`."""
    if (errors := _collected_errors.get()) is None:
        raise refusal
    errors.append(refusal)


@contextmanager
def collect_validation_errors() -> Iterator[list[Refusal]]:
    """Yield a list that collects the deferrable errors of scans opened inside the context."""
    errors: list[Refusal] = []
    token = _collected_errors.set(errors)
    try:
        yield errors
    finally:
        _collected_errors.reset(token)
