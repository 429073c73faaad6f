from dataclasses import replace

import numpy as np
import pytest

import lesionfield as lf
from lesionfield.errors import Refusal
from lesionfield.measurement import measure_lesion, sul_in_sphere, totals
from lesionfield.measurement.coverage import compute_mask_coverage
from lesionfield.model import Grid, Scan, Uptake, Volume
from lesionfield.model.flags import Flag
from tests.support.measuring import ORIENTATIONS, make_lesion, make_sphere_mask

PET = Grid.of((12, 12, 12), (4, 4, 4), (1.5, 1.5, 1.5))  # voxel n spans CT voxels 4n to 4n + 3
CT = Grid.of((48, 48, 48), (1, 1, 1))


def make_pet_ct(suv, ct=CT):
    return Scan(Volume(PET, suv), Volume(ct, np.zeros(ct.shape)), uptake=Uptake(True, 0.8))


def make_block_mask(*window, grid=CT):
    voxels = np.zeros(grid.shape, bool)
    voxels[window] = True
    return Volume(grid, voxels)


def make_column_ramp():
    """Return a PET array whose SUV is the column index."""
    return np.indices(PET.shape)[2].astype(float)


def test_pet_voxel_is_included_at_half_coverage():
    mask = make_block_mask(*np.s_[8:12, 8:12, 10:25])  # half of column 2, all of 3 to 5, a quarter of 6
    measurements = measure_lesion(make_pet_ct(make_column_ramp()), mask).measurements
    assert (measurements.suv_min, measurements.suv_median, measurements.suv_mean, measurements.suv_max) == (
        2,
        3.5,
        3.5,
        5,
    )
    assert measurements.suv_peak == pytest.approx(5)
    assert measurements.tlg_g == pytest.approx(3.5 * 0.240)
    assert (measurements.sul_max, measurements.tlg_lean_g) == pytest.approx(
        (0.8 * 5, 0.8 * measurements.tlg_g)
    )


@pytest.mark.parametrize(("factor", "flagged"), [(1, False), (4000, True), (-1, True)])
def test_implausible_suv_is_flagged(factor, flagged):
    flags = measure_lesion(
        make_pet_ct(factor * make_column_ramp()), make_block_mask(*np.s_[8:12, 8:12, 10:25])
    ).flags
    assert Flag.IMPLAUSIBLE_SUV_MAX.is_in(flags) == flagged


def test_subvoxel_mask_uses_best_covered_voxel():
    measurements = measure_lesion(
        make_pet_ct(make_column_ramp()), make_block_mask(*np.s_[8, 8, 19:22])
    ).measurements
    assert measurements.suv_min == measurements.suv_max == 5


@pytest.mark.parametrize("axes", ORIENTATIONS.values(), ids=ORIENTATIONS)
def test_coverage_agrees_with_dense_sampling_on_any_grid(axes):
    mask = make_sphere_mask(Grid.centred((23, 24, 22), (14, 30, 26), (2.5, 1.1, 1.3), axes), (22, 25, 22), 13)
    dense = mask.mask_on(PET.respaced(4 / 12)).reshape(12, 12, 12, 12, 12, 12).mean(axis=(1, 3, 5))
    covered = compute_mask_coverage(mask, PET)
    assert np.abs(covered - dense).max() < 0.06
    assert covered.sum() * PET.voxel_ml == pytest.approx(mask.array.sum() * mask.grid.voxel_ml, rel=0.003)


def test_peak_of_single_hot_voxel_is_its_fraction_of_one_millilitre():
    suv = np.zeros(PET.shape)
    suv[5, 5, 5] = 100
    measurements = measure_lesion(make_pet_ct(suv), make_sphere_mask(CT, (22, 22, 22), 10)).measurements
    assert measurements.suv_peak == pytest.approx(100 * PET.voxel_ml, rel=1e-3)


def test_peak_is_not_diluted_at_scan_edge():
    measurements = measure_lesion(
        make_pet_ct(np.full(PET.shape, 3.0)), make_block_mask(*np.s_[:4, :4, :4])
    ).measurements
    assert measurements.suv_peak == pytest.approx(3)


def test_hot_neighbour_within_peak_sphere_is_flagged():
    actual = measure_lesion(
        make_pet_ct(np.where(make_column_ramp() > 5, 50.0, 2.0)), make_block_mask(*np.s_[8:20, 8:20, 12:24])
    )
    assert actual.measurements.suv_max == 2
    assert Flag.HOT_NEIGHBOUR.is_in(actual.flags)


def test_lesion_outside_pet_is_flagged():
    long_ct = replace(CT, shape=(80, 48, 48))
    scan = make_pet_ct(make_column_ramp(), long_ct)
    partly, wholly = (
        measure_lesion(scan, make_block_mask(*np.s_[z : z + 16, 8:16, 8:16], grid=long_ct)) for z in (40, 60)
    )
    assert "50%" in partly.flags[0]
    assert wholly.measurements.suv_max is None
    assert Flag.OUTSIDE_PET.is_in(wholly.flags)


