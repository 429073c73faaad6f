"""The tissue at points of an FDG PET, from an ensemble of small multilayer perceptrons.

A point's features are the log SUV around it at four scales, from 5 mm to 30 cm, and the same at its mirror
image. `python -m training.organs` fits the weights; docs/methods/find.md describes the data.
"""

import itertools
from enum import IntEnum
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lesionfield.imageops.filters import blur
from lesionfield.measurement.landmarks import STEP_MM, Body

WEIGHTS = Path(__file__).with_name("weights") / "anatomy.npz"


class Tissue(IntEnum):
    """The network's classes. `OTHER` is any other normal tissue, such as bowel, marrow and muscle."""

    OTHER = 0
    LESION = 1
    BRAIN = 2
    HEART = 3
    KIDNEY = 4
    URETER = 5
    BLADDER = 6
    PHARYNX = 7
    LIVER = 8
    AORTA = 9


def _make_lattice(counts: tuple[int, int, int], step_mm: float | tuple[float, ...]) -> np.ndarray:
    return (np.indices(counts).reshape(3, -1).T - (np.array(counts) - 1) / 2) * step_mm


# Offsets are in mm and in array order. Direction i is opposite to direction 25 - i.
_DIRECTIONS = np.delete(_make_lattice((3, 3, 3), 1), 13, axis=0)
_DIRECTIONS /= np.linalg.norm(_DIRECTIONS, axis=1, keepdims=True)
_NEIGHBOURS_MM = _make_lattice((3, 3, 3), STEP_MM)
_SHELLS_MM = np.concatenate([radius_mm * _DIRECTIONS for radius_mm in (10, 16, 25)])
# For each context level: the SUV's upper limit, so that a tumour does not hide the anatomy; sigma; offsets.
_CONTEXT_LEVELS = (
    (20, 5, _make_lattice((5, 5, 5), 18)),
    (5, 12, _make_lattice((5, 5, 5), 36)),
    (4, 22, _make_lattice((9, 3, 5), (70, 60, 65))),
)
_OUTSIDE_SCAN = -2.2  # under the log SUV of air
_BATCH_SIZE = 1024
_MIN_LIVER_SUV = 0.8
_MIN_LIVER_POINTS = 8  # of the search lattice, each about 12 mL


def _to_log(suv: np.ndarray | float) -> np.ndarray:
    return np.log(suv + np.float32(0.3))


@lru_cache(maxsize=1)
def _build_pyramid(body: Body) -> list[np.ndarray]:
    """Return the log SUV for each of `_CONTEXT_LEVELS`, on voxels of twice `STEP_MM` with a border of one."""
    coarse = np.pad(body.suv, [(0, n % 2) for n in body.suv.shape], "edge")
    for _ in range(3):  # the means of 2×2×2 blocks, one axis at a time
        coarse = np.moveaxis((coarse[::2] + coarse[1::2]) / 2, 0, -1)
    side = float(_to_log(0.0)) if body.is_full_width else _OUTSIDE_SCAN
    levels = []
    for max_suv, sigma_mm, _ in _CONTEXT_LEVELS:
        level = blur(_to_log(np.minimum(coarse, max_suv)), [sigma_mm / (2 * STEP_MM)] * 3)
        levels.append(np.pad(level, 1, constant_values=side))
        levels[-1][[0, -1]] = _OUTSIDE_SCAN
    return levels


