"""The label images of a result directory, which are the source of truth for its outlines."""

import itertools
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from lesionfield.errors import Refusal
from lesionfield.imageops.components import find_label_bounding_boxes, find_overlaps, has_grey_levels
from lesionfield.io.formats import read_image
from lesionfield.io.nifti_writer import write_labels, write_parts
from lesionfield.model import Grid, Lesion, Result, Volume
from lesionfield.model.grid import make_window

MASK = "mask.nii.gz"
MASK_PATTERNS = (MASK, "mask-layer[0-9]*.nii.gz")
MEMBERSHIP = "membership.nii.gz"
NORMAL_UPTAKE = "normal-uptake.nii.gz"

_MAX_LABEL = 2**16 - 1
_SLAB_SLICE_COUNT = 16  # slices read per step, so that a whole-body mask is never fully in memory
_PADDING_VOXELS = 2
_MIN_MIRROR_DICE = 0.7
_AXIS_NAMES = ("head-foot", "front-back", "left-right")


def get_b_mask_filename(name: str) -> str:
    """Return the filename of the lesion masks for the b-image `name`."""
    return f"mask_b{name}.nii.gz"


def get_layer_filename(filename: str, layer: int) -> str:
    """Return the mask or membership `filename` for the 1-based `layer`."""
    return filename if layer == 1 else filename.replace(".nii.gz", f"-layer{layer}.nii.gz")


def list_mask_files(directory: Path) -> list[Path]:
    """Return the label images in `directory` that define its outlines: one per layer."""
    return sorted(path for pattern in MASK_PATTERNS for path in directory.glob(pattern))


def assign_layers(lesions: Sequence[Lesion]) -> list[int]:
    """Assign each of `lesions` the lowest layer in which it overlaps no other.

    Only imported outlines can overlap.
    """
    layer_numbers: list[int] = []
    for overlapping_indices in (
        find_overlaps([lesion.mask for lesion in lesions], lesions[0].scan.grid) if lesions else ()
    ):
        occupied_layers = {
            layer_numbers[index] for index in overlapping_indices if index < len(layer_numbers)
        }
        layer_numbers.append(min(set(range(1, len(occupied_layers) + 2)) - occupied_layers))
    return layer_numbers


def write_masks(result: Result, directory: Path) -> None:
    """Write the masks, memberships and normal uptake of `result` to `directory`, one set per layer."""
    scan, layer_numbers = result.scan, assign_layers(result.lesions)
    for layer in range(1, max(layer_numbers, default=1) + 1):
        layer_lesions = {
            lesion.number: lesion
            for lesion, lesion_layer in zip(result.lesions, layer_numbers, strict=True)
            if lesion_layer == layer
        }
        write_labels(
            directory / get_layer_filename(MASK, layer),
            scan.grid,
            {label: lesion.mask for label, lesion in layer_lesions.items()},
        )
        for image in scan.dwi:
            masks = {
                label: mask
                for label, lesion in layer_lesions.items()
                if (mask := lesion.masks_by_b.get(image.name))
            }
            write_labels(
                directory / get_layer_filename(get_b_mask_filename(image.name), layer), scan.grid, masks
            )
        _write_membership(
            directory / get_layer_filename(MEMBERSHIP, layer),
            scan.grid,
            [lesion.membership for lesion in layer_lesions.values()],
        )
    if result.normal_uptake:
        masks = {label: uptake.outline.mask for label, uptake in enumerate(result.normal_uptake, 1)}
        write_labels(directory / NORMAL_UPTAKE, scan.grid, masks)


def _write_membership(path: Path, grid: Grid, memberships: Sequence[Volume]) -> None:
    """Write `memberships` to `path` in steps of 1/255, cropped to their bounding box on `grid`."""
    corners = [part.grid.corners() for part in memberships] or [grid.centre]
    crop = grid.crop(grid.window_round(np.vstack(corners)))
    parts = [Volume(part.grid, (part.array * 255 + 0.5).astype(np.uint8)) for part in memberships]
    # The float32 nearest to 1/255 is above it, and would read back as more than 1.
    slope = float(np.nextafter(np.float32(1 / 255), np.float32(0)))
    write_parts(path, crop, parts, np.uint8, slope=slope)


