"""`structures` on the result's own CT: margins, names, missing slices and structure sets to extend."""

from dataclasses import replace

import numpy as np
import pydicom
import pytest

import lesionfield as lf
from lesionfield.export import write_exports
from lesionfield.export.dicom.values import make_unique_names
from lesionfield.io.labels import read_labels
from lesionfield.planning.margins import parse_margins
from lesionfield.planning.pipeline import build_plan
from lesionfield.planning.skin import segment_body
from tests.support import external_validators
from tests.support.outlines import (
    CENTRE,
    compute_sphere_depth,
    get_voxel_positions,
    has_same_voxels,
    make_ct_grid,
    make_result,
    write_ct,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydicom")


def make_sphere_result(scan, name="GTV", centre=CENTRE):
    return make_result(scan, {name: compute_sphere_depth(scan.grid, 14, centre)})


def measure_growth_mm(inner, outer):
    """Return how far `outer` extends beyond `inner`: right, left, anterior, posterior, inferior, superior."""
    old, new = get_voxel_positions(inner), get_voxel_positions(outer)
    return np.transpose([old.min(axis=0) - new.min(axis=0), new.max(axis=0) - old.max(axis=0)]).ravel()


def get_error_code(function, *arguments, **options):
    with pytest.raises(lf.Refusal) as error:
        function(*arguments, **options)
    return error.value.code


def test_chained_margins_are_rounded_once_in_rtstruct(tmp_path):
    scan = write_ct(tmp_path / "ct", make_ct_grid(spacing_mm=(3, 1, 1), shape=(20, 50, 50)))
    lf.structures(make_sphere_result(scan), margin=["CTV=5", "PTV=5,5,8"], out=tmp_path / "plan")
    gtv, _, ptv = read_labels(tmp_path / "plan/rtstruct.dcm", scan, "all")
    assert measure_growth_mm(gtv.mask, ptv.mask) == pytest.approx([10, 10, 10, 10, 12, 12])


@pytest.mark.parametrize("axes", ["axial", "feet first", "prone", "coronal"])
def test_six_sided_margin_follows_patient_directions(tmp_path, axes):
    scan = write_ct(tmp_path / "ct", make_ct_grid(axes, (1, 1, 1), (40, 40, 40)))
    gtv, ptv = build_plan(make_sphere_result(scan), parse_margins("PTV=1,2,3,5,7,9")).rois
    assert measure_growth_mm(gtv.mask, ptv.mask) == pytest.approx([1, 2, 3, 5, 7, 9])
    assert (ptv.derivation, ptv.flags) == ("margin of 1,2,3,5,7,9 mm", ())


def test_negative_margin_closes_gap_between_lesions_and_ignores_distant_ones(tmp_path):
    scan = write_ct(tmp_path / "ct", make_ct_grid(spacing_mm=(1, 1, 1), shape=(30, 30, 120)))
    spheres = {
        f"n{x}": compute_sphere_depth(scan.grid, 14, np.add(CENTRE, (x, 0, 0))) for x in (-40, -25, 40)
    }
    *lesions, _, closed = build_plan(make_result(scan, spheres), parse_margins(["a=6", "b=-6"])).rois
    assert closed.mask.array[closed.mask.grid.nearest(np.add(CENTRE, (-32.5, 0, 0)))]
    assert closed.volume_ml == pytest.approx(sum(lesion.volume_ml for lesion in lesions), rel=0.1)


@pytest.mark.parametrize("depth_mm", [0, 4])
def test_inside_skin_crops_air_and_couch_but_not_lung(depth_mm):
    grid = make_ct_grid(spacing_mm=(2, 1, 1), shape=(30, 100, 100))
    _, y, x = grid.offsets_mm(CENTRE)
    radius_mm = np.broadcast_to(np.hypot(y, x), grid.shape)
    hu = np.select([radius_mm < 18, radius_mm < 40, np.abs(y - 43) < 1], [-850, 20, 200], -1000)
    result = make_sphere_result(lf.Scan(ct=lf.Volume(grid, hu)), centre=np.add(CENTRE, (0, 28, 0)))
    _, full = build_plan(result, parse_margins("CTV=12")).rois
    _, cropped, ptv = build_plan(result, parse_margins(["CTV=12", "PTV=3"], {"CTV": depth_mm})).rois
    full_mask, cropped_mask = full.mask.mask_on(grid), cropped.mask.mask_on(grid)
    assert radius_mm[full_mask].max() > 45
    assert radius_mm[cropped_mask].max() == pytest.approx(40 - depth_mm, abs=1)
    assert radius_mm[ptv.mask.mask_on(grid)].max() == pytest.approx(43 - depth_mm, abs=1)
    assert (cropped_mask == full_mask)[radius_mm < 39 - depth_mm].all()


def test_real_lung_at_border_of_cropped_ct_is_inside_skin(shared):
    ct = lf.read(shared / "data/scans/lung-ct/dicom/CT").ct
    plane = ct.grid.crop((slice(30, 31), *ct.grid.whole[1:]))
    body = segment_body(ct, plane)[0]
    assert ct.sample(plane)[0, 2, 90] < -700 and body[2, 90] and not body[2, 2]


def test_structure_on_missing_slices_is_rejected(tmp_path):
    slices = [index for index in range(24) if index not in (16, 17, 18)]
    result = make_sphere_result(write_ct(tmp_path / "ct", places=slices))
    lf.structures(result, margin="PTV=3", out=tmp_path / "plan")
    with pytest.raises(lf.Refusal, match='lacks 3 of the slices that "PTV" covers') as error:
        lf.structures(result, margin="PTV=15", out=tmp_path / "other")
    assert error.value.code == "missing-slices" and not (tmp_path / "other").exists()


@pytest.mark.parametrize(
    ("names", "reserved_names", "expected"),
    [
        (["GTV"], ["gtv", "GTV 2"], ["GTV 3"]),
        (["GTV_primary_lung"], ["GTV_primary_lung"], ["GTV_primary_lu 2"]),
        (["GTV_primary_lun"], ["GTV_primary_lun"], ["GTV_primary_lu 2"]),
        (["GTV_primary_lung_L"], ["GTV_primary_lung_R"], ["GTV_primary_lu 2 (GTV_primary_lung_L)"]),
        (["GTV_primary_lung_L", "PTV"], [], ["GTV_primary_lung_L", "PTV"]),
    ],
)
def test_names_differ_in_first_16_characters(names, reserved_names, expected):
    assert make_unique_names(names, reserved_names, 16) == expected


@pytest.mark.parametrize(
    "syntax", [pydicom.uid.ExplicitVRBigEndian, pydicom.uid.DeflatedExplicitVRLittleEndian]
)
def test_add_to_accepts_any_transfer_syntax(tmp_path, syntax):
    scan = write_ct(tmp_path / "ct")
    result = make_sphere_result(scan, "GTV_primary_lung")
    original = pydicom.dcmread(write_exports(result, ["rtstruct"], tmp_path)[0])
    words = np.array([1, 2], "<u2" if syntax.is_little_endian else ">u2")
    list(original.iterall())  # parse the raw elements
    original.add_new("RedPaletteColorLookupTableData", "OW", words.tobytes())
    original.file_meta.TransferSyntaxUID = syntax
    pydicom.dcmwrite(tmp_path / "RS.dcm", original)
    lf.structures(result, add_to=tmp_path / "RS.dcm", out=tmp_path / "plan")
    labels = read_labels(tmp_path / "plan/rtstruct.dcm", scan, "all")
    assert [label.name for label in labels] == ["GTV_primary_lung", "GTV_primary_lu 2"]
    assert all(has_same_voxels(label.mask, result.lesions[0].mask) for label in labels)
    assert pydicom.dcmread(tmp_path / "plan/rtstruct.dcm").RedPaletteColorLookupTableData == b"\1\0\2\0"
    assert external_validators.get_dciodvfy_errors(tmp_path / "plan/rtstruct.dcm") == []


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"margin": ["PTV=1", "PTV=2"]}, "same-name"),
        ({"margin": "PTV=1", "inside_skin": "CTV"}, "bad-margin"),
        ({"margin": "PTV=1", "inside_skin": "PTV=-3"}, "bad-margin"),
        ({"margin": {"PTV": ()}}, "bad-margin"),
        ({"margin": "core=-9"}, "empty-margin"),
        ({"margin": ["core=-9", "PTV=3"]}, "empty-margin"),
        ({"margin": "PTV=5,5,8"}, "oblique-margin"),
        ({"series": "2"}, "needs-onto"),
        ({"onto": "ct.nii.gz", "series": "2"}, "no-such-series"),
    ],
)
def test_invalid_options_are_rejected(tmp_path, options, code):
    result = make_sphere_result(write_ct(tmp_path / "ct", make_ct_grid("oblique")))
    assert get_error_code(lf.structures, result, out=tmp_path / "plan", **options) == code


def test_unsuitable_inputs_are_rejected(tmp_path):
    scan = write_ct(tmp_path / "ct")
    result, image = make_sphere_result(scan), replace(scan.ct, series=None)
    (rtstruct,) = write_exports(result, ["rtstruct"], tmp_path)
    pet_result, nifti_result = (make_sphere_result(lf.Scan(**{key: image})) for key in ("pet", "ct"))
    assert get_error_code(build_plan, replace(result, lesions=()), []) == "nothing-to-export"
    assert get_error_code(build_plan, pet_result, parse_margins("PTV=3", "PTV")) == "skin-needs-ct"
    assert get_error_code(build_plan, nifti_result, [], add_to=rtstruct) == "export-needs-dicom"
    assert get_error_code(build_plan, result, [], onto=rtstruct) == "no-planning-ct"
