"""Finds the lesion's extent by alternately predicting and fitting the cube to the prediction.

Two tracks start from cubes of different sizes and run on two threads. A cube that fits an estimate tends to
confirm it, so their disagreement reveals an ambiguous extent.
"""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean

import numpy as np

from lesionfield.imageops.antialiasing import sample_antialiased
from lesionfield.imageops.components import find_nearest_mask_voxel, select_components_near
from lesionfield.imageops.morphology import dilate_mask
from lesionfield.model import Grid, Volume
from lesionfield.segmentation.auto.cube import centre_cube, fit_cube, get_bounding_corners
from lesionfield.segmentation.auto.inputs import Extent, Guidance, Images, make_survey_cube
from lesionfield.segmentation.auto.network import Network
from lesionfield.segmentation.corrections import JOIN_DISTANCE_MM

FLIPS = ((), (0, 1, 2), (0,), (1, 2), (1,), (0, 2), (2,), (0, 1))

_MAX_ROUNDS = 4
_CONVERGED_MISFIT = 0.25
_MAX_MEMBER_MISFIT = 0.45  # a prediction in a cube that differs more from the final one is not averaged
_MIN_MERGE_DICE = 0.5
_SURVEY_ZOOMS = (0.45, 0.9)
_BOX_INSETS = (0.22, 0.08)  # the fraction of a box, on each side, that each track initially takes as margin
_BOX_CORE_INSET = 0.25  # the part of the box inside this inset always stays in the cube
_MIN_BOX_FILL = 0.3  # a box is ignored if the prediction spans a smaller fraction of its sides
_ALTERNATIVE_ZOOMS = {Extent.PART: (0.45, 0.7), Extent.WHOLE: (1.7, 3.0)}
_MIN_ALTERNATIVE_RATIO = 1.3  # of the volumes of two interpretations of a click
_CONTEXT_ZOOMS = (1.0, 1.3)
_REACH_VOXELS = 3.5


@dataclass(frozen=True, eq=False)
class Prediction:
    """The network's output in one cube.

    Attributes:
        membership: The probability of tumour in each voxel.
        presence: The probability that there is a lesion at the click.
        points: The positions that the user has marked as inside the lesion.
    """

    membership: Volume
    presence: float
    points: tuple[np.ndarray, ...]

    @cached_property
    def mask(self) -> np.ndarray:
        """The connected components at, or else nearest to, the points. It is never empty.

        The threshold is half the maximum, because a lesion smaller than a voxel stays under 0.5.
        """
        values = self.membership.array
        return select_components_near(values >= 0.5 * values.max(), self.membership.grid, self.points)

    @cached_property
    def corners(self) -> np.ndarray:
        """Two opposite corners of the mask's bounding box."""
        return get_bounding_corners(self.mask, self.membership.grid)

    @cached_property
    def lesion(self) -> Volume:
        """The membership without the other lesions in the cube."""
        values = self.membership.array
        if not (others := (values >= 0.5) & ~self.mask).any():
            return self.membership
        return Volume(
            self.membership.grid, values * ~(dilate_mask(others, 2) & ~dilate_mask(self.mask) | others)
        )

    @cached_property
    def expected_dice(self) -> float:
        """The mask's expected Dice, if the membership is taken as a probability."""
        return compute_dice(self.lesion.array, self.mask)

    @property
    def volume_ml(self) -> float:
        """The mask's volume."""
        return np.count_nonzero(self.mask) * self.membership.grid.voxel_ml

    @cached_property
    def gap_mm(self) -> float:
        """The distance from the click to the mask."""
        grid, click = self.membership.grid, self.points[0]
        return float(np.linalg.norm(grid.to_patient(find_nearest_mask_voxel(self.mask, grid, click)) - click))

    @property
    def score(self) -> float:
        """The rank of this prediction among conflicting ones."""
        return self.expected_dice * self.presence * (self.gap_mm <= JOIN_DISTANCE_MM / 2)

    def resample(self, cube: Grid) -> Prediction:
        """Return the prediction in another cube."""
        if cube == self.membership.grid:
            return self
        return replace(self, membership=Volume(cube, sample_antialiased(self.membership, cube, extend=False)))


@dataclass(frozen=True)
class Ensemble:
    """Predictions in one cube and their mean.

    Attributes:
        extent_dice: The lowest Dice between the mean and the first or last prediction of a track.
    """

    mean: Prediction
    members: list[Prediction]
    extent_dice: float


