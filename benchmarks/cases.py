"""The case sets on which methods and peers are compared."""

import csv
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import node_clusters
from benchmarks.timing import CACHE, SHARED
from lesionfield.cohort.case_table import Row, read_table, resolve_cell_path
from lesionfield.io.labels import read_truth
from lesionfield.model import Grid, Scan, Volume
from lesionfield.segmentation.scans import open_scan
from lesionfield.storage.json_files import hash_values
from lesionfield.storage.staging import compute_file_digest
from lesionfield.training.datasets import SARCOMA_TABLE, assign_folds

SARCOMAS = SHARED / "data" / SARCOMA_TABLE
FOLD_WEIGHTS = Path(__file__).resolve().parents[1] / "models" / "sarcoma-folds"


@dataclass(frozen=True)
class CaseSet:
    """A table of cases.

    Attributes:
        name: Its label in tables.
        source: Its CSV file, or a function that writes one.
        peers_on_pet: Whether the peers use the PET's grid, which is faster, instead of the CT's.
        group_column: A column by which its cases are grouped.
        variants: Methods with non-default settings, which are compared on this set.
        peers_voxel_mm: The minimum voxel size for the peers. On smaller voxels some take minutes per lesion.
        is_trained_on: Whether the shipped weights were trained on it, so that the folds' weights are used.
    """

    name: str
    source: Path | Callable[[], Path]
    peers_on_pet: bool = False
    group_column: str | None = None
    variants: tuple[str, ...] = ()
    peers_voxel_mm: float = 0.0
    is_trained_on: bool = False

    @cached_property
    def table(self) -> Path:
        return self.source() if callable(self.source) else self.source

    @cached_property
    def held_out_models(self) -> dict[str, str]:
        """For each case in the shipped weights' training data, a model directory that excludes it."""
        folds = assign_folds(SARCOMAS) if self.is_trained_on else {}
        return {case: str(FOLD_WEIGHTS / str(fold)) for case, fold in folds.items()}

    def iter_lesions(self) -> Iterator[tuple[str, Scan, Row]]:
        """Yield each row with its case's name and scan."""
        for case in read_table(self.table).cases:
            scan = open_scan(case.inputs)
            for row in case.rows:
                yield case.name, scan, row

    def get_truth_path(self, row: Row) -> str:
        return resolve_cell_path(self.table.absolute().parent, row.line.cells["truth"])

    def read_truth(self, scan: Scan, row: Row) -> Volume:
        return read_truth(self.get_truth_path(row), scan, row.line.cells.get("roi") or None)

    def get_peer_grid(self, scan: Scan) -> Grid:
        grid = scan.primary_image().grid if self.peers_on_pet else scan.grid
        return (
            grid.respaced(np.maximum(grid.spacing_mm, self.peers_voxel_mm)) if self.peers_voxel_mm else grid
        )


def copy_table(
    source: Path, target: Path, *, cases: Collection[str] | None = None, without: str = ""
) -> Path:
    """Write a public table to `target`, optionally only `cases` or `without` one column."""
    with source.open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if cases is None or row["case"] in cases]
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, [name for name in rows[0] if name != without], extrasaction="ignore")
        writer.writeheader()
        for row in rows:
            path_columns = {"pet", "ct", "truth"} & set(row)
            writer.writerow(
                row | {name: resolve_cell_path(source.parent, row[name]) for name in path_columns}
            )
    return target


def _make_public_set(name: str, **options: Any) -> CaseSet:
    return CaseSet(name, SHARED / "data" / "cases" / name / "cases.csv", **options)


def _write_sarcoma_ct_table() -> Path:
    table = CACHE / f"sarcoma-ct-{hash_values(str(SARCOMAS), compute_file_digest(SARCOMAS))[:8]}.csv"
    return table if table.exists() else copy_table(SARCOMAS, table, without="pet")


def _write_node_cluster_table() -> Path:
    table = CACHE / f"node-clusters-{compute_file_digest(Path(node_clusters.__file__))[:8]}" / "cases.csv"
    if not table.exists():
        node_clusters.write_cases(table.parent)
    return table


_GUO_VARIANTS = (
    "guo2014:beta=0.0001",
    "guo2014:pet_clusters=2",
    "gaussian-mrf:joint_clusters=2",
    "gaussian-mrf:use_ct=false:clusters=2",
    "fcm:joint_clusters=2",
    "fcm:use_ct=false:clusters=2",
)
_JHA_VARIANTS = (
    "jha2010:beta=0",
    "jha2010:max_windows=0",
    "jha2010:max_classes=5",
    "hmrf-em:classes=2",
    "kupinski:window=0.5",
    "snakes:radius=0.1",
)
PUBLIC = {
    case_set.name: case_set
    for case_set in (
        _make_public_set("lung1", peers_voxel_mm=2),
        _make_public_set("isles"),
        _make_public_set("prostate"),
        _make_public_set("sarcoma", peers_on_pet=True, is_trained_on=True),
        CaseSet("sarcoma-ct", _write_sarcoma_ct_table, peers_voxel_mm=4, is_trained_on=True),
        CaseSet("lung-nodules", SHARED / "data" / "lung-nodules" / "cases.csv"),
        _make_public_set("lung-gtv", peers_voxel_mm=2),
        _make_public_set("lung"),
        _make_public_set("nema"),
        CaseSet("node-clusters", _write_node_cluster_table),
        _make_public_set("lung-sim", group_column="site", variants=_GUO_VARIANTS),
        _make_public_set("liver-sim", variants=_JHA_VARIANTS),
    )
}
