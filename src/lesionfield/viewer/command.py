"""Builds the command line that reproduces the edits made on the page."""

import os
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path

from lesionfield.model import Request, Result
from lesionfield.segmentation.registry import DEFAULT_METHOD, parse_settings
from lesionfield.storage.record import serialise_inputs
from lesionfield.storage.staging import RESULT_FILE
from lesionfield.viewer.stores import find_unused_path


def build_equivalent_command(result: Result, directory: Path) -> str:
    """Return a `segment` command for `result`, which replays `directory` if options cannot express it."""
    requests = [lesion.request for lesion in result.lesions]
    if result.search is None and _can_use_options(requests):
        arguments = [*_iter_scan_arguments(result), *_iter_method_arguments(requests[0])]
        arguments += [argument for request in requests for argument in _iter_lesion_arguments(request)]
    else:
        arguments = ["--replay", str(directory / RESULT_FILE)]
    output_directory = find_unused_path(directory.with_name(f"{directory.name}-again"))
    return " ".join(map(_quote_argument, ["lesionfield", "segment", *arguments, "-o", str(output_directory)]))


def _can_use_options(requests: list[Request]) -> bool:
    """Return whether `requests` have only points in option order, and share method, settings and b-value."""
    shared = [(request.method, request.settings, request.prompt.b) for request in requests]
    has_only_points = not any(
        request.imported or request.prompt.strokes or request.prompt.order or request.prompt.previous_boxes
        for request in requests
    )
    return has_only_points and shared.count(shared[0]) == len(shared)


def _iter_scan_arguments(result: Result) -> Iterator[str]:
    scan_options = serialise_inputs(result.scan.inputs)
    yield from scan_options.pop("paths", ())
    for name, value in scan_options.items():
        yield "--" + name.replace("_", "-")
        if value is not True:
            yield _join_values(value) if isinstance(value, list) else str(value)


def _iter_method_arguments(request: Request) -> Iterator[str]:
    if request.method != DEFAULT_METHOD:
        yield from ("--method", request.method)
    defaults = asdict(parse_settings(request.method, {}))
    for name, value in request.settings.items():
        if value != defaults[name]:
            yield from ("--set", f"{name}={value}")
    if request.prompt.b is not None:
        yield from ("--b", str(request.prompt.b))


def _iter_lesion_arguments(request: Request) -> Iterator[str]:
    prompt = request.prompt
    yield from ("--lesion", request.name)
    for option, points in (("--at", prompt.at), ("--not-at", prompt.not_at)):
        for point in points:
            yield from (option, _join_values(point))
    if prompt.box:
        yield from ("--box", _join_values(prompt.box[0] + prompt.box[1]))
    if prompt.other_reading:
        yield "--other-reading"
    if prompt.tightness:
        yield from ("--tightness", str(prompt.tightness))


def _join_values(values: Iterable[object]) -> str:
    return ",".join(map(str, values))


def _quote_argument(argument: str) -> str:
    """Quote `argument` for a POSIX shell or, on Windows, for PowerShell."""
    if os.name != "nt":
        return shlex.quote(argument)
    if argument.replace("-", "").isalnum():
        return argument
    return "'" + "".join(2 * c if c in "'‘’‚‛" else c for c in argument) + "'"
