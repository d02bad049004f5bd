"""What training adds to the embeddings and the LM head: a map that all tokens share, and a residual for each.

A short run sees most tokens once or never. The map learns from every position and moves every token, by what is known
of it.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tokengraft.pipeline.checkpoint.embeddings import Embeddings
from tokengraft.pipeline.model.lm_head import LMHead, constant_direction, covariance_power, fold_bias
from tokengraft.pipeline.model.loading import linear
from tokengraft.pipeline.model.softmax import VocabSubset
from tokengraft.pipeline.train.features import Features
from tokengraft.pipeline.train.student import Batch, Head, LanguageEmbedder, ParamGroup

# Multiples of train.learning_rate. The input's are also scaled by the spread of the embeddings.
INPUT_RATES = {"gains": 10.0, "diagonal": 2.5, "map": 4.0, "residual": 20.0}
_HEAD_RATES = {"gains": 0.5, "diagonal": 0.1, "map": 0.35, "residual": 1.0}
_BIAS_RATE = 10.0
# Undamped, Adam would push the row of a token that never came up as hard as any other, and the model would forget its
# rare words.
_DAMPING = 0.5
_ROWS_PER_BLOCK = 4096


def scaled_rates(rates: Mapping[str, float], table: Tensor, factor: float = 1.0) -> dict[str, float]:
    spread = float(table[:: len(table) // _ROWS_PER_BLOCK + 1].float().std(0).mean())
    return {name: rate * spread * factor for name, rate in rates.items()}


class Delta(nn.Module):
    """features @ map + residual, with a slot for each token that is trained. It is never built whole.

    A feature that is itself a row may simply be added, which the few numbers of `gains` and `diagonal` learn far
    sooner than the map would.
    """

    slots: Tensor
    features: Tensor
    shares: Tensor

    def __init__(self, features: Features, table: Tensor, dtype: torch.dtype, rates: Mapping[str, float]) -> None:
        """Matmuls with the features are in `dtype`: a small change needs no precision."""
        super().__init__()
        self.ids, self.rates, count, width = features.ids, rates, len(features.ids), table.shape[1]
        buffers = {
            "slots": torch.full((len(table),), count).index_copy_(0, torch.from_numpy(self.ids), torch.arange(count)),
            "features": torch.cat([x.to(dtype) for x in (*features.rows, *features.others, torch.zeros(count, 1))], 1),
            "shares": torch.from_numpy(np.ones(count) * features.shares).float()[:, None],
        }
        for name, values in buffers.items():
            self.register_buffer(name, values, persistent=False)
        self.gains = nn.Parameter(torch.zeros(len(features.rows), 1))
        self.diagonal = nn.Parameter(torch.zeros(len(features.rows), width))
        self.map = nn.Parameter(torch.zeros(self.features.shape[1], width))
        self.residual = nn.Parameter(torch.zeros(count, width))

    def groups(self, rate: float, damping: float | None = None) -> list[ParamGroup]:
        return [
            ParamGroup([part], rate * self.rates[name], damping if part is self.residual else None)
            for name, part in self.named_parameters()
        ]

    def forward(self, ids: Tensor) -> Tensor:
        """Zero for the tokens that are not trained."""
        # Each is mapped once, however often it occurs.
        slots, places = self.slots[ids].unique(return_inverse=True)
        trained, scales = slots[slots < len(self.ids)], self._scales()
        features = self.features[trained]
        added = features[:, : scales.numel()].unflatten(1, scales.shape) * scales
        mapped = (features @ self.map.to(features.dtype)).float() + added.sum(1)
        rows = mapped + torch.embedding(self.residual, trained) * self.shares[trained]
        return torch.embedding(nn.functional.pad(rows, (0, 0, 0, 1)), places)

    def mapped_logits(self, states: Tensor) -> Tensor:
        """The map is applied to the states, which are far fewer than the trained tokens."""
        dtype, added = self.features.dtype, (states[:, None] * self._scales()).flatten(1)
        asked = linear(states.to(dtype), self.map.to(dtype))
        asked = asked + nn.functional.pad(added, (0, asked.shape[1] - added.shape[1])).to(dtype)
        return linear(asked, self.features).float()

    def logits(self, states: Tensor) -> Tensor:
        """What it adds to the trained tokens' logits, as part of an LM head."""
        return self.mapped_logits(states) + linear(states, self.residual * self.shares)

    def _scales(self) -> Tensor:
        return (self.gains + self.diagonal) * self.diagonal.shape[1] ** 0.5

    def blocks(self) -> tuple[Tensor, ...]:
        """The trained ids, a few at a time."""
        return torch.from_numpy(self.ids).to(self.slots.device).split(_ROWS_PER_BLOCK)


def add_rows(table: Tensor, ids: Tensor, change: Tensor) -> None:
    table[ids.cpu()] = (table[ids.cpu()] + change.cpu()).to(table.dtype)


