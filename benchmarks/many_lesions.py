"""A whole-body PET/CT with 100 clicked lesions, as in lymphoma."""

import itertools
import os
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.timing import CACHE, Row, time_command
from lesionfield import phantoms

LESION_COUNT = 100


def make_tumours() -> list[phantoms.Tumour]:
    """Return lesions of 12 to 26 mm on a lattice through the trunk."""
    rng = np.random.default_rng(0)
    centres = list(itertools.product((-100, -50, 50, 100), (-40, 10, 55), range(-420, 140, 45)))
    return [
        phantoms.Tumour(f"l{n}", centres[index], rng.uniform(12, 26), suv=rng.uniform(8, 15), form=n)
        for n, index in enumerate(rng.permutation(len(centres))[:LESION_COUNT])
    ]


def build_arguments() -> list[str]:
    """Return the arguments of `segment` for a cached DICOM directory."""
    directory = CACHE / "many-lesions"
    if not directory.exists():
        CACHE.mkdir(exist_ok=True)
        staging_directory = Path(tempfile.mkdtemp(dir=CACHE))
        phantoms.write_dicom(
            phantoms.simulate_lung_pet_ct(tumours=make_tumours(), size="whole_body").scan, staging_directory
        )
        staging_directory.rename(directory)
    clicks = (
        ("--lesion", tumour.name, "--at", ",".join(map(str, tumour.centre))) for tumour in make_tumours()
    )
    return ["segment", str(directory), *itertools.chain(*clicks)]


def run() -> list[Row]:
    args = build_arguments()
    with tempfile.TemporaryDirectory() as output_directory:
        before = os.times()
        seconds, peak_mb = time_command(*args, "-o", output_directory)
        cpu_s = sum(os.times()[2:4]) - sum(before[2:4])
        image_mb = (Path(output_directory) / "overlay.png").stat().st_size / 1e6
    note = f"{cpu_s:.1f} s of CPU; {peak_mb:.0f} MB; a picture of {image_mb:.1f} MB"
    return [Row(f"`segment`, {LESION_COUNT} lesions in a whole body, cold command", seconds, note=note)]
