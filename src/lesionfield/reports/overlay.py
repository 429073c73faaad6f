"""Lesion figures: selection of three planes, and rendering of images, contours and text on them."""

import io
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.util import find_spec
from itertools import compress
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from contourpy import contour_generator
from PIL import Image, ImageDraw, ImageFont

from lesionfield.model import Grid, Lesion, Result, Volume
from lesionfield.model.grid import AXIAL
from lesionfield.model.palette import GREY, HEAT, Colour, get_label_colour
from lesionfield.model.quantities import DetailLevel, format_measurements

PLANE_PIXELS = 320
_MAX_ROWS, _TRUNCATED_ROW_COUNT = 20, 6  # beyond the maximum, only the first few lesions get a row
_MAX_LARGE_ROWS = 4  # with more, rows are drawn at half size
_GAP, _TITLE_HEIGHT, _SUPERSAMPLING = 2, 34, 3
_BACKGROUND_COLOUR, _TEXT_COLOUR, _REFERENCE_COLOUR = (13, 17, 23), (232, 236, 241), (255, 255, 255)
_SIDE_LABELS = {"Axial": ("R", "L", "A"), "Coronal": ("R", "L", "S"), "Sagittal": ("A", "P", "S")}
_LEFT, _POSTERIOR, _SUPERIOR = np.eye(3)
# Radiological orientation: the plane normal, then the image's down and right directions.
VIEWS = {
    "Axial": (_SUPERIOR, _POSTERIOR, _LEFT),
    "Coronal": (_POSTERIOR, -_SUPERIOR, _LEFT),
    "Sagittal": (_LEFT, -_SUPERIOR, _POSTERIOR),
}
_MIN_VIEW_MM = 90.0
_VIEW_TO_LESION_RATIO = 1.6
_SOFT_TISSUE_HU, _LUNG_HU = (-160.0, 240.0), (-1100.0, 400.0)

# overlay.png and report.html show the same rows.
_row_cache: WeakKeyDictionary[Result, list[Image.Image]] = WeakKeyDictionary()


class TitledRow(NamedTuple):
    """Three planes, and the title and caption above them."""

    title: str
    title_colour: Colour
    caption: str
    planes: Image.Image


def render_overlay_png(result: Result) -> bytes:
    """Render one titled row of three planes for each of the first lesions of `result`."""
    rows = []
    for lesion, planes in zip(result.lesions, render_result_planes(result), strict=False):
        warning = "⚠ see the report" if planes.height == PLANE_PIXELS else "⚠"
        caption_parts = [
            *format_measurements(lesion.measurements.as_dict(), DetailLevel.CAPTION),
            *[warning] * bool(lesion.flags),
        ]
        rows.append(
            TitledRow(lesion.name, get_label_colour(lesion.number), "     ".join(caption_parts), planes)
        )
    omitted_count = len(result.lesions) - len(rows)
    return render_sheet_png(
        rows, f"{omitted_count} more are in the report." if omitted_count else "" if rows else "No lesions"
    )


