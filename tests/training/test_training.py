"""The parts of training that need PyTorch. Each test imports it, so that collection stays fast."""

import itertools
import sys
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest

from lesionfield import phantoms
from lesionfield.model import Grid, Modality, Volume
from lesionfield.segmentation.auto.inputs import (
    CHANNEL_COUNT,
    Channel,
    Guidance,
    Images,
    build_input,
    to_cells,
)
from lesionfield.segmentation.auto.network import WEIGHTS, Network
from lesionfield.training.scenes.mixture import list_procedural_families

pytestmark = pytest.mark.skipif(
    not (find_spec("torch") and find_spec("onnx")), reason="needs the train extra"
)

CUBE = Grid.centred((0, 0, 0), (16,) * 3, (1.5, 1, 1.2), np.eye(3))


def make_row(cube, transpose=False):
    """Return an asymmetric example with a box, as (channel, z, y, x), optionally with y and x exchanged."""
    order = [0, 2, 1] if transpose else [0, 1, 2]
    values = np.random.default_rng(0).random(CUBE.shape, np.float32)
    image, cube = (
        Volume(Grid.centred((0, 0, 0), values.shape, (1, 1, 1), CUBE.axes), values),
        cube.transposed(order),
    )
    guidance = Guidance(np.array([1.0, -2, 3]), np.array([[-5.0, -6, -3], [7, 4, 8]]))
    return np.concatenate([build_input(Images(pet=image), guidance, cube), to_cells(image.sample(cube))])


def make_buffer(rows, folds):
    import torch

    from lesionfield.training.replay import ReplayBuffer

    buffer = ReplayBuffer(2 * len(rows), CUBE.shape[0], torch.device("cpu"))
    bits = torch.tensor(np.array(rows)).bfloat16().view(torch.int16).numpy()
    buffer.add(bits, np.array([(1, fold) for fold in folds], np.float32))
    return buffer


def test_buffer_symmetries_equal_inputs_built_on_mirrored_cubes():
    import torch

    torch.manual_seed(0)
    flips = [axes for count in range(4) for axes in itertools.combinations(range(3), count)]
    expected = np.array(
        [make_row(CUBE.flipped(axes), transpose) for axes in flips for transpose in (False, True)]
    )
    batch = make_buffer([make_row(CUBE)], [-1]).sample(200, torch.ones(1))[0].float().movedim(-1, 1).numpy()
    boxed = batch[batch[:, Channel.BOX_IS_CLOSED, 0, 0, 0] > 0]
    errors = np.array([np.abs(expected - row).max(axis=(1, 2, 3, 4)) for row in boxed])
    assert 80 < len(boxed) < 140
    assert errors.min(axis=1).max() < 0.02  # the precision of bfloat16
    assert len(set(errors.argmin(axis=1))) == 16


def test_held_out_fold_is_never_sampled():
    import torch

    folds = [-1, 0, 1, 2]
    buffer = make_buffer([np.full_like(make_row(CUBE), fold) for fold in folds], folds)
    assert set(buffer.sample(200, torch.tensor([1.0, 3, 0, 3]))[0][..., 0].unique().tolist()) == {-1, 0, 2}


@pytest.mark.parametrize(("predicted_stop", "channel"), [(4, Channel.POINTS), (8, Channel.POINTS + 2)])
def test_corrective_point_lies_in_error(predicted_stop, channel):
    import torch

    from lesionfield.training.replay import add_corrections

    batch, membership = torch.zeros(1, 8, 8, 8, CHANNEL_COUNT + 8), torch.zeros(1, 8, 8, 8, 8)
    batch[:, 2:6, 1:5, 1:6, CHANNEL_COUNT:] = membership[:, 2:6, 1:5, 1:predicted_stop] = 1
    corrected = add_corrections(batch, torch.ones(1), membership, 1)[0][0]
    is_error = (batch[0, ..., -1] != membership[0, ..., -1]).flatten()
    assert is_error[corrected[..., channel].argmax()]
    assert corrected[..., Channel.POINTS : Channel.DRAFT].amax((0, 1, 2)).count_nonzero() == 2
    assert torch.equal(corrected[..., Channel.DRAFT] > 0, membership[0, ..., 0] > 0)


def test_onnx_round_trip_preserves_outputs(tmp_path):
    import torch

    from lesionfield.training.onnx_io import load_onnx, save_onnx

    network = load_onnx(WEIGHTS / "dwi.onnx")
    save_onnx(network, tmp_path / "dwi.onnx")
    liver = phantoms.simulate_liver_dwi(size="small")
    images, guidance = Images.list_views(liver.scan)[0], Guidance(np.array(liver.click))
    cube = Grid.centred(liver.click, (network.side,) * 3, (2, 2, 2), images.axes)
    logits = network(torch.tensor(build_input(images, guidance, cube))[None])[0]
    expected = (logits[0] + 0.3).sigmoid().detach().numpy()
    for directory in (WEIGHTS, tmp_path):
        membership = Network(directory / "dwi.onnx").predict(images, guidance, cube)[0]
        assert to_cells(membership.array) == pytest.approx(expected, abs=2e-3)


def test_recipe_resumes_from_checkpoint_and_writes_mean_of_folds(tmp_path, monkeypatch, capsys):
    import torch

    from lesionfield.training import recipe, trainer
    from lesionfield.training.onnx_io import load_onnx
    from lesionfield.training.scenes import scene

    family = replace(list_procedural_families(Modality.PET)["hot spot PET"][1], lesion_probability=1)
    monkeypatch.setattr(recipe, "build_training_mixture", lambda modality, datasets: family)
    monkeypatch.setattr(trainer, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    for module in (recipe, scene):
        monkeypatch.setattr(module, "get_cube_side", lambda modality: 24)
    directories = dict.fromkeys(("checkpoint_directory", "output_directory", "fold_directory"), tmp_path)
    recipe.run_recipe(Modality.PET, None, minutes=0.02, seed=0, worker_count=0, **directories)
    assert sys.float_info.min / 2 > 0, "the processor still flushes denormal numbers"
    assert [line.split(",")[0] for line in capsys.readouterr().out.splitlines()] == [
        "pet_ct-trunk: 100%",
        "pet_ct-folds: 100%",
    ]
    mean, *folds = (load_onnx(tmp_path / name / "pet_ct.onnx").stem.weight for name in ("", "0", "1", "2"))
    assert not torch.equal(folds[0], folds[1])
    assert torch.allclose(mean, sum(folds) / 3, atol=1e-6)

    recipe.run_recipe(Modality.PET, None, minutes=0.02, seed=1, worker_count=0, **directories)
    assert not capsys.readouterr().out
    assert torch.equal(load_onnx(tmp_path / "pet_ct.onnx").stem.weight, mean)
