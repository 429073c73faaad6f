"""Label images: 0 for background and an integer per structure. 3D Slicer's also have names and layers."""

import itertools
import json
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lesionfield.errors import Refusal
from lesionfield.imageops.components import has_grey_levels
from lesionfield.io.formats import get_image_suffix, open_image
from lesionfield.io.labels.selection import Structure
from lesionfield.io.slabs import find_skipped_gaps
from lesionfield.model import Grid, Volume
from lesionfield.model.flags import Flag
from lesionfield.model.grid import find_bounding_box, make_window
from lesionfield.model.lesion import MAX_LESIONS

_RESULT_MASK = re.compile(r"mask(_b.+|-layer\d+)?\.nii\.gz")


def read_image_structures(source: Any) -> list[Structure]:
    """Return the structures of the label image `source`: a file or an in-memory image."""
    image = open_image(source)
    if segments := _read_slicer_segments(source, len(image.arrays)):
        volumes = image.get_volumes(nearest=True)
        layers = [_Layer(volume) for volume in volumes]
        are_distinct = len({value for _, _, value in segments}) == len(segments)
        return [
            layers[layer].build_structure(value if are_distinct else number, name, value)
            for number, (name, layer, value) in enumerate(segments, 1)
        ]
    lesions = _read_result_names(source)
    layer = _Layer(image.get_single_volume(nearest=True), is_result_mask=bool(lesions))
    names = {value: f"lesion {value}" for value in layer.values} | _read_label_table(source) | lesions
    return [layer.build_structure(value, name, value) for value in layer.values if (name := names[value])]


class _Layer:
    """One 3-D label array, cropped to its foreground."""

    def __init__(self, image: Volume, *, is_result_mask: bool = False) -> None:
        values = image.array
        window = find_bounding_box(values) if values.any() else (slice(0, 1),) * 3
        self.grid, self.is_result_mask = image.grid, is_result_mask
        self.labels = Volume(image.grid.crop(window), _to_integer_labels(values[window]))
        self._positions = np.flatnonzero(self.labels.array)
        self._labelled = self.labels.array.take(self._positions)
        self.values: list[int] = np.unique(self._labelled).tolist()
        if len(self.values) > MAX_LESIONS or has_grey_levels(self.labels.array):
            raise Refusal(
                "too-many-labels",
                "The mask has {count} different values, so it looks like an image or a blurred mask. "
                "Threshold it, or give a label image with at most {most} labels.",
                count=len(self.values),
                most=MAX_LESIONS,
            )

    def build_structure(self, number: int, name: str, value: int) -> Structure:
        return Structure(
            number, name, partial(self._extract_mask, name, value), value not in self.values, grid=self.grid
        )

    def _extract_mask(
        self, name: str, value: int, target_grid: Grid | None, images: Sequence[Volume]
    ) -> Volume:
        voxels = np.array(np.unravel_index(self._positions[self._labelled == value], self.labels.grid.shape))
        cropped = self.labels.crop(make_window(voxels.min(axis=1), voxels.max(axis=1) + 1))
        mask = Volume(cropped.grid, cropped.array == value)
        if not self.is_result_mask and _has_skipped_slices(mask):
            raise Refusal(
                "mask-skips-slices",
                '"{name}" is drawn on only some of its slices, so its volume would be too small. '
                "Fill between the slices in the program that drew it.",
                name=name,
            )
        return mask


def _has_skipped_slices(mask: Volume) -> bool:
    """Return whether `mask` consists of single slices that are all separated by empty slices."""
    planes = np.moveaxis(mask.array, mask.grid.slice_axis, 0)
    occupied = np.flatnonzero(planes.any(axis=(1, 2)))
    if len(occupied) < 3 or np.diff(occupied).min() == 1:
        return False
    faces = np.add.outer(occupied, (-0.5, 0.5)) * mask.grid.spacing_mm[mask.grid.slice_axis]
    windows = [find_bounding_box(planes[index, None])[1:] for index in occupied]
    bounds = np.array(
        [[(axis_slice.start, axis_slice.stop) for axis_slice in window] for window in windows]
    ).mT
    return bool(find_skipped_gaps(faces, bounds).all())


def _to_integer_labels(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "b":
        return values.astype(np.uint8)
    # A NIfTI scale factor can leave a label slightly off its integer value.
    is_integer = values.dtype.kind != "f" or (
        np.isfinite(values).all() and np.abs(values - np.rint(values)).max() < 0.01
    )
    if not is_integer or values.min() < 0:
        raise Refusal(
            "not-labels",
            "The mask has fractional, negative or NaN values (range {minimum:g} to {maximum:g}). "
            "Give a label image: 0 outside, and a whole number for each lesion.",
            minimum=float(values.min()),
            maximum=float(values.max()),
        )
    return np.rint(values).astype(np.int64) if values.dtype.kind == "f" else values


def _read_slicer_segments(source: Any, layer_count: int) -> list[tuple[str, int, int]]:
    """Return the name, layer and label of each segment of a `.seg.nrrd`. Old files use one layer each."""
    if isinstance(source, Path) and get_image_suffix(source) in (".nrrd", ".nhdr"):
        import SimpleITK as sitk

        path, source = source, sitk.ImageFileReader()
        source.SetFileName(str(path))
        source.ReadImageInformation()
    keys = source.GetMetaDataKeys() if hasattr(source, "GetMetaDataKeys") else ()
    fields = {key: source.GetMetaData(key) for key in keys}
    segments = []
    for index in itertools.takewhile(lambda index: f"Segment{index}_ID" in fields, itertools.count()):
        name = fields.get(f"Segment{index}_Name") or fields[f"Segment{index}_ID"]
        layer, value = (
            fields.get(f"Segment{index}_Layer", str(index)),
            fields.get(f"Segment{index}_LabelValue", "1"),
        )
        if not (layer.isdecimal() and value.isdecimal() and int(layer) < layer_count):
            raise Refusal(
                "damaged-outline", '"{name}" is in a layer that the file lacks. Save it again.', name=name
            )
        segments.append((name.strip(), int(layer), int(value)))
    return segments


def _read_label_table(source: Any) -> dict[int, str]:
    """Return the names by label from the NIfTI header extension that TotalSegmentator writes."""
    if isinstance(source, Path) and get_image_suffix(source) in (".nii", ".nii.gz"):
        import nibabel

        source = nibabel.load(source)
    extensions = getattr(getattr(source, "header", None), "extensions", ())
    text = b"".join(extension.content for extension in extensions).decode(errors="replace")
    labels = re.findall(r'<Label Key="(\d+)"[^<>]*><!\[CDATA\[([^\]\n]+)\]\]>', text)
    return {int(key): name for key, name in labels}


def _read_result_names(source: Any) -> dict[int, str]:
    """Return the names by label if `source` is a result's mask. An undetected lesion's name is empty."""
    if not (isinstance(source, Path) and _RESULT_MASK.fullmatch(source.name)):
        return {}
    try:
        return {
            int(lesion["label"]): ""
            if Flag.NO_LESION.code in lesion.get("flag_codes", ())
            else str(lesion["name"])
            for lesion in json.loads(source.with_name("result.json").read_bytes())["lesions"]
        }
    except OSError, ValueError, KeyError, TypeError, AttributeError:  # missing, or written by another program
        return {}
