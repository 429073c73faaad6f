"""A replay buffer of examples on the training device, and the augmentation that is applied there.

A batch has the shape (example, z, y, x, channel), with the network's input followed by its target. Nothing in
`sample` or `add_corrections` synchronises with the host, so both can be captured in a CUDA graph.
"""

import itertools

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool3d

from lesionfield.segmentation.auto.inputs import CHANNEL_COUNT, POINT_AMPLITUDE, POINT_SIGMAS_VOXELS, Channel
from lesionfield.training.examples import ROW_CHANNEL_COUNT
from lesionfield.training.scenes.scene import NO_FOLD

_BOX_PROBABILITY = 0.55
_MIN_CORRECTED_FRACTION = 0.004  # of the cube: the user does not correct a lesion in a much wider view


class ReplayBuffer:
    """A ring buffer of the most recent examples.

    Attributes:
        added_count: The number of examples added so far.
    """

    def __init__(self, capacity: int, side: int, device: torch.device) -> None:
        self.added_count, self.device, self._cell_shape = 0, device, (side // 2,) * 3
        shape = (capacity, (side // 2) ** 3, ROW_CHANNEL_COUNT)
        self._rows = torch.empty(shape, dtype=torch.bfloat16, device=device)
        self._labels = torch.full((capacity, 2), float(NO_FOLD), device=device)
        self._is_filled = torch.zeros(capacity, device=device)
        self._cell_orders, self._channel_orders = (order.to(device) for order in _list_symmetries(side // 2))

    def add(self, rows: np.ndarray, labels: np.ndarray) -> None:
        """Overwrite the oldest examples. The capacity must be a multiple of `len(rows)`."""
        start = self.added_count % len(self._rows)
        indices = slice(start, start + len(rows))
        uploaded = torch.from_numpy(rows).to(self.device).view(torch.bfloat16)
        self._rows[indices] = uploaded.flatten(2).transpose(1, 2)
        self._labels[indices], self._is_filled[indices] = torch.from_numpy(labels).to(self.device), 1
        self.added_count += len(rows)

    def sample(self, count: int, fold_weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return a batch and its `has_lesion` labels. Each example is mirrored and may lose its box.

        Args:
            count: The batch size.
            fold_weights: The sampling weight of examples of `NO_FOLD`, then that of each fold.
        """
        cumulative = (self._is_filled * fold_weights[self._labels[:, 1].long() - NO_FOLD]).cumsum(0)
        indices = torch.searchsorted(cumulative, (1 - torch.rand(count, device=self.device)) * cumulative[-1])
        symmetries = torch.randint(len(self._cell_orders), (count,), device=self.device)
        batch = self._rows[indices[:, None], self._cell_orders[symmetries]]
        batch = batch.gather(2, self._channel_orders[symmetries][:, None].expand_as(batch))
        keeps_box = torch.rand(count, 1, 1, device=self.device) < _BOX_PROBABILITY
        batch[..., Channel.BOX_DEPTH : Channel.HAS_IMAGE] *= keeps_box
        return batch.unflatten(1, self._cell_shape), self._labels[indices, 0]


def _list_symmetries(n: int) -> tuple[Tensor, Tensor]:
    """Return the cell and channel permutations of the 16 symmetries that preserve the slice axis."""
    cell_orders, channel_orders = [], []
    for *is_flipped, is_transposed in itertools.product((False, True), repeat=4):
        cells, voxels = (
            np.flip(np.arange(side**3).reshape((side,) * 3), tuple(np.flatnonzero(is_flipped)))
            .swapaxes(1, 1 + is_transposed)
            .ravel()
            for side in (n, 2)
        )
        channels = np.arange(ROW_CHANNEL_COUNT)
        for first in (*range(0, Channel.OUTSIDE_SCAN, 8), CHANNEL_COUNT):
            channels[first : first + 8] = first + voxels
        for first in (Channel.BOX_DEPTH, Channel.BOX_IS_CLOSED, Channel.LOG_SPACING) * is_transposed:
            channels[[first + 1, first + 2]] = first + 2, first + 1
        cell_orders.append(cells)
        channel_orders.append(channels)
    return torch.tensor(np.array(cell_orders)), torch.tensor(np.array(channel_orders))


def add_corrections(
    batch: Tensor, has_lesion: Tensor, membership: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """Simulate corrective clicks, preferably on the examples with the largest errors.

    Returns:
        `count` examples of `batch` with `membership` as the draft and one more point, and their `has_lesion`.
    """
    predicted, target = membership > 0.5, batch[..., CHANNEL_COUNT:] > 0.5
    errors = torch.stack([target & ~predicted, predicted & ~target], 1).float().mean(-1)
    errors *= 1 - batch[:, None, ..., Channel.OUTSIDE_SCAN]
    size = target.float().flatten(1).mean(1)
    error_rate = errors.flatten(1).mean(1) / (size + 1e-6)
    priority = error_rate.clamp(0.05, 0.3) * has_lesion * (size > _MIN_CORRECTED_FRACTION)
    selected = (priority * torch.rand_like(priority)).topk(count).indices
    batch, errors = batch[selected], errors[selected]

    depths = avg_pool3d(avg_pool3d(errors, 3, 1, 1), 3, 1, 1) * errors * (1 + 0.3 * torch.rand_like(errors))
    depth, deepest = depths.flatten(1).max(1)
    n = batch.shape[1]
    point = torch.stack([deepest // n**2 % n, deepest // n % n, deepest % n], 1).float()
    point += 0.6 * torch.rand_like(point) - 0.3
    z, y, x = (2 * (torch.arange(n, device=batch.device) - point[..., None])).square().unbind(1)
    squared_voxels = z[:, :, None, None] + y[:, None, :, None] + x[:, None, None, :]
    for index, (sign, sigma) in enumerate(itertools.product((0, 1), POINT_SIGMAS_VOXELS), Channel.POINTS):
        amplitude = POINT_AMPLITUDE * ((deepest // n**3 == sign) & (depth > 0))
        gaussian = amplitude[:, None, None, None] * (squared_voxels * (-0.5 / sigma**2)).exp()
        batch[..., index] = torch.maximum(batch[..., index], gaussian)
    batch[..., Channel.DRAFT] = 2 * membership[selected].mean(-1) - 0.5
    return batch, has_lesion[selected]
