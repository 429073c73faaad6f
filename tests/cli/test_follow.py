import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pydicom
import pytest

import lesionfield as lf
from lesionfield import phantoms
from lesionfield.outputs import course_update as follow_api
from lesionfield.phantoms import LIVER_METASTASIS as METASTASIS
from lesionfield.phantoms import LIVER_SATELLITE as SATELLITE
from tests.support.courses import (
    edit_mask,
    format_point,
    read_course_table,
    read_statuses,
    run_cli,
    snapshot_files,
    widen_label,
)

NAME = "=1+1 <b>"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A course of three liver visits, in which only the metastasis is outlined."""
    directory = tmp_path_factory.mktemp("course")
    for day, adc in ((0, 1), (4, 1.1), (11, 1.4)):
        tumours = [METASTASIS.treated(adc=adc), SATELLITE]
        scan = phantoms.simulate_liver_dwi(
            day, size="small", tumours=tumours, b_values=(150, 800), day=day
        ).scan
        phantoms.write_dicom(scan, directory / f"day-{day}")
    lf.segment(lf.read(directory / "day-0"), at=METASTASIS.centre, name=NAME).save(
        directory / "work" / "base"
    )
    run_cli(
        "follow",
        directory / "work/base",
        directory / "day-11",
        directory / "day-4",
        "-o",
        directory / "work/out",
    )
    return directory


@pytest.fixture
def course_directory(project, tmp_path):
    """A copy of the course, with its baseline beside it."""
    return shutil.copytree(project / "work", tmp_path / "work") / "out"


def test_course_has_sorted_visits_escaped_table_and_anonymous_report(project):
    out = project / "work/out"
    rows = [read_course_table(out)[NAME, visit] for visit in ("visit-1", "visit-2")]
    assert [(row["day"], row["exceeds_qiba"]) for row in rows] == [("4", "no"), ("11", "yes")]
    assert float(rows[1]["adc_change_percent"]) == pytest.approx(40, abs=8)
    assert rows[0]["lesion"] == "'" + NAME
    assert lf.load(out / "visit-2").lesions[0].measurements.volume_ml == float(rows[1]["volume_ml"])
    page = (out / "report.html").read_text("utf-8")
    assert page.count("<img") == 3
    assert not any(text in page for text in (NAME, "LIVER-PHANTOM", str(project), 'src="http'))
    assert "LIVER-PHANTOM" not in (out / "course.json").read_text("utf-8")


def test_saving_visit_deletes_stale_course_outputs(course_directory):
    visit = lf.load(course_directory / "visit-1")
    visit.save(course_directory / "visit-1")
    assert read_course_table(course_directory)[NAME, "visit-1"]["status"] == "found"
    tighter = lf.segment(visit.scan, METASTASIS.centre, name=NAME, tightness=0.8)
    tighter.save(course_directory / "visit-1", overwrite=True)
    assert not (course_directory / "course.csv").exists() and not (course_directory / "report.html").exists()
    lf.update_course(course_directory)
    assert (
        float(read_course_table(course_directory)[NAME, "visit-1"]["volume_ml"])
        == tighter.measurements.volume_ml
    )


def test_corrections_and_new_lesions_persist_across_updates(project, course_directory):
    (course_directory / "visit-2" / "notes.txt").write_text("mine")
    lesions = ["--lesion", NAME, "--at", format_point(METASTASIS.centre), "--tightness", 0.8]
    lesions += ["--lesion", "satellite", "--at", format_point(SATELLITE.centre)]
    run_cli("segment", project / "day-4", *lesions, "--overwrite", "-o", course_directory / "visit-1")
    expected = {
        (NAME, "visit-1"): "corrected",
        (NAME, "visit-2"): "found",
        ("satellite", "visit-1"): "new",
        ("satellite", "visit-2"): "found",
    }
    assert read_statuses(course_directory) == expected
    corrected = (course_directory / "visit-1" / "result.json").read_bytes()
    rerun = [
        "follow",
        course_directory.parent / "base",
        project / "day-4",
        project / "day-11",
        "-o",
        course_directory,
    ]
    for command in (["follow", course_directory], rerun, [*rerun, "--overwrite"]):
        run_cli(*command)
        assert read_statuses(course_directory) == expected
        assert (course_directory / "visit-1" / "result.json").read_bytes() == corrected
    assert (course_directory / "visit-2" / "notes.txt").read_text() == "mine"


def test_removed_lesion_stays_removed_until_overwrite(course_directory):
    replace(lf.load(course_directory / "visit-1"), lesions=()).save(
        course_directory / "visit-1", overwrite=True
    )
    for _ in range(2):
        assert lf.update_course(course_directory).visits[1].tracks[NAME].status == "removed"
    run_cli("follow", course_directory, "--overwrite")
    assert read_statuses(course_directory)[NAME, "visit-1"] == "found"


def test_changed_baseline_is_retracked(project, course_directory):
    lf.segment(lf.read(project / "day-0"), at=SATELLITE.centre, name="other").save(
        course_directory.parent / "base", overwrite=True
    )
    run_cli("follow", course_directory)
    assert read_statuses(course_directory) == {("other", "visit-1"): "found", ("other", "visit-2"): "found"}
    assert [lesion.name for lesion in lf.load(course_directory / "visit-1").lesions] == ["other"]


def test_visits_are_dropped_only_with_overwrite_and_renumbered_with_their_files(project, course_directory):
    (course_directory / "visit-2" / "notes.txt").write_text("day 11")
    fewer = ["follow", course_directory.parent / "base", project / "day-11", "-o", course_directory]
    assert "--overwrite" in run_cli(*fewer, status=2)
    run_cli(*fewer, "--overwrite")
    assert sorted(
        str(path.relative_to(course_directory).parent) for path in course_directory.glob("*/*.txt")
    ) == ["visit-1"]
    assert not (course_directory / "visit-2").exists()
    run_cli("follow", course_directory, project / "day-4")
    assert [path.parent.name for path in course_directory.glob("*/notes.txt")] == ["visit-2"]
    assert read_course_table(course_directory)[NAME, "visit-1"]["day"] == "4"


def test_outputs_follow_mask_edits_in_visit_and_baseline(project, course_directory):
    run_cli("follow", course_directory, "--export", "rtstruct")
    (edited_ml,) = edit_mask(course_directory / "visit-1", widen_label)
    (start,) = edit_mask(course_directory.parent / "base", widen_label)
    run_cli("follow", course_directory)
    row, scan = read_course_table(course_directory)[NAME, "visit-1"], lf.read(project / "day-4")
    assert (row["status"], float(row["volume_ml"])) == ("corrected", pytest.approx(edited_ml))
    assert float(row["volume_change_percent"]) == pytest.approx(100 * (edited_ml / start - 1), abs=0.01)
    for directory, volume_ml in (
        (course_directory / "visit-1", edited_ml),
        (course_directory.parent / "base", start),
    ):
        assert json.loads((directory / "result.json").read_bytes())["totals"]["volume_ml"] == pytest.approx(
            volume_ml
        )
    exported = lf.measure(scan, course_directory / "visit-1/rtstruct.dcm").lesions[0]
    assert exported.measurements.volume_ml == pytest.approx(edited_ml, rel=0.02)
    before = snapshot_files(course_directory.parent)
    run_cli("follow", course_directory)
    assert snapshot_files(course_directory.parent) == before


def test_concurrent_updates_both_add_their_visit(project, tmp_path):
    lf.follow(project / "work/base", project / "day-0", out=tmp_path / "out")
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(partial(lf.update_course, tmp_path / "out"), [project / "day-11", project / "day-4"]))
    assert [row["day"] for row in read_course_table(tmp_path / "out").values()] == ["0", "0", "4", "11"]
    assert not list(tmp_path.rglob(".*"))


def test_overwrite_backs_up_dropped_visits_with_manual_edits(project, course_directory):
    edit_mask(course_directory / "visit-1", widen_label)
    run_cli("follow", course_directory)
    (course_directory / "visit-2/notes.txt").write_text("mine")
    corrected = lf.load(course_directory / "visit-1").lesions[0].digest
    run_cli(
        "follow", course_directory.parent / "base", project / "day-0", "-o", course_directory, "--overwrite"
    )
    assert lf.load(course_directory / "kept-visit-1").lesions[0].digest == corrected
    assert (course_directory / "kept-visit-2/notes.txt").read_text() == "mine"
    run_cli(
        "follow", course_directory.parent / "base", project / "day-4", "-o", course_directory, "--overwrite"
    )
    assert sorted(path.name for path in course_directory.glob("*visit*")) == [
        "kept-visit-1",
        "kept-visit-2",
        "visit-1",
    ]


def test_concurrently_saved_baseline_is_not_overwritten(project, course_directory, monkeypatch):
    base, open_visits = course_directory.parent / "base", follow_api.open_visits

    def save_then_open(*arguments):
        lf.segment(lf.read(project / "day-0"), at=SATELLITE.centre, name="other").save(base, overwrite=True)
        return open_visits(*arguments)

    monkeypatch.setattr(follow_api, "open_visits", save_then_open)
    assert lf.follow(base, project / "day-4", out=course_directory.parent / "new").names == ("other",)
    assert lf.load(base).lesions[0].name == "other"
    assert "replace the input" in run_cli(
        "follow",
        course_directory / "visit-1",
        project / "day-11",
        "-o",
        course_directory,
        "--overwrite",
        status=2,
    )


def test_edited_table_is_never_replaced(project, course_directory):
    edited = (course_directory / "course.csv").read_bytes() + b"my own row\n"
    (course_directory / "course.csv").write_bytes(edited)
    run_cli("follow", course_directory)
    before = snapshot_files(course_directory)
    assert "course.csv was changed" in run_cli("follow", course_directory, project / "day-0", status=2)
    assert snapshot_files(course_directory) == before
    assert (course_directory / "course.csv").read_bytes() == edited
    run_cli("follow", course_directory, project / "day-0", "--overwrite")
    assert (
        (course_directory / "kept-course.csv").read_bytes(),
        len(read_course_table(course_directory)),
    ) == (edited, 4)


def test_course_loads_after_project_is_moved(project, tmp_path):
    root = tmp_path / "project"
    scans = [shutil.copytree(project / day, root / "scans" / day) for day in ("day-0", "day-4")]
    baseline = lf.segment(lf.read(scans[0]), at=METASTASIS.centre).save(root / "base")
    rows = lf.course_rows(lf.follow(baseline, scans[1], out=root / "course"))
    (tmp_path / "deeper").mkdir()
    assert lf.course_rows(lf.update_course(root.rename(tmp_path / "deeper/moved") / "course")) == rows


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"PatientName": "Other^Person"}, "name"), ({"PatientBirthDate": "19440404"}, "birth date")],
)
def test_same_id_with_other_name_or_birth_date_requires_same_patient(project, tmp_path, changes, cause):
    def rewrite_headers(day, **header):
        for path in shutil.copytree(project / day, tmp_path / day).rglob("*.dcm"):
            dataset = pydicom.dcmread(path)
            dataset.update({"PatientName": "Some^One", "PatientBirthDate": "19550505"} | header)
            dataset.save_as(path)
        return tmp_path / day

    lf.segment(lf.read(rewrite_headers("day-0")), at=METASTASIS.centre).save(tmp_path / "base")
    command = ["follow", tmp_path / "base", rewrite_headers("day-4", **changes), "-o", tmp_path / "out"]
    assert f"the {cause} differs" in run_cli(*command, status=2)
    assert "Within the QIBA limit" in run_cli(*command, "--same-patient")
    assert "Within the QIBA limit" in run_cli("follow", tmp_path / "out")


def test_another_patients_nifti_is_refused(shared, tmp_path):
    first, other = (shared / "data/cases/sarcoma" / case for case in ("STS_003", "STS_001"))
    scan = lf.read(pet=first / "pet.nii.gz", ct=first / "ct.nii.gz", pet_units="suv")
    baseline = lf.measure(scan, first / "truth.nii.gz")
    for visit in (other, other / "pet.nii.gz"):
        with pytest.raises(lf.Refusal) as refusal:
            lf.follow(baseline, visit, pet_units="suv")
        assert refusal.value.code == "unmatched-anatomy"
    unknown, known = (
        lf.follow(baseline, first, pet_units="suv", uptake_min=minutes) for minutes in (None, {0: 60, 1: 64})
    )
    assert [lf.course_rows(course)[1]["exceeds_qiba"] for course in (unknown, known)] == [None, "no"]


def test_image_files_and_converted_directories_are_accepted_as_visits(project, tmp_path):
    run_cli("convert", project / "day-11", "-o", tmp_path / "nifti")
    output = run_cli(
        "follow",
        project / "work/base",
        tmp_path / "nifti/dwi.nii.gz",
        tmp_path / "nifti",
        "-o",
        tmp_path / "out",
    )
    assert list(read_statuses(tmp_path / "out").values()) == ["found", "found"]
    assert "if scanner and protocol were the same" in output


def test_bad_input_is_rejected_without_output(project, tmp_path):
    other = phantoms.simulate_liver_dwi(size="small", b_values=(150, 800), patient="SOMEONE-ELSE")
    base, day = project / "work/base", project / "day-4"
    for args, cause in [
        ([base, phantoms.write_dicom(other.scan, tmp_path / "other")], "different patients"),
        ([day, day], "not a result directory"),
        ([base], "at least one"),
        ([base, tmp_path / "absent"], "cannot be opened"),
        ([base, day, "--organ", "knee"], "liver, prostate"),
        ([base, day, "--liver", "1=0,0,0"], "needs a PET"),
        ([base, day, "--new-lesions", "7=no"], "0 (the baseline) to 1"),
        ([base, day, "--new-lesions", "maybe"], "yes, no"),
    ]:
        assert cause in run_cli("follow", *args, "-o", tmp_path / "out", status=2)
        assert not (tmp_path / "out").exists()
    assert "result of one scan" in run_cli("follow", base, day, "-o", base, "--overwrite", status=2)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ({"format": 99}, "Upgrade"),
        ({"visits": []}, "damaged"),
        ({"visits": [{}, {"name": "../base"}]}, "damaged"),
    ],
)
def test_newer_or_damaged_course_file_is_rejected(course_directory, damage, cause):
    file = course_directory / "course.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | damage))
    assert cause in run_cli("follow", course_directory, status=2)


@pytest.fixture(scope="module")
def lungs(tmp_path_factory):
    """A baseline, then the scans of a halved SUV and of no lesion, and the middle of the liver in each."""
    directory = tmp_path_factory.mktemp("lungs")
    lung = partial(
        phantoms.simulate_lung_pet_ct, size="small", motion=phantoms.make_rigid_transform((0, 0, 15))
    )
    first, treated = lung(), lung(2, tumours=[phantoms.LUNG_TUMOUR.treated(suv=0.5)], day=9)
    visits = first, treated, lung(1, tumours=[], motion=phantoms.make_rigid_transform((5, 9, 30)), day=30)
    start, *later = (
        phantoms.write_dicom(phantom.scan, directory / str(n)) for n, phantom in enumerate(visits)
    )
    return lf.segment(lf.read(start), at=first.click), later, [phantom.liver for phantom in visits]


def test_percist_uses_annotations_and_exports_are_written(lungs, tmp_path):
    baseline, scans, livers = lungs
    out = tmp_path / "out"
    lf.follow(baseline, scans, out=out, export=["rtstruct"])
    assert [path.parent.name for path in out.glob("visit-*/rtstruct.dcm")] == ["visit-1"]
    run_cli("follow", out, *(argument for liver in livers for argument in ("--liver", format_point(liver))))
    run_cli("follow", out, "--new-lesions", "No")
    rows = [read_course_table(out)["lesion 1", visit] for visit in ("visit-1", "visit-2")]
    assert [row["percist"] for row in rows] == ["partial metabolic response", "complete metabolic response"]
    assert float(rows[0]["percist_sul_peak_change_percent"]) == pytest.approx(-50, abs=6)
    assert "liver differs" in run_cli("follow", out, "--liver", "1=-78,24,51")


def test_weight_in_pounds_is_rejected_until_overridden(lungs, tmp_path):
    baseline, pounds = lungs[0].save(tmp_path / "base"), shutil.copytree(lungs[1][0], tmp_path / "pounds")
    for path in pounds.rglob("*.dcm"):
        dataset = pydicom.dcmread(path)
        dataset.PatientWeight = 159
        dataset.save_as(path)
    command = ["follow", baseline, pounds, "-o", out := tmp_path / "out"]
    assert "72 kg at baseline and 159 kg at visit-1" in run_cli(*command, status=2)
    for rerun in ([*command, "--weight-kg", "1=72"], command, ["follow", out, pounds]):
        run_cli(*rerun)
        row = read_course_table(out)["lesion 1", "visit-1"]
        assert (len(read_course_table(out)), float(row["suv_max_change_percent"])) == (
            2,
            pytest.approx(-50, abs=6),
        )
    run_cli("follow", out, "--weight-kg", "1=66")
    lighter = read_course_table(out)["lesion 1", "visit-1"]
    assert (lighter["status"], float(lighter["suv_max"])) == (
        "found",
        pytest.approx(float(row["suv_max"]) * 66 / 72),
    )