def _gather(values: np.ndarray, indices: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return the voxels nearest to `indices` (n, 3) plus `offsets` (m, 3) or (n, m, 3), as (n, m)."""
    flat = 0
    for axis, length in enumerate(values.shape):
        index = (indices[:, axis, None] + 0.5).astype(np.float32) + offsets[..., axis].astype(np.float32)
        flat = flat * length + index.clip(0, length - 1).astype(np.int32)
    return values.take(flat)


def compute_features(body: Body, positions: np.ndarray, warps: np.ndarray | None = None) -> np.ndarray:
    """Return one row of features for each of `positions` (n, 3).

    `warps` (n, 6, 3) augments training: it maps each context offset and its square to another offset.
    """
    indices = np.rint(body.grid.to_index(positions))
    left_mm, depth = body.to_body(positions)
    mirrored = indices - np.outer(2 * left_mm / STEP_MM, (0, 0, 1))
    near, shells, opposite = (
        _to_log(_gather(body.suv, centres, offsets_mm / STEP_MM))
        for centres, offsets_mm in (
            (indices, _NEIGHBOURS_MM),
            (indices, _SHELLS_MM),
            (mirrored, _SHELLS_MM[:26]),
        )
    )
    centre = near[:, 13:14]
    # Sorted extremes of opposite pairs distinguish a blob, a tube and a wall in any orientation.
    contrasts = (shells - centre).reshape(-1, 3, 26)
    pairs = contrasts[..., :13], contrasts[..., :12:-1]
    columns = [centre, 2 * (near - centre), shells, opposite.max(axis=1, keepdims=True) - centre]
    columns += [np.sort(extreme(*pairs)).reshape(-1, 39) for extreme in (np.minimum, np.maximum)]
    pyramid = _build_pyramid(body)
    for level, (_, _, offsets_mm) in zip(pyramid, _CONTEXT_LEVELS, strict=True):
        if warps is not None:
            offsets_mm = np.hstack([offsets_mm, offsets_mm**2], dtype=np.float32) @ warps
        columns.append(_gather(level, indices / 2 + 0.75, offsets_mm / (2 * STEP_MM)))
    columns.append(_gather(pyramid[0], mirrored / 2 + 0.75, 1.5 * _make_lattice((3, 3, 3), 1)))
    location = [left_mm / 50, np.abs(left_mm) / 50, 5 * depth.clip(-0.5, 1.5) - 2.5]
    columns.append(np.transpose(location) * body.is_full_width)
    return np.hstack(columns, dtype=np.float32)


@cache
def load_ensemble() -> dict[str, list[np.ndarray]]:
    """Return each member's layers, by the patient that it was trained without. A last row is the bias."""
    with np.load(WEIGHTS) as archive:
        members = itertools.groupby(archive, lambda key: key.partition("/")[0])
        return {patient: [archive[key].astype(np.float32) for key in keys] for patient, keys in members}


def predict_tissue(body: Body, positions: np.ndarray) -> np.ndarray:
    """Return the probability of each `Tissue` at each of `positions` (n, 3): the ensemble's mean."""
    if len(positions) > _BATCH_SIZE:
        batches = np.split(positions, range(_BATCH_SIZE, len(positions), _BATCH_SIZE))
        return np.concatenate([predict_tissue(body, batch) for batch in batches])
    features = compute_features(body, positions)
    probabilities = []
    for layers in load_ensemble().values():
        activations = features
        for layer in layers:
            logits = activations @ layer[:-1] + layer[-1]
            activations = np.maximum(logits, 0)
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        probabilities.append(odds / odds.sum(axis=1, keepdims=True))
    return np.mean(probabilities, axis=0)


class Liver(NamedTuple):
    """The centre of the right lobe, and its SUV: a low quantile, which a faint metastasis hardly raises."""

    centre_mm: np.ndarray
    suv: float


@lru_cache(maxsize=1)
def locate_liver(body: Body) -> Liver | None:
    """Find the right lobe of the liver, or return None if the PET does not show it."""
    if not body.is_full_width:
        return None
    lattice = np.meshgrid((-105, -80, -55), (0.35, 0.5, 0.65), body.heights_mm[1::3])
    positions = body.to_patient(*lattice).reshape(-1, 3)
    suv = _gather(body.suv, body.grid.to_index(positions), np.zeros((1, 3)))[:, 0]
    positions, suv = positions[suv > _MIN_LIVER_SUV], suv[suv > _MIN_LIVER_SUV]
    is_liver = predict_tissue(body, positions)[:, Tissue.LIVER] > 0.5
    if is_liver.any():
        is_liver &= np.abs(positions[:, 2] - np.median(positions[is_liver, 2])) < 70
    if is_liver.sum() < _MIN_LIVER_POINTS:
        return None
    return Liver(positions[is_liver].mean(axis=0), float(np.quantile(suv[is_liver], 0.4)))
