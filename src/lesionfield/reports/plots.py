"""Small SVG plots, inline or as standalone files. `templates/plot.css` styles them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from markupsafe import Markup, escape

from lesionfield.reports.pages import render_template

DEFAULT_COLOUR, DARK_COLOUR, GREY_COLOUR = "#0e7490", "#1a2330", "#8b95a3"
CHARACTER_WIDTH = 6
_LEGEND_LINE_HEIGHT = 16
_MAX_SEPARATED_BARS = 120  # white borders would hide narrower bars
_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 16, 10, 40


@dataclass(frozen=True)
class PlotSeries:
    """One data series of a plot.

    Attributes:
        x: The x values or, for bars, the bin edges: one more than `y`.
        y: The y values. None interrupts a line.
        kind: "dots", "line", "joined" (both), "dashes" or "bars".
        colour: A CSS colour.
        ranges: The error interval of each dot.
        label: The legend entry.
    """

    x: Sequence[float]
    y: Sequence[float | None]
    kind: Literal["dots", "line", "joined", "dashes", "bars"] = "dots"
    colour: str = DEFAULT_COLOUR
    ranges: Sequence[tuple[float, float] | None] = ()
    label: str = ""


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    start: float
    end: float
    log: bool = False

    def __call__(self, value: float) -> float:
        scale = math.log if self.log else float
        fraction = (scale(max(value, self.low)) - scale(self.low)) / (scale(self.high) - scale(self.low))
        return round(self.start + fraction * (self.end - self.start), 1)

    def compute_ticks(self) -> dict[float, str]:
        """Return labels for round values within the range, keyed by value."""
        if self.log and self.high > 8 * self.low:
            powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)))
            digits = (1, 2, 5) if self.high < 1000 * self.low else (1,)
            values = [digit * 10.0**power for power in powers for digit in digits]
        else:
            min_step = (self.high - self.low) / 6
            step = min(
                s for d in (1, 2, 5, 10) if (s := d * 10.0 ** math.floor(math.log10(min_step))) >= min_step
            )
            values = [n * step for n in range(math.floor(self.low / step), math.ceil(self.high / step) + 1)]
        tolerance = 1e-9 * (self.high - self.low)
        return {
            value: f"{value:g}".replace("-", "−")
            for value in values
            if self.low - tolerance <= value <= self.high + tolerance
        }


def render_plot(
    series: Sequence[PlotSeries],
    x_label: str,
    y_label: str,
    *,
    x_ticks: Mapping[float, str] | None = None,
    y_range: tuple[float, float] | None = None,
    log_x: bool = False,
    log_y: bool = False,
    size: tuple[int, int] = (380, 230),
    standalone: bool = False,
) -> Markup:
    """Render an SVG plot, with a legend if any series has a label. Labels are escaped.

    Args:
        series: The series to draw, from back to front.
        x_label: The title of the horizontal axis.
        y_label: The title of the vertical axis.
        x_ticks: Labels by position, instead of round numbers.
        y_range: The vertical limits, by default a little beyond the values.
        log_x: Use a logarithmic horizontal axis. The values must be positive.
        log_y: Likewise, for the vertical axis.
        size: Width and height. The plot scales to its container.
        standalone: Return a complete SVG file, which includes its styles and legend.
    """
    width, height = size
    ys = [
        y
        for item in series
        for y in (*item.y, *(end for pair in item.ranges for end in pair or ()))
        if y is not None
    ]
    if y_range is None and any(item.kind == "bars" for item in series):
        y_range = (1.05 * min(0, *ys), 1.05 * max(0, *ys) or 1)
    elif y_range is None and log_y:
        y_range = (min(y for y in ys if y > 0) / 1.1, max(ys) * 1.1)
    xs = [*(value for item in series for value in item.x), *(x_ticks or ())]
    x_range = (min(xs) / 1.1, max(xs) * 1.1) if log_x else _compute_limits(xs)
    x = _Axis(*x_range, _LEFT, width - _RIGHT, log_x)
    y = _Axis(*(y_range or _compute_limits(ys)), height - _BOTTOM, _TOP, log_y)

    parts = [f"<title>{escape(y_label)} against {escape(x_label)}</title>"]
    for value, text in y.compute_ticks().items():
        parts.append(f'<path class="rule" d="M{x.start} {y(value)}H{x.end}"/>')
        parts.append(_render_text(x.start - 6, y(value) + 4, text, "end"))
    for value, text in (x.compute_ticks() if x_ticks is None else x_ticks).items():
        if not text:  # an unlabelled tick only extends the axis
            continue
        parts.append(f'<path class="axis" d="M{x(value)} {y.start}v4"/>')
        parts.append(_render_text(x(value), y.start + 17, text))
    parts.append(f'<path class="axis" d="M{x.start} {y.start}H{x.end}"/>')
    parts.append(_render_text((x.start + x.end) / 2, height - 5, x_label))
    parts.append(f'<g transform="rotate(-90)">{_render_text(-(y.start + y.end) / 2, 11, y_label)}</g>')
    parts += [
        f'<g color="{escape(item.colour)}">{"".join(_render_series(item, x, y))}</g>' for item in series
    ]
    if standalone:
        return _render_file(parts, [item for item in series if item.label], width, height)
    parts = [f'<svg class="plot" viewBox="0 0 {width} {height}" role="img">', *parts, "</svg>"]
    if legend := [
        f'<i style="background:{escape(item.colour)}"></i>{escape(item.label)}'
        for item in series
        if item.label
    ]:
        parts.append(f'<p class="key"><span>{"</span> <span>".join(legend)}</span></p>')
    return Markup("".join(parts))


def _render_file(parts: list[str], legend: Sequence[PlotSeries], width: int, height: int) -> Markup:
    """Wrap `parts` in an SVG document, with the `legend` entries in lines below the plot."""
    left = width
    for item in legend:
        entry_width = 26 + CHARACTER_WIDTH * len(item.label)
        if left + entry_width > width:
            left, height = _LEFT, height + _LEGEND_LINE_HEIGHT
        parts.append(
            f'<rect x="{left}" y="{height - 12}" width="8" height="8" fill="{escape(item.colour)}"/>'
        )
        parts.append(_render_text(left + 12, height - 4, item.label, "start"))
        left += entry_width
    return Markup(render_template("plot.svg", width=width, height=height, content=Markup("".join(parts))))


def spread_points(position: float, count: int) -> list[float]:
    """Return `count` x values, evenly scattered from 0.3 left to 0.15 right of `position`."""
    return [position - 0.3 + 0.45 * (index * 0.618 % 1) for index in range(count)]


def build_bland_altman_series(
    means: Sequence[float],
    differences: Sequence[float],
    bias: float,
    limits: Sequence[float],
    limit_label: str,
) -> list[PlotSeries]:
    """Return the series of a Bland-Altman plot: each pair's point, and lines at `bias` and the `limits`."""
    x_limits = [0.95 * min(means), 1.05 * max(means)]
    return [
        *(
            PlotSeries(x_limits, [limit] * 2, "dashes", GREY_COLOUR, label=limit_label * (index == 0))
            for index, limit in enumerate(limits)
        ),
        PlotSeries(x_limits, [bias] * 2, "line", DARK_COLOUR, label="Mean" if bias else ""),
        PlotSeries(list(means), list(differences)),
    ]


