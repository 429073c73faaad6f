import re
import runpy

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import stats

import lesionfield as lf
from lesionfield.cohort import scoring, summarise
from lesionfield.cohort import summary as summaries
from lesionfield.cohort.summary import format_summary_table
from lesionfield.segmentation.baselines import threshold
from lesionfield.segmentation.runner import SegmentationPipeline
from tests.support import cohorts
from tests.support.cohorts import RIGHT, RIGHT_BOX, make_row, read_rows, write_cohort, write_rows


def test_each_method_scores_each_lesion_against_its_truth(tmp_path):
    write_cohort(tmp_path)
    rows = [
        make_row("a"),
        make_row("a", at=RIGHT, box=RIGHT_BOX, roi="2"),
        make_row("b", truth="a-truth.nii.gz"),
    ]
    table = write_rows(tmp_path, rows)
    before = set(tmp_path.iterdir())

    rows = lf.evaluate(table, method="threshold,threshold:percent=5", jobs=1)

    small, large = cohorts.make_sphere_mask(-20, 8).sum(), cohorts.make_sphere_mask(-20, 9).sum()
    assert [record["method"] for record in rows] == ["threshold", "threshold:percent=5"] * 3
    assert [record["dice"] for record in rows[::2]] == pytest.approx([1, 1, 2 * small / (small + large)])
    assert rows[4]["volume_error_percent"] == pytest.approx(100 * (large / small - 1))
    assert all(record["dice"] < 0.3 for record in rows[1::2])
    assert set(tmp_path.iterdir()) == before


def test_failed_case_scores_zero_overlap_and_is_excluded_from_other_means(tmp_path):
    write_cohort(tmp_path)
    rows = [make_row("a"), make_row("gone"), make_row("b", truth=""), make_row("c", "a", at="900 0 0")]

    (summary,) = summarise(lf.evaluate(write_rows(tmp_path, rows), jobs=1))

    assert (summary["lesions"], summary["failed"], summary["dice_mean"]) == (4, 3, 0.25)
    assert (summary["hausdorff95_mm_n"], summary["surface_dice_mean"]) == (1, 0.25)
    assert "0.0 (n=1)" in format_summary_table([summary])


def test_method_receives_no_truth_and_with_click_only_one_point(tmp_path, monkeypatch):
    calls, original_run = [], SegmentationPipeline.run
    monkeypatch.setattr(
        SegmentationPipeline,
        "run",
        lambda self, requests: calls.append((self.scan, requests)) or original_run(self, requests),
    )
    table = write_cohort(tmp_path, "a", at="-20 0 0; -18 0 0", not_at="0 0 0")

    lf.evaluate(table, method="auto", click_only=True, jobs=1)

    ((scan, (request,)),) = calls
    assert request.prompt == lf.Prompt(at=((-20, 0, 0),)) and scan.inputs == lf.Inputs(
        pet=scan.inputs.pet, pet_units="suv"
    )
    with pytest.raises(lf.Refusal, match="threshold needs a box"):
        lf.evaluate(table, click_only=True)


def test_evaluate_writes_tables_and_self_contained_report_sorted_by_dice(tmp_path, monkeypatch):
    monkeypatch.setattr(summaries, "GALLERY_SIZE", 3)
    write_cohort(tmp_path)
    rows = [make_row("best", "a", Site="wall"), make_row("poor", "b", truth="a-truth.nii.gz", Site="<i>free")]
    table = write_rows(
        tmp_path, [*rows, make_row("gone", Site="wall"), make_row("omitted", "b", Site="wall")]
    )

    lf.evaluate(table, tmp_path / "out", by="site", jobs=1)

    summary = read_rows(tmp_path / "out/summary.csv")
    assert [(s["group"], s["lesions"]) for s in summary] == [("all", "4"), ("<i>free", "1"), ("wall", "3")]
    assert float(summary[2]["dice_mean"]) == pytest.approx(2 / 3)
    assert [record["Site"] for record in read_rows(tmp_path / "out/results.csv")] == [
        "wall",
        "<i>free",
        "wall",
        "wall",
    ]
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert re.findall(r"<figcaption><b>(\w+)", page) == ["gone", "poor", "best"]
    assert re.findall(r'(?:src|href)="(\w+)', page) == ["data", "data"]
    assert "<svg" in page and "<i>free" not in page and str(tmp_path) not in page


def test_rerun_scores_only_new_methods_and_changed_cases(tmp_path, monkeypatch):
    table, calls, outline = write_cohort(tmp_path), [], threshold.outline
    first = lf.evaluate(table, tmp_path / "out", method="threshold", jobs=1)
    monkeypatch.setattr(threshold, "outline", lambda *args: calls.append(args[2].percent) or outline(*args))
    cohorts.write_image(tmp_path / "b-truth.nii.gz", cohorts.make_sphere_mask(-20, 4).astype(np.uint8))
    opened, open_scan = [], scoring.open_scan
    monkeypatch.setattr(scoring, "open_scan", lambda inputs: opened.append(inputs) or open_scan(inputs))

    rows = lf.evaluate(table, tmp_path / "out", method="threshold,threshold:percent=50", jobs=1)

    assert calls == [50, 40, 50] and len(opened) == 2
    assert rows[0] == first[0] and rows[2]["dice"] < 0.3
    assert (tmp_path / "out/report.html").read_text("utf-8").count("data:image") == 4


def test_summary_matches_scipy_and_resamples_by_scan():
    dice = np.random.default_rng(1).beta(8, 2, 60)
    rows = [{"case": str(n), "method": "m", "status": "ok", "dice": value} for n, value in enumerate(dice)]

    (summary,), (repeated,) = summarise(rows), summarise(rows * 9)

    expected = stats.bootstrap([dice], np.mean, method="percentile", random_state=0).confidence_interval
    assert (summary["dice_ci_low"], summary["dice_ci_high"]) == pytest.approx(expected, abs=0.003)
    assert summary["dice_sd"] == pytest.approx(stats.tstd(dice))
    assert summary["dice_p10"] == pytest.approx(stats.scoreatpercentile(dice, 10))
    assert repeated["dice_ci_low"] == pytest.approx(summary["dice_ci_low"])


@pytest.mark.parametrize("name", ["lung", "sarcoma", "stroke", "liver-sim"])
def test_dice_matches_public_scorer_on_batch_mask(tmp_path, shared, name):
    directory = shared / "data/cases" / name
    cells = read_rows(directory / "cases.csv")[0]
    cells |= {
        column: directory / cells[column] for column in ("pet", "ct", "dwi", "truth") if column in cells
    }
    table = write_rows(tmp_path, [cells | {"method": "threshold"}])

    (scored,), (measured,) = lf.evaluate(table), lf.batch(table, tmp_path / "out")

    mask = sitk.ReadImage(tmp_path / "out" / cells["case"] / "mask.nii.gz")
    expected = runpy.run_path(shared / "peers/score.py")["dice"](mask, sitk.ReadImage(cells["truth"]))
    assert scored["dice"] == pytest.approx(expected, abs=1e-4)
    if name == "liver-sim":
        error = measured["adc_mean_mm2_s"] / float(cells["true_adc_mm2_s"]) - 1
        assert scored["adc_error_percent"] == pytest.approx(100 * error)
