"""Intravoxel incoherent motion (Le Bihan et al., Radiology 168:497, 1988), by the segmented fit.

    S(b) / S(0) = f · exp(−b·D*) + (1 − f) · exp(−b·D)

The perfusion signal has decayed by b = 200, so a line through ln S at b ≥ 200 gives D, and its intercept
gives f. D* is then fitted to the residual at the lower b-values.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lesionfield.errors import Refusal
from lesionfield.measurement.decay import RIM_RELATIVE_ERROR, SCANNER_RELATIVE_ERROR
from lesionfield.model import BImage, Volume
from lesionfield.model.measurements import Signal

SPLIT_B = 200.0  # s/mm²
_ZERO_B = 1.0
_MIN_B_SPAN = 100.0
_MIN_LOW_B_COUNT = 2
_D_STARS_MM2_S = np.geomspace(3e-3, 0.5, 64)
_MAX_D_STAR_INTERVAL_FACTOR = 2.0
_MIN_VOXEL_F = 0.03  # below this perfusion fraction, a voxel's D* is noise
_Z_95 = 1.96
_BLOCK_VOXELS = 20_000


@dataclass(frozen=True)
class _SegmentedModel:
    """The fit for one set of images.

    Attributes:
        b: The b-value of each image.
        solve: The matrix from the images' ln S to D, ln(1 − f), and each image's ln S(0).
        is_line: Selects the images that determine D and f.
        is_low: Selects the images that determine D*. It is all False if there are too few.
    """

    b: np.ndarray
    solve: np.ndarray
    is_line: np.ndarray
    is_low: np.ndarray

    @classmethod
    def from_images(cls, images: Sequence[BImage] | Sequence[Signal]) -> _SegmentedModel | None:
        """Build the model, or return None if `images` do not determine D and f. Each group has its S(0)."""
        b, groups = (
            np.array([image.b for image in images], float),
            np.array([image.group for image in images]),
        )
        is_high = b > SPLIT_B - 0.5
        is_line = is_high | (b <= _ZERO_B)
        members = groups[:, None] == np.unique(groups[is_line])
        design = np.column_stack([-b * is_high, is_high, members]) * is_line[:, None]
        if (
            not is_high.any()
            or np.ptp(b[is_high]) < _MIN_B_SPAN
            or np.linalg.matrix_rank(design) < design.shape[1]
        ):
            return None
        inverse, is_low = np.linalg.pinv(design), ~is_line & members.any(axis=1)
        is_low &= len(set(b[is_low])) >= _MIN_LOW_B_COUNT
        return cls(b, np.vstack([inverse[:2], members @ inverse[2:]]), is_line, is_low)

    def fit(self, logs: np.ndarray) -> np.ndarray:
        """Return D, f and D* for each column of ln S in `logs`. D* is NaN if its optimum is out of range."""
        solved = self.solve @ logs
        d, f, b = solved[0], -np.expm1(solved[1]), self.b[self.is_low, None]
        perfusion = np.exp(logs - solved[2:])[self.is_low] - (1 - f) * np.exp(-b * d)
        decays = np.exp(-b * _D_STARS_MM2_S)
        # The squared residual for each D*, up to a constant. A parabola through the best three refines it.
        costs = np.outer(f**2, np.sum(decays**2, axis=0)) - 2 * (f * perfusion).T @ decays
        best = costs.argmin(axis=1)
        inner = best.clip(1, len(_D_STARS_MM2_S) - 2)
        before, centre, after = np.take_along_axis(costs, inner[:, None] + [-1, 0, 1], 1).T
        step = (before - after) / np.maximum(2 * (before - 2 * centre + after), 1e-30)
        d_star = _D_STARS_MM2_S[inner] * (_D_STARS_MM2_S[1] / _D_STARS_MM2_S[0]) ** step.clip(-1, 1)
        return np.array([d, f, np.where(best == inner, d_star, np.nan)])


def measure_ivim(signals: Sequence[Signal]) -> dict[str, float]:
    """Fit D, f and, if well determined, D* to `signals`, with 95% intervals. Empty for too few b-values."""
    model = _SegmentedModel.from_images(signals)
    if model is None:
        return {}
    logs, mixed = np.log([(signal.mean, signal.mixed) for signal in signals]).T
    errors = np.array([signal.error / signal.mean for signal in signals])
    errors *= _compute_overdispersion(model, logs, errors)

    # Propagate errors by refitting with each error source perturbed by ±1 standard error.
    perturbations = np.column_stack([np.diag(errors), RIM_RELATIVE_ERROR * (logs - mixed)])
    d, f, d_star = model.fit(
        logs[:, None] + np.hstack([0 * perturbations[:, :1], perturbations, -perturbations])
    )
    d_margin, f_margin, d_star_margin = (
        _Z_95 * np.linalg.norm(np.subtract(*np.split(values[1:], 2))) / 2 for values in (d, f, np.log(d_star))
    )
    d_margin = np.hypot(d_margin, _Z_95 * SCANNER_RELATIVE_ERROR * d[0])
    estimates = {
        "ivim_d{}_mm2_s": d[0] + np.array([0, -1, 1]) * d_margin,
        "ivim_f{}": f[0] + np.array([0, -1, 1]) * f_margin,
    }
    if f[0] > f_margin and d_star_margin < np.log(_MAX_D_STAR_INTERVAL_FACTOR):
        estimates["ivim_d_star{}_mm2_s"] = d_star[0] * np.exp(np.array([0, -1, 1]) * d_star_margin)
    return {
        name.format(limit): float(value)
        for name, values in estimates.items()
        for limit, value in zip(("", "_low", "_high"), values, strict=True)
    }


def _compute_overdispersion(model: _SegmentedModel, logs: np.ndarray, errors: np.ndarray) -> float:
    """Return the ratio of the residual scatter of `logs` to that expected from `errors`, at least 1."""
    d, log_tissue, *log_s0 = model.solve @ logs
    residuals = logs - log_s0 - (log_tissue - model.b * d) * (model.b > _ZERO_B)
    degrees_of_freedom = model.is_line.sum() - np.linalg.matrix_rank(model.solve)
    chi_squared = np.sum((residuals / errors.clip(1e-9))[model.is_line] ** 2)
    return float(np.sqrt(max(chi_squared / degrees_of_freedom, 1))) if degrees_of_freedom else 1.0


def ivim_maps(dwi: Sequence[BImage]) -> dict[str, Volume]:
    """Fit maps of "d" in mm²/s, "f" and, given two b-values between 0 and 200, "d_star" in mm²/s.

    Motion and the noise floor are not corrected. All maps are 0 where a signal is not positive.
    D* is also 0 where f is under 0.03, or where its optimum is outside 3 to 500 × 10⁻³ mm²/s.

    Args:
        dwi: A scan's `dwi`.

    Raises:
        Refusal: The b-values do not allow the fit.
    """
    dwi = [image for image in dwi if image.is_fitted]
    model = _SegmentedModel.from_images(dwi)
    if model is None:
        raise Refusal(
            "no-ivim-b-values",
            "IVIM needs an image at b = 0, and two at b = 200 or more that are at least 100 apart. "
            "Got b = {b_values}.",
            b_values=", ".join(image.name for image in dwi) or "none",
        )
    grid = dwi[0].volume.grid
    signals = np.stack([image.volume.array.ravel() for image in dwi])
    voxels = np.flatnonzero(((signals > 0) & np.isfinite(signals)).all(axis=0))
    maps = np.zeros((3, grid.size), np.float32)
    for start in range(0, len(voxels), _BLOCK_VOXELS):
        block = voxels[start : start + _BLOCK_VOXELS]
        with np.errstate(over="ignore", invalid="ignore"):  # in air
            maps[:, block] = model.fit(np.log(signals[:, block], dtype=float))
    maps[~np.isfinite(maps)] = 0
    maps[2, maps[1] < _MIN_VOXEL_F] = 0
    names = ("d", "f", "d_star")[: 2 + int(model.is_low.any())]
    return {name: Volume(grid, values.reshape(grid.shape)) for name, values in zip(names, maps, strict=False)}
