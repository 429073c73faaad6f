"""Regions against SimpleITK, and their classification on real PETs whose patient the classifier never saw."""

import csv

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

import lesionfield as lf
from benchmarks.whole_bodies import FDG_SCANS, is_labelled_lesion, read_pet
from lesionfield.io.labels import read_truth
from lesionfield.model import Grid, Reason, Scan, Uptake, Volume
from lesionfield.segmentation.detection.hot_spots import find_candidates, find_hot_spots
from tests.support import bodies
from tests.support.bodies import get_tumour_sites, make_scan, measure_excluded_fraction, plant_tumour

BLADDER_MM = (12, 30, -679)  # in pet-ct


@pytest.fixture
def pet(shared, request):
    name = getattr(request, "param", "pet-ct")
    with bodies.hold_out_patient(name):
        yield read_pet(name)


def classify(pet):
    return find_candidates(make_scan(pet), 4, 3)


def get_spot_at(spots, position):
    return next(spot for spot in spots if spot.contains(np.array(position)))


@pytest.mark.parametrize("seed", range(3))
def test_regions_of_random_image_match_simpleitk(seed):
    rng = np.random.default_rng(seed)
    values = 3 + 9 * ndimage.gaussian_filter(rng.standard_normal((20, 24, 28)), 1).astype(np.float32)
    pet = Volume(Grid.of(values.shape, rng.uniform(2, 5, 3)), values)
    image = sitk.GetImageFromArray(values)
    image.SetSpacing(pet.grid.spacing_mm[::-1])
    shapes = sitk.LabelShapeStatisticsImageFilter()
    shapes.Execute(sitk.ConnectedComponent(image >= 4))
    expected_ml = sorted((shapes.GetPhysicalSize(label) / 1000 for label in shapes.GetLabels()), reverse=True)

    spots = find_hot_spots(make_scan(pet), 4, 0.2)

    assert [spot.volume_ml for spot in spots] == pytest.approx([ml for ml in expected_ml if ml >= 0.2])
    assert len(spots) > 5 and not any(spot.organ for spot in spots)


@pytest.mark.parametrize(("pet", "name"), [(name, name) for name in FDG_SCANS], indirect=["pet"])
def test_no_region_of_real_body_is_decided_wrongly(pet, name):
    decided = [spot for spot in classify(pet) if not spot.doubt]

    assert any(spot.organ for spot in decided)
    assert [not spot.organ for spot in decided] == [is_labelled_lesion(name, spot.peak) for spot in decided]


def test_organs_are_named(pet):
    spots = classify(pet)
    positions = {"brain": (21, -16, -11), "heart": (30, -26, -299), "kidney": (-49, 54, -482)}

    for organ, position in (positions | {"bladder": BLADDER_MM}).items():
        assert get_spot_at(spots, position).organ == organ


@pytest.mark.parametrize(
    ("pet", "centre", "radii_mm"),
    [(name, *site) for name in ("body03", "pet-ct") for site in get_tumour_sites(name).values()],
    ids=[f"{name} {site}" for name in ("body03", "pet-ct") for site in get_tumour_sites(name)],
    indirect=["pet"],
)
def test_planted_tumour_is_not_excluded(pet, centre, radii_mm):
    assert measure_excluded_fraction(pet, centre, radii_mm, suv=9) < 0.03


@pytest.mark.parametrize("site", ["over the bladder", "rectum", "prostate"])
def test_pelvic_tumour_hotter_than_urine_is_not_excluded(pet, site):
    dilute = bodies.transform_uptake(pet, BLADDER_MM, 55, lambda suv: np.maximum(suv.clip(0, 1.2), suv / 6))
    assert measure_excluded_fraction(dilute, *get_tumour_sites("pet-ct")[site], suv=25) < 0.03


def test_mass_beside_resting_heart_is_not_excluded(pet):
    resting = bodies.transform_uptake(pet, (58, -20, -303), 55, lambda suv: suv.clip(0, 1.8))
    assert measure_excluded_fraction(resting, (45, -30, -265), (50, 45, 50), suv=8) == 0


