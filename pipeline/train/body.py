"""The model between its embedding and its head: frozen, or trained through LoRA or in full."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from tokengraft.pipeline.checkpoint.architecture import language_part, vocabulary_names
from tokengraft.pipeline.config.stages import TrainSettings
from tokengraft.pipeline.model.blocks import blocks_of
from tokengraft.pipeline.train.ranks import whole

RATES = {"lora": 3e-4, "full": 5e-5}


def prepare_body(model: PreTrainedModel, settings: TrainSettings) -> None:
    """Marks the weights to train as requiring gradients."""
    if settings.gradient_checkpointing:
        # Not transformers' own switch, which works only in training mode and so would bring dropout with it.
        for block in blocks_of(model):
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    if settings.body == "lora":
        _add_lora(model, settings.lora_rank)
    elif settings.body == "full":
        rows = vocabulary_names(model)
        fixed = {part for name, part in model.named_parameters(remove_duplicate=False) if name in rows}
        for part in set(language_part(model).parameters()) - fixed:
            part.requires_grad_()


def cast_weights(module: nn.Module, stored: torch.dtype, dtype: torch.dtype) -> None:
    """Those that are trained go to fp32. Those that transformers kept wider than they are stored stay so."""
    for part in module.parameters():
        if not isinstance(part, DTensor) and (part.requires_grad or part.dtype == stored):
            part.data = part.data.to(torch.float32 if part.requires_grad else dtype)


def _add_lora(model: PreTrainedModel, rank: int) -> None:
    from peft import LoraConfig, inject_adapter_in_model
    from transformers.pytorch_utils import Conv1D

    inside = set(blocks_of(model).modules())
    # A state-space mixer's kernels read these layers' weights directly, so an adapter on them would do nothing.
    fused = {
        layer
        for mixer in inside
        if hasattr(mixer, "A_log") and hasattr(mixer, "D")
        for name, layer in mixer.named_children()
        if name in ("out_proj", "dt_proj")
    }
    layers = {
        name: module
        for name, module in model.named_modules()
        if module in inside and module not in fused and type(module) in (nn.Linear, Conv1D)
    }
    transposed = any(isinstance(module, Conv1D) for module in layers.values())
    inject_adapter_in_model(
        LoraConfig(r=rank, lora_alpha=rank, target_modules=list(layers), fan_in_fan_out=transposed), model
    )
    model.eval()


def trained_parameters(model: PreTrainedModel) -> dict[str, nn.Parameter]:
    return {name: part for name, part in model.named_parameters() if part.requires_grad}


@torch.no_grad()
def changed_weights(model: PreTrainedModel, kind: str, keep: bool, stored: torch.dtype) -> dict[str, Tensor]:
    """By their names in the stock model. Every rank calls this, and one `keep`s the result.

    For LoRA they are what to add to the stored weights, which may be more exact than those in memory.
    """
    changed: dict[str, Tensor] = {}
    if kind == "full":
        inside = set(language_part(model).parameters())
        for name, part in model.named_parameters():
            if part not in inside:
                continue
            gathered = whole(part.detach())
            changed |= {name: gathered.to("cpu", stored if part.ndim > 1 else None)} if keep else {}
    for name, layer in model.named_modules():
        if hasattr(layer, "lora_A"):
            down, up = (whole(part["default"].weight) for part in (layer.lora_A, layer.lora_B))
            if keep:
                change = layer.scaling["default"] * ((up @ down).T if layer.fan_in_fan_out else up @ down)
                changed[f"{name}.weight"] = change.to("cpu", layer.base_layer.weight.dtype)
    return changed
