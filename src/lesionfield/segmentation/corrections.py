"""The user's corrections. Each one either adds or removes, and only in the component at its position."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from lesionfield.imageops.components import label_components, select_components, select_components_near
from lesionfield.imageops.filters import blur
from lesionfield.imageops.morphology import dilate_mask
from lesionfield.model import Grid, Point, Prompt, Stroke, Volume
from lesionfield.model.grid import find_bounding_box, make_window
from lesionfield.model.prompt import Edit, PointEdit

JOIN_DISTANCE_MM = 10.0  # a point this near to the outline is joined to it
MARGIN_VOXELS = 2  # retained around a mask, so that a contour can be drawn between voxels
_MAX_OUTSIDE_MEMBERSHIP = 0.49  # far enough below 0.5 to survive quantisation
_BLUR_PER_RADIUS = 0.25  # at full tightness the surface moves by about 0.3 of the lesion's radius
_LOG_ODDS_PER_TIGHTNESS = 2.0
_MIN_RADIUS_MM = 2.5  # of the sphere that a point adds or removes
_MIN_THICKNESS_MM, _MIN_THICKNESS_PER_DEPTH = 1.0, 0.5  # a thinner difference is ignored
_CORE_THRESHOLD = 0.05
_RADIUS_PER_DEPTH = 3.0  # the range of a point's change, relative to the point's distance from the surface
_BOX_BLUR_PER_RADIUS = 0.15  # a looser box adds only parts that are thicker than about 0.2 of the radius


def crop_membership(membership: Volume) -> Volume:
    """Crop `membership` to its mask plus `MARGIN_VOXELS`."""
    part = membership.crop(find_bounding_box(membership.array >= 0.5, MARGIN_VOXELS))
    return Volume(part.grid, clamp_to_mask(part.array, part.array >= 0.5))


def clamp_to_mask(membership: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Change `membership` minimally so that it is at least 0.5 exactly where `mask` is set."""
    return np.where(mask, np.maximum(membership, 0.5), np.minimum(membership, _MAX_OUTSIDE_MEMBERSHIP))


def crop_grid_around(grid: Grid, positions: Sequence[np.ndarray], margin_mm: float = 0.0) -> Grid:
    """Crop `grid` to contain `positions`, plus `margin_mm` and `MARGIN_VOXELS`."""
    return grid.crop(
        grid.window_round(np.vstack(positions), margin_mm + MARGIN_VOXELS * np.array(grid.spacing_mm))
    )


def get_sphere_bounds(points: Sequence[Point], radius_mm: float) -> np.ndarray:
    """Return the corners of the cube that encloses a sphere of `radius_mm` at each of `points`."""
    corners = np.array(list(itertools.product((-radius_mm, radius_mm), repeat=3)))
    return (np.reshape(points, (-1, 1, 3)) + corners).reshape(-1, 3)


def create_box_mask(canvas: Grid, grid: Grid, prompt: Prompt) -> np.ndarray:
    """Return the mask of the box of `prompt` on `canvas`, which is a crop of the scan's `grid`."""
    sides = np.array([(side.start, side.stop) for side in prompt.box_window(grid)]).T
    inside = np.zeros(canvas.shape, bool)
    inside[make_window(*np.maximum(sides - [side.start for side in grid.window_of(canvas)], 0))] = True
    return inside


def contains_point(mask: Volume, point: Point) -> bool:
    """Return whether `point` lies in a voxel of `mask`."""
    return mask.grid.contains(point) and bool(mask.array[mask.grid.nearest(point)])


# Tightness


def compute_tightness_margin_mm(tightness: float, volume_ml: float) -> float:
    """Return the maximum distance from the surface at which `apply_tightness` changes the membership."""
    return 2.5 * _compute_blur_mm(tightness, volume_ml)


def _compute_blur_mm(tightness: float, volume_ml: float) -> float:
    return math.sqrt(abs(tightness)) * _BLUR_PER_RADIUS * _compute_radius_mm(volume_ml)


def _compute_radius_mm(volume_ml: float) -> float:
    return float((volume_ml * 1000 * 3 / (4 * math.pi)) ** (1 / 3))


