"""The mixtures of scene families that the networks are trained on.

A synthetic scene is rendered only at the extent and resolution of the cube that views it, so a 5 mm nodule
and a 250 mm sarcoma take the same time.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from lesionfield.model import Modality, Volume
from lesionfield.segmentation.auto.inputs import Extent, Images
from lesionfield.training.datasets import Datasets
from lesionfield.training.examples import SceneSampler
from lesionfield.training.scenes import (
    chest,
    diffusion,
    hot_spot,
    nodes,
    organs,
    planted_lung,
    planted_trunk,
    soft_tissue,
)
from lesionfield.training.scenes.canvas import Canvas
from lesionfield.training.scenes.lesion import Ellipsoid
from lesionfield.training.scenes.real_lesion import RealLesion, sample_real_scene
from lesionfield.training.scenes.sampling import RandomSampler
from lesionfield.training.scenes.sarcoma import sample_sarcoma_scene
from lesionfield.training.scenes.scene import FITTED_PROBABILITY, Scene, View, crop_randomly

PET, CT, DWI, ADC = Modality.PET, Modality.CT, Modality.DWI, Modality.ADC
_ADAPTATION_FRACTION = 0.55  # of the scenes, those that show the user's lesions

Families = dict[str, tuple[float, SceneSampler]]
"""Scene families by name, each with its relative frequency."""


@dataclass(frozen=True)
class Family:
    """A generator of scenes that are rendered on a canvas.

    Attributes:
        modality: That of its primary image.
        sample_body: Chooses the lesion's size and orientation.
        render: Returns the images and the mask. Its last argument says whether the images show the lesion.
        extent: The request for which that mask is the answer.
        lesion_probability: How often the images show the lesion.
        fitted_probability: How often the cube fits the lesion. It is low where the extent is the difficulty.
    """

    modality: Modality
    sample_body: Callable[[RandomSampler], Ellipsoid]
    render: Callable[[Canvas, Ellipsoid, bool], tuple[Images, Volume]]
    extent: Extent = Extent.LIKELIEST
    lesion_probability: float = 0.95
    fitted_probability: float = FITTED_PROBABILITY

    def __call__(self, rng: RandomSampler) -> Scene:
        """Return a random scene."""
        while True:
            body = self.sample_body(rng)
            view = View.sample(rng, 1.08 * body.half_extent_mm, self.modality, self.fitted_probability)
            canvas, has_lesion = (
                Canvas(rng, view.cube, view.extent_mm),
                rng.bernoulli(self.lesion_probability),
            )
            images, truth = self.render(canvas, body, has_lesion)
            volume_mm3 = truth.array.sum() * truth.grid.voxel_ml * 1000
            if volume_mm3 > min(0.7 * body.radius_mm**3, 0.05 * view.extent_mm.prod()):
                scene = Scene(images, truth, view, has_lesion, tuple(canvas.neighbours_mm), self.extent)
                return crop_randomly(rng, scene)


def list_procedural_families(modality: Modality) -> Families:
    """Return the families for the network of `modality` that need no real scans."""
    if modality.is_mr:
        return {
            "DWI": (45, Family(DWI, diffusion.sample_body, diffusion.render)),
            "ADC": (12, Family(ADC, diffusion.sample_body, partial(diffusion.render, as_adc=True))),
            "DWI organ": (
                1,
                Family(
                    DWI, organs.sample_body, partial(diffusion.render, is_organ=True), lesion_probability=0
                ),
            ),
        }

    def make_chest(primary: Modality) -> Family:
        with_pet = primary is PET
        return Family(
            primary, partial(chest.sample_body, with_pet=with_pet), partial(chest.render, with_pet=with_pet)
        )

    def make_limb(primary: Modality, with_ct: bool = True) -> Family:
        return Family(
            primary,
            soft_tissue.sample_body,
            partial(soft_tissue.render, with_pet=primary is PET, with_ct=with_ct),
        )

    return {
        "chest PET/CT": (6, make_chest(PET)),
        "chest CT": (5, make_chest(CT)),
        "limb PET/CT": (5, make_limb(PET)),
        "limb CT": (4, make_limb(CT)),
        "limb PET": (1, make_limb(PET, with_ct=False)),
        "hot spot PET": (6, Family(PET, hot_spot.sample_body, hot_spot.render)),
    }


def list_real_families(modality: Modality, datasets: Datasets) -> Families:
    """Return the families for the network of `modality` that use real anatomy or real lesions."""
    if modality.is_mr:
        return {
            "real infarct": (27, partial(sample_real_scene, lesions=datasets.infarcts)),
            "real prostate lesion": (15, partial(sample_real_scene, lesions=datasets.prostate_lesions)),
        }
    hosts = [*datasets.chests, *3 * datasets.abdomens]

    def make_planted_lung(primary: Modality, extent: Extent = Extent.LIKELIEST) -> Family:
        render = partial(
            planted_lung.render,
            with_pet=primary is PET,
            chests=datasets.chests,
            with_collapse=extent is Extent.WHOLE,
        )
        return Family(primary, partial(planted_lung.sample_body, with_pet=primary is PET), render, extent)

    def make_real_lung(primary: Modality, with_growth: bool) -> Family:
        sample_body = partial(
            planted_lung.sample_real_body, crops=datasets.lung_cancers, with_growth=with_growth
        )
        render = partial(planted_lung.render, chests=()) if with_growth else planted_lung.render_real
        return Family(primary, sample_body, partial(render, with_pet=primary is PET), lesion_probability=1)

    def make_trunk(primary: Modality) -> Family:
        return Family(
            primary,
            planted_trunk.sample_body,
            partial(planted_trunk.render, with_pet=primary is PET, hosts=hosts),
        )

    render_one, render_all = partial(nodes.render_one, hosts=hosts), partial(nodes.render_all, hosts=hosts)
    return {
        "planted lung CT": (21, make_planted_lung(CT)),
        "planted lung CT, whole": (1, make_planted_lung(CT, Extent.WHOLE)),
        "planted lung PET/CT": (10, make_planted_lung(PET)),
        "real lung cancer CT": (9, make_real_lung(CT, with_growth=False)),
        "real lung cancer PET/CT": (3, make_real_lung(PET, with_growth=False)),
        "enlarged lung cancer CT": (9, make_real_lung(CT, with_growth=True)),
        "enlarged lung cancer PET/CT": (1, make_real_lung(PET, with_growth=True)),
        "trunk CT": (2, make_trunk(CT)),
        "trunk PET/CT": (2, make_trunk(PET)),
        "node": (
            7,
            Family(PET, nodes.sample_node, partial(render_one, is_fused=False), fitted_probability=0.25),
        ),
        "nodes, whole": (
            3,
            Family(PET, nodes.sample_cluster, partial(render_all, is_fused=False), Extent.WHOLE),
        ),
        "lobed mass": (2, Family(PET, nodes.sample_cluster, partial(render_all, is_fused=True))),
        "lobed mass, part": (
            1.5,
            Family(PET, nodes.sample_node, partial(render_one, is_fused=True), Extent.PART),
        ),
        "organ": (
            1.2,
            Family(PET, organs.sample_body, partial(organs.render, hosts=hosts), lesion_probability=0),
        ),
        "real sarcoma": (9, partial(sample_sarcoma_scene, lesions=datasets.sarcomas)),
    }


def build_training_mixture(modality: Modality, datasets: Datasets) -> SceneSampler:
    """Return the sampler from which the shipped network for `modality` is trained."""
    return partial(
        _sample_mixture, list_procedural_families(modality) | list_real_families(modality, datasets)
    )


def build_adaptation_mixture(lesions: Sequence[RealLesion]) -> SceneSampler:
    """Return a sampler of `lesions`, which share a network, and of that network's procedural scenes."""
    families = list_procedural_families(lesions[0].views[0].modality)
    frequency = sum(weight for weight, _ in families.values()) / (1 / _ADAPTATION_FRACTION - 1)
    return partial(
        _sample_mixture, families | {"user": (frequency, partial(sample_real_scene, lesions=lesions))}
    )


def _sample_mixture(families: Mapping[str, tuple[float, SceneSampler]], rng: RandomSampler) -> Scene:
    weights, samplers = zip(*families.values(), strict=True)
    return samplers[rng.generator.choice(len(weights), p=np.divide(weights, sum(weights)))](rng)
