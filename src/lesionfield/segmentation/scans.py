"""Opening scans: from their inputs, or as the one that a stored result was made on."""

import os
from dataclasses import replace
from typing import Any

from lesionfield.errors import Message, Refusal
from lesionfield.io import OpenChoice, read_scan
from lesionfield.io.deferred_errors import collect_validation_errors
from lesionfield.io.formats import open_image
from lesionfield.io.inputs import build_inputs
from lesionfield.io.units import has_ct_air, sample_values
from lesionfield.model import Inputs, Scan
from lesionfield.model.flags import Flag
from lesionfield.storage.migration.records import matches_legacy_scan
from lesionfield.storage.record import StoredResult


def open_scan(inputs: Inputs) -> Scan:
    """Read the scan of `inputs` and, if `inputs.register` is set, align its PET to its CT."""
    scan = read_scan(inputs)
    if scan.needs_registration:
        from lesionfield.registration import align_pet

        scan = align_pet(scan, None)
    return scan


def coerce_scan(scan: Any) -> Scan:
    """Return `scan` or, if it is an in-memory image that is evidently a CT, a scan of that image."""
    if isinstance(scan, Scan):
        return scan
    is_path = isinstance(scan, str | os.PathLike)
    if not is_path and has_ct_air(sample_values(open_image(scan).get_volumes(nearest=True)[0])):
        return open_scan(Inputs(ct=scan))
    raise Refusal(
        "unnamed-image",
        "scan must come from lf.read, or be a CT in Hounsfield units that contains air, got {kind}. "
        'Use lf.read(path), lf.read(pet=image, pet_units="suv"), or its ct=, dwi= or adc=.',
        kind=type(scan).__name__,
    )


def _open_despite_faults(inputs: Inputs) -> Scan:
    """Open `inputs` to display stored outlines. A scan that `read` would reject gives no SUV, HU or ADC."""
    with collect_validation_errors() as faults:
        scan = open_scan(inputs)
    if not faults:
        return scan
    flags = (Flag.FAULTY_SCAN(cause=faults[0].message), *scan.flags)
    return replace(scan, flags=flags, uptake=replace(scan.uptake, is_suv=False))


def open_recorded_scan(stored: StoredResult, given_scan: Scan | None = None, *, strict: bool = False) -> Scan:
    """Open the scan that the result `stored` was made on, or verify that `given_scan` is that scan.

    With `strict`, a scan that `read` would reject raises `Refusal` instead of opening without its values.
    """
    open_inputs = open_scan if strict else _open_despite_faults
    errors = []
    candidates: list[Scan | Inputs] = [given_scan] if given_scan else list(stored.inputs)
    for candidate in candidates:
        try:
            scan = candidate if isinstance(candidate, Scan) else open_inputs(candidate)
        except OpenChoice as choice:  # an earlier release saw one series only, or more were added since
            assert isinstance(candidate, Inputs)
            candidates += {replace(candidate, **option.changes) for option in choice.candidates} - set(
                candidates
            )
            continue
        except Refusal as cause:
            errors.append(_build_scan_missing_error(cause.message))
            continue
        if scan.fingerprint == stored.fingerprint or matches_legacy_scan(stored.directory, scan):
            return scan
        if Flag.FAULTY_SCAN.is_in(scan.flags):  # such as a series that was damaged since
            errors.append(_build_scan_missing_error(scan.flags[0].parameters["cause"]))
        template = "The images are not those that {path} was made from. Outline them afresh."
        errors.append(Refusal("other-images", template, path=str(stored.directory)))
    in_memory_error = Refusal(
        "scan-in-memory", "This result was made from images in memory. Give the scan with it."
    )
    raise [*errors, in_memory_error][0]


def _build_scan_missing_error(cause: Message) -> Refusal:
    return Refusal("scan-missing", "The result's scan cannot be opened. {cause}", cause=cause)


def read(*paths: str | os.PathLike[str], **options: Any) -> Scan:
    """Open a scan. Slices are decoded when they are needed.

    Args:
        *paths: DICOM directories of any depth, zips of them, or files. Series are found and paired.
        **options: The fields of `Inputs`. `pet`, `ct`, `dwi` and `adc` each name one image: a file, a
            DICOM directory, a series number in `paths`, or a SimpleITK, nibabel or MONAI image or `Volume`.

    Raises:
        Refusal: The images are missing, damaged or ambiguous.
    """
    return open_scan(build_inputs(paths, options))
