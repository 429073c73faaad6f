"""The user-supplied arguments that open a scan."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Inputs:
    """The arguments of `read`. A result stores them, so that the scan can be opened again.

    Attributes:
        paths: DICOM directories, zips or files, in which series are found and paired.
        pet: One image: a file, a DICOM directory, a series number in `paths`, or an in-memory image.
        ct: The CT, in the same forms as `pet`.
        dwi: The DWI, in the same forms as `pet`.
        b_values: One per volume of a DWI file, in s/mm².
        pet_units: "suv" declares that a PET without DICOM headers is in SUV by body weight.
        weight_kg: Overrides the header's value, as do the next five fields.
        height_cm: For SUV by lean body mass.
        sex: "M", "F" or "O", for SUV by lean body mass.
        dose_mbq: The injected activity.
        injection_time: The time of injection.
        half_life_s: The half-life of the nuclide.
        register: Allow a PET and a CT from different frames of reference, and align them.
        uptake_min: The time from injection to scan, for a PET without it in its headers.
        masks_on_pet: Store masks on the PET's grid even if there is a CT, as `find` does.
        adc: The scanner's ADC map, in the same forms as `pet`, with or without a DWI.
        adc_units: The map's unit, such as "mm2/s" or "1e-6", if its headers and values are ambiguous.
        use_b: Fit these b-values only. The others can still be viewed and outlined on.
    """

    paths: tuple[str, ...] = ()
    pet: Any = None
    ct: Any = None
    dwi: Any = None
    b_values: tuple[float, ...] | None = None
    pet_units: str | None = None
    weight_kg: float | None = None
    height_cm: float | None = None
    sex: str | None = None
    dose_mbq: float | None = None
    injection_time: str | None = None
    half_life_s: float | None = None
    register: bool = False
    uptake_min: float | None = None
    masks_on_pet: bool = False
    adc: Any = None
    adc_units: str | None = None
    use_b: tuple[float, ...] | None = None
