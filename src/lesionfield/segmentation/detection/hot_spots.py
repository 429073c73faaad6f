"""Every region of a PET at or over an SUV, classified; and the method `isocontour`.

The regions are those of the international benchmark for total metabolic tumour volume (Boellaard et al.,
J Nucl Med 2024; 65:1343): face-connected components of the PET's own voxels.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np

from lesionfield.errors import Message, Refusal
from lesionfield.imageops.components import extract_components
from lesionfield.imageops.morphology import dilate_mask
from lesionfield.measurement.anatomy import locate_liver
from lesionfield.measurement.landmarks import get_body
from lesionfield.model import Estimate, Prompt, Reason, Scan, Volume
from lesionfield.model.flags import Flag
from lesionfield.segmentation.detection.normal_uptake import classify_regions
from lesionfield.segmentation.detection.regions import MIN_PART_ML, HotSpot

_SPILL_MM = 15.0  # how far the blur of a very hot organ stays over the threshold
_MIN_FOCUS_ML = 0.5
_MIN_FOCUS_CONTRAST = 1.5  # a small focus's SUVmax over the threshold
_MAX_UNNAMED_ORGAN_ML = 500.0  # a larger label may be a liver or a lung
_OTHER_TRACER = re.compile(
    r"psma|pyl|dota|cholin|fluoride|naf|fapi|flt|miso|dopa|fet\b|ciclovin|gallium|carbon|68|11c|c-?11|89|124",
    re.I,
)

# For each PET: the last threshold, minimum volume and regions. Each lesion's outline needs the regions.
_region_cache: WeakKeyDictionary[Volume, tuple[float, float, list[HotSpot]]] = WeakKeyDictionary()


def find_hot_spots(scan: Scan, threshold_suv: float, min_ml: float) -> list[HotSpot]:
    """Return the classified regions of at least `threshold_suv` and `min_ml`, the largest first."""
    pet = require_suv(scan)
    cached_suv, cached_ml, spots = _region_cache.get(pet, (0.0, 0.0, []))
    if cached_suv != threshold_suv or cached_ml > min_ml:
        searched_ml = min(min_ml, _MIN_FOCUS_ML)  # small regions inform the classification of the others
        spots = sorted(
            _search_regions(scan, pet, threshold_suv, searched_ml), key=lambda spot: -spot.volume_ml
        )
        _region_cache[pet] = threshold_suv, searched_ml, spots
    return [spot for spot in spots if spot.volume_ml >= min_ml]


def find_candidates(
    scan: Scan,
    threshold_suv: float,
    min_ml: float,
    excluded: Sequence[Volume] = (),
    unnamed: Sequence[Volume] = (),
) -> list[HotSpot]:
    """Return what `find` lists, the largest first: the regions of `min_ml`, and smaller ones to review.

    Args:
        scan: With a PET in SUV.
        threshold_suv: The minimum SUV of a region's voxels.
        min_ml: The minimum volume of a region.
        excluded: Masks, on any grids, of organs whose uptake is normal.
        unnamed: Masks of unknown organs. One that is mostly over the threshold is excluded. Uptake in the
            others may be a tumour of that organ, and is undecided.
    """
    pet = require_suv(scan)
    spots = find_hot_spots(scan, threshold_suv, min(min_ml, _MIN_FOCUS_ML))
    hot_labels = [mask for mask in unnamed if _is_hot_organ(mask, pet, threshold_suv)]
    for mask in (*excluded, *hot_labels):
        spots = [part for spot in spots for part in _exclude_organ(spot, mask)]
    for mask in (mask for mask in unnamed if mask not in hot_labels):
        spots = [
            replace(spot, doubt=Flag.IN_UNNAMED_LABEL())
            if not spot.organ and _intersect(spot, mask).any()
            else spot
            for spot in spots
        ]
    listed = [spot for spot in spots if spot.volume_ml >= min_ml]
    lesion_suvs = [spot.suv_max for spot in listed if not (spot.organ or spot.doubt)]
    min_focus_suv = max(lesion_suvs, default=_MIN_FOCUS_CONTRAST * threshold_suv)
    for spot in spots:
        if spot.volume_ml < min_ml and not spot.organ and spot.lesion_probability > 0.5:
            if spot.suv_max > min_focus_suv:
                listed.append(replace(spot, doubt=Flag.SMALL_HOT_FOCUS(min_ml=min_ml)))
            elif spot.cut_from and min_ml <= MIN_PART_ML:  # the organ may have taken the rest of it
                listed.append(spot.mark_undecided(spot.cut_from))
    return sorted(listed, key=lambda spot: -spot.volume_ml)


def require_suv(scan: Scan) -> Volume:
    """Return the scan's PET. Raise `Refusal` with the cause if it has none in SUV."""
    if scan.pet is None or not scan.uptake.is_suv:
        cause = next((flag for flag in scan.flags if Flag.NO_SUV.is_in([flag])), "The scan has none.")
        raise Refusal("no-suv", "A threshold in SUV needs a PET in SUV. {cause}", cause=cause)
    return scan.pet


