"""The figure of `compare`."""

from collections.abc import Mapping, Sequence
from typing import Any

from lesionfield.model import Modality, Scan, Volume
from lesionfield.model.palette import GREY, get_label_colour
from lesionfield.reports.overlay import (
    PLANE_PIXELS,
    ImageLayer,
    TitledRow,
    render_plane_row,
    render_sheet_png,
    select_planes,
)
from lesionfield.reports.planning import build_grey_layer

_WHITE = (255, 255, 255)
_PAIR_CAPTION = (
    "Dice {dice:.3f}     surface Dice {surface_dice:.3f}     centres {centre_distance_mm:.1f} mm apart"
)
_READER_CAPTION = (
    "{volume_ml:.2f} mL     Dice with the others {mean_dice:.3f}     with the consensus {consensus_dice:.3f}"
)


def render_comparison_png(
    masks: Sequence[Volume], consensus: Volume, scan: Scan | None, scores: Mapping[str, Any]
) -> bytes:
    """Render three planes through each of `masks`, on `scan` if it is given, captioned with its `scores`.

    The reference is white: the second of two masks, or else the `consensus`.
    """
    is_pair, has_consensus = len(masks) == 2, consensus.array.any()
    reference = consensus.trimmed(1) if has_consensus and not is_pair else masks[-1]
    layer = ImageLayer(reference, 0.0, 4.0, GREY)
    if scan:
        image = scan.image(scan.mask_modality)
        layer = build_grey_layer(image, reference, is_ct=scan.mask_modality is Modality.CT)
    rows = []
    for index, (mask, reader) in enumerate(zip(masks, scores["readers"], strict=True)):
        coloured = 0 if is_pair else index
        outlines = [(reference, _WHITE)] * bool(is_pair or has_consensus)
        outlines.append((masks[coloured], get_label_colour(coloured + 1)))
        planes = select_planes(mask, PLANE_PIXELS, (reference if index == coloured else masks[0]).grid)
        rows.append(
            TitledRow(
                f"{reader['reader']}: {', '.join(reader['structures'])}",
                outlines[-1][1] if index == coloured else _WHITE,
                _PAIR_CAPTION.format_map(scores) if is_pair else _READER_CAPTION.format_map(reader),
                render_plane_row([layer], planes, outlines),
            )
        )
    return render_sheet_png(rows)
