"""The body's outline on a PET: the midline, and the anterior and posterior skin of each slice."""

from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from lesionfield.model import Grid, Volume
from lesionfield.model.grid import find_bounding_box

STEP_MM = 5.0
SKIN_SUV = 0.17  # between fat and the scatter in air
_MIN_WIDTH_MM = 300  # a narrower image is a crop, whose centre is not the body's

_body_cache: WeakKeyDictionary[Volume, Body] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Body:
    """A PET, smoothed on axial voxels of `STEP_MM`, and the body's outline in each slice.

    Attributes:
        suv: Its indices increase towards the head, the back and the patient's left.
        midline_mm: The x of each slice's centre.
        front_mm: The y of its anterior skin.
        back_mm: The y of its posterior skin.
        is_full_width: Whether the image is wide enough to contain a trunk.
    """

    grid: Grid
    suv: np.ndarray
    midline_mm: np.ndarray
    front_mm: np.ndarray
    back_mm: np.ndarray
    is_full_width: bool

    @cached_property
    def heights_mm(self) -> np.ndarray:
        """The z of each slice."""
        return self.grid.origin[2] + STEP_MM * np.arange(self.grid.shape[0])

    def to_body(self, positions: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return the mm left of the midline, and the depth from 0 (anterior) to 1 (posterior)."""
        x, y, z = np.moveaxis(np.asarray(positions, float), -1, 0)
        midline, front, back = self._interpolate_outline(z)
        return x - midline, (y - front) / np.maximum(back - front, STEP_MM)

    def to_patient(self, left_mm: ArrayLike, depth: ArrayLike, z_mm: ArrayLike) -> np.ndarray:
        """The inverse of `to_body`, for arguments that broadcast."""
        midline, front, back = self._interpolate_outline(z_mm)
        return np.stack(np.broadcast_arrays(midline + left_mm, front + depth * (back - front), z_mm), axis=-1)

    def _interpolate_outline(self, z_mm: ArrayLike) -> list[np.ndarray]:
        lines = (self.midline_mm, self.front_mm, self.back_mm)
        return [np.interp(np.asarray(z_mm), self.heights_mm, line) for line in lines]


def get_body(pet: Volume) -> Body:
    """Return the `Body` of a PET in SUV. The last one is cached."""
    if (body := _body_cache.get(pet)) is None:
        _body_cache.clear()  # a course keeps many scans in memory
        is_full_width = np.ptp(pet.grid.corners()[:, 0]) >= _MIN_WIDTH_MM
        body = _body_cache[pet] = outline_body(resample_pet(pet), is_full_width=bool(is_full_width))
    return body


def resample_pet(pet: Volume) -> Volume:
    """Resample a PET on axial voxels of `STEP_MM`, without the air around the body."""
    pet = Volume(pet.grid, pet.array)
    extent_mm = np.ptp(pet.grid.corners(), axis=0)[::-1]
    tissue = pet.array > 2 * SKIN_SUV
    tissue &= tissue.sum(axis=pet.grid.axial_axis, keepdims=True, dtype=np.int16) > 5  # not noise in air
    corners = (pet.grid.crop(find_bounding_box(tissue)) if tissue.any() else pet.grid).corners()
    grid = Grid.centred(pet.grid.centre, extent_mm // STEP_MM + 1, [STEP_MM] * 3)
    grid = grid.crop((slice(None), *grid.window_round(corners, 3 * STEP_MM)[1:]))
    return Volume(grid, pet.sample(grid))


def outline_body(pet: Volume, *, is_full_width: bool) -> Body:
    """Find the outline in a PET from `resample_pet`."""
    grid, suv = pet.grid, _smooth_noise(pet.array)
    x, y = (grid.origin[axis] + STEP_MM * np.arange(grid.shape[2 - axis]) for axis in (0, 1))
    inside = (suv > SKIN_SUV).astype(np.float32)
    weights = inside.sum(axis=1) ** 4 + 1e-6  # so that an arm hardly moves the midline
    midline = _median_filter(weights @ x / weights.sum(axis=1))
    columns = (np.abs(x - midline[:, None]) < 50).astype(np.float32)
    is_central = (inside @ columns[..., None])[..., 0] > columns.sum(axis=1)[:, None] / 3
    edges = y[is_central.argmax(axis=1)], y[::-1][is_central[:, ::-1].argmax(axis=1)]
    front, back = (_median_filter(np.where(is_central.any(axis=1), edge, y.mean())) for edge in edges)
    return Body(grid, suv, midline, front, back, is_full_width)


def _smooth_noise(suv: np.ndarray) -> np.ndarray:
    """Apply a three-tap filter along each axis. On a whole body it is ten times as fast as `blur`."""
    suv = np.maximum(suv, 0, dtype=np.float32)
    for axis in range(3):
        lines = suv.swapaxes(0, axis)
        flow = lines[1:] - lines[:-1]
        flow *= 0.14
        lines[:-1] += flow
        lines[1:] -= flow
    return suv


def _median_filter(line: np.ndarray) -> np.ndarray:
    """Return the running median over nine slices."""
    return np.sort(sliding_window_view(np.pad(line, 4, "edge"), 9), axis=1)[:, 4]
