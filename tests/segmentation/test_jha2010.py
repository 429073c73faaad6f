"""Jha's method compared with direct implementations of the paper's equations."""

import doctest

import numpy as np
import pytest
from scipy import ndimage, stats

import lesionfield as lf
from lesionfield import phantoms
from lesionfield.imageops.components import fill_holes
from lesionfield.model import BImage, Grid, Prompt, Scan, Volume
from lesionfield.model.flags import Flag
from lesionfield.segmentation import jha2010
from lesionfield.segmentation.kernels import icm


def make_disc(shape, centre, radius):
    return np.hypot(*(np.indices(shape) - np.reshape(centre, (2, 1, 1)))) <= radius


def add_noise(image, sd, seed=0):
    return image + np.random.default_rng(seed).normal(0, sd, image.shape)


def cluster_reference(y, classes, beta, iterations):
    """Sections II.C to II.E: an even split, then equation 6 in raster order and new statistics."""
    x = np.minimum((y * classes).astype(int), classes - 1)
    for _ in range(iterations):
        fitted = {k: (y[x == k].mean(), max(y[x == k].std(), icm.MIN_SD)) for k in np.unique(x)}
        for r, c in np.ndindex(y.shape):
            neighbours = x[max(r - 1, 0) : r + 2, max(c - 1, 0) : c + 2].ravel().tolist()
            neighbours.remove(x[r, c])
            costs = {
                k: np.log(sd)
                + (y[r, c] - mean) ** 2 / (2 * sd**2)
                + sum(-beta if n == k else beta for n in neighbours)
                for k, (mean, sd) in fitted.items()
            }
            x[r, c] = min(costs, key=costs.get)
    return x


def run_clustering(y, classes, beta, iterations):
    codes, fitted = np.zeros(np.add(y.shape, 2), np.int32), np.empty((classes, 3))
    icm.cluster_pixels(y, codes, fitted, beta, iterations)
    return codes, fitted


@pytest.mark.parametrize(("classes", "beta"), [(2, 0.15), (3, 0.15), (4, 0.0), (7, 1.0)])
def test_icm_matches_equation_6(classes, beta):
    y = jha2010.scale_to_unit_range(add_noise(make_disc((14, 17), (6, 8), 4), 0.3, classes))
    codes, fitted = run_clustering(y, classes, beta, 4)
    labels = icm.decode_labels(codes)
    assert np.array_equal(labels, cluster_reference(y, classes, beta, 4))
    for k in np.unique(labels):
        class_values = y[labels == k]
        assert fitted[k] == pytest.approx(
            [class_values.mean(), max(class_values.std(), icm.MIN_SD), class_values.size / y.size]
        )


def test_module_doctest_passes():
    assert doctest.testmod(jha2010) == (0, 6)


def test_neighbours_are_counted_by_class():
    codes, _ = run_clustering(np.random.default_rng(0).random((6, 7)), 7, 0.0, 0)
    class_indices, ring = np.arange(7)[:, None, None], [[[1, 1, 1], [1, 0, 1], [1, 1, 1]]]
    expected = ndimage.convolve((icm.decode_labels(codes) == class_indices) * 1, ring, mode="constant")
    assert np.array_equal(icm.count_neighbours(codes, class_indices), expected)


def test_divergence_matches_equation_7():
    y = jha2010.scale_to_unit_range(add_noise(make_disc((30, 30), (14, 14), 8), 0.1))
    _, fitted = run_clustering(y, 3, 0.15, 5)
    counts, edges = np.histogram(y, 32, (0, 1))
    mixture = sum(
        fraction * stats.norm.pdf((edges[1:] + edges[:-1]) / 2, mean, sd) for mean, sd, fraction in fitted
    )
    assert (counts == 0).any()
    assert icm.compute_divergence(y, fitted, 32) == pytest.approx(stats.entropy(mixture, counts + 0.5))


