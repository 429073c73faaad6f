"""The schema and parser of the case table."""

import os
import re
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from lesionfield.cohort import spreadsheet
from lesionfield.cohort.spreadsheet import Line, read_sheet, to_column_key
from lesionfield.cohort.table_decisions import PARSERS as DECISION_PARSERS
from lesionfield.cohort.table_decisions import Decisions
from lesionfield.errors import COMMAND_FORMATTER, Message, MessageFormatter, Refusal
from lesionfield.io.inputs import is_none, is_series_key
from lesionfield.io.markups import is_markups, read_points, resolve_box, resolve_points
from lesionfield.model import Inputs, Modality, Prompt, Request
from lesionfield.model.coordinates import Coordinates
from lesionfield.segmentation.registry import get_method, parse_settings

IMAGES = tuple(modality.key for modality in Modality)
_PARSERS: dict[Any, Callable[[str], Any]] = {
    float | None: spreadsheet.parse_positive,
    bool: spreadsheet.parse_boolean,
    tuple[float, ...] | None: spreadsheet.parse_numbers,
    str | None: str,
}
# Every field of `Inputs` is a column, and its type selects the parser.
_SCAN_OPTIONS = {
    item.name: _PARSERS[item.type] for item in fields(Inputs) if item.name not in ("paths", *IMAGES)
}
_PATH_COLUMNS = ("input", *IMAGES, "mask", "exclude", "truth", "reader_masks", "result")
_UNCOPIED_COLUMNS = {*_PATH_COLUMNS, *DECISION_PARSERS, "case", "lesion", "at", "not_at", "box", "method"}
COLUMNS = {
    *_UNCOPIED_COLUMNS,
    *_SCAN_OPTIONS,
    *("b", "settings", "roi", "drawn_on", "split", "exclude_roi", "mask_roi", "true_adc_mm2_s"),
    *("patient", "visit", "same_patient"),
}
# Patterns of titles, without spacing, that refer to a column but omit its unit or have another.
_MISNAMED_PATTERNS = {
    "weight_kg": r"(patients?|body)?(weight|mass)(in)?(kgs?|g|lbs?|pounds?)?",
    "height_cm": r"(patients?|body)?height(in)?(cm|m|mm|in|inch|inches|ft)?|patients?size",
    "dose_mbq": r"(injected|fdg|tracer)?(dose|activity)(in)?([kmg]?bq|[mu]ci)|(injected|fdg)(dose|activity)",
    "half_life_s": r"halflife(in)?(sec|seconds|min|minutes|h|hours)?",
    "uptake_min": r"uptake(time|period)(in)?(min|minutes|s|h)?|uptake(minutes|s|h)",
    "injection_time": r"(injected|injection)(at|datetime|timehhmm(ss)?)|timeofinjection",
    "sex": r"(patients?)?gender|patients?sex",
    "b_values": r"bvals?",
    "exclude_lesions": r"excluded?lesions?|lesions?excluded",
    "include_lesions": r"included?lesions?|lesions?included",
    "at": r"at(ras|lps|voxels?|[xyz])",
    "not_at": r"notat(ras|lps|voxels?|[xyz])",
    "box": r"box(ras|lps|voxels?)|b(ounding)?box",
}
_FILE_PATTERN = re.compile(
    r"^(~|\.\.?)?[/\\]\S|\b[A-Z]:[/\\]\S|\w\\\w|[\s=(]~?/[^\s/]+/\w|\w://"
    r"|\w\.(nii|nrrd|mh[ad]|dcm|ima|zip|gz|tar|bval|json|fcsv|csv|xlsx?|txt|pdf|docx?|html|png|jpe?g|tiff?)\b",
    re.IGNORECASE,
)
_DIRECTORY_PATTERN = re.compile(
    r"(paths?|folders?|dirs?|directory|files?|scans?|dicoms?|data|images?|patients?|exports?|raw)"
)


def _format_column_option(name: str, value: str) -> str | None:
    if name not in COLUMNS - {"method", "settings"}:
        return COMMAND_FORMATTER.format_option(name, value)
    return f"{'yes' if value == 'True' else value} in the column {name}" if value else f"the column {name}"


