"""Rigid registration of two images: globally, then in the region around a lesion."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from lesionfield.model import Grid, Volume
from lesionfield.registration.correlation import Match, refine_transform, transform_points
from lesionfield.registration.level import SIGNAL, Bands, PyramidLevel

_START_COUNT = 3
_START_SEPARATION_VOXELS = 2
_COARSE_VOXELS = 60_000
_MAX_LOCAL_SHIFT_MM = 30.0  # of a region relative to the global match, by respiration or posture
_COARSE_STIFFNESS, _FINE_STIFFNESS, _LOCAL_STIFFNESS = (1e-4, 1e-4), (1e-5, 1e-5), (1e-4, 2e-3)
_RESPIRATORY_OFFSETS_MM = (0.0, -12.0, 12.0)  # superior-inferior start offsets
_AMBIGUOUS_FIT_RATIO = 0.97  # relative to the best fit
_PENALTY_PER_MM = 0.003  # fit gain required per mm and degree of deviation from the global match


@dataclass(frozen=True, eq=False)
class RegistrationImage:
    """A volume to register. It caches its downsampled copy, so a baseline is downsampled only once."""

    volume: Volume
    bands: Bands = SIGNAL

    @property
    def side_mm(self) -> float:
        """The side of a cube with the volume of the field of view."""
        return float(np.cbrt(1000 * self.volume.grid.voxel_ml * self.volume.grid.size))

    @property
    def spacing_mm(self) -> float:
        """The resolution of global registration."""
        return float(np.clip(self.side_mm / 70, 2.5, 10))

    @cached_property
    def overview(self) -> PyramidLevel:
        """The full image at `spacing_mm`."""
        return PyramidLevel.from_volume(self.volume, self.spacing_mm, self.bands)

    def extract_region(self, points: np.ndarray, margin_mm: float, spacing_mm: float) -> PyramidLevel:
        """Downsample the bounding box of `points`, padded by `margin_mm`, to `spacing_mm`."""
        return PyramidLevel.from_volume(
            self.volume, spacing_mm, self.bands, self.volume.grid.window_round(points, margin_mm)
        )


def match_globally(fixed: RegistrationImage, moving: RegistrationImage, *, cells: int = 700) -> Match:
    """Register `moving` to `fixed` from any initial offset and with partial overlap, using `cells` cells."""
    smaller, larger = sorted((fixed, moving), key=lambda image: image.side_mm)
    spacing_mm = max(larger.side_mm / np.cbrt(_COARSE_VOXELS), 5.0)
    fixed_level, moving_level = (image.overview.downsample(0.7 * spacing_mm) for image in (fixed, moving))
    points = sample_body_points(smaller.overview, cells)

    def select_centres(transform: np.ndarray, count: int) -> np.ndarray:
        return _map_to_fixed(points[:count], smaller is fixed, transform)

    matches = []
    centre_offset = moving_level.grid.centre - fixed_level.grid.centre
    for shift in [
        *_find_candidate_shifts(fixed_level, moving_level, spacing_mm, _START_COUNT),
        centre_offset,
    ]:
        start = build_translation(shift)
        matches.append(
            refine_transform(
                fixed_level, moving_level, select_centres(start, 200), start, stiffness=_COARSE_STIFFNESS
            )
        )
    best_transform = max(matches, key=lambda match: match.fit * min(match.overlap / 0.8, 1)).transform

    levels = _build_overlap_levels(fixed, moving, best_transform, 2 * spacing_mm)
    best_transform = refine_transform(
        *levels, select_centres(best_transform, cells // 3), best_transform, stiffness=_FINE_STIFFNESS
    ).transform
    return refine_transform(
        *levels, select_centres(best_transform, cells), best_transform, stiffness=_FINE_STIFFNESS
    )


def _build_overlap_levels(
    fixed: RegistrationImage, moving: RegistrationImage, transform: np.ndarray, margin_mm: float
) -> tuple[PyramidLevel, PyramidLevel]:
    """Return `fixed` and `moving` over their overlap under `transform`, at the smaller one's resolution."""
    smaller, larger = sorted((fixed, moving), key=lambda image: image.side_mm)
    levels = {image: image.overview for image in (fixed, moving)}
    if larger.spacing_mm > 1.3 * smaller.spacing_mm:
        smaller_to_larger = transform if smaller is fixed else np.linalg.inv(transform)
        corners = transform_points(smaller_to_larger, smaller.volume.grid.corners())
        levels[larger] = larger.extract_region(corners, margin_mm, smaller.spacing_mm)
    return levels[fixed], levels[moving]


