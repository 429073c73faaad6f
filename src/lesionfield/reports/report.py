"""The report of one scan: a self-contained page without paths, patient names or IDs."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lesionfield.errors import COMMAND_FORMATTER, Message
from lesionfield.measurement.lesion import compute_result_totals
from lesionfield.model import Grid, Lesion, Modality, Reason, Request, Result, Scan
from lesionfield.model.quantities import (
    QUANTITIES,
    DetailLevel,
    collect_notes,
    format_total_ranges,
    select_quantities,
)
from lesionfield.reports.diffusion_figures import build_diffusion_plots, render_diffusion_images
from lesionfield.reports.overlay import PLANE_PIXELS, render_result_planes
from lesionfield.reports.pages import encode_data_url, render_template
from lesionfield.reports.whole_body import (
    describe_references,
    describe_review,
    describe_search,
    render_projection,
)

_MAX_NOTEBOOK_IMAGES = 4
_REASONS = {Reason.EXCLUDED: "in the excluded organs", Reason.USER: "set aside by the user"}


class _Table(NamedTuple):
    title: str
    rows: Sequence[Sequence[str]]
    style: str = ""
    heads: Sequence[str] = ()


def render_report_html(result: Result) -> str:
    """Render the page with the contours, measurements, flags and settings of each lesion of `result`."""
    scan, lesion_count = result.scan, len(result.lesions)
    planes = render_result_planes(result)
    lesions = [_build_lesion_section(lesion) for lesion in result.lesions]
    for lesion, section, row in zip(result.lesions, lesions, planes, strict=False):
        section.update(planes=encode_data_url(row), pictures=render_diffusion_images(lesion, lesion.number))
    subtitle_parts = [
        _format_count(len(result.found), "lesion"),
        scan.uptake.tracer,
        scan.study.scanner,
        result.review,
    ]
    return render_template(
        "report.html",
        title=f"{scan.kind} lesion report",
        subtitle=" · ".join(filter(None, subtitle_parts)),
        series=scan.series_in_use,
        flags=_format_flags(scan.flags),
        body=_build_whole_body_section(result),
        summary=_build_summary(result) if lesion_count > 1 else None,
        set_aside=_build_normal_uptake_rows(result),
        lesions=lesions,
        is_compact=bool(planes) and planes[0].height < PLANE_PIXELS,
        scan_rows=_build_scan_rows(scan),
        derivation=scan.uptake.derivation,
    )


def render_notebook_html(result: Result) -> str:
    """Render the images and lesion table of `result` as an HTML fragment."""
    projection_image = render_projection(result)
    images = [projection_image] if projection_image else render_result_planes(result)[:_MAX_NOTEBOOK_IMAGES]
    lines = [*_format_flags(result.scan.flags), *describe_search(result)]
    return render_template("notebook.html", pictures=images, summary=_build_summary(result), lines=lines)


def _format_flags(flags: Iterable[Message]) -> list[str]:
    return [flag.format_for(COMMAND_FORMATTER) for flag in flags]


def _build_tiles(values: dict[str, float]) -> list[tuple[str, str, str]]:
    return [
        (quantity.label, quantity.number(values[name]), quantity.unit)
        for name, quantity in select_quantities(values, DetailLevel.CARD).items()
    ]


def _build_whole_body_section(result: Result) -> dict[str, Any] | None:
    if (image := render_projection(result)) is None:
        return None
    totals = compute_result_totals(result)
    ranges = format_total_ranges(totals)
    return {
        "picture": encode_data_url(image),
        "width": image.width,
        "tiles": [(QUANTITIES[name].label, text, QUANTITIES[name].unit) for name, text in ranges.items()]
        + _build_tiles({name: totals[name] for name in totals.keys() - {"longest_axial_diameter_mm"}}),
        "lines": [*(describe_search(result) or [describe_review(result)]), *describe_references(result)],
        "notes": collect_notes(select_quantities(totals, DetailLevel.CARD).values()),
        "is_suv": result.scan.uptake.is_suv,
    }


def _build_normal_uptake_rows(result: Result) -> list[list[str]]:
    return [
        [
            str(uptake.number),
            _REASONS.get(uptake.reason, uptake.reason),
            _format_positions([uptake.centre_mm]),
            QUANTITIES["volume_ml"].number(uptake.volume_ml),
            "–" if uptake.suv_max is None else QUANTITIES["suv_max"].number(uptake.suv_max),
        ]
        for uptake in result.normal_uptake
    ]


def _build_lesion_section(lesion: Lesion) -> dict[str, Any]:
    values = lesion.measurements.as_dict()
    quantities = select_quantities(values, DetailLevel.TABLE)
    groups: dict[str, list[tuple[str, str]]] = {}
    for name, quantity in quantities.items():
        groups.setdefault(quantity.group, []).append((quantity.label, quantity.text(values[name])))
    return {
        "name": lesion.name,
        "number": lesion.number,
        "flags": _format_flags(flag for flag in lesion.flags if flag not in lesion.scan.flags),
        "tiles": _build_tiles(values),
        "notes": collect_notes(quantities.values()),
        "tables": [
            *map(_Table, groups, groups.values(), strict=True),
            _Table("Outline", _build_settings_rows(lesion.request)),
        ],
        "planes": None,
        "pictures": [],
        "plots": build_diffusion_plots(lesion),
    }


def _format_cells(values: dict[str, float], names: Iterable[str], absent: str = "–") -> list[str]:
    return [QUANTITIES[name].number(values[name]) if name in values else absent for name in names]


def format_settings(request: Request) -> str:
    """Format the settings of `request` as the viewer labels them, without blank values and paths."""
    return ", ".join(
        f"{name.replace('_', ' ')} {('no', 'yes')[value] if isinstance(value, bool) else value}"
        for name, value in request.settings.items()
        if value not in ("", None) and not Path(str(value)).is_absolute()
    )


def _build_settings_rows(request: Request) -> list[tuple[str, str]]:
    prompt = request.prompt
    rows = [
        ("Method", request.method),
        ("Click, LPS", _format_positions(prompt.at)),
        ("Outside", _format_positions(prompt.not_at)),
        ("Box", _format_positions(prompt.box or ())),
        ("Drawn at b", "" if prompt.b is None else f"{prompt.b:g} s/mm²"),
        ("Tightness", f"{prompt.tightness:+g}" if prompt.tightness else ""),
        ("Brush", _format_count(len(prompt.strokes), "stroke") if prompt.strokes else ""),
        ("Settings", format_settings(request)),
    ]
    return [row for row in rows if row[1]]


def _format_positions(points: Iterable[Sequence[float]]) -> str:
    return " ".join(
        "(" + ",\N{NO-BREAK SPACE}".join(f"{x:z.1f}" for x in point) + ")" for point in points
    ).replace("-", "−")


def _build_summary(result: Result) -> dict[str, Any]:
    lesion_values = [lesion.measurements.as_dict() for lesion in result.lesions]
    names = select_quantities({name for values in lesion_values for name in values}, DetailLevel.CARD)
    undecided = set(result.undecided)
    return {
        "heads": [QUANTITIES[name][:2] for name in names],
        "rows": [
            (
                lesion.number,
                _format_numbered_name(lesion) + " (undecided)" * (lesion in undecided),
                set(lesion.flags) - set(result.scan.flags),
                _format_cells(values, names),
            )
            for lesion, values in zip(result.lesions, lesion_values, strict=True)
        ],
        "notes": collect_notes(names.values()),
        "has_suv": "suv_max" in names,
        "totals": _format_cells(compute_result_totals(result), names, absent=""),
    }


def _format_numbered_name(lesion: Lesion) -> str:
    """Prefix the name of `lesion` with its number, unless the name is the default one that holds it."""
    return lesion.name if lesion.name == f"lesion {lesion.number}" else f"{lesion.number}: {lesion.name}"


def _build_scan_rows(scan: Scan) -> list[tuple[str, str]]:
    if scan.dwi:
        b_values = ", ".join(f"{b:g}" for b in scan.b_values)
        rows = [("DWI", _format_grid(scan.grid)), ("b-values", f"{b_values} s/mm²")]
        rows += [(Modality.ADC.name, _format_grid(scan.adc.grid))] if scan.adc else []
    else:
        rows = [(name, _format_grid(image.grid)) for name, image in scan.images.items()]
    if scan.uptake.minutes is not None:
        rows.append(("Uptake time", f"{scan.uptake.minutes:.0f} min"))
    if scan.study.protocol:
        rows.append(("Protocol", scan.study.protocol))
    return rows


def _format_grid(grid: Grid) -> str:
    shape, spacing = (
        " × ".join(f"{n:.4g}" for n in np.round(sizes[::-1], 2)) for sizes in (grid.shape, grid.spacing_mm)
    )
    return f"{shape} voxels of {spacing} mm"


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
