"""Threshold-based detection of all lesions in a PET, and the user's decisions on them."""

import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lesionfield.errors import Refusal
from lesionfield.io.formats import read_image
from lesionfield.io.labels import read_structures
from lesionfield.io.labels.mask_resampling import compute_outside_fraction, rasterise_in_scan
from lesionfield.io.labels.selection import select_structures
from lesionfield.measurement.references import LIVER_MM, check_reference, place_references, sphere_at
from lesionfield.model import (
    DetectionRule,
    Lesion,
    MaskSource,
    NormalUptake,
    Prompt,
    Reason,
    References,
    Request,
    Result,
    Scan,
    Segmentation,
    Volume,
)
from lesionfield.model.coordinates import Coordinates, parse_prompt
from lesionfield.model.lesion import IMPORTED
from lesionfield.segmentation.detection.hot_spots import find_candidates, require_suv
from lesionfield.segmentation.detection.regions import HotSpot
from lesionfield.segmentation.pipeline import create_draft
from lesionfield.segmentation.runner import MAX_LESIONS, SegmentationPipeline

RULES = {"suv4": 4.0, "suv2.5": 2.5, "percist": None}
"""The SUV threshold of each rule. PERCIST's is computed from the liver."""

_NORMAL_ORGAN = re.compile(
    r"brain|heart.*|kidneys?([_ ](l|r|left|right))?|ureter.*|(urinary[_ ])?bladder", re.IGNORECASE
)
_TUMOUR_HOST_ORGAN = re.compile(
    r"lung|liver|spleen|vertebra|rib_|femur|body|external|[gcip]tv", re.IGNORECASE
)
_MAX_ORGAN_COUNT = 20  # a map with more labels covers the whole anatomy, including tumours


def find(
    scan: Scan,
    *,
    rule: str = "suv4",
    min_ml: float = 3.0,
    exclude: Any = (),
    exclude_roi: str | None = None,
    liver: Any = None,
    coordinates: Coordinates = "lps",
) -> Result:
    """Outline and measure every lesion of a PET, and set normal uptake aside.

    The lesions are the regions of the PET's own voxels at or over a threshold, the largest first. Their masks
    lie on the PET's grid, also where there is a CT. Those that may be normal uptake are `Result.undecided`:
    decide each with `set_aside` or `bring_back`. Until then, a total that they could change is absent.

    Args:
        scan: From `read`, with a PET in SUV.
        rule: "suv4", "suv2.5", or "percist": 1.5 times the liver's mean and twice its standard deviation.
        min_ml: The minimum volume of a lesion.
        exclude: A label image, RTSTRUCT or SEG of organs whose uptake is normal, or several. Of a map of the
            whole anatomy, such as TotalSegmentator's, only brain, heart, kidneys, ureters and bladder count.
        exclude_roi: The names or numbers of the labels that count, with commas between.
        liver: The centre of the liver's reference sphere, which is otherwise placed automatically.
        coordinates: Of that point: "lps", "ras" or "voxel".

    Raises:
        Refusal: The scan has no PET in SUV, or the rule needs a liver that cannot be placed.
    """
    rule = check_rule(rule, min_ml)
    require_suv(scan)
    if scan.inputs.register:
        template = "A search takes the PET's own voxels, so it moves no PET. Leave out the CT with <ct=none>."
        raise Refusal("find-registered", template)
    scan = replace(scan, inputs=replace(scan.inputs, masks_on_pet=scan.ct is not None))
    organs = _load_excluded_organs(exclude, exclude_roi, scan)
    point = None if liver is None else parse_prompt(scan, liver, None, None, coordinates=coordinates).click
    if point:
        check_reference(scan, sphere_at(scan, point, LIVER_MM))

    references = None
    if (threshold_suv := RULES[rule]) is None:
        references = place_references(scan, liver=point)
        threshold_suv = _compute_percist_threshold(references)
    spots = find_candidates(scan, threshold_suv, min_ml, *organs)
    spots.sort(key=lambda spot: spot.organ is not None)
    if len(spots) > MAX_LESIONS:
        raise Refusal(
            "too-many-lesions",
            "The rule gives {count} regions, over the limit of {most}. Check the SUV. Or raise <min_ml>.",
            count=len(spots),
            most=MAX_LESIONS,
        )

    outlined = [
        _outline_hot_spot(scan, spot, f"lesion {number}", threshold_suv)
        for number, spot in enumerate(spots, 1)
    ]
    normal = tuple(
        NormalUptake(*pair, spot.organ, spot.centre_mm, spot.volume_ml, spot.suv_max)
        for pair, spot in zip(outlined, spots, strict=True)
        if spot.organ
    )
    result = _measure_outlines(scan, outlined[: len(outlined) - len(normal)])
    return replace(
        result,
        normal_uptake=normal,
        search=DetectionRule(rule, threshold_suv, float(min_ml)),
        references=references
        or place_references(scan, [lesion.mask for lesion in result.lesions], liver=point),
    )


def check_rule(rule: str, min_ml: float) -> str:
    """Validate `rule` and `min_ml`, and return the rule's key in `RULES`."""
    if (name := re.sub(r"[\s_-]", "", rule.lower())) not in RULES:
        template = "There is no rule {rule!r}. Choose from: {known}."
        raise Refusal("unknown-rule", template, rule=rule, known=", ".join(RULES))
    if not 0 <= min_ml < math.inf:
        raise Refusal("bad-min-ml", "<min_ml> must be zero or more, got {ml:g}.", ml=min_ml)
    return name


