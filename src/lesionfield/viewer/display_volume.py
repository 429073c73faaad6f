"""An in-memory copy of an image for display, since a coronal plane needs a row of every slice."""

import math
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np

from lesionfield.errors import Refusal
from lesionfield.io.voxels import disable_caching
from lesionfield.model import Grid, Volume, Window

_OVERVIEW_SLICES = 40
_MAX_VOXELS = 2**26  # a larger image is cached at a lower resolution within its slices
_FULL_RESOLUTION_SLICES = 40  # on each side of the slice in use; `SHARP_STEP` in Plane.tsx is at most this


class DisplayVolume:
    """A thread-safe copy of an image whose slices are decoded on demand.

    It is for display only: values may be rounded to `dtype`, and an unreadable slice is zero.
    A whole-body CT is cached at half resolution, which takes 80 MB instead of 315. Its native slices, and
    other planes near the current slice, are still read from the original voxels.
    """

    def __init__(
        self, image: Volume, dtype: type[np.floating] = np.float32, max_voxels: int = _MAX_VOXELS
    ) -> None:
        self.grid = image.grid
        self._image = image
        self._step = math.ceil(math.sqrt(image.grid.size / max_voxels))
        slices, rows, columns = image.grid.shape
        self._values = np.zeros((slices, -(-rows // self._step), -(-columns // self._step)), dtype)
        self._is_decoded = np.zeros(slices, bool)
        self._prefetched_range = range(0)
        self._lock = threading.Lock()

    def decode_all(self, wait: Callable[[], object] = tuple) -> Volume:
        """Decode all slices and return the copy. `wait` is called before each slice."""
        for index in np.flatnonzero(~self._is_decoded).tolist():
            wait()
            self._decode_slices([index])
        grid, bin_size = self.grid, np.array([1, self._step, self._step])
        origin = grid.to_patient((bin_size - 1) / 2)
        return Volume(
            Grid.of(self._values.shape, bin_size * grid.spacing_mm, origin, grid.axes), self._values
        )

    def prefetch_slices(self, near: int, wait: Callable[[], object] = tuple) -> None:
        """Load the original slices around `near` into the reader's cache, which speeds up a click there."""
        for index in (band := self._get_slice_range(near)):
            wait()
            self._read_original((slice(index, index + 1), slice(0, 1), slice(0, 1)))
        self._prefetched_range = band

    def read_region(self, window: Window, near: int = 0) -> tuple[Volume, bool]:
        """Return the voxels in `window`, and whether `decode_all` and `prefetch_slices` would refine them."""
        slices, rows, columns = (np.arange(n)[side] for n, side in zip(self.grid.shape, window, strict=True))
        if self._step > 1 and len(slices) <= 2:
            return Volume(self.grid.crop(window), self._read_original(window)), False
        if coarse := bool(np.count_nonzero(~self._is_decoded[slices]) > 2 * _OVERVIEW_SLICES):
            stride = math.ceil(len(slices) / _OVERVIEW_SLICES)
            slices = slices[
                np.minimum((np.arange(len(slices)) + stride // 2) // stride, (len(slices) - 1) // stride)
                * stride
            ]
        self._decode_slices(np.unique(slices[~self._is_decoded[slices]]))
        values = self._values[np.ix_(slices, rows // self._step, columns // self._step)]
        first, prefetched = window[0].start, self._prefetched_range
        if (start := max(prefetched.start, first)) < (stop := min(prefetched.stop, window[0].stop)):
            values[start - first : stop - first] = self._read_original((slice(start, stop), *window[1:]))
        return Volume(self.grid.crop(window), values), coarse or prefetched != self._get_slice_range(near)

    def _get_slice_range(self, near: int) -> range:
        slices = range(len(self._is_decoded) * (self._step > 1))
        return slices[max(near - _FULL_RESOLUTION_SLICES, 0) : near + _FULL_RESOLUTION_SLICES]

    def _read_original(self, window: Window) -> np.ndarray:
        with suppress(Refusal):
            values = self._image.voxels[window]
            return np.where(np.abs(values) <= np.finfo(self._values.dtype).max, values, 0)
        return np.zeros(self.grid.crop(window).shape, np.float32)

    def _decode_slices(self, indices: Iterable[int]) -> None:
        step, (_, rows, columns) = self._step, self._values.shape
        for index in indices:
            with self._lock, disable_caching():
                if not self._is_decoded[index]:
                    [values] = self._read_original((slice(index, index + 1), *self.grid.whole[1:]))
                    padding = (0, rows * step - values.shape[0]), (0, columns * step - values.shape[1])
                    values = np.pad(values.astype(np.float32, copy=False), padding, "edge")
                    self._values[index] = (
                        sum(values[i::step, j::step] for i, j in np.ndindex(step, step)) / step**2
                    )
                    self._is_decoded[index] = True
