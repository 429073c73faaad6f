"""Lung tumours and nodules among vessels, on the chest wall or at the mediastinum."""

import numpy as np

from lesionfield.model import Volume
from lesionfield.segmentation.auto.inputs import Floats, Images
from lesionfield.training.scenes.canvas import Canvas, apply_ramp, blend, unite_smoothly
from lesionfield.training.scenes.lesion import (
    Ellipsoid,
    add_hot_neighbours,
    extend_across_slices,
    make_heterogeneity,
    make_lobulated_shape,
    make_necrotic_core,
    place_neighbour,
)
from lesionfield.training.scenes.sampling import RandomSampler
from lesionfield.training.scenes.scanner import sample_ct_scanner, simulate_ct, simulate_pet
from lesionfield.training.scenes.tubes import grow_vessel_tree, rasterise_tubes, scatter_vessels


def sample_body(rng: RandomSampler, with_pet: bool) -> Ellipsoid:
    """Return a nodule or, less often, a mass."""
    if rng.bernoulli(0.25 if with_pet else 0.12):
        diameter_mm = rng.log_uniform(35, 140)
    else:
        diameter_mm = rng.log_uniform(10, 42) if with_pet else rng.log_uniform(5, 36)
    return Ellipsoid.sample(rng, diameter_mm, rng.uniform(0.06, 0.3))


def render(canvas: Canvas, body: Ellipsoid, has_lesion: bool, with_pet: bool) -> tuple[Images, Volume]:
    """Return a chest CT, optionally a PET, and the lesion as a radiologist would delineate it."""
    rng = canvas.rng
    lung_hu, level = rng.uniform(-920, -720), rng.log_uniform(2, 16)
    hu, uptake = _render_lung(canvas, body, lung_hu)
    shape = make_lobulated_shape(canvas, body, rng.uniform(0.3, 1.5))
    if rng.bernoulli(0.1 + with_pet * min(0.4, body.radius_mm / 100)):
        _add_collapse(canvas, body, hu, uptake, with_pet)
    blend(hu, add_hot_neighbours(canvas, body, uptake, level, 0.3) * rng.choice(0, 1), 30.0)
    solid, bone = canvas.make_constant(1e3), canvas.make_constant(0)
    if rng.bernoulli(0.6):
        solid, bone = _add_chest_wall(canvas, body, hu, uptake, with_pet)
    if rng.bernoulli(0.55 if with_pet else 0.45):
        solid = np.minimum(solid, _add_mediastinum(canvas, body, hu, uptake, with_pet))
    if not rng.bernoulli(0.82 if with_pet else 0.08):  # it stops at the pleura, and spreads along it
        spread = unite_smoothly(shape, solid, body.radius_mm * rng.uniform(0.05, 0.8))
        shape = np.maximum(np.maximum(spread, shape - 0.25 * body.radius_mm), -solid)
    bone = np.maximum(bone, apply_ramp((hu - 260) / 80))  # the spine too
    coverage, rays = canvas.compute_coverage(shape) * (1 - bone), render_spicules(canvas, body)
    in_lung = 1 - canvas.compute_coverage(solid)
    uptake *= np.exp(canvas.sample_noise(rng.uniform(5, 20)) * rng.uniform(0.03, 0.25))
    if has_lesion:
        blend(hu, rays * in_lung, rng.uniform(-200, 30))
        dense = _sample_dense_part(canvas, body, shape) if with_pet else shape
        healthy = hu.copy()
        add_density(canvas, body, dense, hu, lung_hu, in_lung, bone)
        if with_pet and rng.bernoulli(0.7):  # where it infiltrates solid tissue, the CT hardly shows it
            np.maximum(hu, healthy, out=hu)
        activity = level * make_heterogeneity(canvas, body.radius_mm, rng.uniform(0.03, 0.33))
        if body.radius_mm > 9 and rng.bernoulli(0.35):
            core = make_necrotic_core(canvas, body, shape, rng.uniform(0.05, 0.6))
            blend(activity, core, level * rng.uniform(0.05, 0.5))
        blend(uptake, coverage, activity)
    scanner = sample_ct_scanner(canvas, with_pet)
    ct = simulate_ct(scanner, hu, 45 if with_pet else 70)
    pet = None
    if with_pet:
        pet = simulate_pet(canvas, uptake, rng.uniform(0.5, 2.5), rng.uniform(0, 9), rng.bernoulli(0.15))
    # Observers include the blurred edge against lung, but not against solid tissue.
    reference = canvas.compute_coverage(shape - in_lung * rng.uniform(0.05, 0.5) * (not with_pet)) * (
        1 - bone
    )
    reference = np.maximum(reference, rays * canvas.compute_coverage(shape - rng.uniform(0.5, 4)))
    return Images(pet=pet, ct=ct), scanner.rasterise(reference, rng.uniform(0.45 if with_pet else 0.33, 0.52))