TABLE_FORMATTER = MessageFormatter(_format_column_option)
"""Formats scan options in messages as table columns."""


@dataclass(frozen=True)
class MethodChoice:
    """A method and the settings that differ from its defaults, as in `fcm:use_ct=false`."""

    name: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return ":".join([self.name, *(f"{name}={value}" for name, value in self.settings.items())])

    def with_shared_settings(self, shared: Mapping[str, Any]) -> MethodChoice:
        """Return a copy with the `shared` settings that this method has and does not override."""
        setting_names = _list_setting_names(self.name) if shared else ()
        applicable = {
            key: value
            for name, value in shared.items()
            if (key := spreadsheet.to_setting_key(name)) in setting_names
        }
        return MethodChoice(self.name, {**applicable, **self.settings})


def parse_method(text: str) -> MethodChoice:
    """Parse a method name and its colon-separated settings from `text`."""
    name, _, settings = text.partition(":")
    method = MethodChoice(name.strip().lower(), spreadsheet.parse_settings(settings))
    get_method(method.name)
    if method.settings:
        parse_settings(method.name, method.settings)
    return method


def parse_methods(specification: str | Iterable[str]) -> list[MethodChoice]:
    """Parse comma-separated methods from one string or several, dropping duplicates."""
    texts = [specification] if isinstance(specification, str) else specification
    # A comma that is followed by a digit or by NAME= belongs to a method's settings.
    parts = [part for text in texts for part in re.split(r",(?!\d|\s*[\w-]+\s*=)", text) if part.strip()]
    return list({str(method): method for method in map(parse_method, parts)}.values())


def merge_shared_settings(settings: Mapping[str, Any] | None, model: str | Path | None) -> dict[str, Any]:
    """Return `settings` for all rows, plus the weights directory `model` if it is set."""
    return {**(settings or {}), **({"model": str(Path(model).resolve())} if model else {})}


def check_shared_settings(shared: Mapping[str, Any], names: Iterable[str]) -> None:
    """Raise `Refusal` if no method in `names` has a `shared` setting, or if one rejects its value."""
    if not shared:
        return
    methods = [MethodChoice(name).with_shared_settings(shared) for name in dict.fromkeys(names)]
    for method in methods:
        parse_settings(method.name, method.settings)
    for name, value in shared.items():
        if methods and not any(spreadsheet.to_setting_key(name) in method.settings for method in methods):
            parse_settings(methods[0].name, {name: value})  # raises, listing the valid settings


def _list_setting_names(name: str) -> Iterable[str]:
    return asdict(parse_settings(name, {}))


@dataclass(frozen=True)
class MaskChoice:
    """A row's imported mask, with the arguments of `measure`."""

    mask: str
    roi: str | None = None
    drawn_on: str | None = None
    split: bool | None = None


@dataclass(frozen=True)
class Row:
    """One parsed row. Its points are in the table's coordinate system.

    Attributes:
        line: The raw row.
        lesion: The lesion name.
        prompt: Has no points if the row has no `at`.
        method: From the `method` and `settings` cells. Its name is empty if `method` is.
        error: The validation error, if any.
    """

    line: Line
    lesion: str
    prompt: Prompt = field(default_factory=Prompt)
    method: MethodChoice = field(default_factory=MethodChoice)
    mask: MaskChoice | None = None
    error: Refusal | None = None

    @property
    def has_click(self) -> bool:
        """Whether `batch` segments the row from its `at`."""
        return bool(self.prompt.at) and not self.mask

    def resolve_method(self, default: MethodChoice, shared: Mapping[str, Any]) -> MethodChoice:
        """Return the row's method, or `default`. The row's settings override all others."""
        method = self.method if self.method.name else default
        return MethodChoice(method.name, {**method.settings, **self.method.settings}).with_shared_settings(
            shared
        )

    def request(self, method: MethodChoice) -> Request:
        """Return the segmentation request for `method`, with points in the table's coordinate system."""
        return Request(self.lesion, self.prompt, method.name, method.settings)

    def cells(self, titles: Mapping[str, str]) -> dict[str, str]:
        """Return the cells selected by `titles`, a mapping from `Table.select_copied_columns`."""
        return {title: self.line.cells.get(key, "") for key, title in titles.items()}

    def with_error(self, code: str, cause: str, /, **parameters: Any) -> Row:
        """Return the row with the error `code`, prefixed by its line number. An earlier error is kept."""
        error = Refusal(code, "Line {line}: " + cause, line=self.line.number, **parameters)
        return replace(self, error=self.error or error)


