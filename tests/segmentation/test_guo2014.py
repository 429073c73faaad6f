"""Guo's method compared with direct implementations of the paper's equations."""

import doctest
import itertools

import numpy as np
import pytest
from scipy import ndimage, stats

import lesionfield as lf
from lesionfield import phantoms
from lesionfield.model import Prompt, Scan, Volume
from lesionfield.model.flags import Flag
from lesionfield.segmentation import guo2014
from lesionfield.segmentation.baselines.gaussian_mrf import fit_joint_density
from lesionfield.segmentation.guo2014 import compute_tumour_posterior
from lesionfield.segmentation.kernels.cmeans import LEVELS, Histogram, run_c_means
from lesionfield.segmentation.kernels.fuzzy import optimise_memberships

NEIGHBOURHOOD = np.ones((3, 5, 5))


@pytest.fixture(scope="module")
def lung():
    return phantoms.simulate_lung_pet_ct(size="small")


def compute_objective(x, tumour, normal, beta):
    """Equation 4."""
    total = np.log(x * tumour + (1 - x) * normal).sum()
    padded = np.pad(x, 2, constant_values=np.nan)
    for shift in itertools.product((-1, 0, 1), range(-2, 3), range(-2, 3)):
        total -= beta * np.nansum((padded - np.roll(padded, shift, (0, 1, 2))) ** 2)
    return total


def compute_gradient(x, tumour, normal, beta):
    neighbours = ndimage.convolve(np.ones(x.shape), NEIGHBOURHOOD, mode="constant")
    pull = neighbours * x - ndimage.convolve(x, NEIGHBOURHOOD, mode="constant")
    return (tumour - normal) / (x * tumour + (1 - x) * normal) - 4 * beta * pull


