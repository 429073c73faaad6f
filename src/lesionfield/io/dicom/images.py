"""Reads the selected series as the images of a scan."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime
from hashlib import sha256
from pathlib import PurePath

import numpy as np

from lesionfield.errors import Message, Refusal
from lesionfield.io import units
from lesionfield.io.deferred_errors import raise_or_collect
from lesionfield.io.dicom import stations, weighting
from lesionfield.io.dicom.catalogue import Catalogue, SeriesEntry, format_keys
from lesionfield.io.dicom.dwi import read_dwi
from lesionfield.io.dicom.file import DicomFile
from lesionfield.io.dicom.injection import get_scan_start
from lesionfield.io.dicom.slices import Slice
from lesionfield.io.dicom.stacks import SliceStack, get_rescale, group_by_position
from lesionfield.io.dicom.suv import calibrate_suv, get_scale
from lesionfield.io.dicom.value_mapping import Rescale
from lesionfield.io.limits import check_voxel_count
from lesionfield.io.times import parse_date_and_time
from lesionfield.model import Inputs, Modality, Scan, SeriesInUse, Study
from lesionfield.model.flags import Flag

Entries = Sequence[SeriesEntry]

_SAMPLE_STEP = 8
_HU_TYPES = ("", "HU", "US")  # of Rescale Type. US is "unspecified", which some reformats in HU say.


def read_series(entries: Entries, catalogue: Catalogue, inputs: Inputs) -> Scan:
    """Read `entries` as a single-modality scan. `catalogue` supplies the unreadable files next to them."""
    modality, slices = entries[0].modality, [slice_ for entry in entries for slice_ in entry.slices]
    assert modality is not None
    if unreadable := next((entry for entry in entries if entry.problem), None):
        raise Refusal(
            "unreadable-series",
            "The {image} (series {series}) cannot be read. {cause}",
            image=modality.name,
            series=unreadable.key,
            cause=unreadable.problem,
        )
    check_voxel_count((len(slices), *slices[0].shape), f"The {modality.name}")
    files = list(dict.fromkeys(slice_.file for slice_ in slices))
    flags = _check_files(files, catalogue, modality)
    scan, scaling = _READERS[modality](entries, inputs)

    digest = sha256(
        repr([(slice_.position, slice_.orientation, slice_.spacing_mm) for slice_ in slices]).encode()
        + scaling
    )
    # Reading every file of a large CT would cost more than outlining a lesion.
    sampled = files[:: _SAMPLE_STEP if modality is Modality.CT and len(files) > 100 else 1]
    digest.update(
        repr([[file.sop_instance for file in files], [file.compute_digest() for file in sampled]]).encode()
    )
    study, titles = _build_study(modality, entries[0]), dict.fromkeys(entry.title for entry in entries)
    keys, day = ",".join(entry.key for entry in entries), study.acquired and study.acquired.date()
    in_use = SeriesInUse(modality, keys, "; ".join(filter(None, titles)), day)
    flags += scan.flags
    return replace(
        scan, study=study, series_in_use=(in_use,), fingerprint=digest.hexdigest(), flags=tuple(flags)
    )


def _read_pet(entries: Entries, inputs: Inputs) -> tuple[Scan, bytes]:
    headers = [slice_.header for slice_ in entries[0].slices]
    header_scales = [get_scale(header) for header in headers]
    slices, lookup_digest = _attach_lookups(entries[0].slices, [scale.rescale for scale in header_scales])
    stack = SliceStack.from_slices(slices, "PET")

    def estimate_tissue_level(scales: np.ndarray) -> float:
        return units.estimate_tissue_level(
            units.sample_values(stack.build_volume(slices, scales, nearest=True))
        )

    calibration = calibrate_suv(headers, header_scales, inputs, estimate_tissue_level)
    pet, flags = (
        stack.build_volume(slices, calibration.scales, nearest=True),
        (*stack.layout.get_flags("PET"), *calibration.flags),
    )
    return Scan(pet=pet, uptake=calibration.uptake, flags=flags), _encode_scales(
        calibration.scales
    ) + lookup_digest


def _read_ct(entries: Entries, inputs: Inputs) -> tuple[Scan, bytes]:
    slices, header = entries[0].slices, entries[0].header
    rescale_type = header.get_text("RescaleType").upper()
    if rescale_type not in _HU_TYPES and not rescale_type.startswith(("HU", "HOUNS")):
        raise Refusal(
            "not-hounsfield",
            "The CT (series {series}) is in {unit}, not in Hounsfield units. Name another series. "
            "To do without it, give <ct=none>.",
            series=entries[0].key,
            unit=header.get_free_text("RescaleType"),
        )
    stack, scales = (
        SliceStack.from_slices(slices, "CT"),
        np.array([get_rescale(slice_.header) for slice_ in slices]),
    )
    ct = stack.build_volume(slices, scales, nearest=False)
    has_ct_rescale = bool((scales[:, 1] <= Modality.CT.padding).all())
    # Unsigned values cannot be shifted twice.
    if not has_ct_rescale or header.get_number("PixelRepresentation"):
        units.require_hounsfield(ct, has_ct_rescale=has_ct_rescale)
    if len(set(scales[:, 1] == 0)) > 1 and not all(
        slice_.header.get_bytes("RescaleIntercept") for slice_ in slices
    ):
        template = "Some slices of the CT series {series} lack their rescale intercept. Export it again."
        raise Refusal("not-hounsfield", template, series=format_keys(entries))
    return Scan(ct=ct, flags=tuple(stack.layout.get_flags("CT"))), _encode_scales(scales)


def _read_dwi(entries: Entries, inputs: Inputs) -> tuple[Scan, bytes]:
    if inputs.b_values is not None:
        raise Refusal(
            "b-values-stated",
            "DICOM states its own b-values ({stated}). Leave out <b_values>. To fit only some, give <use_b>.",
            stated=", ".join(f"{b:g}" for b in sorted({b for entry in entries for b in entry.shells})),
        )
    images, flags = read_dwi(entries)
    scales = [get_rescale(slice_.header) for entry in entries for slice_ in entry.slices]
    return Scan(dwi=images, flags=tuple(flags)), repr(
        [(entry.b_values, scales) for entry in entries]
    ).encode()


def _read_adc(entries: Entries, inputs: Inputs) -> tuple[Scan, bytes]:
    slabs = [slab for entry in entries for slab in stations.split_stations(entry.slices, lambda _: None)]
    slabs.sort(key=lambda slab: stations.compute_heights_mm(slab).min())
    if not all(map(stations.are_staggered, slabs, slabs[1:], strict=False)):
        template = "The ADC maps {series} are not the stations of one scan. Name only one."
        raise Refusal("several-series", template, series=format_keys(entries))
    slices = [level[0] for slab in stations.trim_overlaps(slabs) for level in group_by_position(slab)]
    rescales, header_units = zip(
        *(weighting.get_adc_rescale(slice_.header) for slice_ in slices), strict=True
    )
    if len(set(header_units)) > 1:
        template = "The slices of the ADC map {series} differ in their units. Export it again."
        raise Refusal("ambiguous-adc-unit", template, series=format_keys(entries))
    slices, lookup_digest = _attach_lookups(slices, rescales)
    stack = SliceStack.from_slices(slices, "ADC map")
    scales = np.array([(rescale.slope, rescale.intercept) for rescale in rescales])
    adc = stack.build_volume(slices, scales, nearest=True)
    unit = units.resolve_adc_scale(units.sample_values(adc), inputs.adc_units, header_units[0])
    flags = (
        *stack.layout.get_flags("ADC map"),
        *[Flag.MAP_STATIONS_JOINED(count=len(slabs))] * (len(slabs) > 1),
    )
    return Scan(adc=units.normalise_adc_map(adc, unit), flags=flags), _encode_scales(
        scales * unit
    ) + lookup_digest


def _attach_lookups(slices: Sequence[Slice], rescales: Sequence[Rescale]) -> tuple[list[Slice], bytes]:
    """Return `slices` with the lookups of `rescales`, and the lookups' digest for the fingerprint."""
    mapped = [
        replace(slice_, lookup=rescale.lookup) if rescale.lookup else slice_
        for slice_, rescale in zip(slices, rescales, strict=True)
    ]
    return mapped, b"".join(rescale.lookup.compute_digest() for rescale in rescales if rescale.lookup)


