"""PERCIST where a lesion loses its outline, where other uptake changes, and on real PETs."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import lesionfield as lf
from lesionfield import phantoms
from lesionfield.longitudinal.annotations import apply_annotations
from lesionfield.longitudinal.percist import Category, assess_percist
from lesionfield.longitudinal.sites import measure_site
from lesionfield.longitudinal.survey import FocusState, list_foci
from lesionfield.model import Review
from lesionfield.model.course import Course, Status, Track, Visit
from lesionfield.phantoms import LUNG_NODULE as NODULE
from lesionfield.phantoms import LUNG_TUMOUR as TUMOUR
from lesionfield.reports.course_report import render_course_html
from lesionfield.segmentation.detection.search import set_undecided
from tests.support import treated_bodies as bodies

SECOND = replace(NODULE, diameter_mm=26, suv=5)


@cache
def simulate_scan(day, *tumours):
    transform = phantoms.make_rigid_transform((day, 0, 15))
    scan = phantoms.simulate_lung_pet_ct(day, size="small", tumours=tumours, motion=transform, day=day).scan
    return replace(scan, ct=None)


def assess_last_visit(course):
    return assess_percist(course, course.visits[-1])


@pytest.mark.parametrize("normal_uptake", [None, {0: "all", 1: "all"}])
def test_lesion_under_threshold_is_measured_at_its_site(normal_uptake):
    later = simulate_scan(6, replace(TUMOUR, suv=3.3))
    course = lf.follow(lf.find(simulate_scan(0, TUMOUR)), later, normal_uptake=normal_uptake)
    expected = lf.segment(later, course.visits[1].tracks["lesion 1"].site).measurements.sul_peak
    row, verdict = lf.course_rows(course)[1], assess_last_visit(course)
    assert (row["status"], verdict.category) == ("not found", Category.PARTIAL)
    assert row["site_sul_peak"] == verdict.sul_peak[1] == pytest.approx(expected, rel=0.01)
    assert not course.visits[1].normal_uptake


@pytest.mark.parametrize(("later_suv", "is_certain"), [(2.5, False), (3.9, True)])
def test_faint_uptake_in_first_outline_is_certain_residue_only_if_it_rose(later_suv, is_certain):
    grid, faint_centre = lf.Grid.centred((0, 0, 0), (41, 41, 41), (3, 3, 3)), (18, 0, 0)

    def make_scan(tumour_suv, faint_suv):
        blobs = (((-15, 0, 0), tumour_suv), (faint_centre, faint_suv))
        values = 1 + sum((suv - 1) * np.exp(-((grid.distances_mm(at) / 11) ** 4)) for at, suv in blobs)
        return bodies.make_scan(lf.Volume(grid, values.astype(np.float32)))

    baseline = lf.measure(make_scan(10, 2.5), lf.Volume(grid, grid.distances_mm((0, 0, 0)) < 32))
    tracks = {"lesion 1": Track(Status.NOT_FOUND, baseline.lesions[0].centre_mm)}
    later = Visit("later", lf.Result(make_scan(1, later_suv), ()), tracks=tracks)
    site = measure_site(Course((Visit("baseline", baseline), later)), later, "lesion 1")
    assert site.high == pytest.approx(later_suv, rel=0.05)
    assert site.low == (site.high if is_certain else 0)


def test_removed_outline_does_not_give_complete_response():
    course = lf.follow(lf.find(simulate_scan(0, TUMOUR)), simulate_scan(6, TUMOUR))
    baseline, visit = course.visits
    tracks = {"lesion 1": replace(visit.tracks["lesion 1"], status="removed")}
    visit = replace(visit, result=replace(visit.result, lesions=()), tracks=tracks)
    course = apply_annotations(replace(course, visits=(baseline, visit)), normal_uptake={1: "all"})
    assert assess_last_visit(course).category is Category.STABLE


def test_rising_uptake_without_outline_withholds_partial_response_until_dismissed():
    baseline = lf.segment(
        simulate_scan(0, replace(TUMOUR, suv=20), SECOND), np.add(TUMOUR.centre, (0, 0, 15))
    )
    course = lf.follow(baseline, simulate_scan(6, replace(TUMOUR, suv=11), SECOND.treated(suv=1.6)))
    assert [message.code for message in assess_last_visit(course).missing] == ["rising-uptake"]
    verdict = assess_last_visit(apply_annotations(course, normal_uptake={1: "all"}))
    assert verdict.category is Category.PARTIAL
    assert "You dismissed 1 focus" in verdict.note
    assert "saw no new lesion" not in verdict.note


def test_brighter_lesion_at_fixed_threshold_is_not_progression_by_tlg():
    faint = replace(TUMOUR, suv=4.6)
    baseline = replace(lf.find(simulate_scan(0, faint)), review=Review.ACCEPTED)
    course = lf.follow(baseline, simulate_scan(6, faint.treated(suv=1.22)))
    assert lf.course_rows(course)[1]["tlg_change_percent"] > 75
    assert assess_last_visit(course).category is Category.STABLE


def test_growing_lesion_at_fixed_threshold_is_progression_by_tlg():
    grown = TUMOUR.treated(diameter=1.35, suv=1.08)
    verdict = assess_last_visit(lf.follow(lf.find(simulate_scan(0, TUMOUR)), simulate_scan(6, grown)))
    assert (verdict.category, verdict.note[:8]) == (Category.PROGRESSIVE, "TLG rose")


def test_real_visits_give_partial_response_and_marrow_is_not_proposed(shared):
    first, later = (lf.read(shared / f"data/scans/pet-visits/visit{number}/pet") for number in (1, 2))
    course = lf.follow(lf.segment(first, (47, 56, -303)), later)
    verdict = assess_last_visit(course)
    assert [row["status"] for row in lf.course_rows(course)] == ["baseline", "found"]
    assert len(list_foci(course, course.visits[1], FocusState.MARROW)) == 2
    assert (verdict.category, verdict.change_percent) == (Category.PARTIAL, pytest.approx(-37, abs=1))
    assert render_course_html(course).count("diffuse rise in the marrow") == 2


def test_focal_lesion_in_rebounding_marrow_is_proposed(shared):
    first, later = (
        bodies.read_pet(shared / "data/scans", f"pet-visits/visit{number}/pet") for number in (1, 2)
    )
    vertebra = (-13.7, 73.8, -420.8)
    later = replace(later, voxels=later.array + 4 * np.exp(-((later.grid.distances_mm(vertebra) / 10) ** 2)))
    course = lf.follow(lf.segment(bodies.make_scan(first), (47, 56, -303)), bodies.make_scan(later))
    (focus,) = list_foci(course, course.visits[1], FocusState.UNRESOLVED)
    assert (focus.is_new, focus.peak_mm) == (True, pytest.approx(vertebra, abs=6))
    assert assess_last_visit(course).category is None


@pytest.fixture(scope="module")
def unresolved_course():
    """A course with a hot lesion that nobody outlined, and one that is new."""
    hot, new = replace(SECOND, suv=14), replace(TUMOUR, name="new", centre=(-78, -18, 70), diameter_mm=20)
    baseline = lf.segment(simulate_scan(0, TUMOUR, hot), np.add(TUMOUR.centre, (0, 0, 15)))
    return lf.follow(baseline, simulate_scan(6, TUMOUR.treated(suv=0.5), hot, new))


@pytest.mark.parametrize("use_points", [False, True])
def test_dismissed_uptake_is_reported_and_restored(unresolved_course, use_points):
    foci = list_foci(unresolved_course, unresolved_course.visits[1], FocusState.UNRESOLVED)
    dismissed = apply_annotations(unresolved_course, normal_uptake="all", new_lesions=False)
    assert "You dismissed 2 foci" in assess_last_visit(dismissed).note
    assert render_course_html(dismissed).count("was dismissed") == 3
    selection = [focus.peak_mm for focus in foci] if use_points else "all"
    restored = apply_annotations(dismissed, restore_uptake={1: selection})
    assert lf.course_rows(restored) == lf.course_rows(unresolved_course)


def test_restoring_uptake_that_was_not_dismissed_is_rejected(unresolved_course):
    with pytest.raises(lf.Refusal) as error:
        apply_annotations(unresolved_course, restore_uptake={1: (0, 0, 0)})
    assert error.value.code == "not-dismissed"


@pytest.mark.parametrize(
    ("before_suv", "after_suv", "category"),
    [(5, 5, Category.PARTIAL), (5, 8, None), (14, 14, None), (25, 5, None)],
)
def test_undecided_region_withholds_category_only_if_it_could_change_it(before_suv, after_suv, category):
    result = lf.find(simulate_scan(0, replace(TUMOUR, suv=20), replace(SECOND, suv=before_suv)))
    tumour, other = result.lesions
    result = replace(result, lesions=(set_undecided(tumour, False), set_undecided(other, True)))
    later = simulate_scan(6, replace(TUMOUR, suv=11), replace(SECOND, suv=after_suv))
    verdict = assess_last_visit(lf.follow(result, later, normal_uptake={0: "all", 1: "all"}))
    assert verdict.category is category
    assert [cause.code for cause in verdict.missing] == ["undecided-regions"] * (category is None)
