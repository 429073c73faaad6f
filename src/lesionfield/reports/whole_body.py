"""Whole-body PET output: projections with numbered lesions, reference spheres and normal uptake."""

import itertools
from collections.abc import Iterator, Sequence
from weakref import WeakKeyDictionary

import numpy as np
from PIL import Image, ImageDraw

from lesionfield.errors import COMMAND_FORMATTER
from lesionfield.model import Grid, Result, Review, Sphere, Volume
from lesionfield.model.flags import Flag
from lesionfield.model.palette import Colour, get_label_colour
from lesionfield.reports.overlay import draw_lines, encode_png, load_font, trace_contours

_HEIGHT, _WIDTH, _GAP = 760, 470, 8  # maximum size of one view, in pixels
_MAX_CONTOURS, _SMALL_PIXELS = 30, 40  # with more lesions, small ones are drawn as ellipses
_UNIT_CIRCLE = np.transpose([f(np.linspace(0, 2 * np.pi, 33)) for f in (np.cos, np.sin)])
_SUV_DISPLAY_MAX = 8.0
_MIN_BODY_LENGTH_MM = 400.0  # of a whole-body PET
_NORMAL_UPTAKE_COLOUR: Colour = (235, 130, 20)
_REFERENCE_COLOUR: Colour = (40, 70, 220)
# Per view: the ray, down and right directions, and the side labels.
_VIEWS = ((((0, 1, 0), (0, 0, -1), (1, 0, 0)), "RL"), (((1, 0, 0), (0, 0, -1), (0, 1, 0)), "AP"))

_figure_cache: WeakKeyDictionary[Result, Image.Image] = WeakKeyDictionary()
_projection_cache: WeakKeyDictionary[Volume, list[Volume]] = WeakKeyDictionary()


def has_projection(result: Result) -> bool:
    """Return whether `result` gets projections, which require decoding every slice."""
    pet = result.scan.pet
    is_long = pet is not None and np.ptp(pet.grid.corners()[:, 2]) >= _MIN_BODY_LENGTH_MM
    return bool(pet and (result.search or result.references.liver or (is_long and len(result.found) > 1)))


def render_projection(result: Result) -> Image.Image | None:
    """Render coronal and sagittal maximum intensity projections of `result`, with numbered outlines."""
    if not (result.scan.pet and has_projection(result)):
        return None
    if (sheet := _figure_cache.get(result)) is None:
        images = _compute_projections(result.scan.pet)
        upper_limit = (
            _SUV_DISPLAY_MAX
            if result.scan.uptake.is_suv
            else float(np.percentile(images[0].array, 99)) or 1.0
        )
        extents_mm = np.array([np.multiply(image.grid.shape, image.grid.spacing_mm)[1:] for image in images])
        pixel_mm = float((extents_mm / (_HEIGHT, _WIDTH)).max())
        views = [
            _render_view(result, *pair, pixel_mm, upper_limit) for pair in zip(images, _VIEWS, strict=True)
        ]
        sheet = Image.new("RGB", (views[0].width + _GAP + views[1].width, views[0].height), "white")
        sheet.paste(views[0])
        sheet.paste(views[1], (views[0].width + _GAP, 0))
        _figure_cache.clear()  # cache one result only: a course keeps many alive
        _figure_cache[result] = sheet
    return sheet


def render_projection_png(result: Result) -> bytes | None:
    """Encode `render_projection(result)` as PNG."""
    return None if (image := render_projection(result)) is None else encode_png(image)


def describe_search(result: Result) -> list[str]:
    """Describe the detection rule, its limits and the review status of `result`."""
    if (search := result.search) is None:
        return []
    rule = (
        f"Rule {search.rule}: regions of SUV {search.threshold_suv:.3g} or more, from {search.min_ml:g} mL."
    )
    if not (undecided := result.undecided):
        return [rule, describe_review(result)]
    flags = [
        flag
        for flag in undecided[0].flags
        if flag.code in (Flag.LIVER_OVER_THRESHOLD.code, Flag.OTHER_TRACER.code)
    ]
    numbers = ", ".join(str(lesion.number) for lesion in undecided[:_MAX_CONTOURS])
    more = " and more" * (len(undecided) > _MAX_CONTOURS)
    effect = (
        "They are in the total."
        if "volume_ml" in result.totals()
        else "There is no total until they are decided."
    )
    return [
        rule,
        *(flag.format_for(COMMAND_FORMATTER) for flag in flags),
        f"Undecided regions: {numbers}{more}. {effect}",
        describe_review(result),
    ]


