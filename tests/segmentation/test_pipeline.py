"""The pipeline's guarantees, for any estimate that a method returns."""

import itertools
from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import ndimage

import lesionfield as lf
from lesionfield import Refusal
from lesionfield.model import Estimate, Grid, Modality, PointEdit, Prompt, Request, Scan, Stroke, Volume
from lesionfield.model.flags import Flag
from lesionfield.segmentation import runner
from lesionfield.segmentation.baselines import fcm
from lesionfield.segmentation.checks import check_slices_acquired
from lesionfield.segmentation.corrections import rasterise_stroke
from lesionfield.segmentation.pipeline import create_draft
from lesionfield.segmentation.registry import METHODS, Method, parse_settings
from lesionfield.segmentation.runner import SegmentationPipeline

GRID = Grid.centred((0, 0, 0), (31, 61, 61), (3, 1.5, 1.5))
SCAN = Scan(ct=Volume(GRID, np.random.default_rng(0).random(GRID.shape)))
CLICK = Prompt(at=((0, 0, 0),))


def make_sphere_estimate(centre=(0, 0, 0), radius_mm=15):
    return Estimate(Volume(GRID, np.clip(0.5 + (radius_mm - GRID.distances_mm(centre)) / 3, 0, 1)))


@pytest.fixture
def segment_prompts(monkeypatch):
    """A function that segments prompts with a stub method, whose estimate for each click is given."""

    def segment_with_stub(prompts, estimate_for, scan=SCAN):
        method = SimpleNamespace(
            Settings=fcm.Settings, outline=lambda _, prompt, __: estimate_for(prompt.click)
        )
        monkeypatch.setattr(Method, "load", lambda _: method)
        monkeypatch.setitem(METHODS, "given", Method("given", tuple(Modality), "", needs_box=False))
        return lf.segment_many(
            scan, [Request(f"l{n}", prompt, "given") for n, prompt in enumerate(prompts)]
        ).lesions

    return segment_with_stub


@pytest.fixture
def segment_mask(segment_prompts):
    return lambda prompt, estimate: segment_prompts([prompt], lambda _: estimate)[0].mask.mask_on(GRID)


@pytest.fixture
def segment_flags(segment_prompts):
    return lambda prompt, estimate, scan=SCAN: (
        segment_prompts([prompt], lambda _: estimate, scan)[0].outline.flags
    )


def make_random_estimate(rng):
    coarse = GRID.respaced(rng.uniform(2, 6))
    field = ndimage.gaussian_filter(rng.normal(size=coarse.shape), 1.5)
    return Estimate(Volume(coarse, np.clip(rng.uniform(-1, 2) + field / field.std(), 0, 1)))


@pytest.mark.parametrize("seed", range(12))
def test_points_and_box_are_satisfied_for_any_estimate(seed, segment_mask):
    rng = np.random.default_rng(seed)
    points = list(map(tuple, rng.uniform(-18, 18, (6, 3))))
    box = (tuple(rng.uniform(-40, -22, 3)), tuple(rng.uniform(22, 40, 3)))
    prompt = Prompt(tuple(points[:3]), tuple(points[3:]), box, None, rng.uniform(-1, 1))

    mask = segment_mask(prompt, make_random_estimate(rng))

    assert [mask[GRID.nearest(point)] for point in points] == [True] * 3 + [False] * 3
    positions = GRID.to_patient(np.argwhere(mask))
    assert (positions >= np.array(box[0]) - 0.1).all()
    assert (positions <= np.array(box[1]) + 0.1).all()


@pytest.mark.parametrize("seed", range(8))
def test_edit_changes_one_component_monotonically_and_overrides_earlier_edits(seed, segment_prompts):
    rng = np.random.default_rng(seed)
    estimates = defaultdict(
        lambda: make_random_estimate(rng), {(0, 0, 0): make_sphere_estimate(radius_mm=20)}
    )
    prompt = replace(CLICK, box=((-24, -24, -24), (24, 24, 24)), tightness=seed % 3 / 4)
    points = list(map(tuple, rng.choice([-1, 1], (4, 3)) * rng.uniform(4, 22, (4, 3)) * [1.3, 0.6, 0.6]))
    before = segment_prompts([prompt], estimates.__getitem__)[0].mask.mask_on(GRID)
    for _ in range(7):
        point, erase = points[rng.integers(4)], bool(rng.integers(2))
        edit = (
            Stroke((point, tuple(point + rng.normal(0, 4, 3))), 4, erase)
            if rng.random() < 0.4
            else PointEdit(point, erase)
        )
        prompt = prompt.then(edit)
        after = segment_prompts([prompt], estimates.__getitem__)[0].mask.mask_on(GRID)
        changed, voxel = before ^ after, GRID.nearest(point)
        if isinstance(edit, Stroke):
            np.testing.assert_array_equal(after, np.where(rasterise_stroke(GRID, edit), not erase, before))
        else:
            assert after[voxel] != erase
            assert not (changed & (after == erase)).any()
            assert changed.any() == changed[voxel]
            assert ndimage.label(changed)[1] <= 1
        before = after


