"""A DWI split into overlapping stations with different gains reads like the unsplit DWI."""

import itertools

import numpy as np
import pytest

import lesionfield as lf
from lesionfield import phantoms
from lesionfield.measurement import adc_map
from lesionfield.model import Grid
from tests.support import dicom

LONG_GRID = Grid.of((20, 12, 10), (5.0, 2.0, 2.5), (-10.0, -20.0, 30.0))
B_VALUES = (50, 800)
SLABS, GAINS = ((0, 9), (6, 15), (12, 20)), (1.0, 1.6, 0.7)
SERIES_NUMBERINGS = {
    "one series": lambda station, b: 5,
    "a series per station": lambda station, b: 7 - station,
    "a series per b-value": lambda station, b: 5 + b,
    "a series for each": lambda station, b: 5 + 2 * station + b,
}


def make_body_signal(grid, b):
    """Return the signal at `b` on `grid`: smooth along the slice axis, with a position-dependent ADC."""
    heights_mm = grid.to_patient([(k, 0, 0) for k in range(grid.shape[0])])[:, 2, None, None]
    return (
        dicom.make_pattern(LONG_GRID)[0] * (1 + heights_mm / 400) * np.exp(-b * (0.6e-3 + heights_mm * 1e-5))
    )


def split_into_stations(get_signal, grid, b_values, slabs, get_series_number, gains=GAINS):
    """Return the slices of all `slabs`, shuffled and without instance numbers."""
    slices = []
    for (station, (start, stop)), (index, b) in itertools.product(enumerate(slabs), enumerate(b_values)):
        slab = Grid.of(
            (round(stop - start), *grid.shape[1:]), grid.spacing_mm, grid.to_patient((start, 0, 0)), grid.axes
        )
        series = get_series_number(station, index)
        slices += dicom.make_series(
            "MR", gains[station] * get_signal(slab, b), slab,
            number=series, SeriesInstanceUID=f"1.2.5.{series}", DiffusionBValue=float(b),
        )  # fmt: skip
    np.random.default_rng(0).shuffle(slices)
    return dicom.set_attributes(slices, InstanceNumber=None)


def assert_joined(scan, rtol):
    assert (
        scan.grid.corners()[:, 2].max() == pytest.approx(125, abs=2.6)
        and scan.grid.origin == LONG_GRID.origin
    )
    assert [image.b for image in scan.dwi] == list(B_VALUES) and "stations-joined" in dicom.get_flag_codes(
        scan
    )
    for image in scan.dwi:
        assert not image.volume.missing_slices
        np.testing.assert_allclose(image.volume.array, make_body_signal(scan.grid, image.b), rtol=rtol)


@pytest.mark.parametrize("layout", SERIES_NUMBERINGS)
@pytest.mark.parametrize(
    "slabs",
    [SLABS, ((0, 8), (7, 14), (13, 20)), ((0, 9), (6.4, 15.4), (11.7, 19.7))],
    ids=["three", "one", "between"],
)
def test_stations_are_joined(slabs, layout, tmp_path):
    dicom.save_datasets(
        split_into_stations(make_body_signal, LONG_GRID, B_VALUES, slabs, SERIES_NUMBERINGS[layout]), tmp_path
    )
    assert_joined(dicom.read_paths(tmp_path), rtol=0.01)


def test_abutting_stations_are_joined_with_series_uid_per_frame(tmp_path):
    dicom.save_datasets(
        split_into_stations(
            make_body_signal,
            LONG_GRID,
            B_VALUES,
            ((0, 8), (8, 20)),
            SERIES_NUMBERINGS["a series per station"],
        ),
        tmp_path,
    )
    assert_joined(scan := dicom.read_paths(tmp_path), rtol=0.02)
    frames = scan.dwi[0].volume.series.frames
    assert [frame.series_uid for frame in frames] == ["1.2.5.7"] * 8 + ["1.2.5.6"] * 12


def test_fading_stations_are_separated_by_acquisition_time(tmp_path):
    for time, start, fade in (("101500", 0, np.s_[-1]), ("101000", 8, np.s_[0])):

        def make_fading_signal(grid, b, fade=fade):
            values = make_body_signal(grid, b)
            values[fade] *= 0.7
            return values

        slices = split_into_stations(
            make_fading_signal, LONG_GRID, B_VALUES, [(start, start + 12)], SERIES_NUMBERINGS["one series"]
        )
        dicom.save_datasets(dicom.set_attributes(slices, AcquisitionTime=time), tmp_path)
    assert_joined(dicom.read_paths(tmp_path), rtol=0.01)


