"""An image on a grid, with optional lazy decoding."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from lesionfield.errors import Refusal
from lesionfield.model.grid import AXIAL, Grid, Window, find_bounding_box
from lesionfield.model.resampling import resample_array
from lesionfield.model.series import Series


class Voxels(Protocol):
    """An array, or anything that decodes a window of one on demand."""

    def __getitem__(self, window: Any, /) -> Any: ...


@dataclass(frozen=True, eq=False)
class Volume:
    """Voxel values on a grid. Images are numbers, masks are booleans.

    Attributes:
        grid: The voxel geometry.
        voxels: The values, as (slice, row, column). Read them with `read` or `array`, and never change them.
        series: The DICOM series that the image came from, if any.
        missing_slices: Slices of the grid that the series lacks. They contain placeholder values.
    """

    grid: Grid
    voxels: Voxels = field(repr=False)
    series: Series | None = field(default=None, repr=False)
    missing_slices: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if (shape := tuple(getattr(self.voxels, "shape", self.grid.shape))) != self.grid.shape:
            raise Refusal(
                "bad-volume",
                "voxels has shape {shape}, but grid has shape {expected}. Both are (slice, row, column).",
                shape=shape,
                expected=self.grid.shape,
            )

    @classmethod
    def from_numpy(
        cls, array: ArrayLike, spacing_mm: ArrayLike, origin: ArrayLike = (0, 0, 0), axes: ArrayLike = AXIAL
    ) -> Volume:
        """Give a 3-D array a geometry, so that it can be passed as an image or a mask. It is not copied.

        Args:
            array: The voxels, indexed (slice, row, column).
            spacing_mm: The voxel size in the same order.
            origin: The LPS position of voxel (0, 0, 0).
            axes: The LPS unit vector of each index. The default is axial: superior, posterior, left.
        """
        voxels = np.asarray(array)
        return cls(Grid.of(voxels.shape, spacing_mm, origin, axes), voxels)

    @property
    def array(self) -> np.ndarray:
        """All voxels, in their stored dtype. On a whole scan this decodes every slice: prefer `read`."""
        return np.asarray(self.voxels[self.grid.whole])

    def read(self, window: Window) -> np.ndarray:
        """Return the voxels in `window` as float32. Raise `Refusal` if any is not finite."""
        values = np.asarray(self.voxels[window], dtype=np.float32)
        if not np.isfinite(values).all():
            raise Refusal(
                "not-finite",
                "The image has {count} NaN or infinite values around the lesion. "
                "Replace them, or export it again.",
                count=int(np.count_nonzero(~np.isfinite(values))),
            )
        return values

    def crop(self, window: Window) -> Volume:
        """Return the voxels in `window` as an in-memory volume of the stored dtype."""
        return Volume(self.grid.crop(window), np.asarray(self.voxels[window]))

    def trimmed(self, margin: int = 0) -> Volume:
        """Crop a non-empty mask to its bounding box plus `margin` voxels."""
        return self.crop(find_bounding_box(self.array, margin))

    def sample(self, grid: Grid, *, nearest: bool = False, fill: float | None = None) -> np.ndarray:
        """Resample the image to `grid` as a new float32 array, decoding only the required region.

        Args:
            grid: The target grid.
            nearest: Use nearest-neighbour instead of linear interpolation.
            fill: The value outside this image's voxels. By default the edge is repeated.
        """
        window = self.grid.window_round(grid.corners())
        matrix, offset = self.grid.crop(window).index_map(grid)
        return resample_array(self.read(window), matrix, offset, grid.shape, nearest=nearest, fill=fill)

    def mask_on(self, grid: Grid) -> np.ndarray:
        """Resample this mask to `grid` by nearest neighbour. It is exact between crops of one grid."""
        return self.sample(grid, nearest=True, fill=0.0) > 0.5