def _find_candidate_shifts(
    fixed: PyramidLevel, moving: PyramidLevel, spacing_mm: float, count: int
) -> list[np.ndarray]:
    """Return the `count` shifts from `fixed` to `moving` with the highest correlation, best first.

    All shifts on a lattice of `spacing_mm` are scored at once by Padfield's masked cross-correlation.
    """
    (first, first_values, first_valid), (second, second_values, second_valid) = (
        _resample_isotropic(level, spacing_mm) for level in (fixed, moving)
    )
    shape = [int(n + -n % 8) for n in np.add(first.shape, second.shape) - 1]
    first_spectra, second_spectra = (
        [np.fft.rfftn(is_valid * values**power, shape, (0, 1, 2)) for power in range(3)]
        for values, is_valid in ((first_values, first_valid), (second_values, second_valid))
    )

    def correlate(first_power: int, second_power: int) -> np.ndarray:
        return np.fft.irfftn(
            first_spectra[first_power].conj() * second_spectra[second_power], shape, (0, 1, 2)
        )

    overlap_size, sum_first, sum_second = np.maximum(correlate(0, 0), 1), correlate(1, 0), correlate(0, 1)
    floor = 1e-4 * overlap_size
    variance_first = np.maximum(correlate(2, 0) - sum_first**2 / overlap_size, floor)
    variance_second = np.maximum(correlate(0, 2) - sum_second**2 / overlap_size, floor)
    correlation = (correlate(1, 1) - sum_first * sum_second / overlap_size) / np.sqrt(
        variance_first * variance_second
    )
    # Down-weight small overlaps, which can correlate well by chance.
    score = correlation * np.minimum(correlate(1, 1) / correlate(1, 1).max() / 0.6, 1).clip(0) ** 0.5

    shifts = []
    for _ in range(count):
        peak = np.array(np.unravel_index(score.argmax(), shape))
        shifts.append(second.to_patient(np.where(peak < second.shape, peak, peak - shape)) - first.origin)
        neighbourhood = [
            np.arange(p - _START_SEPARATION_VOXELS, p + _START_SEPARATION_VOXELS + 1) % n
            for p, n in zip(peak, shape, strict=True)
        ]
        score[np.ix_(*neighbourhood)] = -1
    return shifts


