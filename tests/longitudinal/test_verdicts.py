"""The response rules, on lesions with prescribed measurements."""

from dataclasses import replace
from datetime import datetime

import numpy as np
import pytest

from lesionfield.longitudinal.changes import ADC, compute_change
from lesionfield.longitudinal.percist import assess_percist
from lesionfield.longitudinal.visit_matching import sort_visits
from lesionfield.model import (
    Analysis,
    BImage,
    Grid,
    Lesion,
    Measurements,
    Prompt,
    Request,
    Result,
    Scan,
    Segmentation,
    Study,
    Uptake,
    Volume,
)
from lesionfield.model.course import Course, Track, Visit
from lesionfield.model.flags import Flag
from lesionfield.model.measurements import Signal

GRID = Grid.centred((0, 0, 0), (16, 16, 32), (4, 4, 4))
LIVER, SITE = (-32.0, 0.0, 0.0), (32.0, 0.0, 0.0)
TRUNCATED_FLAGS, NO_LESION_FLAGS = (Flag.SCAN_EDGE(),), (Flag.NO_LESION(),)
STUDY = Study("p", None, "scanner A", "protocol A")


def make_lesion(scan, name="a", flags=(), **measurements):
    outline = Segmentation(Volume(GRID, (GRID.distances_mm(SITE) < 9).astype(np.float32)), flags)
    return Lesion(scan, Request(name, Prompt()), outline, Analysis(Measurements(3.0, 24.0, **measurements)))


def make_pet_visit(*peaks, liver_sul=2.0, site_sul=0.4, tlg=100.0, study=STUDY, flags=(), **annotations):
    uptake_defaults = {"minutes": 60, "tracer": "FDG", "dose_mbq": None, "weight_kg": None, "height_cm": None}
    uptake = Uptake(True, 1.0, **{key: annotations.pop(key, value) for key, value in uptake_defaults.items()})
    values = np.where(GRID.distances_mm(LIVER) < 30, liver_sul, site_sul)
    scan = Scan(pet=Volume(GRID, values), uptake=uptake, study=study)
    lesions = [
        make_lesion(scan, name, flags, sul_peak=peak, suv_max=peak, tlg_lean_g=tlg)
        for name, peak in zip("ab", peaks, strict=False)
    ]
    return Visit("v", Result(scan, tuple(lesions)), **{"liver": LIVER, "new_lesions": False} | annotations)


def assess_last_visit(*visits):
    return assess_percist(Course(visits), visits[-1])


@pytest.mark.parametrize(
    ("before", "after", "category"),
    [
        (make_pet_visit(10), make_pet_visit(6.9), "partial metabolic response"),
        (make_pet_visit(10), make_pet_visit(7.1), "stable metabolic disease"),
        (make_pet_visit(10), make_pet_visit(12.9), "stable metabolic disease"),
        (make_pet_visit(10), make_pet_visit(13.1), "progressive metabolic disease"),
        (
            make_pet_visit(2.0, liver_sul=1),
            make_pet_visit(1.3, liver_sul=1),
            "stable metabolic disease",
        ),  # 35%, but under 0.8 SUL
        (make_pet_visit(10), make_pet_visit(10, tlg=176), "progressive metabolic disease"),
        (
            make_pet_visit(10),
            make_pet_visit(5.4, tlg=200),
            "partial metabolic response",
        ),  # TLG counts only if SUL did not fall
        (make_pet_visit(10), make_pet_visit(9, tlg=200), "stable metabolic disease"),
        (make_pet_visit(10), make_pet_visit(5, new_lesions=True), "progressive metabolic disease"),
        (
            make_pet_visit(10, 4),
            make_pet_visit(3, 9),
            "stable metabolic disease",
        ),  # the hottest of each, not the same lesion
        (make_pet_visit(10), make_pet_visit(1.5), "partial or complete metabolic response"),
        (
            make_pet_visit(10),
            make_pet_visit(1.5, site_sul=1.6, blood_pool=SITE),
            "complete metabolic response",
        ),
        (
            make_pet_visit(10),
            make_pet_visit(1.5, site_sul=1.4, blood_pool=SITE),
            "partial metabolic response",
        ),
        (
            make_pet_visit(10),
            make_pet_visit(tracks={"a": Track("not found", SITE, quiet=True)}),
            "complete metabolic response",
        ),
    ],
)
def test_percist_categories(before, after, category):
    assert assess_last_visit(before, after).category == category


