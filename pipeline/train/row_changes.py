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
    """features @ map + residual, each row scaled by its `mask`. It is never built whole during training."""

    features: Tensor
    mask: Tensor

    def __init__(self, features: Tensor, mask: Tensor, width: int) -> None:
        super().__init__()
        self.register_buffer("features", features * mask[:, None], persistent=False)
        self.register_buffer("mask", mask.float()[:, None], persistent=False)
        self.map = nn.Parameter(torch.zeros(features.shape[1], width))
        self.residual = nn.Parameter(torch.zeros(len(features), width))

    def rows(self, ids: Tensor) -> Tensor:
        return self.features[ids] @ self.map + torch.embedding(self.residual, ids) * self.mask[ids]

    def logits(self, states: Tensor, residual: Tensor) -> Tensor:
        return (states @ residual.T).addmm_(states @ self.map.T, self.features.T)


class RowChanges(nn.Module):
    mean: Tensor
    constant: Tensor
    whitener: Tensor
    whitened_head: Tensor
    start_level: Tensor

    def __init__(self, start: Rows, features: tuple[Tensor, Tensor], mask: Tensor, hidden: Tensor) -> None:
        """`hidden` is a sample of the model's states, and `features` are the input's and the head's."""
        super().__init__()
        self.tied, self.has_bias, self.spread = start.tied, start.bias is not None, float(start.input.std(0).mean())
        # A shared token's input row is right already, and noise in it costs a model what it knows.
        self.input = Change(
            features[0], mask * torch.where(features[0].any(1), 1.0, SHARED_INPUT_SHARE), start.input.shape[1]
        )
        self.head = Change(features[1], mask, start.head.shape[1])
        self.level = nn.Parameter(torch.zeros(len(start)))
        mean = hidden.mean(0)
        buffers = {
            "mean": mean,
            "constant": constant_direction(hidden),
            "whitener": covariance_power(hidden, -0.5),
            "whitened_head": start.head @ covariance_power(hidden, 0.5),
            "start_level": start.head @ mean + (0 if start.bias is None else start.bias),
        }
        for name, values in buffers.items():
            self.register_buffer(name, values, persistent=False)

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
        return self._head_change(ids) if self.tied else self.input.rows(ids)

    def _head_change(self, ids: Tensor) -> Tensor:
        change = self._centred_change(ids)
        return change if self.has_bias else change + self._bias_change(ids, change)[..., None] * self.constant

    def _centred_change(self, ids: Tensor) -> Tensor:
        change = self.head.rows(ids) @ self.whitener
        return change + self.input.rows(ids) if self.tied else change

    def _bias_change(self, ids: Tensor, centred_change: Tensor) -> Tensor:
        """Changes to a row leave its logit at the mean state alone; only `level` moves that."""
        return self.level[ids] * self.head.mask[ids, 0] - centred_change @ self.mean

    def head_weights(self) -> Tensor:
        """Made once a step, for every chunk of the loss."""
        return torch.addcmul(self.whitened_head, self.head.residual, self.head.mask)

    def logits(self, hidden: Tensor, weights: Tensor) -> Tensor:
        along = torch.ones_like(hidden[:, 0]) if self.has_bias else hidden @ self.constant
        centred = hidden - along[:, None] * self.mean
        logits = self.head.logits(centred @ self.whitener, weights)
        if self.tied:
            logits = logits + self.input.logits(centred, self.input.residual * self.input.mask)
        return logits.addr_(along, self.start_level + self.level * self.head.mask[:, 0])

    @torch.no_grad()
    def folded(self, start: Rows) -> Rows:
        """Plain matrices. A row outside the mask gains exact zeros."""
        blocks = torch.arange(len(start), device=self.level.device).split(4096)
        table = start.input + torch.cat([self.input_change(ids).cpu() for ids in blocks])
        head = table if self.tied else start.head + torch.cat([self._head_change(ids).cpu() for ids in blocks])
        if start.bias is None:
            return Rows(table, head)
        return Rows(
            table,
            head,
            start.bias + torch.cat([self._bias_change(ids, self._centred_change(ids)).cpu() for ids in blocks]),
        )
