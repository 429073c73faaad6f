"""The alternatives to lesionfield: open tools and simple rules, given the same click and box.

Each peer maps a `Box` to a mask. `run_peer` adds the cropping and the postprocessing. PyMaxflow is under the
GPL and ANTsPy is large, so only the benchmarks use them.
"""

import atexit
import pickle
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from scipy import ndimage

from lesionfield.imageops.components import fill_holes, select_components_near
from lesionfield.model import Grid, Point, Prompt, Scan, Volume
from lesionfield.model.grid import make_window

CORE_MM = 2.5  # the radius of the foreground seed at the click
AIR_HU = -1000


@dataclass(frozen=True, eq=False)
class Box:
    """The images in the user's box.

    Attributes:
        grid: The box's voxels.
        bright: The PET, the highest b-image, or a CT alone with air at 0.
        ct: The CT beside a PET.
        seed: The centre of the clicked voxel.
        distance_mm: Of each voxel from the seed.
        rim: The voxels on the box's faces.
    """

    grid: Grid
    bright: np.ndarray
    ct: np.ndarray | None
    seed: Point
    distance_mm: np.ndarray
    rim: np.ndarray

    @classmethod
    def from_prompt(cls, scan: Scan, prompt: Prompt, grid: Grid) -> Box:
        """Crop `grid` to the box. A box on one slice is made as deep as it is wide."""
        corners = np.sort(grid.to_index(prompt.box), axis=0)
        if (open_axis := prompt.open_axis(grid)) is not None:
            widths_mm = np.delete((corners[1] - corners[0]) * grid.spacing_mm, open_axis)
            reach = widths_mm.mean() / 2 / grid.spacing_mm[open_axis]
            corners[:, open_axis] = corners[:, open_axis].mean() + np.array([-reach, reach])
        first, last = corners.round()
        cropped = grid.crop(make_window(np.maximum(first, 0), np.minimum(last + 1, grid.shape)))
        bright = scan.bright_image(prompt.b).sample(cropped) - AIR_HU * (scan.kind == "CT")
        ct = scan.ct.sample(cropped) if scan.kind == "PET/CT" else None
        seed = tuple(cropped.to_patient(cropped.nearest(prompt.click)))
        rim = np.ones(cropped.shape, bool)
        rim[1:-1, 1:-1, 1:-1] = False
        return cls(cropped, bright, ct, seed, cropped.distances_mm(seed), rim)

    @property
    def spacing_mm(self) -> np.ndarray:
        return np.array(self.grid.spacing_mm)

    def postprocess(self, mask: np.ndarray) -> np.ndarray:
        """Return the component nearest to the click, with its holes filled."""
        return fill_holes(select_components_near(mask, self.grid, [self.seed]))


Peer = Callable[[Box], np.ndarray]


def run_peer(peer: Peer, scan: Scan, prompt: Prompt, grid: Grid) -> Volume:
    """Return a peer's mask on a crop of `grid`."""
    box = Box.from_prompt(scan, prompt, grid)
    return Volume(box.grid, box.postprocess(peer(box)))


def segment_ellipsoid(box: Box) -> np.ndarray:
    """Return an ellipsoid in the box, without using the image: the lower bound for any method."""
    offsets = np.ix_(*((np.arange(n) - (n - 1) / 2) / (0.27 * n) for n in box.grid.shape))
    return sum(offset**2 for offset in offsets) < 1


def segment_half_of_maximum(box: Box) -> np.ndarray:
    """50% of the box's maximum."""
    return box.bright >= box.bright.max() / 2


def segment_half_way(box: Box) -> np.ndarray:
    """Half-way between the level at the click and that of the rim, after a slight blur."""
    smooth = ndimage.gaussian_filter(box.bright, 1.2 / box.spacing_mm)
    lesion, background = smooth[box.distance_mm <= 4].mean(), np.median(smooth[box.rim])
    return smooth >= (lesion + background) / 2


def segment_otsu(box: Box) -> np.ndarray:
    """scikit-image's Otsu threshold."""
    from skimage.filters import threshold_otsu

    return box.bright > threshold_otsu(box.bright.ravel())


