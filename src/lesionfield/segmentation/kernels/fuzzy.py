"""The optimiser of the fuzzy Markov random field (Guo et al. 2014, equation 4)."""

import numpy as np

from lesionfield.model.grid import find_bounding_box
from lesionfield.segmentation.kernels import kernel

NEIGHBOURHOOD_RADIUS = (
    1,
    2,
    2,
)  # the 5×5×3 neighbourhood, as voxels to each side along slice, row and column
_MAX_SWEEPS = 2000


def optimise_memberships(posterior: np.ndarray, beta: float, tolerance: float) -> np.ndarray:
    """Return the x in 0..1 that maximise Σᵢ [ln(xᵢtᵢ + (1 − xᵢ)(1 − tᵢ)) − β Σⱼ (xᵢ − xⱼ)²].

    The objective is concave, so this is the optimum that the paper's gradient steps approach. Far from any
    voxel that could be tumour it is exactly 0, so only the rest is solved.

    Args:
        posterior: t, each voxel's tumour likelihood divided by the sum of both likelihoods.
        beta: The weight of smoothness over each voxel's 5×5×3 neighbours j.
        tolerance: The search ends when no voxel is further than this from its optimum given its neighbours.
    """
    memberships, possible = np.zeros(posterior.shape, np.float32), posterior > 0
    margin = 2 * np.array(NEIGHBOURHOOD_RADIUS)
    while possible.any():
        window = find_bounding_box(possible, margin.tolist())
        memberships[window] = _solve_window(posterior[window], beta, tolerance)
        if not memberships.any() or _has_zero_margin(memberships, window):
            break
        margin *= 2
    return memberships


def _has_zero_margin(memberships: np.ndarray, window: tuple[slice, ...]) -> bool:
    """Return whether no voxel outside `window` has a neighbour with `memberships` above 0."""
    required_window = find_bounding_box(memberships > 0, NEIGHBOURHOOD_RADIUS)
    return all(a.start <= b.start and b.stop <= a.stop for a, b in zip(window, required_window, strict=True))


def _solve_window(posterior: np.ndarray, beta: float, tolerance: float) -> np.ndarray:
    shape = tuple(n + 2 * radius for n, radius in zip(posterior.shape, NEIGHBOURHOOD_RADIUS, strict=True))
    inner = tuple(slice(radius, -radius) for radius in NEIGHBOURHOOD_RADIUS)
    fields = np.zeros((6, *shape), np.float32)
    fields[0][inner] = fields[1][inner] = fields[2][inner] = posterior
    slices, rows, columns = map(_count_neighbours, posterior.shape, NEIGHBOURHOOD_RADIUS, strict=True)
    fields[3][inner] = slices[:, None, None] * (rows[:, None] * columns) - 1
    flat, row, plane = fields.reshape(6, -1), shape[2], shape[1] * shape[2]
    x, extrapolated, posteriors, neighbours = flat[:4]
    for sweep_index in range(_MAX_SWEEPS):
        # Nesterov's momentum speeds up convergence where the likelihoods are uninformative.
        momentum = min(sweep_index / (sweep_index + 3), 0.5)
        if not _sweep_voxels(
            x, extrapolated, posteriors, neighbours, flat[4:], row, plane, beta, momentum, tolerance
        ):
            break
    return fields[0][inner]


def _count_neighbours(n: int, radius: int) -> np.ndarray:
    before = np.minimum(np.arange(n, dtype=np.float32), radius)
    return before + before[::-1] + 1


@kernel()
def _sum_five_neighbours(values: np.ndarray, step: int, output: np.ndarray) -> None:
    n = values.size - 4 * step
    a, b, c, d, e = values, values[step:], values[2 * step :], values[3 * step :], values[4 * step :]
    middle = output[2 * step :]
    for i in range(n):
        middle[i] = (a[i] + e[i]) + (b[i] + d[i]) + c[i]


@kernel("(f4[::1], f4[::1], f4[::1], f4[::1], f4[:, ::1], i8, i8, f4, f4, f4)")
def _sweep_voxels(
    x: np.ndarray,
    extrapolated: np.ndarray,
    posterior: np.ndarray,
    neighbours: np.ndarray,
    scratch: np.ndarray,
    row: int,
    plane: int,
    beta: float,
    momentum: float,
    tolerance: float,
) -> int:
    """Move every voxel to its optimum given its neighbours, and count those that moved over `tolerance`.

    With t a voxel's tumour posterior, m the mean of its k neighbours and w = 4βk, the
    voxel's part of the objective is ln(xt + (1 − x)(1 − t)) − w(x − m)²/2. Its maximum is at x = m + u, where
    du² + cu − d/w = 0, d = 2t − 1 and c = 1 − t + dm. All voxels move at once, so no direction is favoured.

    Args:
        x: The memberships, flat, zero-padded by `NEIGHBOURHOOD_RADIUS` on every side. Updated in place.
        extrapolated: `x` plus `momentum` times its last change, read for neighbours. Updated in place.
        posterior: t for each voxel.
        neighbours: k for each voxel, and 0 in the padding.
        scratch: Two rows as long as `x`, zero at first.
        row: The length of a padded row.
        plane: The size of a padded slice.
    """
    zero, one, two, four = np.float32(0), np.float32(1), np.float32(2), np.float32(4)
    _sum_five_neighbours(extrapolated, 1, scratch[0])
    _sum_five_neighbours(scratch[0], row, scratch[1])
    below, level, above = scratch[1], scratch[1][plane:], scratch[1][2 * plane :]
    current, lookahead, posteriors, counts = (
        x[plane:],
        extrapolated[plane:],
        posterior[plane:],
        neighbours[plane:],
    )
    changed_count = np.int32(0)
    for i in range(x.size - 2 * plane):
        k = max(counts[i], one)
        m = ((below[i] + above[i]) + level[i] - lookahead[i]) / k
        w, d = four * beta * k, two * posteriors[i] - one
        wc = w * (one - posteriors[i] + d * m)
        best = m + two * d / (wc + np.sqrt(wc * wc + four * d * d * w))
        best = min(max(best, zero), min(counts[i], one))
        changed_count += np.int32(abs(best - lookahead[i]) > tolerance)
        lookahead[i] = best + momentum * (best - current[i])
        current[i] = best
    return int(changed_count)
