"""Registration of a PET to a CT in another frame of reference."""

from dataclasses import replace

import numpy as np

from lesionfield.errors import Refusal
from lesionfield.io.deferred_errors import raise_or_collect
from lesionfield.model import Point, Scan
from lesionfield.model.flags import Flag
from lesionfield.registration.correlation import Match
from lesionfield.registration.level import TISSUES
from lesionfield.registration.rigid import (
    RegistrationImage,
    is_longitudinally_ambiguous,
    match_globally,
    match_locally,
    measure_split_half_mm,
)

_CELL_COUNT = 6000
_MIN_FIT = 0.34  # unrelated images reach 0.28, and a true pair that is mostly muscle 0.36
_MIN_OVERLAP = 0.25
_TRUNK_WIDTH_MM = 300.0  # a narrower image lacks the skin contour, the main feature common to PET and CT
_MAX_SPLIT_HALF_MM = {1: 7.0, 2: 3.0}  # keyed by the number of narrow images


def align_pet(scan: Scan, near: Point | None) -> Scan:
    """Transform the PET's grid to align it with the CT. The voxel values are not resampled.

    Args:
        scan: A PET/CT as read, or as returned by this function.
        near: A point of the CT around which to refine the registration.

    Raises:
        Refusal: The images do not match, or the alignment is ambiguous.
    """
    if scan.pet is None or scan.ct is None:
        raise Refusal(
            "register-needs-both", "Registration needs both a PET and a CT, got {kind}.", kind=scan.kind
        )
    ct, pet = RegistrationImage(scan.ct, TISSUES), RegistrationImage(scan.pet)
    if scan.pet_motion is None:
        match = _validate_match(ct, pet, match_globally(ct, pet, cells=_CELL_COUNT))
        previous_transform, flags = np.eye(4), (*scan.flags, Flag.REGISTERED())
    else:
        match, previous_transform, flags = Match(np.eye(4), 1.0, 1.0), scan.pet_motion, scan.flags
    if near is not None:
        match = match_locally(ct, pet, match, near, reach_mm=75.0, cells=_CELL_COUNT // 3)
    transform = np.linalg.inv(match.transform)
    aligned_pet = replace(scan.pet, grid=scan.pet.grid.moved(transform))
    return replace(scan, pet=aligned_pet, pet_motion=transform @ previous_transform, flags=flags)


def _validate_match(ct: RegistrationImage, pet: RegistrationImage, match: Match) -> Match:
    if match.fit < _MIN_FIT or match.overlap < _MIN_OVERLAP:
        error = Refusal(
            "not-aligned",
            "The PET and the CT could not be aligned (fit {fit:.2f}, overlap {overlap:.0%}): they do not "
            "seem to show the same anatomy. Check the series, or register them in another program.",
            fit=match.fit,
            overlap=match.overlap,
        )
        raise_or_collect(error)
    cropped_count = sum(
        np.ptp(image.volume.grid.corners()[:, :2], axis=0).max() < _TRUNK_WIDTH_MM for image in (ct, pet)
    )
    if is_longitudinally_ambiguous(ct, pet, match) or (
        cropped_count and measure_split_half_mm(ct, pet, match) > _MAX_SPLIT_HALF_MM[cropped_count]
    ):
        error = Refusal(
            "alignment-not-fixed",
            "The PET and the CT show too little of the body to determine their alignment. Give uncropped "
            "scans. If one scanner acquired both, they are aligned: omit <register>.",
        )
        raise_or_collect(error)
    return match
