"""Synthetic masses in the real organs and walls of the abdomen and chest, which they displace."""

from collections.abc import Sequence

from lesionfield.model import Volume
from lesionfield.segmentation.auto.inputs import Images
from lesionfield.training.scenes.anatomy import Anatomy, Host, resample_host, sample_site_mm
from lesionfield.training.scenes.canvas import Canvas, apply_ramp
from lesionfield.training.scenes.lesion import (
    Ellipsoid,
    add_hot_neighbours,
    add_observer_error,
    make_lobulated_shape,
)
from lesionfield.training.scenes.sampling import RandomSampler
from lesionfield.training.scenes.scanner import (
    rasterise_exactly,
    sample_ct_scanner,
    simulate_ct,
    simulate_pet,
)
from lesionfield.training.scenes.soft_tissue import add_mass


def sample_body(rng: RandomSampler) -> Ellipsoid:
    """Return a mass from the size of a small metastasis to that of a large sarcoma."""
    return Ellipsoid.sample(rng, rng.log_uniform(14, 130), rng.uniform(0.05, 0.25))


def sample_trunk(canvas: Canvas, hosts: Sequence[Host], body: Ellipsoid, push: float) -> Anatomy:
    """Return soft tissue of a real abdomen or chest, at any depth under the skin."""
    rng = canvas.rng
    host = rng.element(hosts)
    depth_mm = rng.uniform(8, 30) if rng.bernoulli(0.4) else rng.uniform(30, 100)
    return resample_host(canvas, host, sample_site_mm(rng, host.soft_sites_mm, depth_mm), body, push)


def render(
    canvas: Canvas, body: Ellipsoid, has_lesion: bool, with_pet: bool, hosts: Sequence[Host]
) -> tuple[Images, Volume]:
    """Return a real CT with a mass, optionally a PET, and the mask."""
    rng = canvas.rng
    anatomy = sample_trunk(canvas, hosts, body, rng.uniform(0.3, 0.95) * has_lesion)
    shape, hu = make_lobulated_shape(canvas, body, rng.uniform(0.1, 0.9)), anatomy.hu
    uptake, level = anatomy.sample_uptake(canvas), rng.log_uniform(2.5, 14)
    add_hot_neighbours(canvas, body, uptake, level, 0.2 * with_pet)
    if has_lesion:
        lesion_hu = rng.uniform(15, 55)
        rim = hu[(abs(shape - 3) < 3) & (hu > 0) & (hu < 200)]
        if not with_pet and rim.size:  # on CT alone it must differ from the organ that holds it
            lesion_hu = max(float(rim.mean()) + rng.uniform(12, 60) * rng.choice(-1, -1, -1, 0.7), 8)
        bone = apply_ramp((hu - 230) / 80) * (shape > -0.25 * body.radius_mm)
        add_mass(canvas, body, shape, hu, uptake, anatomy.sample_tissue(canvas, lesion_hu), level, bone)
    ct = simulate_ct(sample_ct_scanner(canvas, True), hu, 25)
    pet = simulate_pet(canvas, uptake, rng.log_uniform(0.4, 3), rng.uniform(0, 6)) if with_pet else None
    reference = add_observer_error(canvas, body, shape, min(1.0, body.radius_mm / 22) * rng.uniform(0.1, 0.6))
    return Images(pet=pet, ct=ct), rasterise_exactly(canvas, reference)
