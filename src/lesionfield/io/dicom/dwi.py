"""Groups diffusion series into acquisitions, and joins each acquisition into b-images."""

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from lesionfield.errors import Message, Refusal
from lesionfield.io.dicom import stations, tags, weighting
from lesionfield.io.dicom.catalogue import SeriesEntry, format_keys
from lesionfield.io.dicom.slices import Slice
from lesionfield.io.dicom.stacks import SliceStack, deduplicate_slices, get_rescale, group_by_position
from lesionfield.io.diffusion import (
    WeightedVolume,
    build_b_images,
    group_shells,
    has_common_gain,
    split_pairs,
)
from lesionfield.io.voxels import LazyVoxels
from lesionfield.model import BImage, Grid, Volume
from lesionfield.model.flags import Flag

Entries = Sequence[SeriesEntry]

_MAP_TITLE = re.compile(r"(?i)adc|apparent|calc|synth|comput|(?<![a-z])(c-?dwi|cb\d|(col)?fa|exp)(?![a-z])")
_NOISE_MARGIN = 0.9  # b = 0 may seem a little darker than a very low b-value
_MAX_CENTRE_DISTANCE_MM = 25.0  # between series with the same slice prescription
_MAX_EXCLUDED_FRACTION = 0.3  # of a joined series' slices


def group_acquisitions(entries: Entries) -> list[list[SeriesEntry]]:
    """Group `entries` into diffusion scans. A scan may have one series per b-value, pair or station."""
    groups: list[list[SeriesEntry]] = []
    for entry in entries:
        group = next((group for group in groups if _has_same_prescription(entry, group[0])), None)
        groups.append([entry]) if group is None else group.append(entry)
    scans = [scan for group in groups for scan in _split_into_scans(_filter_acquired(group))]
    scans = [scan for scan in scans if any(entry.problem or max(entry.shells) > 0 for entry in scan)]
    return merge_station_groups([scan for scan in scans if not all(map(_is_titled_as_map, scan))] or scans)


def merge_station_groups(scans: Sequence[Entries]) -> list[list[SeriesEntry]]:
    """Merge `scans` that are consecutive stations with the same protocol."""

    def is_continuation(upper: Entries, lower: Entries) -> bool:
        protocols = [
            [(e.study, e.frame_of_reference, e.shells, e.echo_ms) for e in scan] for scan in (lower, upper)
        ]
        return protocols[0] == protocols[1] and stations.is_continuation(upper[0].slices, lower[0].slices)

    readable = [scan for scan in scans if all(entry.slices for entry in scan)]
    links = [
        (lower, upper)
        for lower, upper in itertools.permutations(readable, 2)
        if is_continuation(upper, lower)
    ]
    chains = [list(scan) for scan in scans]
    for lower, upper in links:
        # A repeated station is ambiguous, so it is not linked into any chain.
        if not any(
            _is_repeat(scan, other) for scan in (lower, upper) for other in readable if other is not scan
        ):
            first, second = (next(chain for chain in chains if scan[0] in chain) for scan in (lower, upper))
            if first is not second:
                first += second
                chains.remove(second)
    return chains


def _is_repeat(first: Entries, other: Entries) -> bool:
    protocols = [[(entry.shells, entry.echo_ms) for entry in scan] for scan in (first, other)]
    return protocols[0] == protocols[1] and _has_same_prescription(first[0], other[0])


def _has_same_prescription(first: SeriesEntry, other: SeriesEntry) -> bool:
    if not (first.slices and other.slices):
        return False
    centres = (np.mean([slice_.position for slice_ in entry.slices], axis=0) for entry in (first, other))
    return (
        (first.study, first.frame_of_reference) == (other.study, other.frame_of_reference)
        and first.slices[0].is_parallel_to(other.slices[0])
        and math.dist(*centres) < _MAX_CENTRE_DISTANCE_MM
        and not stations.are_staggered(first.slices, other.slices)
    )


def _is_titled_as_map(entry: SeriesEntry) -> bool:
    return len(entry.shells) == 1 and bool(_MAP_TITLE.search(entry.header.get_text("SeriesDescription")))


