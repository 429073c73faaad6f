"""Row statuses, and error texts without file paths, so that output tables can be shared."""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from lesionfield.cohort.case_table import TABLE_FORMATTER, Table
from lesionfield.errors import Message, Refusal
from lesionfield.model import Request, Result, Scan
from lesionfield.model.coordinates import Coordinates, parse_prompt
from lesionfield.segmentation.runner import SegmentationPipeline

Record = dict[str, Any]  # one row of an output table

OK, FAILED, NO_LESION, REMOVED, REJECTED = "ok", "failed", "no-lesion", "removed", "rejected"
FLAG_SEPARATOR = " | "

_MAX_PRINTED_FAILURES = 20
_PATH_PARAMETER = re.compile(r"(.*_)?(path|file|folder)s?")
_PATH_PATTERN = re.compile(
    r"""(^|[\s'"(])(/|[A-Z]:[/\\]|\\\\)\S|\.(nii|nrrd|mh[ad]|dcm|ima|zip|bval)\b""", re.I
)


def to_refusal(error: Exception) -> Refusal:
    """Convert any `error` to a `Refusal`."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, OSError):
        template = "{cause}: {path}. Check the disk's free space and permissions, then run this again."
        return Refusal("disk", template, cause=error.strerror or "A file failed", path=str(error.filename))
    if isinstance(error, MemoryError):
        return Refusal("out-of-memory", "The memory ran out. Run this again with fewer <jobs>.")
    template = "A fault in lesionfield ({kind}: {detail}). Please report it."
    return Refusal("fault", template, kind=type(error).__name__, detail=str(error))


def build_failure_cells(error: Refusal) -> Record:
    """Return the `status` and `error` cells of a row that failed with `error`."""
    return {"status": FAILED, "error": format_redacted(error.message)}


def format_redacted(message: Message) -> str:
    """Format `message` for a table or page with paths redacted, since they often contain patient names."""
    return _redact_paths(message).format_for(TABLE_FORMATTER)


def _redact_paths(message: Message) -> Message:
    parameters = {}
    for name, value in message.parameters.items():
        if isinstance(value, Message | Refusal):
            value = _redact_paths(value.message if isinstance(value, Refusal) else value)
        elif isinstance(value, os.PathLike) or (
            isinstance(value, str) and (_PATH_PARAMETER.fullmatch(name) or _PATH_PATTERN.search(value))
        ):
            value = "[path]"
        parameters[name] = value
    return Message(message.code, message.template, **parameters)


def print_failures(table: Table, failures: Sequence[tuple[str, Refusal]]) -> None:
    """Print the unread columns of `table` and the `failures` to standard error, with paths unredacted."""
    lines = [f"Your own columns, which change no result: {', '.join(table.user_columns)}"] * bool(
        table.user_columns
    )
    if withheld := [
        title for key, title in table.titles.items() if title in table.user_columns and table.has_paths(key)
    ]:
        lines.append(f"Not copied to the output, since they contain paths: {', '.join(withheld)}")
    lines += [
        f"Failed: {label}: {error.format_for(TABLE_FORMATTER)}"
        for label, error in failures[:_MAX_PRINTED_FAILURES]
    ]
    if len(failures) > _MAX_PRINTED_FAILURES:
        lines.append(f"{len(failures) - _MAX_PRINTED_FAILURES} more failed: see results.csv.")
    sys.stderr.writelines(f"{line}\n" for line in lines)


def to_patient_coordinates(scan: Scan, request: Request, coordinates: Coordinates) -> Request:
    """Convert the points of `request` from `coordinates` to the patient coordinates of `scan`."""
    typed = request.prompt
    prompt = parse_prompt(scan, typed.at, typed.not_at, typed.box, coordinates=coordinates, b=typed.b)
    return replace(request, prompt=prompt)


def segment_isolating_failures(
    pipeline: SegmentationPipeline, requests: Iterable[Request]
) -> tuple[Result, dict[str, Refusal]]:
    """Segment the `requests` that succeed together, and return the others' errors by lesion name."""
    requests, result = list(requests), Result(pipeline.scan, ())
    try:
        return pipeline.run(requests), {}
    except Exception as error:
        if len(requests) == 1:
            return result, {requests[0].name: to_refusal(error)}

    valid_requests: list[Request] = []
    failures = {}
    for request in requests:
        try:
            result = pipeline.run([*valid_requests, request])
            valid_requests.append(request)
        except Exception as error:
            failures[request.name] = to_refusal(error)
    return result, failures
