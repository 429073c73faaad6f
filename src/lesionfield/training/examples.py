"""Training examples: a scene with a simulated click and box, sampled in a cube that the search could use."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from lesionfield.imageops.antialiasing import sample_antialiased
from lesionfield.imageops.morphology import compute_distance_map_mm
from lesionfield.model import Grid, Volume
from lesionfield.segmentation.auto.cube import centre_cube, fit_cube, get_bounding_corners
from lesionfield.segmentation.auto.inputs import CHANNEL_COUNT, Extent, Guidance, build_input, to_cells
from lesionfield.training.scenes.sampling import RandomSampler, Vector
from lesionfield.training.scenes.scene import Framing, Scene

EXAMPLES_PER_SCENE = 4
ROW_CHANNEL_COUNT = CHANNEL_COUNT + 8  # the input, then the target

SceneSampler = Callable[[RandomSampler], Scene]


@dataclass(frozen=True)
class Example:
    """A prompt and a cube for a scene."""

    guidance: Guidance
    cube: Grid


def write_examples(rng: RandomSampler, scene: Scene, rows: np.ndarray) -> None:
    """Fill each of `rows` with one example's input and target, as the bits of bfloat16 values."""
    for row, example in zip(rows, sample_examples(rng, scene, len(rows)), strict=True):
        # Beyond the field of view the target is extended like the images, so the last slice is complete.
        target = to_cells(sample_antialiased(scene.truth, example.cube, thick_slices=True))
        cells = build_input(scene.images, example.guidance, example.cube)
        for values, channels in ((cells, row[:CHANNEL_COUNT]), (target, row[CHANNEL_COUNT:])):
            bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
            bits += 0x8000  # round to nearest
            channels[...] = bits.view(np.int16)[..., 1::2]


def sample_examples(rng: RandomSampler, scene: Scene, count: int) -> list[Example]:
    """Return examples with different prompts and cubes. Most have a box, which the trainer may remove."""
    mask = Volume(scene.truth.grid, scene.truth.array >= 0.5 * scene.truth.array.max()).trimmed()
    depth_mm = compute_distance_map_mm(~np.pad(mask.array, 1), mask.grid.spacing_mm)[1:-1, 1:-1, 1:-1]
    corners, view, examples = scene.corners, scene.view, []
    spacing_mm = np.array(view.cube.spacing_mm)
    # The size of a lesion that continues beyond the scene is unknown, so it gets no box.
    is_complete = (np.abs(corners - view.cube.centre) < view.extent_mm / 2 - spacing_mm).all()
    for _ in range(count):
        guidance = _sample_guidance(rng, scene, _sample_click(rng, Volume(mask.grid, depth_mm), view.cube))
        if view.framing is Framing.SURVEY:
            cube = centre_cube(guidance.click, spacing_mm, view.cube)
        elif view.framing is Framing.MISFITTED:
            centre = view.cube.centre + spacing_mm * rng.generator.normal(0, 1.4, 3)
            cube = centre_cube(centre, spacing_mm * np.exp(rng.generator.normal(0, 0.07, 3)), view.cube)
        else:
            errors = rng.generator.normal(rng.generator.normal(0, 0.07), rng.uniform(0.03, 0.17), (2, 3))
            cube = fit_cube(corners + np.maximum(errors, -0.3) * (corners - corners[::-1]), view.cube)
        if view.framing is Framing.FITTED or (view.framing is Framing.MISFITTED and is_complete):
            guidance = _add_box(rng, scene, guidance, mask)
        examples.append(Example(guidance, cube))
    return examples


def _sample_click(rng: RandomSampler, depth_mm: Volume, cube: Grid) -> Vector:
    """Return a point in the lesion, usually a deep one, and preferably in `cube`."""
    min_depth_mm = rng.choice(0.01, 0.25, 0.25, 0.5, 0.5, 0.5, 0.7) * depth_mm.array.max()
    candidates = rng.generator.choice(np.flatnonzero(depth_mm.array >= min_depth_mm), 8)
    indices = np.transpose(np.unravel_index(candidates, depth_mm.grid.shape))
    points = depth_mm.grid.to_patient(indices + rng.generator.uniform(-0.3, 0.3, 3))
    offsets = np.abs((points - cube.centre) / cube.spacing_mm).max(axis=1) / cube.shape[0]
    return points[np.maximum(offsets, 0.33).argmin()]


def _sample_guidance(rng: RandomSampler, scene: Scene, click: Vector) -> Guidance:
    """Return the click with the scene's extent, or with clicks in its neighbours."""
    is_part = scene.extent is Extent.PART
    if scene.neighbours and scene.extent is not Extent.WHOLE and rng.bernoulli(0.5 if is_part else 0.3):
        probability = 1 if is_part else rng.choice(0.6, 1)  # clicks in all other parts select this one
        points = [point for point in scene.neighbours if rng.bernoulli(probability)]
        return Guidance(click, neighbours=tuple(point + rng.generator.normal(0, 1.5, 3) for point in points))
    if scene.extent is Extent.LIKELIEST and rng.bernoulli(0.05):  # a redundant request has no effect
        return Guidance(click, extent=Extent.PART if scene.neighbours else Extent.WHOLE)
    return Guidance(click, extent=scene.extent)


def _add_box(rng: RandomSampler, scene: Scene, guidance: Guidance, mask: Volume) -> Guidance:
    """Add a box with uneven margins, from tight to very loose, sometimes drawn on one slice."""
    open_axis, voxels = None, mask.array
    if rng.bernoulli(0.75 if scene.images.modality.is_mr else 0.2):
        open_axis = 0 if rng.bernoulli(0.9) else rng.integer(1, 2)
        areas = np.moveaxis(voxels, open_axis, 0).sum(axis=(1, 2))
        index = mask.grid.nearest(guidance.click)[open_axis]
        if rng.bernoulli(0.5) and areas[index] > 0.5 * areas.max():  # the box bounds only the clicked slice
            voxels = voxels & (np.indices(voxels.shape)[open_axis] == index)
    corners = get_bounding_corners(voxels, mask.grid)
    looseness = rng.choice(0.03, 0.15, 0.3, 0.4, 0.5, 0.5, 0.55, 0.6, 0.85)
    margins_mm = (corners[1] - corners[0]) * looseness * rng.generator.uniform(0.2, 1, (2, 3))
    margins_mm += rng.uniform(0, 6 if looseness > 0.1 else 2) * rng.generator.uniform(0.4, 1, (2, 3))
    box = corners + margins_mm * [[-1], [1]]
    return replace(guidance, box=scene.images.clip(box) if rng.bernoulli(0.8) else box, open_axis=open_axis)