def describe_review(result: Result) -> str:
    """Describe the review status of `result`."""
    return {
        None: "No person has reviewed these totals.",
        Review.ACCEPTED: "A person has reviewed and accepted these totals.",
        Review.REJECTED: "A person has reviewed and rejected this result.",
    }[result.review]


def describe_references(result: Result) -> list[str]:
    """Describe the uptake in each reference sphere of `result`, or why the sphere is absent."""
    lines = []
    for key, title in (("liver", "Liver"), ("blood_pool", "Blood pool")):
        if sphere := getattr(result.references, key):
            position = ", ".join(f"{x:z.0f}" for x in sphere.centre_mm)
            uptake = f"SUVmean {sphere.suv_mean:.2f}, SD {sphere.suv_sd:.2f}"
            lines.append(f"{title}: {uptake}, in a {sphere.diameter_mm:g} mm sphere at {position}.")
        elif cause := result.references.absent.get(key):
            lines.append(f"{title}: not placed. {cause.format_for(COMMAND_FORMATTER)}")
    return lines


def _compute_projections(pet: Volume) -> list[Volume]:
    """Compute the projection of `pet` for each view, cropped to the body. Slices are read in batches."""
    if pet not in _projection_cache:
        grid, slabs = pet.grid, range(0, pet.grid.shape[0], 32)
        axes = [grid.axes_along(directions)[0] for directions, _ in _VIEWS]
        parts: list[list[np.ndarray]] = [[], []]
        for first_slice in slabs:
            values = np.asarray(
                pet.voxels[slice(first_slice, first_slice + slabs.step), *grid.whole[1:]], np.float32
            )
            for part, axis in zip(parts, axes, strict=True):
                part.append(np.nan_to_num(np.fmax.reduce(values, axis, keepdims=True), posinf=0, neginf=0))
        views = []
        for part, axis in zip(parts, axes, strict=True):
            maximum = np.concatenate(part).max(axis=axis, keepdims=True)
            projected = Volume(Grid.centred(grid.centre, maximum.shape, grid.spacing_mm, grid.axes), maximum)
            views.append(projected)
        _projection_cache[pet] = [
            _reorient_and_crop(projected, view[0]) for projected, view in zip(views, _VIEWS, strict=True)
        ]
    return _projection_cache[pet]


def _reorient_and_crop(projected: Volume, directions: Sequence[Sequence[int]]) -> Volume:
    grid = projected.grid.reoriented(directions)
    values = projected.sample(grid, nearest=True)
    columns = np.flatnonzero((values > 0.1 * np.percentile(values, 90)).mean(axis=(0, 1)) > 0.05)
    column_range = slice(max(columns[0] - 3, 0), columns[-1] + 4) if len(columns) else slice(None)
    return Volume(grid, values).crop((slice(None), slice(None), column_range))


