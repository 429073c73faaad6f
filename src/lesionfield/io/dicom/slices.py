"""Extracts slices from single-frame, enhanced multi-frame and mosaic files."""

import functools
import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pydicom.datadict import keyword_dict

from lesionfield.errors import Refusal
from lesionfield.io import limits
from lesionfield.io.dicom import tags
from lesionfield.io.dicom.file import DicomFile
from lesionfield.io.dicom.header import Header
from lesionfield.io.dicom.value_mapping import Lookup

# Functional groups whose attributes are merged into a frame's header. Later ones take precedence.
_FUNCTIONAL_GROUPS = (
    tags.PHILIPS_FRAME,
    "UnassignedSharedConvertedAttributesSequence",
    "UnassignedPerFrameConvertedAttributesSequence",
    "PixelMeasuresSequence",
    "PlanePositionSequence",
    "PlaneOrientationSequence",
    "PixelValueTransformationSequence",
    "FrameContentSequence",
    "CardiacSynchronizationSequence",
    "RespiratorySynchronizationSequence",
    "CTImageFrameTypeSequence",
    "PETFrameTypeSequence",
    "PETReconstructionSequence",
    "MRImageFrameTypeSequence",
    "MREchoSequence",
    "MRDiffusionSequence",
)
_VALUE_MAPPING_TAG = keyword_dict["RealWorldValueMappingSequence"]


@dataclass(eq=False, slots=True)
class Slice:
    """One slice and its geometry.

    Attributes:
        file: The file that contains it.
        header: The file's attributes, overridden by the frame's.
        position: The centre of its first pixel.
        orientation: The directions along a row and down a column.
        spacing_mm: Between rows and between columns.
        shape: Rows and columns.
        frame: Its frame in the file, from 0.
        corner: Its first row and column, if it is a tile of a mosaic.
        lookup: Applied to the stored values when they are decoded.
    """

    file: DicomFile
    header: Header
    position: tuple[float, ...]
    orientation: tuple[float, ...]
    spacing_mm: tuple[float, ...]
    shape: tuple[int, int]
    frame: int = 0
    corner: tuple[int, int] | None = None
    lookup: Lookup | None = None

    @property
    def has_geometry(self) -> bool:
        return (len(self.position), len(self.orientation), len(self.spacing_mm)) == (3, 6, 2)

    @property
    def image_type(self) -> list[str]:
        return self.header.get_codes("FrameType") or self.header.get_codes("ImageType")

    @property
    def order(self) -> tuple[float, int]:
        """Sort key in the scanner's instance and frame order."""
        return self.file.header.get_number("InstanceNumber") or 0, self.frame

    def is_parallel_to(self, other: Slice) -> bool:
        """Return whether `other` has the same orientation, pixel spacing and shape."""
        geometry, other_geometry = self.orientation + self.spacing_mm, other.orientation + other.spacing_mm
        return self.shape == other.shape and (
            geometry == other_geometry or math.dist(geometry, other_geometry) < 1e-3
        )

    def decode_pixels(self) -> np.ndarray:
        """Return the stored pixel values, mapped by `lookup` if there is one."""
        values = self.file.decode_frame(self.frame)
        if self.lookup:
            values = self.lookup.map_values(values)
        if self.corner is None:
            return values
        (row, column), (rows, columns) = self.corner, self.shape
        return values[row : row + rows, column : column + columns].copy()


def extract_slices(file: DicomFile) -> list[Slice]:
    """Return the slices of `file`, which must have pixel data."""
    header = file.header
    if file.frame_count > limits.MAX_FRAMES:
        raise Refusal(
            "over-limit",
            "{path} is over the limit of {limit:,} frames. Export it in parts.",
            path=file.source.name,
            limit=limits.MAX_FRAMES,
        )
    if groups := header.get_items("PerFrameFunctionalGroupsSequence"):
        if len(groups) != file.frame_count:
            raise file.make_damaged_error()
        shared = _merge_functional_groups(header, header.get_item("SharedFunctionalGroupsSequence"))
        return [
            _make_slice(file, _merge_functional_groups(shared, group), frame)
            for frame, group in enumerate(groups)
        ]
    if file.frame_count > 1:
        raise Refusal(
            "no-geometry",
            "{path} has no per-frame positions. Export it as single slices.",
            path=file.source.name,
        )
    full_frame = _make_slice(
        file,
        _merge_functional_groups(header, header) if header.get_items("MRDiffusionSequence") else header,
        0,
    )
    # A UIH grid states a position only for each tile.
    if file.modality == "MR" and (len(full_frame.orientation), len(full_frame.spacing_mm)) == (6, 2):
        if "MOSAIC" in full_frame.image_type and full_frame.has_geometry:
            return _split_siemens_mosaic(full_frame)
        if len(items := header.get_items(tags.UIH_TILES)) > bool(full_frame.position):
            return _split_mosaic(
                full_frame, [item.get_numbers("ImagePositionPatient") for item in items], is_square=False
            )
        if "VFRAME" in full_frame.image_type and header.get_number(tags.UIH_TILE_COUNT) != 1:
            raise _make_mosaic_error(file)
    return [full_frame]


