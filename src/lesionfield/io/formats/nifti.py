"""NIfTI files and nibabel images.

nibabel parses the header. The voxels are read here: on a real gzipped CT of 453 × 321 × 135 that takes 61 ms
against nibabel's 135 ms, and a large image is then read by the slice and never held in memory.
"""

import itertools
import math
import tempfile
import threading
import weakref
from pathlib import Path
from typing import IO, Any

import numpy as np
from zlib_ng import gzip_ng, zlib_ng

from lesionfield.errors import Refusal
from lesionfield.io.deferred_errors import raise_or_collect
from lesionfield.io.formats.image import (
    ImageFile,
    check_real_dtype,
    make_damaged_error,
    make_no_geometry_error,
)
from lesionfield.io.limits import check_voxel_count
from lesionfield.io.voxels import LazyVoxels
from lesionfield.model.grid import split_affine
from lesionfield.model.volume import Voxels

_IN_MEMORY_BYTES = 8 * 2**20  # larger images are unpacked to a temporary file, and read slice by slice
_CHUNK_BYTES = 4 * 2**20
_QUATERNION_ROUNDING = 2e-3  # radians, which 32 bits lose near a half turn
_UNIT_MM = {1: 1000.0, 3: 0.001}  # by the code for metres and micrometres


def from_file(path: Path) -> ImageFile:
    """Read the .nii or .nii.gz file at `path` to its end, so that any corruption is detected immediately."""
    name = str(path)
    try:
        with (gzip_ng.open if name.lower().endswith(".gz") else open)(path, "rb") as file:
            header = _read_header(file, name)
            shape, dtype = _validate_shape(header.get_data_shape(), name), header.get_data_dtype()
            check_real_dtype(dtype, name)
            steps, origin = _get_geometry(header, shape, name)
            file.seek(max(header.get_data_offset(), header.single_vox_offset))
            arrays, digest = _read_voxels(file, shape, dtype, *header.get_slope_inter())
            file.read(1)  # gzip verifies its checksum at EOF
    except Refusal:
        raise
    except PermissionError:
        raise Refusal(
            "unreadable-file", "{name} may not be read. Check its permissions.", name=name
        ) from None
    except Exception as error:  # nibabel and the decompressor have no common exception class
        raise make_damaged_error(name) from error
    return ImageFile(name, shape[1:], steps, origin, arrays, digest, _get_description(header))


def from_memory(image: Any) -> ImageFile:
    """Wrap the nibabel `image`."""
    name = "The nibabel image"
    shape, header = _validate_shape(image.shape, name), image.header
    is_nifti = hasattr(header, "get_sform")
    if image.affine is None:
        raise make_no_geometry_error(name)
    steps, origin = (
        _get_geometry(header, shape, name, image.affine) if is_nifti else split_affine(image.affine)
    )
    try:
        values = np.ascontiguousarray(np.asarray(image.dataobj).T).reshape(shape)
    except (OSError, EOFError) as error:
        raise make_damaged_error(name) from error
    check_real_dtype(values.dtype, name)
    description = _get_description(header) if is_nifti else ""
    return ImageFile(name, shape[1:], steps, origin, list(values), zlib_ng.crc32(values.data), description)


def _read_header(file: IO[bytes], name: str) -> Any:
    from nibabel import Nifti1Header, Nifti2Header

    block = file.read(Nifti2Header.sizeof_hdr)
    for header_class in (Nifti1Header, Nifti2Header):
        if header_class.may_contain_header(block):
            return header_class(block[: header_class.sizeof_hdr], check=False)
    raise make_damaged_error(name)


def _get_description(header: Any) -> str:
    return header["descrip"].item().decode("latin-1")


def _validate_shape(sizes: tuple[int, ...], name: str) -> tuple[int, int, int, int]:
    """Validate the NIfTI dimensions `sizes`, and return (volumes, slices, rows, columns)."""
    columns, rows, slices, *rest = (*map(int, sizes), 1, 1)
    check_voxel_count((*rest, slices, rows, columns), name)
    if sum(n > 1 for n in rest) > 1:
        raise Refusal(
            "dimensions", "{name} has more than four dimensions. Save it as a 3-D or 4-D image.", name=name
        )
    return math.prod(rest), slices, rows, columns


