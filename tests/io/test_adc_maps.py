"""Scanner ADC maps are read in mm²/s, whichever unit the manufacturer stores."""

import nibabel
import numpy as np
import pydicom
import pytest

import lesionfield as lf
from lesionfield import phantoms
from lesionfield.io.nifti_writer import write_volume
from lesionfield.measurement import adc_map, measure_lesion
from lesionfield.model import Modality
from lesionfield.model.course import Visit
from lesionfield.outputs.visit_loading import open_visits, reread_visits
from lesionfield.segmentation.registry import METHODS
from tests.support import dicom
from tests.support.dicom import make_value_mapping
from tests.support.measuring import make_cylinder_mask

ADC_MICRO = dicom.make_pattern() // 2  # in 10⁻⁶ mm²/s
ADC_IMAGE_TYPE = ["DERIVED", "PRIMARY", "DIFFUSION", "ADC"]


def make_adc_series(values=ADC_MICRO, number=6, **attributes):
    return dicom.make_series("MR", values, number=number, **{"ImageType": ADC_IMAGE_TYPE} | attributes)


def make_philips_map():
    slices = make_adc_series(
        ImageType=["ORIGINAL", "PRIMARY", "ADC_UNSPECIFIED", "ADC", "UNSPECIFIED"], Manufacturer="Philips",
        RescaleSlope=0.001, RescaleIntercept=0, RescaleType="10^-3 mm^2/s",
    )  # fmt: skip
    return dicom.set_private(slices, 0x2005, "Philips MR Imaging DD 001", 0x0E, "FL", 7.0)


def make_ge_map(title):
    slices = make_adc_series(
        ImageType=["DERIVED", "SECONDARY", "PROCESSED"], SeriesDescription=title, Manufacturer="GE"
    )
    return dicom.set_private(slices, 0x0043, "GEMS_PARM_01", 0x39, "IS", [800, 8, 0, 0])


VENDORS = {
    "Siemens": lambda: make_adc_series(SequenceName="*ep_b50_800"),
    "Philips": make_philips_map,
    "GE": lambda: make_ge_map("ADC (10^-6 mm²/s)"),
    "GE, with the wrong unit in the title": lambda: make_ge_map("Apparent Diffusion Coefficient (m2/s)"),
    "rescaled to mm²/s": lambda: make_adc_series(RescaleSlope="1e-6", RescaleIntercept=0),
    "a stated unit that no vendor has": lambda: make_adc_series(ADC_MICRO * 10, RescaleType="10^-7 mm2/s"),
    "mapped to µm²/ms": lambda: make_adc_series(
        RealWorldValueMappingSequence=[make_value_mapping("um2/ms", 0.001)]
    ),
    "lookup table": lambda: make_adc_series(
        2000 - ADC_MICRO,
        RealWorldValueMappingSequence=[
            make_value_mapping("um2/s", table=range(2000, 0, -1), value_range=(0, 1999))
        ],
    ),
    "enhanced": lambda: dicom.make_enhanced(make_adc_series()),
}


@pytest.mark.parametrize("name", VENDORS)
def test_read_converts_vendor_adc_map_to_mm2_s(name, tmp_path):
    dicom.save_datasets(VENDORS[name](), tmp_path)
    scan = dicom.read_paths(tmp_path)
    assert scan.kind == "ADC" and scan.grid.matches(dicom.GRID)
    np.testing.assert_allclose(scan.adc.array, ADC_MICRO * 1e-6, rtol=1e-5)


@pytest.mark.parametrize("per_micro", [1e-12, 1e-6, 1e-3, 1, 0.1, 0.01, 10])
def test_adc_file_unit_is_inferred_or_rejected_as_ambiguous(per_micro):
    image = nibabel.Nifti1Image((ADC_MICRO * per_micro).T.astype(np.float32), np.eye(4))
    options = {}
    if per_micro in (0.1, 0.01, 10):
        assert dicom.get_error_code(adc=image) == "ambiguous-adc-unit"
        options["adc_units"] = f"{1e-6 / per_micro:.0e}"
    np.testing.assert_allclose(dicom.read_paths(adc=image, **options).adc.array, ADC_MICRO * 1e-6, rtol=1e-5)


def test_read_rejects_implausible_adc_unit(tmp_path):
    dicom.save_datasets(make_adc_series(RescaleType="mm2/s"), tmp_path)
    assert (
        dicom.get_error_code(tmp_path) == dicom.get_error_code(tmp_path, adc_units="1e-3") == "wrong-adc-unit"
    )
    assert dicom.get_error_code(tmp_path, adc_units="fast") == "unknown-value"
    np.testing.assert_allclose(
        dicom.read_paths(tmp_path, adc_units="um2/s").adc.array, ADC_MICRO * 1e-6, rtol=1e-5
    )


