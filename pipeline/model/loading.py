"""Whole models in memory."""

from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tokengraft.pipeline.checkpoint.architecture import auto_class, pad_relative_positions, skeleton
from tokengraft.pipeline.model.products import use_fast_products
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.runtime import Runtime

# Above this share of one GPU's free memory, too little would be left for activations.
_SHARE_OF_ONE_GPU = 0.7


def load_model(folder: Path, runtime: Runtime, *, spread: bool = True) -> PreTrainedModel:
    """Frozen, in evaluation mode, on the runtime's device and in its dtype.

    On CUDA the weights go straight to the GPU, and over every GPU if one is too small. Training places a model
    itself, and passes `spread=False`.
    """
    placement = device_map(folder, runtime) if spread else None
    model, loading = auto_class(folder).from_pretrained(
        folder,
        dtype=runtime.dtype,
        device_map=placement,
        weights_only=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    # transformers would fill them with noise. A bare encoder's pooler feeds nothing that is read.
    if missing := sorted(name for name in loading["missing_keys"] if not name.startswith("pooler.")):
        raise InputError(f"The weights in {folder} lack {missing[0]}; use a whole checkpoint that matches its config.")
    model = (model if placement else model.to(runtime.device)).eval().requires_grad_(False)
    use_fast_products(model)
    return model


def device_map(folder: Path, runtime: Runtime) -> str | dict[str, torch.device] | None:
    if runtime.device.type != "cuda":
        return None
    if runtime.device.index is None and torch.cuda.device_count() > 1:
        weights = skeleton(folder).num_parameters() * runtime.dtype.itemsize
        torch.cuda.empty_cache()  # what an earlier step left in PyTorch's cache would count as taken
        if weights > _SHARE_OF_ONE_GPU * torch.cuda.mem_get_info()[0]:
            return "auto"
    return {"": runtime.device}


def context_limit(model: PreTrainedModel) -> int:
    """The most tokens that the model reads at once, special ones included."""
    config = model.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if not limit or limit < 0:
        return torch.iinfo(torch.int32).max
    positions = pad_relative_positions(model)
    return limit - model.get_submodule(positions).padding_idx - 1 if positions else limit


def final_hidden(
    model: PreTrainedModel,
    *,
    input_ids: Tensor | None = None,
    inputs_embeds: Tensor | None = None,
    attention_mask: Tensor | None = None,
) -> Tensor:
    """The states that the output embedding multiplies, after whatever the architecture puts in front of it."""
    captured: list[Tensor] = []

    def intercept(head: torch.nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor]:
        captured.append(inputs[0])
        # The head gets no positions, so it computes no logits.
        return (inputs[0][..., :0, :].detach().to(next(head.parameters()).dtype),)

    options = {"use_cache": False} if model.can_generate() else {}
    with model.get_output_embeddings().register_forward_pre_hook(intercept):
        model(input_ids=input_ids, inputs_embeds=inputs_embeds, attention_mask=attention_mask, **options)
    return captured.pop()
