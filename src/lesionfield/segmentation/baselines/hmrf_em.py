"""The hidden Markov random field fitted by expectation-maximisation of Zhang, Brady and Smith (2001)."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from lesionfield.model import Estimate, Prompt, Scan
from lesionfield.segmentation.jha2010 import (
    Pixel,
    PropagationSettings,
    SliceOutline,
    grow_region,
    scale_to_unit_range,
    segment_by_slices,
    select_seed_class,
)
from lesionfield.segmentation.kernels import icm
from lesionfield.segmentation.kernels.cmeans import Histogram, compute_gaussian_density
from lesionfield.segmentation.registry import check_ranges


@dataclass(frozen=True)
class Settings(PropagationSettings):
    """The slice propagation parameters, plus those of the hidden Markov random field.

    Attributes:
        classes: The number of classes.
        beta: The clique potential, as in `jha2010`.
        iterations: The number of labelling and refitting iterations.
    """

    classes: int = 3
    beta: float = 0.2
    iterations: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_ranges(self, classes=(2, icm.MAX_CLASSES), beta=(0, 10), iterations=(1, 1000))


def outline(scan: Scan, prompt: Prompt, settings: Settings) -> Estimate:
    """Segment the lesion slice by slice, inside the box of `prompt`."""
    return segment_by_slices(scan, prompt, partial(segment_slice, settings=settings), settings)


def segment_slice(image: np.ndarray, seed: Pixel, settings: Settings) -> SliceOutline:
    """Start from C-means. Label by ICM, then refit each class to all pixels, weighted by their posterior."""
    y, histogram = scale_to_unit_range(image), Histogram.from_values(image)
    labels = histogram.compute_memberships(settings.classes).argmax(axis=0)[histogram.bins]
    codes = np.pad(16**labels, 1).astype(np.int32)
    class_indices = np.arange(settings.classes)[:, None, None]
    classes, weights = np.empty((settings.classes, 3)), (labels == class_indices).astype(float)
    for _ in range(settings.iterations):
        sums = np.stack([(weights * y**power).sum(axis=(1, 2)) for power in range(3)], axis=1)
        icm.fit_classes(sums, y.size, classes)
        icm.run_icm_pass(y, codes, classes, settings.beta, sums)
        means, sds, fractions = classes.T[..., None, None]
        weights = compute_gaussian_density(y, means, sds) * np.exp(
            2 * settings.beta * icm.count_neighbours(codes, class_indices)
        )
        weights *= fractions > 0
        weights /= weights.sum(axis=0) + 1e-300
    labels = icm.decode_labels(codes)
    # Unlike Jha's, this method has no way to recover from a seed in the background's class.
    lesion = select_seed_class(np.maximum(labels, 1), seed) & (labels > 0)
    return SliceOutline(_select_nearest_component(lesion, seed), images={"Labels": labels})


def _select_nearest_component(mask: np.ndarray, seed: Pixel) -> np.ndarray:
    pixels = np.argwhere(mask)
    if not len(pixels):
        return mask
    row, column = pixels[((pixels - seed) ** 2).sum(axis=1).argmin()].tolist()
    return grow_region(mask, (row, column))
