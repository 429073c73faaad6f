"""Real CTs of the chest and abdomen, randomly deformed and resampled to a canvas as background anatomy."""

from dataclasses import dataclass

import numba
import numpy as np
from scipy import ndimage

from lesionfield.imageops.morphology import compute_distance_map_mm
from lesionfield.model import Volume
from lesionfield.segmentation.auto.inputs import Floats
from lesionfield.training.scenes.canvas import Canvas, apply_ramp, blend
from lesionfield.training.scenes.lesion import Ellipsoid
from lesionfield.training.scenes.sampling import RandomSampler, Vector

_COARSE_MM = 2.0
_SITE_COUNT = 40_000
_DISTANCE_UNIT_MM = 0.1  # of the 16-bit distance maps


@dataclass(frozen=True)
class Host:
    """A CT with maps of its anatomy. Positions are millimetres from its first voxel, in array order.

    Attributes:
        is_enhanced: Whether contrast agent fills its vessels.
        voxels: The CT, as the first channel. A crop round a tumour also has the signed distances to the
            tumour's loose and tight masks.
        spacing_mm: Of `voxels`.
        maps: On voxels of 2 mm: the smoothed CT, `Anatomy.lung_depth_mm` and `Anatomy.inner`.
        noise_hu: The standard deviation in soft tissue.
        hilum_mm: The centre of the chest, at the level of the hila.
        lung_sites_mm: Random points in the lungs, each with its depth in a fourth column.
        soft_sites_mm: Random points in muscle, fat and organs, each with its depth under the skin.
        tumour_corners_mm: The bounding box of the tumour in a crop. It is None for a whole CT.
    """

    is_enhanced: bool
    voxels: np.ndarray
    spacing_mm: Vector
    maps: Floats
    noise_hu: float
    hilum_mm: Vector
    lung_sites_mm: np.ndarray
    soft_sites_mm: np.ndarray
    tumour_corners_mm: Vector | None

    def sample_organ_site_mm(self, rng: RandomSampler) -> Vector:
        """Return a deep site that is surrounded by soft tissue, as in the liver or the heart."""
        sites_mm = rng.generator.choice(self.soft_sites_mm[self.soft_sites_mm[:, 3] > 45, :3], 25)
        probes = (sites_mm[:, None] + rng.generator.normal(0, 25, (60, 3))) / _COARSE_MM
        indices = np.clip(probes, 0, np.array(self.maps.shape[:3]) - 1).astype(int)
        hu = self.maps[(*np.moveaxis(indices, -1, 0), 0)]
        return sites_mm[((hu > 25) & (hu < 200)).sum(axis=1).argmax()]


