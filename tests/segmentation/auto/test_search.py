"""The search alone, with fake networks that reproduce the real one's errors."""

from types import SimpleNamespace

import numpy as np
import pytest

from lesionfield.model import Grid, Volume
from lesionfield.segmentation.auto.inputs import Guidance, Images
from lesionfield.segmentation.auto.search import Search

BOX = np.array([[-70.0] * 3, [70.0] * 3])


def make_search(predict, augmentation_count=2):
    grid = Grid.centred((0, 0, 0), (60,) * 3, (5,) * 3)
    images = Images(ct=Volume(grid, np.zeros(grid.shape, np.float32)))
    return Search(SimpleNamespace(predict=predict, side=32), [images], augmentation_count)


def make_sphere(cube, radius_mm, centre=(0, 0, 0), probability=1.0):
    return Volume(cube, np.float32(probability) * (cube.distances_mm(centre) < radius_mm))


def test_prediction_in_box_that_misses_click_is_corrected():
    def predict(images, guidance, cube, flips):
        if guidance.box is None:
            return make_sphere(cube, 6, guidance.click), 1.0
        return make_sphere(cube, 50 if guidance.inside else 30), 1.0

    mean = make_search(predict).segment(Guidance(np.array([45.0, 0, 0]), BOX)).mean
    assert mean.volume_ml == pytest.approx(4 / 3 * np.pi * 5**3, rel=0.05)


@pytest.mark.parametrize("box", [BOX, None])
def test_low_presence_in_first_round_is_overruled_only_with_box(box):
    def predict(images, guidance, cube, flips):
        is_first_round = np.allclose(cube.centre, 0)
        return make_sphere(cube, 25, (15, 0, 0)), float(not is_first_round)

    assert (make_search(predict).segment(Guidance(np.zeros(3), box)).mean.presence > 0.5) == (box is not None)


def test_conflicting_tracks_give_the_more_certain_prediction_and_low_extent_dice():
    def predict(images, guidance, cube, flips):
        is_wide = cube.spacing_mm[0] * cube.shape[0] > 100
        return make_sphere(cube, 40) if is_wide else make_sphere(cube, 12, probability=0.7), 1.0

    ensemble = make_search(predict).segment(Guidance(np.zeros(3)))
    assert ensemble.mean.volume_ml == pytest.approx(4 / 3 * np.pi * 4**3, rel=0.05)
    assert ensemble.extent_dice < 0.1


@pytest.mark.parametrize(("augmentation_count", "pass_count"), [(2, 4), (7, 8)])
def test_stable_prediction_takes_minimum_pass_count(augmentation_count, pass_count):
    search = make_search(
        lambda images, guidance, cube, flips: (make_sphere(cube, 15), 1.0), augmentation_count
    )
    search.segment(Guidance(np.zeros(3)))
    assert len(search.history) == pass_count
