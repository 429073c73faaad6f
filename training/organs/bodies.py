"""The bodies that the tissue classifier learns from, with model-labelled organs.

landmarks.csv has the LPS position of each landmark in each scan, model-labelled from its slices. The organs'
labels are capsules around those points.
"""

# ruff: noqa: RUF005  (an array plus a tuple is a vector sum)
import csv
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
from scipy import ndimage

import lesionfield as lf
from benchmarks.whole_bodies import SCANS, read_labelled_spheres, read_pet
from lesionfield.io.labels import read_truth
from lesionfield.measurement.anatomy import Tissue
from lesionfield.measurement.landmarks import STEP_MM, resample_pet
from lesionfield.model import Grid, Volume
from lesionfield.model.grid import find_bounding_box
from lesionfield.phantoms.anatomy import build_body
from lesionfield.phantoms.shapes import rasterise_shapes

SIDES = {"right": -1, "left": 1}
_LEG_SLICES, _CROWN_SLICES = 50, 22


@dataclass
class LabelledBody:
    """A PET on voxels of `STEP_MM`, the `Tissue` of each voxel, and landmarks in LPS."""

    grid: Grid
    suv: np.ndarray
    labels: np.ndarray
    landmarks: dict[str, np.ndarray]

    def get_offsets(self, centre: np.ndarray, radius_mm: float) -> tuple[tuple[slice, ...], np.ndarray]:
        """Return the window within `radius_mm` of `centre`, and its voxels' LPS offsets as (..., 3)."""
        window = self.grid.window_round(centre, radius_mm)
        z, y, x = (
            (self.grid.origin[2 - axis] + STEP_MM * np.arange(part.start, part.stop) - centre[2 - axis])
            for axis, part in enumerate(window)
        )
        return window, np.stack(np.broadcast_arrays(x, y[:, None], z[:, None, None]), -1, dtype=np.float32)

    def select_capsule(self, start: np.ndarray, end: np.ndarray, radius_mm: float) -> tuple[np.ndarray, ...]:
        """Return the indices of the voxels within `radius_mm` of a line segment."""
        half = (end - start) / 2
        window, offsets = self.get_offsets(start + half, np.abs(half[::-1]) + radius_mm)
        along = (offsets @ half / (half @ half + 1e-6)).clip(-1, 1)
        inside = np.linalg.norm(offsets - along[..., None] * half, axis=-1) <= radius_mm
        return tuple(index + part.start for index, part in zip(np.nonzero(inside), window, strict=True))

    def get_ureter(self, side: str) -> np.ndarray:
        """Return points on the usual course of a ureter."""
        marks, left = self.landmarks, np.array([SIDES[side], 0, 0])
        pelvis = marks[f"{side}_pelvis"]
        return np.array([
            pelvis,
            pelvis - 14 * left + (0, -10, -35),
            marks["l5"] + 33 * left + (0, -20, 0),
            marks["bladder"] + 40 * left + (0, 35, 45),
            marks["bladder"] + 22 * left + (0, 28, 5),
        ])  # fmt: skip


@cache
def read_landmarks() -> dict[str, dict[str, np.ndarray]]:
    """Return the landmarks of each scan."""
    rows = list(csv.DictReader(Path(__file__).with_name("landmarks.csv").read_text("utf-8").splitlines()))
    scans = list(rows[0])[1:]
    return {scan: {row["landmark"]: np.array(row[scan].split(), float) for row in rows} for scan in scans}


