"""A simulated diffusion MRI of liver metastases."""

from collections.abc import Sequence
from dataclasses import replace
from hashlib import sha256

import numpy as np
from numpy.typing import ArrayLike

from lesionfield.model import BImage, Grid, Scan, Volume
from lesionfield.model.grid import AXIAL, to_point
from lesionfield.phantoms.anatomy import LIVER_POINT, Part, build_body
from lesionfield.phantoms.shapes import compute_positions, rasterise_shapes
from lesionfield.phantoms.subject import Phantom, PhantomLesion, Tumour, make_study

LIVER_METASTASIS = Tumour("metastasis", (-96.0, 14.0, -142.0), 32.0, adc_mm2_s=1.0e-3, form=7)
LIVER_SATELLITE = Tumour("satellite", (-66.0, -58.0, -142.0), 19.0, adc_mm2_s=0.95e-3, form=3)

_SIZES = {"small": ((22, 88, 112), (6.0, 3.1, 3.1)), "normal": ((30, 144, 184), (5.0, 1.95, 1.95))}
_LAYERS_PER_SLICE = 2


def simulate_liver_dwi(
    seed: int = 0,
    *,
    tumours: Sequence[Tumour] = (LIVER_METASTASIS,),
    size: str = "normal",
    b_values: Sequence[float] = (0, 150, 400, 800),
    noise: float = 16.0,
    breathing_mm: float = 2.0,
    inhaled_mm: float = 0.0,
    motion: np.ndarray | None = None,
    axes: ArrayLike = AXIAL,
    day: int = 0,
    patient: str = "LIVER-PHANTOM",
) -> Phantom:
    """Simulate a DWI with Rician noise, in which the body is slightly displaced at each b-value.

    Args:
        seed: The random seed of the noise and the breathing.
        tumours: The lesions.
        size: "small" (coarse and quick) or "normal".
        b_values: In s/mm², rising.
        noise: The standard deviation in each channel. The liver's signal at b = 0 is 330.
        breathing_mm: The SD of each lower b-image's shift from head to foot. It is half that across.
        inhaled_mm: Shifts the organs and the lesions towards the feet, past the ribs and the spine.
        motion: Moves the body in the scanner: a 4×4 rigid matrix.
        axes: The directions of slices, rows and columns, for oblique or flipped images.
        day: Days since the first visit.
        patient: The patient's ID.
    """
    rng = np.random.default_rng(seed)
    motion = np.eye(4) if motion is None else motion
    grid = Grid.centred((0, 0, -144.5), *_SIZES[size], axes)
    displacement = np.array([0, 0, inhaled_mm])
    tumours = [replace(tumour, centre=to_point(tumour.centre - displacement)) for tumour in tumours]
    parts = [*build_body(inhaled_mm), *((tumour.shape, tumour.tissue) for tumour in tumours)]
    images = []
    for b in b_values:
        breath = np.eye(4)
        breath[:3, 3] = rng.normal(0, breathing_mm, 3) * (0.5, 0.5, 1) * (b != b_values[-1])
        signal = _simulate_signal(grid.moved(np.linalg.inv(breath @ motion)), parts, b)
        real, imaginary = noise * rng.standard_normal((2, *grid.shape), np.float32)
        images.append(BImage(float(b), Volume(grid, np.rint(np.hypot(signal + real, imaginary))), f"{b:g}"))
    scan = Scan(
        dwi=tuple(images),
        study=make_study(patient, day, "TE 60 ms"),
        fingerprint=sha256(images[-1].volume.array.tobytes()).hexdigest(),
    )
    truths = tuple(PhantomLesion.from_tumour(tumour, grid, motion) for tumour in tumours)
    return Phantom(scan, truths, to_point((motion @ (*(LIVER_POINT - displacement), 1))[:3].round(1)))


def _simulate_signal(grid: Grid, parts: Sequence[Part], b: float) -> np.ndarray:
    """Simulate the noise-free image at `b`, with thick slices, scanner blur and body-fixed texture."""
    from scipy.ndimage import gaussian_filter

    thin_grid = grid.respaced(np.divide(grid.spacing_mm, (_LAYERS_PER_SLICE, 1, 1)))
    layers = rasterise_shapes(
        thin_grid, [(shape, tissue.compute_signal(b)) for shape, tissue in parts], 0, np.float32
    )
    signal = layers.reshape(-1, _LAYERS_PER_SLICE, *grid.shape[1:]).mean(axis=1)
    x, y, z = compute_positions(grid)
    signal *= 1 + 0.04 * np.sin(x / 9 + 2 * np.sin(z / 14)) * np.sin(y / 8 + x / 21) + 0.08 * (y / 100) ** 2
    return gaussian_filter(signal, (0, 0.55, 0.55))
