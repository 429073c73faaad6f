import itertools

import pytest

import lesionfield as lf
from lesionfield import phantoms
from lesionfield.cohort import visit_grouping
from lesionfield.cohort.visit_order import DatedVisit, interpret_labels, sort_visits
from tests.support.cohorts import read_rows, write_rows, write_scan


def sort_labels(labels, times=(), other_labels=()):
    visits = [DatedVisit(str(n), *pair) for n, pair in enumerate(itertools.zip_longest(labels, times))]
    return [visit.label for visit in sort_visits(visits, interpret_labels([*labels, *other_labels]))]


@pytest.mark.parametrize(
    "text",
    [
        "day 14; week 10",
        "week 2; month 1; 6 weeks; 1 year",
        "Day 0; 48 h; D+7; wk_2; 1,5 months; M12",
        "screening; Baseline; week 8",
        "day -7; baseline; day 7",
        "D-7; D14",
        "baseline; day-4; day-11",
        "pre-treatment; interim; End of treatment; follow-up",
        "baseline; follow-up 1; follow-up 2",
        "1; 2; 10",
        "visit-2; Visit-10",
        "V1; v 1.5; V2",
        "C1D15; cycle 2 day 1; C10D1",
        "29/04/2024; 02/06/2024; 15/01/2025",
        "4/29/2024; 6/2/2024; 1/15/2025",
        "29.04.2024; 2024-06-02 00:00:00; 15 Jan 2025",
        "April 29, 2024; 2-Jun-24; Jan 2025",
        "04.2024; 01.2025",
        "29042024; 02062024",
        "20240429; 20240602",
        "01/02/2024; 03/04/2024",
        "45411; 45445",
    ],
)
def test_labels_sort_chronologically_from_any_row_order(text):
    expected = text.split("; ")
    for labels in itertools.islice(itertools.permutations(expected), 0, None, max(len(expected) ** 2 - 9, 1)):
        assert sort_labels(labels) == expected


@pytest.mark.parametrize(
    "text",
    [
        "01/04/2024; 03/02/2024",
        "week 4; month 1",
        "cycle 2; day 14",
        "2; week 8",
        "Tag 14; Woche 10",
        "D-7; D1",
        "4 weeks before; 2 weeks before",
        "29.04; 02.05",
        "baseline; 2024-04-29",
        "relapse; interim",
        "1; 1",
        "1; ",
    ],
)
def test_ambiguous_labels_are_refused_without_dates_and_follow_dates(text):
    labels = text.split("; ")
    with pytest.raises(lf.Refusal) as raised:
        sort_labels(labels)
    assert raised.value.code == "ambiguous-visit-order"
    assert sort_labels(labels, [0, 56]) == labels and sort_labels(labels, [56, 0]) == labels[::-1]


def test_another_patients_date_resolves_day_and_month():
    labels = ["01/04/2024", "03/02/2024"]
    assert sort_labels(labels, other_labels=["29/04/2024"]) == labels[::-1]
    assert sort_labels(labels, other_labels=["04/29/2024"]) == labels


@pytest.mark.parametrize("labels", [["day 14", "week 10"], ["1", "2"], ["29/04/2024", "02/06/2024"]])
def test_labels_that_contradict_dates_are_refused(labels):
    with pytest.raises(lf.Refusal) as raised:
        sort_labels(labels, [56, 0])
    assert raised.value.code == "visit-order-conflict" and labels[0] in str(raised.value)


def test_time_of_day_only_breaks_ties():
    assert sort_labels(["week 8", "week 0"], [0.4, 0.6]) == ["week 0", "week 8"]
    assert sort_labels(["retest", "test"], [0.6, 0.4]) == ["test", "retest"]


def test_unlabelled_visits_follow_dates_and_otherwise_table_order():
    for times, expected in (((56, 0), "ba"), ((None, None), "ab"), ((56, None, 0), "bca")):
        visits = [DatedVisit(case, "", time) for case, time in zip("abc", times, strict=False)]
        assert "".join(visit.case for visit in sort_visits(visits, interpret_labels([""]))) == expected


def run_visits(tmp_path, labels, column):
    rows = [{"case": case, column: case, "patient": "P", "visit": label} for case, label in labels.items()]
    table = write_rows(tmp_path, [row | {"same_patient": "yes"} for row in rows])
    lf.batch(table, tmp_path / "out", find=True, min_ml=1, pet_units="suv", jobs=1)
    return {row["case"]: row for row in read_rows(tmp_path / "out/totals.csv")}


def test_batch_takes_baseline_from_dates_and_refuses_contradicting_labels(tmp_path, monkeypatch):
    treated = phantoms.LUNG_TUMOUR.treated(diameter=0.6, suv=0.8)
    for name, options in {"early": {}, "late": {"tumours": (treated,), "day": 56}}.items():
        phantoms.write_dicom(phantoms.simulate_lung_pet_ct(size="small", **options).scan, tmp_path / name)

    totals = run_visits(tmp_path, {"late": "week 10", "early": "day 14"}, "input")

    assert totals["late"]["day"] == "56" and float(totals["late"]["total_volume_change_percent"]) < -60
    monkeypatch.delattr(visit_grouping, "read_scan")  # the intervals are cached
    assert run_visits(tmp_path, {"late": "", "early": ""}, "input")["late"]["day"] == "56"
    for row in run_visits(tmp_path, {"late": "week 2", "early": "month 1"}, "input").values():
        assert (row["status"], row["volume_ml"]) == ("failed", "") and "contradicts" in row["error"]


def test_batch_orders_undated_scans_by_label_and_reorders_after_relabelling(tmp_path):
    names = [f"{radius_mm}.nii.gz" for radius_mm in (10, 9, 8)]
    for radius_mm in (10, 9, 8):
        write_scan(tmp_path, str(radius_mm), radius_mm)
    for later_labels, expected in ((["week 10", "month 1"], ["2", "1"]), (["week 3", "month 1"], ["1", "2"])):
        labels = dict(zip(names, ["day 14", *later_labels], strict=True))
        totals = run_visits(tmp_path, dict(reversed(labels.items())), "pet")
        assert [totals[name]["result_folder"][-1] for name in names[1:]] == expected
        last_change = float(totals[names[expected.index("2") + 1]]["total_volume_change_percent"])
        assert f"<td>−{-last_change:.1f} %</td>" in (tmp_path / "out/summary.html").read_text("utf-8")
        assert float(totals[names[2]]["total_volume_change_percent"]) < -30
