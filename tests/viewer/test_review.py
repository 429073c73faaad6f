"""Reviewing the candidates of `find`, and the cases of a cohort."""

import csv
import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest

import lesionfield as lf
from lesionfield import phantoms
from lesionfield.model.flags import Flag
from lesionfield.model.lesion import Review
from lesionfield.phantoms.anatomy import LIVER_POINT
from lesionfield.viewer import serialisers
from tests.support.viewer import MIN_VIEWING_MS, Editor, Server, read_lesion_records


def read_rows(path):
    with path.open(encoding="utf-8-sig") as file:
        return {row["case"]: row for row in csv.DictReader(file)}


def read_record(directory):
    return json.loads((directory / "result.json").read_text("utf-8"))


@pytest.fixture(scope="module")
def _cohort(lung, lung_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("cohort")
    shutil.copytree(lung_directory, directory / "scan")
    click = " ".join(map(str, lung.click))
    clipping_box = " ".join(map(str, np.add(lung.click, [(-8, -30, -30), (30, 30, 30)]).ravel()))
    lines = [
        "case,input,at,box",
        f"plain,scan,{click},",
        f"lost,absent,{click},",
        f"cut,scan,{click},{clipping_box}",
    ]
    (directory / "cases.csv").write_text("\n".join(lines))
    lf.batch(directory / "cases.csv", directory / "out")
    return directory


@pytest.fixture
def cohort(_cohort, tmp_path):
    return shutil.copytree(_cohort, tmp_path / "project") / "out"


def test_worklist_review_by_keyboard_resumes_after_restart(page, cohort):
    tab = page.tab
    menu = tab.get_by_label("Case", exact=True)
    with Server(cohort) as server:
        page.open(server).wait_until_drawn()
        assert menu.locator("option").all_inner_texts() == ["cut · flagged", "plain", "lost · failed"]
        page.submit_edit(page.get_button("Delete Box").click)
        assert float(read_rows(cohort / "results.csv")["cut"]["volume_ml"]) == pytest.approx(
            page.read_number("Volume"), abs=0.06
        )
        page.get_button("Accept").dblclick(delay=400)
        tab.get_by_text("Case 2 of 3 · 1 reviewed").wait_for()
        page.wait_until_saved()
    assert [row["review"] for row in read_rows(cohort / "totals.csv").values()] == ["", "", "accepted"]

    with Server(cohort) as server:
        page.open(server).wait_until_drawn()
        assert menu.input_value() == "plain"
        tab.wait_for_timeout(MIN_VIEWING_MS)
        tab.keyboard.press("r")
        tab.keyboard.press("r")
        tab.get_by_text("lost cannot be shown").wait_for()
        assert "absent does not exist" in tab.locator(".choice > p").inner_text()
        tab.wait_for_timeout(MIN_VIEWING_MS)
        tab.keyboard.press("r")
        tab.get_by_text("all reviewed, 2 rejected").wait_for()
        tab.keyboard.press(",")
        page.wait_until_saved()
        assert menu.input_value() == "cut"  # which has lost its flag, and its place at the top
        assert page.get_button("Accept").get_attribute("aria-pressed") == "true"
    assert [row["review"] for row in read_rows(cohort / "results.csv").values()] == [
        "rejected",
        "rejected",
        "accepted",
    ]


def test_edit_is_saved_to_its_case_when_next_opens_immediately(cohort):
    edit = Editor(cohort)
    before, left = read_lesion_records(cohort / "plain"), edit.workspace.screen.first_id
    tight = edit("tightness", value=1).lesions[0].measurements.volume_ml
    edit.workspace.open_case("plain")
    with pytest.raises(lf.Refusal, match="no longer open"), edit.workspace.use_scan(left):
        pass
    edit.workspace.close()
    assert float(read_rows(cohort / "totals.csv")["cut"]["volume_ml"]) == pytest.approx(tight, abs=0.01)
    assert read_lesion_records(cohort / "plain") == before
    assert serialisers.serialise_worklist(Editor(cohort / "plain").workspace)["current"] == 1


def test_undo_survives_leaving_case_and_taking_back_verdict(cohort):
    edit = Editor(cohort)
    volumes = [edit.result.lesions[0].measurements.volume_ml]
    volumes += [edit("tightness", value=value).lesions[0].measurements.volume_ml for value in (0.5, 1)]
    edit.workspace.review_case("cut", Review.ACCEPTED)
    assert not edit.get_findings()["can_undo"]
    edit.workspace.open_case("cut")
    edit.workspace.review_case("cut", None)
    undone = [edit(kind).lesions[0].measurements.volume_ml for kind in ("undo", "undo", "redo")]
    assert undone == [volumes[1], volumes[0], volumes[1]]
    edit.workspace.close()
    assert read_lesion_records(cohort / "cut")[0]["measurements"]["volume_ml"] == volumes[1]


def test_candidates_toggle_on_projection_and_sphere_can_be_dragged(page, tmp_path):
    lung, tab = phantoms.simulate_lung_pet_ct(tumours=(phantoms.LUNG_TUMOUR, phantoms.LUNG_NODULE)), page.tab
    output_directory = lf.find(lf.read(phantoms.write_dicom(lung.scan, tmp_path / "scan")), min_ml=0.5).save(
        tmp_path / "out"
    )
    first = read_record(output_directory)

    def read_total():
        displayed = float(tab.locator(".totals dt:text-is('Volume') + dd").inner_text().split()[0])
        assert displayed == pytest.approx(read_record(output_directory)["totals"]["volume_ml"], abs=0.051)
        return read_record(output_directory)["totals"]["volume_ml"]

    with Server(output_directory) as server:
        page.open(server).wait_until_drawn()
        numbers = page.get_pane("MIP").locator("[role=button] text").all_text_contents()
        assert numbers == [
            str(n + 1) for n in range(len(first["lesions"]) + len(first.get("normal_uptake", ())))
        ]
        initial_total, left = read_total(), page.get_pane("MIP").locator(".ring").first.get_attribute("cx")
        tab.keyboard.press("t")
        page.get_pane("MIP").locator(f".candidate:nth-of-type(1) .ring:not([cx='{left}'])").wait_for(
            state="attached"
        )
        tab.keyboard.press("t")
        page.submit_edit(page.get_button("Set aside number 1").dblclick)
        assert read_total() == pytest.approx(initial_total - first["lesions"][0]["measurements"]["volume_ml"])
        page.submit_edit(page.get_button("Bring back number 1").click)
        assert read_total() == initial_total

        start = np.array(first["liver"]["centre_mm"])
        target = (*LIVER_POINT[:2], start[2])
        page.submit_edit(page.drag, page.go_to(start), page.go_to(target))
        page.submit_edit(tab.get_by_label("Reviewed").click)
        assert (
            f"{read_record(output_directory)['liver']['suv_mean']:.2f}"
            in tab.locator(".references").inner_text()
        )
    assert read_record(output_directory)["liver"]["centre_mm"] == pytest.approx(target, abs=2)
    assert read_record(output_directory)["totals"]["reviewed"] and not first["totals"]["reviewed"]


def test_lesion_below_min_volume_is_added_with_search_rule(lung, lung_directory, tmp_path):
    unfiltered = lf.find(scan := lf.read(lung_directory), min_ml=0.1)
    small = min(
        unfiltered.lesions,
        key=lambda lesion: np.linalg.norm(np.subtract(lesion.centre_mm, lung.truths[1].click)),
    )
    edit = Editor(lf.find(scan, min_ml=small.measurements.volume_ml + 0.1).save(tmp_path / "out"))
    assert edit("new", point=small.request.prompt.click).lesions[-1].digest == small.digest


@pytest.fixture(scope="module")
def _candidates(tmp_path_factory):
    """The output of `find` on a PET whose CT ends in the tumour's slice, and the tumour's position."""
    phantom, directory = phantoms.simulate_lung_pet_ct(), tmp_path_factory.mktemp("candidates")
    ct = phantom.scan.ct
    short_ct = ct.crop((slice(0, ct.grid.nearest(phantom.click)[0]), *ct.grid.whole[1:]))
    scan = lf.read(phantoms.write_dicom(replace(phantom.scan, ct=short_ct), directory / "scan"))
    return lf.find(scan).save(directory / "out"), phantom.click


@pytest.fixture
def candidates(_candidates, tmp_path):
    directory, click = _candidates
    return Editor(directory, tmp_path / "out"), click


def test_box_restores_excluded_candidate_without_twin_or_edge_flag(candidates):
    edit, click = candidates
    [tumour] = [lesion for lesion in edit.result.lesions if math.dist(lesion.centre_mm, click) < 20]
    before = [lesion.digest for lesion in edit.result.lesions]
    edit("set-aside", lesion=tumour.name)
    edit("new", point=click, box=np.add(click, [(-40, -40, 0), (40, 40, 0)]).tolist(), normal=(0, 0, 1))
    assert [lesion.digest for lesion in edit.result.lesions] == before and edit.selected == tumour.name
    assert tumour.name not in [uptake.name for uptake in edit.result.normal_uptake]
    assert not any(Flag.SCAN_EDGE.is_in(lesion.flags) for lesion in edit.result.lesions)


@pytest.mark.parametrize("name", ["liver", "blood_pool"])
def test_sphere_in_tumour_or_air_is_refused(candidates, name):
    edit, click = candidates
    before, air = edit.result, (-130, -125, LIVER_POINT[2])
    for point, cause in ((click, "overlaps a lesion"), (air, "almost no uptake")):
        with pytest.raises(lf.Refusal, match=cause):
            edit("reference", name=name, point=point)
        with pytest.raises(lf.Refusal) as error:
            lf.find(before.scan, rule="percist", liver=point)
        assert error.value.code == "implausible-reference"
    assert edit.result is before


def test_scan_without_lesions_has_report(lung_directory, tmp_path):
    session = Editor(lung_directory, tmp_path / "out").session
    assert b"</html>" in session.read_file(0, "report.html")
    assert (
        session.read_file(0, "mask.nii.gz") and not json.loads(session.read_file(0, "result.json"))["lesions"]
    )
