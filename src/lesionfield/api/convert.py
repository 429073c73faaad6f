"""Conversion of a scan to NIfTI files."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from lesionfield.errors import Message, Refusal
from lesionfield.io.diffusion import has_adc
from lesionfield.io.formats.image import ConversionMetadata
from lesionfield.io.inputs import build_inputs, get_named_images
from lesionfield.io.nifti_writer import write_nifti, write_volume
from lesionfield.measurement import adc_map, ivim_maps
from lesionfield.model import Scan, Volume
from lesionfield.model.flags import Flag
from lesionfield.segmentation.scans import open_scan
from lesionfield.storage.staging import stage_output

_OUTPUT_FILES = (
    "pet_suv.nii.gz",
    "pet.nii.gz",
    "ct.nii.gz",
    "dwi.nii.gz",
    "dwi.bval",
    "adc.nii.gz",
    "scanner_adc.nii.gz",
    "ivim_d.nii.gz",
    "ivim_f.nii.gz",
    "ivim_d_star.nii.gz",
)


@dataclass(frozen=True)
class ConversionResult:
    """The written files and the scan's flags."""

    files: tuple[Path, ...]
    flags: tuple[Message, ...]


def convert(
    *paths: Any,
    out: str | os.PathLike[str],
    motion_correct: bool = False,
    ivim: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> ConversionResult:
    """Write whichever apply of `pet_suv.nii.gz`, `ct.nii.gz`, `dwi.nii.gz` with `dwi.bval`, and `adc.nii.gz`.

    A PET that has no SUV is written as `pet.nii.gz`, in its own units. The scanner's ADC map is
    written in mm²/s: alone as `adc.nii.gz`, and beside a DWI as `scanner_adc.nii.gz`.

    Args:
        *paths: As for `read`, or one `Inputs`.
        out: The output directory.
        motion_correct: Align the b-images to the one at the highest b first.
        ivim: Also write `ivim_maps`, as `ivim_d.nii.gz`, `ivim_f.nii.gz` and `ivim_d_star.nii.gz`.
        overwrite: Replace different earlier files.
        **options: As for `read`.
    """
    scan = open_scan(build_inputs(paths, options))
    if motion_correct:
        scan = _align_dwi(scan)
    maps = ivim_maps(scan.dwi) if ivim else {}
    sources = [*scan.inputs.paths, *get_named_images(scan.inputs).values()]
    inputs = [path for path in sources if isinstance(path, str)]
    with stage_output(
        Path(out), owned_patterns=_OUTPUT_FILES, overwrite=overwrite, inputs=inputs
    ) as directory:
        if scan.pet:
            name = "pet_suv.nii.gz" if scan.uptake.is_suv else "pet.nii.gz"
            write_volume(
                directory / name,
                scan.pet,
                description=ConversionMetadata.from_volumes(
                    [scan.pet], "SUVbw" * scan.uptake.is_suv
                ).to_text(),
            )
        if scan.ct:
            _write_ct(directory / "ct.nii.gz", scan.ct)
        if scan.dwi:
            _write_dwi(directory, scan)
        if scan.adc:
            name, note = (
                "scanner_" * bool(scan.dwi) + "adc.nii.gz",
                ConversionMetadata.from_volumes([scan.adc], "mm2/s"),
            )
            write_volume(directory / name, scan.adc, description=note.to_text())
        for name, volume in maps.items():
            write_volume(directory / f"ivim_{name}.nii.gz", volume)
        files = tuple(Path(out) / name for name in _OUTPUT_FILES if (directory / name).exists())
    return ConversionResult(files, scan.flags)


def _align_dwi(scan: Scan) -> Scan:
    from lesionfield.registration import align_b_images

    if not scan.dwi:
        raise Refusal("no-dwi", "Only the b-images of a DWI can be aligned. Leave out <motion_correct>.")
    aligned = tuple(
        replace(before, volume=replace(after.volume, missing_slices=before.volume.missing_slices))
        for before, after in zip(scan.dwi, align_b_images(scan.dwi), strict=True)
    )
    return replace(scan, dwi=aligned)


def _write_ct(path: Path, ct: Volume) -> None:
    """Write `ct` to `path` as int16, which halves size and time, unless that would change a value."""

    def iterate_int16_slices() -> Iterator[np.ndarray]:
        for index in range(ct.grid.shape[0]):
            plane = ct.voxels[index]
            with np.errstate(invalid="ignore"):
                narrowed = plane.astype(np.int16)
            if not np.array_equal(narrowed, plane):
                raise OverflowError
            yield narrowed

    description = ConversionMetadata.from_volumes([ct]).to_text()
    try:
        write_nifti(path, ct.grid, iterate_int16_slices(), np.int16, description=description)
    except OverflowError:
        write_volume(path, ct, description=description)


def _write_dwi(directory: Path, scan: Scan) -> None:
    """Write the DWI of `scan` to `directory`. Breath-hold pairs stay adjacent, so readers can detect them."""
    images = sorted(scan.dwi, key=lambda image: (image.group, image.b))
    volumes = [image.volume for image in images]
    has_unequal_scaling = Flag.UNEQUAL_GAINS.is_in(scan.flags) or Flag.UNEQUAL_ECHO_TIMES.is_in(scan.flags)
    description = ConversionMetadata.from_volumes(volumes, "apart" * has_unequal_scaling).to_text()
    write_volume(directory / "dwi.nii.gz", volumes, description=description)
    (directory / "dwi.bval").write_text(" ".join(f"{image.b:g}" for image in images) + "\n", "utf-8")
    if has_adc(scan.dwi):
        write_volume(
            directory / "adc.nii.gz",
            adc_map(scan.dwi),
            description=ConversionMetadata.from_volumes(volumes, "mm2/s").to_text(),
        )
