"""What training adds to the vocabulary tensors: a map that all tokens share, and a residual for each row.

A short run sees most tokens once or never. The map learns from every position and moves every row, by what is
known of its token. Head changes are made in whitened coordinates: hidden states share one large component, on
which plain Adam would spend its steps.
"""

import torch
from torch import Tensor, nn

from tokengraft.pipeline.checkpoint.rows import Rows
from tokengraft.pipeline.json_files import Json
from tokengraft.pipeline.statistics.states import constant_direction, covariance_power

# Multiples of train.learning_rate. The input's are also scaled by the spread of its rows.
RATES = {"input.map": 4.0, "input.residual": 20.0, "head.map": 0.35, "head.residual": 1.0, "level": 10.0}
# Adam's epsilon, in units of one label's gradient. Undamped, Adam would push the row of a token that never came up
# as hard as any other, and the model would forget its rare words.
DAMPING = {"head.residual": 0.5, "level": 0.5}
SHARED_INPUT_SHARE = 0.15


class Change(nn.Module):
    """features @ map + residual, with a row for each token that is trained. It is never built whole."""

    features: Tensor
    shares: Tensor

    def __init__(self, features: Tensor, shares: Tensor, width: int) -> None:
        """`shares` scales each row's residual."""
        super().__init__()
        self.register_buffer("features", features, persistent=False)
        self.register_buffer("shares", shares[:, None], persistent=False)
        self.map = nn.Parameter(torch.zeros(features.shape[1], width))
        self.residual = nn.Parameter(torch.zeros(len(features), width))

    def rows(self, slots: Tensor) -> Tensor:
        return self.features[slots] @ self.map + torch.embedding(self.residual, slots) * self.shares[slots]

    def logits(self, states: Tensor, rows: Tensor) -> Tensor:
        return (states @ rows.T).addmm_(states @ self.map.T, self.features.T)


class RowChanges(nn.Module):
    """A trained token's slot is its place among the trained tokens. The others cost no memory beyond their rows."""

    is_trained: Tensor
    slots: Tensor
    order: Tensor
    mean: Tensor
    constant: Tensor
    whitener: Tensor
    whitened_head: Tensor
    frozen_head: Tensor
    start_level: Tensor

    def __init__(self, start: Rows, features: tuple[Tensor, Tensor], is_trained: Tensor, hidden: Tensor) -> None:
        """`features` are the input's and the head's, for the trained tokens. `hidden` is a sample of states."""
        super().__init__()
        self.tied, self.has_bias, self.spread = start.tied, start.bias is not None, float(start.input.std(0).mean())
        # A shared token's input row is right already, and noise in it costs a model what it knows.
        shares = torch.where(features[0].any(1), 1.0, SHARED_INPUT_SHARE)
        self.input = Change(features[0], shares, start.input.shape[1])
        self.head = Change(features[1], torch.ones_like(shares), start.head.shape[1])
        self.level = nn.Parameter(torch.zeros_like(shares))
        mean = hidden.mean(0)
        buffers = {
            "is_trained": is_trained,
            "slots": (is_trained.cumsum(0) - 1).clamp(min=0),
            "order": torch.cat([is_trained.nonzero(), (~is_trained).nonzero()])[:, 0].argsort(),
            "mean": mean,
            "constant": constant_direction(hidden),
            "whitener": covariance_power(hidden, -0.5),
            "whitened_head": start.head[is_trained] @ covariance_power(hidden, 0.5),
            "frozen_head": start.head[~is_trained],
            "start_level": start.head @ mean + (0 if start.bias is None else start.bias),
        }
        for name, values in buffers.items():
            self.register_buffer(name, values, persistent=False)

    def __len__(self) -> int:
        return len(self.is_trained)

    def parameter_groups(self, rate: float) -> list[Json]:
        return [
            {
                "params": [part],
                "peak": rate * RATES[name] * (self.spread if "input" in name else 1),
                "damping": DAMPING.get(name),
                "body": False,
            }
            for name, part in self.named_parameters()
        ]

    def input_change(self, ids: Tensor) -> Tensor:
        slots = self.slots[ids]
        return (self._head_change(slots) if self.tied else self.input.rows(slots)) * self.is_trained[ids, None]

    def _head_change(self, slots: Tensor) -> Tensor:
        change = self._centred_change(slots)
        return change if self.has_bias else change + self._bias_change(slots, change)[..., None] * self.constant

    def _centred_change(self, slots: Tensor) -> Tensor:
        change = self.head.rows(slots) @ self.whitener
        return change + self.input.rows(slots) if self.tied else change

    def _bias_change(self, slots: Tensor, centred_change: Tensor) -> Tensor:
        """Changes to a row leave its logit at the mean state alone; only `level` moves that."""
        return self.level[slots] - centred_change @ self.mean

    def head_weights(self) -> Tensor:
        """Added up once a step, which is cheaper than a second product in every chunk of the loss."""
        return self.whitened_head + self.head.residual

    def logits(self, hidden: Tensor, weights: Tensor) -> Tensor:
        along = torch.ones_like(hidden[:, 0]) if self.has_bias else hidden @ self.constant
        centred = hidden - along[:, None] * self.mean
        logits = self.head.logits(centred @ self.whitener, weights).addr_(along, self.level)
        if self.tied:
            logits = logits + self.input.logits(centred, self.input.residual * self.input.shares)
        if len(self.frozen_head):
            logits = torch.cat([logits, centred @ self.frozen_head.T], 1).index_select(1, self.order)
        return logits.addr_(along, self.start_level)

    @torch.no_grad()
    def folded(self, start: Rows) -> Rows:
        """Plain matrices, in which the rows that were not trained are untouched."""
        rows = start.map(Tensor.clone)
        for ids in self.is_trained.nonzero()[:, 0].split(4096):
            slots, places = self.slots[ids], ids.cpu()
            rows.input[places] += self.input_change(ids).cpu()
            if not self.tied:
                rows.head[places] += self._head_change(slots).cpu()
            if rows.bias is not None:
                rows.bias[places] += self._bias_change(slots, self._centred_change(slots)).cpu()
        return rows
