"""IBSI's intensity statistics (Zwanenburg et al., Radiology 295:328, 2020; its reference manual, 3.3)."""

import math

import numpy as np

from lesionfield.model.quantities import get_statistic_names

_PERCENTILES = np.array([10, 25, 50, 75, 90])


def compute_intensity_statistics(voxels: np.ndarray, image: str) -> dict[str, float]:
    """Compute the statistics of `voxels`, keyed by their quantity names for `image`. Omit undefined ones.

    >>> values = compute_intensity_statistics(np.array([1, 2, 3, 6]), "suv")
    >>> values["suv_median"], values["suv_variance"], round(values["suv_p90"], 6)
    (2.5, 3.5, 5.1)
    """
    # A CT has few distinct values, so a large lesion costs little more than its sorting.
    distinct, counts = np.unique(voxels, return_counts=True)
    values, weights = distinct.astype(float), counts / voxels.size
    ranks = _PERCENTILES / 100 * (voxels.size - 1)
    below, above = values[np.searchsorted(counts.cumsum(), [np.floor(ranks), np.ceil(ranks)], "right")]
    p10, p25, median, p75, p90 = below + ranks % 1 * (above - below)

    mean = weights @ values
    deviations = values - mean
    squares = weights * deviations**2
    variance = squares.sum() if len(values) > 1 else 0.0
    sd = np.sqrt(variance)
    central_weights = weights * ((values >= p10) & (values <= p90))
    with np.errstate(divide="ignore", invalid="ignore"):
        central_weights /= central_weights.sum()
        statistics = {
            "mean": mean,
            "sd": sd,
            "variance": variance,
            "skewness": squares @ deviations / sd**3 if variance else 0.0,
            "kurtosis": squares @ deviations**2 / variance**2 - 3 if variance else 0.0,
            "min": values[0],
            "p10": p10,
            "p25": p25,
            "median": median,
            "p75": p75,
            "p90": p90,
            "max": values[-1],
            "iqr": p75 - p25,
            "range": values[-1] - values[0],
            "mad": weights @ np.abs(deviations),
            "rmad": central_weights @ np.abs(values - central_weights @ values),
            "medad": weights @ np.abs(values - median),
            "cov": sd / mean,
            "qcod": (p75 - p25) / (p75 + p25),
            "energy": counts @ values**2,
            "rms": np.sqrt(weights @ values**2),
        }
    names = get_statistic_names(image)
    return {names[statistic]: float(value) for statistic, value in statistics.items() if math.isfinite(value)}
