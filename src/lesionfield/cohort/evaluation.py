"""`evaluate`: score methods and existing masks against the reference mask of every row of a table."""

import glob
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from lesionfield.cohort import outcomes, run_cache
from lesionfield.cohort.case_table import (
    Case,
    MethodChoice,
    Row,
    Table,
    check_shared_settings,
    merge_shared_settings,
    parse_cell,
    parse_methods,
    read_table,
    resolve_cell_path,
)
from lesionfield.cohort.outcomes import (
    OK,
    Record,
    build_failure_cells,
)
from lesionfield.cohort.run_cache import read_cache_entry, strip_paths
from lesionfield.cohort.scoring import (
    MASK_TRIAL,
    READERS_TRIAL,
    ReferenceMasks,
    ScoreJob,
    get_cache_path,
    score_case,
)
from lesionfield.cohort.spreadsheet import is_blank, parse_positive
from lesionfield.cohort.summary import GROUP, MEASURES, render_evaluation, summarise
from lesionfield.cohort.workers import Workers, run_jobs
from lesionfield.errors import Refusal
from lesionfield.export.tables import write_table
from lesionfield.io.inputs import get_named_images
from lesionfield.measurement.agreement import TOLERANCE_MM
from lesionfield.model import Request
from lesionfield.model.coordinates import Coordinates
from lesionfield.model.quantities import QUANTITIES
from lesionfield.segmentation.registry import get_method
from lesionfield.storage.manifest import FIGURE_DIRECTORY

RESULTS, SUMMARY, REPORT = "results.csv", "summary.csv", "report.html"
_LEADING_COLUMNS = ("case", "lesion", "method", "status", "error")
_NUMERIC_COLUMNS = (*MEASURES, "reader_volumes_ml", "truth_volume_ml", *QUANTITIES)
_TRAILING_COLUMNS = ("flags", "other_flags")
_NO_OVERLAP = dict.fromkeys(("dice", "tanimoto", "true_positive_fraction", "surface_dice"), 0.0)
_MAX_ADC_MM2_S = 0.01  # free water at 37 °C has 0.003
_PER_ROW = ""  # the trial in which each row uses its `method` cell