def _resample_isotropic(level: PyramidLevel, spacing_mm: float) -> tuple[Grid, np.ndarray, np.ndarray]:
    """Resample `level` to an isotropic axial grid of `spacing_mm`. Return grid, values and validity mask."""
    corners = level.grid.corners()
    grid = Grid.centred(level.grid.centre, np.ptp(corners, axis=0)[::-1] // spacing_mm + 1, [spacing_mm] * 3)
    values = Volume(level.grid, level.normalised).sample(grid, fill=-1)
    return grid, values, (values >= 0).astype(np.float32)


def match_locally(
    fixed: RegistrationImage,
    moving: RegistrationImage,
    global_match: Match,
    centre: ArrayLike,
    *,
    skip_mm: float = 0.0,
    reach_mm: float = 35.0,
    cells: int = 600,
) -> Match:
    """Refine a match around a point of the fixed image. It is unchanged if the region is uninformative.

    Args:
        fixed: The fixed image.
        moving: The moving image.
        global_match: The result of `match_globally`.
        centre: The centre of the region.
        skip_mm: The radius of an excluded central sphere, so that a changed lesion does not bias the match.
        reach_mm: The thickness of the region beyond `skip_mm`.
        cells: The number of cells to compare.
    """
    centre = np.asarray(centre, float)
    radius_mm, expected = reach_mm + skip_mm, transform_points(global_match.transform, centre)
    spacing_mm = 2.8 + skip_mm / 25
    fixed_level = fixed.extract_region(centre, radius_mm + 8, spacing_mm)
    moving_level = moving.extract_region(expected, radius_mm + 20, spacing_mm)
    rng = np.random.default_rng(0)
    directions = rng.normal(size=(cells, 3))
    distances = skip_mm + reach_mm * np.sqrt(rng.random(cells))
    centres = centre + directions * (distances / np.linalg.norm(directions, axis=1))[:, None]
    coarse = fixed_level.downsample(2 * spacing_mm), moving_level.downsample(2 * spacing_mm)
    starts = [
        build_translation((0, 0, offset_mm)) @ global_match.transform for offset_mm in _RESPIRATORY_OFFSETS_MM
    ]
    coarse_matches = [
        refine_transform(*coarse, centres[: cells // 3], start, stiffness=_LOCAL_STIFFNESS)
        for start in starts
    ]
    coarse_match = max(coarse_matches, key=lambda match: match.fit)
    fine_match = refine_transform(
        fixed_level, moving_level, centres, coarse_match.transform, stiffness=_LOCAL_STIFFNESS
    )
    initial_match = refine_transform(fixed_level, moving_level, centres, global_match.transform, steps=0)
    shift_mm = float(np.linalg.norm(transform_points(fine_match.transform, centre) - expected))
    rotation_degrees = compute_rotation_degrees(fine_match.transform @ np.linalg.inv(global_match.transform))
    is_significant = fine_match.fit - initial_match.fit > _PENALTY_PER_MM * (shift_mm + rotation_degrees)
    return (
        fine_match
        if is_significant and shift_mm < _MAX_LOCAL_SHIFT_MM
        else initial_match
        if initial_match.overlap
        else global_match
    )


def is_longitudinally_ambiguous(fixed: RegistrationImage, moving: RegistrationImage, match: Match) -> bool:
    """Return whether `match` fits nearly as well when shifted along z, as for a short section of a limb."""
    centres = _sample_overlap_points(fixed, moving, match, 1000)
    offset_mm = max(12.0, 3 * fixed.spacing_mm, 3 * moving.spacing_mm)
    unshifted_fit, *shifted_fits = (
        refine_transform(
            fixed.overview, moving.overview, centres, build_translation((0, 0, z)) @ match.transform, steps=0
        ).fit
        for z in (0, -offset_mm, offset_mm)
    )
    return max(shifted_fits) > _AMBIGUOUS_FIT_RATIO * unshifted_fit


def measure_split_half_mm(fixed: RegistrationImage, moving: RegistrationImage, match: Match) -> float:
    """Return the largest disagreement, at the overlap's centre, between two halves registered separately.

    The overlap of `fixed` and `moving` under `match` is split along each of the three patient axes in turn.
    """
    levels = _build_overlap_levels(fixed, moving, match.transform, 20.0)
    centres = _sample_overlap_points(fixed, moving, match, 3000)
    centre = np.median(centres, axis=0)

    def map_centre(half: np.ndarray) -> np.ndarray:
        transform = refine_transform(
            *levels, centres[half], match.transform, stiffness=_FINE_STIFFNESS
        ).transform
        return transform_points(transform, centre)

    return max(float(np.linalg.norm(map_centre(half) - map_centre(~half))) for half in (centres > centre).T)


def _sample_overlap_points(
    fixed: RegistrationImage, moving: RegistrationImage, match: Match, count: int
) -> np.ndarray:
    """Sample `count` body points in the smaller image, in the coordinates of `fixed`."""
    smaller = min(fixed, moving, key=lambda image: image.side_mm)
    return _map_to_fixed(sample_body_points(smaller.overview, count), smaller is fixed, match.transform)


def _map_to_fixed(points: np.ndarray, are_fixed: bool, transform: np.ndarray) -> np.ndarray:
    """Map `points` to the fixed image by the inverse of `transform`, unless `are_fixed`."""
    return points if are_fixed else transform_points(np.linalg.inv(transform), points)


def build_translation(offset_mm: ArrayLike) -> np.ndarray:
    """Build the 4×4 matrix that translates by `offset_mm`."""
    transform = np.eye(4)
    transform[:3, 3] = offset_mm
    return transform


def sample_body_points(level: PyramidLevel, count: int) -> np.ndarray:
    """Sample `count` points in the body and at its edges from `level`, with a fixed seed."""
    rng = np.random.default_rng(0)
    weights = (
        np.minimum(level.normalised.ravel() / (level.normalised.mean() + 1e-6), 1).astype(float) ** 2 + 1e-6
    )
    voxels = rng.choice(len(weights), count, p=weights / weights.sum())
    indices = np.transpose(np.unravel_index(voxels, level.grid.shape))
    return level.grid.to_patient(indices + rng.uniform(-0.5, 0.5, indices.shape))


def compute_rotation_degrees(transform: np.ndarray) -> float:
    """Compute the rotation angle of `transform`."""
    return float(np.degrees(np.arccos(np.clip((transform[:3, :3].trace() - 1) / 2, -1, 1))))
