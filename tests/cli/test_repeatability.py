import json
import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from click.testing import CliRunner
from scipy import stats

import lesionfield as lf
from lesionfield.cli import main
from lesionfield.measurement.repeatability import compute_repeatability
from lesionfield.model import Result, Study
from lesionfield.model.flags import Flag
from tests.support.external_validators import to_itk_image
from tests.support.measuring import make_cylinder_mask, make_lesion, make_sphere_mask, simulate_moving_sphere

ADC = "adc_mean_mm2_s"


def make_result(seed, patient="A", name="node", adc=1e-3, b_values=(0, 400, 800), centre=(0, 0, 0), flags=()):
    scan, _ = simulate_moving_sphere(b_values, adc=adc, noise=20, seed=seed)
    scan = replace(scan, study=Study(patient), fingerprint=str(seed))
    return Result(
        scan, (make_lesion(scan, make_sphere_mask(scan.grid, centre, 11.5 + seed % 2), name, flags),)
    )


def test_pairs_match_qiba_formulas():
    first, second = np.random.default_rng(0).normal(1, 0.05, (2, 30)) * np.linspace(1, 9, 30)
    wcv = 100 * np.sqrt(np.mean((first - second) ** 2 / 2 / ((first + second) / 2) ** 2))
    estimate = compute_repeatability(list(zip(first, second, strict=True)))
    assert (estimate.wcv_percent, estimate.rc_percent) == pytest.approx((wcv, 2.77 * wcv), rel=1e-3)
    limits = estimate.rc_percent * np.sqrt(30 / stats.chi2.ppf([0.975, 0.025], 30))
    assert (estimate.rc_low_percent, estimate.rc_high_percent) == pytest.approx(limits)


def test_interval_covers_true_cv_with_unequal_repeat_counts():
    rng = np.random.default_rng(0)
    studies = (compute_repeatability([k * rng.normal(1, 0.04, k) for k in (2, 2, 3, 5)]) for _ in range(400))
    assert np.mean(
        [study.wcv_low_percent < 4 < study.wcv_high_percent for study in studies]
    ) == pytest.approx(0.95, abs=0.03)


def test_subjects_are_grouped_by_id_or_order():
    results = [
        make_result(0),
        make_result(2, "B", adc=0.6e-3),
        make_result(1),
        make_result(3, "B", adc=0.6e-3),
    ]
    pooled = lf.repeatability(*results).pooled
    assert (pooled[ADC].lesions, pooled["volume_ml"].lesions) == (2, 2)
    assert pooled[ADC].rc_percent < 10
    assert lf.repeatability([results[i] for i in (0, 2, 1, 3)], repeats=2).pooled == pooled


@pytest.mark.parametrize(
    ("other", "options", "code", "cause"),
    [
        ({"seed": 0}, {}, "same-scan", ""),
        ({}, {"repeats": 3}, "uneven-repeats", ""),
        ({"patient": "B"}, {}, "no-repeats", "only one scan"),
        ({"name": "other"}, {}, "no-repeats", "only one scan"),
        ({"centre": (30, 0, 0)}, {}, "no-repeats", "different places"),
        ({"flags": (Flag.SCAN_EDGE(),)}, {}, "no-repeats", "cuts it"),
    ],
)
def test_invalid_repeats_are_refused(other, options, code, cause):
    with pytest.raises(lf.Refusal, match=cause or None) as raised:
        lf.repeatability(make_result(0), make_result(**{"seed": 1} | other), **options)
    assert raised.value.code == code


def test_adc_with_other_b_values_is_excluded():
    study = lf.repeatability(make_result(0), make_result(1, b_values=(0, 300, 600)))
    assert ADC not in study.pooled and "volume_ml" in study.pooled
    assert "b-values differ" in study.notes[0]


def test_real_phantom_vials_repeat_within_3_percent(shared, tmp_path):
    directories = [str(tmp_path / repeat) for repeat in "357"]
    for directory, repeat in zip(directories, "357", strict=True):
        scan = lf.read(
            shared / "data" / "scans" / "adc-phantom" / "dicom",
            dwi=",".join(f"{repeat}00{n}" for n in range(1, 6)),
        )
        vials = [
            make_cylinder_mask(scan.grid, centre, 6, 3).array
            for centre in [(44, 31), (44, 51), (26.5, 61), (79, 72)]
        ]
        labels = sum(label * vial for label, vial in enumerate(vials, 1)).astype(np.uint8)
        lf.measure(scan, to_itk_image(lf.Volume(scan.grid, labels))).save(directory)
    result = CliRunner().invoke(
        main, ["repeatability", *directories, "-o", str(tmp_path / "out")], catch_exceptions=False
    )
    assert re.search(r"ADC: repeatability coefficient [012]\.\d%.*from 4 lesions", result.output)

    record = json.loads((tmp_path / "out" / "repeatability.json").read_text())
    assert list(record["pooled"]) == [ADC]  # identical masks give no size repeatability
    assert [row["rc_percent"] < 3 and len(row["values"]) for row in record["rows"]] == [3] * 4
    (svg,) = re.findall(r"<svg.*?</svg>", (tmp_path / "out" / "repeatability.html").read_text("utf-8"))
    assert len(ElementTree.fromstring(svg).findall(".//circle")) == 8
