"""Fuzzy C-means on the vector (PET, CT), or on one image."""

from dataclasses import dataclass

import numpy as np

from lesionfield.model import Estimate, Prompt, Scan, Step
from lesionfield.segmentation.guo2014 import compute_capped_histogram
from lesionfield.segmentation.kernels.cmeans import BINS, LEVELS, Histogram, run_c_means
from lesionfield.segmentation.region import CLICK_MM, MAX_VOXELS, VOXELS_RANGE, Region
from lesionfield.segmentation.registry import check_ranges

_LEVELS_PER_CELL = 4  # levels of each image that share a cell of the joint histogram, which bounds the work


@dataclass(frozen=True)
class Settings:
    """The parameters of fuzzy C-means.

    Attributes:
        use_ct: Whether to cluster on the CT as well as the PET.
        clusters: The number of clusters on one image.
        joint_clusters: The number of clusters on PET and CT together.
        threshold: The minimum membership of a tumour voxel.
        max_voxels: A box with more voxels than this is downsampled.
    """

    use_ct: bool = True
    clusters: int = 3
    joint_clusters: int = 4
    threshold: float = 0.3
    max_voxels: int = MAX_VOXELS

    def __post_init__(self) -> None:
        check_ranges(
            self, clusters=(2, 8), joint_clusters=(2, 8), threshold=(0.01, 0.99), max_voxels=VOXELS_RANGE
        )


def outline(scan: Scan, prompt: Prompt, settings: Settings) -> Estimate:
    """Segment the lesion at the click of `prompt`, inside its box."""
    region = Region.from_prompt(scan.grid, prompt, settings.max_voxels)
    joint = JointHistogram.from_scan(scan, prompt, region, use_ct=settings.use_ct)
    membership = joint.map_to_voxels(
        joint.compute_tumour_membership(settings.clusters, settings.joint_clusters)
    )

    def build_steps() -> list[Step]:
        tumour = membership >= settings.threshold
        return [
            *joint.create_figures(region, tumour),
            region.create_figure("C-means membership", membership, tumour),
        ]

    return region.estimate(membership, settings.threshold, steps=build_steps)


@dataclass(frozen=True, eq=False)
class JointHistogram:
    """The histogram of the voxels' vectors: (PET, CT), or the one image's value.

    Attributes:
        images: Each image on the common scale, by name. The lesion is bright on the first.
        cells: Each voxel's column in `points`.
        points: The vectors that occur, as (images, cells).
        counts: The voxel count of each vector.
        at_click: The mean vector near the click.
    """

    images: dict[str, Histogram]
    cells: np.ndarray
    points: np.ndarray
    counts: np.ndarray
    at_click: np.ndarray

    @classmethod
    def from_scan(cls, scan: Scan, prompt: Prompt, region: Region, *, use_ct: bool) -> JointHistogram:
        """Bin the images of `scan` in `region`. The CT is added to a PET only if `use_ct` is set."""
        primary = compute_capped_histogram(region, scan.bright_image(prompt.b))
        if not (use_ct and scan.pet and scan.ct):
            at_click = np.array([region.get_values_near_click(primary.bins, CLICK_MM).mean() * LEVELS[1]])
            return cls({scan.modality.name: primary}, primary.bins, LEVELS[None], primary.counts, at_click)
        ct, cells_per_axis = Histogram.from_values(scan.ct.sample(region.grid)), BINS // _LEVELS_PER_CELL
        joint = (primary.bins // _LEVELS_PER_CELL).astype(
            np.intp
        ) * cells_per_axis + ct.bins // _LEVELS_PER_CELL
        counts = np.bincount(joint.ravel())
        points = (np.array(np.divmod(np.flatnonzero(counts), cells_per_axis)) + 0.5) / cells_per_axis
        cells = (np.cumsum(counts > 0) - 1)[joint]
        at_click = region.get_values_near_click(cells, CLICK_MM)
        return cls(
            {"PET": primary, "CT": ct}, cells, points, counts[counts > 0] * 1.0, points[:, at_click].mean(1)
        )

    def compute_tumour_membership(self, clusters: int, joint_clusters: int) -> np.ndarray:
        """Return each cell's membership of the click's cluster and the brighter ones, except the darkest.

        Args:
            clusters: The cluster count for one image.
            joint_clusters: The cluster count for PET and CT together, which show more kinds of tissue.
        """
        memberships = run_c_means(
            self.points, self.counts, joint_clusters if len(self.images) > 1 else clusters
        )
        at_click = ((self.points.T - self.at_click) ** 2).sum(axis=1).argmin()
        return memberships[max(int(memberships[:, at_click].argmax()), 1) :].sum(axis=0)

    def map_to_voxels(self, by_cell: np.ndarray) -> np.ndarray:
        """Look up the table `by_cell`, which has one entry per cell, at every voxel."""
        return by_cell.astype(np.float32).take(self.cells)

    def create_figures(self, region: Region, outline: np.ndarray) -> list[Step]:
        """Create a figure of each image with the contour of the mask `outline`."""
        return [region.create_figure(name, image.values, outline) for name, image in self.images.items()]