@dataclass
class Search:
    """Segments lesions in one scan.

    Attributes:
        network: The model.
        views: The image combinations, which successive passes use in turn.
        augmentation_count: The minimum number of passes that support a result, besides the first.
        history: The membership of each pass so far.
    """

    network: Network
    views: Sequence[Images]
    augmentation_count: int
    history: list[Volume] = field(default_factory=list)

    @cached_property
    def _survey_cube(self) -> Grid:
        return make_survey_cube(self.views[0].modality, self.network.side, self.views[0].axes)

    def segment(self, guidance: Guidance) -> Ensemble:
        """Segment a lesion from its click and box. An open box is initially assumed as deep as it is wide."""
        survey, axes = self._survey_cube, self.views[0].axes
        if guidance.box is None:
            zoomed = [_zoom_cube(survey, zoom, guidance.click) for zoom in _SURVEY_ZOOMS]
            return self._run_tracks(guidance, zoomed)
        sides_mm = _measure_sides(guidance.box, axes)[guidance.closed_axes]
        boxes = [
            _inset_box(guidance, axes, inset, (1 - 2 * inset) * sides_mm.mean()) for inset in _BOX_INSETS
        ]
        ensemble = self._run_tracks(guidance, [fit_cube(box, survey) for box in boxes])
        spanned_mm = _measure_sides(ensemble.mean.corners, axes)[guidance.closed_axes]
        if ensemble.mean.membership.array.max() >= 0.5 and spanned_mm.sum() >= _MIN_BOX_FILL * sides_mm.sum():
            if ensemble.mean.gap_mm > JOIN_DISTANCE_MM:  # use the click as a corrective point
                draft = ensemble.mean.membership
                ensemble = self.correct(replace(guidance, draft=draft, inside=(guidance.click,)))
            if ensemble.mean.gap_mm <= JOIN_DISTANCE_MM:
                return ensemble
        return self.segment(replace(guidance, box=None))

    def find_alternative(self, guidance: Guidance, likeliest: Prediction) -> Ensemble | None:
        """Return the part at the click or the whole that contains it, whichever differs more in volume."""
        ratios = []
        for extent, zooms in _ALTERNATIVE_ZOOMS.items():
            cubes = [_zoom_cube(likeliest.membership.grid, zoom, guidance.click) for zoom in zooms]
            ensemble = self._run_tracks(replace(guidance, extent=extent, box=None), cubes)
            if ensemble.mean.membership.array.max() >= 0.5:
                ratios.append(((ensemble.mean.volume_ml / likeliest.volume_ml) ** extent.value, ensemble))
        ratio, ensemble = max(ratios, key=lambda pair: pair[0], default=(1, ensemble))
        return ensemble if ratio > _MIN_ALTERNATIVE_RATIO else None

    def correct(self, guidance: Guidance) -> Ensemble:
        """Segment a lesion again from its draft and the corrective points."""
        assert guidance.draft is not None
        cube = self._fit_cube(Prediction(guidance.draft, 1.0, (guidance.click, *guidance.inside)), guidance)
        return self._run_tracks(guidance, [_zoom_cube(cube, zoom) for zoom in _CONTEXT_ZOOMS])

    def _predict(self, guidance: Guidance, cubes: Sequence[Grid]) -> list[Prediction]:
        """Run one pass per cube, each with the next view and mirroring."""

        def predict(index: int, cube: Grid) -> Prediction:
            images, flips = self.views[index % len(self.views)], FLIPS[index % len(FLIPS)]
            output = self.network.predict(images, guidance, cube, flips)
            return Prediction(*output, (guidance.click, *guidance.inside))

        # Worker processes set OMP_NUM_THREADS=1, since there is one for each core.
        with ThreadPoolExecutor(1 if os.environ.get("OMP_NUM_THREADS") == "1" else 2) as executor:
            start = len(self.history)
            predictions = list(executor.map(predict, range(start, start + len(cubes)), cubes))
        self.history += [prediction.membership for prediction in predictions]
        return predictions

    def _fit_cube(self, prediction: Prediction, guidance: Guidance) -> Grid:
        """Return the cube for a prediction, its points and the core of the box, within the field of view."""
        images, positions = self.views[0], [*prediction.corners, *prediction.points]
        if guidance.box is not None:
            positions += [*_inset_box(guidance, images.axes, _BOX_CORE_INSET, 0)]
        return fit_cube(images.clip(positions), self._survey_cube)

    def _run_tracks(self, guidance: Guidance, cubes: Sequence[Grid]) -> Ensemble:
        """Refit each cube to its own prediction until all converge, then average the consistent passes."""
        rounds = []
        for _ in range(_MAX_ROUNDS):
            rounds.append(self._predict(guidance, cubes))
            previous, cubes = cubes, [self._fit_cube(prediction, guidance) for prediction in rounds[-1]]
            if max(map(_compute_misfit, previous, cubes, strict=True)) < _CONVERGED_MISFIT:
                break
        if guidance.extent is Extent.LIKELIEST:
            best = max(rounds[-1], key=lambda prediction: prediction.score)
        else:
            best = max(rounds[-1], key=lambda prediction: guidance.extent.value * prediction.volume_ml)
        cube = cubes[rounds[-1].index(best)]
        members, support_count = [best.resample(cube)], 1
        for prediction in (
            prediction for passes in rounds for prediction in passes if prediction is not best
        ):
            resampled = prediction.resample(cube)
            if compute_dice(resampled.mask, members[0].mask) >= _MIN_MERGE_DICE:
                support_count += 1
                if (
                    prediction in rounds[-1]
                    or _compute_misfit(prediction.membership.grid, cube) < _MAX_MEMBER_MISFIT
                ):
                    members.append(resampled)
        if (missing_count := 1 + self.augmentation_count - support_count) > 0:
            zoomed = [_zoom_cube(cube, _CONTEXT_ZOOMS[index % 2]) for index in range(max(missing_count, 2))]
            members += [prediction.resample(cube) for prediction in self._predict(guidance, zoomed)]

        values = np.mean([member.membership.array for member in members], axis=0)
        presence = fmean(member.presence for member in members)
        if guidance.box is None:  # in a fitted cube, a vessel or an organ resembles a lesion
            presence = min(presence, max(prediction.presence for prediction in rounds[0]))
        mean = Prediction(Volume(cube, values), presence, best.points)
        extent_dice = min(
            _compare_predictions(mean, prediction) for prediction in (rounds[0][-1], *rounds[-1])
        )
        reach_mm = min(JOIN_DISTANCE_MM, _REACH_VOXELS * max(cube.spacing_mm))
        if guidance.box is None and not guidance.inside and mean.gap_mm > reach_mm:
            mean = replace(mean, membership=Volume(cube, 0 * values))  # this is not the clicked lesion
        return Ensemble(mean, members, extent_dice)


