"""The real whole-body PETs and their model-labelled tumours, which are spheres in whole_body_labels.csv."""

import csv
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

import lesionfield as lf
from benchmarks.timing import SHARED
from lesionfield.imageops.components import extract_components
from lesionfield.model import Volume

SCANS = SHARED / "data/scans"
FDG_SCANS = (
    *("body03", "body04", "body06", "body07", "body08", "body17"),
    *("visit1", "visit2", "pet-ct", "lung-pet-ct"),
)


def get_patient(scan: str) -> str:
    """Return the name of a scan's patient."""
    return "pet-visits" if scan.startswith("visit") else scan


@cache
def read_pet(scan: str) -> Volume:
    """Read one PET in SUV into memory."""
    if scan.startswith("body"):
        pet = lf.read(pet=SCANS / f"whole-body/{scan}.nii.gz", pet_units="suv").pet
    else:
        directories = {"pet-ct": "pet-ct/dicom", "lung-pet-ct": "lung-pet-ct/pet"}
        pet = lf.read(SCANS / directories.get(scan, f"pet-visits/{scan}/pet"), ct="none").pet
    return Volume(pet.grid, pet.read(pet.grid.whole))


def read_labelled_spheres(scan: str) -> list[tuple[str, np.ndarray, float]]:
    """Return the label, centre and radius of each sphere of a scan."""
    rows = csv.DictReader(Path(__file__).with_name("whole_body_labels.csv").read_text("utf-8").splitlines())
    return [
        (row["label"], np.array(row["centre_mm"].split(), float), float(row["radius_mm"]))
        for row in rows
        if row["scan"] == scan
    ]


def compute_true_volume_ml(scan: str) -> float:
    """Return the volume of the regions of SUV 4 and 3 mL within a scan's lesion spheres."""
    pet = read_pet(scan)
    inside = np.zeros(pet.grid.shape, bool)
    for label, centre, radius_mm in read_labelled_spheres(scan):
        inside |= (pet.grid.distances_mm(centre) <= radius_mm) & (label == "lesion")
    regions = extract_components(inside & (pet.array >= 4), 3 / pet.grid.voxel_ml)
    return sum(int(mask.sum()) for _, mask in regions) * pet.grid.voxel_ml


def is_labelled_lesion(scan: str, position: ArrayLike) -> bool:
    """Return whether a position lies in one of a scan's lesion spheres."""
    return any(
        label == "lesion" and np.linalg.norm(centre - position) <= radius_mm
        for label, centre, radius_mm in read_labelled_spheres(scan)
    )