def resample_with_tightness(membership: Volume, grid: Grid, tightness: float) -> Volume | None:
    """Resample a method's `membership` to a crop of `grid` and apply `tightness`. Returns None if empty."""
    mask, source = membership.array >= 0.5, membership.grid
    if not mask.any():
        return None
    margin_mm = compute_tightness_margin_mm(tightness, mask.sum() * source.voxel_ml)
    canvas = crop_grid_around(grid, [source.crop(find_bounding_box(mask, 1)).corners()], margin_mm)
    values = np.clip(membership.sample(canvas, fill=0.0), 0, 1)
    return Volume(canvas, apply_tightness(values, canvas, tightness)) if (values >= 0.5).any() else None


def apply_tightness(membership: np.ndarray, grid: Grid, tightness: float) -> np.ndarray:
    """Move the surface inwards (`tightness` > 0) or outwards, by shifting the log-odds of a blurred copy."""
    if tightness == 0:
        return membership
    blur_mm = _compute_blur_mm(tightness, np.count_nonzero(membership >= 0.5) * grid.voxel_ml)
    blurred = blur(membership, blur_mm / np.array(grid.spacing_mm)).clip(0, 1)
    shifted = blurred / (blurred + (1 - blurred) * math.exp(_LOG_ODDS_PER_TIGHTNESS * tightness))
    return np.minimum(membership, shifted) if tightness > 0 else np.maximum(membership, shifted)


# The brush


def apply_stroke(membership: Volume, grid: Grid, stroke: Stroke) -> Volume:
    """Add or erase exactly the voxels under `stroke`. The result is on a crop of the scan's `grid`."""
    stroke_bounds = [] if stroke.erase else [get_sphere_bounds(stroke.points, stroke.radius_mm)]
    canvas = crop_grid_around(grid, [membership.grid.corners(), *stroke_bounds])
    values = membership.sample(canvas, nearest=True, fill=0.0)
    values[rasterise_stroke(canvas, stroke)] = not stroke.erase
    return Volume(canvas, values)


def rasterise_stroke(grid: Grid, stroke: Stroke) -> np.ndarray:
    """Return the voxels of `grid` whose centres `stroke` covers, and those that contain its points."""
    painted, path = np.zeros(grid.shape, bool), np.array(stroke.points, dtype=float)
    for start, end in itertools.pairwise([path[0], *path]):
        window = grid.window_round([start, end], stroke.radius_mm)
        cropped_grid = grid.crop(window)
        offsets = cropped_grid.to_patient(np.moveaxis(np.indices(cropped_grid.shape), 0, -1)) - start
        line = end - start
        offsets -= np.clip(offsets @ line / max(line @ line, 1e-12), 0, 1)[..., None] * line
        covered = np.ones(cropped_grid.shape, bool)
        if stroke.normal is not None and (length := math.hypot(*stroke.normal)) > 0:
            normal = np.array(stroke.normal) / length
            height = offsets @ normal
            covered = np.abs(height + 1e-6) <= np.abs(grid.steps @ normal).max() / 2
            offsets -= height[..., None] * normal
        covered &= np.linalg.norm(offsets, axis=-1) <= stroke.radius_mm
        covered[cropped_grid.nearest(end)] |= cropped_grid.contains(end)
        painted[window] |= covered
    return painted


def rasterise_edits(grid: Grid, edits: Sequence[Edit]) -> np.ndarray:
    """Return for each voxel of `grid` the last of `edits` on it: 1 if added, -1 if removed, otherwise 0."""
    votes = np.zeros(grid.shape, np.int8)
    for edit in edits:
        if isinstance(edit, Stroke):
            votes[rasterise_stroke(grid, edit)] = -1 if edit.erase else 1
        elif isinstance(edit, PointEdit) and grid.contains(edit.point):
            votes[grid.nearest(edit.point)] = -1 if edit.erase else 1
    return votes


# Add and Remove


