"""Import of masks from label images, RT Structure Sets and DICOM Segmentations."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lesionfield.errors import Message, Refusal
from lesionfield.imageops.components import extract_components
from lesionfield.io.arrays import wrap_label_array
from lesionfield.io.formats import get_image_suffix
from lesionfield.io.labels.image import read_image_structures
from lesionfield.io.labels.mask_resampling import compute_outside_fraction, rasterise_in_scan, resample_mask
from lesionfield.io.labels.selection import Structure, get_selector, select_structures
from lesionfield.model import Grid, Scan, Volume
from lesionfield.model.flags import Flag

__all__ = ["Label", "list_structures", "read_labels", "read_structures", "read_truth", "split_labels"]

_MAX_OUTSIDE_FRACTION = 0.01


@dataclass(frozen=True, eq=False)
class Label:
    """One imported mask.

    Attributes:
        name: Its name in the file, or "lesion N".
        roi: The selector that identifies it in the file.
        mask: Its voxels, on a crop of the scan's grid.
        flags: How resampling to the scan changed it.
    """

    name: str
    roi: str
    mask: Volume
    flags: tuple[Message, ...] = ()


def read_labels(source: Any, scan: Scan, roi: str | None = None, drawn_on: str | None = None) -> list[Label]:
    """Read the masks in `source` and resample them to `scan` by patient coordinates. They may overlap.

    Args:
        source: A label image (a file, an in-memory image, or an array like the scan's), an RTSTRUCT or a SEG.
        scan: The scan that they were drawn on.
        roi: A name or number, a comma-separated list of them, or "all". By default a label image gives
            all its labels, and an RTSTRUCT or SEG must hold only one structure.
        drawn_on: For a registered PET/CT, "pet" or "ct": the frame of the masks' coordinates.
    """
    structures = read_structures(wrap_label_array(source, scan) if isinstance(source, np.ndarray) else source)
    return [
        _import_structure(structure, get_selector(structure, structures), scan, drawn_on)
        for structure in select_structures(structures, roi)
    ]


def split_labels(labels: Sequence[Label]) -> list[Label]:
    """Split each of `labels` into its 26-connected components, in descending order of size."""
    separated = []
    for label in labels:
        regions = sorted(
            extract_components(label.mask.array, diagonal=True), key=lambda region: -region[1].sum()
        )
        stem = "lesion" if len(labels) == 1 and label.name.startswith("lesion ") else f"{label.name[:56]},"
        separated += (
            [label]
            if len(regions) == 1
            else [
                Label(f"{stem} {number}", "", Volume(label.mask.grid.crop(window), voxels))
                for number, (window, voxels) in enumerate(regions, 1)
            ]
        )
    return separated


def read_truth(source: Any, scan: Scan, roi: str | None = None) -> Volume:
    """Return the union of the structures that `roi` selects in `source`, as a reference mask for `scan`.

    A label image keeps its own grid. An RTSTRUCT or SEG comes on a crop of the scan's grid.
    """
    return unite_structures(select_structures(read_structures(source), roi), scan)


def unite_structures(selected: Sequence[Structure], scan: Scan) -> Volume:
    """Return the union of the `selected` structures, on the grid that `read_truth` describes."""
    if (grid := selected[0].grid) is None:
        masks = [_import_structure(structure, "", scan, None).mask for structure in selected]
        return unite_masks(
            masks, scan.grid.crop(scan.grid.window_round([m.grid.corners() for m in masks], 5.0))
        )
    rasterised = [rasterise_in_scan(structure, scan, None) for structure in selected]
    masks, is_transformed = [mask for mask, _ in rasterised], rasterised[0][1]
    if all(compute_outside_fraction(mask, scan.grid) == 1 for mask in masks):
        raise Refusal(
            "outline-outside-scan",
            "The mask lies wholly outside the scan. Check that it was drawn on these images.",
        )
    return unite_masks(
        masks, grid.moved(scan.pet_motion) if scan.pet_motion is not None and is_transformed else grid
    )


def list_structures(source: Any) -> dict[str, str]:
    """Return the names of the non-empty structures in `source`, keyed by their `roi` selector."""
    structures = read_structures(source)
    return {
        get_selector(structure, structures): structure.name
        for structure in structures
        if not structure.is_empty
    }


def read_structures(source: Any) -> list[Structure]:
    """Return the structures in `source`. Their masks are rasterised lazily."""
    first, *layers = _resolve_files(source)
    if isinstance(first, Path) and get_image_suffix(first) is None:
        from lesionfield.io.labels.dicom import read_dicom_structures

        return read_dicom_structures(first)
    return sorted(
        (structure for file in (first, *layers) for structure in read_image_structures(file)),
        key=lambda structure: structure.number,
    )


def unite_masks(masks: Sequence[Volume], grid: Grid) -> Volume:
    """Return the union of `masks` on `grid`."""
    voxels = np.zeros(grid.shape, bool)
    for mask in masks:
        window = grid.window_round(mask.grid.corners(outer=True))
        voxels[window] |= mask.mask_on(grid.crop(window))
    return Volume(grid, voxels)


def _resolve_files(source: Any) -> list[Any]:
    """Resolve `source`: a result directory to its masks, and a single-file directory to that file."""
    if not isinstance(source, str | os.PathLike):
        return [source]
    path = Path(source)
    if not path.exists():
        raise Refusal("no-such-file", "The mask {path} does not exist.", path=str(path))
    if not path.is_dir():
        return [path]
    if (path / "mask.nii.gz").is_file():
        return [path / "mask.nii.gz", *sorted(path.glob("mask-layer[0-9]*.nii.gz"))]
    files = [file for file in path.iterdir() if file.is_file() and not file.name.startswith(".")]
    if len(files) != 1:
        raise Refusal(
            "mask-is-folder",
            "The mask {path} is a directory. Name one label image, RTSTRUCT or SEG file.",
            path=str(path),
        )
    return files


def _import_structure(structure: Structure, roi: str, scan: Scan, drawn_on: str | None) -> Label:
    source_mask, is_transformed = rasterise_in_scan(structure, scan, drawn_on)
    outside_fraction = compute_outside_fraction(source_mask, scan.grid)
    image = scan.mask_modality.name
    if outside_fraction > _MAX_OUTSIDE_FRACTION:
        raise Refusal(
            "outline-outside-scan",
            '{share:.0%} of "{name}" lies outside the {image}, so its volume would be wrong. '
            "Check that it was drawn on these images, and that no slices are missing.",
            share=outside_fraction,
            name=structure.name,
            image=image,
        )
    mask, flags = resample_mask(source_mask, scan.grid), [Flag.IMPORT_MOVED()] * is_transformed
    if outside_fraction:
        flags.append(Flag.IMPORT_CLIPPED(image=image))
    source_ml, resampled_ml = (volume.array.sum() * volume.grid.voxel_ml for volume in (source_mask, mask))
    if abs(resampled_ml / source_ml - 1) > 0.03:
        flags.append(
            Flag.IMPORT_RESAMPLED(drawn_ml=f"{source_ml:.3g}", placed_ml=f"{resampled_ml:.3g}", image=image)
        )
    return Label(structure.name, roi, mask, tuple(flags))