def check_rule_applies(scan: Scan, threshold_suv: float) -> Message | None:
    """Return why the threshold cannot separate lesions from normal uptake in this PET, or None if it can."""
    tracer = scan.uptake.tracer or ""
    if _OTHER_TRACER.search(tracer) and not re.search("fdg|glucose", tracer, re.I):
        return Flag.OTHER_TRACER(tracer=tracer)
    liver = locate_liver(get_body(require_suv(scan)))
    return Flag.LIVER_OVER_THRESHOLD(liver_suv=liver.suv) if liver and liver.suv >= threshold_suv else None


def _search_regions(scan: Scan, pet: Volume, threshold_suv: float, min_ml: float) -> list[HotSpot]:
    grid, suv = pet.grid, pet.read(pet.grid.whole)
    spots = [
        HotSpot(Volume(grid.crop(window), mask), suv[window].copy())
        for window, mask in extract_components(suv >= threshold_suv, min_ml / grid.voxel_ml - 1e-6)
    ]
    if not spots:
        return []
    if doubt := check_rule_applies(scan, threshold_suv):
        return [replace(spot, doubt=doubt, lesion_probability=0.0) for spot in spots]
    return classify_regions(spots, get_body(pet), scan.ct)


def _is_hot_organ(mask: Volume, pet: Volume, threshold_suv: float) -> bool:
    window = pet.grid.window_round(mask.grid.corners())
    suv = pet.read(window)[mask.mask_on(pet.grid.crop(window))]
    return (
        len(suv) * pet.grid.voxel_ml < _MAX_UNNAMED_ORGAN_ML and (suv >= threshold_suv).sum() > len(suv) / 2
    )


def _intersect(spot: HotSpot, mask: Volume) -> np.ndarray:
    """Return the voxels of a region that lie in `mask`."""
    corners, mask_corners = spot.mask.grid.corners(outer=True), mask.grid.corners(outer=True)
    if (corners.min(0) > mask_corners.max(0)).any() or (mask_corners.min(0) > corners.max(0)).any():
        return np.zeros_like(spot.mask.array)
    return mask.mask_on(spot.mask.grid) & spot.mask.array


def _exclude_organ(spot: HotSpot, organ: Volume) -> Iterator[HotSpot]:
    """Split a region into the voxels in `organ` or in the basin of a peak in it, and the others."""
    grid, mask = spot.mask.grid, spot.mask.array
    if spot.organ or not (inside := _intersect(spot, organ)).any():
        yield spot
        return
    is_near = dilate_mask(inside, round(_SPILL_MM / min(grid.spacing_mm)), diagonal=True)
    is_excluded = inside | (inside.ravel()[spot.basins] & is_near & mask)
    if is_excluded.sum() * grid.voxel_ml < min(MIN_PART_ML, spot.volume_ml / 2):
        yield spot
        return
    for part in spot.split(mask & ~is_excluded):
        if part.volume_ml < MIN_PART_ML:
            is_excluded[grid.window_of(part.mask.grid)] |= part.mask.array
        else:
            yield replace(part, cut_from=Reason.EXCLUDED, doubt=spot.doubt)
    yield from (replace(part, organ=Reason.EXCLUDED) for part in spot.split(is_excluded))


@dataclass(frozen=True)
class Settings:
    """The parameters of `isocontour`.

    Attributes:
        suv: The minimum SUV of the outline's voxels.
    """

    suv: float = 4.0

    def __post_init__(self) -> None:
        if self.suv <= 0:
            raise Refusal("bad-setting", "The setting suv must be above zero, not {suv:g}.", suv=self.suv)


def outline(scan: Scan, prompt: Prompt, settings: Settings) -> Estimate:
    """The method `isocontour`: the region that contains the click, as `find` outlines it, of any size."""
    assert scan.pet is not None
    voxel = scan.pet.grid.to_patient(scan.pet.grid.nearest(prompt.click))
    for min_ml in (_MIN_FOCUS_ML, 0):  # the smallest regions are many, so they are classified only if needed
        for spot in find_hot_spots(scan, settings.suv, min_ml):
            if spot.contains(voxel):
                return spot.to_estimate()
    grid = scan.pet.grid.crop(scan.pet.grid.window_round(voxel))
    return Estimate(Volume(grid, np.zeros(grid.shape, np.float32)), (Flag.NO_LESION(),))