class EmbeddingDelta(LanguageEmbedder):
    """For a language model whose LM head stays as it is."""

    def __init__(self, model: PreTrainedModel, start: Embeddings, features: Features, dtype: torch.dtype) -> None:
        super().__init__()
        self.table, self.frozen_head = model.get_input_embeddings().weight.detach(), LMHead(model)
        self.input = Delta(features, start.input, dtype, scaled_rates(INPUT_RATES, start.input))

    def groups(self, rate: float) -> list[ParamGroup]:
        return self.input.groups(rate)

    def embed(self, batch: Batch) -> Tensor:
        ids = batch.examples.inputs.to(self.table.device)
        return self.table[ids] + self._embedding_change(ids)

    def _embedding_change(self, ids: Tensor) -> Tensor:
        return self.input(ids)

    def lm_head(self, batch: Batch) -> Head:
        assert batch.subset is not None
        return Head(self.frozen_head.over(batch.subset.ids), batch.subset)

    @torch.no_grad()
    def fold_into(self, stored: Embeddings) -> None:
        for ids in self.input.blocks():
            add_rows(stored.input, ids, self._embedding_change(ids))


class EmbeddingAndHeadDelta(EmbeddingDelta):
    """The LM head changes in whitened coordinates: hidden states share one large component, on which plain Adam would
    spend its steps. A change to a row leaves its logit at the mean state alone; only `bias` moves that.
    """

    mean: Tensor
    constant: Tensor
    whitener: Tensor
    whitened_head: Tensor
    start_bias: Tensor

    def __init__(
        self,
        model: PreTrainedModel,
        start: Embeddings,
        features: Features,
        head_features: Features,
        hidden: Tensor,
        dtype: torch.dtype,
    ) -> None:
        """`hidden` is a sample of final hidden states. If the model is tied, both features are of the same tokens."""
        super().__init__(model, start, features, dtype)
        self.tied, self.has_bias, ids = start.tied, start.bias is not None, head_features.ids
        colouring, mean, head = covariance_power(hidden, 0.5), hidden.mean(0), start.head[ids].float()
        whitened = [rows @ colouring for rows in head_features.rows]
        scaled = [rows / (rows.square().sum(1).mean().sqrt() + 1e-12) for rows in whitened]
        self.head = Delta(replace(head_features, rows=scaled), start.head, dtype, _HEAD_RATES)
        self.bias = nn.Parameter(torch.zeros(len(ids)))
        buffers = {
            "mean": mean,
            "constant": constant_direction(hidden),
            "whitener": covariance_power(hidden, -0.5),
            "whitened_head": head @ colouring,
            "start_bias": head @ mean + (0 if start.bias is None else start.bias[ids].float()),
        }
        for name, values in buffers.items():
            self.register_buffer(name, values, persistent=False)

    def head_groups(self, rate: float) -> list[ParamGroup]:
        return [*self.head.groups(rate, _DAMPING), ParamGroup([self.bias], rate * _BIAS_RATE, _DAMPING)]

    def groups(self, rate: float) -> list[ParamGroup]:
        return self.input.groups(rate) + self.head_groups(rate)

    def _embedding_change(self, ids: Tensor) -> Tensor:
        return self._head_change(ids.flatten())[0].unflatten(0, ids.shape) if self.tied else self.input(ids)

    def _head_change(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """To these tokens' rows, and to their biases, which the rows hold if the model has none."""
        change = self.head(ids) @ self.whitener + (self.input(ids) if self.tied else 0)
        bias = nn.functional.pad(self.bias, (0, 1))[self.head.slots[ids]] - change @ self.mean
        return change if self.has_bias else fold_bias(change, bias, self.constant), bias

    def lm_head(self, batch: Batch) -> Head:
        """The trained tokens come first. Every one of them must be in the batch's subset."""
        subset = batch.subset or VocabSubset.shortlist(np.arange(len(self.frozen_head.weight)))
        frozen = subset[~np.isin(subset.ids, self.head.ids)]
        # Added up once a step, which is cheaper than a second matmul in every block of positions.
        weights = self.whitened_head + self.head.residual

        def logits(hidden: Tensor) -> Tensor:
            along = torch.ones_like(hidden[:, 0]) if self.has_bias else hidden @ self.constant
            centred = hidden - along[:, None] * self.mean
            whitened = linear(centred, self.whitener)
            own = linear(whitened, weights) + self.head.mapped_logits(whitened)
            own = (own + self.input.logits(centred) if self.tied else own).addr_(along, self.start_bias + self.bias)
            own = self.frozen_head.rule.finish(own)
            return torch.cat([own, self.frozen_head(hidden, frozen.ids)], 1) if len(frozen) else own

        ids, offsets = np.append(self.head.ids, frozen.ids), np.pad(frozen.offsets, (len(self.head.ids), 0))
        return Head(logits, VocabSubset(ids, offsets))

    @torch.no_grad()
    def fold_into(self, stored: Embeddings) -> None:
        super().fold_into(stored)
        for ids in self.head.blocks():
            change, bias = self._head_change(ids)
            if not self.tied:
                add_rows(stored.head, ids, change)
            if stored.bias is not None:
                add_rows(stored.bias, ids, bias)