def _render_lung(canvas: Canvas, body: Ellipsoid, lung_hu: float) -> tuple[Floats, Floats]:
    """Return the HU and uptake of aerated lung with vessels, some of which enter the lesion."""
    rng = canvas.rng
    hu = lung_hu + canvas.sample_noise(rng.log_uniform(0.6, 3)) * rng.log_uniform(10, 55)
    if rng.bernoulli(0.25):  # haze, scarring or emphysema
        hu += np.maximum(canvas.sample_noise(rng.log_uniform(2, 12)) - 0.4, 0) * rng.uniform(-50, 130)
    trees = int(np.clip(canvas.reach_mm**1.5 / 16, 2, 22) * rng.uniform(0.4, 1.4))
    tubes = scatter_vessels(canvas, trees, rng.log_uniform(1, 2.5) + canvas.reach_mm / 50)
    for _ in range(rng.integer(0, 4)):
        heading = rng.direction()
        radius_mm = rng.log_uniform(0.5, min(1 + 0.17 * body.radius_mm, 6))
        start_mm = body.get_surface_point_mm(rng.direction()) * rng.uniform(0.3, 1.1)
        tubes += grow_vessel_tree(canvas, start_mm, heading, radius_mm)
        if rng.bernoulli(0.5):
            tubes.append((start_mm, start_mm - 40 * heading, radius_mm, 1.3 * radius_mm))
    vessels = rasterise_tubes(canvas, tubes)
    blend(hu, vessels, rng.choice(0, 40, 40, 150))
    if rng.bernoulli(0.15):  # a fissure
        offset_mm = canvas.project_mm(rng.direction()) - body.radius_mm * rng.uniform(0, 1.2)
        hu += canvas.compute_coverage(np.abs(offset_mm) - 0.4) * rng.uniform(50, 300)
    return hu, rng.uniform(0.3, 0.8) + vessels * rng.uniform(0, 1)


def _add_collapse(canvas: Canvas, body: Ellipsoid, hu: Floats, uptake: Floats, with_pet: bool) -> None:
    """Add consolidated lung beside the lesion. Where they merge, only a PET distinguishes them."""
    rng = canvas.rng
    radius_mm = body.radius_mm * rng.uniform(0.4, 1.2)
    patch = place_neighbour(canvas, body, radius_mm) + canvas.sample_noise(0.25 * radius_mm) * (
        0.2 * radius_mm
    )
    coverage = canvas.compute_coverage(patch - (0.45 * radius_mm if with_pet else 0))
    blend(hu, coverage, rng.uniform(-150, 40))
    blend(uptake, coverage, rng.uniform(0.7, 1.8))


def _sample_gap_mm(canvas: Canvas, body: Ellipsoid, direction: np.ndarray, with_pet: bool) -> float:
    """Return the distance from the lesion's centre to a wall that cuts, touches or misses it."""
    rng, radius_mm = canvas.rng, float(np.linalg.norm(body.get_surface_point_mm(direction)))
    if rng.bernoulli(0.72 if with_pet else 0.55):
        return radius_mm * rng.uniform(-0.15 if with_pet else 0.1, 1.0)
    return radius_mm + rng.uniform(0, max(canvas.reach_mm - radius_mm, 5))


