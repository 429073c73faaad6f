from dataclasses import replace

import pydicom
import pytest
from pydicom.sr.codedict import codes

import lesionfield as lf
from lesionfield import phantoms
from lesionfield.export import write_exports
from lesionfield.model import Analysis, Measurements, Volume
from lesionfield.model.flags import Flag
from lesionfield.model.quantities import B_VALUE, METABOLIC_VOLUME, QUANTITIES
from tests.support import external_validators
from tests.support.outlines import CENTRE, compute_sphere_depth, make_result, write_ct

SUV, SUL, ADC = ("126401", "g/ml{SUVbw}"), ("126406", "g/ml{SUVlbm(James128)}"), ("113041", "mm2/s")
STATISTICS = {
    "min": "255605001",
    "median": "373099004",
    "mean": "373098007",
    "max": "56851009",
    "sd": "386136009",
    "peak": "126031",
}
MEANINGS = {  # quantity, unit and derivation
    ("118565006", "ml", None): "volume_ml",
    ("126032", "ml", None): "volume_ml",
    ("L0JK", "mm", None): "longest_diameter_mm",
    ("103339001", "mm", None): "longest_axial_diameter_mm",
    ("112031", "[hnsf'U]", STATISTICS["mean"]): "hu_mean",
    ("112031", "[hnsf'U]", STATISTICS["sd"]): "hu_sd",
    ("126033", "g", None): "tlg_g",
    **{(*SUV, code): f"suv_{name}" for name, code in STATISTICS.items()},
    **{(*SUL, code): f"sul_{name}" for name, code in STATISTICS.items()},
    **{(*ADC, code): f"adc_{name}_mm2_s" for name, code in STATISTICS.items()},
}
CODED = {name: row.coded for name, row in QUANTITIES.items() if row.coded}


def measure_phantom(kind, directory):
    if kind == "DWI":
        phantom = phantoms.simulate_liver_dwi(
            1, size="small", tumours=(phantoms.LIVER_METASTASIS, phantoms.LIVER_SATELLITE)
        )
    else:
        phantom = phantoms.simulate_lung_pet_ct(
            1, size="small", tumours=(phantoms.LUNG_TUMOUR, phantoms.LUNG_NODULE)
        )
    phantoms.write_dicom(phantom.scan, directory)
    grid = phantom.scan.grid
    labels = sum(truth.mask.mask_on(grid).astype("u1") * n for n, truth in enumerate(phantom.truths, 1))
    return lf.measure(
        lf.read(directory / "pet" if kind == "PET" else directory),
        external_validators.to_itk_image(Volume(grid, labels)),
    )


@pytest.mark.parametrize(
    ("kind", "series", "required_name"),
    [("PET/CT", "ct", "sul_max"), ("PET", "pet", "tlg_g"), ("DWI", "dwi", "adc_mean_mm2_s")],
)
def test_dcmqi_reads_every_sr_value(tmp_path, kind, series, required_name):
    result = measure_phantom(kind, tmp_path / "scan")
    paths = write_exports(result, ["rtstruct", "seg", "sr"], tmp_path)
    seg, source = pydicom.dcmread(paths[1]), pydicom.dcmread(tmp_path / "scan" / series / "0001.dcm")
    groups = external_validators.read_dcmqi_report(paths[2])["Measurements"]
    assert len(groups) == 2
    for label, (group, lesion) in enumerate(zip(groups, result.lesions, strict=True), 1):
        actual = {}
        for item in group["measurementItems"]:
            key = tuple(
                item.get(part, {}).get("CodeValue") for part in ("quantity", "units", "derivationModifier")
            )
            actual[MEANINGS[key]] = float(item["value"])
            if key[:2] == ADC:
                b_values = [
                    float(b["derivationParameterValue"]) for b in item["measurementDerivationParameters"]
                ]
                assert b_values == [image.b for image in result.scan.dwi]
        expected = {name: value for name, value in lesion.measurements.as_dict().items() if name in CODED}
        assert required_name in actual and actual == pytest.approx(expected, rel=1e-9)
        assert (group["segmentationSOPInstanceUID"], group["ReferencedSegment"]) == (
            seg.SOPInstanceUID,
            label,
        )
        assert group["TrackingIdentifier"] == lesion.name
        assert group["TrackingUniqueIdentifier"] == seg.SegmentSequence[label - 1].TrackingUID
        assert group["SourceSeriesForImageSegmentation"] == source.SeriesInstanceUID
    assert [external_validators.get_dciodvfy_errors(path) for path in paths] == [[], [], []]