@cache
def load_body(scan: str) -> LabelledBody:
    """Read and label one scan of landmarks.csv."""
    marks = read_landmarks()[scan]
    if scan == "phantom":
        grid = Grid.centred((0, 0, -130), (226, 56, 80), [STEP_MM] * 3)
        activity = rasterise_shapes(
            grid, [(shape, tissue.suv) for shape, tissue in build_body()], 0, np.float32
        )
        pet = Volume(grid, ndimage.gaussian_filter(activity, 0.5))
    else:
        pet = resample_pet(read_pet(scan))
        centre = marks["l2"] - (0, 20, 0)
        pet = pet.crop((slice(None), *pet.grid.window_round(centre, (0, 175, 240))[1:]))
        pet = _extend_scan(pet, marks["cerebellum"])
    body = LabelledBody(pet.grid, pet.array, np.zeros(pet.grid.shape, np.uint8), marks)

    def label(
        tissue: Tissue, start: np.ndarray, end: np.ndarray, radius_mm: float, min_suv: float = 0
    ) -> None:
        voxels = body.select_capsule(start, end, radius_mm)
        body.labels[voxels] = np.where(body.suv[voxels] >= min_suv, tissue, body.labels[voxels])

    smooth = ndimage.gaussian_filter(body.suv, 1)
    liver_suv = smooth[body.grid.nearest(marks["liver"])]
    voxels = body.select_capsule(marks["liver"] + (5, -15, 5), marks["liver"] + (-10, 10, -5), 62)
    body.labels[voxels] = Tissue.LIVER * (np.abs(smooth[voxels] / liver_suv - 1) < 0.22)
    label(Tissue.PHARYNX, marks["palate"], marks["pharynx"], 36, 1.5)
    label(Tissue.PHARYNX, marks["palate"] + (0, -25, -30), marks["pharynx"], 32, 1.5)
    label(Tissue.PHARYNX, marks["larynx"], marks["pharynx"], 22, 1.5)
    label(Tissue.BRAIN, marks["cerebellum"], marks["cerebellum"], 50, 2.5)
    label(Tissue.BRAIN, marks["cerebellum"] + (0, -10, 75), marks["cerebellum"] + (0, -75, 85), 102, 2.5)
    label(Tissue.BRAIN, marks["cerebellum"] + (-40, -65, 38), marks["cerebellum"] + (40, -65, 38), 52, 2.5)
    base, apex = marks["lv_base"], marks["lv_apex"]
    label(
        Tissue.HEART,
        base + 0.15 * (apex - base),
        base + 0.7 * (apex - base),
        52 if scan == "body17" else 46,
        1.2,
    )
    label(Tissue.HEART, base + (-25, 8, 5), apex + (-55, 0, 0), 30, 1.2)
    label(Tissue.AORTA, marks["aorta_top"], marks["aorta_bottom"], 11)
    for side in SIDES:
        course = body.get_ureter(side)
        for start, end in pairwise(course):
            label(Tissue.URETER, start, end, 17, 1.6 * liver_suv)
        label(Tissue.KIDNEY, marks[f"{side}_upper_pole"], marks[f"{side}_lower_pole"], 29, 1.2)
        label(Tissue.KIDNEY, marks[f"{side}_pelvis"], marks[f"{side}_pelvis"], 20, 2.5)
    components, _ = ndimage.label(body.suv >= 4)
    bladder = components == components[body.grid.nearest(marks["bladder"])]
    body.labels[ndimage.binary_dilation(bladder) & (body.suv > 2)] = Tissue.BLADDER
    for name, centre, radius_mm in read_labelled_spheres(scan):
        label(Tissue[name.upper()], centre, centre, radius_mm, 2.3)
    return body


@cache
def load_sarcomas() -> list[np.ndarray]:
    """Return the uptake in every second sarcoma, on voxels of `STEP_MM` and relative to its 95th percentile.

    The others include the patient of `scans/pet-ct`, and are left for tests.
    """
    patterns = []
    for directory in sorted((SCANS.parent / "cases/sarcoma").glob("STS_*"))[1::2]:
        scan = lf.read(pet=directory / "pet.nii.gz", pet_units="suv")
        pet = resample_pet(scan.pet)
        inside = ndimage.binary_dilation(read_truth(directory / "truth.nii.gz", scan).mask_on(pet.grid))
        excess = (pet.array - 0.8).clip(0) * inside
        if (peak := np.percentile(excess[inside], 95)) > 2:
            patterns.append(excess[find_bounding_box(inside)] / peak)
    return patterns


def _extend_scan(pet: Volume, cerebellum: np.ndarray) -> Volume:
    """Add legs by repeating the lowest slices and, where the scan ends high in the brain, a crown."""
    suv = np.pad(pet.array[2:8], ((_LEG_SLICES + 2, 0), (0, 0), (0, 0)), "reflect")[: _LEG_SLICES + 2]
    slices = [*suv, *pet.array[2:]]
    if pet.grid.corners()[:, 2].max() > cerebellum[2] + 50:
        centre = pet.grid.to_index(cerebellum - (0, 40, 0))[1:]
        for index in range(_CROWN_SLICES):
            scale = np.sqrt(max(1 - (index / 15) ** 2, 1e-4))
            source = pet.array[-2 - index % 3] * (1 if index < 13 else 0.15)
            slices.append(ndimage.affine_transform(source, [1 / scale] * 2, centre - centre / scale, order=1))
    suv = np.array(slices)
    return Volume(Grid.of(suv.shape, pet.grid.spacing_mm, pet.grid.to_patient((-_LEG_SLICES, 0, 0))), suv)
