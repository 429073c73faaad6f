import csv
from dataclasses import replace

import numpy as np
import pydicom
import pytest
from scipy import ndimage, stats

import lesionfield as lf
from lesionfield.errors import Refusal
from lesionfield.measurement import adc_map, fit_adc, measure_lesion
from lesionfield.measurement.signal_correction import compute_noise_floor, estimate_rician_sigma
from lesionfield.model import BImage, Grid, Scan, Volume
from lesionfield.model.flags import Flag
from lesionfield.model.measurements import Signal
from tests.support.measuring import ORIENTATIONS, make_cylinder_mask, make_sphere_mask, simulate_moving_sphere

SHIFTS = np.array([(3, -2, 7.5), (-2, 1, -4), (0, 0, 0)])


def transform_scan(scan, transform):
    """Return `scan` with `transform(voxels, image)` applied to each b-image."""
    voxels = (transform(image.volume.array, image) for image in scan.dwi)
    return Scan(
        dwi=tuple(replace(i, volume=Volume(scan.grid, v)) for i, v in zip(scan.dwi, voxels, strict=True))
    )


def measure_adc(scan, mask, b=None):
    return measure_lesion(scan, mask, b).measurements.adc_mean_mm2_s


@pytest.mark.parametrize("axes", ORIENTATIONS.values(), ids=ORIENTATIONS)
def test_lesion_displacement_is_estimated_in_each_image(axes):
    scan, mask = simulate_moving_sphere(shifts=SHIFTS, noise=10, axes=axes)
    analysis = measure_lesion(scan, mask)
    measurements = analysis.measurements
    assert np.abs([signal.shift_mm for signal in measurements.signals] - SHIFTS).max() < 1
    assert measurements.adc_mean_mm2_s == pytest.approx(1e-3, rel=0.03)
    assert measurements.adc_median_mm2_s == pytest.approx(1e-3, rel=0.08)
    assert analysis.flags == ()
    for image, shift in zip(scan.dwi, SHIFTS, strict=True):
        shifted_mask = analysis.by_b[image.name].mask_on(scan.grid)
        assert (
            np.count_nonzero(shifted_mask & make_sphere_mask(scan.grid, shift, 12).array)
            > 0.8 * shifted_mask.sum()
        )
        assert shifted_mask.sum() == pytest.approx(mask.array.sum(), rel=0.1)


def test_mask_can_refer_to_any_b_value():
    scan, mask = simulate_moving_sphere(shifts=SHIFTS[::-1])
    measurements = measure_lesion(scan, mask, b=0).measurements
    assert measurements.signals[2].shift_mm == pytest.approx(SHIFTS[0], abs=1)
    assert measurements.adc_mean_mm2_s == pytest.approx(1e-3, rel=0.02)


def test_partial_volume_correction_removes_bias_in_small_lesion():
    scan, mask = simulate_moving_sphere(adc=0.7e-3, radius_mm=8)
    assert adc_map(scan.dwi).array[mask.array].mean() > 0.7e-3 * 1.07
    assert measure_adc(scan, mask) == pytest.approx(0.7e-3, rel=0.03)


def test_sharp_edged_lesion_is_not_corrected():
    scan, mask = simulate_moving_sphere(radius_mm=9)
    sharp = transform_scan(
        scan, lambda _, i: np.where(mask.array, 600 * np.exp(-i.b * 1e-3), 300 * np.exp(-i.b * 2e-3))
    )
    assert measure_adc(sharp, mask) == pytest.approx(1e-3, rel=0.002)


@pytest.mark.parametrize("necrosis_mm", [13, 17])
def test_necrosis_is_weighted_by_signal(necrosis_mm):
    scan, mask = simulate_moving_sphere(radius_mm=20)
    core = make_sphere_mask(scan.grid, (0, 0, 0), necrosis_mm).array
    scan = transform_scan(scan, lambda voxels, image: np.where(core, 800 * np.exp(-image.b * 2.4e-3), voxels))
    b, fraction = np.array([0, 400, 800]), core.sum() / mask.array.sum()
    mean = fraction * 800 * np.exp(-b * 2.4e-3) + (1 - fraction) * 600 * np.exp(-b * 1e-3)
    assert measure_adc(scan, mask) == pytest.approx(-np.polyfit(b, np.log(mean), 1)[0], rel=0.04)


def test_noise_floor_matches_rice_distribution():
    signals = np.array([0.8, 1.5, 3, 10])
    means = 20 * stats.rice.mean(signals)
    assert means - compute_noise_floor(means, 20) == pytest.approx(20 * signals, abs=1.5)
    image = stats.rice.rvs(1.5, scale=20, size=(10, 60, 60), random_state=0)
    assert estimate_rician_sigma(image, (2, 2)) == pytest.approx(20, rel=0.1)


