"""Anatomical constraints on the tissue classifier. A region that violates one becomes undecided.

Heights are in mm above the centre of the liver's right lobe. The limits are wide: they reject only what is
implausible in an adult.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from lesionfield.imageops.morphology import dilate_mask
from lesionfield.measurement.anatomy import Tissue, locate_liver
from lesionfield.measurement.landmarks import STEP_MM, Body
from lesionfield.model import Grid, Reason, Volume
from lesionfield.segmentation.detection.regions import MIN_PART_ML, HotSpot

_ORGAN_HEIGHTS_MM = {
    Tissue.BRAIN: (240, 750),
    Tissue.PHARYNX: (180, 500),
    Tissue.HEART: (-10, 190),
    Tissue.KIDNEY: (-230, 40),
    Tissue.URETER: (-440, 0),
    Tissue.BLADDER: (-500, -170),
}
# Where bowel can look like any tumour: the limits of mm left of the midline, depth and height.
_BOWEL_ZONES = (
    ((-140, 140), (0, 0.72), (-290, -65)),
    ((-70, 70), (0, 0.85), (-370, -290)),
    ((10, 130), (0, 0.5), (-65, 15)),  # the stomach
)
_URINE_SUV = 25.0  # few tumours are hotter
_MAX_CORTEX_RATIO = 1.8
_MIN_HEART_ML = 5.0
_MIN_POOL_ML = 10.0
_MAX_URETER_MM2 = 220
_SOFT_TISSUE_HU = (-500, 250)


def remove_impossible_organs(probabilities: np.ndarray, heights_mm: np.ndarray, body: Body) -> np.ndarray:
    """Set each organ's probability to zero where it cannot lie. `heights_mm` are LPS z."""
    probabilities = probabilities + 1e-6
    if (liver := locate_liver(body)) is not None:
        for tissue, (low, high) in _ORGAN_HEIGHTS_MM.items():
            above_mm = heights_mm - liver.centre_mm[2]
            probabilities[(above_mm < low) | (above_mm > high), tissue] = 0
    elif body.is_full_width:  # the heart and kidneys are confirmed only by the liver beside them
        neighbours = [Tissue.HEART, Tissue.KIDNEY]
        probabilities[:, Tissue.OTHER] += probabilities[:, neighbours].sum(axis=1)
        probabilities[:, neighbours] = 0
    return probabilities / probabilities.sum(axis=1, keepdims=True)


def check_plausibility(spots: Sequence[HotSpot], body: Body, ct: Volume | None) -> Iterator[HotSpot]:
    """Yield the classified regions, with the implausible ones undecided."""
    spots = [part for spot in _check_heart(spots) for part in _check_brain(spot)]
    yield from _check_bladder(spots)
    for spot in spots:
        if (
            (spot.organ is Reason.PHARYNX and not _is_symmetric_mucosa(spot, body))
            or (spot.organ is Reason.URETER and not _is_thin_tube(spot))
            or (spot.organ in (Reason.HEART, Reason.KIDNEY) and ct and _is_lung_or_bone(spot, ct))
        ):
            yield spot.mark_undecided(str(spot.organ))
        elif not (spot.organ or spot.doubt) and _may_be_bowel(spot, body):
            yield spot.mark_undecided("bowel")
        elif spot.organ is not Reason.BLADDER:
            yield spot


def _check_brain(spot: HotSpot) -> Iterator[HotSpot]:
    """Split a focus that is much hotter than the cortex from the brain."""
    if spot.organ is not Reason.BRAIN:
        yield spot
        return
    mask = spot.mask.array.copy()
    for focus in spot.split(mask & (spot.suv > _MAX_CORTEX_RATIO * np.percentile(spot.suv[mask], 80))):
        if focus.volume_ml >= MIN_PART_ML:
            mask[spot.mask.grid.window_of(focus.mask.grid)] &= ~focus.mask.array
            yield replace(focus, cut_from=Reason.BRAIN).mark_undecided(Reason.BRAIN)
    yield replace(spot, mask=Volume(spot.mask.grid, mask))


def _check_heart(spots: Sequence[HotSpot]) -> Iterator[HotSpot]:
    """Patchy myocardium has several foci. One alone may be a node, and a doubtful one among others is not."""
    heart = [spot for spot in spots if spot.organ is Reason.HEART]
    is_active = sum(spot.volume_ml for spot in heart) >= _MIN_HEART_ML
    for spot in spots:
        if spot.organ is Reason.HEART and not is_active:
            yield spot.mark_undecided(Reason.HEART)
        elif (
            is_active
            and spot.resembles(Reason.HEART)
            and spot.lesion_probability < 0.4
            and any(
                math.dist(spot.peak, other.peak) < 60 and spot.suv_max < 1.5 * other.suv_max
                for other in heart
            )
        ):
            yield replace(spot, organ=Reason.HEART, doubt=None, cut_from=None)
        else:
            yield spot


