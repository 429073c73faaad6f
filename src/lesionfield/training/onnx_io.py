"""Exports a `UNet` to the ONNX file that `auto` runs, and imports that file for further training."""

import copy
import io
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn
from torch.nn.functional import conv2d

from lesionfield.segmentation.auto.inputs import CHANNEL_COUNT
from lesionfield.segmentation.auto.network import LOGIT_BIAS_KEY, MR_WEIGHTS, PET_CT_WEIGHTS
from lesionfield.training.unet import ResidualBlock, UNet

_MIN_QUANTISED_SIZE = 20_000
# Dice is highest at a probability threshold slightly under 0.5.
_LOGIT_BIASES = {PET_CT_WEIGHTS: 0.1, MR_WEIGHTS: 0.3}


class _SliceWiseBlock(nn.Module):
    """A `ResidualBlock` as 2-D convolutions, which ONNX Runtime runs much faster than 3-D ones."""

    def __init__(self, block: ResidualBlock) -> None:
        super().__init__()
        self.first = nn.Parameter(block.first.weight.transpose(1, 2).flatten(1, 2).contiguous())
        self.bias = block.first.bias
        self.second = nn.Parameter(block.second.weight.transpose(1, 2).flatten(1, 2).contiguous())
        self.is_second_spatial = block.second.kernel_size[0] == 3

    def forward(self, features: Tensor) -> Tensor:
        slices = features.squeeze(0).transpose(0, 1)
        hidden = conv2d(_stack_adjacent_slices(slices), self.first, self.bias, padding=1).relu()
        if self.is_second_spatial:
            hidden = _stack_adjacent_slices(hidden)
        residual = conv2d(hidden, self.second, padding=int(self.is_second_spatial))
        return features + residual.transpose(0, 1).unsqueeze(0)


def _stack_adjacent_slices(slices: Tensor) -> Tensor:
    """Concatenate the channels of the previous, the same and the next slice."""
    padding = torch.zeros(1, *slices.shape[1:])
    return torch.cat([torch.cat([padding, slices[:-1]]), slices, torch.cat([slices[1:], padding])], 1)


def save_onnx(network: UNet, path: Path) -> None:
    """Write the network for a batch size of 1, with its large weights quantised to 8 bits."""
    network, buffer = copy.deepcopy(network).cpu().eval(), io.BytesIO()
    for name, module in list(network.named_modules()):
        if isinstance(module, ResidualBlock):
            network.set_submodule(name, _SliceWiseBlock(module))
    with warnings.catch_warnings(action="ignore"):  # the tracer reports each static shape
        torch.onnx.export(
            network,
            (torch.zeros(1, CHANNEL_COUNT, *(network.side // 2,) * 3),),
            buffer,  # type: ignore[arg-type, unused-ignore]
            input_names=["cells"],
            output_names=["logits", "presence"],
            opset_version=17,
            dynamo=False,
        )
    model = onnx.load_from_string(buffer.getvalue())
    for weight in list(model.graph.initializer):
        if np.prod(weight.dims) > _MIN_QUANTISED_SIZE:
            _quantise(weight, model.graph)
    helper.set_model_props(model, {LOGIT_BIAS_KEY: str(_LOGIT_BIASES[path.name])})
    onnx.checker.check_model(model)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".part").write_bytes(model.SerializeToString())
    path.with_suffix(".part").replace(path)


def load_onnx(path: Path) -> UNet:
    """Return the network in a file that `save_onnx` wrote."""
    graph = onnx.load(path).graph
    stored = {weight.name: numpy_helper.to_array(weight) for weight in graph.initializer}
    network = UNet(2 * graph.input[0].type.tensor_type.shape.dim[2].dim_value)
    for name, weight in network.state_dict().items():
        key = re.sub(
            r"first\.(?=bias)|(?<=first)\.weight|(?<=second)\.weight", "", name
        )  # as `_SliceWiseBlock`
        if (values := stored.get(key)) is None:
            values = stored[f"{key}.bytes"] * stored[f"{key}.scale"]
        if values.ndim < weight.ndim:
            values = values.reshape(weight.transpose(1, 2).shape).swapaxes(1, 2)
        weight.copy_(torch.tensor(values))
    return network


def _quantise(weight: onnx.TensorProto, graph: onnx.GraphProto) -> None:
    """Replace a weight by integers and one scale per row. ONNX Runtime dequantises them on loading."""
    name, values = weight.name, numpy_helper.to_array(weight)
    scale = np.abs(values).max(axis=tuple(range(1, values.ndim)), keepdims=True) / np.float32(127)
    weight.CopyFrom(numpy_helper.from_array(np.rint(values / scale).astype(np.int8), f"{name}.bytes"))
    graph.initializer.append(numpy_helper.from_array(scale, f"{name}.scale"))
    graph.node.insert(0, helper.make_node("Mul", [f"{name}.float", f"{name}.scale"], [name]))
    cast = helper.make_node("Cast", [weight.name], [f"{name}.float"], to=onnx.TensorProto.FLOAT)
    graph.node.insert(0, cast)
