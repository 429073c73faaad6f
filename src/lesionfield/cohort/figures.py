"""The figures of a cohort, each as a standalone SVG document.

Values are given by group. Figures that distinguish groups only by colour pool them if colours run out.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from markupsafe import Markup

from lesionfield.model.quantities import Quantity
from lesionfield.reports.plots import (
    CHARACTER_WIDTH,
    DARK_COLOUR,
    DEFAULT_COLOUR,
    PlotSeries,
    render_plot,
    spread_points,
)

# Okabe and Ito's colours, which readers with a colour-vision deficiency can distinguish.
_COLOURS = (DEFAULT_COLOUR, "#d55e00", "#cc79a7", "#e69f00", "#56b4e9", "#009e73", "#000000", "#999999")
_WIDTH, _HEIGHT = 480, 280
_MAX_CHANGE_PERCENT = 200


def plot_distribution(
    values: Mapping[str, Sequence[float]],
    ranges: Mapping[str, Sequence[tuple[float, float]]],
    quantity: Quantity,
    x_label: str,
) -> Markup:
    """Plot each group's `values` as dots beside their median and quartiles, and its `ranges` as bars."""
    names_fit = CHARACTER_WIDTH * max(map(len, values)) * len(values) < 0.8 * _WIDTH
    series, ticks = [], {0.4: "", len(values) + 0.6: ""}
    for position, (group, group_values) in enumerate(values.items(), 1):
        ticks[position] = group if names_fit else str(position)
        scaled = [value * quantity.factor for value in group_values]
        bars = ranges.get(group, ())
        series.append(
            PlotSeries(
                spread_points(position, len(scaled) + len(bars)),
                [*[None] * len(bars), *scaled],
                colour=_COLOURS[(position - 1) % len(_COLOURS)],
                ranges=bars,
                label="" if names_fit else f"{position}: {group}",
            )
        )
        if scaled:
            low, median, high = np.percentile(scaled, (25, 50, 75)).tolist()
            x_values = [position + offset for offset in (0.22, 0.29, 0.36)]
            series.append(PlotSeries(x_values, [median] * 3, "line", DARK_COLOUR, [None, (low, high)]))
    limits = [y for item in series for y in item.y if y is not None]
    limits += [end for bars in ranges.values() for bar in bars for end in bar]
    is_wide = 0 < 100 * min(limits) < max(limits)
    y_range = None if is_wide or min(limits) < 0 else (0, 1.05 * max(limits) or 1)
    return _render_figure(series, x_label, _format_axis_title(quantity), ticks, y_range, log_y=is_wide)


def plot_waterfall(values: Mapping[str, Sequence[float]], quantity: Quantity, x_label: str) -> Markup:
    """Plot all `values` in descending order, coloured by group and clipped at `_MAX_CHANGE_PERCENT`."""
    if len(values) > len(_COLOURS):
        values = {"": [value for group_values in values.values() for value in group_values]}
    bars = sorted(((value, group) for group in values for value in values[group]), reverse=True)
    series = [
        PlotSeries(
            range(len(bars) + 1),
            [min(value, _MAX_CHANGE_PERCENT) if bar_group == group else None for value, bar_group in bars],
            "bars",
            _COLOURS[index % len(_COLOURS)],
            label=group * (len(values) > 1),
        )
        for index, group in enumerate(values)
    ]
    series.append(PlotSeries([0, len(bars)], [0, 0], "line", DARK_COLOUR))
    x_label += f" (n = {len(bars)})"
    if clipped_count := sum(value > _MAX_CHANGE_PERCENT for value, _ in bars):
        x_label += f", {clipped_count} clipped at +{_MAX_CHANGE_PERCENT}%"
    y_range = (-100, min(max(1.05 * bars[0][0], 50), _MAX_CHANGE_PERCENT))
    return _render_figure(series, x_label, _format_axis_title(quantity), {}, y_range)


def plot_counts(
    counts: Mapping[str, Counter[str]], classes: Sequence[str], x_label: str, y_label: str
) -> Markup:
    """Plot a bar per group for each of `classes`."""
    if len(counts) > len(_COLOURS):
        counts = {"": sum(counts.values(), Counter())}
    width, series = 0.8 / len(counts), []
    for index, (group, counter) in enumerate(counts.items()):
        starts = [position - 0.4 + index * width for position in range(len(classes))]
        series.append(
            PlotSeries(
                [edge for start in starts for edge in (start, start + width)],
                [height for key in classes for height in (counter[key], None)][:-1],
                "bars",
                _COLOURS[index % len(_COLOURS)],
                label=group * (len(counts) > 1),
            )
        )
    top = max(max(counter.values(), default=0) for counter in counts.values())
    return _render_figure(series, x_label, y_label, dict(enumerate(classes)), (0, max(1.05 * top, 4)))


def _format_axis_title(quantity: Quantity) -> str:
    return f"{quantity.label}, {quantity.unit}".removesuffix(", ")


def _render_figure(
    series: Sequence[PlotSeries],
    x_label: str,
    y_label: str,
    x_ticks: Mapping[float, str],
    y_range: tuple[float, float] | None,
    *,
    log_y: bool = False,
) -> Markup:
    size = _WIDTH, _HEIGHT
    return render_plot(
        series, x_label, y_label, x_ticks=x_ticks, y_range=y_range, log_y=log_y, size=size, standalone=True
    )
