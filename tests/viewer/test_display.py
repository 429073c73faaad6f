"""Planes, contours and projections align with the voxels for any stored orientation."""

import itertools
import re

import numpy as np
import pytest
from matplotlib.path import Path as Polygon
from scipy.spatial.transform import Rotation

from lesionfield.model import Grid, Scan, Uptake, Volume
from lesionfield.viewer.display import Display, compute_contour_path, get_plane_grid
from lesionfield.viewer.display_volume import DisplayVolume


def make_random_grid(rng, *, tilted):
    axes = np.eye(3)[rng.permutation(3)] * rng.choice([-1, 1], (3, 1))
    rotation = Rotation.from_rotvec(rng.uniform(-0.3, 0.3, 3) * tilted).as_matrix()
    return Grid.of(rng.integers(9, 16, 3), rng.uniform(1, 4, 3), rng.uniform(-300, 300, 3), axes @ rotation)


def get_display_frame(grid):
    return Display(Scan(ct=Volume(grid, np.zeros(grid.shape)))).frame


def get_voxel_centres(grid):
    return grid.to_patient(np.moveaxis(np.indices(grid.shape), 0, -1))


@pytest.fixture(params=range(12))
def rng(request):
    return np.random.default_rng(request.param)


@pytest.fixture
def grid(rng):
    return make_random_grid(rng, tilted=rng.random() < 0.6)


def test_frame_has_display_orientation_and_same_voxels(grid):
    frame = get_display_frame(grid)
    assert (np.sum(np.array(frame.axes) * [(0, 0, -1), (0, 1, 0), (1, 0, 0)], axis=1) > 0.8).all()
    indices = grid.to_index(get_voxel_centres(frame))
    assert frame.size == grid.size
    assert np.allclose(indices, np.rint(indices), atol=1e-6)


def test_plane_matches_voxels_and_readout_is_exact(grid, rng):
    values = rng.uniform(-1000, 3000, grid.shape).astype(np.float32)
    display = Display(Scan(ct=Volume(grid, values)))
    layer = display.layers["CT"]
    for axis in range(3):
        plane_grid = get_plane_grid(display.frame, axis, 4)
        positions = get_voxel_centres(plane_grid).squeeze(axis)
        expected = values[tuple(np.moveaxis(np.rint(grid.to_index(positions)).astype(int), -1, 0))]
        assert np.allclose(display.sample_layer(layer, axis, 4, 0)[0], expected, rtol=1e-3, atol=0.01)
        assert layer.read_voxel_value(positions[2, 3] + 0.2) == expected[2, 3]
    assert layer.read_voxel_value(grid.centre + 500) is None


def test_contour_encloses_exactly_mask_voxel_centres(grid, rng):
    part = grid.crop((slice(0, 7), slice(2, 9), slice(3, None)))
    degree, frame = Volume(part, rng.random(part.shape, np.float32)), get_display_frame(grid)
    mask = Volume(part, degree.array >= 0.5)
    for axis, index in itertools.product(range(3), range(0, 9, 2)):
        expected = mask.mask_on(get_plane_grid(frame, axis, index)).squeeze(axis)
        y, x = (np.indices(expected.shape) + 0.5) * np.delete(frame.spacing_mm, axis)[:, None, None]
        inside = np.zeros(expected.size, bool)
        for line in compute_contour_path(degree, frame, axis, index).split("M")[1:]:
            points = np.array(re.findall(r"-?[\d.]+", line), float).reshape(-1, 2)
            inside ^= Polygon(points).contains_points(np.column_stack([x.ravel(), y.ravel()]))
        clear = np.abs(degree.sample(get_plane_grid(frame, axis, index), fill=0.0).ravel() - 0.5) > 0.02
        assert (inside == expected.ravel())[clear].all()


