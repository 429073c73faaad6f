"""Real and synthetic lung tumours in real chests: free, on the wall or diaphragm, or at the hilum."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from lesionfield.imageops.components import keep_largest_component, select_components_near
from lesionfield.imageops.filters import blur
from lesionfield.model import Volume
from lesionfield.segmentation.auto.inputs import Floats, Images
from lesionfield.training.scenes.anatomy import Anatomy, Host, resample_host, sample_site_mm
from lesionfield.training.scenes.canvas import Canvas, apply_ramp, blend, unite_smoothly
from lesionfield.training.scenes.chest import add_density, render_spicules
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


@dataclass(frozen=True)
class HostedBody(Ellipsoid):
    """A tumour at the site of a real one, in a crop `host` that is magnified by `zoom`."""

    host: Host
    zoom: float


def sample_body(rng: RandomSampler, with_pet: bool) -> Ellipsoid:
    """Return a mass of a size that radiotherapy treats, or a nodule."""
    if not rng.bernoulli(0.5 if with_pet else 0.85):
        return Ellipsoid.sample(rng, rng.log_uniform(9, 35), rng.uniform(0.06, 0.3))
    diameter_mm = rng.log_uniform(19, 115) if rng.bernoulli(0.75) else rng.uniform(50, 110)
    return Ellipsoid.sample(rng, diameter_mm, rng.uniform(0.08, 0.33))


def sample_real_body(rng: RandomSampler, crops: Sequence[Host], with_growth: bool) -> HostedBody:
    """Return the extent of a real tumour or, `with_growth`, of a larger synthetic one that contains it."""
    hosts = [rng.element(crops) for _ in range(1 if with_growth else rng.integer(1, 2))]
    host = max(hosts, key=lambda host: np.ptp(np.asarray(host.tumour_corners_mm), axis=0).sum())
    zoom = rng.log_uniform(0.9, 1.4) if with_growth else rng.log_uniform(0.6, 1.9)
    radii_mm = zoom * (np.ptp(np.asarray(host.tumour_corners_mm), axis=0) + 2) / 2
    if not with_growth:
        return HostedBody(radii_mm, np.eye(3), host, zoom)
    diameter_mm = np.clip(rng.uniform(22, 85), 1.8 * radii_mm.mean(), 3 * radii_mm.mean() + 35)
    body = Ellipsoid.sample(rng, diameter_mm, rng.uniform(0.08, 0.3))
    return HostedBody(body.radii_mm, body.rotation, host, zoom)


def render_real(canvas: Canvas, body: Ellipsoid, has_lesion: bool, with_pet: bool) -> tuple[Images, Volume]:
    """Return a real lung cancer in its own CT, optionally with a simulated PET, and its mask."""
    rng, anatomy = canvas.rng, _resample_crop(canvas, body)
    assert anatomy.tumour is not None
    shape, hu, pet = anatomy.tumour, anatomy.hu, None
    large = float(np.clip((body.radius_mm - 9) / 12, 0, 1))
    if with_pet:
        uptake, level = anatomy.sample_uptake(canvas), rng.log_uniform(2.5, 16)
        add_hot_neighbours(canvas, body, uptake, level, 0.25)
        pet = _simulate_pet(canvas, body, shape, uptake, level, np.clip((hu + 900) / 700, 0.1, 1), [])
    shape = _select_central(canvas, shape)
    reference = _delineate_gtv(
        canvas, body, shape + 0.2, apply_ramp((-hu - 300) / 300), 0.7 * large, with_pet
    )
    scanner = sample_ct_scanner(canvas, with_pet or rng.bernoulli(0.6))
    return Images(pet=pet, ct=simulate_ct(scanner, hu, 18)), scanner.rasterise(
        reference, rng.uniform(0.45, 0.52)
    )


def _resample_crop(canvas: Canvas, body: Ellipsoid) -> Anatomy:
    assert isinstance(body, HostedBody)
    return resample_host(
        canvas, body.host, np.mean(np.asarray(body.host.tumour_corners_mm), axis=0), body, 0, body.zoom
    )


def _select_central(canvas: Canvas, shape: Floats) -> Floats:
    """Return the component of `shape` nearest to the origin, without its mirror images."""
    near = shape < canvas.voxel_mm
    if not near.any():
        return shape
    central = select_components_near(near, rasterise_exactly(canvas, shape).grid, [np.zeros(3)])
    return np.where(near & ~central, np.float32(4 * canvas.voxel_mm), shape)


def render(
    canvas: Canvas,
    body: Ellipsoid,
    has_lesion: bool,
    with_pet: bool,
    chests: Sequence[Host],
    with_collapse: bool = False,
) -> tuple[Images, Volume]:
    """Return a real chest with a synthetic tumour, and its gross tumour volume.

    `with_collapse` includes the collapsed lung behind the tumour in the mask.
    """
    rng, radius_mm = canvas.rng, body.radius_mm
    if isinstance(body, HostedBody):
        anatomy = _resample_crop(canvas, body)
    else:
        chest, central = rng.element(chests), rng.bernoulli(0.5)
        depth_mm = radius_mm * rng.uniform(0.1, 1.0 if central else 1.4)
        root_mm = chest.hilum_mm + rng.generator.normal(0, rng.choice(8, 30), 3) + (0, 0, rng.choice(-35, 35))
        at_mm = sample_site_mm(rng, chest.lung_sites_mm, depth_mm, root_mm if central else None)
        anatomy = resample_host(canvas, chest, at_mm, body, rng.choice(0, 0, 0.1, 0.25) * has_lesion)
    hu, in_lung = anatomy.hu, canvas.compute_coverage(-anatomy.lung_depth_mm - 1)
    # Include the partial-volume voxels at the pleura, which would otherwise remain as a dark seam.
    in_lung = np.maximum(
        in_lung,
        (anatomy.lung_depth_mm > -3 - canvas.voxel_mm)
        * apply_ramp((rng.choice(-300, -130, -20, -20) - hu) / 40),
    )
    uptake, level = (
        anatomy.sample_uptake(canvas) if with_pet else canvas.make_constant(0),
        rng.log_uniform(2.5, 16),
    )
    large = float(np.clip((radius_mm - 7) / 12, 0, 1))

    lobes = _sample_lobes(canvas, body) if rng.bernoulli(0.2 * large) else []
    unconfined = make_lobulated_shape(canvas, body, rng.uniform(0.4, 1.5))
    if lobes:
        unconfined = reduce(partial(unite_smoothly, fillet_mm=radius_mm * rng.uniform(0.08, 0.35)), lobes)
    unconfined = _add_tails(canvas, body, unconfined)
    invades_wall = rng.bernoulli(0.16 * large)
    shape = unconfined if invades_wall else _confine_to_lung(canvas, body, anatomy, unconfined, with_pet)
    if anatomy.tumour is not None:
        shape = unite_smoothly(shape, _select_central(canvas, anatomy.tumour), 0.2 * radius_mm)
    airways = apply_ramp((-hu - 550) / 250) * canvas.compute_coverage(anatomy.lung_depth_mm + 3.5)
    preserved = np.maximum(
        airways, apply_ramp((hu - 110) / 60) * (1 - in_lung)
    )  # bone and enhanced blood too
    bone = preserved - airways
    if invades_wall and has_lesion:  # it replaces the fat, and encases or destroys the ribs
        erosion = apply_ramp(canvas.sample_noise(8) + rng.uniform(-1.5, 1.5)) * (1 - anatomy.inner)
        preserved = airways + bone * (1 - erosion * canvas.compute_coverage(shape + 3))
    if rng.bernoulli(0.12 * large):
        _add_effusion(canvas, body, anatomy, in_lung)
    if rng.bernoulli(0.6 * large) and has_lesion:
        _thicken_vessels(canvas, body, hu, shape, in_lung)
    lobe = canvas.make_constant(1e3)
    if with_collapse or rng.bernoulli(0.1 + 0.4 * large):
        lobe = _add_collapse(canvas, body, anatomy, in_lung, uptake, with_collapse)
    others = add_hot_neighbours(canvas, body, uptake, level, 0.3 if with_pet else 0.06)
    if with_pet or canvas.neighbours_mm:
        blend(hu, others * (hu < 100) * rng.choice(0, 1, not with_pet), anatomy.sample_tissue(canvas, 35))

    rays = render_spicules(canvas, body) * in_lung
    if has_lesion:
        blend(hu, rays, rng.uniform(-200, 30))
        seam = (
            canvas.compute_coverage(shape - 3 - canvas.voxel_mm)
            * canvas.compute_coverage(anatomy.lung_depth_mm - 1)
            * in_lung
        )
        seam *= canvas.compute_coverage(unconfined - 1)
        _add_tumour(canvas, body, anatomy, shape, in_lung, preserved, large)
        blend(hu, seam * (hu < 20) * rng.choice(0, 1, 1), anatomy.sample_tissue(canvas, 25))
    solid = canvas.make_constant(has_lesion)
    if has_lesion and rng.bernoulli(0.13 * float(np.clip((radius_mm - 7) / 6, 0, 1))):
        solid -= _add_cavity(canvas, body, anatomy, shape)
    pet = _simulate_pet(canvas, body, shape, uptake, level, solid, lobes) if with_pet else None
    scanner = sample_ct_scanner(canvas, with_pet or large > 0.5)
    if with_collapse:
        shape = np.minimum(shape, np.maximum(lobe, -anatomy.lung_depth_mm))
    elif not with_pet and rng.bernoulli(0.6):  # without a PET, dense lung that touches it is often included
        dense = (0.55 - blur((hu > -250) * in_lung, np.full(3, 2.5 / canvas.voxel_mm))) * 6
        shape = np.minimum(shape, np.maximum.reduce([lobe, dense, shape - radius_mm * rng.uniform(0.1, 0.6)]))
    reference = _delineate_gtv(canvas, body, shape, in_lung, large, with_pet)
    reference = np.maximum(
        reference, rays * canvas.compute_coverage(shape - rng.uniform(0.5, 4)) * (1 - large)
    )
    encased = canvas.compute_coverage(shape + 2) * (1 - anatomy.inner) * invades_wall
    reference *= 1 - np.maximum(airways, preserved * (hu > (260 if with_pet else 0)) * (1 - encased))
    return Images(pet=pet, ct=simulate_ct(scanner, hu, 25)), scanner.rasterise(
        reference, rng.uniform(0.42, 0.52)
    )


def _sample_lobes(canvas: Canvas, body: Ellipsoid) -> list[Floats]:
    """Return two to five overlapping lobes that fill the body."""
    rng, radius_mm = canvas.rng, body.radius_mm
    ripples = canvas.sample_noise(radius_mm * rng.uniform(0.15, 0.35)) * (radius_mm * rng.uniform(0.02, 0.08))
    long_axis = body.rotation[:, body.radii_mm.argmax()]
    directions = [long_axis, -long_axis, *(rng.direction() for _ in range(rng.integer(0, 3)))]
    lobes = []
    for direction in directions:
        reach_mm, fraction = body.get_surface_point_mm(direction), rng.uniform(0.48, 0.72)
        lobes.append(
            canvas.sample_ellipsoid(
                reach_mm * (1 - fraction), fraction * float(np.linalg.norm(reach_mm)), 0.15
            )
        )
    return [lobe + ripples for lobe in lobes]


def _add_cavity(canvas: Canvas, body: Ellipsoid, anatomy: Anatomy, shape: Floats) -> Floats:
    """Paint an air-filled cavity with an irregular wall, and sometimes a fluid level. Return its coverage."""
    rng, radius_mm = canvas.rng, body.radius_mm
    wall_mm = max(radius_mm * rng.uniform(0.12, 0.5), 2.5)
    thickness = canvas.sample_noise(radius_mm * rng.uniform(0.15, 0.4)) * rng.uniform(0.2, 0.6)
    thickness += canvas.project_mm(rng.direction() * rng.uniform(0, 1.1) / radius_mm)
    cavity = shape + np.maximum(wall_mm * (1 + thickness), rng.uniform(1, 3))
    if rng.bernoulli(0.3):
        cavity = np.maximum(cavity, canvas.project_mm(anatomy.backward) - radius_mm * rng.uniform(-0.5, 0.5))
    coverage = canvas.compute_coverage(cavity)
    if rng.bernoulli(0.4):  # septa and debris
        coverage *= apply_ramp((canvas.sample_noise(rng.uniform(1.5, 5)) + rng.uniform(0.3, 1.5)) * 2)
    blend(anatomy.hu, coverage, rng.uniform(-1000, -850))
    return coverage


def _simulate_pet(
    canvas: Canvas,
    body: Ellipsoid,
    shape: Floats,
    uptake: Floats,
    level: float,
    solid: Floats,
    lobes: list[Floats],
) -> Volume:
    """Add the tumour to `uptake`, in proportion to `solid` and differently in each lobe, and image it."""
    rng = canvas.rng
    activity = level * make_heterogeneity(canvas, body.radius_mm, rng.uniform(0.03, 0.35))
    for lobe in lobes:
        activity *= 1 + canvas.compute_coverage(lobe + 0.12 * body.radius_mm, 6) * rng.uniform(-0.2, 0.8)
    if body.radius_mm > 9 and rng.bernoulli(0.35):
        blend(
            activity,
            make_necrotic_core(canvas, body, shape, rng.uniform(0.05, 0.6)),
            level * rng.uniform(0.05, 0.5),
        )
    blend(uptake, canvas.compute_coverage(shape) * solid, activity)
    return simulate_pet(canvas, uptake, rng.uniform(0.5, 2.5), rng.uniform(0, 9), rng.bernoulli(0.15))


def _delineate_gtv(
    canvas: Canvas, body: Ellipsoid, shape: Floats, in_lung: Floats, large: float, with_pet: bool
) -> Floats:
    """Return an oncologist's mask, which bridges concavities and extends into the lung and across slices."""
    rng, generosity = canvas.rng, large * (0.35 if with_pet else 1)
    shape = extend_across_slices(canvas, shape, rng.uniform(0, 1.8) * max(generosity, 0.2 * with_pet))
    if not with_pet:  # the observer error is largest where there is no contrast
        deviation = add_observer_error(canvas, body, shape, large * rng.uniform(0, 0.6)) - shape
        shape = shape + deviation * (0.7 - 0.35 * in_lung)
    reference = canvas.compute_coverage(shape - in_lung * (0.2 + generosity * rng.uniform(-0.2, 1.5)))
    bay_voxels = generosity * body.radius_mm * rng.uniform(0.02, 0.22) / canvas.voxel_mm
    reference = np.maximum(reference, apply_ramp((blur(reference, (0, bay_voxels, bay_voxels)) - 0.52) * 8))
    return blur(reference, np.array([0.4, 1, 1]) * generosity * rng.uniform(0.8, 2.2) / canvas.voxel_mm)


