"""A training scene: images of a lesion at the origin, its reference mask, and the cube that will view it."""

from dataclasses import dataclass, replace
from enum import Enum

import numpy as np

from lesionfield.model import Grid, Modality, Volume
from lesionfield.model.grid import make_window
from lesionfield.segmentation.auto.cube import centre_cube, fit_cube, get_bounding_corners
from lesionfield.segmentation.auto.inputs import Extent, Images, make_survey_cube
from lesionfield.training.scenes.sampling import RandomSampler, Vector

AXES = np.eye(3)
"""The axes of every scene, so that a position's coordinates are in array order."""
FITTED_PROBABILITY = 0.5
"""If the cube always fitted, it would reveal the lesion's size and the network would confirm any estimate."""
NO_FOLD = -1


def get_cube_side(modality: Modality) -> int:
    """Return the cube size to train with. MR voxels are too coarse to fill the larger cube."""
    return 24 if modality.is_mr else 32


class Framing(Enum):
    """The relations between cube and lesion that occur during a search."""

    SURVEY = "centred on the click, of any size"
    FITTED = "fitted to the lesion"
    MISFITTED = "too small or too large"


@dataclass(frozen=True)
class View:
    """A framing, its typical cube, and the extent that the scene's images must cover."""

    framing: Framing
    cube: Grid
    extent_mm: Vector

    @classmethod
    def sample(
        cls,
        rng: RandomSampler,
        half_mm: Vector,
        modality: Modality,
        fitted_probability: float = FITTED_PROBABILITY,
    ) -> View:
        """Return a random view of a lesion whose bounding box is ±`half_mm`."""
        side = get_cube_side(modality)
        survey = make_survey_cube(modality, side, AXES)
        if rng.bernoulli(fitted_probability):
            cube = fit_cube([-half_mm, half_mm], survey)
            return cls(Framing.FITTED, cube, np.multiply(cube.spacing_mm, 1.25 * side))
        if rng.bernoulli(0.5):
            voxel_mm = survey.spacing_mm[0] * rng.log_uniform(0.38, 1.15)
            extent_mm = side * voxel_mm + np.minimum(1.1 * half_mm, 80)
            return cls(Framing.SURVEY, centre_cube(np.zeros(3), voxel_mm, survey), extent_mm)
        factor = rng.log_uniform(0.4, 0.85) if rng.bernoulli(0.4) else rng.log_uniform(1.2, 2.8)
        zoom = factor * np.exp(rng.generator.normal(0, 0.15, 3))
        centre = half_mm * abs(1 - zoom) * rng.generator.uniform(-0.8, 0.8, 3)
        cube = fit_cube(centre + np.outer((-1, 1), zoom * half_mm), survey)
        return cls(Framing.MISFITTED, cube, np.multiply(cube.spacing_mm, 1.15 * side))


@dataclass(frozen=True)
class Scene:
    """Images and their reference mask.

    Attributes:
        truth: The fraction of each voxel that the lesion fills.
        has_lesion: If false, the images omit the lesion, and `truth` only positions the prompt.
        neighbours: Points in other lesions.
        extent: The request for which `truth` is the answer.
        fold: The cross-validation fold of its patient.
    """

    images: Images
    truth: Volume
    view: View
    has_lesion: bool = True
    neighbours: tuple[Vector, ...] = ()
    extent: Extent = Extent.LIKELIEST
    fold: int = NO_FOLD

    @property
    def corners(self) -> Vector:
        """The lower and upper corner of the lesion's bounding box."""
        return get_bounding_corners(self.truth.array >= 0.5 * self.truth.array.max(), self.truth.grid)

    def crop(self, low_mm: Vector, high_mm: Vector) -> Scene:
        """Return the scene with a smaller field of view, or unchanged if that would lose the lesion."""
        images = Images(
            **{name: _crop(image, low_mm, high_mm) for name, image in self.images.by_name.items()}
        )
        truth = _crop(self.truth, *images.anatomical.grid.corners()[[0, -1]])
        return replace(self, images=images, truth=truth) if (truth.array > 0.5).sum() > 4 else self


def crop_randomly(rng: RandomSampler, scene: Scene) -> Scene:
    """Return the scene, sometimes with a field of view that ends near the lesion, in it, or has one slice."""
    low_mm, high_mm = scene.corners
    centre_mm, half_mm = (low_mm + high_mm) / 2, (high_mm - low_mm) / 2
    reach_mm = np.full((2, 3), 1e3)
    if rng.bernoulli(0.3):
        # A large lesion may fill a region of interest, whereas a small one always has a margin.
        near_mm = rng.uniform(32, 60) * np.exp(rng.generator.normal(0, 0.15, (2, 3)))
        if rng.bernoulli(0.5):
            near_mm = half_mm * rng.generator.uniform(0.9, 2, (2, 3)) + rng.generator.uniform(0, 20, (2, 3))
        is_cut = rng.generator.random((2, 3)) < rng.choice(0.25, 1, 1)
        reach_mm[is_cut] = np.maximum(near_mm, 0.75 * half_mm)[is_cut]
    elif scene.view.framing is not Framing.MISFITTED and rng.bernoulli(0.08):
        axis = 0 if rng.bernoulli(0.85) else rng.integer(1, 2)
        reach_mm[0, axis] = half_mm[axis] * rng.uniform(-0.35, 0.7)
        if axis == 0 and rng.bernoulli(0.45):
            reach_mm[1, axis] = rng.choice(0, 0, 4, 10) - reach_mm[0, axis]
    else:
        return scene
    return scene.crop(centre_mm - reach_mm[0], centre_mm + reach_mm[1])


def _crop(volume: Volume, low_mm: Vector, high_mm: Vector) -> Volume:
    return volume.crop(make_window(volume.grid.nearest(low_mm), np.add(volume.grid.nearest(high_mm), 1)))