def _encode_scales(scales: np.ndarray) -> bytes:
    return scales.astype("<f4").tobytes()


# Each reader returns the scan, and its rescale parameters as bytes for the fingerprint.
_READERS: dict[Modality, Callable[[Entries, Inputs], tuple[Scan, bytes]]] = {
    Modality.PET: _read_pet,
    Modality.CT: _read_ct,
    Modality.DWI: _read_dwi,
    Modality.ADC: _read_adc,
}


def _check_files(files: Sequence[DicomFile], catalogue: Catalogue, modality: Modality) -> list[Message]:
    """Reject a series with damaged `files`. Return flags for lossy compression and other damaged files."""
    if incomplete := next((file for file in files if not file.is_complete()), None):
        raise incomplete.make_damaged_error()
    headers = (file.header for file in files)
    if any(
        header.get_items("ModalityLUTSequence") and not header.get_bytes("RescaleSlope") for header in headers
    ):
        error = Refusal(
            "unusable-rescale",
            "The {image} is scaled by a Modality LUT Sequence, which is not supported. "
            "Export it with a rescale slope and intercept.",
            image=modality.name,
        )
        raise_or_collect(error)
    flags = []
    if catalogue.unreadable:
        directories = {PurePath(file.source.name).parent for file in files}
        for file in catalogue.unreadable:  # it may be the series' first or last slice
            is_same_class = file.meta.elements and files[0].sop_class.startswith(file.sop_class)
            if is_same_class and PurePath(file.source.name).parent in directories:
                raise file.make_damaged_error()
        flags.append(Flag.DAMAGED_FILES(count=len(catalogue.unreadable)))
    if any(file.header.get_text("LossyImageCompression") == "01" for file in files):
        flags.append(Flag.LOSSY(image=modality.name))
    return flags


