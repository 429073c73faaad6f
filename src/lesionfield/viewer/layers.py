"""The images of a scan that can be shown, with their units and windows."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lesionfield.errors import Refusal
from lesionfield.imageops.filters import blur
from lesionfield.measurement import adc_map
from lesionfield.model import Grid, Modality, Scan, Volume, Window
from lesionfield.model.quantities import Quantity
from lesionfield.model.scan import BImage
from lesionfield.viewer.display_volume import DisplayVolume

_SAMPLED_SLICES = 7
_AIR_FRACTION = 0.04  # of the top of the window


@dataclass(frozen=True, eq=False)
class Layer:
    """One image on the page.

    Attributes:
        name: The label.
        modality: The image's modality.
        image: The original voxels.
        stack: The cached copy for display.
        calibrated: Whether the values are in the modality's unit.
        b_image: The b-image, if the layer shows one.
        detail: Text that distinguishes it from a layer of the same name in another scan.
    """

    name: str
    modality: Modality
    image: Volume
    stack: DisplayVolume
    calibrated: bool
    b_image: BImage | None = None
    detail: str = ""

    @property
    def b(self) -> float | None:
        """Its b-value, if it is a b-image."""
        return self.b_image.b if self.b_image else None

    @property
    def quantity(self) -> Quantity:
        """The format of a voxel's value. Display windows are in its unit."""
        return Quantity(
            self.name, self.modality.unit * self.calibrated, self.modality.decimals, self.modality.factor
        )

    @cached_property
    def presets(self) -> Mapping[str, tuple[float, float]]:
        """The display windows, default first. Without a unit, they are derived from sampled slices."""
        if self.calibrated:
            return self.modality.windows
        grid = self.image.grid
        indices = np.linspace(0, grid.shape[0] - 1, _SAMPLED_SLICES + 2)[1:-1].astype(int)
        values = np.array(
            [self.stack.read_region((slice(i, i + 1), *grid.whole[1:]))[0].array for i in indices]
        )
        top = float(np.percentile(values, 99.9)) or float(values.max()) or 1.0
        return {"Automatic": (0, top * 1.1), "Brighter": (0, top / 2), "Darker": (0, top * 2)}

    def sample_plane(self, grid: Grid, axis: int, near: np.ndarray) -> tuple[np.ndarray, bool]:
        """Sample the image on the plane `grid`, finest at `near`. Also return whether it is still coarse."""
        image_grid = self.image.grid
        # A coarser image is shown at twice its resolution, so that colours come after interpolation.
        spacing_mm = np.maximum(grid.spacing_mm, min(image_grid.spacing_mm) / 2)
        spacing_mm[axis] = grid.spacing_mm[axis]
        grid = grid.respaced(spacing_mm)
        part, coarse = self.stack.read_region(
            image_grid.window_round(grid.corners()), image_grid.nearest(near)[0]
        )
        return part.sample(grid, fill=self.modality.padding).squeeze(axis) * self.modality.factor, coarse

    def read_voxel_value(self, position: np.ndarray) -> float | None:
        """Return the value of the voxel at `position`, or None if it is outside the image or not finite."""
        grid = self.image.grid
        if not grid.contains(position):
            return None
        value = float(self.image.voxels[tuple(slice(i, i + 1) for i in grid.nearest(position))].item())
        return value if np.isfinite(value) else None


@dataclass(frozen=True)
class _AirMaskedAdc:
    """An ADC map for display: zero where the lowest b-image has almost no signal, so the fit is noise."""

    adc: Volume
    lowest_b: Layer

    def __getitem__(self, window: Window) -> np.ndarray:
        floor = _AIR_FRACTION * self.lowest_b.presets["Automatic"][1]
        signal = blur(np.nan_to_num(self.lowest_b.image.voxels[window]).astype(np.float32), (0, 0.8, 0.8))
        return np.where(signal > floor, self.adc.voxels[window], 0)


def create_layers(scan: Scan) -> dict[str, Layer]:
    """Return the layers of `scan` by name."""
    layers = []
    for modality in scan.modalities:
        if modality is Modality.DWI:
            layers += _create_diffusion_layers(scan)
            continue
        name = "Scanner ADC" if scan.dwi else modality.name
        image, calibrated = scan.image(modality), modality is not Modality.PET or scan.uptake.is_suv
        stack = DisplayVolume(image, np.float16 if calibrated else np.float32)
        layers.append(Layer(name, modality, image, stack, calibrated))
    return {layer.name: layer for layer in layers}


def get_layer_name(scan: Scan, b: float | None = None) -> str:
    """Return the name of the layer of `scan.primary_image(b)`."""
    return f"b{scan.b_image(b).name}" if scan.dwi else scan.modality.name


def _create_diffusion_layers(scan: Scan) -> list[Layer]:
    layers = [
        Layer(f"b{image.name}", Modality.DWI, image.volume, DisplayVolume(image.volume), False, image)
        for image in scan.dwi
    ]
    with suppress(Refusal):  # one b-value gives no map
        adc = adc_map(scan.dwi)
        detail = "from b = " + ", ".join(
            dict.fromkeys(f"{image.b:g}" for image in scan.dwi if image.is_fitted)
        )
        stack = DisplayVolume(Volume(adc.grid, _AirMaskedAdc(adc, layers[0])))
        layers.append(Layer("ADC", Modality.ADC, adc, stack, True, detail=detail))
    return layers