def _compute_limits(values: Sequence[float]) -> tuple[float, float]:
    low, high = min(values, default=0), max(values, default=0)
    margin = 0.06 * (high - low) or 0.1 * abs(high) or 1
    return low - margin, high + margin


def _render_text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{escape(text)}</text>'


def _render_series(series: PlotSeries, x: _Axis, y: _Axis) -> Iterable[str]:
    if series.kind == "bars":
        bars = zip(series.x, series.x[1:], series.y, strict=False)
        path_data = "".join(f"M{x(a)} {y(0)}V{y(top)}H{x(b)}V{y(0)}" for a, b, top in bars if top)
        yield f'<path class="bars{" dense" * (len(series.y) > _MAX_SEPARATED_BARS)}" d="{path_data}"/>'
        return
    points = [None if b is None else (x(a), y(b)) for a, b in zip(series.x, series.y, strict=True)]
    if series.kind != "dots":
        pairs = zip([None, *points], points, strict=False)
        path_data = "".join(
            f"{'L' if previous else 'M'}{point[0]} {point[1]}" for previous, point in pairs if point
        )
        yield f'<path class="line {series.kind}" d="{path_data}"/>'
    for x_value, interval in zip(series.x, series.ranges, strict=False):
        if interval:
            low, high = map(y, interval)
            yield f'<path class="range" d="M{x(x_value) - 3} {low}h6m-3 0V{high}m-3 0h6"/>'
    if series.kind in ("dots", "joined"):
        yield from (f'<circle cx="{point[0]}" cy="{point[1]}" r="3.5"/>' for point in points if point)
