import io

import numpy as np
import pytest
from PIL import Image

from lesionfield.model import Grid, Result, Scan, Uptake, Volume
from lesionfield.model.palette import get_label_colour
from lesionfield.reports.overlay import (
    render_lesion_planes,
    render_overlay_png,
    select_planes,
    trace_contours,
)
from tests.support.measuring import ORIENTATIONS, make_lesion, make_sphere_mask

SIZE = 150  # too small for a scale bar; 0.6 mm per pixel


def split_panels(image):
    return [np.asarray(image)[:, start : start + SIZE].astype(int) for start in range(0, 3 * SIZE, SIZE + 2)]


def compute_centroid_mm(pixels):
    """Return the centroid of `pixels`, down and right of the image centre, in mm."""
    return (np.argwhere(pixels).mean(axis=0) - (SIZE - 1) / 2) * 0.6


def is_near_colour(pixels, expected_colour):
    return np.abs(pixels - expected_colour).sum(axis=-1) < 60


@pytest.mark.parametrize("axes", ORIENTATIONS.values(), ids=ORIENTATIONS)
def test_planes_are_radiological_for_every_storage_orientation(axes):
    grid = Grid.centred((0, 0, 0), (61, 61, 61), (1.5, 1.5, 1.5), axes)
    marker = make_sphere_mask(grid, (14, 14, 14), 24).array  # to the patient's left, back and head
    lesion = make_lesion(
        Scan(ct=Volume(grid, np.where(marker, 40, -160))), make_sphere_mask(grid, (0, 0, 0), 6)
    )
    for pixels, signs in zip(
        split_panels(render_lesion_planes(lesion, SIZE)), [(1, 1), (-1, 1), (-1, 1)], strict=True
    ):
        assert (compute_centroid_mm(is_near_colour(pixels, 127)) * signs > 6).all()
        assert compute_centroid_mm(is_near_colour(pixels, get_label_colour(1))) == pytest.approx(
            (0, 0), abs=0.5
        )


@pytest.mark.parametrize("axes", ORIENTATIONS.values(), ids=ORIENTATIONS)
def test_contours_follow_mask_boundary(axes):
    grid = Grid.centred((5, -7, 9), (30, 60, 50), (2, 1, 1.2), axes)
    mask = Volume(
        grid, make_sphere_mask(grid, (9, -3, 4), 12).array | make_sphere_mask(grid, (0, -12, 12), 9).array
    )
    for plane in select_planes(mask, 200).values():
        x, y = np.concatenate(trace_contours(mask, plane)).T - 0.5
        points = plane.to_patient(np.transpose([0 * x, y, x]))
        outside_mm = np.minimum(
            *(np.linalg.norm(points - c, axis=1) - r for c, r in [((9, -3, 4), 12), ((0, -12, 12), 9)])
        )
        assert np.abs(outside_mm).max() < 1.2


def test_pet_is_resampled_under_contour_and_second_mask_is_white():
    ct, pet = (
        Grid.centred((0, 0, 0), (40,) * 3, (2,) * 3),
        Grid.centred((3, 1, 2), (30,) * 3, (3,) * 3, ORIENTATIONS["oblique"]),
    )
    suv = 9 * np.exp(-((pet.distances_mm((8, -6, 4)) / 9) ** 2))
    scan = Scan(Volume(pet, suv), Volume(ct, np.full(ct.shape, -160)), uptake=Uptake(True))
    lesion = make_lesion(scan, make_sphere_mask(ct, (8, -6, 4), 12))
    for pixels in split_panels(render_lesion_planes(lesion, SIZE)):
        assert compute_centroid_mm(pixels[..., 0] - pixels[..., 2] > 100) == pytest.approx((0, 0), abs=0.7)
    axial = split_panels(render_lesion_planes(lesion, SIZE, second=make_sphere_mask(pet, (8, -6, 4), 20)))[0][
        25:-25, 25:-25
    ]
    radii = np.linalg.norm(np.argwhere(is_near_colour(axial, 255)) - 49.5, axis=1) * 0.6
    assert np.median(radii) == pytest.approx(20, abs=1)


def test_overlay_has_one_row_per_lesion_in_its_colour():
    grid = Grid.centred((0, 0, 0), (1, 100, 100), (5, 2, 2))
    scan = Scan(pet=Volume(grid, np.ones(grid.shape)))
    lesions = tuple(
        make_lesion(scan, make_sphere_mask(grid, (x, 0, 0), 3), "Läsion\n" * 9) for x in (-70, 70)
    )
    rows = np.split(
        np.asarray(Image.open(io.BytesIO(render_overlay_png(Result(scan, lesions))))).astype(int), 2
    )
    has_colour = [
        [is_near_colour(row[40:], get_label_colour(label)).any() for label in (1, 2)] for row in rows
    ]
    assert has_colour == [[True, False], [False, True]]
    assert Image.open(io.BytesIO(render_overlay_png(Result(scan, ())))).format == "PNG"


def test_rendering_reads_only_voxels_around_lesion():
    class RecordingVoxels:
        max_extent = 0

        def __getitem__(self, region):
            shape = [part.stop - part.start for part in region]
            RecordingVoxels.max_extent = max(RecordingVoxels.max_extent, *shape)
            return np.zeros(shape)

    grid = Grid.centred((0, 0, 0), (600, 512, 512), (1, 1, 1))
    mask = make_sphere_mask(grid.crop(grid.window_round((0, 0, 0), 12)), (0, 0, 0), 10)
    render_lesion_planes(make_lesion(Scan(ct=Volume(grid, RecordingVoxels())), mask))
    assert 20 < RecordingVoxels.max_extent < 100
