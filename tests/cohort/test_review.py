"""A cohort without coordinates: `find` per row, visits, and table updates after a review."""

import json

import pytest

import lesionfield as lf
from lesionfield import phantoms
from lesionfield.cohort import batch_index, case_jobs, review
from lesionfield.phantoms import LUNG_NODULE, LUNG_TUMOUR, make_rigid_transform
from tests.support import cohorts
from tests.support.cohorts import read_rows, write_rows, write_scan

LEFT_ML, RIGHT_ML = (cohorts.make_sphere_mask(*ball).sum() * 0.008 for ball in ((-20, 8), (20, 6)))


@pytest.fixture
def run_batch(tmp_path):
    write_scan(tmp_path, "a")
    cohorts.write_image(tmp_path / "cold.nii.gz", 1 + cohorts.make_sphere_mask(0, 9).astype("f4"))
    write_rows(
        tmp_path,
        [{"case": case, "pet": f"{case}.nii.gz", "uptake_min": 61} for case in ("cold", "gone", "a")],
    )
    options = {"find": True, "min_ml": 0.5, "pet_units": "suv", "jobs": 1}
    return lambda **overrides: lf.batch(tmp_path / "cases.csv", tmp_path / "out", **options | overrides)


def read_totals(tmp_path):
    return {row["case"]: row for row in read_rows(tmp_path / "out/totals.csv")}


def test_totals_have_one_row_per_case_in_table_order(tmp_path, run_batch):
    rows = run_batch()

    cold, missing, detected = read_totals(tmp_path).values()
    assert [(r["case"], r["status"]) for r in rows] == [("gone", "failed"), ("a", "ok"), ("a", "ok")]
    assert (cold["status"], cold["lesions"], float(cold["volume_ml"]), missing["volume_ml"]) == (
        "ok",
        "0",
        0,
        "",
    )
    assert float(detected["volume_ml"]) == pytest.approx(LEFT_ML + RIGHT_ML)
    assert (detected["rule"], float(detected["uptake_min"]), detected["reviewed"]) == ("suv4", 61, "False")
    stored = json.loads((tmp_path / "out/a/result.json").read_text())["totals"]
    stored["axial_diameter_sum_mm"] = stored.pop("longest_axial_diameter_mm")
    assert "longest_axial_diameter_mm" not in detected
    assert stored["axial_diameter_sum_mm"] == pytest.approx(18 + 14)
    assert {name: detected[name] for name in stored} == {name: str(value) for name, value in stored.items()}
    with pytest.raises(lf.Refusal, match="find=True"):
        run_batch(find=False)


def test_tables_reflect_reviews_and_rerun_preserves_them(tmp_path, run_batch, monkeypatch):
    run_batch()
    output_directory = tmp_path / "out"
    lf.set_aside(lf.load(output_directory / "a"), "lesion 1").save(output_directory / "a", overwrite=True)
    lf.set_review(output_directory, "a", "accepted")
    lf.set_review(output_directory, "cold", "rejected")
    monkeypatch.setattr(case_jobs, "hash_program", lambda: "a later release")

    for update in (lambda: lf.update_tables(output_directory), run_batch):
        rows, after = update(), read_totals(tmp_path)
        assert [(r["lesion"], r.get("review")) for r in rows[1:]] == [("lesion 2", "accepted")]
        assert float(after["a"]["volume_ml"]) == pytest.approx(RIGHT_ML)
        assert [after["a"][key] for key in ("reviewed", "corrected", "set_aside")] == ["True", "yes", "1"]
        assert [after["cold"][key] for key in ("status", "reviewed", "corrected")] == [
            "rejected",
            "False",
            "",
        ]
    assert "reviewed and accepted" in (output_directory / "a/report.html").read_text("utf-8")
    assert [(item.case, item.review) for item in review.build_worklist(output_directory)] == [
        ("cold", "rejected"),
        ("a", "accepted"),
        ("gone", None),
    ]
    assert (
        batch_index.find_parent_batch(output_directory / "a") == output_directory
        and batch_index.find_parent_batch(tmp_path) is None
    )


def test_table_edited_during_review_is_backed_up(tmp_path, run_batch):
    run_batch()
    (tmp_path / "out/totals.csv").write_text("my notes")

    lf.set_review(tmp_path / "out", "a", "accepted")
    lf.update_tables(tmp_path / "out")

    assert (tmp_path / "out/kept-totals.csv").read_text() == "my notes" and "a" in read_totals(tmp_path)


