"""`review`, and the same decisions as columns of a case table."""

import csv
import json
import shutil
from dataclasses import replace

import pytest

import lesionfield as lf
from lesionfield import phantoms
from lesionfield.export.tables import write_table
from lesionfield.phantoms import LUNG_NODULE as NODULE
from lesionfield.phantoms import LUNG_TUMOUR as TUMOUR
from tests.support.courses import read_course_table, run_cli

HOT = replace(NODULE, diameter_mm=26, suv=14)
NEW = replace(TUMOUR, name="new", centre=(-78, -18, 70), diameter_mm=24)
CASES = [{"case": case, "patient": "p", "input": case} for case in ("before", "after")]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A batch of two PETs, in which the tumour halves, a hotter region stays, and a third one appears."""
    directory = tmp_path_factory.mktemp("study")
    for day, name, tumours in (
        (0, "before", [TUMOUR, HOT]),
        (30, "after", [TUMOUR.treated(suv=0.5), HOT, NEW]),
    ):
        transform = phantoms.make_rigid_transform((0, 0, 15))
        scan = phantoms.simulate_lung_pet_ct(
            day, size="small", tumours=tumours, motion=transform, day=day
        ).scan
        phantoms.write_dicom(replace(scan, ct=None), directory / name)
    run_batch(directory, [{}, {}])
    return directory


@pytest.fixture
def directory(study, tmp_path):
    return shutil.copytree(study, tmp_path / "study")


def run_batch(directory, cells, output="out"):
    """Run `batch` with the extra `cells` of each case, and return the rows of `totals.csv`."""
    write_table(directory / "cases.csv", [case | extra for case, extra in zip(CASES, cells, strict=True)])
    lf.batch(directory / "cases.csv", directory / output, find=True, jobs=1)
    return read_rows(directory / output / "totals.csv")


def read_rows(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def test_review_updates_result_course_and_batch_and_is_repeated_by_table(directory):
    output = directory / "out"
    assert "Review: accepted" in run_cli("review", output / "before", "--exclude", "2", "--accept")
    record = json.loads((output / "before/result.json").read_bytes())
    assert ([lesion["name"] for lesion in record["lesions"]], record["review"]) == (["lesion 1"], "accepted")
    (proposed,) = (
        name
        for (name, _), row in read_course_table(output / "p-course").items()
        if row["status"] == "proposed"
    )
    lf.review(output / "p-course/visit-1", exclude=proposed, accept=True)
    run_cli("follow", output / "p-course", "--new-lesions", "no")
    totals = read_rows(output / "totals.csv")
    assert [(row["lesions"], row["review"]) for row in totals] == [("1", "accepted")] * 2
    assert totals[1]["percist"] == "partial metabolic response"

    decisions = read_rows(output / "decisions.csv")
    for name in ("out", "rerun"):
        for row, expected in zip(run_batch(directory, decisions, name), totals, strict=True):
            assert row | {"corrected": ""} == expected | {"corrected": ""}
    assert read_rows(directory / "rerun/decisions.csv") == decisions


def test_changed_cells_replace_earlier_decisions(directory):
    undecided = read_rows(directory / "out/totals.csv")
    decided = run_batch(
        directory, [{"exclude_lesions": "Lesion 2", "review": "Accept"}, {"new_lesions": "yes"}]
    )
    assert (decided[0]["lesions"], decided[0]["review"]) == ("1", "accepted")
    assert decided[1]["percist"] == "progressive metabolic disease"
    assert run_batch(directory, [{}, {}]) == undecided


@pytest.mark.parametrize(
    ("cells", "statuses"),
    [
        ([{"review": "checked by me"}, {}], ["failed", "ok"]),
        ([{}, {"exclude_lesions": "9"}], ["ok", "failed"]),
    ],
)
def test_invalid_cell_fails_its_case(directory, cells, statuses):
    assert [row["status"] for row in run_batch(directory, cells)] == statuses


def test_acceptance_of_other_outlines_is_not_applied(directory):
    assert run_batch(directory, [{"review": "accepted 0123abcd"}, {}])[0]["review"] == ""


def test_exclusion_is_reversible_and_removes_acceptance(directory):
    path = directory / "out/before"
    original = lf.review(path, accept=True)
    assert lf.review(path, exclude=original.lesions[1].tracking_id).review is None
    assert (
        lf.review(path, exclude="lesion 2", include=1).totals()["volume_ml"] < original.totals()["volume_ml"]
    )
    assert lf.review(path, include=[2], accept=True).rows() == original.rows()
    assert lf.review(path, clear=True).review is lf.load(path).review is None


@pytest.mark.parametrize(
    ("path", "options", "code"),
    [
        ("before", {"accept": True, "reject": True}, "contradictory-decisions"),
        ("before", {"exclude": "2", "include": "lesion 2"}, "contradictory-decisions"),
        ("before", {"exclude": [1, "heart"], "accept": True}, "no-such-lesion"),
        ("p-course", {"accept": True}, "holds-course"),
        ("absent", {"accept": True}, "not-a-result"),
    ],
)
def test_invalid_decisions_change_nothing(study, path, options, code):
    before = (study / "out/before/result.json").read_bytes()
    with pytest.raises(lf.Refusal) as error:
        lf.review(study / "out" / path, **options)
    assert error.value.code == code
    assert (study / "out/before/result.json").read_bytes() == before