@pytest.mark.parametrize("enhanced", [False, True])
def test_sr_is_independent_of_seg_request_and_contains_flags(tmp_path, enhanced):
    scan = write_ct(tmp_path / "ct", enhanced=enhanced)
    result = make_result(scan, {"node": compute_sphere_depth(scan.grid, 9)}, flags=(Flag.BOX_EDGE(),))
    together = pydicom.dcmread(write_exports(result, ["seg", "sr"], tmp_path)[1])
    seg, path = write_exports(result, ["sr"], tmp_path)
    alone = pydicom.dcmread(path)
    assert (alone.SOPInstanceUID, alone.ContentSequence) == (
        together.SOPInstanceUID,
        together.ContentSequence,
    )
    assert (alone.VerificationFlag, alone.PreliminaryFlag) == ("UNVERIFIED", "PRELIMINARY")
    (group,) = external_validators.read_dcmqi_report(path)["Measurements"]
    assert group["segmentationSOPInstanceUID"] == pydicom.dcmread(seg).SOPInstanceUID
    assert Flag.BOX_EDGE() in [item["conceptValue"] for item in group["qualitativeEvaluations"]]
    assert external_validators.get_dciodvfy_errors(path) == []


def test_extreme_values_fit_decimal_string(tmp_path):
    scan = write_ct(tmp_path / "ct")
    (lesion,) = (result := make_result(scan, {"node": compute_sphere_depth(scan.grid, 9)})).lesions
    numbers = Measurements(
        1 / 3, longest_diameter_mm=2 / 3, suv_min=-1e-7 / 3, tlg_g=1e17 / 3, adc_mean_mm2_s=1e-3 / 3
    )
    result = replace(result, lesions=(replace(lesion, analysis=Analysis(numbers)),))
    _, path = write_exports(result, ["sr"], tmp_path)
    values = [
        float(item["value"])
        for item in external_validators.read_dcmqi_report(path)["Measurements"][0]["measurementItems"]
    ]
    assert values == pytest.approx(list(numbers.as_dict().values()), rel=1e-8)


def test_measurements_missing_from_some_lesions_come_last(tmp_path):
    scan = write_ct(tmp_path / "ct")
    result = make_result(
        scan, {"a": compute_sphere_depth(scan.grid, 9), "b": compute_sphere_depth(scan.grid, 9, CENTRE + 15)}
    )
    numbers = [
        Measurements(1, longest_diameter_mm=2, suv_peak=3, tlg_g=4),
        Measurements(1, longest_diameter_mm=2, tlg_g=4),
    ]
    lesions = tuple(
        replace(item, analysis=Analysis(measurements))
        for item, measurements in zip(result.lesions, numbers, strict=True)
    )
    _, path = write_exports(replace(result, lesions=lesions), ["sr"], tmp_path)
    groups = external_validators.read_dcmqi_report(path)["Measurements"]
    assert [[float(item["value"]) for item in group["measurementItems"]] for group in groups] == [
        [1, 2, 4, 3],
        [1, 2, 4],
    ]


def test_measurement_codes_are_unique():
    assert len(set(CODED.values())) == len(CODED)


def test_codes_match_dicom_standard():
    """pydicom's tables are generated from PS3.16. They contain no general units, such as mm."""
    known = {
        (code.value, code.scheme_designator): code.meaning.lower()
        for group in (
            codes.CID7464,
            codes.CID7466,
            codes.CID7469,
            codes.CID7474,
            codes.CID7276,
            codes.CID7181,
        )
        for code in group.concepts.values()
    }
    used = {code for coded in (*CODED.values(), METABOLIC_VOLUME, B_VALUE) for code in coded if code}
    for value, scheme, meaning in used:
        if value not in ("mm", "ml", "g", "s/mm2"):
            assert known[value, scheme] == meaning.lower()
