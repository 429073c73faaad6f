"""Classification of a PET's regions as lesion, normal uptake or undecided.

The tissue classifier (`measurement.anatomy`) is evaluated at a sample of each region's voxels. Its
probabilities are averaged in each watershed basin, so a tumour that touches an organ is split from it at the
minimum between their peaks.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from lesionfield.imageops.filters import blur
from lesionfield.imageops.morphology import dilate_mask
from lesionfield.measurement.anatomy import Tissue, predict_tissue
from lesionfield.measurement.landmarks import STEP_MM, Body
from lesionfield.model import Reason, Volume
from lesionfield.segmentation.detection.plausibility import check_plausibility, remove_impossible_organs
from lesionfield.segmentation.detection.regions import MIN_PART_ML, HotSpot

_ORGANS = {Tissue[reason.name]: reason for reason in Reason if reason.name in Tissue.__members__}
_MIN_CROP_MM = 110  # a smaller image is taken to be cropped to its lesions
_MIN_TUMOUR_PART_ML = 1.5  # a smaller part stays with its organ, even if it is probably a lesion
_MAX_LESION_IN_ORGAN = 0.25  # the highest probability of a lesion at which a basin is normal uptake
_MIN_ORGAN = 0.55  # the lowest probability of an organ at which it is
_CONTINUOUS_RATIO = 0.75  # of `_compute_saddle_ratio`, from which two parts have no clear boundary
_MIN_LESION = 0.7  # the lowest probability at which a region is a lesion
_MAX_DOUBTFUL_FRACTION = 0.15  # of a lesion's volume, in basins that are more probably normal


def classify_regions(spots: Sequence[HotSpot], body: Body, ct: Volume | None) -> list[HotSpot]:
    """Classify each region. One that is partly an organ is returned as several."""
    if not body.is_full_width and min(body.grid.shape) * STEP_MM < _MIN_CROP_MM:
        return list(spots)
    samples = [_sample_voxels(spot) for spot in spots]
    positions = np.concatenate([
        spot.mask.grid.to_patient(np.transpose(np.unravel_index(voxels, spot.suv.shape)))
        for spot, voxels in zip(spots, samples, strict=True)
    ])  # fmt: skip
    probabilities = remove_impossible_organs(predict_tissue(body, positions), positions[:, 2], body)
    by_region = np.split(probabilities, np.cumsum([len(voxels) for voxels in samples])[:-1])
    classify = _classify_region if body.is_full_width else _classify_in_crop
    parts = [
        part for arguments in zip(spots, samples, by_region, strict=True) for part in classify(*arguments)
    ]
    return list(check_plausibility(parts, body, ct))


def _sample_voxels(spot: HotSpot) -> np.ndarray:
    """Return the flat indices of a region's local maxima and of an evenly spread sample of its voxels."""
    voxels = np.flatnonzero(spot.mask.array)
    count = int(np.ceil(min(4 * spot.volume_ml, 14 * spot.volume_ml**0.5)))
    golden_sequence = np.arange(count) * 0.6180339887 % 1
    return np.union1d(voxels[(golden_sequence * len(voxels)).astype(int)], spot.basins.ravel()[voxels])


def _classify_in_crop(spot: HotSpot, samples: np.ndarray, probabilities: np.ndarray) -> Iterator[HotSpot]:
    """Exclude nothing: an image that is narrower than the body shows too little anatomy."""
    mean = np.average(probabilities, axis=0, weights=spot.suv.ravel()[samples])
    yield spot.mark_undecided(_get_organ(mean)) if mean[list(_ORGANS)].max() > 0.3 else spot


