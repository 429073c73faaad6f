"""Scores each method and peer on a case set, with a disk cache so that a rerun computes only what changed."""

import json
import tempfile
import time
from collections.abc import Collection, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import click

import lesionfield as lf
from benchmarks import peers
from benchmarks.cases import CaseSet, copy_table
from lesionfield.cohort.case_table import Row, read_table
from lesionfield.cohort.outcomes import FAILED, OK, Record
from lesionfield.cohort.run_cache import collect_paths, hash_file_stats, hash_program
from lesionfield.cohort.summary import GROUP
from lesionfield.measurement.agreement import compute_agreement
from lesionfield.model import Scan
from lesionfield.segmentation.registry import METHODS, supports_scan
from lesionfield.storage.json_files import hash_values
from lesionfield.storage.staging import compute_file_digest

ONE_CLICK = "auto, one click"
PET_ONLY_METHODS = ("gaussian-mrf:use_ct=false", "fcm:use_ct=false")
_BOX_METHODS = [name for name in METHODS if name != "isocontour"]  # which needs an SUV, and belongs to `find`
SCORED_METHODS = (ONE_CLICK, *_BOX_METHODS, "threshold:adaptive=true", *PET_ONLY_METHODS)


def compute_scores(
    case_set: CaseSet, cache: Path, only: Collection[str], jobs: int | None
) -> dict[str, list[Record]]:
    """Return the rows of `evaluate` for each method that supports the set, and for each peer.

    Cached rows are used while the cases and the code are unchanged. If `only` names methods, a code change
    invalidates only those.
    """
    table = read_table(case_set.table)
    files = [file for case in table.cases for file in collect_paths(asdict(case.inputs))]
    files += [str(case_set.table), *map(case_set.get_truth_path, table.rows)]
    data_digest = hash_values(
        hash_file_stats(files, cache), case_set.peers_on_pet, case_set.peers_voxel_mm, case_set.group_column
    )
    scans = {scan.kind: scan for _, scan, _ in case_set.iter_lesions()}.values()
    names = [
        name for name in (*SCORED_METHODS, *case_set.variants) if all(_supports(name, scan) for scan in scans)
    ]
    fold_digests = [
        compute_file_digest(Path(model, "pet_ct.onnx"))
        for model in sorted(set(case_set.held_out_models.values()))
    ]
    code_digests = dict.fromkeys(names, hash_values(hash_program(), fold_digests))
    code_digests |= dict.fromkeys(peers.PEERS, compute_file_digest(Path(peers.__file__)))

    scores = {}
    for name, code_digest in code_digests.items():
        file = cache / f"{hash_values(data_digest, name)[:32]}.json"
        cached = json.loads(file.read_text("utf-8")) if file.exists() else None
        if cached is None or (cached["code"] != code_digest and (not only or _get_method(name) in only)):
            click.echo(f"{case_set.name}: {name}", err=True)
            cached = {"code": code_digest, "rows": _evaluate(case_set, name, jobs)}
            cache.mkdir(parents=True, exist_ok=True)
            file.with_suffix(".part").write_text(json.dumps(cached), "utf-8")
            file.with_suffix(".part").replace(file)
        scores[name] = [row | {"method": name} for row in cached["rows"]]
    return scores


def _get_method(name: str) -> str:
    return "auto" if name == ONE_CLICK else name.partition(":")[0]


def _supports(name: str, scan: Scan) -> bool:
    return scan.kind == "PET/CT" if name in PET_ONLY_METHODS else supports_scan(_get_method(name), scan)


def _evaluate(case_set: CaseSet, name: str, jobs: int | None) -> list[Record]:
    if name in peers.PEERS:
        return [score_peer(case_set, peers.PEERS[name], *lesion) for lesion in case_set.iter_lesions()]
    method = "auto" if name == ONE_CLICK else name
    options = {"method": method, "click_only": name == ONE_CLICK, "by": case_set.group_column, "jobs": jobs}
    if method == "auto" and case_set.is_trained_on:
        return cross_validate(case_set.table, case_set.held_out_models, **options)
    return lf.evaluate(case_set.table, **options)


def cross_validate(table: Path, models: Mapping[str, str], **options: Any) -> list[Record]:
    """Return the rows of `evaluate`, with each case segmented by its model directory in `models`."""
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        copy_fold = partial(copy_table, table, Path(directory, "fold.csv"))
        for model in sorted(set(models.values())):
            fold_table = copy_fold(cases=[case for case in models if models[case] == model])
            rows += lf.evaluate(fold_table, settings={"model": model}, **options)
    return rows


def score_peer(case_set: CaseSet, peer: peers.Peer, case: str, scan: Scan, row: Row) -> Record:
    record: Record = {"case": case}
    if case_set.group_column:
        record[GROUP] = row.line.cells[case_set.group_column] or "(empty)"
    grid, start_s = case_set.get_peer_grid(scan), time.perf_counter()
    try:
        mask = peers.run_peer(peer, scan, row.prompt, grid)
    except (ValueError, RuntimeError) as error:
        return record | {"status": FAILED, "error": str(error), "dice": 0.0}
    record |= {"status": OK, "seconds": time.perf_counter() - start_s}
    return record | asdict(compute_agreement(mask, grid, case_set.read_truth(scan, row)))