def _filter_acquired(group: Entries) -> list[SeriesEntry]:
    """Return the series in `group` that are not computed. A computed series has its source's echo time."""
    weighted = [entry for entry in group if max(entry.shells, default=0) > 0]
    non_maps = [entry for entry in weighted if not _is_titled_as_map(entry)] or weighted

    def is_acquired(entry: SeriesEntry) -> bool:
        same_echo = [other for other in non_maps if other.echo_ms == entry.echo_ms or not entry.echo_ms]
        has_fit = any(len(other.shells) > 1 for other in same_echo)
        if entry not in weighted:  # only b = 0, which non-diffusion sequences may also declare
            return not entry.slices or (bool(same_echo) and not has_fit)
        originals = [other for other in same_echo if all(map(weighting.is_original, other.slices))]
        if entry not in non_maps or entry in originals:
            return entry in non_maps
        if len(entry.shells) == 1 and has_fit:
            return (
                sum(
                    len(other.shells) == 1 and weighting.is_named_as_acquired(other.slices[0])
                    for other in same_echo
                )
                > 1
            )
        is_trace = any(weighting.is_trace(slice_.header) for slice_ in entry.slices)
        covered = {b for other in originals for b in other.shells}
        return (is_trace or not originals) and not covered.issuperset(entry.shells)

    return list(filter(is_acquired, group))


def _are_pairs(entries: Entries) -> bool:
    """Return whether `entries` has several series that each include the same lowest b-value."""
    lowest = {entry.shells[0] if len(entry.shells) > 1 else None for entry in entries}
    return len(entries) > 1 and len(lowest) == 1 and None not in lowest


def _split_into_scans(group: Entries) -> list[list[SeriesEntry]]:
    """Split `group` into scans: single-shell series until a b-value repeats, or breath-hold pairs."""
    multi_shell = [entry for entry in group if len(entry.shells) != 1]
    is_paired = _are_pairs(multi_shell) and len(
        {e.shells[1] for e in multi_shell if len(e.shells) == 2}
    ) == len(multi_shell)
    scans = [multi_shell] if is_paired else [[entry] for entry in multi_shell]
    by_echo = defaultdict(list)
    for entry in group:
        if len(entry.shells) == 1:
            by_echo[entry.echo_ms].append(entry)
    for single_shell in by_echo.values():
        weighted = [entry.shells[0] for entry in single_shell if entry.shells[0] > 0]
        is_repeated = len(set(weighted)) < len(weighted)
        scans.append([])
        for entry in single_shell:
            if is_repeated and any(other.shells == entry.shells for other in scans[-1]):
                scans.append([])
            scans[-1].append(entry)
    return sorted(scans, key=lambda scan: group.index(scan[0]))


def read_dwi(entries: Entries) -> tuple[tuple[BImage, ...], list[Message]]:
    """Read the series `entries` of one scan. Return its b-images and flags."""
    station_groups = _group_by_station(entries)
    joined, gains, flags = _join_stations(station_groups)
    series, stack, exclusion_flags = _resample_to_common_grid(joined, gains)
    flags += stack.layout.get_flags("DWI") + exclusion_flags
    groups = _group_by_scale(joined, series)
    if len(joined) > 1 and not _are_pairs(joined) and (mismatch := _find_scale_mismatch(station_groups)):
        groups, flags = list(series), [*flags, mismatch]
    images = build_b_images(groups)
    if incomplete := {index for image in images for index in image.volume.missing_slices} - {
        *stack.layout.missing
    }:
        flags.append(Flag.INCOMPLETE_SLICES(count=len(incomplete)))
    return images, flags


def _group_by_scale(entries: Entries, series: list[list[WeightedVolume]]) -> list[Sequence[WeightedVolume]]:
    """Group the volumes of `series` by signal scale."""
    return (
        list(series) if _are_pairs(entries) else split_pairs([pair for volumes in series for pair in volumes])
    )


def _find_scale_mismatch(station_groups: Sequence[Entries]) -> Message | None:
    """Return a flag if the separately acquired series in `station_groups` cannot be fitted together."""
    for entries in station_groups:
        if len({entry.echo_ms for entry in entries}) > 1:
            return Flag.UNEQUAL_ECHO_TIMES()
        receivers = {tuple(map(entry.header.get_number, tags.GE_RECEIVER_GAINS)) for entry in entries}
        averages = [entry.header.get_number("NumberOfAverages") or 1 for entry in entries]
        groups = _group_by_scale(entries, _resample_to_common_grid(entries, {})[0])
        if len(receivers) > 1 or not all(
            has_common_gain(build_b_images([group]), max(averages) / min(averages)) for group in groups
        ):
            return Flag.UNEQUAL_GAINS()
    return None


