"""Results stored by earlier releases load completely. The fixtures beside this file are never regenerated.

`format-1` contains cropped phantoms and results with paths relative to it. Later formats use the same
scans, from a project that has since moved.
"""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

import lesionfield as lf
from lesionfield.api import send
from lesionfield.model.lesion import compute_mask_digest
from lesionfield.storage import course_record, record
from tests.support.cohorts import read_rows
from tests.support.courses import edit_mask, widen_label

FIXTURE_DIRECTORY = Path(__file__).parent


def parametrize_formats(*numbers):
    return pytest.mark.parametrize("stored", numbers, indirect=True)


@pytest.fixture
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "stored") / f"format-{request.param}")


def read_voxels(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


def test_current_format_has_fixtures():
    assert (FIXTURE_DIRECTORY / f"format-{max(record.FORMAT, course_record.FORMAT)}").is_dir()


@pytest.mark.parametrize("directory", ["lung", "liver", "measured", "course/visit-1"])
@parametrize_formats(1, 2, 3)
def test_result_loads_with_stored_outline_prompt_and_measurements(stored, directory):
    lf.load(directory).save("again")
    (old,), (new,) = (
        json.loads(Path(path, "result.json").read_bytes())["lesions"] for path in (directory, "again")
    )
    for key in ("name", "method", "prompt", "flags"):
        assert new[key] == old[key]
    assert new["settings"].items() >= old["settings"].items()
    for key, value in old["measurements"].items():
        assert new["measurements"][key] == pytest.approx(value, rel=0.02)
    for mask in Path(directory).glob("mask*.nii.gz"):
        assert np.array_equal(read_voxels(Path("again", mask.name)), read_voxels(mask))


@pytest.mark.parametrize("directory", ["measured"])
@parametrize_formats(1, 2, 3)
def test_imported_result_replays_to_same_mask(stored, directory):
    lf.replay(directory).save("again")
    assert np.array_equal(read_voxels("again/mask.nii.gz"), read_voxels(f"{directory}/mask.nii.gz"))


@parametrize_formats(1, 2, 3)
def test_course_loads_and_update_preserves_outlines(stored):
    old = list(csv.DictReader(Path("course/course.csv").read_text("utf-8-sig").splitlines()))
    mask = read_voxels("course/visit-1/mask.nii.gz")
    for course in (lf.load_course("course"), lf.update_course("course")):
        rows = lf.course_rows(course)
        assert course.organ == "prostate"
        assert [row["status"] for row in rows] == [row["status"] for row in old] == ["baseline", "found"]
        assert rows[1]["adc_change_percent"] == pytest.approx(float(old[1]["adc_change_percent"]), abs=2)
    assert np.array_equal(read_voxels("course/visit-1/mask.nii.gz"), mask)


def edit_record(path, change):
    record = json.loads(Path(path).read_bytes())
    change(record)
    Path(path).write_text(json.dumps(record))


@parametrize_formats(1, 2, 3)
def test_externally_edited_mask_is_detected(stored):
    assert lf.load("lung").lesions[0].request.method == "threshold"
    (volume_ml,) = edit_mask(Path("lung"), lambda labels: np.roll(labels, 1, axis=2))
    lesion = lf.refresh("lung").lesions[0]
    assert (lesion.request.method, lesion.measurements.volume_ml) == ("imported", pytest.approx(volume_ml))


@parametrize_formats(1)
def test_format_1_migrates_flag_sentences_and_relocates_scans(stored):
    sentences = [
        "The outline ran into that of Adeno lesion: the shared part was split between them.",
        "The outline disagrees with that of the paper's method, jha2010. Check it.",
    ]

    def as_released(record):
        record["inputs"]["paths"] = ["/old/place/format-1/liver-day-0.zip"]
        record["lesions"][0]["flags"] = sentences

    edit_record("liver/result.json", as_released)
    flags = lf.load("liver").lesions[0].flags
    assert [(flag.code, flag.parameters) for flag in flags] == [
        ("split", {"neighbour": "Adeno lesion"}),
        ("methods-disagree", {"method": "jha2010"}),
    ]


@parametrize_formats(1)
def test_format_1_preserves_removal_and_backs_up_table(stored):
    table = Path("course/course.csv").read_bytes()
    replace(lf.load("course/visit-1"), lesions=()).save("course/visit-1", overwrite=True)
    edit_record(
        "course/course.json", lambda r: r["visits"][1]["lesions"]["metastasis"].update(status="removed")
    )
    assert lf.update_course("course").visits[1].status("metastasis") == "removed"
    assert Path("course/kept-course.csv").read_bytes() == table


@parametrize_formats(2)
def test_format_2_keeps_layers_normal_uptake_references_and_corrections(stored):
    for directory in ("layers", "found", "pet-course/visit-1"):
        lf.load(directory).save(copy_directory := Path("again", directory))
        old, new = (
            json.loads(Path(path, "result.json").read_bytes()) for path in (directory, copy_directory)
        )
        assert [lesion["digest"] for lesion in new["lesions"]] == [
            lesion["digest"] for lesion in old["lesions"]
        ]
        assert [lesion["prompt"] for lesion in new["lesions"]] == [
            lesion["prompt"] for lesion in old["lesions"]
        ]
        assert all(new.get(key) == old.get(key) for key in ("search", "review"))
        for before, after in zip(old.get("normal_uptake", ()), new.get("normal_uptake", ()), strict=True):
            assert after.items() >= before.items()
    result = lf.load("found")
    assert (result.review, result.references.liver.centre_mm) == ("accepted", (-78, 24, 36))
    assert (
        lf.bring_back(result, "lesion 1").lesions[0].measurements.volume_ml
        == result.normal_uptake[0].volume_ml
    )
    baseline, visit = lf.update_course("pet-course").visits
    track = visit.tracks["GTV ü"]
    assert (track.status, track.overruled.status, visit.new_lesions) == ("corrected", "found", False)
    assert (baseline.liver, visit.lesion("GTV ü").tracking_id) == (
        (-78, 24, 36),
        baseline.lesion("GTV ü").tracking_id,
    )


@parametrize_formats(1)
def test_format_1_loads_with_legacy_fingerprint(stored):
    """Format 1's release misread some SUV and b-value headers, which changes the fingerprint."""

    def misread(record):
        record["scan"]["fingerprint"] = "0" * 32

    visit = lf.load("course/visit-1")
    digest = compute_mask_digest(replace(visit.scan, fingerprint="0" * 32), visit.lesions[0].mask)

    def as_followed(record):
        record["visits"][1]["fingerprint"] = "0" * 32
        record["visits"][1]["lesions"]["metastasis"]["outlined"] = digest

    for directory in ("lung", "course/visit-1"):
        edit_record(f"{directory}/result.json", misread)
    edit_record("course/course.json", as_followed)
    assert lf.load("lung").lesions[0].measurements.suv_max == pytest.approx(10.456, abs=1e-3)
    assert lf.update_course("course").visits[1].status("metastasis") == "found"

    edit_record("lung/result.json", lambda record: record["lesions"][0]["measurements"].update(suv_mean=8.5))
    with pytest.raises(lf.Refusal) as refusal:
        lf.load("lung")
    assert refusal.value.code == "other-images"


@parametrize_formats(1)
@pytest.mark.parametrize(
    "transform",
    [widen_label, lambda labels: np.where(labels == 0, np.roll(labels, 20, 2) * 2, labels)],
    ids=["changed", "added"],
)
def test_format_1_edited_mask_is_never_destroyed_and_its_export_is_stale(stored, transform):
    result = lf.load("lung")
    shutil.copy("../format-2/plan/rtstruct.dcm", "lung")
    edit_mask(Path("lung"), transform)
    edited = Path("lung/mask.nii.gz").read_bytes()
    with pytest.raises(lf.Refusal) as refusal:
        lf.send("lung", "ARCHIVE@127.0.0.1:104")
    assert refusal.value.code == "stale-export"
    result.save("lung", overwrite=True)
    assert Path("lung/kept-mask.nii.gz").read_bytes() == edited


@parametrize_formats(2)
def test_format_2_batch_keeps_corrections_and_verdicts(stored):
    def summarise(rows):
        return [
            (row["case"], row["status"], row.get("corrected") or "", row.get("review") or "") for row in rows
        ]

    expected, mask = (
        summarise(read_rows(Path("cohort/results.csv"))),
        read_voxels("cohort/corrected/mask.nii.gz"),
    )
    assert summarise(lf.update_tables("cohort")) == expected
    assert summarise(lf.batch("cases.csv", "cohort", jobs=1)) == expected
    assert np.array_equal(read_voxels("cohort/corrected/mask.nii.gz"), mask)
    assert not list(Path("cohort").rglob("kept-*"))


@parametrize_formats(2)
def test_format_2_structures_are_sent_and_replaced(stored, monkeypatch):
    sent_files = []
    monkeypatch.setattr(send, "store_files", lambda paths, *_: sent_files.extend(paths) or [])
    lf.send("plan", "ARCHIVE@127.0.0.1:104")
    assert sent_files == [Path("plan/rtstruct.dcm")]
    lf.structures("lung", out="plan", margin={"PTV": 8}, overwrite=True)
    assert not list(Path("plan").glob("kept-*"))


@parametrize_formats(2)
def test_format_2_loads_after_its_suv_scale_is_read_differently(stored):
    lesion = lf.load("lung").lesions[0]

    def simulate_misreading(record):
        record["scan"]["fingerprint"] = "0" * 32
        record["lesions"][0]["digest"] = compute_mask_digest(
            replace(lesion.scan, fingerprint="0" * 32), lesion.mask
        )

    edit_record("lung/result.json", simulate_misreading)
    assert lf.load("lung").lesions[0].request.method == "threshold"
