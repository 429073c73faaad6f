import json
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import lesionfield as lf
from lesionfield.cohort import case_jobs, course_jobs
from tests.support import cohorts
from tests.support.cohorts import (
    RIGHT,
    RIGHT_BOX,
    make_row,
    read_output_files,
    read_rows,
    write_cohort,
    write_rows,
)


@pytest.fixture
def opened_scans(monkeypatch):
    """The names of the scans read since the list was last cleared."""
    names, open_scan = [], case_jobs.open_scan

    def record_open(inputs):
        names.append(inputs.pet[-8:-7])
        return open_scan(inputs)

    for module in (case_jobs, course_jobs):
        monkeypatch.setattr(module, "open_scan", record_open)
    return names


@pytest.fixture
def run_batch(tmp_path):
    write_cohort(tmp_path)
    return lambda **options: lf.batch(tmp_path / "cases.csv", tmp_path / "out", jobs=1, **options)


def loosen_outline(directory):
    """Loosen and save the outline in `directory` as the viewer does, and return its volume."""
    stored = lf.load(directory)
    request = stored.lesions[0].request
    looser = replace(request, prompt=replace(request.prompt, tightness=-1.0))
    result = lf.segment_many(stored.scan, [looser])
    result.save(directory, overwrite=True)
    return result.lesions[0].measurements.volume_ml


def test_batch_writes_same_files_as_segment_and_reads_each_scan_once(tmp_path, run_batch, opened_scans):
    write_rows(
        tmp_path,
        [make_row("a", site="neck"), make_row("b"), make_row("a", at=RIGHT, box=RIGHT_BOX, lesion="node")],
    )
    run_batch()

    rows = read_rows(tmp_path / "out/results.csv")
    assert [
        (record["case"], record["lesion"], record["status"], record["mask_label"], record["site"])
        for record in rows
    ] == [
        ("a", "lesion 1", "ok", "1", "neck"),
        ("b", "lesion 1", "ok", "1", ""),
        ("a", "node", "ok", "2", ""),
    ]
    assert [float(record["suv_max"]) for record in rows] == [10, 10, 6]
    assert float(rows[0]["volume_ml"]) == pytest.approx(cohorts.make_sphere_mask(-20, 8).sum() * 0.008)
    assert opened_scans == ["a", "b"] and "truth" not in rows[0]
    scan = lf.read(pet=tmp_path / "b.nii.gz", pet_units="suv")
    lf.segment(scan, cohorts.LEFT, box=cohorts.LEFT_BOX, method="threshold").save(tmp_path / "alone")
    assert read_output_files(tmp_path / "out/b") == read_output_files(tmp_path / "alone")


def test_failed_rows_do_not_affect_other_rows(tmp_path, run_batch):
    outside, malformed = make_row("a", at="900 0 0", lesion="far"), make_row("b", at="1 2", lesion="typo")
    write_rows(tmp_path, [outside, make_row("a"), make_row("gone"), malformed, make_row("b")])

    rows = run_batch()

    assert [record["status"] for record in rows] == ["failed", "ok", "failed", "failed", "ok"]
    assert (
        "outside" in rows[0]["error"]
        and "does not exist" in rows[2]["error"]
        and "Line 5" in rows[3]["error"]
    )
    assert not (tmp_path / "out/gone").exists()
    mtime_ns = (tmp_path / "out/a/result.json").stat().st_mtime_ns
    assert run_batch() == rows and (tmp_path / "out/a/result.json").stat().st_mtime_ns == mtime_ns


@pytest.mark.parametrize(
    ("coordinates", "at", "box"), [("ras", "20 0 0", RIGHT_BOX), ("voxel", "10 10 10", "2 2 2 18 18 18")]
)
def test_batch_accepts_ras_and_voxel_coordinates(tmp_path, run_batch, coordinates, at, box):
    write_rows(tmp_path, [make_row("a", at=at, box=box)])
    assert run_batch(coordinates=coordinates)[0]["suv_max"] == 10


def test_row_settings_override_shared_settings(tmp_path, run_batch):
    methods = {"a": "", "b": "threshold:percent=60", "c": "fcm"}
    write_rows(tmp_path, [make_row(case, "a", method=method) for case, method in methods.items()])
    rows = run_batch(method="threshold", settings={"percent": "55"})

    lesions = [json.loads((tmp_path / f"out/{c}/result.json").read_text())["lesions"][0] for c in methods]
    assert [lesion["settings"].get("percent") for lesion in lesions] == [55, 60, None]
    assert [record["method"] for record in rows] == ["threshold", "threshold", "fcm"]
    with pytest.raises(lf.Refusal, match="no setting 'precent'"):
        run_batch(method="threshold", settings={"precent": 5})


