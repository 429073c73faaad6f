"""PERCIST's references: spheres in the right lobe of the liver and in the descending aorta.

The tissue classifier (`measurement.anatomy`) locates both on the PET. A CT that covers them validates the
first and centres the second. docs/reference/references.md has the rules.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lesionfield.errors import Message, Refusal
from lesionfield.imageops.filters import blur, correlate
from lesionfield.imageops.morphology import dilate_mask
from lesionfield.measurement.anatomy import Liver, Tissue, locate_liver, predict_tissue
from lesionfield.measurement.coverage import compute_mask_coverage, compute_sphere_coverage
from lesionfield.measurement.landmarks import STEP_MM, Body, get_body
from lesionfield.model import Grid, Point, References, Scan, Sphere, Volume
from lesionfield.model.grid import to_point

LIVER_MM = 30.0
BLOOD_POOL_MM = 10.0

_LIVER_SEARCH_MM = 50.0  # from the centre of the right lobe
_LIVER_SUV_RATIO = (0.75, 1.22)  # to the liver's SUV
_LIVER_HU = (-20, 200)  # from a fatty liver to an enhanced one
_MAX_LIVER_CV = 0.35

# A user's sphere is checked more loosely, since it is needed where automatic placement has failed.
_MIN_USER_SUV = {LIVER_MM: 0.5, BLOOD_POOL_MM: 0.2}
_MAX_USER_CV = 0.5
_MAX_USER_TO_LIVER = 2.0

# The aorta's search lattice: mm left of the midline, depth, and mm above the centre of the liver.
_AORTA_LATTICE = (np.arange(0, 61, 10), np.linspace(0.45, 0.85, 9), np.arange(60, 211, 15))
_MIN_AORTA_PROBABILITY = 0.1  # of one lattice point; the vessel is about as wide as its position is uncertain
_BLOOD_SUV_RATIO = (0.35, 1.2)  # to the liver's SUV
_BLOOD_HU = (-20, 500)
_PIXEL_MM = 2.0
_AORTA_RADII_MM = (9.0, 12.0, 15.0)
_TEMPLATE_RADIUS_MM = 22.0
_MAX_CT_SHIFT_MM, _MAX_PET_SHIFT_MM = 20.0, 6.0  # from the classifier's estimate

_NO_SUV = Message("no-suv", "A reference sphere needs a PET in SUV.")
_LIVER_NOT_FOUND = Message("no-liver-dome", "The PET does not clearly show the liver.")
_NO_LIVER = Message("no-normal-liver", "The right lobe of the liver shows no 3 cm of even, normal uptake.")
_NO_AORTA = Message("no-aorta", "The descending aorta does not stand out clearly from the tissue round it.")


def place_references(
    scan: Scan, lesions: Iterable[Volume] = (), liver: Point | None = None, blood_pool: Point | None = None
) -> References:
    """Place both spheres, or record why one cannot be placed with confidence.

    Args:
        scan: A PET, with or without a CT.
        lesions: Masks that the spheres must not touch.
        liver: The user's centre of the liver sphere, which is used unchanged.
        blood_pool: The user's centre of the blood-pool sphere, which is used unchanged.
    """
    masks = list(lesions)
    outcomes = {
        "liver": sphere_at(scan, liver, LIVER_MM) if liver else _try_place(_place_liver, scan, masks),
        "blood_pool": sphere_at(scan, blood_pool, BLOOD_POOL_MM)
        if blood_pool
        else _try_place(_place_blood_pool, scan, masks),
    }
    spheres = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, Sphere)}
    absent = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, Message)}
    return References(spheres.get("liver"), spheres.get("blood_pool"), absent)


def check_reference(scan: Scan, sphere: Sphere, lesions: Iterable[Volume] = ()) -> None:
    """Raise `Refusal` if the user's `sphere` is clearly not in normal liver or blood, as its size implies.

    Args:
        scan: The scan that `sphere` was measured in.
        sphere: A liver or blood-pool sphere.
        lesions: Masks that it must not overlap. One that contains the liver's centre is taken for the liver.
    """
    is_liver, liver = sphere.diameter_mm == LIVER_MM, locate_liver(get_body(scan.primary_image()))
    block = Grid.centred(sphere.centre_mm, [15] * 3, [sphere.diameter_mm / 14] * 3)
    centre = Grid.centred(liver.centre_mm, [1] * 3, [STEP_MM] * 3) if liver else None
    tumours = [mask for mask in lesions if not (centre and _merge_masks([mask], centre).any())]
    if _merge_masks(tumours, block)[block.distances_mm(sphere.centre_mm) <= sphere.diameter_mm / 2].any():
        cause = "overlaps a lesion"
    elif liver and sphere.suv_mean > _MAX_USER_TO_LIVER * liver.suv:
        cause = f"has SUV {sphere.suv_mean:.1f}, where the liver has {liver.suv:.1f}"
    elif sphere.suv_mean < _MIN_USER_SUV[sphere.diameter_mm]:
        cause = f"has almost no uptake (SUV {sphere.suv_mean:.2f})"
    elif not _has_density(scan, sphere, _LIVER_HU if is_liver else _BLOOD_HU, min_fraction=0.5):
        cause = "lies in air, lung, fat or bone on the CT"
    elif sphere.suv_sd > _MAX_USER_CV * sphere.suv_mean:
        cause = f"has uneven uptake (SUV {sphere.suv_mean:.1f} ± {sphere.suv_sd:.1f})"
    else:
        return
    raise Refusal(
        "implausible-reference",
        "A sphere at that point {cause}. Choose a point in {tissue}.",
        cause=cause,
        tissue="normal liver" if is_liver else "the descending aorta",
    )


def _try_place(
    place_sphere: Callable[[Scan, Body, Liver, Sequence[Volume]], Sphere | Message],
    scan: Scan,
    lesions: Sequence[Volume],
) -> Sphere | Message:
    if scan.pet is None or not scan.uptake.is_suv:
        return _NO_SUV
    body = get_body(scan.pet)
    if (liver := locate_liver(body)) is None:
        return _LIVER_NOT_FOUND
    try:
        return place_sphere(scan, body, liver, lesions)
    except Refusal as refusal:
        return refusal.message


def _place_liver(scan: Scan, body: Body, liver: Liver, lesions: Sequence[Volume]) -> Sphere | Message:
    """Choose the deepest point in tissue of the liver's SUV. Choosing the lowest SD would bias that SD."""
    window = body.grid.window_round(liver.centre_mm, _LIVER_SEARCH_MM + LIVER_MM)
    grid, ratio = body.grid.crop(window), blur(body.suv[window], [0.8] * 3) / liver.suv
    is_liver = _is_between(ratio, _LIVER_SUV_RATIO) & ~dilate_mask(
        _merge_masks(lesions, grid) | (ratio > 1.5), 2
    )

    ball = Grid.centred((0, 0, 0), [9] * 3, [STEP_MM] * 3).distances_mm((0, 0, 0)) <= LIVER_MM / 2 + STEP_MM
    fits = correlate(np.pad(is_liver, 4), ball / ball.sum()) > 0.95
    fits &= grid.distances_mm(liver.centre_mm) <= _LIVER_SEARCH_MM
    depths = blur(np.pad(is_liver, 4), [LIVER_MM / 2 / STEP_MM] * 3)[4:-4, 4:-4, 4:-4]
    depths -= grid.distances_mm(liver.centre_mm) / 500
    for position in grid.to_patient(np.argwhere(fits))[np.argsort(-depths[fits])][:200:20]:
        sphere = sphere_at(scan, to_point(position.round(1)), LIVER_MM)
        if sphere.suv_sd < _MAX_LIVER_CV * sphere.suv_mean and _has_density(scan, sphere, _LIVER_HU):
            return sphere
    return _NO_LIVER


