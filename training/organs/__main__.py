"""`python -m training.organs` trains the tissue classifier: one ensemble member without each patient."""

from itertools import pairwise
from pathlib import Path

import click
import numpy as np
from scipy.spatial.transform import Rotation

from benchmarks.whole_bodies import get_patient
from lesionfield.measurement.anatomy import WEIGHTS, Tissue, compute_features
from lesionfield.measurement.landmarks import outline_body
from lesionfield.model import Volume
from training.organs.bodies import load_body, read_landmarks
from training.organs.scenes import Scene

_HIDDEN_WIDTHS = (160, 96, 64)
_BATCH_SIZE = 512
_HOT_SAMPLES, _COLD_SAMPLES = 220, 70  # per scene


def draw_field_of_view(scene: Scene) -> tuple[tuple[slice, ...], bool]:
    """Draw the scanned window, and return whether it has the body's full width."""
    rng, marks, grid = scene.rng, scene.marks, scene.body.grid
    head, thigh = marks["cerebellum"][2], marks["bladder"][2]
    top = rng.choice([head + rng.uniform(-25, 20), head + rng.uniform(-120, 200)])
    bottom = thigh - rng.uniform(40, 300)
    if scene.occurs(0.3):
        bottom = rng.uniform(thigh - 350, head - 200)
        top = bottom + rng.uniform(180, 550)
    slices = grid.window_round([(0, 0, bottom), (0, 0, top)])[0]
    if scene.occurs(0.92):
        return (slices, slice(None), slice(None)), True
    centre = scene.jitter(marks[rng.choice(["bladder", "bladder", "lv_base", "l2"])], (60, 20, 60))
    return grid.window_round(centre, rng.uniform(60, 130, 3)), False


def draw_examples(scan: str, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the features and labels of points in one random scene."""
    scene = Scene(load_body(scan), rng)
    window, is_full_width = draw_field_of_view(scene)
    pet = Volume(scene.body.grid, scene.body.suv).crop(window)
    body = outline_body(pet, is_full_width=is_full_width)
    labels, objects = scene.body.labels[window].ravel(), scene.objects[window].ravel()

    # A structure is sampled by the fourth root of its volume, so that small ones are learnt too.
    hot = np.flatnonzero(pet.array >= rng.choice([2.8, 4, 4, 4]))
    tissue = np.flatnonzero(body.suv > 0.3)
    near_aorta = np.ravel_multi_index(
        np.array(
            [
                pet.grid.nearest(scene.jitter(scene.marks["aorta_top"] - (0, 0, 30), (14, 14, 35)))
                for _ in range(30)
            ]
        ).T,
        pet.grid.shape,
    )
    chosen = [near_aorta[: 30 * pet.grid.contains(scene.marks["aorta_bottom"])]]
    if len(hot):
        sizes = np.bincount(objects[hot])[objects[hot]]
        weights = np.maximum(sizes, 20) ** -0.75
        chosen.append(rng.choice(hot, min(_HOT_SAMPLES, len(hot)), p=weights / weights.sum()))
    if len(tissue):
        candidates = rng.choice(tissue, 3000)
        weights = np.where(labels[candidates] == Tissue.LIVER, 8, body.suv.ravel()[candidates].clip(0, 2))
        chosen.append(rng.choice(candidates, _COLD_SAMPLES, p=weights / weights.sum(dtype=float)))
    voxels = np.concatenate(chosen)

    count = len(voxels)
    linear = Rotation.from_rotvec(rng.normal(0, (0.11, 0.05, 0.06), (count, 3))).as_matrix()
    linear *= np.exp(rng.normal(0, 0.06, (count, 1, 1)) + rng.normal(0, 0.08, (count, 1, 3)))
    quadratic = rng.normal(0, np.array([[3e-4], [6e-4], [6e-4]]), (count, 3, 3))
    positions = pet.grid.to_patient(np.transpose(np.unravel_index(voxels, pet.grid.shape)))
    features = compute_features(body, positions, np.hstack([linear, quadratic], dtype=np.float32))
    features[:, -3:] += rng.normal(0, (0.1, 0.1, 0.2), (count, 3)) * is_full_width
    return features.astype(np.float16), labels[voxels]


def fit_member(
    features: np.ndarray, labels: np.ndarray, rows: np.ndarray, step_count: int
) -> list[np.ndarray]:
    """Fit one perceptron to `rows`. Return its layers, each with the bias as its last row."""
    import torch
    from torch import nn

    mean = features[rows[::50]].mean(axis=0, dtype=np.float32)
    widths = (features.shape[1], *_HIDDEN_WIDTHS, len(Tissue))
    layers = [nn.Linear(*pair) for pair in pairwise(widths)]
    network = nn.Sequential(*(module for layer in layers for module in (layer, nn.ReLU())))[:-1]
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=step_count, pct_start=0.1)
    inputs, targets, indices = (
        torch.from_numpy(array) for array in (features, labels.astype(np.int64), rows)
    )
    noise = 0.12 * torch.randn(8 * _BATCH_SIZE, widths[0]) - torch.from_numpy(mean)
    for _ in range(step_count):
        batch, start = indices[torch.randint(len(rows), (_BATCH_SIZE,))], torch.randint(7 * _BATCH_SIZE, ())
        logits = network(inputs.index_select(0, batch).float() + noise[start : start + _BATCH_SIZE])
        optimiser.zero_grad()
        nn.functional.cross_entropy(logits, targets[batch]).backward()
        optimiser.step()
        schedule.step()
    matrices = [torch.vstack([layer.weight.T, layer.bias]).detach().numpy() for layer in layers]
    matrices[0][-1] -= mean @ matrices[0][:-1]
    return [matrix.astype(np.float16) for matrix in matrices]


@click.command(context_settings={"show_default": True})
@click.option("--scenes", default=300, type=click.IntRange(1), help="Scenes for each scan.")
@click.option("--steps", default=5000, type=click.IntRange(20), help="Optimiser steps for each member.")
@click.option("--cache", default=".training_cache/organs", type=Path, help="Examples there are reused.")
@click.option("-o", "--output", default=WEIGHTS, type=Path, show_default="the package's weights")
def main(scenes: int, steps: int, cache: Path, output: Path) -> None:
    """Train the tissue classifier, on one core."""
    cache.mkdir(parents=True, exist_ok=True)
    examples = []
    for seed, scan in enumerate(read_landmarks()):
        if not (path := cache / f"{scan}-{scenes}.npz").exists():
            rng = np.random.default_rng(seed)
            scene_count = scenes if scan.startswith("body") else scenes // 2 + 1
            np.savez(
                path,
                *map(
                    np.concatenate, zip(*(draw_examples(scan, rng) for _ in range(scene_count)), strict=True)
                ),
            )
        scan_features, scan_labels = np.load(path).values()
        examples.append((scan_features, scan_labels, np.full(len(scan_labels), get_patient(scan))))
    features, labels, patients = map(np.concatenate, zip(*examples, strict=True))

    import torch

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    weights = {}
    for patient in sorted(set(patients) - {"phantom"}):
        layers = fit_member(features, labels, np.flatnonzero(patients != patient), steps)
        weights |= {f"{patient}/{index}": layer for index, layer in enumerate(layers)}
        np.savez(output, **weights)
        click.echo(f"Trained without {patient}.")


if __name__ == "__main__":
    main()