@pytest.mark.parametrize(
    ("other_sul", "category"), [(3.8, "partial metabolic response"), (5.73, "stable metabolic disease")]
)
def test_partial_response_requires_that_no_other_lesion_rose(other_sul, category):
    verdict = assess_last_visit(make_pet_visit(10, 3), make_pet_visit(4, other_sul))
    assert verdict.category == category
    assert ("b rose by 91%" in verdict.note) == (other_sul > 5)


@pytest.mark.parametrize("liver_suls", [(1.0, 1.24), (1.24, 1.0)])
def test_liver_tolerance_is_relative_to_larger_value(liver_suls):
    before, after = (make_pet_visit(10, liver_sul=liver_sul) for liver_sul in liver_suls)
    assert assess_last_visit(before, after).category == "stable metabolic disease"


def test_progression_from_nadir_also_gives_change_from_baseline():
    verdict = assess_last_visit(make_pet_visit(10), make_pet_visit(3), make_pet_visit(6))
    assert "rose by 100% and 3.0 SUL from the best response" in verdict.note
    assert "From the baseline it fell by 40%" in verdict.note


@pytest.mark.parametrize(("after", "exceeds"), [(8.1, True), (8.3, False), (12.1, False), (12.3, True)])
def test_custom_suv_limits_are_symmetric_on_log_scale(after, exceeds):
    course = Course((make_pet_visit(10), make_pet_visit(after)), repeatability={"suv_max": 20})
    lesion_change = compute_change(course, course.visits[1], "a")
    assert lesion_change.exceeds_qiba is exceeds
    assert "(-18.1% to +22.1%)" in lesion_change.verdict


@pytest.mark.parametrize(
    ("before", "after", "missing"),
    [
        (make_pet_visit(10, liver=None), make_pet_visit(5), "no liver reference"),
        (make_pet_visit(10, minutes=20), make_pet_visit(5, minutes=33), "20 min, outside 50 to 70"),
        (make_pet_visit(10, dose_mbq=300), make_pet_visit(5, dose_mbq=370), "doses differ"),
        (make_pet_visit(10), make_pet_visit(5, new_lesions=None), "new lesions"),
        (make_pet_visit(10), make_pet_visit(5, liver_sul=2.35), "liver differs"),
        (make_pet_visit(10, liver_sul=1), make_pet_visit(5, liver_sul=1.26), "liver differs"),
        (make_pet_visit(10, liver=SITE), make_pet_visit(5, liver=SITE), "not like liver"),
        (make_pet_visit(10, minutes=52), make_pet_visit(5, minutes=68), "uptake times differ"),
        (make_pet_visit(10), make_pet_visit(5, minutes=None), "uptake time of v is unknown"),
        (make_pet_visit(10, tracer="Ga-68 PSMA"), make_pet_visit(5, tracer="Ga-68 PSMA"), "not FDG"),
        (make_pet_visit(10), make_pet_visit(5, study=replace(STUDY, scanner="B")), "scanner differs"),
        (
            make_pet_visit(10, study=replace(STUDY, acquired=datetime(2024, 1, 9))),
            make_pet_visit(5, study=replace(STUDY, acquired=datetime(2024, 1, 6))),
            "is dated before",
        ),
        (make_pet_visit(2.9), make_pet_visit(1.45), "measurable"),
        (make_pet_visit(10), make_pet_visit(5, 4, tracks={"b": Track("new")}), "first outlined at v"),
    ],
)
def test_percist_reports_change_and_unmet_condition(before, after, missing):
    verdict = assess_last_visit(before, after)
    assert verdict.category is None
    assert missing in verdict.note
    assert verdict.change_percent == pytest.approx(-50)


