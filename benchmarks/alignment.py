"""The residual error of `--register` at the lesion. Run as `python -m benchmarks.alignment`."""

from dataclasses import replace

import numpy as np

import lesionfield as lf
from benchmarks.cases import PUBLIC
from benchmarks.pages import DOCS, format_markdown_table, replace_marked_section
from benchmarks.timing import SHARED
from lesionfield import phantoms
from lesionfield.model import Point
from lesionfield.registration import align_pet


def compute_residual_mm(scan: lf.Scan, click: Point, transform: np.ndarray) -> np.ndarray:
    """Displace `scan.pet` by `transform`, register it, and return the error at `click` (NaN if refused)."""
    try:
        displaced = replace(scan, pet=replace(scan.pet, grid=scan.pet.grid.moved(transform)))
        aligned = align_pet(displaced, click)
    except lf.Refusal:
        return np.full(3, np.nan)
    return aligned.pet.grid.to_patient(scan.pet.grid.to_index(click)) - click


def main() -> None:
    """Tabulate the errors relative to the scanner's alignment and to the undisplaced PET's registration."""
    rng, phantom = np.random.default_rng(0), phantoms.simulate_lung_pet_ct()
    sets = {
        "Phantom, 5 moves": [(phantom.scan, phantom.click)] * 5,
        "A real whole PET and a part of its CT, 5 moves": [
            (lf.read(SHARED / "data/scans/pet-ct/dicom"), (58.6, 16.4, -773.4))
        ]
        * 5,
        "26 real sarcomas, cropped to the tumour": [
            (scan, row.prompt.click) for _, scan, row in PUBLIC["sarcoma"].iter_lesions()
        ],
    }
    rows = []
    for name, pairs in sets.items():
        errors = []
        for scan, click in pairs:
            transform = phantoms.make_rigid_transform(rng.uniform(-300, 300, 3), rng.uniform(-5, 5, 3), click)
            displaced_error, undisplaced_error = (
                compute_residual_mm(scan, click, candidate) for candidate in (transform, np.eye(4))
            )
            errors.append(np.linalg.norm([displaced_error, displaced_error - undisplaced_error], axis=1))
        scanner, shift = (
            f"{np.nanmedian(e):.1f} mm (worst {np.nanmax(e):.1f})" for e in np.transpose(errors)
        )
        rows.append([name, str(np.isnan(errors)[:, 0].sum()), scanner, shift])
    headers = ("Pairs", "Refused", "From the scanner's alignment", "From that found for the unmoved PET")
    print(text := format_markdown_table(headers, rows))
    replace_marked_section(DOCS / "how-to/register.md", "alignment", text)


if __name__ == "__main__":
    main()
