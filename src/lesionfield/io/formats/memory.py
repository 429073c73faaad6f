"""In-memory images other than SimpleITK's and nibabel's: `Volume` and MONAI's `MetaTensor`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from lesionfield.errors import Refusal
from lesionfield.io.formats.image import ConversionMetadata, ImageFile, check_real_dtype
from lesionfield.io.limits import check_voxel_count
from lesionfield.model import BImage, Volume
from lesionfield.model.grid import split_affine


def is_volume_sequence(source: Any) -> bool:
    """Return whether `source` is a non-empty list or tuple of volumes or b-images, such as `Scan.dwi`."""
    return isinstance(source, list | tuple) and {*map(type, source)} in ({Volume}, {BImage})


def from_volumes(sources: Sequence[Volume | BImage]) -> ImageFile:
    """Wrap `sources`, which must share one grid, as the volumes of one image."""
    volumes = [source.volume if isinstance(source, BImage) else source for source in sources]
    name, grid, digest = "The Volume", volumes[0].grid, 0
    check_voxel_count((len(volumes), *grid.shape), name)
    for number, volume in enumerate(volumes):
        if not volume.grid.matches(grid):
            raise Refusal(
                "different-grids",
                "Volume {number} of the list has another grid than volume 0. Resample them to one grid.",
                number=number,
            )
        for index in range(grid.shape[0]):
            plane = np.ascontiguousarray(volume.voxels[index : index + 1, :, :])
            check_real_dtype(plane.dtype, name)
            digest = zlib_ng.crc32(plane.data, digest)
    arrays, metadata = [volume.voxels for volume in volumes], ConversionMetadata.from_volumes(volumes)
    return ImageFile(name, grid.shape, grid.steps, np.array(grid.origin), arrays, digest, metadata.to_text())


def from_meta_tensor(tensor: Any) -> ImageFile:
    """Wrap the MONAI `tensor`, with or without a channel axis and a batch axis of length 1."""
    name, meta = "The MetaTensor", tensor.meta
    values, affine = (item.detach().cpu().numpy() for item in (tensor, tensor.affine))
    if values.ndim == 5 and len(values) == 1:
        values = values[0]
    if values.ndim not in (3, 4) or affine.size != 16:
        raise Refusal(
            "dimensions",
            "{name} has shape {shape} and an affine of shape {affine_shape}. Give one 3-D image.",
            name=name,
            shape=tuple(tensor.shape),
            affine_shape=affine.shape,
        )
    affine = affine.reshape(4, 4)
    if np.array_equal(affine, np.eye(4)) and "original_affine" not in meta:
        raise Refusal(
            "no-geometry",
            "{name} has MONAI's default affine, the identity, so its spacing is unknown. "
            "Set its affine, or use Volume.from_numpy(array, spacing_mm).",
            name=name,
        )
    # `LoadImage` leaves channels last, and every other transform expects them first.
    if values.ndim == 4 and values.shape[:3] == tuple(np.ravel(meta.get("spatial_shape", ()))):
        values = np.moveaxis(values, -1, 0)
    values = np.ascontiguousarray(values.reshape(-1, *values.shape[-3:]).transpose(0, 3, 2, 1))
    check_voxel_count(values.shape, name)
    check_real_dtype(values.dtype, name)
    steps, origin = split_affine(affine, is_ras="LPS" not in str(meta.get("space")))
    return ImageFile(name, values.shape[1:], steps, origin, list(values), zlib_ng.crc32(values.data))
