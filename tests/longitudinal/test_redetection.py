from dataclasses import replace

import numpy as np
import pytest

import lesionfield as lf
from lesionfield import phantoms
from lesionfield.model import MaskSource
from lesionfield.phantoms import LIVER_METASTASIS as METASTASIS
from lesionfield.phantoms import LUNG_TUMOUR as TUMOUR

TRANSFORM = phantoms.make_rigid_transform((18, -20, 12), (5, -4, 7), (0, 0, -140))
NEIGHBOUR = replace(METASTASIS, name="neighbour", centre=(-92, -20, -142), diameter_mm=20)


def simulate_liver(seed, *tumours, **options):
    return phantoms.simulate_liver_dwi(seed, size="small", tumours=tumours, **options)


@pytest.fixture(scope="module")
def baseline():
    phantom = simulate_liver(0, METASTASIS, NEIGHBOUR)
    return lf.segment(phantom.scan, at=phantom.click)


@pytest.fixture(scope="module")
def lung():
    return phantoms.simulate_lung_pet_ct(size="small")


def track_lesion(lesion, scan):
    visit = lf.follow(lesion, scan).visits[1]
    return visit.tracks[lesion.name], visit.lesion(lesion.name)


@pytest.mark.parametrize(("diameter", "adc"), [(1, 1), (0.5, 1.6), (1.25, 1)])
def test_changed_lesion_is_found_with_new_adc(baseline, diameter, adc):
    later = simulate_liver(1, METASTASIS.treated(diameter=diameter, adc=adc), NEIGHBOUR, motion=TRANSFORM)
    track, lesion = track_lesion(baseline, later.scan)
    assert track.status == "found"
    assert later.truths[0].dice(lesion.mask) > 0.6
    assert lesion.measurements.adc_mean_mm2_s == pytest.approx(adc * METASTASIS.adc_mm2_s, rel=0.12)


def test_lesion_faded_at_high_b_is_found_at_low_b(baseline):
    later = simulate_liver(1, METASTASIS.treated(adc=2.1), NEIGHBOUR, motion=TRANSFORM)
    track, lesion = track_lesion(baseline, later.scan)
    assert lesion.request.prompt.b < 800
    assert "faded at b = 800" in track.note
    assert later.truths[0].dice(lesion.mask) > 0.7


@pytest.mark.parametrize("b_values", [(0, 150, 400, 800), (0, 800)])
def test_resolved_lesion_is_not_matched_to_neighbour_or_vessel(baseline, b_values):
    later = simulate_liver(2, NEIGHBOUR, motion=TRANSFORM, b_values=b_values)
    track, lesion = track_lesion(baseline, later.scan)
    assert (track.status, track.is_gone, lesion) == ("not found", True, None)
    assert track.site == pytest.approx((TRANSFORM @ (*METASTASIS.centre, 1))[:3], abs=5)


def test_nearby_new_lesion_is_not_matched_to_resolved_one(baseline):
    new = replace(NEIGHBOUR, centre=(-82, 46, -142))
    assert track_lesion(baseline, simulate_liver(2, NEIGHBOUR, new).scan)[0].status == "not found"


def test_site_outside_scan_is_not_reported_as_resolved(baseline):
    scan = simulate_liver(1, METASTASIS, NEIGHBOUR).scan
    left = (slice(None), slice(None), slice(34, None))
    cropped = replace(scan, dwi=tuple(replace(image, volume=image.volume.crop(left)) for image in scan.dwi))
    track, _ = track_lesion(baseline, cropped)
    assert (track.status, track.is_gone) == ("outside scan", False)


def test_unregistrable_scan_gives_no_site(baseline):
    grid, rng = baseline.scan.grid, np.random.default_rng(0)
    noise = tuple(
        replace(image, volume=lf.Volume(grid, rng.random(grid.shape))) for image in baseline.scan.dwi
    )
    track, lesion = track_lesion(baseline, replace(baseline.scan, dwi=noise))
    assert (track.site, track.is_gone, lesion) == (None, False, None)


def test_low_contrast_outline_is_not_reported_as_resolved(baseline):
    grid = baseline.scan.grid
    sphere = lf.Volume(grid, (grid.distances_mm((-52, 38, -128)) < 10).astype(np.float32))
    plain = replace(baseline, outline=replace(baseline.outline, membership=sphere, by_b={}))
    plain = replace(plain, analysis=replace(plain.analysis, by_b={}))
    track, _ = track_lesion(plain, simulate_liver(1, METASTASIS, NEIGHBOUR).scan)
    assert (track.status, track.is_gone) == ("not found", False)


