"""References from an image to its source DICOM instances, for use in exports."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from lesionfield.model.grid import Point

if TYPE_CHECKING:
    from pydicom import Dataset


@dataclass(frozen=True)
class Frame:
    """One acquired slice.

    Attributes:
        sop_class_uid: The SOP Class UID of its instance.
        sop_instance_uid: The instance's UID, shared by the slices of a multi-frame file or a mosaic.
        number: The 1-based frame number in a multi-frame file, else None.
        position: The centre of its first pixel. In a tilted or non-uniform series it is off the grid.
        header: Reads the complete header of its file, without pixel data.
        series_uid: The UID of its series. Each station of a whole-body DWI may be a separate series.
    """

    sop_class_uid: str
    sop_instance_uid: str
    number: int | None
    position: Point
    header: Callable[[], Dataset] = field(repr=False, compare=False)
    series_uid: str = ""


@dataclass(frozen=True)
class Series:
    """The slices of one image. They share the in-plane axes and spacing of the image's grid.

    Attributes:
        uid: The Series Instance UID of the first slice.
        frame_of_reference_uid: Empty where the files have none.
        frames: In the order of the grid's slices.
        plane_shape: Rows and columns of a slice.
    """

    uid: str
    frame_of_reference_uid: str
    frames: tuple[Frame, ...] = field(repr=False)
    plane_shape: tuple[int, int]
