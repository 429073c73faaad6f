"""On real scans, ordinary tissue is no lesion, and the faintest real lesions still are."""

import csv

import numpy as np
import pytest
from scipy import ndimage

import lesionfield as lf


def test_click_in_normal_tissue_finds_no_lesion(shared):
    scan = lf.read(shared / "data/scans/pet-ct/dicom", ct="none")
    suv = scan.pet.array
    tissue = np.argwhere((ndimage.maximum_filter(suv, 9) < 2) & (ndimage.minimum_filter(suv, 5) > 0.15))
    for point in scan.grid.to_patient(np.random.default_rng(0).permutation(tissue)[:6]):
        assert not lf.segment(scan, point).found
        assert not lf.segment(scan, point, box=(point - 20, point + 20), method="threshold").found


@pytest.mark.parametrize(("cases", "name"), [("lung", "IA001491"), ("sarcoma", "STS_043")])
def test_faint_tumour_is_detected(shared, cases, name):
    directory = shared / "data/cases" / cases
    rows = csv.DictReader((directory / "cases.csv").read_text("utf-8").splitlines())
    row = next(row for row in rows if row["case"] == name)
    scan = lf.read(pet=directory / row["pet"], ct=directory / row["ct"], pet_units="suv")
    assert lf.segment(scan, tuple(map(float, row["at"].split()))).found


@pytest.mark.parametrize("hu", [(-1100, -960), (-930, -800)], ids=["air", "lung"])
def test_click_in_air_or_normal_lung_finds_no_lesion(shared, hu):
    scan = lf.read(shared / "data/scans/lung-ct/dicom")
    middle = scan.grid.shape[0] // 2
    plane = scan.ct.voxels[middle].astype(np.float32)
    level = ndimage.uniform_filter(plane, 15)
    clear = np.argwhere(
        (level > hu[0]) & (level < hu[1]) & (ndimage.maximum_filter(plane, 15) < -700) & (plane > -1024)
    )
    for row, column in np.random.default_rng(0).permutation(clear)[:4]:
        assert not lf.segment(scan, scan.grid.to_patient((middle, row, column))).found
