"""A course records only real changes, and its screen, directories and table are consistent."""

import csv
import math
from dataclasses import replace

import nibabel
import numpy as np
import pytest

import lesionfield as lf
from lesionfield import phantoms
from lesionfield.errors import Refusal
from lesionfield.longitudinal.identity import find_site
from lesionfield.model.flags import Flag
from lesionfield.model.quantities import QUANTITIES
from lesionfield.phantoms.anatomy import LIVER_POINT
from lesionfield.viewer import serialisers
from lesionfield.viewer.course_table import serialise_course
from lesionfield.viewer.edits import get_lesion
from lesionfield.viewer.matching import AmbiguousLesion
from tests.support.intent import assert_intended_change, make_random_correction
from tests.support.viewer import Editor, Server, read_lesion_records, read_mask

FIRST, SECOND = "lesion 1", "lesion 2"


def read_table(course):
    """The rows of `course.csv`, by visit and lesion."""
    with (course / "course.csv").open(encoding="utf-8-sig") as file:
        return {(row["visit"], row["lesion"]): row for row in csv.DictReader(file)}


def read_statuses(course, name):
    return [
        row["status"]
        for (visit, lesion), row in read_table(course).items()
        if lesion == name and visit != "baseline"
    ]


def assert_consistent(saved, course):
    """Assert that the lesions in `saved` match each directory's record and mask, and the course table."""
    rows, displayed = read_table(course), set()
    for index, (findings, directory) in enumerate(
        zip(saved["snapshot"]["findings"], saved["directories"], strict=True)
    ):
        visit, labels = f"visit-{index}" if index else "baseline", read_mask(directory)
        voxel_ml = np.prod(nibabel.load(f"{directory}/mask.nii.gz").header.get_zooms()) / 1000
        for lesion, record in zip(findings["lesions"], read_lesion_records(directory), strict=True):
            assert lesion["name"] == record["name"]
            if not lesion["numbers"]:
                assert not record["measurements"].get("volume_ml")
                continue
            displayed.add((visit, lesion["name"]))
            row, volume_ml = rows[visit, lesion["name"]], record["measurements"]["volume_ml"]
            assert lesion["numbers"][0]["value"] == QUANTITIES["volume_ml"].number(volume_ml)
            assert float(row["volume_ml"]) == pytest.approx(volume_ml, abs=0.01)
            assert (labels == record["label"]).sum() * voxel_ml == pytest.approx(volume_ml, rel=1e-4)
            assert row["status"] not in ("removed", "not found")
            [followed] = (entry for entry in saved["course"]["lesions"] if entry["name"] == lesion["name"])
            change = followed["visits"][index]["numbers"][0]["change"].replace("−", "-").partition("%")[0]
            assert float(change or 0) == pytest.approx(float(row.get("volume_change_percent") or 0), abs=0.56)
    assert displayed == {key for key, row in rows.items() if row["volume_ml"]}


@pytest.fixture
def satellite(liver_visits):
    return liver_visits[0].truths[1].click


def test_undo_restores_course_table(liver_course, satellite):
    edit = Editor(liver_course / "visit-1").select_visit(0)
    edit("new", point=satellite)
    edit.save()
    before = (liver_course / "course.csv").read_bytes()
    assert read_statuses(liver_course, SECOND) == ["found", "not found"]
    for index, kind, fields in (
        (1, "delete", {"lesion": SECOND}),
        (2, "new", {"point": satellite, "identity": SECOND}),
        (0, "delete", {"lesion": SECOND}),
    ):
        edit.select_visit(index)(kind, **fields)
        assert_consistent(edit.save(), liver_course)
        edit("undo")
        edit.save()
        assert (liver_course / "course.csv").read_bytes() == before


def get_names(result):
    return [lesion.name for lesion in result.lesions]


@pytest.fixture
def satellite_course(liver_course, satellite):
    """An editor of a course that tracks only the satellite, which is gone at the last visit."""
    edit = Editor(liver_course).select_visit(0)
    edit("new", point=satellite)
    edit("delete", lesion=FIRST)
    edit.save()
    return edit.select_visit(2)


