import numpy as np

from lesionfield.model import Grid, Volume
from lesionfield.segmentation.auto.cube import centre_cube
from lesionfield.segmentation.auto.inputs import (
    Guidance,
    Images,
    build_input,
    make_survey_cube,
    to_cells,
    to_voxels,
)
from lesionfield.segmentation.auto.search import Prediction

SHAPE = (32, 32, 32)


def test_cells_hold_neighbouring_voxels():
    voxels = np.random.default_rng(0).random(SHAPE, np.float32)
    assert np.array_equal(to_cells(voxels)[:, 1, 2, 3], voxels[2:4, 4:6, 6:8].ravel())
    assert np.array_equal(to_voxels(to_cells(voxels)), voxels)


def test_blank_image_and_open_box_give_finite_input():
    images = Images(dwi=Volume(Grid.of((9, 9, 9), (1, 1, 1)), np.zeros((9, 9, 9), np.float32)))
    box = np.array([[0.0, 0, 4], [8, 8, 4]])
    guidance = Guidance(np.full(3, 4.0), box, open_axis=0, outside=(np.full(3, 1e4),))
    assert np.isfinite(
        build_input(
            images,
            guidance,
            centre_cube(guidance.click, 1, make_survey_cube(images.modality, 24, images.axes)),
        )
    ).all()


def test_lesion_has_only_component_nearest_to_click():
    values = np.zeros(SHAPE, np.float32)
    values[4:10, 4:10, 4:10] = values[20:30, 20:30, 20:30] = 0.9
    membership = Volume(Grid.of(SHAPE, (1, 1, 1)), values)
    lesion = Prediction(membership, 1.0, (np.full(3, 11.0),)).lesion.array
    assert np.array_equal(lesion[:16], values[:16])
    assert not lesion[16:].any()
