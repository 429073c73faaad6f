"""A DICOM file with an eagerly parsed header and lazily decoded pixels."""

import io
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pydicom
from pydicom import uid
from pydicom.encaps import get_frame
from pydicom.filereader import data_element_generator
from pydicom.pixels import get_decoder
from pydicom.uid import UID, RLELossless
from zlib_ng import zlib_ng

from lesionfield.errors import Refusal
from lesionfield.io import limits
from lesionfield.io.dicom import codec_process
from lesionfield.io.dicom.header import EMPTY, Header
from lesionfield.io.dicom.sources import DeflatedSource, FileSource
from lesionfield.io.dicom.tags import PARSED_TAGS

PIXEL_KEYWORDS = {0x7FE00010: "PixelData", 0x7FE00008: "FloatPixelData", 0x7FE00009: "DoubleFloatPixelData"}

_UNDEFINED_LENGTH = 0xFFFFFFFF
_END_OF_FRAGMENTS = b"\xfe\xff\xdd\xe0\0\0\0\0"
_SMALL_BYTES, _SAMPLE_BYTES = 128 * 2**10, 16 * 2**10
_FIRST_READ_BYTES = 32 * 2**10
_STORAGE = re.escape("1.2.840.10008.5.1.4.1.1.")
_SCAN_CLASSES = {
    name: re.compile(_STORAGE + endings)
    for name, endings in {"CT": r"2(\.[12])?", "MR": r"4(\.[14])?", "PT": r"(128|128\.1|130)"}.items()
}
# Radiotherapy, segmentations and raw data, reports, documents, presentation states: only listed.
_NOT_IMAGES = re.compile(_STORAGE + r"(481|66|88|104|11)\b")
_AFTER_META, _AFTER_SERIES, _AT_PIXELS = 0x00030000, 0x00210000, min(PIXEL_KEYWORDS)


