"""Planes of a scan in radiological orientation, and the contours of masks in them."""

import threading
from collections.abc import Callable
from dataclasses import replace

import contourpy
import numpy as np

from lesionfield.errors import Refusal
from lesionfield.model import Grid, Modality, Point, Scan, Volume
from lesionfield.model.grid import make_window, to_point
from lesionfield.viewer.layers import Layer, create_layers, get_layer_name
from lesionfield.viewer.projection import Projection

_DISPLAY_AXES = ((0, 0, -1), (0, 1, 0), (1, 0, 0))
_CT_PROJECTION_HU = (0.0, 1600.0)  # the highest value on most rays is bone's
_COVERAGE_TOLERANCE_MM = 20.0
_MIN_CT_WIDTH_FRACTION = 0.6  # of the PET's width; a narrower CT has been cropped


class Display:
    """A scan's frame, layers and projection.

    Attributes:
        frame: The grid that planes are sampled on, indexed towards the feet, the back and the patient's
            left. It is the CT's if there is one, extended over the PET's length.
        primary: The layer that lesions are segmented on.
        beneath: The background layer of a fused view.
        zoom: The initial zoom. It exceeds 1 if the mask grid is a small part of the frame.
        uncovered_mm: The length of the frame outside the mask grid, or 0 if that is only a few slices.
        has_projection: False for an ADC map, whose maximum and minimum on a ray are both noise.
        projection_window: The projection's display window, if the primary layer's is unsuitable.
    """

    def __init__(self, scan: Scan) -> None:
        self.layers = create_layers(scan)
        self.primary = self.layers[get_layer_name(scan)]
        self.beneath = self.layers.get(Modality.CT.name) if scan.pet else None
        self.frame = _compute_frame((self.beneath or self.primary).image.grid, self.primary.image.grid)
        self.start = to_point(scan.grid.to_patient(np.array(scan.grid.shape) // 2))
        frame_size_mm = np.multiply(self.frame.shape, self.frame.spacing_mm)
        mask_grid_size_mm = (
            np.ptp(self.frame.to_index(scan.grid.corners(outer=True)), axis=0) * self.frame.spacing_mm
        )
        self.zoom = max(
            float(max(frame_size_mm[1:]) / max(mask_grid_size_mm[1:])) * _MIN_CT_WIDTH_FRACTION, 1.0
        )
        self.uncovered_mm = (
            float(missing_mm)
            if (missing_mm := frame_size_mm[0] - mask_grid_size_mm[0]) > _COVERAGE_TOLERANCE_MM
            else 0.0
        )
        self.projection_window = _CT_PROJECTION_HU if scan.modality is Modality.CT else None
        self.has_projection = scan.modality is not Modality.ADC
        self._projection: Projection | None = None
        self._lock = threading.Lock()

    def update_alignment(self, scan: Scan) -> None:
        """Show the PET at its position in `scan`. With `register`, the first click refines its alignment."""
        if scan.pet and scan.pet.grid != self.primary.image.grid:
            with self._lock:
                name = self.primary.name
                self.primary = self.layers[name] = create_layers(replace(scan, ct=None))[name]
                self._projection = None

    def sample_layer(self, layer: Layer, axis: int, index: int, near: int) -> tuple[np.ndarray, bool]:
        """Sample `layer` in a plane, finest near axial slice `near`. Also return whether it is coarse."""
        return layer.sample_plane(get_plane_grid(self.frame, axis, index), axis, self._get_slice_centre(near))

    def decode_slices(self, near: int, wait: Callable[[], object]) -> None:
        """Decode every layer fully near slice `near`. `wait` is called before each slice."""
        for layer in self.layers.values():
            layer.stack.prefetch_slices(layer.image.grid.nearest(self._get_slice_centre(near))[0], wait)
            layer.stack.decode_all(wait)

    def get_projection(self) -> Projection:
        """Return the primary layer's projection, which is created on first use."""
        with self._lock:
            if self._projection is None:
                image = self.primary.stack.decode_all()
                self._projection = Projection(image, self.frame, self.primary.modality.padding)
            return self._projection

    def find_bright_voxel(self) -> Point:
        """Return the position of the primary layer's brightest voxel near the start position."""
        part, _ = self.primary.stack.read_region(
            self.primary.image.grid.window_round(self.start, (0, 60, 60))
        )
        return to_point(part.grid.to_patient(np.unravel_index(part.array.argmax(), part.grid.shape)))

    def _get_slice_centre(self, index: int) -> np.ndarray:
        return self.frame.to_patient((index, *np.array(self.frame.shape[1:]) / 2))


def _compute_frame(grid: Grid, other: Grid) -> Grid:
    """Extend `grid` over the length of `other`, and over its width too if `grid` was cropped."""
    frame = grid.reoriented(_DISPLAY_AXES)
    corner_indices, shape = frame.to_index(other.corners()), np.array(frame.shape)
    first = np.minimum(np.ceil(corner_indices.min(0) - 0.01), 0)
    extended_shape = np.maximum(np.floor(corner_indices.max(0) + 0.01) + 1, shape) - first
    is_extended = shape < extended_shape * (1, _MIN_CT_WIDTH_FRACTION, _MIN_CT_WIDTH_FRACTION)
    return Grid.of(
        np.where(is_extended, extended_shape, shape),
        frame.spacing_mm,
        frame.to_patient(first * is_extended),
        frame.axes,
    )


def get_plane_grid(frame: Grid, axis: int, index: int) -> Grid:
    """Return the crop of `frame` that is the single plane `index` along `axis`."""
    if axis not in range(3) or index not in range(frame.shape[axis]):
        template = "Slice index {index} on axis {axis} is out of range for shape {shape}."
        raise Refusal("no-such-slice", template, index=index, axis=axis, shape=frame.shape)
    start, stop = [0, 0, 0], list(frame.shape)
    start[axis], stop[axis] = index, index + 1
    return frame.crop(make_window(start, stop))


def compute_contour_path(membership: Volume, frame: Grid, axis: int, index: int) -> str:
    """Return the 0.5 contour of `membership` in a plane, as an SVG path in mm from the plane's corner.

    Args:
        membership: A mask or a membership, on a crop of the scan's grid.
        frame: The frame of a `Display`.
        axis: The frame's axis that is normal to the plane.
        index: The plane's index along `axis`.
    """
    window = frame.window_round(membership.grid.corners(outer=True))
    if not window[axis].start <= index < window[axis].stop:
        return ""
    part = get_plane_grid(frame.crop(window), axis, index - window[axis].start)
    values = np.pad(membership.sample(part, nearest=True, fill=0.0).squeeze(axis), 1)
    y_mm, x_mm = (
        (np.arange(window[other].start - 1, window[other].stop + 1) + 0.5) * frame.spacing_mm[other]
        for other in range(3)
        if other != axis
    )
    lines = contourpy.contour_generator(x_mm, y_mm, values).lines(0.5 - 1e-6)
    return "".join(
        "M" + "L".join(f"{x:.2f} {y:.2f}" for x, y in np.array(line).tolist()) + "Z" for line in lines
    )
