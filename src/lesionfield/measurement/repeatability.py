"""Test-retest statistics as QIBA defines them (Raunig et al., Stat Methods Med Res 24:27, 2015)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_RC_PER_WCV = 1.96 * math.sqrt(2)


@dataclass(frozen=True)
class Repeatability:
    """The repeatability of one measurement.

    Attributes:
        lesions: The number of lesions.
        degrees_of_freedom: The sum over those lesions of their repeat count minus one.
        wcv_percent: The within-subject coefficient of variation.
        rc_percent: The repeatability coefficient: 95% of the changes between two repeats are smaller.
        wcv_low_percent: With `wcv_high_percent`, its 95% interval. Likewise for the coefficient.
    """

    lesions: int
    degrees_of_freedom: int
    wcv_percent: float
    wcv_low_percent: float
    wcv_high_percent: float
    rc_percent: float
    rc_low_percent: float
    rc_high_percent: float


def compute_repeatability(repeats: Sequence[Sequence[float]]) -> Repeatability:
    """Compute the statistics from `repeats`, which has two or more positive values per lesion.

    >>> round(compute_repeatability([(100, 110), (50, 48, 52)]).rc_percent, 1)
    14.1
    """
    from scipy.special import chdtri

    degrees_of_freedom = np.array([len(values) - 1 for values in repeats])
    squares = [np.var(values, ddof=1) / np.mean(values) ** 2 for values in repeats]
    total, wcv = (
        int(degrees_of_freedom.sum()),
        100 * math.sqrt(np.average(squares, weights=degrees_of_freedom)),
    )
    wcvs = [wcv, *(wcv * math.sqrt(total / chdtri(total, tail)) for tail in (0.025, 0.975))]
    return Repeatability(len(repeats), total, *wcvs, *(_RC_PER_WCV * value for value in wcvs))
