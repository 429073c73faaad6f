import re
from xml.etree import ElementTree

import pytest

import lesionfield as lf
from lesionfield.cohort.cohort_summary import CohortSummary
from tests.support.cohorts import make_row, read_rows, write_cohort, write_rows

PARTIAL, PROGRESSIVE = "partial metabolic response", "progressive metabolic disease"


def make_total(case, volume_ml=None, status="ok", **cells):
    row = {"case": case, "status": status, "lesions": 2, "reviewed": True, **cells}
    return row | ({} if volume_ml is None else {"volume_ml": volume_ml})


def make_visit(case, change, percist, **cells):
    return make_total(case, 1, total_volume_change_percent=change, percist=percist, percist_note="x", **cells)


def read_section(directory, title):
    """Return the table of the section `title` by row label."""
    page = (directory / "summary.html").read_text("utf-8")
    table = page.split(f"<h3>{title}</h3>")[1].split("</table>")[0].split("</thead>")[1]
    rows = (re.findall(r"<t[hd]>(.*?)</t[hd]>", row) for row in table.split("<tr>")[1:])
    return {label: cells for label, *cells in rows}


@pytest.fixture
def summary_directory(tmp_path):
    totals = [
        make_total("a0", 10.04, arm="A"),
        make_visit("a1", "30", PROGRESSIVE),
        make_visit("a2", "-80.26", PARTIAL),
        make_total("b0", 30, arm="A"),
        make_visit("b1", "-50", PARTIAL),
        make_total("b2", status="failed"),
        make_total("c0", 900, "rejected", arm="<B>"),
        make_visit("c1", "-99", PARTIAL),
        make_total("d0", 5, arm="<B>"),
        make_visit("d1", "535", PROGRESSIVE),
        make_total("undecided", arm="A", volume_min_ml=40, volume_max_ml=400),
    ]
    patients = [[row["case"] for row in totals if re.fullmatch(rf"{name}\d", row["case"])] for name in "abcd"]
    CohortSummary(totals, [], [], patients, ["arm"], "arm").write_files(tmp_path)
    return tmp_path


def test_distribution_has_baselines_only_and_bounds_undecided_totals(summary_directory):
    rows = read_section(summary_directory, "Total volume")
    assert {label: cells[:2] for label, cells in rows.items()} == {
        "A": ["2", "20.0 mL"],
        "&lt;B&gt;": ["1", "5.0 mL"],
        "A, without undecided regions": ["3", "30.0 mL"],
        "A, with undecided regions": ["3", "30.0 mL"],
    }
    assert rows["A, with undecided regions"][3] == "10.0 to 400.0"


def test_failed_last_visit_or_rejected_baseline_is_not_evaluable(summary_directory):
    counts = [
        [int(cell.split()[0]) for cell in cells]
        for cells in read_section(summary_directory, "PERCIST response").values()
    ]
    assert counts == [[2, 0, 0, 1, 0, 0, 1], [2, 0, 0, 0, 0, 1, 1]]
    changes = read_section(summary_directory, "Change in total volume")
    assert [cells[:2] for cells in changes.values()] == [["1", "−80.3 %"], ["1", "535.0 %"]]


def test_figures_are_standalone_svg_and_waterfall_bars_point_from_zero(summary_directory):
    figures = {path.stem: ElementTree.parse(path) for path in (summary_directory / "figures").iterdir()}
    assert figures.keys() == {"percist", "total_volume_change_percent", "lesions", "volume_ml"}
    waterfall = figures["total_volume_change_percent"]
    bars = [path.get("d") for path in waterfall.iterfind(".//{*}path[@class='bars']")]
    fall, rise = (
        float(top) - float(zero) for bar in bars for zero, top in re.findall(r"M\S+ ([\d.]+)V([\d.]+)", bar)
    )
    assert fall / rise == pytest.approx(-80.26 / 200, abs=0.01)
    assert {"<B>", "Patients (n = 2), 1 clipped at +200%"} <= {
        text.text for text in waterfall.iterfind(".//{*}text")
    }