def test_low_snr_does_not_bias_adc():
    scan, mask = simulate_moving_sphere((0, 500, 1000), adc=1.4e-3, radius_mm=20, noise=70)
    uncorrected = -np.polyfit(
        [0, 500, 1000], [np.log(i.volume.array[mask.array].mean()) for i in scan.dwi], 1
    )[0]
    assert uncorrected < 1.4e-3 * 0.95
    assert measure_adc(scan, mask) == pytest.approx(1.4e-3, rel=0.03)


def test_slice_dropout_is_corrected():
    clean, mask = simulate_moving_sphere((0, 150, 300, 450), noise=5)
    rng, errors = np.random.default_rng(0), []
    for _ in range(8):
        lossy = transform_scan(
            clean, lambda v, i: v * (1 - (i.b > 0) * np.abs(rng.normal(0, 0.06, (15, 1, 1))))
        )
        errors.append(measure_adc(lossy, mask) / 1e-3 - 1)
    assert abs(np.mean(errors)) < 0.03  # it is 0.09 without the correction


def test_adc_interval_has_nominal_coverage():
    clean, mask = simulate_moving_sphere(shifts=SHIFTS, radius_mm=10)
    rng, covered, margins = np.random.default_rng(0), [], []
    for _ in range(60):
        noisy = transform_scan(clean, lambda v, _: np.abs(v + rng.normal(0, 45, (*v.shape, 2)) @ [1, 1j]))
        measurements = measure_lesion(noisy, mask).measurements
        covered.append(measurements.adc_low_mm2_s < 1e-3 < measurements.adc_high_mm2_s)
        margins.append(measurements.adc_high_mm2_s / 1e-3 - 1)
    assert np.mean(covered) >= 0.9
    assert np.median(margins) < 0.12


def test_breath_hold_pairs_have_separate_scales():
    scan, mask = simulate_moving_sphere((0, 0, 300, 600))
    images = [replace(image, name=str(n), group=n % 2) for n, image in enumerate(scan.dwi)]
    scan = transform_scan(Scan(dwi=tuple(images)), lambda voxels, image: voxels * (1, 0.4)[image.group])
    assert measure_adc(scan, mask) == pytest.approx(1e-3, rel=0.02)
    assert adc_map(scan.dwi).array[7, 24, 24] == pytest.approx(1e-3, rel=1e-4)


def test_fit_adc_uses_b_value_subset():
    means = {0: 1000, 50: 800, 400: 800 * np.exp(-0.35), 800: 800 * np.exp(-0.75)}
    signals = [Signal(str(b), b, 0, mean, 5, mean) for b, mean in means.items()]
    assert fit_adc(signals).adc_mm2_s == pytest.approx(-np.polyfit([*means], np.log([*means.values()]), 1)[0])
    assert fit_adc(signals, [50, 400, 800]).adc_mm2_s == pytest.approx(1e-3)
    assert fit_adc(signals, [800]) is None
    assert fit_adc(signals, [1000]) is None


def test_excluded_b_image_is_not_fitted_but_can_be_segmented():
    scan, mask = simulate_moving_sphere((0, 400, 800, 1200))
    scan = transform_scan(scan, lambda voxels, image: voxels * (2 if image.b == 1200 else 1))
    scan = Scan(dwi=(*scan.dwi[:3], replace(scan.dwi[3], is_fitted=False)))
    analysis = measure_lesion(scan, mask, b=1200)
    assert [signal.b for signal in analysis.measurements.signals] == [0, 400, 800]
    assert analysis.measurements.adc_mean_mm2_s == pytest.approx(1e-3, rel=0.02)
    assert adc_map(scan.dwi).array[7, 24, 24] == pytest.approx(1e-3, rel=1e-4)
    assert len(analysis.by_b) == 4


def test_single_b_value_yields_no_adc():
    scan, mask = simulate_moving_sphere((800,))
    analysis = measure_lesion(scan, mask)
    assert analysis.measurements.adc_mean_mm2_s is None
    assert Flag.SINGLE_B_VALUE.is_in(analysis.flags)
    with pytest.raises(Refusal, match="two b-values"):
        adc_map(scan.dwi)


def test_blank_or_constant_b_images_are_flagged():
    scan, mask = simulate_moving_sphere()
    blank = measure_lesion(transform_scan(scan, lambda voxels, image: voxels * (image.b != 400)), mask)
    assert blank.measurements.adc_mean_mm2_s is None
    assert Flag.BLANK_B_IMAGE.is_in(blank.flags)
    constant = measure_lesion(transform_scan(scan, lambda *_: scan.dwi[0].volume.array), mask)
    assert Flag.IMPLAUSIBLE_ADC.is_in(constant.flags)


