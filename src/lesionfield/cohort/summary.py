"""Summary statistics per method and group, as rows, terminal text and an HTML page."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from markupsafe import Markup

from lesionfield.cohort.outcomes import FAILED, FLAG_SEPARATOR, NO_LESION, OK, Record
from lesionfield.measurement.agreement import compute_percent_difference
from lesionfield.model.palette import get_css_colour
from lesionfield.reports.pages import render_template
from lesionfield.reports.plots import (
    CHARACTER_WIDTH,
    DARK_COLOUR,
    GREY_COLOUR,
    PlotSeries,
    build_bland_altman_series,
    render_plot,
    spread_points,
)

# Each measure's column, with its display title and format specification.
MEASURES = {
    "dice": ("Dice", ".3f"),
    "tanimoto": ("Tanimoto", ".3f"),
    "true_positive_fraction": ("TPF", ".3f"),
    "true_negative_fraction": ("TNF", ".4f"),
    "volume_error_percent": ("Volume error %", "+.1f"),
    "abs_volume_error_percent": ("|Volume error| %", ".1f"),
    "volume_difference_ml": ("Volume difference mL", "+.2f"),
    "volume_difference_percent": ("Volume difference %", "+.1f"),
    "hausdorff95_mm": ("HD95 mm", ".1f"),
    "surface_dice": ("Surface Dice", ".3f"),
    "adc_error_percent": ("ADC error %", "+.1f"),
    "abs_adc_error_percent": ("|ADC error| %", ".1f"),
    "seconds": ("Seconds", ".3f"),
    "with_readers_dice": ("Dice with readers", ".3f"),
    "between_readers_dice": ("Dice between readers", ".3f"),
    "dice_above_readers": ("Difference", "+.3f"),
    "with_readers_surface_dice": ("Surface Dice with readers", ".3f"),
    "between_readers_surface_dice": ("Surface Dice between readers", ".3f"),
    "with_readers_volume_percent": ("|Volume difference| % with readers", ".1f"),
    "between_readers_volume_percent": ("|Volume difference| % between readers", ".1f"),
}
_READER_MEASURES = [name for name in MEASURES if "readers" in name]
_BLAND_ALTMAN_MEASURES = ("volume_difference_ml", "volume_difference_percent")
_LIMIT_SDS = 1.96
GROUP = "summary_group"  # the column with a row's group, if rows are grouped
ALL = "all"
_RESAMPLE_COUNT = 2000
_MAX_DRAWS_PER_CHUNK = 1_000_000
GALLERY_SIZE = 60  # the worst lesions of each method
_MAX_POINTS = 400
_MAX_PLOTS = 13


def summarise(rows: Iterable[Record]) -> list[Record]:
    """Return a summary of `rows` per method, over all lesions and over each `summary_group`.

    For each measure it has `_n`, `_mean`, `_sd`, `_median`, `_p10`, and `_ci_low` and `_ci_high`: the 95%
    percentile bootstrap interval of the mean. Scans are resampled, since one scan's lesions are not
    independent. The seed is fixed. The volume differences also have `_limit_low` and `_limit_high`: Bland and
    Altman's 95% limits of agreement.
    """
    by_method: dict[str, list[Record]] = {}
    by_group: dict[str, dict[str, list[Record]]] = {}
    for row in rows:
        by_method.setdefault(row["method"], []).append(row)
        if GROUP in row:
            by_group.setdefault(row[GROUP], {}).setdefault(row["method"], []).append(row)
    groups = [(ALL, by_method), *sorted(by_group.items())]
    return [
        _summarise_group(method, group, group_rows)
        for group, methods in groups
        for method, group_rows in methods.items()
    ]


def format_statistic(summary: Record, measure: str, statistic: str = "mean") -> str:
    """Format `statistic` of `measure`. A mean over a subset of the lesions includes its count."""
    value, count = summary.get(f"{measure}_{statistic}"), summary.get(f"{measure}_n")
    if value is None:
        return "-"
    text = format(value, MEASURES[measure][1].removeprefix("+" if statistic == "sd" else ""))
    return text + (f" (n={count})" if statistic == "mean" and count != summary["lesions"] else "")


def format_interval(summary: Record, measure: str = "dice", kind: str = "ci") -> str:
    """Format the confidence interval of `measure`, or with `kind` "limit" its limits of agreement."""
    low, high = (format_statistic(summary, measure, f"{kind}_{end}") for end in ("low", "high"))
    return low if low == "-" else f"{low}{'-' if measure == 'dice' else ' to '}{high}"


def format_summary_table(summaries: Sequence[Record]) -> str:
    """Format the main statistics of `summaries` as a terminal table."""
    means = ("surface_dice", "hausdorff95_mm", "abs_volume_error_percent", *_READER_MEASURES[:2])
    medians = {"abs_adc_error_percent": "Median |ADC error| %", "seconds": "Median s"}
    available = list_available_measures(summaries)
    is_grouped = any(summary["group"] != ALL for summary in summaries)
    columns = {
        **({"Group": [s["group"] for s in summaries]} if is_grouped else {}),
        "Method": [s["method"] for s in summaries],
        **{name.title(): [str(s[name]) for s in summaries] for name in ("lesions", "failed", "flagged")},
        **(
            {"No lesion": [str(s["no_lesion"]) for s in summaries]}
            if any(s["no_lesion"] for s in summaries)
            else {}
        ),
        "Dice": [format_statistic(s, "dice") for s in summaries],
        "95% CI": list(map(format_interval, summaries)),
        "SD": [format_statistic(s, "dice", "sd") for s in summaries],
        "P10": [format_statistic(s, "dice", "p10") for s in summaries],
        **{
            MEASURES[m][0]: [format_statistic(s, m) for s in summaries]
            for m in list_available_measures(summaries)
            if m in means
        },
        **{
            heading: [format_statistic(s, m, "median") for s in summaries]
            for m, heading in medians.items()
            if m in available
        },
    }
    padded = []
    for title, texts in columns.items():
        align, width = "<" if title in ("Group", "Method") else ">", max(map(len, (title, *texts)))
        padded.append([f"{text:{align}{width}}" for text in (title, *texts)])
    return "\n".join("  ".join(line) for line in zip(*padded, strict=True))


def list_available_measures(summaries: Sequence[Record]) -> list[str]:
    """Return the measures that have a value in any of `summaries`."""
    return [measure for measure in MEASURES if any(f"{measure}_n" in summary for summary in summaries)]


def _summarise_group(method: str, group: str, rows: list[Record]) -> Record:
    summary: Record = {
        "method": method,
        "group": group,
        "lesions": len(rows),
        "failed": sum(row["status"] == FAILED for row in rows),
        "no_lesion": sum(row["status"] == NO_LESION for row in rows),
        "flagged": sum(bool(row.get("flags")) for row in rows),
    }
    for measure in MEASURES:
        if scored := [row for row in rows if row.get(measure) is not None]:
            values = np.array([row[measure] for row in scored], dtype=float)
            low, high = _bootstrap_mean_interval(values, [row["case"] for row in scored])
            statistics = {
                "n": len(values),
                "mean": float(values.mean()),
                "sd": float(values.std(ddof=1)) if len(values) > 1 else None,
                "median": float(np.median(values)),
                "p10": float(np.percentile(values, 10)),
                "ci_low": low,
                "ci_high": high,
            }
            if measure in _BLAND_ALTMAN_MEASURES and len(values) > 1:
                mean, margin = float(values.mean()), _LIMIT_SDS * float(values.std(ddof=1))
                statistics |= {"limit_low": mean - margin, "limit_high": mean + margin}
            summary |= {f"{measure}_{name}": value for name, value in statistics.items()}
    return summary


def _bootstrap_mean_interval(values: np.ndarray, cases: list[str]) -> tuple[float | None, float | None]:
    scan_indices = np.unique(cases, return_inverse=True)[1]
    sums, counts = np.bincount(scan_indices, values), np.bincount(scan_indices)
    if len(sums) < 2:
        return None, None
    rng, means = np.random.default_rng(0), []
    chunk_size = max(_MAX_DRAWS_PER_CHUNK // len(sums), 1)
    for start in range(0, _RESAMPLE_COUNT, chunk_size):
        samples = rng.integers(len(sums), size=(min(chunk_size, _RESAMPLE_COUNT - start), len(sums)))
        means.append(sums[samples].sum(axis=1) / counts[samples].sum(axis=1))
    low, high = np.percentile(np.concatenate(means), [2.5, 97.5])
    return float(low), float(high)


def render_evaluation(
    rows: Sequence[Record],
    summaries: Sequence[Record],
    get_image: Callable[[Record], str | None],
    **options: Any,
) -> tuple[str, dict[str, str]]:
    """Return the report and its agreement figures by file name.

    `get_image` returns a row's image as a data URL. `options` are displayed.
    """
    ranked: dict[str, list[Record]] = {}
    for row in sorted(rows, key=lambda row: (row["dice"], row["status"] != FAILED)):
        ranked.setdefault(row["method"], []).append(row)
    methods = list(dict.fromkeys(row["method"] for row in rows))
    groups = [
        list(group_summaries)
        for _, group_summaries in itertools.groupby(summaries, key=lambda summary: summary["group"])
    ]
    available = list_available_measures(summaries)
    volume_plots = [
        (summary["method"], _plot_volume_agreement(summary, ranked[summary["method"]]))
        for summary in groups[0]
        if "volume_difference_percent_n" in summary
    ]
    reader_plots = list(_plot_reader_agreement(rows))
    page = render_template(
        "evaluation.html",
        lesions=len({(row["case"], row["lesion"]) for row in rows}),
        failed=sum(row["status"] != OK for row in rows),
        summaries=summaries,
        measures={name: MEASURES[name][0] for name in available if name not in _READER_MEASURES},
        reader_measures={name: MEASURES[name][0] for name in available if name in _READER_MEASURES},
        volume_plots=volume_plots,
        reader_plots=reader_plots,
        cell=format_statistic,
        interval=format_interval,
        plots=[
            (group_summaries[0]["group"], _plot_dice(group_summaries, ranked, methods, is_overall=index == 0))
            for index, group_summaries in enumerate(groups[:_MAX_PLOTS])
        ],
        galleries=[
            (
                method,
                len(ranked[method]),
                [_build_card(row, get_image) for row in ranked[method][:GALLERY_SIZE]],
            )
            for method in methods
        ],
        **options,
    )
    return page, {
        re.sub(r"[^\w.]+", "_", f"{prefix} {title}".lower())[:100] + ".svg": svg
        for prefix, plots in (("volume", volume_plots), ("readers", reader_plots))
        for title, svg in plots
    }


def _plot_dice(
    summaries: list[Record], ranked: dict[str, list[Record]], methods: list[str], *, is_overall: bool
) -> Markup:
    """Plot each lesion's Dice, subsampled by rank above `_MAX_POINTS`, beside the mean and its interval."""
    size, series = (640, 280) if is_overall else (380, 230), []
    names_fit = CHARACTER_WIDTH * max(map(len, methods)) * len(methods) < 0.8 * size[0]
    for summary in summaries:
        position, rows = methods.index(summary["method"]) + 1, ranked[summary["method"]]
        dice = np.array([row["dice"] for row in rows if is_overall or row[GROUP] == summary["group"]])
        sampled = dice[np.linspace(0, len(dice) - 1, min(len(dice), _MAX_POINTS)).round().astype(int)]
        bounds = summary["dice_ci_low"], summary["dice_ci_high"]
        label = "" if names_fit else f"{position}: {summary['method']}"
        series += [
            PlotSeries(
                spread_points(position, len(sampled)),
                sampled.tolist(),
                colour=get_css_colour(position, on_white=True),
                label=label,
            ),
            PlotSeries(
                [position + 0.28],
                [summary["dice_mean"]],
                colour=DARK_COLOUR,
                ranges=[None if None in bounds else bounds],
            ),
        ]
    ticks = {
        float(position): name if names_fit else str(position) for position, name in enumerate(methods, 1)
    }
    return render_plot(series, "Method", "Dice", x_ticks=ticks, y_range=(0, 1), size=size)


