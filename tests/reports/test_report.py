import re
import subprocess
import sys
from dataclasses import replace
from datetime import datetime
from xml.etree import ElementTree

import numpy as np
import pytest

import lesionfield as lf
from lesionfield.errors import Message
from lesionfield.model import Grid, Inputs, MaskSource, Result, Scan, Study, Uptake, Volume
from lesionfield.reports.overlay import render_overlay_png
from lesionfield.reports.plots import PlotSeries, render_plot
from lesionfield.reports.report import render_report_html
from lesionfield.reports.whole_body import render_projection_png
from tests.support.measuring import make_lesion, make_sphere_mask, simulate_moving_sphere

GRID = Grid.centred((0, 0, 0), (20, 20, 20), (4, 4, 4))
PET = Scan(
    pet=Volume(GRID, np.full(GRID.shape, 7.25)), uptake=Uptake(True, 0.8, derivation=("Dose 300 MBq.",))
)


def extract_text(html):
    return " ".join(re.sub(r"<style>.*</style>|<[^>]*>", " ", html, flags=re.DOTALL).split())


def test_pet_report_contains_measurements_totals_flags_and_settings():
    first = make_lesion(
        PET,
        make_sphere_mask(GRID, (-20, 0, 0), 4),
        flags=(Message("box", "It reaches the box."),),
        settings={"beta": 0.2},
    )
    text = extract_text(
        render_report_html(
            Result(PET, (first, make_lesion(PET, make_sphere_mask(GRID, (20, 0, 0), 4), "second")))
        )
    )
    for expected in (
        "SUVpeak 7.25",
        "SULpeak 5.80",
        "0.51 mL",
        "highest SUV 1.0",
        "reaches the box",
        "beta 0.2",
        "300 MBq",
    ):
        assert expected in text


def test_dwi_report_contains_decay_adc_map_and_histogram():
    scan, mask = simulate_moving_sphere(shifts=[(0, 0, 5), (0, 0, 0), (0, 0, 0)])
    html = render_report_html(Result(scan, (make_lesion(scan, mask),)))
    assert re.search(r"lower 95% limit 0\.9\d\d .* upper 95% limit 1\.0\d", extract_text(html))
    assert re.search(r"b = 0, moved [45]\.\d mm", extract_text(html))
    decay, histogram = map(ElementTree.fromstring, re.findall(r"<svg.*?</svg>", html))
    assert len(decay.findall(".//circle")) == 3
    assert histogram.find(".//path[@class='bars']").get("d")
    assert html.count("<img") == 5


@pytest.mark.parametrize("b_values", [(800,), (0, 800)])
def test_report_handles_single_voxel_lesion_in_corner(b_values):
    scan, _ = simulate_moving_sphere(b_values, noise=60)
    html = render_report_html(
        Result(scan, (make_lesion(scan, make_sphere_mask(scan.grid, scan.grid.origin, 0.5)),))
    )
    assert "0.02 mL" in extract_text(html)
    assert not re.search(r"\b(nan|inf)\b", re.sub(r'src="[^"]*"', "", html))


def test_report_is_self_contained_anonymous_and_escaped():
    text = '<script>alert("x")</script>'
    study = Study("Doe^Jane", datetime(2031, 5, 6), scanner=text)
    scan = replace(
        PET, study=study, inputs=Inputs(("/scans/Doe",)), flags=(Message("text", "{text}", text=text),)
    )
    imported = MaskSource("/scans/Doe/rs.dcm", "GTV")
    lesion = make_lesion(
        scan, make_sphere_mask(GRID, (0, 0, 0), 9), text, settings={text: text}, imported=imported
    )
    html = render_report_html(Result(scan, (lesion, lesion)))
    assert "<script" not in html
    assert "&lt;script&gt;" in html
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)', html))
    assert not re.search("Doe|2031", re.sub(r'src="[^"]*"', "", html))


def test_report_handles_result_without_lesions():
    assert "0 lesions" in render_report_html(Result(PET, ()))


def test_plot_scales_values_breaks_at_none_and_escapes_labels():
    svg = ElementTree.fromstring(
        render_plot([PlotSeries([0, 1, 2, 3], [1, 10, None, 100], "joined")], "<x>", "a & b", log_y=True)
    )
    heights = [float(dot.get("cy")) for dot in svg.findall(".//circle")]
    assert heights[0] - heights[1] == pytest.approx(heights[1] - heights[2], abs=0.2)
    assert svg.find(".//path[@class='line joined']").get("d").count("M") == 2
    assert "<x>" in [text.text for text in svg.iter("text")]


@pytest.mark.parametrize("values", [[], [0], [5, 5], [None]])
def test_plot_handles_empty_and_constant_series(values):
    svg = ElementTree.fromstring(render_plot([PlotSeries(range(len(values)), values)], "x", "y"))
    assert len(svg.findall(".//circle")) == sum(value is not None for value in values)


def test_measuring_and_drawing_import_no_heavy_library():
    code = """
import sys, numpy as np
from lesionfield.measurement import measure_lesion
from lesionfield.model import *
from lesionfield.reports.report import render_report_html
ct, pet = (Volume(Grid.centred((0, 0, 0), (9, 9, 9), [mm] * 3), np.ones((9, 9, 9))) for mm in (1, 4))
scan = Scan(pet, ct, uptake=Uptake(True))
outline = Segmentation(ct)
lesion = Lesion(scan, Request("a", Prompt()), outline, measure_lesion(scan, outline.mask))
render_report_html(Result(scan, (lesion,)))
print(sorted({"scipy", "numba", "SimpleITK", "matplotlib"} & set(sys.modules)))
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"


def test_hundred_lesions_are_numbered_and_images_stay_small():
    grid = Grid.centred((0, 0, 0), (110, 30, 70), (4, 4, 4))
    noise = np.random.default_rng(0).random(grid.shape, np.float32)
    scan = Scan(pet=Volume(grid, 4 * noise), uptake=Uptake(True))
    centres = [(x, 0, z) for x in range(-100, 101, 50) for z in range(-190, 191, 20)]
    lesions = [
        make_lesion(scan, make_sphere_mask(grid, centre, 7), f"node {n}")
        for n, centre in enumerate(centres, 1)
    ]

    for count in (20, 100):
        result = Result(scan, tuple(lesions[:count]))
        assert len(render_overlay_png(result)) + len(render_projection_png(result)) < 2e6
    text = extract_text(render_report_html(result))
    assert text.index("Whole body") < text.index("100: node 100")


def test_real_dwi_report_contains_fitted_and_scanner_adc(shared):
    scan = lf.read(shared / "data/scans/dwi/prostate/dicom", adc="7")
    lesion = make_lesion(scan, make_sphere_mask(scan.grid, scan.grid.centre, 8))

    text = extract_text(render_report_html(Result(scan, (lesion,)))).replace("&#39;", "'")

    measurements = lesion.measurements
    assert f"ADC {1000 * measurements.adc_mean_mm2_s:.2f}" in text and "Scanner's ADC, 0 to 3" in text
    assert f"Scanner's ADC {1000 * measurements.scanner_adc_mean_mm2_s:.2f}" in text
    assert "DWI: series 6" in text and "ADC: series 7" in text
