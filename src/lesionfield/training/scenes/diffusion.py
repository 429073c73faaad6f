"""Lesions on diffusion MRI at two b-values, in a liver-like or brain-like organ."""

import numpy as np

from lesionfield.model import Volume
from lesionfield.segmentation.auto.inputs import Floats, Images
from lesionfield.training.scenes.canvas import Canvas, apply_ramp, blend
from lesionfield.training.scenes.lesion import (
    Ellipsoid,
    extend_across_slices,
    make_heterogeneity,
    make_lobulated_shape,
    make_necrotic_core,
    place_neighbour,
)
from lesionfield.training.scenes.sampling import RandomSampler
from lesionfield.training.scenes.scanner import Scanner, simulate_dwi
from lesionfield.training.scenes.tubes import rasterise_tubes, scatter_vessels


def sample_body(rng: RandomSampler) -> Ellipsoid:
    """Return a lesion of mostly 1 to 5 cm, or a punctate or linear one of a few voxels."""
    if rng.bernoulli(0.22):
        return Ellipsoid.sample(rng, rng.log_uniform(3.5, 12), rng.uniform(0.1, 0.45))
    diameter_mm = rng.log_uniform(9, 50) if rng.bernoulli(0.85) else rng.log_uniform(6, 120)
    return Ellipsoid.sample(rng, diameter_mm, rng.uniform(0.05, 0.27))


def render(
    canvas: Canvas, body: Ellipsoid, has_lesion: bool, is_organ: bool = False, as_adc: bool = False
) -> tuple[Images, Volume]:
    """Return the two b-images, each scaled so that the organ is 1, and the mask at the high b-value.

    With `is_organ`, the body is the healthy organ itself. `as_adc` returns their ADC map instead.
    """
    rng, is_brain = canvas.rng, canvas.rng.bernoulli(0.4 if body.radius_mm < 5 else 0.08)
    shape = make_lobulated_shape(canvas, body, rng.uniform(0.6, 1.5) if is_brain else rng.uniform(0.05, 0.9))
    if not is_brain and rng.bernoulli(0.5):  # blunter ends than an ellipsoid's
        shape = (
            extend_across_slices(canvas, shape, rng.uniform(0, 0.15) * body.radius_mm) + 0.04 * body.radius_mm
        )
    high, low, organ = _render_organ(
        canvas, body, is_brain, shape if is_organ else canvas.make_constant(-1e3)
    )
    if rng.bernoulli(0.75):
        shape = np.maximum(shape, organ)
    contrast = 1 + rng.log_uniform(0.3, 1.8 if is_brain else 3.2) * max(1.0, 4 / body.radius_mm)
    for _ in range(rng.integer(1, 3) if rng.bernoulli(0.55) else 0):
        radius_mm = (
            rng.log_uniform(2, 14) if rng.bernoulli(0.8 if is_brain else 0.5) else rng.log_uniform(12, 45)
        )
        coverage = canvas.compute_coverage(place_neighbour(canvas, body, radius_mm))
        brightness = contrast * rng.log_uniform(0.7, 1.3) if rng.bernoulli(0.5) else rng.log_uniform(1.5, 5)
        blend(high, coverage, brightness)
        blend(low, coverage, brightness * rng.log_uniform(0.7, 1.6))
    if has_lesion:
        _add_lesion(canvas, body, shape, high, low, contrast, is_brain, as_adc)
    coil = np.exp(canvas.sample_noise(rng.uniform(40, 90)) * rng.uniform(0, 0.25))
    slice_mm = rng.choice(2, 2, 2, 3, 4, 5, 6) if is_brain else rng.choice(3, 4, 5, 5, 5, 6, 6, 7, 8)
    scanner = Scanner.sample(canvas, slice_mm, 2.0 if slice_mm == 2 else rng.uniform(0.9, 2.2))
    sigma = min(
        rng.log_uniform(0.015, 0.15) if is_brain else rng.log_uniform(0.05, 0.6), 0.7 * (contrast - 1)
    )
    if as_adc:
        adc = _compute_adc_map(scanner, high, low, min(sigma, rng.uniform(0.04, 0.25)))
        return Images(adc=adc), scanner.rasterise(canvas.compute_coverage(shape), rng.uniform(0.42, 0.5))
    dwi = simulate_dwi(scanner, high * coil, sigma, np.zeros(3))
    low_b = None
    if rng.bernoulli(0.4 if is_brain else 0.85):
        shift_mm = rng.generator.normal(0, rng.uniform(0.3, 2.6), 3) * (1.3, 1, 0.8)
        weighting = rng.choice(0, 0, rng.uniform(0.3, 0.8))  # 0 is the lowest b-value, 1 the highest
        blend(low, canvas.make_constant(weighting), high)
        noise_ratio = rng.uniform(0.25, 0.75) ** (1 - weighting)
        low_b = simulate_dwi(scanner, low * coil, sigma * noise_ratio, shift_mm)
    if is_brain and rng.bernoulli(0.4):  # the skull was stripped
        dwi.array[scanner.acquire(organ).array > 2] = 0
    # Observers include the halo of a bright infarct, but only the bright voxels of a punctate one.
    margin_mm = rng.uniform(1.1, 1.8) * float(np.clip(np.sort(body.radii_mm)[:2].mean() - 3, 0, 1))
    margin_mm *= float(np.clip(contrast - 1, 0.9, 1.3))
    reference = canvas.compute_coverage(shape - is_brain * margin_mm)
    return Images(dwi=dwi, low_b=low_b), scanner.rasterise(reference, rng.uniform(0.44, 0.5))


