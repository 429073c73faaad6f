"""The images of one visit, and their metadata."""

from dataclasses import dataclass, field, replace
from datetime import date, datetime
from functools import cached_property

import numpy as np

from lesionfield.errors import Message, Refusal
from lesionfield.model.grid import Grid, Window
from lesionfield.model.inputs import Inputs
from lesionfield.model.modalities import Modality
from lesionfield.model.volume import Volume

_EXPONENTIAL_B = 1000.0  # s/mm²
_BLANK_ADC_MM2_S = 0.02e-3  # scanners write 0 in air, fat and bone, where there is no signal to fit
_MAX_BLANK_FRACTION = 0.3  # of a voxel's neighbourhood


@dataclass(frozen=True, eq=False)
class BImage:
    """The diffusion image at one b-value, its directions combined.

    Attributes:
        b: In s/mm².
        volume: The signal. All b-images of a scan share one grid.
        name: Unique in the scan and safe in a file name: "800", or "0_with_150" for a pair's own b = 0.
        group: Images of one group share a signal scale. Each breath-hold pair is a group.
        is_fitted: False where `use_b` excludes it from fits. It can still be viewed and outlined on.
    """

    b: float
    volume: Volume
    name: str
    group: int = 0
    is_fitted: bool = True


@dataclass(frozen=True)
class Uptake:
    """The calibration of the PET's values.

    Attributes:
        is_suv: Whether they are SUV by body weight. If not, `Scan.flags` gives the reason.
        lean_factor: The ratio of SUV by lean body mass (James) to SUVbw, if height and sex are known.
        minutes: The time from injection to the scan.
        tracer: The radiopharmaceutical or nuclide.
        derivation: A description of each step of the SUV calculation.
        weight_kg: The user's value, else the header's; likewise `height_cm` and `dose_mbq`.
    """

    is_suv: bool = False
    lean_factor: float | None = None
    minutes: float | None = None
    tracer: str | None = None
    derivation: tuple[str, ...] = ()
    weight_kg: float | None = None
    height_cm: float | None = None
    dose_mbq: float | None = None


@dataclass(frozen=True)
class Study:
    """The metadata that decide whether two visits are comparable. A field is None if the headers lack it.

    Attributes:
        patient: The ID or, without one, the name. Like the name and birth date, it is never stored or shown.
        acquired: The acquisition time of the PET or DWI.
        scanner: Manufacturer, model and, for MRI, field strength.
        protocol: The settings that affect measurements: reconstruction for PET, echo time for DWI.
        patient_name: The name's components, in upper case and without punctuation. Family name first.
        birth_date: As YYYYMMDD.
        sex: "M" or "F".
    """

    patient: str | None = field(default=None, repr=False)
    acquired: datetime | None = None
    scanner: str | None = None
    protocol: str | None = None
    patient_name: tuple[str, ...] | None = field(default=None, repr=False)
    birth_date: str | None = field(default=None, repr=False)
    sex: str | None = field(default=None, repr=False)

    def find_patient_mismatch(self, other: Study) -> str | None:
        """Return the first identifying attribute that differs in `other`, such as "name", or None."""
        pairs = {
            "patient ID": (self.patient, other.patient),
            "birth date": (self.birth_date, other.birth_date),
            "sex": (self.sex, other.sex),
        }
        mismatches = [
            attribute for attribute, (first, second) in pairs.items() if first and second and first != second
        ]
        names = set(self.patient_name or ()), set(other.patient_name or ())
        # One of two spellings may lack the middle names.
        return next(iter(mismatches), None if names[0] <= names[1] or names[1] <= names[0] else "name")


@dataclass(frozen=True)
class SeriesInUse:
    """The DICOM series that one of a scan's images was read from. It has a date, but no identifier.

    >>> print(SeriesInUse(Modality.PET, "3", "WB AC", date(2025, 3, 14)))
    PET: series 3, "WB AC", 2025-03-14

    Attributes:
        series: Its selector among the input's series: "3", or "5,6,7" for several that were joined.
        description: The Series Description, without any token of the patient's name, ID or birth date.
    """

    modality: Modality
    series: str
    description: str = ""
    day: date | None = None

    def __str__(self) -> str:
        parts = (
            f"{self.modality.name}: series {self.series}",
            self.description and f'"{self.description}"',
            self.day,
        )
        return ", ".join(map(str, filter(None, parts)))


