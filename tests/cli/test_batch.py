import pytest
from click.testing import CliRunner

from lesionfield import phantoms
from lesionfield.cli import main
from tests.support.cohorts import make_row, read_rows, write_cohort, write_rows


def invoke_batch(directory, *options):
    return CliRunner().invoke(
        main, ["batch", str(directory / "cases.csv"), "-o", str(directory / "out"), *options]
    )


def test_failed_rows_are_printed_and_exit_with_status_1(tmp_path):
    write_cohort(tmp_path)
    assert invoke_batch(tmp_path, "--jobs", "1").exit_code == 0

    write_rows(tmp_path, [make_row("a"), make_row("gone")])
    result = invoke_batch(tmp_path, "--jobs", "1")

    assert result.exit_code == 1 and "1 outlined" in result.stdout and "Failed: gone" in result.stderr
    assert "gone.nii.gz" in result.stderr


def test_click_without_lesion_is_not_counted_as_failed(tmp_path):
    write_cohort(tmp_path)
    write_rows(tmp_path, [make_row("a", source="scans/Roe_Jane"), make_row("b", settings="suv=50")])
    result = invoke_batch(tmp_path, "--jobs", "1")

    assert "1 outlined, 0 of them flagged; 1 without a lesion; 0 failed" in result.stdout
    assert "contain paths: source" in result.stderr
    assert "Roe" not in (tmp_path / "out/results.csv").read_text() + (tmp_path / "out/totals.csv").read_text()


@pytest.mark.parametrize(
    "options", [("--method", "otsu"), ("--jobs", "0"), ("--export", "pdf"), ("--set", "percent=lots")]
)
def test_invalid_option_is_refused_before_processing(tmp_path, options):
    write_cohort(tmp_path, "a")
    result = invoke_batch(tmp_path, *options)

    assert result.exit_code == 2 and result.stderr.count("\n") == 1 and not (tmp_path / "out").exists()


def test_pet_units_option_applies_to_all_rows(tmp_path):
    write_cohort(tmp_path, "a", pet_units="")
    invoke_batch(tmp_path, "--pet-units", "SUV")

    assert float(read_rows(tmp_path / "out/results.csv")[0]["suv_max"]) == 10


def test_rerun_adds_export_to_dicom_case(tmp_path):
    phantom = phantoms.simulate_lung_pet_ct(size="small")
    phantoms.write_dicom(phantom.scan, tmp_path / "dicom")
    write_rows(tmp_path, [{"case": "p", "input": "dicom", "at": " ".join(map(str, phantom.click))}])

    assert invoke_batch(tmp_path).exit_code == invoke_batch(tmp_path, "--export", "rtstruct").exit_code == 0

    assert (tmp_path / "out/p/rtstruct.dcm").is_file()
    assert float(read_rows(tmp_path / "out/results.csv")[0]["suv_max"]) > 4
