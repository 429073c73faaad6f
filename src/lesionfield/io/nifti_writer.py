"""Writes compressed NIfTI files slice by slice, so that a whole-body mask is never in memory."""

import itertools
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from lesionfield.io.gzip_writer import write_gzip
from lesionfield.model import Grid, Volume
from lesionfield.model.grid import build_ras_affine

# NIfTI's datatype codes, by NumPy's kind and item size.
_DATATYPES = {
    **{"u1": 2, "i2": 4, "i4": 8, "f4": 16, "f8": 64},
    **{"i1": 256, "u2": 512, "u4": 768, "i8": 1024, "u8": 1280},
}
_DATA_OFFSET = 352


def write_nifti(
    path: Path,
    grid: Grid,
    planes: Iterable[np.ndarray],
    dtype: DTypeLike,
    *,
    volumes: int | None = None,
    slope: float = 1.0,
    description: str = "",
    compression_level: int = 1,
) -> None:
    """Write a `.nii.gz` from its slices in order.

    Args:
        path: The output file.
        grid: The voxel geometry.
        planes: Slices or blocks of slices, in volume order.
        dtype: The stored data type.
        volumes: The length of the fourth axis, or None for a 3-D file.
        slope: The scale factor (`scl_slope`) of the stored values.
        description: The header's free text.
        compression_level: The gzip level. 1 is fastest for images, and 2 gives far smaller masks.
    """
    shape = grid.shape[::-1] + ((volumes,) if volumes else ())
    header = _pack_header(grid, shape, np.dtype(dtype), slope, description)
    blocks = (np.ascontiguousarray(plane, dtype) for plane in planes)
    with path.open("wb") as file:
        write_gzip(file, itertools.chain([np.frombuffer(header, np.uint8)], blocks), compression_level)


def _pack_header(
    grid: Grid, shape: tuple[int, ...], dtype: np.dtype, slope: float, description: str
) -> bytes:
    """Return a NIfTI-1 header in scanner coordinates. Importing nibabel would add 7% to a command's time."""
    affine = build_ras_affine(grid.steps, grid.origin)
    spacing_mm, handedness = grid.spacing_mm[::-1], np.sign(np.linalg.det(affine))
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = affine[:3, :3] / spacing_mm * (1, 1, handedness)
    # The rotation's quaternion (w, x, y, z) is the principal eigenvector of this symmetric matrix.
    lower_triangle = [
        [xx + yy + zz, 0, 0, 0],
        [zy - yz, xx - yy - zz, 0, 0],
        [xz - zx, xy + yx, yy - xx - zz, 0],
        [yx - xy, xz + zx, yz + zy, zz - xx - yy],
    ]
    quaternion = np.linalg.eigh(lower_triangle)[1][:, -1]
    quaternion *= -1 if quaternion[0] < 0 else 1
    header = bytearray(_DATA_OFFSET)
    for offset, layout, values in (
        (0, "i", [348]),  # sizeof_hdr
        (40, "8h", [len(shape), *shape, *[1] * (7 - len(shape))]),  # dim
        (70, "2h", [_DATATYPES[dtype.str[1:]], 8 * dtype.itemsize]),  # datatype, bitpix
        (76, "10f", [handedness, *spacing_mm, 1, 1, 1, 1, _DATA_OFFSET, slope]),  # pixdim to scl_slope
        (123, "B", [2]),  # xyzt_units: mm
        (148, "80s", [description.encode()]),
        (252, "2h18f", [1, 1, *quaternion[1:], *affine[:3, 3], *affine[:3].ravel()]),  # qform and sform
        (344, "4s", [b"n+1"]),
    ):
        struct.pack_into(f"={layout}", header, offset, *values)
    return bytes(header)


def write_volume(
    path: Path, volume: Volume | Sequence[Volume], dtype: DTypeLike = np.float32, *, description: str = ""
) -> None:
    """Write `volume` to `path`. A sequence of volumes on one grid is written as a 4-D file."""
    volumes = [volume] if isinstance(volume, Volume) else volume
    grid = volumes[0].grid
    planes = (
        item.voxels[(slice(k, k + 1), *grid.whole[1:])] for item in volumes for k in range(grid.shape[0])
    )
    count = None if isinstance(volume, Volume) else len(volume)
    write_nifti(path, grid, planes, dtype, volumes=count, description=description)


def write_parts(
    path: Path, grid: Grid, parts: Sequence[Volume], dtype: DTypeLike, *, slope: float = 1.0
) -> None:
    """Write `parts`, which are crops of `grid`, to `path` over zeros. Overlaps take the maximum."""
    write_nifti(path, grid, composite_planes(grid, parts, dtype), dtype, slope=slope, compression_level=2)


def composite_planes(grid: Grid, parts: Sequence[Volume], dtype: DTypeLike) -> Iterator[np.ndarray]:
    """Yield the slices of `grid` with `parts`, which are crops of it, over zeros."""
    regions = [grid.window_of(part.grid) for part in parts]
    blank = np.zeros(grid.shape[1:], dtype)
    for k in range(grid.shape[0]):
        intersecting = [
            (part, region)
            for part, region in zip(parts, regions, strict=True)
            if region[0].start <= k < region[0].stop
        ]
        plane = blank.copy() if intersecting else blank
        for part, (slices, rows, columns) in intersecting:
            target, source = plane[rows, columns], part.array[k - slices.start]
            np.copyto(target, source, where=(source != 0) & ((target == 0) | (source > target)))
        yield plane


def write_labels(path: Path, grid: Grid, masks: Mapping[int, Volume]) -> None:
    """Write `masks`, which are crops of `grid` by label, to `path` as one label image."""
    dtype = np.min_scalar_type(max(masks, default=1))
    write_parts(
        path,
        grid,
        [Volume(mask.grid, mask.array * dtype.type(label)) for label, mask in masks.items()],
        dtype,
    )