@dataclass(frozen=True, eq=False)
class Scan:
    """A PET, a CT or both on their own grids; or the b-images of a DWI in order of b, an ADC map, or both.

    Attributes:
        adc: The scanner's ADC map, in mm²/s.
        pet_motion: The 4×4 matrix by which registration has moved the PET from its own frame to the CT's.
        series_in_use: For each image that was read from DICOM.
        inputs: The arguments that it was read with, with absolute paths.
        fingerprint: A digest that changes when the images do, and not when their files move.
        flags: Warnings that apply to every result on this scan.
    """

    pet: Volume | None = None
    ct: Volume | None = None
    dwi: tuple[BImage, ...] = ()
    uptake: Uptake = Uptake()
    study: Study = Study()
    inputs: Inputs = field(default=Inputs(), repr=False)
    fingerprint: str = ""
    flags: tuple[Message, ...] = ()
    adc: Volume | None = None
    series_in_use: tuple[SeriesInUse, ...] = ()
    pet_motion: np.ndarray | None = field(default=None, repr=False)

    @property
    def modalities(self) -> tuple[Modality, ...]:
        """The modalities of its images, with the primary one first."""
        return tuple(modality for modality in Modality if getattr(self, modality.key))

    @property
    def modality(self) -> Modality:
        """The primary modality: PET for a PET/CT, and DWI for a DWI with an ADC map."""
        return self.modalities[0]

    @property
    def kind(self) -> str:
        """A display label, such as "PET/CT". Programs should use `modalities`."""
        return "/".join(modality.name for modality in self.modalities)

    @property
    def images(self) -> dict[str, Volume]:
        """All images, keyed by display name."""
        by_name = {
            modality.name: self.image(modality)
            for modality in self.modalities
            if modality is not Modality.DWI
        }
        return {f"b{image.name} image": image.volume for image in self.dwi} | by_name

    @property
    def grid(self) -> Grid:
        """The grid of masks."""
        return self.image(self.mask_modality).grid

    @property
    def mask_modality(self) -> Modality:
        """The modality of `grid`: CT if present and not `masks_on_pet`, else the primary one."""
        return Modality.CT if self.ct and not (self.inputs.masks_on_pet and self.pet) else self.modality

    @property
    def b_values(self) -> tuple[float, ...]:
        """The distinct b-values in ascending order. Empty without a DWI."""
        return tuple(dict.fromkeys(image.b for image in self.dwi))

    @property
    def needs_registration(self) -> bool:
        """Whether registration was requested and both the PET and the CT are present."""
        return bool(self.inputs.register and self.pet and self.ct)

    def image(self, modality: Modality, b: float | None = None) -> Volume:
        """Return the image of `modality`. For DWI, return the image at `b`, by default the highest."""
        return self.b_image(b).volume if modality is Modality.DWI else getattr(self, modality.key)

    def primary_image(self, b: float | None = None) -> Volume:
        """Return the image in which lesions are detected and clicked, at b-value `b` for DWI."""
        return self.image(self.modality, b)

    def bright_image(self, b: float | None = None) -> Volume:
        """Return the primary image at `b`, transformed if necessary so that lesions are hyperintense."""
        return self._exponential_adc if self.modality is Modality.ADC else self.primary_image(b)

    @cached_property
    def _exponential_adc(self) -> Volume:
        adc = self.image(Modality.ADC)
        return replace(adc, voxels=_ExponentialAdc(adc))

    def b_image(self, b: float | None = None) -> BImage:
        """Return the image at b-value `b`, by default the highest."""
        for image in reversed(self.dwi):
            if b is None or abs(image.b - b) < 0.5:
                return image
        known = ", ".join(image.name for image in self.dwi) or "none"
        raise Refusal(
            "no-such-b", "The scan has no image at b = {b}. Its b-values are: {known}.", b=b, known=known
        )


@dataclass(frozen=True)
class _ExponentialAdc:
    """exp(−b·ADC), in which slow diffusion is bright as it is on a DWI, and 0 where the map has no tissue.

    The map is first smoothed by one voxel within its slices, since the exponential magnifies its noise.
    """

    adc: Volume

    def __getitem__(self, window: Window) -> np.ndarray:
        grid = self.adc.grid
        padded = grid.window_round(grid.crop(window).corners(), grid.spacing_mm)
        adc = np.asarray(self.adc.voxels[padded], np.float32)
        channels = np.stack([adc.clip(0), adc < _BLANK_ADC_MM2_S], axis=-1)
        for axis in {0, 1, 2} - {grid.slice_axis}:
            index = np.arange(channels.shape[axis])
            channels = (
                channels.take(index - 1, axis, mode="clip")
                + 2 * channels
                + channels.take(index + 1, axis, mode="clip")
            ) / 4
        adc, blank = np.moveaxis(channels[grid.crop(padded).window_of(grid.crop(window))], -1, 0)
        return np.exp(-_EXPONENTIAL_B * adc) * (blank < _MAX_BLANK_FRACTION)
