"""The network's input tensor. Training and inference both build it here.

The network operates on cells of 2 × 2 × 2 voxels. Each of the four image slots takes eight channels, one per
voxel of the cell. The prompt and the scan's metadata take the channels that `Channel` lists.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, IntEnum
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lesionfield.imageops.antialiasing import sample_antialiased
from lesionfield.model import Grid, Modality, Scan, Volume

Floats = NDArray[Any]
"""An array of float32. NumPy's stubs widen the dtype in arithmetic with Python floats."""

CHANNEL_COUNT = 60
SURVEY_WIDTH_MM = {Modality.PET: 192.0, Modality.CT: 150.0, Modality.DWI: 100.0, Modality.ADC: 100.0}
"""The side of the widest cube that the search uses before the lesion's size is known."""
POINT_SIGMAS_VOXELS = (1.4, 4.0)
POINT_AMPLITUDE = 3.0

_MIN_HU = -1024.0
_SOFT_TISSUE_HU = (-30, 150)
_THICK_SLICE_RATIO = 1.3


class Channel(IntEnum):
    """The first channel of each group after the image slots. Stored models depend on these indices."""

    OUTSIDE_SCAN = 32
    CLICK = 33
    POINTS = 34  # inside, then outside, each at both `POINT_SIGMAS_VOXELS`
    DRAFT = 38
    BOX_DEPTH = 39  # per axis
    BOX_IS_CLOSED = 42  # per axis
    OUTSIDE_BOX = 45
    HAS_IMAGE = 46  # PET, CT, DWI
    LOG_SPACING = 49  # per axis
    LOG_UPSAMPLING = 52  # through-plane and in-plane, of the anatomical and of the primary image
    NEIGHBOURS = 56
    EXTENT = 57  # part, whole
    HAS_ADC = 59


@dataclass(frozen=True)
class Images:
    """PET, CT, both, DWI or an ADC map in mm²/s. `low_b` is an image with a lower b-value than `dwi`."""

    pet: Volume | None = None
    ct: Volume | None = None
    dwi: Volume | None = None
    low_b: Volume | None = None
    adc: Volume | None = None

    @classmethod
    def list_views(cls, scan: Scan, b: float | None = None, *, supports_adc: bool = True) -> list[Images]:
        """Return the image combinations with which a scan is given to the network.

        A DWI's prompted image is paired with the lowest b-value, with the next lower one, and with none,
        because the patient moves between b-values. Other scans have one view. Without `supports_adc`, an ADC
        map is converted to a synthetic DWI.
        """
        if scan.pet or scan.ct:
            return [cls(pet=scan.pet, ct=scan.ct)]
        if supports_adc and not scan.dwi:
            return [cls(adc=scan.adc)]
        unpaired = cls(dwi=scan.bright_image(b))
        lower = [image.volume for image in scan.dwi if image.b < scan.b_image(b).b]
        partners = lower if len(lower) < 2 else [lower[0], lower[-1]]
        return [*(replace(unpaired, low_b=volume) for volume in partners), unpaired]

    @property
    def by_name(self) -> dict[str, Volume]:
        """The available images by field name, the primary one first."""
        names = ("pet", "dwi", "adc", "ct", "low_b")
        return {name: image for name in names if (image := getattr(self, name))}

    @property
    def modality(self) -> Modality:
        """The modality of the primary image."""
        return next(modality for modality in Modality if getattr(self, modality.key))

    @property
    def primary(self) -> Volume:
        """The image with the highest lesion contrast."""
        return getattr(self, self.modality.key)

    @property
    def anatomical(self) -> Volume:
        """The image with the highest resolution."""
        return self.ct or self.primary

    @property
    def axes(self) -> np.ndarray:
        """The axes of every cube: the scan's axes nearest to z, y and x, with a thick-slice axis first."""
        return _get_cube_axes(self.anatomical.grid)

    @cached_property
    def spacings_mm(self) -> np.ndarray:
        """The voxel spacings of the anatomical and the primary image, along `axes`."""
        grid = self.anatomical.grid
        return np.array([_project_grid(image.grid, grid)[0] for image in (self.anatomical, self.primary)])

    @cached_property
    def field_of_view(self) -> np.ndarray:
        """Two opposite corners of the intersection of the images' bounding boxes along `axes`."""
        projected = [_project_grid(image.grid, self.anatomical.grid) for image in self.by_name.values()]
        _, lows_mm, highs_mm = np.stack(projected, axis=1)
        return np.array([lows_mm.max(axis=0), highs_mm.min(axis=0)]) @ self.axes

    def clip(self, positions: ArrayLike) -> np.ndarray:
        """Return the nearest positions in the field of view."""
        return np.clip(np.asarray(positions) @ self.axes.T, *self.field_of_view @ self.axes.T) @ self.axes

    def sample(self, name: str, cube: Grid) -> Floats:
        """Resample one image to `cube`. Thick slices are not blended, so each gets its own prediction."""
        floor = _MIN_HU if name == "ct" else 0.0
        return sample_antialiased(getattr(self, name), cube, floor=floor, thick_slices=name != "pet")


