"""A course's statuses follow from the current state of its visits, not from the edit history."""

from dataclasses import replace

import numpy as np
import pytest

import lesionfield as lf
from lesionfield import phantoms
from lesionfield.longitudinal.visit_matching import VisitRegistrar
from lesionfield.model import MaskSource
from lesionfield.outputs.course_update import retrack_course
from lesionfield.phantoms import LIVER_METASTASIS as METASTASIS
from lesionfield.phantoms import LIVER_SATELLITE as SATELLITE

ALIGNER = VisitRegistrar()


def make_request(tumour, **prompt):
    return lf.Request(tumour.name, lf.Prompt((tumour.centre,), **prompt))


@pytest.fixture(scope="module")
def course():
    """The satellite is gone at visit 2."""
    scans = [
        phantoms.simulate_liver_dwi(day, size="small", tumours=tumours, b_values=(150, 800), day=day).scan
        for day, tumours in enumerate([[METASTASIS, SATELLITE]] * 2 + [[METASTASIS]])
    ]
    return lf.follow(
        lf.segment_many(scans[0], [make_request(METASTASIS), make_request(SATELLITE)]), scans[1:]
    )


def replace_lesions(course, index, lesions):
    """Return `course` retracked after the lesions of the visit `index` are replaced by `lesions`."""
    visits = list(course.visits)
    visits[index] = replace(visits[index], result=replace(visits[index].result, lesions=tuple(lesions)))
    return retrack_course(replace(course, visits=tuple(visits)), ALIGNER)


def segment_at_visit(course, index, lesion_request):
    return lf.segment_many(course.visits[index].result.scan, [lesion_request]).lesions[0]


def get_statuses(course, name):
    return [visit.status(name) for visit in course.visits[1:]]


def test_retrack_without_changes_keeps_result_objects(course):
    assert [visit.result for visit in retrack_course(course).visits] == [
        visit.result for visit in course.visits
    ]


def test_undone_deletion_restores_rows(course):
    both = course.visits[1].result.lesions
    deleted = replace_lesions(course, 1, both[1:])
    assert get_statuses(deleted, "metastasis") == ["removed", "found"]
    assert lf.course_rows(replace_lesions(deleted, 1, both)) == lf.course_rows(course)


def test_removed_status_persists_after_baseline_lesion_is_deleted_and_restored(course):
    deleted = replace_lesions(course, 1, course.visits[1].result.lesions[1:])
    baseline_lesions = course.visits[0].result.lesions
    assert replace_lesions(deleted, 0, baseline_lesions[1:]).names == ("satellite",)
    assert get_statuses(
        replace_lesions(replace_lesions(deleted, 0, baseline_lesions[1:]), 0, baseline_lesions), "metastasis"
    ) == ["removed", "found"]


def test_undone_manual_outline_restores_not_found_status(course):
    original_lesions, painted = (
        course.visits[2].result.lesions,
        make_request(SATELLITE, strokes=(lf.Stroke((SATELLITE.centre,), 8),)),
    )
    drawn = replace_lesions(course, 2, [*original_lesions, segment_at_visit(course, 2, painted)])
    assert get_statuses(drawn, "satellite") == ["found", "corrected"]
    assert lf.course_rows(replace_lesions(drawn, 2, original_lesions)) == lf.course_rows(course)


def test_click_on_resolved_lesion_gives_no_measurement_or_verdict(course):
    clicked = replace_lesions(
        course, 2, [*course.visits[2].result.lesions, segment_at_visit(course, 2, make_request(SATELLITE))]
    )
    row = lf.course_rows(clicked)[-1]
    assert (row["lesion"], row["status"]) == ("satellite", "not found")
    assert row["volume_ml"] is row["volume_change_percent"] is row["exceeds_qiba"] is None


def test_added_baseline_lesion_is_tracked_beside_concurrent_correction(course):
    baseline_lesions = course.visits[0].result.lesions
    single = replace_lesions(course, 0, baseline_lesions[:1])
    tighter = segment_at_visit(single, 1, make_request(METASTASIS, tightness=0.8))
    visits = (replace(single.visits[0], result=course.visits[0].result), *single.visits[1:])
    both = replace_lesions(replace(single, visits=visits), 1, [tighter])
    assert get_statuses(both, "satellite") == ["found", "not found"]
    assert both.visits[1].lesion("metastasis").digest == tighter.digest


def test_later_visits_are_tracked_from_correction(course):
    mended = replace_lesions(
        course, 1, [segment_at_visit(course, 1, make_request(METASTASIS, tightness=0.8))]
    )
    assert get_statuses(mended, "metastasis") == ["corrected", "found"]
    assert mended.visits[2].lesion("metastasis").request.prompt.tightness == 0.8


def test_misplaced_correction_is_not_propagated(course):
    wrong = replace_lesions(
        course, 1, [segment_at_visit(course, 1, replace(make_request(SATELLITE), name="metastasis"))]
    )
    assert wrong.visits[2].lesion("metastasis").digest == course.visits[2].lesion("metastasis").digest


@pytest.mark.parametrize("everywhere", [True, False])
def test_renamed_lesion_keeps_statuses_and_tracking_id(course, everywhere):
    removed = replace_lesions(course, 1, course.visits[1].result.lesions[1:])
    renamed = removed.renamed("metastasis", "target")
    if not everywhere:
        renamed = replace(removed, visits=(renamed.visits[0], *removed.visits[1:]))
    renamed = retrack_course(renamed, ALIGNER)
    assert get_statuses(renamed, "target") == ["removed", "found"]
    identities = {renamed.visits[n].lesion("target").tracking_id for n in (0, 2)}
    assert identities == {course.visits[0].lesion("metastasis").tracking_id}
    with pytest.raises(lf.Refusal, match="already"):
        renamed.renamed("target", "satellite")


def test_default_named_lesions_are_matched_by_position(course):
    def segment_numbered(index, *tumours):
        requests = [replace(make_request(tumour), name=f"lesion {n}") for n, tumour in enumerate(tumours, 1)]
        return lf.segment_many(course.visits[index].result.scan, requests)

    visit = lf.follow(segment_numbered(0, METASTASIS), segment_numbered(1, SATELLITE, METASTASIS)).visits[1]
    assert visit.lesion("lesion 1").centre_mm == pytest.approx(METASTASIS.centre, abs=5)
    assert sorted(track.status for track in visit.tracks.values()) == ["corrected", "new"]


def test_low_contrast_region_is_carried_without_volume_change(course):
    scan, shift = course.visits[0].result.scan, (8, -6, 9)
    sphere = lf.Volume(scan.grid, (scan.grid.distances_mm((-52, 38, -128)) < 12).astype(np.float32))
    source = MaskSource("", "", sphere)
    liver = lf.segment_many(scan, [lf.Request("liver", lf.Prompt(), "imported", imported=source)])
    later = phantoms.simulate_liver_dwi(
        5, size="small", b_values=(150, 800), motion=phantoms.make_rigid_transform(shift)
    ).scan
    followed = lf.follow(liver, later)
    row = lf.course_rows(followed)[1]
    assert (row["status"], row.get("volume_change_percent")) == ("carried", None)
    assert row["adc_change_percent"] == pytest.approx(0, abs=12)
    with pytest.raises(lf.Refusal, match="carried over by registration"):
        lf.repeatability(followed)
    assert followed.visits[1].lesion("liver").centre_mm == pytest.approx(
        np.add((-52, 38, -128), shift), abs=4
    )