def test_whole_brain_is_excluded_but_not_tumour_in_it(pet):
    grid = Grid.of(np.add(pet.grid.shape, (70, 0, 0)), pet.grid.spacing_mm, pet.grid.origin, pet.grid.axes)
    pet = Volume(grid, np.pad(pet.array, ((0, 70), (0, 0), (0, 0))))
    head, brain, tumour = ((22, -55, 40), (78, 100, 85), 1), ((22, -50, 45), (66, 86, 66), 9), (50, -30, 60)
    for part in (head, brain, (tumour, (14, 14, 14), 30)):
        pet, _ = plant_tumour(pet, *part)

    spots = classify(pet)

    assert spots[0].organ == Reason.BRAIN and spots[0].volume_ml > 1200
    assert get_spot_at(spots, tumour).organ is None


def test_classification_is_independent_of_axis_order(pet):
    grid = pet.grid.flipped([0, 1, 2]).transposed([1, 0, 2])
    reordered = Volume(grid, np.flip(pet.array).transpose(1, 0, 2))

    first, second = (
        sorted((round(s.volume_ml, 6), str(s.organ)) for s in classify(v)) for v in (pet, reordered)
    )

    assert first == second


@pytest.mark.parametrize(("low_mm", "high_mm"), [(-881, -600), (-881, -720)], ids=["pelvis", "legs"])
def test_partial_scan_excludes_only_the_bladder(pet, low_mm, high_mm):
    spots = classify(bodies.crop_heights(pet, low_mm, high_mm))

    assert [spot.organ for spot in spots if spot.organ] == [Reason.BLADDER] * (high_mm > BLADDER_MM[2])
    sarcoma = get_spot_at(spots, (45, 45, -790))
    assert not (sarcoma.organ or sarcoma.doubt)


@pytest.mark.parametrize("pet", ["body03"], indirect=True)
def test_ureter_is_excluded_and_node_on_its_course_is_not(pet):
    spots = classify(plant_tumour(pet, (-20, 18, -670), (12, 12, 14), 9)[0])

    assert get_spot_at(spots, (51, 23, -717)).organ == Reason.URETER
    assert get_spot_at(spots, (-20, 18, -670)).organ is None


@pytest.mark.parametrize("pet", ["body07"], indirect=True)
def test_small_focus_hotter_than_lesions_is_undecided(pet):
    small = [spot for spot in classify(pet) if spot.volume_ml < 3]
    assert [(round(spot.suv_max), spot.doubt.code) for spot in small] == [(13, "small-hot-focus")]


@pytest.mark.parametrize(("name", "factor"), [("body02", 1), ("body16", 1), ("pet-ct", 2.2), ("body04", 2.2)])
def test_all_is_undecided_if_liver_is_over_threshold(shared, name, factor):
    pet = read_pet(name)
    with bodies.hold_out_patient(name):
        spots = classify(Volume(pet.grid, factor * pet.array))
    assert {spot.doubt.code for spot in spots} == {"liver-over-threshold"}


def test_all_is_undecided_for_other_tracer(pet):
    spots = find_candidates(make_scan(pet, tracer="Ga-68 PSMA-11"), 4, 3)
    assert {spot.doubt.code for spot in spots} == {"other-tracer"}


def test_kidney_is_undecided_where_ct_shows_bone(pet):
    bone = Volume(Grid.centred((-49, 54, -482), (20, 20, 20), (5, 5, 5)), np.full((20, 20, 20), 500))
    spots = find_candidates(Scan(pet=make_scan(pet).pet, ct=bone, uptake=Uptake(True)), 4, 3)

    assert get_spot_at(spots, (-49, 54, -482)).doubt and get_spot_at(spots, (77, 54, -473)).organ


@pytest.mark.parametrize("name", ["sarcoma", "lung-sim"])
def test_no_scored_tumour_is_excluded(shared, name):
    directory = shared / "data/cases" / name
    for row in csv.DictReader((directory / "cases.csv").read_text().splitlines()):
        scan = lf.read(pet=directory / row["pet"], pet_units="suv")
        for spot in (spot for spot in find_hot_spots(scan, 4, 3) if spot.organ):
            truth = read_truth(directory / row["truth"], scan)
            assert not (truth.mask_on(spot.mask.grid) & spot.mask.array).any(), row["case"]
