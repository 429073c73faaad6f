"""A small PET/CT patient with two visits, and a node that only records what it is sent."""

from pathlib import Path

import pydicom
import pytest

from lesionfield import phantoms
from lesionfield.api import send


@pytest.fixture(scope="session")
def scans(tmp_path_factory):
    """DICOM directories: `before`, its `retest`, `after` therapy, the same with `psma`, and a `stranger`."""
    directory = tmp_path_factory.mktemp("scans")
    treated = [phantoms.LUNG_TUMOUR.treated(diameter=0.8, suv=0.5)]
    options = {
        "before": {},
        "retest": {"day": 2},
        "after": {"day": 56, "tumours": treated},
        "psma": {"day": 56, "tumours": treated},
        "stranger": {"patient": "OTHER-PHANTOM"},
    }
    for seed, (name, keywords) in enumerate(options.items()):
        scan = phantoms.simulate_lung_pet_ct(seed, size="small", **keywords).scan
        phantoms.write_dicom(scan, directory / name)
    for path in filter(Path.is_file, (directory / "psma").rglob("*")):
        if (dataset := pydicom.dcmread(path)).Modality == "PT":
            dataset.RadiopharmaceuticalInformationSequence[0].Radiopharmaceutical = "PSMA-1007"
            dataset.save_as(path)
    return directory


@pytest.fixture
def sent_files(monkeypatch):
    """The files that `send` has admitted. Nothing reaches the network."""
    files = []
    monkeypatch.setattr(send, "store_files", lambda paths, *_: files.extend(paths) or [])
    return files
