"""Simulated scans with known lesions, for the demo, the tests and the benchmarks."""

from lesionfield.phantoms.dicom import write_dicom
from lesionfield.phantoms.dwi import LIVER_METASTASIS, LIVER_SATELLITE, simulate_liver_dwi
from lesionfield.phantoms.pet_ct import LUNG_NODULE, LUNG_TUMOUR, simulate_lung_pet_ct
from lesionfield.phantoms.subject import Phantom, PhantomLesion, Tumour, make_rigid_transform

__all__ = [
    "LIVER_METASTASIS",
    "LIVER_SATELLITE",
    "LUNG_NODULE",
    "LUNG_TUMOUR",
    "Phantom",
    "PhantomLesion",
    "Tumour",
    "make_rigid_transform",
    "simulate_liver_dwi",
    "simulate_lung_pet_ct",
    "write_dicom",
]
