"""Validation, ordering and registration of the visits of a course."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lesionfield.errors import Message, Refusal
from lesionfield.longitudinal.redetection import compute_equivalent_radius_mm
from lesionfield.model import Lesion, Modality, Point, Scan, Volume
from lesionfield.model.admission import Difference, Operand, allow_all_but, check_admission, find_conflicts
from lesionfield.model.course import BASELINE, Visit
from lesionfield.model.grid import to_point
from lesionfield.registration import (
    DENSITY,
    SIGNAL,
    Match,
    RegistrationImage,
    match_bodies,
    match_globally,
    match_locally,
    transform_points,
)

_MIN_FIT = 0.3  # unrelated images reach 0.15 to 0.3
_MIN_SAME_PATIENT_FIT = 0.6  # the PETs of two people reach 0.52
_FULL_OVERLAP = 0.55  # at a lower overlap fraction, a good fit may be spurious
_IMAGE_CACHE_SIZE = 4
_MAX_OVERRIDE_WEIGHT_RATIO = 1.8  # a weight in pounds is 2.2 times that in kilograms


def sort_visits(baseline: Visit, later: Sequence[Visit], *, keep_order: bool = False) -> tuple[Visit, ...]:
    """Name and date the visits, sorting `later` by date unless a date is missing or `keep_order` is set."""
    scans = [visit.result.scan for visit in (baseline, *later)]
    for scan in scans[1:]:
        first, second = Operand.from_scan("the baseline", scans[0]), Operand.from_scan("a visit", scan)
        check_admission(first, second, allow=allow_all_but(Difference.MODALITY))
    dates = [scan.study.acquired and scan.study.acquired.replace(tzinfo=None) for scan in scans]
    order = list(range(1, len(scans)))
    if all(dates[1:]) and not keep_order:
        order.sort(key=lambda index: str(dates[index]))
    visits = [replace(baseline, name=BASELINE, day=0 if dates[0] else None)]
    for number, index in enumerate(order, 1):
        start, date = dates[0], dates[index]
        day = (date.date() - start.date()).days if start and date else None
        visits.append(replace(later[index - 1], name=f"visit-{number}", day=day))
    return tuple(visits)


def find_identity_mismatch(baseline: Visit, visit: Visit, aligner: VisitRegistrar) -> Message | None:
    """Return why `visit` may not be the patient of `baseline`, or None. Without IDs, anatomy must match."""
    baseline_scan, visit_scan = baseline.result.scan, visit.result.scan
    for conflict in find_conflicts(
        baseline.to_operand(), visit.to_operand(), allow=allow_all_but(Difference.PATIENT)
    ):
        return conflict
    if (baseline_scan.study.patient and visit_scan.study.patient) or _has_same_anatomy(
        baseline_scan, visit_scan, aligner
    ):
        return None
    template = "The files do not say whose scan {visit} is, and its anatomy does not match the baseline's."
    return Message("unmatched-anatomy", template, visit=visit.name)


def _has_same_anatomy(earlier: Scan, later: Scan, aligner: VisitRegistrar) -> bool:
    if not (earlier.ct and later.ct):
        return aligner.compute_similarity(earlier, later) >= _MIN_SAME_PATIENT_FIT
    try:
        match_bodies(earlier.ct, later.ct)
    except Refusal:
        return False
    return True


def find_body_size_mismatch(earlier: Visit, visit: Visit) -> Message | None:
    """Return a message if the weight or height of `visit` is implausible given `earlier`, else None.

    Weight may change by 10%, plus 10% per month, up to 40%. A user-supplied weight may change more.
    """
    scan, earlier_uptake = visit.result.scan, earlier.result.scan.uptake
    days = np.inf if visit.day is None or earlier.day is None else abs(visit.day - earlier.day)
    max_weight_ratio = (
        _MAX_OVERRIDE_WEIGHT_RATIO if scan.inputs.weight_kg else min(1.1 + 0.1 * days / 30, 1.4)
    )
    max_height_ratio = np.inf if scan.inputs.height_cm else 1.1
    for quantity, unit, max_ratio, values in (
        ("weight", "kg", max_weight_ratio, (earlier_uptake.weight_kg, scan.uptake.weight_kg)),
        ("height", "cm", max_height_ratio, (earlier_uptake.height_cm, scan.uptake.height_cm)),
    ):
        before, after = values
        if before and after and max(before, after) > max_ratio * min(before, after):
            return Message(
                f"implausible-{quantity}",
                "The {what} is {before:g} {unit} at {earlier} and {after:g} {unit} at {visit}, "
                "which is not plausible.",
                what=quantity,
                unit=unit,
                before=before,
                after=after,
                earlier=earlier.name,
                visit=visit.name,
            )
    return None


def transform_point(point: Point, transform: np.ndarray) -> Point:
    """Apply the rigid `transform` to `point`, rounding to 0.01 mm."""
    return to_point(transform_points(transform, np.array(point)).round(2))


def compute_mask_distance_mm(mask: Volume, point: Point, max_distance_mm: float = np.inf) -> float:
    """Return the distance from `point` to the nearest voxel of `mask`, or inf past `max_distance_mm`."""
    crop = mask if max_distance_mm == np.inf else mask.crop(mask.grid.window_round(point, max_distance_mm))
    return float(crop.grid.distances_mm(point)[crop.array].min(initial=np.inf))


class VisitRegistrar:
    """Registers visits to each other. It caches every match, and the last few downsampled images."""

    def __init__(self) -> None:
        self._images: OrderedDict[Volume, RegistrationImage] = OrderedDict()
        self._local_transforms: dict[tuple[str, Volume, Volume], np.ndarray | None] = {}
        self._global_matches: dict[tuple[Volume, Volume], Match] = {}

    def compute_similarity(self, earlier: Scan, later: Scan) -> float:
        """Return the global similarity of `earlier` and `later`, from 0 to 1."""
        global_match = self._match_globally(*self._select_images(earlier, later))
        return global_match.fit * min(global_match.overlap / _FULL_OVERLAP, 1)

    def find_local_transform(self, lesion: Lesion, scan: Scan) -> np.ndarray | None:
        """Return the rigid transform of the region around `lesion` to `scan`, or None for a poor fit."""
        pair = self._select_images(lesion.scan, scan, lesion.centre_mm)
        if (key := (lesion.digest, pair[0].volume, pair[1].volume)) not in self._local_transforms:
            global_match = self._match_globally(*pair)
            local_match = match_locally(
                *pair, global_match, lesion.centre_mm, skip_mm=compute_equivalent_radius_mm(lesion) + 3
            )
            fit = max(local_match.fit, global_match.fit) * min(global_match.overlap / _FULL_OVERLAP, 1)
            self._local_transforms[key] = local_match.transform if fit >= _MIN_FIT else None
        return self._local_transforms[key]

    def map_to_earlier(self, earlier: Scan, later: Scan, point: Point) -> Point | None:
        """Map `point` from `later` to `earlier` by the global transform, or None if the fit is poor."""
        if self.compute_similarity(earlier, later) < _MIN_FIT:
            return None
        inverse = np.linalg.inv(self._match_globally(*self._select_images(earlier, later)).transform)
        return transform_point(point, inverse)

    def _match_globally(self, fixed: RegistrationImage, moving: RegistrationImage) -> Match:
        if (key := (fixed.volume, moving.volume)) not in self._global_matches:
            self._global_matches[key] = match_globally(fixed, moving)
        return self._global_matches[key]

    def _select_images(
        self, earlier: Scan, later: Scan, point: Point | None = None
    ) -> tuple[RegistrationImage, RegistrationImage]:
        """Select the images to register near `point`: CT or a low b-value, which therapy changes least."""
        shared = [modality for modality in earlier.modalities if modality in later.modalities]
        covering = [
            candidate
            for candidate in shared
            if point is None or earlier.image(candidate).grid.contains(point)
        ]
        modality = min(covering or shared, key=lambda candidate: candidate.is_functional)
        volumes = [scan.image(modality) for scan in (earlier, later)]
        if modality is Modality.DWI:
            low_b_image = min(earlier.dwi, key=lambda image: abs(image.b - 100))
            volumes = [
                low_b_image.volume,
                min(later.dwi, key=lambda image: abs(image.b - low_b_image.b)).volume,
            ]
        for volume in volumes:
            self._images.setdefault(
                volume, RegistrationImage(volume, SIGNAL if modality.is_functional else DENSITY)
            )
            self._images.move_to_end(volume)
        while len(self._images) > _IMAGE_CACHE_SIZE:
            self._images.popitem(last=False)
        return self._images[volumes[0]], self._images[volumes[1]]
