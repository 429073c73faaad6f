import itertools
import json

import numpy as np
import pytest
import SimpleITK as sitk
from click.testing import CliRunner
from medpy import metric

import lesionfield as lf
from lesionfield.cli import main
from lesionfield.export import write_exports
from tests.support.external_validators import to_itk_image
from tests.support.outlines import CENTRE, compute_sphere_depth, make_ct_grid, make_result, write_ct


def test_measures_match_medpy(tmp_path):
    grid = make_ct_grid()
    masks = [
        compute_sphere_depth(grid, 24, CENTRE + np.array([3, 0, 0])) > 0,
        compute_sphere_depth(grid, 28) > 0,
    ]
    for name, mask in zip("ab", masks, strict=True):
        sitk.WriteImage(to_itk_image(lf.Volume(grid, mask)), tmp_path / f"{name}.nrrd")
    arguments = ["compare", tmp_path / "a.nrrd", tmp_path / "b.nrrd", "--json", "-o", tmp_path / "both.png"]
    scores = json.loads(CliRunner().invoke(main, list(map(str, arguments))).stdout)
    assert scores["dice"] == pytest.approx(metric.dc(*masks))
    assert scores["hausdorff95_mm"] == pytest.approx(metric.hd95(*masks, grid.spacing_mm))
    assert scores["centre_distance_mm"] == pytest.approx(3, abs=0.1)
    assert (tmp_path / "both.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("with_scan", [False, True])
def test_identical_lesions_agree_across_formats(tmp_path, with_scan):
    scan = write_ct(tmp_path / "ct")
    result = make_result(
        scan,
        {
            "lesion 1": compute_sphere_depth(scan.grid, 20, CENTRE - 11),
            "lesion 2": compute_sphere_depth(scan.grid, 14, CENTRE + 12),
        },
    )
    labels = sum(
        lesion.mask.mask_on(scan.grid).astype("u1") * n for n, lesion in enumerate(result.lesions, 1)
    )
    outlines = [
        *write_exports(result, ["rtstruct", "seg"], tmp_path),
        to_itk_image(lf.Volume(scan.grid, labels)),
        result,
    ]
    for a, b in itertools.product(outlines, repeat=2):
        assert lf.compare(a, b, scan=scan if with_scan else None)["dice"] == 1


def test_roi_selects_structures_and_overlapping_ones_are_united(shared):
    rs, truth = shared / "data/scans/pet-ct/dicom/RS", shared / "data/cases/sarcoma/STS_001/truth.nii.gz"
    assert lf.compare(rs, truth, roi="GTV_Mass")["dice"] > 0.99
    both = lf.compare(rs, rs, roi=["GTV_Mass", "all"])
    assert both["true_positive_fraction"] == pytest.approx(
        both["volume_ml"] / both["truth_volume_ml"], abs=0.01
    )
    assert both["truth_volume_ml"] > both["volume_ml"] == pytest.approx(366, rel=0.02)
    for b, roi, code in [
        (truth, None, "several-structures"),
        (truth, "GTV", "no-such-structure"),
        (shared / "data/scans/lung-ct/dicom/RS", "all", "another-frame-of-reference"),
    ]:
        with pytest.raises(lf.Refusal) as raised:
            lf.compare(rs, b, roi=roi)
        assert raised.value.code == code