def _add_tails(canvas: Canvas, body: Ellipsoid, shape: Floats) -> Floats:
    """Sometimes add deep concavities, and extensions along a bronchus or to the pleura."""
    rng, radius_mm = canvas.rng, body.radius_mm
    if radius_mm > 8 and rng.bernoulli(0.25):
        bays = np.maximum(canvas.sample_noise(radius_mm * rng.uniform(0.25, 0.45)) - 0.1, -0.2)
        shape = shape + bays * (radius_mm * rng.uniform(0.15, 0.45))
    for _ in range(rng.integer(1, 3) if radius_mm > 10 and rng.bernoulli(0.4) else 0):
        rotation = rng.rotation()
        radii_mm = radius_mm * np.array([rng.uniform(0.5, 0.9), *rng.generator.uniform(0.15, 0.45, 2)])
        root_mm = body.get_surface_point_mm(rotation[:, 0] + 0.6 * rng.direction()) * rng.uniform(0.7, 1)
        tail = canvas.make_ellipsoid(root_mm, radii_mm, rotation) + canvas.sample_noise(0.2 * radius_mm) * (
            0.06 * radius_mm
        )
        shape = unite_smoothly(shape, tail, 0.15 * radius_mm)
    return shape


def _confine_to_lung(
    canvas: Canvas, body: Ellipsoid, anatomy: Anatomy, shape: Floats, with_pet: bool
) -> Floats:
    """Stop the shape at the pleura and spread it there. It may invade the mediastinum or the wall."""
    rng, radius_mm, depth_mm = canvas.rng, body.radius_mm, anatomy.lung_depth_mm
    if with_pet and rng.bernoulli(0.75):
        return shape
    spread = unite_smoothly(shape, depth_mm, radius_mm * rng.log_uniform(0.03, 0.7))
    invasion_mm = anatomy.inner * radius_mm * rng.choice(0, 0, 0, 0.1, 0.2, 0.4) + rng.choice(0, 0.5, 1, 3)
    beyond = -depth_mm - invasion_mm * (1 + 0.4 * canvas.sample_noise(0.5 * radius_mm))
    if rng.bernoulli(0.85):  # it grows into fat and round small vessels, but stops at large ones
        organs = blur((anatomy.hu > 5) & (depth_mm < 0), np.full(3, 3.5 / canvas.voxel_mm))
        beyond = np.maximum(beyond, np.where(organs > 0.2, (organs - 0.5) * 9, beyond))
    shape = np.maximum(np.maximum(spread, shape - 0.2 * radius_mm), beyond)
    reached = shape < canvas.voxel_mm
    shape[reached & ~keep_largest_component(reached)] = (
        0.5 * radius_mm
    )  # remove the components in the other lung
    return shape