def test_table_is_rounded_and_omits_rejected_numbers(summary_directory):
    rows = {row["case"]: row for row in read_rows(summary_directory / "summary.csv")}
    assert (rows["a0"]["volume_ml"], rows["a2"]["total_volume_change_percent"]) == ("10", "-80")
    assert (rows["c0"]["status"], rows["c0"]["volume_ml"], rows["undecided"]["volume_max_ml"]) == (
        "rejected",
        "",
        "400",
    )


def test_grouping_by_visit_shows_every_visit_and_lesion_changes(tmp_path):
    totals = [make_total(f"a{day}", 9 - day, visit=f"day {day}") for day in (0, 4, 8)]
    lesions = [
        {"case": "a0", "lesion": "m", "status": "ok", "adc_mean_mm2_s": 0.00101234, "adc_p25_mm2_s": 1}
    ]
    courses = [
        {"case": "a4", "status": "found", "adc_change_percent": "14", "exceeds_qiba": "no"},
        {"case": "a8", "status": "found", "adc_change_percent": 70.0, "exceeds_qiba": "yes"},
        {"case": "a8", "status": "not found", "adc_change_percent": "", "exceeds_qiba": ""},
    ]
    CohortSummary(totals, lesions, courses, [["a0", "a4", "a8"]], ["visit"], "visit").write_files(tmp_path)

    assert [cells[1] for cells in read_section(tmp_path, "Total volume").values()] == [
        "9.0 mL",
        "5.0 mL",
        "1.0 mL",
    ]
    assert read_section(tmp_path, "ADC response")["day 8"] == ["2", "1 (50%)", "0 (0%)", "0 (0%)", "1 (50%)"]
    assert "Without a value: 1 not found" in (tmp_path / "summary.html").read_text("utf-8")
    (row,) = read_rows(tmp_path / "summary-lesions.csv")
    assert row["adc_mean_mm2_s"] == "0.00101" and "adc_p25_mm2_s" not in row


def test_mixed_cohort_counts_each_patient_under_its_modality(tmp_path):
    totals = [
        make_total("pet0", 9),
        make_visit("pet1", -50, PARTIAL),
        make_total("mr0", 9),
        make_total("mr1", 9),
    ]
    lesions = [{"case": "mr0", "lesion": "m", "status": "ok", "adc_mean_mm2_s": 0.001}]
    courses = [
        {"case": "pet1", "status": "found", "exceeds_qiba": "yes"},
        {"case": "mr1", "status": "found", "adc_change_percent": 70, "exceeds_qiba": "yes"},
    ]
    CohortSummary(totals, lesions, courses, [["pet0", "pet1"], ["mr0", "mr1"]]).write_files(tmp_path)
    assert [read_section(tmp_path, f"{kind} response")["all"][0] for kind in ("PERCIST", "ADC")] == ["1", "1"]


@pytest.mark.parametrize(
    "cells", [{"status": "failed"}, {"volume_ml": 0}, {"volume_min_ml": 0, "volume_max_ml": 9}]
)
def test_summary_of_single_case_without_usable_total(tmp_path, cells):
    CohortSummary([make_total("a", **cells)], []).write_files(tmp_path)
    assert (tmp_path / "figures/volume_ml.svg").exists() == ("status" not in cells)


def test_batch_summary_follows_reviews_and_keeps_edited_figure(tmp_path):
    write_cohort(tmp_path)
    table, out = write_rows(tmp_path, [make_row("a", Arm="x"), make_row("b", Arm="y")]), tmp_path / "out"
    lf.batch(table, out, by="arm", jobs=1)
    assert [cells[0] for cells in read_section(out, "Total volume").values()] == ["1", "1"]
    (out / "figures/volume_ml.svg").write_text("edited")

    lf.set_review(out, "b", "rejected")
    assert not (out / "figures/suv_max.svg").exists() and not (out / "summary.html").exists()
    lf.update_tables(out)

    assert {group: cells[0] for group, cells in read_section(out, "Total volume").items()} == {
        "x": "1",
        "y": "0",
    }
    assert (out / "figures/kept-volume_ml.svg").read_text() == "edited"
    lf.set_review(out, "a", "rejected")
    lf.update_tables(out)
    assert [path.name for path in (out / "figures").iterdir()] == ["kept-volume_ml.svg"]
    with pytest.raises(lf.Refusal, match="no column site"):
        lf.batch(table, out, by="site")
