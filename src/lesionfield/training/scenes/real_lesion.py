"""Scenes from real lesions with masks, augmented by rotation, scaling, warping and contrast changes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lesionfield.imageops.antialiasing import sample_antialiased
from lesionfield.model import Grid, Scan, Volume
from lesionfield.segmentation.auto.cube import get_bounding_corners
from lesionfield.segmentation.auto.inputs import Floats, Images
from lesionfield.training.scenes.sampling import (
    RandomSampler,
    Vector,
    sample_smooth_noise,
    sample_white_noise,
)
from lesionfield.training.scenes.scene import AXES, NO_FOLD, Scene, View, crop_randomly

_SURROUNDINGS_MM = 110.0
_MOST_KEPT_VOXELS = 160  # along each axis
_DETAIL = 1.4  # of a scene's voxels over its cube's


@dataclass(frozen=True)
class RealLesion:
    """A crop round a real lesion, in memory, with the lesion at the origin of a scene's axes.

    Attributes:
        views: The ways to show it.
        truth: Its mask.
        points: Some positions inside it.
        bounds_mm: Two opposite corners of the scan's field of view.
        fold: The cross-validation fold of its patient.
    """

    views: list[Images]
    truth: Volume
    points: Vector
    bounds_mm: Vector
    fold: int = NO_FOLD

    @classmethod
    def extract(cls, scan: Scan, mask: Volume) -> RealLesion:
        """Crop a lesion from its scan. `mask` may be on any grid, and must not be empty."""
        views, mask = Images.list_views(scan), mask.trimmed(2)
        axes, corners = views[0].axes, get_bounding_corners(mask.array > 0, mask.grid)
        centre, size_mm = corners.mean(axis=0), float(np.linalg.norm(corners[1] - corners[0]))

        def recentre(grid: Grid, values: np.ndarray) -> Volume:
            return Volume(Grid.of(grid.shape, grid.spacing_mm, axes @ (grid.origin - centre), AXES), values)

        def extract_image(images: Images, name: str) -> Volume:
            scan_grid = images.by_name[name].grid
            margin_mm = min(_SURROUNDINGS_MM, 30 + 2 * size_mm)
            grid = _align_grid(scan_grid.crop(scan_grid.window_round(corners, margin_mm)), axes)
            grid = grid.respaced(
                np.multiply(grid.spacing_mm, np.maximum(np.divide(grid.shape, _MOST_KEPT_VOXELS), 1))
            )
            return recentre(grid, images.sample(name, grid))

        grid = _align_grid(mask.grid, axes)
        truth = recentre(grid, sample_antialiased(mask, grid, extend=False))
        inside = np.argwhere(truth.array >= 0.5 * truth.array.max())
        return cls(
            [Images(**{name: extract_image(view, name) for name in view.by_name}) for view in views],
            truth,
            truth.grid.to_patient(np.random.default_rng(0).permutation(inside)[:2000]),
            (views[0].field_of_view - centre) @ axes.T,
        )


def _align_grid(grid: Grid, axes: Vector) -> Grid:
    """Return a grid along `axes` that covers `grid` with voxels of the same size."""
    spacing_mm = np.take(grid.spacing_mm, grid.axes_along(axes))
    return Grid.centred(
        grid.centre, np.rint(np.ptp(grid.corners() @ axes.T, axis=0) / spacing_mm) + 1, spacing_mm, axes
    )


@dataclass(frozen=True)
class _Warp:
    """The map from a scene's positions to the real lesion's. It preserves slices, and so their thickness."""

    matrix: Vector
    centre: Vector
    waves: Vector  # wave vectors within a slice, phases and amplitudes

    def resample(self, volume: Volume, view: View, shift_mm: Vector, extend: bool = True) -> Volume:
        """Return a warped image over the view's extent, at the resolution that its cube needs.

        Beyond its field of view it is mirrored if `extend` is set, and otherwise zero.
        """
        stretch, source = self.matrix[0, 0], volume.grid
        spacing_mm = np.maximum(
            np.divide(view.cube.spacing_mm, _DETAIL), np.divide(source.spacing_mm, [stretch, 1, 1])
        )
        target = Grid.centred(view.cube.centre, np.ceil(view.extent_mm / spacing_mm), spacing_mm, AXES)
        first_slice = target.crop((slice(1), slice(None), slice(None)))
        positions_mm = (
            first_slice.to_patient(np.moveaxis(np.indices(first_slice.shape), 0, -1)[0]) @ self.matrix.T
            + self.centre
            + shift_mm
        )
        positions_mm[..., 1:] += (
            np.sin(positions_mm[..., 1:] @ self.waves[:2] + self.waves[2]) @ self.waves[3:].T
        )

        ends = np.array([positions_mm.min(axis=(0, 1)), positions_mm.max(axis=(0, 1))])
        ends[1, 0] += stretch * view.extent_mm[0]
        region = source.crop(source.window_round(ends))
        region = region.respaced(np.maximum(spacing_mm * [stretch, 0.8, 0.8], region.spacing_mm))
        values = sample_antialiased(volume, region, floor=-np.inf, extend=extend)
        overhang_mm = (ends[:, 0] - region.corners()[[0, -1], 0]) * (-1, 1) * extend
        before, after = np.maximum(overhang_mm // region.spacing_mm[0], 0).astype(int)
        values = np.pad(values, ((before, after), (0, 0), (0, 0)), "reflect")
        first_mm = (region.origin[0] - before * region.spacing_mm[0] - self.centre[0] - shift_mm[0]) / stretch
        grid = Grid.of(
            (len(values), *target.shape[1:]),
            (region.spacing_mm[0] / stretch, *spacing_mm[1:]),
            (first_mm, *target.origin[1:]),
            AXES,
        )
        return Volume(grid, _interpolate_slices(values, region.to_index(positions_mm)[..., 1:], extend))


def _interpolate_slices(slices: Floats, indices: np.ndarray, extend: bool) -> Floats:
    """Interpolate all slices bilinearly at `indices`. SciPy would recompute the weights per slice."""
    padded = np.pad(np.moveaxis(slices, 0, -1), ((1, 1), (1, 1), (0, 0)), "edge" if extend else "constant")
    if extend:
        period = 2 * np.maximum(np.array(slices.shape[1:]) - 1, 1)
        indices = np.abs(indices - period * np.rint(indices / period))
    clamped = np.clip(indices + 1, 0, np.array(padded.shape[:2]) - 1.001)
    rows, columns = np.moveaxis(clamped.astype(int), -1, 0)
    down, along = np.moveaxis((clamped % 1).astype(np.float32), -1, 0)[..., None]
    above, below = (
        padded[row, columns] * (1 - along) + padded[row, columns + 1] * along for row in (rows, rows + 1)
    )
    return np.ascontiguousarray(np.moveaxis(above * (1 - down) + below * down, -1, 0))


def sample_real_scene(
    rng: RandomSampler,
    lesions: Sequence[RealLesion],
    ct_only_probability: float = 0.1,
    pet_only_probability: float = 0.1,
) -> Scene:
    """Return an augmented scene of one of `lesions`. The probabilities apply to lesions on PET/CT."""
    lesion = rng.element(lesions)
    sources = rng.element(lesion.views).by_name
    if {"pet", "ct"} <= sources.keys() and (
        variate := rng.uniform(0, 1)
    ) < ct_only_probability + pet_only_probability:
        del sources["pet" if variate < ct_only_probability else "ct"]

    # The mirror image of a lesion at the scan's edge would extend the lesion but not its mask.
    is_at_edge = (np.abs(lesion.points[:, None] - lesion.bounds_mm) < lesion.truth.grid.spacing_mm).any()
    keeps_bounds = is_at_edge or rng.bernoulli(0.4)
    angle = rng.uniform(-0.3, 0.3) if keeps_bounds or rng.bernoulli(0.3) else rng.uniform(0, 2 * np.pi)
    turn = np.array([[1, 0, 0], [0, np.cos(angle), -np.sin(angle)], [0, np.sin(angle), np.cos(angle)]])
    matrix = turn * rng.log_uniform(0.72, 1.4) * np.exp(rng.generator.normal(0, 0.11, 3))
    points = lesion.points @ np.linalg.inv(matrix).T
    half_mm = 0.54 * (np.ptp(points, axis=0) + lesion.truth.grid.spacing_mm)
    radius_mm = float(half_mm[1:].mean())
    waves = rng.generator.normal(0, [[1.2 / radius_mm]] * 2 + [[9]] + [[0.035 * radius_mm]] * 2, (5, 4))
    warp = _Warp(matrix, matrix @ (points.min(axis=0) + points.max(axis=0)) / 2, waves)

    view = View.sample(rng, half_mm, Images(**sources).modality)
    truth, augmented = warp.resample(lesion.truth, view, np.zeros(3), extend=False), {}
    for name, image in sources.items():
        shift_mm = rng.generator.normal(0, 1.0, 3) * (name in ("pet", "low_b") and len(sources) > 1)
        warped = warp.resample(image, view, shift_mm)
        if name == "ct":
            values = _augment_ct(rng, warped, radius_mm)
        elif name == "pet":
            values = _augment_pet(rng, warped, radius_mm)
        else:
            values = _augment_mr(rng, warped, truth, radius_mm)
        augmented[name] = Volume(warped.grid, values)
    scene = Scene(Images(**augmented), truth, view, fold=lesion.fold)
    if keeps_bounds:
        return scene.crop(*(lesion.bounds_mm - warp.centre) / np.linalg.norm(matrix, axis=0))
    return crop_randomly(rng, scene)


def _augment_mr(rng: RandomSampler, image: Volume, truth: Volume, radius_mm: float) -> Floats:
    """Return a DWI or an ADC map with another gamma, lesion contrast, bias field and noise level."""
    shape, spacing_mm = image.grid.shape, np.array(image.grid.spacing_mm)
    level = float(np.median(image.array[image.array >= 0.5 * image.array.mean()])) or 1.0
    values = np.maximum(image.array / level, 0) ** rng.log_uniform(0.75, 1.3)
    exponent = sample_antialiased(truth, image.grid, extend=False) * rng.uniform(-0.1, 0.1)
    for correlation_mm, strength in ((rng.uniform(0.4, 1.5) * radius_mm, 0.1), (rng.uniform(1.5, 4), 0.07)):
        exponent += sample_smooth_noise(rng, shape, correlation_mm / spacing_mm) * rng.uniform(0, strength)
    noise = sample_white_noise(rng, shape) * rng.uniform(0, 0.08) * (values > 0.05)
    return np.abs(values * np.exp(exponent) + noise) * (level * rng.log_uniform(0.85, 1.18))


def _augment_ct(rng: RandomSampler, ct: Volume, radius_mm: float) -> Floats:
    """Return a CT with more noise and another soft-tissue contrast."""
    soft = np.clip(ct.array - 35, -35, 45) * (rng.log_uniform(0.75, 1.5) - 1)
    drift = sample_smooth_noise(rng, ct.grid.shape, radius_mm / np.array(ct.grid.spacing_mm)) * rng.uniform(
        0, 3
    )
    return (
        ct.array
        + soft
        + drift
        + sample_white_noise(rng, ct.grid.shape) * rng.uniform(0, 8)
        + rng.uniform(-8, 8)
    )


def _augment_pet(rng: RandomSampler, image: Volume, radius_mm: float) -> Floats:
    """Return a PET with another gamma and a random bias field."""
    patches = sample_smooth_noise(
        rng, image.grid.shape, rng.uniform(0.3, 1) * radius_mm / np.array(image.grid.spacing_mm)
    )
    return np.maximum(image.array, 0) ** rng.log_uniform(0.7, 1.35) * np.exp(patches * rng.uniform(0, 0.2))