def test_station_with_in_plane_offset_preserves_position(tmp_path):
    offset_grid = Grid.of(LONG_GRID.shape, LONG_GRID.spacing_mm, LONG_GRID.to_patient((0, 2, 0)))

    def make_shifted_signal(grid, b):
        return np.roll(make_body_signal(grid, b), -2, axis=1)

    for signal, grid, slab in (
        (make_body_signal, LONG_GRID, (0, 12)),
        (make_shifted_signal, offset_grid, (8, 20)),
    ):
        dicom.save_datasets(
            split_into_stations(signal, grid, B_VALUES, [slab], SERIES_NUMBERINGS["one series"]), tmp_path
        )
    for image in dicom.read_paths(tmp_path).dwi:
        np.testing.assert_allclose(
            image.volume.sample(LONG_GRID)[:, 2:], make_body_signal(LONG_GRID, image.b)[:, 2:], rtol=0.01
        )


def test_explicitly_selected_stations_retain_all_slices(tmp_path):
    dicom.save_datasets(
        split_into_stations(
            make_body_signal, LONG_GRID, B_VALUES, SLABS, SERIES_NUMBERINGS["a series per station"]
        ),
        tmp_path / "in",
    )
    lf.convert(tmp_path / "in", dwi="6,7", out=tmp_path / "out")
    assert lf.read(dwi=tmp_path / "out/dwi.nii.gz").grid.shape[0] == 15
    disjoint = dicom.read_paths(tmp_path / "in", dwi="5,7")
    assert disjoint.grid.shape[0] == 20 and disjoint.dwi[0].volume.missing_slices == (9, 10, 11)


def test_non_consecutive_stations_are_not_joined(tmp_path):
    per_station = SERIES_NUMBERINGS["a series per station"]
    dicom.save_datasets(
        split_into_stations(make_body_signal, LONG_GRID, B_VALUES, ((0, 6), (12, 20)), per_station),
        tmp_path / "far apart",
    )
    dicom.save_datasets(
        split_into_stations(make_body_signal, LONG_GRID, B_VALUES, ((0, 9), (6, 15), (6, 15)), per_station),
        tmp_path / "one repeated",
    )
    other_b = split_into_stations(make_body_signal, LONG_GRID, (0, 500), SLABS[1:2], lambda *_: 6)
    dicom.save_datasets(
        split_into_stations(make_body_signal, LONG_GRID, B_VALUES, SLABS[:1], per_station) + other_b,
        tmp_path / "other b-values",
    )
    assert {dicom.get_error_code(directory) for directory in tmp_path.iterdir()} == {"open-choice"}
    assert dicom.get_error_code(tmp_path / "other b-values", dwi="6,7") == "unlike-stations"


@pytest.mark.parametrize("layout", ["one series", "a series per station"])
def test_adc_map_stations_are_joined_without_gain(layout, tmp_path):
    def make_adc(grid, _):
        return np.log(make_body_signal(grid, 0) / make_body_signal(grid, 1000)) * 1000

    slices = split_into_stations(
        make_adc, LONG_GRID, [0], SLABS, SERIES_NUMBERINGS[layout], gains=(1, 1.01, 1)
    )
    dicom.save_datasets(
        dicom.set_attributes(slices, ImageType=["DERIVED", "PRIMARY", "DIFFUSION", "ADC"]), tmp_path
    )
    np.testing.assert_allclose(
        dicom.read_paths(tmp_path).adc.array, make_adc(LONG_GRID, 0) * 1e-6, rtol=0.011
    )


@pytest.mark.parametrize("layout", ["one series", "a series per station"])
def test_lesion_across_station_boundary_preserves_volume_and_adc(layout, tmp_path):
    liver = phantoms.simulate_liver_dwi(size="small")
    original, click = liver.scan, liver.click
    seam = original.grid.nearest(click)[0]
    slabs = (0, seam + 2), (seam - 1, original.grid.shape[0])

    def sample_signal(slab, b):
        return original.b_image(b).volume.sample(slab)

    dicom.save_datasets(
        split_into_stations(
            sample_signal,
            original.grid,
            [image.b for image in original.dwi],
            slabs,
            SERIES_NUMBERINGS[layout],
        ),
        tmp_path,
    )
    joined = lf.read(tmp_path)
    np.testing.assert_allclose(
        np.median(adc_map(joined.dwi).array), np.median(adc_map(original.dwi).array), rtol=0.02
    )
    actual, expected = (lf.segment(scan, click).measurements for scan in (joined, original))
    assert actual.volume_ml == pytest.approx(expected.volume_ml, rel=0.02)
    assert actual.adc_mean_mm2_s == pytest.approx(expected.adc_mean_mm2_s, rel=0.02)