def test_selection_never_names_distant_click(satellite_course, liver_course, liver_visits):
    edit, click = satellite_course, liver_visits[2].click
    with pytest.raises(AmbiguousLesion) as raised:
        edit("new", point=click, selected=SECOND)
    [candidate] = raised.value.candidates
    assert candidate.name == SECOND and candidate.distance_mm > 50 and not edit.result.lesions
    for fields in ({}, {"selected": SECOND, "identity": ""}):
        assert get_names(edit("new", point=click, **fields)) == ["lesion 3"]
        edit("undo")
    assert get_names(edit("new", point=click, selected=SECOND, identity=SECOND)) == [SECOND]

    edit("identify", lesion=SECOND, value="")
    assert_consistent(edit.save(), liver_course)
    assert read_statuses(liver_course, SECOND) == ["found", "not found"]
    assert read_statuses(liver_course, edit.selected) == ["new"]


@pytest.mark.parametrize("index", [0, 1])
def test_click_at_site_mends_missing_lesion(liver_course, liver_visits, index):
    edit, click = Editor(liver_course).select_visit(1), liver_visits[index].click
    [tracked] = edit("tightness", value=0.5).lesions
    edit.select_visit(index)("delete")
    edit.save()
    edit.select_visit(1 - index)("rename", value="target")
    edit.select_visit(index)
    site = find_site(edit.session.state.course, index, "target", edit.session.store.aligner)
    assert math.dist(site, click) < 10
    [mended] = edit("new", point=click, selected=None).lesions
    assert (mended.name, mended.tracking_id, mended.number) == ("target", tracked.tracking_id, 1)
    assert_consistent(edit.save(), liver_course)
    assert "new" not in read_statuses(liver_course, "target")


def test_click_after_empty_click_mends_missing_lesion(liver_course, liver_visits):
    edit, click = Editor(liver_course), liver_visits[2].click
    edit("delete")
    [empty] = edit("new", point=np.add(click, (0, 28, 0)), selected=FIRST).lesions
    assert not empty.found
    [mended] = edit("new", point=click, selected=edit.selected).lesions
    assert mended.found and mended.name == FIRST


def test_dragging_click_to_other_lesion_asks(liver_course, satellite):
    edit = Editor(liver_course).select_visit(1)
    drag = {"from": edit.result.lesions[0].request.prompt.click, "to": satellite}
    with pytest.raises(AmbiguousLesion):
        edit("point", **drag)
    edit("point", **drag, identity="")
    assert_consistent(edit.save(), liver_course)
    assert read_statuses(liver_course, FIRST) == ["removed", "found"]
    assert read_statuses(liver_course, SECOND) == ["new", "not found"]


def test_identify_joins_split_lesion_with_its_later_corrections(liver_course):
    edit = Editor(liver_course).select_visit(1)
    edit("identify", value="")
    edit.select_visit(2)("delete")
    edit.save()
    [corrected] = edit("tightness", lesion=SECOND, value=1).lesions
    edit.save()
    edit.select_visit(1)("identify", lesion=SECOND, value=FIRST)
    assert_consistent(edit.save(), liver_course)
    course = lf.load_course(liver_course)
    assert course.names == (FIRST,) and course.visits[2].lesion(FIRST).digest == corrected.digest
    assert len({visit.lesion(FIRST).tracking_id for visit in course.visits}) == 1


def test_page_opens_missing_lesion_at_site_and_asks(page, satellite_course, liver_course, liver_visits):
    tab, site = page.tab, satellite_course.session.state.course.visits[2].tracks[SECOND].site
    with Server(liver_course) as server:
        page.open(server).wait_until_drawn()
        frame = server.fetch_json("screen")["scans"][2]["frame"]
        index = round(np.dot(frame["axes"][2], np.subtract(site, frame["origin"])) / frame["spacing_mm"][2])
        page.get_pane("Sagittal", 1).locator(f"h2 span:text-matches('^{index + 1} /')").wait_for(
            state="attached"
        )
        page.click_at(liver_visits[2].click, column=1)
        page.submit_edit(page.get_button("It is a new lesion").click)
        assert read_statuses(liver_course, "lesion 3") == ["new"]
        page.submit_edit(tab.get_by_label("This outline is").last.select_option, SECOND)
        assert read_statuses(liver_course, SECOND) == ["found", "corrected"]


