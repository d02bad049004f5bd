"""A model's blocks, and the states between them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from tokengraft.pipeline.checkpoint.architecture import language_part
from tokengraft.pipeline.model.loading import final_hidden

_STATES_PER_BLOCK = 17


def blocks_of(model: PreTrainedModel) -> nn.ModuleList:
    depth = model.config.get_text_config().num_hidden_layers
    modules = language_part(model).modules()
    lists = [module for module in modules if isinstance(module, nn.ModuleList) and len(module) == depth]
    return max(lists, key=lambda blocks: sum(part.numel() for part in blocks.parameters()))


def activation_values(config: PreTrainedConfig, recomputes: bool) -> int:
    """What the blocks keep of each token for the backward pass."""
    config = config.get_text_config()
    layers = getattr(config, "num_hidden_layers", 1)
    return config.hidden_size * (layers + _STATES_PER_BLOCK if recomputes else layers * _STATES_PER_BLOCK)


def early_depth(model: PreTrainedModel) -> int:
    """A third of the blocks. By then a word's pieces have been assembled into the word."""
    return max(1, round(len(blocks_of(model)) / 3))


@contextmanager
def watching(model: PreTrainedModel, depths: Sequence[int]) -> Iterator[dict[int, Tensor]]:
    """By depth, the states after that many blocks, once the model has run."""
    blocks, states = blocks_of(model), {}

    def watch(depth: int) -> Any:
        def keep(block: nn.Module, inputs: Any, output: Any) -> None:
            states[depth] = output[0] if isinstance(output, tuple) else output

        return blocks[depth - 1].register_forward_hook(keep)

    with ExitStack() as hooks:
        for depth in depths:
            hooks.enter_context(watch(depth))
        yield states


class _DeepEnough(Exception):
    """Leaves the forward pass, which no architecture offers a way to end early."""


def early_states(model: PreTrainedModel, ids: Tensor, depths: Sequence[int]) -> list[Tensor]:
    """The blocks above the greatest depth are not run."""

    def leave(*_: Any) -> None:
        if not hasattr(model, "reshard"):  # FSDP's root must see the end of every pass that it began
            raise _DeepEnough

    deepest = blocks_of(model)[max(depths) - 1]
    with watching(model, depths) as states, deepest.register_forward_hook(leave), suppress(_DeepEnough):
        final_hidden(model, input_ids=ids)
    return [states[depth] for depth in depths]


def state_distance(states: Tensor, wanted: Tensor) -> Tensor:
    """Summed over places. It is relative and logarithmic, since a few places hold huge activations."""
    wanted = wanted.to(states.device, torch.float32)
    return ((states.float() - wanted).square().sum(1) / (wanted.square().sum(1) + 1e-12)).log1p().sum()
