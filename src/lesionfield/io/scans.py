"""Builds a `Scan` from `Inputs`."""

from collections.abc import Callable
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lesionfield.errors import Message, Refusal
from lesionfield.io import diffusion, units
from lesionfield.io.body import compute_lean_factor
from lesionfield.io.bvalues import read_sidecar_b_values, validate_b_values
from lesionfield.io.deferred_errors import raise_or_collect
from lesionfield.io.formats import ImageFile, open_image
from lesionfield.io.inputs import get_named_images, is_dicom, validate_inputs
from lesionfield.model import BImage, Inputs, Modality, Scan, Uptake, Volume
from lesionfield.model.flags import Flag

if TYPE_CHECKING:
    from lesionfield.io.dicom.series_selection import SeriesSelection

_MODALITY_BY_SCALE = {"SUVbw": Modality.PET, "mm2/s": Modality.ADC, "apart": Modality.DWI}
_AMBIGUOUS_ADC_UNITS_MM2_S = (1e-6, 1e-3)  # other images have values of the same magnitude


def read_scan(inputs: Inputs) -> Scan:
    """Read the scan that `inputs` specifies. Headers are read eagerly, and DICOM pixels lazily.

    Raises:
        OpenChoice: Several series match.
        Refusal: The input is missing, damaged, over a limit, or inconsistent.
    """
    inputs = validate_inputs(inputs)
    return assemble_scan(inputs, find_series(inputs))


def find_series(inputs: Inputs) -> SeriesSelection | None:
    """Catalogue the DICOM in validated `inputs`. Return None, without importing pydicom, if there is none."""
    if not inputs.paths and not any(map(is_dicom, get_named_images(inputs).values())):
        return None
    from lesionfield.io.dicom.series_selection import SeriesSelection

    return SeriesSelection.from_inputs(inputs)


def assemble_scan(inputs: Inputs, selection: SeriesSelection | None) -> Scan:
    """Resolve `selection`, read each image of `inputs` as a single-modality scan, and merge the scans."""
    by_modality, flags = {}, []
    if selection is not None:
        from lesionfield.io.dicom.images import read_series

        selection.select_series()
        flags += selection.flags
        for modality, entries in selection.selected.items():
            by_modality[modality] = read_series(
                entries, selection.image_catalogues.get(modality, selection.main), inputs
            )
    for modality, source in get_named_images(inputs).items():
        if modality not in by_modality:
            by_modality[modality] = _read_file(modality, source, inputs)

    parts = [by_modality[modality] for modality in Modality if modality in by_modality]
    images = {modality.key: getattr(part, modality.key) for modality, part in by_modality.items()}
    images["dwi"] = diffusion.select_fitted_images(parts[0].dwi, inputs.use_b)
    scan = replace(
        parts[0],
        **images,
        series_in_use=tuple(series for part in parts for series in part.series_in_use),
        inputs=inputs,
        fingerprint=sha256(" ".join(part.fingerprint for part in parts).encode()).hexdigest()[:32],
        flags=tuple(dict.fromkeys([*flags, *(flag for part in parts for flag in part.flags)])),
    )
    diffusion.require_decay(scan.dwi)
    for other in scan.modalities[1:]:
        if not (inputs.register and scan.ct) and not _has_overlap(scan.primary_image(), scan.image(other)):
            raise Refusal(
                "no-overlap",
                "The {image} and the {other} do not overlap in the patient. Check both."
                + " To align them, add <register=True>." * bool(scan.ct),
                image=scan.modality.name,
                other=other.name,
            )
    return scan


def _has_overlap(volume: Volume, other: Volume) -> bool:
    first, second = volume.grid.corners(outer=True), other.grid.corners(outer=True)
    return bool((np.maximum(first.min(0), second.min(0)) < np.minimum(first.max(0), second.max(0))).all())