def _compute_adc_map(scanner: Scanner, high: Floats, low: Floats, sigma: float) -> Volume:
    """Return the ADC map in mm²/s, with 0 where the signal is under a threshold, as a scanner writes it."""
    rng = scanner.canvas.rng
    dwi = simulate_dwi(scanner, high, sigma, np.zeros(3))
    low_b = simulate_dwi(scanner, low, sigma / 2, rng.generator.normal(0, 0.5, 3)).array
    adc = rng.uniform(0.8e-3, 1.6e-3) + np.log((low_b + 1e-3) / (dwi.array + 1e-3)) / rng.uniform(700, 1100)
    return Volume(dwi.grid, np.maximum(adc, 0) * (low_b > rng.uniform(0, 0.4)))


def _render_organ(
    canvas: Canvas, body: Ellipsoid, is_brain: bool, organ: Floats
) -> tuple[Floats, Floats, Floats]:
    """Return the background at the high and the low b-value, and `organ` after further clipping."""
    rng = canvas.rng
    texture = np.exp(canvas.sample_noise(rng.log_uniform(2, 12)) * rng.uniform(0.02, 0.13))
    high, low = texture.copy(), texture.copy()
    if is_brain:
        correlation_mm = rng.uniform(4, 9)
        folds_mm = np.abs(canvas.sample_noise(correlation_mm)) * (1.4 * correlation_mm)
        blend(high, canvas.compute_coverage(folds_mm - 4), rng.uniform(1.05, 1.35))
        fluid = canvas.compute_coverage(folds_mm - rng.uniform(0, 1.5))
    else:
        trees = rng.integer(0, 3 + int(canvas.reach_mm / 12))
        fluid = rasterise_tubes(canvas, scatter_vessels(canvas, trees, rng.uniform(2.5, 7)))
    blend(high, fluid, rng.uniform(0.1, 0.7))
    blend(low, fluid, rng.uniform(1.5, 3.5) if is_brain or rng.bernoulli(0.6) else rng.uniform(0.2, 1))
    for _ in range(rng.integer(0, 2)):
        outward, curve_mm = rng.direction(), rng.uniform(30, 110) + body.radius_mm
        edge_mm = body.radius_mm * rng.uniform(0.5, 1.2) + rng.choice(0, 1) * rng.log_uniform(2, 60)
        edge = canvas.make_ellipsoid(outward * (edge_mm - curve_mm), np.full(3, curve_mm))
        organ = np.maximum(organ, edge + canvas.sample_noise(15) * rng.uniform(0.5, 3))
    if rng.bernoulli(0.5):  # the whole organ, which must not be taken for the lesion
        radius_mm = rng.uniform(25, 75) + 1.2 * body.radius_mm
        centre_mm = rng.direction() * (radius_mm - body.radius_mm) * rng.uniform(0.2, 0.95)
        organ = np.maximum(
            organ, canvas.sample_ellipsoid(centre_mm, radius_mm, 0.15) + canvas.sample_noise(15) * 3
        )
    patches = canvas.sample_noise(rng.uniform(4, 14))
    beyond = rng.log_uniform(0.01 if is_brain else 0.08, 0.7) * np.exp(patches * rng.uniform(0.1, 0.5))
    beyond += apply_ramp((patches - 1.3) * 3) * rng.uniform(0, 1)
    blend(high, canvas.compute_coverage(-organ), beyond)
    blend(low, canvas.compute_coverage(-organ), beyond * rng.log_uniform(0.7, 1.8))
    return high, low, organ


def _add_lesion(
    canvas: Canvas,
    body: Ellipsoid,
    shape: Floats,
    high: Floats,
    low: Floats,
    contrast: float,
    is_brain: bool,
    as_adc: bool,
) -> None:
    """Add the lesion. Its necrotic core is dark at the high b-value and bright at the low one."""
    rng = canvas.rng
    texture = make_heterogeneity(canvas, body.radius_mm, rng.uniform(0.02, 0.45 if is_brain else 0.28))
    low_contrast = rng.uniform(1, 1.6) if is_brain else max(1.1, contrast * rng.log_uniform(0.55, 1.45))
    if as_adc:  # its diffusion is restricted
        low_contrast = contrast * rng.uniform(0.5, 0.85)
    at_high, at_low = 1 + (contrast - 1) * texture, 1 + (low_contrast - 1) * texture
    if not is_brain and rng.bernoulli(0.6):  # the whole signal varies, so that a faint lesion fades in places
        patches = np.exp(canvas.sample_noise(rng.uniform(4, 12)) * rng.uniform(0.05, 0.2))
        at_high, at_low = np.maximum(contrast * patches, 1.05), np.maximum(low_contrast * patches, not as_adc)
    if not is_brain and body.radius_mm > 7 and rng.bernoulli(0.4):
        core = make_necrotic_core(canvas, body, shape, rng.uniform(0.03, 0.45))
        blend(at_high, core, contrast * rng.uniform(0.25, 0.8))
        blend(at_low, core, low_contrast * rng.uniform(0.9, 1.6))
    coverage = canvas.compute_coverage(
        shape, rng.log_uniform(0.5, min(6, 0.8 * body.radius_mm) if is_brain else 2.5)
    )
    blend(high, coverage, at_high)
    blend(low, coverage, at_low)
