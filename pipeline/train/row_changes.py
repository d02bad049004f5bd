"""What training adds to the vocabulary tensors: a map that all tokens share, and a residual for each row.

A short run sees most tokens once or never. The map learns from every position and moves every row, by what is
known of its token. Head changes are made in whitened coordinates: hidden states share one large component, on
which plain Adam would spend its steps.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tokengraft.pipeline.checkpoint.embeddings import Embeddings
from tokengraft.pipeline.model.lm_head import constant_direction, covariance_power, fp32_linear
from tokengraft.pipeline.model.loading import linear
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.train.features import Features

# Multiples of train.learning_rate. The input's are also scaled by the spread of its rows.
RATES = {
    "input.gains": 10.0,
    "input.diagonal": 2.5,
    "input.map": 4.0,
    "input.residual": 20.0,
    "head.gains": 0.5,
    "head.diagonal": 0.1,
    "head.map": 0.35,
    "head.residual": 1.0,
    "level": 10.0,
}
# Adam's epsilon, in units of one label's gradient. Undamped, Adam would push the row of a token that never came up
# as hard as any other, and the model would forget its rare words.
DAMPING = {"head.residual": 0.5, "level": 0.5}
SHARED_INPUT_SHARE = 0.15
_ROWS_PER_BLOCK = 4096


def spread_of(table: Tensor) -> float:
    return float(table[:: len(table) // _ROWS_PER_BLOCK + 1].float().std(0).mean())


class Head(NamedTuple):
    logits: Callable[[Tensor], Tensor]
    columns: Tensor
    """Each token's place among the logits. A token that has none gets the first place after the trained ones."""
    size: int


class Change(nn.Module):
    """features @ map + residual, with a slot for each token that is trained. It is never built whole.

    A feature that is itself a row may simply be added, which the few numbers of `gains` and `diagonal` learn far
    sooner than the map would.
    """

    ids: Tensor
    slots: Tensor
    features: Tensor

    def __init__(self, features: Features, size: int, width: int, dtype: torch.dtype) -> None:
        """Products with the features are taken in `dtype`: they make a small change, which needs no precision."""
        super().__init__()
        ids = torch.from_numpy(features.ids)
        buffers = {
            "ids": ids,
            "slots": torch.full((size,), len(ids)).index_copy_(0, ids, torch.arange(len(ids))),
            "features": torch.cat(
                [part.to(dtype) for part in (*features.rows, *features.others, torch.zeros(len(ids), 1))], 1
            ),
        }
        for name, values in buffers.items():
            self.register_buffer(name, values, persistent=False)
        self.gains = nn.Parameter(torch.zeros(len(features.rows), 1))
        self.diagonal = nn.Parameter(torch.zeros(len(features.rows), width))
        self.map = nn.Parameter(torch.zeros(self.features.shape[1], width))
        self.residual = nn.Parameter(torch.zeros(len(ids), width))

    def mapped(self, slots: Tensor) -> Tensor:
        features, scales = self.features[slots], self._scales()
        added = features[..., : scales.numel()].unflatten(-1, scales.shape) * scales
        return (features @ self.map.to(features.dtype)).float() + added.sum(-2)

    def mapped_logits(self, states: Tensor) -> Tensor:
        dtype, added = self.features.dtype, (states[:, None] * self._scales()).flatten(1)
        asked = linear(states.to(dtype), self.map.to(dtype))
        asked = asked + nn.functional.pad(added, (0, asked.shape[1] - added.shape[1])).to(dtype)
        return linear(asked, self.features).float()

    def _scales(self) -> Tensor:
        return (self.gains + self.diagonal) * self.diagonal.shape[1] ** 0.5