def _add_tumour(
    canvas: Canvas,
    body: Ellipsoid,
    anatomy: Anatomy,
    shape: Floats,
    in_lung: Floats,
    preserved: Floats,
    large: float,
) -> None:
    """Add the tumour to the CT, with an irregular margin and possibly bronchi or a necrotic core."""
    rng, radius_mm, hu = canvas.rng, body.radius_mm, anatomy.hu
    if not rng.bernoulli(large + 0.3):
        add_density(canvas, body, shape, hu, -800.0, in_lung, preserved)
        return
    dense = shape
    if rng.bernoulli(0.7):
        ragged = canvas.sample_noise(rng.log_uniform(1.2, 2 + 0.15 * radius_mm), 1.5) + rng.uniform(-0.7, 0.2)
        ragged *= np.maximum(canvas.sample_noise(0.7 * radius_mm) + 0.7, 0)
        dense = shape + np.maximum(ragged, -0.5) * in_lung * (radius_mm * rng.uniform(0.02, 0.16))
    mean_hu, adjacent_hu = rng.uniform(18, 62), hu[(shape < 8) & (in_lung < 0.1) & (hu > 10) & (hu < 110)]
    if adjacent_hu.size and rng.bernoulli(0.55):  # it is often isodense with adjacent vessels
        mean_hu = min(float(np.median(adjacent_hu)), 70) + rng.uniform(-7, 5)
    density = anatomy.sample_tissue(canvas, mean_hu) + canvas.sample_noise(0.4 * radius_mm) * (
        large * rng.log_uniform(1, 12)
    )
    if rng.bernoulli(0.4 * large):
        blend(
            density,
            make_necrotic_core(canvas, body, shape, rng.uniform(0.2, 0.9)),
            density - rng.uniform(8, 35),
        )
    if rng.bernoulli(0.35):
        correlation_mm = rng.log_uniform(1.5, 0.3 * radius_mm + 1.5)
        holes = apply_ramp((canvas.sample_noise(correlation_mm, 1.5) - rng.uniform(1.2, 2.3)) * 4)
        blend(density, holes * in_lung, rng.choice(-900, -800, -600, -400, 250))
    if rng.bernoulli(0.3):  # a halo of ground glass
        hu += (
            canvas.compute_coverage(shape - 2, rng.uniform(3, 12))
            * in_lung
            * (hu < -500)
            * rng.uniform(50, 300)
        )
    # Against an organ of the same density, it leaves the organ's own texture.
    retained = np.maximum(preserved, (1 - in_lung) * (np.abs(hu - 60) < 50) * rng.choice(0, 0.5, 1))
    if anatomy.tumour is not None:  # so does the real tumour
        retained = np.maximum(retained, canvas.compute_coverage(anatomy.tumour) * (hu > -30))
    blend(hu, canvas.compute_coverage(dense, rng.log_uniform(0.5, 4)) * (1 - retained), density)


