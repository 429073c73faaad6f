"""Tumours among the muscle and fat of a limb or the trunk: often large, heterogeneous and necrotic."""

import numpy as np

from lesionfield.model import Volume
from lesionfield.segmentation.auto.inputs import Floats, Images
from lesionfield.training.scenes.canvas import Canvas, apply_ramp, blend, unite_smoothly
from lesionfield.training.scenes.lesion import (
    Ellipsoid,
    add_hot_neighbours,
    add_observer_error,
    extend_across_slices,
    make_heterogeneity,
    make_lobulated_shape,
    make_necrotic_core,
)
from lesionfield.training.scenes.sampling import RandomSampler
from lesionfield.training.scenes.scanner import (
    rasterise_exactly,
    sample_ct_scanner,
    simulate_ct,
    simulate_pet,
)


def sample_body(rng: RandomSampler) -> Ellipsoid:
    """Return a node, a small deposit, or a mass that is elongated along the body."""
    if rng.bernoulli(0.17):
        return Ellipsoid.sample(rng, rng.log_uniform(8, 35), 0.17)
    stretch = np.array([rng.uniform(0, 0.8), *rng.generator.normal(0, 0.2, 2)])
    radius_mm = (rng.log_uniform(28, 160) + rng.uniform(28, 160)) / 4
    rotation = rng.rotation(0.15 if rng.bernoulli(0.75) else None)
    return Ellipsoid(radius_mm * np.exp(stretch - stretch.mean()), rotation)


def render(
    canvas: Canvas, body: Ellipsoid, has_lesion: bool, with_pet: bool, with_ct: bool
) -> tuple[Images, Volume]:
    """Return a PET, a CT or both, and the mass as an oncologist would delineate it."""
    rng = canvas.rng
    shape = make_lobulated_shape(canvas, body, rng.uniform(0.1, 0.9))
    muscle_hu = rng.uniform(38, 62) if with_pet or rng.bernoulli(0.8) else rng.uniform(70, 130)
    hu, uptake, skin = _render_limb(canvas, body, shape if has_lesion else shape + 1e3, muscle_hu)
    bones = _add_bones(canvas, body, skin, hu, uptake)
    level = rng.log_uniform(1.0, 12)
    nodes = add_hot_neighbours(canvas, body, uptake, max(level, 3), 0.2)
    blend(hu, nodes * canvas.compute_coverage(skin), rng.uniform(5, 45))
    if rng.bernoulli(0.85):
        shape = -unite_smoothly(-shape, bones - rng.uniform(0, 3), 0.2 * body.radius_mm)
    if has_lesion:
        lesion_hu = muscle_hu - rng.uniform(-8, 28)
        if not with_pet:
            lesion_hu = muscle_hu + rng.log_uniform(7, 50) * rng.choice(-1, -1, -1, 1)
        add_mass(canvas, body, shape, hu, uptake, lesion_hu, level, canvas.compute_coverage(bones))
    air = 1 - canvas.compute_coverage(skin)
    blend(hu, air, -1000.0)
    blend(uptake, air, rng.uniform(0.005, 0.06))
    if rng.bernoulli(0.4):  # the table
        offset_mm = canvas.project_mm(rng.direction(across=0)) - body.radius_mm * rng.uniform(1, 2)
        hu += air * canvas.compute_coverage(np.abs(offset_mm - 15) - 1.5) * rng.uniform(400, 1200)
    ct = simulate_ct(sample_ct_scanner(canvas, with_pet), hu, 35) if with_ct else None
    pet = simulate_pet(canvas, uptake, rng.log_uniform(0.4, 3) * with_ct) if with_pet else None
    large = min(1.0, body.radius_mm / 22)
    reference = add_observer_error(
        canvas, body, shape, large * rng.uniform(0.15, 1.4) * (0.4 + 0.6 * with_pet)
    )
    if with_pet:
        reference = extend_across_slices(canvas, reference, large * rng.uniform(0, 5)) + large * rng.uniform(
            0.4, 3
        )
    return Images(pet=pet, ct=ct), rasterise_exactly(canvas, reference)


