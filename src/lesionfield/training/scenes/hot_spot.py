"""PET alone on a plain background: a lesion in an organ, or a phantom's sphere."""

import numpy as np

from lesionfield.model import Volume
from lesionfield.segmentation.auto.inputs import Images
from lesionfield.training.scenes.canvas import Canvas, blend
from lesionfield.training.scenes.lesion import (
    Ellipsoid,
    add_hot_neighbours,
    make_heterogeneity,
    make_lobulated_shape,
    make_necrotic_core,
)
from lesionfield.training.scenes.sampling import RandomSampler
from lesionfield.training.scenes.scanner import rasterise_exactly, simulate_pet


def sample_body(rng: RandomSampler) -> Ellipsoid:
    """Return a sphere or an ellipsoid, from below the scanner's resolution to 5 cm."""
    return Ellipsoid.sample(rng, rng.log_uniform(7, 50), rng.choice(0, 0.1, 0.22))


def render(canvas: Canvas, body: Ellipsoid, has_lesion: bool) -> tuple[Images, Volume]:
    """Return a PET and the lesion's mask, with the small margin that is usual on PET."""
    rng = canvas.rng
    phantom = bool(np.ptp(body.radii_mm) == 0)
    shape = make_lobulated_shape(canvas, body, 0 if phantom else rng.uniform(0.1, 0.9))
    background = rng.log_uniform(0.5, 2.5)
    level = background * rng.log_uniform(2.2, 14)
    uptake = background * np.exp(canvas.sample_noise(rng.uniform(8, 30)) * (0.02 if phantom else 0.2))
    for _ in range(rng.integer(0, 2)):  # lung, air or another organ
        direction, radius_mm = rng.direction(), rng.log_uniform(20, 150)
        gap_mm = rng.uniform(8 if phantom else -0.5 * body.radius_mm, canvas.reach_mm + 8)
        organ = canvas.sample_ellipsoid(direction * (body.radius_mm + gap_mm + radius_mm), radius_mm, 0.05)
        blend(uptake, canvas.compute_coverage(organ), background * rng.choice(0.02, 0.3, 1.8))
    add_hot_neighbours(canvas, body, uptake, level, 0.45)
    activity = level * make_heterogeneity(canvas, body.radius_mm, 0 if phantom else rng.uniform(0, 0.35))
    if not phantom and body.radius_mm > 10 and rng.bernoulli(0.3):
        blend(activity, make_necrotic_core(canvas, body, shape, 0.3), level * rng.uniform(0.05, 0.5))
    if has_lesion:
        if phantom:
            uptake *= 1 - canvas.compute_coverage(shape - rng.uniform(0, 1))
        blend(uptake, canvas.compute_coverage(shape), activity)
    pet = simulate_pet(canvas, uptake, 0, modern=rng.bernoulli(0.6))
    return Images(pet=pet), rasterise_exactly(canvas, shape - rng.uniform(0.2, 0.5))
