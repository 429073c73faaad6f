"""Inference with ONNX Runtime. A model file declares its cube size, its inputs and its logit bias."""

import hashlib
import os
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from lesionfield.errors import Refusal
from lesionfield.model import Grid, Modality, Volume
from lesionfield.segmentation.auto.inputs import (
    CHANNEL_COUNT,
    Extent,
    Guidance,
    Images,
    build_input,
    to_voxels,
)

WEIGHTS = Path(__file__).with_name("weights")
PET_CT_WEIGHTS, MR_WEIGHTS = "pet_ct.onnx", "dwi.onnx"
LOGIT_BIAS_KEY = "logit_bias"
_DEFAULT_LOGIT_BIASES = {PET_CT_WEIGHTS: 0.1, MR_WEIGHTS: 0.4}  # for files without metadata
_WHOLE_LOGIT_BIAS = 0.7  # a request for the whole doubles the odds, to include the uncertain parts


def get_weights_name(modality: Modality) -> str:
    """Return the name of the model file for a primary modality."""
    return MR_WEIGHTS if modality.is_mr else PET_CT_WEIGHTS


def find_weights(modality: Modality, model: str = "") -> Path:
    """Return the model file for `modality` in the directory `model`, by default the shipped one."""
    path = Path(model or WEIGHTS) / get_weights_name(modality)
    if not path.is_file():
        raise Refusal(
            "model-missing",
            "{model} contains no {name}. Give the directory that adapt wrote from scans of this modality.",
            model=model,
            name=path.name,
        )
    return path


def get_weights_id(path: Path) -> str:
    """Return the first 12 digits of the file's SHA-256."""
    return _compute_digest(path, path.stat().st_mtime_ns)


@lru_cache(maxsize=4)
def _compute_digest(path: Path, modified_ns: int) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:12]


class Network:
    """An inference session. Each pass runs on one thread, so its result is independent of the core count.

    Attributes:
        side: The number of voxels along each axis of its cube.
        supports_adc: False for a file without metadata, which was not trained with the ADC input.
    """

    def __init__(self, path: Path) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it is read on import, and this is the only import
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        try:
            self._session = onnxruntime.InferenceSession(path.read_bytes(), options, ["CPUExecutionProvider"])
            [cells], metadata = self._session.get_inputs(), self._session.get_modelmeta().custom_metadata_map
            if (cells.name, cells.shape[:2]) != ("cells", [1, CHANNEL_COUNT]):
                raise ValueError(f"Unexpected input {cells.name} with shape {cells.shape}.")
            self.side: int = 2 * int(cells.shape[2])
            self.supports_adc = LOGIT_BIAS_KEY in metadata
            self._logit_bias = float(metadata.get(LOGIT_BIAS_KEY) or _DEFAULT_LOGIT_BIASES[path.name])
        except Exception as error:  # ONNX Runtime's errors have no other common base class
            raise Refusal(
                "model-unreadable", "{path} is not a lesionfield model. Run adapt again.", path=str(path)
            ) from error

    def predict(
        self, images: Images, guidance: Guidance, cube: Grid, flips: Sequence[int] = ()
    ) -> tuple[Volume, float]:
        """Return the membership and the probability of a lesion, with the input mirrored along `flips`."""
        cells = build_input(images, guidance, cube.flipped(flips))
        logits, presence = self._session.run(None, {"cells": cells[None]})
        bias = self._logit_bias + _WHOLE_LOGIT_BIAS * (guidance.extent is Extent.WHOLE)
        membership = np.flip(to_voxels(_sigmoid(logits[0] + bias)), tuple(flips))
        return Volume(cube, np.ascontiguousarray(membership)), _sigmoid(presence).item()


def load_network(path: Path) -> Network:
    """Return the cached `Network` for the current content of a model file."""
    return _load_network(path, path.stat().st_mtime_ns)


@lru_cache(maxsize=4)
def _load_network(path: Path, modified_ns: int) -> Network:
    return Network(path)


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(0.5 * logits)