@pytest.mark.parametrize(
    "other",
    [
        {"ImageType": [*ADC_IMAGE_TYPE[:3], "EADC"]},
        {"SeriesDescription": "eADC"},
        {"ImageType": [*ADC_IMAGE_TYPE[:3], "FA"]},
        {"ImageType": ADC_IMAGE_TYPE[:2]},
    ],
)
def test_read_rejects_other_parameter_maps_as_adc(other, tmp_path):
    dicom.save_datasets(make_adc_series(**other), tmp_path)
    assert dicom.get_error_code(tmp_path, adc="6") == "wrong-modality"


@pytest.mark.parametrize("number", [5, 6])
def test_adc_map_is_added_to_dwi_only_when_named(number, tmp_path):
    maps = make_adc_series(number=number, SeriesInstanceUID=f"1.2.5.{number}")
    dicom.save_datasets(dicom.number_instances(dicom.make_dwi(0, 800), maps), tmp_path / "in")
    assert dicom.read_paths(tmp_path / "in").kind == "DWI"
    assert dicom.read_paths(tmp_path / "in", adc=number, dwi="none").kind == "ADC"
    assert [series.series for series in dicom.read_paths(tmp_path / "in", adc=number).series_in_use] == [
        "5",
        str(number),
    ]
    assert dicom.get_error_code(tmp_path / "in", adc=number, pet="3") == "mixed-modalities"

    lf.convert(tmp_path / "in", adc=number, out=tmp_path / "out")
    np.testing.assert_allclose(
        lf.read(adc=tmp_path / "out/scanner_adc.nii.gz").adc.array, ADC_MICRO * 1e-6, rtol=1e-5
    )
    np.testing.assert_allclose(lf.read(adc=tmp_path / "out/adc.nii.gz").adc.array, dicom.ADC_MM2_S, rtol=2e-3)


@pytest.mark.parametrize(
    ("method", "settings"),
    [(name, {}) for name, row in METHODS.items() if Modality.ADC in row.modalities]
    + [("threshold", {"adc": 1.0})],
)
def test_methods_segment_low_adc_lesion_and_exclude_adjacent_air(method, settings):
    grid = lf.Grid.centred((0, 0, 0), (20, 64, 64), (4, 2, 2))
    truth = grid.distances_mm((0, 0, 0)) < 16
    adc = np.where(truth, 0.7e-3, 1.4e-3) + np.random.default_rng(0).normal(0, 0.08e-3, grid.shape)
    adc[..., :21] = 0
    box = None if method == "auto" else ((-28, -28, -28), (28, 28, 28))
    lesion = lf.segment(
        lf.Scan(adc=lf.Volume(grid, adc)), (0, 0, 0), box=box, method=method, settings=settings
    )
    mask = lesion.mask.mask_on(grid)
    assert 2 * (mask & truth).sum() / (mask.sum() + truth.sum()) > 0.8
    assert lesion.measurements.adc_median_mm2_s == pytest.approx(0.7e-3, rel=0.06)


@pytest.mark.parametrize("file_format", ["dicom", "nifti"])
@pytest.mark.parametrize(
    ("options", "kind"),
    [({"use_b": [0, 800]}, "DWI"), ({"adc": 6}, "DWI/ADC"), ({"adc": 6, "dwi": "none"}, "ADC")],
)
def test_follow_up_visits_inherit_baseline_read_options(options, kind, file_format, tmp_path):
    for name in ("before", "dicom"):
        dicom.save_datasets(dicom.make_dwi(0, 400, 800) + make_adc_series(), tmp_path / name)
    lf.convert(tmp_path / "dicom", adc=6, out=tmp_path / "nifti")
    baseline = Visit("", lf.Result(lf.read(tmp_path / "before", **options), ()))
    _, later = reread_visits([baseline, *open_visits([tmp_path / file_format], baseline.result.scan, {})])
    scan = later.result.scan
    assert scan.kind == kind and scan.inputs.use_b == baseline.result.scan.inputs.use_b
    assert not scan.adc or np.allclose(scan.adc.array, ADC_MICRO * 1e-6)


def test_follow_maps_real_liver_and_spleen_regions_to_same_organs(shared, tmp_path):
    before, after = (lf.read(shared / f"data/scans/liver-adc/series-{n}") for n in (2, 1))
    liver, spleen = (
        before.grid.distances_mm(before.grid.to_patient(index)) < 12
        for index in ((32, 140, 70), (32, 148, 192))
    )
    write_volume(tmp_path / "regions.nii.gz", lf.Volume(before.grid, liver + 2 * spleen), np.uint8)
    course = lf.follow(lf.measure(before, tmp_path / "regions.nii.gz"), after, out=tmp_path / "course")
    organs = (
        np.s_[22:29, 115:180, 45:105],
        np.s_[24:27, 150:178, 180:208],
    )  # model-labelled, from slice images
    for lesion, organ in zip(course.visits[1].result.lesions, organs, strict=True):
        mask = lesion.mask.mask_on(after.grid)
        assert mask[organ].sum() > 0.9 * mask.sum()