def test_edit_order_is_compatible_with_released_fields():
    stroke, first, second = Stroke(((1, 1, 1),), 2), PointEdit((2, 2, 2), erase=True), PointEdit((3, 3, 3))
    prompt = CLICK.then(stroke).then(first).then(second)
    assert prompt.edits[1:] == (stroke, first, second)
    released = Prompt(((0, 0, 0), (3, 3, 3)), ((2, 2, 2),), strokes=(stroke,))
    assert replace(prompt, order=()) == released
    assert released.edits[1:] == (second, first, stroke)
    assert released.with_edits(released.edits) == released


def test_uncorrected_estimate_is_unchanged():
    outline = create_draft(SCAN, CLICK, make_sphere_estimate())
    np.testing.assert_array_equal(outline.mask.mask_on(GRID), make_sphere_estimate().membership.array >= 0.5)
    assert outline.flags == ()


def test_tightness_gives_nested_masks(segment_mask):
    masks = [
        segment_mask(replace(CLICK, tightness=t), make_sphere_estimate())
        for t in (-1, -0.5, -0.2, 0, 0.2, 0.5, 1)
    ]
    for looser, tighter in itertools.pairwise(masks):
        assert looser.sum() > tighter.sum()
        assert not (tighter & ~looser).any()
    assert masks[0].sum() > 1.5 * masks[3].sum() > 3 * masks[-1].sum()


def test_outside_point_removes_leak(segment_mask):
    leaking = np.maximum(
        make_sphere_estimate(radius_mm=12).membership.array,
        make_sphere_estimate((20, 0, 0), 9).membership.array,
    )
    mask = segment_mask(replace(CLICK, not_at=((20, 0, 0),)), Estimate(Volume(GRID, leaking)))
    assert GRID.to_patient(np.argwhere(mask))[:, 0].max() < 13
    assert mask.sum() > 0.95 * segment_mask(CLICK, make_sphere_estimate(radius_mm=12)).sum()


def test_brush_paints_only_its_slice(segment_mask):
    stroke = Stroke(((20, -10, 6.4), (20, 10, 6.4)), 4, normal=(0, 0, 1))
    added = segment_mask(replace(CLICK, strokes=(stroke,)), make_sphere_estimate()) & ~segment_mask(
        CLICK, make_sphere_estimate()
    )
    assert set(GRID.to_patient(np.argwhere(added))[:, 2]) == {6}
    assert added.sum() * 1.5**2 == pytest.approx(20 * 8 + np.pi * 16, rel=0.12)


def test_box_and_scan_edges_are_flagged(segment_flags):
    assert segment_flags(replace(CLICK, box=((-30, -30, -30), (9, 30, 30))), make_sphere_estimate()) == (
        Flag.BOX_EDGE(),
    )
    assert segment_flags(Prompt(at=((0, 0, 40),)), make_sphere_estimate((0, 0, 40))) == (Flag.SCAN_EDGE(),)


