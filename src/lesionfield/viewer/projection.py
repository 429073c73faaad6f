"""The maximum-intensity projection, from any side of the patient."""

import numpy as np

from lesionfield.model import Grid, Point, Volume
from lesionfield.model.grid import to_point

_MAX_VOXELS = 256  # along each axis


class Projection:
    """A MIP along horizontal rays. At 0° they run from front to back, and at 90° from left to right.

    The image is centred on the frame. It has the frame's height, and its longer horizontal side as width.
    """

    def __init__(self, image: Volume, frame: Grid, padding: float = 0.0) -> None:
        extent_mm = np.multiply(frame.shape, frame.spacing_mm)
        self._width_mm = max(extent_mm[1:])
        self._grid = frame.respaced(np.maximum(min(image.grid.spacing_mm), extent_mm / _MAX_VOXELS))
        height, depth, width = self._grid.shape
        # Head-to-foot columns are contiguous, so that a ray gathers whole columns. The last one is zero.
        # Values are quantised to 16 bits above `padding`, which halves memory and rendering time.
        self._columns = np.zeros((depth * width + 1, height), np.uint16)
        maximum = max(float(part.astype(np.float32).max()) for part in image.array)
        self._padding, self._step = padding, max(maximum - padding, 1e-9) / (2**16 - 1)
        for start in range(0, height, 16):
            slab = self._grid.crop((slice(start, start + 16), *self._grid.whole[1:]))
            steps = (image.sample(slab, fill=padding).clip(padding, maximum) - padding) / self._step
            self._columns[:-1, start : start + 16] = steps.reshape(slab.shape[0], -1).T

    def render_image(self, degrees: float) -> np.ndarray:
        """Return the maximum along each ray at the angle `degrees`, in rows from head to foot."""
        first, *others = self._compute_rays(degrees)
        maximum = self._columns[first]
        for step in others:
            np.maximum(maximum, self._columns[step], out=maximum)
        return maximum.T * self._step + self._padding

    def locate_maximum(self, degrees: float, x_mm: float, y_mm: float) -> Point:
        """Return the position of the maximum on the ray at (`x_mm`, `y_mm`) from the top left corner."""
        rays, height = self._compute_rays(degrees), self._grid.shape[0]
        ray = rays[:, int(np.clip(x_mm / self._width_mm * rays.shape[1], 0, rays.shape[1] - 1))]
        slice_index = int(np.clip(y_mm / self._grid.spacing_mm[0], 0, height - 1))
        column = min(ray[self._columns[ray, slice_index].argmax()], len(self._columns) - 2)
        return to_point(self._grid.to_patient((slice_index, *divmod(column, self._grid.shape[2]))))

    def _compute_rays(self, degrees: float) -> np.ndarray:
        """Return the column index at each step (first index) along each ray (second index)."""
        _, depth, width = self._grid.shape
        count = round(self._width_mm / min(self._grid.spacing_mm[1:]))
        line_mm = ((np.arange(count) + 0.5) / count - 0.5) * self._width_mm
        along, across = line_mm[:, None], line_mm[None]
        sin, cos = np.sin(np.radians(degrees)), np.cos(np.radians(degrees))
        row = np.floor((across * sin + along * cos) / self._grid.spacing_mm[1] + depth / 2 + 1e-6)
        column = np.floor((across * cos - along * sin) / self._grid.spacing_mm[2] + width / 2 + 1e-6)
        inside = (row >= 0) & (row < depth) & (column >= 0) & (column < width)
        return np.where(inside, row * width + column, depth * width).astype(np.intp)
