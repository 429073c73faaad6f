"""The result directory. Its masks and user decisions are the source of truth; all other files are derived.

`stage_result` derives them, both for a single result and for each visit of a course.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import structs

from lesionfield.errors import Refusal
from lesionfield.export import EXPORT_FILES, check_exportable, write_exports
from lesionfield.io.nifti_writer import write_parts
from lesionfield.model import Grid, Lesion, Result, Review, Volume
from lesionfield.model.lesion import compute_mask_digest
from lesionfield.outputs.source_links import link_to_directory
from lesionfield.reports.overlay import render_overlay_png
from lesionfield.reports.report import render_report_html
from lesionfield.reports.whole_body import render_projection_png
from lesionfield.storage.dependencies import (
    FileState,
    check_revision,
    classify_files,
    compute_source_digest,
    find_modified_masks,
    read_manifest,
    remove_stale_summaries,
    stage_manifest,
)
from lesionfield.storage.json_files import write_json
from lesionfield.storage.manifest import MANIFEST_FILE, Aspect, Dependency
from lesionfield.storage.masks import MASK_PATTERNS, MEMBERSHIP, NORMAL_UPTAKE, read_masks, write_masks
from lesionfield.storage.record import (
    FORMAT,
    ResultRecord,
    list_source_paths,
    read_record,
)
from lesionfield.storage.staging import (
    COURSE_FILE,
    RESULT_FILE,
    Transaction,
    build_different_output_error,
    open_transaction,
)

_STEPS_PATTERN = "steps-[0-9]*.png"
_OUTPUT = "result"
_REPORT = "report.html"
OWNED_PATTERNS = (
    *(RESULT_FILE, *MASK_PATTERNS, MEMBERSHIP, "membership-layer*.nii.gz", "mask_b[0-9]*.nii.gz"),
    *("lesion_adc.nii.gz", NORMAL_UPTAKE, "overlay.png", "projection.png", "registration.png"),
    *(_STEPS_PATTERN, _REPORT, *EXPORT_FILES.values()),
)


def write_result(
    result: Result,
    output_directory: Path,
    *,
    export: Iterable[str] = (),
    explain: bool = False,
    overwrite: bool = False,
    expected: str | None = None,
    provenance: Mapping[str, Any] | None = None,
) -> Path:
    """Write `result` to `output_directory` atomically. See `Result.save` and `Manifest` for the options."""
    kinds = check_exportable(result.scan, export)
    with open_transaction(output_directory, list_source_paths(result)) as changes:
        check_revision(Aspect.RESULT, output_directory, expected)
        if (output_directory / COURSE_FILE).exists():
            template = "{path} holds a course. Choose another directory."
            raise Refusal("holds-course", template, path=str(output_directory))
        is_occupied = (output_directory / RESULT_FILE).exists()
        if is_occupied and not (overwrite or contains_result(output_directory, result)):
            raise build_different_output_error(output_directory)
        stage_result(
            changes, result, export=kinds, explain=explain, overwrite=overwrite, provenance=provenance
        )
    link_to_directory(result, output_directory)
    remove_stale_summaries(output_directory)
    return output_directory


def update_result(result: Result, directory: Path, *, overwrite: bool = False) -> None:
    """Rewrite `directory` and its existing exports from `result`, unless it is up to date."""
    if not is_current(directory, result):
        with open_transaction(directory, list_source_paths(result)) as changes:
            stage_result(changes, result, export=list_exports(directory), overwrite=overwrite)
        remove_stale_summaries(directory)


def stage_result(
    changes: Transaction,
    result: Result,
    source: Path | None = None,
    target: Path | None = None,
    *,
    export: Iterable[str] = (),
    explain: bool = False,
    overwrite: bool = False,
    provenance: Mapping[str, Any] | None = None,
) -> None:
    """Stage every file of `result`, replacing those of a previous result.

    Exports and step figures are retained while the outlines are unchanged. Edited files are never lost.

    Args:
        changes: The transaction on the result directory or on its course.
        result: The result to write.
        source: The present path of the directory, which need not exist. By default that of the transaction.
        target: Its path after the commit, by default `source`.
        export: The kinds of export to write.
        explain: Add figures of the method's steps.
        overwrite: Back up an edited, outdated file instead of raising `Refusal`.
        provenance: See `Manifest`.
    """
    source = source or changes.output_directory
    target = target or source
    record, previous = ResultRecord.from_result(result, target), _try_read_record(source)
    retained = []
    if previous and previous.compute_outlines_digest() == record.compute_outlines_digest():
        export = [*export, *list_exports(source)]
        retained = [] if explain else [path.name for path in source.glob(_STEPS_PATTERN)]
    staging_directory = changes.get_staging_path(target)
    _write_files(result, staging_directory, tuple(dict.fromkeys(export)), explain)
    write_json(staging_directory / RESULT_FILE, record)
    stage_manifest(
        changes,
        _OUTPUT,
        _map_inputs(record),
        overwrite=overwrite,
        source=source,
        target=target,
        replaceable=[*[RESULT_FILE] * bool(previous), *_find_adopted_masks(source, result)],
        retained=retained,
        provenance=provenance,
    )


def _map_inputs(record: ResultRecord) -> Callable[[str], list[Dependency]]:
    """Return the function that gives the inputs of each file that is written with `record`."""
    outlines = Dependency(Aspect.OUTLINES, record.compute_outlines_digest())
    whole = Dependency(Aspect.RESULT, record.compute_digest())

    def get_inputs(name: str) -> list[Dependency]:
        is_source = any(fnmatch(name, pattern) for pattern in MASK_PATTERNS)
        return [] if is_source else [whole if name == _REPORT else outlines]

    return get_inputs


def _write_files(result: Result, directory: Path, export: Sequence[str], explain: bool) -> None:
    scan, lesions = result.scan, result.lesions
    directory.mkdir(parents=True, exist_ok=True)
    write_masks(result, directory)
    _write_adc(directory / "lesion_adc.nii.gz", scan.grid, lesions)
    (directory / "overlay.png").write_bytes(render_overlay_png(result))
    if projection := render_projection_png(result):
        (directory / "projection.png").write_bytes(projection)
    (directory / "report.html").write_text(render_report_html(result), "utf-8")
    if scan.needs_registration:
        from lesionfield.reports.alignment import render_alignment_png

        centre = lesions[0].mask.grid.centre if lesions else None
        (directory / "registration.png").write_bytes(
            render_alignment_png(scan, None if centre is None else tuple(centre))
        )
    if explain:
        from lesionfield.reports.explain import write_steps

        for lesion in lesions:
            write_steps(lesion, directory / f"steps-{lesion.number}.png")
    if export and result.found:
        write_exports(result, export, directory)


def _write_adc(path: Path, grid: Grid, lesions: Sequence[Lesion]) -> None:
    maps = [(lesion.analysis.adc_map, lesion.mask) for lesion in lesions if lesion.analysis.adc_map]
    if maps:
        parts = [Volume(adc.grid, adc.array * mask.mask_on(adc.grid)) for adc, mask in maps]
        write_parts(path, grid, parts, np.float32)


def _try_read_record(directory: Path) -> ResultRecord | None:
    """Return the record in `directory`, or None if it is missing or unreadable."""
    with suppress(Refusal):
        return read_record(directory / RESULT_FILE).record
    return None


def _find_adopted_masks(directory: Path, result: Result) -> list[str]:
    """Return the names of the edited masks in `directory` whose outlines are all in `result`."""
    names, outline_digests = [], {lesion.digest for lesion in result.lesions}
    for name in find_modified_masks(directory) if (directory / RESULT_FILE).exists() else ():
        with suppress(Refusal):
            masks = read_masks(directory / name, result.scan.grid).values()
            names += [name] * ({compute_mask_digest(result.scan, mask) for mask in masks} <= outline_digests)
    return names


def list_exports(directory: Path) -> list[str]:
    """Return the kinds that were exported to `directory` and still exist."""
    names = read_manifest(directory).files
    return [kind for kind, name in EXPORT_FILES.items() if name in names and (directory / name).is_file()]


def contains_result(directory: Path, result: Result) -> bool:
    """Return whether `directory` contains `result` with unedited masks."""
    digest = ResultRecord.from_result(result, directory).compute_digest()
    return compute_source_digest(Aspect.RESULT, directory) == digest


def write_review(directory: Path, review: Review | None) -> None:
    """Store `review` in `directory`, if possible without its scan. `update_result` adds the report."""
    if any(lesion.undecided for lesion in read_record(directory).record.lesions):
        from lesionfield.outputs.result_loading import load

        update_result(replace(load(directory), review=review), directory)  # the verdict changes the totals
        return
    with open_transaction(directory) as changes:
        record = read_record(directory).record
        totals = record.totals | {"reviewed": review == Review.ACCEPTED}
        record = structs.replace(record, review=review, totals=totals, format=FORMAT)
        write_json(changes.staging_directory / RESULT_FILE, record)
        retained = read_manifest(directory).files.keys() - {RESULT_FILE}
        stage_manifest(
            changes,
            _OUTPUT,
            _map_inputs(record),
            overwrite=False,
            replaceable=[RESULT_FILE],
            retained=retained,
        )
    remove_stale_summaries(directory)


def is_current(directory: Path, result: Result, export: Iterable[str] = ()) -> bool:
    """Return whether all files in `directory` were written from `result` and include `export`."""
    return (
        contains_result(directory, result)
        and read_record(directory).inputs[:1] in ((), (result.scan.inputs,))
        and not needs_refresh(directory)
        and not (result.found and set(export) - set(list_exports(directory)))
    )


def needs_refresh(directory: Path) -> bool:
    """Return whether a file of the result in `directory` is stale or missing. A deleted export is neither."""
    names = [name for name, entry in read_manifest(directory).files.items() if entry.output == _OUTPUT]
    states = classify_files(directory, dict.fromkeys([RESULT_FILE, *names]))
    return FileState.MODIFIED in states[RESULT_FILE] or any(
        FileState.STALE in state or (state is FileState.MISSING and name not in EXPORT_FILES.values())
        for name, state in states.items()
    )


def is_unmodified(directory: Path) -> bool:
    """Return whether `directory` contains only a result's files, all unedited, and no review."""
    record, names = _try_read_record(directory), {path.name for path in directory.iterdir()} - {MANIFEST_FILE}
    states = classify_files(directory, names).values()
    return record is not None and not record.review and all(state is FileState.CURRENT for state in states)
