"""The training runs that produce the shipped weights."""

import copy
import time
from collections.abc import Callable
from pathlib import Path

import torch

from lesionfield.model import Modality
from lesionfield.segmentation.auto.network import get_weights_name
from lesionfield.training.datasets import FOLD_COUNT, Datasets
from lesionfield.training.onnx_io import save_onnx
from lesionfield.training.producers import start_producers
from lesionfield.training.scenes.mixture import build_training_mixture
from lesionfield.training.scenes.scene import get_cube_side
from lesionfield.training.trainer import Trainer, create_buffer, select_device, train
from lesionfield.training.unet import UNet

# The fraction of the full learning rate, by fraction of a stage's duration.
_MR_SCHEDULE = {0.0: 0.0, 0.02: 1, 0.2: 1, 1: 0.0}
_TRUNK_SCHEDULE = {0.0: 0.0, 0.02: 1, 0.3: 1, 1: 0.25}
_FOLD_SCHEDULE = {0.0: 0.25, 1: 0.0}
_TRUNK_TIME_FRACTION = 0.74
_SARCOMA_WEIGHT = 3.0  # in the replay buffer, relative to other scenes
_CHECKPOINT_INTERVAL_S = 30


def run_recipe(
    modality: Modality,
    datasets: Datasets,
    *,
    minutes: float,
    seed: int,
    worker_count: int,
    checkpoint_directory: Path,
    output_directory: Path,
    fold_directory: Path,
) -> None:
    """Train the network for `modality` from random weights, and write its model file.

    The PET/CT network is first trained without the sarcomas. One copy per fold then continues with the
    sarcomas of the other folds. The copies are written to `fold_directory`, and their mean is the model.
    """
    torch.manual_seed(seed)
    name, side = get_weights_name(modality), get_cube_side(modality)
    network, buffer = UNet(side), create_buffer(side, select_device())
    with start_producers(build_training_mixture(modality, datasets), side, seed, worker_count) as poll:

        def run_stage(
            stage: str, trainers: list[Trainer], schedule: dict[float, float], fraction: float
        ) -> None:
            checkpoint = checkpoint_directory / f"{Path(name).stem}-{stage}.pt"
            start_fraction = _restore(checkpoint, trainers)
            report = _make_reporter(checkpoint, trainers, lambda: buffer.added_count)
            train(trainers, buffer, poll, schedule, 60 * minutes * fraction, report, start_fraction)

        trunk = Trainer(network, buffer, [1] + [0] * FOLD_COUNT)
        if modality.is_mr:
            run_stage("all", [trunk], _MR_SCHEDULE, 1)
        else:
            run_stage("trunk", [trunk], _TRUNK_SCHEDULE, _TRUNK_TIME_FRACTION)
            folds = [
                Trainer(
                    copy.deepcopy(network),
                    buffer,
                    [1, *(_SARCOMA_WEIGHT * (fold != held_out) for fold in range(FOLD_COUNT))],
                )
                for held_out in range(FOLD_COUNT)
            ]
            run_stage("folds", folds, _FOLD_SCHEDULE, 1 - _TRUNK_TIME_FRACTION)
            for index, trainer in enumerate(folds):
                save_onnx(trainer.network, fold_directory / str(index) / name)
            states = [trainer.network.state_dict() for trainer in folds]
            network.load_state_dict(
                {key: sum(state[key] for state in states) / FOLD_COUNT for key in states[0]}
            )
    save_onnx(network, output_directory / name)


def _restore(checkpoint: Path, trainers: list[Trainer]) -> float:
    """Load the networks from `checkpoint` if it exists, and return the stage's elapsed fraction."""
    if not checkpoint.exists():
        return 0.0
    fraction, states = torch.load(checkpoint, "cpu")
    for trainer, state in zip(trainers, states, strict=True):
        trainer.network.load_state_dict(state)
    return fraction


def _make_reporter(
    checkpoint: Path, trainers: list[Trainer], get_example_count: Callable[[], int]
) -> Callable[[float], None]:
    """Return a callback that periodically writes `checkpoint` and prints the progress."""
    saved_s = time.monotonic()

    def report(fraction: float) -> None:
        nonlocal saved_s
        if fraction == 1 or time.monotonic() - saved_s > _CHECKPOINT_INTERVAL_S:
            checkpoint.parent.mkdir(parents=True, exist_ok=True)
            states = [trainer.network.state_dict() for trainer in trainers]
            torch.save((float(fraction), states), checkpoint.with_suffix(".part"))
            checkpoint.with_suffix(".part").replace(checkpoint)
            saved_s = time.monotonic()
            print(
                f"{checkpoint.stem}: {fraction:.0%}, {trainers[0].step_count} steps, "
                f"{get_example_count()} examples, soft Dice {trainers[0].mean_dice.item():.3f}",
                flush=True,
            )

    return report
