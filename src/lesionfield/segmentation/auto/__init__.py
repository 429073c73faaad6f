"""The default method: a 3-D network segments the lesion.

`docs/model-card.md` describes the network, its training and its limits.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lesionfield.errors import Refusal
from lesionfield.model import Estimate, Modality, Point, Prompt, Scan, Step, StepImage, Volume
from lesionfield.model.grid import find_bounding_box
from lesionfield.segmentation.auto.flags import compute_flags
from lesionfield.segmentation.auto.inputs import Guidance, Images
from lesionfield.segmentation.auto.network import find_weights, get_weights_id, load_network
from lesionfield.segmentation.auto.search import FLIPS, Search
from lesionfield.segmentation.partial_volume import add_end_caps
from lesionfield.segmentation.registry import check_ranges


@dataclass(frozen=True)
class Settings:
    """The settings of `auto`.

    Attributes:
        opinions: The minimum number of further, mirrored passes that support the result. The passes in the
            final cube are averaged, and their disagreement raises a flag.
        model: A directory that `adapt` wrote, whose weights replace the shipped ones.
    """

    opinions: int = 2
    model: str = ""

    def __post_init__(self) -> None:
        check_ranges(self, opinions=(1, len(FLIPS) - 1))


def outline(scan: Scan, prompt: Prompt, settings: Settings, *, neighbours: Sequence[Point] = ()) -> Estimate:
    """Return the lesion's membership. `neighbours` are the clicks of other lesions."""
    search, guidance = _prepare_search(scan, prompt, settings, neighbours)
    ensemble = search.segment(guidance)
    if prompt.other_reading:
        alternative = search.find_alternative(guidance, ensemble.mean)
        if alternative is None:
            raise Refusal(
                "no-other-reading",
                "The lesion has no distinct part at the click, and is not part of a larger mass. "
                "Correct it with points.",
            )
        ensemble = alternative
    membership = ensemble.mean.lesion
    if scan.ct is not None and (mask := membership.array >= 0.5).any():
        # The cubes read missing values as air. `read` refuses them if they are at the lesion.
        scan.ct.read(scan.ct.grid.window_round(membership.grid.crop(find_bounding_box(mask, 1)).corners()))
    if scan.modality is Modality.DWI:
        membership = add_end_caps(scan.primary_image(prompt.b), membership)
    return Estimate(membership, compute_flags(ensemble), steps=partial(_list_steps, search, membership))


def correct(
    scan: Scan, prompt: Prompt, settings: Settings, draft: Volume, *, neighbours: Sequence[Point] = ()
) -> Volume:
    """Return the membership that the network predicts from `draft` and the corrective points."""
    search, guidance = _prepare_search(scan, prompt, settings, neighbours)
    inside, outside = (tuple(np.array(points, float)) for points in (prompt.at[1:], prompt.not_at))
    if not (draft.array >= 0.5).any():
        return search.segment(replace(guidance, click=np.array(prompt.at[-1], float))).mean.lesion
    return search.correct(replace(guidance, draft=draft, inside=inside, outside=outside)).mean.lesion


def model_id(scan: Scan, settings: Settings) -> str:
    """Return the digest of the model file that segments `scan`."""
    return get_weights_id(find_weights(scan.modality, settings.model))


def _prepare_search(
    scan: Scan, prompt: Prompt, settings: Settings, neighbours: Sequence[Point]
) -> tuple[Search, Guidance]:
    network = load_network(find_weights(scan.modality, settings.model))
    views = Images.list_views(scan, prompt.b, supports_adc=network.supports_adc)
    if (open_axis := prompt.open_axis(scan.grid)) is not None:
        open_axis = scan.grid.axes_along(views[0].axes).index(open_axis)
    guidance = Guidance(
        click=np.array(prompt.click, float),
        box=None if prompt.box is None else np.array(prompt.box, float),
        open_axis=open_axis,
        neighbours=tuple(np.array(neighbours, float)),
    )
    return Search(network, views, settings.opinions), guidance


def _list_steps(search: Search, membership: Volume) -> list[Step]:
    """Return an image of each pass with its mask, then the final membership."""
    images = search.views[0]
    passes: list[Step] = [
        StepImage(
            f"Pass {number}, voxels of {np.mean(output.grid.spacing_mm):.1f} mm",
            Volume(output.grid, images.sample(images.modality.key, output.grid)),
            Volume(output.grid, output.array >= 0.5),
        )
        for number, output in enumerate(search.history, 1)
    ]
    return [*passes, StepImage("Membership", membership, Volume(membership.grid, membership.array >= 0.5))]
