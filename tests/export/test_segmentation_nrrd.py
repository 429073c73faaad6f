"""3D Slicer's segmentation file, read back by ITK and by `measure`."""

from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk

import lesionfield as lf
from lesionfield.model.palette import get_label_colour
from tests.support.outlines import CENTRE, compute_sphere_depth, make_ct_grid, make_result

NAMES = ("Ödem: links", r"GTV\n:=1")


@pytest.mark.parametrize(("distance_mm", "layer_count"), [(14, 1), (2, 2)])
def test_segments_retain_names_colours_layers_and_voxels(tmp_path, distance_mm, layer_count):
    grid = make_ct_grid("oblique").flipped([1])
    scan = lf.read(pet=lf.Volume(grid, np.ones(grid.shape)))
    depths = [compute_sphere_depth(grid, 14), compute_sphere_depth(grid, 9, CENTRE + distance_mm)]
    first, second = make_result(scan, dict(zip(NAMES, depths, strict=True))).lesions
    result = lf.Result(scan, (first, replace(second, request=replace(second.request, number=300))))
    path = result.save(tmp_path, export="seg.nrrd") / "segmentation.seg.nrrd"

    image = sitk.ReadImage(path)
    assert (image.GetSize(), image.GetNumberOfComponentsPerPixel()) == (grid.shape[::-1], layer_count)
    assert image.TransformIndexToPhysicalPoint((5, 4, 3)) == pytest.approx(grid.to_patient((3, 4, 5)))
    colour = 255 * np.array(image.GetMetaData("Segment1_Color").split(), float)
    assert colour == pytest.approx(get_label_colour(300), abs=0.01)
    imported = [(lesion.name, lesion.digest) for lesion in lf.measure(scan, path).lesions]
    assert imported == [(lesion.name, lesion.digest) for lesion in result.lesions]


def test_export_is_rewritten_when_lesions_change(tmp_path):
    grid = make_ct_grid()
    scan = lf.read(pet=lf.Volume(grid, np.ones(grid.shape)))
    result = lf.measure(scan, sphere=[(*CENTRE, 10), (*CENTRE + 12, 10)])
    result.save(tmp_path, export="seg.nrrd")
    sitk.WriteImage(result.lesions[0].to_sitk(), tmp_path / "mask.nii.gz")
    lf.refresh(tmp_path, scan)
    assert [row["lesion"] for row in lf.measure(scan, tmp_path / "segmentation.seg.nrrd").rows()] == [
        "sphere 1"
    ]
