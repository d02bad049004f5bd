"""A backbone's blocks, and the hidden states between them."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from tokengraft.pipeline.checkpoint.architecture import language_part
from tokengraft.pipeline.config.stages import TrainSettings
from tokengraft.pipeline.model.loading import final_hidden, scale_of
from tokengraft.pipeline.system.errors import InputError

FINAL = -1
"""The depth of the hidden states that reach the LM head."""
_KEPT_IF_FROZEN, _KEPT_IF_TRAINED = (7, 3), (14, 4)
"""A block's states of the model's width, and of its MLP's. Counted on Llama in bf16, where LoRA keeps as many."""


def blocks_of(model: PreTrainedModel) -> nn.ModuleList:
    """Ask only where they are needed: ALBERT has none, as it runs one block again and again."""
    depth = model.config.get_text_config().num_hidden_layers
    modules = language_part(model).modules()
    lists = [module for module in modules if isinstance(module, nn.ModuleList) and len(module) == depth]
    if not lists:
        raise InputError(
            f"A {type(model).__name__} has no separate blocks; leave train.body, train.self_distillation, "
            "train.strategy and train.gradient_checkpointing as they are."
        )
    return max(lists, key=lambda blocks: sum(part.numel() for part in blocks.parameters()))


def activation_values(config: PreTrainedConfig, settings: TrainSettings) -> int:
    """What the blocks keep of each token for the backward pass."""
    config = config.get_text_config()
    layers, width = getattr(config, "num_hidden_layers", 1), config.hidden_size
    mlp = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None) or 4 * width
    mlp = (max(mlp) if isinstance(mlp, list) else mlp) * (getattr(config, "num_experts_per_tok", None) or 1)
    narrow, wide = _KEPT_IF_TRAINED if settings.body in ("lora", "full") else _KEPT_IF_FROZEN
    block = narrow * width + wide * mlp
    return layers * width + block if settings.gradient_checkpointing else layers * block


def early_depth(model: PreTrainedModel) -> int:
    """A third of the blocks. By then a word's pieces have been assembled into the word."""
    return max(1, round(len(blocks_of(model)) / 3))


def middle_depth(model: PreTrainedModel) -> int:
    """Two thirds of the blocks. Those above turn to the next token, which a new vocabulary must predict otherwise."""
    return min(2 * early_depth(model), len(blocks_of(model)))


@contextmanager
def replaced_embeddings(model: PreTrainedModel, embeddings: Tensor) -> Iterator[None]:
    """The model reads these, whatever ids it is given."""
    table = model.get_input_embeddings()
    scaled = scale_of(table) * embeddings.float()

    def replace(module: nn.Module, given: Any, own: Tensor) -> Tensor:
        return torch.cat([scaled.to(own.dtype), own[:, scaled.shape[1] :]], 1)  # Longformer pads what it is given

    with table.register_forward_hook(replace):
        yield


class _DeepEnough(Exception):
    """Leaves the forward pass, which no architecture offers a way to end early."""


def hidden_states(model: PreTrainedModel, inputs: Tensor, depths: Collection[int]) -> dict[int, Tensor]:
    """After each of these numbers of blocks. Those above the greatest depth are not run.

    `inputs` are windows of ids, or of embeddings as the model's table would hold them.
    """
    states = {}

    def keep(depth: int, block: nn.Module, given: Any, output: Any) -> None:
        states[depth] = output[0] if isinstance(output, tuple) else output
        # FSDP's root must see the end of every pass that it began.
        if FINAL not in depths and depth == max(depths) and not hasattr(model, "reshard"):
            raise _DeepEnough

    with ExitStack() as hooks, suppress(_DeepEnough):
        for depth in set(depths) - {FINAL}:
            hooks.enter_context(blocks_of(model)[depth - 1].register_forward_hook(partial(keep, depth)))
        if inputs.is_floating_point():
            hooks.enter_context(replaced_embeddings(model, inputs))
            # No id is the pad id, from which some models count positions.
            blank = int(getattr(model.config, "pad_token_id", None) == 0)
            inputs = torch.full(inputs.shape[:2], blank, device=inputs.device)
        states[FINAL] = final_hidden(model, input_ids=inputs)
    return states


def state_distance(states: Tensor, wanted: Tensor) -> Tensor:
    """Summed over places. It is relative and logarithmic, since a few places hold huge activations."""
    wanted = wanted.to(states.device, torch.float32)
    return ((states.float() - wanted).square().sum(1) / (wanted.square().sum(1) + 1e-12)).log1p().sum()
