"""An edit changes what its user points at, whatever edits came before it."""

import numpy as np
import pytest

import lesionfield as lf
from lesionfield.model import Inputs
from lesionfield.viewer.formatting import format_for_page
from lesionfield.viewer.workspace import Workspace
from tests.support.intent import AXIAL_NORMAL, assert_intended_change, make_random_correction
from tests.support.viewer import Editor, Server, read_lesion_records, read_mask


def get_volumes_ml(result):
    return [lesion.measurements.volume_ml for lesion in result.lesions]


def find_positions(lesion):
    return lesion.mask.grid.to_patient(np.argwhere(lesion.mask.array))


@pytest.mark.parametrize(("method", "seed"), [("auto", 0), ("guo2014", 1)])
def test_random_corrections_are_local_and_replay(lung_result, method, seed):
    rng, edit, kinds = np.random.default_rng(seed), Editor(lung_result), set()
    edit("method", value=method)
    for _ in range(16):
        before = edit.result
        kind, fields = make_random_correction(rng, before.lesions[0])
        assert_intended_change(before, edit(kind, **fields), kind, fields)
        kinds.add(kind)
    assert len(kinds) == 5
    assert get_volumes_ml(lf.replay(edit.save()["directories"][0])) == get_volumes_ml(edit.result)


def test_box_cuts_only_where_it_cuts_visible_outline(lung_result):
    edit = Editor(lung_result)
    positions = find_positions(edit.result.lesions[0])
    section = positions[positions[:, 2] == np.unique(positions[:, 2])[-2]]
    box = np.array([section.min(0) - (2, 2, 0), section.max(0) + np.array([-5, 2, 0])])
    remaining = find_positions(edit("new", point=box.mean(0), box=list(box), normal=AXIAL_NORMAL).lesions[0])
    assert remaining[:, 0].max() <= box[1, 0]
    assert remaining[:, 0].min() < box[0, 0]

    box = np.array(edit.result.lesions[0].request.prompt.box)
    box[box[:, 0].argmax(), 0] += 30
    restored = find_positions(edit("box", box=box, point=box.mean(0), normal=AXIAL_NORMAL).lesions[0])
    assert {*map(tuple, remaining.round(2))} < {*map(tuple, restored.round(2))}
    assert restored[:, 0].max() == pytest.approx(positions[:, 0].max(), abs=4)


def test_erase_stroke_acts_on_every_lesion_under_it(lung, lung_result):
    edit = Editor(lung_result)
    before = edit.result
    points = [np.add(truth.click, (0, 4, 0)) for truth in lung.truths]
    after = edit("stroke", points=points, radius_mm=3, erase=True, normal=(0, 1, 0))
    assert (np.array(get_volumes_ml(after)) < get_volumes_ml(before)).all()
    assert edit("undo") is before


def test_axial_box_is_widened_in_coronal_pane_and_delete_removes_point(page, lung, lung_result):
    tab, before = page.tab, read_mask(lung_result) == 1
    with Server(lung_result) as server:
        page.open(server).wait_until_drawn()
        page.submit_edit(page.drag, *map(page.go_to, np.add(lung.click, [(-35, -35, 0), (35, 35, 0)])))
        x, y = page.go_to(np.add(lung.click, (35, 0, 20)), axis=1)
        page.submit_edit(page.drag, (x, y), (x + 15, y + 4))
        first, second = read_lesion_records(lung_result)[0]["prompt"]["box"]
        assert first[2] == second[2] and second[0] > lung.click[0] + 40
        assert (read_mask(lung_result) == 1)[before].all()

        boxed, point = read_mask(lung_result), np.add(lung.click, (10, 0, 0))
        tab.keyboard.press("x")
        page.submit_edit(page.click_at, point)
        tab.keyboard.press("Escape")
        page.click_at(point)
        page.submit_edit(tab.keyboard.press, "Delete")
        assert np.array_equal(read_mask(lung_result), boxed)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "No liver at visit-1. Place it. No liver at visit-12. Place it.",
            "No liver at Visit 1. Place it. No liver at Visit 12.",
        ),
        ("Saved in out/visit-1, as 'visit-2'.", "Saved in out/visit-1, as 'visit-2'."),
    ],
)
def test_page_message_has_visit_titles_and_no_repeated_sentence(text, expected):
    assert format_for_page(text) == expected


def test_margin_error_omits_command_syntax(lung_result):
    with pytest.raises(lf.Refusal) as error:
        lf.structures(lung_result, out=lung_result / "structures", margin=["CTV="])
    assert error.value.code == "bad-margin" and "=" not in format_for_page(error.value)


def test_missed_click_has_no_dicom_export_and_report_has_no_setting_syntax(lung, lung_directory, tmp_path):
    edit = Editor(lung_directory, tmp_path / "out")
    assert not edit("new", point=lung.scan.grid.to_patient((lung.scan.grid.shape[0] // 2, 4, 4))).found
    with pytest.raises(lf.Refusal) as error:
        edit.session.read_file(0, "rtstruct.dcm")
    assert error.value.code == "no-lesion"
    edit("new", point=lung.click)
    report = edit.session.read_file(0, "report.html")
    assert b"opinions 2" in report and b"model=" not in report


def test_outlines_and_undo_return_after_choosing_again(tmp_path):
    workspace = Workspace(Inputs(), tmp_path / "out")
    workspace.choose_option("liver")
    session = workspace.screen.session
    state, _ = session.apply_edit(0, 0, {"kind": "new", "point": session.scans[0].display.start})
    workspace.go_back()
    workspace.choose_option(workspace.screen.choices[0].value)
    session = workspace.screen.session
    assert get_volumes_ml(session.state.get_result(0)) == get_volumes_ml(state.get_result(0))
    assert not session.apply_edit(0, 0, {"kind": "undo"})[0].get_result(0).lesions
    workspace.close()
    assert [path.name for path in tmp_path.iterdir()] == ["out"] and not read_lesion_records(tmp_path / "out")


@pytest.mark.parametrize(
    ("code", "kind", "fields"),
    [
        ("no-such-lesion", "delete", {"lesion": "absent"}),
        ("no-such-edit", "smooth", {}),
        ("no-such-point", "point", {"from": (0, 0, 0), "to": None}),
        ("nothing-there", "outside", {"point": (0, 90, 0)}),
        ("far-from-lesions", "inside", {"point": (0, -90, 0)}),
        ("same-name", "rename", {"value": "lesion 2"}),
    ],
)
def test_invalid_edit_is_rejected_with_its_code(lung_result, code, kind, fields):
    with pytest.raises(lf.Refusal) as error:
        Editor(lung_result)(kind, **fields)
    assert error.value.code == code
