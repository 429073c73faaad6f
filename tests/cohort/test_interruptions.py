"""Inject a kill or a full disk at each write of a batch in turn."""

import errno
import itertools
import os
import shutil
import sys

import pytest

import lesionfield as lf
from tests.support.cohorts import RIGHT, RIGHT_BOX, make_row, read_output_files, write_cohort, write_rows

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="forks, to be quick"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]


def run_batch_with_fault(table, output_directory, step, fault):
    """Run a batch in a fork with `fault` at write number `step`. Return whether the fault occurred."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, 9), "the run ended in a traceback"
        return status == 9
    write_count, status = 0, 1

    def inject_fault(event, args):
        nonlocal write_count
        is_write = event == "open" and args[2] & os.O_WRONLY and str(output_directory.parent) in str(args[0])
        if is_write or event == "os.rename":
            write_count += 1
            if write_count > step and fault == "kill":
                os._exit(9)
            if write_count > step:
                raise OSError(errno.ENOSPC, "No space left on device")

    try:
        sys.addaudithook(inject_fault)
        lf.batch(table, output_directory, jobs=1)
        status = 0 if write_count <= step else 1
    except lf.Refusal as refusal:
        status = 9 if "No space left" in str(refusal) else 1
    finally:
        os._exit(status)


@pytest.mark.parametrize("fault", ["kill", "full disk"])
@pytest.mark.parametrize("is_rerun", [False, True])
def test_interrupted_batch_leaves_no_partial_result_and_rerun_completes(tmp_path, fault, is_rerun):
    table, output_directory = write_cohort(tmp_path, "a"), tmp_path / "out"
    lf.batch(table, tmp_path / "earlier", jobs=1)
    write_rows(tmp_path, [make_row("a", at=RIGHT, box=RIGHT_BOX)])
    lf.batch(table, tmp_path / "undisturbed", jobs=1)

    for step in itertools.count():
        shutil.rmtree(output_directory, ignore_errors=True)
        if is_rerun:
            shutil.copytree(tmp_path / "earlier", output_directory)
        if not run_batch_with_fault(table, output_directory, step, fault):
            break
        if (output_directory / "a/result.json").exists() or (
            not is_rerun and (output_directory / "a").exists()
        ):
            assert read_output_files(output_directory / "a") in (
                read_output_files(tmp_path / "earlier/a"),
                read_output_files(tmp_path / "undisturbed/a"),
            )
        lf.batch(table, output_directory, jobs=1)
        assert read_output_files(output_directory) == read_output_files(tmp_path / "undisturbed"), step
    assert step > 10
