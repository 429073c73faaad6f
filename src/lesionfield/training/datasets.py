"""Loads the public scans that the shipped weights are trained on, and assigns the sarcomas to folds."""

import csv
import tarfile
import tempfile
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from lesionfield.io.labels import read_truth
from lesionfield.model import Inputs, Scan
from lesionfield.model.modalities import MODALITIES
from lesionfield.segmentation.scans import open_scan
from lesionfield.training.scenes.anatomy import Host, build_host
from lesionfield.training.scenes.real_lesion import RealLesion

FOLD_COUNT = 3
SARCOMA_TABLE = Path("cases", "sarcoma", "cases.csv")

# For each CT: whether it is contrast-enhanced, and the side (1 left, -1 right) that has a large tumour.
_CHESTS = {
    "chest-dx-a0001": (False, 1),
    "chest-lidc-0001": (True, 0),
    "chest-lidc-0002": (False, 0),
    "chest-lidc-0003": (True, 0),
    "chest-lidc-0314": (False, -1),
    "chest-nlst-101287": (False, 0),
    "chest-r01-001": (True, 0),
}
_ABDOMENS = {"abdomen-crlm-1004": (True, 0), "abdomen-crlm-1006": (True, 0)}

Row = dict[str, str]


@dataclass(frozen=True)
class Datasets:
    """The real scans in memory.

    Attributes:
        chests: Whole CTs in which lesions are synthesised.
        abdomens: Likewise.
        lung_cancers: CT crops, each with the mask of its tumour.
        sarcomas: On PET/CT.
        infarcts: On DWI.
        prostate_lesions: On ADC maps.
    """

    chests: list[Host]
    abdomens: list[Host]
    lung_cancers: list[Host]
    sarcomas: list[RealLesion]
    infarcts: list[RealLesion]
    prostate_lesions: list[RealLesion]


def assign_folds(table: Path) -> dict[str, int]:
    """Return the cross-validation fold of each case in a table, assigned round-robin in order of name."""
    return {
        name: index % FOLD_COUNT for index, name in enumerate(sorted(row["case"] for row in _read(table)))
    }


def load_datasets(data_directory: Path, executor: Executor) -> Datasets:
    """Read the scans under `data_directory`, which is laid out as the model card describes."""
    training, sarcoma_table = data_directory / "training", data_directory / SARCOMA_TABLE
    with tempfile.TemporaryDirectory() as name:
        extracted = Path(name)

        def submit[T](load: Callable[[Path, Row], T], table: Path) -> Callable[[], list[T]]:
            return partial(list, executor.map(partial(load, table.parent), _read(table)))

        def submit_archive[T](load: Callable[[Path, Row], T], stem: str) -> Callable[[], list[T]]:
            with tarfile.open(training / f"{stem}.tar.xz") as archive:
                archive.extractall(extracted, filter="data")
            return submit(load, extracted / stem / "cases.csv")

        chests, abdomens = (
            executor.map(partial(_load_host, training), hosts, hosts.values())
            for hosts in (_CHESTS, _ABDOMENS)
        )
        sarcomas, folds = submit(_load_lesion, sarcoma_table), assign_folds(sarcoma_table)
        infarcts, prostate_lesions = (submit_archive(_load_lesion, stem) for stem in ("isles", "prostate"))
        lung_cancers = submit_archive(_load_lung_cancer, "radiogenomics")
        return Datasets(
            list(chests),
            list(abdomens),
            lung_cancers(),
            [
                replace(lesion, fold=folds[row["case"]])
                for lesion, row in zip(sarcomas(), _read(sarcoma_table), strict=True)
            ],
            infarcts(),
            prostate_lesions(),
        )


def _read(table: Path) -> list[Row]:
    with table.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def _open_row(directory: Path, row: Row) -> Scan:
    paths = {key: str(directory / row[key]) for key in MODALITIES if key in row}
    return open_scan(Inputs(**paths))  # type: ignore[arg-type]


def _load_host(directory: Path, name: str, properties: tuple[bool, int]) -> Host:
    ct = _open_row(directory, {"ct": f"{name}.nii.gz"}).primary_image()
    return build_host(ct, *properties, is_chest=name in _CHESTS)


def _load_lung_cancer(directory: Path, row: Row) -> Host:
    scan = _open_row(directory, row)
    loose, tight = (
        read_truth(str(directory / row[key]), scan).mask_on(scan.grid) for key in ("truth", "tight")
    )
    return build_host(scan.primary_image(), is_enhanced=True, tumour_masks=(loose, tight))


def _load_lesion(directory: Path, row: Row) -> RealLesion:
    scan = _open_row(directory, row)
    return RealLesion.extract(scan, read_truth(str(directory / row["truth"]), scan))
