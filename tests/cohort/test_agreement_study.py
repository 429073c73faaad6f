"""Several readers in `compare`, and existing masks and readers in `evaluate`."""

import itertools
import re
from statistics import fmean, median, stdev

import numpy as np
import pytest
import SimpleITK as sitk
from click.testing import CliRunner
from medpy import metric

import lesionfield as lf
from lesionfield.cli import main
from tests.support.cohorts import make_row, make_sphere_mask, read_rows, write_image, write_rows, write_scan

READERS = [make_sphere_mask(x_mm, radius_mm) for x_mm, radius_mm in ((-20, 7), (-18, 8), (-22, 9), (-20, 11))]


@pytest.fixture
def reader_paths(tmp_path):
    write_scan(tmp_path, "a")
    paths = [tmp_path / f"reader{number}.nii.gz" for number in range(1, 5)]
    for path, mask in zip(paths, READERS, strict=True):
        write_image(path, mask.astype("u1"))
    return paths


def read_mask(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path)) > 0


@pytest.mark.parametrize(
    ("count", "min_readers", "votes"), [(4, None, 2), (3, None, 2), (4, 3, 3), (2, 2, 2)]
)
def test_compare_scores_each_pair_and_writes_consensus(tmp_path, reader_paths, count, min_readers, votes):
    path = tmp_path / "consensus.nii.gz"
    before = set(tmp_path.iterdir())
    scores = lf.compare(*reader_paths[:count], consensus=path, min_readers=min_readers)

    expected = [metric.dc(*pair) for pair in itertools.combinations(READERS[:count], 2)]
    consensus = sum(READERS[:count]) >= votes
    assert [pair["dice"] for pair in scores["pairs"]] == pytest.approx(expected)
    assert scores["mean_dice"] == pytest.approx(fmean(expected)) and ("dice" in scores) == (count == 2)
    assert scores["readers"][1]["consensus_dice"] == pytest.approx(metric.dc(READERS[1], consensus))
    np.testing.assert_array_equal(read_mask(path), consensus)
    assert set(tmp_path.iterdir()) - before == {path}


