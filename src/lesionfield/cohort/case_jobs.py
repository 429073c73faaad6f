"""A batch worker's job for one case: write its result directory, unless it is current or was edited."""

import itertools
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from lesionfield.cohort import outcomes
from lesionfield.cohort.case_table import MaskChoice
from lesionfield.cohort.outcomes import to_refusal
from lesionfield.cohort.provenance import CaseProvenance, read_provenance
from lesionfield.cohort.run_cache import collect_paths, hash_file_stats, hash_program, strip_paths
from lesionfield.cohort.table_decisions import Decisions, clear_decisions, hash_decisions
from lesionfield.errors import Refusal
from lesionfield.export import check_exportable
from lesionfield.model import Inputs, Request, Result, Scan
from lesionfield.model.coordinates import Coordinates
from lesionfield.outputs.result_directory import list_exports, update_result, write_result
from lesionfield.outputs.result_loading import load, refresh_result
from lesionfield.segmentation.detection import search as finding
from lesionfield.segmentation.runner import SegmentationPipeline
from lesionfield.segmentation.scans import open_scan
from lesionfield.storage.dependencies import (
    FileState,
    classify_files,
    compute_source_digest,
    find_modified_masks,
    write_provenance,
)
from lesionfield.storage.json_files import hash_values, to_builtins
from lesionfield.storage.manifest import Aspect
from lesionfield.storage.record import ResultRecord, StoredResult, is_result, read_record
from lesionfield.storage.staging import compute_file_digest

OVERWRITE_HINT = " It was kept. Move it, or pass <overwrite=True> to back it up and replace it."


@dataclass(frozen=True)
class JobOptions:
    coordinates: Coordinates
    export: tuple[str, ...]
    overwrite: bool


@dataclass(frozen=True)
class CaseJob:
    """The specification of one case's result. The field names are part of the stored input digest.

    Attributes:
        clicks: Requests with their points in the table's coordinate system.
        masks: By row name: the read options, the `b` that the mask was drawn on, and whether the row names
            its lesion.
        search: The arguments of `find`, if the case has neither clicks nor masks.
        is_bare: Whether the case has a valid row but neither clicks nor masks.
        same_patient: As for `follow`, for this visit only.
    """

    name: str
    directory: Path
    inputs: Inputs
    clicks: tuple[Request, ...]
    masks: Mapping[str, tuple[MaskChoice, float | None, bool]]
    search: Mapping[str, Any] | None
    is_bare: bool
    same_patient: bool | None = None
    decisions: Decisions | None = None

    @property
    def has_work(self) -> bool:
        """Whether there is anything to segment."""
        return bool(self.clicks or self.masks or self.search)


@dataclass(frozen=True)
class Outcome:
    """The outcome of one case.

    Attributes:
        directory: The result directory, if there is a result.
        names: The lesion names that each mask row produced.
        failed: Errors by row name.
        error: The error that applies to all rows.
    """

    directory: Path | None = None
    names: Mapping[str, list[str]] = field(default_factory=dict)
    failed: Mapping[str, Refusal] = field(default_factory=dict)
    error: Refusal | None = None
    course: Path | None = None


def try_run_case(case: CaseJob, options: JobOptions, course: Path | None = None) -> Outcome:
    try:
        return run_case(case, options, course) if case.has_work else Outcome()
    except Exception as error:
        return Outcome(error=to_refusal(error))


def run_case(case: CaseJob, options: JobOptions, course: Path | None = None) -> Outcome:
    """Write the result directory of `case`, the baseline of any `course`, unless it is current or edited."""
    directory, input_digests = case.directory, compute_input_digests(case, options)
    if case.decisions:
        input_digests["decisions"] = hash_decisions(case.decisions, options.coordinates)
    exists, revision = is_result(directory), compute_source_digest(Aspect.RESULT, directory)
    cached = None
    if exists:
        stored, provenance = read_record(directory), read_provenance(directory, CaseProvenance)
        if provenance is None or stored.record.review != provenance.review or provenance.is_corrected(stored):
            if not options.overwrite:
                return _reuse_edited_result(case, options, stored, provenance, input_digests)
            create_backup(directory)
        elif (
            provenance.inputs == input_digests and FileState.MISSING not in classify_files(directory).values()
        ):
            cached = provenance
            if not cached.failed:
                return Outcome(directory, cached.names)

    result, names, failed = segment_case(case, open_scan(case.inputs), options)
    if not (result.lesions or result.search):
        return Outcome(failed=failed)
    result = case.decisions.apply_to_result(result) if case.decisions else result
    original_digest = ResultRecord.from_result(result, directory).compute_edits_digest()
    if not (cached and cached.original_digest == original_digest):
        provenance = CaseProvenance(
            input_digests,
            original_digest,
            names,
            list(failed),
            course.name if course else None,
            result.review,
        )
        write_result(
            result,
            directory,
            export=options.export,
            overwrite=True,
            expected=revision,
            provenance=to_builtins(provenance),
        )
    return Outcome(directory, names, failed)


