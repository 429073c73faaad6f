"""Fine-tunes a network on real lesions, mixed with synthetic scenes so that it retains other lesion types."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from lesionfield.training.onnx_io import load_onnx, save_onnx
from lesionfield.training.producers import start_producers
from lesionfield.training.scenes.mixture import build_adaptation_mixture
from lesionfield.training.scenes.real_lesion import RealLesion
from lesionfield.training.trainer import Trainer, create_buffer, select_device, train

_SCHEDULE = {0.0: 0.0, 0.05: 0.2, 1.0: 0.0}  # of the full learning rate, by fraction of the duration
_INITIAL_WEIGHT_FRACTION = 0.25


def fine_tune(
    lesions: Sequence[RealLesion],
    minutes: float,
    source: Path,
    target: Path,
    report: Callable[[float], object],
) -> int:
    """Train the model file `source` further, write it to `target`, and return the number of steps.

    The result is interpolated with the initial weights, which limits forgetting (Wortsman et al. 2022).
    `report` receives the elapsed fraction of `minutes` after each step.
    """
    network, device = load_onnx(source), select_device()
    initial = {name: weight.to(device, copy=True) for name, weight in network.state_dict().items()}
    buffer = create_buffer(network.side, device)
    trainer = Trainer(network, buffer)
    worker_count = 0 if device.type == "cpu" else max((os.cpu_count() or 1) - 1, 1)
    with start_producers(build_adaptation_mixture(lesions), network.side, 0, worker_count) as poll:
        train([trainer], buffer, poll, _SCHEDULE, 60 * minutes, report)
    for name, weight in network.state_dict().items():
        weight.lerp_(initial[name], _INITIAL_WEIGHT_FRACTION)
    save_onnx(network, target)
    return trainer.step_count
