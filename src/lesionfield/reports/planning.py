"""The figures of `structures`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from lesionfield.imageops.components import select_components_near
from lesionfield.model import Grid, Volume
from lesionfield.model.palette import GREY, HEAT
from lesionfield.model.roi import Roi
from lesionfield.reports.overlay import (
    PLANE_PIXELS,
    ImageLayer,
    TitledRow,
    render_plane_row,
    render_sheet_png,
    select_planes,
)

MAX_LESIONS = 8
_BODY_WIDTH_MM = 420.0
_WIDE_HU, _TARGET_HU = (-1000.0, 600.0), (-700.0, 400.0)
_MAGENTA, _GREEN = GREY * np.array([True, False, True]), GREY * np.array([False, True, False])
_WHITE = (255, 255, 255)


def render_structures_png(
    image: ImageLayer,
    registered_images: Sequence[Volume],
    rois: Sequence[Roi],
    lesion_count: int,
    *,
    is_ct: bool,
) -> bytes:
    """Render the registration over the body and around each lesion, and the structures on `image`.

    Args:
        image: The planning image.
        registered_images: For each lesion, its source image after registration. Empty if none was needed.
        rois: The lesions, followed by the structures derived from them.
        lesion_count: The number of leading `rois` that are lesions.
        is_ct: Whether `registered_images` are CT rather than PET.
    """
    outlines, rows = [(roi.membership, roi.colour) for roi in rois], []
    legend = (
        "the first CT in green, the planning CT in magenta: grey where they agree"
        if is_ct
        else "the PET on the CT"
    )
    for index, roi in enumerate(rois[: min(lesion_count, MAX_LESIONS)]):
        planes = select_planes(roi.mask, PLANE_PIXELS, _get_target_extent(roi, rois[lesion_count:]))
        if registered_images and not index:
            body_planes = {view: _widen_plane(plane, image.image.grid) for view, plane in planes.items()}
            rows.append(
                TitledRow(
                    "The body",
                    _WHITE,
                    legend,
                    _render_match(image, registered_images[0], body_planes, [], is_ct),
                )
            )
        if registered_images:
            row = _render_match(image, registered_images[index], planes, outlines[index : index + 1], is_ct)
            rows.append(TitledRow(roi.name, roi.colour, "the local registration", row))
        caption = "     ".join(
            f"{structure.name[:16]} {structure.volume_ml:.1f} mL"
            for structure in (roi, *rois[lesion_count:][:4])
        )
        rows.append(TitledRow(roi.name, roi.colour, caption, render_plane_row([image], planes, outlines)))
    return render_sheet_png(rows)


def build_grey_layer(image: Volume, mask: Volume, *, is_ct: bool) -> ImageLayer:
    """Build a grey layer for `image`, windowed for the surroundings of `mask`."""
    if is_ct:
        in_lung = np.percentile(image.sample(mask.grid, nearest=True), 10) < -400
        return ImageLayer(image, *(_TARGET_HU if in_lung else (-160.0, 240.0)), GREY)
    return ImageLayer(image, 0.0, float(np.percentile(image.sample(mask.grid, nearest=True), 99)), GREY)


def _get_target_extent(lesion: Roi, targets: Sequence[Roi]) -> Grid | None:
    """Return the bounding box of the largest of `targets`, without its components around other lesions."""
    if not targets:
        return None
    mask = max(targets, key=lambda roi: roi.volume_ml).mask
    component = select_components_near(mask.array, mask.grid, [lesion.centre_mm])
    return Volume(mask.grid, component).trimmed().grid


def _widen_plane(plane: Grid, image: Grid) -> Grid:
    normal = np.array(plane.axes[0])
    centre = image.centre + normal * ((plane.centre - image.centre) @ normal)
    return Grid.centred(centre, plane.shape, [_BODY_WIDTH_MM / PLANE_PIXELS] * 3, plane.axes)


def _render_match(
    image: ImageLayer,
    registered_image: Volume,
    planes: dict[str, Grid],
    outlines: Sequence[tuple[Volume, tuple[int, int, int]]],
    is_ct: bool,
) -> Image.Image:
    if not is_ct:
        upper_limit = float(registered_image.sample(next(iter(planes.values())), fill=0.0).max())
        return render_plane_row(
            [image, ImageLayer(registered_image, 0.0, upper_limit, HEAT)], planes, outlines
        )
    low, high = _WIDE_HU if image.low < -200 else (-300.0, 400.0)
    layers = (
        replace(image, low=low, high=high, colours=_MAGENTA),
        ImageLayer(registered_image, low, high, _GREEN),
    )
    return Image.fromarray(
        np.maximum(*(np.asarray(render_plane_row([layer], planes, outlines)) for layer in layers))
    )
