"""Directory names for cases that are valid and distinct on Linux, macOS and Windows."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable

_MAX_NAME_BYTES = 100


_FORBIDDEN_PATTERN = re.compile(r'[<>:"/\\|?*\x00-\x1f\x7f]|^[. =+@-]|[. ]$')


_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³]) *(\..*)?", re.IGNORECASE)


def assign_directory_names(cases: Iterable[str], reserved: Iterable[str] = ()) -> dict[str, str]:
    """Map each of `cases` to a portable directory name that avoids `reserved`, with a digest if needed."""
    directory_names, used_names = {}, set(map(_normalise_file_name, reserved))
    for case in cases:
        name = case
        while not _is_portable_name(name) or _normalise_file_name(name) in used_names:
            stem = re.sub(r"[^A-Za-z0-9]+", "_", case)[:40].strip("_") or "case"
            name = f"{stem}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
        directory_names[case] = name
        used_names.add(_normalise_file_name(name))
    return directory_names


def _is_portable_name(name: str) -> bool:
    is_valid_length = 0 < len(name.encode()) <= _MAX_NAME_BYTES
    return is_valid_length and not _FORBIDDEN_PATTERN.search(name) and not _WINDOWS_DEVICE.fullmatch(name)


def _normalise_file_name(name: str) -> str:
    return unicodedata.normalize("NFC", name.upper().casefold())
