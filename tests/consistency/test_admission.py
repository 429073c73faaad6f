"""Operations refuse to combine what does not belong together."""

import itertools
from dataclasses import replace

import pytest

import lesionfield as lf
from lesionfield.model.admission import Difference, Operand, allow_all_but, find_conflicts, has_same_voxels
from tests.support.consistency import NODE, get_error_code, segment_tumour


@pytest.fixture(scope="module")
def results(scans, tmp_path_factory):
    """A result directory for each scan, and for NIfTI copies of `before` and `retest`."""
    directory = tmp_path_factory.mktemp("results")
    for scan in scans.iterdir():
        segment_tumour(scan).save(directory / scan.name)
    for name in ("before", "retest"):
        lf.convert(scans / name, out=directory / f"{name}-nifti")
        lf.measure(read_copy(directory, name), directory / name / "mask.nii.gz").save(
            directory / f"{name}-copy"
        )
    return directory


def read_copy(directory, name):
    return lf.read(pet=directory / f"{name}-nifti/pet_suv.nii.gz", ct=directory / f"{name}-nifti/ct.nii.gz")


def test_rejected_result_is_refused_by_every_consumer(scans, results, tmp_path, sent_files):
    result = lf.load(results / "before")
    base = result.save(tmp_path / "base", export=["rtstruct"])
    lf.structures(base, out=tmp_path / "plan")
    replace(result, review="rejected").save(base, overwrite=True)
    codes = {
        get_error_code(lf.structures, base, out=tmp_path / "other"),
        get_error_code(lf.send, base, NODE),
        get_error_code(lf.send, tmp_path / "plan", NODE),
        get_error_code(lf.follow, base, scans / "after"),
        get_error_code(lf.follow, results / "retest", base),
        get_error_code(lf.repeatability, base, results / "retest"),
        get_error_code(lf.measure, result.scan, base),
    }
    assert codes == {"rejected-result"} and not sent_files


@pytest.mark.parametrize(("scan", "code"), [("stranger", "other-patient"), ("after", "other-visit")])
@pytest.mark.parametrize("file", ["", "mask.nii.gz"])
def test_measure_refuses_result_of_other_patient_or_visit(scans, results, scan, file, code):
    assert get_error_code(lf.measure, lf.read(scans / scan), results / "before" / file) == code


def test_measure_without_headers_requires_same_voxels(results):
    expected = lf.load(results / "before").lesions[0].measurements.volume_ml
    for name in ("before", "before-copy"):
        assert lf.measure(read_copy(results, "before"), results / name).lesions[
            0
        ].measurements.volume_ml == pytest.approx(expected)
    assert (
        get_error_code(lf.measure, read_copy(results, "retest"), results / "before-copy") == "unverified-scan"
    )
    assert lf.measure(read_copy(results, "retest"), results / "before-copy/mask.nii.gz").found


@pytest.mark.parametrize(
    ("second", "repeats", "code"),
    [
        ("psma", None, "other-tracer"),
        ("psma", 2, "other-tracer"),
        ("after", None, "long-interval"),
        ("before", None, "same-scan"),
        ("before-copy", 2, "same-scan"),
    ],
)
def test_repeatability_refuses_scans_that_are_not_repeats(results, second, repeats, code):
    assert get_error_code(lf.repeatability, results / "before", results / second, repeats=repeats) == code


def test_repeatability_notes_long_interval_that_user_grouped(results):
    assert "56 days apart" in " ".join(
        lf.repeatability(results / "before", results / "after", repeats=2).notes
    )


def test_course_gives_no_change_across_tracers(scans):
    rows = lf.course_rows(lf.follow(lf.find(lf.read(scans / "before")), scans / "psma"))
    assert not any(
        value is not None for row in rows for key, value in row.items() if key.endswith("change_percent")
    )
    assert "tracer differs" in rows[-1]["total_note"]


@pytest.mark.parametrize(
    ("tracers", "is_same"),
    [
        (("FDG", "Fluorodeoxyglucose"), True),
        (("^18^Fluorine", "PSMA-1007"), True),
        (("PSMA-11", "Ga-68 PSMA-11"), True),
        (("FDG", "FLT"), False),
        (("FDG", "^68^Gallium"), False),
    ],
)
def test_tracer_spellings(tracers, is_same):
    scans = [lf.Scan(uptake=replace(lf.Scan().uptake, tracer=tracer)) for tracer in tracers]
    operands = [Operand("scan", scan) for scan in scans]
    codes = [conflict.code for conflict in find_conflicts(*operands, allow=allow_all_but(Difference.TRACER))]
    assert codes == ([] if is_same else ["other-tracer"])


def test_real_repeats_of_still_phantom_are_not_copies(shared):
    with pytest.raises(lf.OpenChoice) as choice:
        lf.read(shared / "data/scans/adc-phantom/dicom")
    images = [
        lf.read(shared / "data/scans/adc-phantom/dicom", **option.changes).primary_image()
        for option in choice.value.candidates
    ]
    assert len(images) == 3 and has_same_voxels(images[0], images[0])
    assert not any(itertools.starmap(has_same_voxels, itertools.combinations(images, 2)))
