"""Times the methods, ANTs Atropos and a PyMaxflow graph cut on the same boxes, and `auto` from one click.

Each time runs from images in memory to the final mask, after one warm-up call. A figure is the median over
the cases.
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from benchmarks import peers
from benchmarks.cases import PUBLIC, CaseSet
from benchmarks.timing import Row, time_median
from lesionfield.model import Prompt, Scan, Volume
from lesionfield.segmentation.pipeline import create_draft
from lesionfield.segmentation.registry import get_method

CASE_STRIDE = 3  # limits Atropos's run time
PEERS = {"ANTs Atropos": peers.segment_atropos, "Graph cut": peers.segment_graph_cut}
PAPER_METHODS = {"lung-sim": "guo2014", "sarcoma": "guo2014", "liver-sim": "jha2010"}
CLICK_SETS = ("lung1", "lung-sim", "isles")
MAX_CLICK_VOLUME_ML = 100

Lesions = list[tuple[Scan, Prompt]]


def run() -> list[Row]:
    rows = [time_click(PUBLIC[name]) for name in CLICK_SETS]
    for name, paper_method in PAPER_METHODS.items():
        case_set = PUBLIC[name]
        lesions = load_lesions(case_set)
        peer_times = {title: time_peer(peer, case_set, lesions) for title, peer in PEERS.items()}
        boxes = f"{len(lesions)} `{name}` boxes"
        for method in (paper_method, "auto"):
            method_s = time_lesions(partial(segment, method), lesions)
            for title, (total_s, core_s) in peer_times.items():
                note = f"{core_s / method_s:.1f} times without the peer's cropping and postprocessing"
                note += "; the peer has the PET's coarser grid" * case_set.peers_on_pet
                rows.append(Row(f"`{method}`, {boxes}", method_s, title, total_s, note))
        if paper_method == "jha2010":
            method_s, peer_s = time_lesions(segment_every_b, lesions), peer_times["ANTs Atropos"][0]
            note = "3 or 4 b-images against the peer's one"
            rows.append(Row(f"`jha2010` at every b-value, {boxes}", method_s, "ANTs Atropos", peer_s, note))
    return rows


def load_lesions(case_set: CaseSet, max_volume_ml: float = np.inf) -> Lesions:
    """Return every third lesion, with decoded voxels so that no time includes file reading."""

    def decode(volume: Volume | None) -> Volume | None:
        return volume and volume.crop(volume.grid.whole)

    lesions = []
    for _, scan, row in islice(case_set.iter_lesions(), 0, None, CASE_STRIDE):
        truth = case_set.read_truth(scan, row)
        if np.count_nonzero(truth.array) * truth.grid.voxel_ml < max_volume_ml:
            dwi = tuple(replace(image, volume=decode(image.volume)) for image in scan.dwi)
            lesions.append((replace(scan, pet=decode(scan.pet), ct=decode(scan.ct), dwi=dwi), row.prompt))
    return lesions


def segment(name: str, scan: Scan, prompt: Prompt) -> object:
    method = get_method(name).load()
    return create_draft(scan, prompt, method.outline(scan, prompt, method.Settings()))


def segment_every_b(scan: Scan, prompt: Prompt) -> object:
    return dict(segment("jha2010", scan, prompt).by_b)


def time_click(case_set: CaseSet) -> Row:
    lesions = [
        (scan, replace(prompt, box=None)) for scan, prompt in load_lesions(case_set, MAX_CLICK_VOLUME_ML)
    ]
    feature = f"`auto`, {len(lesions)} `{case_set.name}` clicks"
    return Row(
        feature, time_lesions(partial(segment, "auto"), lesions), note=f"under {MAX_CLICK_VOLUME_ML} mL"
    )


def time_lesions(function: Callable[[Scan, Prompt], object], lesions: Lesions) -> float:
    function(*lesions[0])
    return statistics.median(time_median(partial(function, *lesion)) for lesion in lesions)


def time_peer(peer: peers.Peer, case_set: CaseSet, lesions: Lesions) -> tuple[float, float]:
    """Return a peer's median time from images to mask, and that without cropping and postprocessing."""
    core_times = []

    def run_timed(box: peers.Box) -> object:
        start_s = time.perf_counter()
        mask = peer(box)
        core_times.append(time.perf_counter() - start_s)
        return mask

    calls = [
        partial(peers.run_peer, run_timed, scan, prompt, case_set.get_peer_grid(scan))
        for scan, prompt in lesions
    ]
    calls[1]()
    total_times = [time_median(call, repeats=1) for call in calls]
    return statistics.median(total_times), statistics.median(core_times[1:])
