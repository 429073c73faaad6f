"""One level of an image pyramid: a blurred, downsampled copy of an image for registration."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lesionfield.imageops.filters import apply_per_axis
from lesionfield.model import Grid, Volume, Window

Bands = tuple[tuple[float, float], ...]

SIGNAL: Bands = ((0.0, np.inf),)
DENSITY: Bands = ((-1000.0, 400.0),)
TISSUES: Bands = ((-1000.0, -400.0), (-100.0, 40.0), (100.0, 600.0))  # not air, not fat, and bone

_SLICES_PER_READ = 16


@dataclass(frozen=True, eq=False)
class PyramidLevel:
    """An image at one resolution.

    Attributes:
        grid: The voxel geometry.
        channels: The image clipped to each band and rescaled. All channels are 0 in air.
        bands: The intensity range of each channel.
    """

    grid: Grid
    channels: np.ndarray
    bands: Bands

    @classmethod
    def from_volume(
        cls, volume: Volume, spacing_mm: float, bands: Bands = SIGNAL, region: Window | None = None
    ) -> PyramidLevel:
        """Downsample `region` of `volume` to `spacing_mm`, with one channel per entry of `bands`.

        Thin slices are subsampled before decoding, as far as `spacing_mm` allows.
        """
        slices, rows, columns = region or volume.grid.whole
        source = volume.grid.crop((slices, rows, columns))
        grid = source.respaced(np.maximum(source.spacing_mm, spacing_mm))
        strides = np.maximum(spacing_mm / np.array(source.spacing_mm) / (1, 3, 3), 1).astype(int)
        strided_slices = [
            slice((n - 1) % stride // 2, n, stride) for n, stride in zip(source.shape, strides, strict=True)
        ]
        slice_weights, row_weights, column_weights = (
            _build_resampling_matrix(source, grid, axis, spacing_mm, strided_slices[axis])
            for axis in range(3)
        )
        planes, batch_size = [], _SLICES_PER_READ if strides[0] == 1 else 1
        for first_slice in range(slices.start, slices.stop)[strided_slices[0]][::batch_size]:
            voxels = volume.voxels[
                slice(first_slice, min(first_slice + batch_size, slices.stop)), rows, columns
            ]
            batch = np.asarray(voxels)[:, strided_slices[1], strided_slices[2]].astype(np.float32)
            batch[~np.isfinite(batch)] = bands[0][0]  # NaN marks voxels outside the field of view
            channels = [
                (np.clip(batch, low, high) - low) / (high - low if high < np.inf else 1)
                for low, high in bands
            ]
            planes.append(
                apply_per_axis(np.array(channels), (np.eye(len(batch)), row_weights, column_weights))
            )
        identities = [np.eye(n) for n in grid.shape[1:]]
        return cls(grid, apply_per_axis(np.concatenate(planes, axis=1), (slice_weights, *identities)), bands)

    def downsample(self, spacing_mm: float) -> PyramidLevel:
        """Downsample this level to `spacing_mm`."""
        grid = self.grid.respaced(np.maximum(self.grid.spacing_mm, spacing_mm))
        weights = [
            _build_resampling_matrix(self.grid, grid, axis, spacing_mm, slice(None)) for axis in range(3)
        ]
        return PyramidLevel(grid, apply_per_axis(self.channels, weights), self.bands)

    @cached_property
    def normalised(self) -> np.ndarray:
        """A single channel in [0, 1] that separates air, lung and organs similarly in every modality."""
        if self.bands != SIGNAL:
            return 0.7 * self.channels[:2].mean(axis=0)
        values = self.channels[0]
        root = np.sqrt(values)
        typical = float(np.median(values[root >= root.mean() * 0.999])) or 1.0
        return values / (values + typical)

    def contains(self, positions: np.ndarray) -> np.ndarray:
        """Return whether each of `positions` lies inside the grid."""
        last = np.array(self.grid.shape) - 1
        return np.all(np.abs(self.grid.to_index(positions) - last / 2) <= (last + 1) / 2, axis=-1)

    def interpolate(self, positions: np.ndarray, channel: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Interpolate `channel` at `positions` of shape (n, 3). Return the values and gradients per mm."""
        last = np.array(self.grid.shape, np.float32)[:, None] - 1
        unclipped_index = self.grid.to_index(positions).T.astype(np.float32, order="C")
        index = np.clip(unclipped_index, 0, last)
        lower_index = np.floor(index)
        (k, j, i), (dk, dj, di) = lower_index.astype(np.intp), index - lower_index
        _, _, rows, columns = self._padded.shape
        corners = np.arange(2)[:, None, None] * rows * columns + [[0, 1], [columns, columns + 1]]
        cube = self._padded[channel].take(corners[..., None] + ((k * rows + j) * columns + i))
        diff_k = cube[1] - cube[0]
        square = cube[0] + dk * diff_k
        diff_j = square[1] - square[0]
        line, diff_k = square[0] + dj * diff_j, diff_k[0] + dj * (diff_k[1] - diff_k[0])
        gradients = np.stack(
            [*(ends[0] + di * (ends[1] - ends[0]) for ends in (diff_k, diff_j)), line[1] - line[0]]
        )
        values = line[0] + di * gradients[2]
        gradients *= unclipped_index == index
        return values, gradients.T @ np.linalg.inv(self.grid.steps).T

    @cached_property
    def _padded(self) -> np.ndarray:
        return np.pad(self.channels, [(0, 0), *[(0, 1)] * 3], mode="edge")


def _build_resampling_matrix(
    source: Grid, target: Grid, axis: int, spacing_mm: float, source_slice: slice
) -> np.ndarray:
    """Build the matrix that blurs and resamples `axis` from `source` to the concentric grid `target`."""
    source_mm, target_mm = (
        (np.arange(grid.shape[axis]) - (grid.shape[axis] - 1) / 2) * grid.spacing_mm[axis]
        for grid in (source, target)
    )
    squared = ((target_mm[:, None] - source_mm[source_slice]) / (0.6 * spacing_mm)) ** 2
    # Truncate the kernel, because denormal numbers slow down the matrix products.
    weights = np.exp(-np.minimum(squared, 25) / 2) * (squared < 25)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