def test_suv_requires_units_and_sul_requires_lean_mass():
    scan, mask = make_pet_ct(make_column_ramp()), make_sphere_mask(CT, (22, 22, 22), 8)
    assert measure_lesion(replace(scan, uptake=Uptake()), mask).measurements.suv_max is None
    names = measure_lesion(replace(scan, uptake=Uptake(True)), mask).measurements.as_dict()
    assert "suv_peak" in names
    assert "sul_peak" not in names


def test_totals_sum_volumes_and_take_maximum_suv():
    scan = make_pet_ct(make_column_ramp())
    lesions = [make_lesion(scan, make_block_mask(*np.s_[8:12, 8:12, x : x + 4])) for x in (8, 28)]
    actual = totals(lesions)
    assert (actual["volume_ml"], actual["tlg_g"], actual["suv_max"]) == pytest.approx((0.128, 9 * 0.064, 7))
    assert (actual["dmax_mm"], actual["mtv_suv4_ml"]) == pytest.approx((20, 0.064))
    assert lesions[0].centre_mm == pytest.approx((9.5, 9.5, 9.5))
    assert totals(lesions[:1])["dmax_mm"] == 0
    assert totals([]) == {}


def test_metabolic_volumes_count_voxels_at_or_above_threshold():
    measurements = measure_lesion(
        make_pet_ct(make_column_ramp()), make_block_mask(*np.s_[8:12, 8:12, 4:44])
    ).measurements  # SUV 1 to 10
    assert (measurements.mtv_suv4_ml, measurements.mtv_41_ml) == pytest.approx((7 * 0.064, 6 * 0.064))
    assert measurements.tlg_41_g == pytest.approx((5 + 6 + 7 + 8 + 9 + 10) * 0.064)


def test_reference_sphere_statistics_on_linear_ramp():
    mean, sd = sul_in_sphere(make_pet_ct(make_column_ramp()), (23.0, 22, 24))
    assert mean == pytest.approx(0.8 * (23 - 1.5) / 4, rel=0.002)
    assert sd == pytest.approx(0.8 * np.sqrt(15**2 / 5 + 4**2 / 12) / 4, rel=0.01)
    with pytest.raises(Refusal, match="leaves the PET"):
        sul_in_sphere(make_pet_ct(make_column_ramp()), (5, 22, 24))
    with pytest.raises(Refusal, match="height and sex"):
        sul_in_sphere(replace(make_pet_ct(make_column_ramp()), uptake=Uptake(True)), (23, 22, 24))


def test_real_sarcoma_uptake_matches_reference(shared):
    directory = shared / "data" / "scans" / "pet-ct" / "dicom"
    (lesion,) = lf.measure(lf.read(directory), directory / "RS" / "1-1.dcm", "GTV_Mass").lesions
    measurements = lesion.measurements
    assert (measurements.suv_max, measurements.suv_mean) == pytest.approx((7.91, 2.56), abs=0.01)
    assert measurements.volume_ml == pytest.approx(366, abs=2)
    assert measurements.suv_peak == pytest.approx(6.078, rel=0.02)  # MIRP 2.7's global intensity peak


@pytest.mark.parametrize("outline", ["mask.nii.gz", "dicom/RS/RS_dro_0_0.dcm"])
def test_suv_reference_object_matches_expected_values(shared, outline):
    directory = shared / "data" / "scans" / "suv" / "DRO_0_0"
    measurements = lf.measure(lf.read(directory / "dicom"), directory / outline).lesions[0].measurements
    assert (measurements.suv_min, measurements.suv_median, measurements.suv_max) == pytest.approx(
        (0.2, 1, 4), abs=0.01
    )


# MIRP 2.7's global intensity peak. It takes whole voxels, so it was given each split into 5 × 5 × 5.
@pytest.mark.parametrize(("case", "mirp"), [("STS_003", 9.284), ("STS_013", 4.207), ("STS_041", 2.934)])
def test_the_peak_agrees_with_mirp(shared, case, mirp):
    directory = shared / "data" / "cases" / "sarcoma" / case
    scan = lf.read(pet=directory / "pet.nii.gz", pet_units="suv")
    (lesion,) = lf.measure(scan, directory / "truth.nii.gz").lesions
    assert lesion.measurements.suv_peak == pytest.approx(mirp, rel=0.005)


def test_overlapping_structures_count_once_in_totals(shared):
    directory = shared / "data/scans/pet-ct/dicom"
    mass, edema = lf.measure(lf.read(directory), directory / "RS", "all").lesions
    assert mass.measurements.volume_ml == pytest.approx(366, rel=0.01)
    grid = edema.mask.grid
    overlap_ml = (mass.mask.mask_on(grid) & edema.mask.array).sum() * grid.voxel_ml
    assert overlap_ml > 300
    union_ml = mass.measurements.volume_ml + edema.measurements.volume_ml - overlap_ml
    assert totals([mass, edema])["volume_ml"] == pytest.approx(union_ml)
