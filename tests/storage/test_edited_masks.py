"""Masks that another program has saved wrongly."""

import numpy as np
import pytest
import SimpleITK as sitk
from scipy.ndimage import binary_erosion, gaussian_filter

import lesionfield as lf

GRID = lf.Grid.centred((10, 20, 30), (20, 30, 40), (3, 2, 2))
SCAN = lf.read(pet=lf.Volume(GRID, np.ones(GRID.shape)))


@pytest.fixture
def edit_mask(tmp_path):
    """Save a right and a left lesion, and return a function that transforms their mask and refreshes."""
    result = lf.measure(SCAN, sphere=[(-10, 28, 38, 18), (29, 26, 36, 12)])
    result.save(tmp_path)

    def edit(transform):
        image = sitk.GetImageFromArray(transform(result.to_numpy()).astype(np.uint8))
        image.CopyInformation(result.to_sitk())
        sitk.WriteImage(image, tmp_path / "mask.nii.gz")
        return lf.refresh(tmp_path, SCAN)

    return edit


@pytest.mark.parametrize(
    ("transform", "fault"),
    [
        (lambda labels: np.flip(labels, 2), "mirrored left-right,"),
        (lambda labels: np.flip(labels, (1, 2)), "mirrored front-back and left-right"),
        (lambda labels: np.flip(labels * (np.arange(20) != 11)[:, None, None], 0), "mirrored head-foot,"),
        (lambda labels: gaussian_filter(255.0 * (labels > 0), 1), "grey levels"),
    ],
)
def test_mirrored_or_blurred_mask_is_rejected(tmp_path, edit_mask, transform, fault):
    record = (tmp_path / "result.json").read_bytes()
    with pytest.raises(lf.Refusal, match=fault) as error:
        edit_mask(transform)
    assert error.value.code == "unusable-mask" and (tmp_path / "result.json").read_bytes() == record


def test_eroded_labels_keep_their_names(edit_mask):
    result = edit_mask(lambda labels: labels * binary_erosion(labels))
    assert [lesion.name for lesion in result.lesions] == ["sphere 1", "sphere 2"]


def test_label_redrawn_elsewhere_is_new_lesion(edit_mask):
    result = edit_mask(lambda labels: (labels == 1) + 2 * (GRID.distances_mm((10, 0, 10)) < 5))
    assert [lesion.name for lesion in result.lesions] == ["sphere 1", "lesion 3"]
