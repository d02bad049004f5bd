"""The LM head: from hidden states to fp32 logits, and the algebra of its rows."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from tokengraft.pipeline.checkpoint.embeddings import Embeddings
from tokengraft.pipeline.model.loading import final_hidden, linear

_CAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
# Granite divides its logits by `logits_scaling`, HyperCLOVA X multiplies, and MiniCPM3 applies it before the head.
_LOGITS_SCALING_POWER = {"hyperclovax": 1, "minicpm3": 0}

# Each product repacks the whole head, so a few hundred positions must share it.
_LOGITS_PER_BLOCK = 1 << 25
_FEWEST_POSITIONS = 256
_WEIGHTS_PER_BLOCK = 1 << 22

_DAMPING = 0.1


@dataclass(frozen=True)
class LogitRule:
    """Cohere, Granite and Falcon-H1 scale their logits, and Gemma caps them."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, model: PreTrainedModel) -> "LogitRule":
        config = model.config.get_text_config()

        def factor(name: str) -> float:
            return getattr(config, name, None) or 1.0

        scale = factor("lm_head_multiplier") * factor("output_multiplier")
        scale *= 1.0 if config.model_type == "mpt" else factor("logit_scale")  # MPT's is never applied
        scale *= factor("logits_scaling") ** _LOGITS_SCALING_POWER.get(config.model_type, -1)
        return cls(scale, next((cap for name in _CAPS if (cap := getattr(config, name, None))), None))

    def finish(self, logits: Tensor) -> Tensor:
        """What follows the head's linear layer."""
        if self.scale != 1:
            logits = logits * self.scale
        return torch.tanh(logits / self.cap) * self.cap if self.cap else logits


def fp32_linear(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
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


class LMHead:
    def __init__(self, model: PreTrainedModel, stored: Embeddings | None = None) -> None:
        """With `stored`, the weights are those, and the model says only how its logits are scaled."""
        own, self.rule = model.get_output_embeddings(), LogitRule.of(model)
        self.weight, self.bias = own.weight, own.bias
        if stored:
            self.weight, self.bias = stored.head.to(model.device), stored.bias

    def __call__(self, hidden: Tensor, ids: np.ndarray | None = None) -> Tensor:
        """The logits of these tokens, or of all."""
        if ids is not None:
            return self.over(ids)(hidden) if 2 * len(ids) < len(self.weight) else self(hidden)[:, ids]
        # Scaling the states is far cheaper than scaling a logit for every token.
        scale, bias = self.rule.scale, self.bias
        bias = None if bias is None else bias.to(self.weight.device, torch.float32) * scale
        return replace(self.rule, scale=1.0).finish(fp32_linear(hidden.float() * scale, self.weight, bias))

    def over(self, ids: np.ndarray) -> "LMHead":
        """With a logit for only these tokens, in this order."""
        part = copy(self)
        part.weight, part.bias = self.weight[ids].float(), None if self.bias is None else self.bias[ids]
        return part

    def logits(self, hidden: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Of `hidden`, which is positions × width."""
        size = positions_per_block(len(self.weight))
        for first in range(0, len(hidden), size):
            block = slice(first, first + size)
            yield block, self(hidden[block])

    def cross_entropy(self, hidden: Tensor, labels: Tensor) -> Tensor:
        """Of each label. It takes no gradient, so that the logits can be used up in place."""
        labels, parts = labels.to(self.weight.device), []
        for block, logits in self.logits(hidden):
            own = logits.sub_(logits.amax(1, keepdim=True)).gather(1, labels[block, None])[:, 0]
            parts.append(logits.exp_().sum(1).log() - own)
        return torch.cat(parts)


def token_losses(model: PreTrainedModel, ids: Tensor, given: int) -> Tensor:
    """What each token costs a causal model, but for the first `given`, which are at least one."""
    return LMHead(model).cross_entropy(final_hidden(model, input_ids=ids[None, :-1])[0, given - 1 :], ids[given:])


def constant_direction(hidden: Tensor) -> Tensor:
    """u with h·u ≈ 1 for every state h. Adding b·u to a head row acts as a bias b, in a model that has no bias."""
    count, width = hidden.shape
    states = hidden.cpu().double()
    gram = states.T @ states / count
    # More ridge when states are few, since u must hold for unseen ones.
    ridge = gram.diag().mean() * (1e-4 + 1e-2 * (width / count) ** 2) * torch.eye(width)
    return torch.linalg.solve(gram + ridge, states.mean(0)).to(hidden)


def fold_bias(weight: Tensor, bias: Tensor, constant: Tensor) -> Tensor:
    """Rows of an LM head that has no bias, whose logits are higher by `bias`. See `constant_direction`."""
    return weight.addr(bias, constant)


def covariance_power(hidden: Tensor, power: float) -> Tensor:
    """The damped covariance to a power: -1/2 whitens the states, and -1 solves a regression on them."""
    variances, directions = torch.linalg.eigh(torch.cov(hidden.T, correction=0).cpu())
    damped = variances.clamp(min=0) + _DAMPING * variances.mean() + 1e-12
    return ((directions * damped**power) @ directions.T).to(hidden)


def indicator_direction(centred: Tensor, is_marked: Tensor) -> Tensor:
    """Predicts by least squares which states are marked. They lie one above the rest where they can be told apart."""
    marks = is_marked.to(centred.dtype)
    return covariance_power(centred, -1) @ (centred.T @ (marks - marks.mean())) / len(centred)
