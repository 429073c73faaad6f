"""The page of a test-retest study: its coefficients, and a Bland-Altman plot of each measurement."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from markupsafe import Markup

from lesionfield.measurement.repeatability import Repeatability
from lesionfield.model.quantities import QUANTITIES, Quantity
from lesionfield.reports.pages import render_template
from lesionfield.reports.plots import build_bland_altman_series, render_plot


def render_repeatability_html(
    pooled: Mapping[str, Repeatability], rows: Sequence[Mapping[str, Any]], notes: Sequence[str]
) -> str:
    """Render the `pooled` coefficients, per-lesion `rows` and `notes`, without patient names or paths."""
    plots = [
        (
            QUANTITIES[name].label,
            _plot_bland_altman(
                QUANTITIES[name], [row["values"] for row in rows if row["measurement"] == name], repeatability
            ),
        )
        for name, repeatability in pooled.items()
    ]
    subject_count = len({row["subject"] for row in rows})
    return render_template(
        "repeatability.html", pooled=pooled, rows=rows, notes=notes, plots=plots, subjects=subject_count
    )


def _plot_bland_altman(
    quantity: Quantity, repeats: Sequence[Sequence[float]], pooled: Repeatability
) -> Markup:
    """Plot each later value in `repeats` against the lesion's first, with the limits of `pooled`."""
    first, later = np.transpose([(values[0], value) for values in repeats for value in values[1:]])
    means = (first + later) / 2
    differences, limits = 100 * (later - first) / means, (pooled.rc_percent, -pooled.rc_percent)
    series = build_bland_altman_series(
        quantity.factor * means, differences, differences.mean(), limits, "± coefficient"
    )
    return render_plot(
        series, f"Mean of the pair, {quantity.unit}".removesuffix(", "), "Difference, % of the mean"
    )