def apply_point(
    membership: Volume,
    grid: Grid,
    prompt: Prompt,
    proposal: Volume | None = None,
    *,
    short_range: bool = False,
) -> Volume:
    """Apply the last edit of `prompt`, a point that `membership` contradicts.

    The change is one connected component that contains the point. Its range is `_RADIUS_PER_DEPTH` times
    the point's distance from the surface, plus `JOIN_DISTANCE_MM`. It preserves the voxels of earlier points
    and strokes, except the one that the point lies on.

    Args:
        membership: The membership, on a crop of `grid`.
        grid: The scan's grid.
        prompt: The box, and the edits so far.
        proposal: A method's membership given the point. If it also contradicts the point, a sphere is used.
        short_range: Reduce the range to `JOIN_DISTANCE_MM`, or to what reaches the surface.
    """
    *earlier_edits, edit = prompt.edits
    assert isinstance(edit, PointEdit)
    bounds = [membership.grid.corners()]
    if not edit.erase:
        bounds.append(get_sphere_bounds([edit.point], JOIN_DISTANCE_MM))
        if proposal is not None and (proposed := proposal.array >= 0.5).any():
            bounds.append(proposal.grid.crop(find_bounding_box(proposed, 1)).corners())
    canvas = crop_grid_around(grid, bounds)
    voxel, distances_mm = canvas.nearest(edit.point), canvas.distances_mm(edit.point)

    def orient_membership(degree: np.ndarray) -> np.ndarray:
        """Invert `degree` for a removal, which is then an addition to the background."""
        return 1 - clamp_to_mask(degree, degree >= 0.5) - 1e-6 if edit.erase else degree

    before = membership.sample(canvas, nearest=True, fill=0.0)
    current = orient_membership(before)
    votes = rasterise_edits(canvas, earlier_edits)
    opposed = votes == (1 if edit.erase else -1)
    if opposed[voxel]:
        opposed &= ~select_components(opposed, voxel)
    editable = (current < 0.5) & ~opposed
    if not edit.erase and (box := create_box_mask(canvas, grid, prompt))[voxel]:
        editable &= box

    depth_mm = float(distances_mm.min(where=current >= 0.5, initial=np.inf))
    opposing_points = [
        other.point for other in earlier_edits if isinstance(other, PointEdit) and other.erase != edit.erase
    ]
    opposing_points = [point for point in opposing_points if contains_point(Volume(canvas, opposed), point)]
    target = None if proposal is None else orient_membership(proposal.sample(canvas, fill=0.0).clip(0, 1))
    if target is None or target[voxel] < 0.5:
        radius_mm = min(
            [
                _compute_sphere_radius_mm(edit, depth_mm),
                *(math.dist(edit.point, other) / 2 for other in opposing_points),
            ]
        )
        target = np.clip(0.5 + (radius_mm - distances_mm) / min(canvas.spacing_mm), 0, 1)
    else:
        min_range_mm = max(JOIN_DISTANCE_MM, depth_mm + _MIN_RADIUS_MM)
        editable &= distances_mm <= (
            min_range_mm if short_range else _RADIUS_PER_DEPTH * depth_mm + JOIN_DISTANCE_MM
        )
        for point in opposing_points:
            if target[canvas.nearest(point)] >= 0.5:
                editable &= distances_mm < canvas.distances_mm(point)
        editable &= _find_thick_component(
            editable & (target >= 0.5), canvas, distances_mm <= depth_mm + _MIN_RADIUS_MM, depth_mm
        )
    changed = editable & (target >= 0.5)
    changed[voxel] = True
    changed = select_components(changed, voxel)

    blended = np.where(dilate_mask(changed), np.maximum(current, target), current)
    mask = (before >= 0.5) ^ changed
    if edit.erase:
        blended = np.where(blended == current, before, 1 - blended)
        blended[detached := _find_detached_components(mask, changed, votes > 0)] = 0
        mask &= ~detached
    return Volume(canvas, clamp_to_mask(blended, mask).astype(np.float32))


