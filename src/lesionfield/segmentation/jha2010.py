"""The Gaussian mixture and Markov random field on DWI of Jha et al. (2010), doi:10.1109/SSIAI.2010.5483911.

On one slice, each pixel takes the class l that minimises equation 6:

    ln σₗ + (y − μₗ)² / (2σₗ²) + Σ V_C

The lesion is the seed's class, grown from the seed. Sections and equations are numbered as in the paper.
`docs/methods/jha2010.md` lists every departure from it.

>>> import lesionfield as lf
>>> from lesionfield import phantoms
>>> liver = phantoms.simulate_liver_dwi(size="small")
>>> truth = liver.truths[0]
>>> lesion = lf.segment(liver.scan, truth.click, box=truth.slice_box, method="jha2010")
>>> print(truth.dice(lesion.mask) > 0.8)
True
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from lesionfield.imageops.components import fill_holes, select_components
from lesionfield.model import Curve, Estimate, Prompt, Scan, Step, StepImage, Volume
from lesionfield.model.flags import Flag
from lesionfield.segmentation.kernels import icm
from lesionfield.segmentation.region import Region, compute_border_fraction
from lesionfield.segmentation.registry import check_ranges

_PEAK_CONTRAST = (
    0.7  # propagation stops if no pixel under the previous mask has this fraction of the contrast
)
_MAX_VOLUME_RATIO = 2.0  # between the masks at two b-values, in either direction

Pixel = tuple[int, int]


@dataclass(frozen=True)
class PropagationSettings:
    """The parameter of the propagation across slices.

    Attributes:
        min_contrast: A slice is included while its mask has this fraction of the best slice's contrast.
    """

    min_contrast: float = 0.55

    def __post_init__(self) -> None:
        check_ranges(self, min_contrast=(0, 1))


@dataclass(frozen=True)
class Settings(PropagationSettings):
    """The slice propagation parameter, plus the parameters of one slice's segmentation.

    Attributes:
        beta: The clique potential.
        iterations: The maximum number of ICM passes.
        min_classes: The minimum number of classes.
        max_classes: The maximum number of classes.
        bins: The bin count of the histogram that each mixture is compared with.
        window: The Gaussian window's SD, as a fraction of the box's side.
        max_windows: The maximum number of times that the window is applied.
        class_on_border: The maximum fraction of the box's border in the lesion's class.
        region_on_border: The maximum fraction of the box's border in the grown region.
    """

    beta: float = 0.15
    iterations: int = 10
    min_classes: int = 2
    max_classes: int = 3
    bins: int = 32
    window: float = 0.7
    max_windows: int = 5
    class_on_border: float = 0.2
    region_on_border: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        check_ranges(
            self,
            beta=(0, 10),
            iterations=(0, 1000),
            min_classes=(2, icm.MAX_CLASSES),
            max_classes=(self.min_classes, icm.MAX_CLASSES),
            bins=(4, 1024),
            window=(0.05, 10),
            max_windows=(0, 100),
            class_on_border=(0, 1),
            region_on_border=(0, 1),
        )


@dataclass(frozen=True, eq=False)
class SliceOutline:
    """A method's result on one slice.

    Attributes:
        mask: The lesion's pixels.
        is_settled: False if the method stopped before its convergence criterion was met.
        images: Intermediate images, by title. Integer images are class labels.
        curve: The criterion by which the result was selected.
    """

    mask: np.ndarray
    is_settled: bool = True
    images: Mapping[str, np.ndarray] = field(default_factory=dict)
    curve: Curve | None = None


SliceMethod = Callable[[np.ndarray, Pixel], SliceOutline]


def outline(scan: Scan, prompt: Prompt, settings: Settings) -> Estimate:
    """Segment the lesion on all its slices and at every b-value, from a box and a seed on one slice."""
    return segment_by_slices(scan, prompt, partial(segment_slice, settings=settings), settings)


# One slice: sections II.C to II.H


def segment_slice(image: np.ndarray, seed: Pixel, settings: Settings) -> SliceOutline:
    """Label, vote and grow from `seed`. While the lesion reaches the border, apply the window (II.G)."""
    windowed = image - min(image.min(), 0)  # the window would brighten negative values
    for window_count in range(settings.max_windows + 1):
        if window_count:
            windowed = windowed * create_gaussian_window(image.shape, seed, settings.window)
        labels, curve = _select_best_labels(scale_to_unit_range(windowed), settings)
        lesion_class = select_seed_class(labels, seed)
        is_settled = compute_border_fraction(lesion_class) <= settings.class_on_border
        if is_settled or window_count == settings.max_windows:
            region = grow_region(lesion_class, seed)
            if is_settled := is_settled and compute_border_fraction(region) <= settings.region_on_border:
                break
    images = {f"Gaussian windows applied: {window_count}": windowed, "Labels": labels}
    return SliceOutline(region, is_settled, images, curve)


def _select_best_labels(image: np.ndarray, settings: Settings) -> tuple[np.ndarray, Curve]:
    """Label `image` with the class count whose mixture is nearest to its histogram (section II.H)."""
    counts = tuple(range(settings.min_classes, settings.max_classes + 1))
    codes = np.zeros((len(counts), image.shape[0] + 2, image.shape[1] + 2), np.int32)
    divergences = []
    for count, labelled in zip(counts, codes, strict=True):
        classes = np.empty((count, 3))
        # Sections II.C to II.E: the mixture (equation 1) and the prior (2, 3), solved by ICM (6).
        icm.cluster_pixels(image, labelled, classes, settings.beta, settings.iterations)
        divergences.append(icm.compute_divergence(image, classes, settings.bins))  # equation 7
    curve = Curve("Number of classes", "Classes", "KL divergence", counts, tuple(divergences))
    return icm.decode_labels(codes[divergences.index(min(divergences))]), curve


def select_seed_class(labels: np.ndarray, seed: Pixel) -> np.ndarray:
    """Return the mask of the commonest class in the 3×3 square at `seed`; the brighter wins ties (II.F)."""
    row, column = seed
    votes = np.bincount(labels[max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2].ravel())
    return labels == len(votes) - 1 - int(votes[::-1].argmax())


def grow_region(allowed: np.ndarray, seed: Pixel) -> np.ndarray:
    """Return the `allowed` pixels that are 4-connected to the 3×3 square at `seed` (section II.F)."""
    row, column = max(seed[0] - 1, 0), max(seed[1] - 1, 0)
    return select_components(
        allowed, np.add(np.argwhere(allowed[row : seed[0] + 2, column : seed[1] + 2]), (row, column))
    )


def create_gaussian_window(shape: tuple[int, ...], seed: Pixel, width: float) -> np.ndarray:
    """Return a Gaussian that is 1 at `seed`, with SDs of `width` times `shape` (section II.G)."""
    rows, columns = (
        np.exp(-0.5 * ((np.arange(n) - centre) / (width * n)) ** 2)
        for n, centre in zip(shape, seed, strict=True)
    )
    return rows[:, None] * columns


def scale_to_unit_range(image: np.ndarray) -> np.ndarray:
    """Scale `image` to 0..1, in double precision."""
    shifted = np.subtract(image, image.min(), dtype=float, order="C")
    shifted /= shifted.max() or 1.0
    return shifted


# All slices and b-values, from one box and seed: section II.B


def segment_by_slices(
    scan: Scan, prompt: Prompt, method: SliceMethod, settings: PropagationSettings
) -> Estimate:
    """Run `method` on the clicked slice of the prompted image, then outwards until the lesion ends.

    The other b-images are segmented in the same box when their masks are first accessed.
    """
    region = Region.from_primary_image(scan, prompt)
    values = region.read(scan.bright_image(prompt.b))
    start, row, column = region.grid.nearest(region.click)
    clicked = method(values[start], (row, column))
    mask = _propagate_slices(values, start, clicked.mask, method, settings)

    def segment_other_b_images() -> dict[str, Volume]:
        masks = {}
        for image in scan.dwi:
            if image is not scan.b_image(prompt.b) and mask[start].any():
                other_values = image.volume.sample(region.grid)
                first = method(
                    other_values[start], _choose_seed(mask[start], _smooth_slice(other_values[start]))
                )
                other_mask = _propagate_slices(other_values, start, first.mask, method, settings)
                has_contrast = (
                    first.is_settled
                    and _measure_background_and_contrast(other_values[start], first.mask)[1] > 0
                )
                if (
                    has_contrast
                    and 1 / _MAX_VOLUME_RATIO <= other_mask.sum() / mask.sum() <= _MAX_VOLUME_RATIO
                ):
                    cropped_grid = scan.grid.crop(scan.grid.window_round(region.grid.corners()))
                    masks[image.name] = Volume(
                        cropped_grid, Volume(region.grid, other_mask).mask_on(cropped_grid)
                    ).trimmed(1)
        return masks

    def build_steps() -> list[Step]:
        grid = region.grid.crop((slice(start, start + 1), slice(None), slice(None)))
        contour = Volume(grid, mask[None, start])
        figures: list[Step] = [
            StepImage(title, Volume(grid, image[None]), contour, is_labels=image.dtype.kind in "iu")
            for title, image in {"The clicked slice": values[start], **clicked.images}.items()
        ]
        return figures + ([clicked.curve] if clicked.curve else [])

    flags = () if clicked.is_settled else (Flag.UNSETTLED(),)
    return region.estimate(mask, steps=build_steps, flags=flags, by_b=_LazyMasks(segment_other_b_images))


def _propagate_slices(
    values: np.ndarray, start: int, first: np.ndarray, method: SliceMethod, settings: PropagationSettings
) -> np.ndarray:
    """Propagate the mask `first` from slice `start` through `values`, seeding each slice from the last."""
    mask = np.zeros(values.shape, bool)
    mask[start] = fill_holes(first)
    background, first_contrast = _measure_background_and_contrast(values[start], mask[start])
    for step in (1, -1) if first_contrast > 0 else ():
        index, best_contrast = start + step, first_contrast
        while 0 <= index < len(values):
            smooth, previous_mask = _smooth_slice(values[index]), mask[index - step]
            if smooth[previous_mask].max() < background + _PEAK_CONTRAST * best_contrast:
                break
            slice_outline = method(values[index], _choose_seed(previous_mask, smooth))
            slice_mask = fill_holes(slice_outline.mask)
            contrast = _measure_background_and_contrast(values[index], slice_mask)[1]
            if not slice_outline.is_settled or contrast <= settings.min_contrast * best_contrast:
                break
            mask[index], best_contrast = slice_mask, max(best_contrast, contrast)
            index += step
    return mask


def _measure_background_and_contrast(image: np.ndarray, mask: np.ndarray) -> tuple[float, float]:
    """Return the mean of `image` outside `mask`, and the mean inside minus that background."""
    inside = image[mask]
    if inside.size in (0, image.size):
        return 0.0, 0.0
    total = inside.sum(dtype=float)
    background = (image.sum(dtype=float) - total) / (image.size - inside.size)
    return background, total / inside.size - background


def _smooth_slice(image: np.ndarray) -> np.ndarray:
    """Apply a 3×3 mean filter to `image`, with edge padding."""
    for _ in range(2):
        padded = np.concatenate((image[:1], image, image[-1:]))
        image = (padded[:-2] + padded[2:] + image).T
    return image / 9


def _choose_seed(mask: np.ndarray, smooth: np.ndarray) -> Pixel:
    """Return the most central pixel in the brighter half of `mask`, which avoids a dark core."""
    rows, columns = np.nonzero(mask)
    levels = smooth[rows, columns]
    bright = levels >= np.partition(levels, len(levels) // 2)[len(levels) // 2]
    rows, columns = rows[bright], columns[bright]
    central = ((rows - rows.sum() / len(rows)) ** 2 + (columns - columns.sum() / len(rows)) ** 2).argmin()
    return int(rows[central]), int(columns[central])


class _LazyMasks(Mapping[str, Volume]):
    """A mapping of masks that are computed on first access."""

    def __init__(self, compute_masks: Callable[[], dict[str, Volume]]) -> None:
        self._make = compute_masks

    @cached_property
    def _masks(self) -> dict[str, Volume]:
        return self._make()

    def __getitem__(self, name: str) -> Volume:
        return self._masks[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._masks)

    def __len__(self) -> int:
        return len(self._masks)
