"""Converts any method's estimate to a lesion's outline.

`create_draft` applies the click, box and tightness. `remove_overlap` separates neighbouring lesions,
`apply_edit` applies one of the user's edits, and `update_shape_flags` flags contact with box and scan edges.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from lesionfield.errors import Refusal
from lesionfield.imageops.components import select_components_near
from lesionfield.imageops.morphology import dilate_mask
from lesionfield.model import (
    Estimate,
    Grid,
    Point,
    PointEdit,
    Prompt,
    Request,
    Scan,
    Segmentation,
    Stroke,
    Volume,
)
from lesionfield.model.flags import Flag
from lesionfield.model.grid import make_window
from lesionfield.model.lesion import SPHERE
from lesionfield.model.prompt import BoxEdit
from lesionfield.segmentation import corrections
from lesionfield.segmentation.corrections import contains_point, crop_membership

_SURFACE_TOLERANCE_VOXELS = 2  # two outlines of one surface differ by about this much
_PAINTED_MM, _IMPORTED_MM = 1e-4, 1e-3  # such voxels count as nearer than any but a clicked one
_EDGE_TOLERANCE_MM = 10.0  # an outline may stop this short of an image's edge though the lesion goes on
_MIN_NONZERO_FRACTION = 0.9  # of an acquired slice's voxels around a lesion


def create_draft(scan: Scan, prompt: Prompt, estimate: Estimate, *, keep_all: bool = False) -> Segmentation:
    """Resample `estimate` to the scan's grid, and apply the tightness and box of `prompt`.

    Unless `keep_all` is set, only the component at the click is retained, and the click is forced inside.
    """
    draft = corrections.resample_with_tightness(estimate.membership, scan.grid, prompt.tightness)
    if draft is None or Flag.NO_LESION.is_in(estimate.flags):
        return _create_empty_outline(scan.grid, prompt, estimate)
    grid, membership = draft.grid, draft.array
    if prompt.box is not None:
        membership *= corrections.create_box_mask(grid, scan.grid, prompt)
    draft = Volume(grid, membership)
    if not keep_all:
        mask = membership >= 0.5
        membership[mask & ~select_components_near(mask, grid, [prompt.click])] = 0
        if not contains_point(Volume(grid, membership >= 0.5), prompt.click):
            draft = corrections.apply_point(draft, scan.grid, prompt.with_edits([PointEdit(prompt.click)]))
    # The method's masks in other b-images ignore corrections, so measurement derives them instead.
    by_b = {} if prompt.tightness else estimate.by_b
    return Segmentation(_crop_nonempty(draft), estimate.flags, by_b, estimate.steps, model=estimate.model)


def _create_empty_outline(grid: Grid, prompt: Prompt, estimate: Estimate) -> Segmentation:
    """Return the outline for a click without a lesion, which marks only the clicked voxel."""
    canvas = corrections.crop_grid_around(grid, [np.array([prompt.click])])
    marker = np.zeros(canvas.shape, np.float32)
    marker[canvas.nearest(prompt.click)] = 1
    return Segmentation(
        crop_membership(Volume(canvas, marker)),
        (Flag.NO_LESION(),),
        steps=estimate.steps,
        model=estimate.model,
    )


def _crop_nonempty(membership: Volume) -> Volume:
    if not (membership.array >= 0.5).any():
        raise Refusal(
            "nothing-left",
            "The corrections leave nothing of the outline. Undo the last one, or remove the lesion.",
        )
    return crop_membership(membership)


def apply_edit(
    scan: Scan,
    prompt: Prompt,
    outline: Segmentation,
    propose: Callable[[], Volume | None],
    *,
    exact: bool = False,
) -> Segmentation:
    """Apply the last edit of `prompt` to `outline`. Returns the same object if it is already satisfied.

    Args:
        scan: The images.
        prompt: The box, and the edits so far.
        outline: The result of the earlier edits.
        propose: Returns the method's membership for a point or a box, or None.
        exact: If set, a point that the proposal contradicts has no effect.
    """
    edit, membership = prompt.edits[-1], outline.membership
    if not outline.found:
        if not isinstance(edit, BoxEdit) and edit.erase:
            return outline
        membership = Volume(membership.grid, np.zeros_like(membership.array))
    if isinstance(edit, Stroke):
        membership = corrections.apply_stroke(membership, scan.grid, edit)
    elif isinstance(edit, BoxEdit):
        initial, proposal = membership, propose()
        membership = corrections.clip_to_box(membership, scan.grid, prompt)
        proposal = proposal and corrections.resample_with_tightness(proposal, scan.grid, prompt.tightness)
        if proposal:
            membership = corrections.apply_box(membership, scan.grid, prompt, proposal)
        if membership is initial:
            return outline
    else:
        if outline.found and contains_point(outline.mask, edit.point) != edit.erase:
            return outline
        proposal, is_in_moved_layer = propose(), False
        if proposal and prompt.tightness:
            # A point in the layer that the tightness moved restores that layer, but only next to the point.
            tightened = corrections.resample_with_tightness(proposal, scan.grid, prompt.tightness)
            is_in_moved_layer = not _satisfies_point(tightened, edit)
            proposal = proposal if is_in_moved_layer else tightened
        if not _satisfies_point(proposal, edit) and (exact or not outline.found):
            return outline
        membership = corrections.apply_point(
            membership, scan.grid, prompt, proposal, short_range=is_in_moved_layer
        )
    flags = outline.flags if outline.found else (Flag.INSISTED(),) * (not isinstance(edit, Stroke))
    return replace(outline, membership=_crop_nonempty(membership), flags=flags, by_b={})


def _satisfies_point(membership: Volume | None, edit: PointEdit) -> bool:
    if membership is None:
        return False
    return contains_point(Volume(membership.grid, membership.array >= 0.5), edit.point) != edit.erase


# Neighbours


def find_nearby_outlines(outlines: Sequence[Segmentation], grid: Grid) -> list[list[int]]:
    """Return for each of `outlines` the indices of those whose crops intersect it. Empty ones have none."""
    near = grid.meeting([outline.mask.grid for outline in outlines])
    return [[j for j in others if outlines[i].found and outlines[j].found] for i, others in enumerate(near)]


def are_adjacent(first: Segmentation, second: Segmentation) -> bool:
    """Return whether `first` and `second` overlap or are adjacent."""
    return bool((dilate_mask(first.mask.array, diagonal=True) & second.mask.mask_on(first.mask.grid)).any())


def remove_overlap(
    lesion_entry: tuple[Request, Segmentation],
    neighbour_entry: tuple[Request, Segmentation],
    outline: Segmentation,
    *,
    wins_ties: bool,
    tidy: bool,
) -> Segmentation:
    """Remove from `outline` the voxels that belong to `neighbour_entry`. Returns the same object if none do.

    A shared voxel goes to the lesion for which it was clicked, else painted, else imported, and otherwise to
    the one with the nearer point. Two imported outlines may overlap, and a sphere may overlap anything.

    Args:
        lesion_entry: The lesion's request, and its outline before any overlap was removed.
        neighbour_entry: The same for the neighbour.
        outline: The lesion's outline after the overlaps with earlier neighbours were removed.
        wins_ties: Whether an equidistant voxel is retained.
        tidy: Also remove the thin layer and the fragments that remain around the neighbour.
    """
    (request, full_outline), (neighbour, neighbour_outline) = lesion_entry, neighbour_entry
    grid, mask = full_outline.mask.grid, outline.mask.mask_on(full_outline.mask.grid)
    overlap = mask & neighbour_outline.mask.mask_on(grid)
    may_overlap = (request.imported and neighbour.imported) or SPHERE in (request.method, neighbour.method)
    if may_overlap or not overlap.any():
        return outline
    distance_mm, neighbour_distance_mm = (
        _compute_prompt_distance_mm(grid, request),
        _compute_prompt_distance_mm(grid, neighbour),
    )
    if (overlap & (distance_mm == 0) & (neighbour_distance_mm == 0)).any():
        raise Refusal(
            "same-click",
            "{first!r} and {second!r} are clicked in the same voxel. Move a click, or make them one lesion.",
            first=request.name,
            second=neighbour.name,
        )
    removed = overlap & (
        (neighbour_distance_mm < distance_mm) if wins_ties else (neighbour_distance_mm <= distance_mm)
    )
    if not removed.any():
        return outline
    if tidy:
        if not neighbour.imported:
            removed |= (
                mask
                & dilate_mask(removed, _SURFACE_TOLERANCE_VOXELS, diagonal=True)
                & (neighbour_distance_mm < distance_mm)
            )
        removed |= select_components_near(mask, grid, request.prompt.at) & ~select_components_near(
            mask & ~removed, grid, request.prompt.at
        )
    if not (mask & ~removed).any():
        raise Refusal(
            "lesion-covered",
            "{name!r} takes up the whole of another lesion. Remove one of them.",
            name=neighbour.name,
        )
    membership = np.where(removed, np.float32(0), outline.membership.sample(grid, nearest=True, fill=0.0))
    flags = tuple(dict.fromkeys((*outline.flags, Flag.SPLIT(neighbour=neighbour.name))))
    return replace(outline, membership=crop_membership(Volume(grid, membership)), flags=flags, by_b={})


def _compute_prompt_distance_mm(grid: Grid, request: Request) -> np.ndarray:
    """Return each voxel's distance from the nearest clicked voxel of `request`."""
    distances_mm = np.full(grid.shape, _IMPORTED_MM if request.imported else np.inf, np.float32)
    distances_mm[corrections.rasterise_edits(grid, request.prompt.edits) > 0] = _PAINTED_MM
    for index, point in enumerate(request.prompt.at):
        centre = grid.to_patient(np.floor(grid.to_index(point) + 0.5 + 1e-6))
        is_click = index == 0 and not request.imported
        np.minimum(
            distances_mm,
            grid.distances_mm(centre).round(3) + (0 if is_click else _PAINTED_MM / 2),
            out=distances_mm,
        )
    return distances_mm