def test_consensus_of_cropped_and_flipped_masks_is_in_patient_coordinates(tmp_path, reader_paths):
    first, second, third = (sitk.ReadImage(path) for path in reader_paths[:3])
    outlines = first[6:15, 6:15, 6:15], second[:17, 3:, :], sitk.DICOMOrient(third[:16, :, :], "RAS")
    lf.compare(*outlines, consensus=tmp_path / "consensus.nii.gz", min_readers=1)

    written = sitk.Resample(
        sitk.ReadImage(tmp_path / "consensus.nii.gz"), first, interpolator=sitk.sitkNearestNeighbor
    )
    np.testing.assert_array_equal(sitk.GetArrayFromImage(written), sum(READERS[:3]) >= 1)


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"consensus": "reader2.nii.gz", "overwrite": True}, "replaces-input"),
        ({"consensus": "a-truth.nii.gz"}, "different-result"),
        ({"consensus": "consensus.png"}, "bad-consensus-path"),
        ({"consensus": "consensus.nii.gz", "roi": ["1"] * 4 + ["2"], "min_readers": 5}, "empty-consensus"),
        ({"min_readers": 6}, "bad-min-readers"),
        ({"roi": ["1", "1"]}, "too-many-rois"),
    ],
)
def test_invalid_consensus_is_refused_without_writing(tmp_path, reader_paths, monkeypatch, options, code):
    monkeypatch.chdir(tmp_path)
    write_image(tmp_path / "other.nii.gz", 2 * make_sphere_mask(20, 6).astype("u1"))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(lf.Refusal) as raised:
        lf.compare(*reader_paths, "other.nii.gz", **options)
    assert raised.value.code == code and {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_compare_command_prints_all_pairs(tmp_path, reader_paths):
    result = CliRunner().invoke(
        main,
        [
            "compare",
            *map(str, reader_paths),
            "--pet",
            str(tmp_path / "a.nii.gz"),
            "-o",
            str(tmp_path / "all.png"),
        ],
    )
    assert re.findall(r"(?m)^(\w-\w): Dice", result.stdout) == ["A-B", "A-C", "A-D", "B-C", "B-D", "C-D"]
    assert "at least 2 of 4" in result.stdout and (tmp_path / "all.png").is_file()


@pytest.mark.parametrize("scan_cells", [{}, {"pet": "a.nii.gz", "pet_units": "suv"}])
def test_evaluate_scores_existing_masks_with_limits_of_agreement(tmp_path, reader_paths, scan_cells):
    write_image(tmp_path / "empty.nii.gz", 0 * READERS[0].astype("u1"))
    masks = [*(path.name for path in reader_paths), "empty.nii.gz", ""]
    rows = [
        {"case": n, "mask": mask, "truth": "a-truth.nii.gz", "roi": 1} | scan_cells
        for n, mask in enumerate(masks)
    ]

    rows = lf.evaluate(write_rows(tmp_path, rows), tmp_path / "out", jobs=1)

    truth = make_sphere_mask(-20, 8)
    assert [row["dice"] for row in rows] == pytest.approx(
        [*(metric.dc(mask, truth) for mask in READERS), 0, 0]
    )
    assert rows[0].get("suv_max") == (10 if scan_cells else None)
    (summary,) = read_rows(tmp_path / "out/summary.csv")
    assert [summary[key] for key in ("method", "lesions", "failed", "no_lesion")] == ["mask", "6", "1", "1"]
    differences = [200 * (mask.sum() - truth.sum()) / (mask.sum() + truth.sum()) for mask in READERS]
    assert float(summary["volume_difference_percent_limit_high"]) == pytest.approx(
        fmean(differences) + 1.96 * stdev(map(float, differences))
    )
    assert "Bland-Altman" in (tmp_path / "out/report.html").read_text("utf-8")


def test_roi_selects_from_label_map_and_leaves_single_mask_whole(tmp_path, reader_paths):
    write_image(tmp_path / "right.nii.gz", make_sphere_mask(20, 6).astype("u1"))
    cells = {"case": "a", "truth": "a-truth.nii.gz", "roi": 2}
    masks = [{"mask": "right.nii.gz"}, {"mask": "a-truth.nii.gz"}, {"mask": "a-truth.nii.gz", "mask_roi": 1}]
    rows = lf.evaluate(write_rows(tmp_path, [cells | mask for mask in masks]), jobs=1)
    assert [row["dice"] for row in rows] == [1, 1, 0]


def test_evaluate_sets_method_beside_readers(tmp_path, reader_paths):
    cells = {"truth": "", "reader_masks": "reader*.nii.gz"}
    rows = [
        make_row("a", mask="reader1.nii.gz", **cells),
        make_row("missed", "a", settings="suv=50", **cells),
        make_row("single", "a", reader_masks="reader1.nii.gz"),
    ]

    method, mask, missed, single = lf.evaluate(write_rows(tmp_path, rows), tmp_path / "out", jobs=1)

    outline = make_sphere_mask(-20, 8)
    between = fmean(metric.dc(*pair) for pair in itertools.combinations(READERS, 2))
    assert method["dice"] == pytest.approx(metric.dc(outline, sum(READERS) >= 2))
    assert method["with_readers_dice"] == pytest.approx(fmean(metric.dc(outline, mask) for mask in READERS))
    assert [row["between_readers_dice"] for row in (method, mask, missed)] == pytest.approx([between] * 3)
    assert (missed["status"], missed["dice_above_readers"]) == ("no-lesion", pytest.approx(-between))
    assert mask["method"] == "mask" and "two or more" in single["error"]
    assert "Beside the readers" in (tmp_path / "out/report.html").read_text("utf-8")
    assert {"volume_threshold.svg", "readers_dice_mask.svg"} < {
        path.name for path in (tmp_path / "out/figures").iterdir()
    }
    assert "reader1" not in (tmp_path / "out/results.csv").read_text()


def test_four_radiologists_give_published_consensus_and_agreement(shared, tmp_path):
    dice = []
    for directory in sorted((shared / "data/lung-nodules").glob("*/"))[::4]:
        paths = sorted(directory.glob("reader*.nii.gz"))
        scores = lf.compare(*paths, consensus=tmp_path / "consensus.nii.gz", overwrite=True)
        np.testing.assert_array_equal(
            read_mask(tmp_path / "consensus.nii.gz"), read_mask(directory / "consensus.nii.gz")
        )
        dice += [pair["dice"] for pair in scores["pairs"]]
    assert median(dice) == pytest.approx(0.83, abs=0.03)
