"""Undecided regions: absent totals and their ranges in a result, a course and a cohort."""

import json
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

import lesionfield as lf
from lesionfield import phantoms
from lesionfield.cli import main
from lesionfield.cohort.review import build_worklist
from lesionfield.segmentation.detection.search import set_undecided
from tests.support.cohorts import make_sphere_mask, read_rows, write_image, write_rows

LARGE, SMALL = make_sphere_mask(-20, 14), make_sphere_mask(20, 6)
LARGE_ML, SMALL_ML = LARGE.sum() * 0.008, SMALL.sum() * 0.008
RANGE = {"volume_min_ml": pytest.approx(LARGE_ML), "volume_max_ml": pytest.approx(LARGE_ML + SMALL_ML)}


def write_pet(path, focus_suv, focus=SMALL):
    """Write a lesion of SUV 8 and a focus under 3 mL."""
    write_image(path, (1 + 7 * LARGE + (focus_suv - 1) * focus).astype(np.float32))
    return path


def get_volumes(totals):
    return {name: value for name, value in totals.items() if name.startswith("volume") and value != ""}


def test_hot_focus_leaves_only_ranges_until_decided(tmp_path):
    pet, directory = write_pet(tmp_path / "pet.nii.gz", 13), tmp_path / "out"

    run = CliRunner().invoke(main, ["find", "--pet", str(pet), "--pet-units", "suv", "-o", str(directory)])

    record, result = json.loads((directory / "result.json").read_text()), lf.load(directory)
    expected_text = f"{LARGE_ML:.1f} to {LARGE_ML + SMALL_ML:.1f}"
    assert get_volumes(record["totals"]) == RANGE and not {"suv_max", "dmax_mm"} & record["totals"].keys()
    assert (record["totals"]["dmax_min_mm"], record["totals"]["dmax_max_mm"]) == pytest.approx((0, 40))
    assert expected_text in run.stdout and "lesion 2 (undecided)" in run.stdout
    assert expected_text in (directory / "report.html").read_text("utf-8")
    assert lf.replay(directory).totals() == result.totals() == record["totals"]
    excluded = lf.set_aside(result, "lesion 2")
    assert get_volumes(excluded.totals()) == {"volume_ml": pytest.approx(LARGE_ML)}
    for included in (lf.bring_back(result, "lesion 2"), lf.bring_back(excluded, "lesion 2")):
        totals = lf.load(included.save(directory, overwrite=True)).totals()
        assert get_volumes(totals) == {"volume_ml": pytest.approx(LARGE_ML + SMALL_ML)}


@pytest.mark.parametrize(("radius_mm", "has_volume"), [(4, True), (6, False)])
def test_only_totals_that_could_change_by_five_percent_are_absent(tmp_path, radius_mm, has_volume):
    pet = write_pet(tmp_path / "pet.nii.gz", 5, make_sphere_mask(20, radius_mm))
    result = lf.find(lf.read(pet=pet, pet_units="suv"), min_ml=0.1)

    totals = replace(result, lesions=(result.lesions[0], set_undecided(result.lesions[1], True))).totals()

    assert ("volume_ml" in totals, "dmax_mm" in totals, totals["suv_max"]) == (has_volume, False, 8)
    assert (totals["volume_max_ml"] <= 1.05 * totals["volume_min_ml"]) == has_volume


def test_cohort_lists_undecided_case_first_and_acceptance_decides_it(tmp_path):
    suvs, directory = {"plain": 5, "hot": 13}, tmp_path / "out"
    rows = [
        {"case": case, "pet": write_pet(tmp_path / f"{case}.nii.gz", suv).name} for case, suv in suvs.items()
    ]
    write_rows(tmp_path, rows)

    lesion_rows = lf.batch(tmp_path / "cases.csv", directory, find=True, pet_units="suv", jobs=1)

    plain, hot = read_rows(directory / "totals.csv")
    assert {name: float(value) for name, value in get_volumes(hot).items()} == RANGE
    assert (get_volumes(plain).keys(), plain["undecided"], hot["undecided"]) == ({"volume_ml"}, "0", "1")
    assert [row.get("undecided") for row in lesion_rows] == [None, None, "yes"]
    assert [item.case for item in build_worklist(directory)] == ["hot", "plain"]
    lf.set_review(directory, "hot", "accepted")
    lf.update_tables(directory)
    assert float(read_rows(directory / "totals.csv")[1]["volume_ml"]) == pytest.approx(LARGE_ML + SMALL_ML)


def test_course_has_no_change_until_baseline_is_decided(tmp_path):
    focus = replace(phantoms.LUNG_NODULE, diameter_mm=14.0, suv=30.0)
    for day in (0, 60):
        scan = phantoms.simulate_lung_pet_ct(
            day, tumours=(phantoms.LUNG_TUMOUR, focus), size="small", day=day
        ).scan
        phantoms.write_dicom(scan, tmp_path / f"day{day}")
    baseline = lf.find(lf.read(tmp_path / "day0"), min_ml=6).save(tmp_path / "found")
    directory = tmp_path / "course"

    lf.follow(baseline, tmp_path / "day60", out=directory)

    row = read_rows(directory / "course.csv")[-1]
    assert not (row.get("total_volume_ml") or row.get("total_volume_change_percent"))
    assert float(row["total_volume_min_ml"]) < float(row["total_volume_max_ml"])
    assert "undecided" in row["total_note"]
    lf.bring_back(lf.load(baseline), "lesion 2").save(baseline, overwrite=True)
    lf.update_course(directory)
    row = read_rows(directory / "course.csv")[-1]
    assert float(row["total_volume_change_percent"]) == pytest.approx(0, abs=10)