# Shape flags


def update_shape_flags(
    scan: Scan, prompt: Prompt, outline: Segmentation, *, keep_all: bool = False
) -> Segmentation:
    """Return `outline` with the flags that depend on its mask recomputed."""
    if not outline.found:
        return outline
    mask, cropped_mask = outline.mask, outline.mask.trimmed()
    mask_bounds, box_bounds, scan_bounds = (
        np.array([(side.start, side.stop) for side in window])
        for window in (scan.grid.window_of(cropped_mask.grid), prompt.box_window(scan.grid), scan.grid.whole)
    )
    points = [point for point in prompt.at if contains_point(mask, point)]
    raised = {
        Flag.SEPARATE_PIECES: len(points) > 1 and not keep_all and _are_disconnected(mask, points),
        Flag.BOX_EDGE: ((mask_bounds == box_bounds) & (box_bounds != scan_bounds)).any(),
        Flag.SCAN_EDGE: is_truncated(scan, cropped_mask, prompt.b),
    }
    other_flags = [flag for flag in outline.flags if not any(kind.is_in([flag]) for kind in raised)]
    flags = (*other_flags, *(kind() for kind, is_raised in raised.items() if is_raised))
    return outline if flags == outline.flags else replace(outline, flags=flags)


def _are_disconnected(mask: Volume, points: Sequence[Point]) -> bool:
    first = Volume(mask.grid, select_components_near(mask.array, mask.grid, points[:1]))
    return not all(contains_point(first, point) for point in points)


