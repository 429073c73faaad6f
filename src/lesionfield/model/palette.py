"""Contour colours and image colour maps."""

import numpy as np

Colour = tuple[int, int, int]

# Cool colours come first: they contrast with the red and yellow of the PET colour map.
_LABEL_COLOURS: tuple[Colour, ...] = (
    (34, 211, 238),
    (126, 231, 90),
    (232, 121, 249),
    (96, 150, 255),
    (45, 212, 160),
    (255, 128, 160),
    (178, 150, 255),
    (250, 214, 60),
)


def get_label_colour(label: int) -> Colour:
    """Return the colour of the 1-based `label`, as used in every figure, page and export."""
    return _LABEL_COLOURS[(label - 1) % len(_LABEL_COLOURS)]


def get_css_colour(label: int, *, on_white: bool = False) -> str:
    """Return the colour of `label` as "#rrggbb", darkened for thin lines if `on_white`."""
    return "#" + bytes(round(channel * (0.7 if on_white else 1)) for channel in get_label_colour(label)).hex()


def _build_colour_map(*stops: Colour) -> np.ndarray:
    positions = np.linspace(0, 255, len(stops))
    return (
        np.transpose([np.interp(range(256), positions, channel) for channel in np.transpose(stops)])
        .round()
        .astype("u1")
    )


GREY = _build_colour_map((0, 0, 0), (255, 255, 255))
HEAT = _build_colour_map((40, 0, 20), (170, 20, 30), (240, 100, 10), (255, 195, 40), (255, 252, 215))
