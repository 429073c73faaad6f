"""Motion correction between the b-images of one DWI."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lesionfield.model import BImage, Volume
from lesionfield.registration.correlation import refine_transform
from lesionfield.registration.level import PyramidLevel
from lesionfield.registration.rigid import sample_body_points


def align_b_images(dwi: Sequence[BImage]) -> tuple[BImage, ...]:
    """Register each b-image of `dwi` rigidly to the highest-b image, the default grid for masks."""
    grid = dwi[-1].volume.grid
    pixel_mm = min(grid.spacing_mm)
    fine_levels = [PyramidLevel.from_volume(image.volume, 1.3 * pixel_mm) for image in dwi]
    coarse_levels = [level.downsample(3 * pixel_mm) for level in fine_levels]
    centres, aligned = sample_body_points(coarse_levels[-1], 1500), []
    for index, image in enumerate(dwi[:-1]):
        coarse_match = refine_transform(
            coarse_levels[-1], coarse_levels[index], centres[:300], np.eye(4), stiffness=(2e-4, 1e-3)
        )
        transform = refine_transform(
            fine_levels[-1], fine_levels[index], centres, coarse_match.transform, stiffness=(2e-5, 2e-4)
        ).transform
        aligned.append(replace(image, volume=Volume(grid, image.volume.sample(grid.moved(transform)))))
    return (*aligned, dwi[-1])
