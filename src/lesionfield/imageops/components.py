"""Connected components and holes of a mask, in 2-D or 3-D.

The implementation uses run-length encoding in NumPy: importing SciPy would add 20% to a command's time.
"""

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from lesionfield.model import Grid, Volume, Window
from lesionfield.model.grid import make_window

_MAX_CHANGE_FRACTION = 0.6  # of a label's neighbours along rows; a region two voxels wide has 0.5
_MAX_SCATTERED_LABELS = 8
_SAMPLED_VOXELS = 2**22


def label_components(mask: np.ndarray, *, diagonal: bool = False) -> tuple[np.ndarray, int]:
    """Label the components of `mask` from 1, in raster order, and return the labels and their count.

    Voxels are connected through faces and, if `diagonal`, also through edges and corners.
    """
    runs = _RunLengthMask(mask, diagonal)
    numbers = np.cumsum(runs.roots == np.arange(len(runs.roots)), dtype=np.int32)
    return runs.decode_values(numbers[runs.roots]), int(numbers.max(initial=0))


def extract_components(
    mask: np.ndarray, min_voxels: float = 1, *, diagonal: bool = False
) -> list[tuple[Window, np.ndarray]]:
    """Return the bounding box and cropped mask of each component of `mask` with at least `min_voxels`."""
    runs = _RunLengthMask(mask, diagonal=diagonal)
    starts, lengths = runs.get_spans()
    sizes, extracted = np.bincount(runs.roots, lengths), []
    selected = np.flatnonzero(sizes[runs.roots] >= min_voxels)
    selected = selected[np.argsort(runs.roots[selected], kind="stable")]
    for component_runs in (
        np.split(selected, np.flatnonzero(np.diff(runs.roots[selected])) + 1) if selected.size else ()
    ):
        first, last = (
            starts[component_runs],
            starts[component_runs] + np.outer(lengths[component_runs], (0, 0, 1)),
        )
        low = first.min(axis=0)
        steps = np.zeros(last.max(axis=0) - low + 1, np.int8)
        steps[tuple((first - low).T)], steps[tuple((last - low).T)] = 1, -1
        voxels = steps.cumsum(axis=2, dtype=np.int8)[..., :-1] > 0
        extracted.append((make_window(low, low + voxels.shape), voxels))
    return extracted


def keep_largest_component(mask: np.ndarray) -> np.ndarray:
    """Return the largest face-connected component of `mask`. An empty mask is returned unchanged."""
    labels, count = label_components(mask)
    return labels == np.bincount(labels[mask]).argmax() if count else mask


def select_components(mask: np.ndarray, voxels: ArrayLike) -> np.ndarray:
    """Return the face-connected components of `mask` that contain the foreground indices `voxels`."""
    runs = _RunLengthMask(mask, diagonal=False)
    seeds = (np.array(voxels, np.intp).reshape(-1, mask.ndim) + 1) @ runs.strides
    is_selected = np.zeros(len(runs.roots), bool)
    is_selected[runs.roots[runs.find_runs(seeds)]] = True
    return runs.decode_values(is_selected[runs.roots])


def select_components_near(mask: np.ndarray, grid: Grid, points: Iterable[ArrayLike]) -> np.ndarray:
    """Return the face-connected components of `mask` that contain `points` or are nearest to them."""
    return select_components(
        mask, [find_nearest_mask_voxel(mask, grid, point) for point in points] if mask.any() else []
    )


def find_nearest_mask_voxel(mask: np.ndarray, grid: Grid, point: ArrayLike) -> tuple[int, ...]:
    """Return the index of the voxel of the non-empty `mask` that is nearest to `point`."""
    if mask[voxel := grid.nearest(point)]:
        return voxel
    distances_mm = np.where(mask, grid.distances_mm(point), np.inf)
    return tuple(map(int, np.unravel_index(distances_mm.argmin(), mask.shape)))


def find_label_bounding_boxes(labels: np.ndarray) -> dict[int, Window]:
    """Return the bounding box of each non-zero value of `labels`, in ascending order."""
    flat, width = labels.ravel(), labels.shape[2]
    is_start = np.concatenate([[True], flat[1:] != flat[:-1]])
    is_start[::width] = True
    starts = np.flatnonzero(is_start)
    ends, foreground = np.append(starts[1:], flat.size) - 1, np.flatnonzero(flat[starts])
    foreground = foreground[np.argsort(flat[starts[foreground]], kind="stable")]
    values, group_starts = np.unique(flat[starts[foreground]], return_index=True)
    low, high = (
        extreme.reduceat(np.transpose(np.unravel_index(positions[foreground], labels.shape)), group_starts)
        for extreme, positions in ((np.minimum, starts), (np.maximum, ends))
    )
    return dict(zip(values.tolist(), map(make_window, low, high + 1, strict=True), strict=True))


