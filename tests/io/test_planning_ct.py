"""Selection of the planning CT and its respiratory phases among the series of a directory."""

import pydicom
import pytest

import lesionfield as lf
from lesionfield.io.planning_ct import read_planning_ct
from tests.support.outlines import make_ct_grid, write_ct

GE = ["MIP 0%-90%", "Ave-IP(10) 0%_90%", *(f"T={n}%,PR={n + 1}% -> {n + 3}%" for n in (50, 0, 25, 75))]
PHILIPS = ["Free breathing", *(f"4D Thorax, Gated, {percent}.0%" for percent in (50, 0, 25, 75))]
SIEMENS = [f"RespLow 3.0 B30f {phase}" for phase in ("25% Ex", "0% In", "100% In", "75% Ex")]
TEN_PHASES = [f"Gated {percent}%" for percent in range(0, 100, 10)]


def read_titled_series(directory, titles, series=None, phases=None):
    for number, title in enumerate(titles, 1):
        if not (directory / str(number)).exists():
            tags = {
                "SeriesNumber": number,
                "SeriesDescription": title,
                "SeriesInstanceUID": f"1.2.3.{number}",
            }
            write_ct(directory / str(number), make_ct_grid(shape=(5, 4, 4)), **tags)
    return read_planning_ct(directory, series, phases)


def read_series_numbers(*arguments):
    planning = read_titled_series(*arguments)
    return [int(scan.series_in_use[0].series) for scan in (planning.scan, *planning.phases)]


@pytest.mark.parametrize(
    ("titles", "expected"),
    [
        (GE, [2, 4, 5, 3, 6]),
        (PHILIPS[1:], [2, 2, 3, 1, 4]),
        (SIEMENS, [2, 2, 3, 4, 1]),
        ([f"ASIR 40% 4D {percent}%" for percent in (0, 25, 50, 75)], [1, 1, 2, 3, 4]),
        ([f"4D {percent}% ASiR-V 40%" for percent in (0, 25, 50, 75)], [1, 1, 2, 3, 4]),
        (["Chest"], [1]),
    ],
)
def test_phases_are_detected_and_sorted_by_description(tmp_path, titles, expected):
    assert read_series_numbers(tmp_path, titles) == expected


def test_ambiguous_planning_ct_requires_series(tmp_path):
    with pytest.raises(lf.Refusal, match=r'1: CT "Free breathing".*series='):
        read_series_numbers(tmp_path, PHILIPS)
    assert read_series_numbers(tmp_path, PHILIPS, "1") == [1, 3, 4, 2, 5]
    assert read_series_numbers(tmp_path, PHILIPS, "1", "none") == [1]
    assert read_series_numbers(tmp_path, PHILIPS, "2", "1,2") == [2, 1, 2]


def test_four_volumes_in_one_series_are_phases_and_two_are_ambiguous(tmp_path):
    def add_volume(number):
        directory = tmp_path / "4d" / str(number)
        write_ct(directory, make_ct_grid(shape=(5, 4, 4)), AcquisitionNumber=number)
        for path in directory.iterdir():
            file = pydicom.dcmread(path)
            file.SOPInstanceUID += f".{number}"
            file.save_as(path)

    add_volume(1), add_volume(2)
    with pytest.raises(lf.Refusal, match="several CTs"):
        read_planning_ct(tmp_path, None, None)
    add_volume(3), add_volume(4)
    ct, phases, *_ = read_planning_ct(tmp_path, None, None)
    assert phases[0] is ct and [phase.ct.series.frames[0].sop_instance_uid[-1] for phase in phases] == list(
        "1234"
    )


@pytest.mark.parametrize(
    "template", ["ASIR {}%", "{}% ASIR-V", "Chest dose {}%", "Cardiac {}%", "BestDiast {} %"]
)
def test_reconstruction_and_cardiac_percentages_are_not_phases(tmp_path, template):
    titles = [template.format(percent) for percent in (0, 25, 50, 75)]
    with pytest.raises(lf.Refusal) as error:
        read_titled_series(tmp_path, titles)
    assert error.value.code == "which-planning-ct"
    assert read_series_numbers(tmp_path, titles, "2") == [2]


@pytest.mark.parametrize("titles", [TEN_PHASES[:2], TEN_PHASES[::5], TEN_PHASES[:6], SIEMENS[1:3]])
def test_partial_cycle_is_rejected_unless_phases_are_listed(tmp_path, titles):
    with pytest.raises(lf.Refusal) as error:
        read_titled_series(tmp_path, titles)
    assert error.value.code == "incomplete-phases"
    assert read_series_numbers(tmp_path, titles, "1", "none") == [1]
    assert [flag.code for flag in read_titled_series(tmp_path, titles, "1", "1,2").phase_flags] == [
        "partial-cycle"
    ]


@pytest.mark.parametrize(("titles", "flag_count"), [(TEN_PHASES, 0), (TEN_PHASES[:5] + TEN_PHASES[6:], 1)])
def test_one_missing_phase_is_flagged(tmp_path, titles, flag_count):
    assert len(read_titled_series(tmp_path, titles).phase_flags) == flag_count


@pytest.mark.parametrize(
    ("title", "expected"),
    [("Average", True), ("MIP", True), ("Breath hold", False), ("Max inspiration", False), ("Chest", False)],
)
def test_only_average_or_projection_is_composite(tmp_path, title, expected):
    assert read_titled_series(tmp_path, [title, *PHILIPS[1:]], "1").is_composite == expected


@pytest.mark.parametrize(
    ("series", "phases", "code"), [("9", None, "no-such-series"), ("1", "1,9", "no-such-series")]
)
def test_unknown_series_is_rejected(tmp_path, series, phases, code):
    with pytest.raises(lf.Refusal) as error:
        read_titled_series(tmp_path, ["Chest"], series, phases)
    assert error.value.code == code
