"""Properties of both papers' methods and all their baselines."""

import csv
from dataclasses import fields, replace

import numpy as np
import pytest

import lesionfield as lf
from lesionfield import phantoms
from lesionfield.errors import Refusal
from lesionfield.model import BImage, Grid, Prompt, Scan, Uptake, Volume
from lesionfield.model.flags import Flag
from lesionfield.segmentation.registry import METHODS, parse_settings, supports_scan

NAMES = [name for name in METHODS if name not in ("auto", "isocontour")]


@pytest.fixture(scope="module")
def subjects():
    return phantoms.simulate_lung_pet_ct(size="small"), phantoms.simulate_liver_dwi(size="small")


def permute_axes(volume, order=(2, 0, 1)):
    """The same image with its axes in another order and all flipped."""
    grid, order = volume.grid, list(order)
    permuted = Grid.centred(
        grid.centre,
        np.array(grid.shape)[order],
        np.array(grid.spacing_mm)[order],
        -np.array(grid.axes)[order],
    )
    return Volume(permuted, np.flip(volume.array.transpose(order)))


@pytest.mark.parametrize("name", NAMES)
def test_segmentation_is_invariant_to_axis_order(name, subjects):
    settings = {"adaptive": True} if name == "threshold" else {}  # the liver itself is over a plain 40%
    for subject in (candidate for candidate in subjects if supports_scan(name, candidate.scan)):
        scan, truth = subject.scan, subject.truths[0]
        permuted = Scan(
            pet=scan.pet and permute_axes(scan.pet),
            ct=scan.ct and permute_axes(scan.ct, (0, 2, 1)),
            dwi=tuple(replace(image, volume=permute_axes(image.volume)) for image in scan.dwi),
        )
        for box in (truth.box, truth.slice_box):
            first, second = (
                lf.segment(candidate, truth.click, box=box, method=name, settings=settings).mask
                for candidate in (scan, permuted)
            )
            assert truth.dice(first) > 0.55
            assert np.count_nonzero(first.array ^ second.mask_on(first.grid)) <= 0.002 * first.array.sum()


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", NAMES)
def test_degenerate_images_and_boxes_give_valid_estimate(name):
    method, rng = METHODS[name].load(), np.random.default_rng(7)
    for trial in range(40):
        grid = Grid.of(rng.integers([1, 2, 2], [7, 14, 14]), rng.uniform(0.5, 9, 3))
        values = [
            rng.normal(0, 100, grid.shape),
            rng.integers(0, 2, grid.shape) * 1e-6,
            np.arange(grid.size).reshape(grid.shape) == rng.integers(grid.size),
            -rng.exponential(1e9, grid.shape),
        ][trial % 4]
        image = Volume(grid, values)
        scans = [
            Scan(pet=image, ct=Volume(grid, rng.normal(0, 300 * (trial % 5 > 0), grid.shape))),
            Scan(ct=image),
            Scan(dwi=(BImage(0, Volume(grid, np.zeros(grid.shape)), "0"), BImage(500, image, "500"))),
        ]
        points = tuple(map(tuple, grid.to_patient(rng.integers(grid.shape, size=(1 + trial % 2, 3)))))
        prompt = Prompt(at=points, box=tuple(map(tuple, grid.corners(outer=True)[[0, -1]])))
        for scan in (
            candidate for candidate in scans if supports_scan(name, candidate) and np.ptp(values * 1.0)
        ):
            estimate = method.outline(scan, prompt, method.Settings())
            assert 0 <= estimate.membership.array.min() <= estimate.membership.array.max() <= 1 + 1e-6
            assert estimate.steps()
            assert not dict(estimate.by_b)  # the other b-image is blank


@pytest.mark.parametrize("name", NAMES)
def test_settings_out_of_range_are_rejected(name):
    defaults = parse_settings(name, {})
    for field in fields(defaults):
        if not isinstance(getattr(defaults, field.name), bool):
            with pytest.raises(Refusal, match=field.name):
                parse_settings(name, {field.name: -1})


@pytest.mark.parametrize("name", ["fcm", "gaussian-mrf"])
def test_use_ct_false_ignores_the_ct(name, subjects):
    lung = subjects[0]
    other = replace(lung.scan, ct=Volume(lung.scan.ct.grid, np.flip(lung.scan.ct.array)))

    def measure_volumes(use_ct):
        options = {"box": lung.box, "method": name, "settings": {"use_ct": use_ct}}
        return {lf.segment(scan, lung.click, **options).measurements.volume_ml for scan in (lung.scan, other)}

    assert len(measure_volumes(use_ct=False)) == 1
    assert len(measure_volumes(use_ct=True)) == 2


