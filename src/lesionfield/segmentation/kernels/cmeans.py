"""Histograms, and fuzzy C-means (Bezdek 1981) with the usual exponent of 2 on their bins."""

from dataclasses import dataclass

import numpy as np

from lesionfield.segmentation.kernels import kernel

BINS = 256
LEVELS = np.linspace(0, 1, BINS)
MIN_SD = 1 / BINS


@dataclass(frozen=True, eq=False)
class Histogram:
    """An image binned to the 256 `LEVELS` from 0 to 1, so that densities are comparable.

    Attributes:
        values: The original image.
        bins: Each voxel's index in `LEVELS`.
        counts: The voxel count at each level.
    """

    values: np.ndarray
    bins: np.ndarray
    counts: np.ndarray

    @classmethod
    def from_values(cls, values: np.ndarray, ceiling: float = np.inf) -> Histogram:
        """Bin `values` from their minimum to their maximum, or to `ceiling` if that lies between them."""
        low, high = values.min(), values.max()
        span = (ceiling if low < ceiling < high else high) - low
        bins, counts = np.empty(values.shape, np.uint8), np.zeros(BINS, np.int64)
        _bin_values(values.ravel(), low, np.float32((BINS - 1) / (span or 1)), bins.ravel(), counts)
        return cls(values, bins, counts.astype(float))

    def map_to_voxels(self, by_level: np.ndarray) -> np.ndarray:
        """Look up the table `by_level`, which has one entry per level, at every voxel."""
        table = by_level if by_level.dtype == bool else by_level.astype(np.float32)
        return table.take(self.bins)

    def compute_memberships(self, clusters: int) -> np.ndarray:
        """Return the C-means memberships with shape (`clusters`, levels), darkest cluster first."""
        return run_c_means(LEVELS[None], self.counts, clusters)

    def fit_density(self, members: np.ndarray) -> np.ndarray:
        """Fit a Gaussian to the voxels at the levels in `members`, and return its density at each level."""
        weights = self.counts * members
        total = weights.sum()
        if total == 0:
            return np.zeros(BINS)
        mean = weights @ LEVELS / total
        return compute_gaussian_density(
            LEVELS, mean, max(np.sqrt(weights @ (LEVELS - mean) ** 2 / total), MIN_SD)
        )


def run_c_means(points: np.ndarray, weights: np.ndarray, clusters: int) -> np.ndarray:
    """Return the memberships (clusters, points) of `points` (features, points) in 0..1 with `weights`.

    The clusters start evenly spaced along the diagonal, and are sorted by their first feature.
    """
    centres = np.repeat((np.arange(clusters)[:, None] + 0.5) / clusters, len(points), axis=1)
    memberships = np.empty((clusters, weights.size))
    _iterate_c_means(np.ascontiguousarray(points), weights, centres, memberships)
    return memberships[np.argsort(centres[:, 0])]


def compute_gaussian_density(
    values: np.ndarray, mean: np.ndarray | float, sd: np.ndarray | float
) -> np.ndarray:
    """Return the normal density with `mean` and `sd` at `values`."""
    return np.exp(-0.5 * ((values - mean) / sd) ** 2) / (sd * np.sqrt(2 * np.pi))


@kernel("(f4[::1], f4, f4, u1[::1], i8[::1])")
def _bin_values(
    values: np.ndarray, low: np.float32, per_unit: np.float32, bins: np.ndarray, counts: np.ndarray
) -> None:
    """Write the nearest level of each of `values` to `bins`, clamped to the top, and add it to `counts`."""
    top = np.float32(counts.size - 1)
    for i in range(values.size):
        bins[i] = np.int32(min((values[i] - low) * per_unit, top) + np.float32(0.5))
    for i in range(values.size):
        counts[bins[i]] += 1


@kernel("(f8[:, ::1], f8[::1], f8[:, ::1], f8[:, ::1])", fastmath={"reassoc"})
def _iterate_c_means(points: np.ndarray, weights: np.ndarray, centres: np.ndarray, u: np.ndarray) -> None:
    """Alternate memberships and centres until convergence. `centres` and `u` are updated in place.

    u[k, i] = d(i, k)⁻² / Σⱼ d(i, j)⁻², and centre k is the mean of the points weighted by u[k, i]².

    Args:
        points: (features, points), scaled to about 0..1.
        weights: The voxel count of each point.
        centres: (clusters, features), initially the starting values.
        u: (clusters, points), for the memberships.
    """
    (clusters, features), n = centres.shape, weights.size
    total = np.empty(n)
    for _ in range(300):
        total.fill(0.0)
        for k in range(clusters):
            u[k].fill(1e-12)
            for f in range(features):
                centre = centres[k, f]
                for i in range(n):
                    u[k, i] += (points[f, i] - centre) * (points[f, i] - centre)
            for i in range(n):
                u[k, i] = 1 / u[k, i]
                total[i] += u[k, i]
        max_shift = 0.0
        for k in range(clusters):
            for i in range(n):
                u[k, i] /= total[i]
            for f in range(features):
                mass = moment = 0.0
                for i in range(n):
                    weight = weights[i] * u[k, i] * u[k, i]
                    mass += weight
                    moment += weight * points[f, i]
                max_shift = max(max_shift, abs(moment / mass - centres[k, f]))
                centres[k, f] = moment / mass
        if max_shift < 1e-4:
            break