def _render_limb(
    canvas: Canvas, body: Ellipsoid, shape: Floats, muscle_hu: float
) -> tuple[Floats, Floats, Floats]:
    """Return the HU, the uptake and the skin's shape of muscle and fat that the mass has displaced."""
    rng, width_mm = canvas.rng, float(body.half_extent_mm[1:].mean())
    is_trunk = rng.bernoulli(0.35)
    radius_mm = rng.uniform(110, 180) if is_trunk else max(rng.uniform(35, 95), 1.1 * width_mm)
    inward = rng.direction(across=0)
    depth_mm = min(radius_mm, width_mm * rng.uniform(0.4, 1.3) + rng.log_uniform(4, 70))
    centre_mm = inward * (radius_mm - depth_mm)
    skin = canvas.sample_cylinder(centre_mm, radius_mm, 0.12) + canvas.sample_noise(35, 1.6) * rng.uniform(
        1, 8
    )
    fat_mm = rng.log_uniform(4, 35)
    muscle = skin + fat_mm * (1 + 0.35 * canvas.sample_noise(rng.uniform(12, 30), 2))
    if rng.bernoulli(0.7):
        muscle = unite_smoothly(muscle, shape - rng.uniform(-3, 7), rng.uniform(5, 25))
    skin = unite_smoothly(skin, shape - rng.log_uniform(2, 6 + fat_mm), rng.uniform(10, 45))
    if not is_trunk and rng.bernoulli(0.5):  # the other leg
        apart_mm = 2 * radius_mm + rng.uniform(-5, 40)
        other = canvas.sample_cylinder(centre_mm + rng.direction(across=0) * apart_mm, radius_mm, 0.1)
        skin, muscle = np.minimum(skin, other), np.minimum(muscle, other + fat_mm)
    lean = canvas.compute_coverage(muscle)
    for _ in range(2):  # planes of fat between the muscles
        correlation_mm = rng.uniform(9, 26)
        planes = np.abs(canvas.sample_noise(correlation_mm, rng.uniform(1.5, 5))) * (1.4 * correlation_mm)
        planes -= canvas.sample_noise(15, 2) * rng.uniform(0.5, 2.5) + rng.uniform(-1.5, 1.3)
        lean *= 1 - canvas.compute_coverage(planes) * rng.uniform(0.4, 1)
    if is_trunk:
        lean *= apply_ramp((canvas.sample_noise(rng.uniform(10, 25), 1.5) + rng.uniform(0, 1.5)) * 5)
    if rng.bernoulli(0.55):  # fat that the mass has pushed aside
        sheath = canvas.compute_coverage(shape - rng.uniform(0.8, 3.5))
        lean *= 1 - sheath * apply_ramp(canvas.sample_noise(0.6 * body.radius_mm) + rng.uniform(-0.7, 0.5))
    np.maximum(lean, 0.7 * canvas.compute_coverage(-skin - 2), out=lean)
    fat_hu = rng.uniform(-115, -80)
    hu = (
        fat_hu
        + lean * (muscle_hu - fat_hu)
        + canvas.sample_noise(rng.log_uniform(2, 9), 3) * rng.log_uniform(2, 11)
    )
    if rng.bernoulli(0.3):  # streaks from bone, and muscle that has turned partly to fat
        hu += canvas.sample_noise(rng.uniform(8, 25), 1.5) * rng.uniform(3, 12)
    muscle_activity = np.exp(canvas.sample_noise(rng.uniform(8, 25), 2.5) * rng.uniform(0.05, 0.5))
    uptake = rng.uniform(0.15, 0.4) + lean * muscle_activity * rng.uniform(0.2, 0.65)
    return hu, uptake, skin


