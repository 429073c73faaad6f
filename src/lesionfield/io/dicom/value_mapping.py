"""Real world value mappings (DICOM PS3.3 C.7.6.16.2.11), which convert stored pixel values to a unit."""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lesionfield.errors import Refusal
from lesionfield.io.dicom.header import Header


class _Segment(NamedTuple):
    """Maps stored values from `first` to `last` by `table` or, if it is empty, by `slope` and `intercept`."""

    first: float
    last: float
    slope: float
    intercept: float
    table: np.ndarray


@dataclass(frozen=True, eq=False)
class Lookup:
    """A non-linear or piecewise mapping of stored values."""

    segments: tuple[_Segment, ...]

    def map_values(self, stored: np.ndarray) -> np.ndarray:
        """Return the real values of `stored`, with NaN where no segment defines one."""
        mapped = np.full(stored.shape, np.nan, np.float32)
        for first, last, slope, intercept, table in self.segments:
            in_range = (stored >= first) & (stored <= last)
            values = stored[in_range].astype(float)
            mapped[in_range] = (
                table[(values - first).astype(int)] if table.size else slope * values + intercept
            )
        return mapped

    def compute_digest(self) -> bytes:
        """Return bytes that change with the mapping, for the scan's fingerprint."""
        return repr([(*segment[:4], zlib.crc32(segment.table.data)) for segment in self.segments]).encode()


class Rescale(NamedTuple):
    """Converts stored values by `lookup`, if there is one, and then by `slope` and `intercept`."""

    slope: float
    intercept: float
    lookup: Lookup | None = None


def group_mappings(header: Header) -> dict[str, list[Header]]:
    """Return the mapping items of `header` that have a slope or a lookup table, by UCUM unit code."""
    items_by_unit = defaultdict(list)
    for item in header.get_items("RealWorldValueMappingSequence"):
        if item.get_number("RealWorldValueSlope") or item.get_bytes("RealWorldValueLUTData"):
            unit = item.get_item("MeasurementUnitsCodeSequence")
            items_by_unit[unit.get_text("CodeValue") or unit.get_text("LongCodeValue")].append(item)
    return items_by_unit


def parse_mapping(items: Sequence[Header], header: Header) -> Rescale:
    """Combine `items`, which map the stored values of the slice with `header` to one unit."""
    is_signed = header.get_number("PixelRepresentation") != 0
    segments = tuple(_parse_segment(item, is_signed) for item in items)
    lines = {(segment.slope, segment.intercept) for segment in segments}
    if len(lines) == 1 and not any(segment.table.size for segment in segments):
        return Rescale(*lines.pop())
    return Rescale(1.0, 0.0, Lookup(segments))


def _parse_segment(item: Header, is_signed: bool) -> _Segment:
    first, last = _get_bound(item, "First", is_signed, -np.inf), _get_bound(item, "Last", is_signed, np.inf)
    table = item.get_array("RealWorldValueLUTData", "f8")
    if item.get_bytes("RealWorldValueLUTData") and (not table.size or table.size != last - first + 1):
        raise Refusal(
            "unusable-rescale",
            "A slice's real world value lookup table has {count} entries for the stored values {first:g} to "
            "{last:g}. Export the series again.",
            count=table.size,
            first=first,
            last=last,
        )
    slope, intercept = item.get_number("RealWorldValueSlope"), item.get_number("RealWorldValueIntercept")
    return _Segment(first, last, slope or 1.0, intercept or 0.0, table)


def _get_bound(item: Header, end: str, is_signed: bool, default: float) -> float:
    keyword = f"RealWorldValue{end}ValueMapped"
    # In implicit VR, only the Pixel Representation determines whether the value is US or SS.
    integers = item.get_numbers(keyword) or item.get_array(keyword, "i2" if is_signed else "u2").tolist()
    return (*item.get_numbers(f"DoubleFloat{keyword}"), *integers, default)[0]
