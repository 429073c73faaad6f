"""An output whose inputs have changed is refused, rewritten or removed."""

import json
import shutil
from dataclasses import replace

import pytest

import lesionfield as lf
from lesionfield import phantoms
from lesionfield.phantoms.anatomy import LIVER_POINT
from lesionfield.viewer.planning import Planner
from tests.support.cohorts import read_rows
from tests.support.consistency import NODE, change_lesion, get_error_code, segment_tumour, write_cohort_table
from tests.support.courses import edit_mask, run_cli, widen_label
from tests.support.viewer import Editor


@pytest.fixture
def base(scans, tmp_path):
    return segment_tumour(scans / "before").save(tmp_path / "base")


@pytest.fixture(scope="module")
def original_cohort(scans, tmp_path_factory):
    directory = tmp_path_factory.mktemp("cohort")
    lf.batch(write_cohort_table(directory, scans), directory / "out", jobs=1)
    return directory / "out"


@pytest.fixture
def cohort(original_cohort, tmp_path):
    return shutil.copytree(original_cohort, tmp_path / "out")


def read_totals(cohort):
    return {row["case"]: row for row in read_rows(cohort / "totals.csv")}


@pytest.mark.parametrize("open_result", [str, lf.load], ids=["directory", "object"])
@pytest.mark.parametrize(
    "correct",
    [lambda base: change_lesion(base, settings={"percent": 20}), lambda base: edit_mask(base, widen_label)],
    ids=["saved", "edited elsewhere"],
)
def test_send_rejects_structures_of_corrected_outline(base, tmp_path, sent_files, open_result, correct):
    plan = tmp_path / "plan"
    lf.structures(open_result(base), out=plan, margin={"PTV": 5})
    lf.send(plan, NODE)
    correct(base)
    for target in (plan, plan / "rtstruct.dcm"):
        assert get_error_code(lf.send, target, NODE) == "stale-export"
    lf.structures(base, out=plan, margin={"PTV": 5}, overwrite=True)
    lf.send(plan, NODE)
    assert sent_files == [plan / "rtstruct.dcm"] * 2


def test_structures_stay_current_after_acceptance_and_move(base, tmp_path, sent_files):
    lf.structures(base, out=tmp_path / "plan")
    replace(lf.load(base), review="accepted").save(base, overwrite=True)
    (tmp_path / "outbox").mkdir()
    moved = shutil.move(tmp_path / "plan", tmp_path / "outbox")
    lf.send(moved, NODE)
    assert len(sent_files) == 1
    change_lesion(base, settings={"percent": 20})
    assert get_error_code(lf.send, moved, NODE) == "stale-export"


def test_tab_cannot_send_structures_that_another_tab_made(base, sent_files):
    planner, result = Planner(to=NODE), lf.load(base)
    first, second = (planner.create_structures(result, base, [1], [("PTV", size)]) for size in ("5", "15"))
    assert get_error_code(planner.send_structures, result, first.id) == "structures-outdated"
    assert not sent_files
    planner.send_structures(result, second.id)
    assert sent_files


def test_viewer_edit_withdraws_acceptance_but_rename_and_undo_keep_it(base):
    editor = Editor(base)
    editor("reviewed", value=True)
    assert editor("rename", lesion="tumour", value="GTV").review == "accepted"
    assert editor("setting", lesion="GTV", name="percent", value=20).review is None
    editor.save()
    assert json.loads((base / "result.json").read_bytes())["totals"]["reviewed"] is False
    assert "accepted" not in (base / "report.html").read_text("utf-8")
    assert editor("undo").review == "accepted"


def test_moving_liver_sphere_repeats_search_under_percist_rule(tmp_path):
    scan = lf.read(phantoms.write_dicom(phantoms.simulate_lung_pet_ct().scan, tmp_path / "scan"))
    lf.find(scan, rule="percist", liver=LIVER_POINT).save(tmp_path / "found")
    editor = Editor(tmp_path / "found")
    before = editor.result
    editor("rename", lesion=before.lesions[0].name, value="primary")
    point = (LIVER_POINT[0] + 8, LIVER_POINT[1] - 10, LIVER_POINT[2] + 6)
    after, expected = (
        editor("reference", name="liver", point=point),
        lf.find(scan, rule="percist", liver=point),
    )
    assert after.search == expected.search != before.search
    assert after.totals() == expected.totals()
    assert (after.lesions[0].name, after.lesions[0].tracking_id) == ("primary", before.lesions[0].tracking_id)


def test_rejected_baseline_withholds_response_of_later_visit(cohort):
    assert read_totals(cohort)["after"]["percist"] == "partial metabolic response"
    lf.set_review(cohort, "before", "rejected")
    assert not (cohort / "totals.csv").exists() and not (cohort / "p-course/course.csv").exists()
    lf.update_tables(cohort)
    visit = read_totals(cohort)["after"]
    assert not visit["percist"] and "rejected" in visit["percist_note"]
    assert not any(row.get("volume_change_percent") for row in read_rows(cohort / "courses.csv"))
    lf.set_review(cohort, "before", None)
    lf.update_tables(cohort)
    assert read_totals(cohort)["after"]["percist"] == "partial metabolic response"


def test_follow_and_rename_update_cohort_tables(cohort):
    run_cli("follow", cohort / "p-course", "--new-lesions", "yes")
    assert read_totals(cohort)["after"]["percist"] == "progressive metabolic disease"
    change_lesion(cohort / "before", name="GTV")
    assert not (cohort / "totals.csv").exists()
    lf.update_tables(cohort)
    assert {row["lesion"] for row in read_rows(cohort / "courses.csv")} == {"GTV"}


def test_follow_rejects_coefficient_of_corrected_results(scans, base, tmp_path):
    retest = segment_tumour(scans / "retest").save(tmp_path / "retest")
    lf.repeatability(base, retest, out=tmp_path / "study")
    change_lesion(retest, settings={"percent": 20})
    assert (
        get_error_code(lf.follow, base, scans / "after", repeatability=tmp_path / "study") == "stale-export"
    )


def test_result_without_manifest_opens_and_refreshes(base):
    digest = lf.load(base).lesions[0].digest
    (base / "lesionfield-manifest.json").unlink()
    assert lf.refresh(base).lesions[0].digest == digest
    assert (base / "lesionfield-manifest.json").exists() and not list(base.glob("kept-*"))