def test_user_text_is_escaped_and_cannot_leave_output_directory(tmp_path, run_batch):
    names = ["../escaped", "=1+1", "<script>x</script>", "results.csv", "a #1"]
    write_rows(tmp_path, [make_row(name, "a", note="@SUM(A1)", status="alive") for name in names])
    before = set(tmp_path.iterdir())
    run_batch()

    rows, page = (
        read_rows(tmp_path / "out/results.csv"),
        (tmp_path / "out/contact-sheet.html").read_text("utf-8"),
    )
    assert set(tmp_path.iterdir()) - before == {tmp_path / "out"}
    assert (rows[1]["case"], rows[1]["note"]) == ("'=1+1", "'@SUM(A1)")
    assert all((tmp_path / "out" / record["result_folder"] / "mask.nii.gz").is_file() for record in rows)
    assert (rows[0]["status"], rows[0]["table_status"]) == ("ok", "alive")
    assert "<script>" not in page and 'src="a%20%231/overlay.png"' in page


def test_contact_sheet_lists_flagged_cases_first_without_paths(tmp_path, run_batch):
    write_rows(tmp_path, [make_row("plain", "a"), make_row("doubtful", "b", pet_units=""), make_row("gone")])
    rows = run_batch()

    page = (tmp_path / "out/contact-sheet.html").read_text("utf-8")
    assert rows[1]["flags"] and page.index("doubtful") < page.index("plain")
    assert "gone" in page and str(tmp_path) not in page


@pytest.mark.parametrize(
    ("change", "expected_reads"),
    [
        (lambda directory: None, ""),
        (lambda directory: write_rows(directory, [make_row("b", note="new"), make_row("a")]), ""),
        (
            lambda directory: write_rows(directory, [make_row("a"), make_row("b", at=RIGHT, box=RIGHT_BOX)]),
            "b",
        ),
        (lambda directory: write_rows(directory, [make_row("a", settings="percent=5"), make_row("b")]), "a"),
        (lambda directory: cohorts.write_scan(directory, "b", 5), "b"),
        (lambda directory: shutil.rmtree(directory / "out/a"), "a"),
        (lambda directory: (directory / "out/a/mask.nii.gz").unlink(), "a"),
        (lambda directory: (directory / "out/results.csv").unlink(), ""),
    ],
)
def test_rerun_recomputes_only_changed_cases_and_equals_fresh_run(
    tmp_path, run_batch, opened_scans, change, expected_reads
):
    run_batch()
    change(tmp_path)
    opened_scans.clear()
    run_batch()

    assert opened_scans == list(expected_reads)
    lf.batch(tmp_path / "cases.csv", tmp_path / "fresh", jobs=1)
    assert read_output_files(tmp_path / "out") == read_output_files(tmp_path / "fresh")


def test_new_release_recomputes_all_but_corrected_results(tmp_path, run_batch, opened_scans, monkeypatch):
    first = run_batch()
    volume_ml = loosen_outline(tmp_path / "out/a")
    monkeypatch.setattr(case_jobs, "hash_program", lambda: "a later release")
    opened_scans.clear()

    rows = run_batch()

    assert opened_scans == ["b"]
    assert (rows[0]["volume_ml"], rows[0]["corrected"]) == (volume_ml, "yes")
    assert volume_ml > first[0]["volume_ml"]


@pytest.mark.parametrize("cause", ["was corrected", "another run"])
def test_edited_or_foreign_result_is_replaced_only_with_overwrite(tmp_path, run_batch, cause):
    first = run_batch()
    if cause == "was corrected":
        loosen_outline(tmp_path / "out/a")
        write_rows(tmp_path, [make_row("a", b="", settings="percent=41"), make_row("b")])
    else:
        (tmp_path / "out/a/lesionfield-manifest.json").unlink()
    (tmp_path / "out/a/notes.txt").write_text("mine")
    edited_files = read_output_files(tmp_path / "out/a")

    rows = run_batch()

    assert cause in rows[0]["error"] and rows[1]["status"] == "ok"
    assert read_output_files(tmp_path / "out/a") == edited_files
    assert run_batch(overwrite=True)[0]["volume_ml"] == first[0]["volume_ml"]
    assert (tmp_path / "out/a/notes.txt").exists() and read_output_files(
        tmp_path / "out/kept-a"
    ) == edited_files


def test_externally_edited_mask_is_measured_and_preserved(tmp_path, run_batch):
    run_batch()
    cohorts.write_image(tmp_path / "out/a/mask.nii.gz", cohorts.make_sphere_mask(-20, 5).astype(np.uint8))

    for rows in (run_batch(), run_batch()):
        assert rows[0]["volume_ml"] == pytest.approx(cohorts.make_sphere_mask(-20, 5).sum() * 0.008)
        assert (rows[0]["status"], rows[0]["corrected"]) == ("ok", "yes")