def test_single_slice_box_and_method_are_propagated():
    first, later = (
        simulate_liver(0, METASTASIS),
        simulate_liver(1, METASTASIS.treated(diameter=0.8), motion=TRANSFORM),
    )
    outside = (-60, 14, -142)
    baseline_lesion = lf.segment(
        first.scan, first.click, box=first.truths[0].slice_box, not_at=outside, method="jha2010"
    )
    _, lesion = track_lesion(baseline_lesion, later.scan)
    assert lesion.request.method == "jha2010"
    assert lesion.request.prompt.open_axis(later.scan.grid) == 0
    assert lesion.request.prompt.not_at[0] == pytest.approx((TRANSFORM @ (*outside, 1))[:3], abs=5)
    assert later.truths[0].dice(lesion.mask) > 0.6


def test_lung_tumour_is_tracked_across_flipped_axes(lung):
    baseline_lesion = lf.segment(lung.scan, lung.click, box=lung.box, method="guo2014")
    treated, axes = TUMOUR.treated(diameter=0.7, suv=0.5), ((0, 0, -1), (0, -1, 0), (1, 0, 0))
    later = phantoms.simulate_lung_pet_ct(
        1,
        size="small",
        tumours=[treated],
        motion=phantoms.make_rigid_transform((9, 20, -18), (0, 6, 7)),
        axes=axes,
    )
    assert later.truths[0].dice(track_lesion(baseline_lesion, later.scan)[1].mask) > 0.7


def test_mass_without_uptake_is_found_on_ct(lung):
    later = phantoms.simulate_lung_pet_ct(1, size="small", tumours=[replace(TUMOUR, suv=0.45)])
    track, lesion = track_lesion(lf.segment(lung.scan, lung.click), later.scan)
    assert "mass remains on CT" in track.note
    assert later.truths[0].dice(lesion.mask) > 0.6


def test_crossing_vessel_is_not_matched_to_resolved_lesion():
    small = replace(TUMOUR, diameter_mm=16)
    first, later = (phantoms.simulate_lung_pet_ct(n, size="small", tumours=[small] * (1 - n)) for n in (0, 1))

    def add_vessel(scan):
        grid = scan.ct.grid
        offsets = grid.to_patient(np.moveaxis(np.indices(grid.shape), 0, -1)) - small.centre
        vessel = (np.hypot(offsets[..., 0] - 6, offsets[..., 2]) < 4.5) & (abs(offsets[..., 1]) < 30)
        return replace(scan, ct=lf.Volume(grid, np.where(vessel, 40, scan.ct.array)))

    track, _ = track_lesion(lf.segment(add_vessel(first.scan), first.click), add_vessel(later.scan))
    assert track.status == "not found"


def test_other_patient_or_modality_is_rejected(baseline, lung):
    with pytest.raises(lf.Refusal, match="different patients"):
        lf.follow(baseline, replace(baseline.scan, study=replace(baseline.scan.study, patient="other")))
    with pytest.raises(lf.Refusal, match="PET/CT cannot be compared"):
        lf.follow(baseline, replace(lung.scan, study=baseline.scan.study))


def test_real_adc_regions_are_carried_to_same_organs_after_four_months(shared):
    """The positions are model-labelled from figures. The spleen's ADC is far below the liver's."""
    first, later = (lf.read(shared / "data/scans/liver-adc" / name) for name in ("series-2", "series-1"))
    voxel_indices = {"liver": ((31, 165, 62), (24, 172, 62)), "spleen": ((30, 150, 190), (24, 163, 192))}
    spheres = {
        name: first.grid.distances_mm(first.grid.to_patient(at)) < 12
        for name, (at, _) in voxel_indices.items()
    }
    requests = [
        lf.Request(name, lf.Prompt(), "imported", imported=MaskSource("", "", lf.Volume(first.grid, sphere)))
        for name, sphere in spheres.items()
    ]
    visit = lf.follow(lf.segment_many(first, requests), later).visits[1]
    for name, (_, later_index) in voxel_indices.items():
        assert visit.lesion(name).centre_mm == pytest.approx(later.grid.to_patient(later_index), abs=15)
    liver, spleen = (visit.lesion(name).measurements.adc_mean_mm2_s for name in voxel_indices)
    assert 0.5e-3 < spleen < 0.9e-3 < liver < 1.6e-3
