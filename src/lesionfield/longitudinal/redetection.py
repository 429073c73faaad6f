"""Redetection of a lesion in a later scan, before any segmentation method runs.

A method segments something at any click. So a click is placed only on a maximum that is at the lesion's
site, exceeds its background by more than the noise, and was not a neighbouring structure before.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import ndimage

from lesionfield.imageops.components import label_components
from lesionfield.imageops.morphology import compute_distance_map_mm
from lesionfield.model import Grid, Lesion, Modality, Point, Scan, Volume
from lesionfield.model.grid import to_point

_SEARCH_MARGIN_MM = 8.0  # maximum distance of a lesion's peak from its earlier outline
_RIM_MM = 2.5  # beyond this distance, a previously bright voxel is a neighbouring structure
_SHELL_MM = (4.0, 12.0)  # distance range of the background shell
_SHELL_PERCENTILE = 70  # tolerates bright neighbours on 30% of the shell
_MIN_CONTRAST = 0.15
_MIN_CNR = 6.0
_MIN_CNR_INSIDE_OUTLINE = 3.2  # DWI only: treated lesions are faint and vessels are dark
_CLEAR_CONTRAST = 0.45
_BRIGHT_BLOOD_B = 50.0  # below this b-value, vessels resemble lesions
_MIN_MASS_DENSITY_FRACTION = 0.6  # a mass on CT keeps its density as it shrinks
_MAX_MASS_DENSITY_RATIO = 1.12  # a denser structure is bone
_MIN_RESIDUAL_CONTRAST_FRACTION = 0.1  # a vessel can reach this fraction of the lesion's earlier contrast


@dataclass(frozen=True, eq=False)
class Detection:
    """A lesion as detected in one image of a later scan.

    Attributes:
        modality: The modality of the image.
        b: The b-value of the image.
        click: An interior point.
        region: The voxels above half maximum over the background.
        territory: The voxels that its outline may plausibly cover.
        contrast: Its height over the background, as a fraction of the background.
        growth: The approximate ratio of its diameter to the earlier one.
    """

    modality: Modality
    b: float | None
    click: Point
    region: Volume
    territory: Volume
    contrast: float
    growth: float


def compute_equivalent_radius_mm(lesion: Lesion) -> float:
    """Return the radius of a sphere with the volume of `lesion`."""
    return float(np.cbrt(3000 * (lesion.measurements.volume_ml or 0) / (4 * np.pi)))


def redetect_lesion(lesion: Lesion, scan: Scan, transform: np.ndarray) -> list[Detection]:
    """Detect `lesion` in the images of the later `scan`, the best image for segmentation first.

    `transform` maps the lesion's surroundings to `scan`.
    """
    earlier = lesion.scan
    shared = [modality for modality in scan.modalities if modality in earlier.modalities]
    if shared[0] is not Modality.DWI:
        for rank, modality in enumerate(shared):
            before, after = (select_modality(source, modality).bright_image() for source in (earlier, scan))
            if not before.grid.contains(lesion.centre_mm):
                continue
            site = _SitePatch(lesion, lesion.mask, before, after, transform, modality)
            # Without uptake a vessel resembles a residual mass, but extends beyond the earlier outline.
            if (detection := site.detect_lesion(None)) and (
                rank == 0 or site.inside[detection.region.array].mean() > 0.5
            ):
                return [detection]
        return []

    prompt_b = earlier.b_image(lesion.request.prompt.b).b
    nearest_image = min(reversed(scan.dwi), key=lambda image: abs(image.b - prompt_b))
    has_dark_blood_image = any(_BRIGHT_BLOOD_B <= image.b <= 300 for image in scan.dwi)
    detections: list[Detection] = []
    for image in dict.fromkeys(
        [nearest_image, *map(scan.b_image, sorted({b_image.b for b_image in scan.dwi}, reverse=True))]
    ):
        is_bright_blood = image.b < _BRIGHT_BLOOD_B and image is not nearest_image
        if is_bright_blood and has_dark_blood_image:
            continue
        earlier_image = min(reversed(earlier.dwi), key=lambda candidate: abs(candidate.b - image.b))
        mask = lesion.masks_by_b.get(earlier_image.name, lesion.mask)
        site = _SitePatch(lesion, mask, earlier_image.volume, image.volume, transform, Modality.DWI)
        if (detection := site.detect_lesion(image.b)) and not (
            is_bright_blood and _is_dark_at_next_b(detection, scan)
        ):
            if detection.contrast >= min(_CLEAR_CONTRAST, 0.8 * site.old_contrast):
                return [detection, *detections]
            detections.append(detection)
    return sorted(detections, key=lambda detection: -detection.contrast)


def select_modality(scan: Scan, modality: Modality) -> Scan:
    """Return a view of `scan` whose primary image is that of `modality`."""
    images: dict[str, Any] = {modality.key: scan.image(modality)}
    return scan if modality is scan.modality else Scan(**images)


def _is_dark_at_next_b(detection: Detection, scan: Scan) -> bool:
    """Return whether `detection` is darker than its surroundings at the next b-value, as fluids are."""
    next_image = next((image for image in scan.dwi if image.b >= _BRIGHT_BLOOD_B), scan.dwi[-1])
    values, region = next_image.volume.sample(detection.region.grid), detection.region.array
    return bool(values[region].mean() < 0.9 * np.median(values[detection.territory.array]))


class _SitePatch:
    """The earlier and later image, smoothed and resampled on one grid around the lesion's earlier outline."""

    def __init__(
        self,
        lesion: Lesion,
        mask: Volume,
        before: Volume,
        after: Volume,
        transform: np.ndarray,
        modality: Modality,
    ) -> None:
        self.modality, self.radius_mm = modality, compute_equivalent_radius_mm(lesion)
        corners = mask.trimmed().grid.corners(outer=True)
        extent_mm = 1.6 * np.ptp(corners, axis=0)[::-1] + 50
        self.step_mm = max(1.5, float(np.cbrt(extent_mm.prod())) / 48)
        grid = Grid.centred(corners.mean(axis=0), extent_mm // self.step_mm, [self.step_mm] * 3)
        self.grid = grid.moved(transform)
        self.sigma = float(np.clip(self.radius_mm / 5, 1.5, 4)) / self.step_mm
        self.before, self.after = (
            ndimage.gaussian_filter(np.maximum(values - modality.padding, 0), self.sigma, mode="nearest")
            for values in (before.sample(grid), after.sample(self.grid))
        )
        coverage = mask.sample(grid, fill=0.0)
        self.inside = coverage >= min(0.5, coverage.max())
        self.outline_distance_mm = compute_distance_map_mm(self.inside, self.step_mm)
        if modality.is_functional:
            self.before *= self._estimate_gain()
        shell = (self.outline_distance_mm >= _SHELL_MM[0]) & (
            self.outline_distance_mm <= max(_SHELL_MM[1], 2 * self.step_mm)
        )
        self.old_background = max(float(np.percentile(self.before[shell], _SHELL_PERCENTILE)), 1e-9)
        self.old_peak = float(np.percentile(self.before[self.inside], 95))
        self.old_contrast = self.old_peak / self.old_background - 1

    def _estimate_gain(self) -> float:
        """Estimate the intensity ratio of the later to the earlier image in the same tissue."""
        far = self.outline_distance_mm > _SHELL_MM[1]
        tissue = far & (self.before >= np.median(self.before[far])) & (self.before > 0)
        return float(np.median(self.after[tissue] / self.before[tissue])) if tissue.any() else 1.0

    def detect_lesion(self, b: float | None) -> Detection | None:
        """Return the brightest candidate at the site that passes every test, in the image of `b`, or None."""
        maxima = (self.after == ndimage.maximum_filter(self.after, 3)) & (
            self.outline_distance_mm <= _SEARCH_MARGIN_MM
        )
        candidates = sorted(
            map(tuple, np.argwhere(maxima)),
            key=lambda index: (self.outline_distance_mm[index] > 0, -self.after[index]),
        )[:6]
        # Beside a hotter structure a lesion has no local maximum, but its core keeps its intensity.
        core = self.inside & (self.before >= np.median(self.before[self.inside]))
        centre = _find_deepest_voxel(core)
        if self.after[centre] - self.old_background > 0.6 * (self.before[centre] - self.old_background) > 0:
            candidates.append(centre)
        for index in candidates:
            height, background = (
                float(self.after[index]),
                max(self.old_background, self._estimate_background(index)),
            )
            half_maximum = (height + background) / 2
            is_old_neighbour = self.outline_distance_mm[index] > _RIM_MM and self.before[index] > half_maximum
            if self._is_conspicuous(height, background, index) and not is_old_neighbour:
                return self._build_detection(index, half_maximum, height / background - 1, b)
        return None

    def _estimate_background(self, index: tuple[int, ...]) -> float:
        """Return the minimum, over spherical shells around `index`, of each shell's upper percentile."""
        rings = (self.grid.distances_mm(self.grid.to_patient(index)) / max(3.0, self.step_mm)).astype(int)
        count = int((2.2 * self.radius_mm + _SHELL_MM[1]) / max(3.0, self.step_mm))
        spheres = (self.after[rings == ring] for ring in range(1, min(count, rings.max()) + 1))
        return min(float(np.percentile(sphere, _SHELL_PERCENTILE)) for sphere in spheres if sphere.size)

    def _is_conspicuous(self, height: float, background: float, index: tuple[int, ...]) -> bool:
        if height < (1 + _MIN_CONTRAST) * background:
            return False
        if not self.modality.is_functional:
            min_height = background + _MIN_MASS_DENSITY_FRACTION * (self.old_peak - self.old_background)
            return min_height <= height <= _MAX_MASS_DENSITY_RATIO * self.old_peak
        if self.modality is Modality.PET and height / background - 1 < min(
            1.0, _MIN_RESIDUAL_CONTRAST_FRACTION * self.old_contrast
        ):
            return False
        detail = self.after - ndimage.gaussian_filter(self.after, 2 * self.sigma + 1, mode="nearest")
        background_mask = (self.outline_distance_mm > _SHELL_MM[0]) & (
            np.abs(self.after - background) < 0.5 * background
        )
        noise = (
            1.48 * np.median(np.abs(detail[background_mask] - np.median(detail[background_mask])))
            if background_mask.any()
            else 0
        )
        is_inside_dwi_outline = self.modality is Modality.DWI and self.inside[index]
        return bool(
            height - background > (_MIN_CNR_INSIDE_OUTLINE if is_inside_dwi_outline else _MIN_CNR) * noise
        )

    def _build_detection(
        self, index: tuple[int, ...], half_maximum: float, contrast: float, b: float | None
    ) -> Detection:
        old_half_maximum = (self.old_peak + self.old_background) / 2
        neighbours = (self.before > min(half_maximum, old_half_maximum)) & (
            self.outline_distance_mm > _SEARCH_MARGIN_MM
        )
        components, _ = label_components((self.after >= half_maximum) & ~neighbours)
        region = components == components[index]
        old_voxel_count = (
            int(((self.before >= old_half_maximum) & (self.outline_distance_mm <= _SHELL_MM[0])).sum()) or 1
        )
        click_candidates = region & (
            self.outline_distance_mm <= max(self.outline_distance_mm[index], self.step_mm)
        )
        territory = compute_distance_map_mm(region | self.inside, self.step_mm) <= _SEARCH_MARGIN_MM
        return Detection(
            self.modality,
            b,
            to_point(self.grid.to_patient(_find_deepest_voxel(region, click_candidates)).round(2)),
            Volume(self.grid, region),
            Volume(self.grid, territory),
            contrast,
            float(np.cbrt(np.count_nonzero(region) / old_voxel_count)),
        )


def _find_deepest_voxel(region: np.ndarray, candidates: np.ndarray | None = None) -> tuple[int, ...]:
    """Return the index of the voxel furthest inside `region`, optionally among `candidates`."""
    depth = compute_distance_map_mm(~region, 1.0).clip(max=region.size) * (
        region if candidates is None else candidates
    )
    return tuple(map(int, np.unravel_index(depth.argmax(), region.shape)))
