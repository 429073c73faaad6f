"""Lazily decoded voxel arrays with a process-wide LRU slice cache."""

import itertools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import numpy as np

from lesionfield.model import Volume

_ACTIVE_IMAGE_COUNT = 4  # the PET and CT of two visits
_IDLE_CACHE_BYTES = 24 * 2**20  # for all other images, so that memory does not grow with the visits
CACHE_BYTES = 160 * 2**20  # for all the images of a process together

_cached_arrays: weakref.WeakSet[LazyVoxels] = weakref.WeakSet()
_lock, _access_counter = threading.Lock(), itertools.count()
_is_caching = ContextVar("is_caching", default=True)


@contextmanager
def disable_caching() -> Iterator[None]:
    """Disable cache insertion inside the context, so that a full pass over a scan evicts nothing."""
    token = _is_caching.set(False)
    try:
        yield
    finally:
        _is_caching.reset(token)


def scale_volume(volume: Volume, factor: float) -> Volume:
    """Return `volume` lazily multiplied by `factor`."""
    shape = volume.grid.shape
    return replace(volume, voxels=LazyVoxels(shape, volume.voxels.__getitem__, np.full(shape[0], factor)))


class LazyVoxels:
    """A thread-safe, read-only array that keeps only recently used slices in memory.

    Args:
        shape: Slices, rows and columns.
        decode: Returns the stored values of the slice at an index.
        slopes: The rescale slope of each slice.
        intercepts: The rescale intercept of each slice. Without either, values keep their stored dtype.
    """

    def __init__(
        self,
        shape: tuple[int, int, int],
        decode: Callable[[int], np.ndarray],
        slopes: np.ndarray | None = None,
        intercepts: np.ndarray | None = None,
    ) -> None:
        self.shape = shape
        self._decode = decode
        self._slopes = None if slopes is None else np.asarray(slopes, np.float32)
        self._intercepts = None if intercepts is None else np.asarray(intercepts, np.float32)
        self._cache: OrderedDict[int, np.ndarray] = OrderedDict()
        self._cached_bytes = self._last_use = 0

    def __getitem__(self, key: Any, /) -> np.ndarray:
        slice_key, *plane_keys = key if isinstance(key, tuple) else (key,)
        plane_key = tuple(plane_keys)
        selected = np.arange(self.shape[0])[slice_key]
        indices = np.atleast_1d(selected)
        sample = self._get_plane(int(indices[0]) if indices.size else 0)[plane_key]
        is_scaled = self._slopes is not None or self._intercepts is not None
        output = np.empty((indices.size, *sample.shape), np.float32 if is_scaled else sample.dtype)
        for position, index in enumerate(indices.tolist()):
            output[position] = self._get_plane(index)[plane_key] if position else sample
        per_slice = (-1, *[1] * sample.ndim)
        if self._slopes is not None:
            output *= self._slopes[indices].reshape(per_slice)
        if self._intercepts is not None:
            output += self._intercepts[indices].reshape(per_slice)
        return output if selected.ndim else output[0]

    def _get_plane(self, index: int) -> np.ndarray:
        with _lock:
            self._last_use = next(_access_counter)
            if (plane := self._cache.get(index)) is not None:
                self._cache.move_to_end(index)
                return plane
        plane = self._decode(index)
        if not _is_caching.get():
            return plane
        with _lock:
            self._cache[index], self._last_use = plane, next(_access_counter)
            self._cached_bytes = len(self._cache) * plane.nbytes
            _cached_arrays.add(self)
            _evict_cache_entries()
        return plane


def _evict_cache_entries() -> None:
    """Evict slices, least recently used array first, until both byte limits hold."""
    arrays = sorted(_cached_arrays, key=lambda voxels: voxels._last_use)
    for group, max_bytes in ((arrays[:-_ACTIVE_IMAGE_COUNT], _IDLE_CACHE_BYTES), (arrays, CACHE_BYTES)):
        excess = sum(voxels._cached_bytes for voxels in group) - max_bytes
        for voxels in group if excess > 0 else ():
            while voxels._cache and excess > 0:
                freed = voxels._cache.popitem(last=False)[1].nbytes
                voxels._cached_bytes -= freed
                excess -= freed
            if not voxels._cache:
                _cached_arrays.discard(voxels)
