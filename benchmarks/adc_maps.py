"""`python -m benchmarks.adc_maps`: each method's Dice on dark lesions planted in two real liver ADC maps."""

from collections.abc import Iterator

import click
import numpy as np

import lesionfield as lf
from benchmarks.pages import DOCS, format_markdown_table, replace_marked_section
from benchmarks.timing import SHARED
from lesionfield.model import Modality
from lesionfield.segmentation.registry import METHODS

LIVERS = {"series-2": (30, 135, 65), "series-1": (23, 155, 70)}  # a voxel deep in each liver
LESIONS = (
    (9, 0.7e-3),
    (12, 0.8e-3),
    (14, 0.6e-3),
    (16, 0.85e-3),
    (20, 0.75e-3),
    (24, 0.6e-3),
)  # radius in mm, ADC


def iter_cases() -> Iterator[tuple[lf.Scan, np.ndarray, np.ndarray, float]]:
    """Yield a scan, its truth, and the lesion's centre and radius. The lesion has half the liver's noise."""
    rng = np.random.default_rng(1)
    for directory, voxel in LIVERS.items():
        real = lf.read(SHARED / "data/scans/liver-adc" / directory).adc
        liver = real.array
        for radius_mm, adc in LESIONS:
            centre = real.grid.to_patient(voxel) + rng.uniform(-10, 10, 3)
            depth_mm = radius_mm - real.grid.distances_mm(centre)
            coverage, noise = (
                (depth_mm / 3 + 0.5).clip(0, 1),
                (liver - np.median(liver[depth_mm > 0])).clip(-6e-4, 6e-4),
            )
            planted = liver + coverage * (adc + noise / 2 - liver)
            yield lf.Scan(adc=lf.Volume(real.grid, planted)), depth_mm > 0, centre, radius_mm


def compute_dice(
    method: str, scan: lf.Scan, truth: np.ndarray, centre: np.ndarray, radius_mm: float
) -> float:
    box = (centre - radius_mm - 10, centre + radius_mm + 10) if METHODS[method].needs_box else None
    mask = lf.segment(scan, centre, box=box, method=method).mask.mask_on(scan.grid)
    return 2 * (mask & truth).sum() / (mask.sum() + truth.sum())


def main() -> None:
    planted, names = (
        list(iter_cases()),
        [name for name, row in METHODS.items() if Modality.ADC in row.modalities],
    )
    means = [f"{np.mean([compute_dice(name, *case) for case in planted]):.2f}" for name in names]
    click.echo(table := format_markdown_table([f"`{name}`" for name in names], [means]))
    replace_marked_section(DOCS / "how-to" / "adc-maps.md", "dice", table)


if __name__ == "__main__":
    main()