@dataclass(frozen=True)
class Case:
    """One scan and its rows. `exclude` and `exclude_roi` are for `find`."""

    name: str
    inputs: Inputs
    rows: tuple[Row, ...]
    patient: str | None = None
    visit: str | None = None
    exclude: str | None = None
    exclude_roi: str | None = None
    same_patient: bool | None = None
    decisions: Decisions | None = None


@dataclass(frozen=True)
class Table:
    """A table's cases in the order of their first rows.

    Attributes:
        directory: The base directory of relative paths.
        titles: Each column's original title by key.
    """

    directory: Path
    titles: Mapping[str, str]
    cases: tuple[Case, ...]

    @property
    def rows(self) -> list[Row]:
        """The rows of all cases."""
        return [row for case in self.cases for row in case.rows]

    @property
    def user_columns(self) -> list[str]:
        """The titles of the columns that are not in the schema."""
        return [title for key, title in self.titles.items() if key not in COLUMNS]

    def has_paths(self, key: str) -> bool:
        """Return whether any cell of the column `key` is a file path, which may contain a patient's name."""
        cells = {row.line.cells.get(key, "") for row in self.rows}
        return key in _PATH_COLUMNS or any(_is_path(cell, key, self.directory) for cell in cells)

    def find_group_column(self, title: str) -> str:
        """Return the key of the column `title`, or raise `Refusal` if it is missing or contains paths."""
        known = {key: original for key, original in self.titles.items() if not self.has_paths(key)}
        if (key := to_column_key(title, COLUMNS)) not in known:
            template = "The table has no column {column}" + " without paths" * (key in self.titles)
            raise Refusal(
                "no-column",
                template + ". Group by one of: {known}.",
                column=key,
                known=", ".join(known.values()),
            )
        return key

    def select_copied_columns(self, reserved: Container[str]) -> dict[str, str]:
        """Return the titles of the columns to copy by key, renamed to avoid the `reserved` names."""
        titles = {}
        for key, title in self.titles.items():
            if key not in _UNCOPIED_COLUMNS and not self.has_paths(key):
                while to_column_key(title) in reserved or (
                    title != self.titles[key] and title in self.titles
                ):
                    title = f"table_{to_column_key(title)}"
                titles[key] = title
        return titles


def _is_path(cell: str, key: str, table_directory: Path) -> bool:
    """Return whether `cell` of the column `key` is a path, unlike "PET/CT", "n/a" or "29/04/2024"."""
    if _FILE_PATTERN.search(cell):
        return True
    first, *later = cell.split("/")
    if not later or spreadsheet.is_blank(cell) or not re.search(r"[^\W\d]", cell):
        return False
    return bool(
        re.search(r"[_^]|[^\W\d]\d{4}|/$", cell)  # as in Surname_Name, Surname^Name or MRN1234
        or _DIRECTORY_PATTERN.fullmatch(first.casefold())
        or re.search(r"path(?!o)|folder|directory|file|\bdir|_dir", key)
        or os.path.isdir(table_directory / first)  # noqa: PTH112 (any text is a valid argument)
    )


def read_table(path: str | Path, pet_units: str | None = None, coordinates: Coordinates = "lps") -> Table:
    """Read the case table at `path`, with `pet_units` as default. An invalid row gets an `error`.

    A row may lack `at`. A row with a `result` needs no scan, and its case name defaults to its line number.
    """
    sheet, directory = read_sheet(Path(path), COLUMNS, _is_header), Path(path).absolute().parent
    _check_titles(sheet.titles)
    by_case: dict[str, list[Line]] = {}
    for line in sheet.lines:
        if line.cells.get("result") and not line.cells.get("case"):
            line = replace(line, cells={**line.cells, "case": f"line {line.number}"})
        by_case.setdefault(line.cells.get("case", ""), []).extend(_expand_markup_labels(line, directory))
    cases = tuple(
        _parse_case(name, lines, directory, pet_units, coordinates) for name, lines in by_case.items()
    )
    return Table(directory, sheet.titles, cases)


