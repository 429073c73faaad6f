"""Rigid propagation of lesions to a planning image and through its respiratory phases."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lesionfield.errors import Refusal
from lesionfield.imageops.filters import blur
from lesionfield.io.labels.mask_resampling import compute_outside_fraction
from lesionfield.io.planning_ct import PlanningScan
from lesionfield.model import Grid, Scan, Volume
from lesionfield.model.flags import Flag
from lesionfield.model.grid import find_bounding_box, to_point
from lesionfield.model.roi import Roi
from lesionfield.registration.correlation import Match, transform_points
from lesionfield.registration.ct_to_ct import match_bodies, match_lesion
from lesionfield.registration.pet_to_ct import align_pet

_MAX_OUTSIDE_FRACTION = 0.01
_MAX_PHASE_DISTANCE_MM = 3.0


def propagate_lesions(
    scan: Scan, lesions: Sequence[Roi], image: Volume, planning: PlanningScan
) -> tuple[list[Roi], list[Volume]]:
    """Return each lesion on the planning image, and the mask of every lesion in every phase.

    Args:
        scan: The scan on which the lesions were outlined.
        lesions: The lesions, in the coordinates of `scan`.
        image: The planning image.
        planning: The scan of `image`, with any respiratory phases. It may be `scan` itself.
    """
    phases = [phase.ct for phase in planning.phases if phase.ct]
    is_same_patient = bool(scan.study.patient and planning.scan.study.patient)
    tracks = (
        _track_lesions(scan, lesions, phases, is_same_patient)
        if phases
        else np.empty((len(lesions), 0, 4, 4))
    )
    centres = [track[:, :3] @ (*lesion.centre_mm, 1) for lesion, track in zip(lesions, tracks, strict=True)]

    if any(_is_same_series(image, scan_image) for scan_image in scan.images.values()):
        transforms = [np.eye(4) for _ in lesions]
    elif image in phases:
        transforms = list(tracks[:, phases.index(image)])
    elif phases and planning.is_composite:
        # The lesion is blurred on an average or a projection, so use its position in the most central phase.
        indices = [np.linalg.norm(points - points.mean(axis=0), axis=1).argmin() for points in centres]
        transforms = list(tracks[range(len(lesions)), indices])
    elif scan.ct is None:
        transforms = [_register_without_ct(scan, lesion, image) for lesion in lesions]
    else:
        transforms = list(_track_lesions(scan, lesions, [image], is_same_patient)[:, 0])

    propagated, phase_masks = [], []
    for lesion, transform, track, points in zip(lesions, transforms, tracks, centres, strict=True):
        roi = replace(
            lesion, membership=_transform_membership(lesion, transform, image.grid), motion=transform
        )
        if phases:
            centre = transform_points(transform, lesion.centre_mm)
            distance_mm = float(np.linalg.norm(centre - centre.clip(points.min(axis=0), points.max(axis=0))))
            flags = (Flag.OUTSIDE_PHASES(distance_mm=distance_mm),) * (distance_mm > _MAX_PHASE_DISTANCE_MM)
            roi = replace(roi, travel_mm=to_point(np.ptp(points, axis=0).round(1)), flags=roi.flags + flags)
        for phase, phase_transform in zip(phases, track, strict=True):
            phase_roi = replace(lesion, membership=_transform_membership(lesion, phase_transform, image.grid))
            require_slices(phase_roi, phase)
            phase_masks.append(phase_roi.mask)
        propagated.append(roi)
    return propagated, phase_masks


def require_slices(roi: Roi, image: Volume) -> None:
    """Raise `Refusal` if `roi` intersects a slice that `image` lacks, where no contour can be written."""
    if not image.missing_slices:
        return
    slice_indices = np.rint(image.grid.to_index(roi.mask.grid.to_patient(np.argwhere(roi.mask.array)))[:, 0])
    if count := len(np.intersect1d(slice_indices, image.missing_slices)):
        raise Refusal(
            "missing-slices",
            'The {image} lacks {count} of the slices that "{name}" covers. Export the whole series again.',
            image="planning image",
            count=count,
            name=roi.name,
        )


def _track_lesions(
    scan: Scan, lesions: Sequence[Roi], targets: Sequence[Volume], is_same_patient: bool
) -> np.ndarray:
    """Register `lesions` from the CT of `scan` to each of `targets`, starting from the previous match.

    Returns:
        The transforms, of shape (lesions, targets, 4, 4).
    """
    if scan.ct is None:
        raise Refusal(
            "itv-needs-ct",
            "Tracking a lesion through a 4-D CT needs the CT on which it was outlined, "
            "and the result has none. For one phase without an ITV, give <phases=none>.",
        )
    global_match = match_bodies(scan.ct, targets[0], is_same_patient=is_same_patient)
    transforms = []
    for lesion in lesions:
        _require_inside(lesion, global_match.transform, targets[0].grid, max_fraction=0.5)
        match = global_match
        for target in targets:
            if _is_same_series(target, scan.ct):
                match = Match(np.eye(4), 1.0, 1.0)
            else:
                match = match_lesion(scan.ct, target, match, lesion.mask, lesion.name)
            transforms.append(match.transform)
    return np.reshape(transforms, (len(lesions), len(targets), 4, 4))


def _is_same_series(image: Volume, other: Volume) -> bool:
    is_same = image is other or (image.series is not None and image.series == other.series)
    return is_same and image.grid.matches(other.grid)


def _register_without_ct(scan: Scan, lesion: Roi, image: Volume) -> np.ndarray:
    """Return the identity if `scan` shares the frame of reference of `image`. Otherwise register its PET."""
    source_series = scan.primary_image().series
    if (
        source_series
        and image.series
        and source_series.frame_of_reference_uid == image.series.frame_of_reference_uid
    ):
        return np.eye(4)
    if scan.pet is None:
        raise Refusal(
            "cannot-register",
            "MRI-to-CT registration is not supported. Export the MRI's structures, and fuse the images "
            "in the planning system.",
        )
    aligned_scan = align_pet(replace(scan, ct=image), None)
    assert aligned_scan.pet_motion is not None
    transform = align_pet(
        aligned_scan, to_point(transform_points(aligned_scan.pet_motion, lesion.centre_mm))
    ).pet_motion
    assert transform is not None
    return transform


def _require_inside(
    lesion: Roi, transform: np.ndarray, grid: Grid, max_fraction: float = _MAX_OUTSIDE_FRACTION
) -> None:
    if (
        fraction := compute_outside_fraction(
            replace(lesion.mask, grid=lesion.mask.grid.moved(transform)), grid
        )
    ) > max_fraction:
        raise Refusal(
            "outside-planning-ct",
            '{share:.0%} of "{name}" lies outside the planning CT. Select the other lesions with <roi>.',
            share=fraction,
            name=lesion.name,
        )


def _transform_membership(lesion: Roi, transform: np.ndarray, grid: Grid) -> Volume:
    """Resample `lesion`'s membership by `transform` to a crop of `grid`, preserving volume to one voxel."""
    _require_inside(lesion, transform, grid)
    transformed = replace(lesion.membership, grid=lesion.membership.grid.moved(transform))
    if grid.crop(grid.window_round(transformed.grid.corners())).matches(transformed.grid):
        return lesion.membership
    crop = grid.crop(grid.window_round(transformed.grid.corners(outer=True), grid.spacing_mm))
    values = transformed.sample(crop, fill=0.0)
    values += 1e-3 * blur(values, (1, 1, 1))  # break ties in favour of interior voxels
    voxel_count = int(np.clip(round(lesion.volume_ml / crop.voxel_ml), 1, crop.size - 1))
    inside = np.zeros(crop.shape, bool)
    inside.flat[np.argpartition(-values, voxel_count, axis=None)[:voxel_count]] = True
    values += 0.5 - values[inside].min()
    membership = np.where(inside, values.clip(0.5, 1), values.clip(0, 0.49))
    return Volume(crop, membership).crop(find_bounding_box(inside, 2))
