"""Small PET cohorts with two hot spheres per scan, and readers for a run's output."""

import csv
import json
import os
import time
from pathlib import Path

import numpy as np
import SimpleITK as sitk

LEFT, RIGHT = "-20 0 0", "20 0 0"
LEFT_BOX, RIGHT_BOX = "-36 -16 -16 -4 16 16", "4 -16 -16 36 16 16"
_Z, _Y, _X = np.mgrid[-20:21:2, -20:21:2, -40:41:2]


def make_sphere_mask(x_mm, radius_mm):
    return (_X - x_mm) ** 2 + _Y**2 + _Z**2 <= radius_mm**2


def write_image(path, values):
    image = sitk.GetImageFromArray(values)
    image.SetSpacing((2, 2, 2))
    image.SetOrigin((-40, -20, -20))
    sitk.WriteImage(image, path)


def write_scan(directory, name, radius_mm=8):
    """Write a PET with spheres of SUV 10 and 6, and their truth as labels 1 and 2."""
    left, right = make_sphere_mask(-20, radius_mm), make_sphere_mask(20, 6)
    write_image(directory / f"{name}.nii.gz", (1 + 9 * left + 5 * right).astype(np.float32))
    write_image(directory / f"{name}-truth.nii.gz", (left + 2 * right).astype(np.uint8))


def make_row(case, scan=None, **cells):
    scan = scan or case
    default_cells = {"case": case, "pet": f"{scan}.nii.gz", "pet_units": "suv", "at": LEFT, "box": LEFT_BOX}
    return default_cells | {"method": "threshold", "truth": f"{scan}-truth.nii.gz", "roi": "1"} | cells


def write_rows(directory, rows):
    with (directory / "cases.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for case_row in rows for name in case_row)))
        writer.writeheader()
        writer.writerows(rows)
    return directory / "cases.csv"


def write_cohort(directory, names="ab", **cells):
    for number, name in enumerate(names):
        write_scan(directory, name, 8 + number % 4)
    return write_rows(directory, [make_row(name, **cells) for name in names])


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_output_files(output_directory):
    """Return the content of every non-hidden file in `output_directory`, without timings and provenance."""
    files = {}
    for path in filter(Path.is_file, output_directory.rglob("*")):
        if not any(part.startswith(".") for part in path.relative_to(output_directory).parts):
            data = path.read_bytes()
            if path.suffix == ".json":
                data = json.loads(
                    data,
                    object_hook=lambda fields: fields | {"seconds": 0, "relative_paths": 0, "provenance": 0},
                )
            files[path.relative_to(output_directory).as_posix()] = data
    return files


def run_faulty_job(job):
    """Run a worker `job` that crashes always, crashes once, blocks, or returns."""
    kind, marker_file = job
    if kind == "die" or (kind == "die once" and not marker_file.exists()):
        marker_file.touch()
        os._exit(9)
    if kind == "wait":
        marker_file.write_text(str(os.getpid()))
        time.sleep(60)
    print("a library's chatter")
    return kind


def crash_process(*_):
    os._exit(139)
