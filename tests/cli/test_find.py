import json
from dataclasses import replace

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from click.testing import CliRunner

import lesionfield as lf
from lesionfield import phantoms
from lesionfield.cli import main
from lesionfield.model import Volume
from tests.support.cohorts import make_sphere_mask, write_image, write_scan

LEFT_ML, RIGHT_ML = make_sphere_mask(-20, 8).sum() * 0.008, make_sphere_mask(20, 6).sum() * 0.008


@pytest.fixture
def scan(tmp_path):
    write_scan(tmp_path, "a")
    return lf.read(pet=tmp_path / "a.nii.gz", pet_units="suv")


def get_volumes_ml(candidates):
    return [getattr(item, "measurements", item).volume_ml for item in candidates]


def test_find_on_real_body_writes_complete_result(tmp_path, shared):
    dicom, output_directory = shared / "data/scans/pet-ct/dicom", tmp_path / "out"

    run = CliRunner().invoke(main, ["find", str(dicom), "--export", "rtstruct", "-o", str(output_directory)])

    record, loaded = json.loads((output_directory / "result.json").read_text()), lf.load(output_directory)
    assert (
        run.exit_code == 0
        and "is set aside (bladder)" in run.stdout
        and "No person has reviewed" in run.stdout
    )
    assert {item["reason"] for item in record["normal_uptake"]} == {"brain", "heart", "kidney", "bladder"}
    mask = sitk.ReadImage(output_directory / "mask.nii.gz")
    mask_ml = np.count_nonzero(sitk.GetArrayViewFromImage(mask)) * np.prod(mask.GetSpacing()) / 1000
    assert record["totals"]["volume_ml"] == pytest.approx(mask_ml) and record["totals"]["reviewed"] is False
    assert 1.5 < record["liver"]["suv_mean"] < 2.5 and loaded.scan.ct and "hu_mean" in loaded.rows()[0]
    assert [item.digest for item in lf.replay(output_directory).lesions] == [
        item.digest for item in loaded.lesions
    ]
    exported = lf.measure(loaded.scan, output_directory / "rtstruct.dcm", "all")
    assert get_volumes_ml(exported.lesions) == pytest.approx(get_volumes_ml(loaded.lesions), rel=0.02)
    page = (output_directory / "report.html").read_text("utf-8")
    assert page.index("Whole body") < page.index("Liver: SUVmean") < page.index("Set aside as normal uptake")
    assert str(loaded.scan.series_in_use[0].day) in page


def test_find_applies_rule_and_minimum_volume(scan):
    phantom = phantoms.simulate_lung_pet_ct(size="small").scan
    percist = lf.find(phantom, rule="PERCIST")

    liver = percist.references.liver
    assert percist.search.threshold_suv == 1.5 * liver.suv_mean + 2 * liver.suv_sd
    assert percist.lesions[0].measurements.suv_min == pytest.approx(percist.search.threshold_suv, abs=0.05)
    assert get_volumes_ml(lf.find(scan, min_ml=RIGHT_ML).lesions) == pytest.approx([LEFT_ML, RIGHT_ML])
    faint = replace(scan, pet=Volume(scan.pet.grid, scan.pet.array / 2))
    assert lf.find(faint).totals() == {"volume_ml": 0, "tlg_g": 0, "reviewed": False}


def test_set_aside_and_bring_back_survive_saving(tmp_path, scan):
    result = lf.find(scan, min_ml=0.5)
    lf.set_aside(result, "lesion 1").save(tmp_path / "out")

    stored = lf.load(tmp_path / "out")

    assert [item.name for item in stored.lesions] == ["lesion 2"] and stored.normal_uptake[0].reason == "user"
    assert stored.totals()["volume_ml"] == pytest.approx(RIGHT_ML)
    assert lf.bring_back(stored, "lesion 1").rows() == result.rows()


