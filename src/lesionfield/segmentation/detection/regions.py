"""A region of a PET at or over a threshold, and its division along the watershed of the SUV."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lesionfield.errors import Message
from lesionfield.imageops.components import extract_components
from lesionfield.model import Estimate, Point, Reason, Volume
from lesionfield.model.flags import Flag
from lesionfield.model.grid import to_point

MIN_PART_ML = 3.0  # a smaller part is not split from an organ


@dataclass(frozen=True, eq=False)
class HotSpot:
    """One region: normal uptake if it has an `organ`, undecided if it has a `doubt`, and else a lesion.

    Attributes:
        mask: Its voxels, on a crop of the PET's grid.
        suv: The PET on that crop, as float32.
        organ: Why it is normal uptake.
        doubt: The flag that says why it is undecided.
        cut_from: The organ that it was split from.
        lesion_probability: The tissue classifier's mean over its voxels.
    """

    mask: Volume
    suv: np.ndarray
    organ: Reason | None = None
    doubt: Message | None = None
    cut_from: Reason | None = None
    lesion_probability: float = 1.0

    @cached_property
    def volume_ml(self) -> float:
        """The volume of its voxels."""
        return int(np.count_nonzero(self.mask.array)) * self.mask.grid.voxel_ml

    @cached_property
    def centre_mm(self) -> Point:
        """Its centroid."""
        return to_point(self.mask.grid.to_patient(np.argwhere(self.mask.array).mean(axis=0)))

    @cached_property
    def suv_max(self) -> float:
        """The value of its hottest voxel."""
        return float(self.suv[self.mask.array].max())

    @property
    def peak(self) -> Point:
        """The centre of its hottest voxel."""
        hottest = np.where(self.mask.array, self.suv, -np.inf).argmax()
        return to_point(self.mask.grid.to_patient(np.unravel_index(hottest, self.suv.shape)))

    @cached_property
    def basins(self) -> np.ndarray:
        """For each voxel of the crop, the flat index of the local maximum that steepest ascent reaches."""
        # Positive floats sort like their bits, so a maximum filter over bits and index finds the neighbour.
        mask, index = self.mask.array, np.arange(self.suv.size).reshape(self.suv.shape)
        keys = (self.suv.view(np.int32).astype(np.int64) << 32 | index) * mask
        for axis in range(3):
            lines = keys.swapaxes(0, axis)
            pairs = np.maximum(lines[1:], lines[:-1])
            lines[1:] = pairs
            np.maximum(lines[:-1], pairs, out=lines[:-1])
        uphill = np.where(mask, keys & 0xFFFFFFFF, index)
        while ((further := uphill.ravel()[uphill]) != uphill).any():
            uphill = further
        return uphill

    def contains(self, point: np.ndarray) -> bool:
        """Return whether a position lies in one of its voxels."""
        return self.mask.grid.contains(point) and bool(self.mask.array[self.mask.grid.nearest(point)])

    def split(self, voxels: np.ndarray) -> list[HotSpot]:
        """Return the connected components of `voxels`, a mask on this crop, as unclassified regions."""
        grid = self.mask.grid
        return [
            HotSpot(Volume(grid.crop(window), mask), self.suv[window])
            for window, mask in extract_components(voxels)
        ]

    def mark_undecided(self, tissue: str) -> HotSpot:
        """Return this region as undecided between a lesion and normal uptake of `tissue`."""
        return replace(self, organ=None, doubt=Flag.MAY_BE_NORMAL_UPTAKE(organ=str(tissue)))

    def resembles(self, tissue: str) -> bool:
        """Return whether this region is undecided between a lesion and `tissue`."""
        return self.doubt == self.mark_undecided(tissue).doubt

    def to_estimate(self) -> Estimate:
        """Return its voxels and flags as a method's output."""
        flags = [Flag.JOINS_NORMAL_UPTAKE(organ=_format_reason(self.cut_from))] if self.cut_from else []
        if self.organ:
            flags.append(Flag.MAY_BE_NORMAL_UPTAKE(organ=_format_reason(self.organ)))
        elif self.doubt:
            flags.append(self.doubt)
        return Estimate(Volume(self.mask.grid, self.mask.array.astype(np.float32)), tuple(flags))


def _format_reason(reason: Reason) -> str:
    return "excluded organs" if reason is Reason.EXCLUDED else str(reason)