def test_visit_history_survives_edit_and_rename_in_other_visit(liver_course, satellite):
    edit = Editor(liver_course).select_visit(1)
    tracked_ml = edit.result.lesions[0].measurements.volume_ml
    edit("tightness", value=1)
    edit.select_visit(0)("new", point=satellite)
    edit("rename", value="target")
    assert_consistent(edit.save(), liver_course)
    assert read_statuses(liver_course, "target") == ["corrected", "found"]

    assert edit.select_visit(1)("undo").lesions[0].measurements.volume_ml == tracked_ml
    assert_consistent(edit.save(), liver_course)
    assert read_statuses(liver_course, "target") == ["found", "found"]
    assert read_statuses(liver_course, SECOND) == ["found", "not found"]
    edit.select_visit(0)("undo")
    assert_consistent(edit.save(), liver_course)
    assert read_statuses(liver_course, FIRST) == ["found", "found"]


def test_later_visits_are_tracked_from_corrected_lesion(liver_course):
    edit = Editor(liver_course).select_visit(1)
    [corrected] = edit("tightness", value=-1).lesions
    assert_consistent(edit.save(), liver_course)
    assert corrected.digest in lf.load_course(liver_course).visits[2].tracks[FIRST].source.split()


def test_externally_edited_mask_is_imported_on_open(liver_course):
    path = liver_course.parent / "baseline/mask.nii.gz"
    image, labels = nibabel.load(path), read_mask(path.parent)
    labels[: int(np.median(np.nonzero(labels)[0]))] = 0
    nibabel.save(nibabel.Nifti1Image(labels, image.affine, image.header), path)
    assert_consistent(Editor(liver_course).save(), liver_course)
    assert np.array_equal(read_mask(path.parent), labels)


def test_edits_target_same_visit_after_follow_inserts_one(liver_course, tmp_path):
    edit = Editor(liver_course).select_visit(1)
    unsaved = edit("tightness", value=1).lesions[0]
    between = phantoms.write_dicom(
        phantoms.simulate_liver_dwi(4, size="small", day=4).scan, tmp_path / "day-4"
    )
    lf.update_course(liver_course, between)
    with pytest.raises(Refusal, match="Another program"):
        edit("delete")
    assert_consistent(edit.save(), liver_course)
    assert sorted(path.name for path in liver_course.glob("visit-*")) == ["visit-1", "visit-2", "visit-3"]
    assert read_statuses(liver_course, FIRST) == ["found", "corrected", "found"]
    assert (
        read_lesion_records(liver_course / "visit-2")[0]["measurements"]["volume_ml"]
        == unsaved.measurements.volume_ml
    )


def assert_sites_unchanged(course, liver_visits, sites):
    """Assert that each lesion is on the tumour that `sites` has for its ID, and record the new IDs there."""
    for visit, phantom in zip(course.visits, liver_visits, strict=True):
        for lesion in visit.result.found:
            site = int(np.argmin([math.dist(lesion.centre_mm, truth.click) for truth in phantom.truths]))
            assert sites.setdefault(lesion.tracking_id, site) == site


def test_random_edits_keep_screen_directories_and_table_consistent(liver_course, liver_visits):
    rng, edit = np.random.default_rng(0), Editor(liver_course)
    deleted, kinds, sites = set(), set(), {}
    for step in range(40):
        edit.select_visit(int(rng.integers(3)))
        lesions, truths = edit.result.lesions, liver_visits[edit.index].truths
        point = np.add(truths[rng.integers(len(truths))].click, rng.uniform(-3, 3, 3))
        edits = [("undo", {}), ("undo", {}), ("redo", {})]
        edits += [
            ("new", {"point": point, "selected": name}) for name in (None, *edit.session.state.course.names)
        ]
        if lesions:
            name = lesions[rng.integers(len(lesions))].name
            edits += [
                ("delete", {"lesion": name}),
                ("tightness", {"lesion": name, "value": rng.uniform(-1, 1)}),
                (
                    "point",
                    {"lesion": name, "from": get_lesion(edit.result, name).request.prompt.click, "to": point},
                ),
                ("rename", {"lesion": name, "value": f"name {step}"}),
                *(make_random_correction(rng, lesion) for lesion in lesions for _ in range(2)),
            ]
        kind, fields = edits[rng.integers(len(edits))]
        before = edit.session.state
        try:
            edit(kind, **fields)
        except Refusal:
            assert edit.session.state is before
            continue
        assert_intended_change(before.get_result(edit.index), edit.result, kind, fields)
        assert_sites_unchanged(edit.session.state.course, liver_visits, sites)
        kinds.add(kind)
        deleted |= {edit.index} if kind in ("delete", "undo", "redo") else set()
        if rng.random() < 0.5:  # otherwise the next edit comes before this one is followed and saved
            assert_consistent(saved := edit.save(), liver_course)
            removed = {
                visit for (visit, _), row in read_table(liver_course).items() if row["status"] == "removed"
            }
            assert removed <= {f"visit-{index}" for index in deleted}
            if rng.random() < 0.2:
                edit, before = Editor(liver_course), (liver_course / "course.csv").read_bytes()
                assert edit.save()["course"] == saved["course"]
                assert (liver_course / "course.csv").read_bytes() == before
    assert_consistent(edit.save(), liver_course)
    assert len(kinds) > 5