def segment_random_walker(box: Box) -> np.ndarray:
    """scikit-image's random walker, from the brighter half of the half-way outline to the rim."""
    from skimage import segmentation

    core, rough = box.distance_mm <= CORE_MM, box.postprocess(segment_half_way(box))
    markers = np.where(box.rim, 2, 0)
    markers[core | (rough & (box.bright >= np.median(box.bright[core | rough])))] = 1
    spacing = box.spacing_mm / box.spacing_mm.min()
    image = box.bright / box.bright.max()
    return segmentation.random_walker(image, markers, beta=130, mode="cg_j", spacing=spacing) == 1


def segment_chan_vese(box: Box) -> np.ndarray:
    """scikit-image's morphological Chan-Vese, from a ball at the click. Coarse voxels are not smoothed."""
    from skimage.segmentation import morphological_chan_vese

    smoothing = int(box.spacing_mm.min() <= 2)
    return morphological_chan_vese(box.bright, 40, box.distance_mm < 6, smoothing=smoothing) > 0


def segment_graph_cut(box: Box) -> np.ndarray:
    """Two rounds of GrabCut on PyMaxflow from the half-way outline. The CT can only lower the odds."""
    import maxflow

    mask = box.postprocess(segment_half_way(box))
    for _ in range(2):
        inside = np.count_nonzero(mask)
        if inside < 2 or inside > mask.size - 2:
            break
        evidence = _compute_log_ratio(box.bright, mask) + np.log(inside / (mask.size - inside))
        if box.ct is not None:
            evidence += _compute_log_ratio(box.ct, mask).clip(-10, 0)
        evidence[box.rim] = -1000
        evidence[box.distance_mm <= CORE_MM] = 1000
        graph = maxflow.GraphFloat()
        nodes = graph.add_grid_nodes(mask.shape)
        for step, spacing_mm in zip(np.eye(3, dtype=int), box.spacing_mm, strict=True):
            next_voxel = np.zeros((3, 3, 3))
            next_voxel[tuple(step + 1)] = 1
            graph.add_grid_edges(nodes, box.spacing_mm.min() / spacing_mm, next_voxel, symmetric=True)
        graph.add_grid_tedges(nodes, (-evidence).clip(0), evidence.clip(0))
        graph.maxflow()
        mask = graph.get_grid_segments(nodes)
    return mask


def _compute_log_ratio(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the log likelihood ratio of inside to outside, each a Gaussian with a lower bound."""

    def compute_log_density(sample: np.ndarray) -> np.ndarray:
        sd = float(sample.std()) + 1e-6
        return np.log(np.exp(-0.5 * ((values - sample.mean()) / sd) ** 2) / (sd * (2 * np.pi) ** 0.5) + 1e-12)

    return compute_log_density(values[mask]) - compute_log_density(values[~mask])


def segment_atropos(box: Box) -> np.ndarray:
    """Return the mask of ANTs Atropos, which runs in a subprocess."""
    server = _start_atropos_server()
    pickle.dump((box.bright, box.grid.spacing_mm), server.stdin)
    server.stdin.flush()
    if isinstance(response := pickle.load(server.stdout), Exception):
        raise response
    return response


@cache
def _start_atropos_server() -> subprocess.Popen:
    command = [
        "uv",
        "run",
        "--quiet",
        "--no-project",
        "--python",
        "3.13",
        "--with",
        "antspyx",
        "python",
        "-I",
    ]
    script = Path(__file__).with_name("atropos_server.py")
    server = subprocess.Popen([*command, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    atexit.register(server.communicate)
    return server


PEERS: dict[str, Peer] = {
    "Ellipsoid in the box": segment_ellipsoid,
    "50% of the box's maximum": segment_half_of_maximum,
    "Half-way to the rim": segment_half_way,
    "Otsu": segment_otsu,
    "Random walker": segment_random_walker,
    "Chan-Vese": segment_chan_vese,
    "Graph cut": segment_graph_cut,
    "ANTs Atropos": segment_atropos,
}