def _build_study(modality: Modality, entry: SeriesEntry) -> Study:
    header = entry.header
    scanner = [header.get_free_text("Manufacturer"), header.get_free_text("ManufacturerModelName")]
    if modality.is_mr:
        tesla = header.get_number("MagneticFieldStrength")
        scanner.append(f"{tesla:.2g} T" if tesla else "")
        protocol = [f"echo time {entry.echo_ms} ms" if entry.echo_ms else ""]
        protocol += [weighting.describe_fitted_b_values(header)] * (modality is Modality.ADC)
    else:
        settings = ("ReconstructionMethod", "ReconstructionAlgorithm", "ConvolutionKernel")
        protocol = [header.get_free_text(setting) for setting in settings]
    sex = header.get_text("PatientSex").upper()
    return Study(
        patient=entry.patient or None,
        acquired=_get_acquisition_time(entry),
        scanner=" ".join(filter(None, scanner)) or None,
        protocol=", ".join(filter(None, protocol)) or None,
        patient_name=tuple(re.findall(r"[^\W_]+", header.get_free_text("PatientName").upper())) or None,
        birth_date=header.get_text("PatientBirthDate") or None,
        sex=sex if sex in ("M", "F") else None,
    )


def _get_acquisition_time(entry: SeriesEntry) -> datetime | None:
    """Return the start time of `entry`. Study Date has precedence: anonymisers keep it consistent."""
    start = get_scan_start([slice_.header for slice_ in entry.slices])
    study = parse_date_and_time(entry.header.get_text("StudyDate"), "0000")
    if study and study.day and not (start and start.day and 0 <= (start.day - study.day).days <= 1):
        start = study._replace(seconds=start.seconds if start else 0)
    return start.to_datetime() if start else None
