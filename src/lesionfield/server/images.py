"""An image that a client has loaded, the scan that it belongs to, and the outlining of clicks on it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct

from lesionfield.errors import Refusal
from lesionfield.model import Grid, Lesion, Modality, PointEdit, Prompt, Request, Scan, Volume
from lesionfield.model.coordinates import parse_prompt
from lesionfield.segmentation.runner import SegmentationPipeline
from lesionfield.segmentation.scans import read

DEFAULT_MODEL = "lesionfield"
MODELS: dict[str, tuple[Modality | None, str]] = {
    DEFAULT_MODEL: (None, "For the images of the scan that the server was started with"),
    "lesionfield-ct": (Modality.CT, "For an uploaded CT in HU"),
    "lesionfield-pet": (Modality.PET, "For an uploaded PET in any units. It gives no SUV."),
    "lesionfield-pet-suv": (Modality.PET, "For an uploaded PET in SUV by body weight"),
    "lesionfield-dwi": (Modality.DWI, "For an uploaded diffusion image at a high b-value"),
    "lesionfield-adc": (Modality.ADC, "For an uploaded ADC map"),
}
"""By name: the modality that choosing the model declares, and its description."""

_NOMINAL_B = 1000.0  # a single image gives no ADC, so no measurement depends on its b-value

Index = tuple[float, float, float]


class Clicks(Struct):
    """The parameters of an inference request. Points are (column, row, slice) indices of the client's image.

    Attributes:
        roi: A box, as the first and last index along each of those three axes.
    """

    label: str = "lesion 1"
    foreground: list[Index] = []
    background: list[Index] = []
    roi: list[float] = []
    result_extension: str = ".nii.gz"


@dataclass(eq=False)
class Image:
    """An image as the client holds it.

    Attributes:
        volume: Its voxels, in the client's order.
        upload: Its temporary file, unless the server offered it.
        scan: What is outlined. None until the input or a model has given an upload its modality.
        model: The model that `scan` was read for. The default one if `scan` is the server's input.
    """

    volume: Volume
    upload: Path | None = None
    scan: Scan | None = None
    model: str = DEFAULT_MODEL
    _pipeline: SegmentationPipeline | None = None
    _prompts: dict[str, Prompt] = field(default_factory=dict)

    def resolve_scan(self, model: str = DEFAULT_MODEL) -> Scan:
        """Return the scan to outline on, reading an upload as the modality that `model` declares."""
        if model not in MODELS:
            template = "There is no model {model!r}. Choose from: {known}."
            raise Refusal("unknown-model", template, model=model, known=", ".join(MODELS))
        is_input = self.scan is not None and self.model == DEFAULT_MODEL
        if self.upload and not is_input and model not in (DEFAULT_MODEL, self.model):
            self.scan, self.model, self._pipeline = read_upload(self.upload, model), model, None
        if self.scan is None:
            template = "The modality of the upload is unknown. Click on it with one of the models {known}."
            raise Refusal("unknown-modality", template, known=", ".join(list(MODELS)[1:]))
        return self.scan

    def segment_clicks(self, clicks: Clicks, model: str, settings: Mapping[str, Any]) -> Lesion | None:
        """Outline `clicks` with `model` and `settings`. Return None if there is no foreground point."""
        scan = self.resolve_scan(model)
        if not clicks.foreground:
            return None
        if len(clicks.roi) not in (0, 6):
            raise Refusal("bad-box", "roi must have 6 indices, got {count}.", count=len(clicks.roi))
        box = self._to_patient(np.reshape(clicks.roi, (3, -1)).T) or None
        prompt = parse_prompt(
            scan, self._to_patient(clicks.foreground), self._to_patient(clicks.background), box
        )
        # The client sends the two lists whole, so only the previous request tells the order of the points.
        earlier = [edit for edit in self._prompts.get(clicks.label, Prompt()).edits if edit in prompt.edits]
        prompt = prompt.with_edits(dict.fromkeys([PointEdit(prompt.click), *earlier, *prompt.edits]))
        self._pipeline = self._pipeline or SegmentationPipeline(scan)
        (lesion,) = self._pipeline.run([Request("lesion 1", prompt, settings=settings)]).lesions
        self._prompts[clicks.label] = prompt
        return lesion

    def resample_mask(self, lesion: Lesion) -> Volume:
        """Return the mask of `lesion` on a crop of the client's grid."""
        grid = self.volume.grid
        crop = grid.crop(grid.window_round(lesion.mask.grid.corners(outer=True)))
        return Volume(crop, lesion.membership.sample(crop, fill=0.0) >= 0.5)

    def _to_patient(self, indices: Sequence[Index] | np.ndarray) -> list[list[float]]:
        return self.volume.grid.to_patient(np.reshape(indices, (-1, 3))[:, ::-1]).tolist()


def read_upload(path: Path, model: str) -> Scan:
    """Read the image file `path` as the modality that `model` declares."""
    modality = MODELS[model][0]
    assert modality is not None
    options: dict[str, Any] = {"pet_units": "suv"} if model.endswith("-suv") else {}
    options |= {"b_values": (_NOMINAL_B,)} if modality is Modality.DWI else {}
    return read(**{modality.key: path}, **options)


def list_input_images(scan: Scan) -> dict[str, Image]:
    """Return the images of `scan` that a client can load, by modality name. Masks lie on the loaded one."""
    images = {}
    for modality in scan.modalities:
        inputs = replace(scan.inputs, masks_on_pet=modality is Modality.PET and scan.ct is not None)
        volume = scan.image(modality)
        # 3D Slicer reverses the slices of a left-handed image on loading, and would send other indices.
        grid = _make_right_handed(volume.grid)
        voxels = volume.voxels if grid is volume.grid else volume.sample(grid, nearest=True)
        images[modality.name] = Image(Volume(grid, voxels), scan=replace(scan, inputs=inputs))
    return images


def _make_right_handed(grid: Grid) -> Grid:
    return grid if np.linalg.det(grid.steps[::-1]) > 0 else grid.flipped([0])