@pytest.mark.parametrize("move", [shutil.move, partial(shutil.copytree, copy_function=shutil.copy)])
def test_corrections_persist_after_project_is_moved(tmp_path, opened_scans, move):
    (tmp_path / "old").mkdir()
    lf.batch(write_cohort(tmp_path / "old"), tmp_path / "old/out", jobs=1)
    volume_ml = loosen_outline(tmp_path / "old/out/a")
    move(tmp_path / "old", tmp_path / "new")
    shutil.rmtree(tmp_path / "old", ignore_errors=True)
    opened_scans.clear()

    rows = lf.batch(tmp_path / "new/cases.csv", tmp_path / "new/out", jobs=1)

    assert [record["status"] for record in rows] == ["ok", "ok"] and rows[0]["volume_ml"] == volume_ml
    assert lf.load(tmp_path / "new/out/b").found and (move is not shutil.move or not opened_scans)


def test_click_on_background_has_no_lesion_status_and_no_measurements(tmp_path, run_batch):
    write_rows(tmp_path, [make_row("a", settings="suv=50"), make_row("b")])

    empty, _ = run_batch()

    assert empty["status"] == "no-lesion" and empty["error"] and "volume_ml" not in empty
    assert [
        (record["status"], bool(record["volume_ml"])) for record in read_rows(tmp_path / "out/totals.csv")
    ] == [
        ("no-lesion", False),
        ("ok", True),
    ]


def test_output_files_contain_no_input_path(tmp_path, run_batch):
    (tmp_path / "Jane Smith").mkdir()
    (tmp_path / "Jane Smith/Smith.nii.gz").write_bytes(b"damaged")
    (tmp_path / "Jane Smith/Smith.dcm").write_bytes(b"damaged")
    rows = [
        make_row("1", "Jane Smith/Smith"),
        make_row("2", "Smith"),
        make_row("3", pet="", input="Jane Smith"),
        make_row("4", "a", at="", mask="Jane Smith/Smith.nii.gz"),
        make_row("5", "a", at="Smith.mrk.json"),
        make_row("6", "a"),
        make_row("6", "Smith"),
        make_row("7", pet="", input="Jane Smith/Smith.nii.gz"),
    ]
    table = write_rows(tmp_path, rows)

    assert all(
        record["status"] == "failed" and record["error"]
        for record in run_batch() + lf.evaluate(table, tmp_path / "scores", jobs=1)
    )
    for name, data in (read_output_files(tmp_path / "out") | read_output_files(tmp_path / "scores")).items():
        assert b"Smith" not in data and tmp_path.name.encode() not in data, name


def test_messages_name_columns_instead_of_options(tmp_path, run_batch):
    write_rows(tmp_path, [make_row("a", pet_units="")])
    assert "suv in the column pet_units" in run_batch()[0]["flags"]


def test_imported_masks_are_measured_whole_or_split_with_case_totals(tmp_path, run_batch):
    left, right = cohorts.make_sphere_mask(-20, 8), cohorts.make_sphere_mask(20, 6)
    cohorts.write_image(tmp_path / "both.nii.gz", (left | right).astype(np.uint8))
    cells = {"pet": "a.nii.gz", "pet_units": "suv", "mask": "both.nii.gz"}
    rows = [
        {"case": "split", **cells, "split": "yes", "arm": "A"},
        {"case": "whole", **cells, "lesion": "all"},
        {"case": "labels", **cells, "mask": "a-truth.nii.gz"},
        {"case": "labels", "mask": "absent.nii.gz"},
    ]
    write_rows(tmp_path, rows)

    rows = run_batch()

    assert [(record["case"], record["lesion"], record.get("suv_max"), record["arm"]) for record in rows] == [
        ("split", "lesion 1", 10, "A"),
        ("split", "lesion 2", 6, "A"),
        ("whole", "all", 10, ""),
        ("labels", "lesion 1", 10, ""),
        ("labels", "lesion 2", 6, ""),
        ("labels", "", None, ""),
    ]
    split, unsplit, partial_sum = read_rows(tmp_path / "out/totals.csv")
    assert (
        float(split["volume_ml"])
        == pytest.approx(float(unsplit["volume_ml"]))
        == (left | right).sum() * 0.008
    )
    assert (split["lesions"], float(split["dmax_mm"]), split["arm"]) == ("2", pytest.approx(40), "A")
    assert (partial_sum["status"], partial_sum["volume_ml"]) == ("failed", "")
    assert [lesion.digest for lesion in lf.replay(tmp_path / "out/split").lesions] == [
        lesion.digest for lesion in lf.load(tmp_path / "out/split").lesions
    ]


def test_batch_refuses_to_replace_edited_results_table(tmp_path, run_batch):
    run_batch()
    with (tmp_path / "out/results.csv").open("a") as file:
        file.write("checked on Monday\n")

    with pytest.raises(lf.Refusal, match="changed by hand"):
        run_batch()
    shutil.copy(tmp_path / "cases.csv", tmp_path / "results.csv")
    with pytest.raises(lf.Refusal, match="would replace the table"):
        lf.batch(tmp_path / "results.csv", tmp_path, overwrite=True)
