"""CT-to-CT registration of a lesion in three stages: whole body, surroundings, and the lesion itself."""

import itertools
from dataclasses import replace

import numpy as np

from lesionfield.errors import Refusal
from lesionfield.imageops.filters import blur
from lesionfield.model import Volume
from lesionfield.registration.correlation import Match, refine_transform, transform_points
from lesionfield.registration.level import DENSITY, Bands, PyramidLevel
from lesionfield.registration.rigid import RegistrationImage, build_translation, match_globally, match_locally

_FAT_TO_BONE: Bands = ((-200.0, 400.0),)  # excludes air: skin and lungs match between any two patients
_DEPTH_MM, _SOFT_TISSUE = 8.0, 0.6  # −160 HU in the band of DENSITY
_PATCH_COUNT, _MIN_MATCHING_PATCHES = 7, 4
_MIN_PATCH_FIT = 0.68  # median 0.59 between different chests; 0.80 for one chest deformed by 15 mm
_MIN_GLOBAL_FIT = 0.55  # different patients' thighs reach 0.51
_MIN_FIT = 0.45  # for a lesion or its surroundings
_MIN_LESION_FIT = 0.3  # for a lesion with high contrast on the fixed CT
_HIGH_CONTRAST_HU = 100.0  # standard deviation over a lesion and its edge
_SEARCH_MM, _SEARCH_STEP_MM = (12, 12, 24), 3  # respiratory motion is mostly superior-inferior
_PENALTY_PER_MM = 0.01  # fit gain required per mm that a lesion moves relative to its surroundings
_DEFORMABLE_RADIUS_MM = 20.0  # above this radius, the sides of a lesion can move differently
_OCTANT_STIFFNESS = (2e-3, 10.0)
_TRANSLATION_ONLY = (1e-4, 10.0)  # the rotation of a round lesion is not identifiable


