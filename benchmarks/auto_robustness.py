"""`python -m benchmarks.auto_robustness` rewrites the model card's tables.

It measures the effect of the click's position, of corrections and of the other reading, and what is flagged.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import click
import numpy as np
from scipy import ndimage

from benchmarks.cases import PUBLIC, CaseSet
from benchmarks.pages import DOCS, format_markdown_table, replace_marked_section
from lesionfield.errors import Refusal
from lesionfield.imageops.components import keep_largest_component
from lesionfield.measurement.agreement import compute_agreement
from lesionfield.model import Point, PointEdit, Prompt, Request, Segmentation, Volume
from lesionfield.model.grid import to_point
from lesionfield.segmentation.runner import SegmentationPipeline

SETS = ("lung1", "isles", "prostate")
CORRECTION_COUNT = 3
POOR_DICE, GOOD_DICE = 0.5, 0.8
_MIN_BACKGROUND_DISTANCE_MM = 15.0


@dataclass(frozen=True)
class Trial:
    """A segmentation and its Dice against the truth."""

    segmentation: Segmentation
    dice: float


@dataclass(frozen=True)
class Case:
    """A lesion with its table's prompt, and a model that was not trained on it."""

    name: str
    pipeline: SegmentationPipeline
    prompt: Prompt
    truth: Volume
    model: str

    @property
    def click_prompt(self) -> Prompt:
        return replace(self.prompt, box=None)

    def make_request(self, prompt: Prompt) -> Request:
        return Request(self.name, prompt, settings={"model": self.model})

    def score(self, segmentation: Segmentation) -> Trial:
        dice = compute_agreement(segmentation.mask, self.pipeline.scan.grid, self.truth).dice
        return Trial(segmentation, segmentation.found * dice)

    def run(self, prompt: Prompt) -> Trial:
        return self.score(self.pipeline.run([self.make_request(prompt)]).lesions[0].outline)

    def run_other_reading(self) -> Trial:
        """Run the other reading of the click or, if there is none, the default one."""
        try:
            return self.run(replace(self.click_prompt, other_reading=True))
        except Refusal:
            return self.run(self.click_prompt)

    def run_corrections(self) -> list[Trial]:
        """Run the click, then each corrective point: the deepest point of the largest connected error."""
        prompt, grid, truth = self.click_prompt, self.truth.grid, self.truth.array > 0
        trials = [self.run(prompt)]
        for _ in range(CORRECTION_COUNT):
            mask = trials[-1].segmentation.mask.sample(grid, fill=0.0) >= 0.5
            missed, extra = keep_largest_component(truth & ~mask), keep_largest_component(mask & ~truth)
            erase = bool(extra.sum() > missed.sum())
            depth_mm = _compute_depth(Volume(grid, extra if erase else missed))
            deepest = np.unravel_index(depth_mm.array.argmax(), depth_mm.grid.shape)
            prompt = prompt.then(PointEdit(to_point(depth_mm.grid.to_patient(deepest)), erase))
            trials.append(self.run(prompt))
        return trials

    def sample_click(self, rng: np.random.Generator) -> Point:
        """Return a random point at a quarter of the lesion's maximum depth or more."""
        depth_mm = _compute_depth(self.truth)
        return to_point(
            depth_mm.grid.to_patient(rng.choice(np.argwhere(depth_mm.array >= depth_mm.array.max() / 4)))
        )

    def sample_background_click(self, rng: np.random.Generator) -> Point | None:
        """Return a random point in the truth's field of view that is far from the lesion and not in air."""
        scan, lesion_mm = self.pipeline.scan, self.truth.grid.to_patient(np.argwhere(self.truth.array))
        for point in self.truth.grid.to_patient(rng.integers(self.truth.grid.shape, size=(50, 3))):
            is_far = np.linalg.norm(lesion_mm - point, axis=1).min() > _MIN_BACKGROUND_DISTANCE_MM
            if is_far and all(image.grid.contains(point) for image in scan.images.values()):
                image = scan.ct or scan.primary_image()
                if image.read(image.grid.window_round(point)).min() > (-950 if scan.ct else 0):
                    return to_point(point)
        return None


def _compute_depth(mask: Volume) -> Volume:
    cropped = mask.trimmed()
    depth_mm = ndimage.distance_transform_edt(np.pad(cropped.array, 1), sampling=mask.grid.spacing_mm)
    return Volume(cropped.grid, depth_mm[1:-1, 1:-1, 1:-1])