def compute_input_digests(case: CaseJob, options: JobOptions) -> dict[str, str]:
    """Return digests of the inputs that determine the result of `case`, independent of absolute paths."""
    case_fields: dict[str, Any] = asdict(case) | {"name": None, "directory": None, "decisions": None}
    output_directory = case.directory.parent
    # Stored digests must survive an upgrade, so a new field of `Request` stays out unless it is listed here.
    hashed_keys = ("name", "prompt", "method", "settings", "tracking_id")
    case_fields["clicks"] = tuple({key: click[key] for key in hashed_keys} for click in case_fields["clicks"])
    scan_paths = collect_paths(case_fields["inputs"])
    other_paths = [path for path in collect_paths(case_fields) if path not in scan_paths]
    content_digests = [
        compute_file_digest(Path(path)) if Path(path).is_file() else hash_file_stats([path], output_directory)
        for path in other_paths
    ]
    return {
        "rows": hash_values(strip_paths(case_fields), content_digests, options.coordinates),
        "scan": hash_file_stats(scan_paths, output_directory),
        "program": hash_values(hash_program(), sorted(options.export)),
    }


def has_same_rows(digests: Mapping[str, str], case: CaseJob, options: JobOptions) -> bool:
    """Return whether `digests` are those of the rows of `case`, with any `pet_units`."""
    variants = (
        replace(case, inputs=replace(case.inputs, pet_units=units))
        for units in (case.inputs.pet_units, None, "suv")
    )
    return "rows" not in digests or any(
        compute_input_digests(variant, options)["rows"] == digests["rows"] for variant in variants
    )


def _reuse_edited_result(
    case: CaseJob,
    options: JobOptions,
    stored: StoredResult,
    provenance: CaseProvenance | None,
    input_digests: Mapping[str, str],
) -> Outcome:
    """Return the outcome of the manually edited result `stored` without segmenting again.

    Raises `Refusal` if `provenance` is None, or if the row digest or scan fingerprint has changed.
    """
    if provenance is None:
        raise Refusal(
            "foreign-result",
            "{path} contains a result of another run." + OVERWRITE_HINT,
            path=str(case.directory),
        )
    # Copying changes the files' times too, so only the fingerprint shows that the scan is another.
    has_other_units = any(inputs.pet_units != case.inputs.pet_units for inputs in stored.inputs)
    scan = (
        open_scan(case.inputs)
        if has_other_units or provenance.inputs.get("scan") != input_digests["scan"]
        else None
    )
    if not has_same_rows(provenance.inputs, case, options) or (
        scan and scan.fingerprint != stored.fingerprint
    ):
        template = (
            "{path} was corrected or reviewed, and its rows or its scan have changed since." + OVERWRITE_HINT
        )
        raise Refusal("corrected-result", template, path=str(case.directory))
    if (digest := input_digests.get("decisions")) != provenance.inputs.get("decisions"):
        result = load(case.directory, scan)
        result = clear_decisions(result) if "decisions" in provenance.inputs else result
        update_result((case.decisions or Decisions()).apply_to_result(result), case.directory)
        provenance.inputs.pop("decisions", None)
        provenance.inputs |= {"decisions": digest} if digest else {}
        write_provenance(case.directory, to_builtins(provenance))
    lacks_export = set(options.export) - set(list_exports(case.directory))
    if scan or lacks_export or find_modified_masks(case.directory):
        result = refresh_result(case.directory, scan)
        if lacks_export and result.found:
            result.save(case.directory, export=options.export)
    row_error = Refusal("corrected-result", "It failed before the case was corrected. Add it in the viewer.")
    stored_names = {lesion.name for lesion in stored.record.lesions}
    failed = {name: row_error for name in provenance.failed if name not in stored_names}
    return Outcome(case.directory, provenance.names, failed)


def create_backup(directory: Path) -> None:
    names = (f"kept-{f'{number}-' * (number > 1)}{directory.name}" for number in itertools.count(1))
    shutil.copytree(
        directory, next(path for name in names if not (path := directory.with_name(name)).exists())
    )


def segment_case(
    case: CaseJob, scan: Scan, options: JobOptions
) -> tuple[Result, dict[str, list[str]], dict[str, Refusal]]:
    """Return the result of `case` on `scan`, the lesion names per mask row, and the errors by row name."""
    if case.search:
        return finding.find(scan, **case.search), {}, {}
    check_exportable(scan, options.export)
    pipeline, failed = SegmentationPipeline(scan), {}
    names: dict[str, list[str]] = {}
    requests = [
        outcomes.to_patient_coordinates(scan, request, options.coordinates) for request in case.clicks
    ]
    for row, (choice, b, is_named) in case.masks.items():
        try:
            imported = pipeline.import_requests(
                choice.mask, choice.roi, b=b, drawn_on=choice.drawn_on, split=bool(choice.split)
            )
        except Refusal as error:
            failed[row] = error
            continue
        names[row] = []
        for count, request in enumerate(imported, 1):
            name = (row if len(imported) == 1 else f"{row} {count}") if is_named else request.name
            used_names = {existing.name for existing in requests}
            name = next(
                candidate
                for candidate in itertools.chain(
                    [name], (f"{name} ({suffix})" for suffix in itertools.count(2))
                )
                if candidate not in used_names
            )
            requests.append(replace(request, name=name))
            names[row].append(name)
    result, failures = outcomes.segment_isolating_failures(pipeline, requests)
    rows = {name: row for row, lesion_names in names.items() for name in lesion_names}
    return result, names, failed | {rows.get(name, name): error for name, error in failures.items()}
