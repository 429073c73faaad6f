"""Bad input to the result and course functions raises a `Refusal` with a documented code."""

import errno
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import lesionfield as lf
from lesionfield import phantoms
from lesionfield.phantoms import LUNG_TUMOUR as TUMOUR
from tests.support.courses import run_cli, snapshot_files


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A directory with a PET in `scan`, its result in `result`, and a `course` on a second PET."""
    directory = tmp_path_factory.mktemp("project")
    for day, name in enumerate(("scan", "later")):
        scan = replace(phantoms.simulate_lung_pet_ct(day, size="small", day=day).scan, ct=None)
        phantoms.write_dicom(scan, directory / name)
    lf.find(lf.read(directory / "scan")).save(directory / "result")
    lf.follow(directory / "result", directory / "later", out=directory / "course")
    return directory


def load_with_record(**changes):
    path = Path("result/result.json")
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))
    lf.load("result")


def segment_named(*names):
    request = lf.Request("", lf.Prompt((TUMOUR.centre,)), "isocontour")
    lf.segment_many(lf.read("scan"), [replace(request, name=name) for name in names])


def follow_beside_foreign_visit():
    shutil.copytree("result", "new/visit-1")
    lf.follow("result", "later", out="new")


CASES = {
    "bad-answer": lambda: lf.update_course("course", new_lesions="maybe"),
    "bad-name": lambda: segment_named("two\nlines"),
    "bad-tolerance": lambda: lf.compare("result", "result", tolerance_mm=-1),
    "cannot-write": lambda: lf.compare("result", "result", picture="result/result.json/figure.png"),
    "damaged-record": lambda: load_with_record(lesions=[{}]),
    "different-course": lambda: lf.follow("course/visit-1", "scan", out="course"),
    "foreign-visit": follow_beside_foreign_visit,
    "holds-course": lambda: lf.load("result").save("course"),
    "holds-result": lambda: lf.follow("result", "later", out="result"),
    "newer-format": lambda: load_with_record(format=99),
    "no-dwi": lambda: lf.convert("scan", out="nifti", motion_correct=True),
    "no-such-visit": lambda: lf.update_course("course", new_lesions={2: False}),
    "no-visits": lambda: lf.follow("result"),
    "not-a-course": lambda: lf.load_course("result"),
    "not-a-folder": lambda: lf.load("result").save("result/result.json"),
    "not-a-number": lambda: lf.update_course("course", weight_kg="heavy"),
    "not-a-result": lambda: lf.follow("scan", "later"),
    "other-modality": lambda: lf.follow(
        "result", phantoms.simulate_liver_dwi(size="small", b_values=(0, 800)).scan
    ),
    "reference-outside-pet": lambda: lf.update_course("course", liver={1: (0, 0, 9000)}),
    "same-name": lambda: segment_named("node", "node"),
    "scan-in-memory": lambda: load_with_record(inputs={"pet": {"in_memory": True}}),
    "scan-missing": lambda: load_with_record(inputs={"paths": ["/absent"]}),
    "too-many-rois": lambda: lf.compare("result", "result", roi=["a", "b", "c"]),
    "too-many-visits": lambda: lf.follow("result", ["later"] * 100),
    "unknown-organ": lambda: lf.update_course("course", organ="knee"),
    "unreadable-visit": lambda: lf.follow("result", "absent"),
    "values-per-visit": lambda: lf.update_course("course", new_lesions=[True, False]),
}


@pytest.mark.parametrize("code", CASES)
def test_bad_input_raises_error_code(project, tmp_path, monkeypatch, code):
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "copy"))
    with pytest.raises(lf.Refusal) as error:
        CASES[code]()
    assert error.value.code == code


@pytest.mark.parametrize("name", ["course.csv", "report.html", "course.json"])
def test_locked_file_is_named_and_leaves_course_readable(project, tmp_path, monkeypatch, name):
    """On Windows, a file that Excel has open can be neither renamed nor replaced."""
    course = shutil.copytree(project, tmp_path / "copy") / "course"
    rows, files, rename = lf.course_rows(lf.update_course(course)), snapshot_files(course), Path.replace

    def rename_unless_locked(source, target):
        if course / name in (source, target):
            raise PermissionError(errno.EACCES, "Permission denied")
        return rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", rename_unless_locked)
        patch.setattr(Path, "replace", rename_unless_locked)
        with pytest.raises(lf.Refusal, match=f"Cannot replace .*{name}"):
            lf.update_course(course, weight_kg=70)
        assert snapshot_files(course) == files
        assert lf.course_rows(lf.load_course(course)) == rows
    assert lf.course_rows(lf.update_course(course, weight_kg=70)) != rows


@pytest.mark.parametrize("visit", ["ambiguous", "empty"])
def test_unreadable_visit_advises_only_options_of_follow(project, tmp_path, visit):
    (tmp_path / "empty").mkdir()
    (tmp_path / "empty/notes.txt").write_text("no images")
    for name in ("scan", "later"):
        shutil.copytree(project / name, tmp_path / "ambiguous" / name)
    message = run_cli("follow", project / "result", tmp_path / visit, "-o", tmp_path / "course", status=2)
    assert "cannot be opened. " in message
    assert set(re.findall(r"--[a-z-]+", message)) <= set(
        re.findall(r"--[a-z-]+", run_cli("follow", "--help"))
    )
    assert "convert" in message or visit == "empty"
