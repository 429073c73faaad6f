from dataclasses import replace

import nibabel
import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.stats import linregress

import lesionfield as lf
from lesionfield.errors import Refusal
from lesionfield.measurement import ivim_maps, measure_lesion
from lesionfield.measurement.ivim import measure_ivim
from lesionfield.model import BImage, Grid, Volume
from lesionfield.model.measurements import Signal
from tests.support.measuring import simulate_moving_sphere

B = np.array([0, 10, 25, 50, 100, 200, 400, 600, 800])


def compute_decay(b, d=1.1e-3, f=0.2, d_star=0.04):
    return 500 * (f * np.exp(-b * d_star) + (1 - f) * np.exp(-b * d))


def make_signals(b_values, means, error=1.0, groups=None):
    groups = np.zeros(len(b_values), int) if groups is None else groups
    return [Signal("", b, g, mean, error, mean) for b, mean, g in zip(b_values, means, groups, strict=True)]


def fit_with_scipy(b, means):
    """Return D, f and D* from a reference implementation of the segmented fit."""
    line = linregress(b[b >= 200], np.log(means[b >= 200]))
    d, f, low = -line.slope, 1 - np.exp(line.intercept) / means[0], b < 200

    def compute_cost(log):
        return np.sum((compute_decay(b, d, f, np.exp(log)) / 500 - means / means[0])[low] ** 2)

    return d, f, np.exp(minimize_scalar(compute_cost, bounds=np.log([3e-3, 0.5])).x)


@pytest.mark.parametrize("seed", range(6))
def test_parameters_and_maps_match_scipy(seed):
    rng = np.random.default_rng(seed)
    means = compute_decay(B, *rng.uniform((6e-4, 0.1, 0.015), (2e-3, 0.4, 0.1))) + rng.normal(0, 1, len(B))
    parameters = measure_ivim(make_signals(B, means))
    actual = [parameters[name] for name in ("ivim_d_mm2_s", "ivim_f", "ivim_d_star_mm2_s")]
    assert actual == pytest.approx(fit_with_scipy(B, means), rel=0.002)

    grid = Grid.of((1, 1, 2), (1, 1, 1))
    maps = ivim_maps(
        [BImage(b, Volume(grid, np.array([[[mean, 0]]])), "") for b, mean in zip(B, means, strict=True)]
    )
    assert (
        pytest.approx(np.array([actual, [0, 0, 0]]))
        == np.array([volume.array.ravel() for volume in maps.values()]).T
    )


def test_intervals_have_nominal_coverage():
    rng, truth = (
        np.random.default_rng(0),
        {"ivim_d{}_mm2_s": 1.1e-3, "ivim_f{}": 0.2, "ivim_d_star{}_mm2_s": 0.04},
    )
    fits = [measure_ivim(make_signals(B, compute_decay(B) + rng.normal(0, 4, len(B)), 4)) for _ in range(200)]
    fits = [fit for fit in fits if "ivim_d_star_mm2_s" in fit]
    assert len(fits) > 180
    for name, value in truth.items():
        covered = [fit[name.format("_low")] < value < fit[name.format("_high")] for fit in fits]
        assert 0.92 <= np.mean(covered) <= 0.995


@pytest.mark.parametrize(
    ("b_values", "error", "f"),
    [([0, 150, 400, 800], 1, 0.2), (B, 30, 0.2), (B, 1, 0.0), ([0, 120, 160, 400, 800], 2, 0.2)],
)
def test_d_star_is_absent_unless_it_is_well_determined(b_values, error, f):
    parameters = measure_ivim(make_signals(b_values, compute_decay(np.array(b_values), f=f), error))
    assert parameters["ivim_f"] == pytest.approx(f, abs=0.001)
    assert not any("star" in name for name in parameters)


@pytest.mark.parametrize("b_values", [(50, 400, 800), (0, 50, 600), (0, 10, 100), (0, 500, 550)])
def test_insufficient_b_values_yield_no_fit(b_values):
    assert measure_ivim(make_signals(b_values, compute_decay(np.array(b_values)))) == {}
    with pytest.raises(Refusal) as error:
        ivim_maps(simulate_moving_sphere(b_values)[0].dwi)
    assert error.value.code == "no-ivim-b-values"


def test_each_breath_hold_has_separate_s0():
    b, groups = np.array([0, 20, 0, 60, 0, 300, 0, 700]), np.arange(8) // 2
    parameters = measure_ivim(
        make_signals(b, compute_decay(b) * np.array([1, 0.5, 2, 0.7])[groups], groups=groups)
    )
    actual = [parameters[name] for name in ("ivim_d_mm2_s", "ivim_f", "ivim_d_star_mm2_s")]
    assert actual == pytest.approx([1.1e-3, 0.2, 0.04], rel=0.002)


def test_only_selected_b_values_are_fitted():
    scan, _ = simulate_moving_sphere((0, 300, 600, 900))
    wrong = replace(scan.dwi[3], volume=scan.dwi[0].volume, is_fitted=False)
    assert ivim_maps([*scan.dwi[:3], wrong])["d"].array[7, 24, 24] == pytest.approx(1e-3)


def test_corrected_d_error_is_under_half_of_voxelwise_error():
    rng, corrected_errors, voxelwise_errors = np.random.default_rng(0), [], []
    for seed in range(10):
        d, shifts = (
            rng.uniform(0.7e-3, 1.4e-3),
            rng.normal(0, (1.5, 1.5, 3), (len(B), 3)) * (B < 800)[:, None],
        )
        scan, mask = simulate_moving_sphere(
            B, shifts, adc=d, radius_mm=rng.uniform(9, 18), noise=30, seed=seed, f=0.15
        )
        corrected_errors.append(measure_lesion(scan, mask).measurements.ivim_d_mm2_s / d - 1)
        voxelwise_errors.append(ivim_maps(scan.dwi)["d"].array[mask.array].mean() / d - 1)
    assert np.mean(np.abs(corrected_errors)) < np.mean(np.abs(voxelwise_errors)) / 2


@pytest.mark.parametrize("volunteer", [1, 3, 5])
def test_real_organs_match_fit_to_mean_signal(shared, volunteer):
    directory = shared / "data" / "scans" / "liver-ivim" / f"volunteer{volunteer}"
    scan = lf.read(dwi=directory / "dwi.nii.gz")
    organs = lf.measure(scan, directory / "organs.nii.gz").lesions
    assert len(organs) == 4
    for organ in organs:
        means = np.array([image.volume.array[organ.mask.mask_on(scan.grid)].mean() for image in scan.dwi])
        d, f, _ = fit_with_scipy(np.array([image.b for image in scan.dwi]), means)
        assert organ.measurements.ivim_d_mm2_s == pytest.approx(d, rel=0.05)
        assert organ.measurements.ivim_f == pytest.approx(f, abs=0.02)


def test_convert_writes_the_maps_of_a_real_slice(shared, tmp_path):
    dwi = shared / "data" / "scans" / "liver-ivim" / "volunteer1" / "dwi.nii.gz"
    lf.convert(dwi=dwi, out=tmp_path, ivim=True)
    signals, d, f, _ = (
        nibabel.load(path).get_fdata()[20, 45, 0]
        for path in (dwi, *(tmp_path / f"ivim_{name}.nii.gz" for name in ("d", "f", "d_star")))
    )
    assert (d, f) == pytest.approx(
        fit_with_scipy(np.loadtxt(dwi.with_name("dwi.bval")), signals)[:2], rel=1e-4
    )
