"""The fuzzy Markov random field on PET/CT of Guo et al. (2014), doi:10.1155/2014/401201.

Each voxel has a membership x of the tumour, from 0 to 1. It is tumour only as far as both images say so,
and normal as far as either does:

    p(y | x) = x·min(p₁₁(SUV), p₂₁(HU)) + (1 − x)·max(p₁₀(SUV), p₂₀(HU))

Sections and equations are numbered as in the paper. `docs/methods/guo2014.md` lists every departure from it.

>>> import lesionfield as lf
>>> from lesionfield import phantoms
>>> lung = phantoms.simulate_lung_pet_ct(size="small")
>>> lesion = lf.segment(lung.scan, lung.click, box=lung.box, method="guo2014", settings={"beta": 0.02})
>>> print(lung.truths[0].dice(lesion.mask) > 0.8)
True
"""

from dataclasses import dataclass, replace

import numpy as np

from lesionfield.imageops.components import select_components_near
from lesionfield.model import Estimate, Prompt, Scan, Step, Volume
from lesionfield.model.flags import Flag
from lesionfield.segmentation.kernels import fuzzy
from lesionfield.segmentation.kernels.cmeans import LEVELS, Histogram
from lesionfield.segmentation.region import (
    CLICK_MM,
    MAX_VOXELS,
    VOXELS_RANGE,
    Region,
    compute_border_fraction,
)
from lesionfield.segmentation.registry import check_ranges

_PEAK_MM = 10.0  # the PET's maximum b is taken within this distance of the click
_TISSUE_MM = 4.0  # the CT's tumour class is chosen within this distance
_MAX_BORDER_FRACTION = 0.01  # of the box's faces that may exceed the threshold a
_FRACTION_STEP, _MAX_FRACTION = 0.1, 0.75
_DENSITY_EPSILON = 1e-9  # a value with zero density in both classes counts as normal tissue


@dataclass(frozen=True)
class FieldSettings:
    """The parameters of equation 4 and its optimiser.

    Attributes:
        beta: The weight of smoothness between neighbours. From about 0.1, small tumours vanish.
        threshold: The minimum membership of a tumour voxel.
        tolerance: The optimiser stops when no membership changes by more than this.
        max_voxels: A box with more voxels than this is downsampled.
    """

    beta: float = 0.02
    threshold: float = 0.5
    tolerance: float = 0.005
    max_voxels: int = MAX_VOXELS

    def __post_init__(self) -> None:
        check_ranges(
            self,
            beta=(1e-6, 10),
            threshold=(0.01, 0.99),
            tolerance=(1e-6, 0.1),
            max_voxels=VOXELS_RANGE,
        )


@dataclass(frozen=True)
class PetSettings(FieldSettings):
    """The parameters of `FieldSettings`, plus those of the PET intensity classes.

    Attributes:
        pet_clusters: C-means clusters on the PET.
        rough: The C-means membership above which a voxel is in the rough tumour class.
        a_fraction: Where the PET threshold `a` lies, from the normal tissue's level (0) to the click's (1).
    """

    pet_clusters: int = 3
    rough: float = 0.1
    a_fraction: float = 0.4

    def __post_init__(self) -> None:
        super().__post_init__()
        check_ranges(self, pet_clusters=(2, 8), rough=(0.01, 0.9), a_fraction=(0, 1))


@dataclass(frozen=True)
class Settings(PetSettings):
    """The parameters of `PetSettings`, plus that of the CT intensity classes.

    Attributes:
        ct_clusters: C-means clusters on the CT.
    """

    a_fraction: float = 0.35
    ct_clusters: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_ranges(self, ct_clusters=(2, 8))


