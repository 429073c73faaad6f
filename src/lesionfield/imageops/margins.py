"""Expansion and contraction of a mask by margins in millimetres, with sub-voxel accuracy."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

# A key packs a squared distance and the index of a surface point into one integer, so that the distance
# transform also finds each voxel's nearest point.
_INDEX_BITS = 26
_KEY_SCALE = 2**18
_INFINITE_KEY = 2**62
_MIN_MARGIN_VOXELS = 0.02  # stands for 0 in the transform, which divides by the margin
_MAX_DISTANCE = 1 - 1e-4  # in margins; a voxel centre that lies exactly on the surface is outside


@dataclass(frozen=True, eq=False)
class Solid:
    """A mask with its unrounded surface, so that a chain of margins does not accumulate rounding errors.

    Attributes:
        membership: From 0 to 1. The mask is where it reaches 0.5. The array's border is not a surface.
        crossings: For each axis and voxel, the fraction of the step to the next voxel at which the surface
            lies. It is 0.5 where the surface does not cross that step.
    """

    membership: np.ndarray
    crossings: np.ndarray

    @classmethod
    def from_mask(cls, mask: np.ndarray) -> Self:
        """Build a solid whose surface passes through the centres of the outer faces of `mask`."""
        return cls(mask.astype(np.float32), np.broadcast_to(np.float32(0.5), (3, *mask.shape)))

    @property
    def mask(self) -> np.ndarray:
        """The voxels whose centres are inside."""
        return self.membership >= 0.5

    def pad(self, widths: np.ndarray) -> Solid:
        """Add `widths` empty voxels, of shape (3, 2), before and after each axis."""
        crossings = np.pad(self.crossings, [(0, 0), *widths], constant_values=0.5)
        return Solid(np.pad(self.membership, widths), crossings)

    def intersect(self, mask: np.ndarray) -> Solid:
        """Return the part of this solid that lies in `mask`."""
        return Solid(self.membership * mask, self.crossings)

    def apply_margin(self, spacing_mm: ArrayLike, margin_mm: ArrayLike) -> Solid:
        """Move the surface outwards by the positive entries of `margin_mm`, then inwards by the negative.

        Args:
            spacing_mm: The voxel spacing.
            margin_mm: For each axis, the margins towards lower and higher indices; broadcast to (3, 2).
        """
        margins = np.broadcast_to(margin_mm, (3, 2)) / np.reshape(spacing_mm, (3, 1))
        solid = self._dilate(margins.clip(0)) if (margins > 0).any() else self
        if (margins < 0).any():
            solid = solid._invert()._dilate((-margins[:, ::-1]).clip(0))._invert()
        return solid

    def _invert(self) -> Solid:
        inverse = np.where(self.mask, np.minimum(1 - self.membership, 0.499), 1 - self.membership)
        return Solid(inverse, self.crossings)

    def _dilate(self, margins: np.ndarray) -> Solid:
        """Add each point whose offset d from a surface point has Σ(dᵢ/mᵢ)² < 1, with `margins` in voxels."""
        old_mask = self.mask
        edges = [np.argwhere(np.diff(old_mask, axis=axis)) for axis in range(3)]
        point_sets = [
            indices + np.outer(self.crossings[axis][*indices.T], np.eye(3)[axis])
            for axis, indices in enumerate(edges)
        ]
        points = np.concatenate(point_sets)
        if not len(points):
            return self
        ramp_width = 1 / max(float(margins.max()), _MIN_MARGIN_VOXELS)
        keys = _compute_keys(point_sets, old_mask.shape, margins.clip(_MIN_MARGIN_VOXELS), 1 + ramp_width)
        distances = np.sqrt((keys >> _INDEX_BITS).astype(np.float32) / _KEY_SCALE)
        membership = np.where(old_mask, 1, (0.5 + (_MAX_DISTANCE - distances) / (2 * ramp_width)).clip(0, 1))

        mask = membership >= 0.5
        crossings = np.full((3, *mask.shape), 0.5, np.float32)
        for axis, step in enumerate(np.eye(3, dtype=int)):
            lower = np.argwhere(np.diff(mask, axis=axis))
            is_upward = mask[*lower.T]
            inner, outer = lower + np.outer(~is_upward, step), lower + np.outer(is_upward, step)
            old_crossings = self.crossings[axis][*lower.T]
            # The surface is where the furthest of the ellipsoids around three points ends: those nearest
            # to the two voxels, and the old surface point on this step.
            reach = np.where(is_upward, old_crossings, 1 - old_crossings) + margins[axis, is_upward * 1]
            reach = np.where(old_mask[*inner.T], reach, 0)
            for voxels in (inner, outer):
                nearest = points[keys[*voxels.T] & (2**_INDEX_BITS - 1)]
                reach = np.maximum(reach, _compute_reach(inner - nearest, axis, is_upward, margins))
            crossings[axis][*lower.T] = np.where(is_upward, reach, 1 - reach).clip(0, 1)
        return Solid(membership, crossings)


def _compute_costs(offsets: np.ndarray, margins: np.ndarray) -> np.ndarray:
    """Return `offsets` squared, in units of the lower or upper entry of `margins` according to their sign."""
    return (offsets / np.where(offsets < 0, margins[..., 0], margins[..., 1])) ** 2


def _compute_reach(offsets: np.ndarray, axis: int, is_upward: np.ndarray, margins: np.ndarray) -> np.ndarray:
    """Return how far along `axis` each ellipsoid extends beyond a voxel at `offsets` from its centre.

    The result is 0 where the ellipsoid does not end within one step of the voxel.
    """
    remainder = 1 - np.delete(_compute_costs(offsets, margins.clip(_MIN_MARGIN_VOXELS)), axis, 1).sum(axis=1)
    reach = margins[axis, is_upward * 1] * np.sqrt(remainder.clip(0))
    reach -= np.where(is_upward, offsets[:, axis], -offsets[:, axis])
    return np.where((remainder >= 0) & (reach < 1.01), reach, 0)


def _compute_keys(
    point_sets: list[np.ndarray], shape: tuple[int, ...], margins: np.ndarray, max_distance: float
) -> np.ndarray:
    """Return each voxel's key for the nearest surface point, if that lies within `max_distance` margins.

    The points of `point_sets[axis]` are fractional only along that axis, so the transform is separable. It is
    in NumPy, since SciPy's measures only between voxel centres and has no asymmetric distances.
    """
    radii = np.ceil(max_distance * margins).astype(int) + 1
    offsets = [np.arange(-low, high + 1) for low, high in radii]

    def encode_costs(differences: np.ndarray, axis: int) -> np.ndarray:
        return (
            np.rint(_compute_costs(differences, margins[axis]) * _KEY_SCALE).astype(np.int64) << _INDEX_BITS
        )

    def scatter_points(axis: int) -> np.ndarray:
        keys, points = np.full(shape, _INFINITE_KEY), point_sets[axis]
        point_indices = np.arange(len(points)) + sum(map(len, point_sets[:axis]))
        voxels = list(points.T.astype(int))
        for offset in offsets[axis]:
            voxels[axis] = (points[:, axis].astype(int) + offset).clip(0, shape[axis] - 1)
            targets = np.ravel_multi_index(voxels, shape)
            np.minimum.at(
                keys.ravel(), targets, encode_costs(voxels[axis] - points[:, axis], axis) + point_indices
            )
        return keys

    def propagate_keys(keys: np.ndarray, axis: int) -> np.ndarray:
        output = keys.copy()
        source, target = keys.swapaxes(axis, 0), output.swapaxes(axis, 0)
        for offset, cost in zip(offsets[axis], encode_costs(offsets[axis], axis), strict=True):
            if 0 < (shift := abs(offset)) < len(source):
                head, tail = slice(-shift), slice(shift, None)
                start, end = (head, tail) if offset > 0 else (tail, head)
                np.minimum(target[end], source[start] + cost, out=target[end])
        return output

    in_plane = np.minimum(propagate_keys(scatter_points(1), 2), propagate_keys(scatter_points(2), 1))
    return np.minimum(propagate_keys(in_plane, 0), propagate_keys(propagate_keys(scatter_points(0), 1), 2))
