from click.testing import CliRunner

from lesionfield.cli import main
from tests.support.cohorts import make_row, write_cohort, write_rows


def invoke_evaluate(directory, *options):
    arguments = [
        "evaluate",
        str(directory / "cases.csv"),
        "-o",
        str(directory / "out"),
        "--jobs",
        "1",
        *options,
    ]
    return CliRunner().invoke(main, arguments)


def test_evaluate_prints_line_per_method_and_group(tmp_path):
    write_cohort(tmp_path, site="wall")
    result = invoke_evaluate(tmp_path, "--method", "threshold,fcm", "--by", "site", "--no-pictures")

    assert result.exit_code == 0
    lines = [line.split()[:6] for line in result.stdout.splitlines()[1:5]]
    assert lines == [[g, m, "2", "0", "0", "1.000"] for g in ("all", "wall") for m in ("threshold", "fcm")]
    assert "data:image" not in (tmp_path / "out/report.html").read_text("utf-8")


def test_exit_status_is_1_for_failed_row_and_2_for_invalid_option(tmp_path):
    write_rows(tmp_path, [make_row("gone")])
    assert invoke_evaluate(tmp_path).exit_code == 1

    result = invoke_evaluate(tmp_path, "--by", "site")
    assert result.exit_code == 2 and "no column site" in result.stderr
