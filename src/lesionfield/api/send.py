"""Sending exports to a DICOM node."""

import os
from collections.abc import Sequence
from pathlib import Path

from lesionfield.errors import Refusal
from lesionfield.export.dicom.storing import Sent, store_files
from lesionfield.model.admission import Operand, check_admission
from lesionfield.storage.course_record import is_course, read_course
from lesionfield.storage.dependencies import check_not_stale, read_manifest
from lesionfield.storage.record import is_result, read_record
from lesionfield.storage.staging import RESULT_FILE

_EXPORT_PATTERNS = (
    "reg.dcm",
    "reg-[0-9]*.dcm",
    "rtstruct.dcm",
    "seg.dcm",
    "sr.dcm",
)  # referenced objects are sent first


def send(
    result: str | os.PathLike[str], to: str, *, calling_aet: str = "LESIONFIELD", timeout_s: float = 30.0
) -> list[Sent]:
    """Store a directory's DICOM exports on a node, and return each file's status. No image is sent.

    Args:
        result: An output directory of `structures`, a result directory, a course, or one DICOM file.
        to: The node, as "AET@HOST:PORT". No other host is contacted.
        calling_aet: The AE title by which the node identifies this computer.
        timeout_s: How long the node may stall: while connecting, reading a file or responding.

    Raises:
        Refusal: An export is out of date or of a rejected result. Or the node is unreachable, rejects the
            association, times out or does not store every file.
    """
    path = Path(result)
    if path.is_file():
        files_by_directory = {path.parent: [path]}
    else:
        files_by_directory = {
            directory: [file for pattern in _EXPORT_PATTERNS for file in sorted(directory.glob(pattern))]
            for directory in (read_course(path).directories if is_course(path) else [path])
        }
    files = []
    for directory, directory_files in files_by_directory.items():
        if directory_files:
            _admit_exports(directory, directory_files)
            files += directory_files
    if not files:
        raise Refusal(
            "nothing-to-send",
            "{path} contains no DICOM export. Create one from DICOM images, with structures or with a "
            "command's export option.",
            path=str(path),
        )
    responses = store_files(files, to, calling_aet, timeout_s)
    if not all(response.is_stored for response in responses):
        raise Refusal(
            "not-stored",
            "{to} confirmed {stored} of {count} files.\n{statuses}",
            to=to,
            stored=sum(response.is_stored for response in responses),
            count=len(responses),
            statuses="\n".join(map(str, responses)),
        )
    return responses


def _admit_exports(directory: Path, files: Sequence[Path]) -> None:
    """Raise `Refusal` if any of `files` in `directory` is stale, or was made from a rejected result."""
    names, entries = [file.name for file in files], read_manifest(directory).files
    sources = {
        dependency.locate(directory)
        for name in names
        if name in entries
        for dependency in entries[name].inputs
    }
    for source in filter(is_result, sorted({directory.resolve(), *sources})):
        check_admission(Operand(f"the result {source}", review=read_record(source).record.review))
    if is_result(
        directory
    ):  # its record is stale too if a mask was edited, which covers the user's own files
        check_not_stale(
            directory, [*names, RESULT_FILE], "Run refresh on its directory, and export it again."
        )
    else:
        check_not_stale(directory, names, "Run structures again.")
