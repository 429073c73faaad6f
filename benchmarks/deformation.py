"""Simulation of a repeat CT from a real one: rigid motion, smooth deformation, new grid and noise."""

import numpy as np
from scipy.ndimage import gaussian_filter, map_coordinates

from lesionfield import phantoms
from lesionfield.model import Grid, Volume
from lesionfield.registration import transform_points


class Deformation:
    """A seeded rigid transform (up to 30 mm, 4°) plus three 200 to 300 mm waves of total `amplitude_mm`."""

    def __init__(self, seed, centre, amplitude_mm=6.0):
        self.rng = rng = np.random.default_rng(seed)
        self.rigid = phantoms.make_rigid_transform(rng.uniform(-30, 30, 3), rng.uniform(-4, 4, 3), centre)
        waves, amplitudes = rng.normal(size=(2, 3, 3))
        self.waves = 2 * np.pi * waves / np.linalg.norm(waves, axis=0) / rng.uniform(200, 300, 3)
        self.amplitudes = (
            amplitude_mm / np.sqrt(3) * amplitudes / np.linalg.norm(amplitudes, axis=1, keepdims=True)
        )
        self.phases = rng.uniform(0, 2 * np.pi, 3)

    def map_backward(self, points):
        """Map `points` of the simulated CT to the original CT."""
        points = transform_points(np.linalg.inv(self.rigid), points)
        return points + np.sin(points @ self.waves + self.phases) @ self.amplitudes

    def map_forward(self, points):
        """Map `points` of the original CT to the simulated CT, by fixed-point iteration."""
        estimate = transform_points(self.rigid, np.asarray(points, float))
        for _ in range(30):
            estimate += (points - self.map_backward(estimate)) @ self.rigid[:3, :3].T
        return estimate

    def simulate_ct(self, original, spacing_mm=(3.0, 1.3, 1.3), noise_hu=20.0):
        """Resample `original` through the deformation at `spacing_mm`, and add noise with SD `noise_hu`."""
        shape = np.ptp(original.grid.corners(), axis=0)[::-1] // spacing_mm
        grid = Grid.centred(transform_points(self.rigid, original.grid.centre), shape, spacing_mm)
        values, (rows, columns) = original.array.astype(np.float32), np.indices(grid.shape[1:])
        planes = []
        for index in range(grid.shape[0]):
            points = grid.to_patient(np.stack([np.full_like(rows, index), rows, columns], axis=-1))
            indices = np.moveaxis(original.grid.to_index(self.map_backward(points)), -1, 0)
            planes.append(map_coordinates(values, indices, order=1, mode="nearest"))
        noise = gaussian_filter(self.rng.standard_normal(grid.shape, np.float32), (0, 0.6, 0.6))
        return Volume(grid, np.clip(planes + noise_hu * noise / noise.std(), -1024, 3071).astype(np.int16))
