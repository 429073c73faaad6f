"""Builds `node-clusters`: chains of touching lymph nodes, planted in the two real PETs of the shared scans.

It shares no code with the training scenes. Its nodes are bent superellipsoids, with the scan's own noise.
"""

import csv
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

import lesionfield as lf
from benchmarks.timing import SHARED
from lesionfield.io.nifti_writer import write_volume
from lesionfield.model import Grid, Volume

HOSTS = {"sarcoma": "pet-ct/dicom", "lung": "lung-pet-ct/pet"}
CLUSTERS_PER_HOST = 6
_TRAINED_ON_BELOW_MM = {"sarcoma": -620.0}  # this patient's thigh is in `sarcoma`
_FWHM_MM = 7.0
_HALF_WIDTH_MM = 130.0
_OVERSAMPLING = 3  # samples along each side of a voxel


def write_cases(directory: Path) -> None:
    """Write each cluster's PET, each node's mask, and `cases.csv` with a click and a loose box for each."""
    rng, rows = np.random.default_rng(0), []
    for host, path in HOSTS.items():
        pet = lf.read(SHARED / "data" / "scans" / path, ct="none").pet
        for number, site in enumerate(_sample_sites(pet, _TRAINED_ON_BELOW_MM.get(host, -np.inf), rng), 1):
            cluster = directory / f"{host}{number}"
            cluster.mkdir(parents=True, exist_ok=True)
            image, masks = _plant_nodes(pet.crop(pet.grid.window_round(site, _HALF_WIDTH_MM)), site, rng)
            write_volume(cluster / "pet.nii.gz", image)
            for node, mask in enumerate(masks, 1):
                write_volume(cluster / f"node{node}.nii.gz", mask)
                files = [f"{cluster.name}/{name}.nii.gz" for name in ("pet", f"node{node}")]
                rows.append([f"{cluster.name}-{node}", *files, *_sample_prompt(mask, rng), cluster.name])
    with (directory / "cases.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["case", "pet", "truth", "at", "box", "cluster"], *rows])


def _sample_sites(pet: Volume, lowest_z_mm: float, rng: np.random.Generator) -> np.ndarray:
    """Return random positions deep in the body, with no hot organ or tumour within 30 mm."""
    filter_size = np.rint(60 / np.array(pet.grid.spacing_mm)).astype(int)
    smooth = ndimage.uniform_filter(pet.array, 3)
    is_background = (ndimage.maximum_filter(smooth, filter_size) < 3) & (
        ndimage.minimum_filter(smooth, filter_size, mode="constant") > 0.12
    )
    positions = pet.grid.to_patient(np.argwhere(is_background & (smooth > 0.7)))
    return rng.choice(positions[positions[:, 2] > lowest_z_mm], CLUSTERS_PER_HOST)


def _plant_nodes(pet: Volume, site: np.ndarray, rng: np.random.Generator) -> tuple[Volume, list[Volume]]:
    """Add three to six nodes of 10 to 30 mm, each 0 to 3 mm from an earlier one."""
    window = pet.grid.window_round(site, 75)
    part = pet.grid.crop(window)
    fine = part.respaced(np.divide(part.spacing_mm, _OVERSAMPLING))
    positions = fine.to_patient(np.moveaxis(np.indices(fine.shape), 0, -1)).astype(np.float32)
    labels, centres, count = np.zeros(fine.shape, np.uint8), [], rng.integers(3, 7)
    while len(centres) < count:
        contains, centre = _sample_node_shape(rng), site
        if centres:  # move it out of an earlier node until it overlaps none
            heading, occupied = rng.normal(size=3) * (1, 1, 1.5), positions[labels > 0]
            heading, centre = heading / np.linalg.norm(heading), centres[rng.integers(len(centres))]
            while contains(occupied - centre).any():
                centre = centre + 0.5 * heading
            centre = centre + rng.uniform(0, 3) * heading
        if np.linalg.norm(centre - site) < 50:
            centres.append(centre)
            labels[contains(positions - centre.astype(np.float32))] = len(centres)
    added_suv = np.append(0, rng.uniform(4, 10) * np.exp(rng.uniform(-0.5, 0.5, count)))[labels]
    added_suv = _downsample(
        ndimage.gaussian_filter(added_suv, _FWHM_MM / 2.355 / np.array(fine.spacing_mm)), part
    )

    image = pet.array.astype(np.float32)
    host = image[window]
    noise = host / np.maximum(ndimage.gaussian_filter(host, 6 / np.array(part.spacing_mm)), 0.05) - 1
    host += added_suv * (1 + 0.5 * np.clip(noise, -0.5, 0.5))
    masks = [Volume(part, _downsample(labels == label, part) >= 0.5) for label in range(1, count + 1)]
    return Volume(pet.grid, image), masks


def _sample_node_shape(rng: np.random.Generator) -> Callable[[np.ndarray], np.ndarray]:
    """Return the indicator function of a bent superellipsoid with an aspect ratio of up to 1.5."""
    to_node_axes = (Rotation.from_quat(rng.normal(size=4)).as_matrix() / (5 * 3 ** rng.random())).astype("f4")
    power, length, bend = rng.uniform(1.8, 2.8), rng.uniform(1, 1.5), rng.uniform(0, 0.25)

    def contains(offsets_mm: np.ndarray) -> np.ndarray:
        long, wide, thick = np.moveaxis(offsets_mm @ to_node_axes, -1, 0)
        return sum(np.abs(part) ** power for part in (long / length, wide - bend * long**2, thick)) < 1

    return contains


def _downsample(fine: np.ndarray, grid: Grid) -> np.ndarray:
    return fine.reshape([side for n in grid.shape for side in (n, _OVERSAMPLING)]).mean(axis=(1, 3, 5))


def _sample_prompt(mask: Volume, rng: np.random.Generator) -> list[str]:
    """Return a voxel in the deeper half of the node, and a box with margins of 3 to 12 mm."""
    depth_mm = ndimage.distance_transform_edt(mask.array, mask.grid.spacing_mm)
    click = mask.grid.to_patient(rng.choice(np.argwhere(depth_mm > 0.6 * depth_mm.max())))
    corners = mask.trimmed().grid.corners(outer=True)
    box = [corners.min(axis=0) - rng.uniform(3, 12, 3), corners.max(axis=0) + rng.uniform(3, 12, 3)]
    return [" ".join(f"{value:.1f}" for value in np.ravel(points)) for points in (click, box)]
