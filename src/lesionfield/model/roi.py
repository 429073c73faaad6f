"""A region of interest for radiotherapy planning."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from lesionfield.errors import Message
from lesionfield.model.grid import Point
from lesionfield.model.palette import Colour
from lesionfield.model.volume import Volume

TARGET_CODES = {
    "GTV": ("228791009", "SCT"),
    "CTV": ("228792002", "SCT"),
    "ITV": ("130056", "DCM"),
    "PTV": ("228793007", "SCT"),
}
"""The target volumes of ICRU Reports 50 and 62, with their codes in DICOM's CID 9534."""


@dataclass(frozen=True, eq=False)
class Roi:
    """A region of interest: a lesion, or a volume that was made from lesions.

    Attributes:
        name: In the structure set.
        membership: From 0 to 1, on a crop of the image's grid. The structure is where it reaches 0.5.
        colour: Red, green and blue.
        kind: "GTV", "CTV", "ITV" or "PTV", or empty for other structures.
        derivation: A short description of how it was derived.
        flags: Reasons to review it.
        motion: For a propagated lesion, the 4×4 transform from its source position to this one.
        travel_mm: Its left-right, anterior-posterior and head-foot range of motion in a 4-D CT.
    """

    name: str
    membership: Volume = field(repr=False)
    colour: Colour
    kind: str
    derivation: str
    flags: tuple[Message, ...] = ()
    motion: np.ndarray | None = None
    travel_mm: Point | None = None

    @cached_property
    def mask(self) -> Volume:
        """Its voxels."""
        return Volume(self.membership.grid, self.membership.array >= 0.5)

    @cached_property
    def centre_mm(self) -> np.ndarray:
        """The mean position of its voxels."""
        return self.mask.grid.to_patient(np.argwhere(self.mask.array).mean(axis=0))

    @property
    def volume_ml(self) -> float:
        """The volume of its voxels."""
        return float(self.mask.array.sum() * self.mask.grid.voxel_ml)


def compute_roi_digest(rois: Iterable[Roi], metadata: object) -> str:
    """Hash the fields and voxels of `rois` together with the `repr` of `metadata`."""
    digest = hashlib.sha256(repr(metadata).encode())
    for roi in rois:
        digest.update(repr((roi, roi.membership.grid)).encode())
        digest.update(np.ascontiguousarray(roi.membership.array, np.float32).data)
    return digest.hexdigest()


def parse_target_kind(name: str) -> str:
    """Return the target volume type that the structure `name` contains, or an empty string.

    >>> [parse_target_kind(name) for name in ("CTVn", "PTV_6000-GTV", "iGTV", "ring")]
    ['CTV', 'PTV', 'GTV', '']
    """
    match = re.search("|".join(TARGET_CODES), name.upper())
    return match[0] if match else ""
