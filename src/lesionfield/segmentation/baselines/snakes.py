"""An active contour (Kass, Witkin and Terzopoulos 1988) initialised around the seed, on scikit-image."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from skimage.draw import polygon2mask
from skimage.filters import gaussian, sobel
from skimage.segmentation import active_contour
from skimage.transform import resize

from lesionfield.model import Estimate, Prompt, Scan
from lesionfield.segmentation.jha2010 import (
    Pixel,
    PropagationSettings,
    SliceOutline,
    scale_to_unit_range,
    segment_by_slices,
)
from lesionfield.segmentation.registry import check_ranges

_POINT_COUNT = 32
_SIDE_PIXELS = 32  # the slice is resized to this, so that no setting depends on the box's size


@dataclass(frozen=True)
class Settings(PropagationSettings):
    """The slice propagation parameters, plus those of the active contour.

    Attributes:
        radius: The radius of the initial ellipse, as a fraction of the box's side.
        blur: The SD of the blur before edge detection, as a fraction of the box's side.
        tension: The weight of stretching (α).
        stiffness: The weight of bending (β).
        iterations: The maximum number of iterations.
    """

    radius: float = 0.27
    blur: float = 0.03
    tension: float = 0.02
    stiffness: float = 0.3
    iterations: int = 60

    def __post_init__(self) -> None:
        super().__post_init__()
        check_ranges(
            self,
            radius=(0.02, 0.5),
            blur=(0, 0.5),
            tension=(0, 100),
            stiffness=(0, 100),
            iterations=(1, 10_000),
        )


def outline(scan: Scan, prompt: Prompt, settings: Settings) -> Estimate:
    """Segment the lesion slice by slice, inside the box of `prompt`."""
    return segment_by_slices(scan, prompt, partial(segment_slice, settings=settings), settings)


def segment_slice(image: np.ndarray, seed: Pixel, settings: Settings) -> SliceOutline:
    """Fit an active contour to the edges of `image`, starting from an ellipse around `seed`."""
    shape = np.array(image.shape)
    smooth = gaussian(image, settings.blur * shape, preserve_range=True)
    edges = scale_to_unit_range(
        sobel(resize(smooth, (_SIDE_PIXELS, _SIDE_PIXELS), order=1, preserve_range=True))
    )
    angles = np.linspace(0, 2 * np.pi, _POINT_COUNT, endpoint=False)
    ellipse = (
        np.add(seed, 0.5) / shape + settings.radius * np.c_[np.sin(angles), np.cos(angles)]
    ) * _SIDE_PIXELS
    contour = active_contour(
        edges,
        np.clip(ellipse - 0.5, 0, _SIDE_PIXELS - 1),
        alpha=settings.tension,
        beta=settings.stiffness,
        w_line=1,
        w_edge=0,
        gamma=0.3,
        max_num_iter=settings.iterations,
    )
    mask = polygon2mask(image.shape, (contour + 0.5) / _SIDE_PIXELS * shape - 0.5)
    return SliceOutline(mask, images={"Edges": resize(edges, image.shape, order=1)})