def load_cases(case_set: CaseSet) -> list[Case]:
    models = case_set.held_out_models
    try:
        return [
            Case(
                name,
                SegmentationPipeline(scan),
                row.prompt,
                case_set.read_truth(scan, row),
                models.get(name, ""),
            )
            for name, scan, row in case_set.iter_lesions()
        ]
    except Refusal as refusal:
        raise click.UsageError(str(refusal)) from None


def format_mean_dice(trials: Sequence[Trial]) -> str:
    return f"{np.mean([trial.dice for trial in trials]):.3f}"


def format_fraction(outcomes: Sequence[bool]) -> str:
    return f"{sum(outcomes)} of {len(outcomes)}" + (f" ({np.mean(outcomes):.0%})" if outcomes else "")


def format_cluster_table(cases: Sequence[Case]) -> str:
    """Score each node without and with the other clicks, and the cluster from both readings."""
    single, joint, default, alternative = [], [], [], []
    for _, group in itertools.groupby(cases, lambda case: case.name.partition("-")[0]):
        nodes = list(group)
        lesions = nodes[0].pipeline.run([node.make_request(node.click_prompt) for node in nodes]).lesions
        cluster = Volume(nodes[0].truth.grid, np.any([node.truth.array for node in nodes], axis=0))
        for node, lesion in zip(nodes, lesions, strict=True):
            single.append(node.run(node.click_prompt))
            joint.append(node.score(lesion.outline))
            default.append(replace(node, truth=cluster).score(single[-1].segmentation))
            alternative.append(replace(node, truth=cluster).run_other_reading())
    rows = [
        ["One click", "The node", format_mean_dice(single)],
        ["One click in each node of the cluster", "The node", format_mean_dice(joint)],
        ["One click", "The whole cluster", format_mean_dice(default)],
        ["One click, the other reading", "The whole cluster", format_mean_dice(alternative)],
    ]
    return format_markdown_table(["Prompt", "Truth", "Dice"], rows)


def format_flag_table(groups: dict[str, list[Trial]]) -> str:
    bands = {
        f"Dice under {POOR_DICE}": (-1, POOR_DICE),
        f"{POOR_DICE} to {GOOD_DICE}": (POOR_DICE, GOOD_DICE),
        f"Over {GOOD_DICE}": (GOOD_DICE, 2),
    }
    rows = [
        [
            name,
            *(
                format_fraction(
                    [bool(trial.segmentation.flags) for trial in trials if low <= trial.dice < high]
                )
                for low, high in bands.values()
            ),
        ]
        for name, trials in groups.items()
    ]
    return format_markdown_table(["Flagged", *bands], rows)


@click.command()
def main() -> None:
    """Measure `auto` under other clicks and corrections, and rewrite the model card's tables."""
    groups: dict[str, list[Trial]] = {"One click": [], "Click and box": [], "Random click": []}
    click_rows, background = [], []
    for name in SETS:
        click.echo(name, err=True)
        cases, rng = load_cases(PUBLIC[name]), np.random.default_rng(0)
        first, *corrected = zip(*(case.run_corrections() for case in cases), strict=True)
        random = [case.run(Prompt(at=(case.sample_click(rng),))) for case in cases]
        click_rows.append([f"`{name}`", *map(format_mean_dice, (first, random, *corrected))])
        boxed = [case.run(case.prompt) for case in cases]
        for trials, set_trials in zip(groups.values(), (first, boxed, random), strict=True):
            trials += set_trials
        points = [(case, case.sample_background_click(rng)) for case in cases]
        background += [case.run(Prompt(at=(point,))).segmentation for case, point in points if point]
    corrections = [f"{count} corrective" for count in range(1, CORRECTION_COUNT + 1)]
    outcomes = zip(*((bool(result.flags), not result.found) for result in background), strict=True)
    tables = {
        "clicks": format_markdown_table(
            ["Set", "The table's click", "A random click", *corrections], click_rows
        ),
        "clusters": format_cluster_table(load_cases(PUBLIC["node-clusters"])),
        "flags": format_flag_table(groups),
        "background": format_markdown_table(
            ["Any flag", "`no-lesion`"], [list(map(format_fraction, outcomes))]
        ),
    }
    for marker, table in tables.items():
        click.echo(f"\n{table}")
        replace_marked_section(DOCS / "model-card.md", marker, table)


if __name__ == "__main__":
    main()
