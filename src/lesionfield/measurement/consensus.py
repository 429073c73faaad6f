"""The union of a reader's structures, and the consensus of several readers."""

from collections.abc import Sequence

import numpy as np

from lesionfield.io.labels import unite_masks
from lesionfield.io.labels.mask_resampling import compute_outside_fraction, rasterise_in_scan, resample_mask
from lesionfield.io.labels.selection import Structure
from lesionfield.model import Grid, Scan, Volume


def count_majority(reader_count: int) -> int:
    """Return half of `reader_count`, rounded up. For four readers this is LIDC's 50% consensus."""
    return (reader_count + 1) // 2


def build_consensus(masks: Sequence[Volume], min_readers: int | None = None) -> Volume:
    """Return the voxels that at least `min_readers` of `masks` contain, by default half of them.

    The grid is the finest of theirs, extended if another mask exceeds it.
    """
    grid = min((mask.grid for mask in masks), key=lambda grid: (round(grid.voxel_ml, 7), -grid.size))
    cropped = [mask.trimmed() for mask in masks]
    if exceeding := [mask.grid.corners() for mask in cropped if compute_outside_fraction(mask, grid)]:
        grid = grid.spanning(np.concatenate([grid.corners(), *exceeding]))
    region = grid.crop(grid.window_round([mask.grid.corners(outer=True) for mask in cropped]))
    votes = sum(resample_mask(mask, grid).mask_on(region).astype(np.uint16) for mask in cropped)
    return unite_masks(
        [Volume(region, np.asarray(votes) >= (min_readers or count_majority(len(masks))))], grid
    )


def merge_structures(
    structures: Sequence[Structure], scan: Scan | None, fallback_grid: Grid | None
) -> Volume:
    """Merge `structures` into one mask, on their label image's grid or on a grid that spans them all."""
    masks: list[Volume] = []
    for structure in structures:
        if scan and structure.grid is None:
            masks.append(rasterise_in_scan(structure, scan, None)[0])
        else:
            masks.append(structure.draw(fallback_grid or (masks[0].grid if masks else None), []))
    corners = np.concatenate([mask.grid.corners(outer=True) for mask in masks])
    return unite_masks(masks, structures[0].grid or masks[0].grid.spanning(corners))
