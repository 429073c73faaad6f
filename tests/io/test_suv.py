"""Every PET encoding gives the same SUV, or no SUV and a flag with the cause."""

import json
import math

import numpy as np
import pytest
from pydicom import uid
from pydicom.dataset import FileMetaDataset

from lesionfield import Refusal
from lesionfield.errors import COMMAND_FORMATTER
from lesionfield.io.formats import read_image
from tests.support import dicom
from tests.support.dicom import (
    compute_bq_per_suv,
    make_item,
    make_pet,
    make_value_mapping,
    set_attributes,
    set_private,
    set_radiopharmaceutical,
)

RATE = math.log(2) / dicom.HALF_LIFE_S
MEAN_S = math.log(RATE * 600 / (1 - math.exp(-RATE * 600))) / RATE  # of a frame of ten minutes
BEDS_S = np.repeat([0, 600], 4)
BMI = 70 / 1.75**2
PHILIPS = 0x7053, "Philips PET Private Group"
LATE = {"SeriesTime": "143000"}  # as in a post-processed series


@pytest.fixture
def write_and_read(tmp_path):
    def open_(datasets, syntax=uid.ImplicitVRLittleEndian, **options):
        directory = tmp_path / str(len(list(tmp_path.iterdir())))
        dicom.save_datasets(datasets, directory, syntax)
        return dicom.read_paths(directory, **options)

    return open_


def assert_expected_suv(scan, factor=1.0):
    assert scan.uptake.is_suv, scan.flags
    np.testing.assert_allclose(scan.pet.array, factor * dicom.make_suv(), rtol=2e-5)