@lru_cache(maxsize=16)
def _get_cube_axes(grid: Grid) -> np.ndarray:
    is_thick = max(grid.spacing_mm) > _THICK_SLICE_RATIO * sorted(grid.spacing_mm)[1]
    return np.array(grid.reoriented(first=grid.slice_axis if is_thick else None).axes)


@lru_cache(maxsize=16)
def _project_grid(grid: Grid, anatomical: Grid) -> np.ndarray:
    """Return the spacing, lower bound and upper bound of `grid` in mm along the cube's axes."""
    axes = _get_cube_axes(anatomical)
    corners_mm = grid.corners(outer=True) @ axes.T
    return np.array([np.take(grid.spacing_mm, grid.axes_along(axes)), corners_mm.min(0), corners_mm.max(0)])


def make_survey_cube(modality: Modality, side: int, axes: ArrayLike) -> Grid:
    """Return the cube of `SURVEY_WIDTH_MM` with `side` voxels per axis, centred on the origin."""
    return Grid.centred((0, 0, 0), (side,) * 3, (SURVEY_WIDTH_MM[modality] / side,) * 3, axes)


class Extent(Enum):
    """The requested interpretation of an ambiguous click, such as one node or its cluster."""

    LIKELIEST = 0
    PART = -1
    WHOLE = 1


@dataclass(frozen=True)
class Guidance:
    """The prompt as the network receives it. Positions are in patient coordinates.

    Attributes:
        click: A point in the lesion.
        box: Two opposite corners of a box that contains the lesion.
        open_axis: The cube axis along which the box does not bound the lesion.
        neighbours: Points in other lesions.
        extent: The requested interpretation of the click.
        draft: The current membership, which `inside` and `outside` correct.
        inside: Corrective points in the lesion.
        outside: Corrective points outside it.
    """

    click: np.ndarray
    box: np.ndarray | None = None
    open_axis: int | None = None
    neighbours: tuple[np.ndarray, ...] = ()
    extent: Extent = Extent.LIKELIEST
    draft: Volume | None = None
    inside: tuple[np.ndarray, ...] = ()
    outside: tuple[np.ndarray, ...] = ()

    @property
    def closed_axes(self) -> list[int]:
        """The cube axes along which the box bounds the lesion."""
        return [] if self.box is None else [axis for axis in range(3) if axis != self.open_axis]


