"""Each error of a cohort run has a stable code."""

import errno
import sys

import pytest

import lesionfield as lf
from lesionfield.cohort import outcomes, spreadsheet, workers
from lesionfield.cohort.case_table import read_table
from tests.support.cohorts import make_row, run_faulty_job, write_cohort, write_rows


def get_error_code(function, *args, **kwargs):
    with pytest.raises(lf.Refusal) as raised:
        function(*args, **kwargs)
    return raised.value.code


@pytest.mark.parametrize(
    ("content", "code"),
    [
        (None, "no-such-file"),
        (b"\xff\xfe", "not-utf-8"),
        (b"case,at\na,1 2 3", "no-header"),
        (b"case,pet\n", "no-rows"),
        (b"case,pet,PET\na,p,p", "column-twice"),
        (b'case,pet,note\na,p,"x\nb,p,y', "open-quote"),
        (b"case,pet" + b",x" * spreadsheet.MAX_COLUMNS, "table-too-large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_table_has_code(tmp_path, content, code):
    if content:
        (tmp_path / "cases.csv").write_bytes(content)
    assert get_error_code(read_table, tmp_path / "cases.csv") == code


@pytest.mark.parametrize(
    ("lines", "code"),
    [
        ("a,p,1 2 3,x,y", "too-many-cells"),
        (",p,1 2 3", "no-case"),
        ("a,,1 2 3", "no-scan"),
        ("a,p,1 2", "bad-cell"),
        ('a,p,"1,5,2,5,3,5"', "ambiguous-cell"),
        ("a,p,1 2 3\na,q,1 2 3", "two-scans"),
        ("a,p,1 2 3,x\na,p,1 2 3,x", "same-name"),
    ],
)
def test_invalid_row_has_code(tmp_path, lines, code):
    (tmp_path / "cases.csv").write_text("case,pet,at,lesion\n" + lines)
    assert read_table(tmp_path / "cases.csv").rows[-1].error.code == code


@pytest.mark.parametrize(
    ("function", "options", "code"),
    [
        ("batch", {"jobs": 0}, "bad-jobs"),
        ("batch", {"jobs": 2, "scheduler": "tcp://127.0.0.1:1"}, "bad-jobs"),
        ("evaluate", {"tolerance_mm": -1}, "bad-tolerance"),
        ("evaluate", {"by": "arm"}, "no-column"),
        ("evaluate", {"click_only": True}, "needs-box"),
    ],
)
def test_invalid_option_has_code(tmp_path, function, options, code):
    table = write_rows(tmp_path, [make_row("a")])
    assert get_error_code(getattr(lf, function), table, tmp_path / "out", **options) == code


def test_invalid_output_directory_has_code(tmp_path):
    table = write_rows(tmp_path, [make_row("a")])
    assert get_error_code(lf.batch, table, table / "out") == "cannot-write"
    assert get_error_code(lf.update_tables, tmp_path) == "not-a-batch"
    lf.batch(table, tmp_path / "out", jobs=1)
    assert get_error_code(lf.set_review, tmp_path / "out", "b", "accepted") == "no-such-case"
    (tmp_path / "out/results.csv").write_bytes(table.read_bytes())
    assert get_error_code(lf.batch, table, tmp_path / "out") == "edited-file"
    assert get_error_code(lf.batch, tmp_path / "out/results.csv", tmp_path / "out") == "replaces-input"


@pytest.mark.parametrize(
    ("function", "rows", "codes"),
    [
        ("batch", [make_row("a", at="")], ["no-click"]),
        ("evaluate", [make_row("a", truth="")], ["no-truth"]),
        (
            "batch",
            [make_row(case, at="", box="", patient="P", exclude="x" * (case == "c")) for case in "abc"],
            ["no-click", "no-baseline", "exclude-in-visit"],
        ),
    ],
)
def test_failed_row_has_code(tmp_path, monkeypatch, function, rows, codes):
    failures = []
    monkeypatch.setattr(outcomes, "print_failures", lambda _, reported: failures.extend(reported))
    write_cohort(tmp_path, "abc")
    getattr(lf, function)(write_rows(tmp_path, rows), tmp_path / "out", jobs=1, progress=True)
    assert [error.code for _, error in failures] == codes


@pytest.mark.parametrize(
    ("error", "code"),
    [(OSError(errno.ENOSPC, "full"), "disk"), (MemoryError(), "out-of-memory"), (KeyError("x"), "fault")],
)
def test_exception_in_job_has_code(error, code):
    def raise_error(_):
        raise error

    assert workers.run_jobs(raise_error, {"a": None}, workers.Workers(1), progress=False)["a"].code == code


def test_crashed_worker_has_code(tmp_path):
    jobs = {"a": ("die", tmp_path / "marker"), "b": ("fine", None)}
    responses = workers.run_jobs(run_faulty_job, jobs, workers.Workers(2), progress=False)
    assert (responses["a"].code, responses["b"]) == ("worker-died", "fine")


def test_scheduler_without_dask_has_code(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert get_error_code(list, workers.run_on_cluster(print, [], "tcp://127.0.0.1:1")) == "no-dask"
