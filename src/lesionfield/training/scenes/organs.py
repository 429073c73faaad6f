"""Healthy organs, as negative examples that are bright and well bounded."""

from collections.abc import Sequence

import numpy as np

from lesionfield.imageops.filters import blur
from lesionfield.model import Volume
from lesionfield.segmentation.auto.inputs import Images
from lesionfield.training.scenes.anatomy import Host, resample_host
from lesionfield.training.scenes.canvas import Canvas, apply_ramp, blend
from lesionfield.training.scenes.lesion import Ellipsoid, make_lobulated_shape
from lesionfield.training.scenes.sampling import RandomSampler
from lesionfield.training.scenes.scanner import (
    rasterise_exactly,
    sample_ct_scanner,
    simulate_ct,
    simulate_pet,
)


def sample_body(rng: RandomSampler) -> Ellipsoid:
    """Return an ellipsoid of the size of a liver or a heart."""
    return Ellipsoid.sample(rng, rng.uniform(95, 170), 0.15)


def render(canvas: Canvas, body: Ellipsoid, has_lesion: bool, hosts: Sequence[Host]) -> tuple[Images, Volume]:
    """Return a PET/CT centred on a real liver or heart, and a mask that only positions the prompt."""
    rng = canvas.rng
    host = rng.element(hosts)
    at_mm = host.sample_organ_site_mm(rng)
    anatomy = resample_host(canvas, host, at_mm, body, 0)
    shape, uptake = make_lobulated_shape(canvas, body, 0.5), anatomy.sample_uptake(canvas)
    soft = ((anatomy.hu > 15) & (anatomy.hu < 220)).astype(np.float32)
    organ = apply_ramp((blur(soft, np.full(3, 9 / canvas.voxel_mm)) - 0.65) * 6) * soft
    organ *= canvas.compute_coverage(shape - rng.uniform(0, 0.5) * body.radius_mm)
    blend(uptake, organ, rng.uniform(1.8, 3.2) * np.exp(0.04 * canvas.sample_noise(20)))
    images = Images(
        simulate_pet(canvas, uptake, 1.5, rng.uniform(0, 9)),
        simulate_ct(sample_ct_scanner(canvas, True), anatomy.hu, 25),
    )
    return images, rasterise_exactly(canvas, shape)
