"""`batch` beside the stock script's function in a process pool on the same cores, and its memory.

Every row names the same study, which both sides read again for each row. BENCHMARK_CASES=1000 sets
the number of rows for the real study.
"""

import os
import runpy
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import cache
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import psutil
from threadpoolctl import threadpool_limits

from benchmarks.timing import SHARED, Row, get_whole_body_study, time_command
from lesionfield.cohort.workers import count_cores

CASES = int(os.environ.get("BENCHMARK_CASES", 40))
WHOLE_BODY_CASES = 12
MAX_PEER_CASES = 200  # above this the peer's time after start-up is extrapolated
REAL_STUDY = SHARED / "data/scans/pet-ct/dicom", (58.6, 16.4, -773.4)


@cache
def load_stock_function():
    """Load the stock script with one thread, like our workers: more threads only cause contention."""
    os.environ.update(MPLBACKEND="Agg", ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS="1")
    warnings.simplefilter("ignore")
    script = runpy.run_path(str(SHARED / "peers/stock_script.py"))
    script["sitk"].ProcessObject.SetGlobalWarningDisplay(False)
    threadpool_limits(1)
    return script["outline"]


def run_stock_case(job: tuple) -> None:
    load_stock_function()(*job)


def time_stock_pool(study: Path, at: tuple, count: int, output_directory: Path) -> float:
    jobs = [
        (study, list(map(float, at)), output_directory / str(n)) for n in range(min(count, MAX_PEER_CASES))
    ]
    start = time.perf_counter()
    with ProcessPoolExecutor(count_cores(), get_context("spawn")) as pool:
        first, rest = jobs[: count_cores()], jobs[count_cores() :]
        list(pool.map(run_stock_case, first))
        warm = time.perf_counter()
        list(pool.map(run_stock_case, rest))
        return warm - start + (time.perf_counter() - warm) * (count - len(first)) / max(len(rest), 1)


def profile_command(*args: object) -> tuple[float, list[float]]:
    """Return a cold command's wall time, and the peak MB of its process tree in each quarter of the run."""
    start, samples = time.perf_counter(), []
    arguments = [sys.executable, "-m", "lesionfield", *map(str, args)]
    with psutil.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as parent:
        while parent.poll() is None:
            with suppress(psutil.Error):
                samples.append(sum(member.memory_info().rss for member in (parent, *parent.children())) / 1e6)
            time.sleep(0.1)
    if parent.returncode:
        raise RuntimeError(f"{args} ended with status {parent.returncode}")
    return time.perf_counter() - start, [part.max() for part in np.array_split(samples, 4)]


def time_batch(name: str, study: Path, at: tuple, count: int, directory: Path) -> list[Row]:
    table, output_directory = directory / f"{name}.csv", directory / name
    rows = (f'{n},"{study}",{" ".join(map(str, at))}\n' for n in range(count))
    table.write_text("case,input,at\n" + "".join(rows), "utf-8")
    seconds, quarters_mb = profile_command("batch", table, "-o", output_directory)
    note = f"{count_cores()} cores; MB by quarter of the run: {', '.join(f'{mb:.0f}' for mb in quarters_mb)}"
    peer = "stock script in a pool" + f", scaled from {MAX_PEER_CASES}" * (count > MAX_PEER_CASES)
    return [
        Row(
            f"`batch`, {count} × {name}",
            seconds,
            peer,
            time_stock_pool(study, at, count, directory / "stock"),
            note,
        ),
        Row("The same again, nothing changed", time_command("batch", table, "-o", output_directory)[0]),
    ]


def run() -> list[Row]:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        rows = time_batch("real PET-CT", *REAL_STUDY, CASES, directory)
        rows += time_batch("whole body", *get_whole_body_study(), WHOLE_BODY_CASES, directory)
        seconds, _ = time_command(
            "evaluate", SHARED / "data/cases/lung-sim/cases.csv", "-o", directory / "scores"
        )
    return [*rows, Row("`evaluate`, 40 lung cases, with the gallery", seconds)]