def test_random_page_actions_keep_page_consistent_with_disk(page, liver_course, liver_visits):
    tab, rng, edits = page.tab, np.random.default_rng(3), 0
    with Server(liver_course) as server:
        page.open(server).wait_until_drawn()
        for _ in range(14):
            column = int(rng.integers(2))
            tab.locator(".visit > header").nth(column).click(position={"x": 200, "y": 10})
            truths, action = liver_visits[2 * column].truths, rng.integers(6)
            if action == 0:
                tab.reload()
                page.wait_until_drawn()
                column = 1
            elif action == 1 and tab.locator("article.lesion").count():
                page.submit_edit(page.get_button("Delete").click)
            elif action == 2 and tab.locator("article.lesion").count():
                page.submit_edit(tab.get_by_label("Tightness").fill, f"{rng.integers(1, 20) / 20:g}")
            elif action == 3 and page.get_button("Undo").is_enabled():
                page.submit_edit(page.get_button("Undo").click)
            else:
                page.click_at(truths[rng.integers(len(truths))].click, column=column)
                page.wait_until_saved()
                if page.get_button("It is a new lesion").count():
                    page.submit_edit(page.get_button("It is a new lesion").click)
            page.wait_until_saved()
            assert_consistent(saved := server.fetch_json("scans/0/saved"), liver_course)
            edits = saved["snapshot"]["revision"]
            lesions = [
                record
                for record in read_lesion_records(saved["directories"][2 * column])
                if record["measurements"]
            ]
            for lesion in lesions:
                volume = QUANTITIES["volume_ml"].number(lesion["measurements"]["volume_ml"])
                tab.locator(f".lesion:has-text('{volume} mL')").first.wait_for()
            assert tab.locator(".lesion:has-text(' mL')").count() == len(lesions)
    assert edits > 6


def test_tracked_lesion_warnings_are_serialised(liver_course):
    edit = Editor(liver_course).select_visit(1)
    edit("box", box=np.add(edit.result.lesions[0].request.prompt.click, [(-6, -30, -30), (30, 30, 30)]))
    edit.save()
    course = edit.session.state.course
    track = replace(course.visits[2].tracks[FIRST], note="It has faded.")
    course = replace(course, visits=(*course.visits[:2], replace(course.visits[2], tracks={FIRST: track})))
    _, cut, faded = serialise_course(course)["lesions"][0]["visits"]
    assert Flag.BOX_EDGE() in cut["warnings"] and "It has faded." in faded["warnings"]