def is_truncated(scan: Scan, mask: Volume, b: float | None = None) -> bool:
    """Return whether any image of `scan` ends inside the lesion `mask`.

    That is so if the mask reaches the image's outermost voxels. A method may also stop just short of them,
    which counts if the edge voxels opposite the mask are as bright as the lesion's lower quartile.
    """
    # A mask on the PET's grid is not limited by a shorter CT.
    for modality in scan.modalities[:1] if scan.inputs.masks_on_pet else scan.modalities:
        image = scan.image(modality, b)
        grid = _crop_blank_slices(image, mask) if modality.is_functional else image.grid
        tolerance = 0.5 + np.maximum(
            _EDGE_TOLERANCE_MM * scan.modality.is_functional // np.array(grid.spacing_mm), 1
        )
        if (_compute_edge_distances(grid, mask.grid.corners()) > tolerance).all():
            continue
        positions = mask.grid.to_patient(np.argwhere(mask.array))
        edge_distances = _compute_edge_distances(grid, positions)
        if edge_distances.min() < 0.5:
            return True
        for end, axis in np.argwhere((edge_distances <= tolerance).any(axis=1)):
            nearest = edge_distances[end, :, axis] <= edge_distances[end, :, axis].min() + 1
            edge_positions = (
                positions[nearest]
                + (2 * end - 1) * edge_distances[end, nearest, axis, None] * grid.steps[axis]
            )
            inside, at_edge = (
                _sample_nearest(scan.bright_image(b), points) for points in (positions, edge_positions)
            )
            if np.percentile(at_edge, 75) >= np.percentile(inside, 25):
                return True
    return False


def _crop_blank_slices(image: Volume, mask: Volume) -> Grid:
    """Return the grid of `image` without the all-zero slices that resampling leaves near `mask`.

    Zeros on all sides of the lesion are a phantom's background, and are not cropped.
    """
    grid, axis = image.grid, image.grid.slice_axis
    window = grid.window_round(mask.grid.corners(), _EDGE_TOLERANCE_MM + max(grid.spacing_mm))
    nonzero_fractions = np.moveaxis(np.asarray(image.voxels[window]) != 0, axis, 0).mean(axis=(1, 2))
    nonzero_indices = np.flatnonzero(nonzero_fractions)
    if not len(nonzero_indices) or np.median(nonzero_fractions[nonzero_indices]) < _MIN_NONZERO_FRACTION:
        return grid
    start, stop = [0, 0, 0], list(grid.shape)
    if nonzero_indices[0] > 0:
        start[axis] = window[axis].start + nonzero_indices[0]
    if nonzero_indices[-1] < len(nonzero_fractions) - 1:
        stop[axis] = window[axis].start + nonzero_indices[-1] + 1
    return grid.crop(make_window(start, stop))


def _compute_edge_distances(grid: Grid, positions: np.ndarray) -> np.ndarray:
    """Return the distance in voxels of `positions` from both ends of `grid`, as (end, position, axis)."""
    indices = grid.to_index(positions)
    return np.array([indices, np.array(grid.shape) - 1 - indices])


def _sample_nearest(image: Volume, positions: np.ndarray) -> np.ndarray:
    cropped = image.crop(image.grid.window_round(positions))
    voxels = (
        np.rint(cropped.grid.to_index(positions)).clip(0, np.array(cropped.grid.shape) - 1).astype(np.intp)
    )
    return cropped.array[tuple(voxels.T)]
