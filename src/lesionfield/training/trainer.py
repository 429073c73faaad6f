"""The training loop, the loss and the optimisers, on a CPU or a CUDA GPU."""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from lesionfield.segmentation.auto.inputs import CHANNEL_COUNT, Channel
from lesionfield.training.producers import Poll
from lesionfield.training.replay import ReplayBuffer, add_corrections
from lesionfield.training.unet import UNet

_MUON_LEARNING_RATE, _ADAM_LEARNING_RATE = 0.005, 0.002
_MUON_MOMENTUM = 0.95
_WEIGHT_DECAY = 0.04
_CORRECTED_FRACTION = 0.2  # of a batch
_OUTSIDE_SCAN_WEIGHT = 0.1  # of a voxel in the loss
_BATCH_SIZE = {"cpu": 8, "cuda": 64}
_MAX_REUSE = {"cpu": 2, "cuda": 20}  # how often an example is sampled on average
_REPLAY_MEMORY_FRACTION = 0.3  # of the GPU's free memory
_CPU_REPLAY_CAPACITY = 256


def select_device() -> torch.device:
    """Return the GPU if there is one that supports bfloat16, and otherwise the CPU."""
    has_gpu = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.device("cuda" if has_gpu else "cpu")


def create_buffer(side: int, device: torch.device) -> ReplayBuffer:
    """Return a replay buffer with a capacity that suits `device`."""
    if device.type == "cpu":
        return ReplayBuffer(_CPU_REPLAY_CAPACITY, side, device)
    row_bytes = 17 * side**3
    capacity = int(_REPLAY_MEMORY_FRACTION * torch.cuda.mem_get_info()[0] / row_bytes)
    return ReplayBuffer(max(capacity // 64, 1) * 64, side, device)


class Trainer:
    """Trains `network` in place on batches from `buffer`.

    Attributes:
        fold_weights: See `ReplayBuffer.sample`.
        step_count: The number of optimiser steps so far.
        mean_dice: A moving average of the soft Dice on the training batches.
    """

    def __init__(self, network: UNet, buffer: ReplayBuffer, fold_weights: Sequence[float] = (1,)) -> None:
        device, self._buffer = buffer.device, buffer
        self.network = network.to(device, memory_format=torch.channels_last_3d)  # type: ignore[call-overload, unused-ignore]
        self.fold_weights = torch.tensor(fold_weights, dtype=torch.float32, device=device)
        self.batch_size, self.step_count = _BATCH_SIZE[device.type], 0
        self.mean_dice = torch.zeros((), device=device)
        # On a CPU without native support, bfloat16 is several times slower than float32.
        self._uses_bfloat16 = device.type == "cuda" or (
            torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        )
        matrices = {
            name: weight
            for name, weight in network.named_parameters()
            if weight.ndim > 1 and not name.startswith(("head", "presence"))
        }
        self._muon = Muon(list(matrices.values()), torch.bfloat16 if self._uses_bfloat16 else torch.float32)
        self._adam_rate = torch.zeros((), device=device)
        self._adam = torch.optim.Adam(
            [weight for name, weight in network.named_parameters() if name not in matrices],
            self._adam_rate,
            betas=(0.9, 0.99),
            fused=True,
            capturable=device.type == "cuda",
        )
        self._corrected: tuple[Tensor, Tensor] | None = None
        self._graph: torch.cuda.CUDAGraph | None = None

    def step(self, rate: float) -> None:
        """Take one optimiser step at the fraction `rate` of the full learning rate."""
        if self._corrected is None:
            count = round(_CORRECTED_FRACTION * self.batch_size)
            self._corrected = self._buffer.sample(count, self.fold_weights)
            if self._buffer.device.type == "cuda":
                self._graph = self._capture_graph()
        self._adam_rate.fill_(rate * _ADAM_LEARNING_RATE)
        if self._graph:
            self._graph.replay()
        else:
            torch.set_flush_denormal(True)  # denormal gradients are slow, but SciPy's KDTree needs them
            try:
                self._run_step()
            finally:
                torch.set_flush_denormal(False)
        self.step_count += 1

    def _capture_graph(self) -> torch.cuda.CUDAGraph:
        """Record a step, since launching its kernels from Python takes longer than running them."""
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            with torch.cuda.stream(stream):
                for _ in range(2):  # at a learning rate of 0
                    self._run_step()
            torch.cuda.current_stream().wait_stream(stream)
            with torch.cuda.graph(graph):
                self._run_step()
        return graph

    def _run_step(self) -> None:
        """Train on new examples and on the corrections of the previous step's outputs."""
        assert self._corrected is not None
        corrected_count = len(self._corrected[0])
        sampled = self._buffer.sample(self.batch_size - corrected_count, self.fold_weights)
        batch, has_lesion = (torch.cat(parts) for parts in zip(sampled, self._corrected, strict=True))
        cells = batch[..., :CHANNEL_COUNT].contiguous().movedim(-1, 1)
        self.network.zero_grad()
        with torch.autocast(batch.device.type, torch.bfloat16, self._uses_bfloat16, cache_enabled=False):
            logits, presence = self.network(cells if self._uses_bfloat16 else cells.float())
        loss, membership, dice = _compute_loss(
            logits.movedim(1, -1).float(), presence[:, 0].float(), batch, has_lesion
        )
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), 2.0)
        self._muon.step(self._adam_rate * (_MUON_LEARNING_RATE / _ADAM_LEARNING_RATE))
        self._adam.step()
        self.mean_dice.lerp_(dice, 0.01)
        corrections = add_corrections(batch, has_lesion, membership, corrected_count)
        for stored, correction in zip(self._corrected, corrections, strict=True):
            stored.copy_(correction)