@pytest.mark.parametrize(
    ("before", "after", "code"),
    [
        (make_pet_visit(10, 9), make_pet_visit(5, tracks={"b": Track("outside scan", SITE)}), "unassessed"),
        (
            make_pet_visit(10, 9),
            make_pet_visit(2.2, site_sul=8, tracks={"b": Track("removed", SITE)}),
            "hot-site",
        ),
        (make_pet_visit(10), make_pet_visit(5, tracks={"a": Track("corrected", LIVER)}), "misplaced"),
        (make_pet_visit(10), make_pet_visit(5, flags=TRUNCATED_FLAGS), "cut-lesion"),
        (make_pet_visit(10, flags=TRUNCATED_FLAGS), make_pet_visit(5), "cut-lesion"),
        (
            make_pet_visit(10),
            make_pet_visit(5, flags=NO_LESION_FLAGS, tracks={"a": Track("not found")}),
            "unassessed",
        ),
        (make_pet_visit(10), make_pet_visit(5, same_patient=False), "other-patient"),
        (make_pet_visit(10), make_pet_visit(5, tracer="Ga-68 PSMA"), "other-tracer"),
        (make_pet_visit(10, weight_kg=72), make_pet_visit(22, weight_kg=159), "implausible-weight"),
        (make_pet_visit(10, height_cm=176), make_pet_visit(5, height_cm=69), "implausible-height"),
    ],
)
def test_percist_omits_change_if_hottest_lesion_is_unknown(before, after, code):
    verdict = assess_last_visit(before, after)
    assert (verdict.category, verdict.change_percent) == (None, None)
    assert code in [cause.code for cause in verdict.missing]


RESOLVED_TRACKS = {"a": Track("not found", SITE, quiet=True)}


@pytest.mark.parametrize(
    ("visits", "category"),
    [
        ((make_pet_visit(11.1), make_pet_visit(3.3), make_pet_visit(6.8)), "progressive metabolic disease"),
        ((make_pet_visit(11.1), make_pet_visit(3.3), make_pet_visit(4.0)), "partial metabolic response"),
        (
            (make_pet_visit(11.1), make_pet_visit(3.3), make_pet_visit(4.0), make_pet_visit(4.6)),
            "progressive metabolic disease",
        ),
        (
            (make_pet_visit(11.1), make_pet_visit(tracks=RESOLVED_TRACKS), make_pet_visit(2.5)),
            "progressive metabolic disease",
        ),
        (
            (make_pet_visit(11.1), make_pet_visit(5, tlg=20), make_pet_visit(5.2, tlg=36)),
            "progressive metabolic disease",
        ),
        ((make_pet_visit(10), make_pet_visit(15), make_pet_visit(6)), "partial metabolic response"),
        (
            (make_pet_visit(10), make_pet_visit(5, 3, new_lesions=True), make_pet_visit(5, 3)),
            "progressive metabolic disease",
        ),
        (
            (
                make_pet_visit(10),
                make_pet_visit(5, 3, tracks={"b": Track("new")}, new_lesions=None),
                make_pet_visit(5, 3),
            ),
            None,
        ),
        (
            (make_pet_visit(11.1), make_pet_visit(3.3, minutes=30), make_pet_visit(6.8)),
            None,
        ),  # a relapse, or only a short uptake
        (
            (make_pet_visit(11.1), make_pet_visit(6.5, minutes=30), make_pet_visit(6.8)),
            "partial metabolic response",
        ),
    ],
)
def test_progression_is_measured_from_nadir(visits, category):
    assert assess_last_visit(*visits).category == category


def compute_suv_change(before, after):
    return compute_change(Course((before, after)), after, "a")


@pytest.mark.parametrize(
    ("before", "after", "code"),
    [
        (make_pet_visit(10, minutes=20), make_pet_visit(5, minutes=25), "uptake-time"),
        (make_pet_visit(10, minutes=54), make_pet_visit(5, minutes=60), "uptake-time"),
        (make_pet_visit(10, minutes=58), make_pet_visit(5, minutes=69), "uptake-times-differ"),
        (make_pet_visit(10), make_pet_visit(5, minutes=None), "unknown-uptake-time"),
        (make_pet_visit(3), make_pet_visit(1.5), "small-lesion"),
    ],
)
def test_qiba_reports_change_without_verdict_outside_its_conditions(before, after, code):
    lesion_change = compute_suv_change(before, after)
    assert (lesion_change.percent["suv_max"], lesion_change.exceeds_qiba) == (-50, None)
    assert {cause.code for cause in lesion_change.obstacles} == {code}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (make_pet_visit(10), make_pet_visit(5, flags=TRUNCATED_FLAGS)),
        (make_pet_visit(10, flags=TRUNCATED_FLAGS), make_pet_visit(5)),
        (make_pet_visit(10), make_pet_visit(5, flags=NO_LESION_FLAGS)),
        (make_pet_visit(10), make_pet_visit(5, same_patient=False)),
        (make_pet_visit(10, weight_kg=72), make_pet_visit(22, weight_kg=159)),
        (make_pet_visit(10, weight_kg=72, day=0), make_pet_visit(12, weight_kg=90, day=7)),
    ],
)
def test_incomparable_visits_give_no_change(before, after):
    assert (compute_suv_change(before, after).percent, compute_suv_change(before, after).exceeds_qiba) == (
        {},
        None,
    )


