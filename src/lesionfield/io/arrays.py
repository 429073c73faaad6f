"""Conversion between masks on a scan's grid and arrays on the voxels of the user's input image."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from lesionfield.errors import Refusal
from lesionfield.io.formats import ImageFile, open_image
from lesionfield.io.inputs import is_dicom
from lesionfield.model import Grid, Scan, Volume
from lesionfield.model.flags import Flag
from lesionfield.model.grid import build_ras_affine
from lesionfield.model.resampling import resample_array


def to_numpy(scan: Scan, masks: Mapping[int, Volume]) -> np.ndarray:
    """Return the label map of `masks`, keyed by label, indexed like the array that `scan` was read from."""
    _, labels = _build_label_map(scan, masks)
    return labels.T if _is_transposed(scan) else labels


def to_sitk(scan: Scan, masks: Mapping[int, Volume]) -> Any:
    """Return the label map of `masks` as a SimpleITK image with the geometry of the input of `scan`."""
    import SimpleITK as sitk

    geometry, labels = _build_label_map(scan, masks)
    image, spacing_mm = sitk.GetImageFromArray(labels), np.linalg.norm(geometry.steps[::-1], axis=1)
    image.SetSpacing(spacing_mm.tolist())
    image.SetOrigin(geometry.origin.tolist())
    image.SetDirection((geometry.steps[::-1].T / spacing_mm).ravel().tolist())
    return image


def to_nibabel(scan: Scan, masks: Mapping[int, Volume]) -> Any:
    """Return the label map of `masks` as a `Nifti1Image` with the geometry of the input of `scan`."""
    from nibabel import Nifti1Image

    geometry, labels = _build_label_map(scan, masks)
    image = Nifti1Image(labels.T, build_ras_affine(geometry.steps, geometry.origin))
    image.set_sform(image.affine, "scanner")
    image.header.set_xyzt_units("mm")
    return image


def wrap_label_array(labels: np.ndarray, scan: Scan) -> ImageFile:
    """Give `labels`, an array that is indexed like the output of `to_numpy`, the geometry of `scan`."""
    geometry, _ = _get_input_geometry(scan)
    shape = geometry.shape[::-1] if _is_transposed(scan) else geometry.shape
    # The user may have loaded a file in either axis order, which only an asymmetric shape reveals.
    is_ambiguous = shape[0] == shape[2] and isinstance(_get_source(scan), str | None)
    if labels.shape != shape or is_ambiguous:
        raise Refusal(
            "no-geometry",
            "The mask array has shape {shape}, "
            + (
                "which fits the scan in two axis orders. "
                if is_ambiguous
                else "but the scan has {expected}. "
            )
            + "Give its geometry with Volume(grid, array) or Volume.from_numpy(array, spacing_mm).",
            shape=labels.shape,
            expected=shape,
        )
    return replace(geometry, name="The mask array", arrays=[labels.T if _is_transposed(scan) else labels])


def _get_source(scan: Scan) -> Any:
    return getattr(scan.inputs, scan.mask_modality.key)


def _is_transposed(scan: Scan) -> bool:
    """Return whether the input is indexed (column, row, slice), as nibabel's and MONAI's images are."""
    return hasattr(_get_source(scan), "affine")


def _get_input_geometry(scan: Scan) -> tuple[ImageFile, Grid]:
    """Return the geometry of the image that masks lie on, and its grid before any registration."""
    source, grid = _get_source(scan), scan.grid
    is_in_memory = not isinstance(source, str | None)
    if is_in_memory or (source and not is_dicom(source) and Flag.REGRIDDED.is_in(scan.flags)):
        image = open_image(source)
        return image, image.layout.grid
    return ImageFile("The scan", grid.shape, grid.steps, np.array(grid.origin), (), 0), grid


def _build_label_map(scan: Scan, masks: Mapping[int, Volume]) -> tuple[ImageFile, np.ndarray]:
    """Return the input's geometry, and the label map of `masks` on it as (slice, row, column)."""
    labels = np.zeros(scan.grid.shape, np.min_scalar_type(max(masks, default=1)))
    for label, mask in masks.items():
        region = labels[scan.grid.window_of(mask.grid)]
        if other := region[mask.array].max(initial=0):
            raise Refusal(
                "overlapping-lesions",
                "Lesions {other} and {label} overlap, so one label map cannot contain both. "
                "Convert each lesion separately, or use <export=seg.nrrd>.",
                other=int(other),
                label=label,
            )
        region[mask.array] = label
    geometry, grid = _get_input_geometry(scan)
    if geometry.layout.is_tilted:
        offset = grid.to_index(geometry.origin)
        matrix = grid.to_index(geometry.origin + geometry.steps) - offset
        labels = resample_array(labels, matrix, offset, geometry.shape, nearest=True, fill=0)
    return geometry, labels