def _compute_loss(logits: Tensor, presence: Tensor, batch: Tensor, has_lesion: Tensor) -> tuple[Tensor, ...]:
    """Return the loss, and the detached membership and mean soft Dice.

    The loss is the soft Dice loss plus the cross-entropies of the voxels and of the presence.
    """
    target, membership = batch[..., CHANNEL_COUNT:].float(), logits.sigmoid()
    weights = torch.where(batch[..., Channel.OUTSIDE_SCAN, None] < 1, 1, _OUTSIDE_SCAN_WEIGHT)

    def sum_voxels(values: Tensor) -> Tensor:
        return (values * weights).flatten(1).sum(1)

    # With squares in the denominator, the optimum reproduces a partly filled voxel.
    dice = (2 * sum_voxels(membership * target) + 0.2) / (
        sum_voxels(membership * membership + target * target) + 0.2
    )
    entropy = (
        sum_voxels(binary_cross_entropy_with_logits(logits, target, reduction="none")) / target[0].numel()
    )
    loss = ((1 - dice + 3 * entropy) * has_lesion).mean()
    loss += 0.15 * binary_cross_entropy_with_logits(presence, has_lesion)
    return loss, membership.detach(), (dice.detach() * has_lesion).sum() / has_lesion.sum().clamp(min=1)


class Muon:
    """Nesterov momentum with orthogonalised updates. PyTorch's implementation takes only 2-D weights."""

    def __init__(self, weights: list[Tensor], dtype: torch.dtype) -> None:
        by_shape = itertools.groupby(sorted(weights, key=Tensor.size), Tensor.size)
        self._groups, self._dtype = [list(group) for _, group in by_shape], dtype
        self._velocities = [torch.zeros_like(torch.stack(group)) for group in self._groups]

    @torch.no_grad()
    def step(self, rate: Tensor) -> None:
        """Update the weights from their gradients. Weights of equal shape are processed as one batch."""
        for group, velocity in zip(self._groups, self._velocities, strict=True):
            gradient = torch.stack([weight.grad for weight in group if weight.grad is not None])
            direction = gradient.lerp(velocity.lerp_(gradient, 1 - _MUON_MOMENTUM), _MUON_MOMENTUM)
            update = _orthogonalise(direction.flatten(2), self._dtype).reshape(direction.shape)
            changes = rate * (update + _WEIGHT_DECAY * torch.stack(group))
            for weight, change in zip(group, changes, strict=True):
                weight -= change


def _orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Set the singular values of `matrices` to about 1 by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalise(matrices.mT, dtype).mT
    matrices = (matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)).to(dtype)
    for _ in range(5):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=3.4445)
    return matrices


def train(
    trainers: Sequence[Trainer],
    buffer: ReplayBuffer,
    poll: Poll,
    schedule: Mapping[float, float],
    duration_s: float,
    report: Callable[[float], object],
    start_fraction: float = 0.0,
) -> None:
    """Step the trainers in turn until `duration_s` of wall time have passed.

    Args:
        trainers: All sample from `buffer`.
        buffer: Receives the examples from `poll`.
        poll: From `start_producers`.
        schedule: The fraction of the full learning rate by fraction of the duration, linearly interpolated.
        duration_s: The clock starts with the first examples.
        report: Receives the elapsed fraction of the duration after each step.
        start_fraction: The fraction that has already elapsed, when resuming.
    """
    max_reuse, initial_count, sampled_count = _MAX_REUSE[buffer.device.type], buffer.added_count, 0
    poll(buffer.add, True)
    start_s, fraction = time.monotonic() - start_fraction * duration_s, start_fraction
    while fraction < 1:
        sampled_count += trainers[0].batch_size
        poll(buffer.add, False)
        while sampled_count > max_reuse * (buffer.added_count - initial_count):
            poll(buffer.add, True)
        for trainer in trainers:
            trainer.step(float(np.interp(fraction, list(schedule), list(schedule.values()))))
        fraction = min((time.monotonic() - start_s) / duration_s, 1)
        report(fraction)
