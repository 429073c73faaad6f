"""Margin specifications, and the target volumes that a chain of margins produces."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from lesionfield.errors import Refusal
from lesionfield.imageops.margins import Solid
from lesionfield.io.labels import unite_masks
from lesionfield.model import Grid, Volume
from lesionfield.model.flags import Flag
from lesionfield.model.roi import Roi, parse_target_kind
from lesionfield.planning.skin import segment_body

MarginOptions = Mapping[str, Any] | Iterable[str] | str

MAX_MARGIN_MM = 100.0
_MAX_OBLIQUITY_DEGREES = 5.0
_COLOURS = {"CTV": (255, 170, 60), "ITV": (255, 230, 90), "PTV": (255, 80, 80)}
_DEFAULT_COLOUR = (200, 200, 200)


class Margin(NamedTuple):
    """One step of a chain of margins.

    Attributes:
        name: The name of the resulting structure.
        size_mm: For x, y and z, the margins in the negative and positive direction: R, L, A, P, I, S.
        skin_depth_mm: The minimum distance of the structure from the skin, or None to ignore the skin.
    """

    name: str
    size_mm: np.ndarray
    skin_depth_mm: float | None = None

    @property
    def derivation(self) -> str:
        """The margin in its shortest notation."""
        sizes = self.size_mm.ravel() if np.ptp(self.size_mm, axis=1).any() else self.size_mm[:, 0]
        text = "margin of " + ",".join(f"{mm:g}" for mm in (sizes if np.ptp(sizes) else sizes[:1])) + " mm"
        depth = f"{self.skin_depth_mm:g} mm " if self.skin_depth_mm else ""
        return text if self.skin_depth_mm is None else f"{text}, {depth}inside the skin"


def parse_margins(margin: MarginOptions, inside_skin: MarginOptions = ()) -> list[Margin]:
    """Parse the `margin` and `inside_skin` options of `structures`."""
    margins: dict[str, Margin] = {}
    for name, text, sizes in _parse_options(margin):
        if not name or len(sizes) not in (1, 3, 6) or not np.abs(sizes).max() <= MAX_MARGIN_MM:
            raise Refusal(
                "bad-margin",
                "A margin must be NAME=MM, NAME=LR,AP,SI or NAME=R,L,A,P,I,S, from -{most:g} to {most:g} mm "
                "with a decimal point, got {given!r}.",
                most=MAX_MARGIN_MM,
                given=text,
            )
        if name in margins:
            raise Refusal("same-name", "Two margins are named {name!r}. Use unique names.", name=name)
        margins[name] = Margin(name, np.repeat(sizes, 6 // len(sizes)).reshape(3, 2))
    for name, text, depths in _parse_options(inside_skin, default="0"):
        if name not in margins or len(depths) != 1 or not 0 <= depths[0] <= MAX_MARGIN_MM:
            raise Refusal(
                "bad-margin",
                "A skin limit must be NAME or NAME=MM, with the name of a margin ({names}) and from 0 to "
                "{most:g} mm, got {given!r}.",
                names=", ".join(margins) or "none was given",
                most=MAX_MARGIN_MM,
                given=text,
            )
        margins[name] = margins[name]._replace(skin_depth_mm=float(depths[0]))
    return list(margins.values())


def _parse_options(options: MarginOptions, default: str = "") -> Iterator[tuple[str, str, np.ndarray]]:
    """Yield the name, text and numbers (NaN if invalid) of each of `options`. A bare name gets `default`."""
    for option in [options] if isinstance(options, str) else options:
        if isinstance(options, Mapping):
            name, value, text = str(option), options[option], f"{option}={options[option]}"
        else:
            text = str(option)
            name, value = text.rsplit("=", 1) if "=" in text else (text, default)
        try:
            numbers = np.array(value.split(",") if isinstance(value, str) else value, float).ravel()
        except TypeError, ValueError:
            numbers = np.array([math.nan])
        yield name.strip(), text, numbers


def build_itv(masks: Sequence[Volume], grid: Grid, phase_count: int) -> Roi:
    """Build the union on `grid` of `masks`, the lesions on the planning image and in `phase_count` phases."""
    union = _unite_on_crop(masks, grid)
    membership = Volume(union.grid, union.array.astype(np.float32))
    return Roi("ITV", membership, _COLOURS["ITV"], "ITV", f"union of {phase_count} phases")


def build_margin_rois(masks: Sequence[Volume], image: Volume, margins: Sequence[Margin]) -> list[Roi]:
    """Apply the chain of `margins` to the union of `masks`, which are crops of the grid of `image`."""
    grid = image.grid
    extent_mm = sum(margin.size_mm.max(initial=0) for margin in margins)
    chains = [
        list(_apply_margins(_unite_on_crop(cluster, grid), image, margins))
        for cluster in _cluster_masks(masks, grid, extent_mm)
    ]
    rois = []
    for margin, parts in zip(margins, zip(*chains, strict=True), strict=True):
        crop = grid.crop(grid.window_round([part.grid.corners() for part in parts]))
        values = np.zeros(crop.shape, np.float32)
        for part in parts:
            region = crop.window_round(part.grid.corners())
            np.maximum(values[region], part.sample(crop.crop(region), nearest=True), out=values[region])
        if not (voxel_count := np.count_nonzero(values >= 0.5)):
            raise Refusal(
                "empty-margin",
                "Structure {name!r} ({derivation}) is empty. Use a smaller inward margin or skin depth.",
                name=margin.name,
                derivation=margin.derivation,
            )
        is_cut = voxel_count < sum(np.count_nonzero(part.array >= 0.5) for part in parts)
        kind, flags = parse_target_kind(margin.name), (Flag.MARGIN_CUT(),) if is_cut else ()
        colour = _COLOURS.get(kind, _DEFAULT_COLOUR)
        rois.append(Roi(margin.name, Volume(crop, values), colour, kind, margin.derivation, flags))
    return rois


def _unite_on_crop(masks: Sequence[Volume], grid: Grid) -> Volume:
    return unite_masks(masks, grid.crop(grid.window_round([mask.grid.corners() for mask in masks])))


def _cluster_masks(masks: Sequence[Volume], grid: Grid, extent_mm: float) -> list[list[Volume]]:
    """Group the `masks` that can touch after growing by `extent_mm`, to skip the space between the groups."""
    padding_mm = extent_mm + np.array(grid.spacing_mm)
    crops = [grid.crop(grid.window_round(mask.grid.corners(), padding_mm)) for mask in masks]
    labels = np.arange(len(masks))
    for index, neighbours in enumerate(grid.meeting(crops)):
        labels[np.isin(labels, labels[neighbours])] = labels[index]
    return [list(compress(masks, labels == label)) for label in np.unique(labels)]


def _apply_margins(mask: Volume, image: Volume, margins: Sequence[Margin]) -> Iterator[Volume]:
    """Yield the membership after each of `margins`, on a grid that may extend beyond `image`."""
    mask = mask.trimmed()
    grid, solid = mask.grid, Solid.from_mask(mask.array)
    for margin in margins:
        size_mm, depth_mm = _to_array_axes(margin, grid), margin.skin_depth_mm
        padding = np.ceil((size_mm.clip(0) + (depth_mm or 0)).T / grid.spacing_mm).T.astype(int) + 1
        solid = solid.pad(padding).apply_margin(grid.spacing_mm, size_mm)
        grid = Grid.of(solid.membership.shape, grid.spacing_mm, grid.to_patient(-padding[:, 0]), grid.axes)
        if depth_mm is not None:
            body = Solid.from_mask(segment_body(image, grid))
            solid = solid.intersect(body.apply_margin(grid.spacing_mm, -depth_mm).mask)
        yield Volume(grid, solid.membership)


def _to_array_axes(margin: Margin, grid: Grid) -> np.ndarray:
    """Return the sizes of `margin` towards the lower and higher indices of each axis of `grid`."""
    cosines = np.abs(grid.axes)
    degrees = math.degrees(math.acos(min(cosines.max(axis=1).min(), 1)))
    if np.ptp(margin.size_mm) and degrees > _MAX_OBLIQUITY_DEGREES:
        raise Refusal(
            "oblique-margin",
            "The images are oblique by {degrees:.0f}°, so margin {name!r} must be isotropic.",
            degrees=degrees,
            name=margin.name,
        )
    patient_axes = cosines.argmax(axis=1)
    is_reversed = np.array(grid.axes)[range(3), patient_axes] < 0
    return np.where(is_reversed[:, None], margin.size_mm[patient_axes, ::-1], margin.size_mm[patient_axes])