def make_likelihoods(seed, shape):
    rng = np.random.default_rng(seed)
    tumour, normal = rng.uniform(0.2, 3, (2, *shape))
    tumour[:, : shape[1] // 2] *= 4
    tumour[:, :, -2:] = 0
    return tumour, normal


def test_module_doctest_passes():
    assert doctest.testmod(guo2014) == (0, 5)


def test_reference_gradient_matches_equation_4():
    tumour, normal = make_likelihoods(0, (3, 6, 6))
    x, direction = np.random.default_rng(1).uniform(0.2, 0.8, (2, *tumour.shape))
    ends = [compute_objective(x + sign * 1e-6 * direction, tumour, normal, 0.03) for sign in (1, -1)]
    assert (ends[0] - ends[1]) / 2e-6 == pytest.approx(
        (compute_gradient(x, tumour, normal, 0.03) * direction).sum()
    )


@pytest.mark.parametrize(("shape", "beta"), [((5, 9, 8), 0.02), ((4, 7, 9), 0.002), ((1, 8, 8), 0.1)])
def test_optimiser_matches_gradient_ascent(shape, beta):
    tumour, normal = make_likelihoods(2, shape)
    x = np.full(shape, 0.5)
    for _ in range(20_000):
        x, before = np.clip(x + 0.03 * compute_gradient(x, tumour, normal, beta), 0, 1 - 1e-9), x
        if np.linalg.norm(x - before) < 1e-6:
            break
    actual = optimise_memberships(compute_tumour_posterior(tumour, normal), beta, tolerance=1e-6)
    assert np.mean((x > 0.02) & (x < 0.98)) > 0.05
    assert actual == pytest.approx(x, abs=2e-3)
    assert compute_objective(actual, tumour, normal, beta) == pytest.approx(
        compute_objective(x, tumour, normal, beta), abs=1e-3
    )


@pytest.mark.parametrize("beta", [0.02, 0.5])
def test_windowed_solution_is_globally_optimal(beta):
    tumour = np.zeros((15, 40, 40))
    tumour[4:10, 12:26, 14:28] = 30
    x = optimise_memberships(compute_tumour_posterior(tumour, 1.0), beta, tolerance=1e-6).astype(float)
    step = np.clip(x + 0.01 * compute_gradient(x, tumour, 1.0, beta), 0, 1) - x
    assert x.max() > 0.2
    assert np.abs(step).max() < 1e-4


def test_default_tolerance_is_close_to_the_optimum():
    posterior, settings = compute_tumour_posterior(*make_likelihoods(3, (8, 20, 20))), guo2014.Settings()
    exact = optimise_memberships(posterior, settings.beta, 1e-6)
    assert optimise_memberships(posterior, settings.beta, settings.tolerance) == pytest.approx(
        exact, abs=0.03
    )


@pytest.mark.parametrize("features", [1, 2])
def test_c_means_satisfies_bezdek_equations(features):
    rng = np.random.default_rng(4)
    points = rng.choice([0.1, 0.5, 0.9], 200) + rng.normal(0, 0.05, (features, 200))
    counts = rng.integers(1, 5, 200)
    u = np.repeat(run_c_means(points, counts * 1.0, 3), counts, axis=1)
    voxels = np.repeat(points.T, counts, axis=0)
    centres = u**2 @ voxels / (u**2).sum(axis=1, keepdims=True)
    d = np.linalg.norm(voxels - centres[:, None], axis=2)
    assert u == pytest.approx(1 / ((d[:, None] / d[None]) ** 2).sum(axis=1), abs=2e-3)
    assert centres[:, 0] == pytest.approx([0.1, 0.5, 0.9], abs=0.03)


def test_class_densities_match_fitted_gaussians():
    values = np.random.default_rng(5).gamma(3, 2, (6, 20, 20)).astype(np.float32)
    image = Histogram.from_values(values)
    scaled = LEVELS[image.bins]
    assert scaled == pytest.approx((values - values.min()) / np.ptp(values), abs=0.51 / 255)
    low = scaled[scaled < 0.3]
    assert image.fit_density(LEVELS < 0.3) == pytest.approx(stats.norm.pdf(LEVELS, low.mean(), low.std()))

    points = np.random.default_rng(6).multivariate_normal([0, 0], [[1, 0.6], [0.6, 2]], 100)
    expected = stats.multivariate_normal(points.mean(0), np.cov(points.T, bias=True)).pdf(points)
    assert fit_joint_density(points.T, np.ones(100)) == pytest.approx(expected, rel=1e-3)


def test_likelihood_uses_min_and_max(lung):
    estimate = guo2014.outline(lung.scan, Prompt(at=(lung.click,), box=lung.box), guo2014.Settings())
    images = {step.title.split(", ")[-1]: step.image.array for step in estimate.steps()}
    tumour, normal = np.minimum(images["p₁₁"], images["p₂₁"]), np.maximum(images["p₁₀"], images["p₂₀"])
    assert images["Tumour's share of the likelihood"] == pytest.approx(
        tumour / (tumour + normal + 1e-9), abs=1e-5
    )
    assert len(np.unique(images["p₁₁"])) == 2


def test_outline_is_invariant_to_intensity_scale(lung):
    pet, ct = lung.scan.pet, lung.scan.ct
    rescaled = Scan(pet=Volume(pet.grid, pet.array * 4096.0), ct=Volume(ct.grid, ct.array / 1024))
    first, second = (lf.segment(s, lung.click, box=lung.box, method="guo2014") for s in (lung.scan, rescaled))
    assert np.array_equal(first.mask.array, second.mask.array)


def test_missing_ct_falls_back_to_pet_with_flag(lung):
    lesion = lf.segment(Scan(pet=lung.scan.pet), lung.click, box=lung.box, method="guo2014")
    assert Flag.NO_CT.is_in(lesion.flags)
    assert lung.truths[0].dice(lesion.mask) > 0.7


def test_downsampled_box_preserves_volume(lung):
    fine, coarse = (
        lf.segment(lung.scan, lung.click, box=lung.box, method="guo2014", settings={"max_voxels": n})
        for n in (10**7, 12_000)
    )
    assert coarse.measurements.volume_ml == pytest.approx(fine.measurements.volume_ml, rel=0.15)


def test_real_sarcoma_from_dicom(shared):
    scan = lf.read(shared / "data/scans/pet-ct/dicom")
    box = (-17.8, -61.9, -868.2, 158.8, 102.2, -724.5)
    measured = lf.segment(scan, (58.6, 16.4, -773.4), box=box, method="guo2014").measurements
    assert measured.suv_max == pytest.approx(7.91, abs=0.01)
    assert measured.volume_ml == pytest.approx(366, rel=0.5)


def test_dice_on_simulated_lung_tumours(shared):
    rows = lf.evaluate(shared / "data/cases/lung-sim/cases.csv", method="guo2014", jobs=1)
    assert np.mean([row["dice"] for row in rows]) > 0.8
