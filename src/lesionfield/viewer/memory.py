"""Limits the server's memory. Without this, a whole-body worklist took 940 MB, much of it free heap."""

import ctypes
import platform

from lesionfield.io import voxels

_CACHE_BYTES = 112 * 2**20  # of decoded slices: those around the displayed slice, and those of one outline
_M_ARENA_MAX = -8
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def limit_memory() -> None:
    """Shrink the slice cache, and use one malloc arena for all threads. Call before starting threads."""
    voxels.CACHE_BYTES = _CACHE_BYTES
    if _GLIBC:
        _GLIBC.mallopt(_M_ARENA_MAX, 1)


def release_memory() -> None:
    """Return the heap's free pages to the system, after a pass over a whole scan."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