def test_find_splits_lesion_from_adjacent_excluded_organ_at_suv_minimum(tmp_path):
    z, y, x = np.mgrid[-20:21:2, -20:21:2, -40:41:2]
    organ, tumour = (np.exp(-((x - at) ** 2 + y**2 + z**2) / 130) for at in (-14, 14))
    write_image(tmp_path / "pet.nii.gz", (30 * organ + 12 * tumour).astype(np.float32))
    write_image(tmp_path / "organs.nii.gz", make_sphere_mask(-14, 12).astype(np.uint8))
    scan = lf.read(pet=tmp_path / "pet.nii.gz", pet_units="suv")

    (unsplit,), result = lf.find(scan).lesions, lf.find(scan, exclude=tmp_path / "organs.nii.gz")

    (lesion,), (normal,) = result.lesions, result.normal_uptake
    assert lesion.measurements.volume_ml + normal.volume_ml == pytest.approx(unsplit.measurements.volume_ml)
    assert lesion.measurements.suv_max == pytest.approx(12, abs=0.1) and normal.reason == "excluded"
    assert [flag.code for flag in lesion.flags] == ["joins-normal-uptake"]
    assert get_volumes_ml(lf.replay(result.save(tmp_path / "out")).lesions) == get_volumes_ml([lesion])


def test_exclude_uses_only_normal_organs_of_totalsegmentator_map(tmp_path, scan):
    (tmp_path / "organs").mkdir()
    for name, mask in {
        "spleen": make_sphere_mask(-20, 9),
        "kidney_left": make_sphere_mask(20, 7),
        "brain": make_sphere_mask(99, 1),
    }.items():
        write_image(tmp_path / f"organs/{name}.nii.gz", mask.astype(np.uint8))
    image = nibabel.load(tmp_path / "a-truth.nii.gz")
    table = '<Label Key="1" Red="1"><![CDATA[spleen]]></Label>'
    table += '<Label Key="2" Red="0"><![CDATA[kidney_right]]></Label>'
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension(0, table.encode()))
    nibabel.save(image, tmp_path / "total.nii.gz")

    for source in ("organs", "total.nii.gz"):
        result = lf.find(scan, min_ml=0.5, exclude=tmp_path / source)
        assert get_volumes_ml(result.lesions) + get_volumes_ml(result.normal_uptake) == pytest.approx(
            [LEFT_ML, RIGHT_ML]
        )
        assert len(result.lesions) == 1


def test_tumour_in_unnamed_organ_label_is_not_excluded(shared):
    directory = shared / "data/scans/misread"
    scan = lf.read(pet=directory / "liver-tumour-pet.nii.gz", pet_units="suv")

    result = lf.find(scan, exclude=directory / "unnamed-organ-map.nii.gz")

    assert get_volumes_ml(result.lesions) == pytest.approx([4.1], abs=0.05)
    assert len(result.normal_uptake) == 2


def test_find_rejects_invalid_input(tmp_path, scan):
    blocks = np.random.default_rng(0).permutation(54).reshape(3, 3, 6).astype(np.uint8)
    labels = blocks.repeat(7, 0).repeat(7, 1).repeat(7, 2)[..., :41]
    write_image(tmp_path / "anatomy.nii.gz", labels)
    attempts = {
        "no-suv": lambda: lf.find(lf.read(pet=tmp_path / "a.nii.gz")),
        "unknown-rule": lambda: lf.find(scan, rule="41%"),
        "bad-min-ml": lambda: lf.find(scan, min_ml=-1),
        "no-liver": lambda: lf.find(scan, rule="percist"),
        "whole-anatomy-excluded": lambda: lf.find(scan, exclude=tmp_path / "anatomy.nii.gz"),
        "no-such-lesion": lambda: lf.bring_back(lf.find(scan, min_ml=0.5), "lesion 1"),
    }
    for code, attempt in attempts.items():
        with pytest.raises(lf.Refusal) as caught:
            attempt()
        assert caught.value.code == code


def test_result_renders_in_notebook(scan):
    result = lf.find(scan, min_ml=0.5)
    renamed = lf.segment(scan, (20, 0, 0), method="isocontour", name="<b>")

    assert result._repr_html_().count("<img") == 1 and "lesion 2" in result._repr_html_()
    assert "<img" in renamed._repr_html_() and "<b>" not in renamed._repr_html_()
    assert [(row["suv_max"], round(row["centre_x_mm"])) for row in result.rows()] == [(10, -20), (6, 20)]