@dataclass(eq=False)
class DicomFile:
    """A file with a DICOM signature.

    Attributes:
        source: The byte source.
        meta: Its file meta information.
        header: The attributes that could be read.
        syntax: Its transfer syntax.
        pixels: The keyword, value offset and declared length of the pixel data.
        is_truncated: Whether the header is truncated or cannot be parsed completely.
        original: The stored file, if `source` is its inflated data set.
    """

    source: FileSource
    meta: Header = EMPTY
    header: Header = EMPTY
    syntax: str = ""
    pixels: tuple[str, int, int] | None = None
    is_truncated: bool = False
    original: FileSource | None = field(default=None, repr=False)

    @property
    def sop_class(self) -> str:
        in_meta = self.meta.get_text("MediaStorageSOPClassUID")
        return in_meta if self.is_truncated and in_meta else self.header.get_text("SOPClassUID") or in_meta

    @property
    def modality(self) -> str:
        """The Modality value. If it is missing or non-standard, it is derived from the SOP class."""
        declared = self.header.get_text("Modality")
        by_class = (name for name, pattern in _SCAN_CLASSES.items() if pattern.fullmatch(self.sop_class))
        return declared if declared in _SCAN_CLASSES else next(by_class, declared)

    @property
    def sop_instance(self) -> str:
        return self.header.get_text("SOPInstanceUID") or self.meta.get_text("MediaStorageSOPInstanceUID")

    @property
    def frame_count(self) -> int:
        return int(self.header.get_number("NumberOfFrames") or 1)

    @property
    def shape(self) -> tuple[int, int]:
        return int(self.header.get_number("Rows") or 0), int(self.header.get_number("Columns") or 0)

    def is_complete(self) -> bool:
        """Return whether the pixel data is complete."""
        if self.pixels is None:
            return False
        _, start, length = self.pixels
        if length != _UNDEFINED_LENGTH:
            rows, columns = self.shape
            expected_bytes = (
                rows * columns * self.frame_count * (self.header.get_number("BitsAllocated") or 0) / 8
            )
            # Padding is harmless after one frame. With several, it implies a wrong size that shears them.
            is_length_valid = 0 < expected_bytes <= length and (
                self.frame_count == 1 or length < expected_bytes + rows * self.frame_count
            )
            return is_length_valid and start + length <= self.source.size
        size = self.source.size
        return self.read(size - 8, 8) == _END_OF_FRAGMENTS or _END_OF_FRAGMENTS in self.read(start, size)

    def compute_digest(self) -> int:
        """Return a checksum of the pixel data or, for a large image, of a sample from its middle."""
        start = self.pixels[1] if self.pixels else 0
        size = self.source.size - start
        count = size if size <= _SMALL_BYTES else min(_SAMPLE_BYTES * self.frame_count, size)
        return zlib_ng.crc32(self.read(start + (size - count) // 2, count))

    def decode_frame(self, frame: int) -> np.ndarray:
        """Return the stored values of the 0-based `frame`."""
        assert self.pixels is not None
        keyword, start, length = self.pixels
        rows, columns = self.shape
        allocated = int(self.header.get_number("BitsAllocated") or 0)
        options: dict[str, Any] = {
            "rows": rows,
            "columns": columns,
            "number_of_frames": self.frame_count,
            "samples_per_pixel": 1,
            "photometric_interpretation": "MONOCHROME2",  # MONOCHROME1 inverts the display, not the values
            "bits_allocated": allocated,
            "bits_stored": int(self.header.get_number("BitsStored") or allocated),
            "pixel_representation": int(self.header.get_number("PixelRepresentation") or 0),
            "pixel_keyword": keyword,
        }
        try:
            with self.source.open() as file:
                file.seek(start)
                if self.syntax == RLELossless or not UID(self.syntax).is_encapsulated:
                    values, _ = get_decoder(self.syntax).as_array(file, index=frame, raw=True, **options)  # type: ignore[arg-type]
                else:
                    data = get_frame(file, frame, number_of_frames=self.frame_count)
                    values = codec_process.decode_frame(self.syntax, data, options | {"number_of_frames": 1})
        except Exception as error:  # pydicom raises many exception classes on corrupt data
            raise (
                self._make_decoding_error() if length == _UNDEFINED_LENGTH else self.make_damaged_error()
            ) from error
        return values.astype(values.dtype.newbyteorder("="), copy=False)

    def read_dataset(self) -> pydicom.Dataset:
        """Read the complete header with pydicom."""
        try:
            with (self.original or self.source).open() as file:
                return pydicom.dcmread(file, stop_before_pixels=True, force=True)
        except Exception as error:
            raise self.make_damaged_error() from error

    def make_damaged_error(self) -> Refusal:
        """Make the damaged-file error for this file."""
        return Refusal(
            "damaged-file",
            "{path} is truncated or damaged. Copy or export the series again.",
            path=self.source.name,
        )

    def _make_decoding_error(self) -> Refusal:
        return Refusal(
            "undecodable-pixels",
            "The pixels of {path} ({syntax}) are damaged or cannot be decoded. "
            "Export the series again, uncompressed.",
            path=self.source.name,
            syntax=UID(self.syntax).name,
        )

    def read(self, start: int, count: int) -> bytes:
        """Read up to `count` bytes from offset `start`."""
        try:
            return self.source.read(start, count)
        except Exception as error:
            raise self.make_damaged_error() from error


class _ElementRun(NamedTuple):
    """Consecutive elements: their encoded bytes, and those that are in `PARSED_TAGS`."""

    data: bytes
    elements: dict[int, Any]


class _StopElement(NamedTuple):
    """The element at which parsing ended."""

    tag: int
    length: int
    value_start: int


class _Parser:
    """Parses data sets of one encoding up to an end tag, and caches the previous one.

    pydicom parses each element. The files of a series differ in only a few, so a run of elements whose bytes
    are the same as in the file before is taken from that file, unparsed. On 327 real files
    that takes 26 ms, where `pydicom.dcmread` takes 225 ms with `specific_tags` and 310 ms without.
    """

    def __init__(self, is_implicit: bool, is_little_endian: bool, end: int) -> None:
        self._encoding, self._end = (is_implicit, is_little_endian), end
        # By the first four bytes, which are the tag.
        self._last: dict[bytes, _ElementRun] = {}
        self._runs: dict[bytes, _ElementRun] = {}
        self._varying: set[bytes] = set()
        self._series = b""

    def parse(self, head: bytes, offset: int, elements: dict[int, Any]) -> tuple[int, _StopElement | None]:
        """Add the `PARSED_TAGS` of `head`, from `offset` on, to `elements`.

        Return the end offset and the element at which parsing stopped (None if `head` is truncated).
        """
        stream, stop = io.BytesIO(head), None

        def should_stop(tag: int, vr: str | None, length: int) -> bool:
            nonlocal stop
            if int(tag) >= self._end:
                stop = _StopElement(int(tag), length, stream.tell())
            return stop is not None

        generator = data_element_generator(stream, *self._encoding, should_stop)
        runs, new_runs = [], {}
        while True:
            key = head[offset : offset + 4]
            run = self._runs.get(key)
            if run is None or not head.startswith(run.data, offset):
                run = self._last.get(key)
                if run is None or not head.startswith(run.data, offset):
                    stream.seek(offset)
                    if (element := next(generator, None)) is None:
                        break
                    tag = int(element.tag)
                    run = new_runs[key] = _ElementRun(
                        head[offset : stream.tell()], {tag: element} if tag in PARSED_TAGS else {}
                    )
            runs.append(run)
            elements.update(run.elements)
            offset += len(run.data)
        if stop and not self._varying.issuperset(new_runs):
            self._update_runs(runs, new_runs, Header(elements).get_bytes("SeriesInstanceUID"))
        return offset, stop

    def _update_runs(
        self, segments: list[_ElementRun], new_runs: dict[bytes, _ElementRun], series: bytes
    ) -> None:
        """Record which elements vary within `series`, and merge the constant `segments` into runs."""
        self._varying = self._varying | new_runs.keys() if series == self._series else set()
        self._last, self._series = self._last | new_runs, series
        self._runs, run = {}, []
        for segment in [*segments, None]:
            if segment is not None and segment.data[:4] not in self._varying:
                run.append(segment)
            elif run:
                elements = {tag: element for member in run for tag, element in member.elements.items()}
                self._runs[run[0].data[:4]] = _ElementRun(b"".join(member.data for member in run), elements)
                run = []


class HeaderReader:
    """Reads file headers sequentially, reusing parser caches between files."""

    def __init__(self) -> None:
        self._parsers: dict[tuple[bool, bool, int, str], _Parser] = {}

    def read(self, source: FileSource) -> DicomFile | None:
        """Parse the header of `source`. Return None if it is not DICOM."""
        file, count = DicomFile(source), _FIRST_READ_BYTES
        try:
            head = source.read(0, count)
        except Exception as error:
            raise Refusal(
                "unreadable-file",
                "{path} cannot be read. Check it, or unpack the zip that contains it.",
                path=source.name,
            ) from error
        start = 132 if head[128:132] == b"DICM" else 0
        if not start and (head[:2] not in (b"\2\0", b"\10\0") or head[3:4] != b"\0"):
            return None
        while True:
            try:
                file.is_truncated = not self._parse_header(file, head, start)
            except Refusal:
                raise
            except Exception:  # pydicom raises many exception classes on truncated or corrupt data
                file.is_truncated = True
            if (
                not file.is_truncated
                or len(head) < count
                or count >= limits.MAX_HEADER_BYTES
                or file.original
            ):
                return file if start or file.header.get_text("SOPInstanceUID") else None
            count *= 16
            head = file.read(0, count)

    def _parse_header(self, file: DicomFile, head: bytes, start: int) -> bool:
        """Parse `head` from offset `start` into `file`. Return whether the header is complete."""
        meta: dict[int, Any] = {}
        elements: dict[int, Any] = {}
        file.meta, file.header = Header(meta), Header(elements)
        start, _ = self._get_parser(False, True, _AFTER_META).parse(head, start, meta)
        declared_class, file.syntax = (
            file.meta.get_text("MediaStorageSOPClassUID"),
            file.meta.get_text("TransferSyntaxUID"),
        )
        if declared_class == uid.MediaStorageDirectoryStorage:
            return True
        if file.syntax == uid.DeflatedExplicitVRLittleEndian:
            file.original, file.source = file.source, DeflatedSource(file.source, start)
            head, start = file.source.read(0, limits.MAX_HEADER_BYTES), 0

        vr = head[start + 4 : start + 6]
        is_implicit = not (vr.isalpha() and vr.isupper())  # some files declare the wrong transfer syntax
        file.syntax = file.syntax or (
            uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian
        )
        end = _AFTER_SERIES if _NOT_IMAGES.match(declared_class) else _AT_PIXELS
        parser = self._get_parser(is_implicit, file.syntax != uid.ExplicitVRBigEndian, end, declared_class)
        _, stop = parser.parse(head, start, elements)
        if stop and stop.tag in PIXEL_KEYWORDS:
            file.pixels = PIXEL_KEYWORDS[stop.tag], stop.value_start, stop.length
            return True
        is_at_end = stop is not None or len(head) >= file.source.size
        is_scan = any(
            pattern.fullmatch(sop_class)
            for pattern in _SCAN_CLASSES.values()
            for sop_class in (declared_class, file.sop_class)
        )
        return is_at_end and not is_scan and bool(file.header.get_text("SeriesInstanceUID"))

    def _get_parser(
        self, is_implicit: bool, is_little_endian: bool, end: int, sop_class: str = ""
    ) -> _Parser:
        """Return a parser per `sop_class`, so that interleaved PET and CT files do not evict cached runs."""
        if (key := (is_implicit, is_little_endian, end, sop_class)) not in self._parsers:
            self._parsers[key] = _Parser(is_implicit, is_little_endian, end)
        return self._parsers[key]
