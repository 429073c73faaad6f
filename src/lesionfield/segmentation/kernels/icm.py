"""A Gaussian mixture under a Markov random field on one slice (Jha et al. 2010, equations 6 and 7).

Labels are stored with one pixel of padding on every side. A pixel of class l has the code 16ˡ and the padding
0, so the sum over a pixel's eight neighbours has the count of each class in a separate hexadecimal digit.
"""

import math

import numpy as np

from lesionfield.segmentation.kernels import kernel

MAX_CLASSES = 7
MIN_SD = 0.01  # of the image's range: prevents a class from collapsing to one value
_PSEUDO_COUNT = 0.5  # added to each bin of the histogram, since an empty bin makes the divergence infinite


@kernel(inline="always")
def _accumulate_moments(sums: np.ndarray, k: int, y: float, weight: float) -> None:
    sums[k, 0] += weight
    sums[k, 1] += weight * y
    sums[k, 2] += weight * y * y


@kernel("(f8[:, ::1], i4[:, ::1], f8[:, ::1], f8, f8[:, ::1])")
def run_icm_pass(
    image: np.ndarray, codes: np.ndarray, classes: np.ndarray, beta: float, sums: np.ndarray
) -> int:
    """Give each pixel, in raster order, the class that minimises equation 6, and count the changes.

    The clique potential is −β for a neighbour of the same class and +β for another. Up to a constant, a
    pixel's cliques then add −2β for each neighbour of its class.

    Args:
        image: The slice, scaled to 0..1.
        codes: The padded labels. Updated in place.
        classes: A row for each class: its mean, its SD, and its pixel fraction. Empty classes stay empty.
        beta: The clique potential.
        sums: A row for each class: the count, sum and sum of squares of its pixels. Updated in place.
    """
    n = len(classes)
    mean, scale, base = np.empty(n), np.empty(n), np.empty(n)
    for k in range(n):
        mean[k], scale[k] = classes[k, 0], 0.5 / (classes[k, 1] * classes[k, 1])
        base[k] = math.log(classes[k, 1]) if classes[k, 2] > 0 else math.inf
    change_count = 0
    for r in range(image.shape[0]):
        above, level, below = codes[r], codes[r + 1], codes[r + 2]
        for c in range(image.shape[1]):
            neighbour_sum = above[c] + above[c + 1] + above[c + 2] + below[c] + below[c + 1] + below[c + 2]
            neighbour_sum += level[c] + level[c + 2]
            y, min_cost, best = image[r, c], math.inf, 0
            for k in range(n):
                cost = base[k] + scale[k] * (y - mean[k]) * (y - mean[k])
                cost -= 2 * beta * ((neighbour_sum >> (4 * k)) & 15)
                if cost < min_cost:
                    min_cost, best = cost, k
            if level[c + 1] != 1 << (4 * best):
                _accumulate_moments(sums, int(math.log2(level[c + 1]) / 4 + 0.5), y, -1.0)
                _accumulate_moments(sums, best, y, 1.0)
                level[c + 1] = 1 << (4 * best)
                change_count += 1
    return change_count


@kernel("(f8[:, ::1], i8, f8[:, ::1])")
def fit_classes(sums: np.ndarray, pixel_count: int, classes: np.ndarray) -> None:
    """Write each class's mean, SD and pixel fraction to `classes`, from its moments in `sums`."""
    for k in range(len(sums)):
        count = max(sums[k, 0], 1e-3)
        mean = sums[k, 1] / count
        classes[k, 0] = mean
        classes[k, 1] = math.sqrt(max(sums[k, 2] / count - mean * mean, MIN_SD * MIN_SD))
        classes[k, 2] = sums[k, 0] / pixel_count


@kernel("(f8[:, ::1], i4[:, ::1], f8[:, ::1], f8, i8)")
def cluster_pixels(
    image: np.ndarray, codes: np.ndarray, classes: np.ndarray, beta: float, iterations: int
) -> None:
    """Split the range 0..1 evenly among the classes, then alternate ICM and the classes' statistics."""
    n = len(classes)
    sums = np.zeros((n, 3))
    for r in range(image.shape[0]):
        for c in range(image.shape[1]):
            y = image[r, c]
            k = min(int(y * n), n - 1)
            codes[r + 1, c + 1] = 1 << (4 * k)
            _accumulate_moments(sums, k, y, 1.0)
    fit_classes(sums, image.size, classes)
    for _ in range(iterations):
        if not run_icm_pass(image, codes, classes, beta, sums):
            break
        fit_classes(sums, image.size, classes)


@kernel("(f8[:, ::1], f8[:, ::1], i8)")
def compute_divergence(image: np.ndarray, classes: np.ndarray, bins: int) -> float:
    """Return the Kullback-Leibler divergence of the mixture `classes` from `image` (equation 7)."""
    counts, mixture = np.zeros(bins), np.zeros(bins)
    for y in image.ravel():
        counts[min(int(y * bins), bins - 1)] += 1.0
    total = 0.0
    for i in range(bins):
        for k in range(len(classes)):
            z = ((i + 0.5) / bins - classes[k, 0]) / classes[k, 1]
            mixture[i] += classes[k, 2] / classes[k, 1] * math.exp(-0.5 * z * z)
        total += mixture[i]
    result = 0.0
    for i in range(bins):
        if mixture[i] > 0:
            observed = (counts[i] + _PSEUDO_COUNT) / (image.size + _PSEUDO_COUNT * bins)
            result += mixture[i] / total * math.log(mixture[i] / total / observed)
    return result


def decode_labels(codes: np.ndarray) -> np.ndarray:
    """Return the class of each pixel from the padded `codes`."""
    return np.bitwise_count(codes[1:-1, 1:-1] - 1) // 4


def count_neighbours(codes: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Count each pixel's eight neighbours in `codes` for each of `classes`, which has shape (n, 1, 1)."""
    rows = codes[:-2] + codes[1:-1] + codes[2:]
    neighbour_sum = rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:] - codes[1:-1, 1:-1]
    return (neighbour_sum >> (4 * classes)) & 15
