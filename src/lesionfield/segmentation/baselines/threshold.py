"""The thresholds that clinics use: a percentage of the maximum, a fixed SUV, or background-adaptive."""

from dataclasses import dataclass, replace

import numpy as np

from lesionfield.errors import Refusal
from lesionfield.imageops.components import select_components
from lesionfield.model import Estimate, Modality, PointEdit, Prompt, Scan, Step, Volume
from lesionfield.model.flags import Flag
from lesionfield.model.grid import to_point
from lesionfield.segmentation.region import CLICK_MM, Region
from lesionfield.segmentation.registry import check_ranges

_INSIDE, _OUTSIDE = 1, 2
_NO_TISSUE_ADC = np.float32(5)  # in 10⁻³ mm²/s: above any limit
_TIE_MM = 1e-3  # a CT voxel centred between two PET voxels takes the same one, however the files are stored


@dataclass(frozen=True)
class Settings:
    """The parameters of the threshold method.

    Attributes:
        percent: Of the maximum in the box. On CT it is measured from air. On an ADC map it is measured
            from the background down to the ADC around the click.
        adaptive: Measure the percentage from the background, the median on the box's faces.
        suv: A fixed threshold instead of the percentage.
        adc: On an ADC map, a fixed upper limit in 10⁻³ mm²/s instead of the percentage.
    """

    percent: float = 40.0
    adaptive: bool = False
    suv: float | None = None
    adc: float | None = None

    def __post_init__(self) -> None:
        check_ranges(self, percent=(1, 99))
        if self.adc is not None:
            check_ranges(self, adc=(0.05, 4))
        if self.suv is not None:
            check_ranges(self, suv=(0.01, 1000))
            if self.adaptive or self.percent != Settings.percent:
                raise Refusal(
                    "two-thresholds",
                    "A fixed SUV ({suv}) cannot be adaptive or a percentage too. Set suv alone, or omit it.",
                    suv=self.suv,
                )


def outline(scan: Scan, prompt: Prompt, settings: Settings) -> Estimate:
    """Return the voxels in the box at or above the threshold, except the components at `prompt.not_at`."""
    if settings.suv is not None and not (scan.pet and scan.uptake.is_suv):
        raise Refusal(
            "threshold-needs-suv",
            "A fixed SUV needs a PET in SUV, so set percent instead. If it is in SUV, give <pet_units=suv>.",
        )
    if settings.adc is not None and scan.modality is not Modality.ADC:
        raise Refusal(
            "threshold-needs-adc",
            "A fixed ADC needs an ADC map as the only image, not {kind}. Set percent instead.",
            kind=scan.kind,
        )
    image = scan.primary_image(prompt.b)
    region = Region.from_prompt(image.grid, prompt)
    values, fixed, sign = region.read(image), settings.suv, 1
    baseline = _estimate_background(values) if settings.adaptive else scan.modality.padding
    if scan.modality is Modality.ADC:
        sign, fixed = -1, settings.adc and -settings.adc
        values = _negate_adc(values * Modality.ADC.factor, region, is_fixed=bool(fixed))
        baseline = _estimate_background(values)
    markers = np.zeros(values.shape, np.int8)
    for edit in prompt.edits:
        if isinstance(edit, PointEdit) and region.grid.contains(edit.point):
            markers[region.grid.nearest(edit.point)] = _OUTSIDE if edit.erase else _INSIDE

    # A removed component grows as the threshold falls, so iterate until the maximum is constant.
    removed, maximum, was_joined = np.zeros(values.shape, bool), np.inf, False
    while (highest := float(values.max(where=~removed, initial=values.min()))) < maximum:
        maximum = highest
        level = np.float32(fixed or baseline + settings.percent / 100 * (maximum - baseline))
        component, was_joined = _find_excluded_components(values, values >= level, markers)
        removed |= component
    mask = (values >= level) & ~removed

    flags = [Flag.THRESHOLD_PARTED()] * was_joined
    if (values[markers == _INSIDE] < level).any():
        flags.append(Flag.UNDER_THRESHOLD(level=sign * float(level)))

    def build_steps() -> list[Step]:
        return [region.create_figure(f"Threshold at {sign * level:.4g}", sign * values, mask)]

    # Whole voxels of the image, since interpolation would round their volume off.
    grid = scan.grid.crop(scan.grid.window_round(region.grid.corners(outer=True)))
    offset_grid = replace(region.grid, origin=to_point(np.add(region.grid.origin, _TIE_MM)))
    return Estimate(Volume(grid, Volume(offset_grid, mask).mask_on(grid)), tuple(flags), steps=build_steps)


def _negate_adc(adc: np.ndarray, region: Region, *, is_fixed: bool) -> np.ndarray:
    """Negate `adc` so that the lesion is brightest. Zeros are not tissue, and extreme values are noise."""
    min_adc = 0 if is_fixed else np.median(region.get_values_near_click(adc, CLICK_MM))
    return -np.where(adc > 0, np.maximum(adc, min_adc), _NO_TISSUE_ADC)


def _estimate_background(values: np.ndarray) -> float:
    on_faces = np.ones(values.shape, bool)
    on_faces[1:-1, 1:-1, 1:-1] = False
    return float(np.median(values[on_faces]))


def _find_excluded_components(
    values: np.ndarray, above: np.ndarray, markers: np.ndarray
) -> tuple[np.ndarray, bool]:
    """Return the components of `above` with an outside marker, and whether one also has an inside marker.

    Such a component is split by a watershed of `values`.
    """
    component = select_components(above, np.argwhere(above & (markers == _OUTSIDE)))
    if not (markers[component] == _INSIDE).any():
        return component, False
    from skimage.segmentation import watershed

    return watershed(-values, markers * component, mask=component) == _OUTSIDE, True