def test_nan_is_rejected_only_near_lesion():
    scan, mask = simulate_moving_sphere()
    distances = scan.grid.distances_mm((0, 0, 0))
    masked = transform_scan(scan, lambda voxels, _: np.where(distances > 45, np.nan, voxels))
    assert measure_adc(masked, mask) == pytest.approx(1e-3, rel=0.02)
    with pytest.raises(Refusal, match="NaN"):
        measure_adc(transform_scan(scan, lambda voxels, _: np.where(distances < 3, np.nan, voxels)), mask)


def test_measurements_are_invariant_to_crop_and_signal_scale():
    scan, mask = simulate_moving_sphere(shifts=SHIFTS, noise=20)
    assert measure_lesion(scan, mask).measurements == measure_lesion(scan, mask.trimmed(2)).measurements
    for scale in (1e-5, 1e5):
        assert measure_adc(transform_scan(scan, lambda v, _, k=scale: v * k), mask) == pytest.approx(
            measure_adc(scan, mask), rel=1e-3
        )


@pytest.mark.parametrize("seed", range(25))
def test_uniform_tissue_adc_is_exact_for_any_mask_and_shape(seed):
    rng = np.random.default_rng(seed)
    grid = Grid.of(rng.choice([1, 2, 5, 9, 20], 3), rng.uniform(0.6, 8, 3))
    voxels = rng.random(grid.shape) < rng.choice([0, 0.05, 1])
    voxels.flat[rng.choice([-1, grid.size // 2])] = True
    images = (
        BImage(b, Volume(grid, np.full(grid.shape, 500 * np.exp(-b * 1.2e-3))), str(b)) for b in (0, 600)
    )
    analysis = measure_lesion(Scan(dwi=tuple(images)), Volume(grid, voxels))
    measurements = analysis.measurements
    assert (measurements.adc_mean_mm2_s, measurements.adc_median_mm2_s) == pytest.approx(
        (1.2e-3, 1.2e-3), rel=1e-3
    )
    assert (analysis.by_b["0"].mask_on(grid) == voxels).all()


def test_shift_of_real_tissue_is_detected_only_when_present(shared):
    scan = lf.read(shared / "data" / "scans" / "dwi" / "prostate" / "dicom")
    mask = make_sphere_mask(scan.grid, scan.grid.centre, 12)
    still = measure_lesion(scan, mask).measurements
    assert np.linalg.norm(still.signals[0].shift_mm) < 1.5
    uncorrected = np.median(adc_map(scan.dwi).array[mask.array])
    assert still.adc_median_mm2_s == pytest.approx(uncorrected, rel=0.04)

    moved = transform_scan(
        scan, lambda v, image: v if image.b > 50 else ndimage.shift(v, (2, 2, -1), order=0)
    )
    analysis = measure_lesion(moved, mask).measurements
    assert analysis.signals[0].shift_mm == pytest.approx((2, 2, -1) @ scan.grid.steps, abs=1.5)
    assert analysis.adc_mean_mm2_s == pytest.approx(still.adc_mean_mm2_s, rel=0.02)


def test_median_adc_error_on_simulated_livers_is_under_five_percent(shared):
    directory, errors = shared / "data" / "cases" / "liver-sim", []
    for row in csv.DictReader((directory / "cases.csv").read_text().splitlines()):
        at, box = (np.array(row[column].split(), float) for column in ("at", "box"))
        lesion = lf.segment(lf.read(dwi=directory / row["dwi"]), at, box=box)
        errors.append(lesion.measurements.adc_mean_mm2_s / float(row["true_adc_mm2_s"]) - 1)
    assert np.median(np.abs(errors)) < 0.05


@pytest.fixture(scope="module")
def vials(shared):
    """The first scan of the real phantom, and the scanner's own map of it in mm²/s."""
    directory = shared / "data" / "scans" / "adc-phantom"
    files = sorted(
        map(pydicom.dcmread, (directory / "scanner-adc").iterdir()), key=lambda file: file.SliceLocation
    )
    scan = transform_scan(
        lf.read(directory / "dicom", dwi="3001,3002,3003,3004,3005"), lambda voxels, _: voxels
    )
    return scan, 1e-6 * np.stack([file.pixel_array for file in files])


@pytest.mark.parametrize("vial", [(79, 31), (61, 41.5), (44, 51), (26.5, 61), (61, 82), (79, 91.5)])
def test_real_vial_adc_matches_scanner_for_any_mask_size(vials, vial):
    scan, scanner_map = vials
    truth = scanner_map[make_cylinder_mask(scan.grid, vial, 5, 3).array].mean()
    for radius, slices in [(2, 1), (7, 3), (8, 1), (8.5, 3), (8.5, 9), (9.5, 5)]:  # the vial's radius is 8.5
        measurements = measure_lesion(scan, make_cylinder_mask(scan.grid, vial, radius, slices)).measurements
        assert measurements.adc_mean_mm2_s == pytest.approx(truth, rel=0.03)
        assert measurements.adc_low_mm2_s < truth < measurements.adc_high_mm2_s