def _classify_region(spot: HotSpot, samples: np.ndarray, probabilities: np.ndarray) -> Iterator[HotSpot]:
    grid, mask = spot.mask.grid, spot.mask.array
    by_voxel = _average_in_basins(spot, samples, probabilities)
    lesion = by_voxel[..., Tissue.LESION]
    is_organ = (by_voxel[..., list(_ORGANS)].sum(axis=-1) >= _MIN_ORGAN) & (lesion <= _MAX_LESION_IN_ORGAN)

    # A tumour on the slope of a much hotter organ has no basin of its own.
    if is_organ.any() and probabilities[:, Tissue.LESION].max() > 0.6:
        sparse = np.zeros((2, mask.size), np.float32)
        sparse[0, samples], sparse[1, samples] = probabilities[:, Tissue.LESION], 1
        total, weight = blur(sparse.reshape(2, *mask.shape), 5 / np.array(grid.spacing_mm))
        lesion[is_suspect := is_organ & (total > 0.6 * weight)] = 0.5
        is_organ &= ~is_suspect

    if is_organ[mask].all():
        mean = by_voxel[mask].mean(axis=0)
        yield replace(spot, organ=_get_organ(mean), lesion_probability=float(mean[Tissue.LESION]))
        return
    for part in spot.split(is_organ):  # a small continuation of a mass is no organ
        saddle_ratio = _compute_saddle_ratio(part, Volume(grid, mask & ~is_organ))
        if part.volume_ml < 0.2 * spot.volume_ml and saddle_ratio >= _CONTINUOUS_RATIO:
            is_organ[grid.window_of(part.mask.grid)] &= ~part.mask.array
    if is_organ.sum() * grid.voxel_ml < min(MIN_PART_ML, spot.volume_ml / 2):
        yield _judge_lesion(spot, by_voxel[mask])
        return
    organ = _get_organ(by_voxel[is_organ].mean(axis=0))
    for part in spot.split(mask & ~is_organ):
        window = grid.window_of(part.mask.grid)
        judged = _judge_lesion(part, by_voxel[window][part.mask.array])
        saddle_ratio = _compute_saddle_ratio(part, Volume(grid, is_organ))
        if _is_separate(judged, saddle_ratio):
            if saddle_ratio > 0.95 and not judged.doubt:  # its maximum is on the cut, so the cut is uncertain
                judged = judged.mark_undecided(organ)
            yield replace(judged, cut_from=organ)
        else:
            is_organ[window] |= part.mask.array
    for part in spot.split(is_organ):
        mean = by_voxel[grid.window_of(part.mask.grid)][part.mask.array].mean(axis=0)
        yield replace(part, organ=_get_organ(mean), lesion_probability=float(mean[Tissue.LESION]))


def _average_in_basins(spot: HotSpot, samples: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return for each voxel the SUV-weighted mean probabilities of its basin, along a last axis."""
    mask = spot.mask.array
    peaks, basin_indices = np.unique(spot.basins.ravel()[samples], return_inverse=True)
    sums = np.zeros((len(peaks), len(Tissue)))
    np.add.at(sums, basin_indices, probabilities * spot.suv.ravel()[samples, None])
    by_voxel = np.zeros((*mask.shape, len(Tissue)), np.float32)
    by_voxel[mask] = (sums / sums.sum(axis=1, keepdims=True))[peaks.searchsorted(spot.basins[mask])]
    return by_voxel


def _judge_lesion(spot: HotSpot, probabilities: np.ndarray) -> HotSpot:
    """Return a region outside the organs as a lesion or as undecided, from its voxels' `probabilities`."""
    lesion, mean = probabilities[:, Tissue.LESION], probabilities.mean(axis=0)
    spot = replace(spot, lesion_probability=float(lesion.mean()))
    if lesion.mean() >= _MIN_LESION and (lesion <= 0.5).mean() <= _MAX_DOUBTFUL_FRACTION:
        return spot
    tissue = max((*_ORGANS, Tissue.LIVER, Tissue.OTHER), key=lambda tissue: mean[tissue])
    return spot.mark_undecided("bowel, marrow or muscle" if tissue is Tissue.OTHER else tissue.name.lower())


def _is_separate(part: HotSpot, saddle_ratio: float) -> bool:
    """Return whether a part that touches an organ may be a lesion of its own."""
    if part.lesion_probability > 0.5:
        return part.volume_ml >= _MIN_TUMOUR_PART_ML
    min_probability = 0.4 if saddle_ratio >= _CONTINUOUS_RATIO else 0.1
    return part.volume_ml >= MIN_PART_ML and part.lesion_probability > min_probability


def _compute_saddle_ratio(part: HotSpot, neighbour: Volume) -> float:
    """Return the highest SUV where `part` touches `neighbour`, as a fraction of its SUVmax."""
    border = dilate_mask(neighbour.array)[neighbour.grid.window_of(part.mask.grid)] & part.mask.array
    return float(part.suv[border].max(initial=0)) / part.suv_max


def _get_organ(probabilities: np.ndarray) -> Reason:
    return _ORGANS[max(_ORGANS, key=lambda tissue: probabilities[tissue])]