def _add_chest_wall(
    canvas: Canvas, body: Ellipsoid, hu: Floats, uptake: Floats, with_pet: bool
) -> tuple[Floats, Floats]:
    """Add pleura, ribs, muscle, fat and skin. Return the wall's shape and the ribs' coverage."""
    rng = canvas.rng
    outward, curve_mm = rng.direction(across=0.4), rng.uniform(45, 130) + body.radius_mm
    centre_mm = outward * (_sample_gap_mm(canvas, body, outward, with_pet) - curve_mm)
    depth_mm = canvas.make_ellipsoid(centre_mm, np.full(3, curve_mm))
    depth_mm += canvas.sample_noise(rng.uniform(8, 20)) * rng.uniform(0.3, 1.5)
    fat = apply_ramp(canvas.sample_noise(rng.uniform(3, 8), 2) * 3 + np.sin(depth_mm * 0.35) * 3 - 3)
    np.maximum(fat, canvas.compute_coverage(rng.uniform(18, 45) - depth_mm), out=fat)
    wall = canvas.compute_coverage(-depth_mm)
    blend(hu, wall, rng.uniform(25, 60) - 140 * fat)
    blend(uptake, wall, rng.uniform(0.5, 1.6) * (1 - 0.6 * fat))
    period_mm, thickness_mm = rng.uniform(20, 32), rng.uniform(2, 5)
    along = canvas.project_mm((np.array([1, 0, 0]) + 0.6 * rng.direction()) / period_mm)
    along += rng.uniform(0, 1)
    along = (along - np.rint(along)) * (period_mm * rng.uniform(0.35, 0.75))
    ribs = np.sqrt(along**2 + (depth_mm - thickness_mm - rng.log_uniform(0.2, 3)) ** 2) - thickness_mm
    bone = canvas.compute_coverage(ribs)
    blend(
        hu, bone, rng.uniform(300, 800) * (1 - canvas.compute_coverage(ribs + 1.5) * rng.uniform(0.2, 0.75))
    )
    air = canvas.compute_coverage(rng.uniform(30, 75) - depth_mm)
    blend(hu, air, -1000.0)
    blend(uptake, air, 0.02)
    return -depth_mm, bone


def _add_mediastinum(canvas: Canvas, body: Ellipsoid, hu: Floats, uptake: Floats, with_pet: bool) -> Floats:
    """Add the heart, great vessels and airways, or the dome of the liver. Return their shape."""
    rng = canvas.rng
    inward, radius_mm = rng.direction(), rng.log_uniform(14, 110)
    centre_mm = inward * (_sample_gap_mm(canvas, body, inward, with_pet) + radius_mm)
    shape = canvas.make_ellipsoid(centre_mm, np.full(3, radius_mm))
    shape += canvas.sample_noise(rng.uniform(7, 18), 1.5) * rng.uniform(0.3, 4)
    blood_hu, blood = rng.choice(40, 40, 45, 60, 120, 190), rng.uniform(1.2, 2.6)
    fat = apply_ramp(canvas.sample_noise(rng.uniform(4, 12), 2) * 4 - rng.uniform(0, 9))
    coverage = canvas.compute_coverage(shape)
    blend(hu, coverage, blood_hu - (blood_hu + 90) * fat)
    blend(uptake, coverage, blood * (1 - 0.7 * fat))
    for _ in range(rng.integer(0, 2)):
        width_mm, airway = rng.uniform(4, 15), rng.bernoulli(0.3)
        direction = inward + 0.8 * rng.direction()
        direction /= np.linalg.norm(direction)
        rod = canvas.sample_cylinder(
            body.get_surface_point_mm(direction) + direction * (width_mm + 2), width_mm, 0.4
        )
        blend(hu, canvas.compute_coverage(rod), -950.0 if airway else blood_hu)
        blend(uptake, canvas.compute_coverage(rod), 0.3 if airway else blood)
    if rng.bernoulli(0.2):  # the spine
        direction = inward + rng.direction(across=0)
        direction /= np.linalg.norm(direction)
        spine = canvas.sample_cylinder(
            body.get_surface_point_mm(direction) + direction * rng.uniform(19, 30), 18, 0.1
        )
        blend(
            hu,
            canvas.compute_coverage(spine),
            rng.uniform(400, 700) - canvas.compute_coverage(spine + 2) * 300,
        )
        blend(uptake, canvas.compute_coverage(spine), rng.uniform(1, 2.2))
    if rng.bernoulli(0.15):  # heart muscle
        blend(uptake, canvas.compute_coverage(np.abs(shape + 11) - 5), rng.uniform(3, 10))
    return shape