class TestThreshold:
    GRID = Grid((21, 21, 41), (2, 2, 2))
    CLICK, BOX = (24, 20, 20), (0, 0, 0, 80, 40, 40)

    def make_scan(self, *, is_suv=True):
        """A cone that peaks at 10 on a background of 2, and a far hotter spot apart from it."""
        values = np.maximum(10 - self.GRID.distances_mm((20, 20, 20)) * 0.53, 2)
        values[self.GRID.distances_mm((66, 20, 20)) < 6] = 50
        return Scan(pet=Volume(self.GRID, values), uptake=Uptake(is_suv=is_suv))

    def segment_lesion(self, scan, **options):
        return lf.segment(scan, self.CLICK, box=self.BOX, method="threshold", **options)

    @pytest.mark.parametrize(
        ("settings", "level"), [({}, 4), ({"percent": 70}, 7), ({"suv": 2.5}, 2.5), ({"adaptive": True}, 5.2)]
    )
    def test_outside_point_removes_component_and_recomputes_maximum(self, settings, level):
        scan = self.make_scan()
        mask = self.segment_lesion(scan, settings=settings, not_at=(66, 20, 20)).mask.mask_on(self.GRID)
        assert np.array_equal(mask, (scan.pet.array >= level) & (scan.pet.array < 50))

    def test_click_below_threshold_is_excluded_and_flagged(self):
        scan = self.make_scan()
        lesion = self.segment_lesion(scan)
        assert np.array_equal(lesion.mask.mask_on(self.GRID), scan.pet.array == 50)
        assert Flag.UNDER_THRESHOLD.is_in(lesion.flags)

    def test_all_components_and_holes_are_preserved(self):
        scan = self.make_scan()
        scan.pet.voxels[10, 10, 9:11] = 0
        assert np.array_equal(
            self.segment_lesion(scan, settings={"suv": 5}).mask.mask_on(self.GRID), scan.pet.array >= 5
        )

    @pytest.mark.parametrize(("centre_mm", "is_joined"), [(66, False), (42, True)])
    def test_removed_organ_includes_blurred_rim(self, centre_mm, is_joined):
        lesion, organ = (np.exp(-((self.GRID.distances_mm((x, 20, 20)) / 8) ** 2)) for x in (22, centre_mm))
        values = 0.5 + 10 * lesion + 80 * organ
        segmented = self.segment_lesion(Scan(pet=Volume(self.GRID, values)), not_at=(centre_mm, 20, 20))
        mask = segmented.mask.mask_on(self.GRID)
        assert mask.sum() == pytest.approx(np.count_nonzero(0.5 + 10 * lesion >= 4.2), rel=0.15 * is_joined)
        assert values[mask].max() < 11
        assert Flag.THRESHOLD_PARTED.is_in(segmented.flags) == is_joined

    @pytest.mark.parametrize(
        ("case", "settings", "volume_ml", "suv_mean"),
        [("STS_017", {}, 92.2, 11.73), ("STS_039", {"suv": 4}, 61.2, 5.10)],
    )
    def test_real_sarcomas_match_reference_threshold(self, shared, case, settings, volume_ml, suv_mean):
        directory = shared / "data/cases/sarcoma"
        row = next(
            row
            for row in csv.DictReader((directory / "cases.csv").read_text().splitlines())
            if row["case"] == case
        )
        scan = lf.read(pet=directory / row["pet"], ct=directory / row["ct"], pet_units="suv")
        measurements = lf.segment(
            scan, row["at"], box=row["box"], method="threshold", settings=settings
        ).measurements
        assert (measurements.volume_ml, measurements.suv_mean) == pytest.approx(
            (volume_ml, suv_mean), rel=0.015
        )

    def test_fixed_suv_requires_suv_units(self):
        with pytest.raises(Refusal, match="needs a PET in SUV"):
            lf.segment(
                self.make_scan(is_suv=False),
                self.CLICK,
                box=self.BOX,
                method="threshold",
                settings={"suv": 3},
            )

    def test_conflicting_thresholds_are_rejected(self):
        with pytest.raises(Refusal, match="Set suv alone"):
            parse_settings("threshold", {"suv": 3, "percent": 50})

    def test_suv_above_box_maximum_finds_no_lesion(self):
        lesion = self.segment_lesion(self.make_scan(), settings={"suv": 60})
        assert not lesion.found
        assert lesion.measurements.suv_max is None
