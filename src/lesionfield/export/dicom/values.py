"""Conversion of values to valid DICOM value representations (PS3.5 section 6.2)."""

import re
from collections.abc import Iterable
from datetime import datetime
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pydicom import Dataset
from pydicom.charset import python_encoding
from pydicom.multival import MultiValue


def build_item(**values: Any) -> Dataset:
    """Build a dataset from the DICOM keywords in `values`, omitting those that are None."""
    dataset = Dataset()
    for keyword, value in values.items():
        if value is not None:
            setattr(dataset, keyword, value)
    return dataset


def format_text(value: Any, max_bytes: int = 64) -> str:
    """Format `value` as one line of at most `max_bytes`, without backslashes, which delimit DICOM values."""
    joined = "/".join(map(str, value)) if isinstance(value, MultiValue) else str(value or "")
    line = re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", joined.replace("\\", "/")).strip()
    return line.encode(errors="replace")[:max_bytes].decode(errors="ignore").rstrip()


def format_decimals(numbers: ArrayLike) -> list[str]:
    """Format `numbers` as Decimal Strings, which are limited to 16 bytes."""
    return [f"{round(number, 9) + 0.0:.10g}" for number in np.ravel(numbers).tolist()]


def build_code_sequence(value: str, scheme: str, meaning: str) -> list[Dataset]:
    """Build a code sequence with one item from `value`, `scheme` and `meaning`."""
    return [build_item(CodeValue=value, CodingSchemeDesignator=scheme, CodeMeaning=meaning)]


def format_person_name(value: Any) -> str:
    """Limit `value` to three component groups, each of at most five components and 64 characters."""
    groups = format_text(value, 1024).split("=")[:3]
    return "=".join("^".join(group.split("^")[:5])[:64] for group in groups)


def format_date(value: Any) -> str:
    """Format `value` (YYYYMMDD, YYYY-MM-DD or YYYY.MM.DD) as YYYYMMDD. Return "" if it is invalid."""
    match = re.fullmatch(r"([12]\d{3})[-./]?(\d\d)[-./]?(\d\d)", format_text(value))
    try:
        return f"{datetime(*map(int, match.groups())):%Y%m%d}" if match else ""  # type: ignore[arg-type]
    except ValueError:
        return ""


def format_time(value: Any) -> str:
    """Format `value` as HHMMSS.FFFFFF or a prefix of that, removing colons. Return "" if it is invalid."""
    digits = format_text(value).replace(":", "")
    match = re.fullmatch(r"(([01]\d|2[0-3])([0-5]\d([0-5]\d(\.\d{1,6})?)?)?)((?<=\.\d{6})\d+)?", digits)
    return match[1] if match else ""


def make_unique_names(
    names: Iterable[str], reserved_names: Iterable[str] = (), significant_length: int = 64
) -> list[str]:
    """Fit `names` to Long Strings that differ from each other and from `reserved_names`, ignoring case.

    They differ within the first `significant_length` characters. A duplicate gets a number there, followed
    by its full name in brackets if it was longer than that.
    """

    def get_key(name: str) -> str:
        return name.strip()[:significant_length].rstrip().casefold()

    used_keys, unique_names = set(map(get_key, reserved_names)), []
    for name in (format_text(name) or "lesion" for name in names):
        candidate, number = name, 1
        while get_key(candidate) in used_keys:
            number += 1
            stem = format_text(name[: significant_length - len(f" {number}")], 58)
            candidate = format_text(f"{stem} {number}" + f" ({name})" * (len(name) > significant_length))
        used_keys.add(get_key(candidate))
        unique_names.append(candidate)
    return unique_names


def select_character_set(texts: Iterable[str], source_character_set: Any) -> str:
    """Select the first that encodes `texts`: Latin-1, `source_character_set` if single-byte, or UTF-8."""
    joined_text = "".join(texts)
    for term in ("ISO_IR 100", str(source_character_set)):
        codec = python_encoding.get(term)
        is_one_byte = term.startswith("ISO_IR") and term not in ("ISO_IR 13", "ISO_IR 6")
        if codec and is_one_byte and joined_text.encode(codec, "replace").decode(codec) == joined_text:
            return term
    return "ISO_IR 192"