def test_phantom_map_voxel_mean_matches_stored_voxels(shared, tmp_path):
    directory = shared / "data/scans/adc-phantom/scanner-adc"
    files = sorted(map(pydicom.dcmread, directory.iterdir()), key=lambda file: file.ImagePositionPatient[2])
    stored, scan = np.array([file.pixel_array for file in files]), lf.read(adc=directory)
    for column, row in ((79, 51), (44, 31), (61, 82)):
        vial = scan.grid.distances_mm(scan.grid.to_patient((12, row, column))) < 10
        write_volume(tmp_path / "vial.nii.gz", lf.Volume(scan.grid, vial), np.uint8)
        (lesion,) = lf.measure(scan, tmp_path / "vial.nii.gz").lesions
        assert lesion.measurements.adc_voxel_mean_mm2_s == pytest.approx(stored[vial].mean() * 1e-6, rel=1e-5)


def test_phantom_vial_has_same_adc_on_dwi_and_scanner_map(shared):
    directory = shared / "data/scans/adc-phantom"
    scanner_map = lf.read(directory / "scanner-adc")
    dwi = lf.read(directory / "dicom", dwi="3001,3002,3003,3004,3005")
    for vial in ((79, 51), (44, 31), (61, 82)):
        expected = scanner_map.adc.array[make_cylinder_mask(scanner_map.grid, vial, 5, 3).array].mean()
        for scan in (scanner_map, dwi):
            measurements = measure_lesion(scan, make_cylinder_mask(scan.grid, vial, 8.5, 9)).measurements
            assert measurements.adc_mean_mm2_s == pytest.approx(expected, rel=0.03)


def make_image(values):
    return nibabel.Nifti1Image(np.asarray(values, np.float32).T, np.diag([2, 2, 5, 1]))


@pytest.mark.parametrize("factor", [1, 1000])
@pytest.mark.parametrize("source", ["liver-adc/series-1", "dwi/philips/dicom", "dwi/prostate/dicom"])
def test_real_adc_file_is_accepted_and_its_exponential_rejected(source, factor, shared):
    scan = lf.read(shared / "data/scans" / source)
    adc = (scan.adc or adc_map(scan.dwi)).array
    np.testing.assert_allclose(lf.read(adc=make_image(adc * 1e3 * factor)).adc.array, adc, rtol=1e-5)
    for exponential in (np.exp(-800 * adc), np.exp(-800 * adc) * (adc > 0)):
        assert dicom.get_error_code(adc=make_image(exponential * factor)) == "wrong-modality"


@pytest.mark.parametrize("factor", [1, 2500])
def test_pet_file_is_rejected_as_adc_unless_unit_is_given(factor):
    image = make_image(phantoms.simulate_lung_pet_ct(size="small").scan.pet.array * factor)
    assert dicom.get_error_code(adc=image) == "wrong-modality"
    assert dicom.read_paths(adc=image, adc_units="1e-3" if factor == 1 else "1e-6").kind == "ADC"


def test_converted_file_is_rejected_as_other_modality(tmp_path):
    dicom.save_datasets(dicom.make_pet() + make_adc_series(), tmp_path / "in")
    lf.convert(tmp_path / "in", pet=3, out=tmp_path / "pet")
    lf.convert(tmp_path / "in", adc=6, out=tmp_path / "adc")
    assert dicom.get_error_code(adc=tmp_path / "pet/pet_suv.nii.gz", adc_units="1e-3") == "wrong-modality"
    assert dicom.get_error_code(pet=tmp_path / "adc/adc.nii.gz", pet_units="suv") == "wrong-modality"


@pytest.mark.parametrize("blank", [0, -200, np.nan])
@pytest.mark.parametrize("pattern", ["scattered", "one side", "surroundings"])
def test_blank_voxels_do_not_lower_lesion_adc(pattern, blank):
    rng, grid = np.random.default_rng(0), lf.read(adc=make_image(np.full((12, 40, 40), 950))).grid
    inside = grid.distances_mm(grid.centre) < 15
    values = np.where(inside, 950, 1500) + rng.normal(0, 60, grid.shape)
    is_blank = {"scattered": rng.random(grid.shape) < 0.3, "one side": np.arange(40) < 18}.get(
        pattern, ~inside
    )
    scan = lf.read(adc=make_image(np.where(is_blank, blank, values)))
    measurements = measure_lesion(scan, lf.Volume(grid, inside)).measurements
    assert measurements.adc_mean_mm2_s == pytest.approx(0.95e-3, rel=0.02)
    assert measurements.adc_voxel_mean_mm2_s == pytest.approx(0.95e-3, rel=0.01)
    assert measurements.adc_min_mm2_s > 0.6e-3


def test_masked_dwi_voxels_are_excluded_from_adc_statistics():
    volumes = [dicom.make_signal(b) * (np.arange(10) > 2) for b in (0, 800)]
    scan = lf.read(dwi=make_image(volumes), b_values=(0, 800))
    measurements = measure_lesion(scan, lf.Volume(scan.grid, np.ones(scan.grid.shape, bool))).measurements
    assert measurements.adc_voxel_mean_mm2_s == pytest.approx(dicom.ADC_MM2_S, rel=0.05)
