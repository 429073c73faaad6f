"""Overlap and surface-distance metrics between a mask and a reference mask."""

from dataclasses import dataclass

import numpy as np

from lesionfield.errors import Refusal
from lesionfield.imageops.morphology import erode_mask
from lesionfield.model import Grid, Volume

TOLERANCE_MM = 2.0


@dataclass(frozen=True)
class Agreement:
    """The metrics of a mask against the truth, on the truth's grid.

    Attributes:
        dice: 2 TP / (2 TP + FP + FN).
        tanimoto: TP / (TP + FP + FN), also called the Jaccard index.
        true_positive_fraction: TP / (TP + FN).
        true_negative_fraction: TN / (TN + FP). It grows with the truth's field of view.
        truth_volume_ml: The truth's voxels times their volume.
        volume_error_percent: Of the outline's volume on its own grid. Positive where it is too large.
        hausdorff95_mm: The 95th percentile of the distances from each surface's voxels to the other surface,
            both directions pooled. None where the outline covers no voxel of the truth's grid.
        surface_dice: The fraction of those distances that are within the tolerance.
    """

    dice: float
    tanimoto: float
    true_positive_fraction: float
    true_negative_fraction: float
    truth_volume_ml: float
    volume_error_percent: float
    hausdorff95_mm: float | None
    surface_dice: float


def compute_agreement(
    mask: Volume, scan_grid: Grid, truth: Volume, tolerance_mm: float = TOLERANCE_MM
) -> Agreement:
    """Compare `mask` with `truth`.

    The mask is resampled linearly to the truth's grid and thresholded at 0.5. Its voxels outside the
    truth's field of view are false positives.

    Args:
        mask: The segmentation, on a crop of `scan_grid`.
        scan_grid: The scan's grid, which bounds the mask.
        truth: The reference, on any grid.
        tolerance_mm: The distance tolerance of the surface Dice.
    """
    if not truth.array.any():
        raise Refusal("empty-truth", "The truth is empty. Give a mask that holds the lesion.")
    cropped_truth = truth.trimmed()
    padded_grid = scan_grid.crop(scan_grid.window_round(mask.grid.corners(), scan_grid.spacing_mm))
    padded_mask = Volume(padded_grid, mask.mask_on(padded_grid))

    # The truth's lattice, extended, so that a mask outside its field of view still has a surface.
    comparison_grid = truth.grid.spanning(padded_grid.corners(outer=True))
    predicted = padded_mask.sample(comparison_grid, fill=0.0) >= 0.5
    in_view = _find_voxels_in_view(comparison_grid, truth.grid)
    outside_ml = (
        np.count_nonzero(padded_mask.array & ~_find_voxels_in_view(padded_grid, truth.grid))
        * padded_grid.voxel_ml
    )

    positives = np.count_nonzero(cropped_truth.array)
    true_positives = np.count_nonzero(predicted & cropped_truth.mask_on(comparison_grid))
    false_positives_in_view = np.count_nonzero(predicted & in_view) - true_positives
    false_positives = false_positives_in_view + outside_ml / truth.grid.voxel_ml
    true_negatives = truth.grid.size - positives - false_positives_in_view
    truth_ml = positives * truth.grid.voxel_ml
    distances_mm = (
        _compute_surface_distances_mm(Volume(comparison_grid, predicted), cropped_truth)
        if predicted.any()
        else None
    )
    return Agreement(
        dice=float(2 * true_positives / (true_positives + false_positives + positives)),
        tanimoto=float(true_positives / (false_positives + positives)),
        true_positive_fraction=float(true_positives / positives),
        true_negative_fraction=float(true_negatives / (true_negatives + false_positives))
        if true_negatives + false_positives
        else 1.0,
        truth_volume_ml=float(truth_ml),
        volume_error_percent=compute_percent_error(
            np.count_nonzero(padded_mask.array) * padded_grid.voxel_ml, truth_ml
        ),
        hausdorff95_mm=None if distances_mm is None else float(np.percentile(distances_mm, 95)),
        surface_dice=0.0 if distances_mm is None else float(np.mean(distances_mm <= tolerance_mm + 1e-6)),
    )


def compute_percent_error(measured: float, reference: float) -> float:
    """Return the signed error of `measured`, in percent of `reference`."""
    return float(100 * (measured - reference) / reference)


def compute_percent_difference(first: float, second: float) -> float:
    """Return `first` minus `second` in percent of their mean, as in a Bland-Altman plot."""
    return float(200 * (first - second) / (first + second))


def _find_voxels_in_view(grid: Grid, view: Grid) -> np.ndarray:
    """Return which voxel centres of `grid` lie in the field of view of `view`."""
    return Volume(view, np.broadcast_to(True, view.shape)).mask_on(grid)


def _compute_surface_distances_mm(first: Volume, second: Volume) -> np.ndarray:
    from scipy.spatial import KDTree

    a, b = _extract_surface(first), _extract_surface(second)
    return np.concatenate([KDTree(a).query(b)[0], KDTree(b).query(a)[0]])


def _extract_surface(mask: Volume) -> np.ndarray:
    """Return the positions of the voxels of `mask` that have a background face neighbour."""
    cropped = mask.trimmed()
    return cropped.grid.to_patient(np.argwhere(cropped.array & ~erode_mask(cropped.array)))
