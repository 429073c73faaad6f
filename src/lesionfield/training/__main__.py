"""`python -m lesionfield.training` trains the default method's two networks from random weights."""

import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import click

from lesionfield.model import Modality
from lesionfield.segmentation.auto.network import WEIGHTS
from lesionfield.training.datasets import load_datasets

_DIRECTORY = click.Path(file_okay=False, path_type=Path)
_CORE_FRACTIONS = {Modality.PET: 0.7, Modality.DWI: 0.2}  # for each network's scene generation


@click.command(context_settings={"show_default": True})
@click.option("--data", default="../shared/data", type=_DIRECTORY, help="The public scans.")
@click.option("--minutes", default=15.0, type=click.FloatRange(0, min_open=True), help="Wall time to train.")
@click.option("--seed", default=0, type=click.IntRange(0), help="Seeds the scenes and the initial weights.")
@click.option("--cores", default=os.cpu_count(), type=click.IntRange(1), show_default="all")
@click.option(
    "--checkpoints",
    "checkpoint_directory",
    default=".training_cache",
    type=_DIRECTORY,
    help="A run with checkpoints there is resumed.",
)
@click.option(
    "-o",
    "--output",
    "output_directory",
    default=WEIGHTS,
    type=_DIRECTORY,
    show_default="the package's weights",
)
@click.option(
    "--folds",
    "fold_directory",
    default="models/sarcoma-folds",
    type=_DIRECTORY,
    help="Receives the weights for cross-validation.",
)
def main(data: Path, cores: int, **options: Any) -> None:
    """Train the PET/CT network and the MR network concurrently, on a GPU if there is one."""
    if not (data / "training").is_dir():
        raise click.UsageError(f"--data {data} has no directory training. The model card lists its files.")
    os.environ.setdefault("OMP_NUM_THREADS", str(max(cores // 8, 1)))
    with ProcessPoolExecutor(cores, get_context("spawn")) as executor:
        datasets = load_datasets(data, executor)
    from lesionfield.training.recipe import run_recipe

    with ProcessPoolExecutor(len(_CORE_FRACTIONS), get_context("spawn")) as executor:
        runs = [
            executor.submit(run_recipe, modality, datasets, worker_count=round(fraction * cores), **options)
            for modality, fraction in _CORE_FRACTIONS.items()
        ]
        for run in runs:
            run.result()


if __name__ == "__main__":
    main()