def evaluate(
    table: str | Path,
    out: str | Path | None = None,
    *,
    method: str | Iterable[str] = (),
    settings: Mapping[str, Any] | None = None,
    model: str | Path | None = None,
    click_only: bool = False,
    by: str | None = None,
    roi: str | None = None,
    coordinates: Coordinates = "lps",
    pet_units: str | None = None,
    tolerance_mm: float = TOLERANCE_MM,
    pictures: bool = True,
    jobs: int | None = None,
    scheduler: str | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> list[Record]:
    """Score methods against the `truth` column of a table. A rerun processes only new or changed cases.

    A row's `mask` is scored as the method "mask". With `reader_masks`, each method's agreement with the
    readers is set beside the readers' agreement with one another.

    Args:
        table: The CSV file of cases.
        out: Receives `results.csv`, `summary.csv` and `report.html`. If None, nothing is written or drawn.
        method: The methods to compare, such as "auto,fcm,fcm:use_ct=false". Default: each row's, or `auto`.
        settings: Each setting applies to the methods that have it, unless the method or row overrides it.
        model: The weights directory that `adapt` wrote, for `auto`.
        click_only: Pass only the first point of `at` to the methods: no box and no other points.
        by: A column to group the summary by. Each row then has its value as `summary_group`.
        roi: The structure or label to read from each truth, for rows with an empty `roi`.
        coordinates: The coordinate system of the table's points: "lps", "ras" or "voxel".
        pet_units: "suv" declares that each PET whose files state no units is in SUV by body weight.
        tolerance_mm: The tolerance of the surface Dice.
        pictures: Render the report's gallery.
        jobs: The number of worker processes, by default one per core.
        scheduler: The address of a Dask scheduler whose workers run the jobs.
        overwrite: Back up manually edited tables in `out` and replace them, instead of raising.
        progress: Print progress and failures to standard error.

    Returns:
        The rows of `results.csv`, one per lesion and method, for `summarise`. A row that failed has `status`
        "failed", an `error`, and 0 for each measure of overlap.

    Raises:
        Refusal: The table as a whole, an option or the output directory is invalid.
    """
    workers, methods, shared_values = (
        Workers(jobs, scheduler),
        parse_methods(method),
        merge_shared_settings(settings, model),
    )
    cohort = read_table(table, pet_units, coordinates)
    group = by and cohort.find_group_column(by)
    _validate_options(cohort, methods, shared_values, tolerance_mm, click_only=click_only)
    output_directory = None if out is None else Path(out).absolute()
    if output_directory:
        run_cache.check_output_directory(
            output_directory, (RESULTS, SUMMARY, REPORT), Path(table), overwrite=overwrite
        )

    trials = {str(choice): choice for choice in methods} or {_PER_ROW: MethodChoice()}
    cases = [_extract_references(case, cohort.directory, roi, click_only=click_only) for case in cohort.cases]
    jobs_by_case = {}
    for case, references in cases:
        requests: dict[str, tuple[Request, ...]] = {}
        for row in (row for row in case.rows if not row.error):
            for trial in _list_trials(row, trials) + [READERS_TRIAL] * bool(references[row.lesion].readers):
                choice = (
                    _resolve_method(row, trials[trial], shared_values) if trial in trials else MethodChoice()
                )
                requests[trial] = (*requests.get(trial, ()), row.request(choice))
        if requests:
            inputs = case.inputs if case.inputs.paths or get_named_images(case.inputs) else None
            jobs_by_case[case.name] = ScoreJob(
                case.name, inputs, requests, references, coordinates, tolerance_mm, output_directory, pictures
            )
    responses = run_jobs(score_case, jobs_by_case, workers, progress=progress)

    copied_columns = cohort.select_copied_columns(
        reserved=(*_LEADING_COLUMNS, *_NUMERIC_COLUMNS, *_TRAILING_COLUMNS, GROUP)
    )
    rows, failures = _build_rows([case for case, _ in cases], trials, responses, copied_columns, group)
    if progress:
        outcomes.print_failures(cohort, failures)
    if output_directory:

        def get_image(row: Record) -> str | None:
            trial = row["method"] if methods or row["method"] == MASK_TRIAL else _PER_ROW
            entry = read_cache_entry(get_cache_path(output_directory, row["case"], trial))
            return entry.get("pictures", {}).get(row["lesion"])

        def write_files(staging_directory: Path) -> None:
            numeric_columns = [name for name in _NUMERIC_COLUMNS if any(name in row for row in rows)]
            summaries = summarise(rows)
            write_table(
                staging_directory / RESULTS,
                rows,
                [*_LEADING_COLUMNS, *numeric_columns, *_TRAILING_COLUMNS, *copied_columns.values()],
            )
            write_table(staging_directory / SUMMARY, summaries)
            options = {
                "by": by,
                "click_only": click_only,
                "has_clicks": any(row.prompt.at for row in cohort.rows),
                "tolerance_mm": tolerance_mm,
                "settings": strip_paths(shared_values),
            }
            page, figures = render_evaluation(rows, summaries, get_image, **options)
            (staging_directory / REPORT).write_text(page, "utf-8")
            (figure_directory := staging_directory / FIGURE_DIRECTORY).mkdir()
            for name, svg in figures.items():
                (figure_directory / name).write_text(svg, "utf-8")

        run_cache.replace_overview_files(output_directory, "evaluate", write_files)
    return rows


def _validate_options(
    cohort: Table,
    methods: list[MethodChoice],
    shared_values: Mapping[str, Any],
    tolerance_mm: float,
    *,
    click_only: bool,
) -> None:
    if not cohort.titles.keys() & {"truth", "reader_masks"}:
        raise Refusal(
            "no-column", "The table has no column truth. Add it, with each lesion's reference mask."
        )
    if methods and "at" not in cohort.titles:
        raise Refusal("no-column", "The table has no column at, which <method> needs. Add it.")
    if not 0 <= tolerance_mm < math.inf:
        raise Refusal("bad-tolerance", "<tolerance_mm> must be zero or more, got {mm}.", mm=tolerance_mm)
    names = [method.name for method in methods] or [row.method.name or "auto" for row in cohort.rows]
    check_shared_settings(shared_values, names)
    if click_only and (box_methods := [name for name in names if get_method(name).needs_box]):
        template = "{method} needs a box. Leave out that method, or <click_only=True>."
        raise Refusal("needs-box", template, method=box_methods[0])


def _list_trials(row: Row, method_trials: Iterable[str]) -> list[str]:
    """Return the trials in which `row` is scored. Without `at`, an empty `mask` cell is a missing outline."""
    mask, at = (not is_blank(row.line.cells.get(column, "")) for column in ("mask", "at"))
    if "mask" in row.line.cells and not at:
        return [MASK_TRIAL]
    return [*method_trials, *[MASK_TRIAL] * mask]


def _extract_references(
    case: Case, table_directory: Path, roi: str | None, *, click_only: bool
) -> tuple[Case, dict[str, ReferenceMasks]]:
    """Return `case` as the methods receive it and, separately, the mask files of each valid row."""
    rows, references = [], {}
    for row in case.rows:
        if row.mask and not row.prompt.at and row.error and row.error.code == "no-scan":
            row = replace(row, error=None)  # two masks can be compared without images
        if not (row.prompt.at or row.mask):
            row = row.with_error("no-click", "at is empty. Give a point inside the lesion, or a mask.")
        try:
            files = ReferenceMasks(
                parse_cell(row.line, "truth", partial(resolve_cell_path, table_directory)),
                parse_cell(row.line, "roi", str) or roi,
                parse_cell(row.line, "true_adc_mm2_s", _parse_adc_mm2_s),
                row.mask.mask if row.mask else None,
                parse_cell(row.line, "mask_roi", str),
                parse_cell(row.line, "reader_masks", partial(_parse_reader_paths, table_directory)) or (),
            )
        except Refusal as error:
            row = replace(row, error=row.error or error)
        else:
            if not (files.truth or files.readers):
                row = row.with_error("no-truth", "truth is empty. Give the lesion's reference mask.")
            if not row.error:
                references[row.lesion] = files
        if click_only:
            row = replace(row, prompt=replace(row.prompt, at=row.prompt.at[:1], not_at=(), box=None))
        rows.append(row)
    return replace(case, rows=tuple(rows)), references


def _parse_reader_paths(table_directory: Path, cell: str) -> tuple[str, ...]:
    """Parse the paths in `cell`, which are separated by semicolons and may contain `*` or `?`."""
    paths = []
    for text in filter(None, map(str.strip, re.split(r"[;|\n]", cell))):
        path = resolve_cell_path(table_directory, text)
        paths += sorted(glob.glob(path.replace("[", "[[]"))) or [path]  # noqa: PTH207 (an absolute pattern)
    if len(set(paths)) < max(len(paths), 2):
        raise Refusal(
            "bad-cell",
            "Give two or more different masks, with semicolons between them or as a pattern with *.",
        )
    return tuple(paths)


def _parse_adc_mm2_s(cell: str) -> float:
    if (value := parse_positive(cell)) > _MAX_ADC_MM2_S:
        raise Refusal("bad-cell", "Give it in mm²/s, as in 0.0012.")
    return value


def _resolve_method(row: Row, compared: MethodChoice, shared_values: Mapping[str, Any]) -> MethodChoice:
    """Return the method for `row`. The row's settings apply unless they belong to another method."""
    if not compared.name:
        return row.resolve_method(MethodChoice("auto"), shared_values)
    row_settings = row.method.settings if row.method.name in ("", compared.name) else {}
    return MethodChoice(compared.name, {**row_settings, **compared.settings}).with_shared_settings(
        shared_values
    )


def _build_rows(
    cases: list[Case],
    trials: Iterable[str],
    responses: Mapping[str, dict[tuple[str, str], Record | Refusal] | Refusal],
    copied_columns: Mapping[str, str],
    group: str | None,
) -> tuple[list[Record], list[tuple[str, Refusal]]]:
    """Return the rows of `results.csv` in table order, and the failures among them."""
    rows, failures = [], []
    for case, row in sorted(
        ((c, row) for c in cases for row in c.rows), key=lambda pair: pair[1].line.number
    ):
        for trial in _list_trials(row, trials):
            response = row.error or responses[case.name]
            record = response if isinstance(response, Refusal) else response[trial, row.lesion]
            key_cells = {
                "case": case.name,
                "lesion": row.lesion,
                "method": trial or row.method.name or "auto",
            }
            if isinstance(record, Refusal):
                failures.append((", ".join(key_cells.values()), record))
                record = build_failure_cells(record)
            if record["status"] != OK:
                record = record | _NO_OVERLAP
            readers = None if isinstance(response, Refusal) else response.get((READERS_TRIAL, row.lesion))
            if isinstance(readers, dict):
                record = {"with_readers_dice": 0.0, "with_readers_surface_dice": 0.0} | record | readers
                record["dice_above_readers"] = record["with_readers_dice"] - record["between_readers_dice"]
            group_cell = {GROUP: row.line.cells[group] or "(empty)"} if group else {}
            rows.append(key_cells | {"error": ""} | record | row.cells(copied_columns) | group_cell)
    return rows, failures