@pytest.mark.parametrize("degrees", [0, 40, 90, 200])
def test_projection_click_locates_maximum(degrees):
    grid = Grid.centred((5, -20, 300), (30, 40, 50), (3, 3, 3), ((0, 0, 1), (0, -1, 0), (-1, 0, 0)))
    spot = grid.centre + np.array([37, -22, 19])  # to the patient's left, front and head
    values = np.exp(-((grid.distances_mm(spot) / 6) ** 2))
    projection = Display(Scan(pet=Volume(grid, values), uptake=Uptake(True))).get_projection()
    image = projection.render_image(degrees)
    y_mm, x_mm = (np.array(np.unravel_index(image.argmax(), image.shape)) + 0.5) * 3
    rotation = np.radians(degrees)
    assert (x_mm - 75, y_mm - 45) == pytest.approx(
        (37 * np.cos(rotation) - 22 * np.sin(rotation), -19), abs=3.5
    )
    assert projection.locate_maximum(degrees, x_mm, y_mm) == pytest.approx(spot, abs=3)


def test_plane_through_many_slices_starts_from_subsample():
    decoded = []

    class Counted:
        def __getitem__(self, window):
            decoded.append(window[0].start)
            return np.full((1, 2, 2), window[0].start, float)

    stack = DisplayVolume(Volume(Grid.of((600, 2, 2), (1, 1, 1)), Counted()))
    overview, coarse = stack.read_region(stack.grid.whole)
    assert coarse and len(decoded) <= 40
    assert np.abs(overview.array[:, 0, 0] - np.arange(600)).max() < 15
    stack.decode_all()
    complete, coarse = stack.read_region(stack.grid.whole)
    assert not coarse and sorted(decoded) == complete.array[:, 0, 0].tolist() == list(range(600))


def test_non_finite_voxels_are_zero_and_have_no_value():
    values = np.ones((3, 4, 4), np.float32)
    values[1, 1, 1], values[1, 2, 2] = np.nan, np.inf
    display = Display(Scan(pet=Volume(Grid.of(values.shape, (1, 1, 1)), values)))
    assert np.isfinite(display.sample_layer(display.primary, 0, 1, 0)[0]).all()
    assert display.primary.read_voxel_value(np.ones(3)) is None


def test_large_image_is_downsampled_except_near_current_slice():
    grid = Grid.of((200, 21, 20), (2, 1, 1), (5, -7, 100))
    values = get_voxel_centres(grid)[..., 0].astype(np.float32) + 100 * get_voxel_centres(grid)[..., 2]
    stack = DisplayVolume(Volume(grid, values), max_voxels=grid.size // 4)
    small = stack.decode_all()
    assert small.array.shape == (200, 11, 10)
    assert np.allclose(
        small.array, get_voxel_centres(small.grid) @ (1, 0, 100)
    )  # each voxel lies where its value does
    assert np.array_equal(stack.read_region((slice(7, 8), *grid.whole[1:]))[0].array, values[7:8])
    coronal = slice(0, 200), slice(3, 4), slice(0, 20)
    assert stack.read_region(coronal, near=150)[1]
    stack.prefetch_slices(150)
    part, coarse = stack.read_region(coronal, near=150)
    assert not coarse and np.array_equal(part.array[120:180], values[coronal][120:180])
    assert np.abs(part.array - values[coronal]).max() == 0.5


def test_pet_beyond_ct_is_shown_over_air():
    pet, ct = (
        Grid.centred((0, 0, 0), (50, 10, 10), (4, 4, 4)),
        Grid.centred((0, 0, 41), (20, 20, 20), (2, 2, 2)),
    )
    scan = Scan(Volume(pet, np.ones(pet.shape)), Volume(ct, np.full(ct.shape, 40.0)), uptake=Uptake(True))
    display = Display(scan)
    assert all(map(display.frame.contains, pet.corners()))
    assert display.sample_layer(display.primary, 1, 10, 0)[0].min() == 1
    beneath = display.sample_layer(display.beneath, 1, 10, 0)[0][:, 10]
    assert sorted(beneath) == [-1000] * (len(beneath) - 20) + [40] * 20
