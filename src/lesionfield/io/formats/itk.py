"""NRRD and MetaImage files, and SimpleITK images."""

import math
import os
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from lesionfield.errors import Refusal
from lesionfield.io.formats.image import (
    ImageFile,
    check_real_dtype,
    make_damaged_error,
    make_no_geometry_error,
)
from lesionfield.io.limits import MAX_TEXT_BYTES, check_voxel_count

# ITK defaults to a spacing of 1 mm where the header has none of these.
_GEOMETRY = re.compile(rb"^(space directions\s*:|\s*Element(Spacing|Size)\s*=)", re.IGNORECASE | re.MULTILINE)
_META_FIELD = re.compile(rb"^[ \t]*(\w+)[ \t]*=[ \t]*(.*?)[ \t\r]*$", re.MULTILINE)
_CHUNK_BYTES = 2**16


def from_file(path: Path) -> ImageFile:
    """Read the .nrrd, .nhdr, .mha or .mhd file at `path`."""
    import SimpleITK as sitk

    name, reader, is_meta = str(path), sitk.ImageFileReader(), path.suffix.lower().startswith(".m")
    reader.SetFileName(name)
    reader.SetImageIO("MetaImageIO" if is_meta else "NrrdImageIO")
    try:
        with path.open("rb") as file:
            head = file.read(MAX_TEXT_BYTES)
        compressed_data = _locate_compressed_data(path, head) if is_meta else None
        reader.ReadImageInformation()
        shape = reader.GetNumberOfComponents(), *reader.GetSize()[::-1]
        check_voxel_count(shape, name)
        if not _GEOMETRY.search(head):
            raise make_no_geometry_error(name)
        if compressed_data:
            _check_stream(*compressed_data, max_bytes=8 * math.prod(shape))
        return from_memory(reader.Execute(), name)
    except (RuntimeError, OSError, EOFError, zlib.error) as error:
        raise make_damaged_error(name) from error


def _locate_compressed_data(path: Path, head: bytes) -> tuple[Path, int] | None:
    """Return (file, offset) of a MetaImage's compressed data, or None. Reject a `head` that crashes ITK."""
    fields = {}
    for field in _META_FIELD.finditer(head):
        fields[field[1]] = field[2]
        if field[1] == b"ElementDataFile":
            break
    if fields.get(b"NDims") not in (b"2", b"3", b"4") or b"ElementDataFile" not in fields:
        raise make_damaged_error(str(path))
    data_file = os.fsdecode(fields[b"ElementDataFile"])
    if fields.get(b"CompressedData", b"")[:1] not in (b"T", b"t", b"1"):
        return None
    if data_file.upper() == "LOCAL":
        return path, field.end() + 1
    return (path.parent / data_file, 0) if os.path.isfile(path.parent / data_file) else None  # noqa: PTH113


def _check_stream(path: Path, start: int, max_bytes: int) -> None:
    """Verify the checksum of the compressed data in `path`. ITK ignores checksum failures in MetaImage."""
    inflater = zlib.decompressobj(32 + zlib.MAX_WBITS)  # zlib or gzip
    with path.open("rb") as file:
        file.seek(start)
        while not inflater.eof:
            if max_bytes < 0 or not (chunk := file.read(_CHUNK_BYTES)):
                raise EOFError
            max_bytes -= len(inflater.decompress(chunk))


def from_memory(image: Any, name: str = "The SimpleITK image") -> ImageFile:
    """Wrap the SimpleITK `image`. A fourth axis, or the components of a vector image, become volumes."""
    import SimpleITK as sitk

    dimensions, components = image.GetDimension(), image.GetNumberOfComponentsPerPixel()
    if dimensions != 3 and (dimensions != 4 or components > 1):
        raise Refusal(
            "dimensions",
            "{name} has {dimensions} dimensions. Give a 3-D image.",
            name=name,
            dimensions=dimensions,
        )
    check_voxel_count((components, *image.GetSize()[::-1]), name)
    values = np.asarray(_ArrayOwner(sitk.Image(image)))
    check_real_dtype(values.dtype, name)
    digest = zlib_ng.crc32(values.data)
    volumes = np.moveaxis(values, -1, 0) if components > 1 else values.reshape(-1, *values.shape[-3:])
    steps = (np.reshape(image.GetDirection(), (dimensions, dimensions)) * image.GetSpacing()).T[2::-1, :3]
    description = image.GetMetaData("descrip") if image.HasMetaDataKey("descrip") else ""
    return ImageFile(
        name, volumes.shape[1:], steps, np.array(image.GetOrigin()[:3]), list(volumes), digest, description
    )


class _ArrayOwner:
    """Exposes an image's buffer to NumPy, and keeps the image alive for the lifetime of the array."""

    def __init__(self, image: Any) -> None:
        import SimpleITK as sitk

        self._image = image
        self.__array_interface__ = sitk.GetArrayViewFromImage(image).__array_interface__
