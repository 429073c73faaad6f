"""Runs a request's method for the initial estimate, and for the proposal at a correction."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lesionfield.imageops.morphology import dilate_mask
from lesionfield.model import (
    Estimate,
    Modality,
    Point,
    PointEdit,
    Prompt,
    Request,
    Scan,
    Segmentation,
    Volume,
)
from lesionfield.model.flags import Flag
from lesionfield.model.grid import find_bounding_box
from lesionfield.model.prompt import BoxEdit
from lesionfield.segmentation.checks import check_request
from lesionfield.segmentation.corrections import contains_point
from lesionfield.segmentation.registry import get_method, parse_settings

_SHELL_VOXELS = 3
_SD_PER_MAD = 1.4826
_MIN_MEAN_RATIO, _MIN_PEAK_RATIO = 1.2, 2.0
_NOISE_ML, _ORGAN_ML, _SIGNIFICANT_SDS = 0.5, 300.0, 2.5
_BLOOD_POOL_SUV, _MIN_TOP_RATIO = 2.0, 1.5
_GROUND_GLASS_HU, _MIN_OPACITY_HU = (-800.0, -700.0), 50.0  # the range in which it may be only lung


def get_draft_prompt(request: Request) -> Prompt:
    """Return the prompt of `request` with only the edits that its method reads: the click, or all points."""
    prompt = request.prompt
    if request.imported:
        return prompt.with_edits(())
    if get_method(request.method).is_exact:
        return prompt.with_edits(edit for edit in prompt.edits if isinstance(edit, PointEdit))
    # Later boxes are applied as edits. A method that needs a box starts from the first one.
    needs_box = get_method(request.method).needs_box
    boxes = (box for box in prompt.previous_boxes if box or not needs_box)
    return replace(prompt.with_edits(map(PointEdit, prompt.at[:1])), box=next(boxes, prompt.box))


def compute_estimate(scan: Scan, request: Request, neighbours: Sequence[Point] = ()) -> Estimate:
    """Run the method of `request`, flagging an estimate without a lesion. Learned ones get `neighbours`."""
    check_request(scan, request)
    method, settings = get_method(request.method), parse_settings(request.method, request.settings)
    module = method.load()
    if method.is_learned:
        method_estimate = module.outline(scan, request.prompt, settings, neighbours=neighbours)
        method_estimate = replace(method_estimate, model=module.model_id(scan, settings))
    else:
        method_estimate = module.outline(scan, request.prompt, settings)
    is_fixed_suv = getattr(settings, "suv", None) is not None  # a fixed SUV itself defines the lesion
    # Real lesions on an ADC map are often too faint for the contrast test, so only the network decides.
    is_learned_adc = method.is_learned and scan.modality is Modality.ADC
    if (
        is_fixed_suv
        or is_learned_adc
        or has_lesion_contrast(scan, request.prompt.b, method_estimate.membership)
    ):
        return method_estimate
    return replace(method_estimate, flags=(Flag.NO_LESION(),))


def propose_correction(
    scan: Scan, request: Request, prompt: Prompt, outline: Segmentation, neighbours: Sequence[Point]
) -> Volume | None:
    """Return the method's membership for a new box, or a point that `outline` contradicts, if it has one.

    Args:
        scan: The images.
        request: The lesion's request.
        prompt: Its prompt up to that point or box, which is the last edit.
        outline: The result of the earlier edits.
        neighbours: The clicks of the adjacent lesions.
    """
    *earlier_edits, edit = prompt.edits
    if request.imported:
        return None
    method, settings = get_method(request.method), parse_settings(request.method, request.settings)
    if isinstance(edit, BoxEdit):
        if method.is_exact or (method.needs_box and edit.previous is None):
            return None  # the draft was computed with this box
        box_request = replace(request, prompt=prompt.with_edits([PointEdit(request.prompt.click)]))
        estimate = compute_estimate(scan, box_request, neighbours)
        return None if Flag.NO_LESION.is_in(estimate.flags) else estimate.membership
    if not isinstance(edit, PointEdit) or (len(prompt.at) == 1 and not edit.erase):
        return None
    if method.is_exact:
        return method.load().outline(scan, get_draft_prompt(request), settings).membership
    if not (edit.erase or scan.grid.crop(prompt.box_window(scan.grid)).contains(edit.point)):
        prompt = replace(prompt, box=None)
    point_prompt = prompt.with_edits([edit])
    if method.is_learned and outline.found:
        points = [
            other for other in earlier_edits if isinstance(other, PointEdit) and other.point != prompt.click
        ]
        satisfied_points = [
            other for other in points if contains_point(outline.mask, other.point) != other.erase
        ]
        correction_prompt = prompt.with_edits([PointEdit(prompt.click), *satisfied_points, edit])
        return method.load().correct(
            scan, correction_prompt, settings, outline.membership, neighbours=neighbours
        )
    if edit.erase or (method.needs_box and prompt.box is None):
        return None
    # The user asserts a lesion here, so only the contrast test may reject it, not the method's flag.
    membership = method.load().outline(scan, replace(point_prompt, other_reading=False), settings).membership
    return membership if has_lesion_contrast(scan, prompt.b, membership) else None


def has_lesion_contrast(scan: Scan, b: float | None, membership: Volume) -> bool:
    """Return whether `membership` has the contrast of a lesion. Most methods return a mask for any click.

    It is rejected if it is about as bright as the surrounding shell of tissue; if it has the size of an organ
    or of noise, and less than a tenth of it significantly exceeds the shell; or if its 90th percentile is
    below the blood pool's SUV and close to the shell's, since normal tissues vary that much.
    On CT alone a tumour may be as dense as its shell, so only air and normal lung are rejected.
    """
    thresholded, image = membership.array >= 0.5, scan.bright_image(b)
    if not thresholded.any():
        return False
    corners = membership.grid.crop(find_bounding_box(thresholded)).corners()
    cropped = image.crop(image.grid.window_round(corners, _SHELL_VOXELS * np.array(image.grid.spacing_mm)))
    mask = membership.sample(cropped.grid, nearest=True, fill=0.0) >= 0.5
    rim = dilate_mask(mask)
    inside, shell = (
        np.sort(cropped.array[selection]) * 1.0
        for selection in (mask, dilate_mask(rim, _SHELL_VOXELS - 1) & ~rim)
    )
    if not (inside.size and shell.size):
        return True
    background, voxel_ml = shell[shell.size // 2], cropped.grid.voxel_ml
    if not scan.modality.is_functional:
        return bool(inside[inside.size // 2] >= np.clip(background + _MIN_OPACITY_HU, *_GROUND_GLASS_HU))
    sd = _SD_PER_MAD * np.median(np.abs(shell - background))
    mean, peak = inside.mean(), inside[-math.ceil(1 / voxel_ml) :].mean()  # the brightest millilitre
    is_faint = mean < min(_MIN_MEAN_RATIO * background, background + sd)
    is_like_shell = is_faint and peak < _MIN_PEAK_RATIO * background
    top, shell_top = (values[values.size * 9 // 10] for values in (inside, shell))
    is_significant = top >= background + _SIGNIFICANT_SDS * sd
    is_noise_or_organ = not (is_significant or _NOISE_ML <= inside.size * voxel_ml <= _ORGAN_ML)
    is_tissue = scan.uptake.is_suv and top < min(_BLOOD_POOL_SUV, _MIN_TOP_RATIO * shell_top)
    return not (is_like_shell or is_noise_or_organ or is_tissue)
