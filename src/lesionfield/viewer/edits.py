"""Converts the page's edits to lesion requests. `Edit` in types.ts lists the kinds."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from lesionfield.errors import Refusal
from lesionfield.imageops.morphology import erode_mask
from lesionfield.model import Grid, Lesion, NormalUptake, Point, Prompt, Request, Result, Stroke, Volume
from lesionfield.model.grid import to_point
from lesionfield.model.prompt import Box, PointEdit
from lesionfield.segmentation.corrections import contains_point, create_box_mask, rasterise_stroke
from lesionfield.segmentation.registry import DEFAULT_METHOD, get_method, is_learned

Edit = Mapping[str, Any]

_BOX_MARGIN_MM = 10.0
_BOX_MARGIN_FRACTION = 0.25  # of the outline's length, on each side
_MAX_GAP_MM = 30.0  # an addition beyond this distance and half a lesion's diameter does not target the lesion


class Editor:
    """Converts the edits of one scan to requests, and records each lesion's previous methods.

    Args:
        model: The directory of the weights that `auto` uses for new lesions, if not the shipped ones.
    """

    def __init__(self, model: str = "") -> None:
        self.model = model
        self._previous_requests: dict[tuple[Point | None, str], Request] = {}
        self._generated_prompts: set[Point | Box] = set()

    def build_requests(
        self, result: Result, edit: Edit, b: float | None, new_request: Request
    ) -> tuple[list[Request], str]:
        """Return the requests after `edit`, and the name of the lesion that it targets.

        Args:
            result: The lesions before the edit.
            edit: The page's edit.
            b: The b-value of the displayed b-image, if any.
            new_request: Has the name and the number for a new lesion.
        """
        requests = [lesion.request for lesion in result.lesions]
        lesion = _find_target_lesion(result, edit, b)
        if lesion is None:
            box = _parse_box(edit["box"]) if edit.get("box") else None
            is_highest = b is None or result.scan.b_image(b) is result.scan.b_image()
            prompt = Prompt((parse_point(edit["point"]),), box=box, b=None if is_highest else b)
            request = replace(new_request, prompt=prompt, settings=self._get_default_settings(DEFAULT_METHOD))
            if result.search:  # a lesion that the rule missed for its size is still outlined by the rule
                request = replace(request, method="isocontour", settings={"suv": result.search.threshold_suv})
            return [*requests, request], request.name
        if edit["kind"] == "stroke":
            # An eraser acts on every lesion under it. A brush overrides a neighbour's earlier strokes.
            eraser = replace(_parse_stroke(edit), erase=True)
            for index, other in enumerate(result.lesions):
                if (edit["erase"] or other.request.prompt.strokes) and _is_under_stroke(other, eraser):
                    requests[index] = replace(other.request, prompt=other.request.prompt.then(eraser))
        index = result.lesions.index(lesion)
        requests[index : index + 1] = [] if edit["kind"] == "delete" else [self._update_request(lesion, edit)]
        return requests, lesion.name

    def list_previous_methods(self, lesion: Lesion) -> list[str]:
        """Return the previous methods of `lesion`, which may include "imported"."""
        return [method for click, method in list(self._previous_requests) if click == _get_click(lesion)]

    def switch_method(self, lesion: Lesion, method: str) -> Request:
        """Return the request of `lesion` for `method`, with the settings last used for that method.

        A missing click or box is generated from the outline, and is removed again for a method that does not
        need it.
        """
        previous = self._previous_requests.get(
            (_get_click(lesion), method),
            Request(lesion.name, Prompt(), method, self._get_default_settings(method)),
        )
        prompt = lesion.request.prompt
        needs_box = not previous.imported and get_method(method).needs_box
        if previous.imported:
            prompt = prompt.with_edits(
                edit
                for edit in prompt.edits
                if not isinstance(edit, PointEdit) or edit.point not in self._generated_prompts
            )
        elif lesion.request.imported:
            self._generated_prompts.add(click := parse_point(find_central_point(lesion.mask)))
            prompt = prompt.with_edits((PointEdit(click), *prompt.edits))
        if needs_box and prompt.box is None:
            self._generated_prompts.add(box := _compute_enclosing_box(lesion))
            prompt = replace(prompt, box=box)
        elif not needs_box and prompt.box in self._generated_prompts:
            prompt = replace(prompt, box=None, previous_boxes=())
        return replace(
            lesion.request,
            prompt=prompt,
            method=previous.method,
            settings=previous.settings,
            imported=previous.imported,
        )

    def _get_default_settings(self, method: str) -> dict[str, str]:
        return {"model": self.model} if self.model and is_learned(method) else {}

    def _update_request(self, lesion: Lesion, edit: Edit) -> Request:
        request = lesion.request
        if edit["kind"] == "method":
            changed = self.switch_method(lesion, edit["value"])
            self._previous_requests[changed.prompt.click if changed.prompt.at else None, request.method] = (
                request
            )
            return changed
        if edit["kind"] == "setting" and not request.imported:
            others = {name: value for name, value in request.settings.items() if name != edit["name"]}
            override = (
                {str(edit["name"]): edit["value"]} if edit["value"] != "" else {}
            )  # blank is the default
            return replace(request, settings=others | override)
        return replace(request, prompt=_apply_correction(lesion, edit))


def get_lesion(result: Result, name: str) -> Lesion:
    """Return the lesion `name` of `result`. Raises `Refusal` if there is none."""
    for lesion in result.lesions:
        if lesion.name == name:
            return lesion
    raise Refusal("no-such-lesion", "There is no lesion named {name!r} any more.", name=name)


@lru_cache(maxsize=1024)
def find_central_point(mask: Volume) -> Point:
    """Return the position of the voxel of `mask` that is nearest to its centroid."""
    indices = np.argwhere(mask.array)
    offsets_mm = (indices - indices.mean(0)) * mask.grid.spacing_mm
    return to_point(mask.grid.to_patient(indices[np.einsum("ij,ij->i", offsets_mm, offsets_mm).argmin()]))


def parse_point(position: Any) -> Point:
    """Round `position` to 0.01 mm, which keeps the equivalent command short."""
    return to_point(np.round(to_point(position), 2))


def find_pointed_uptake(result: Result, edit: Edit) -> NormalUptake | None:
    """Return the excluded candidate that the click or box of `edit` would outline again, if any."""
    if edit["kind"] != "new" or _find_target_lesion(result, edit, None):
        return None
    for uptake in result.normal_uptake:
        mask = uptake.outline.mask
        # A small box inside a candidate selects a part of it, such as a node beside the heart.
        if (
            _is_boxed(uptake, mask, edit)
            if edit.get("box")
            else contains_point(mask, parse_point(edit["point"]))
        ):
            return uptake
    return None


def _get_click(lesion: Lesion | NormalUptake) -> Point | None:
    return next(iter(lesion.request.prompt.at), None)


def _find_target_lesion(result: Result, edit: Edit, b: float | None) -> Lesion | None:
    """Return the lesion that `edit` targets, or None for a new one. Points and strokes target by position."""
    lesions = sorted(result.lesions, key=lambda lesion: lesion.name != edit.get("lesion"))
    match edit["kind"]:
        case "new":
            return next((lesion for lesion in lesions if _is_pointed_at(lesion, edit, b)), None)
        case "inside":
            return _find_nearest_lesion(lesions, [edit["point"]], 0.0)
        case "stroke" if not edit["erase"]:
            return _find_nearest_lesion(lesions, edit["points"], float(edit["radius_mm"]))
        case "outside":
            touched = (
                lesion for lesion in lesions if contains_point(lesion.mask, parse_point(edit["point"]))
            )
        case "stroke":
            touched = (lesion for lesion in lesions if _is_under_stroke(lesion, _parse_stroke(edit)))
        case _:
            return get_lesion(result, edit["lesion"])
    if (lesion := next(touched, None)) is None:
        raise Refusal("nothing-there", "No outline lies there, so there is nothing to remove.")
    return lesion


def _is_under_stroke(lesion: Lesion, stroke: Stroke) -> bool:
    return lesion.found and bool(lesion.mask.array[rasterise_stroke(lesion.mask.grid, stroke)].any())


def _find_nearest_lesion(lesions: Sequence[Lesion], points: Any, radius_mm: float) -> Lesion:
    """Return the first of `lesions` that a brush along `points` touches, or else the first that is near."""
    corners = np.array([parse_point(point) for point in points])
    lines = (
        np.linspace(a, b, int(min(math.dist(a, b) / max(radius_mm / 2, 1), 500)) + 2)
        for a, b in itertools.pairwise(corners)
    )
    path, gaps_mm = np.concatenate([corners[:1], *lines]), {}
    for lesion in lesions:
        max_gap_mm = max(_MAX_GAP_MM, (lesion.measurements.longest_diameter_mm or 0) / 2)
        if (gap_mm := _measure_gap_mm(lesion.mask, path, radius_mm + max_gap_mm) - radius_mm) <= max_gap_mm:
            gaps_mm[lesion] = gap_mm
    if not gaps_mm:
        raise Refusal(
            "far-from-lesions",
            "No outline is near. To extend one, work outwards from its edge. For a new lesion, use Outline.",
        )
    return min(gaps_mm, key=lambda lesion: gaps_mm[lesion] > 0)


def _measure_gap_mm(mask: Volume, path: np.ndarray, within_mm: float) -> float:
    """Return the distance from `path` to the nearest voxel of `mask`, if that is within `within_mm`."""
    if any(contains_point(mask, point) for point in path[:: len(path) // 10 + 1]):
        return 0.0
    part = mask.crop(mask.grid.window_round(path, within_mm))
    surface = part.grid.to_patient(np.argwhere(part.array & ~erode_mask(part.array)))
    return min(float(np.linalg.norm(surface - point, axis=1).min(initial=np.inf)) for point in path)


def _is_pointed_at(lesion: Lesion, edit: Edit, b: float | None) -> bool:
    """Return whether the point of `edit` is in `lesion`, or its box is around it."""
    mask = lesion.mask if b is None else lesion.masks_by_b.get(lesion.scan.b_image(b).name, lesion.mask)
    return contains_point(mask, parse_point(edit["point"])) or bool(
        edit.get("box") and _is_boxed(lesion, mask, edit)
    )


def _is_boxed(lesion: Lesion | NormalUptake, mask: Volume, edit: Edit) -> bool:
    """Return whether the box of `edit` contains the click of `lesion`, or most of the section of `mask`."""
    low, high = np.sort(mask.grid.to_index(_parse_box(edit["box"])), axis=0)
    section = _get_section_indices(mask, edit)
    inside = ((section >= low - 0.5) & (section <= high + 0.5)).all(axis=1)
    return _is_click_in_box(lesion, edit) or bool(2 * inside.sum() > len(section))


def _get_normal_axis(grid: Grid, edit: Edit) -> int:
    return int(np.abs(np.array(grid.axes) @ to_point(edit["normal"])).argmax())


def _get_section_indices(mask: Volume, edit: Edit) -> np.ndarray:
    """Return the indices of the voxels of `mask` on the slice that the box of `edit` was drawn on."""
    voxels, axis = np.argwhere(mask.array), _get_normal_axis(mask.grid, edit)
    return voxels[np.abs(voxels[:, axis] - mask.grid.to_index(edit["point"])[axis]) <= 0.5]


def _is_click_in_box(lesion: Lesion | NormalUptake, edit: Edit) -> bool:
    """Return whether the box of `edit` contains the click of `lesion`, with its shorter side as its depth."""
    grid = lesion.outline.mask.grid
    if (click := _get_click(lesion)) is None:
        return False
    half_mm = np.ptp(grid.to_index(_parse_box(edit["box"])), axis=0) * grid.spacing_mm / 2
    half_mm[_get_normal_axis(grid, edit)] = np.delete(half_mm, _get_normal_axis(grid, edit)).min()
    return bool(
        (np.abs(grid.to_index(click) - grid.to_index(edit["point"])) * grid.spacing_mm <= half_mm).all()
    )


def _apply_box(lesion: Lesion, edit: Edit) -> Prompt:
    """Return the prompt of `lesion` with the box of `edit`, which was drawn or resized in one plane.

    If the box cuts nothing off, the outline can only grow. Otherwise the method starts again inside it.
    """
    prompt, grid = lesion.request.prompt, lesion.scan.grid
    box = None if edit["box"] is None else _parse_box(edit["box"])
    if box and lesion.found:
        box = _uncut_hidden_slices(lesion, box, edit) if "normal" in edit else box
        allowed_before, allowed_after = (
            create_box_mask(lesion.mask.grid, grid, replace(prompt, box=corners))
            for corners in (prompt.box, box)
        )
        if not (lesion.mask.array & allowed_before & ~allowed_after).any():
            return prompt if box == prompt.box else prompt.loosen_box(box)
    return replace(prompt, box=box, previous_boxes=())


def _uncut_hidden_slices(lesion: Lesion, box: Box, edit: Edit) -> Box:
    """Move outwards each new face of `box` that cuts `lesion`, but not in the plane of `edit`."""
    grid, previous = lesion.mask.grid, lesion.request.prompt.box
    faces = np.sort(grid.to_index(box), axis=0)
    outwards = np.array([[-1], [1]])

    def find_cutting_faces(voxels: np.ndarray) -> np.ndarray:
        return ((voxels[:, None] - faces) * outwards > 0).any(axis=0)

    is_visible = find_cutting_faces(_get_section_indices(lesion.mask, edit))
    is_visible[:, _get_normal_axis(grid, edit)] = False
    is_moved = find_cutting_faces(np.argwhere(lesion.mask.array)) & ~is_visible
    is_moved &= faces[1] - faces[0] > 0.5  # a flat box is open across the slices
    if previous:
        is_moved &= ~np.isclose(faces, np.sort(grid.to_index(previous), axis=0), atol=0.05)
    enclosing_faces = np.sort(grid.to_index(_compute_enclosing_box(lesion)), axis=0)
    return _parse_box(grid.to_patient(np.where(is_moved, enclosing_faces, faces))) if is_moved.any() else box


def _compute_enclosing_box(lesion: Lesion) -> Box:
    tight, grid = lesion.mask.trimmed().grid, lesion.scan.grid
    margin_mm = np.maximum(_BOX_MARGIN_FRACTION * np.multiply(tight.shape, tight.spacing_mm), _BOX_MARGIN_MM)
    bounds = np.vstack([tight.corners(), *lesion.request.prompt.at])
    return _parse_box(grid.crop(grid.window_round(bounds, margin_mm)).corners()[::7])


def _apply_correction(lesion: Lesion, edit: Edit) -> Prompt:
    prompt = lesion.request.prompt
    match edit["kind"]:
        case "new":
            return _apply_box(lesion, edit) if edit.get("box") else prompt
        case "inside" | "outside":
            point, erase = parse_point(edit["point"]), edit["kind"] == "outside"
            is_satisfied = lesion.found and contains_point(lesion.mask, point) != erase
            return prompt if is_satisfied else prompt.then(PointEdit(point, erase))
        case "stroke":
            return prompt.then(_parse_stroke(edit))
        case "point":
            return _move_point(
                lesion, to_point(edit["from"]), None if edit["to"] is None else parse_point(edit["to"])
            )
        case "box":
            return _apply_box(lesion, edit)
        case "tightness":
            return replace(prompt, tightness=round(float(edit["value"]), 2))
        case "other-reading":
            return replace(prompt, other_reading=not prompt.other_reading)
    raise Refusal("no-such-edit", "There is no edit {kind!r}.", kind=edit["kind"])


def _move_point(lesion: Lesion, old: Point, new: Point | None) -> Prompt:
    """Move the point `old` to `new`, keeping its index in the edits. If `new` is None, remove it."""
    prompt = lesion.request.prompt
    edits = list(prompt.edits)
    for index, edit in reversed(list(enumerate(edits))):
        if isinstance(edit, PointEdit) and edit.point == old:
            edits[index : index + 1] = [replace(edit, point=new)] if new else []
            return prompt.with_edits(edits)
    raise Refusal("no-such-point", "{name} has no such point any more.", name=lesion.name)


def _parse_box(corners: Any) -> Box:
    first, second = map(parse_point, corners)
    return first, second


def _parse_stroke(edit: Edit) -> Stroke:
    points = tuple(map(parse_point, edit["points"]))
    return Stroke(points, float(edit["radius_mm"]), bool(edit["erase"]), to_point(edit["normal"]))
