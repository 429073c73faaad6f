"""Stations of a whole-body MR scan: slabs at successive table positions, each with a separate gain.

Each slice of the joined image comes from one station, with all its b-values, and a station has one gain for
all b-values. Joining therefore changes no voxel's ADC.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from lesionfield.io.dicom.injection import get_acquisition_time
from lesionfield.io.dicom.slices import Slice
from lesionfield.io.dicom.stacks import deduplicate_slices, get_rescale, group_by_position
from lesionfield.model import Volume

Level = list[Slice]
"""The slices at one position."""

_MAX_OVERLAP = 0.7  # of the shorter slab. With more, they are repeats of one station.
_MAX_GAP = 2.5  # slices, from the last of one station to the first of the next
_LATTICE_TOLERANCE = 0.05  # of the spacing
_MIN_EXCLUSIVE_SLICES = 2
_FEATURE_TOLERANCE = 0.5  # mm, seconds or acquisitions


def compute_heights_mm(slices: Sequence[Slice]) -> np.ndarray:
    """Return the coordinates of parallel `slices` along their normal."""
    normal = np.cross(slices[0].orientation[:3], slices[0].orientation[3:])
    return np.array([slice_.position for slice_ in slices]) @ normal


def are_staggered(slab: Sequence[Slice], other: Sequence[Slice]) -> bool:
    """Return whether `slab` and `other` are parallel and overlap by less than `_MAX_OVERLAP`."""
    if not slab[0].is_parallel_to(other[0]):
        return False
    first, second = compute_heights_mm(slab), compute_heights_mm(other)
    overlap_mm = min(first.max(), second.max()) - max(first.min(), second.min())
    return bool(overlap_mm < _MAX_OVERLAP * min(np.ptp(first), np.ptp(second)) - 0.1)


def is_continuation(upper: Sequence[Slice], lower: Sequence[Slice]) -> bool:
    """Return whether the slab `upper` continues `lower` along the normal."""
    if not are_staggered(lower, upper):
        return False
    below, above = compute_heights_mm(lower), compute_heights_mm(upper)
    step_mm = np.diff(np.sort(below)).max(initial=0)
    return bool(below.min() < above.min() <= below.max() + _MAX_GAP * step_mm)


def split_stations(slices: Sequence[Slice], get_encoding: Callable[[Slice], Hashable]) -> list[list[Slice]]:
    """Split one series into its overlapping stations, in ascending order. Most series have one.

    Args:
        slices: Parallel slices.
        get_encoding: Returns a slice's b-value and direction, which each station has at each position.
    """
    runs = _find_evenly_spaced_runs(group_by_position(slices))
    stations = [
        [slice_ for level in station for slice_ in level]
        for run in runs
        for station in _split_at_overlaps(run, get_encoding)
    ]
    is_chain = all(is_continuation(upper, lower) for lower, upper in itertools.pairwise(stations))
    return stations if is_chain else [list(slices)]


def _find_evenly_spaced_runs(levels: list[Level]) -> list[list[Level]]:
    """Split `levels` into interleaved lattices, each of which belongs to a different station."""
    heights = compute_heights_mm([level[0] for level in levels])
    step_mm = heights[1] - heights[0] if len(levels) > 2 else 0
    runs: list[list[int]] = []
    for index, height in enumerate(heights):
        run = next(
            (run for run in runs if abs(height - heights[run[-1]] - step_mm) < _LATTICE_TOLERANCE * step_mm),
            None,
        )
        runs.append([index]) if run is None else run.append(index)
    do_interleave = all(upper[0] < lower[-1] for lower, upper in itertools.pairwise(runs))
    return [[levels[index] for index in run] for run in runs] if do_interleave else [levels]


def _split_at_overlaps(levels: list[Level], get_encoding: Callable[[Slice], Hashable]) -> list[list[Level]]:
    """Split `levels` on one lattice into stations. In an overlap, each encoding occurs twice."""
    count = len(levels[0])
    segments = [
        (is_double, list(members))
        for is_double, members in itertools.groupby(levels, lambda level: len(level) == 2 * count)
    ]
    if segments[-1][0] or min(len(segments[0][1]), len(segments[-1][1])) < _MIN_EXCLUSIVE_SLICES:
        return [levels]
    stations: list[list[Level]] = [[]]
    for is_double, members in segments:
        if not is_double:
            stations[-1] += members
            continue
        if len(deduplicate_slices(members[0])) <= count:
            return [levels]
        lower, upper = _partition_overlap(members, stations[-1][-1], get_encoding)
        if any(len(level) != count for level in lower):
            return [levels]
        stations[-1] += lower
        stations.append(upper)
    return stations


def _partition_overlap(
    overlap: list[Level], below: Level, get_encoding: Callable[[Slice], Hashable]
) -> list[list[Level]]:
    """Partition `overlap` into the slices of the station that contains `below`, and the others.

    Header features are tried first, then the gain. If neither separates them, the assignment is irrelevant.
    """
    for feature in _FEATURES:
        halves = [_bisect_level(level, get_encoding, feature) for level in overlap]
        if all(
            max(map(feature, low), default=np.inf) + _FEATURE_TOLERANCE < min(map(feature, high))
            for low, high in halves
        ):
            break
    reference = np.mean([feature(slice_) for slice_ in below])
    sides = map(list, zip(*halves, strict=True))
    return sorted(sides, key=lambda side: abs(sum(map(feature, side[0])) / len(below) - reference))


def _bisect_level(
    level: Level, get_encoding: Callable[[Slice], Hashable], feature: Callable[[Slice], float]
) -> tuple[Level, Level]:
    """Split the slices of each encoding in `level` into halves with lower and higher `feature`."""
    by_encoding = defaultdict(list)
    for slice_ in sorted(level, key=feature):
        by_encoding[get_encoding(slice_)].append(slice_)
    low = [slice_ for copies in by_encoding.values() for slice_ in copies[: len(copies) // 2]]
    return low, [slice_ for slice_ in level if slice_ not in low]


def _get_acquisition_s(slice_: Slice) -> float:
    timestamp = get_acquisition_time(slice_.header)
    return timestamp.seconds if timestamp else 0.0


_FEATURES: tuple[Callable[[Slice], float], ...] = (
    lambda slice_: float(np.dot(slice_.position, slice_.orientation[:3])),
    lambda slice_: float(np.dot(slice_.position, slice_.orientation[3:])),
    _get_acquisition_s,
    lambda slice_: slice_.header.get_number("AcquisitionNumber") or 0,
    lambda slice_: float(np.log(max(slice_.decode_pixels().mean() * get_rescale(slice_.header)[0], 1e-30))),
)


def trim_overlaps(stations: Sequence[Sequence[Slice]]) -> list[list[Slice]]:
    """Trim `stations` at the middle of each overlap, because the signal fades towards a slab's ends."""
    trimmed, floor_mm = [], -np.inf
    heights = [compute_heights_mm(station) for station in stations]
    for station, station_heights, next_heights in itertools.zip_longest(stations, heights, heights[1:]):
        seam_mm = np.inf if next_heights is None else (station_heights.max() + next_heights.min()) / 2 + 0.1
        is_retained = (station_heights > floor_mm) & (station_heights < seam_mm)
        trimmed.append(list(itertools.compress(station, is_retained)))
        floor_mm = station_heights[is_retained].max(initial=floor_mm) + 0.45 * np.diff(
            np.sort(station_heights)
        ).max(initial=0)
    return trimmed


def estimate_gains(stations: Sequence[Volume]) -> list[float]:
    """Estimate the factors that scale `stations` to the first one, from the tissue in their overlaps."""
    ratios = (_estimate_gain_ratio(lower, upper) for lower, upper in itertools.pairwise(stations))
    return list(itertools.accumulate(ratios, lambda gain, ratio: gain * ratio, initial=1.0))


def _estimate_gain_ratio(lower: Volume, upper: Volume) -> float:
    """Return the median ratio of `lower` to `upper` in their overlap, or else in their end slices."""
    first = lower.grid.nearest(upper.grid.origin)[0]
    region = (slice(first, lower.grid.shape[0]), *lower.grid.whole[1:])
    below, above = lower.read(region), upper.sample(lower.grid.crop(region))
    tissue = (below > below.mean()) & (above > above.mean())
    return float(np.median(below[tissue] / above[tissue])) if tissue.any() else 1.0
