import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from lesionfield import Refusal
from lesionfield.model import Grid, Prompt, Volume
from lesionfield.model.coordinates import parse_points


def make_random_grid(rng, oblique):
    axes = np.eye(3)[rng.permutation(3)] * rng.choice([-1, 1], (3, 1))
    if oblique:
        axes = axes @ Rotation.random(random_state=rng).as_matrix()
    return Grid.centred(rng.normal(0, 3, 3), rng.integers(8, 20, 3), rng.uniform(0.7, 4, 3), axes)


def to_itk_image(grid, values):
    image = sitk.GetImageFromArray(values)
    image.SetSpacing(grid.spacing_mm[::-1])
    image.SetOrigin(grid.origin)
    image.SetDirection(np.array(grid.axes)[::-1].T.ravel())
    return image


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("nearest", [False, True])
def test_sampling_agrees_with_itk(seed, nearest):
    rng = np.random.default_rng(seed)
    source, target = make_random_grid(rng, seed % 3 == 0), make_random_grid(rng, False)
    values = rng.random(source.shape, np.float32)
    interpolator = sitk.sitkNearestNeighbor if nearest else sitk.sitkLinear
    blank = to_itk_image(target, np.zeros(target.shape, np.float32))
    expected = sitk.GetArrayFromImage(
        sitk.Resample(to_itk_image(source, values), blank, sitk.Transform(), interpolator, -1)
    )
    actual = Volume(source, values).sample(target, nearest=nearest, fill=-1)
    assert (expected >= 0).any()
    np.testing.assert_allclose(actual, expected, atol=2e-3)


@pytest.mark.parametrize("seed", range(5))
def test_positions_match_itk_and_are_invariant_under_cropping(seed):
    rng = np.random.default_rng(seed)
    grid = make_random_grid(rng, True)
    position = to_itk_image(grid, np.zeros(grid.shape)).TransformIndexToPhysicalPoint((5, 4, 3))
    np.testing.assert_allclose(grid.to_patient((3, 4, 5)), position)
    window = (slice(2, 6), slice(1, 7), slice(4, 8))
    assert grid.crop(window).nearest(position) == (1, 3, 1)
    assert grid.window_of(grid.crop(window)) == window


def test_sample_returns_copy():
    volume = Volume(Grid((4, 4, 4), (1, 1, 1)), np.ones((4, 4, 4), np.float32))
    assert not np.shares_memory(volume.sample(volume.grid), volume.array)


def test_single_slice_box_is_unbounded_along_slice_axis():
    grid = Grid((10, 50, 50), (6.0, 1.0, 1.0))
    flat = Prompt(box=((30, 20, 12), (10, 40, 14.5)))
    assert flat.box_window(grid) == (slice(0, 10), slice(20, 41), slice(10, 31))
    assert Prompt(box=((30, 20, 5), (10, 40, 19))).box_window(grid)[0] == slice(1, 4)


@pytest.mark.parametrize(
    "box", [((5, 5, 6), (5, 5, 6)), ((5, 5, 0), (5, 30, 30)), ((90, 90, 0), (99, 99, 30))]
)
def test_empty_box_is_rejected(box):
    with pytest.raises(Refusal, match="box is empty"):
        Prompt(box=box).box_window(Grid((10, 50, 50), (6.0, 1.0, 1.0)))


@pytest.mark.parametrize(
    "value", ["-1.5,2,3", "(−1.5, 2, 3)", " -1.5 2  3", [-1.5, 2, 3], np.array([[-1.5, 2, 3]])]
)
def test_parse_points_accepts_text_and_arrays(value):
    assert parse_points(value) == ((-1.5, 2, 3),)


@pytest.mark.parametrize("value", ["1,2", "1,2,x", "1,2,nan", ["1,2", "3,4,5,6"], [(1, 2), (3, 4), (5, 6)]])
def test_parse_points_rejects_malformed_input(value):
    with pytest.raises(Refusal, match="three numbers"):
        parse_points(value)


@pytest.mark.parametrize("seed", range(10))
def test_reorientation_preserves_voxels_and_is_independent_of_storage_order(seed):
    rng = np.random.default_rng(seed)
    grid = make_random_grid(rng, oblique=seed % 2)
    values, order = rng.random(grid.shape, np.float32), rng.permutation(3).tolist()
    stored = grid.flipped([0, 2]).transposed(order)
    np.testing.assert_array_equal(
        Volume(grid, values).sample(stored), np.flip(values, (0, 2)).transpose(order)
    )
    assert stored.reoriented().matches(grid.reoriented())
    assert (np.fliplr(grid.reoriented().axes).diagonal() > 0).all()
    assert grid.reoriented(first=2).spacing_mm[0] == grid.spacing_mm[2]


@pytest.mark.parametrize(
    "fields",
    [
        {"spacing_mm": (-1, 1, 1)},
        {"spacing_mm": (1, 0, 1)},
        {"spacing_mm": (1, np.nan, 1)},
        {"spacing_mm": 1},
        {"shape": (4, -4, 4)},
        {"shape": (4, 4)},
        {"origin": (0, np.inf, 0)},
        {"axes": 2 * np.eye(3)},
        {"axes": [(1, 0, 0), (1, 0, 0), (0, 0, 1)]},
    ],
)
def test_invalid_grid_field_is_rejected_on_construction(fields):
    with pytest.raises(Refusal) as error:
        Grid(**{"shape": (4, 4, 4), "spacing_mm": (1, 1, 1)} | fields)
    assert (error.value.code, error.value.parameters["field"]) == ("bad-grid", *fields)


def test_grid_from_lists_is_hashable_and_equal():
    assert {Grid([4, 5, 6], np.ones(3), [0, 0, 0], np.eye(3)[::-1])} == {Grid((4, 5, 6), (1, 1, 1))}


def test_volume_with_other_shape_than_grid_is_rejected():
    with pytest.raises(Refusal) as error:
        Volume(Grid((4, 5, 6), (1, 1, 1)), np.zeros((6, 5, 4)))
    assert error.value.code == "bad-volume"