def test_three_tissues_give_three_classes():
    image = add_noise(make_disc((40, 40), (20, 24), 7) + (np.arange(40) > 10) * 1.0, 0.08)
    section = jha2010.segment_slice(image, (20, 24), jha2010.Settings())
    assert section.curve.x[np.argmin(section.curve.y)] == 3
    assert np.array_equal(section.mask, make_disc((40, 40), (20, 24), 7))


@pytest.mark.parametrize("seed", range(20))
def test_region_growing_and_filling_match_scipy(seed):
    rng = np.random.default_rng(seed)
    mask = rng.random(rng.integers(1, 25, 2)) < 0.62
    row, column = rng.integers(mask.shape).tolist()
    labels, _ = ndimage.label(mask)
    in_square = labels[max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2]
    assert np.array_equal(jha2010.grow_region(mask, (row, column)), np.isin(labels, in_square) & mask)
    assert np.array_equal(fill_holes(mask), ndimage.binary_fill_holes(mask))


def test_vote_overrides_noisy_seed():
    labels = np.pad(np.ones((3, 3), int), 2)
    labels[3, 3] = 2
    assert np.array_equal(jha2010.select_seed_class(labels, (3, 3)), labels == 1)


def test_window_separates_lesion_from_equally_bright_band():
    lesion = make_disc((41, 41), (20, 20), 7)
    image = lesion * 1.0
    image[19:22] = 1
    image = add_noise(image + 0.3, 0.05)
    without, windowed = (
        jha2010.segment_slice(image, (20, 20), jha2010.Settings(max_windows=n)) for n in (0, 5)
    )
    assert without.mask[20].all()
    assert not without.is_settled
    assert windowed.is_settled
    assert windowed.mask[lesion].mean() > 0.8
    assert not windowed.mask[:, [0, -1]].any()


def test_each_b_image_is_segmented_on_all_slices():
    grid = Grid((11, 48, 48), (5, 1.5, 1.5))
    spheres = {
        b: grid.distances_mm((34 + shift, 35, 25)) < 12 for b, shift in ((0, -4.5), (400, 3), (800, 0))
    }
    images = [
        BImage(b, Volume(grid, add_noise(sphere + 1.0, 0.1, b)), str(b)) for b, sphere in spheres.items()
    ]
    prompt = Prompt(at=((36, 33, 25),), box=((8, 10, 25), (60, 62, 25)))
    estimate = jha2010.outline(Scan(dwi=tuple(images)), prompt, jha2010.Settings())
    masks = {**estimate.by_b, "800": estimate.membership}
    for b, sphere in spheres.items():
        assert np.count_nonzero(masks[str(b)].mask_on(grid) ^ sphere) < 0.03 * sphere.sum()


def test_unconverged_slice_is_flagged():
    grid = Grid((5, 30, 30), (5, 1.5, 1.5))
    scan = Scan(dwi=(BImage(800, Volume(grid, add_noise(np.ones(grid.shape), 0.1)), "800"),))
    prompt = Prompt(((22, 22, 10),), box=((2, 2, 10), (42, 42, 10)))
    estimate = jha2010.outline(scan, prompt, jha2010.Settings(max_windows=0, max_classes=2, beta=1))
    assert Flag.UNSETTLED.is_in(estimate.flags)


def test_single_slice_box_recovers_phantom_adc():
    liver = phantoms.simulate_liver_dwi(size="small")
    truth = liver.truths[0]
    lesion = lf.segment(liver.scan, truth.click, box=truth.slice_box, method="jha2010")
    assert truth.dice(lesion.mask) > 0.8
    assert lesion.measurements.adc_mean_mm2_s == pytest.approx(truth.tumour.adc_mm2_s, rel=0.1)
    assert set(lesion.masks_by_b) == {image.name for image in liver.scan.dwi}


def test_dice_on_simulated_liver_lesions(shared):
    rows = lf.evaluate(shared / "data/cases/liver-sim/cases.csv", method="jha2010", jobs=1)
    assert np.mean([row["dice"] for row in rows]) > 0.79
