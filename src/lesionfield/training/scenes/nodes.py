"""Clusters of lymph nodes on PET, side by side with the lobed masses that they resemble.

Nodes touch but keep a waist and a dip in uptake between them, so a click means one node. Lobes are fused
and filled in, so a click means the mass. Either can be asked for the other way round.
"""

from collections.abc import Sequence

import numpy as np

from lesionfield.model import Volume
from lesionfield.segmentation.auto.inputs import Floats, Images
from lesionfield.training.scenes.anatomy import Host
from lesionfield.training.scenes.canvas import Canvas, blend, unite_smoothly
from lesionfield.training.scenes.lesion import ORIGIN, Ellipsoid, make_heterogeneity, make_lobulated_shape
from lesionfield.training.scenes.planted_trunk import sample_trunk
from lesionfield.training.scenes.sampling import RandomSampler, Vector
from lesionfield.training.scenes.scanner import (
    rasterise_exactly,
    sample_ct_scanner,
    simulate_ct,
    simulate_pet,
)


def sample_node(rng: RandomSampler) -> Ellipsoid:
    """Return one node or lobe."""
    return Ellipsoid.sample(rng, rng.log_uniform(8, 40), rng.uniform(0.05, 0.25))


def sample_cluster(rng: RandomSampler) -> Ellipsoid:
    """Return a cluster or a lobed mass."""
    return Ellipsoid.sample(rng, rng.log_uniform(28, 110), rng.uniform(0.1, 0.3))


def render_one(
    canvas: Canvas, body: Ellipsoid, has_lesion: bool, is_fused: bool, hosts: Sequence[Host]
) -> tuple[Images, Volume]:
    """Return a node among others, or a lobe of a mass, with the mask of that one."""
    rng = canvas.rng
    shapes, spheres = [make_lobulated_shape(canvas, body, rng.uniform(0.05, 0.6))], [(ORIGIN, body.radius_mm)]
    for _ in range(rng.integer(2, 8)):
        radius_mm = (
            rng.log_uniform(4.5, 21) if rng.bernoulli(0.75) else body.radius_mm * rng.log_uniform(0.6, 1.5)
        )
        anchor = rng.integer(0, len(spheres) - 1) if rng.bernoulli(0.55) else 0
        direction, (anchor_mm, reach_mm) = rng.direction(1.4), spheres[anchor]
        reach_mm = reach_mm if anchor else float(np.linalg.norm(body.get_surface_point_mm(direction)))
        gap_mm = (
            min(radius_mm, reach_mm) * rng.uniform(-0.9, -0.2)
            if is_fused
            else rng.choice(-1.5, -0.5, 0, 1, 2, 4, 8) + rng.uniform(-1, 1.5)
        )
        centre_mm = anchor_mm + direction * (reach_mm + radius_mm + gap_mm)
        if all(
            np.linalg.norm(centre_mm - at_mm) > (0.55 if is_fused else 0.85) * (radius_mm + r)
            for at_mm, r in spheres
        ):
            spheres.append((centre_mm, radius_mm))
            shapes.append(canvas.sample_ellipsoid(centre_mm, radius_mm, 0.15))
    canvas.neighbours_mm += [centre_mm for centre_mm, _ in spheres[1:]]
    if not has_lesion:
        return _simulate_images(
            canvas, hosts, body, [shape + 1e3 for shape in shapes[:1]] + shapes[1:], is_fused
        ), rasterise_exactly(canvas, shapes[0])
    node_shape = np.maximum(
        shapes[0] - rng.uniform(0, 0.3),
        (shapes[0] - np.minimum.reduce([canvas.make_constant(1e3), *shapes[1:]])) / 2,
    )
    return _simulate_images(canvas, hosts, body, shapes, is_fused), rasterise_exactly(canvas, node_shape)