def _check_bladder(regions: Sequence[HotSpot]) -> Iterator[HotSpot]:
    """There is one bladder, and its urine is uniform. A second pool may be a tumour, or the first one may."""
    if not (spots := [spot for spot in regions if spot.organ is Reason.BLADDER]):
        return
    hottest = max(spots, key=lambda spot: spot.suv_max)
    grid, mask = hottest.mask.grid, hottest.mask.array
    pools = hottest.split(mask & (hottest.suv >= 0.4 * hottest.suv_max))
    pool = max(pools, key=lambda spot: spot.volume_ml).mask.mask_on(grid)
    is_bladder = mask & dilate_mask(pool, round(10 / min(grid.spacing_mm)), diagonal=True)
    axis = int(grid.axes_along()[1])  # urine settles in layers, so a cooler part may lie in front
    order = slice(None, None, -1 if grid.axes[axis][1] > 0 else 1)
    layers = np.logical_or.accumulate(np.moveaxis(is_bladder, axis, 0)[order])[order]
    is_bladder = mask & dilate_mask(np.moveaxis(layers, 0, axis), diagonal=True)
    rivals = [spot for spot in spots if spot is not hottest]
    for part in hottest.split(mask & ~is_bladder):
        if part.volume_ml < MIN_PART_ML:
            is_bladder[grid.window_of(part.mask.grid)] |= part.mask.array
        else:
            rivals.append(replace(part, cut_from=Reason.BLADDER, lesion_probability=0.0))
    cores = hottest.split(pool & (hottest.suv >= 0.65 * hottest.suv_max))
    undecided = [spot for spot in regions if spot.resembles(Reason.BLADDER)]
    is_ambiguous = any(
        other.volume_ml >= _MIN_POOL_ML
        and math.dist(other.centre_mm, hottest.centre_mm) < 120
        and (hottest.suv_max < _URINE_SUV or other.centre_mm[2] < hottest.centre_mm[2] - 20)
        for other in (*rivals, *undecided, *sorted(cores, key=lambda core: core.volume_ml)[:-1])
    )
    yield from (rival.mark_undecided(Reason.BLADDER) for rival in rivals)
    for part in hottest.split(is_bladder):
        bladder = replace(part, organ=Reason.BLADDER, lesion_probability=hottest.lesion_probability)
        yield bladder.mark_undecided(Reason.BLADDER) if is_ambiguous else bladder


def _is_symmetric_mucosa(spot: HotSpot, body: Body) -> bool:
    """Normal uptake in the tonsils, palate and larynx is thin, moderate and mirror-symmetric."""
    peak, pet = np.array(spot.peak), Volume(body.grid, body.suv)
    left_mm = float(body.to_body(peak)[0])
    ipsilateral, mirrored = (
        pet.sample(Grid.centred(centre, (3, 3, 3), [STEP_MM] * 3)).max()
        for centre in (peak, peak - (2 * left_mm, 0, 0))
    )
    block = Grid.centred(spot.centre_mm, (9, 9, 9), (3, 3, 3))
    suv = pet.sample(block)
    is_thin = (
        suv[block.distances_mm(spot.centre_mm) <= 10].mean() < 0.82 * suv.max()
    )  # a mass fills the sphere
    return is_thin and mirrored >= 0.7 * ipsilateral and spot.suv_max <= (12 if abs(left_mm) > 10 else 8)


def _is_thin_tube(spot: HotSpot) -> bool:
    """Return whether a region's axial sections at half their maximum are no wider than a blurred ureter."""
    axis = spot.mask.grid.axial_axis
    suv = np.moveaxis(spot.suv * spot.mask.array, axis, 0)
    counts = (suv >= suv.max(axis=(1, 2), keepdims=True) / 2).sum(axis=(1, 2))
    pixel_mm2 = 1000 * spot.mask.grid.voxel_ml / spot.mask.grid.spacing_mm[axis]
    return bool(np.percentile(counts, 65) * pixel_mm2 <= _MAX_URETER_MM2)


def _may_be_bowel(spot: HotSpot, body: Body) -> bool:
    if (liver := locate_liver(body)) is None:
        return False
    position = np.array([*body.to_body(spot.centre_mm), spot.centre_mm[2] - liver.centre_mm[2]])
    low, high = np.moveaxis(np.array(_BOWEL_ZONES), -1, 0)
    return bool(((position >= low) & (position <= high)).all(axis=1).any())


def _is_lung_or_bone(spot: HotSpot, ct: Volume) -> bool:
    """Return whether most of a small region is lung or bone on the CT."""
    if not (MIN_PART_ML <= spot.volume_ml < 50 and ct.grid.contains(spot.centre_mm)):
        return False
    hu = ct.sample(spot.mask.grid, fill=0)[spot.mask.array]
    return bool(((hu < _SOFT_TISSUE_HU[0]) | (hu > _SOFT_TISSUE_HU[1])).mean() > 0.7)