def _group_by_station(entries: Entries) -> list[list[SeriesEntry]]:
    """Group `entries` by station, in ascending position."""
    station_groups: list[list[SeriesEntry]] = []
    for entry in entries:
        station = next(
            (
                candidate
                for candidate in station_groups
                if not stations.are_staggered(candidate[0].slices, entry.slices)
            ),
            None,
        )
        station_groups.append([entry]) if station is None else station.append(entry)
    if len(station_groups) == 1:
        return station_groups
    station_groups = [sorted(station, key=lambda entry: entry.shells[::-1]) for station in station_groups]
    if len({str([entry.shells for entry in station]) for station in station_groups}) > 1:
        raise Refusal(
            "unlike-stations",
            "The diffusion series {series} lie at different positions and differ in their b-values, so they "
            "cannot be joined. Name the series of one position, or all those of every station.",
            series=format_keys(entries),
        )
    return sorted(station_groups, key=lambda station: stations.compute_heights_mm(station[0].slices).min())


def _join_stations(
    station_groups: Sequence[Entries],
) -> tuple[list[SeriesEntry], dict[Slice, float], list[Message]]:
    """Concatenate each series across `station_groups`. Return the series, per-slice gains and flags."""
    pairs = (
        zip(entry.slices, entry.b_values, strict=True) for station in station_groups for entry in station
    )
    b_by_slice = dict(itertools.chain(*pairs))

    def get_encoding(slice_: Slice) -> tuple[object, ...]:
        return b_by_slice[slice_], *weighting.get_direction_key(slice_.header)

    def make_entry(slices: list[Slice], template: SeriesEntry) -> SeriesEntry:
        return replace(template, slices=slices, b_values=[b_by_slice[slice_] for slice_ in slices])

    slabs_by_entry = {
        series[0]: [slab for entry in series for slab in stations.split_stations(entry.slices, get_encoding)]
        for series in zip(*station_groups, strict=True)
    }
    if len(set(map(len, slabs_by_entry.values()))) > 1:
        raise Refusal(
            "unlike-stations",
            "The diffusion series {series} differ in their stations, so they cannot be joined. Name one.",
            series=format_keys(slabs_by_entry),
        )
    first, slabs = next(iter(slabs_by_entry.items()))
    if len(slabs) == 1:
        return list(slabs_by_entry), {}, []
    factors = stations.estimate_gains(
        [build_b_images([_build_volumes(make_entry(slab, first), {})[0]])[0].volume for slab in slabs]
    )
    joined: list[SeriesEntry] = []
    gains: dict[Slice, float] = {}
    for entry, slabs in slabs_by_entry.items():
        trimmed = stations.trim_overlaps(slabs)
        gains |= {slice_: factor for slab, factor in zip(trimmed, factors, strict=True) for slice_ in slab}
        joined.append(make_entry([slice_ for slab in trimmed for slice_ in slab], entry))
    gains_text = ", ".join(f"{factor:.2f}" for factor in factors)
    return joined, gains, [Flag.STATIONS_JOINED(count=len(factors), gains=gains_text)]


def _resample_to_common_grid(
    entries: Entries, gains: Mapping[Slice, float]
) -> tuple[list[list[WeightedVolume]], SliceStack, list[Message]]:
    """Resample `entries` to the grid of the highest b. Return volumes, that stack, and exclusion flags."""
    results = [_build_volumes(entry, gains) for entry in entries]
    _, stack = max(results, key=lambda result: max(b for b, _ in result[0]))
    grid, flags = stack.layout.grid, []
    series = [[(b, _resample_to_grid(volume, grid)) for b, volume in volumes] for volumes, _ in results]
    for entry, (_, entry_stack) in zip(entries, results, strict=True):
        planes = _split_grid(entry_stack.layout.grid)
        if count := sum(not grid.contains(plane.centre) for plane in planes):
            if count > _MAX_EXCLUDED_FRACTION * len(planes):
                raise Refusal(
                    "unlike-stations",
                    "{count} of the {total} slices of series {series} lie outside the other series, "
                    "and they are not stations of one size. Name one of them.",
                    count=count,
                    total=len(planes),
                    series=entry.key,
                )
            flags.append(Flag.SLICES_LEFT_OUT(count=count, series=entry.key))
    return series, stack, flags


