"""A figure of a method's intermediate steps on one lesion, as in the papers."""

import math
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lesionfield.model import Curve, Grid, Lesion, Step, StepImage, Volume
from lesionfield.model.palette import get_css_colour

_MAX_COLUMNS = 4
_PANEL_INCHES = 3.2
_MARGIN_MM = 15.0


def write_steps(lesion: Lesion, path: Path) -> None:
    """Write a PNG to `path` with a panel per step of `lesion` on the clicked slice, then the outline."""
    steps = [*lesion.outline.steps(), *_build_outline_steps(lesion)]
    rows = math.ceil(len(steps) / _MAX_COLUMNS)
    columns = math.ceil(len(steps) / rows)
    figure = Figure((columns * _PANEL_INCHES, rows * _PANEL_INCHES + 0.3), layout="constrained")
    figure.suptitle(f"{lesion.name}: {lesion.request.method}", parse_math=False)
    for panel_index, step in enumerate(steps, 1):
        axes = figure.add_subplot(rows, columns, panel_index)
        axes.set_title(step.title, fontsize=10)
        if isinstance(step, Curve):
            _draw_curve(axes, step)
        else:
            _draw_image_step(axes, step, _get_marker_position(lesion))
    figure.savefig(path, format="png", dpi=100)


def _get_marker_position(lesion: Lesion) -> np.ndarray:
    clicks = lesion.request.prompt.at
    return np.array(clicks[0]) if clicks else lesion.mask.grid.centre


def _build_outline_steps(lesion: Lesion) -> list[Step]:
    """Build the panels for the final outline of `lesion`: on its primary image, or on each b-image."""
    scan = lesion.scan
    grid = scan.grid.crop(scan.grid.window_round(lesion.mask.grid.corners(), _MARGIN_MM))
    grid = grid.reoriented(first=grid.slice_axis)
    masks = lesion.masks_by_b
    b_panels = {
        f"Outline at b = {b_image.name}": (b_image.volume, masks.get(b_image.name)) for b_image in scan.dwi
    }
    return [
        StepImage(title, Volume(grid, image.sample(grid)), mask)
        for title, (image, mask) in (b_panels or {"Outline": (scan.primary_image(), lesion.mask)}).items()
    ]


def _draw_image_step(axes: Axes, step: StepImage, point: np.ndarray) -> None:
    grid = step.image.grid
    index = grid.nearest(point)[0]
    region = (slice(index, index + 1), slice(None), slice(None))
    plane, values = grid.crop(region), step.image.read(region)[0]
    colour_map = "viridis" if step.is_labels else "gray"
    aspect = plane.spacing_mm[1] / plane.spacing_mm[2]
    axes_image = axes.imshow(values, cmap=colour_map, aspect=aspect, interpolation="nearest")
    colour_bar = axes.figure.colorbar(
        axes_image, ax=axes, shrink=0.7, ticks=MaxNLocator(4, integer=step.is_labels)
    )
    colour_bar.ax.tick_params(labelsize=8)
    if step.outline is not None:
        _draw_contour(axes, step.outline.mask_on(plane)[0])
    _, row, column = plane.to_index(point)
    axes.plot(column, row, "+", color="#ff5a4f", markersize=7)
    axes.set(xlim=(-0.5, values.shape[1] - 0.5), ylim=_get_y_limits(plane))
    axes.set_axis_off()


def _get_y_limits(plane: Grid) -> tuple[float, float]:
    """Return the bottom and top row limits that display `plane` with the head upwards."""
    limits = (plane.shape[1] - 0.5, -0.5)
    return limits[::-1] if plane.axes[1][2] > math.sqrt(0.5) else limits


def _draw_contour(axes: Axes, mask: np.ndarray) -> None:
    if mask.any():
        rows, columns = (np.arange(-1, n + 1) for n in mask.shape)
        axes.contour(columns, rows, np.pad(mask, 1), [0.5], colors=get_css_colour(1), linewidths=1.2)


def _draw_curve(axes: Axes, curve: Curve) -> None:
    axes.plot(curve.x, curve.y, "o-", markersize=4)
    axes.set(xlabel=curve.x_label, ylabel=curve.y_label)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=all(float(x).is_integer() for x in curve.x)))
    axes.tick_params(labelsize=8)
    axes.set_box_aspect(0.8)