def outline(scan: Scan, prompt: Prompt, settings: Settings) -> Estimate:
    """Segment the lesion at the click of `prompt`, inside its box, on the CT's grid."""
    if scan.pet is None or scan.ct is None:
        pet_estimate = outline_on_pet(scan, prompt, settings)
        return replace(pet_estimate, flags=(*pet_estimate.flags, Flag.NO_CT()))
    region = Region.from_prompt(scan.grid, prompt, settings.max_voxels)

    # Section 3: fuzzy C-means splits each image roughly into tumour and normal tissue.
    pet = classify_pet(region, scan.pet, settings.pet_clusters, settings.rough)
    ct = classify_ct(region, scan.ct, settings.ct_clusters, settings.rough)

    # Equation 6 for the tumour on PET, and equation 5, a Gaussian, for the other three classes.
    p11 = pet.image.map_to_voxels(compute_pet_tumour_density(region, pet, ct.mask, settings.a_fraction))
    p10 = pet.image.map_to_voxels(pet.image.fit_density(~pet.is_tumour))
    p21 = ct.image.map_to_voxels(ct.image.fit_density(ct.is_tumour))
    p20 = ct.image.map_to_voxels(ct.image.fit_density(~ct.is_tumour))

    # Equations 3 and 4: the memberships that maximise C(x).
    posterior = compute_tumour_posterior(np.minimum(p11, p21), np.maximum(p10, p20))
    membership = fuzzy.optimise_memberships(posterior, settings.beta, settings.tolerance)

    def build_steps() -> list[Step]:
        tumour = membership >= settings.threshold
        return [
            region.create_figure("CT", ct.image.values, tumour),
            region.create_figure("PET", pet.image.values, tumour),
            region.create_figure("C-means membership, CT", ct.image.map_to_voxels(ct.membership), ct.mask),
            region.create_figure(
                "C-means membership, PET", pet.image.map_to_voxels(pet.membership), pet.mask
            ),
            region.create_figure("Tumour on CT, p₂₁", p21),
            region.create_figure("Tumour on PET, p₁₁", p11),
            region.create_figure("Normal on CT, p₂₀", p20),
            region.create_figure("Normal on PET, p₁₀", p10),
            region.create_figure("Tumour's share of the likelihood", posterior),
            region.create_figure("Membership", membership, tumour),
        ]

    # The end of section 2.2: a threshold on the memberships gives the tumour.
    return region.estimate(membership, settings.threshold, steps=build_steps)


def outline_on_pet(scan: Scan, prompt: Prompt, settings: PetSettings) -> Estimate:
    """Segment without a CT, as in the paper's figure 5: p(y | x) = x·p₁₁(SUV) + (1 − x)·p₁₀(SUV)."""
    region = Region.from_prompt(scan.grid, prompt, settings.max_voxels)
    pet = classify_pet(region, scan.bright_image(), settings.pet_clusters, settings.rough)
    all_voxels = np.ones(region.grid.shape, bool)
    p11 = compute_pet_tumour_density(region, pet, all_voxels, settings.a_fraction)
    p10 = pet.image.fit_density(~pet.is_tumour)
    posterior = pet.image.map_to_voxels(compute_tumour_posterior(p11, p10))
    membership = fuzzy.optimise_memberships(posterior, settings.beta, settings.tolerance)

    def build_steps() -> list[Step]:
        tumour = membership >= settings.threshold
        return [
            region.create_figure("PET", pet.image.values, tumour),
            region.create_figure("C-means membership", pet.image.map_to_voxels(pet.membership), pet.mask),
            region.create_figure("Tumour, p₁₁", pet.image.map_to_voxels(p11)),
            region.create_figure("Normal, p₁₀", pet.image.map_to_voxels(p10)),
            region.create_figure("Membership", membership, tumour),
        ]

    return region.estimate(membership, settings.threshold, steps=build_steps)


@dataclass(frozen=True, eq=False)
class RoughClass:
    """One image's rough tumour class.

    Attributes:
        image: The image on the common scale.
        membership: Each level's C-means membership of the tumour class.
        is_tumour: Whether each level is in the class.
        level: The tumour's typical level.
    """

    image: Histogram
    membership: np.ndarray
    is_tumour: np.ndarray
    level: float

    @property
    def mask(self) -> np.ndarray:
        """The voxels in the class."""
        return self.image.map_to_voxels(self.is_tumour)


