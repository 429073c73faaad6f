"""Typed access to pydicom's raw elements. Values are converted on demand, for speed on large studies."""

import functools
import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from pydicom.charset import convert_encodings, decode_bytes, python_encoding
from pydicom.datadict import dictionary_VR, keyword_dict
from pydicom.valuerep import TEXT_VR_DELIMS
from pydicom.values import convert_SQ

from lesionfield.io.dicom.tags import PRIVATE_BLOCKS, PrivateTag

Key = str | PrivateTag
"""A standard keyword or a private attribute."""

_BINARY_DTYPES = {"US": "u2", "SS": "i2", "UL": "u4", "SL": "i4", "FL": "f4", "FD": "f8"}
_UNTYPED_VRS = (None, "UN", "OB")


class Header:
    """The attributes of a file, a frame or a sequence's item. An absent or unreadable value is empty."""

    __slots__ = ("_inherited_charset", "_private_tags", "elements")

    def __init__(self, elements: Mapping[int, Any], inherited_charset: str = "") -> None:
        self.elements, self._inherited_charset = elements, inherited_charset
        self._private_tags: list[int] | None = None

    @property
    def charset(self) -> str:
        """The Specific Character Set. An item without one inherits that of the enclosing data set."""
        return self.get_text("SpecificCharacterSet") or self._inherited_charset

    def get_bytes(self, key: Key) -> bytes:
        """Return the raw value of `key`."""
        element = self._get_element(key)
        return element.value if element is not None and isinstance(element.value, bytes) else b""

    def get_text(self, key: Key) -> str:
        """Return the code, UID or date value of `key`, without padding."""
        element = self._get_element(key)
        if element is None or not isinstance(element.value, bytes):
            return ""
        return element.value.decode("latin-1").strip(" \0")

    def get_codes(self, key: Key) -> list[str]:
        """Return the values of the code string `key` in upper case."""
        return [word.strip() for word in text.upper().split("\\")] if (text := self.get_text(key)) else []

    def get_free_text(self, key: Key) -> str:
        """Decode the text value of `key` with `charset`, keeping only printable characters."""
        names = [name for name in map(str.strip, self.charset.upper().split("\\")) if name in python_encoding]
        with warnings.catch_warnings(action="ignore"):  # undecodable bytes are replaced
            text = decode_bytes(self.get_bytes(key), convert_encodings(names or None), TEXT_VR_DELIMS)
        return "".join(filter(str.isprintable, text[:128])).strip()

    def get_numbers(self, key: Key) -> tuple[float, ...]:
        """Return the values of `key`, or an empty tuple unless all are finite numbers."""
        element = self._get_element(key)
        if element is None or not isinstance(element.value, bytes):
            return ()
        vr = element.VR
        if vr in _UNTYPED_VRS:
            vr = _get_standard_vr(key) if isinstance(key, str) else key.vr
        return _parse_numbers(element.value, vr, element.is_little_endian)

    def get_number(self, key: Key) -> float | None:
        """Return the first numeric value of `key`, or None."""
        values = self.get_numbers(key)
        return values[0] if values else None

    def get_array(self, key: Key, dtype: str) -> np.ndarray:
        """Return a view of the binary value of `key` as `dtype`, such as "f8"."""
        value, item_size = self.get_bytes(key), np.dtype(dtype).itemsize
        byte_order = ">" if value and not self._get_element(key).is_little_endian else "<"
        return np.frombuffer(value, byte_order + dtype, len(value) // item_size)

    def get_items(self, key: Key) -> list[Header]:
        """Return the items of the sequence `key`."""
        element = self._get_element(key)
        if element is None or not element.value:
            return []
        if not isinstance(element.value, bytes):
            return _wrap_items(element.value, self.charset)
        is_implicit = element.is_implicit_VR or element.VR == "UN"
        parse = _parse_items if len(element.value) < 4096 else _parse_items.__wrapped__
        return parse(element.value, is_implicit, element.is_little_endian, self.charset)

    def get_item(self, key: Key) -> Header:
        """Return the first item of the sequence `key`, or `EMPTY`."""
        return next(iter(self.get_items(key)), EMPTY)

    def matches_manufacturer(self, prefix: str | tuple[str, ...]) -> bool:
        """Return whether the upper-case Manufacturer starts with `prefix`."""
        return self.get_text("Manufacturer").upper().startswith(prefix)

    def _get_element(self, key: Key) -> Any:
        if isinstance(key, str):
            return self.elements.get(keyword_dict[key])
        group, fallback = key.group << 16, None
        if self._private_tags is None:
            self._private_tags = [tag for tag in self.elements if tag & 0x10000 and tag & 0xFF00]
        for tag in self._private_tags:
            if tag & 0xFFFF00FF == group | key.offset:
                element, block = self.elements[tag], tag >> 8 & 0xFF
                creator = getattr(self.elements.get(group | block), "value", None) or b""
                if not isinstance(creator, bytes) or creator.strip(b" \0").upper() == key.creator.encode():
                    return element
                # Anonymisers drop or rewrite the creator, and leave the value in the default block.
                if block == PRIVATE_BLOCKS[0] and (
                    not creator or self.matches_manufacturer(key.manufacturer)
                ):
                    fallback = element
        return fallback


EMPTY = Header({})

_get_standard_vr = functools.cache(dictionary_VR)


@functools.lru_cache(maxsize=1024)
def _parse_numbers(value: bytes, vr: str, is_little_endian: bool) -> tuple[float, ...]:
    try:
        if vr in _BINARY_DTYPES:
            values = np.frombuffer(value, "><"[is_little_endian] + _BINARY_DTYPES[vr]).tolist()
        else:
            values = value.rstrip(b"\0 ").replace(b",", b".").split(b"\\")
        numbers = tuple(map(float, values))
    except ValueError:
        return ()
    return numbers if all(map(math.isfinite, numbers)) else ()


@functools.lru_cache(maxsize=256)
def _parse_items(value: bytes, is_implicit: bool, is_little_endian: bool, charset: str) -> list[Header]:
    try:
        return _wrap_items(convert_SQ(value, is_implicit, is_little_endian), charset)
    except Exception:  # pydicom raises many exception classes on corrupt data
        return []


def _wrap_items(sequence: Any, charset: str) -> list[Header]:
    return [Header({int(tag): element for tag, element in item.items()}, charset) for item in sequence]