def _read_file(modality: Modality, source: Any, inputs: Inputs) -> Scan:
    """Read `source` as a scan that contains only `modality`."""
    image = open_image(source)
    units.require_not_ct(units.sample_values(image.get_volumes(nearest=True)[0]), modality)
    if (written_modality := _MODALITY_BY_SCALE.get(image.metadata.scale, modality)) is not modality:
        error = Refusal(
            "wrong-modality",
            "{name} was given as the {image}, but lesionfield wrote it as the {actual}. "
            "Check the order of the files.",
            name=image.name,
            image=modality.name,
            actual=written_modality.name,
        )
        raise_or_collect(error)
    scan = _FILE_READERS[modality](image, inputs)
    corners = (image.layout.grid.corners().round(2) + 0).tolist()
    fingerprint = f"{modality.key} {image.digest} {corners} {scan.fingerprint}".strip()
    return replace(scan, fingerprint=fingerprint, flags=(*image.layout.get_flags(modality.name), *scan.flags))


def _read_ct_file(image: ImageFile, inputs: Inputs) -> Scan:
    units.require_hounsfield(ct := image.get_single_volume(nearest=False))
    return Scan(ct=ct)


def _read_pet_file(image: ImageFile, inputs: Inputs) -> Scan:
    pet = image.get_single_volume(nearest=True)
    if image.metadata.scale == "SUVbw":
        step = "The file was written by lesionfield convert, in SUV by body weight."
    elif inputs.pet_units != "suv":
        return _build_uncalibrated_scan(
            pet,
            Message(
                "no-pet-units", "a PET file does not state its units. If it is in SUV, give <pet_units=suv>."
            ),
        )
    elif cause := units.check_declared_suv(units.estimate_tissue_level(units.sample_values(pet))):
        return _build_uncalibrated_scan(pet, cause)
    else:
        step = "The values were declared to be SUV by body weight."
    uptake = Uptake(
        is_suv=True,
        lean_factor=compute_lean_factor(inputs.weight_kg, inputs.height_cm, inputs.sex),
        minutes=inputs.uptake_min,
        derivation=(step,),
        weight_kg=inputs.weight_kg,
        height_cm=inputs.height_cm,
        dose_mbq=inputs.dose_mbq,
    )
    return Scan(pet=pet, uptake=uptake)


def _build_uncalibrated_scan(pet: Volume, cause: Message) -> Scan:
    flags = (Flag.NO_SUV(cause=cause),)
    return Scan(pet=pet, uptake=Uptake(derivation=flags), flags=flags)


def _read_dwi_file(image: ImageFile, inputs: Inputs) -> Scan:
    volumes = image.get_volumes(nearest=False)
    if inputs.b_values is not None:
        b_values = validate_b_values(inputs.b_values, len(volumes), "The list that was given")
    elif isinstance(inputs.dwi, list | tuple) and isinstance(inputs.dwi[0], BImage):
        b_images = tuple(sorted(inputs.dwi, key=lambda b_image: b_image.b))
        return Scan(dwi=b_images, fingerprint=str([(b_image.b, b_image.group) for b_image in b_images]))
    elif isinstance(inputs.dwi, str):
        b_values = read_sidecar_b_values(Path(inputs.dwi), len(volumes))
    else:
        raise Refusal("no-b-values", "An image in memory has no b-values. Give <b_values>, one per volume.")
    weighted = list(zip(b_values, volumes, strict=True))
    if image.metadata.scale == "apart":
        groups, flags = [[pair] for pair in weighted], (Flag.UNEQUAL_GAINS(),)
        return Scan(dwi=diffusion.build_b_images(groups), fingerprint=str(b_values), flags=flags)
    return Scan(dwi=diffusion.build_b_images(diffusion.split_pairs(weighted)), fingerprint=str(b_values))


def _read_adc_file(image: ImageFile, inputs: Inputs) -> Scan:
    adc = image.get_single_volume(nearest=True)
    header_unit = units.parse_adc_unit_mm2_s(image.description, needs_name=True)
    scale = units.resolve_adc_scale(units.sample_values(adc), inputs.adc_units, header_unit)
    adc = units.normalise_adc_map(adc, scale)
    if not (inputs.adc_units or header_unit) and scale in _AMBIGUOUS_ADC_UNITS_MM2_S:
        units.require_adc_distribution(adc)
    return Scan(adc=adc, fingerprint=f"{scale:g}")


_FILE_READERS: dict[Modality, Callable[[ImageFile, Inputs], Scan]] = {
    Modality.PET: _read_pet_file,
    Modality.CT: _read_ct_file,
    Modality.DWI: _read_dwi_file,
    Modality.ADC: _read_adc_file,
}
