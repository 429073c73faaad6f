"""Format-independent representation of an image: voxel arrays and an affine transform."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lesionfield.errors import Refusal
from lesionfield.io.layout import Layout, build_slice_grid, compute_layout
from lesionfield.io.voxels import LazyVoxels
from lesionfield.model import Volume
from lesionfield.model.volume import Voxels

_DESCRIPTION_PATTERN = re.compile(r"lesionfield(?: (SUVbw|mm2/s|apart))?(?: gaps((?: \d+-\d+)+) of (\d+))?")
_MAX_GAPS = 5  # as many as always fit in the description's 80 characters


@dataclass(frozen=True)
class ConversionMetadata:
    """Metadata that `convert` stores in the NIfTI description, so that the file reads back like the scan.

    Example: "lesionfield SUVbw gaps 12-14 30-30 of 267".

    Attributes:
        scale: "SUVbw", "mm2/s", "apart" (b-images on different signal scales) or empty.
        missing_slices: Indices of slices that contain interpolated values.
        slice_count: The number of slices in the image.
    """

    scale: str = ""
    missing_slices: tuple[int, ...] = ()
    slice_count: int = 0

    @classmethod
    def from_volumes(cls, volumes: Sequence[Volume], scale: str = "") -> ConversionMetadata:
        """Build the metadata of `volumes`, which have one grid."""
        missing = sorted({index for volume in volumes for index in volume.missing_slices})
        return cls(scale, tuple(missing), volumes[0].grid.shape[0])

    @classmethod
    def from_text(cls, text: str, slice_count: int) -> ConversionMetadata:
        """Parse the description `text`. Gaps are dropped if `slice_count` shows a cropped image."""
        if not (match := _DESCRIPTION_PATTERN.fullmatch(text)):
            return cls()
        runs = re.findall(r"(\d+)-(\d+)", match[2]) if match[3] == str(slice_count) else []
        missing = (
            index for first, last in runs for index in range(int(first), min(int(last) + 1, slice_count))
        )
        return cls(match[1] or "", tuple(missing), slice_count)

    def to_text(self) -> str:
        """Format the description. Gaps beyond `_MAX_GAPS` are merged into the last one."""
        missing = set(self.missing_slices)
        starts = [index for index in self.missing_slices if index - 1 not in missing][:_MAX_GAPS]
        ends = [index for index in self.missing_slices if index + 1 not in missing]
        runs = zip(starts, ends[: len(starts) - 1] + ends[-1:], strict=True)
        gaps = "".join(f" {first}-{last}" for first, last in runs)
        return f"lesionfield {self.scale}".strip() + (f" gaps{gaps} of {self.slice_count}" if gaps else "")


@dataclass(frozen=True, eq=False)
class ImageFile:
    """A 3-D or 4-D image.

    Attributes:
        name: The name for error messages.
        shape: Slices, rows and columns.
        steps: The displacement in patient coordinates per index step, one row per axis.
        origin: The centre of the first voxel.
        arrays: The voxels of each 3-D volume.
        digest: Checksum of the voxel data.
        description: The header's free text.
    """

    name: str
    shape: tuple[int, int, int]
    steps: np.ndarray
    origin: np.ndarray
    arrays: Sequence[Voxels]
    digest: int
    description: str = ""

    @property
    def metadata(self) -> ConversionMetadata:
        """The metadata that `convert` stored, or defaults for an image from another program."""
        return ConversionMetadata.from_text(self.description, self.shape[0])

    @cached_property
    def layout(self) -> Layout:
        """The slice positions on a regular grid."""
        first = build_slice_grid(self.shape[1:], self.origin, self.steps[1:], 1.0, self.name)
        step_mm = float(self.steps[0] @ first.axes[0])
        if not 1e-3 < abs(step_mm) < 1e3:
            raise Refusal(
                "unusable-geometry",
                "{name} has no usable slice spacing: {step_mm:g} mm. Export it again.",
                name=self.name,
                step_mm=abs(step_mm),
            )
        first = first.of(
            first.shape,
            (abs(step_mm), *first.spacing_mm[1:]),
            first.origin,
            np.array(first.axes) * [[np.sign(step_mm)], [1], [1]],
        )
        layout = compute_layout(
            self.origin + np.arange(self.shape[0])[:, None] * self.steps[0], first, self.name
        )
        return replace(layout, grid=replace(layout.grid, spacing_mm=first.spacing_mm))

    def get_volumes(self, *, nearest: bool) -> list[Volume]:
        """Return each 3-D volume. `nearest` selects nearest-neighbour resampling for tilted slices."""
        grid, missing = self.layout.grid, self.metadata.missing_slices
        return [
            Volume(grid, self._regrid_array(array, nearest), missing_slices=missing) for array in self.arrays
        ]

    def get_single_volume(self, *, nearest: bool) -> Volume:
        """Return the only volume. Raise `Refusal` if there are several."""
        if len(self.arrays) > 1:
            raise Refusal(
                "several-volumes",
                "{name} contains {count} volumes. Save the one to use as a 3-D image.",
                name=self.name,
                count=len(self.arrays),
            )
        return self.get_volumes(nearest=nearest)[0]

    def _regrid_array(self, array: Voxels, nearest: bool) -> Voxels:
        layout = self.layout
        if layout.is_regular:
            return array
        return LazyVoxels(
            layout.grid.shape, lambda i: layout.interpolate_plane(i, array.__getitem__, nearest=nearest)
        )


def make_no_geometry_error(name: str) -> Refusal:
    """Make the error for the image `name`, which has no patient geometry."""
    return Refusal(
        "no-geometry",
        "{name} has no position or orientation in the patient. "
        "Convert it from the DICOM again, or save it with its spacing and orientation.",
        name=name,
    )


def make_damaged_error(name: str) -> Refusal:
    """Make the error for the file `name`, which cannot be decoded."""
    return Refusal("damaged-file", "{name} is truncated or damaged. Copy or export it again.", name=name)


def check_real_dtype(dtype: np.dtype, name: str) -> None:
    """Reject the image `name` if `dtype` is a colour or complex type."""
    if dtype.kind not in "biuf":
        raise Refusal(
            "not-plain-values",
            "{name} contains colours or complex numbers ({dtype}). Give an image of real scalar values.",
            name=name,
            dtype=str(dtype),
        )
