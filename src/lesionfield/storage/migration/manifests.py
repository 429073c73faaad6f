"""The manifest entries of directories that were written before there were manifests."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from lesionfield.model import Review
from lesionfield.storage.course_record import read_course
from lesionfield.storage.json_files import hash_values
from lesionfield.storage.manifest import UNVERIFIED, Aspect, Dependency, Entry, Manifest
from lesionfield.storage.masks import MASK, MASK_PATTERNS
from lesionfield.storage.migration.records import has_edited_format_1_mask
from lesionfield.storage.record import ResultRecord, read_record
from lesionfield.storage.staging import COURSE_FILE, RESULT_FILE, compute_file_digest

_FORMAT_1_GENERATED = (
    r"(mask_b\d+(_\w+)?|mask|membership|lesion_adc)\.nii\.gz"
    r"|(overlay|registration|steps-\d+)\.png|report\.html"
)
_FORMAT_1_EDITABLE = r"(rtstruct|seg|sr)\.dcm|course\.csv"
_FORMAT_2_VOLATILE_KEYS = ("format", "version", "seconds", "files", "relative_paths")
_READ_ERRORS = (OSError, ValueError, LookupError, TypeError, AttributeError)

Files = Iterator[tuple[str, str, list[Dependency]]]
"""Each file's name, content digest and inputs."""


def migrate_manifest(manifest: Manifest, directory: Path) -> Manifest:
    """Add to `manifest` what earlier releases recorded about the outputs in `directory` that it lacks."""
    outputs = {entry.output for entry in manifest.files.values()}
    for output, (file_name, list_files) in _OUTPUTS.items():
        if output not in outputs:
            with suppress(*_READ_ERRORS):
                files = list_files(_read_json(directory / file_name), directory)
                entries = {name: Entry(output, content, inputs) for name, content, inputs in files}
                manifest.files |= {
                    name: entry for name, entry in entries.items() if Path(name).name == name != ".."
                }
    if manifest.provenance is None:
        with suppress(*_READ_ERRORS):
            manifest.provenance = _read_provenance(directory)
    return manifest


def _read_json(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes()))


def _list_result_files(old: Mapping[str, Any], directory: Path) -> Files:
    record = read_record(directory).record
    digests = dict(old["files"] if old["format"] > 1 else _infer_format_1_digests(directory))
    if old["format"] == 1 and has_edited_format_1_mask(
        directory, [lesion.digest for lesion in record.lesions]
    ):
        digests[MASK] = UNVERIFIED
    # A verdict was written to result.json alone, without updating this digest or the report.
    is_report_current = digests.pop(RESULT_FILE, None) == _compute_format_2_digest(old)
    outlines = Dependency(Aspect.OUTLINES, record.compute_outlines_digest())
    report = Dependency(Aspect.RESULT, record.compute_digest() if is_report_current else UNVERIFIED)
    for name, content in digests.items():
        is_source = any(fnmatch(name, pattern) for pattern in MASK_PATTERNS)
        yield name, content, [] if is_source else [report if name == "report.html" else outlines]
    yield (
        RESULT_FILE,
        report.digest,
        [outlines],
    )


def _list_course_files(old: Mapping[str, Any], directory: Path) -> Files:
    course = read_course(directory)
    records = [read_record(visit).record for visit in course.directories]
    is_current = old["format"] > 1 and all(
        [lesion.digest for lesion in record.lesions] == visit["outlines"]
        and {lesion.name for lesion in record.lesions} <= old["visits"][-1]["lesions"].keys()
        and record.review != Review.REJECTED
        for record, visit in zip(records, old["visits"], strict=True)
    )
    digest = course.record.compute_digest([record.compute_digest() for record in records])
    digests = old["files"] if old["format"] > 1 else _infer_format_1_digests(directory)
    for name, content in digests.items():
        yield name, content, [Dependency(Aspect.COURSE, digest if is_current else UNVERIFIED)]


def _list_structures_files(old: Mapping[str, Any], _: Path) -> Files:
    for name, content in old["files"].items():
        yield name, content, [Dependency(Aspect.PARAMETERS, old["digest"])]


def _list_table_files(old: Mapping[str, Any], directory: Path) -> Files:
    inputs = []
    with suppress(*_READ_ERRORS):
        cases = _read_json(directory / ".batch/index.json")["cases"]
        inputs = [Dependency(Aspect.RESULT, UNVERIFIED, case["folder"]) for case in cases if case["folder"]]
    for name, content in old["entries"][0]["files"].items():
        yield name, content[:32], inputs


def _infer_format_1_digests(directory: Path) -> dict[str, str]:
    """Format 1 stored no digests. Only the commonly edited files count as modified."""
    return {
        path.name: UNVERIFIED if re.fullmatch(_FORMAT_1_EDITABLE, path.name) else compute_file_digest(path)
        for path in directory.iterdir()
        if path.is_file() and re.fullmatch(rf"{_FORMAT_1_GENERATED}|{_FORMAT_1_EDITABLE}", path.name)
    }


def _compute_format_2_digest(old: Mapping[str, Any]) -> str:
    def strip_volatile_fields(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {
                key: strip_volatile_fields(item)
                for key, item in value.items()
                if key not in _FORMAT_2_VOLATILE_KEYS
            }
        if isinstance(value, list):
            return list(map(strip_volatile_fields, value))
        return "" if isinstance(value, str) and value in old.get("relative_paths", {}) else value

    return hashlib.sha256(json.dumps(strip_volatile_fields(old), sort_keys=True).encode()).hexdigest()[:32]


def _read_provenance(directory: Path) -> dict[str, Any]:
    """Read what `batch` recorded about the case or course in `directory`, beside the batch's tables."""
    directory = directory.resolve()
    old = _read_json(directory.parent / ".batch/cases" / f"{directory.name}.json")
    if "visits" in old:
        visits = {
            name: {"inputs": visit["asked"], "names": visit["names"], "fingerprint": visit["fingerprint"]}
            for name, visit in old["visits"].items()
        }
        return {"baseline": old["baseline"], "visits": visits}
    record = read_record(directory).record
    matches = [entry for entry in old["entries"] if _is_original(entry, record, directory)]
    entry = (matches or old["entries"])[0]
    return {
        "inputs": {} if "files" in entry else entry["asked"],
        "original_digest": record.compute_edits_digest() if matches else "corrected",
        "names": entry.get("names", {}),
        "failed": list(entry["failed"]),
    }


def _is_original(entry: Mapping[str, Any], record: ResultRecord, directory: Path) -> bool:
    """Return whether `record` is still the result that the cache `entry` describes."""
    if "files" in entry:  # release 0.1.0
        return bool(entry["files"].get(RESULT_FILE, "")[:32] == compute_file_digest(directory / RESULT_FILE))
    lesions = [(lesion.name, lesion.digest) for lesion in record.lesions]
    centres = [sphere and sphere.centre_mm for sphere in (record.liver, record.blood_pool)]
    return bool(entry["drawn"] == hash_values(lesions, centres))


_OUTPUTS: dict[str, tuple[str, Callable[[Mapping[str, Any], Path], Files]]] = {
    "result": (RESULT_FILE, _list_result_files),
    "course": (COURSE_FILE, _list_course_files),
    "structures": ("structures.json", _list_structures_files),
    "batch": (".batch/overview.json", _list_table_files),
    "evaluate": (".evaluate/overview.json", _list_table_files),
}