def _thicken_vessels(canvas: Canvas, body: Ellipsoid, hu: Floats, shape: Floats, in_lung: Floats) -> None:
    """Raise the density of the lung's vessels and septa towards the tumour."""
    rng = canvas.rng
    near = np.exp(-np.maximum(shape, 0) / (body.radius_mm * rng.uniform(0.15, 0.7)))
    near *= np.maximum(canvas.sample_noise(0.7 * body.radius_mm) + 0.8, 0) * in_lung
    lung_hu = float(
        np.percentile(hu[::3, ::3, ::3], 30, weights=in_lung[::3, ::3, ::3] + 1e-6, method="inverted_cdf")
    )
    np.maximum(hu, np.minimum(hu + near * (hu - lung_hu) * rng.uniform(0.5, 3), 30), out=hu)


def _add_collapse(
    canvas: Canvas, body: Ellipsoid, anatomy: Anatomy, in_lung: Floats, uptake: Floats, solid: bool
) -> Floats:
    """Add inflamed or collapsed lung behind the tumour, from patchy to solid. Return its shape."""
    rng, radius_mm = canvas.rng, body.radius_mm
    direction = anatomy.outward + 0.5 * anatomy.backward + 0.7 * rng.direction()
    direction /= np.linalg.norm(direction)
    reach_mm = radius_mm * rng.uniform(0.5, 0.8 if solid else 1.3)
    centre_mm = body.get_surface_point_mm(direction) + direction * reach_mm * rng.uniform(0, 0.7)
    lobe = canvas.sample_ellipsoid(centre_mm, reach_mm, 0.3) + canvas.sample_noise(0.3 * reach_mm) * (
        0.15 * reach_mm
    )
    if rng.bernoulli(0.5):  # a fissure bounds it
        normal = np.cross(direction, rng.direction())
        lobe = np.maximum(
            lobe, canvas.project_mm(normal / np.linalg.norm(normal)) - reach_mm * rng.uniform(0, 0.6)
        )
    fill = 1.5 if solid else rng.choice(-0.5, -0.2, 0, 0.2, 0.4, 0.7, 1, 1.5)
    patches = apply_ramp(
        (canvas.sample_noise(rng.log_uniform(1.2, 6), 1.5) + fill + 0.6 * canvas.sample_noise(0.5 * reach_mm))
        * rng.uniform(0.6, 2)
    )
    coverage = canvas.compute_coverage(lobe, rng.uniform(1, 10)) * in_lung * (0.15 + 0.85 * patches)
    blend(anatomy.hu, coverage, anatomy.sample_tissue(canvas, rng.uniform(-60, 70)))
    blend(uptake, coverage, rng.uniform(0.8, 2.2))
    return lobe


def _add_effusion(canvas: Canvas, body: Ellipsoid, anatomy: Anatomy, in_lung: Floats) -> None:
    """Add a pleural effusion."""
    rng = canvas.rng
    sunk_mm = canvas.project_mm(anatomy.backward) - body.radius_mm * rng.uniform(-0.5, 1.2)
    fluid = canvas.compute_coverage(anatomy.lung_depth_mm - np.minimum(0.4 * sunk_mm, rng.uniform(5, 30)))
    blend(anatomy.hu, fluid * in_lung * (sunk_mm > 0), anatomy.sample_tissue(canvas, rng.uniform(0, 18)))