def render_sheet_png(rows: Sequence[TitledRow], footer: str = "") -> bytes:
    """Stack `rows` above `footer` as a PNG. Half-size rows use two columns and a 256-colour palette."""
    width, pixels = rows[0].planes.size if rows else (3 * PLANE_PIXELS, PLANE_PIXELS)
    column_count, title_height, font_size, max_title_length = (
        (1, _TITLE_HEIGHT, 15, 32) if pixels >= PLANE_PIXELS else (2, 24, 12, 16)
    )
    height = title_height + pixels
    size = (
        column_count * (width + 8) - 8,
        -(-len(rows) // column_count) * height + title_height * bool(footer),
    )
    sheet = Image.new("RGB", size, _BACKGROUND_COLOUR)
    for index, row in enumerate(rows):
        left, top = index % column_count * (width + 8), index // column_count * height
        sheet.paste(row.planes, (left, top + title_height))
        title, middle = " ".join(row.title.split()), top + title_height // 2
        title = title if len(title) <= max_title_length else title[: max_title_length - 1] + "…"
        _draw_text(sheet, (left + 10, middle), title, font_size, "lm", row.title_colour)
        _draw_text(sheet, (left + width - 10, middle), row.caption, min(font_size, 13), "rm")
    if footer:
        _draw_text(sheet, (10, sheet.height - title_height // 2), footer, font_size, "lm")
    return encode_png(sheet if column_count == 1 else sheet.quantize(256, Image.Quantize.FASTOCTREE))


def encode_png(image: Image.Image) -> bytes:
    """Encode `image` as PNG with fast, light compression."""
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1, compress_type=zlib.Z_RLE)
    return buffer.getvalue()


def render_result_planes(result: Result) -> list[Image.Image]:
    """Render the three planes of each lesion of `result`, including the contours of its neighbours."""
    if (rows := _row_cache.get(result)) is None:
        outlines = [(lesion.membership, get_label_colour(lesion.number)) for lesion in result.lesions]
        bounds = np.reshape([membership.grid.corners(outer=True) for membership, _ in outlines], (-1, 8, 3))
        rows, pixels = [], PLANE_PIXELS // (1 if len(result.lesions) <= _MAX_LARGE_ROWS else 2)
        for lesion in result.lesions[: None if len(result.lesions) <= _MAX_ROWS else _TRUNCATED_ROW_COUNT]:
            planes = select_planes(lesion.mask, pixels)
            in_view = np.any([_intersects_boxes(plane, bounds) for plane in planes.values()], axis=0)
            rows.append(
                render_plane_row(build_lesion_layers(lesion), planes, list(compress(outlines, in_view)))
            )
        _row_cache.clear()  # cache one result only: a course keeps many alive
        _row_cache[result] = rows
    return rows


def render_lesion_planes(
    lesion: Lesion, size: int = PLANE_PIXELS, second: Volume | None = None
) -> Image.Image:
    """Render axial, coronal and sagittal planes side by side, in radiological orientation.

    Args:
        lesion: The lesion to show.
        size: The side of each plane, in pixels.
        second: Another mask on any grid, such as the ground truth. It is drawn in white.
    """
    outlines, extent = [(lesion.membership, get_label_colour(lesion.number))], None
    if second is not None and second.array.any():
        second = second.trimmed()
        outlines, extent = [(second, _REFERENCE_COLOUR), *outlines], second.grid
    return render_plane_row(build_lesion_layers(lesion), select_planes(lesion.mask, size, extent), outlines)


def render_plane_row(
    layers: list[ImageLayer], planes: dict[str, Grid], outlines: Sequence[tuple[Volume, Colour]]
) -> Image.Image:
    """Render `layers` on three `planes` side by side, with `outlines` in their colours."""
    size = planes["Axial"].shape[1]
    row = Image.new("RGB", (3 * size + 2 * _GAP, size), _BACKGROUND_COLOUR)
    for index, (view, plane) in enumerate(planes.items()):
        image = render_plane(layers, plane, outlines)
        _annotate_plane(image, view, plane, layers[-1])
        row.paste(image, (index * (size + _GAP), 0))
    return row


def render_plane(
    layers: list[ImageLayer], plane: Grid, outlines: Sequence[tuple[Volume, Colour]]
) -> Image.Image:
    """Render `layers` on `plane` with the smoothed contours of `outlines`, without text."""
    image = Image.fromarray(compose_layers(layers, plane))
    for membership, line_colour in outlines:
        if _intersects_boxes(plane, membership.grid.corners(outer=True)):
            draw_lines(image, trace_contours(membership, plane), line_colour)
    return image


def _intersects_boxes(plane: Grid, corners: np.ndarray) -> np.ndarray:
    """Return whether `plane` may intersect each box, given by its eight `corners`."""
    indices = plane.to_index(corners)
    return ((indices.max(axis=-2) >= 0) & (indices.min(axis=-2) < plane.shape)).all(axis=-1)


def draw_lines(
    image: Image.Image, lines: list[np.ndarray], line_colour: Colour, *, has_border: bool = True
) -> None:
    """Draw antialiased `lines` on `image` in `line_colour`, with a dark border if `has_border`."""
    if not lines:
        return
    points = np.concatenate(lines)
    low = np.clip(points.min(0) - 2, 0, np.subtract(image.size, 1)).astype(int)
    width, height = (np.clip(points.max(0) + 3, low + 1, image.size).astype(int) - low) * _SUPERSAMPLING
    stencil = Image.new("L", (int(width), int(height)))
    draw = ImageDraw.Draw(stencil)
    for line in lines:
        draw.line(((line - low) * _SUPERSAMPLING).ravel().tolist(), 255, 5)
    line_mask, (left, top) = stencil.reduce(_SUPERSAMPLING), low.tolist()
    border_mask = line_mask.point(
        [level // 4 for level in range(256)]
    )  # keeps lines visible on bright lesions
    for right, down in ((1, 0), (-1, 0), (0, 1), (0, -1)) * has_border:
        image.paste(_BACKGROUND_COLOUR, (left + right, top + down), border_mask)
    image.paste(line_colour, (left, top), line_mask)


def _annotate_plane(image: Image.Image, view: str, plane: Grid, layer: ImageLayer) -> None:
    """Draw side labels on `image` and, if it is large enough, the `view` name, a scale and a colour bar."""
    size = image.width
    left, right, up = _SIDE_LABELS[view]
    _draw_text(image, (5, size // 2), left, 11, "lm")
    _draw_text(image, (size - 5, size // 2), right, 11, "rm")
    _draw_text(image, (size // 2, 10), up, 11, "mm")
    if size < 180:
        return
    _draw_text(image, (6, 10), view, 11, "lm")
    if view == "Axial":
        pixel_mm = plane.spacing_mm[2]
        length_mm = max(mm for mm in (10, 20, 50, 100, 200) if mm < size * pixel_mm / 4)
        bar = (7, size - 10, 8 + round(length_mm / pixel_mm), size - 7)
        ImageDraw.Draw(image).rectangle(bar, _TEXT_COLOUR, _BACKGROUND_COLOUR)
        _draw_text(image, (7, size - 19), f"{length_mm} mm", 11, "lm")
    elif view == "Sagittal" and layer.label == "SUV":
        ramp = Image.fromarray(np.ascontiguousarray(layer.colours[None, ::4])).resize((64, 5))
        image.paste(ramp, (size - 71, size - 12))
        _draw_text(image, (size - 6, size - 21), f"SUV 0–{layer.high:.3g}", 11, "rm")
    elif view == "Sagittal" and layer.label:
        _draw_text(image, (size - 6, size - 12), layer.label, 11, "rm")


def _draw_text(
    image: Image.Image,
    position: tuple[int, int],
    text: str,
    size: int,
    anchor: str,
    text_colour: Colour = _TEXT_COLOUR,
) -> None:
    """Draw `text` on `image` at `position`, with a dark outline for legibility."""
    text_image, (left, top) = _render_text(text, size, anchor, text_colour)
    image.paste(text_image, (position[0] + left, position[1] + top), text_image)


@lru_cache(maxsize=64)
def _render_text(
    text: str, size: int, anchor: str, text_colour: Colour
) -> tuple[Image.Image, tuple[int, int]]:
    stroke_width = int(size < 12)  # larger text is drawn on the dark title strip
    left, top, right, bottom = map(
        int, load_font(size).getbbox(text, anchor=anchor, stroke_width=stroke_width)
    )
    text_image = Image.new("RGBA", (right - left, bottom - top), (*_BACKGROUND_COLOUR, 0))
    ImageDraw.Draw(text_image).text(
        (-left, -top),
        text,
        text_colour,
        load_font(size),
        anchor,
        stroke_width=stroke_width,
        stroke_fill=_BACKGROUND_COLOUR,
    )
    return text_image, (left, top)


@cache
def load_font(size: int) -> ImageFont.FreeTypeFont:
    """Load Matplotlib's DejaVu Sans at `size` without importing it. Pillow's font lacks accented letters."""
    package = find_spec("matplotlib")
    assert package is not None and package.origin is not None
    path = Path(package.origin).parent / "mpl-data" / "fonts" / "ttf" / "DejaVuSans.ttf"
    return ImageFont.truetype(path, size, layout_engine=ImageFont.Layout.BASIC)


# Plane selection and sampling


def select_planes(mask: Volume, size: int, extent: Grid | None = None) -> dict[str, Grid]:
    """Return three square single-slice grids of `size` pixels through `mask`, keyed by view name.

    They use the mask's axes, permuted and flipped to be closest to the radiological views, and cover all of
    `mask` and `extent`.
    """
    mask = mask.trimmed()
    grid = mask.grid
    patient_axes = np.array(grid.reoriented().axes)[::-1]

    corners = np.concatenate([part.corners(outer=True) for part in (grid, extent or grid)]) @ patient_axes.T
    box_centre = (corners.min(0) + corners.max(0)) / 2 @ patient_axes
    pixel_mm = max(_MIN_VIEW_MM, _VIEW_TO_LESION_RATIO * np.ptp(corners, axis=0).max()) / size
    intersection = grid.to_patient(_find_central_voxel(mask.array, grid.axes_along(AXIAL)))
    planes = {}
    for name, directions in VIEWS.items():
        axes = np.array(directions) @ patient_axes
        centre = box_centre + axes[0] * ((intersection - box_centre) @ axes[0])
        planes[name] = Grid.centred(centre, (1, size, size), [pixel_mm] * 3, axes)
    return planes


def _find_central_voxel(voxels: np.ndarray, axes: Sequence[int]) -> list[int]:
    """Find the middle voxel of the longest line in the largest slice of `voxels`, in the order of `axes`."""
    index = [0, 0, 0]
    for axis in axes:
        areas = np.count_nonzero(voxels, axis=tuple(other for other in range(3) if other != axis))
        largest = np.flatnonzero(areas == areas.max())
        index[axis] = int(largest[len(largest) // 2])
        voxels = voxels.take([index[axis]], axis)
    return index


@dataclass(frozen=True)
class ImageLayer:
    """An image with its display window and colour map."""

    image: Volume
    low: float
    high: float
    colours: np.ndarray
    label: str = ""

    def compute_colour_indices(self, plane: Grid) -> np.ndarray:
        """Return the index into `colours` of each pixel of `plane`."""
        values = self.image.sample(plane, fill=self.low)[0]
        values -= self.low
        values *= 255 / max(self.high - self.low, 1e-12)
        return values.clip(0, 255).astype(np.uint8)


def build_lesion_layers(lesion: Lesion) -> list[ImageLayer]:
    """Build the grey layer and, for PET/CT, the fused PET layer, with display windows for `lesion`."""
    scan, mask = lesion.scan, lesion.mask
    if scan.dwi:
        image = scan.b_image(lesion.request.prompt.b)
        return [build_signal_layer(image.volume, mask, f"b = {image.b:g}")]
    if not (scan.pet or scan.ct):
        modality = scan.modality
        low, high = (limit / modality.factor for limit in next(iter(modality.windows.values())))
        return [ImageLayer(scan.primary_image(), low, high, GREY, modality.name)]
    layers = []
    if scan.ct is not None:
        surroundings = _sample_surroundings(scan.ct, mask)
        in_lung = np.mean((surroundings > -950) & (surroundings < -500)) > 0.1
        layers.append(ImageLayer(scan.ct, *(_LUNG_HU if in_lung else _SOFT_TISSUE_HU), GREY))
    if scan.pet is not None:
        upper_limit = lesion.measurements.suv_max or float(_sample_surroundings(scan.pet, mask).max())
        # Below SUV 2.5 the colour scale would make normal lung and low-uptake lesions look avid.
        upper_limit, label = (max(upper_limit, 2.5), "SUV") if scan.uptake.is_suv else (upper_limit, "PET")
        layers.append(ImageLayer(scan.pet, 0.0, upper_limit, HEAT if layers else GREY[::-1], label))
    return layers


def build_signal_layer(image: Volume, mask: Volume, label: str = "") -> ImageLayer:
    """Build a grey layer for MR `image`, windowed so that `mask` is bright but not saturated."""
    inside = image.sample(mask.grid, nearest=True)[mask.array]
    return ImageLayer(
        image,
        0.0,
        max(1.25 * np.percentile(inside, 98), np.percentile(_sample_surroundings(image, mask), 80)),
        GREY,
        label,
    )


def _sample_surroundings(image: Volume, mask: Volume) -> np.ndarray:
    """Return the voxels of `image` in the padded bounding box of `mask`, subsampled if they are many."""
    region = image.grid.window_round(mask.grid.corners(), 3.0)
    values = np.asarray(image.voxels[region])
    step = max(1, round(np.cbrt(values.size / 200_000)))
    return np.nan_to_num(values[::step, ::step, ::step])


def compose_layers(layers: list[ImageLayer], plane: Grid) -> np.ndarray:
    """Blend `layers` on `plane` into an array of shape (rows, columns, RGB)."""
    if len(layers) == 1:
        return layers[0].colours.take(layers[0].compute_colour_indices(plane), axis=0)
    ct, pet = (layer.compute_colour_indices(plane) for layer in layers)
    return _build_fusion_table().take(pet.astype(np.uint16) << 8 | ct, axis=0)


@cache
def _build_fusion_table() -> np.ndarray:
    """Build the RGB table for each pair of PET and CT levels. Low uptake is nearly transparent."""
    opacity = np.interp(range(256), (0, 25, 110, 255), (0, 0.1, 0.62, 0.85)).astype(np.float32)[:, None, None]
    return (opacity * HEAT[:, None] + (1 - opacity) * 0.9 * GREY).astype(np.uint8).reshape(-1, 3)


def trace_contours(membership: Volume, plane: Grid) -> list[np.ndarray]:
    """Trace the 0.5 level of `membership` in `plane` as closed (x, y) lines, in pixels from the corner."""
    grid = membership.grid
    axis_indices = np.array(grid.axes_along(plane.axes))
    centre_index = grid.to_index(plane.centre)
    centre_index[axis_indices[1:]] = (np.array(grid.shape)[axis_indices[1:]] - 1) / 2
    shape, spacing_mm = np.array(grid.shape)[axis_indices] + 2, np.array(grid.spacing_mm)[axis_indices]
    section = Grid.centred(grid.to_patient(centre_index), (1, *shape[1:]), spacing_mm, plane.axes)
    if (np.abs(np.array(plane.axes) @ np.array(grid.axes).T).max(axis=1) < 0.99999).any():
        section = plane  # the outline's grid is oblique to the plane
    values = np.pad(membership.sample(section, fill=0.0)[0], 1)
    matrix, offset = plane.index_map(section)
    lines = contour_generator(z=values, line_type="Separate").lines(0.4999)
    return [
        ((_smooth_polygon(np.asarray(line))[:, ::-1] - 1) @ matrix[1:, 1:] + offset[1:] + 0.5)[:, ::-1]
        for line in lines
    ]


def _smooth_polygon(line: np.ndarray) -> np.ndarray:
    """Smooth the closed polygon `line` by Chaikin's corner cutting."""
    for _ in range(2):
        steps = np.diff(line, axis=0)
        line = np.stack([line[:-1] + steps / 4, line[1:] - steps / 4], axis=1).reshape(-1, 2)
        line = np.concatenate([line, line[:1]])
    return line
