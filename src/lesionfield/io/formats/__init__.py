"""Images that are not DICOM: NIfTI, NRRD and MetaImage files, and images in memory."""

import os
from pathlib import Path
from typing import Any

from lesionfield.errors import Refusal
from lesionfield.io.formats.image import ImageFile
from lesionfield.model import Volume

__all__ = ["ImageFile", "get_image_suffix", "open_image", "read_image"]

_NIFTI_SUFFIXES = (".nii.gz", ".nii")
_ITK_SUFFIXES = (".nrrd", ".nhdr", ".mha", ".mhd")


def get_image_suffix(path: str | os.PathLike[str]) -> str | None:
    """Return the image file suffix of `path`, or None if it has none."""
    name = Path(path).name.lower()
    return next((suffix for suffix in _NIFTI_SUFFIXES + _ITK_SUFFIXES if name.endswith(suffix)), None)


def open_image(source: Any) -> ImageFile:
    """Open the 3-D or 4-D image `source`: a path, a `Volume`, or a SimpleITK, nibabel or MONAI image."""
    from lesionfield.io.formats import itk, memory, nifti

    if isinstance(source, ImageFile):
        return source
    if isinstance(source, Volume):
        return memory.from_volumes([source])
    if memory.is_volume_sequence(source):
        return memory.from_volumes(source)
    if hasattr(source, "meta") and hasattr(source, "affine"):
        return memory.from_meta_tensor(source)
    if hasattr(source, "GetDirection"):
        return itk.from_memory(source)
    if hasattr(source, "dataobj"):
        return nifti.from_memory(source)
    if not isinstance(source, str | os.PathLike):
        raise Refusal(
            "no-geometry",
            "An object of type {kind} has no geometry. Give a path, a SimpleITK, nibabel or MONAI image, "
            "or Volume.from_numpy(array, spacing_mm).",
            kind=type(source).__name__,
        )
    path = Path(source)
    if not path.exists():
        raise Refusal("no-such-path", "{path} does not exist. Check the path.", path=str(path))
    if (suffix := get_image_suffix(path)) is None:
        raise Refusal(
            "not-an-image-file",
            "{path} is not a NIfTI, NRRD or MetaImage file. Give one of {suffixes}.",
            path=str(path),
            suffixes=", ".join(_NIFTI_SUFFIXES + _ITK_SUFFIXES),
        )
    return nifti.from_file(path) if suffix in _NIFTI_SUFFIXES else itk.from_file(path)


def read_image(source: Any) -> Volume:
    """Read the 3-D image or mask `source`. Tilted slices are resampled by nearest neighbour."""
    return open_image(source).get_single_volume(nearest=True)
