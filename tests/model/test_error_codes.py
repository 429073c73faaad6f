"""The error codes of the model, of mask import and of measurement."""

import numpy as np
import pytest

import lesionfield as lf
from lesionfield.io.labels import read_labels, read_truth
from lesionfield.io.labels.dicom import read_structure_set
from lesionfield.io.labels.selection import Structure, select_structures
from lesionfield.io.markups import read_points, resolve_box
from lesionfield.measurement import adc_map, measure_lesion
from lesionfield.measurement.agreement import compute_agreement
from lesionfield.model import BImage, Grid, Prompt, Scan, Volume
from lesionfield.model.coordinates import normalise_prompt, parse_prompt

GRID = Grid((4, 5, 6), (1, 1, 1))
ONES, ZEROS = (Volume(GRID, np.full(GRID.shape, value)) for value in (1, 0))
SCAN = Scan(ct=ZEROS)
REGISTERED = Scan(pet=ONES, ct=ZEROS, pet_motion=np.eye(4))
STRUCTURES = [Structure(1, "a", None), Structure(2, "a", None), Structure(3, "b", None, is_empty=True)]

TRIGGERS = {
    "bad-box": lambda: parse_prompt(SCAN, "1,1,1", box="1,1,1"),
    "bad-coordinates": lambda: parse_prompt(SCAN, "1,1,1", coordinates="xyz"),
    "bad-point": lambda: parse_prompt(SCAN, "1,1"),
    "bad-prompt": lambda: normalise_prompt(Prompt(box=((0, 0, 0),) * 3)),
    "empty-box": lambda: Prompt(box=((9, 9, 9), (20, 20, 20))).box_window(GRID),
    "no-such-b": lambda: SCAN.b_image(800),
    "not-finite": lambda: Volume(GRID, np.full(GRID.shape, np.nan)).read(GRID.whole),
    "bad-drawn-on": lambda: read_labels(ONES, REGISTERED, drawn_on="mri"),
    "empty-mask": lambda: read_labels(ZEROS, SCAN),
    "not-labels": lambda: read_labels(Volume(GRID, ONES.array / 2), SCAN),
    "outline-outside-scan": lambda: read_truth(Volume.from_numpy(ONES.array, (1, 1, 1), (50, 0, 0)), SCAN),
    "no-such-file": lambda: read_labels("absent.nii", SCAN),
    "mask-is-folder": lambda: read_labels(".", SCAN),
    "not-a-mask": lambda: read_labels("notes.txt", SCAN),
    "not-a-structure-set": lambda: read_structure_set("notes.txt"),
    "empty-structure": lambda: select_structures(STRUCTURES, "b"),
    "structures-share-name": lambda: select_structures(STRUCTURES, "a"),
    "markups-as-voxels": lambda: read_points("point.csv", "voxel"),
    "no-markups": lambda: resolve_box("point.csv", "lps"),
    "not-markups": lambda: read_points("notes.txt", "lps"),
    "empty-outline": lambda: measure_lesion(SCAN, ZEROS),
    "empty-truth": lambda: compute_agreement(ONES, GRID, ZEROS),
    "single-b-value": lambda: adc_map([BImage(0, ONES, "0")]),
    "different-grids": lambda: lf.read(dwi=[ONES, ONES.crop(np.s_[:2, :, :])], b_values=(0, 800)),
}


@pytest.mark.parametrize("code", TRIGGERS)
def test_invalid_input_raises_its_code(tmp_path, monkeypatch, code):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("not a mask, but long enough to look for tags in\n" * 9)
    (tmp_path / "point.csv").write_text("label,l,p,s\na,1,2,3\n")
    with pytest.raises(lf.Refusal) as error:
        TRIGGERS[code]()
    assert error.value.code == code