def test_visits_are_tracked_and_other_patient_scan_fails_only_its_row(tmp_path):
    smaller = (LUNG_TUMOUR.treated(diameter=0.8, suv=0.8), LUNG_NODULE)
    scans = {
        "first": {"tumours": (LUNG_TUMOUR, LUNG_NODULE)},
        "second": {"tumours": smaller, "day": 56, "motion": make_rigid_transform((5, -4, 8))},
        "stranger": {"day": 90, "patient": "OTHER"},
    }
    for name, options in scans.items():
        phantoms.write_dicom(phantoms.simulate_lung_pet_ct(size="small", **options).scan, tmp_path / name)
    visits = {"second": 2, "first": 1, "stranger": 10}
    table = write_rows(
        tmp_path, [{"case": n, "input": n, "patient": "P", "visit": v} for n, v in visits.items()]
    )

    rows = lf.batch(table, tmp_path / "out", find=True, min_ml=1, jobs=1)

    second, first, other_patient = read_totals(tmp_path).values()
    standalone = lf.find(lf.read(tmp_path / "second"), min_ml=1)
    assert [total["status"] for total in (first, second, other_patient)] == ["ok", "ok", "failed"]
    assert (second["result_folder"], second["day"]) == ("P-course/visit-1", "56")
    assert float(second["volume_ml"]) == pytest.approx(
        sum(lesion.measurements.volume_ml for lesion in standalone.lesions)
    )
    change = 100 * (float(second["volume_ml"]) / float(first["volume_ml"]) - 1)
    assert float(second["total_volume_change_percent"]) == pytest.approx(change, abs=0.01) and change < -30
    assert {row["case"] for row in read_rows(tmp_path / "out/courses.csv")} == {"first", "second"}
    assert lf.batch(table, tmp_path / "out", find=True, min_ml=1, jobs=1) == rows

    lf.set_aside(lf.load(tmp_path / "out/first"), "lesion 2").save(tmp_path / "out/first", overwrite=True)
    lf.update_tables(tmp_path / "out")
    second, first, _ = read_totals(tmp_path).values()
    assert float(second["total_volume_change_percent"] or 0) != pytest.approx(change, abs=0.01)
    assert float(second["total_volume_change_percent"]) == pytest.approx(
        100 * (float(second["volume_ml"]) / float(first["volume_ml"]) - 1), abs=0.01
    )

    assert "yes in the column same_patient" in rows[-1]["error"]
    table_rows = [{"case": n, "input": n, "patient": "P", "visit": v} for n, v in visits.items()]
    write_rows(tmp_path, [row | {"same_patient": "yes" * (row["case"] == "stranger")} for row in table_rows])
    lf.batch(table, tmp_path / "out", find=True, min_ml=1, jobs=1)
    assert read_totals(tmp_path)["stranger"]["result_folder"] == "P-course/visit-2"


def test_rejection_of_failed_case_lasts_until_it_succeeds(tmp_path, run_batch):
    def get_item():
        return next(item for item in review.build_worklist(tmp_path / "out") if item.case == "gone")

    run_batch()
    with pytest.raises(lf.Refusal, match="no result"):
        lf.set_review(tmp_path / "out", "gone", "accepted")
    lf.set_review(tmp_path / "out", "gone", "rejected")
    run_batch()
    row = read_totals(tmp_path)["gone"]
    assert (row["status"], row["review"], get_item().review) == ("failed", "rejected", "rejected")
    assert "gone.nii.gz" in get_item().error and "gone.nii.gz" not in row["error"]
    write_scan(tmp_path, "gone")
    run_batch()
    assert (read_totals(tmp_path)["gone"]["status"], get_item().review) == ("ok", None)


def test_declaring_suv_measures_reviewed_visits_again(tmp_path):
    cases = {"first": 0, "second": 1}
    for case, visit in cases.items():
        cohorts.write_image(
            tmp_path / f"{case}.nii.gz", 1 + (8 - 3 * visit) * cohorts.make_sphere_mask(0, 9).astype("f4")
        )
    cohorts.write_image(tmp_path / "mask.nii.gz", cohorts.make_sphere_mask(0, 9).astype("u1"))
    common = {"patient": "p", "mask": "mask.nii.gz", "same_patient": "yes"}
    write_rows(
        tmp_path,
        [{"case": case, "visit": visit, "pet": f"{case}.nii.gz"} | common for case, visit in cases.items()],
    )
    before = lf.batch(tmp_path / "cases.csv", tmp_path / "out", jobs=1)
    for case in cases:
        lf.set_review(tmp_path / "out", case, "accepted")
    for _ in range(2):
        rows = lf.batch(tmp_path / "cases.csv", tmp_path / "out", jobs=1, pet_units="suv")
        assert [(row["status"], row["review"], row["suv_max"]) for row in rows] == [
            ("ok", "accepted", 9),
            ("ok", "accepted", 6),
        ]
        assert [row["volume_ml"] for row in rows] == [row["volume_ml"] for row in before]
