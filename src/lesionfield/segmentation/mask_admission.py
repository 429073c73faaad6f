"""Admission of a stored result's mask to another scan, as in `measure --mask RESULT`."""

from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from lesionfield.errors import Refusal
from lesionfield.model import Scan
from lesionfield.model.admission import Difference, Operand, check_admission, has_same_voxels
from lesionfield.segmentation.scans import open_recorded_scan
from lesionfield.storage.record import get_result_directory, is_result, list_input_paths, read_record

_ALLOWED = {Difference.MODALITY, Difference.DUPLICATE, Difference.ORDER, Difference.INTERVAL}


def admit_result_mask(mask: Path, scan: Scan) -> str | None:
    """Raise `Refusal` if `mask` is a result or its mask file, of another patient or visit than `scan`.

    Returns:
        For a registered `scan`, the image that the result used too: "ct" or "pet". Otherwise None.
    """
    is_file = fnmatch(mask.name, "mask*.nii.gz")
    directory = mask.parent if is_file else get_result_directory(mask)
    if not is_result(directory):
        return None
    stored, name, mask_scan = read_record(directory), "the mask's result", None
    check_admission(Operand(name, review=stored.record.review))
    if stored.fingerprint == scan.fingerprint and scan.pet_motion is None:
        return None
    with suppress(Refusal):
        mask_scan = open_recorded_scan(stored)
    if mask_scan:
        check_admission(
            Operand.from_scan("the scan", scan), Operand.from_scan(name, mask_scan), allow=_ALLOWED
        )
    stored_paths = {path for inputs in stored.inputs for path in list_input_paths(inputs)}
    has_same_files = not stored_paths.isdisjoint(list_input_paths(scan.inputs))  # as after a repair
    if not (is_file or has_same_files or (mask_scan and _may_be_same_session(scan, mask_scan))):
        raise Refusal(
            "unverified-scan",
            "Nothing shows that the result {path} was made on this scan or at this visit. If it was, give "
            "its mask.nii.gz, which is placed by its coordinates alone. Use follow for another visit.",
            path=str(directory),
        )
    return _find_shared_image(scan, mask_scan) if mask_scan and scan.pet_motion is not None else None


def _may_be_same_session(scan: Scan, mask_scan: Scan) -> bool:
    """Return whether the headers could show another session or, without any, the voxels show the same."""
    if all(candidate.study.patient and candidate.study.acquired for candidate in (scan, mask_scan)):
        return True
    shared = [modality for modality in scan.modalities if modality in mask_scan.modalities]
    return not shared or any(
        has_same_voxels(mask_scan.image(modality), scan.image(modality)) for modality in shared
    )


def _find_shared_image(scan: Scan, mask_scan: Scan) -> str | None:
    for key in ("ct", "pet") if mask_scan.pet_motion is None else ("ct",):
        source, mask_source = (
            image and (image.series.uid if image.series else getattr(candidate.inputs, key))
            for candidate in (scan, mask_scan)
            for image in [getattr(candidate, key)]
        )
        if isinstance(source, str) and source == mask_source:
            return key
    return None
