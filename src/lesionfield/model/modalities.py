"""The modality registry: the image types of a scan, and their DICOM and display properties."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, pickle_by_enum_name


@dataclass(eq=False, repr=False)
class _ModalityProperties:
    """The properties of an image type.

    Attributes:
        dicom: The DICOM Modality of its series.
        procedure: The LOINC code and meaning of the acquisition procedure.
        unit: The display unit, if the values have a physical scale.
        decimals: The number of decimals displayed.
        factor: The conversion factor from voxel values to `unit`.
        windows: Display ranges in `unit`, by name. The first is the default.
        padding: The value of air, also used outside the image.
        is_functional: Whether lesion contrast comes from activity rather than density.
    """

    dicom: str
    procedure: tuple[str, str]
    unit: str = ""
    decimals: int = 1
    factor: float = 1.0
    windows: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    padding: float = 0.0
    is_functional: bool = True


_MRI = ("25056-3", "MRI unspecified body region")
_SUV_WINDOWS = {f"SUV 0–{upper:g}": (0, upper) for upper in (10, 15, 30, 2.5, 5)}
_CT_WINDOWS = {"Soft tissue": (-160, 240), "Lung": (-1350, 150), "Liver": (-20, 160), "Bone": (-450, 1350)}


class Modality(_ModalityProperties, Enum):
    """A member's name is its display name. A scan's primary image is its first in this order.

    >>> Modality.CT.key, Modality.CT.unit, Modality.CT.padding
    ('ct', 'HU', -1000.0)
    """

    PET = "PT", ("44136-0", "PET unspecified body region"), "SUV", 2, 1.0, _SUV_WINDOWS
    CT = "CT", ("25045-6", "CT unspecified body region"), "HU", 0, 1.0, _CT_WINDOWS, -1000.0, False
    DWI = "MR", _MRI
    ADC = "MR", _MRI, "×10⁻³ mm²/s", 2, 1000.0, {"Body": (0, 3), "Narrow": (0.4, 2)}

    # The values compare by identity, so they do not survive pickling.
    __reduce_ex__ = pickle_by_enum_name  # type: ignore[assignment]

    @property
    def key(self) -> str:
        """The name of its `Scan` and `Inputs` field, command option and case-table column."""
        return self.name.lower()

    @property
    def is_mr(self) -> bool:
        """Whether it is an MR image. A scan cannot mix MR and non-MR images."""
        return self.dicom == "MR"


MODALITIES = {modality.key: modality for modality in Modality}