def read_masks(path: Path, grid: Grid) -> dict[int, Volume]:
    """Read the mask of each label in `path`, on a crop of `grid`.

    The file may be cropped, reoriented or of another dtype, as external editors save it.
    """
    image = read_image(path)
    matrix, offset = grid.index_map(image.grid)
    is_aligned = all(np.allclose(part, np.rint(part), atol=0.02) for part in (matrix, offset))
    if not (is_aligned and np.abs(np.rint(matrix)).sum() == 3):
        raise _build_mask_error(path, "is not on the scan's grid")
    masks = {}
    for label, (start, stop) in sorted(_find_label_bounds(image, path).items()):
        part = image.crop(make_window(start, stop))
        if not all(map(grid.contains, part.grid.corners())):
            raise _build_mask_error(path, "extends beyond the scan")
        crop = grid.crop(grid.window_round(part.grid.corners(), _PADDING_VOXELS * np.array(grid.spacing_mm)))
        masks[label] = Volume(crop, Volume(part.grid, part.array == label).mask_on(crop))
    return masks


def check_not_mirrored(
    path: Path, masks: Collection[Volume], grid: Grid, membership: Volume, written_ml: float
) -> None:
    """Raise `Refusal` if `masks`, read from the edited `path`, are a mirror image of what was written.

    An editor that mistakes the axis directions flips the array within `grid`. `membership` and `written_ml`
    are those of the masks as they were written.
    """
    total_voxels = written_ml / grid.voxel_ml + sum(np.count_nonzero(mask.array) for mask in masks)

    def compute_dice(axes: Sequence[int]) -> float:
        flipped = grid.flipped(axes)
        crops = [flipped.crop(grid.window_of(mask.grid)) for mask in masks]
        overlap = sum(
            np.count_nonzero(membership.sample(crop, nearest=True, fill=0.0)[mask.array] >= 0.5)
            for crop, mask in zip(crops, masks, strict=True)
        )
        return 2 * overlap / max(total_voxels, 1)

    # A mirror image must explain the masks well, and halve the disagreement with what was written.
    min_dice = max(_MIN_MIRROR_DICE, (1 + compute_dice(())) / 2)
    flips = (axes for count in (1, 2, 3) for axes in itertools.combinations(range(3), count))
    dice, axes = max((compute_dice(axes), axes) for axes in flips)
    if dice > min_dice:
        names = (_AXIS_NAMES[grid.axes_along().index(axis)] for axis in axes)
        raise _build_mask_error(path, f"is mirrored {' and '.join(names)}, relative to the stored outlines")


def _find_label_bounds(image: Volume, path: Path) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """Return the start and exclusive stop indices of each label in `image`, which was read from `path`."""
    bounds: dict[int, tuple[np.ndarray, np.ndarray]] = {}
    for slab_start in range(0, image.grid.shape[0], _SLAB_SLICE_COUNT):
        values = np.asarray(
            image.voxels[(slice(slab_start, slab_start + _SLAB_SLICE_COUNT), *image.grid.whole[1:])]
        )
        if not values.any():
            continue
        if not (values.min() >= 0 and values.max() <= _MAX_LABEL) or (
            values.dtype.kind == "f" and (values % 1).any()
        ):
            raise _build_mask_error(path, "contains values that are not labels")
        if has_grey_levels(values):
            raise _build_mask_error(path, "contains grey levels, as a blurred mask or an image does")
        offset = np.array([slab_start, 0, 0])
        for label, region in find_label_bounding_boxes(values.astype(np.uint16)).items():
            start, stop = np.array([(axis_slice.start, axis_slice.stop) for axis_slice in region]).T + offset
            low, high = bounds.get(label, (start, stop))
            bounds[label] = np.minimum(low, start), np.maximum(high, stop)
    return bounds


def _build_mask_error(path: Path, reason: str) -> Refusal:
    return Refusal(
        "unusable-mask",
        "{path} {fault}. Save it as a label image on the scan's voxels, or replay the result.",
        path=str(path),
        fault=reason,
    )
