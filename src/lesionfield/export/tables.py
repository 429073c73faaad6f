"""CSV files that are safe to open in a spreadsheet."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

_FORMULA_PATTERN = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER_PATTERN = r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?"
_NUMBER_LIST_PATTERN = re.compile(rf"{_NUMBER_PATTERN}([ ,;]+{_NUMBER_PATTERN})*")


def write_table(path: Path, rows: Iterable[Mapping[str, Any]], columns: Sequence[str] | None = None) -> None:
    """Write `rows` to `path` as UTF-8 CSV. `columns` defaults to all keys, in order of appearance."""
    if columns is None:
        rows = list(rows)
        columns = list(dict.fromkeys(name for row in rows for name in row))
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_escape_cell, columns))
        writer.writerows([_escape_cell(row.get(name)) for name in columns] for row in rows)


def _escape_cell(value: Any) -> Any:
    """Prefix `value` with an apostrophe if a spreadsheet would evaluate it. Numeric lists are exempt."""
    if isinstance(value, str) and _FORMULA_PATTERN.match(value) and not _NUMBER_LIST_PATTERN.fullmatch(value):
        return "'" + value
    return value