class RowChanges(nn.Module):
    """Tokens that are not trained cost no memory beyond their rows."""

    input_shares: Tensor
    mean: Tensor
    constant: Tensor
    whitener: Tensor
    whitened_head: Tensor
    start_level: Tensor
    frozen_head: Tensor
    frozen_bias: Tensor

    def __init__(
        self,
        start: Embeddings,
        reading: Features,
        writing: Features,
        hidden: Tensor,
        dtype: torch.dtype,
        own_head: Tensor,
    ) -> None:
        """The features are the input's and the head's, for the same tokens if tied. `hidden` is a sample of states.

        `own_head` is the model's, which gives the logits of the rows that are not trained.
        """
        super().__init__()
        self.tied, self.has_bias = start.tied, start.bias is not None
        self.spread = spread_of(start.input)
        colouring, mean = covariance_power(hidden, 0.5), hidden.mean(0)
        whitened = [rows @ colouring for rows in writing.rows]
        writing = replace(writing, rows=[rows / (rows.square().sum(1).mean().sqrt() + 1e-12) for rows in whitened])
        self.input = Change(reading, len(start), start.input.shape[1], dtype)
        self.head = Change(writing, len(start), start.head.shape[1], dtype)
        self.level = nn.Parameter(torch.zeros(len(writing.ids)))
        head, bias = (
            start.head[writing.ids].float(),
            torch.zeros(len(start)) if start.bias is None else start.bias.float(),
        )
        frozen = slice(len(start) if len(writing.ids) < len(start) else 0)
        buffers = {
            # A shared token's input row is right already, and noise in it costs a model what it knows.
            "input_shares": torch.where(self.input.features.any(1, keepdim=True), 1.0, SHARED_INPUT_SHARE),
            "mean": mean,
            "constant": constant_direction(hidden),
            "whitener": covariance_power(hidden, -0.5),
            "whitened_head": head @ colouring,
            "start_level": head @ mean + bias[writing.ids],
            "frozen_head": own_head.detach()[frozen],
            "frozen_bias": bias[frozen],
        }
        for name, values in buffers.items():
            self.register_buffer(name, values, persistent=False)

    def parameter_groups(self, rate: float) -> list[Json]:
        return [
            {
                "params": [part],
                "name": name,
                "peak": rate * RATES[name] * (self.spread if "input" in name else 1),
                "damping": DAMPING.get(name),
                "body": False,
            }
            for name, part in self.named_parameters()
        ]

    def input_change(self, ids: Tensor) -> Tensor:
        is_trained = self.input.slots[ids] < len(self.input.ids)
        slots = self.input.slots[ids] * is_trained
        return (self._head_change(slots) if self.tied else self._input_rows(slots)) * is_trained[..., None]

    def _input_rows(self, slots: Tensor) -> Tensor:
        return self.input.mapped(slots) + torch.embedding(self.input.residual, slots) * self.input_shares[slots]

    def _head_change(self, slots: Tensor) -> Tensor:
        change = self._centred_change(slots)
        return change if self.has_bias else change + self._bias_change(slots, change)[..., None] * self.constant

    def _centred_change(self, slots: Tensor) -> Tensor:
        change = (self.head.mapped(slots) + torch.embedding(self.head.residual, slots)) @ self.whitener
        return change + self._input_rows(slots) if self.tied else change

    def _bias_change(self, slots: Tensor, centred_change: Tensor) -> Tensor:
        """Changes to a row leave its logit at the mean state alone; only `level` moves that."""
        return self.level[slots] - centred_change @ self.mean

    def trained_logits(self, hidden: Tensor, weights: Tensor) -> Tensor:
        """Only for the tokens whose head rows are trained."""
        along = torch.ones_like(hidden[:, 0]) if self.has_bias else hidden @ self.constant
        centred = hidden - along[:, None] * self.mean
        whitened = linear(centred, self.whitener)
        logits = linear(whitened, weights) + self.head.mapped_logits(whitened)
        if self.tied:
            logits = (
                logits + self.input.mapped_logits(centred) + linear(centred, self.input.residual * self.input_shares)
            )
        return logits.addr_(along, self.start_level + self.level)

    def as_head(self, shortlist: Tensor | None = None) -> Head:
        """Over every token in order of id, or over the trained ones and then a shortlist of the frozen ones."""
        # Added up once a step, which is cheaper than a second product in every chunk of the loss.
        trained = partial(self.trained_logits, weights=self.whitened_head + self.head.residual)
        slots, ids = self.head.slots, self.head.ids
        if shortlist is None:
            rows, bias, columns = self.frozen_head, self.frozen_bias, torch.arange(len(slots), device=slots.device)
        else:
            rows, bias = self.frozen_head[shortlist].float(), self.frozen_bias[shortlist]
            columns = slots.index_copy(0, shortlist, len(ids) + torch.arange(len(shortlist), device=slots.device))

        def logits(hidden: Tensor) -> Tensor:
            if not len(rows):
                return trained(hidden)
            frozen = fp32_linear(hidden, rows, bias)
            if shortlist is None:
                return frozen.index_copy_(1, ids, trained(hidden))
            return torch.cat([trained(hidden), frozen], 1)

        return Head(logits, columns, len(slots) if shortlist is None else len(ids) + len(shortlist))

    @torch.no_grad()
    def fold_into(self, rows: Embeddings) -> None:
        """In place and in their dtype. The rows that were not trained are not touched."""

        def add(part: Tensor, ids: Tensor, change: Tensor) -> None:
            part[ids.cpu()] = (part[ids.cpu()] + change.cpu()).to(part.dtype)

        for ids in self.input.ids.split(_ROWS_PER_BLOCK):
            add(rows.input, ids, self.input_change(ids))
        for ids in self.head.ids.split(_ROWS_PER_BLOCK):
            slots = self.head.slots[ids]
            if not self.tied:
                add(rows.head, ids, self._head_change(slots))
            if rows.bias is not None:
                add(rows.bias, ids, self._bias_change(slots, self._centred_change(slots)))