def test_gradual_weight_loss_is_plausible():
    assert compute_suv_change(
        make_pet_visit(10, weight_kg=80, day=0), make_pet_visit(5, weight_kg=62, day=150)
    ).exceeds_qiba


@pytest.mark.parametrize(("after", "exceeds"), [(7.1, True), (7.3, False), (13.8, False), (14.0, True)])
def test_qiba_limits_for_suv_max(after, exceeds):
    course = Course((make_pet_visit(10), make_pet_visit(after)))
    assert compute_change(course, course.visits[1], "a").exceeds_qiba is exceeds


def make_dwi_visit(adc, b_values=(0, 400, 800), study=STUDY):
    """Return a visit whose lesion has perfusion, so that its fitted ADC depends on `b_values`."""
    scan = Scan(
        dwi=tuple(BImage(b, Volume(GRID, np.ones(GRID.shape)), str(b)) for b in b_values), study=study
    )
    means = [0.85 * np.exp(-b * adc) + 0.15 * np.exp(-b * 0.05) for b in b_values]
    signals = tuple(Signal(str(b), b, 0, mean, 0.01, mean) for b, mean in zip(b_values, means, strict=True))
    return Visit("v", Result(scan, (make_lesion(scan, signals=signals),)))


def compute_adc_change(before, after, organ="liver"):
    return compute_change(Course((before, after), organ), after, "a")


def test_adc_is_compared_on_shared_b_values():
    lesion_change = compute_adc_change(
        make_dwi_visit(1e-3, (50, 400, 800)), make_dwi_visit(1e-3, (0, 150, 400, 800))
    )
    assert lesion_change.percent[ADC] == pytest.approx(0)
    assert lesion_change.notes[0] == "ADC is compared on the shared b-values: 400, 800."
    unshared = compute_adc_change(
        make_dwi_visit(1e-3, (50, 400, 800)), make_dwi_visit(1e-3, (0, 150, 300, 800))
    )
    assert ADC not in unshared.percent
    assert unshared.exceeds_qiba is None


@pytest.mark.parametrize(
    ("organ", "factor", "exceeds"),
    [
        ("liver", 1.26, False),
        ("liver", 1.28, True),
        ("liver", 0.72, True),
        ("breast", 1.16, True),
        ("brain", 1.07, False),
    ],
)
def test_qiba_limits_for_adc(organ, factor, exceeds):
    assert (
        compute_adc_change(
            make_dwi_visit(1e-3, (400, 800)), make_dwi_visit(factor * 1e-3, (400, 800)), organ
        ).exceeds_qiba
        is exceeds
    )


def test_qiba_verdict_is_withheld_across_protocols_and_qualified_if_unknown():
    other = compute_adc_change(make_dwi_visit(1e-3), make_dwi_visit(2e-3, study=replace(STUDY, protocol="B")))
    assert other.exceeds_qiba is None
    assert "protocol differs" in other.verdict
    assert other.percent[ADC] > 50
    assert (
        "the files do not say"
        in compute_adc_change(make_dwi_visit(1e-3), make_dwi_visit(2e-3, study=Study())).verdict
    )


def test_visits_are_sorted_by_date_only_if_all_are_dated():
    first, late, early = (
        make_pet_visit(study=replace(STUDY, acquired=datetime(2024, 1, day))) for day in (1, 20, 5)
    )
    assert [(v.name, v.day) for v in sort_visits(first, [late, early])] == [
        ("baseline", 0),
        ("visit-1", 4),
        ("visit-2", 19),
    ]
    assert [v.day for v in sort_visits(first, [late, make_pet_visit(), early])] == [0, 19, None, 4]
