"""Refinement of a rigid transform by maximising the local correlation in many small cells.

Each cell has its own linear regression of the moving image on the fixed image's channels. The metric is
therefore insensitive to inverted contrast, coil shading and high organ uptake. A cell whose anatomy has
changed fits poorly at every position, and contributes little to the gradient.
"""

from dataclasses import dataclass

import numpy as np

from lesionfield.registration.level import SIGNAL, PyramidLevel

_POINTS_PER_CELL = 40
_CELL_VOXELS = 5.5
_MIN_CELL_COUNT = 12
_RESIDUAL_FLOOR = 0.05  # fraction of a cell's variance; bounds the weight of a single cell


@dataclass(frozen=True, eq=False)
class Match:
    """The result of registering a moving image to a fixed image.

    Attributes:
        transform: The 4×4 matrix that maps a point of the fixed image to the same anatomy in the moving one.
        fit: The mean fraction of a cell's variance that the other image explains (R²), from 0 to 1.
        overlap: The fraction of the cells that lie inside both images.
    """

    transform: np.ndarray
    fit: float
    overlap: float


def transform_points(transform: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Apply the 4×4 matrix `transform` to `points` of shape (..., 3)."""
    return points @ transform[:3, :3].T + transform[:3, 3]


def refine_transform(
    fixed: PyramidLevel,
    moving: PyramidLevel,
    centres: np.ndarray,
    start: np.ndarray,
    *,
    stiffness: tuple[float, float] = (0.0, 0.0),
    steps: int = 30,
) -> Match:
    """Optimise a rigid transform by quasi-Newton steps.

    Args:
        fixed: The fixed image.
        moving: The moving image. Only its first channel is used.
        centres: Cell centres in the fixed image. The half with the lowest variance is discarded.
        start: The initial transform.
        stiffness: Penalties per mm² of translation and of rotation from `start`, for regularisation.
        steps: The maximum number of iterations.
    """
    voxel_mm = float(np.median(fixed.grid.spacing_mm))
    inside = fixed.contains(centres) & moving.contains(transform_points(start, centres))
    if np.count_nonzero(inside) < 2 * _MIN_CELL_COUNT:
        return Match(start, 0.0, 0.0)
    metric = _CellMetric(
        fixed, moving, centres[inside], start, _CELL_VOXELS * voxel_mm, np.repeat(stiffness, 3)
    )

    parameters = np.zeros(6)
    score, gradient, fit = metric.compute_score(parameters)
    inverse_hessian = np.linalg.inv(metric.estimate_hessian())
    for _ in range(steps):
        step = inverse_hessian @ gradient
        step *= min(1.0, voxel_mm / (np.linalg.norm(step) + 1e-12))
        while (trial := metric.compute_score(parameters + step))[0] <= score and np.linalg.norm(
            step
        ) > 0.01 * voxel_mm:
            step *= 0.3
        if trial[0] <= score:
            break
        gain, gradient_change, parameters = trial[0] - score, gradient - trial[1], parameters + step
        score, gradient, fit = trial
        if (curvature := gradient_change @ step) > 0:  # BFGS
            update = np.eye(6) - np.outer(step, gradient_change) / curvature
            inverse_hessian = update @ inverse_hessian @ update.T + np.outer(step, step) / curvature
        else:
            inverse_hessian *= 2
        if gain < 3e-5 and np.linalg.norm(inverse_hessian @ gradient) < 0.02 * voxel_mm:
            break
    transform = metric.build_transform(parameters) @ start
    return Match(
        transform,
        fit,
        float(np.mean(fixed.contains(centres) & moving.contains(transform_points(transform, centres)))),
    )


class _CellMetric:
    """The similarity as a function of translation and rotation, both as mm of typical cell displacement."""

    def __init__(
        self,
        fixed: PyramidLevel,
        moving: PyramidLevel,
        centres: np.ndarray,
        start: np.ndarray,
        side_mm: float,
        stiffness: np.ndarray,
    ) -> None:
        # Random points lie off both voxel lattices, which avoids interpolation bias.
        rng = np.random.default_rng(0)
        points = centres[:, None] + side_mm * rng.uniform(-0.5, 0.5, (len(centres), _POINTS_PER_CELL, 3))
        self.is_valid = (fixed.contains(points) & moving.contains(transform_points(start, points)))[
            ..., None
        ].astype(float)
        values = [
            fixed.interpolate(points.reshape(-1, 3), channel)[0] for channel in range(len(fixed.channels))
        ]
        raw = np.stack(values, axis=-1).reshape(*points.shape[:2], -1)
        features = self._subtract_cell_means(raw)
        if fixed.bands == SIGNAL:
            features /= raw.mean(axis=1, keepdims=True) + fixed.channels.mean() + 1e-20
        variance = (features**2).sum(axis=(1, 2)) * (self.is_valid.sum(axis=(1, 2)) >= _POINTS_PER_CELL / 3)
        informative_indices = np.argsort(-variance)[: len(variance) // 2]
        self.is_valid, self.features, points = (
            self.is_valid[informative_indices],
            features[informative_indices],
            transform_points(start, points[informative_indices]),
        )
        products = self.features.mT @ self.features + 2e-4 * _POINTS_PER_CELL * np.eye(len(values))
        self.solver = np.linalg.solve(products, self.features.mT)
        self.moving, self.stiffness, self.centre = moving, stiffness, points.mean(axis=(0, 1))
        self.offsets = (points - self.centre).reshape(-1, 3)
        self.rms_radius_mm = float(np.sqrt((self.offsets**2).sum(axis=1).mean()))
        self.variance_floor = _POINTS_PER_CELL * (0.01 * float(moving.channels[0].mean())) ** 2 + 1e-30

    def build_transform(self, parameters: np.ndarray) -> np.ndarray:
        x, y, z = parameters[3:] / (2 * self.rms_radius_mm)
        skew, matrix = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]]), np.eye(4)
        matrix[:3, :3] = np.linalg.solve(np.eye(3) - skew, np.eye(3) + skew)  # Cayley transform
        matrix[:3, 3] = self.centre + parameters[:3] - matrix[:3, :3] @ self.centre
        return matrix

    def compute_score(self, parameters: np.ndarray) -> tuple[float, np.ndarray, float]:
        """Return the mean of −ln(1 − R²) over the cells at `parameters`, its gradient, and the mean R²."""
        offsets = self.offsets @ self.build_transform(parameters)[:3, :3].T
        values, gradients = self.moving.interpolate(offsets + (self.centre + parameters[:3]))
        values = self._subtract_cell_means(values.reshape(self.is_valid.shape))
        fitted = self.features @ (self.solver @ values)
        total_variance = values.mT @ values + self.variance_floor
        explained = fitted.mT @ values / total_variance
        residual = 1 + _RESIDUAL_FLOOR - explained
        self._last_evaluation = offsets, gradients, 2 / (total_variance * residual * len(residual))
        forces = gradients * ((fitted - explained * values) * self._last_evaluation[2]).reshape(-1, 1)
        moments = offsets.T @ forces
        rotation_gradient = (moments - moments.T)[(1, 2, 0), (2, 0, 1)] / self.rms_radius_mm
        gradient = np.concatenate([forces.sum(axis=0), rotation_gradient]) - 2 * self.stiffness * parameters
        return (
            float(-np.log(residual).mean() - self.stiffness * parameters @ parameters),
            gradient,
            float(explained.mean()),
        )

    def estimate_hessian(self) -> np.ndarray:
        """Estimate the negative Hessian (Gauss-Newton) at the parameters that were last scored."""
        offsets, gradients, weights = self._last_evaluation
        jacobian = np.hstack([gradients, np.cross(offsets, gradients) / self.rms_radius_mm]).reshape(
            len(weights), -1, 6
        )
        jacobian = self._subtract_cell_means(jacobian)
        jacobian = ((jacobian - self.features @ (self.solver @ jacobian)) * np.sqrt(weights)).reshape(-1, 6)
        matrix = 0.3 * jacobian.T @ jacobian  # noise inflates the Jacobian, shortening the first step
        return matrix + (1e-3 * matrix.trace() + 2 * self.stiffness + 1e-12) * np.eye(6)

    def _subtract_cell_means(self, values: np.ndarray) -> np.ndarray:
        """Subtract each cell's mean from `values`, and zero the points outside either image."""
        return (
            values - self.is_valid.mT @ values / np.maximum(self.is_valid.sum(axis=1, keepdims=True), 1)
        ) * self.is_valid