def has_grey_levels(labels: np.ndarray) -> bool:
    """Return whether the non-zero values of `labels` are intensities rather than labels.

    A label forms a region, so neighbouring voxels mostly share it. In a blurred mask or an image they differ.
    """
    if labels.max(initial=0) <= _MAX_SCATTERED_LABELS:
        return False
    rows = labels[:, :: 1 + labels.size // _SAMPLED_VOXELS]
    left, right = rows[..., :-1], rows[..., 1:]
    is_pair = (left > 0) & (right > 0)
    _, index, pair_counts = np.unique(left[is_pair], return_inverse=True, return_counts=True)
    change_counts = np.bincount(index, left[is_pair] != right[is_pair])
    scattered_count = np.count_nonzero(change_counts > _MAX_CHANGE_FRACTION * pair_counts)
    return bool(scattered_count > max(_MAX_SCATTERED_LABELS, len(pair_counts) / 2))


def fill_holes(mask: np.ndarray) -> np.ndarray:
    """Return `mask` with its closed cavities filled."""
    runs_per_row = np.count_nonzero(mask[..., 1:] > mask[..., :-1], axis=-1) + mask[..., 0]
    if runs_per_row.max() < 2:
        return mask.copy()
    outside, inner = np.ones(np.add(mask.shape, 2), bool), (slice(1, -1),) * mask.ndim
    outside[inner] = ~mask
    return ~select_components(outside, [0] * mask.ndim)[inner]


def find_overlaps(masks: Sequence[Volume], grid: Grid) -> list[list[int]]:
    """Return, for each of `masks` on crops of `grid`, the indices of the others that overlap it."""
    return [
        [other for other in others if (masks[other].mask_on(mask.grid) & mask.array).any()]
        for mask, others in zip(masks, grid.meeting([mask.grid for mask in masks]), strict=True)
    ]


class _RunLengthMask:
    """A mask that is run-length encoded along rows. `roots` gives the first run of each run's component."""

    def __init__(self, mask: np.ndarray, diagonal: bool) -> None:
        self._shape, self._inner = [n + 1 for n in mask.shape], (slice(1, None),) * mask.ndim
        self.strides = [math.prod(self._shape[axis + 1 :]) for axis in range(mask.ndim)]
        flat = np.zeros(math.prod(self._shape) + 1, bool)
        flat[:-1].reshape(self._shape)[self._inner] = mask  # padded, so that no run wraps around an edge
        self._ends = (flat[1:] != flat[:-1]).nonzero()[0] + 1
        steps = self.strides[:-1]
        if diagonal:
            offsets = itertools.product(*((-stride, 0, stride) for stride in self.strides))
            steps = [step for step in map(sum, offsets) if step > 1]
        links = []
        for step in steps:
            adjacent = flat[:-step] & flat[step:]
            contacts = (adjacent[1:] > adjacent[:-1]).nonzero()[0] + 1
            links.append(self.find_runs(contacts + np.array([[0], [step]])))
        self.roots = _find_roots(len(self._ends) // 2, np.concatenate(links, axis=1))

    def find_runs(self, positions: np.ndarray) -> np.ndarray:
        """Return the runs that contain `positions` of the padded, flattened mask."""
        return self._ends[::2].searchsorted(positions, "right") - 1

    def get_spans(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the start index and the length of each run."""
        starts = self._ends[::2]
        return np.transpose(np.unravel_index(starts, self._shape)) - 1, self._ends[1::2] - starts

    def decode_values(self, values: np.ndarray) -> np.ndarray:
        """Return an array of the mask's shape with `values[i]` in run i and zero elsewhere."""
        segment_values = np.zeros(len(self._ends) + 1, values.dtype)
        segment_values[1::2] = values
        bounds = np.concatenate(([0], self._ends, [math.prod(self._shape)]))
        return segment_values.repeat(bounds[1:] - bounds[:-1]).reshape(self._shape)[self._inner].copy()


def _find_roots(count: int, links: np.ndarray) -> np.ndarray:
    """Return, for each of `count` runs, the lowest run that `links` connect it to (union-find)."""
    roots = np.arange(count)
    while links.size:
        np.minimum.at(roots, links.max(axis=0), links.min(axis=0))
        while (roots != (parents := roots[roots])).any():
            roots = parents
        links = roots[links]
        links = links[:, links[0] != links[1]]
    return roots
