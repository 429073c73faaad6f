"""The real whole-body PETs with planted tumours, and varied to imitate other patients and scanners."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from benchmarks.whole_bodies import get_patient
from lesionfield.measurement import anatomy
from lesionfield.model import Grid, Scan, Uptake, Volume
from lesionfield.segmentation.detection.hot_spots import find_candidates
from training.organs.bodies import read_landmarks

# Tumour sites: the landmark, the offset from it and the three radii, in LPS mm.
_SITES = {
    "pharynx": ("pharynx", (0, 0, 0), (16, 15, 16)),
    "tonsil": ("pharynx", (18, 0, 8), (11, 11, 13)),
    "neck": ("larynx", (42, 15, 15), (13, 13, 20)),
    "lung": ("t9", (-70, 0, 90), (13, 13, 13)),
    "mediastinal bulk": ("lv_base", (-15, -30, 85), (50, 40, 42)),
    "subcarinal": ("lv_base", (-25, 22, 55), (16, 14, 20)),
    "beside the heart": ("lv_apex", (32, 52, 0), (15, 15, 15)),
    "liver": ("liver", (0, 0, 0), (20, 20, 20)),
    "spleen": ("spleen", (0, 0, 0), (28, 42, 48)),
    "right adrenal": ("right_upper_pole", (5, -18, 35), (13, 13, 13)),
    "left adrenal": ("left_upper_pole", (-22, -20, 25), (13, 13, 13)),
    "para-aortic node": ("l2", (25, -28, 0), (12, 12, 16)),
    "para-aortic bulk": ("l2", (0, -40, 0), (42, 28, 60)),
    "vertebra": ("l2", (0, 0, 0), (19, 16, 12)),
    "iliac": ("bladder", (-48, 20, 55), (12, 12, 20)),
    "over the bladder": ("bladder", (0, 10, 62), (35, 32, 30)),
    "rectum": ("bladder", (0, 72, 0), (18, 17, 28)),
    "prostate": ("bladder", (0, 18, -42), (18, 16, 15)),
}
# The centres and radii in the two scans that have no landmarks.
_UNLABELLED_SITES = {
    "pet-ct": {
        "pharynx": ((22, -75, -45), (16, 15, 16)),
        "neck": ((65, -40, -85), (16, 18, 35)),
        "mediastinal bulk": ((20, -25, -215), (55, 42, 48)),
        "subcarinal": ((15, 35, -255), (16, 14, 20)),
        "beside the heart": ((118, -20, -300), (15, 15, 15)),
        "behind the heart": ((75, 75, -290), (25, 25, 25)),
        "right lung": ((-55, 40, -265), (42, 45, 45)),
        "liver": ((-55, 10, -370), (30, 30, 30)),
        "stomach": ((75, 5, -385), (32, 28, 30)),
        "spleen": ((125, 65, -375), (35, 50, 55)),
        "adrenal": ((55, 45, -405), (13, 14, 16)),
        "para-aortic bulk": ((22, 15, -485), (48, 30, 70)),
        "para-aortic node": ((45, 30, -480), (12, 12, 16)),
        "vertebra": ((18, 55, -470), (19, 16, 12)),
        "mesentery": ((15, -20, -570), (40, 28, 35)),
        "iliac": ((-32, 35, -620), (15, 16, 28)),
        "pelvic wall": ((-38, 45, -672), (14, 22, 22)),
        "over the bladder": ((12, 30, -620), (35, 32, 30)),
        "rectum": ((12, 100, -680), (18, 17, 28)),
        "prostate": ((12, 50, -715), (18, 16, 15)),
        "groin": ((-55, -25, -705), (16, 14, 20)),
    },
    "lung-pet-ct": {
        "mediastinal bulk": ((10, -95, -95), (50, 40, 50)),
        "beside the heart": ((95, -85, -185), (16, 16, 16)),
        "gullet": ((8, -10, -195), (13, 13, 28)),
        "stomach": ((55, -45, -255), (30, 30, 28)),
        "spleen": ((105, 15, -265), (32, 45, 50)),
        "para-aortic bulk": ((-5, -45, -325), (42, 28, 45)),
        "vertebra": ((-8, -5, -320), (19, 16, 12)),
    },
}


def get_tumour_sites(name):
    """Return the centre and radii of each tumour site in the scan `name`."""
    if name in _UNLABELLED_SITES:
        return _UNLABELLED_SITES[name]
    landmarks = read_landmarks()[name]
    return {site: (landmarks[origin] + offset, radii) for site, (origin, offset, radii) in _SITES.items()}


@contextmanager
def hold_out_patient(name):
    """Restrict the tissue classifier to the members that were trained without the patient of a scan."""
    ensemble, patient = anatomy.load_ensemble(), get_patient(name)
    members = {patient: ensemble[patient]} if patient in ensemble else ensemble
    with mock.patch.object(anatomy, "load_ensemble", lambda: members):
        yield


def make_scan(pet, **uptake):
    """Return a scan of a copy of `pet`, for which no classification is cached."""
    return Scan(pet=replace(pet), uptake=Uptake(is_suv=True, **uptake))


def plant_tumour(pet, centre, radii_mm, suv, seed=0):
    """Return `pet` with a heterogeneous, blurred ellipsoid, and the ellipsoid's voxels."""
    window = pet.grid.window_round(centre, np.add(radii_mm[::-1], 15))
    offsets, inside = pet.grid.crop(window).offsets_mm(centre), np.zeros(pet.grid.shape, bool)
    inside[window] = (
        sum((offset / radius) ** 2 for offset, radius in zip(offsets, radii_mm[::-1], strict=True)) <= 1
    )
    sigma = 3.0 / np.array(pet.grid.spacing_mm)
    fraction = ndimage.gaussian_filter(inside[window].astype(np.float32), sigma, mode="nearest")
    texture = ndimage.gaussian_filter(np.random.default_rng(seed).standard_normal(fraction.shape), 2 * sigma)
    values = pet.array.copy()
    values[window] += fraction * np.maximum(suv * (1 + 0.12 * texture / texture.std()) - values[window], 0)
    return replace(pet, voxels=values), inside


