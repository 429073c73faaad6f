"""`structures`: its cold speed beside SimpleITK with rt-utils.

`python -m benchmarks.planning` measures its accuracy, and rewrites the figures in docs/reference/planning.md.
"""

import json
import statistics
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pydicom

import lesionfield as lf
from benchmarks.deformation import Deformation
from benchmarks.pages import DOCS, format_markdown_table, replace_marked_section
from benchmarks.timing import SHARED, Row, time_command, time_process
from lesionfield import phantoms
from lesionfield.api.demo import write_demo_scan
from lesionfield.io.labels import read_truth
from lesionfield.registration import match_bodies, match_lesion, transform_points

CASE_STRIDES = {"lung-gtv": 1, "lung-sim": 4, "sarcoma": 2}


def _sample_points(mask: lf.Volume) -> np.ndarray:
    indices = np.argwhere(mask.array)
    return mask.grid.to_patient(indices[:: len(indices) // 3000 + 1])


def _compute_error_mm(
    transform: np.ndarray, points: np.ndarray, truth: Callable[[np.ndarray], np.ndarray]
) -> float:
    return float(
        np.linalg.norm(transform_points(transform, points).mean(axis=0) - truth(points).mean(axis=0))
    )


def _prepare_demo(directory: Path) -> tuple[lf.Result, phantoms.Phantom]:
    """Segment the demo tumour from one click into `directory`/result. Return it and the planning phantom."""
    first, planning = (write_demo_scan(name, directory / name) for name in ("lung", "planning-ct"))
    lf.segment(lf.read(directory / "lung"), first.click).save(directory / "result")
    return lf.load(directory / "result"), planning


def run() -> list[Row]:
    with tempfile.TemporaryDirectory() as temporary_directory:
        demo, real = Path(temporary_directory, "demo"), Path(temporary_directory, "real")
        result, _ = _prepare_demo(demo)
        true_transform = phantoms.make_rigid_transform((12, -9, 20), (1, 0, 3))
        rows = _time_structures(
            "the demo",
            demo,
            demo / "lung/ct",
            result,
            lambda points: transform_points(true_transform, points),
        )
        if (directory := SHARED / "data/scans/lung-ct/dicom").is_dir():
            result = lf.measure(scan := lf.read(directory), directory / "RS")
            result.save(real / "result")
            deformation, study = Deformation(0, scan.grid.centre), replace(scan.study, patient=None)
            phantoms.write_dicom(
                lf.Scan(ct=deformation.simulate_ct(scan.ct, scan.grid.spacing_mm), study=study),
                real / "planning-ct",
            )
            _copy_patient_identity(scan, real / "planning-ct/ct")
            rows += _time_structures(
                "a real CT of 200 × 200 × 60, bent", real, directory / "CT", result, deformation.map_forward
            )
    return [replace(rows[0], headline=True), *rows[1:]]


def _copy_patient_identity(scan: lf.Scan, directory: Path) -> None:
    header = scan.ct.series.frames[0].header()
    for path in directory.iterdir():
        file = pydicom.dcmread(path)
        for keyword in ("PatientID", "PatientName", "PatientBirthDate", "PatientSex"):
            setattr(file, keyword, header.get(keyword, ""))
        file.save_as(path)


def _time_structures(
    name: str, directory: Path, ct: Path, result: lf.Result, truth: Callable[[np.ndarray], np.ndarray]
) -> list[Row]:
    points, planning = _sample_points(result.lesions[0].mask), directory / "planning-ct/ct"
    arguments = ["structures", directory / "result", "--onto", planning, "-o", directory / "plan"]
    seconds = statistics.median(time_command(*arguments)[0] for _ in range(3))
    transform = json.loads((directory / "plan/structures.json").read_bytes())["structures"][0]["motion"]
    note = f"centre off by {_compute_error_mm(np.array(transform), points, truth):.1f} mm"
    row = Row(f"structures onto a planning CT, cold: {name}", seconds, note=note)
    if find_spec("rt_utils") is None:
        return [row]
    rows, files = [], [ct, directory / "result/mask.nii.gz", planning, directory / "peer.dcm"]
    for recipe in ("usual", "quick"):
        peer_s = time_process(Path(__file__).with_name("planning_peer.py"), recipe, *files)[0]
        peer_error_mm = _compute_error_mm(np.loadtxt(directory / "peer.dcm.txt"), points, truth)
        peer_note = f"{note}, the peer's by {peer_error_mm:.1f}"
        rows.append(replace(row, peer=f"SimpleITK ({recipe}) and rt-utils", peer_s=peer_s, note=peer_note))
    return rows


def _measure_accuracy(name: str, stride: int) -> list[str]:
    """Register every `stride`-th case of set `name` to a deformed copy, and to another patient's CT."""
    scans = [
        (scan := lf.read(ct=path), read_truth(path.with_name("truth.nii.gz"), scan).trimmed())
        for path in sorted((SHARED / "data/cases" / name).glob("*/ct.nii.gz"))[::stride]
    ]
    errors, accepted_count = [], 0
    for seed, (scan, mask) in enumerate(scans):
        deformation, points = Deformation(seed, scan.grid.centre), _sample_points(mask)
        deformed_ct = deformation.simulate_ct(scan.ct)
        with suppress(lf.Refusal):
            global_match = match_bodies(scan.ct, deformed_ct)
            matches = global_match, match_lesion(scan.ct, deformed_ct, global_match, mask, "GTV")
            errors.append(
                [_compute_error_mm(match.transform, points, deformation.map_forward) for match in matches]
            )
        with suppress(lf.Refusal):
            accepted_count += name != "lung-sim" and bool(match_bodies(scan.ct, scans[seed - 1][0].ct))
    global_error, lesion_error = (
        f"{np.median(e):.1f} mm (worst {e.max():.1f})" for e in np.transpose(errors)
    )
    refused_text = (
        "" if name == "lung-sim" else f"{len(scans) - accepted_count} of {len(scans)}"
    )  # its chests repeat
    return [
        f"`{name}`",
        str(len(scans)),
        str(len(scans) - len(errors)),
        global_error,
        lesion_error,
        refused_text,
    ]


def _compare_real_pair(directory: Path) -> str:
    """Propagate the mass of `pet-visits` to its diagnostic CT, and compare with segmenting it there."""
    visit = SHARED / "data/scans/pet-visits/visit1"
    lesion = lf.segment(lf.read(pet=visit / "pet", ct=visit / "ct.nii.gz"), (47, 56, -303), name="GTV")
    lf.structures(lesion, onto=visit / "ct-diagnostic.nii.gz", out=directory / "real")
    direct = lf.segment(lf.read(ct=visit / "ct-diagnostic.nii.gz"), (40, 29, -93)).save(directory / "direct")
    scores = lf.compare(directory / "real/roi-GTV.nii.gz", direct)
    return (
        "\n\nA real lung tumour (`pet-visits`), carried from its PET/CT to a diagnostic CT from 14 days "
        f"earlier, has Dice {scores['dice']:.2f}\nwith `auto`'s outline on that CT. "
        f"Their centres are {scores['centre_distance_mm']:.1f} mm apart."
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        result, planning = _prepare_demo(directory := Path(temporary_directory))
        (gtv,) = lf.structures(result, onto=directory / "planning-ct", out=directory / "plan").rois
        real_text = _compare_real_pair(directory)
    headers = ("Set", "CTs", "Refused", "Error over the body", "Error at the end", "Other patients refused")
    text = format_markdown_table(headers, (_measure_accuracy(*pair) for pair in CASE_STRIDES.items()))
    dice = planning.truths[0].dice(gtv.mask)
    text += (
        f"\n\nThe demo's tumour, clicked once and carried, has Dice {dice:.3f} with the planning CT's truth."
    )
    print(text := text + real_text)
    replace_marked_section(DOCS / "reference/planning.md", "accuracy", text)


if __name__ == "__main__":
    main()