def render_all(
    canvas: Canvas, body: Ellipsoid, has_lesion: bool, is_fused: bool, hosts: Sequence[Host]
) -> tuple[Images, Volume]:
    """Return touching nodes or fused lobes that fill `body`, with the mask of all."""
    rng = canvas.rng
    spheres: list[tuple[Vector, float]] = []
    typical = rng.uniform(0.45, 0.7) if is_fused else rng.uniform(0.3, 0.6)
    for _ in range(60):
        fraction = min(typical * rng.log_uniform(0.65, 1.3), 0.8)
        radius_mm = fraction * body.radius_mm
        centre_mm: Vector = (
            body.get_surface_point_mm(rng.direction()) * (1 - fraction) * rng.uniform(0.4, 1.25)
        )
        distances = [np.linalg.norm(centre_mm - at_mm) / (radius_mm + r) for at_mm, r in spheres]
        low, high = (0.45, 0.75) if is_fused else (0.8, 1.1)
        if len(spheres) < 7 and (not spheres or low < min(distances) < high):
            spheres.append((centre_mm, radius_mm))
    shapes = [canvas.sample_ellipsoid(centre_mm, radius_mm, 0.15) for centre_mm, radius_mm in spheres]
    cluster = _unite_all(shapes, 0.3 * body.radius_mm if is_fused else 5)
    images = _simulate_images(
        canvas,
        hosts,
        body,
        shapes if has_lesion else [cluster + 1e3],
        is_fused,
        cluster if is_fused and has_lesion else None,
    )
    return images, rasterise_exactly(canvas, cluster - 0.5)


def _unite_all(shapes: list[Floats], fillet_mm: float) -> Floats:
    cluster = shapes[0]
    for shape in shapes[1:]:
        cluster = unite_smoothly(cluster, shape, fillet_mm)
    return cluster


def _simulate_images(
    canvas: Canvas,
    hosts: Sequence[Host],
    body: Ellipsoid,
    shapes: list[Floats],
    is_fused: bool,
    cluster: Floats | None = None,
) -> Images:
    """Return a PET with a different uptake in each of `shapes`, sometimes with a CT."""
    rng, level = canvas.rng, canvas.rng.log_uniform(3, 18)
    anatomy = sample_trunk(canvas, hosts, body, 0.3)
    uptake, nearest, activity = (
        anatomy.sample_uptake(canvas),
        canvas.make_constant(1e3),
        canvas.make_constant(0),
    )
    spread = rng.uniform(0.1, 0.35 if is_fused else 0.55)
    for shape in shapes:
        activity[shape < nearest] = max(level * np.exp(rng.generator.normal(0, spread)), 2.8)
        np.minimum(nearest, shape, out=nearest)
    if cluster is None:
        cluster = _unite_all(shapes, 0.5 * body.radius_mm) if is_fused else nearest
    correlation_mm = min(body.radius_mm, 20)
    activity *= make_heterogeneity(canvas, correlation_mm, rng.uniform(0.03, 0.3))
    if rng.bernoulli(0.6):  # each is hottest in its middle
        activity *= 0.7 + 0.45 * np.clip(nearest / (-0.4 * correlation_mm), 0, 1)
    if rng.bernoulli(0.4):  # reactive tissue between them
        uptake += canvas.compute_coverage(cluster - 3, 12) * level * rng.uniform(0.02, 0.15)
    blend(uptake, canvas.compute_coverage(cluster), activity)
    if rng.bernoulli(0.62):
        return Images(pet=simulate_pet(canvas, uptake, 0, modern=rng.bernoulli(0.4)))
    blend(
        anatomy.hu,
        canvas.compute_coverage(cluster) * (anatomy.hu < 230),
        anatomy.sample_tissue(canvas, rng.uniform(25, 65)),
    )
    pet = simulate_pet(canvas, uptake, rng.log_uniform(0.4, 2), modern=rng.bernoulli(0.3))
    return Images(pet=pet, ct=simulate_ct(sample_ct_scanner(canvas, True), anatomy.hu, 30))
