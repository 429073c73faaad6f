"""Comparison outlines shown beside the lesions: from another method, or from an uploaded file."""

import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from lesionfield.errors import Refusal
from lesionfield.io.formats import get_image_suffix
from lesionfield.model import Lesion, Request, Scan, Volume
from lesionfield.segmentation.runner import SegmentationPipeline
from lesionfield.viewer.formatting import format_for_page

# A NRRD or MetaImage header may name any file on this machine as its voxels.
_DETACHED_DATA_PATTERN = re.compile(rb"data ?file\s*[:=](?!\s*LOCAL\s)", re.IGNORECASE)
_UNSAFE_NAME_PATTERN = re.compile(r"[^\w .()+-]")


@dataclass(frozen=True, eq=False)
class Comparison:
    """An outline to compare with, measured as a lesion is.

    Attributes:
        name: The method, or the structure's name.
        source: The lesion that the method was run on, or the file's name.
        outline: The measured outline, which may have several components.
    """

    name: str
    source: str
    outline: Lesion

    @classmethod
    def from_method(cls, lesion: Lesion, request: Request) -> Comparison:
        """Run the method of `request` on its click and box, without the user's corrections."""
        prompt = replace(request.prompt.with_edits(request.prompt.edits[:1]), tightness=0.0)
        scan = replace(
            lesion.scan, inputs=replace(lesion.scan.inputs, register=False)
        )  # it is aligned already
        [outline] = SegmentationPipeline(scan).run([replace(request, prompt=prompt)]).lesions
        if not outline.found:
            raise Refusal("no-lesion", "{method} finds no lesion at that click.", method=request.method)
        return cls(request.method, lesion.name, outline)

    def compute_dice_scores(
        self, lesions: Sequence[Lesion], others: Sequence[Comparison]
    ) -> list[tuple[str, float]]:
        """Return the Dice with the union of the overlapping `lesions`, then with each of `others`."""
        mask = self.outline.mask
        overlapping = self._find_overlapping(lesions)
        scores = (
            [
                (
                    " + ".join(lesion.name for lesion in overlapping),
                    _compute_dice(mask, tuple(lesion.mask for lesion in overlapping)),
                )
            ]
            if overlapping
            else []
        )
        return scores + [
            (other.name, dice) for other in others if (dice := _compute_dice(mask, (other.outline.mask,)))
        ]

    def compute_distances(self, lesions: Sequence[Lesion]) -> dict[str, Any]:
        """Return the metrics of `compare` against the overlapping `lesions`. Slower than the Dice scores."""
        from lesionfield.api.compare import compare_masks
        from lesionfield.io.labels import unite_masks

        masks, grid = [lesion.mask for lesion in self._find_overlapping(lesions)], self.outline.scan.grid
        if not masks:
            return {}
        window = grid.window_round(np.vstack([mask.grid.corners() for mask in masks]), grid.spacing_mm)
        return compare_masks(unite_masks(masks, grid.crop(window)), self.outline.mask)

    def _find_overlapping(self, lesions: Sequence[Lesion]) -> list[Lesion]:
        return [lesion for lesion in lesions if _compute_dice(self.outline.mask, (lesion.mask,))]


@lru_cache(maxsize=512)
def _compute_dice(mask: Volume, parts: tuple[Volume, ...]) -> float:
    """Return the Dice of `mask` with the union of `parts`. All are crops of the scan's grid."""
    overlap_count = np.count_nonzero(mask.array & np.any([part.mask_on(mask.grid) for part in parts], axis=0))
    union_count = sum(
        np.count_nonzero(
            part.array & ~np.any([previous.mask_on(part.grid) for previous in parts[:n]], axis=0)
        )
        for n, part in enumerate(parts)
    )
    return float(2 * overlap_count / (np.count_nonzero(mask.array) + union_count))


def read_upload(
    scan: Scan, name: str, content: bytes, roi: str | None = None
) -> tuple[list[Comparison], dict[str, str]]:
    """Read the outlines in `content`. For an RTSTRUCT or SEG of several and no `roi`, list their names."""
    from lesionfield.io.labels import list_structures

    suffix = get_image_suffix(name) or ".dcm"
    if suffix not in (".nii", ".nii.gz", ".dcm") and _DETACHED_DATA_PATTERN.search(content):
        raise Refusal(
            "detached-voxels",
            "{name} keeps its voxels in another file. Save it as one NIfTI, NRRD or MHA file.",
            name=name,
        )
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, _UNSAFE_NAME_PATTERN.sub("_", name).strip(". ")[-60:] or "outline")
        file.write_bytes(content)
        try:
            if suffix == ".dcm" and not roi and len(structures := list_structures(file)) > 1:
                return [], structures
            outliner = SegmentationPipeline(scan)
            return [
                Comparison(request.name, name, outliner.run([request]).lesions[0])
                for request in outliner.import_requests(file, roi)
            ], {}
        except Refusal as cause:
            raise Refusal(
                cause.code, "{text}", text=format_for_page(cause).replace(str(file), name)
            ) from cause
