import json

from click.testing import CliRunner

from lesionfield.cli import main
from tests.support import dicom


def invoke_info(*args):
    result = CliRunner().invoke(main, ["info", *map(str, args)])
    assert not any(secret in result.output for secret in ("Roe", "Jane", "ID4711", "19610203"))
    return result


def test_info_lists_series_selection_and_suv_derivation(tmp_path):
    uncorrected = dicom.make_pet(number=4, CorrectedImage="DECY", SeriesDescription="Roe_NAC")
    dicom.save_datasets(dicom.make_pet() + uncorrected + dicom.make_ct(), tmp_path)
    text = invoke_info(tmp_path).output
    for expected in ("* 3  PET, 8 slices: used as the PET", "not attenuation-corrected", "370 MBq", "60 min"):
        assert expected in text
    description = json.loads(invoke_info(tmp_path, "--json", "--weight-kg", "80").output)
    assert [(entry["series"], entry["used"]) for entry in description["series"]] == [
        ("2", True),
        ("3", True),
        ("4", False),
    ]
    assert description["scan"]["pet"]["size"] == [10, 12, 8]
    assert "80 kg" in description["scan"]["suv"]["derivation"][1]


def test_ambiguous_series_lists_candidates_and_succeeds(tmp_path):
    dicom.save_datasets(dicom.make_pet() + dicom.make_pet(number=4, PatientID="other"), tmp_path)
    assert invoke_info(tmp_path).exit_code == 0
    assert "--pet 4" in invoke_info(tmp_path).output
    description = json.loads(invoke_info(tmp_path, "--json").output)
    assert description["scan"] is None and [entry["value"] for entry in description["candidates"]] == [
        "3",
        "4",
    ]


def test_empty_directory_is_refused(tmp_path):
    result = invoke_info(tmp_path)
    assert result.exit_code == 2 and "no DICOM" in result.stderr
