"""Real FDG PETs whose own tumours are scaled in uptake, and the PERCIST category that follows."""

from dataclasses import replace
from functools import cache

import numpy as np
from scipy import ndimage

import lesionfield as lf
from lesionfield import phantoms
from lesionfield.longitudinal.percist import Category
from lesionfield.longitudinal.sites import sample_peak_means
from lesionfield.model import Scan, Study, Uptake, Volume

LEAN_FACTOR = 0.75
SHIFT_MM = (7.0, -9.0, 14.0)

# Model-labelled from projections: a box (centre and half size, in LPS millimetres) around each tumour.
TUMOURS = {
    "whole-body/body03.nii.gz": [((-31, 64, -459), (50, 46, 55))],
    "whole-body/body04.nii.gz": [((-108, 100, -631), (18, 18, 18)), ((13, 32, -646), (16, 16, 16))],
    "whole-body/body07.nii.gz": [
        ((44, -23, -308), (16, 16, 16)),
        ((45, -17, -259), (16, 16, 16)),
        ((11, -12, -302), (16, 16, 16)),
    ],
    "whole-body/body17.nii.gz": [((58, -111, -637), (45, 21, 50)), ((31, -154, -561), (16, 16, 16))],
    "pet-visits/visit1/pet": [((45, 45, -325), (45, 45, 48))],
    "lung-pet-ct/pet": [((-43, -15, -122), (32, 38, 58))],
}


@cache
def read_pet(scans, name):
    """Read the PET `name` below the directory `scans` into memory."""
    is_file = name.endswith(".nii.gz")
    pet = (lf.read(pet=scans / name, pet_units="suv") if is_file else lf.read(scans / name)).pet
    return Volume(pet.grid, pet.read(pet.grid.whole))


def make_scan(pet):
    """Return a scan of `pet` that meets PERCIST's conditions on tracer, uptake time and scanner."""
    uptake = Uptake(True, LEAN_FACTOR, minutes=60, tracer="FDG")
    return Scan(pet=pet, uptake=uptake, study=Study("patient", None, "scanner", "protocol"))


def find_tumour_mask(pet, name):
    """Return the voxels in the tumour boxes of `name` that reach SUV 3, with a rim for their blur."""
    mask = np.zeros(pet.grid.shape, bool)
    for centre, half_size in TUMOURS[name]:
        region = pet.grid.window_round([np.subtract(centre, half_size), np.add(centre, half_size)])
        mask[region] = ndimage.binary_dilation(pet.array[region] >= 3, iterations=2)
    return mask


def scale_tumours(pet, mask, factor, background_suv, seed=0):
    """Return `pet` with its uptake over `background_suv` in `mask` scaled by `factor`, and with new noise."""
    excess = np.maximum(pet.array - background_suv, 0) * mask
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).standard_normal(mask.shape, np.float32), 0.7)
    return Volume(pet.grid, (pet.array + np.float32(factor - 1) * excess) * (1 + 0.03 * noise / noise.std()))


def move_patient(pet):
    return replace(pet, grid=pet.grid.moved(phantoms.make_rigid_transform(SHIFT_MM)))


def list_true_categories(before, after, mask, liver_suv):
    """Return the categories that fit the peaks of `mask` in the PETs `before` and `after`, within 3%.

    The blood pool is taken to lie between 0.5 and 1 times `liver_suv`.
    """
    crop = Volume(before.grid, mask).trimmed(2)
    means = [sample_peak_means(pet, crop.grid) for pet in (before, after)]
    is_peak = crop.array & (means[0] >= ndimage.maximum_filter(means[0], 3))  # not the slope of an organ
    old, new = (LEAN_FACTOR * values[is_peak].max() for values in means)
    liver, categories = LEAN_FACTOR * liver_suv, set()
    for peak in (0.97 * new, 1.03 * new):
        if peak >= max(1.3 * old, old + 0.8):
            categories |= {Category.PROGRESSIVE}
        elif peak > min(0.7 * old, old - 0.8):
            categories |= {Category.STABLE}
        else:
            categories |= {Category.PARTIAL_OR_COMPLETE}
            categories |= {Category.PARTIAL} if peak > 0.5 * liver else set()
            categories |= {Category.COMPLETE} if peak <= liver else set()
    return categories