def render_spicules(canvas: Canvas, body: Ellipsoid) -> Floats:
    rng, tubes = canvas.rng, []
    for _ in range(rng.integer(3, 30) if rng.bernoulli(0.45) else 0):
        direction = rng.direction()
        root_mm = body.get_surface_point_mm(direction)
        tip_mm = root_mm + (direction + 0.4 * rng.direction()) * rng.log_uniform(2, 5 + body.radius_mm)
        tubes.append((0.7 * root_mm, tip_mm, rng.uniform(0.5, 1 + 0.12 * body.radius_mm), 0.2))
    return rasterise_tubes(canvas, tubes)


def _sample_dense_part(canvas: Canvas, body: Ellipsoid, shape: Floats) -> Floats:
    """Return the part that is visible on CT of a tumour with a faint or irregular margin."""
    rng = canvas.rng
    dense = -extend_across_slices(canvas, -shape, rng.uniform(0, 0.6)) + rng.uniform(-0.1, 0.3)
    if rng.bernoulli(min(0.6, body.radius_mm / 50)):
        ragged = canvas.sample_noise(body.radius_mm * rng.uniform(0.08, 0.3)) + rng.uniform(-0.5, 1)
        dense += np.maximum(ragged, 0) * (body.radius_mm * rng.uniform(0.02, 0.13))
    return dense


def add_density(
    canvas: Canvas,
    body: Ellipsoid,
    shape: Floats,
    hu: Floats,
    lung_hu: float,
    in_lung: Floats,
    bone: Floats,
) -> None:
    """Add the lesion to `hu`: solid, part-solid or ground glass, possibly with air or calcification."""
    rng, radius_mm = canvas.rng, body.radius_mm
    density = rng.uniform(0, 65) + canvas.sample_noise(rng.log_uniform(1, 5)) * rng.uniform(2, 18)
    if radius_mm < 24 and rng.bernoulli(0.3):
        glass = lung_hu + rng.uniform(170, 650)
        glass_hu = glass + canvas.sample_noise(rng.log_uniform(0.7, 2.5)) * rng.uniform(30, 130)
        core = shape + radius_mm * (rng.uniform(0.1, 0.9) + 0.2 * canvas.sample_noise(0.3 * radius_mm))
        thin = (1 - canvas.compute_coverage(core, radius_mm * rng.uniform(0.1, 0.6))) * in_lung
        blend(density, thin, np.maximum(glass_hu, hu))
    if rng.bernoulli(0.3):  # a faint halo, which observers exclude
        hu += canvas.compute_coverage(shape - 1.5, rng.uniform(2, 8)) * (hu < -500) * rng.uniform(50, 250)
    if rng.bernoulli(0.2):
        holes = apply_ramp((canvas.sample_noise(radius_mm * rng.uniform(0.07, 0.3)) - rng.uniform(1, 2)) * 3)
        blend(
            density,
            holes * canvas.compute_coverage(shape + 1.5) * in_lung,
            rng.choice(-850, -850, -700, -700, -500, -300, 500),
        )
    elif radius_mm < 8 and rng.bernoulli(0.04):
        density += rng.uniform(100, 700)
    blend(hu, canvas.compute_coverage(shape, rng.log_uniform(0.3, 2.5)) * (1 - bone), density)
