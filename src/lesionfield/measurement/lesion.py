"""All measurements of one lesion, and their totals over a scan."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from lesionfield.errors import Message, Refusal
from lesionfield.imageops.components import find_overlaps
from lesionfield.measurement.coverage import extract_masked_values, select_covered_voxels
from lesionfield.measurement.diffusion import measure_diffusion
from lesionfield.measurement.scanner_adc import measure_scanner_adc
from lesionfield.measurement.size import compute_max_distance, measure_size
from lesionfield.measurement.statistics import compute_intensity_statistics
from lesionfield.measurement.uptake import measure_uptake
from lesionfield.model import Analysis, Lesion, Measurements, Result, Review, Scan, Volume
from lesionfield.model.flags import Flag
from lesionfield.model.lesion import SPHERE
from lesionfield.model.modalities import Modality
from lesionfield.model.quantities import QUANTITIES, TOTAL_BOUNDS

_MAP_MARGIN_MM = 10.0

_MAX_UNDECIDED_CHANGE = 0.05


def measure_lesion(scan: Scan, mask: Volume, b: float | None = None) -> Analysis:
    """Measure `mask` on `scan`. The result depends only on the scan and the mask's voxels.

    Args:
        scan: The images.
        mask: The lesion's voxels, on a crop of the scan's grid.
        b: For DWI, the b-value of the image that the mask was drawn on, by default the highest.
    """
    if not mask.array.any():
        raise Refusal("empty-outline", "The outline is empty, so there is nothing to measure.")
    cropped = mask.trimmed()
    mask = Volume(scan.grid.crop(scan.grid.window_of(cropped.grid)), cropped.array.astype(bool, copy=False))
    size = measure_size(mask, scan.primary_image().grid)
    if Flag.FAULTY_SCAN.is_in(scan.flags):
        return Analysis(Measurements(**size, signals=()))

    diffusion = measure_diffusion(scan, mask, b) if scan.dwi else Analysis()
    values = size | diffusion.measurements.as_dict()
    flags = list(diffusion.flags)
    for modality in scan.modalities:
        if modality in _MEASURERS:
            image_values, image_flags = _MEASURERS[modality](scan, mask)
            values |= image_values
            flags += image_flags
    measurements = Measurements(**values, signals=diffusion.measurements.signals)
    adc_map = (
        scan.adc.crop(scan.grid.window_round(mask.grid.corners(), _MAP_MARGIN_MM))
        if scan.adc and not scan.dwi
        else diffusion.adc_map
    )
    return Analysis(measurements, tuple(flags), diffusion.by_b, adc_map)


def _measure_density(scan: Scan, mask: Volume) -> tuple[dict[str, float], list[Message]]:
    ct = scan.image(Modality.CT)
    inside, view_fraction = select_covered_voxels(mask, ct.grid)
    return compute_intensity_statistics(
        extract_masked_values(ct, inside), "hu"
    ) if inside and view_fraction == 1 else {}, []


_MEASURERS = {
    Modality.PET: measure_uptake,
    Modality.CT: _measure_density,
    Modality.ADC: measure_scanner_adc,
}


def compute_result_totals(result: Result) -> dict[str, float]:
    """Return the totals of `result`. A search without detections has a total volume of zero.

    With undecided regions it has their `TOTAL_BOUNDS`. It then lacks each total that they could change by
    over `_MAX_UNDECIDED_CHANGE`, and all totals if one of them is the hottest region.
    """
    if result.search and not result.found:
        return dict.fromkeys(("volume_ml", "tlg_g"), 0.0)
    upper = totals(result.lesions)
    if not (undecided := set(result.undecided)):
        return upper
    lower = totals(lesion for lesion in result.lesions if lesion not in undecided)
    bounds = {
        key: side.get(name, 0.0)
        for name, keys in TOTAL_BOUNDS.items()
        for key, side in zip(keys, (lower, upper), strict=True)
    }
    if any(lower.get(name) != upper.get(name) for name in ("suv_max", "suv_peak")):
        return bounds
    is_stable = {name: upper[name] <= (1 + _MAX_UNDECIDED_CHANGE) * lower.get(name, 0) for name in upper}
    return {name: value for name, value in upper.items() if is_stable[name]} | bounds


def compute_totals_with_review(result: Result) -> dict[str, float | bool]:
    """Return the totals of `result`, and whether a reviewer has accepted it."""
    return compute_result_totals(result) | {"reviewed": result.review == Review.ACCEPTED}


def totals(lesions: Iterable[Lesion]) -> dict[str, float]:
    """Aggregate each totalled quantity that all `lesions` have, and add `dmax_mm`.

    Plain spheres do not count, since they may lie in normal tissue.
    """
    detected = [lesion for lesion in lesions if lesion.found and lesion.request.method != SPHERE]
    if not detected:
        return {}
    per_lesion, disjoint = (
        [lesion.measurements for lesion in detected],
        list(_measure_disjoint_groups(detected)),
    )
    combined = {
        name: quantity.total(values)
        for name, quantity in QUANTITIES.items()
        if quantity.total
        and None
        not in (
            values := [
                getattr(measurements, name)
                for measurements in (per_lesion if quantity.total is max else disjoint)
            ]
        )
    }
    return combined | {"dmax_mm": compute_max_distance([lesion.centre_mm for lesion in detected])}


def _measure_disjoint_groups(lesions: Sequence[Lesion]) -> Iterator[Measurements]:
    """Yield the measurements of `lesions`, merging overlapping ones so that no voxel counts twice."""
    scan, masks = lesions[0].scan, [lesion.mask for lesion in lesions]
    overlaps, counted = find_overlaps(masks, scan.grid), set()
    for first, lesion in enumerate(lesions):
        if first in counted:
            continue
        group = [first]
        for member in group:  # breadth-first: the list grows during iteration
            group += [other for other in overlaps[member] if other not in group]
        counted.update(group)
        if len(group) == 1:
            yield lesion.measurements
        else:
            grid = scan.grid.crop(scan.grid.window_round([masks[i].grid.corners() for i in group]))
            union = Volume(grid, np.any([masks[i].mask_on(grid) for i in group], axis=0))
            yield measure_lesion(scan, union, lesion.request.prompt.b).measurements
