"""The region of interest of a method, and the conversion of its membership map to an `Estimate`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lesionfield.errors import Message, Refusal
from lesionfield.imageops.components import fill_holes, select_components_near
from lesionfield.model import Estimate, Grid, Prompt, Scan, Step, StepImage, Volume
from lesionfield.model.grid import find_bounding_box

CLICK_MM = 5.0  # the level at the click is taken within this distance
MAX_VOXELS = 150_000  # about 53 along each side of a box
VOXELS_RANGE = (1000, 20_000_000)


@dataclass(frozen=True, eq=False)
class Region:
    """The user's box on a grid whose first axis runs across slices, however the file stores its axes.

    Attributes:
        grid: The box's voxels.
        click: The click position, clamped to the range of the voxel centres.
    """

    grid: Grid
    click: np.ndarray

    @classmethod
    def from_prompt(cls, grid: Grid, prompt: Prompt, max_voxels: float = np.inf) -> Region:
        """Crop `grid` to the box of `prompt`, and downsample it if it exceeds `max_voxels`.

        A single-slice box is extended across slices by its width.
        """
        window, open_axis = list(prompt.box_window(grid)), prompt.open_axis(grid)
        if open_axis is not None:
            window[open_axis] = _compute_slice_range(grid, window, open_axis, prompt)
        box = grid.crop((window[0], window[1], window[2])).reoriented(
            first=grid.slice_axis if open_axis is None else open_axis
        )
        if box.size > max_voxels:
            box = box.respaced(_compute_coarse_spacing(box, max_voxels))
        return cls._from_grid(box, prompt)

    @classmethod
    def from_primary_image(cls, scan: Scan, prompt: Prompt) -> Region:
        """Crop the grid of the primary image of `scan` (for PET/CT, the PET) to the box of `prompt`."""
        region, grid = cls.from_prompt(scan.grid, prompt), scan.primary_image(prompt.b).grid
        if grid == scan.grid:
            return region
        box = grid.crop(grid.window_round(region.grid.corners()))
        return cls._from_grid(box.reoriented(first=box.slice_axis), prompt)

    @classmethod
    def _from_grid(cls, grid: Grid, prompt: Prompt) -> Region:
        return cls(grid, grid.to_patient(np.clip(grid.to_index(prompt.click), 0, np.array(grid.shape) - 1)))

    def read(self, volume: Volume) -> np.ndarray:
        """Sample `volume` on the region's grid. Raises `Refusal` if the values are constant."""
        values = volume.sample(self.grid)
        if values.min() == values.max():
            raise Refusal(
                "flat-image", "The image is flat inside the box. Put the box and the click on the lesion."
            )
        return values

    def get_values_near_click(self, values: np.ndarray, radius_mm: float) -> np.ndarray:
        """Return the `values` within `radius_mm` of the click, always including the clicked voxel."""
        window = self.grid.window_round(self.click, radius_mm)
        distances_mm = self.grid.crop(window).distances_mm(self.click)
        return values[window][distances_mm <= max(radius_mm, distances_mm.min()) + 1e-6]

    def estimate(
        self,
        degree: np.ndarray,
        level: float = 0.5,
        *,
        steps: Callable[[], Sequence[Step]] = tuple,
        flags: tuple[Message, ...] = (),
        by_b: Mapping[str, Volume] | None = None,
    ) -> Estimate:
        """Build an estimate from the component of `degree >= level` at the click, with its holes filled.

        A component far from the click is another structure, and is never substituted.

        Args:
            degree: The method's tumour membership in the box, 0..1.
            level: The threshold. It is mapped to 0.5, while 0 and 1 are preserved.
            steps: Creates the figures of the method's intermediate steps.
            flags: Warnings about the outline.
            by_b: The method's mask in each b-image.
        """
        above = degree >= level
        window = find_bounding_box(above, margin=2) if above.any() else self.grid.whole
        grid, above, membership = self.grid.crop(window), above[window], degree[window].astype(np.float32)
        if level != 0.5:
            membership = np.interp(membership, (0, level, 1), (0, 0.5, 1)).astype(np.float32)
        component = select_components_near(above, grid, [self.click]) & _is_near_component(
            above, grid, self.click
        )
        membership[above ^ component] = 0
        membership[fill_holes(component) ^ component] = 1
        return Estimate(Volume(grid, membership), flags, {} if by_b is None else by_b, steps)

    def create_figure(
        self, title: str, values: np.ndarray, outline: np.ndarray | None = None, *, is_labels: bool = False
    ) -> StepImage:
        """Create a figure of `values` in the box, with the contour of the mask `outline`."""
        contour = None if outline is None else Volume(self.grid, outline)
        return StepImage(title, Volume(self.grid, values), contour, is_labels)


def _is_near_component(mask: np.ndarray, grid: Grid, point: np.ndarray) -> bool:
    """Return whether `point` is in `mask`, or in the bounding box of its nearest component (a cold core)."""
    if not mask.any():
        return False
    if grid.contains(point) and mask[grid.nearest(point)]:
        return True
    nearest = grid.crop(find_bounding_box(select_components_near(mask, grid, [point])))
    excess_voxels = (
        np.abs(nearest.to_index(point) - (np.array(nearest.shape) - 1) / 2) - np.array(nearest.shape) / 2
    )
    return bool((excess_voxels * nearest.spacing_mm <= CLICK_MM).all())


def compute_border_fraction(mask: np.ndarray) -> float:
    """Return the fraction of the border voxels (or pixels) of the array `mask` that are set."""
    inner = mask[tuple(slice(1, -1) if n > 2 else slice(None) for n in mask.shape)]
    return float((np.count_nonzero(mask) - np.count_nonzero(inner)) / max(mask.size - inner.size, 1))


def _compute_slice_range(grid: Grid, window: list[slice], axis: int, prompt: Prompt) -> slice:
    widths_mm = [(side.stop - side.start) * step for side, step in zip(window, grid.spacing_mm, strict=True)]
    half_slice_count = max((sum(widths_mm) - widths_mm[axis]) / 4 / grid.spacing_mm[axis], 1)
    prompt_indices = grid.to_index([*(prompt.box or ()), prompt.click])[:, axis]
    start, stop = (
        round(prompt_indices.min() - half_slice_count),
        round(prompt_indices.max() + half_slice_count) + 1,
    )
    return slice(max(start, 0), min(stop, grid.shape[axis]))


def _compute_coarse_spacing(grid: Grid, voxel_count: float) -> np.ndarray:
    """Return the spacing at which `grid` has about `voxel_count` voxels, coarsening the finest axes first."""
    spacing = np.sort(grid.spacing_mm)
    voxel_mm3 = spacing.prod() * grid.size / voxel_count
    min_spacing = min((voxel_mm3 / spacing[n:].prod()) ** (1 / n) for n in (1, 2, 3))
    return np.maximum(grid.spacing_mm, min_spacing)
