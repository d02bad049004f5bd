"""A model's logits in fp32, whatever its body runs in, and for a block of positions at a time."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tokengraft.pipeline.model.loading import final_hidden
from tokengraft.pipeline.model.logits import LogitRule
from tokengraft.pipeline.model.products import linear

# Each product repacks the whole head, so a few hundred positions must share it.
_LOGITS_PER_BLOCK = 1 << 25
_FEWEST_POSITIONS = 256
_WEIGHTS_PER_BLOCK = 1 << 22


def exact_linear(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """In fp32: bf16 rounds a logit near 1,000 to a multiple of four. The weight is widened a block at a time."""
    states, bias = states.to(weight.device, torch.float32), None if bias is None else bias.float()
    with torch.autocast(weight.device.type, enabled=False):
        if weight.dtype == torch.float32:
            return linear(states, weight, bias)
        if torch.is_grad_enabled() and states.requires_grad:
            return _WidenedProduct.apply(states, weight) + (0 if bias is None else bias)
        logits = _widened_product(states, weight)
        return logits if bias is None else logits.add_(bias)


def _blocks(weight: Tensor) -> list[slice]:
    size = max(1, _WEIGHTS_PER_BLOCK * (16 if weight.is_cuda else 1) // weight.shape[1])
    return [slice(first, first + size) for first in range(0, len(weight), size)]


def _widened_product(states: Tensor, weight: Tensor) -> Tensor:
    logits = states.new_empty(*states.shape[:-1], len(weight))
    for block in _blocks(weight):
        logits[..., block] = linear(states, weight[block].float())
    return logits


class _WidenedProduct(torch.autograd.Function):
    """For a frozen weight. Autograd itself would keep every widened block, and so an fp32 copy of all of it."""

    @staticmethod
    def forward(context: Any, states: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(weight)
        return _widened_product(states, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Any, None]:
        (weight,) = context.saved_tensors
        return sum(gradient[..., block] @ weight[block].float() for block in _blocks(weight)), None


def positions_per_block(rows: int) -> int:
    return max(_FEWEST_POSITIONS, _LOGITS_PER_BLOCK // rows)


class OutputHead:
    def __init__(self, model: PreTrainedModel) -> None:
        head = model.get_output_embeddings()
        self.rule, self.weight, self.bias = LogitRule.of(model), head.weight, head.bias

    def __call__(self, hidden: Tensor) -> Tensor:
        # Scaling the states is far cheaper than scaling a logit for every token.
        scale, bias = self.rule.scale, self.bias
        logits = exact_linear(hidden.float() * scale, self.weight, None if bias is None else bias.float() * scale)
        return replace(self.rule, scale=1.0).finish(logits)

    def logits(self, hidden: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Of `hidden`, which is positions × width."""
        size = positions_per_block(len(self.weight))
        for first in range(0, len(hidden), size):
            block = slice(first, first + size)
            yield block, self(hidden[block])

    def nats(self, hidden: Tensor, labels: Tensor) -> Tensor:
        """What each label costs. It takes no gradient, so that the logits can be used up in place."""
        labels, parts = labels.to(self.weight.device), []
        for block, logits in self.logits(hidden):
            own = logits.sub_(logits.amax(1, keepdim=True)).gather(1, labels[block, None])[:, 0]
            parts.append(logits.exp_().sum(1).log() - own)
        return torch.cat(parts)


def token_nats(model: PreTrainedModel, ids: Tensor, given: int) -> Tensor:
    """What each token costs a causal model, but for the first `given`, which are at least one."""
    return OutputHead(model).nats(final_hidden(model, input_ids=ids[None, :-1])[0, given - 1 :], ids[given:])
