"""The demo: simulated patients, written as DICOM and processed like user scans."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from lesionfield import phantoms
from lesionfield.api.courses import follow
from lesionfield.api.segmentation import segment_many
from lesionfield.export.tables import write_table
from lesionfield.io.nifti_writer import write_parts
from lesionfield.model import Prompt, Request, Result
from lesionfield.model.course import Course
from lesionfield.phantoms import (
    LIVER_METASTASIS,
    LIVER_SATELLITE,
    LUNG_NODULE,
    LUNG_TUMOUR,
    Phantom,
    make_rigid_transform,
)
from lesionfield.segmentation.scans import read
from lesionfield.storage.staging import stage_output


def _simulate_liver_visit(day: int, diameter: float, adc: float, transform: np.ndarray) -> Phantom:
    """Simulate the visit on `day`. The metastasis responds; the satellite disappears on day 39."""
    tumours = [LIVER_METASTASIS.treated(diameter=diameter, adc=adc), *[LIVER_SATELLITE] * (day < 39)]
    return phantoms.simulate_liver_dwi(day, tumours=tumours, motion=transform, day=day)


def _simulate_planning_ct() -> Phantom:
    transform = make_rigid_transform((12, -9, 20), (1, 0, 3))
    phantom = phantoms.simulate_lung_pet_ct(2, tumours=(LUNG_TUMOUR, LUNG_NODULE), motion=transform, day=3)
    return replace(phantom, scan=replace(phantom.scan, pet=None))


_LIVER_CENTRE = (0.0, 0.0, -145.0)
SCANS: dict[str, Callable[[], Phantom]] = {
    "lung": partial(phantoms.simulate_lung_pet_ct, tumours=(LUNG_TUMOUR, LUNG_NODULE)),
    "lung-week-8": partial(
        phantoms.simulate_lung_pet_ct,
        1,
        tumours=(LUNG_TUMOUR.treated(diameter=0.75, suv=0.5), LUNG_NODULE.treated(diameter=0.8, suv=0.6)),
        motion=make_rigid_transform((8, -5, 14), (0, 0, 4)),
        day=56,
    ),
    "planning-ct": _simulate_planning_ct,
    "liver": partial(_simulate_liver_visit, 0, 1.0, 1.0, np.eye(4)),
    "liver-day-4": partial(
        _simulate_liver_visit, 4, 1.0, 1.14, make_rigid_transform((6, -4, 9), (2, 0, 3), _LIVER_CENTRE)
    ),
    "liver-day-11": partial(
        _simulate_liver_visit, 11, 0.92, 1.38, make_rigid_transform((-9, 5, -12), (0, 3, -4), _LIVER_CENTRE)
    ),
    "liver-day-39": partial(
        _simulate_liver_visit, 39, 0.7, 1.7, make_rigid_transform((4, 8, 15), (-3, 2, 5), _LIVER_CENTRE)
    ),
}


@dataclass(frozen=True, eq=False)
class Demo:
    """The results of the demo.

    Attributes:
        results: The outlines of "lung" and "liver", each in the directory of that name.
        phantoms: Their ground truth.
        course: The liver patient's four visits, in `liver-course`.
    """

    results: dict[str, Result]
    phantoms: dict[str, Phantom]
    course: Course


def write_demo_scan(name: str, directory: str | os.PathLike[str]) -> Phantom:
    """Write the scan `SCANS[name]` to `directory` as DICOM."""
    phantom = SCANS[name]()
    phantoms.write_dicom(phantom.scan, Path(directory))
    return phantom


def demo(out: str | os.PathLike[str] = "lesionfield-demo", *, overwrite: bool = False) -> Demo:
    """Simulate a lung PET/CT and a course of liver DWI, then read, outline and follow them.

    Args:
        out: Output directory for the scans, their ground truth, a table of cases and the results.
        overwrite: Replace scans or results there that differ from the demo's own.
    """
    out = Path(out)
    with stage_output(
        out, owned_patterns=("scans", "truth", "cases.csv"), overwrite=overwrite
    ) as staging_directory:
        with ThreadPoolExecutor(2) as pool:
            futures = {
                name: pool.submit(write_demo_scan, name, staging_directory / "scans" / name) for name in SCANS
            }
        simulated = {name: future.result() for name, future in futures.items()}
        baselines = {name: simulated[name] for name in ("lung", "liver")}
        _write_cases(staging_directory, baselines)
    results = {}
    for name, phantom in baselines.items():
        requests = [Request(truth.tumour.name, Prompt(at=(truth.click,))) for truth in phantom.truths]
        results[name] = segment_many(read(out / "scans" / name), requests)
        results[name].save(out / name, overwrite=overwrite)
    follow_up_paths = [out / "scans" / name for name in SCANS if name.startswith("liver-day")]
    return Demo(
        results,
        baselines,
        follow(out / "liver", *follow_up_paths, out=out / "liver-course", overwrite=overwrite),
    )


def _write_cases(directory: Path, baselines: dict[str, Phantom]) -> None:
    (directory / "truth").mkdir()
    rows = []
    for case, phantom in baselines.items():
        for truth in phantom.truths:
            file = f"truth/{case}-{truth.tumour.name}.nii.gz"
            write_parts(directory / file, phantom.scan.grid, [truth.mask], np.uint8)
            box = truth.slice_box if phantom.scan.dwi else truth.box
            at, corners = (" ".join(f"{x:g}" for x in np.ravel(points)) for points in (truth.click, box))
            row = {"case": case, "lesion": truth.tumour.name, "input": f"scans/{case}"}
            rows.append(row | {"at": at, "box": corners, "truth": file})
    write_table(directory / "cases.csv", rows)