def set_aside(result: Result, name: str) -> Result:
    """Return `result` with the lesion `name` moved to its normal uptake, out of its mask and totals."""
    lesion = result.lesions[_find_index(name, result.lesions)]
    measurements = lesion.measurements
    uptake = NormalUptake(
        replace(lesion.request, undecided=False),
        lesion.outline,
        Reason.USER,
        lesion.centre_mm,
        measurements.volume_ml or 0.0,
        measurements.suv_max,
    )
    return replace(
        result,
        lesions=tuple(other for other in result.lesions if other is not lesion),
        normal_uptake=tuple(sorted([*result.normal_uptake, uptake], key=_get_sort_key)),
    )


def bring_back(result: Result, name: str) -> Result:
    """Return `result` with the normal uptake or the undecided region `name` as a lesion."""
    if any(lesion.name == name and lesion.request.undecided for lesion in result.lesions):
        lesions = (
            set_undecided(lesion, False) if lesion.name == name else lesion for lesion in result.lesions
        )
        return replace(result, lesions=tuple(lesions))
    uptake = result.normal_uptake[_find_index(name, result.normal_uptake)]
    index = sum(_get_sort_key(lesion) < _get_sort_key(uptake) for lesion in result.lesions)
    outlined = [(lesion.request, lesion.outline) for lesion in result.lesions]
    outlined.insert(index, (uptake.request, uptake.outline))
    remaining = tuple(other for other in result.normal_uptake if other is not uptake)
    return replace(result, lesions=_measure_outlines(result.scan, outlined).lesions, normal_uptake=remaining)


def set_undecided(lesion: Lesion, undecided: bool) -> Lesion:
    """Return `lesion` with its request's field `undecided` set."""
    return replace(lesion, request=replace(lesion.request, undecided=undecided))


def _get_sort_key(candidate: Any) -> float:
    return candidate.number


def _find_index(name: str, candidates: Sequence[Any]) -> int:
    names = [candidate.name for candidate in candidates]
    if name not in names:
        template = "{name!r} is not among these: {known}."
        raise Refusal("no-such-lesion", template, name=name, known=", ".join(names[:20]) or "there are none")
    return names.index(name)


def _compute_percist_threshold(references: References) -> float:
    """Return PERCIST's threshold in SUV from `references`. SUL is SUV times one factor per scan."""
    if references.liver is None:
        template = "PERCIST's threshold needs the liver. {cause} Give a point in it with <liver>."
        raise Refusal("no-liver", template, cause=references.absent.get("liver", ""))
    return 1.5 * references.liver.suv_mean + 2 * references.liver.suv_sd


def _outline_hot_spot(
    scan: Scan, spot: HotSpot, name: str, threshold_suv: float
) -> tuple[Request, Segmentation]:
    """Return the request and outline of `spot`: a click at its peak, or a mask if a label map cut it."""
    request = Request(name, Prompt(at=(spot.peak,)), "isocontour", {"suv": threshold_suv})
    outline = create_draft(scan, request.prompt, spot.to_estimate(), keep_all=True)
    if Reason.EXCLUDED in (spot.cut_from, spot.organ):
        request = Request(name, Prompt(), IMPORTED, imported=MaskSource("", "", outline.membership))
    return replace(request, undecided=spot.doubt is not None), outline


def _measure_outlines(scan: Scan, outlined: Sequence[tuple[Request, Segmentation]]) -> Result:
    requests, outliner = [request for request, _ in outlined], SegmentationPipeline(scan)
    outliner.adopt(requests, [outline for _, outline in outlined])
    return outliner.run(requests)


def _load_excluded_organs(exclude: Any, roi: str | None, scan: Scan) -> tuple[list[Volume], list[Volume]]:
    """Return the masks in `exclude` that `roi` selects: those of known organs, and those of unknown ones.

    A label is unknown if its file has several, `roi` is not given, and the file does not name it.
    """
    known: list[Volume] = []
    unknown: list[Volume] = []
    for source in _expand_label_sources(exclude if isinstance(exclude, list | tuple) else [exclude]):
        structures = select_structures(read_structures(source), roi or "all")
        if not roi and (
            len(structures) > _MAX_ORGAN_COUNT
            or any(_TUMOUR_HOST_ORGAN.search(structure.name) for structure in structures)
        ):
            structures = [structure for structure in structures if _NORMAL_ORGAN.fullmatch(structure.name)]
            if not structures:
                raise Refusal(
                    "whole-anatomy-excluded",
                    "The label map covers organs in which tumours lie, and names none with normal uptake. "
                    "Give the labels of brain, heart, kidneys and bladder with <exclude_roi>.",
                )
        organ_masks = [rasterise_in_scan(structure, scan, None)[0] for structure in structures]
        if all(compute_outside_fraction(mask, scan.grid) == 1 for mask in organ_masks):
            template = "The label map lies wholly outside the PET. Check that it was made from this scan."
            raise Refusal("outline-outside-scan", template)
        for structure, mask in zip(structures, organ_masks, strict=True):
            is_unknown = not roi and len(structures) > 1 and re.fullmatch(r"lesion \d+", structure.name)
            (unknown if is_unknown else known).append(mask)
    return known, unknown


def _expand_label_sources(sources: Iterable[Any]) -> list[Any]:
    """Expand each directory of per-organ files in `sources` (TotalSegmentator) to its normal organs."""
    files = []
    for source in (source for source in sources if source is not None):
        paths = Path(source).glob("*.nii*") if isinstance(source, str | os.PathLike) else ()
        organs = [path for path in sorted(paths) if _NORMAL_ORGAN.fullmatch(path.name.partition(".")[0])]
        # The mask of an organ outside the field of view is empty.
        files += [path for path in organs if read_image(path).array.any()] or [source]
    return files
