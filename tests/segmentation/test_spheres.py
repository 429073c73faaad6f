"""Plain spherical regions."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import lesionfield as lf
from lesionfield import phantoms
from lesionfield.cli import main
from lesionfield.model.course import Status
from lesionfield.phantoms.anatomy import LIVER
from tests.support.outlines import AXES, CENTRE, make_ct_grid


@pytest.fixture(scope="module")
def lung():
    return phantoms.simulate_lung_pet_ct(size="small")


@pytest.mark.parametrize("axes", AXES)
@pytest.mark.parametrize("spacing_mm", [(1, 1, 1), (5, 1.5, 1.5), (3.3, 4, 4)])
def test_sphere_has_nominal_volume_and_centre_on_any_grid(axes, spacing_mm):
    grid, centre = make_ct_grid(axes, spacing_mm, (40, 40, 40)), CENTRE + np.array([0.7, -1.1, 1.9])
    (lesion,) = lf.measure(lf.Scan(ct=lf.Volume(grid, np.zeros(grid.shape))), sphere=(*centre, 30)).lesions
    assert lesion.measurements.volume_ml == pytest.approx(np.pi / 6 * 3**3, rel=0.01)
    assert lesion.centre_mm == pytest.approx(centre, abs=0.5)


def test_command_measures_and_exports_spheres_that_reload(lung, tmp_path):
    scan, (x, y, z) = phantoms.write_dicom(lung.scan, tmp_path / "scan"), lung.liver
    arguments = ["measure", scan, "--ras", "--sphere", f"{-x},{-y},{z},12", "--sphere", "78,-24,36,10"]
    arguments += ["--export", "rtstruct,seg.nrrd", "-o", tmp_path / "out"]
    assert CliRunner().invoke(main, list(map(str, arguments))).exit_code == 0
    liver, tumour = json.loads((tmp_path / "out/result.json").read_bytes())["lesions"]
    assert (liver["name"], liver["method"], liver["imported"]["sphere"]) == (
        "sphere 1",
        "sphere",
        [x, y, z, 12],
    )
    assert liver["measurements"]["suv_mean"] == pytest.approx(LIVER.suv, rel=0.1)
    assert tumour["measurements"]["suv_mean"] == pytest.approx(10, rel=0.1)
    for result in (lf.load(tmp_path / "out"), lf.replay(tmp_path / "out")):
        assert [lesion.digest for lesion in result.lesions] == [liver["digest"], tumour["digest"]]


def test_sphere_in_lesion_is_carried_and_takes_none_of_its_voxels(lung, tmp_path):
    motion, treated = (
        phantoms.make_rigid_transform((6, -9, 11), (0, 0, 4)),
        phantoms.LUNG_TUMOUR.treated(suv=0.5),
    )
    later = phantoms.simulate_lung_pet_ct(1, size="small", tumours=[treated], motion=motion, day=40)
    scans = [
        phantoms.write_dicom(phantom.scan, tmp_path / name) for name, phantom in (("a", lung), ("b", later))
    ]
    lf.measure(lf.read(scans[0]), lung.truth, sphere=(*lung.click, 16)).save(tmp_path / "baseline")
    lf.follow(tmp_path / "baseline", scans[1], out=tmp_path / "course")
    baseline, visit = lf.load_course(tmp_path / "course").visits
    before, after, tumour = baseline.lesion("sphere 1"), visit.lesion("sphere 1"), visit.lesion("lesion 1")
    assert (visit.status("sphere 1"), after.tracking_id) == (Status.CARRIED, before.tracking_id)
    assert after.centre_mm == pytest.approx(later.click, abs=1.5)
    assert after.measurements.volume_ml == pytest.approx(before.measurements.volume_ml, rel=0.03)
    assert after.measurements.suv_mean / before.measurements.suv_mean == pytest.approx(0.5, abs=0.05)
    assert tumour.mask.mask_on(after.mask.grid)[after.mask.array].all()


def test_sphere_in_liver_changes_no_total_target_or_response(lung, tmp_path):
    scan = lf.read(phantoms.write_dicom(lung.scan, tmp_path / "before"))
    after = phantoms.simulate_lung_pet_ct(1, size="small", tumours=[], day=56)
    later, outcomes = phantoms.write_dicom(after.scan, tmp_path / "after"), []
    for name, sphere in (("plain", None), ("sphere", (*lung.liver, 12))):
        result = lf.measure(scan, lung.truth, sphere=sphere)
        lf.follow(result, later, out=tmp_path / name)
        rows = lf.course_rows(lf.update_course(tmp_path / name, new_lesions=False))
        lf.structures(result, margin=["PTV=5"], out=tmp_path / "plan", overwrite=True)
        target = lf.measure(scan, tmp_path / "plan/rtstruct.dcm", "PTV")
        outcomes.append((rows[1]["percist"], result.totals(), target.totals()))
    assert outcomes[0] == outcomes[1]
    assert outcomes[0][0] == "complete metabolic response"


@pytest.mark.parametrize(
    ("sphere", "code"),
    [
        (None, "nothing-to-measure"),
        ("0,0,0", "bad-sphere"),
        ((0, 0, 0, -5), "bad-sphere"),
        ((0, 0, np.nan, 5), "bad-sphere"),
        ([(0, 0, 0)] * 4, "bad-sphere"),
        ((0, 0, 95, 30), "sphere-outside-scan"),
    ],
)
def test_invalid_sphere_is_rejected(lung, sphere, code):
    with pytest.raises(lf.Refusal) as error:
        lf.measure(lung.scan, sphere=sphere)
    assert error.value.code == code
