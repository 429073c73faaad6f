"""Bad input to segmentation, measurement and the viewer raises a `Refusal` with a stable code."""

import shutil
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import pytest
from pydicom import Dataset

import lesionfield as lf
from lesionfield import phantoms
from lesionfield.io.arrays import _build_label_map
from lesionfield.io.labels.seg import _get_functional_group
from lesionfield.loopback import open_listener
from lesionfield.measurement import references
from lesionfield.model import Inputs, Volume
from lesionfield.model.lesion import MAX_LESIONS
from lesionfield.viewer.comparison import read_upload
from lesionfield.viewer.display import get_plane_grid
from lesionfield.viewer.workspace import Workspace
from tests.support.consistency import BOX, CLICK, get_error_code, segment_tumour
from tests.support.viewer import Editor

FAR_POINT = np.add(CLICK, (90, 0, 0)).tolist()


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A directory with a PET/CT in `scan`, a `result` with one lesion, and a `course` on a later scan."""
    directory = tmp_path_factory.mktemp("project")
    for day, name in enumerate(("scan", "later")):
        phantoms.write_dicom(phantoms.simulate_lung_pet_ct(day, size="small", day=day).scan, directory / name)
    segment_tumour(directory / "scan", name="lesion 1").save(directory / "result")
    lf.follow(directory / "result", directory / "later", out=directory / "course")
    return directory


def run_threshold(scan=None, **settings):
    lf.segment(scan or lf.read("scan"), CLICK, box=BOX, method="threshold", settings=settings)


def replace_ct(transform):
    """Return the scan with `transform` applied to its CT."""
    scan = lf.read("scan")
    return lf.read(pet=scan.pet, ct=transform(scan.ct), pet_units="suv")


def edit_result(kind, **fields):
    Editor("result")(kind, **fields)


def open_viewer(source, output_directory=None, **inputs):
    return Workspace(Inputs((source,), **inputs), output_directory)


def open_viewer_over_mask(directory):
    shutil.copy("result/mask.nii.gz", directory)
    open_viewer("scan", directory)


def listen_twice():
    with open_listener(0) as listener:
        open_listener(listener.getsockname()[1])


def read_frame_without_position():
    dataset = Dataset()
    dataset.PerFrameFunctionalGroupsSequence, dataset.SharedFunctionalGroupsSequence = [Dataset()], []
    _get_functional_group(dataset, 0, "PlanePositionSequence")


def segment_too_many():
    requests = [lf.Request(f"{n}", lf.Prompt((CLICK,))) for n in range(MAX_LESIONS + 1)]
    lf.segment_many(lf.read("scan"), requests)


def rename_to_existing():
    course = lf.load_course("course")
    baseline, *later = course.visits
    (lesion,) = baseline.result.lesions
    other = replace(lesion, request=replace(lesion.request, name="node"))
    baseline = replace(baseline, result=replace(baseline.result, lesions=(lesion, other)))
    replace(course, visits=(baseline, *later)).renamed("lesion 1", "node")


def load_with_mask(array):
    image = nibabel.load("result/mask.nii.gz")
    nibabel.save(nibabel.Nifti1Image(array(np.asarray(image.dataobj)), image.affine), "result/mask.nii.gz")
    lf.load("result")


def follow_ct_with_liver_point():
    baseline = lf.segment(lf.read("scan", pet="none"), CLICK, box=BOX, method="threshold")
    lf.follow(baseline, lf.read("later", pet="none"), liver={1: CLICK})


def compare_unidentified_modalities():
    scan = lf.read("scan")
    images = (lf.read(ct=scan.ct), lf.read(pet=scan.pet, pet_units="suv"))
    lf.repeatability(*(lf.measure(image, sphere=(*CLICK, 20)) for image in images))


CASES = {
    "bad-setting": lambda: run_threshold(percent="high"),
    "detached-voxels": lambda: read_upload(lf.read("scan"), "mask.mhd", b"ElementDataFile = mask.raw\n"),
    "edited-in-place": lambda: open_viewer("course", Path("copy")),
    "far-from-lesions": lambda: Editor("result")(
        "stroke", points=[FAR_POINT], radius_mm=3, erase=False, normal=(0, 0, 1), lesion=None
    ),
    "find-registered": lambda: lf.find(
        replace(scan := lf.read("scan"), inputs=replace(scan.inputs, register=True))
    ),
    "flat-image": lambda: lf.segment(
        lf.read(ct=Volume((ct := lf.read("scan").ct).grid, np.full(ct.grid.shape, -1000.0))), CLICK
    ),
    "name-taken": rename_to_existing,
    "no-node": lambda: open_viewer("result").planner.send_structures(lf.load("result"), ""),
    "no-such-edit": lambda: edit_result("polish"),
    "no-such-point": lambda: edit_result("point", **{"from": FAR_POINT, "to": None}),
    "no-such-scan": lambda: open_viewer("result").use_scan(10**9).__enter__(),
    "no-such-slice": lambda: get_plane_grid(lf.read("scan").grid, 0, 10**6),
    "no-sul": lambda: references.sul_in_sphere(replace_ct(lambda ct: ct), CLICK),
    "no-worklist": lambda: open_viewer("result").review_case("a", None),
    "nothing-there": lambda: edit_result("outside", point=FAR_POINT),
    "options-with-result": lambda: open_viewer("result", pet_units="suv"),
    "outside-ct": lambda: lf.segment(replace_ct(lambda ct: ct.crop(np.s_[0:4, :, :])), CLICK),
    "overlapping-lesions": lambda: _build_label_map(
        (result := lf.load("result")).scan, dict.fromkeys((1, 2), result.lesions[0].mask)
    ),
    "port-taken": listen_twice,
    "reference-without-pet": follow_ct_with_liver_point,
    "seg-without-geometry": read_frame_without_position,
    "sphere-outside-pet": lambda: references.sphere_at(scan := lf.read("scan"), scan.pet.grid.origin, 30),
    "threshold-needs-adc": lambda: run_threshold(adc=1.2),
    "threshold-needs-suv": lambda: run_threshold(lf.read("scan", pet="none"), suv=4),
    "too-many-lesions": segment_too_many,
    "two-thresholds": lambda: run_threshold(suv=4, percent=50),
    "unknown-setting": lambda: run_threshold(precent=50),
    "unknown-subjects": compare_unidentified_modalities,
    "unusable-mask": lambda: load_with_mask(lambda labels: labels * np.float32(0.5)),
    "would-replace": lambda: open_viewer_over_mask(Path.cwd()),
}


@pytest.mark.parametrize("code", CASES)
def test_bad_input_raises_error_code(project, tmp_path, monkeypatch, code):
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "copy"))
    assert get_error_code(CASES[code]) == code