def _find_thick_component(
    difference: np.ndarray, grid: Grid, near: np.ndarray, depth_mm: float
) -> np.ndarray:
    """Return the thick component of `difference` that meets `near`, without thin surface layers."""
    core = near.copy()
    if difference.any():
        sigma = min(_MIN_THICKNESS_PER_DEPTH * depth_mm, _MIN_THICKNESS_MM) / np.array(grid.spacing_mm)
        window = find_bounding_box(difference, np.ceil(2 * sigma).astype(int).tolist())
        thick = (blur(difference[window], sigma) > 0.5) & difference[window]
        core[window] |= (
            blur(select_components(thick, np.argwhere(thick & near[window])), sigma) > _CORE_THRESHOLD
        )
    return core


def _compute_sphere_radius_mm(edit: PointEdit, depth_mm: float) -> float:
    """Return the radius that reaches the surface at `depth_mm`, or the minimum for a distant addition."""
    if edit.erase:
        return min(depth_mm, 1e4) + _MIN_RADIUS_MM
    return max(depth_mm, _MIN_RADIUS_MM) if depth_mm <= JOIN_DISTANCE_MM else _MIN_RADIUS_MM


def _find_detached_components(mask: np.ndarray, removed: np.ndarray, marked: np.ndarray) -> np.ndarray:
    """Return the components next to `removed`, except those in `marked` or, if none is, the largest."""
    labels, count = label_components(mask)
    is_adjacent = np.bincount(labels[dilate_mask(removed)], minlength=count + 1) > 0
    is_adjacent[0] = False
    is_retained = np.bincount(labels[marked], minlength=count + 1) * is_adjacent > 0
    if not is_retained.any():
        is_retained[(np.bincount(labels.ravel()) * is_adjacent).argmax()] = True
    return (is_adjacent & ~is_retained)[labels]


# A looser box


def clip_to_box(membership: Volume, grid: Grid, prompt: Prompt) -> Volume:
    """Zero the voxels of `membership` that the last edit of `prompt`, a box, newly excludes.

    The box cut nothing when it was drawn, but a later tightness or method may have enlarged the draft.
    """
    was_allowed, is_allowed = (
        create_box_mask(membership.grid, grid, version) for version in (prompt.truncate_edits(-1), prompt)
    )
    excluded = was_allowed & ~is_allowed
    if not (membership.array[excluded] >= 0.5).any():
        return membership
    return Volume(membership.grid, membership.array * ~excluded)


def apply_box(membership: Volume, grid: Grid, prompt: Prompt, proposal: Volume) -> Volume:
    """Apply the last edit of `prompt`, a looser box: add the parts of `proposal` that `membership` lacks.

    Inside the previous box, a thin layer is no part, and neither is anything that the user has removed.
    `grid` is the scan's grid.
    """
    canvas = crop_grid_around(grid, [membership.grid.corners(), proposal.grid.corners()])
    before, target = (volume.sample(canvas, nearest=True, fill=0.0) for volume in (membership, proposal))
    mask, is_removed = before >= 0.5, rasterise_edits(canvas, prompt.edits) < 0
    difference = (target >= 0.5) & ~mask & create_box_mask(canvas, grid, prompt)
    was_allowed = create_box_mask(canvas, grid, prompt.truncate_edits(-1))
    sigma_mm = max(_BOX_BLUR_PER_RADIUS * _compute_radius_mm(mask.sum() * grid.voxel_ml), _MIN_THICKNESS_MM)
    sigma = sigma_mm / np.array(grid.spacing_mm)
    thick = difference & (blur(difference, sigma) > 0.5)
    parts = difference & was_allowed & (blur(thick, sigma) > _CORE_THRESHOLD)
    parts &= ~select_components(parts, np.argwhere(parts & is_removed))
    added = (parts | (difference & ~was_allowed)) & ~is_removed
    seeds = mask if mask.any() else select_components_near(added, canvas, [prompt.click])
    added &= select_components(mask | added, np.argwhere(seeds & dilate_mask(added)))
    if not added.any():
        return membership
    blended = np.where(dilate_mask(added), np.maximum(before, target), before)
    return Volume(canvas, clamp_to_mask(blended, mask | added).astype(np.float32))
