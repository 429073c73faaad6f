"""Small scans with exactly known values, and lesions made from masks."""

import numpy as np
from scipy.spatial.transform import Rotation

from lesionfield.measurement import measure_lesion
from lesionfield.model import BImage, Grid, Lesion, Prompt, Request, Scan, Segmentation, Volume
from lesionfield.model.grid import AXIAL

ORIENTATIONS = {
    "axial": np.array(AXIAL),
    "flipped": np.array(AXIAL) * [[-1], [1], [-1]],
    "sagittal": np.array([(1, 0, 0), (0, 0, -1), (0, 1, 0)], float),
    "oblique": Rotation.from_rotvec((12, -9, 17), degrees=True).apply(np.array(AXIAL)),
}


def make_sphere_mask(grid, centre, radius_mm):
    return Volume(grid, grid.distances_mm(centre) <= radius_mm)


def make_cylinder_mask(grid, centre, radius, slices):
    """Return a cylinder at (column, row) `centre` on the ADC phantom's central slices, sized in voxels."""
    planes, rows, columns = np.ogrid[tuple(map(slice, grid.shape))]
    return Volume(
        grid, (np.hypot(columns - centre[0], rows - centre[1]) <= radius) & (abs(planes - 12) <= slices // 2)
    )


def make_lesion(scan, mask, name="lesion 1", flags=(), **request):
    mask = mask.trimmed(1)
    outline = Segmentation(Volume(mask.grid, mask.array.astype(np.float32)), flags)
    return Lesion(scan, Request(name, Prompt(), **request), outline, measure_lesion(scan, mask))


def simulate_moving_sphere(
    b_values=(0, 400, 800),
    shifts=None,
    *,
    adc=1.0e-3,
    radius_mm=12,
    noise=0,
    seed=0,
    axes=AXIAL,
    f=0.0,
    d_star=0.03,
):
    """Return a DWI of a bright sphere in tissue of ADC 1.6e-3, and the sphere's unshifted mask."""
    grid = Grid.centred((0, 0, 0), (15, 48, 48), (5, 2, 2), axes)
    fine_grid, rng = grid.respaced((1, 1, 1)), np.random.default_rng(seed)
    images = []
    for b, shift in zip(b_values, np.zeros((len(b_values), 3)) if shifts is None else shifts, strict=True):
        fraction = (
            make_sphere_mask(fine_grid, shift, radius_mm)
            .array.reshape(15, 5, 48, 2, 48, 2)
            .mean(axis=(1, 3, 5))
        )
        lesion = 600 * (f * np.exp(-b * d_star) + (1 - f) * np.exp(-b * adc))
        signal = fraction * lesion + (1 - fraction) * 300 * np.exp(-b * 1.6e-3)
        real, imaginary = rng.normal(0, noise, (2, *grid.shape))
        images.append(BImage(b, Volume(grid, np.hypot(signal + real, imaginary)), f"{b:g}"))
    return Scan(dwi=tuple(images)), make_sphere_mask(grid, (0, 0, 0), radius_mm)