def build_host(
    ct: Volume,
    is_enhanced: bool,
    tumour_side: int = 0,
    *,
    is_chest: bool = True,
    tumour_masks: tuple[np.ndarray, np.ndarray] | None = None,
) -> Host:
    """Segment the body and the lungs of a CT with pixels of 1 mm.

    Args:
        ct: A whole CT, or a crop round a tumour.
        is_enhanced: Whether contrast agent fills its vessels.
        tumour_side: The side (1 left, -1 right) with an unmarked tumour, which gets no sites.
        is_chest: False for an abdomen.
        tumour_masks: For a crop, the loose and the tight mask of its tumour.
    """
    hu, spacing_mm = ct.array.astype(np.int16), np.array(ct.grid.spacing_mm)
    smooth = ndimage.uniform_filter(hu.astype(np.float32), (1, 3, 3))
    noise_hu = 1.5 * float(np.median(np.abs(hu - smooth)[np.abs(smooth - 40) < 40]))
    coarse, channels, corners_mm = _downsample(smooth, spacing_mm), [hu], None

    if tumour_masks:
        loose, tight = tumour_masks
        tight = ndimage.binary_fill_holes(ndimage.binary_closing(tight, np.ones((1, 3, 3)), 2) | tight)
        for mask in (loose, tight):
            signed_mm = compute_distance_map_mm(mask, spacing_mm) - compute_distance_map_mm(~mask, spacing_mm)
            channels.append(
                np.rint((signed_mm - 0.5 * np.sign(signed_mm)) / _DISTANCE_UNIT_MM).astype(np.int16)
            )
        corners_mm = np.percentile(np.argwhere(loose), (0, 100), axis=0) * spacing_mm
        body = np.ones(coarse.shape, bool)
        aerated = (coarse < -450) | (_downsample(loose.astype(np.float32), spacing_mm) > 0.5)
    else:
        outside = np.pad(coarse < -400, ((0, 0), (1, 1), (1, 1)), constant_values=True)
        labels = ndimage.label(outside, np.pad(np.ones((1, 3, 3)), ((1, 1), (0, 0), (0, 0))))[0]
        body = (labels != labels[:, :1, :1])[:, 1:-1, 1:-1]
        air = ndimage.binary_opening(body & (coarse < -500), iterations=2)
        labels = ndimage.label(air)[0]
        air &= (np.bincount(labels.ravel()) > 15_000)[labels]
        # The opening removes the airways.
        aerated = (
            (_compute_distance_mm(_compute_distance_mm(~air) > 7) < 12) & (coarse < -450)
            if air.any()
            else air
        )
    lungs, depth_mm = aerated, np.full(aerated.shape, -99.0)
    if aerated.any():  # the closing includes the vessels
        lungs = _compute_distance_mm(_compute_distance_mm(aerated) >= 6) > 6.1
        depth_mm = np.clip(_compute_distance_mm(~lungs) - _compute_distance_mm(lungs), -200, 200)
    depth_mm = ndimage.gaussian_filter(depth_mm, 0.7) + 0.5
    skin_depth_mm = _compute_distance_mm(~np.pad(body, ((0, 0), (1, 1), (1, 1))))[:, 1:-1, 1:-1]
    if tumour_masks:  # a crop shows one lung, so the mediastinum is taken as the tissue far from ribs
        inner = ndimage.gaussian_filter((coarse > 350).astype(np.float32), 5) < 0.01
    elif is_chest:
        inner = np.maximum.accumulate(lungs, 2) & np.maximum.accumulate(lungs[..., ::-1], 2)[..., ::-1]
    else:
        inner = skin_depth_mm > 25

    centre_mm = _COARSE_MM * np.argwhere(lungs if is_chest else body).mean(axis=0)
    centre_mm[2] = _COARSE_MM * np.argwhere(body)[:, 2].mean()
    healthy = tumour_side * (_COARSE_MM * np.arange(body.shape[2]) - centre_mm[2] + 15 * tumour_side) <= 0
    healthy &= not tumour_masks
    soft = body & (np.abs(coarse - 20) < 140) & (depth_mm < -3)
    return Host(
        is_enhanced,
        np.stack(channels, axis=-1),
        spacing_mm,
        np.stack([coarse, depth_mm, ndimage.gaussian_filter(inner.astype("f4"), 2)], axis=-1).astype("f4"),
        noise_hu,
        centre_mm + np.array([15, -5, 0]),
        _list_sites_mm(lungs & healthy, depth_mm),
        _list_sites_mm(soft & healthy, skin_depth_mm),
        corners_mm,
    )


def _downsample(values: Floats, spacing_mm: Vector) -> Floats:
    """Resample an image with pixels of 1 mm to `_COARSE_MM`."""
    slices, positions = values[:, ::2, ::2], np.arange(0, len(values) - 1, _COARSE_MM / spacing_mm[0])
    weights = (positions % 1).astype(np.float32)[:, None, None]
    return (1 - weights) * slices[positions.astype(int)] + weights * slices[positions.astype(int) + 1]


def _compute_distance_mm(mask: np.ndarray) -> np.ndarray:
    """Return each voxel's distance from `mask`, on voxels of `_COARSE_MM`."""
    return compute_distance_map_mm(mask, _COARSE_MM)


def _list_sites_mm(mask: np.ndarray, depth_mm: np.ndarray) -> np.ndarray:
    sites = np.column_stack([_COARSE_MM * np.argwhere(mask), depth_mm[mask]])
    return np.random.default_rng(0).permutation(sites)[:_SITE_COUNT]


def sample_site_mm(
    rng: RandomSampler, sites_mm: np.ndarray, depth_mm: float, near_mm: Vector | None = None
) -> Vector:
    """Return a random site at about `depth_mm`, optionally one of those nearest to `near_mm`."""
    candidates = sites_mm[rng.generator.integers(len(sites_mm), size=1500)]
    candidates = candidates[np.argsort(np.abs(candidates[:, 3] - depth_mm))[:100], :3]
    if near_mm is None:
        return candidates[rng.integer(0, 99)]
    return candidates[np.argsort(np.linalg.norm(candidates - near_mm, axis=1))[rng.integer(0, 2)]]


