"""`find`: its speed against a stock script, and its totals and classification on the real PETs.

`python -m benchmarks.finding` rewrites the table of the latter in docs/methods/find.md.
"""

import itertools
import json
import os
import statistics
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.pages import DOCS, format_markdown_table, replace_marked_section
from benchmarks.timing import SHARED, Row, get_whole_body_study, time_command, time_process

STOCK = Path(__file__).with_name("stock_find.py")
VARIANT_COUNT = 5
TUMOUR_SUVS = (5, 8, 15)


def time_find(name: str, study: Path, *options: str, headline: bool = False) -> Row:
    """Time `find` and the stock script, which takes `options`, on one study."""
    find_s, stock_s, cpu_s = [], [], np.zeros(2)
    for _ in range(5):
        with tempfile.TemporaryDirectory() as path:
            directory, clock = Path(path), [sum(os.times()[2:4])]
            find_s.append(time_command("find", study, "-o", directory / "find")[0])
            clock.append(sum(os.times()[2:4]))
            stock_s.append(time_process(STOCK, study, directory / "stock", *options)[0])
            cpu_s += np.diff([*clock, sum(os.times()[2:4])]) / 5
            record = json.loads((directory / "find/result.json").read_text("utf-8"))
    counts = f"{len(record['lesions'])} lesions, {len(record['normal_uptake'])} set aside"
    note = f"{counts}; {cpu_s[0]:.1f} s of CPU against {cpu_s[1]:.1f} s"
    peer = "stock script" + ", on the PET alone" * bool(options)
    feature = f"`find`, {name}, cold command"
    return Row(feature, statistics.median(find_s), peer, statistics.median(stock_s), note, headline)


def run() -> list[Row]:
    return [
        time_find("whole-body PET/CT", get_whole_body_study()[0], headline=True),
        time_find("whole-body PET/CT", get_whole_body_study()[0], "pet"),
        time_find("real PET with part of its CT", SHARED / "data/scans/pet-ct/dicom"),
    ]


def score_scan(name: str) -> list[str]:
    """Return the table's row for one real PET."""
    import lesionfield as lf
    from benchmarks.whole_bodies import compute_true_volume_ml, is_labelled_lesion, read_pet
    from lesionfield.segmentation.detection.hot_spots import find_candidates
    from tests.support import bodies

    pet = read_pet(name)
    result = lf.find(bodies.make_scan(pet))
    totals, references = result.totals(), (result.references.liver, result.references.blood_pool)
    total = totals.get("volume_ml")
    wrong_count = 0
    for seed in range(VARIANT_COUNT):
        variant, to_original = bodies.vary_patient(pet, seed)
        spots = find_candidates(bodies.make_scan(variant), 4, 3)
        wrong = [
            spot
            for spot in spots
            if not spot.doubt and bool(spot.organ) == is_labelled_lesion(name, to_original(spot.peak))
        ]
        wrong_count += bool(wrong)
        for spot in wrong:
            position = to_original(spot.peak).round()
            print(f"{name} #{seed}: {spot.volume_ml:.0f} mL at {position} is {spot.organ or 'lesion'}")
    excluded = []
    for (site, shape), suv in itertools.product(bodies.get_tumour_sites(name).items(), TUMOUR_SUVS):
        excluded.append(bodies.measure_excluded_fraction(pet, *shape, suv))
        if excluded[-1] > 0.1:
            print(f"{name}, {site}, SUV {suv}: {excluded[-1]:.0%} is excluded")
    return [
        f"`{name}`",
        f"{compute_true_volume_ml(name):.1f}",
        f"{total:.1f}"
        if total is not None
        else "{volume_min_ml:.1f} to {volume_max_ml:.1f}".format(**totals),
        f"{wrong_count} of {VARIANT_COUNT}",
        f"{sum(fraction > 0.1 for fraction in excluded)} of {len(excluded)}",
        f"{max(excluded):.0%}",
        *(f"{sphere.suv_mean:.2f}" if sphere else "absent" for sphere in references),
    ]


def main() -> None:
    from benchmarks.whole_bodies import FDG_SCANS
    from tests.support.bodies import hold_out_patient

    rows = []
    for name in FDG_SCANS:
        with hold_out_patient(name):
            rows.append(score_scan(name))
        print(*rows[-1], sep="\t", flush=True)
    headers = (
        *("PET", "True total, mL", "`find`, mL", "Variants with a wrong region"),
        *("Planted tumours over 10% excluded", "Greatest loss", "Liver SUV", "Blood SUV"),
    )
    replace_marked_section(DOCS / "methods/find.md", "anatomy", format_markdown_table(headers, rows))


if __name__ == "__main__":
    main()
