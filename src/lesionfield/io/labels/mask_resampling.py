"""Mapping of an imported mask to a scan: frame of reference resolution and resampling."""

import itertools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lesionfield.errors import Refusal
from lesionfield.io.labels.selection import Structure
from lesionfield.model import Grid, Scan, Volume
from lesionfield.model.grid import to_point

_ROUNDING_VOXELS = 0.02
_DECISIVE_UPTAKE_RATIO = 1.5  # a mask belongs in the frame in which its mean uptake is this many times higher


def rasterise_in_scan(structure: Structure, scan: Scan, drawn_on: str | None) -> tuple[Volume, bool]:
    """Return the mask of `structure` in the coordinates of `scan`, and whether it moved with the PET.

    `drawn_on` is "pet" or "ct" if the frame in which the structure was drawn is known.
    """
    images = list(scan.images.values())
    if scan.pet_motion is None or scan.pet is None or scan.ct is None:
        if not any(
            _is_in_frame(structure, image)
            for image in [candidate for candidate in images if candidate.series] or images
        ):
            raise _build_frame_error(structure)
        return structure.draw(scan.grid, images), False

    original_pet = replace(scan.pet, grid=scan.pet.grid.moved(np.linalg.inv(scan.pet_motion)))
    frames = {"pet": original_pet, "ct": scan.ct}
    drawn_on = drawn_on or _infer_frame(structure, frames, scan.pet)
    if drawn_on not in frames:
        raise Refusal("bad-drawn-on", "Give <drawn_on=pet> or <drawn_on=ct>, not {given!r}.", given=drawn_on)
    if not _is_in_frame(structure, frames[drawn_on]):
        raise _build_frame_error(structure)
    if drawn_on == "ct":
        return structure.draw(scan.grid, [scan.ct]), False
    mask = structure.draw(None, [original_pet])
    return replace(mask, grid=mask.grid.moved(scan.pet_motion)), True


def _is_in_frame(structure: Structure, image: Volume) -> bool:
    """Return False only if `structure` and `image` state different frames of reference."""
    uids = {structure.frame_of_reference_uid, image.series.frame_of_reference_uid if image.series else ""}
    return len(uids - {""}) <= 1


def _infer_frame(structure: Structure, frames: dict[str, Volume], registered_pet: Volume) -> str:
    """Return the key of `frames` ("pet" or "ct") that `structure` uses, from the first decisive evidence."""

    def find_unique(predicate: Callable[[Volume], object]) -> str | None:
        matches = [key for key, image in frames.items() if predicate(image)]
        return matches[0] if len(matches) == 1 else None

    if not any(_is_in_frame(structure, image) for image in frames.values()):
        raise _build_frame_error(structure)
    uid = structure.frame_of_reference_uid
    if stated_frame := (
        find_unique(lambda image: uid and image.series and image.series.frame_of_reference_uid == uid)
        or find_unique(lambda image: image.series and image.series.uid in structure.series_uids)
        or find_unique(lambda image: _is_in_frame(structure, image))
    ):
        return stated_frame
    mask = structure.draw(None, [])
    likely_frame = find_unique(lambda image: compute_outside_fraction(mask, image.grid) < 1) or find_unique(
        lambda image: structure.grid and _is_on_lattice(structure.grid, image.grid)
    )
    # Two CTs may have the same grid by chance.
    uptakes = [pet.sample(mask.grid, fill=0.0)[mask.array].mean() for pet in (frames["pet"], registered_pet)]
    if likely_frame == "pet" or (likely_frame and uptakes[0] <= _DECISIVE_UPTAKE_RATIO * uptakes[1]):
        return likely_frame
    raise Refusal(
        "mask-frame-unknown",
        'Registration moves the PET, and nothing shows whether "{name}" must move with it. '
        "If it was drawn on the PET or the PET's own CT, give <drawn_on=pet>. "
        "If it was drawn on this CT, give <drawn_on=ct>.",
        name=structure.name,
    )


def _build_frame_error(structure: Structure) -> Refusal:
    return Refusal(
        "another-frame-of-reference",
        '"{name}" belongs to another frame of reference than the scan, so its coordinates do not apply. '
        "Open the images that it was drawn on.",
        name=structure.name,
    )


def _is_on_lattice(grid: Grid, other: Grid) -> bool:
    """Return whether the voxels of `grid` lie on the lattice of `other`, extended indefinitely."""
    indices = other.to_index(grid.corners())
    is_same_size = np.allclose(sorted(grid.spacing_mm), sorted(other.spacing_mm), rtol=1e-3)
    return bool(is_same_size and np.abs(indices - np.rint(indices)).max() < _ROUNDING_VOXELS)


def compute_outside_fraction(mask: Volume, grid: Grid) -> float:
    """Return the fraction of the voxels of `mask` whose centres lie outside `grid`."""
    matrix, offset = grid.index_map(mask.grid)
    centre, half_extent = (np.array(grid.shape) - 1) / 2, np.array(grid.shape) / 2 + _ROUNDING_VOXELS
    if (np.abs(grid.to_index(mask.grid.corners()) - centre) <= half_extent).all():
        return 0.0
    outside_count = 0
    for index, plane in enumerate(mask.array):
        indices = np.argwhere(plane) @ matrix[1:] + index * matrix[0] + offset
        outside_count += int((np.abs(indices - centre) > half_extent).any(axis=1).sum())
    return outside_count / np.count_nonzero(mask.array)


def resample_mask(mask: Volume, grid: Grid) -> Volume:
    """Return the voxels of `grid` that `mask` covers by at least half, or else the best-covered voxel."""
    crop = grid.crop(grid.window_round(mask.grid.corners(outer=True)))
    shifts = list(itertools.product(*(_get_sample_offsets(mask.grid, crop, axis) for axis in range(3))))
    source = Volume(mask.grid, mask.array.astype(np.float32))
    coverage = np.zeros(crop.shape, np.uint16)
    for shift in shifts:
        coverage += source.mask_on(replace(crop, origin=to_point(crop.to_patient(shift))))
    inside = coverage > len(shifts) // 2
    if not inside.any():
        centre = mask.grid.to_patient(np.argwhere(mask.array).mean(axis=0))
        inside[
            np.unravel_index(coverage.argmax(), crop.shape) if coverage.any() else crop.nearest(centre)
        ] = True
    return Volume(crop, inside).trimmed(margin=1)


def _get_sample_offsets(source: Grid, target: Grid, axis: int) -> np.ndarray:
    """Return the sub-voxel sample offsets of `target` along `axis`. An odd count avoids ties."""
    matrix, offset = source.index_map(target)
    source_axis = source.axes_along(target.axes)[axis]
    step = abs(matrix[axis, source_axis])
    drift = abs(step - 1) * target.shape[axis] + abs(offset[source_axis] - round(offset[source_axis]))
    if drift < _ROUNDING_VOXELS or step < 0.4:  # the same voxels, or far smaller ones: the centre decides
        return np.zeros(1)
    count = min(2 * round(step) + 1, 7) if step > 1 else 3
    return (np.arange(count) + 0.5) / count - 0.5 + 1e-4