def _is_header(keys: Container[str]) -> bool:
    return "result" in keys or ("case" in keys and any(key in keys for key in ("input", *IMAGES, "mask")))


def _check_titles(titles: Mapping[str, str]) -> None:
    """Raise `Refusal` if one of `titles` is a probable misspelling of a schema column."""
    for key in titles.keys() - COLUMNS:
        typed = key.replace("_", "")
        for column in sorted(COLUMNS - titles.keys()):
            if re.fullmatch(_MISNAMED_PATTERNS.get(column, "(?!)"), typed) or _is_typo(
                typed, column.replace("_", "")
            ):
                raise Refusal(
                    "doubtful-column",
                    'The column "{title}" would not be read. If it is meant as {column}, call it so, and '
                    'mind the unit. If it is your own, call it "own {title}".',
                    title=titles[key],
                    column=column,
                )


def _is_typo(typed: str, word: str) -> bool:
    """Return whether `typed` is `word` with one letter inserted, deleted, replaced or moved."""
    first, second = ({text, *(text[:n] + text[n + 1 :] for n in range(len(text)))} for text in (typed, word))
    return typed == word + "s" or (len(word) >= 5 and bool(first & second) and not typed[-1].isdigit())


def parse_cell[Value](line: Line, column: str, parse: Callable[[str], Value]) -> Value | None:
    """Return the cell `column` of `line` parsed by `parse`, or None if blank. Errors name the cell."""
    text = line.cells.get(column, "")
    try:
        return None if spreadsheet.is_blank(text) else parse(text)
    except Refusal as cause:
        raise _build_cell_error(cause.code, line, column, cause.message) from None


def _build_cell_error(code: str, line: Line, column: str, cause: Message) -> Refusal:
    text = line.cells[column]
    quoted = {
        "path" if column in _PATH_COLUMNS or re.search(r"[/\\]", text) or is_markups(text) else "text": text[
            :80
        ]
    }
    template = 'Line {line}: {column} is "{' + next(iter(quoted)) + '}". {cause}'
    return Refusal(code, template, line=line.number, column=column, cause=cause, **quoted)


def resolve_cell_path(directory: Path, text: str) -> str:
    """Resolve the path `text`, which may have Windows separators, against `directory`."""
    return str(directory / Path(text.replace("\\", "/")).expanduser())


def _expand_markup_labels(line: Line, directory: Path) -> list[Line]:
    """Expand `line` to one line per label if `at` is a markups file and `lesion` is empty."""
    if is_markups(at := line.cells.get("at")) and not line.cells.get("lesion"):
        with suppress(Refusal):  # `_parse_row` reports the error
            labels = read_points(resolve_cell_path(directory, str(at)), "lps")
            return [replace(line, cells={**line.cells, "lesion": label}) for label in labels]
    return [line]


def _parse_case(
    name: str, lines: list[Line], directory: Path, pet_units: str | None, coordinates: Coordinates
) -> Case:
    """Parse a case from `lines`. Any row may describe the scan; an invalid description fails all rows."""
    rows: list[Row] = []
    first_lines: dict[str, int] = {}
    for count, line in enumerate(lines, 1):
        row = _parse_row(line, line.cells.get("lesion") or f"lesion {count}", directory, coordinates)
        if row.lesion in first_lines:
            template = 'line {first} has "{name}" too. Rename one lesion.'
            row = row.with_error("same-name", template, first=first_lines[row.lesion], name=row.lesion)
        first_lines.setdefault(row.lesion, line.number)
        rows.append(row)

    scan_values: dict[str, Any] = {}
    try:
        for row in rows:
            if row.line.fault and row.error and row.line.cells.keys() & _SCAN_OPTIONS.keys():
                raise row.error
            if name and not row.line.fault:
                scan_values |= _parse_case_cells(row.line, directory, scan_values)
    except Refusal as error:
        rows = [replace(row, error=row.error or error) for row in rows]
    if not scan_values.keys() & {"input", *IMAGES}:
        template, columns = (
            "the case names no scan. Fill in one of: {columns}.",
            ", ".join(("input", *IMAGES)),
        )
        rows = [
            row if row.line.cells.get("result") else row.with_error("no-scan", template, columns=columns)
            for row in rows
        ]
    case_values = {
        key: scan_values.pop(key, None)
        for key in ("patient", "visit", "same_patient", "exclude", "exclude_roi")
    }
    if decisions := {key: scan_values.pop(key) for key in DECISION_PARSERS if key in scan_values}:
        case_values["decisions"] = Decisions(**decisions)
    paths = (scan_values.pop("input"),) if "input" in scan_values else ()
    scan_values.setdefault("pet_units", pet_units)
    return Case(name, Inputs(paths, **scan_values), tuple(rows), **case_values)