def get_csa_values(header: Header, name: str) -> list[Any]:
    """Return the values of the field `name` in the Siemens CSA image header."""
    return (
        _parse_csa(data).get(name, {}).get("items", [])
        if (data := header.get_bytes(tags.SIEMENS_CSA))
        else []
    )


@functools.lru_cache(maxsize=4)
def _parse_csa(data: bytes) -> dict[str, Any]:
    with warnings.catch_warnings(action="ignore"):  # on import, nibabel calls its DICOM code experimental
        from nibabel.nicom import csareader
    try:
        return csareader.read(data)["tags"]
    except Exception:  # anonymisers blank it
        return {}


def _make_slice(file: DicomFile, header: Header, frame: int) -> Slice:
    geometry = map(header.get_numbers, ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing"))
    return Slice(file, header, next(geometry), next(geometry), next(geometry), file.shape, frame)


def _merge_functional_groups(base: Header, group: Header) -> Header:
    elements = dict(base.elements)
    for key in _FUNCTIONAL_GROUPS:
        elements.update(group.get_item(key).elements)
    elements.update(Header(elements).get_item("DiffusionGradientDirectionSequence").elements)
    if _VALUE_MAPPING_TAG in group.elements:
        elements[_VALUE_MAPPING_TAG] = group.elements[_VALUE_MAPPING_TAG]
    return Header(elements)


def _split_siemens_mosaic(mosaic: Slice) -> list[Slice]:
    header = mosaic.header
    count = int(
        header.get_number(tags.SIEMENS_TILES) or [*get_csa_values(header, "NumberOfImagesInMosaic"), 0][0]
    )
    step_mm = header.get_number("SpacingBetweenSlices") or header.get_number("SliceThickness")
    if not 0 < count <= limits.MAX_FRAMES or not step_mm:
        raise _make_mosaic_error(mosaic.file)
    row_direction, column_direction = np.reshape(mosaic.orientation, (2, 3))
    normal = np.cross(row_direction, column_direction)
    if len(csa_normal := get_csa_values(header, "SliceNormalVector")) == 3:
        normal *= np.sign(normal @ csa_normal)
    elif abs(normal[0]) > max(abs(normal[1:])):  # sagittal tiles may run either way
        raise _make_mosaic_error(mosaic.file)
    # The stated position is that of one large slice with the same centre as the first tile.
    inset_mm = np.multiply(mosaic.shape, mosaic.spacing_mm) * (1 - 1 / math.ceil(math.sqrt(count))) / 2
    first = mosaic.position + inset_mm @ [column_direction, row_direction]
    positions = [tuple((first + tile * abs(step_mm) * normal).tolist()) for tile in range(count)]
    return _split_mosaic(mosaic, positions, is_square=True)


def _split_mosaic(mosaic: Slice, positions: list[tuple[float, ...]], *, is_square: bool) -> list[Slice]:
    tile_columns = math.ceil(math.sqrt(len(positions)))
    tile_rows = tile_columns if is_square else math.ceil(len(positions) / tile_columns)
    (rows, row_remainder), (columns, column_remainder) = (
        divmod(mosaic.shape[0], tile_rows),
        divmod(mosaic.shape[1], tile_columns),
    )
    if row_remainder or column_remainder:
        raise mosaic.file.make_damaged_error()
    return [
        replace(
            mosaic,
            position=position,
            shape=(rows, columns),
            corner=(n // tile_columns * rows, n % tile_columns * columns),
        )
        for n, position in enumerate(positions)
    ]


def _make_mosaic_error(file: DicomFile) -> Refusal:
    return Refusal(
        "unplaced-mosaic",
        "{path} is a mosaic without slice positions. Export it with its private attributes.",
        path=file.source.name,
    )
