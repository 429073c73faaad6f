"""The inner loops of the published methods, compiled by Numba on first import and cached on disk.

Each kernel has one signature, so that it is compiled once, and runs on one thread, so that its result does
not depend on the machine's cores.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from numba import njit


def kernel(signature: str | None = None, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return Numba's `njit` decorator, with a disk cache if any cache directory is writable.

    A kernel without a `signature` is called only by other kernels, and is cached as a part of them.
    """
    jit = partial(njit, signature, nogil=True, error_model="numpy", **options)

    def compile_function(function: Callable[..., Any]) -> Any:
        try:
            return jit(cache=signature is not None)(function)
        except RuntimeError, OSError:  # no directory is writable, or its disk is full
            return jit()(function)

    return compile_function