def _parse_case_cells(line: Line, directory: Path, earlier: Mapping[str, Any]) -> dict[str, Any]:
    partial_inputs = Inputs(
        paths=tuple(filter(None, [earlier.get("input") or parse_cell(line, "input", str)]))
    )

    def parse_image(text: str) -> str:
        return text if is_series_key(text, partial_inputs) else resolve_cell_path(directory, text)

    parsers: dict[str, Callable[[str], Any]] = {
        **dict.fromkeys(("input", "exclude"), partial(resolve_cell_path, directory)),
        **dict.fromkeys(IMAGES, parse_image),
        **dict.fromkeys(("patient", "visit", "exclude_roi"), str),
        "same_patient": spreadsheet.parse_boolean,
        **DECISION_PARSERS,
        **_SCAN_OPTIONS,
        "pet_units": str.lower,
        "sex": str.upper,
    }
    values = {column: parse_cell(line, column, parse) for column, parse in parsers.items()}
    values = {column: value for column, value in values.items() if value is not None}
    if partial_inputs.paths:  # here "none" is not blank: it excludes that image of the input
        values |= {column: "none" for column in IMAGES if is_none(line.cells.get(column))}
    for column, value in values.items():
        if earlier.get(column, value) != value:
            cause = Message(
                "two-scans", "An earlier row of the case has another. Give each scan its own case."
            )
            raise _build_cell_error(cause.code, line, column, cause)
    return values


def _parse_row(line: Line, lesion: str, directory: Path, coordinates: Coordinates) -> Row:
    row = Row(line, lesion)
    if line.fault:
        return row.with_error(line.fault.code, "{fault}", fault=line.fault)
    if not line.cells.get("case"):
        return row.with_error("no-case", "case is empty. Name the case on each of its rows.")

    def parse_points_cell(
        column: str, parse_text: Callable[[str], Any], read_markups: Callable[..., Any]
    ) -> Any:
        def parse(text: str) -> Any:
            return (
                tuple(read_markups(resolve_cell_path(directory, text), coordinates))
                if is_markups(text)
                else parse_text(text)
            )

        return parse_cell(line, column, parse)

    try:
        prompt = Prompt(
            at=parse_points_cell("at", spreadsheet.parse_point_list, partial(resolve_points, lesion=lesion))
            or (),
            not_at=parse_points_cell("not_at", spreadsheet.parse_point_list, resolve_points) or (),
            box=parse_points_cell("box", spreadsheet.parse_box_corners, resolve_box),
            b=parse_cell(line, "b", spreadsheet.parse_number),
        )
        method = parse_cell(line, "method", parse_method) or MethodChoice()
        settings = parse_cell(line, "settings", spreadsheet.parse_settings) or {}
        mask = parse_cell(line, "mask", partial(resolve_cell_path, directory))
        mask_columns = (("roi", str), ("drawn_on", str.lower), ("split", spreadsheet.parse_boolean))
        choice = MaskChoice(mask, *(parse_cell(line, *column) for column in mask_columns)) if mask else None
    except Refusal as error:
        return replace(row, error=error)
    return Row(line, lesion, prompt, replace(method, settings={**method.settings, **settings}), choice)
