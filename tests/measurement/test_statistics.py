import numpy as np
import pytest
from scipy import stats

import lesionfield as lf
from lesionfield.measurement import measure_lesion
from lesionfield.measurement.statistics import compute_intensity_statistics
from lesionfield.model import Grid, Scan, Volume
from lesionfield.model.flags import Flag
from lesionfield.model.quantities import QUANTITIES
from tests.support.measuring import make_sphere_mask, simulate_moving_sphere

# MIRP 2.7.0 on sarcoma STS_013: extract_features(image, "truth.nii.gz", base_feature_families="statistics").
MIRP = {  # ct.nii.gz, pet.nii.gz
    "mean": (-25.95835, 1.103086),
    "variance": (11746.57, 0.4202163),
    "skewness": (6.982396, 0.9127378),
    "kurtosis": (68.14702, 0.9439065),
    "median": (-44.0, 0.9728914),
    "min": (-142.0, 0.08646485),
    "p10": (-99.0, 0.3847837),
    "p90": (32.0, 1.997012),
    "max": (1437.0, 6.267691),
    "iqr": (99.0, 0.9607353),
    "range": (1579.0, 6.181226),
    "mad": (57.06749, 0.5310743),
    "rmad": (38.72373, 0.3927543),
    "medad": (55.68975, 0.522774),
    "cov": (-4.175212, 0.5876613),
    "qcod": (-1.477612, 0.4578902),
    "energy": (1523736000.0, 50274.37),
    "rms": (111.4469, 1.279459),
}


def test_real_pet_ct_statistics_match_mirp(shared):
    directory = shared / "data" / "cases" / "sarcoma" / "STS_013"
    scan = lf.read(pet=directory / "pet.nii.gz", ct=directory / "ct.nii.gz", pet_units="suv")
    values = lf.measure(scan, directory / "truth.nii.gz").lesions[0].measurements.as_dict()
    for name, expected in MIRP.items():
        assert (values[f"hu_{name}"], values[f"suv_{name}"]) == pytest.approx(expected, rel=1e-5), name


@pytest.mark.parametrize("seed", range(10))
def test_statistics_match_numpy_and_scipy_with_ties_and_few_voxels(seed):
    rng = np.random.default_rng(seed)
    voxels = np.append(rng.gamma(2, 3, rng.choice([1, 3, 50])).round(seed % 2), 0.5)
    values = compute_intensity_statistics(voxels, "suv")
    assert [values[f"suv_{name}"] for name in ("p10", "p25", "median", "p75", "p90")] == pytest.approx(
        np.percentile(voxels, [10, 25, 50, 75, 90])
    )
    assert (values["suv_sd"], values["suv_skewness"], values["suv_kurtosis"]) == pytest.approx(
        (voxels.std(), stats.skew(voxels), stats.kurtosis(voxels))
    )


def test_constant_voxels_have_zero_spread_and_omit_undefined_statistics():
    values = compute_intensity_statistics(np.zeros(5), "hu")
    assert values["hu_sd"] == values["hu_skewness"] == values["hu_kurtosis"] == 0
    assert values.keys() <= QUANTITIES.keys() - {"hu_cov", "hu_qcod"}


def test_adc_histogram_matches_lesion_adc_map():
    scan, mask = simulate_moving_sphere(noise=20)
    analysis = measure_lesion(scan, mask)
    voxels, values = analysis.adc_map.array[mask.mask_on(analysis.adc_map.grid)], analysis.measurements
    assert (values.adc_sd_mm2_s, values.adc_p10_mm2_s, values.adc_skewness) == pytest.approx(
        (voxels.std(), np.percentile(voxels, 10), stats.skew(voxels)), rel=1e-4
    )
    assert values.adc_voxel_mean_mm2_s == pytest.approx(voxels.mean(), rel=1e-5)


def test_adc_map_without_dwi_is_measured_directly():
    grid = Grid.centred((0, 0, 0), (9, 20, 20), (5, 2, 2))
    adc, mask = np.random.default_rng(0).normal(1e-3, 1e-4, grid.shape), make_sphere_mask(grid, (0, 0, 0), 11)
    values = measure_lesion(Scan(adc=Volume(grid, adc)), mask).measurements
    voxels = adc[mask.array]
    assert (values.adc_voxel_mean_mm2_s, values.adc_sd_mm2_s) == pytest.approx((voxels.mean(), voxels.std()))
    assert values.adc_mean_mm2_s == pytest.approx(1e-3, rel=0.01)
    assert values.adc_low_mm2_s is values.scanner_adc_mean_mm2_s is None


def test_dwi_with_scanner_map_on_other_grid_yields_both_adcs():
    scan, mask = simulate_moving_sphere()
    coarse = scan.grid.respaced((5, 3, 3))
    analysis = measure_lesion(Scan(dwi=scan.dwi, adc=Volume(coarse, np.full(coarse.shape, 9e-4))), mask)
    assert analysis.measurements.scanner_adc_mean_mm2_s == pytest.approx(9e-4)
    assert analysis.measurements.adc_mean_mm2_s == pytest.approx(1e-3, rel=0.02)

    half = coarse.crop(np.s_[:8, :, :])
    analysis = measure_lesion(Scan(dwi=scan.dwi, adc=Volume(half, np.full(half.shape, 9e-4))), mask)
    assert analysis.measurements.scanner_adc_mean_mm2_s is None
    assert Flag.OUTSIDE_ADC_MAP.is_in(analysis.flags)


@pytest.mark.parametrize(("blank_columns", "has_adc"), [(1, True), (6, False)])
def test_blank_scanner_map_voxels_are_flagged(blank_columns, has_adc):
    grid = Grid.of((2, 10, 10), (5, 2, 2))
    adc = np.broadcast_to(1e-3 * (np.arange(10) >= blank_columns), grid.shape)
    analysis = measure_lesion(Scan(adc=Volume(grid, adc)), Volume(grid, np.ones(grid.shape, bool)))
    assert Flag.BLANK_ADC_MAP.is_in(analysis.flags)
    assert (analysis.measurements.adc_mean_mm2_s is not None) == has_adc
