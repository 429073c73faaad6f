"""The probabilistic method of Kupinski and Giger (1998), which Jha et al. call MLE."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lesionfield.imageops.components import fill_holes
from lesionfield.model import Curve, Estimate, Prompt, Scan
from lesionfield.segmentation.jha2010 import (
    Pixel,
    PropagationSettings,
    SliceOutline,
    create_gaussian_window,
    grow_region,
    scale_to_unit_range,
    segment_by_slices,
)
from lesionfield.segmentation.kernels.cmeans import LEVELS, Histogram
from lesionfield.segmentation.registry import check_ranges


@dataclass(frozen=True)
class Settings(PropagationSettings):
    """The slice propagation parameters, plus those of the nested regions.

    Attributes:
        window: The Gaussian's SD, as a fraction of the box's side.
        thresholds: The number of nested regions that are evaluated.
        bandwidth: The half-width of the kernel for the background's density, as a fraction of the range.
    """

    window: float = 0.15
    thresholds: int = 32
    bandwidth: float = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_ranges(self, window=(0.05, 10), thresholds=(2, 1000), bandwidth=(0.005, 0.45))


def outline(scan: Scan, prompt: Prompt, settings: Settings) -> Estimate:
    """Segment the lesion slice by slice, inside the box of `prompt`."""
    return segment_by_slices(scan, prompt, partial(segment_slice, settings=settings), settings)


def segment_slice(image: np.ndarray, seed: Pixel, settings: Settings) -> SliceOutline:
    """Threshold the windowed `image` at several levels, and return the most likely region around `seed`."""
    windowed = scale_to_unit_range(image) * create_gaussian_window(image.shape, seed, settings.window)
    histogram = Histogram.from_values(image)
    thresholds = np.linspace(0, windowed.max(), settings.thresholds + 2)[1:-1]
    regions = [fill_holes(grow_region(windowed >= threshold, seed)) for threshold in thresholds]
    likelihoods = {
        index: compute_log_likelihood(histogram, region, settings.bandwidth)
        for index, region in enumerate(regions)
        if region.any() and not region.all()
    }
    if not likelihoods:
        return SliceOutline(np.zeros(image.shape, bool), is_settled=False)
    evaluated = tuple(thresholds[list(likelihoods)].tolist())
    curve = Curve("Nested regions", "Threshold", "Log-likelihood", evaluated, tuple(likelihoods.values()))
    return SliceOutline(
        regions[max(likelihoods, key=likelihoods.__getitem__)], True, {"Windowed": windowed}, curve
    )


def compute_log_likelihood(image: Histogram, region: np.ndarray, bandwidth: float) -> float:
    """Return the log-likelihood of `image` for a Gaussian `region` and an Epanechnikov KDE elsewhere."""
    inside = np.bincount(image.bins[region], minlength=len(LEVELS)).astype(float)
    outside = image.counts - inside
    radius = max(round(bandwidth / LEVELS[1]), 1)
    kernel = 1 - (np.arange(-radius, radius + 1) / (radius + 1)) ** 2
    background = np.convolve(outside, kernel, "same") / (kernel.sum() * outside.sum() * LEVELS[1])
    lesion = replace(image, counts=inside).fit_density(inside > 0)
    return float(inside @ np.log(lesion + 1e-300) + outside @ np.log(background + 1e-300))
