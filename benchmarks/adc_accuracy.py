"""`python -m benchmarks.adc_accuracy [PHANTOMS]` measures the ADC's accuracy and repeatability.

Every lesion is outlined by the default method from a click and a loose box on one slice.
"""

import sys
from dataclasses import replace

import numpy as np
from scipy.ndimage import gaussian_filter

import lesionfield as lf
from benchmarks.cases import PUBLIC
from benchmarks.pages import DOCS, format_markdown_table, replace_marked_section
from lesionfield.measurement import adc_map
from lesionfield.measurement.repeatability import compute_repeatability
from lesionfield.model import Lesion, Scan, Volume
from lesionfield.phantoms import (
    LIVER_METASTASIS,
    LIVER_SATELLITE,
    Phantom,
    Tumour,
    make_rigid_transform,
    simulate_liver_dwi,
)

PROTOCOLS = ((0, 150, 400, 800), (50, 400, 800), (0, 150, 300, 450), (0, 50, 600))


def sample_tumour(seed: int) -> Tumour:
    """Return a lesion of 12 to 45 mm, 1.5 to 2.7 times as bright as liver at b = 0."""
    rng = np.random.default_rng([1, seed])
    site = (LIVER_METASTASIS, LIVER_SATELLITE)[seed % 2]
    return replace(
        site,
        centre=tuple(site.centre + rng.uniform(-8, 8, 3)),
        diameter_mm=rng.uniform(12, 45),
        adc_mm2_s=rng.uniform(0.7e-3, 1.7e-3),
        signal=rng.uniform(500, 900),
        form=seed,
    )


def simulate_visit(seed: int, repeat: int) -> Phantom:
    """Return a noiseless scan. For a repeat, the patient has moved by up to 30 mm and 10°."""
    tumour, rng = sample_tumour(seed), np.random.default_rng([2, seed, repeat])
    moved = make_rigid_transform(*(repeat * rng.uniform(-1, 1, (2, 3)) * [[17], [5.7]]), about=tumour.centre)
    protocol = PROTOCOLS[seed // 2 % len(PROTOCOLS)]
    return simulate_liver_dwi(
        2 * seed + repeat, tumours=[tumour], b_values=protocol, noise=0, breathing_mm=3, motion=moved
    )


def degrade_scan(scan: Scan, rng: np.random.Generator, noise: float, grain: float, loss: float) -> Scan:
    """Add slice dropout at b > 0, and Rician noise whose grain is a Gaussian's width in voxels."""
    images = []
    for image in scan.dwi:
        signal = image.volume.array
        attenuation = 1 - (image.b > 0) * np.abs(rng.normal(0, loss, (len(signal), 1, 1)))
        parts = gaussian_filter(rng.standard_normal((2, *signal.shape), np.float32), (0, 0, grain, grain))
        real, imaginary = noise * parts / parts.std()
        images.append(
            replace(image, volume=Volume(scan.grid, np.hypot(signal * attenuation + real, imaginary)))
        )
    return replace(scan, dwi=tuple(images))


def extract_ratios(lesion: Lesion, truth: float) -> list[float]:
    """Return the ADC, its limits and a plain map's mean over `truth`, then the volume and its error."""
    measurements = lesion.measurements
    if not lesion.found:
        return [np.nan] * 6
    plain = adc_map(lesion.scan.dwi).sample(lesion.mask.grid)[lesion.mask.array].mean()
    values = (measurements.adc_mean_mm2_s, measurements.adc_low_mm2_s, measurements.adc_high_mm2_s, plain)
    return [*(value / truth for value in values), measurements.volume_ml, measurements.volume_error_ml]


def format_row(name: str, ratios: np.ndarray) -> list[str]:
    """Summarise `extract_ratios` of shape (lesion, repeat, 6). Missed lesions are excluded."""
    adc, low, high, plain, volume, error = np.moveaxis(ratios[~np.isnan(ratios).any(axis=(1, 2))], -1, 0)
    errors = np.abs(adc - 1)
    figures = [np.median(errors), np.percentile(errors, 90), np.median(adc - 1), np.median(np.abs(plain - 1))]
    cells = [f"{figure:.1%}" for figure in (*figures, np.mean((low <= 1) & (high >= 1)))]
    if adc.shape[1] == 2:
        limit = 1.96 * np.linalg.norm(error / volume, axis=1)
        cells.append(f"{compute_repeatability(adc).rc_percent:.1f}%")
        cells.append(f"{np.mean(np.abs(np.log(volume[:, 1] / volume[:, 0])) < limit):.0%}")
    return [name, str(adc.size), *[*cells, "", ""][:7]]


def score_phantoms(count: int) -> list[list[str]]:
    """Scan each phantom twice, with the default noise and with 2.5 times that plus dropout."""
    conditions = {"Phantoms": (16, 0, 0), "Phantoms, noisy, with dropout": (40, 0.6, 0.04)}
    ratios = np.zeros((len(conditions), count, 2, 6))
    for seed, repeat in np.ndindex(count, 2):
        phantom = simulate_visit(seed, repeat)
        truth, rng = phantom.truths[0], np.random.default_rng([3, seed, repeat])
        for condition, degradation in enumerate(conditions.values()):
            lesion = lf.segment(
                degrade_scan(phantom.scan, rng, *degradation), truth.click, box=truth.slice_box
            )
            ratios[condition, seed, repeat] = extract_ratios(lesion, truth.tumour.adc_mm2_s)
    return [format_row(*pair) for pair in zip(conditions, ratios, strict=True)]


def score_liver_sim() -> list[list[str]]:
    """Score the public simulated livers, if they are present."""
    case_set = PUBLIC["liver-sim"]
    if not case_set.table.is_file():
        return []
    ratios = []
    for _, scan, row in case_set.iter_lesions():
        lesion = lf.segment(scan, row.prompt.at, box=row.prompt.box)
        ratios.append([extract_ratios(lesion, float(row.line.cells["true_adc_mm2_s"]))])
    return [format_row("`liver-sim`", np.array(ratios))]


if __name__ == "__main__":
    headers = "Set, Scans, Median error, 90th percentile, Bias, Plain map, Interval covers, Repeatability"
    headers += ", Volume's interval covers"
    rows = [*score_liver_sim(), *score_phantoms(int(sys.argv[1]) if sys.argv[1:] else 48)]
    print(table := format_markdown_table(headers.split(", "), rows))
    replace_marked_section(DOCS / "reference" / "measurements.md", "adc-accuracy", table)
