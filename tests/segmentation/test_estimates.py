"""Clicks on nothing, neighbours and corrections, with the real methods."""

import numpy as np
import pytest
from scipy import ndimage

import lesionfield as lf
from lesionfield import phantoms
from lesionfield.model import Modality
from lesionfield.segmentation import auto
from lesionfield.segmentation.registry import METHODS
from lesionfield.segmentation.runner import SegmentationPipeline

NORMAL_LIVER = phantoms.LIVER_SATELLITE.centre


@pytest.fixture(scope="module")
def healthy_liver():
    return phantoms.simulate_liver_dwi(tumours=(phantoms.LIVER_METASTASIS,)).scan


@pytest.mark.parametrize("method", [name for name, row in METHODS.items() if Modality.DWI in row.modalities])
def test_no_method_measures_normal_liver(method, healthy_liver):
    box = None if method == "auto" else [np.subtract(NORMAL_LIVER, 22), np.add(NORMAL_LIVER, 22)]
    lesion = lf.segment(healthy_liver, NORMAL_LIVER, box=box, method=method)
    assert (lesion.found, lesion.measurements.as_dict()) == (False, {})


def test_point_in_lesion_recovers_missed_click(healthy_liver):
    tumour = phantoms.LIVER_METASTASIS.centre
    corrected, direct = (lf.segment(healthy_liver, at) for at in ([NORMAL_LIVER, tumour], tumour))
    assert corrected.measurements.volume_ml == pytest.approx(direct.measurements.volume_ml, rel=0.1)
    assert "insisted" in [flag.code for flag in corrected.flags]


def test_only_adjacent_lesions_are_resegmented_with_neighbour_clicks(monkeypatch):
    lung, calls, outline = phantoms.simulate_lung_pet_ct(size="small"), [], auto.outline

    def record_call(scan, prompt, settings, *, neighbours):
        calls.append((prompt.click, neighbours))
        return outline(scan, prompt, settings, neighbours=neighbours)

    monkeypatch.setattr(auto, "outline", record_call)
    first, second, far = (-84, 24, 36), (-72, 24, 36), phantoms.LUNG_NODULE.centre
    lf.segment_many(lung.scan, [lf.Request(str(at), lf.Prompt((at,))) for at in (first, second, far)])
    assert sorted(calls) == [(first, ()), (first, (second,)), (second, ()), (second, (first,)), (far, ())]


def test_other_reading_is_rejected_for_unlearned_method():
    lung = phantoms.simulate_lung_pet_ct(size="small")
    with pytest.raises(lf.Refusal) as error:
        lf.segment(lung.scan, lung.click, box=lung.box, method="fcm", other_reading=True)
    assert error.value.code == "no-other-reading"


@pytest.mark.parametrize("method", ["auto", "guo2014"])
def test_point_on_real_tumour_changes_one_component_monotonically(shared, method):
    scan, click = lf.read(shared / "data/scans/pet-ct/dicom"), (58.6, 16.4, -773.4)
    box = None if method == "auto" else ((-17.8, -61.9, -868.2), (158.8, 102.2, -724.5))
    grid, outliner = scan.grid.crop(scan.grid.window_round(click, 170)), SegmentationPipeline(scan)

    def segment_mask(prompt):
        return outliner.run([lf.Request("a", prompt, method)]).lesions[0].mask.mask_on(grid)

    prompt = lf.Prompt((click,), box=box)
    before = segment_mask(prompt)
    row = np.argwhere(before)[before.sum() // 2] * (1, 1, 0)
    last = np.flatnonzero(before[row[0], row[1]])[-1]
    inside, outside = (tuple(grid.to_patient(np.add(row, (0, 0, last + offset)))) for offset in (-4, 6))
    for point, erase in ((inside, False), (outside, True)):
        np.testing.assert_array_equal(segment_mask(prompt.then(lf.PointEdit(point, erase))), before)
    for point, erase in ((inside, True), (outside, False)):
        after = segment_mask(prompt.then(lf.PointEdit(point, erase)))
        changed = before ^ after
        assert changed[grid.nearest(point)]
        assert (after[changed] != erase).all()
        assert ndimage.label(changed)[1] == 1
        assert changed.sum() < 0.25 * before.sum()