def _plot_volume_agreement(summary: Record, rows: Sequence[Record]) -> Markup:
    """Return the Bland-Altman plot of the volumes in `rows` against the truth's."""
    pairs = [(row["volume_ml"], row["truth_volume_ml"]) for row in rows if "volume_difference_ml" in row]
    limits = [
        summary[key]
        for end in ("low", "high")
        if (key := f"volume_difference_percent_limit_{end}") in summary
    ]
    return _plot_bland_altman(pairs, summary["volume_difference_percent_mean"], limits)


def _plot_bland_altman(pairs_ml: Sequence[Sequence[float]], bias: float, limits: Sequence[float]) -> Markup:
    means, differences = (
        [sum(pair) / 2 for pair in pairs_ml],
        [compute_percent_difference(*pair) for pair in pairs_ml],
    )
    label = f"95% limits: {' to '.join(f'{limit:+.0f}%' for limit in limits)}"
    series = build_bland_altman_series(means, differences, bias, limits, label)
    return render_plot(
        series, "Mean volume of the pair, mL", "Difference, % of the mean", log_x=True, standalone=True
    )


def _plot_reader_agreement(rows: Sequence[Record]) -> Iterator[tuple[str, Markup]]:
    """Yield the titles and plots that compare the readers with one another and with each method."""
    by_method: dict[str, list[Record]] = {}
    for row in rows:
        if "reader_volumes_ml" in row:
            by_method.setdefault(row["method"], []).append(row)
    lesions = {(row["case"], row["lesion"]): row for method_rows in by_method.values() for row in method_rows}
    pairs = [
        pair
        for row in lesions.values()
        for pair in itertools.combinations(map(float, row["reader_volumes_ml"].split()), 2)
    ]
    if pairs:  # the readers' order is arbitrary, so the limits are symmetric about zero
        limit = _LIMIT_SDS * float(
            np.sqrt(np.mean([compute_percent_difference(*pair) ** 2 for pair in pairs]))
        )
        yield "Volume: each pair of readers", _plot_bland_altman(pairs, 0, (-limit, limit))
    for method, method_rows in by_method.items():
        between, with_readers = (
            [row[f"{key}_readers_dice"] for row in method_rows] for key in ("between", "with")
        )
        ends = [min(*between, *with_readers), 1]
        series = [
            PlotSeries(ends, ends, "dashes", GREY_COLOUR, label="Equal"),
            PlotSeries(between, with_readers),
        ]
        yield (
            f"Dice: {method}",
            render_plot(series, "Between the readers", "Method with the readers", standalone=True),
        )


def _build_card(row: Record, get_image: Callable[[Record], str | None]) -> Record:
    has_failed = row["status"] == FAILED
    flags = row["flags"].split(FLAG_SEPARATOR) if row.get("flags") else []
    return {
        "row": row,
        "failed": has_failed,
        "picture": None if has_failed else get_image(row),
        "flags": flags,
    }