def _build_volumes(
    entry: SeriesEntry, gains: Mapping[Slice, float]
) -> tuple[list[WeightedVolume], SliceStack]:
    """Build one volume per b-value, direction and repeat of `entry`, in acquisition order."""
    levels = group_by_position(entry.slices)
    stack = SliceStack.from_slices([level[0] for level in levels], "DWI")
    has_scale = all(slice_.header.get_number(tags.PHILIPS_SCALE) for slice_ in entry.slices)
    ordered = []
    for b, indices in group_shells(entry.b_values).items():
        members = {entry.slices[index] for index in indices}
        shell_levels = [[slice_ for slice_ in level if slice_ in members] for level in levels]
        counts = Counter(len(level) for level in shell_levels if level)
        count = max(counts, key=lambda n: (counts[n], n))
        shell_levels = [deduplicate_slices(level) if len(level) > count else level for level in shell_levels]
        complete = [index for index, level in enumerate(shell_levels) if len(level) == count]
        absent = sorted({*range(len(shell_levels))} - {*complete})
        for index in absent:
            shell_levels[index] = shell_levels[min(complete, key=lambda other: abs(other - index))]
        for repeat in range(count):
            slices = [level[repeat] for level in shell_levels]
            scales = np.array([_get_scale(slice_, has_scale) for slice_ in slices]) * [
                [gains.get(slice_, 1)] for slice_ in slices
            ]
            ordered.append(
                (slices[0].order, b, stack.build_volume(slices, scales, nearest=False, absent=absent))
            )
    volumes = [(b, volume) for _, b, volume in sorted(ordered, key=lambda item: item[:2])]
    pairs = zip(entry.b_values, entry.slices, strict=True)
    if any(b == 0 and weighting.get_b_value(slice_.header) is None for b, slice_ in pairs):
        _check_unweighted(volumes)
    return volumes, stack


def _check_unweighted(volumes: Sequence[WeightedVolume]) -> None:
    """Reject `volumes` assumed to be b = 0 (no b-value in the header) that are darker than weighted ones."""
    weighted = [(b, volume) for b, volume in volumes if b > 0]
    if not weighted:
        return
    _, weakest = min(weighted, key=lambda pair: pair[0])
    middle = weakest.grid.shape[0] // 2
    region = (slice(middle, middle + 1), *weakest.grid.whole[1:])
    min_signal = _NOISE_MARGIN * weakest.read(region).mean()
    if any(volume.read(region).mean() < min_signal for b, volume in volumes if b == 0):
        raise Refusal(
            "no-b-values",
            "Some diffusion images state no b-value, and are too dark to be b = 0. "
            "Export the series again with its private attributes.",
        )


def _get_scale(slice_: Slice, has_philips_scale: bool) -> tuple[float, float]:
    """Return (slope, intercept) of `slice_`. Philips images are comparable only after its scale slope."""
    slope, intercept = get_rescale(slice_.header)
    if not has_philips_scale or not slope:
        return slope, intercept
    divisor = slope * (slice_.header.get_number(tags.PHILIPS_SCALE) or 1)
    return slope / divisor, intercept / divisor


def _split_grid(grid: Grid) -> list[Grid]:
    return [grid.crop((slice(index, index + 1), *grid.whole[1:])) for index in range(grid.shape[0])]


def _resample_to_grid(volume: Volume, grid: Grid) -> Volume:
    """Resample `volume` to `grid`. Slices outside its extent are marked as missing."""
    if volume.grid.matches(grid, 0.05):
        return replace(volume, grid=grid)
    if (cosine := abs(np.dot(volume.grid.axes[0], grid.axes[0]))) < 0.999:
        raise Refusal(
            "different-planes",
            "The diffusion series lie in different planes, {angle:.0f}° apart, so they cannot be joined. "
            "Name one.",
            angle=float(np.degrees(np.arccos(cosine))),
        )
    planes = _split_grid(grid)
    missing = tuple(
        index
        for index, plane in enumerate(planes)
        if not volume.grid.contains(plane.centre)
        or volume.grid.nearest(plane.centre)[0] in volume.missing_slices
    )
    voxels = LazyVoxels(grid.shape, lambda index: volume.sample(planes[index])[0])
    return Volume(grid, voxels, volume.series, missing)
