from dataclasses import replace

import numpy as np
import pytest

import lesionfield as lf
from lesionfield import phantoms
from lesionfield.longitudinal.changes import compute_change
from lesionfield.model import Result, Study
from lesionfield.model.course import Course, Visit
from lesionfield.outputs.coefficients import merge_coefficients
from tests.support.courses import read_course_table, run_cli
from tests.support.measuring import make_lesion, simulate_moving_sphere

ADC = "adc_mean_mm2_s"


def make_visit(name, **options):
    scan, mask = simulate_moving_sphere(**{"noise": 10, "f": 0.1} | options)
    scan = replace(scan, study=Study("A", scanner="MR"))
    return Visit(name, Result(scan, (make_lesion(scan, mask, "node"),)))


@pytest.fixture(scope="module")
def course():
    return Course((make_visit("baseline"), make_visit("visit-1", adc=1.2e-3, f=0.15, radius_mm=14, seed=1)))


def test_histogram_and_ivim_changes_are_reported(course):
    before, after = lf.course_rows(course)
    assert after["adc_p10_change_percent"] == pytest.approx(
        100 * (after["adc_p10_mm2_s"] / before["adc_p10_mm2_s"] - 1), abs=0.01
    )
    assert after["adc_skewness_change"] == pytest.approx(
        after["adc_skewness"] - before["adc_skewness"], abs=1e-4
    )
    assert after["ivim_d_change_percent"] == pytest.approx(20, abs=4)
    assert after["ivim_f_change"] == pytest.approx(0.05, abs=0.015)


def test_histogram_and_ivim_changes_are_omitted_across_b_values(course):
    course = replace(course, visits=(course.visits[0], make_visit("visit-1", b_values=(0, 400, 600))))
    lesion_change = compute_change(course, course.visits[1], "node")
    assert lesion_change.percent.keys() == {"volume_ml", "longest_axial_diameter_mm", ADC}
    assert not lesion_change.difference


def test_volume_change_has_confidence_interval(course):
    row = lf.course_rows(course)[1]
    assert (
        0
        < row["volume_change_low_percent"]
        < 100 * ((14 / 12) ** 3 - 1)
        < row["volume_change_high_percent"]
        < 100
    )
    custom = lf.course_rows(replace(course, repeatability={"volume_ml": 10}))[1]
    assert (100 + custom["volume_change_high_percent"]) / (
        100 + custom["volume_change_percent"]
    ) == pytest.approx(np.exp(0.1), rel=1e-3)


@pytest.mark.parametrize(("custom", "exceeds"), [({}, False), ({ADC: 12}, True), ({ADC: 40}, False)])
def test_custom_coefficient_replaces_qiba_limit(course, custom, exceeds):
    lesion_change = compute_change(
        replace(course, repeatability=custom), course.visits[1], "node"
    )  # the ADC rose by 25%
    assert (lesion_change.exceeds_qiba, "QIBA" in lesion_change.verdict) == (exceeds, not custom)


@pytest.mark.parametrize(
    ("specification", "expected"),
    [
        (12, {ADC: 12}),
        (("12.5%", "volume=25"), {ADC: 12.5, "volume_ml": 25}),
        ({"ADC": 9}, {ADC: 9}),
        (("12", "qiba"), {}),
        ("0", "bad-coefficient"),
        ("nan", "bad-coefficient"),
        ("size=3", "bad-coefficient"),
        ("no/such/folder", "bad-coefficient"),
        ("suv=20", "other-coefficient"),
        (__file__, "not-repeatability"),
    ],
)
def test_coefficient_specifications_are_parsed_or_rejected(course, specification, expected):
    try:
        actual = merge_coefficients(specification, course)
    except lf.Refusal as refusal:
        actual = refusal.code
    assert actual == expected


def test_follow_stores_coefficients_from_repeatability_output(tmp_path):
    for name, seed in (("test", 1), ("retest", 2)):
        phantom = phantoms.simulate_liver_dwi(seed, size="small", b_values=(0, 800), day=seed)
        phantoms.write_dicom(phantom.scan, tmp_path / f"{name}-scan")
        lf.segment(lf.read(tmp_path / f"{name}-scan"), phantom.click).save(tmp_path / name)
    study = lf.repeatability(tmp_path / "test", tmp_path / "retest", out=tmp_path / "study")
    output_directory = tmp_path / "course"
    run_cli(
        "follow",
        tmp_path / "test",
        tmp_path / "retest",
        "--repeatability",
        tmp_path / "study",
        "-o",
        output_directory,
    )
    assert f"your repeatability coefficient for ADC ({study.pooled[ADC].rc_percent:.3g}%)" in run_cli(
        "follow", output_directory
    )
    assert read_course_table(output_directory)["lesion 1", "visit-1"]["exceeds_qiba"] == "no"
    assert "Your coefficient" in (output_directory / "report.html").read_text("utf-8")