def build_input(images: Images, guidance: Guidance, cube: Grid) -> Floats:
    """Return the network's input, with shape (channel, cell, cell, cell)."""
    channels = np.zeros((CHANNEL_COUNT, *(side // 2 for side in cube.shape)), np.float32)
    for slot, image in _build_image_slots(images, guidance.click, cube).items():
        channels[8 * slot : 8 * slot + 8] = to_cells(image)
    upsampling = np.log(np.maximum(images.spacings_mm / cube.spacing_mm, 1)).tolist()
    groups: dict[int, Sequence[Floats | float]] = {
        Channel.OUTSIDE_SCAN: [1 - _rasterise_box(_compute_depths(images.field_of_view, cube))],
        Channel.CLICK: [_rasterise_points([guidance.click], cube, 1.6)],
        Channel.POINTS: [
            _rasterise_points(points, cube, sigma)
            for points in (guidance.inside, guidance.outside)
            for sigma in POINT_SIGMAS_VOXELS
        ],
        Channel.DRAFT: [_encode_draft(guidance.draft, cube)] if guidance.draft else [],
        Channel.BOX_DEPTH: _encode_box(guidance, cube),
        Channel.HAS_IMAGE: [image is not None for image in (images.pet, images.ct, images.dwi)],
        Channel.LOG_SPACING: np.log(np.divide(cube.spacing_mm, 2)).tolist(),
        Channel.LOG_UPSAMPLING: [value for z, y, x in upsampling for value in (z, (y + x) / 2)],
        Channel.NEIGHBOURS: [_rasterise_points(guidance.neighbours, cube, 2.2)],
        Channel.EXTENT: [guidance.extent is Extent.PART, guidance.extent is Extent.WHOLE],
        Channel.HAS_ADC: [images.adc is not None],
    }
    for first, group in groups.items():
        for index, values in enumerate(group, first):
            channels[index] = values
    return channels


def to_cells(voxels: Floats) -> Floats:
    """Convert a cube of voxels to eight channels of cells (space-to-depth)."""
    n = len(voxels) // 2
    return voxels.reshape(n, 2, n, 2, n, 2).transpose(1, 3, 5, 0, 2, 4).reshape(8, n, n, n)


def to_voxels(cells: Floats) -> Floats:
    """Invert `to_cells`."""
    n = cells.shape[-1]
    return cells.reshape(2, 2, 2, n, n, n).transpose(3, 0, 4, 1, 5, 2).reshape(2 * n, 2 * n, 2 * n)


def _build_image_slots(images: Images, click: np.ndarray, cube: Grid) -> dict[int, np.ndarray]:
    """Slots 0 and 1 hold the PET or DWI, and slots 2 and 3 the CT or low-b image. An ADC map takes all."""
    slots: dict[int, np.ndarray] = {}
    near_click = tuple(slice(max(index - 2, 0), index + 3) for index in cube.nearest(click))
    for name in images.by_name:
        values = images.sample(name, cube)
        if name == "ct":
            slots[2] = (np.clip(values, -1000, 700) + 200) / 400
            slots[3] = 1.5 * np.tanh((values - 20) / 90)
            if not images.pet:
                slots[0] = _compute_hu_similarity(values, values[near_click])
        elif name == "adc":
            adc = np.minimum(1000 * values, 3.2)  # in µm²/ms, up to that of free water
            slots[0] = -_normalise_signal(adc)[0]
            slots[1] = 1.5 * np.tanh((float(adc[near_click].mean()) - adc) / 0.3 + 0.5)
            slots[2] = (1.2 - adc) / 0.6
            slots[3] = np.maximum(1 - adc / 0.3, 0)  # scanners write 0 where there is no signal to fit
        else:
            first = 2 if name == "low_b" else 0
            slots[first], slots[first + 1] = _normalise_signal(values)
    return slots


def _compute_hu_similarity(hu: Floats, click_hu: Floats) -> Floats:
    """Return 1 at the median soft-tissue density of `click_hu`, falling to 0.5 at a difference of 22 HU."""
    soft_hu = click_hu[(click_hu > _SOFT_TISSUE_HU[0]) & (click_hu < _SOFT_TISSUE_HU[1])]
    return 1 / (1 + ((hu - (float(np.median(soft_hu)) if soft_hu.size else 35.0)) / 22) ** 2)


def _normalise_signal(values: Floats) -> tuple[Floats, Floats]:
    """Return the standard score and the log ratio of a signal, relative to its centre-weighted mean."""
    values, weights = values / np.float32(max(float(values.max()), 1e-30)), _get_centre_weights(len(values))
    # Not `@`: BLAS splits a long dot product among its threads, so the rounding depends on their count.
    mean = float((values.ravel() * weights).sum()) + 1e-6
    centred = values - mean
    deviation = float(np.sqrt(((centred * centred).ravel() * weights).sum())) + 0.02 * mean
    return 4 * np.tanh(centred / (4 * deviation)), np.log(values / mean + 0.03)


@cache
def _get_centre_weights(side: int) -> Floats:
    profile = np.exp(-0.5 * ((np.arange(side) - (side - 1) / 2) / (3 / 16 * side)) ** 2)
    return _multiply_profiles(np.tile(profile / profile.sum(), (3, 1))).ravel()


def _get_cell_centres(cube: Grid) -> np.ndarray:
    return np.arange(0.5, cube.shape[0], 2)


def _multiply_profiles(profiles: np.ndarray) -> Floats:
    """Return the outer product of one 1-D profile per axis."""
    first, second, third = profiles.astype(np.float32)
    return first[:, None, None] * (second[:, None] * third)


def _compute_depths(corners: np.ndarray, cube: Grid) -> np.ndarray:
    """Return, per axis, the signed depth in voxels of each layer of cells in the box between `corners`."""
    low, high = np.sort(cube.to_index(corners), axis=0)[..., None]
    return np.minimum(_get_cell_centres(cube) - low, high - _get_cell_centres(cube))


def _rasterise_box(depths_voxels: np.ndarray) -> Floats:
    return _multiply_profiles(np.clip(0.5 + depths_voxels / 2, 0, 1))


def _rasterise_points(points: Sequence[np.ndarray], cube: Grid, sigma_voxels: float) -> Floats | float:
    """Return the maximum of one Gaussian per point."""
    heatmap: Floats | float = 0.0
    for point in points:
        offsets = (_get_cell_centres(cube) - cube.to_index(point)[:, None]) / sigma_voxels
        gaussian = _multiply_profiles(np.exp(-np.minimum(0.5 * offsets**2, 20)))
        heatmap = np.maximum(heatmap, POINT_AMPLITUDE * gaussian)
    return heatmap


def _encode_draft(draft: Volume, cube: Grid) -> Floats:
    cells = Grid.centred(cube.centre, np.divide(cube.shape, 2), np.multiply(cube.spacing_mm, 2), cube.axes)
    return 2 * sample_antialiased(draft, cells, extend=False) - 0.5


def _encode_box(guidance: Guidance, cube: Grid) -> list[Floats | float]:
    """Return the channels from `Channel.BOX_DEPTH` to `Channel.OUTSIDE_BOX`."""
    channels: list[Floats | float] = [0.0] * 7
    if guidance.box is not None:
        depths = _compute_depths(guidance.box, cube)
        widths = np.maximum(np.ptp(cube.to_index(guidance.box), axis=0), 1e-3)
        for axis in guidance.closed_axes:
            profile = np.maximum(5 * depths[axis] / widths[axis] - 1, -2)
            channels[axis], channels[3 + axis] = profile.reshape((-1,) + (1,) * (2 - axis)), 0.5
        if guidance.open_axis is not None:
            depths[guidance.open_axis] = np.inf
        channels[6] = 1 - _rasterise_box(depths)
    return channels