@pytest.mark.parametrize("short", ["pet", "ct"])
@pytest.mark.parametrize(("last_mm", "drawn_mm", "is_cut"), [(9, 15, True), (12, 8, True), (21, 15, False)])
def test_lesion_truncated_by_either_image_is_flagged(segment_flags, short, last_mm, drawn_mm, is_cut):
    """The lesion reaches z = 15. A method may round it off before the image ends."""
    images = {"pet": Volume(GRID, 1 + 9.0 * (GRID.distances_mm((0, 0, 0)) < 15)), "ct": SCAN.ct}
    images[short] = images[short].crop((slice(0, 16 + last_mm // 3), slice(None), slice(None)))
    assert (
        Flag.SCAN_EDGE.is_in(segment_flags(CLICK, make_sphere_estimate(radius_mm=drawn_mm), Scan(**images)))
        == is_cut
    )


@pytest.mark.parametrize(("background", "last_mm", "is_cut"), [(1, 9, True), (1, 21, False), (0, 21, False)])
def test_zero_slices_count_as_pet_edge(segment_flags, background, last_mm, is_cut):
    values = background + 9.0 * (GRID.distances_mm((0, 0, 0)) < 15)
    values[16 + last_mm // 3 :] = 0
    estimate = Estimate(Volume(GRID, values > 5))
    assert Flag.SCAN_EDGE.is_in(segment_flags(CLICK, estimate, Scan(pet=Volume(GRID, values)))) == is_cut


def test_missed_click_has_no_measurements_until_painted(segment_prompts):
    flagged = replace(make_sphere_estimate(), flags=(Flag.NO_LESION(),))
    for estimate in (make_sphere_estimate(radius_mm=-5), flagged):
        lesion = segment_prompts(
            [CLICK.then(PointEdit((9, 0, 0), erase=True))], lambda _, fixed=estimate: fixed
        )[0]
        assert (lesion.found, lesion.mask.array.sum(), lesion.measurements.as_dict()) == (False, 1, {})
    stroke = Stroke(((20, 0, 0),), 5)
    painted = segment_prompts([CLICK.then(stroke)], lambda _: flagged)[0]
    assert painted.found
    np.testing.assert_array_equal(painted.mask.mask_on(GRID), rasterise_stroke(GRID, stroke))


def test_overlapping_lesions_are_split_between_their_clicks(segment_prompts):
    prompts = [Prompt(at=((x, 0, 0),)) for x in (-9, 10.5)]
    first, second = (lesion.mask.mask_on(GRID) for lesion in segment_prompts(prompts, make_sphere_estimate))
    assert not (first & second).any()
    alone = [segment_prompts([prompt], make_sphere_estimate)[0].mask.mask_on(GRID) for prompt in prompts]
    np.testing.assert_array_equal(first | second, alone[0] | alone[1])
    assert first.sum() == pytest.approx(second.sum(), rel=0.02)
    with pytest.raises(Refusal, match="same voxel"):
        segment_prompts(prompts[:1] * 2, make_sphere_estimate)


def test_edits_on_split_lesion_preserve_remaining_border(segment_prompts):
    prompts, stroke = [Prompt(at=((x, 0, 0),)) for x in (-9, 10.5)], Stroke(((0, 9, 0), (12, 9, 0)), 3)
    first, second = (lesion.mask.mask_on(GRID) for lesion in segment_prompts(prompts, make_sphere_estimate))
    prompts[0] = prompts[0].then(PointEdit((-1.5, 0, 0))).then(stroke)
    after = [lesion.mask.mask_on(GRID) for lesion in segment_prompts(prompts, make_sphere_estimate)]
    np.testing.assert_array_equal(
        after, [first | rasterise_stroke(GRID, stroke), second & ~rasterise_stroke(GRID, stroke)]
    )


def test_edit_starts_from_adopted_outline():
    stored, stroke = create_draft(SCAN, CLICK, make_sphere_estimate(radius_mm=9)), Stroke(((20, 0, 0),), 4)
    outliner = SegmentationPipeline(SCAN)
    outliner.adopt([Request("a", CLICK)], [stored])
    after = outliner.run([Request("a", CLICK.then(stroke))]).lesions[0].mask.mask_on(GRID)
    np.testing.assert_array_equal(after, stored.mask.mask_on(GRID) | rasterise_stroke(GRID, stroke))


def test_missing_slices_are_rejected_only_at_lesion():
    mask = create_draft(SCAN, CLICK, make_sphere_estimate()).mask
    check_slices_acquired(Scan(ct=replace(SCAN.ct, missing_slices=(2, 3))), mask)
    with pytest.raises(Refusal, match="CT are missing"):
        check_slices_acquired(Scan(ct=replace(SCAN.ct, missing_slices=(16,))), mask)


def test_settings_are_parsed_from_text():
    assert parse_settings("guo2014", {" Beta": "0.125"}).beta == 0.125
    with pytest.raises(Refusal, match="needs a number"):
        parse_settings("guo2014", {"beta": "nan"})
    with pytest.raises(Refusal, match=r"no setting 'bta'.*beta"):
        parse_settings("guo2014", {"bta": "1"})


def test_correction_discards_masks_at_other_b_values():
    estimate = replace(
        make_sphere_estimate(), by_b={"0": Volume(GRID, make_sphere_estimate().membership.array >= 0.5)}
    )
    assert list(create_draft(SCAN, CLICK, estimate).by_b) == ["0"]
    assert create_draft(SCAN, replace(CLICK, tightness=0.5), estimate).by_b == {}


def test_points_in_separate_components_are_flagged(segment_flags):
    near, far = (Prompt(at=((0, 0, 0), (x, 0, 0))) for x in (18, 36))
    assert [segment_flags(prompt, make_sphere_estimate()) for prompt in (near, far)] == [
        (),
        (Flag.SEPARATE_PIECES(),),
    ]


def test_split_leaves_no_thin_layer_around_neighbour(segment_prompts):
    """Two clicks find one mass, and the second outline is a little the larger."""
    left, right = segment_prompts(
        [Prompt(at=((x, 0, 0),)) for x in (-10, 12)],
        lambda at: make_sphere_estimate(radius_mm=21 + np.sign(at[0])),
    )
    x_mm = [lesion.mask.grid.to_patient(np.argwhere(lesion.mask.array))[:, 0] for lesion in (left, right)]
    assert (x_mm[0].min(), x_mm[0].max(), x_mm[1].min(), x_mm[1].max()) == (-19.5, 0, 1.5, 21)


@pytest.mark.parametrize(("tightness", "erase"), [(0.6, False), (-0.6, True)])
def test_point_after_tightness_changes_only_its_neighbourhood(tightness, erase, segment_mask, monkeypatch):
    """A learned method proposes its untightened surface, which differs from the outline on all sides."""
    estimate = make_sphere_estimate(radius_mm=30)
    monkeypatch.setattr(runner, "propose_correction", lambda *_: estimate.membership)
    prompt, point = replace(CLICK, tightness=tightness), (31.5 if erase else 28.5, 0, 0)
    before = segment_mask(prompt, estimate)
    changed = before ^ segment_mask(prompt.then(PointEdit(point, erase)), estimate)
    assert changed.sum() > 20 and GRID.distances_mm(point)[changed].max() <= 10


def test_looser_box_adds_thick_parts_but_no_layer_and_nothing_removed(segment_prompts):
    lobes = [make_sphere_estimate(centre, 10) for centre in ((20, 0, 0), (-20, 0, 0))]
    first = np.maximum(make_sphere_estimate().membership.array, lobes[1].membership.array)
    second = np.max([part.membership.array for part in (make_sphere_estimate((0, 1.5, 0)), *lobes)], axis=0)
    prompt = CLICK.then(PointEdit((-22.5, 0, 0), erase=True))

    def segment_with(prompt):
        estimates = (Estimate(Volume(GRID, values)) for values in (first, second))
        return segment_prompts([prompt], lambda _: next(estimates))[0].mask.mask_on(GRID)

    before, after = segment_with(prompt), segment_with(prompt.loosen_box(((-40, -40, -40), (40, 40, 40))))
    assert after[before].all()
    assert after[lobes[0].membership.array >= 0.5].mean() > 0.95
    assert GRID.to_patient(np.argwhere(after & ~before))[:, 0].min() > 5


def test_loosened_box_limits_later_tightness(segment_mask):
    prompt = CLICK.loosen_box(((-30, -30, -30), (15, 30, 30)))
    mask = segment_mask(replace(prompt, tightness=-1), make_sphere_estimate())
    x_mm = GRID.to_patient(np.argwhere(mask))[:, 0]
    assert x_mm.min() < -16 and x_mm.max() == 15


def test_truncated_prompt_has_its_earlier_box():
    first, second = ((0, 0, 0), (9, 9, 9)), ((0, 0, 0), (20, 20, 20))
    history = [CLICK, CLICK.loosen_box(first)]
    history.append(history[-1].then(PointEdit((1, 1, 1))))
    history.append(history[-1].loosen_box(second))
    assert [history[-1].truncate_edits(count) for count in (1, 2, 3, 4)] == history
    assert (history[-1].box, history[-1].previous_boxes) == (second, (None, first))


@pytest.mark.parametrize(
    ("code", "prompt", "method"),
    [
        ("no-click", Prompt(), "auto"),
        ("no-box", CLICK, "fcm"),
        ("unsuited-method", CLICK, "guo2014"),
        ("unknown-method", CLICK, "magic"),
        ("click-outside-box", replace(CLICK, box=((5, 5, 5), (20, 20, 20))), "fcm"),
        ("outside-image", Prompt(at=((0, 0, 900),)), "auto"),
        ("bad-tightness", replace(CLICK, tightness=2), "auto"),
    ],
)
def test_invalid_request_is_rejected_with_its_code(code, prompt, method):
    with pytest.raises(Refusal) as error:
        lf.segment_many(SCAN, [Request("a", prompt, method)])
    assert error.value.code == code


@pytest.mark.parametrize(
    ("code", "prompts"),
    [
        ("contradicting-points", [replace(CLICK, not_at=CLICK.at)]),
        ("bad-stroke", [CLICK.then(Stroke(CLICK.at, 0))]),
        ("too-many-points", [Prompt(at=CLICK.at * 201)]),
        ("nothing-left", [CLICK.then(Stroke(CLICK.at, 50, erase=True))]),
        ("same-click", [CLICK, CLICK]),
    ],
)
def test_invalid_correction_is_rejected_with_its_code(code, prompts, segment_prompts):
    with pytest.raises(Refusal) as error:
        segment_prompts(prompts, make_sphere_estimate)
    assert error.value.code == code
