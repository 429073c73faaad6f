"""A lesion keeps its ID, number and colour on screen, in every file and at every visit."""

from dataclasses import replace

import numpy as np
import pydicom
import pytest

import lesionfield as lf
from lesionfield.model.palette import get_css_colour, get_label_colour
from tests.support.consistency import CLICK, change_lesion, segment_tumour
from tests.support.courses import edit_mask
from tests.support.viewer import Editor, read_lesion_records, read_mask


def make_request(name, offset_mm):
    click = (CLICK[0], CLICK[1], CLICK[2] + offset_mm)
    box = tuple(map(tuple, np.add(click, [[-6, -6, -4], [6, 6, 4]])))
    return lf.Request(name, lf.Prompt((click,), box=box), "threshold")


@pytest.fixture
def base(scans, tmp_path):
    requests = [
        make_request(f"lesion {number}", offset_mm) for number, offset_mm in enumerate((-11, 0, 11), 1)
    ]
    return lf.segment_many(lf.read(scans / "before"), requests).save(tmp_path / "base")


def test_numbers_and_colours_survive_deletion_and_rename(base):
    editor = Editor(base)
    ids = [lesion.tracking_id for lesion in editor.result.lesions]
    editor("delete", lesion="lesion 1")
    editor("rename", lesion="lesion 3", value="node")
    editor.save()
    editor.session.read_file(0, "rtstruct.dcm")

    screen = [(lesion["number"], lesion["colour"]) for lesion in editor.get_findings()["lesions"]]
    assert screen == [(2, get_css_colour(2)), (3, get_css_colour(3))]
    assert [(record["label"], record["id"]) for record in read_lesion_records(base)] == [
        (2, ids[1]),
        (3, ids[2]),
    ]
    assert np.unique(read_mask(base)).tolist() == [0, 2, 3]
    contours = pydicom.dcmread(base / "rtstruct.dcm").ROIContourSequence
    assert [(item.ReferencedROINumber, tuple(item.ROIDisplayColor)) for item in contours] == [
        (number, get_label_colour(number)) for number in (2, 3)
    ]
    report = (base / "report.html").read_text("utf-8")
    assert "3: node" in report and get_css_colour(3) in report and get_css_colour(1) not in report
    assert [row["label"] for row in lf.load(base).rows()] == [2, 3]


def test_external_renumbering_keeps_identities(base):
    before = [(lesion.tracking_id, lesion.number, lesion.digest) for lesion in lf.load(base).lesions]
    edit_mask(base, lambda labels: np.choose(labels, [0, 0, 1, 2]))
    assert [
        (lesion.tracking_id, lesion.number, lesion.digest) for lesion in lf.refresh(base).lesions
    ] == before[1:]


def test_result_gives_duplicates_their_own_identity(scans):
    (lesion,) = lf.segment_many(lf.read(scans / "before"), [make_request("first", -11)]).lesions
    copy = replace(lesion.request, name="second", prompt=make_request("", 11).prompt)
    first, second = lf.segment_many(lesion.scan, [lesion.request, copy]).lesions
    assert (first.tracking_id, first.number, second.number) == (lesion.tracking_id, 1, 2)
    assert second.tracking_id not in ("", first.tracking_id)


def test_course_follows_id_through_rename_and_correction(scans, tmp_path):
    base = segment_tumour(scans / "before").save(tmp_path / "base")
    lf.follow(base, scans / "after", out=tmp_path / "course")
    segment_tumour(scans / "after", percent=30).save(tmp_path / "course/visit-1", overwrite=True)
    lf.update_course(tmp_path / "course")
    change_lesion(base, name="GTV", settings={"percent": 50})

    baseline, visit = lf.update_course(tmp_path / "course").visits

    assert [(lesion.name, visit.status(lesion.name)) for lesion in visit.result.lesions] == [
        ("GTV", "corrected")
    ]
    assert read_lesion_records(visit.folder)[0]["id"] == read_lesion_records(baseline.folder)[0]["id"]
