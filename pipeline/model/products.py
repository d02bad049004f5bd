"""fp32 matrix products on a CPU, through the faster of the two libraries that torch has."""

from functools import partial

import torch
from torch import Tensor, nn

from tokengraft.pipeline.system.hardware import prefers_onednn

# Below these, converting to oneDNN's layout costs more than it saves.
_FEWEST_ROWS = 32
_FEWEST_WEIGHTS = 1 << 16


def linear(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`."""
    is_large = weight.numel() >= _FEWEST_WEIGHTS and states.shape[:-1].numel() >= _FEWEST_ROWS
    is_fp32 = states.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if is_large and states.device.type == "cpu" and is_fp32 and prefers_onednn():
        return nn.functional.linear(states.contiguous().to_mkldnn(), weight, bias).to_dense()
    return nn.functional.linear(states, weight, bias)


def use_fast_products(model: nn.Module) -> None:
    for layer in model.modules() if prefers_onednn() else ():
        if type(layer) is nn.Linear and layer.weight.device.type == "cpu" and layer.weight.dtype == torch.float32:
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]


def _forward(layer: nn.Linear, states: Tensor) -> Tensor:
    return linear(states, layer.weight, layer.bias)