@dataclass(frozen=True)
class Anatomy:
    """A host resampled to a canvas.

    Attributes:
        hu: The CT.
        lung_depth_mm: The depth inside the lungs, negative outside.
        inner: 1 in the mediastinum or among the abdomen's organs, and 0 in the body's wall.
        noise_hu: The noise that is left in the canvas's voxels.
        outward: The direction away from the lungs' roots.
        backward: The direction in which fluid sinks.
        tumour: The signed distance to the surface of the host's own tumour, if it has one.
    """

    hu: Floats
    lung_depth_mm: Floats
    inner: Floats
    noise_hu: float
    outward: Vector
    backward: Vector
    tumour: Floats | None

    def sample_tissue(self, canvas: Canvas, mean_hu: float) -> Floats:
        """Return soft tissue with this CT's noise, so that smoothness does not reveal a synthetic lesion."""
        rng = canvas.rng
        noise = canvas.sample_noise(0.5 * max(canvas.voxel_mm, 1.2), 1.5) * (
            self.noise_hu * rng.uniform(0.6, 1.3)
        )
        return noise + canvas.sample_noise(rng.log_uniform(2, 10)) * rng.uniform(1, 9) + mean_hu

    def sample_uptake(self, canvas: Canvas) -> Floats:
        """Return a plausible FDG uptake: low in lung and fat, higher in blood, organs and marrow."""
        rng, hu = canvas.rng, self.hu
        lean = rng.uniform(0.2, 0.7) + self.inner * rng.uniform(0.5, 1.8)
        uptake = rng.uniform(0.25, 0.55) + apply_ramp((hu + 30) / 100) * lean
        uptake += apply_ramp((hu - 200) / 100) * rng.uniform(0, 1)
        uptake *= np.exp(canvas.sample_noise(rng.uniform(5, 20)) * rng.uniform(0.05, 0.3))
        if rng.bernoulli(0.25):  # heart muscle, bowel or kidney
            organ = apply_ramp((canvas.sample_noise(rng.uniform(9, 25)) - 1.2) * 4) * self.inner * (hu > 0)
            uptake += (
                organ * rng.log_uniform(1, 6) * (canvas.project_mm(-self.outward) > 0.4 * canvas.reach_mm)
            )
        blend(uptake, apply_ramp((-hu - 900) / 50) * (self.lung_depth_mm < -12), 0.03)
        return uptake