def compute_capped_histogram(region: Region, image: Volume) -> Histogram:
    """Bin `image` in `region`, capped at the peak near the click so that a brighter organ gets no cluster."""
    values = region.read(image)
    return Histogram.from_values(values, ceiling=region.get_values_near_click(values, _PEAK_MM).max())


def classify_pet(region: Region, pet: Volume, clusters: int, rough: float) -> RoughClass:
    """Classify the click's cluster of `pet` and all brighter ones as tumour, but never the darkest."""
    image = compute_capped_histogram(region, pet)
    memberships = image.compute_memberships(clusters)
    click_bin = round(region.get_values_near_click(image.bins, CLICK_MM).mean())
    first_cluster = max(int(memberships[:, click_bin].argmax()), 1)
    membership = memberships[first_cluster:].sum(axis=0)
    # Memberships rise again far below a cluster's centre, where no voxel is tumour.
    membership[: memberships[first_cluster - 1].argmax()] = 0
    is_tumour = np.maximum.accumulate(membership > rough)
    # A click in a photopenic core underestimates the tumour's level.
    level = max(LEVELS[click_bin], LEVELS[memberships[1].argmax()])
    return RoughClass(image, membership, is_tumour, level)


def classify_ct(region: Region, ct: Volume, clusters: int, rough: float) -> RoughClass:
    """Classify the click's cluster of `ct` as tumour: solid against lung, or soft tissue against bone."""
    image = Histogram.from_values(ct.sample(region.grid))
    memberships = image.compute_memberships(clusters)
    nearby_bins = np.sort(region.get_values_near_click(image.bins, _TISSUE_MM))
    click_bin = nearby_bins[3 * nearby_bins.size // 4]  # a small nodule fills only part of the sphere
    click_cluster = int(memberships[:, click_bin].argmax())
    membership = memberships[click_cluster].copy()
    if click_cluster > 0:
        membership[: memberships[click_cluster - 1].argmax()] = 0
    if click_cluster < clusters - 1:
        membership[memberships[click_cluster + 1].argmax() :] = 0
    return RoughClass(image, membership, membership > rough, LEVELS[click_bin])


def compute_pet_tumour_density(
    region: Region, pet: RoughClass, solid: np.ndarray, fraction: float
) -> np.ndarray:
    """Return p₁₁ at each level (equation 6): 1 / (b − a) from the threshold `a` up, with b = 1.

    `a` lies at a fraction of the interval from the normal tissue's level to the tumour's. The box is loose,
    so the fraction is raised while the voxels above `a` reach its faces.

    Args:
        region: The box.
        pet: The PET's rough class.
        solid: The voxels in the CT's tumour class. The background level is estimated from these only.
        fraction: The minimum fraction.
    """
    normal = pet.image.bins[solid & ~pet.mask]
    background = normal.mean() * LEVELS[1] if normal.size else 0.0
    for candidate_fraction in np.arange(fraction, max(fraction, _MAX_FRACTION) + 1e-9, _FRACTION_STEP):
        a = min(background + candidate_fraction * (pet.level - background), LEVELS[-2])
        above = solid & (pet.image.bins >= int(np.searchsorted(LEVELS, a)))
        if compute_border_fraction(above) <= _MAX_BORDER_FRACTION or (
            compute_border_fraction(select_components_near(above, region.grid, [region.click]))
            <= _MAX_BORDER_FRACTION
        ):
            break
    return (a <= LEVELS) / (1 - a)


def compute_tumour_posterior(tumour: np.ndarray, normal: np.ndarray) -> np.ndarray:
    """Return T / (T + N) for the densities `tumour` and `normal`.

    Up to a constant, equation 4's ln(xT + (1 − x)N) depends on T and N only through this ratio.
    """
    return tumour / (tumour + normal + np.float32(_DENSITY_EPSILON))