def _add_bones(canvas: Canvas, body: Ellipsoid, skin: Floats, hu: Floats, uptake: Floats) -> Floats:
    """Add long or irregular bones, arteries, and sometimes lung or bowel gas. Return the bones' shape."""
    rng, bones = canvas.rng, canvas.make_constant(1e3)

    def sample_adjacent_point(gap_mm: float) -> np.ndarray:
        direction = rng.direction(across=0)
        return body.get_surface_point_mm(direction) * rng.uniform(0.75, 1.1) + direction * gap_mm

    for _ in range(rng.integer(1, 3)):
        coverage = canvas.compute_coverage(
            canvas.sample_cylinder(sample_adjacent_point(rng.log_uniform(4, 50)), rng.uniform(2, 6), 0.15)
        )
        blend(hu, coverage, rng.choice(45, 45, 130))
        blend(uptake, coverage, rng.uniform(0.8, 1.8))
    for _ in range(rng.integer(1, 2)):
        radius_mm = rng.uniform(7, 17)
        bones = np.minimum(
            bones,
            canvas.sample_cylinder(sample_adjacent_point(radius_mm + rng.log_uniform(1, 40)), radius_mm, 0.1),
        )
    if rng.bernoulli(0.35):
        radius_mm = rng.uniform(15, 35)
        joint = canvas.sample_ellipsoid(
            sample_adjacent_point(radius_mm + rng.log_uniform(3, 30)), radius_mm, 0.45
        )
        bones = unite_smoothly(bones, joint + canvas.sample_noise(10) * 4, 10)
    bones = np.maximum(bones, skin + 5)
    marrow = canvas.compute_coverage(bones + rng.uniform(2, 7))
    blend(hu, canvas.compute_coverage(bones), rng.uniform(500, 1300) * (1 - marrow) + rng.uniform(-60, 220))
    blend(uptake, canvas.compute_coverage(bones), rng.log_uniform(0.3, 1.5))
    if rng.bernoulli(0.15):
        radius_mm = rng.log_uniform(10, 70)
        gas = canvas.compute_coverage(
            np.maximum(canvas.sample_ellipsoid(sample_adjacent_point(radius_mm + 15), radius_mm), skin + 20)
        )
        blend(hu, gas, -850.0)
        blend(uptake, gas, 0.35)
    return bones


def add_mass(
    canvas: Canvas,
    body: Ellipsoid,
    shape: Floats,
    hu: Floats,
    uptake: Floats,
    lesion_hu: Floats | float,
    level: float,
    bone: Floats,
) -> None:
    """Add the tumour, with its necrotic or inactive parts and its oedema."""
    rng, radius_mm = canvas.rng, body.radius_mm
    large = min(1.0, radius_mm / 30)
    if rng.bernoulli(0.65):
        swelling = canvas.compute_coverage(shape - rng.uniform(0, 6), rng.uniform(8, 30) * large)
        uptake += swelling * min(rng.log_uniform(0.04, 0.3) * level, 1.6)
        blend(hu, swelling * (hu < 0) * rng.uniform(0, 0.5), 10.0)
    activity = level * make_heterogeneity(canvas, radius_mm, large * rng.uniform(0.1, 0.6))
    density = lesion_hu + canvas.sample_noise(radius_mm * rng.uniform(0.1, 0.4)) * rng.uniform(1, 7)
    if rng.bernoulli(0.3):  # hottest in the middle
        activity *= 0.4 + 0.8 * np.clip(shape / -(0.6 * radius_mm), 0, 1)
    if rng.bernoulli(0.6 * large):
        core = make_necrotic_core(canvas, body, shape, rng.uniform(0.15, 1.1))
        blend(activity, core, rng.log_uniform(0.15, 0.4 * level + 0.3))
        blend(density, core * rng.uniform(0.3, 1), rng.uniform(8, 25))
    if rng.bernoulli(0.35 * large):  # one side hardly takes up the tracer
        side = canvas.project_mm(rng.direction(1.5) / radius_mm) + 0.35 * canvas.sample_noise(radius_mm / 3)
        inactive = apply_ramp((side - rng.uniform(-0.3, 0.6)) * rng.uniform(1.5, 5))
        blend(activity, inactive, rng.uniform(0.7, 1.2) + level * rng.uniform(0, 0.3))
    elif rng.bernoulli(0.25):  # an avid focus in a tumour of low uptake
        centre_mm = body.get_surface_point_mm(rng.direction()) * rng.uniform(0.2, 0.8)
        focus = canvas.sample_ellipsoid(centre_mm, radius_mm * rng.uniform(0.4, 0.8), 0.3)
        inactive = 1 - canvas.compute_coverage(focus, radius_mm * rng.uniform(0.2, 0.7))
        activity *= 1 - inactive * (1 - min(1.0, (0.9 + level * rng.uniform(0.03, 0.3)) / level))
    if rng.bernoulli(0.15):  # fat or calcium inside
        patches = apply_ramp(
            (canvas.sample_noise(radius_mm * rng.uniform(0.08, 0.5)) - rng.uniform(-0.3, 2)) * 2
        )
        blend(density, patches, rng.choice(-80, -50, 200))
        activity *= 1 - rng.uniform(0.3, 0.9) * patches
    coverage = canvas.compute_coverage(shape)
    blend(hu, coverage * (1 - bone), density)
    blend(uptake, canvas.compute_coverage(shape, rng.uniform(0, 10) * large), activity)