def compute_dice(first: np.ndarray, second: np.ndarray) -> float:
    """Return the Dice of two masks, or the expected Dice of `second` if `first` is a membership."""
    return float(2 * first[second].sum() / max(first.sum() + np.count_nonzero(second), 1))


def _compare_predictions(first: Prediction, second: Prediction) -> float:
    """Return the Dice of two predictions in different cubes."""
    grid = first.membership.grid
    overlap_ml = sample_antialiased(Volume(second.membership.grid, second.mask), grid, extend=False)[
        first.mask
    ]
    return float(2 * overlap_ml.sum() * grid.voxel_ml / (first.volume_ml + second.volume_ml))


def _compute_misfit(cube: Grid, fitted: Grid) -> float:
    """Return the larger of the log ratio of two cubes' sizes and their offset in half sides."""
    zoom = np.log(np.divide(fitted.spacing_mm, cube.spacing_mm))
    offset = 2 * (cube.to_index(fitted.centre) + 0.5) / cube.shape - 1
    return float(np.abs([zoom, offset]).max())


def _zoom_cube(cube: Grid, zoom: float, centre: np.ndarray | None = None) -> Grid:
    return centre_cube(cube.centre if centre is None else centre, np.multiply(cube.spacing_mm, zoom), cube)


def _measure_sides(corners: np.ndarray, axes: np.ndarray) -> np.ndarray:
    return np.abs(axes @ (corners[1] - corners[0]))


def _inset_box(guidance: Guidance, axes: np.ndarray, inset: float, open_depth_mm: float) -> np.ndarray:
    """Return the box less the fraction `inset` on each side. An open axis is centred on the click."""
    assert guidance.box is not None
    corners_mm = (guidance.box + inset * (guidance.box[::-1] - guidance.box)) @ axes.T
    if (axis := guidance.open_axis) is not None:
        corners_mm[:, axis] = guidance.click @ axes[axis] + np.array([-0.5, 0.5]) * open_depth_mm
    return corners_mm @ axes