def resample_host(
    canvas: Canvas, host: Host, at_mm: Vector, body: Ellipsoid, push: float, zoom: float = 1.0
) -> Anatomy:
    """Return `host` with `at_mm` at the origin, randomly rotated, scaled, warped and enhanced.

    `push` is the share of the lesion's volume that has moved the tissue aside, and not replaced it.
    """
    rng = canvas.rng
    turn = np.linalg.qr(np.eye(3) + np.triu(rng.generator.normal(0, 0.2, (3, 3)), 1).T)[0]
    matrix = (
        turn
        / zoom
        * np.sign(turn.diagonal())
        * rng.log_uniform(0.85, 1.2)
        * np.exp(rng.generator.normal(0, 0.08, 3))
    )
    offsets = canvas.get_offsets_mm(np.zeros(3))
    radii = (
        canvas.make_ellipsoid(np.zeros(3), body.radii_mm, body.rotation)
        / float(np.sort(body.radii_mm)[:2].mean())
        + 1
    )
    squeeze = np.cbrt(np.maximum(1 - push / (radii * radii * radii + 1e-3), 0.02))
    correlations_mm, bend = (rng.uniform(22, 45), rng.uniform(7, 14)), rng.uniform(0.04, 0.15)
    positions_mm = np.stack(
        [
            sum(offset * float(weight) for offset, weight in zip(offsets, row, strict=True)) * squeeze
            + sum(
                canvas.sample_noise(correlation_mm) * (correlation_mm * bend / zoom)
                for correlation_mm in correlations_mm
            )
            for row in matrix
        ]
    )
    centre = tuple(
        np.clip(np.rint(-canvas.origin_mm / canvas.voxel_mm), 0, np.array(canvas.shape) - 1).astype(int)
    )
    if canvas.reach_mm < 60 and not push > 0.4:  # a small lesion must stay at its site
        positions_mm -= (
            positions_mm[(slice(None), *centre)]
            - matrix @ (canvas.origin_mm + canvas.voxel_mm * np.array(centre))
        )[:, None, None, None].astype("f4")
    positions_mm += at_mm.astype(np.float32)[:, None, None, None]
    is_crop, tumour = host.tumour_corners_mm is not None, None
    if is_crop:  # mirror it at its faces
        size_mm = ((np.array(host.voxels.shape[:3]) - 1) * host.spacing_mm).astype("f4")[:, None, None, None]
        periods = positions_mm / (2 * size_mm)
        positions_mm = 2 * size_mm * np.abs(periods - np.rint(periods))
    hu, depth_mm, inner = _interpolate(host.maps, positions_mm, np.full(3, _COARSE_MM))
    noise_hu = 0.33 * host.noise_hu
    if is_crop or canvas.voxel_mm < 1.8:
        fine_hu, *distances = _interpolate(host.voxels, positions_mm, host.spacing_mm)
        if canvas.voxel_mm < 1.8 * zoom:
            hu, noise_hu = fine_hu, 0.65 * host.noise_hu
        if is_crop:  # many loose masks include aerated lung, and the tight ones omit ground glass
            loose_mm, tight_mm = (distance * _DISTANCE_UNIT_MM for distance in distances)
            tumour = loose_mm + rng.uniform(0.55, 0.95) * (np.minimum(tight_mm, loose_mm + 5) - loose_mm)
            tumour, depth_mm = zoom * tumour, zoom * depth_mm
    if host.is_enhanced:  # as with less contrast agent, or none
        hu -= (
            np.maximum(hu - 45, 0)
            * np.where(is_crop & (hu < 130), 1, inner)
            * rng.choice(0, 0.5, 0.75, 0.9, 0.97, 1.02)
        )
    elif rng.bernoulli(0.35):  # as with some
        hu += apply_ramp((hu - 15) / 40) * inner * (hu < 150) * rng.uniform(10, 70)
    if rng.bernoulli(0.4):  # a lean patient, with few planes of fat between the organs
        lean = apply_ramp(canvas.sample_noise(15) * 0.3 + rng.uniform(-0.1, 0.5)) * apply_ramp(
            -0.5 * depth_mm - 1.5
        )
        hu += np.maximum(25 - hu, 0) * apply_ramp((hu + 170) / 60) * lean
    hu += (
        apply_ramp((-hu - 500) / 600) * apply_ramp(depth_mm / 4) * rng.uniform(-30, 170)
    )  # a shallower breath
    inverse = np.linalg.inv(matrix)
    outward = inverse @ (at_mm - host.hilum_mm) + 1e-3
    return Anatomy(
        hu, depth_mm, inner, noise_hu, outward / np.linalg.norm(outward), inverse[:, 1] / zoom, tumour
    )


@numba.njit(cache=True, fastmath=True)
def _interpolate(values: np.ndarray, positions_mm: Floats, spacing_mm: Vector) -> Floats:
    """Linear interpolation of (z, y, x, channel) values, five times as fast as SciPy's `map_coordinates`."""
    flat = positions_mm.reshape(3, -1)
    depth, height, width, channels = values.shape
    output = np.empty((channels, flat.shape[1]), np.float32)
    steps = (1 / spacing_mm).astype(np.float32)
    for n in range(flat.shape[1]):
        z = min(max(flat[0, n] * steps[0], 0), depth - 1.001)
        y = min(max(flat[1, n] * steps[1], 0), height - 1.001)
        x = min(max(flat[2, n] * steps[2], 0), width - 1.001)
        k, j, i = int(z), int(y), int(x)
        z, y, x = z - k, y - j, x - i
        for c in range(channels):
            total = 0.0
            for a, across in ((0, 1 - z), (1, z)):
                for b, down in ((0, 1 - y), (1, y)):
                    total += (
                        across
                        * down
                        * ((1 - x) * values[k + a, j + b, i, c] + x * values[k + a, j + b, i + 1, c])
                    )
            output[c, n] = total
    return output.reshape((channels, *positions_mm.shape[1:]))