def set_bed_times(datasets, references_s=BEDS_S, times=("110000", "111000")):
    for index, (dataset, reference_s) in enumerate(zip(datasets, references_s, strict=True)):
        set_attributes(
            [dataset], AcquisitionTime=times[index // 4], FrameReferenceTime=f"{reference_s * 1000:.1f}"
        )
    return datasets


def make_normalised_pet(suv_type, size_kg, sex="M", units="GML"):
    return make_pet(size_kg / 70, Units=units, SUVType=suv_type, PatientSex=sex)


def set_injection_datetime(datasets, text):
    return set_radiopharmaceutical(
        datasets, RadiopharmaceuticalStartTime=None, RadiopharmaceuticalStartDateTime=text
    )


def make_midnight_pet(**attributes):
    times = {"SeriesTime": "003000", "AcquisitionTime": "003000"}
    return set_radiopharmaceutical(make_pet(**times | attributes), RadiopharmaceuticalStartTime="233000")


def make_enhanced_pet(per_suv, code, **attributes):
    slices = set_attributes(make_pet(per_suv), FrameAcquisitionDuration=600_000.0)
    for dataset, start in zip(slices, np.repeat(["110000", "111000"], 4), strict=True):
        dataset.FrameAcquisitionDateTime = f"20250314{start}"
    classic = dict.fromkeys(
        ["Units", "DecayCorrection", "CorrectedImage", "AcquisitionTime", "ActualFrameDuration"]
    )
    (multiframe,) = set_attributes(
        dicom.make_enhanced(slices), AttenuationCorrected="YES", **classic | attributes
    )
    for frame, dataset in zip(multiframe.PerFrameFunctionalGroupsSequence, slices, strict=True):
        frame.RealWorldValueMappingSequence = [make_value_mapping(code, float(dataset.RescaleSlope))]
    return set_radiopharmaceutical(
        set_injection_datetime([multiframe], "20250314100000"), RadionuclideTotalDose=370
    )


def make_zoned_pet(injected, start, corrected="20250314110000+0100", **attributes):
    """Return an enhanced PET injected at 09:00 UTC and scanned at 10:00 UTC, given those times as text."""
    datasets = make_enhanced_pet(
        compute_bq_per_suv(3600),
        "Bq/ml",
        DecayCorrected="YES",
        DecayCorrectionDateTime=corrected,
        **attributes,
    )
    for frame in datasets[0].PerFrameFunctionalGroupsSequence:
        frame.FrameContentSequence[0].FrameAcquisitionDateTime = start
    return set_injection_datetime(datasets, injected)


def make_mapped_pet(stored, *mappings):
    """Return an enhanced PET with the pixel values `stored`, and `mappings` in the shared groups."""
    datasets = dicom.make_enhanced(make_pet(1000, values=stored / 1000, Units=None, RescaleType="US"))
    datasets[0].SharedFunctionalGroupsSequence[0].RealWorldValueMappingSequence = list(mappings)
    return datasets


def make_long_lived_pet(half_life_s, days, injected):
    slices = make_pet(compute_bq_per_suv(days * 86400 + 3600, half_life_s))
    return set_radiopharmaceutical(
        set_injection_datetime(slices, injected), RadionuclideHalfLife=half_life_s, Radiopharmaceutical=None
    )


def make_nuclide_code(code, meaning=None):
    return [make_item(CodeValue=code, CodeMeaning=meaning)]


def make_zirconium_pet(injected):
    return make_long_lived_pet(282276, 4, injected)


ENCODINGS = {
    "plain": make_pet,
    "ADMIN is not decayed twice": lambda: make_pet(compute_bq_per_suv(0), DecayCorrection="ADMIN"),
    "NONE": lambda: set_bed_times(
        make_pet(compute_bq_per_suv(3600 + BEDS_S + MEAN_S), DecayCorrection="NONE")
    ),
    "midnight": make_midnight_pet,
    "midnight with dates": lambda: set_injection_datetime(make_midnight_pet(), "20250313233000"),
    "midnight with the scan's date on the injection": lambda: set_injection_datetime(
        make_midnight_pet(), "20250314233000"
    ),
    "midnight between beds": lambda: set_radiopharmaceutical(
        set_bed_times(make_pet(SeriesTime="235500"), times=("235500", "000500")),
        RadiopharmaceuticalStartTime="225500",
    ),
    "anonymiser moved all but the injection": lambda: set_injection_datetime(make_pet(), "20190702100000.00"),
    "anonymiser moved it by a day": lambda: set_injection_datetime(make_pet(), "20250313100000"),
    "anonymiser moved the series date back": lambda: set_injection_datetime(
        make_pet(SeriesDate="19000101"), "20250314100000"
    ),
    "anonymiser moved the series date on": lambda: set_injection_datetime(
        make_pet(SeriesDate="20310101"), "20250314100000"
    ),
    "date-time blanked beside the time": lambda: set_radiopharmaceutical(
        make_pet(), RadiopharmaceuticalStartDateTime="19000101000000"
    ),
    "date-time before a stale time": lambda: set_radiopharmaceutical(
        set_injection_datetime(make_pet(), "20250314100000"), RadiopharmaceuticalStartTime="0940"
    ),
    "no dates": lambda: make_pet(SeriesDate=None, AcquisitionDate=None),
    "injection in UTC": lambda: set_injection_datetime(
        make_pet(TimezoneOffsetFromUTC="+0200"), "20250314080000+0000"
    ),
    "injection in UTC, zone from the acquisition": lambda: set_injection_datetime(
        make_pet(AcquisitionDateTime="20250314110000-0500"), "20250314150000+0000"
    ),
    "acquisition in UTC beside its local time": lambda: set_injection_datetime(
        make_pet(AcquisitionDateTime="20250314053000+0000"), "20250314043000+0000"
    ),
    "injection in UTC beside its local time": lambda: set_radiopharmaceutical(
        make_pet(), RadiopharmaceuticalStartDateTime="20250314090000+0000"
    ),
    "local time is UTC": lambda: set_radiopharmaceutical(
        make_pet(), RadiopharmaceuticalStartDateTime="20250314100000+0000"
    ),
    "only the injection has an offset": lambda: set_injection_datetime(make_pet(), "20250314100000+0100"),
    "enhanced, injection in UTC": lambda: make_zoned_pet("20250314090000+0000", "20250314110000+0100"),
    "enhanced, three offsets across midnight": lambda: make_zoned_pet(
        "20250313230000-1000", "20250314153000+0530"
    ),
    "enhanced, all in UTC": lambda: make_zoned_pet(
        "20250314090000+0000", "20250314100000+0000", "20250314100000+0000"
    ),
    "enhanced, corrected to the injection in UTC": lambda: set_injection_datetime(
        make_enhanced_pet(
            compute_bq_per_suv(0),
            "Bq/ml",
            DecayCorrected="YES",
            DecayCorrectionDateTime="20250314090000+0000",
        ),
        "20250314100000+0100",
    ),
    "lookup table": lambda: make_mapped_pet(
        3000 - dicom.make_pattern(),
        make_value_mapping("g/ml{SUVbw}", table=3 - np.arange(-1000, 2501) / 1000, value_range=(-1000, 2500)),
    ),
    "mapping in two ranges": lambda: make_mapped_pet(
        dicom.make_pattern() * np.where(dicom.make_pattern() > 2000, 4, 1),
        make_value_mapping("g/ml{SUVbw}", 0.001, value_range=(0, 2000)),
        make_value_mapping("{counts}", 7.0, value_range=(0, 16000)),
        make_value_mapping("g/ml{SUVbw}", 0.00025, value_range=(2001, 16000)),
    ),
    "four days after zirconium": lambda: make_zirconium_pet("20250310100000"),
    "two days after copper": lambda: make_long_lived_pet(45721, 2, "20250312100000"),
    "dose in MBq": lambda: set_radiopharmaceutical(make_pet(), RadionuclideTotalDose=370),
    "weight in grams": lambda: make_pet(PatientWeight=70_000),
    "gallium": lambda: set_radiopharmaceutical(
        make_pet(compute_bq_per_suv(3600, 4062.6)),
        RadionuclideHalfLife=4062.6,
        RadionuclideCodeSequence=make_nuclide_code("C-131A3"),
    ),
    "a low dose confirmed by the tissue SUV": lambda: set_radiopharmaceutical(
        make_pet(compute_bq_per_suv(3600) / 37), RadionuclideTotalDose=1e7
    ),
    "a high dose confirmed by the tissue SUV": lambda: set_radiopharmaceutical(
        make_pet(compute_bq_per_suv(3600) * 5), RadionuclideTotalDose=1850
    ),
    "series time half an hour early": lambda: set_bed_times(make_pet(SeriesTime="103000"), BEDS_S + MEAN_S),
    "series time early, one bed, GE": lambda: make_pet(
        SeriesTime="104000", FrameReferenceTime=0, Manufacturer="GE"
    ),
    "series time reset to a later bed": lambda: set_bed_times(
        make_pet(compute_bq_per_suv(2400)), 1200 + BEDS_S + MEAN_S
    ),
    "frame times that are all zero": lambda: set_bed_times(
        make_pet(compute_bq_per_suv(3300), SeriesTime="105500"), BEDS_S * 0
    ),
    "a later bed stamped with the first one's time": lambda: make_pet(FrameReferenceTime=1_300_000),
    "GE's reference time": lambda: set_private(
        make_pet(compute_bq_per_suv(3000), **LATE), 0x0009, "GEMS_PETD_01", 0x0D, "DT", "20250314105000.00"
    ),
    "Siemens' reference time, on its old date": lambda: set_private(
        make_pet(compute_bq_per_suv(3000)), 0x0071, "SIEMENS MED PT", 0x22, "DT", "20190702105000.000000"
    ),
    "another manufacturer's attribute at that tag": lambda: set_private(
        make_pet(), 0x0009, "OTHER", 0x0D, "DT", "20250314105000"
    ),
    "series time before the first bed": lambda: make_pet(AcquisitionTime="111500"),
    "worked back": lambda: set_bed_times(make_pet(compute_bq_per_suv(3480), **LATE), 120 + BEDS_S + MEAN_S),
    "worked back, processed next morning": lambda: set_bed_times(
        make_pet(SeriesDate="20250315", SeriesTime="103000"), BEDS_S + MEAN_S
    ),
    "worked back for GE": lambda: set_bed_times(
        make_pet(compute_bq_per_suv(3480), Manufacturer="GE MEDICAL SYSTEMS", **LATE), 120 + BEDS_S
    ),
    "GE stamps all beds alike": lambda: set_bed_times(
        make_pet(Manufacturer="GE MEDICAL SYSTEMS", **LATE), times=("110000", "110000")
    ),
    "GML": lambda: make_pet(1, Units="GML", PatientWeight=None),
    "LBM": lambda: make_normalised_pet("LBM", 77 - 120 * 0.16),
    "James, man": lambda: make_normalised_pet("LBMJAMES128", 77 - 128 * 0.16),
    "James, woman": lambda: make_normalised_pet("LBMJAMES128", 74.9 - 148 * 0.16, "F"),
    "James, other": lambda: make_normalised_pet("LBMJAMES128", (56.52 + 51.22) / 2, "O"),
    "Janmahasatian, man": lambda: make_normalised_pet("LBMJANMA", 9270 * 70 / (6680 + 216 * BMI)),
    "Janmahasatian, woman": lambda: make_normalised_pet("LBMJANMA", 9270 * 70 / (8780 + 244 * BMI), "F"),
    "ideal weight, man": lambda: make_normalised_pet("IBW", 48 + 1.06 * 23),
    "ideal weight, woman, height in cm": lambda: set_attributes(
        make_normalised_pet("IBW", 45.5 + 0.91 * 23, "F"), PatientSize=175
    ),
    "surface area": lambda: make_normalised_pet("BSA", 18.48143, units="CM2ML"),
    "counts to SUV": lambda: set_private(make_pet(2000, Units="CNTS"), *PHILIPS, 0x00, "DS", "0.0005"),
    "counts to Bq/mL": lambda: set_private(
        make_pet(compute_bq_per_suv(3600) / 2, Units="CNTS"), *PHILIPS, 0x09, "DS", "2"
    ),
    "dose edited after the scanner's SUV": lambda: set_private(
        ENCODINGS["counts to Bq/mL"](), *PHILIPS, 0x00, "DS", "0.0009"
    ),
    "Bq/mL beside stale factors": lambda: set_private(make_pet(), *PHILIPS, 0x00, "DS", "0.0009"),
    "enhanced": lambda: make_enhanced_pet(
        compute_bq_per_suv(3300), "Bq/ml", DecayCorrected="YES", DecayCorrectionDateTime="20250314105500"
    ),
    "enhanced, corrected to the injection": lambda: make_enhanced_pet(
        compute_bq_per_suv(0), "Bq/ml", DecayCorrected="YES", DecayCorrectionDateTime="20250314100000"
    ),
    "enhanced, not corrected": lambda: make_enhanced_pet(
        compute_bq_per_suv(3600 + BEDS_S + MEAN_S), "Bq/ml", DecayCorrected="NO"
    ),
    "enhanced, in SUV": lambda: make_enhanced_pet(1, "g/ml{SUVbw}"),
    "enhanced, in SUL": lambda: make_enhanced_pet(57.8 / 70, "{SUVlbm}g/ml"),
    "classic attributes in frames": lambda: dicom.make_enhanced(make_pet()),
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_every_encoding_gives_the_same_suv(name, write_and_read):
    assert_expected_suv(write_and_read(ENCODINGS[name]()))


@pytest.mark.filterwarnings("ignore")
def test_suv_of_legacy_converted_pet_written_by_highdicom(write_and_read):
    from highdicom.legacy import LegacyConvertedEnhancedPETImage

    slices = set_attributes(
        ENCODINGS["NONE"](), StudyID="1", StudyTime="10", AccessionNumber="", Manufacturer="ACME"
    )
    set_attributes(slices, ReferringPhysicianName="", ContentDate="20250314", ContentTime="110000")
    for dataset in slices:
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    assert_expected_suv(write_and_read([LegacyConvertedEnhancedPETImage(slices, "1.2.7", 3, "1.2.8", 1)]))


def test_lookup_table_defines_only_its_range(write_and_read):
    stored = dicom.make_pattern()

    def read_with_table(table):
        mapping = make_value_mapping("g/ml{SUVbw}", table=table, value_range=(0, 2999))
        for dataset in datasets:
            dataset.SharedFunctionalGroupsSequence[0].RealWorldValueMappingSequence = [mapping]
        return write_and_read(datasets, uid.ExplicitVRLittleEndian)

    datasets, table = make_mapped_pet(stored), np.sqrt(np.arange(3000))
    scan = read_with_table(table)
    np.testing.assert_allclose(
        scan.pet.voxels[:], np.where(stored < 3000, np.sqrt(stored), np.nan), rtol=1e-6
    )
    assert scan.fingerprint == read_with_table(table).fingerprint != read_with_table(2 * table).fingerprint
    with pytest.raises(Refusal, match="2999 entries"):
        read_with_table(table[1:])


def test_read_rejects_modality_lut(write_and_read):
    datasets = set_attributes(
        make_pet(), RescaleSlope=None, ModalityLUTSequence=[make_item(LUTExplanation="x")]
    )
    with pytest.raises(Refusal, match="Modality LUT"):
        write_and_read(datasets)


def test_dicom_activity_declared_as_suv_gives_no_suv(write_and_read):
    scan = write_and_read(make_pet(Units=None), pet_units="suv")
    assert not scan.uptake.is_suv and scan.flags[0].parameters["cause"].code == "not-suv"


def test_rescale_slope_is_applied_per_slice(write_and_read):
    gains = np.arange(1.0, 9.0)
    scan = write_and_read(make_pet(compute_bq_per_suv(3600) * gains))
    assert_expected_suv(scan, gains[:, None, None])


NO_SUV_CASES = {
    "counts without a factor": (lambda: make_pet(Units="CNTS"), "counts"),
    "a factor of zero": (lambda: set_private(make_pet(Units="CNTS"), *PHILIPS, 0x00, "DS", "0"), "counts"),
    "PROPCNTS": (lambda: set_private(make_pet(Units="PROPCNTS"), *PHILIPS, 0x00, "DS", "0.1"), "PROPCNTS"),
    "no attenuation correction": (lambda: make_pet(CorrectedImage=["DECY"]), "attenuation"),
    "no decay correction stated": (lambda: make_pet(DecayCorrection=None), "decay"),
    "late series, no frame times": (lambda: make_pet(**LATE), "time"),
    "injection after the scan": (
        lambda: set_radiopharmaceutical(make_pet(), RadiopharmaceuticalStartTime="113000"),
        "--injection-time",
    ),
    "injection time blanked": (
        lambda: set_radiopharmaceutical(make_pet(), RadiopharmaceuticalStartTime="000000"),
        "--injection-time",
    ),
    "injection date alone": (lambda: set_injection_datetime(make_pet(), "20250314"), "--injection-time"),
    "zirconium with a moved date": (lambda: make_zirconium_pet("20190310100000"), "long-lived"),
    "zirconium with one date written over all": (
        lambda: set_attributes(
            make_zirconium_pet("19000101100000"), SeriesDate="19000101", AcquisitionDate="19000101"
        ),
        "long-lived",
    ),
    "surface area in g/mL": (lambda: make_normalised_pet("BSA", 18.48143), "contradict"),
    "dose in kBq": (lambda: set_radiopharmaceutical(make_pet(), RadionuclideTotalDose=370_000), "--dose-mbq"),
    "dose in µCi": (lambda: set_radiopharmaceutical(make_pet(), RadionuclideTotalDose=9999), "µCi"),
    "dose in mCi": (lambda: set_radiopharmaceutical(make_pet(), RadionuclideTotalDose=10), "mCi"),
    "mCi typed as MBq": (lambda: set_radiopharmaceutical(make_pet(), RadionuclideTotalDose=1e7), "mCi"),
    "1 kg at 1.75 m": (lambda: make_pet(PatientWeight=1), "cannot weigh"),
    "1 kg in the scanner's SUV": (lambda: make_pet(1 / 70, Units="GML", PatientWeight=1), "cannot weigh"),
    "1 kg without a height": (lambda: make_pet(PatientWeight=1, PatientSize=None), "weight mistyped"),
    "height in inches": (lambda: make_pet(PatientSize=69), "cannot weigh"),
    **{
        f"carbon's half-life for {name}": (
            lambda drug=drug: set_radiopharmaceutical(
                make_pet(), RadionuclideHalfLife=1223, **{"Radiopharmaceutical": None} | drug
            ),
            "--half-life-s",
        )
        for name, drug in {
            "SNOMED's fluorine": {"RadionuclideCodeSequence": make_nuclide_code("77004003")},
            "fluorine in words": {"RadionuclideCodeSequence": make_nuclide_code("99", "F^18^[^18^Fluorine]")},
            "FDG": {"Radiopharmaceutical": "Fluorodeoxyglucose"},
            "a gallium tracer": {"Radiopharmaceutical": "Ga-68 PSMA-11"},
        }.items()
    },
    "scan in UTC, injection in an unknown zone": (
        lambda: make_zoned_pet("20250314080000", "20250314100000+0000"),
        "started at 10:00",
    ),
    "mapping to another unit": (
        lambda: make_mapped_pet(dicom.make_pattern(), make_value_mapping("kBq/ml", 1.0)),
        "kBq/ml",
    ),
    "weight of zero": (lambda: make_pet(PatientWeight=0), "--weight-kg"),
    "weights differ": (
        lambda: (both := make_pet())[:4] + set_attributes(both[4:], PatientWeight=80),
        "disagree",
    ),
    "lean mass without sex": (lambda: make_normalised_pet("LBM", 50, ""), "--sex"),
    "a slope lost": (lambda: (both := make_pet())[:4] + set_attributes(both[4:], RescaleSlope=None), "slope"),
    "no sequence": (
        lambda: set_attributes(make_pet(), RadiopharmaceuticalInformationSequence=None),
        "--dose-mbq",
    ),
}


@pytest.mark.parametrize("name", NO_SUV_CASES)
def test_no_suv_flag_states_cause(name, write_and_read):
    build, reason = NO_SUV_CASES[name]
    scan = write_and_read(build())
    assert not scan.uptake.is_suv
    assert dicom.get_flag_codes(scan) == ["no-suv"] and reason in scan.flags[0].format_for(COMMAND_FORMATTER)
    assert scan.pet.array.min() > 0


@pytest.mark.parametrize(
    ("build", "option", "value"),
    [
        (lambda: make_pet(PatientWeight=None), "weight_kg", 70),
        (lambda: set_radiopharmaceutical(make_pet(), RadionuclideTotalDose=None), "dose_mbq", 370),
        (
            lambda: set_radiopharmaceutical(make_pet(), RadionuclideHalfLife=None),
            "half_life_s",
            dicom.HALF_LIFE_S,
        ),
        (
            lambda: set_radiopharmaceutical(make_pet(), RadiopharmaceuticalStartTime=None),
            "injection_time",
            "10:00",
        ),
        (
            lambda: set_radiopharmaceutical(make_pet(), RadiopharmaceuticalStartTime=None),
            "injection_time",
            "10.00 am",
        ),
        (lambda: make_zirconium_pet("20190310100000"), "injection_time", "2025-03-10 10:00:00"),
        (lambda: set_attributes(make_normalised_pet("IBW", 72.38), PatientSize=None), "height_cm", 175),
        (lambda: make_pet(PatientWeight=1), "weight_kg", 70),
        (lambda: make_pet(1 / 70, Units="GML", PatientWeight=1), "weight_kg", 70),
        (lambda: make_pet(PatientSize=69), "height_cm", 175),
        (lambda: set_injection_datetime(make_pet(), "20250314090000+0000"), "injection_time", "10:00"),
        (lambda: make_mapped_pet(dicom.make_pattern(), make_value_mapping("1", 0.001)), "pet_units", "suv"),
        (lambda: set_radiopharmaceutical(make_pet(), RadionuclideTotalDose=10), "dose_mbq", 370),
        (
            lambda: set_radiopharmaceutical(make_pet(), RadionuclideHalfLife=1223),
            "half_life_s",
            dicom.HALF_LIFE_S,
        ),
        (lambda: make_pet(1, Units=None), "pet_units", "SUV"),
    ],
)
def test_missing_header_value_requires_option(build, option, value, write_and_read):
    uncalibrated = write_and_read(build())
    assert not uncalibrated.uptake.is_suv
    assert f"--{option.replace('_', '-')}" in uncalibrated.flags[0].format_for(COMMAND_FORMATTER)
    assert_expected_suv(write_and_read(build(), **{option: value}))


@pytest.mark.parametrize("name", ["plain", "counts to SUV", "James, man"])
def test_dose_weight_and_time_overrides_rescale_suv(name, write_and_read):
    assert_expected_suv(write_and_read(ENCODINGS[name](), dose_mbq=185, weight_kg=77), 2.2)
    assert_expected_suv(write_and_read(ENCODINGS[name](), injection_time="09:30"), math.exp(RATE * 1800))


def test_uptake_option_must_match_headers(write_and_read):
    assert write_and_read(make_pet(), uptake_min=60.5).uptake.minutes == 60
    assert write_and_read(make_pet(), uptake_min=90, injection_time="09:30").uptake.minutes == 90
    with pytest.raises(Refusal, match=r"60\.0 min, not 90.*injection_time"):
        write_and_read(make_pet(), uptake_min=90)


def test_lean_factor_uptake_time_and_study(write_and_read):
    scan = write_and_read(make_pet(Manufacturer="ACME", ReconstructionMethod="OSEM"))
    assert scan.uptake.lean_factor == pytest.approx(56.52 / 70)
    assert (scan.uptake.minutes, scan.uptake.tracer) == (60, "FDG")
    assert (str(scan.study.acquired), scan.study.scanner, scan.study.protocol) == (
        "2025-03-14 11:00:00",
        "ACME",
        "OSEM",
    )
    assert (scan.uptake.weight_kg, scan.uptake.height_cm, scan.uptake.dose_mbq) == (70, 175, 370)
    assert (scan.study.patient_name, scan.study.birth_date) == (("ROE", "JANE"), "19610203")
    assert not any(identifier in repr(scan).upper() for identifier in ("ROE", "4711", "1961"))
    assert write_and_read(make_pet(PatientSize=69), weight_kg=70).uptake.lean_factor is None
    assert write_and_read(make_pet(PatientSize=None)).uptake.lean_factor is None


@pytest.mark.parametrize(
    "options",
    [
        {"weight_kg": -1},
        {"dose_mbq": 370e6},
        {"sex": "x"},
        {"weight_kg": 70, "height_cm": 69},
        {"injection_time": "25:00"},
        {"pet_units": "bq"},
    ],
)
def test_read_rejects_implausible_options(options, write_and_read):
    with pytest.raises(Refusal):
        write_and_read(make_pet(), **options)


def test_digital_reference_objects_give_expected_suv(shared):
    directories = sorted((shared / "data/scans/suv").iterdir())
    assert len(directories) == 13
    for directory in directories:
        scan = dicom.read_paths(directory / "dicom")
        values = scan.pet.array[read_image(directory / "mask.nii.gz").mask_on(scan.grid)]
        tolerance = 0.03 if directory.name == "DRO_2_3" else 0.01
        assert np.percentile(values, [0, 50, 100]) == pytest.approx([0.2, 1, 4], abs=tolerance), (
            directory.name
        )


@pytest.mark.parametrize("name", ["utc-offsets", "lookup-table"])
def test_enhanced_reference_objects_give_expected_suv(name, shared):
    scan = dicom.read_paths(shared / f"data/scans/misread/enhanced-pet-{name}.dcm")
    assert scan.uptake.is_suv and scan.uptake.minutes == 60 and not scan.flags
    assert np.unique(scan.pet.array) == pytest.approx([0, 0.2, 1, 4], abs=0.01)


CORNERSTONE = {
    "SIEMENS": 4.27483e-4,
    "GE_MEDICAL_AND_BQML": 5.36739e-4,
    "PHILIPS_BQML": 7.46375e-4,
    "PHILIPS_CNTS_AND_BQML_SUV": 5.51e-4,
    "PHILIPS_CNTS_AND_SUV": 7.28e-4,
    "BQML_AC_DT_lessThan_S_DT_SIEMENS": 4.06916e-4,
    "CPS_AND_BQML_AC_DT_-_S_DT": 2.65033e-4,
    "RADIOPHARM_DATETIME_UNDEFINED": 3.72109e-4,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CORNERSTONE)
def test_real_headers_match_cornerstone_suv_factor(name, shared, write_and_read):
    headers = json.loads((shared / f"data/scans/suv-headers/{name}-instances.json").read_text())
    datasets = dicom.make_series("PT", np.ones((3, 4, 4)), number=1)
    for dataset, header in zip(datasets, headers, strict=True):
        for key, value in header.pop("PhilipsPETPrivateGroup").items():
            set_private([dataset], *PHILIPS, 0x00 if key == "SUVScaleFactor" else 0x09, "DS", value)
        drug = make_item(**{key: header.pop(key) for key in list(header) if key.startswith("Radio")})
        set_attributes([dataset], **header, RadiopharmaceuticalInformationSequence=[drug])
    np.testing.assert_allclose(write_and_read(datasets).pet.array, CORNERSTONE[name], rtol=1e-3)


def test_real_pet_matches_reference_suv(shared):
    scan = dicom.read_paths(shared / "data/scans/pet-ct/dicom")
    reference = read_image(shared / "data/cases/sarcoma/STS_001/pet.nii.gz")
    assert scan.kind == "PET/CT"
    np.testing.assert_allclose(scan.pet.sample(reference.grid), reference.array, atol=2e-3)
