"""Combines diffusion volumes into one image per b-value, and validates their signal decay."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from lesionfield.errors import Refusal
from lesionfield.io.deferred_errors import raise_or_collect
from lesionfield.io.units import estimate_tissue_level, sample_slice_indices
from lesionfield.io.voxels import LazyVoxels
from lesionfield.model import BImage, Volume

WeightedVolume = tuple[float, Volume]
"""A b-value and a volume acquired at it."""

_SAMPLE_SLICE_COUNT = 5  # the median is then robust to a slice with cardiac signal dropout
_MAX_SIGNAL_RATIO = (
    1.05  # tissue signal at the next b-value over that at the current; allows for noise and motion
)
_MAX_CONCAVITY = 0.12  # of ln S above its chord. Any mixture of exponentials lies below the chord.
_FREE_WATER_MM2_S, _MAX_PERFUSION_DECAY = 3.2e-3, 0.4  # the latter as a decrease in ln S
_TILE_SIZE = 8  # pixels
# Bounds on the signal ratio of the darkest tiles (higher b / lower b) at constant gain. It is near 1 for pure
# noise, and only moderately lower for faint signal that decays more slowly than tissue.
_MAX_FLOOR_RATIO, _MIN_NOISE_RATIO, _MIN_FAINT_RATIO = 1.2, 0.72, 0.53
_AIR_FRACTION, _NOISE_FRACTION, _FAINT_FRACTION = 0.02, 0.1, 0.35  # of the tissue signal
_NOISE_CORRELATION, _SLOW_DECAY_RATIO = 0.1, 1.45


def group_shells(b_values: Sequence[float]) -> dict[float, list[int]]:
    """Group the indices of `b_values` by ascending shell. Scanners vary b slightly between directions."""
    groups: list[list[int]] = []
    for index in sorted(range(len(b_values)), key=b_values.__getitem__):
        if groups and b_values[index] - b_values[groups[-1][0]] <= max(0.5, 0.025 * b_values[index]):
            groups[-1].append(index)
        else:
            groups.append([index])
    means = (float(np.mean([b_values[index] for index in group])) for group in groups)
    return {round(b, 1) if b >= 0.5 else 0.0: group for b, group in zip(means, groups, strict=True)}


def build_b_images(groups: Sequence[Sequence[WeightedVolume]]) -> tuple[BImage, ...]:
    """Build b-images, sorted by b, from `groups` of volumes. Each group has a separate signal scale."""
    group_shell_maps = [group_shells([b for b, _ in group]) for group in groups]
    images: list[BImage] = []
    for group_index, (group, indices_by_b) in enumerate(zip(groups, group_shell_maps, strict=True)):
        for b, indices in indices_by_b.items():
            name = f"{b:g}"
            if sum(b in other for other in group_shell_maps) > 1 and b != max(indices_by_b):
                name += f"_with_{max(indices_by_b):g}"
            if any(image.name == name for image in images):
                name += f"_{group_index + 1}"
            images.append(
                BImage(b, _compute_geometric_mean([group[i][1] for i in indices]), name, group_index)
            )
    return tuple(sorted(images, key=lambda image: image.b))


def split_pairs(volumes: Sequence[WeightedVolume]) -> list[Sequence[WeightedVolume]]:
    """Split `volumes` into breath-hold pairs if b runs 0, b₁, 0, b₂, … with distinct bᵢ, else not at all."""
    starts, *weighted_shells = group_shells([b for b, _ in volumes]).values()
    starts, stops = sorted(starts), [*sorted(starts)[1:], len(volumes)]
    runs = [volumes[start:stop] for start, stop in zip(starts, stops, strict=True)]
    if starts[0] == 0 and min(map(len, runs)) > 1 and all(len(indices) == 1 for indices in weighted_shells):
        return runs
    return [volumes]


def _compute_geometric_mean(volumes: list[Volume]) -> Volume:
    if len(volumes) == 1:
        return volumes[0]

    def decode_slice(index: int) -> np.ndarray:
        with np.errstate(divide="ignore", invalid="ignore"):
            logs = sum(np.log(np.maximum(volume.voxels[index], 0, dtype=np.float32)) for volume in volumes)
        return np.exp(logs / np.float32(len(volumes)))

    missing = tuple(sorted({index for volume in volumes for index in volume.missing_slices}))
    return replace(volumes[0], voxels=LazyVoxels(volumes[0].grid.shape, decode_slice), missing_slices=missing)


def has_adc(images: Sequence[BImage]) -> bool:
    """Return whether at least two fitted `images` have the same signal scale."""
    return any(len(group) > 1 for group in _group_fitted_images(images))


def select_fitted_images(images: Sequence[BImage], use_b: Sequence[float] | None) -> tuple[BImage, ...]:
    """Return `images` with `is_fitted` set only for the b-values in `use_b` (all if it is None)."""
    if use_b is None:
        return tuple(images)

    def is_in_shell(image: BImage, b: float) -> bool:
        return len(group_shells([image.b, b])) == 1

    selected = tuple(replace(image, is_fitted=any(is_in_shell(image, b) for b in use_b)) for image in images)
    if not (has_adc(selected) and all(any(is_in_shell(image, b) for image in images) for b in use_b)):
        raise Refusal(
            "unusable-b-values",
            "An ADC cannot be fitted to b = {asked}. It takes two or more of the scan's b-values: {known}.",
            asked=", ".join(f"{b:g}" for b in use_b),
            known=", ".join(dict.fromkeys(f"{image.b:g}" for image in images)) or "it has none",
        )
    return selected


def require_decay(images: Sequence[BImage]) -> None:
    """Reject `images` whose signal increases with b, which indicates swapped b-values or unequal gains."""
    for group in _group_fitted_images(images):
        decays = _compute_log_decays(_sample_planes(group)) if len(group) > 1 else ()
        for (lower, higher), decay in zip(itertools.pairwise(group), decays, strict=True):
            if decay < -np.log(_MAX_SIGNAL_RATIO):
                error = Refusal(
                    "signal-rises",
                    "The image at b = {higher:g} is {rise:.0%} brighter than that at b = {lower:g}, so the "
                    "b-values are in the wrong order or the images differ in gain. Check the b-values. "
                    "To fit without one of them, name the others with <use_b>.",
                    lower=lower.b,
                    higher=higher.b,
                    rise=float(np.exp(-decay) - 1),
                )
                raise_or_collect(error)


def has_common_gain(images: Sequence[BImage], averages_ratio: float = 1.0) -> bool:
    """Return whether `images` from separate series are consistent with a single receiver gain.

    The tissue signal must decay along a convex curve, no faster than free water, and any visible noise
    floor must be constant.

    Args:
        images: Sorted by b.
        averages_ratio: Maximum over minimum number of signal averages. Averaging may lower the floor.
    """
    planes, b = _sample_planes(images), np.array([image.b for image in images])
    decays, steps = _compute_log_decays(planes), np.diff(b)
    concavities = (decays[1:] * steps[:-1] - decays[:-1] * steps[1:]) / (steps[1:] + steps[:-1])
    floors = _compare_noise_floors(planes, decays)
    return not (
        (decays < -np.log(_MAX_SIGNAL_RATIO)).any()
        or (decays > _MAX_PERFUSION_DECAY + _FREE_WATER_MM2_S * steps).any()
        or (concavities > _MAX_CONCAVITY).any()
        or any(
            not min_ratio / np.sqrt(averages_ratio) <= ratio <= _MAX_FLOOR_RATIO
            for ratio, min_ratio in floors
        )
    )


def _group_fitted_images(images: Sequence[BImage]) -> list[list[BImage]]:
    groups = dict.fromkeys(image.group for image in images)
    return [[image for image in images if image.is_fitted and image.group == group] for group in groups]


def _sample_planes(images: Sequence[BImage]) -> np.ndarray:
    """Sample slices that are present in all `images`, as an array (b, slice, row, column)."""
    missing = tuple({index for image in images for index in image.volume.missing_slices})
    indices = sample_slice_indices(
        replace(images[0].volume, missing_slices=missing), _SAMPLE_SLICE_COUNT
    ) or [0]
    planes = np.array([[image.volume.voxels[index] for index in indices] for image in images], np.float32)
    return np.nan_to_num(planes, posinf=0, neginf=0).clip(0)


def _compute_log_decays(planes: np.ndarray) -> np.ndarray:
    """Return the decrease in tissue ln S between consecutive b-values of `planes` (median over slices)."""
    brightness = (planes / planes.mean(axis=(1, 2, 3), keepdims=True).clip(1e-30)).mean(axis=0)
    signals = (planes * (brightness >= brightness.mean())).sum(axis=(2, 3), dtype=float)
    signals = signals[:, signals.all(axis=0)]
    return np.median(-np.diff(np.log(signals), axis=0), axis=1) if signals.size else np.zeros(len(planes) - 1)


def _compare_noise_floors(planes: np.ndarray, decays: np.ndarray) -> Iterator[tuple[float, float]]:
    """Yield (signal ratio of the darkest tiles, its lower bound) for consecutive b-values of `planes`."""
    image_count, slices, rows, columns = planes.shape
    tiles = planes[..., : rows - rows % _TILE_SIZE, : columns - columns % _TILE_SIZE]
    tiles = tiles.reshape(
        image_count, slices, rows // _TILE_SIZE, _TILE_SIZE, columns // _TILE_SIZE, _TILE_SIZE
    ).swapaxes(3, 4)
    tiles = tiles.reshape(image_count, -1, _TILE_SIZE**2)
    tiles = tiles[:, (tiles > 0).mean(axis=2).min(axis=0) > 0.9]  # scanners blank some of the air
    for index, decay in enumerate(decays) if tiles.shape[1] >= 100 else ():
        pair = tiles[index : index + 2]
        lower, higher = pair[:, np.argsort(pair.prod(axis=0).mean(axis=1))[: tiles.shape[1] // 20]].reshape(
            2, -1
        )
        ratio = float(higher.mean() / lower.mean())
        fraction = lower.mean() / estimate_tissue_level(planes[index])
        is_uncorrelated = (
            lower.std() and higher.std() and np.corrcoef(lower, higher)[0, 1] < _NOISE_CORRELATION
        )
        is_noise = fraction < _NOISE_FRACTION and is_uncorrelated
        is_faint = fraction < (
            _FAINT_FRACTION if ratio * np.exp(decay) > _SLOW_DECAY_RATIO else _AIR_FRACTION
        )
        yield ratio, _MIN_NOISE_RATIO if is_noise else _MIN_FAINT_RATIO if is_faint else 0.0
