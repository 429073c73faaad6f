"""The measurements of one lesion. docs/reference/measurements.md defines them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, make_dataclass
from typing import Any

from lesionfield.errors import Message
from lesionfield.model.grid import Point
from lesionfield.model.quantities import QUANTITIES
from lesionfield.model.volume import Volume


@dataclass(frozen=True)
class Signal:
    """The lesion's signal in one b-image.

    Attributes:
        name: The image's `BImage.name`.
        b: In s/mm².
        group: Signals of one group share a scale.
        mean: The mean signal, corrected for the noise floor and for partial volume.
        error: The standard error of `mean`.
        mixed: The mean before the partial-volume correction.
        shift_mm: The lesion's displacement from the segmented image, in LPS millimetres.
    """

    name: str
    b: float
    group: int
    mean: float
    error: float
    mixed: float
    shift_mm: Point = (0.0, 0.0, 0.0)


_MeasurementFields: Any = make_dataclass(
    "_MeasurementFields",
    [(name, "float | None", None) for name in QUANTITIES],
    init=False,
    repr=False,
    eq=False,
    frozen=True,
)


@dataclass(frozen=True, repr=False)
class Measurements(_MeasurementFields):
    """A lesion's measurements: one field per entry of `QUANTITIES`, None where it does not apply.

    `suv_*` are by body weight and `sul_*` by lean body mass. `longest_diameter_mm` is in 3-D.
    `adc_low_mm2_s` and `adc_high_mm2_s` bound the 95% interval of `adc_mean_mm2_s`, fitted to `signals`.
    """

    signals: tuple[Signal, ...] = ()

    def as_dict(self) -> dict[str, Any]:
        """Return the scalar measurements that are not None, without `signals`."""
        return {name: value for name, value in vars(self).items() if value is not None and name != "signals"}

    def __repr__(self) -> str:
        return f"Measurements({', '.join(f'{name}={value!r}' for name, value in self.as_dict().items())})"


@dataclass(frozen=True, eq=False)
class Analysis:
    """The output of measuring a mask. It is empty if no lesion was detected.

    Attributes:
        measurements: The scalar measurements and signals.
        flags: Why a measurement is absent or needs review.
        by_b: The lesion's mask in each b-image, keyed by `BImage.name`, on crops of the scan's grid.
        adc_map: Motion-corrected ADC in mm²/s around the lesion, on a crop of the scan's grid.
    """

    measurements: Measurements = Measurements()
    flags: tuple[Message, ...] = ()
    by_b: Mapping[str, Volume] = field(default_factory=dict)
    adc_map: Volume | None = None


@dataclass(frozen=True)
class Sphere:
    """A sphere of normal tissue, and the mean and standard deviation of its SUV by body weight."""

    centre_mm: Point
    diameter_mm: float
    suv_mean: float
    suv_sd: float


@dataclass(frozen=True)
class References:
    """PERCIST's references on one PET.

    Attributes:
        liver: In the right lobe.
        blood_pool: In the descending aorta.
        absent: Keyed by "liver" or "blood_pool": why a requested sphere could not be placed.
    """

    liver: Sphere | None = None
    blood_pool: Sphere | None = None
    absent: Mapping[str, Message] = field(default_factory=dict)
