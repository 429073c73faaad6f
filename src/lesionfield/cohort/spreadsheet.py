"""Parse a CSV file as spreadsheets save it: header, separator, rows, and cell values in any locale."""

import csv
import io
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Container
from dataclasses import dataclass
from pathlib import Path

from lesionfield.errors import Message, Refusal
from lesionfield.model import Point
from lesionfield.model.coordinates import parse_points
from lesionfield.model.modalities import MODALITIES

MAX_BYTES = 50_000_000
MAX_ROWS = 100_000
MAX_COLUMNS = 1000
MAX_TITLE_LINES = 100
_SEPARATORS = ",;\t|"
_DATA_COLUMNS = ("at", "input", *MODALITIES, "mask")  # a row with one of these is no comment
_BLANK_VALUES = {"", "-", "na", "n/a", "#n/a", "nan", "null", "none"}
_BOOLEAN_VALUES = dict.fromkeys(("yes", "y", "true", "1", "x"), True) | dict.fromkeys(
    ("no", "n", "false", "0"), False
)
_DECIMAL_COMMA = re.compile(r"[-+]?\d+(,\d+)?([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_GROUPED = re.compile(r"[-+]?\d{1,3}(?P<gap>[\s']|,(?=.*\.)|\.(?=.*,))\d{3}((?!(?P=gap))[.,]\d+)?")  # 6.586,2


@dataclass(frozen=True)
class Line:
    """One raw row.

    Attributes:
        number: The 1-based line of the file on which it starts.
        cells: The stripped cell texts by column key.
        fault: The error if the cells cannot be matched to the columns.
    """

    number: int
    cells: dict[str, str]
    fault: Message | None = None


@dataclass(frozen=True)
class Sheet:
    """The rows below a header, and each column's original title by column key."""

    titles: dict[str, str]
    lines: tuple[Line, ...]


def to_column_key(title: str, known: Collection[str] = ()) -> str:
    """Normalise `title` by case, spacing and brackets. "Weight (kg)" gives the `known` key weight_kg."""
    words = re.findall(r"[^\W_]+", title.casefold())
    spellings = {key.replace("_", ""): key for key in known}
    compact = "".join(words)
    return (
        spellings.get(compact)
        or spellings.get(compact.removesuffix("mm"))
        or "_".join(words)
        or title.strip()
    )


def read_sheet(path: Path, known: Collection[str], is_header: Callable[[Container[str]], bool]) -> Sheet:
    """Read the rows of `path` below the first line whose keys satisfy `is_header`."""
    text = _read_lines(path)
    skipped, separator = _find_header(
        text, path, lambda titles: is_header({to_column_key(t, known) for t in titles})
    )
    reader = csv.reader(itertools.islice(text, skipped, None), delimiter=separator, skipinitialspace=True)
    titles = [title.strip() for title in next(reader)]
    keys = [to_column_key(title, known) for title in titles]
    if len(keys) > MAX_COLUMNS:
        raise _build_size_error(path, f"{MAX_COLUMNS} columns")
    if duplicates := [key for key, count in Counter(keys).items() if key and count > 1]:
        template = "Line {line} of {path} has two columns called {column}. Rename one."
        raise Refusal("column-twice", template, line=skipped + 1, path=str(path), column=duplicates[0])

    lines, number = [], skipped + reader.line_num + 1
    try:
        for cells in reader:
            _check_quotes(cells, len(keys), separator)
            if (line := _parse_line(number, keys, [cell.strip() for cell in cells], separator)) is not None:
                lines.append(line)
            if len(lines) > MAX_ROWS:
                raise _build_size_error(path, f"{MAX_ROWS:,} rows")
            number = skipped + reader.line_num + 1
    except csv.Error:
        template = "Line {line} of {path} opens a quotation mark and does not close it."
        raise Refusal("open-quote", template, line=number, path=str(path)) from None
    if not lines:
        raise Refusal(
            "no-rows", "{path} has no rows below its header. Add one for each case.", path=str(path)
        )
    return Sheet({key: title for key, title in zip(keys, titles, strict=True) if key}, tuple(lines))


def _read_lines(path: Path) -> list[str]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise _build_size_error(path, f"{MAX_BYTES // 10**6} MB")
        return io.StringIO(path.read_text(encoding="utf-8-sig")).readlines()
    except UnicodeDecodeError:
        template = '{path} is not UTF-8 text. Save the table as "CSV UTF-8".'
        raise Refusal("not-utf-8", template, path=str(path)) from None
    except OSError as error:
        template = "Cannot read the table {path}: {cause}. Check the path."
        raise Refusal("no-such-file", template, path=str(path), cause=error.strerror) from None


def _build_size_error(path: Path, limit: str) -> Refusal:
    template = "{path} has more than {limit}. Split it into several tables."
    return Refusal("table-too-large", template, path=str(path), limit=limit)


def _find_header(text: list[str], path: Path, is_header: Callable[[list[str]], bool]) -> tuple[int, str]:
    """Return the number of lines above the header, and its separator."""
    for (index, line), separator in itertools.product(enumerate(text[:MAX_TITLE_LINES]), _SEPARATORS):
        cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True))
        if is_header(cells):
            return index, separator
    template = "{path} has no header with the column case and one for the scans. Start it with: case,input"
    raise Refusal("no-header", template, path=str(path))


def _check_quotes(cells: list[str], column_count: int, separator: str) -> None:
    """Raise `csv.Error` if an unclosed quotation mark has merged later rows into one of `cells`."""
    for cell in cells:
        if any(line.count(separator) >= max(column_count - 1, 2) for line in cell.split("\n")[1:]):
            raise csv.Error


def _parse_line(number: int, keys: list[str], cells: list[str], separator: str) -> Line | None:
    """Return the line for `cells`, or None for an empty row, a comment or a repeated header."""
    cells_by_key = {key: cell for key, cell in itertools.zip_longest(keys, cells, fillvalue="") if key}
    is_comment = (
        bool(cells) and cells[0].startswith("#") and not any(cells_by_key.get(key) for key in _DATA_COLUMNS)
    )
    if (
        not any(cells)
        or is_comment
        or all(to_column_key(cells_by_key[key], keys) == key for key in cells_by_key)
    ):
        return None
    surplus = [cell for cell in cells[len(keys) :] if cell]
    # An unquoted decimal comma shifts the later cells, even if the surplus cells are empty or untitled.
    if separator == "," and (len(cells) > len(keys) or any(cells[keys.index([*cells_by_key][-1]) + 1 :])):
        surplus += [f"{a},{b}" for a, b in itertools.pairwise(cells) if a.isdigit() and b.isdigit()]
    if surplus:
        fault = Message(
            "too-many-cells",
            "It has more cells than the header{see}. "
            "Put spaces between a point's numbers, or quotation marks round a cell that holds the separator.",
            see=f': see "{surplus[-1][:80]}"' if re.fullmatch(r"[-+\d.,eE ]+", surplus[-1]) else "",
        )
        return Line(number, cells_by_key, fault)
    return Line(number, cells_by_key)


# Cell parsers


def is_blank(cell: str) -> bool:
    """Return whether `cell` is empty or a missing-value marker such as "NA"."""
    return cell.casefold() in _BLANK_VALUES


def parse_number(cell: str) -> float:
    """Parse `cell` as one number with a decimal point or decimal comma."""
    if _THOUSANDS.fullmatch(cell):
        template = "It may mean {whole} or {fraction}. Write one of these."
        raise Refusal(
            "ambiguous-cell", template, whole=cell.replace(",", ""), fraction=cell.replace(",", ".")
        )
    if grouped := _GROUPED.fullmatch(cell):
        cell = cell.replace(grouped["gap"], "")
    return _parse_finite(cell)


def parse_positive(cell: str) -> float:
    """Parse `cell` as one number above zero."""
    if (value := parse_number(cell)) <= 0:
        raise Refusal("bad-cell", "Give a number above zero.")
    return value


def parse_boolean(cell: str) -> bool:
    """Parse `cell` as yes or no."""
    if cell.casefold() not in _BOOLEAN_VALUES:
        raise Refusal("bad-cell", "Write yes or no.")
    return _BOOLEAN_VALUES[cell.casefold()]


def parse_numbers(cell: str) -> tuple[float, ...]:
    """Parse `cell` as one or more numbers."""
    return tuple(_split_numbers(cell, lambda count: count > 0, "Give numbers such as 0 400 800."))


def parse_point_list(cell: str) -> tuple[Point, ...]:
    """Parse `cell` as one or more points of three numbers each."""
    values = _split_numbers(
        cell, lambda count: count > 0 and count % 3 == 0, "Give three numbers for each point."
    )
    if len(values) == 6 and re.fullmatch(r"-?\d+,\d+(,-?\d+,\d+){2}", cell):
        raise Refusal(
            "ambiguous-cell",
            "It may be two points, or one with decimal commas. Put spaces between the numbers.",
        )
    return parse_points(values)


def parse_box_corners(cell: str) -> tuple[Point, ...]:
    """Parse `cell` as two opposite corners."""
    return parse_points(
        _split_numbers(cell, lambda count: count == 6, "Give six numbers: two opposite corners.")
    )


def parse_settings(cell: str) -> dict[str, str]:
    """Parse pairs such as `percent=50 adaptive=true`, separated by spaces, colons, semicolons or commas."""
    pairs = re.split(r"[\s:;,]+(?=[A-Za-z_][\w-]*\s*=)", cell.strip(" :;,"))
    matches = [re.fullmatch(r"([\w-]+)\s*=\s*([^\s=]+)", pair) for pair in pairs if pair]
    if not all(matches):
        raise Refusal("bad-cell", "Write each setting as NAME=VALUE.")
    return {to_setting_key(pair[1]): _normalise_setting(pair[2]) for pair in matches if pair}


def to_setting_key(name: str) -> str:
    """Normalise the setting `name` to its field name."""
    return name.strip().lower().replace("-", "_")


def _normalise_setting(value: str) -> str:
    return repr(parse_number(value)) if "," in value else value


def _split_numbers(cell: str, is_valid_count: Callable[[int], bool], advice: str) -> list[float]:
    """Split `cell` into numbers. Commas are decimal if another separator gives a valid count."""
    words = re.sub(r"[;|()\[\]]|,\s", " ", cell.replace("−", "-")).split()
    if len(words) > 1 and is_valid_count(len(words)) and all(map(_DECIMAL_COMMA.fullmatch, words)):
        return list(map(_parse_finite, words))
    # "1,5 2,5 3,5" is three numbers, never six.
    if len(words) > 1 and any("," in word and _DECIMAL_COMMA.fullmatch(word) for word in words):
        raise Refusal("bad-cell", "{advice} Separate them all by spaces, or all by commas.", advice=advice)
    values = [_parse_finite(word) for word in " ".join(words).replace(",", " ").split()]
    if not is_valid_count(len(values)):
        raise Refusal("bad-cell", "{advice}", advice=advice)
    return values


def _parse_finite(word: str) -> float:
    try:
        if math.isfinite(value := float(word.replace(",", "."))):
            return value
    except ValueError:
        pass
    raise Refusal("bad-cell", "That is not a number. Write it as in 12.5, without a unit.")
