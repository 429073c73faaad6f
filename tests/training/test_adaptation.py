"""`adapt`: its training and validation split, and the use of its weights."""

import itertools
import json
import shutil
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

import lesionfield as lf
from lesionfield.cli import main
from lesionfield.segmentation.auto.network import WEIGHTS
from lesionfield.training import adaptation
from tests.support.cohorts import LEFT, write_scan

FINE_TUNING = "lesionfield.training.fine_tuning"
HEADER = "case,pet,truth,roi,result\n"


@pytest.fixture(autouse=True)
def write_scans(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, radius_mm in (("a", 7), ("b", 8), ("c", 9)):
        write_scan(tmp_path, name, radius_mm)


@pytest.fixture
def trained(monkeypatch):
    """Replace the training with a copy of the weights. Return the scan and size of each training lesion."""
    lesions = []

    def fine_tune(extracted, minutes, source, target, report):
        shutil.copy(source, target)
        return 1

    extract = SimpleNamespace(extract=lambda scan, mask: lesions.append((scan.fingerprint, mask.array.sum())))
    monkeypatch.setattr(adaptation, "RealLesion", extract)
    monkeypatch.setitem(sys.modules, FINE_TUNING, SimpleNamespace(fine_tune=fine_tune))
    return lesions


def write_table(tmp_path, *rows, header=HEADER):
    (tmp_path / "cases.csv").write_text(header + "\n".join(rows) + "\n")
    return "cases.csv"


def test_rows_of_one_scan_are_in_the_same_split(tmp_path, trained):
    rows = [f"{name}{n},{name}.nii.gz,{name}-truth.nii.gz,{n}," for name in "abc" for n in (1, 2)]
    scores = lf.adapt(write_table(tmp_path, *rows, "again,a.nii.gz,a-truth.nii.gz,1,"), "model")
    (held_back,) = {score["case"][0] for score in scores}
    assert len(scores) == 2
    assert all(score["dice_before"] == score["dice_after"] > 0.6 for score in scores)
    others = [lf.read(pet=tmp_path / f"{name}.nii.gz").fingerprint for name in "abc" if name != held_back]
    assert sorted(scan for scan, _ in trained) == sorted(2 * others)


def test_corrected_results_are_training_data(tmp_path, trained):
    prompt, sizes = lf.Prompt(((-20, 0, 0),), strokes=(lf.Stroke(((-20, 10, 0),), 5),)), set()
    for name in "ab":
        result = lf.segment_many(lf.read(pet=f"{name}.nii.gz", pet_units="suv"), [lf.Request("x", prompt)])
        result.save(name)
        sizes.add(result.lesions[0].mask.array.sum())
    assert len(lf.adapt(write_table(tmp_path, "a", "b", header="result\n"), "model")) == 1
    assert [size in sizes for _, size in trained] == [True]


@pytest.mark.parametrize(
    ("second", "options", "code"),
    [
        ("b,a.nii.gz,a-truth.nii.gz,2,", {}, "too-few-patients"),
        ("b,b.nii.gz,,,", {}, "no-outline"),
        ("b,b.nii.gz,b-truth.nii.gz,,", {"minutes": 0}, "bad-minutes"),
        ("b,b.nii.gz,b-truth.nii.gz,,", {"model": "."}, "model-missing"),
    ],
)
def test_invalid_input_trains_and_writes_nothing(tmp_path, trained, second, options, code):
    with pytest.raises(lf.Refusal) as refusal:
        lf.adapt(write_table(tmp_path, "a,a.nii.gz,a-truth.nii.gz,1,", second), "model", **options)
    assert (refusal.value.code, trained, (tmp_path / "model").exists()) == (code, [], False)


def test_initial_weights_are_kept_if_dice_does_not_rise(tmp_path, trained, monkeypatch):
    monkeypatch.setattr(sys.modules[FINE_TUNING], "fine_tune", lambda *args: args[3].write_bytes(b"worse"))
    monkeypatch.setattr(adaptation, "_compute_dice", lambda sources, model: [0.7 if model else 0.8])
    table = write_table(tmp_path, *(f"{name},{name}.nii.gz,{name}-truth.nii.gz,1," for name in "ab"))
    assert (
        "pet_ct.onnx has the initial weights" in CliRunner().invoke(main, ["adapt", table, "-o", "m"]).output
    )
    assert (tmp_path / "m" / "pet_ct.onnx").read_bytes() == (WEIGHTS / "pet_ct.onnx").read_bytes()


def test_missing_pytorch_error_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, FINE_TUNING, None)
    with pytest.raises(lf.Refusal, match="install train") as refusal:
        lf.adapt("cases.csv", "model")
    assert refusal.value.code == "no-train-extra"


@pytest.mark.skipif(not (find_spec("torch") and find_spec("onnx")), reason="needs the train extra")
def test_command_writes_weights_that_segment_uses_and_records(tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=itertools.count(0, 0.4).__next__)  # two steps, on any machine
    monkeypatch.setattr("lesionfield.training.trainer.time", clock)
    monkeypatch.setattr(adaptation, "_compute_dice", lambda sources, model: [0.9 if model else 0.8])
    cases = write_table(tmp_path, *(f"{name},{name}.nii.gz,{name}-truth.nii.gz,1," for name in "ab"))
    adapt = ["adapt", cases, "--minutes", "0.01", "-o", "My Model"]
    result = CliRunner().invoke(main, adapt, catch_exceptions=False)
    assert (result.exit_code, "Mean" in result.output) == (0, True)
    assert CliRunner().invoke(main, adapt).exit_code == 2  # earlier weights are not replaced

    model_ids = set()
    for output_directory, model in (("shipped", []), ("adapted", ["--model", "My Model"])):
        CliRunner().invoke(
            main, ["segment", "--pet", "c.nii.gz", "--at", LEFT, *model, "-o", output_directory]
        )
        model_ids.add(
            json.loads((tmp_path / output_directory / "result.json").read_text())["lesions"][0]["model"]
        )
    assert len(model_ids) == 2
    shutil.rmtree("My Model")
    assert lf.load("adapted").lesions[0].outline.model in model_ids