def _place_blood_pool(scan: Scan, body: Body, liver: Liver, lesions: Sequence[Volume]) -> Sphere | Message:
    """Of the three likeliest planes of the descending aorta, choose the sphere with the median SUV."""
    left_mm, depths, above_mm = _AORTA_LATTICE
    heights_mm = liver.centre_mm[2] + above_mm
    heights_mm = heights_mm[heights_mm < body.heights_mm[-1] - BLOOD_POOL_MM]
    if not len(heights_mm):
        return _NO_AORTA
    planes = body.to_patient(left_mm, depths[:, None], heights_mm[:, None, None]).reshape(
        len(heights_mm), -1, 3
    )
    probabilities = predict_tissue(body, planes.reshape(-1, 3))[:, Tissue.AORTA].reshape(planes.shape[:2])
    spheres: list[Sphere] = []
    for index in np.argsort(-probabilities.max(axis=1)):
        if len(spheres) == 3 or probabilities[index].max() < _MIN_AORTA_PROBABILITY:
            break
        estimate = np.average(planes[index], axis=0, weights=probabilities[index] ** 3)
        sphere = sphere_at(scan, _centre_in_aorta(scan, body, estimate), BLOOD_POOL_MM)
        surroundings = Grid.centred(sphere.centre_mm, [7] * 3, [4] * 3)
        if (
            _is_between(sphere.suv_mean / liver.suv, _BLOOD_SUV_RATIO)
            and not _merge_masks(lesions, surroundings).any()
            and _has_density(scan, sphere, _BLOOD_HU)
        ):
            spheres.append(sphere)
    return sorted(spheres, key=lambda sphere: sphere.suv_mean)[len(spheres) // 2] if spheres else _NO_AORTA


def _centre_in_aorta(scan: Scan, body: Body, estimate: np.ndarray) -> Point:
    """Move an estimate within its plane to the centre of the vessel: on the CT if that shows it."""
    length = 2 * round((_MAX_CT_SHIFT_MM + _TEMPLATE_RADIUS_MM) / _PIXEL_MM) + 1
    plane = Grid.centred(estimate, (1, length, length), [_PIXEL_MM] * 3)
    has_ct = scan.ct is not None and scan.ct.grid.contains(estimate)
    scores = _score_vessel(scan.ct.sample(plane, fill=-1000)) if scan.ct and has_ct else np.zeros(1)
    max_shift_mm = _MAX_CT_SHIFT_MM
    if scores.max() <= 1:
        slab = Grid.centred(estimate, (5, length, length), (STEP_MM, _PIXEL_MM, _PIXEL_MM))
        mean, sd = _measure_disc(Volume(body.grid, body.suv).sample(slab).mean(axis=0, keepdims=True), 10)
        scores, max_shift_mm = mean - 2 * sd, _MAX_PET_SHIFT_MM
    grid = Grid.centred(estimate, scores.shape, [_PIXEL_MM] * 3)
    best = np.where(grid.distances_mm(estimate) <= max_shift_mm, scores, -np.inf).argmax()
    return to_point(grid.to_patient(np.unravel_index(best, grid.shape)).round(1))


def _score_vessel(hu: np.ndarray) -> np.ndarray:
    """Score each pixel of a CT plane, less its border, as the aorta's centre. Over 1 is a match.

    The disc must be uniform, unlike a vertebra, and have lung on its left. Contrast agent adds nothing.
    """
    hu, offsets = blur(hu, (0, 0.7, 0.7)).clip(-200, 600), _make_template_offsets()
    is_left = _is_between(np.angle(offsets, deg=True), (-70, 100))
    scores = []
    for radius_mm in _AORTA_RADII_MM:
        mean, sd = _measure_disc(hu, radius_mm - 1)
        arc = is_left & _is_between(np.abs(offsets), (radius_mm + 2, radius_mm + 7))
        scores.append(np.minimum(mean, 40) - 2 * sd - _average_template(np.minimum(hu, 40), arc))
    return np.max(scores, axis=0) / 90


def _measure_disc(planes: np.ndarray, radius_mm: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and standard deviation within `radius_mm` of each pixel."""
    disc = np.abs(_make_template_offsets()) <= radius_mm
    mean, square = _average_template(np.stack([planes, planes**2]), disc)
    return mean, np.sqrt(np.maximum(square - mean**2, 0))


def _make_template_offsets() -> np.ndarray:
    """Return the offsets of a template's pixels in mm, as x + iy."""
    line = np.arange(-_TEMPLATE_RADIUS_MM, _TEMPLATE_RADIUS_MM + 1, _PIXEL_MM)
    return line + 1j * line[:, None]


def _average_template(planes: np.ndarray, template: np.ndarray) -> np.ndarray:
    return correlate(planes, template[None] / template.sum())


def _is_between(values: Any, limits: Sequence[float]) -> Any:
    return (values >= limits[0]) & (values <= limits[1])


def _merge_masks(masks: Sequence[Volume], grid: Grid) -> np.ndarray:
    """Return the voxels of `grid` that any of `masks` overlaps."""
    merged, corners = np.zeros(grid.shape, bool), grid.corners(outer=True)
    for mask in masks:
        mask_corners = mask.grid.corners(outer=True)
        if (mask_corners.min(0) <= corners.max(0)).all() and (corners.min(0) <= mask_corners.max(0)).all():
            window = grid.window_round(mask_corners)
            merged[window] |= compute_mask_coverage(mask, grid.crop(window)) > 0
    return merged


def _has_density(scan: Scan, sphere: Sphere, limits_hu: Sequence[float], min_fraction: float = 0.95) -> bool:
    """Return whether the CT is within `limits_hu` in `min_fraction` of `sphere`, or does not cover it."""
    if scan.ct is None or not scan.ct.grid.contains(sphere.centre_mm):
        return True
    block = Grid.centred(sphere.centre_mm, [15] * 3, [sphere.diameter_mm / 14] * 3)
    hu = blur(scan.ct.sample(block), [1] * 3)[block.distances_mm(sphere.centre_mm) <= sphere.diameter_mm / 2]
    return bool(_is_between(hu, limits_hu).mean() > min_fraction)


def sphere_at(scan: Scan, centre: Point, diameter_mm: float) -> Sphere:
    """The SUV in a sphere. Each voxel counts by the share of the sphere that lies in it."""
    if scan.pet is None or not scan.uptake.is_suv:
        raise Refusal(_NO_SUV.code, _NO_SUV.template)
    grid = scan.pet.grid
    middle = np.array(grid.nearest(centre))
    index, radius = grid.to_index(centre), diameter_mm / 2 / np.array(grid.spacing_mm)
    if (index - radius <= -0.5).any() or (index + radius >= np.array(grid.shape) - 0.5).any():
        raise Refusal(
            "sphere-outside-pet",
            "The {diameter_mm:g} mm reference sphere leaves the PET. Choose a point further in.",
            diameter_mm=diameter_mm,
        )
    shares = compute_sphere_coverage(
        grid.spacing_mm, diameter_mm / 2, to_point((index - middle) * grid.spacing_mm)
    )
    block = Grid.centred(grid.to_patient(middle), shares.shape, grid.spacing_mm, grid.axes)
    values = scan.pet.sample(block, nearest=True)
    mean = float((shares * values).sum())
    return Sphere(to_point(centre), diameter_mm, mean, float(np.sqrt((shares * (values - mean) ** 2).sum())))


class SphereUptake(NamedTuple):
    """The mean and standard deviation of SUL in a sphere."""

    mean: float
    sd: float


def sul_in_sphere(scan: Scan, centre: Point, diameter_mm: float = LIVER_MM) -> SphereUptake:
    """SUV by lean body mass in a sphere."""
    if (lean := scan.uptake.lean_factor) is None:
        raise Refusal("no-sul", "SUV by lean body mass needs the patient's height and sex.")
    sphere = sphere_at(scan, centre, diameter_mm)
    return SphereUptake(lean * sphere.suv_mean, lean * sphere.suv_sd)
