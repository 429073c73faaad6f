"""A simulated FDG PET/CT of a lung tumour."""

from collections.abc import Sequence
from hashlib import sha256

import numpy as np
from numpy.typing import ArrayLike

from lesionfield.model import Grid, Scan, Uptake, Volume
from lesionfield.model.grid import AXIAL, to_point
from lesionfield.phantoms.anatomy import AIR, LIVER_POINT, build_body
from lesionfield.phantoms.shapes import rasterise_shapes
from lesionfield.phantoms.subject import Phantom, PhantomLesion, Tumour, make_study

LUNG_TUMOUR = Tumour("tumour", (-78.0, 24.0, 36.0), 34.0, suv=10.0, form=4)
LUNG_NODULE = Tumour("nodule", (84.0, 42.0, -12.0), 18.0, suv=7.0, form=2)

WEIGHT_KG, HEIGHT_CM, UPTAKE_MINUTES = 72.0, 176.0, 60.0
_LEAN_FACTOR = (1.10 * WEIGHT_KG - 128 * (WEIGHT_KG / HEIGHT_CM) ** 2) / WEIGHT_KG
_PET_SIGMA_MM = 6.5 / 2.355
_CT_NOISE_HU = 11

# The z of the centre, then shape and spacing of the CT and of the PET.
_SIZES = {
    "small": (-15, (60, 112, 144), (4.0, 2.4, 2.4), (56, 64, 84), (4.25, 4.2, 4.2)),
    "normal": (-15, (104, 224, 288), (2.8, 1.25, 1.25), (88, 80, 96), (3.3, 4.0, 4.0)),
    "whole_body": (-100, (600, 512, 512), (1.65, 0.9765625, 0.9765625), (300, 168, 168), (3.3, 4.07, 4.07)),
}


def simulate_lung_pet_ct(
    seed: int = 0,
    *,
    tumours: Sequence[Tumour] = (LUNG_TUMOUR,),
    size: str = "normal",
    motion: np.ndarray | None = None,
    pet_motion: np.ndarray | None = None,
    axes: ArrayLike = AXIAL,
    day: int = 0,
    patient: str = "LUNG-PHANTOM",
) -> Phantom:
    """Simulate a PET/CT.

    Args:
        seed: The random seed of the noise.
        tumours: The lesions.
        size: "small" (coarse and quick), "normal", or "whole_body" (300 PET and 600 512×512 CT slices).
        motion: Moves the body in the scanner: a 4×4 rigid matrix.
        pet_motion: Moves it further for the PET alone.
        axes: The directions of slices, rows and columns, for oblique or flipped images.
        day: Days since the first visit.
        patient: The patient's ID.
    """
    rng = np.random.default_rng(seed)
    motion = np.eye(4) if motion is None else motion
    centre_z, ct_shape, ct_spacing, pet_shape, pet_spacing = _SIZES[size]
    ct_grid = Grid.centred((0, 0, centre_z), ct_shape, ct_spacing, axes)
    pet_grid = Grid.centred((0, 0, centre_z), pet_shape, pet_spacing, axes)
    parts = [*build_body(), *((tumour.shape, tumour.tissue) for tumour in tumours)]

    ct = rasterise_shapes(
        ct_grid.moved(np.linalg.inv(motion)),
        [(shape, tissue.hu) for shape, tissue in parts],
        AIR.hu,
        np.int16,
    )
    for plane in ct:
        plane += (_CT_NOISE_HU * rng.standard_normal(plane.shape, np.float32)).astype(np.int16)
    np.maximum(ct, -1024, out=ct)

    body_grid = pet_grid.moved(np.linalg.inv(motion if pet_motion is None else pet_motion @ motion))
    activity = rasterise_shapes(
        body_grid, [(shape, tissue.suv) for shape, tissue in parts], AIR.suv, np.float32
    )
    pet = _simulate_acquisition(activity, pet_grid, rng)
    scan = Scan(
        pet=Volume(pet_grid, pet),
        ct=Volume(ct_grid, ct),
        uptake=Uptake(True, _LEAN_FACTOR, UPTAKE_MINUTES, "Fluorodeoxyglucose", ("Simulated in SUV.",)),
        study=make_study(patient, day, "OSEM"),
        fingerprint=sha256(pet.tobytes()).hexdigest(),
    )
    truths = tuple(PhantomLesion.from_tumour(tumour, ct_grid, motion) for tumour in tumours)
    return Phantom(scan, truths, to_point((motion @ (*LIVER_POINT, 1))[:3].round(1)))


def _simulate_acquisition(activity: np.ndarray, grid: Grid, rng: np.random.Generator) -> np.ndarray:
    """Apply counting noise and then the scanner's blur to `activity`."""
    from scipy.ndimage import gaussian_filter

    noise = 0.36 * np.sqrt(activity + 0.01) * rng.standard_normal(grid.shape, np.float32)
    return np.maximum(gaussian_filter(activity + noise, _PET_SIGMA_MM / np.array(grid.spacing_mm)), 0)
