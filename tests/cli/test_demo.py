import csv

import pytest
from click.testing import CliRunner

import lesionfield as lf
from lesionfield.cli import main


def test_demo_segments_and_tracks_phantoms_and_reruns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = lf.demo()
    for name, result in first.results.items():
        assert all(
            truth.dice(lesion.mask) > 0.8
            for truth, lesion in zip(first.phantoms[name].truths, result.lesions, strict=True)
        )
    with (tmp_path / "lesionfield-demo/liver-course/course.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["visit"] != "baseline"]
    assert [float(row["adc_change_percent"]) for row in rows[:3]] == pytest.approx([14, 38, 70], abs=8)
    assert [row["status"] for row in rows] == ["found"] * 5 + ["not found"]
    for unchanged in rows[3:5]:  # the satellite, which a baseline slice intersects at its centre
        low, estimate, high = (
            float(unchanged[f"volume_change{end}_percent"]) for end in ("_low", "", "_high")
        )
        assert abs(estimate) < 6 and low < 0 < high

    rerun = CliRunner().invoke(main, ["demo"])
    assert rerun.exit_code == 0, rerun.output
    assert "overlay.png" in rerun.output
