"""PERCIST with automatic references, and courses whose baseline comes from `find`."""

from dataclasses import replace
from functools import cache

import pytest

import lesionfield as lf
from lesionfield import phantoms
from lesionfield.longitudinal.annotations import apply_annotations
from lesionfield.longitudinal.percist import assess_percist
from lesionfield.model import Review
from lesionfield.outputs.course_update import retrack_course
from lesionfield.phantoms import LUNG_NODULE as NODULE
from lesionfield.phantoms import LUNG_TUMOUR as TUMOUR

HALVED = TUMOUR.treated(suv=0.5)
HOT = replace(NODULE, diameter_mm=26, suv=12)


@cache
def simulate_scan(day, *tumours):
    return phantoms.simulate_lung_pet_ct(
        day, size="small", tumours=tumours, motion=phantoms.make_rigid_transform((day, 0, 15)), day=day
    ).scan


def run_tracking(before, after, **options):
    click = (*TUMOUR.centre[:2], TUMOUR.centre[2] + 15)
    return lf.follow(lf.segment(simulate_scan(0, *before), click), simulate_scan(6, *after), **options)


def assess_last_visit(course):
    return assess_percist(course, course.visits[-1])


def test_percist_needs_no_annotations_without_new_uptake():
    assert assess_last_visit(run_tracking([TUMOUR], [HALVED])).category == "partial metabolic response"


def test_new_uptake_is_proposed_and_withholds_category_until_answered():
    course = run_tracking([TUMOUR], [HALVED, NODULE])
    assert [row["status"] for row in lf.course_rows(course)] == ["baseline", "found", "proposed"]
    assert course.visits[1].survey.foci[0].baseline_mm == pytest.approx((84, 42, 3), abs=8)
    assert assess_last_visit(course).category is None
    assert (
        assess_last_visit(apply_annotations(course, new_lesions=True)).category
        == "progressive metabolic disease"
    )
    assert (
        assess_last_visit(apply_annotations(course, new_lesions=False)).category
        == "partial metabolic response"
    )


def test_hotter_unoutlined_uptake_withholds_category_until_dismissed():
    course = run_tracking([TUMOUR, HOT], [HALVED, HOT], new_lesions=False)
    assert (assess_last_visit(course).category, assess_last_visit(course).change_percent) == (None, None)
    assert {cause.code for cause in assess_last_visit(course).missing} == {"hotter-uptake"}
    assert "proposed" not in [row["status"] for row in lf.course_rows(course)]
    for annotation in ("all", course.visits[0].survey.foci[0].position):
        assert (
            assess_last_visit(apply_annotations(course, normal_uptake=annotation)).category
            == "partial metabolic response"
        )


ADJACENT = replace(TUMOUR, name="beside", centre=(-78, -18, 36), diameter_mm=26)
GROWN = replace(TUMOUR, centre=(-78, 4, 36), diameter_mm=62)


@pytest.mark.parametrize(
    ("before", "after", "statuses"),
    [
        ([TUMOUR], [TUMOUR.treated(diameter=0.8), HOT], ["found", "proposed"]),
        ([TUMOUR, HOT], [TUMOUR, HOT.treated(suv=0.25)], ["found", "not found"]),
        ([TUMOUR, ADJACENT], [GROWN], ["found", "found"]),
        ([GROWN], [TUMOUR, ADJACENT], ["found"]),
    ],
)
def test_visit_total_equals_find_total(before, after, statuses):
    baseline = lf.find(simulate_scan(0, *before))
    for region in baseline.undecided:
        baseline = lf.bring_back(baseline, region.name)
    course = lf.follow(baseline, simulate_scan(6, *after))
    totals = [
        sum(lesion.measurements.volume_ml for lesion in lf.find(visit_scan).lesions)
        for visit_scan in (simulate_scan(0, *before), simulate_scan(6, *after))
    ]
    # Undecided regions withhold a total until the result is accepted.
    visits = (replace(visit, result=replace(visit.result, review=Review.ACCEPTED)) for visit in course.visits)
    rows = [row for row in lf.course_rows(replace(course, visits=tuple(visits))) if row["visit"] == "visit-1"]
    assert [row["status"] for row in rows] == statuses
    assert rows[0]["total_volume_ml"] == pytest.approx(totals[1])
    assert rows[0]["total_volume_change_percent"] == pytest.approx(
        100 * (totals[1] / totals[0] - 1), abs=0.01
    )
    assert retrack_course(course).visits[1].result is course.visits[1].result


def test_deleted_proposal_is_not_proposed_again():
    course = lf.follow(lf.find(simulate_scan(0, TUMOUR)), simulate_scan(6, TUMOUR.treated(diameter=0.8), HOT))
    baseline, visit = course.visits
    edited_visit = replace(visit, result=replace(visit.result, lesions=visit.result.lesions[:1]))
    deleted = retrack_course(replace(course, visits=(baseline, edited_visit)))
    reset_visit = replace(deleted.visits[1], tracks={}, result=replace(visit.result, lesions=()))
    assert (
        retrack_course(replace(course, visits=(baseline, reset_visit))).names
        == deleted.names
        == ("lesion 1",)
    )
    undone = retrack_course(
        replace(course, visits=(baseline, replace(deleted.visits[1], result=visit.result)))
    )
    assert undone.visits[1].status("lesion 2") == "proposed"
