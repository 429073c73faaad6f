"""Guo's fuzzy Markov random field with the usual likelihood: one Gaussian per class over (PET, CT)."""

from dataclasses import dataclass

import numpy as np

from lesionfield.model import Estimate, Prompt, Scan, Step
from lesionfield.segmentation.baselines.fcm import JointHistogram
from lesionfield.segmentation.guo2014 import FieldSettings, compute_tumour_posterior
from lesionfield.segmentation.kernels.cmeans import MIN_SD
from lesionfield.segmentation.kernels.fuzzy import optimise_memberships
from lesionfield.segmentation.region import Region
from lesionfield.segmentation.registry import check_ranges


@dataclass(frozen=True)
class Settings(FieldSettings):
    """The parameters of `FieldSettings`, plus those of the rough classes.

    Attributes:
        use_ct: Whether to use the CT as well as the PET.
        clusters: C-means clusters for the rough classes on one image.
        joint_clusters: C-means clusters on PET and CT together.
        rough: The C-means membership above which a voxel is in the rough tumour class.
    """

    use_ct: bool = True
    clusters: int = 3
    joint_clusters: int = 5
    rough: float = 0.45

    def __post_init__(self) -> None:
        super().__post_init__()
        check_ranges(self, clusters=(2, 8), joint_clusters=(2, 8), rough=(0.01, 0.9))


def outline(scan: Scan, prompt: Prompt, settings: Settings) -> Estimate:
    """Segment the lesion at the click of `prompt`, inside its box."""
    region = Region.from_prompt(scan.grid, prompt, settings.max_voxels)
    joint = JointHistogram.from_scan(scan, prompt, region, use_ct=settings.use_ct)
    rough = joint.compute_tumour_membership(settings.clusters, settings.joint_clusters)
    tumour, normal = (
        fit_joint_density(joint.points, joint.counts * members)
        for members in (rough > settings.rough, rough <= settings.rough)
    )
    posterior = joint.map_to_voxels(compute_tumour_posterior(tumour, normal))
    membership = optimise_memberships(posterior, settings.beta, settings.tolerance)

    def build_steps() -> list[Step]:
        mask = membership >= settings.threshold
        return [
            *joint.create_figures(region, mask),
            region.create_figure("C-means membership", joint.map_to_voxels(rough)),
            region.create_figure("Tumour's share of the likelihood", posterior),
            region.create_figure("Membership", membership, mask),
        ]

    return region.estimate(membership, settings.threshold, steps=build_steps)


def fit_joint_density(points: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Fit a full-covariance Gaussian to `points` (features, points) with `weights`; return its density."""
    total = weights.sum()
    if total == 0:
        return np.zeros(weights.size)
    offsets = points - (points @ weights / total)[:, None]
    covariance = (offsets * weights) @ offsets.T / total + MIN_SD**2 * np.eye(len(points))
    squared = (offsets * np.linalg.solve(covariance, offsets)).sum(axis=0)
    return np.exp(-0.5 * squared) / np.sqrt(np.linalg.det(2 * np.pi * covariance))
