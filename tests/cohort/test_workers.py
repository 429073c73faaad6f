import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from threadpoolctl import threadpool_limits

import lesionfield as lf
from lesionfield.cohort import workers
from lesionfield.cohort.workers import run_in_processes
from tests.support.cohorts import read_output_files, run_faulty_job, write_cohort


@pytest.fixture(scope="module")
def scheduler():
    """The address of a real scheduler with two worker processes, on loopback."""
    distributed = pytest.importorskip("distributed")
    with (
        pytest.importorskip("dask").config.set({"distributed.scheduler.allowed-failures": 0}),
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            silence_logs=50,
            scheduler_kwargs={"dashboard": False},
            dashboard_address="127.0.0.1:0",
        ) as local,
    ):
        yield local.scheduler_address


def test_results_are_equal_in_process_in_workers_and_on_cluster(tmp_path, scheduler):
    table = write_cohort(tmp_path, "abc", method="auto")
    modes = {"one": {"jobs": 1}, "several": {"jobs": 2}, "cluster": {"scheduler": scheduler}}
    for name, options in modes.items():
        with threadpool_limits(2):  # workers have one BLAS thread, which must not change the rounding
            assert [row["error"] for row in lf.batch(table, tmp_path / name, **options)] == [""] * 3

    assert (
        read_output_files(tmp_path / "one")
        == read_output_files(tmp_path / "several")
        == read_output_files(tmp_path / "cluster")
    )
    local_rows, cluster_rows = lf.evaluate(table, jobs=1), lf.evaluate(table, scheduler=scheduler)
    assert [row["dice"] for row in local_rows] == [row["dice"] for row in cluster_rows]


def test_cluster_with_other_release_is_refused(tmp_path, scheduler, monkeypatch):
    monkeypatch.setattr(workers, "hash_program", lambda: "another")
    with pytest.raises(lf.Refusal, match="another release") as refusal:
        lf.batch(write_cohort(tmp_path, "a"), tmp_path / "out", scheduler=scheduler)
    assert refusal.value.code == "other-release"


def test_cluster_worker_crash_does_not_fail_queued_jobs(tmp_path, scheduler):
    jobs = [("die", tmp_path / "note"), *[("fine", None)] * 5]
    responses = dict(workers.run_on_cluster(run_faulty_job, jobs, scheduler))
    assert responses == {0: None} | dict.fromkeys(range(1, 6), "fine")


def test_unreachable_scheduler_is_refused(tmp_path, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr(workers, "_CONNECT_TIMEOUT_S", 0.3)
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        with pytest.raises(lf.Refusal, match="No Dask scheduler answers") as refusal:
            lf.batch(
                write_cohort(tmp_path, "a"),
                tmp_path / "out",
                scheduler=f"127.0.0.1:{bound_socket.getsockname()[1]}",
            )
    assert refusal.value.code == "no-scheduler"
    assert not (tmp_path / "out").exists()


def test_job_is_retried_once_after_worker_crash(tmp_path):
    jobs = [("die once", tmp_path / "first"), ("die", tmp_path / "second"), ("fine", None)]
    before = set(psutil.Process().children())

    assert dict(run_in_processes(run_faulty_job, jobs, 2)) == {0: "die once", 1: None, 2: "fine"}
    assert set(psutil.Process().children()) <= before


def test_busy_worker_exits_when_parent_is_killed(tmp_path):
    pid_file = tmp_path / "pid"
    script = (
        "import pathlib, sys; from lesionfield.cohort.workers import run_in_processes; "
        "from tests.support.cohorts import run_faulty_job; "
        "list(run_in_processes(run_faulty_job, [('wait', pathlib.Path(sys.argv[1]))], 1))"
    )
    with subprocess.Popen([sys.executable, "-c", script, pid_file], cwd=Path(__file__).parents[2]) as parent:
        while parent.poll() is None and not (pid_file.exists() and pid_file.read_text()):
            time.sleep(0.05)
        worker = psutil.Process(int(pid_file.read_text()))
        parent.kill()

    assert any(has_ended(worker) or time.sleep(0.05) for _ in range(400))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