def measure_excluded_fraction(pet, centre, radii_mm, suv):
    """Plant a tumour. Return the fraction of the voxels that it raises to SUV 4 which is normal uptake."""
    planted, inside = plant_tumour(pet, centre, radii_mm, suv)
    added = inside & (planted.array >= 4) & (pet.array < 4)
    masks = (spot.mask for spot in find_candidates(make_scan(planted), 4, 3) if spot.organ)
    return sum((added[pet.grid.window_of(mask.grid)] & mask.array).sum() for mask in masks) / added.sum()


def vary_patient(pet, seed):
    """Return `pet` stretched, rotated, smoothed and scaled in SUV, and the map from new positions to old."""
    rng = np.random.default_rng(seed)
    rotation = Rotation.from_euler("xyz", rng.uniform(-1, 1, 3) * (2, 2, 8), degrees=True).as_matrix()
    matrix = rotation / (rng.uniform(0.88, 1.12) * rng.uniform(0.94, 1.06, 3))
    values = ndimage.gaussian_filter(pet.array, rng.uniform(0, 2.5) / np.array(pet.grid.spacing_mm))
    grid, centre = pet.grid, pet.grid.centre

    def to_original(points):
        return (np.asarray(points) - centre) @ matrix + centre

    matrix[:2, 2] = 0  # slices stay axial, so the scan ends at the same level of the body
    new_grid = Grid.centred(
        centre, grid.shape, (grid.spacing_mm[0] / matrix[2, 2], *grid.spacing_mm[1:]), grid.axes
    )
    origin = grid.to_index(to_original(new_grid.origin))
    steps = grid.to_index(to_original(new_grid.to_patient(np.eye(3)))) - origin
    values = ndimage.affine_transform(values, steps.T, origin, order=1, mode="nearest")
    return Volume(new_grid, values * np.float32(rng.uniform(0.85, 1.3))), to_original


def transform_uptake(pet, centre, radius_mm, transform):
    """Return `pet` with `transform` applied to the values in a cube."""
    window, values = pet.grid.window_round(centre, radius_mm), pet.array.copy()
    values[window] = transform(values[window])
    return replace(pet, voxels=values)


def crop_heights(pet, low_mm, high_mm):
    """Return the slices of an axial `pet` between two values of z."""
    return pet.crop((pet.grid.window_round([(0, 0, low_mm), (0, 0, high_mm)])[0], slice(None), slice(None)))
