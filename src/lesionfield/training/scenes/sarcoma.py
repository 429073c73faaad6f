"""The real sarcomas with a random interior, so that the network cannot memorise these few."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lesionfield.imageops.antialiasing import sample_antialiased
from lesionfield.imageops.filters import blur
from lesionfield.model import Volume
from lesionfield.segmentation.auto.inputs import Floats
from lesionfield.training.scenes.canvas import apply_ramp, blend
from lesionfield.training.scenes.real_lesion import RealLesion, sample_real_scene
from lesionfield.training.scenes.sampling import RandomSampler, sample_smooth_noise
from lesionfield.training.scenes.scene import Scene


def sample_sarcoma_scene(rng: RandomSampler, lesions: Sequence[RealLesion]) -> Scene:
    """Return a sarcoma on PET/CT, CT or PET, with locally reduced uptake or another density."""
    scene = sample_real_scene(rng, lesions, ct_only_probability=0.38, pet_only_probability=0.07)
    pet, ct, truth = scene.images.pet, scene.images.ct, scene.truth
    radius_mm = max(float(np.cbrt(truth.array.sum() * truth.grid.voxel_ml * 240)), 8)

    def sample_field(image: Volume, correlation_radii: float) -> Floats:
        return sample_smooth_noise(
            rng, image.grid.shape, correlation_radii * radius_mm / np.array(image.grid.spacing_mm)
        )

    if pet and rng.bernoulli(0.5):
        active = apply_ramp(
            (sample_field(pet, rng.uniform(0.35, 1)) + rng.uniform(-0.3, 0.9)) * rng.uniform(0.5, 2)
        )
        reduction = np.maximum(pet.array - rng.uniform(0.6, 1.2), 0) * (1 - active) * rng.uniform(0.5, 0.95)
        pet = Volume(pet.grid, pet.array - reduction)
    if ct:
        hu, spacing_mm = ct.array.copy(), np.array(ct.grid.spacing_mm)
        inside = blur(sample_antialiased(truth, ct.grid, extend=False), 2 / spacing_mm) * (abs(hu - 30) < 70)
        if rng.bernoulli(0.5):
            hu += inside * (
                rng.uniform(-12, 10) + sample_field(ct, rng.uniform(0.15, 0.5)) * rng.uniform(0, 8)
            )
        if rng.bernoulli(0.06):
            fat = apply_ramp((sample_field(ct, rng.uniform(0.2, 0.7)) + rng.uniform(-0.8, 0.6)) * 3)
            blend(hu, inside * fat, rng.uniform(-90, -40) + 12 * sample_field(ct, 0.05))
        streaks = sample_smooth_noise(
            rng, hu.shape, np.array([3, *rng.generator.permutation([1.5, 25])]) / spacing_mm
        )
        ct = Volume(ct.grid, hu + streaks * rng.log_uniform(0.5, 8))
    return replace(scene, images=replace(scene.images, pet=pet, ct=ct))
