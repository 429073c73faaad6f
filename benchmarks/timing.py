"""Shared benchmark code: timers, the reported row, and the whole-body study."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

SHARED = Path(__file__).resolve().parents[2] / "shared"
CACHE = Path(tempfile.gettempdir()) / "lesionfield-benchmarks"


@dataclass(frozen=True)
class Row:
    """One timed feature, with its peer if it has one. The README repeats the `headline` rows."""

    feature: str
    ours_s: float
    peer: str | None = None
    peer_s: float | None = None
    note: str = ""
    headline: bool = False


def time_median(function: Callable[[], object], repeats: int = 3) -> float:
    """Return the median wall time in seconds of `repeats` calls of `function`."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def time_process(*args: object) -> tuple[float, float]:
    """Run Python with `args`. Return its wall time and its peak memory in MB, sampled every 5 ms."""
    start, peak = time.perf_counter(), 0
    with psutil.Popen([sys.executable, *map(str, args)], stdout=subprocess.DEVNULL) as child:
        while child.poll() is None:
            peak = max(peak, child.memory_info().rss)
            time.sleep(0.005)
    if child.returncode:
        raise RuntimeError(f"{args} ended with status {child.returncode}")
    return time.perf_counter() - start, peak / 1e6


def time_command(*args: object) -> tuple[float, float]:
    """Run a cold `lesionfield` command with `args`. Return its wall time and peak memory in MB."""
    return time_process("-m", "lesionfield", *args)


def get_whole_body_study() -> tuple[Path, tuple[float, float, float]]:
    """Return a cached DICOM directory of 300 PET and 600 CT slices, and a point in its tumour."""
    from lesionfield import phantoms

    directory = CACHE / "whole-body"
    if not directory.exists():
        CACHE.mkdir(exist_ok=True)
        staging_directory = Path(tempfile.mkdtemp(dir=CACHE))
        phantoms.write_dicom(phantoms.simulate_lung_pet_ct(size="whole_body").scan, staging_directory)
        staging_directory.rename(directory)
    return directory, phantoms.simulate_lung_pet_ct(size="small").click