def match_bodies(fixed: Volume, moving: Volume, *, is_same_patient: bool = False) -> Match:
    """Register CT `moving` to `fixed` globally, and verify the result in patches of bone and muscle.

    The femurs of two patients can match in most patches. So unless `is_same_patient` (from the headers),
    either the global fit must also be good, or every patch must match.

    Raises:
        Refusal: The CTs do not show the same anatomy.
    """
    fixed_image, moving_image = RegistrationImage(fixed, DENSITY), RegistrationImage(moving, DENSITY)
    global_match = match_globally(fixed_image, moving_image)
    density = fixed_image.overview.channels[0]
    # Exclude the couch, which is dense and identical for all patients, but thin.
    is_deep = blur(density, _DEPTH_MM / np.array(fixed_image.overview.grid.spacing_mm)) > _SOFT_TISSUE
    points = fixed_image.overview.grid.to_patient(np.argwhere(is_deep))
    is_in_overlap = moving_image.overview.contains(transform_points(global_match.transform, points))
    densest = points[is_in_overlap][np.argsort(-density[is_deep][is_in_overlap])[: is_in_overlap.sum() // 4]]
    images = RegistrationImage(fixed, _FAT_TO_BONE), RegistrationImage(moving, _FAT_TO_BONE)
    fits = (
        match_locally(*images, global_match, centre, reach_mm=40.0, cells=240).fit
        for centre in np.random.default_rng(0).permutation(densest)[:_PATCH_COUNT]
    )
    is_likely = is_same_patient or (global_match.fit >= _MIN_GLOBAL_FIT and global_match.overlap >= 0.5)
    required_count = _MIN_MATCHING_PATCHES if is_likely else _PATCH_COUNT
    matching_count = len(
        list(itertools.islice((fit for fit in fits if fit >= _MIN_PATCH_FIT), required_count))
    )
    if matching_count < required_count:
        raise Refusal(
            "poor-match",
            "The two CTs do not show the same anatomy: {count} of {total} patches match, and {required} "
            "must. They may be of different patients or body parts. Check the series.",
            count=matching_count,
            total=_PATCH_COUNT,
            required=required_count,
        )
    return global_match


def match_lesion(fixed: Volume, moving: Volume, start: Match, mask: Volume, name: str) -> Match:
    """Register one lesion. Its surroundings give the rotation and, at low contrast, the translation.

    Args:
        fixed: The CT on which the lesion was outlined.
        moving: The target CT.
        start: The global match, or the lesion's match in the previous phase.
        mask: The lesion's mask, on any grid.
        name: The lesion's name, for messages.

    Raises:
        Refusal: Neither the lesion nor its surroundings match, or a high-contrast lesion does not match.
    """
    rng = np.random.default_rng(0)
    points = mask.grid.to_patient(rng.choice(np.argwhere(mask.array), 800))
    centre = points.mean(axis=0)
    radius_mm = float(np.percentile(np.linalg.norm(points - centre, axis=1), 95))
    points += rng.normal(0, 2.5, points.shape)
    hu = (
        RegistrationImage(fixed, DENSITY).extract_region(points, 5.0, 2.0).interpolate(points)[0]
        * np.ptp(DENSITY)
        + DENSITY[0][0]
    )
    is_in_lung = np.percentile(hu, 5) < _FAT_TO_BONE[0][0]
    images = [RegistrationImage(ct, DENSITY if is_in_lung else _FAT_TO_BONE) for ct in (fixed, moving)]
    local_match = match_locally(images[0], images[1], start, centre, reach_mm=min(radius_mm + 25, 80))
    if local_match.fit < _MIN_FIT:  # homogeneous surroundings, such as the middle of the liver
        local_match = match_locally(images[0], images[1], start, centre, reach_mm=90.0)

    spacing_mm = float(np.clip(radius_mm / 12, 1.2 if is_in_lung else 2, 4))
    fixed_level = images[0].extract_region(points, 4 * spacing_mm, spacing_mm)
    moving_level = images[1].extract_region(
        transform_points(local_match.transform, points), 4 * spacing_mm + max(_SEARCH_MM), spacing_mm
    )
    initial_match = refine_transform(fixed_level, moving_level, points, local_match.transform, steps=0)

    def compute_score(match: Match) -> float:
        displacement = transform_points(match.transform, centre) - transform_points(
            local_match.transform, centre
        )
        return match.fit - _PENALTY_PER_MM * float(np.linalg.norm(displacement))

    starts = (
        local_match.transform,
        _search_translation(
            fixed_level.interpolate(points[:200])[0], points[:200], moving_level, local_match.transform
        ),
    )
    lesion_match = max(
        initial_match,
        *(
            refine_transform(fixed_level, moving_level, points, transform, stiffness=_TRANSLATION_ONLY)
            for transform in starts
        ),
        key=compute_score,
    )
    if max(lesion_match.fit, local_match.fit) < _MIN_FIT or (
        hu.std() > _HIGH_CONTRAST_HU and lesion_match.fit < _MIN_LESION_FIT
    ):
        raise Refusal(
            "poor-match-at-lesion",
            'The two CTs match poorly at "{name}" (fit {fit:.2f}): it may have changed, or lie outside one '
            "of them. Outline it on the planning CT itself. Or select the other lesions with <roi>.",
            name=name,
            fit=lesion_match.fit,
        )
    if lesion_match.fit < _MIN_FIT:
        return local_match
    if radius_mm < _DEFORMABLE_RADIUS_MM:
        return lesion_match
    # The strongest edges dominate a single rigid fit and may lie on one side, so average over octants.
    octants, shifts = (points > centre) @ (1, 2, 4), []
    for octant_points in (points[octants == octant] for octant in np.unique(octants)):
        octant_transform = refine_transform(
            fixed_level, moving_level, octant_points, lesion_match.transform, stiffness=_OCTANT_STIFFNESS
        ).transform
        shifts.append(
            (
                transform_points(octant_transform, octant_points)
                - transform_points(lesion_match.transform, octant_points)
            ).sum(axis=0)
        )
    return replace(
        lesion_match,
        transform=build_translation(np.sum(shifts, axis=0) / len(points)) @ lesion_match.transform,
    )


def _search_translation(
    values: np.ndarray, points: np.ndarray, moving: PyramidLevel, transform: np.ndarray
) -> np.ndarray:
    """Add to `transform` the lattice shift at which `moving` at `points` is closest to `values` (SSD)."""
    steps = (range(-limit, limit + 1, _SEARCH_STEP_MM) for limit in _SEARCH_MM)
    shifts = np.array(list(itertools.product(*steps)))
    moving_values = moving.interpolate(
        (shifts[:, None] + transform_points(transform, points)).reshape(-1, 3)
    )[0]
    return (
        build_translation(
            shifts[((moving_values.reshape(len(shifts), -1) - values) ** 2).sum(axis=1).argmin()]
        )
        @ transform
    )