def _render_view(
    result: Result, image: Volume, view: tuple, pixel_mm: float, upper_limit: float
) -> Image.Image:
    grid, (_, sides) = image.grid, view
    shape = np.maximum(np.multiply(grid.shape, grid.spacing_mm)[1:] / pixel_mm, 16).astype(int)
    plane = Grid.centred(grid.centre, (1, *shape), [pixel_mm] * 3, grid.axes)
    levels = 255 * (1 - (image.sample(plane)[0] / upper_limit).clip(0, 1) ** 0.8)
    figure = Image.fromarray(levels.astype(np.uint8)).convert("RGB")
    draw = ImageDraw.Draw(figure)

    marked = [(region.number, region.outline, _NORMAL_UPTAKE_COLOUR) for region in result.normal_uptake]
    marked += [
        (region.number, region.outline, get_label_colour(region.number))
        for region in result.lesions
        if region.found
    ]
    tags = []
    for number, outline, line_colour in marked:
        box = plane.to_index(outline.mask.grid.corners(outer=True))[:, :0:-1] + 0.5
        if len(marked) > _MAX_CONTOURS and np.ptp(box, axis=0).max() < _SMALL_PIXELS:
            low, high = box.min(axis=0) + 2, box.max(axis=0) - 2  # the mask's crop is padded
            draw.ellipse([*np.minimum(low, high), *np.maximum(low, high)], outline=line_colour, width=2)
            tags.append((str(number), (low + high) / 2 + (high - low) / 2 * _UNIT_CIRCLE, line_colour))
        elif lines := trace_contours(_project_mask(outline.mask, plane), plane):
            draw_lines(figure, lines, line_colour, has_border=False)
            tags.append((str(number), np.concatenate(lines), line_colour))
    for title, sphere in (("Liver", result.references.liver), ("Blood", result.references.blood_pool)):
        if sphere:
            draw_lines(
                figure, [circle := _project_sphere(sphere, plane)], _REFERENCE_COLOUR, has_border=False
            )
            tags.append((title, circle, _REFERENCE_COLOUR))

    is_occupied = np.zeros(shape, bool)
    for text, points, line_colour in reversed(tags):
        size = np.array([load_font(11).getlength(text) + 6, 14])
        corner = _place_tag(points, size, is_occupied)
        nearest = points[np.linalg.norm(points - corner - size / 2, axis=1).argmin()]
        draw.line([*nearest, *(corner + size / 2)], line_colour)
        draw.rounded_rectangle([*corner, *(corner + size - 1)], 3, line_colour)
        draw.text(
            tuple(corner + size / 2),
            text,
            "white" if line_colour == _REFERENCE_COLOUR else "black",
            load_font(11),
            "mm",
        )
    draw.text((4, 10), sides[0], "grey", load_font(12), "lm")
    draw.text((figure.width - 4, 10), sides[1], "grey", load_font(12), "rm")
    return figure


def _project_mask(mask: Volume, plane: Grid) -> Volume:
    """Project `mask` along the normal of `plane` into that plane."""
    grid = mask.grid
    voxels = np.asarray(mask.array.any(axis=grid.axes_along(plane.axes)[0], keepdims=True))
    normal = np.array(plane.axes[0])
    centre = grid.centre + normal * ((plane.centre - grid.centre) @ normal)
    return Volume(Grid.centred(centre, voxels.shape, grid.spacing_mm, grid.axes), voxels)


def _project_sphere(sphere: Sphere, plane: Grid) -> np.ndarray:
    return (
        plane.to_index(sphere.centre_mm)[:0:-1]
        + 0.5
        + sphere.diameter_mm / 2 / plane.spacing_mm[1] * _UNIT_CIRCLE
    )


def _place_tag(points: np.ndarray, size: np.ndarray, is_occupied: np.ndarray) -> np.ndarray:
    """Place a tag of `size` beside `points`, with least overlap. Update `is_occupied`; return the corner."""
    limit = np.maximum(np.array(is_occupied.shape[::-1]) - size, 0)
    boxes = []
    for corner in _iter_tag_positions(points.min(axis=0), points.max(axis=0), size, is_occupied.shape[1]):
        (left, top_row), (right, bottom) = (
            (corner := corner.clip(0, limit).astype(int)),
            corner + size.astype(int),
        )
        boxes.append((corner, is_occupied[top_row:bottom, left:right]))
        if not boxes[-1][1].any():
            break
    corner, box = min(boxes, key=lambda pair: pair[1].sum())
    box[:] = True
    return corner


def _iter_tag_positions(
    low: np.ndarray, high: np.ndarray, size: np.ndarray, width: int
) -> Iterator[np.ndarray]:
    """Yield tag positions at increasing distance from the box `low`..`high`, nearer image edge first."""
    centre = (low + high - size) / 2
    for distance, vertical_offset in itertools.product((5, 26, 50), (0, -15, 15, -30, 30)):
        sides = (low[0] - distance - size[0], high[0] + distance)
        yield from (
            np.array([x, centre[1] + vertical_offset]) for x in sides[:: 1 if centre[0] < width / 2 else -1]
        )