def test_page_tracks_lesion_added_before_edit_in_other_visit(page, liver_course, satellite):
    tab = page.tab
    with Server(liver_course / "visit-1") as server:
        page.open(server).wait_until_drawn()
        assert tab.locator(".sidebar h1").inner_text() == "Visit 1, day 11"
        page.click_at(satellite)
        tab.locator(f"article.lesion[aria-label='{SECOND}']").wait_for()
        tab.locator(".visit > header").nth(1).click(position={"x": 200, "y": 10})
        tab.locator(f"button.lesion:has-text('{FIRST}')").click()
        page.submit_edit(tab.get_by_label("Tightness").fill, "1")
        assert read_statuses(liver_course, SECOND) == ["found", "not found"]
        assert read_statuses(liver_course, FIRST) == ["corrected", "found"]
        assert_consistent(server.fetch_json("scans/0/saved"), liver_course)

        colour = tab.locator(f".entry:has-text('{SECOND}') .badge").get_attribute("style")
        page.submit_edit(page.get_button("Delete").click)
        assert tab.locator(f".entry:has-text('{SECOND}') .badge").get_attribute("style") == colour
        page.submit_edit(tab.keyboard.press, "Control+z")
        tab.get_by_label("Visit").first.select_option("2")
        assert tab.locator(".course h3").text_content() == f"{FIRST}: change since Baseline"
        assert tab.locator(".course tr").first.inner_text().split("\t")[1:] == [
            "Baseline",
            "Visit 1",
            "Visit 2",
        ]
        displayed = [
            float(text[:-1].replace("−", "-"))
            for text in tab.locator(".course tr:nth-child(2) .change").all_inner_texts()[1:]
        ]
        assert displayed == pytest.approx(
            [float(read_table(liver_course)[f"visit-{n}", FIRST]["volume_change_percent"]) for n in (1, 2)],
            abs=0.56,
        )
        assert page.download("Course table").read_bytes() == (liver_course / "course.csv").read_bytes()
        assert page.download("Course report").read_bytes() == (liver_course / "report.html").read_bytes()

        lf.segment(lf.read(liver_course.parent / "scan-0"), satellite, name=SECOND).save(
            liver_course.parent / "baseline", overwrite=True
        )
        tab.get_by_role("alert").get_by_text("Another program").wait_for()
        page.wait_until_saved()
        assert_consistent(server.fetch_json("scans/3/saved"), liver_course)


def test_visits_with_different_b_values_have_separate_captions(liver_course, tmp_path):
    other = phantoms.simulate_liver_dwi(4, size="small", day=4, b_values=(0, 400, 1000))
    lf.update_course(liver_course, phantoms.write_dicom(other.scan, tmp_path / "day-4"))
    edit = Editor(liver_course)
    scans, cells = (
        serialisers.serialise_screen(edit.workspace)["scans"],
        edit.save()["course"]["lesions"][0]["visits"],
    )
    before, after = ({number["label"]: number for number in cell["numbers"]} for cell in cells[:2])
    assert not after["ADC, b = 0, 400, 1000"]["change"] and "ADC, b = 0, 150, 400, 800" in before
    old, new = before["ADC, b = 0, 400"], after["ADC, b = 0, 400"]
    percent = float(new["change"][:-1].replace("−", "-"))
    assert percent == pytest.approx(100 * (float(new["value"]) / float(old["value"]) - 1), abs=1.5)
    assert [scan["layers"][-1]["caption"] for scan in scans[:2]] == [
        "ADC from b = 0, 150, 400, 800",
        "ADC from b = 0, 400, 1000",
    ]
    assert [scan["primary"] for scan in scans[:2]] == ["b800", "b1000"]


def test_percist_questions_can_be_answered_on_page(page, tmp_path):
    first = phantoms.simulate_lung_pet_ct()
    later = phantoms.simulate_lung_pet_ct(
        1, tumours=[phantoms.LUNG_TUMOUR.treated(diameter=0.75, suv=0.5), phantoms.LUNG_NODULE], day=56
    )
    scans = [
        phantoms.write_dicom(phantom.scan, tmp_path / str(n)) / "pet"
        for n, phantom in enumerate((first, later))
    ]
    course, tab = tmp_path / "course", page.tab
    lf.follow(lf.segment(lf.read(scans[0]), first.click), scans[1], out=course)
    with Server(course) as server:
        page.open(server).wait_until_drawn()
        for column in (0, 1):
            tab.locator(".visit > header").nth(column).click(position={"x": 200, "y": 10})
        assert 0 < tab.get_by_label("New lesions").bounding_box()["y"] < 400
        for column in (0, 1):
            pixel = page.go_to(LIVER_POINT, column=column)
            page.get_button("Place the liver sphere").click()
            page.submit_edit(tab.mouse.click, *pixel)
        assert tab.locator(".percist strong").inner_text() == "No verdict"
        tab.get_by_text("New uptake, SUVmax").click()
        page.submit_edit(page.get_button("It is normal").click)
        assert not page.get_button("It is normal").count()
        page.submit_edit(tab.get_by_label("New lesions").select_option, "No")
        assert tab.locator(".percist strong").inner_text() == "Partial metabolic response"
        page.submit_edit(tab.get_by_label("New lesions").select_option, "Yes")
        assert tab.locator(".percist strong").inner_text() == "Progressive metabolic disease"
    assert lf.load_course(course).visits[1].liver == pytest.approx(LIVER_POINT, abs=4)
    assert read_table(course)["visit-1", FIRST]["percist"] == "progressive metabolic disease"