def _get_geometry(
    header: Any, shape: tuple[int, ...], name: str, affine: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return (steps, origin) in LPS mm from `affine`, else from the sform, else from the qform."""
    has_sform, has_qform = header["sform_code"] > 0, header["qform_code"] > 0
    if not (has_sform or has_qform):
        raise make_no_geometry_error(name)
    header, unit_mm = header.copy(), _UNIT_MM.get(int(header["xyzt_units"]) % 8, 1.0)
    header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1  # the standard reads a qfac of 0 as 1
    if has_sform and has_qform:
        _require_consistent_affines(header.get_sform() * unit_mm, header.get_qform() * unit_mm, shape, name)
    if affine is None:
        affine = header.get_sform() if has_sform else header.get_qform()
    return split_affine(affine * unit_mm)


def _require_consistent_affines(
    sform: np.ndarray, qform: np.ndarray, shape: tuple[int, ...], name: str
) -> None:
    """Reject an `sform` and `qform` that disagree: programs differ in which they use, misplacing masks."""
    spacing_mm = np.linalg.norm(sform[:3, :3], axis=0)
    is_sheared = not np.allclose(
        sform[:3, :3].T @ sform[:3, :3], np.diag(spacing_mm**2), atol=1e-3 * spacing_mm.max() ** 2
    )
    sizes = np.array(shape[:0:-1]) * (not is_sheared)  # a qform cannot shear: only its origin can agree
    corners = [(*corner, 1) for corner in itertools.product(*((0, max(n - 1, 0)) for n in sizes))]
    distance_mm = float(np.linalg.norm(corners @ (sform - qform)[:3].T, axis=1).max())
    if distance_mm > max(spacing_mm.min() / 2, _QUATERNION_ROUNDING * np.linalg.norm(sizes * spacing_mm)):
        error = Refusal(
            "qform-against-sform",
            "{name} states two positions for its voxels, {apart_mm:.1f} mm apart: its qform and its sform. "
            "Convert it from the DICOM again, or save it with the wrong one's code set to 0.",
            name=name,
            apart_mm=distance_mm,
        )
        raise_or_collect(error)


def _read_voxels(
    file: IO[bytes],
    shape: tuple[int, int, int, int],
    dtype: np.dtype,
    slope: float | None,
    intercept: float | None,
) -> tuple[list[Voxels], int]:
    size = math.prod(shape) * dtype.itemsize
    is_scaled = slope is not None and (slope, intercept) != (1, 0)
    scale = (np.full(shape[1], slope), np.full(shape[1], intercept)) if is_scaled else ()
    digest = zlib_ng.crc32(repr((slope, intercept)).encode())
    if size <= _IN_MEMORY_BYTES:
        data = file.read(size)
        values = np.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)
        arrays = [LazyVoxels(shape[1:], array.__getitem__, *scale) if scale else array for array in values]
        return arrays, zlib_ng.crc32(data, digest)

    slice_file = _TemporarySliceFile(shape[2:], dtype)
    for start in range(0, size, _CHUNK_BYTES):
        chunk = file.read(expected_bytes := min(_CHUNK_BYTES, size - start))
        if len(chunk) < expected_bytes:
            raise EOFError
        try:
            slice_file.file.write(chunk)
        except OSError as error:
            raise Refusal(
                "no-temporary-space",
                "The image cannot be unpacked to {path}: {reason}. Free some space there.",
                path=tempfile.gettempdir(),
                reason=error.strerror,
            ) from error
        digest = zlib_ng.crc32(chunk, digest)

    def make_volume(volume_index: int) -> Voxels:
        return LazyVoxels(
            shape[1:], lambda index: slice_file.read_plane(volume_index * shape[1] + index), *scale
        )

    return [make_volume(volume_index) for volume_index in range(shape[0])], digest


class _TemporarySliceFile:
    """Slices in an anonymous temporary file, which is deleted when the image is garbage-collected."""

    def __init__(self, shape: tuple[int, int], dtype: np.dtype) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self._shape, self._dtype, self._lock = shape, dtype, threading.Lock()

    def read_plane(self, index: int) -> np.ndarray:
        size = math.prod(self._shape) * self._dtype.itemsize
        with self._lock:
            self.file.seek(index * size)
            data = self.file.read(size)
        return np.frombuffer(data, self._dtype).reshape(self._shape).astype(self._dtype.newbyteorder("="))
