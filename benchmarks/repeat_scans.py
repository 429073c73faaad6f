"""Simulated repeat scans: how often a lesion is found again, and how well its numbers repeat.

`python -m benchmarks.repeat_scans` rewrites their table in the docs. Each patient has a baseline, outlined
from one click, and three later scans: unchanged, treated, and with the lesion gone.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import click
import numpy as np

import lesionfield as lf
from benchmarks.pages import DOCS, format_markdown_table, replace_marked_section
from lesionfield import phantoms
from lesionfield.model.grid import to_point
from lesionfield.phantoms import Tumour

# Where lesions are planted: the middle and half sizes of a box in the right lobe of each organ.
_LIVER, _LUNG = ((-78, 0, -142), (26, 42, 20)), ((-78, 12, 25), (22, 42, 40))


@dataclass(frozen=True)
class Outcome:
    """One later scan: whether anything was segmented, whether it was the lesion, and its ADC or SUVmax."""

    scenario: str
    is_segmented: bool
    is_correct: bool
    before: float
    after: float | None


def track_patient(seed: int, kind: str, size: str = "normal") -> Iterator[Outcome]:
    """Track one random lesion. Every second patient has a stable, similar lesion 6 to 15 mm from it."""
    rng = np.random.default_rng([seed, kind == "DWI"])
    simulate, (centre, half) = (
        (phantoms.simulate_liver_dwi, _LIVER) if kind == "DWI" else (phantoms.simulate_lung_pet_ct, _LUNG)
    )
    tumour = Tumour(
        "lesion",
        to_point(centre + rng.uniform(-1, 1, 3) * half),
        diameter_mm=rng.uniform(14, 45),
        suv=rng.uniform(4, 14),
        signal=rng.uniform(560, 820),
        adc_mm2_s=rng.uniform(0.85e-3, 1.25e-3),
        form=seed,
    )
    neighbour_centre = tumour.centre + _sample_direction(rng) * (
        0.55 * tumour.diameter_mm + 9 + rng.uniform(6, 15)
    )
    neighbours = [replace(tumour, name="neighbour", centre=to_point(neighbour_centre), diameter_mm=18)] * (
        seed % 2
    )
    first = simulate(4 * seed, tumours=[tumour, *neighbours], size=size)
    baseline = lf.segment(first.scan, at=first.click, name="lesion")

    response = rng.uniform(0, 1) if seed % 4 > 1 else 1.0  # half of them change by the most
    treated = tumour.treated(diameter=1 - 0.5 * response, adc=1 + 0.6 * response, suv=1 - 0.5 * response)
    key = "adc_mean_mm2_s" if kind == "DWI" else "suv_max"
    for visit, (scenario, current) in enumerate(
        {"unchanged": tumour, "treated": treated, "gone": None}.items(), 1
    ):
        moved = phantoms.make_rigid_transform(
            *(to_point(_sample_direction(rng) * rng.uniform(0.3, 1) * n) for n in (30, 10)), centre
        )
        drift = to_point(tumour.centre + _sample_direction(rng) * rng.uniform(0, 3))  # no body is quite rigid
        planted = [replace(current, centre=drift)] if current else []
        breath = {"inhaled_mm": rng.uniform(-10, 10)} if kind == "DWI" else {}
        later = simulate(4 * seed + visit, tumours=[*planted, *neighbours], motion=moved, size=size, **breath)
        lesion = lf.follow(baseline, later.scan).visits[1].lesion("lesion")
        is_correct = bool(current and lesion and later.truths[0].dice(lesion.mask) >= 0.3)
        after = getattr(lesion.measurements, key) if lesion and is_correct else None
        yield Outcome(scenario, lesion is not None, is_correct, getattr(baseline.measurements, key), after)


def _sample_direction(rng: np.random.Generator) -> np.ndarray:
    vector = rng.normal(size=3)
    return vector / np.linalg.norm(vector)


def compute_repeatability_percent(outcomes: list[Outcome]) -> float:
    """Return 2.77 times the unchanged lesions' within-subject coefficient of variation."""
    pairs = np.array(
        [
            (outcome.before, outcome.after)
            for outcome in outcomes
            if outcome.scenario == "unchanged" and outcome.after
        ]
    )
    return float(277 * np.sqrt(np.mean(pairs.var(axis=1, ddof=1) / pairs.mean(axis=1) ** 2)))


def format_row(kind: str, seeds: range) -> list[str]:
    """Return the figures for one modality."""
    outcomes = [outcome for seed in seeds for outcome in track_patient(seed, kind)]
    counts = [
        *(
            sum(outcome.is_correct for outcome in outcomes if outcome.scenario == scenario)
            for scenario in ("unchanged", "treated")
        ),
        sum(not outcome.is_segmented for outcome in outcomes if outcome.scenario == "gone"),
    ]
    wrong_count = sum(outcome.is_segmented and not outcome.is_correct for outcome in outcomes)
    return [
        kind,
        *(f"{n} of {len(seeds)}" for n in counts),
        str(wrong_count),
        f"{compute_repeatability_percent(outcomes):.1f}%",
    ]


@click.command(context_settings={"show_default": True})
@click.option("--patients", default=40, type=click.IntRange(1), help="Of each kind of scan.")
@click.option("--first-seed", default=5000, type=click.IntRange(0))
def main(patients: int, first_seed: int) -> None:
    """Follow simulated patients, and rewrite the table in docs/reference/response.md."""
    headers = [
        "Scan",
        "Unchanged, found",
        "Treated, found",
        "Gone, not found",
        "Wrong outlines",
        "Repeatability",
    ]
    seeds = range(first_seed, first_seed + patients)
    click.echo(
        table := format_markdown_table(headers, [format_row(kind, seeds) for kind in ("DWI", "PET/CT")])
    )
    replace_marked_section(DOCS / "reference" / "response.md", "repeats", table)


if __name__ == "__main__":
    main()
