"""The model's hidden states on held-out windows, under any input rows. Forward passes only."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tokengraft.pipeline.checkpoint.logits import LogitRule
from tokengraft.pipeline.checkpoint.models import context_limit, final_hidden, is_masked
from tokengraft.pipeline.checkpoint.positions import move_pad
from tokengraft.pipeline.init.graft import Graft
from tokengraft.pipeline.progress import track
from tokengraft.pipeline.statistics.states import constant_direction
from tokengraft.pipeline.train.examples import make_examples

_LENGTH = 128
_WINDOWS_PER_BATCH = 4
_FEWEST_TOKENS = 6144
_TOKENS_PER_DIMENSION = 8
_SKETCH_SIZE = 16
LOGITS_PER_BLOCK = 1 << 22


@dataclass(frozen=True)
class States:
    hidden: Tensor
    """Scaled as the model scales its logits."""
    labels: Tensor
    previous: Tensor
    rule: LogitRule
    has_bias: bool

    def __add__(self, other: "States") -> "States":
        pairs = ((self.hidden, other.hidden), (self.labels, other.labels), (self.previous, other.previous))
        hidden, labels, previous = map(torch.cat, pairs)
        return States(hidden, labels, previous, self.rule, self.has_bias)

    @cached_property
    def mean(self) -> Tensor:
        return self.hidden.mean(0)

    @cached_property
    def constant(self) -> Tensor:
        return constant_direction(self.hidden)

    @cached_property
    def along(self) -> Tensor:
        """What a bias is multiplied by at each state: exactly one, or nearly one where it is folded into the rows."""
        return torch.ones_like(self.hidden[:, 0]) if self.has_bias else self.hidden @ self.constant

    @cached_property
    def centred(self) -> Tensor:
        return self.hidden - self.along[:, None] * self.mean

    @cached_property
    def sketch(self) -> Tensor:
        """A few random sums of the states. A row's products with them show how widely its logit varies."""
        signs = torch.randn(len(self.hidden), _SKETCH_SIZE, generator=torch.Generator().manual_seed(0))
        return self.centred.T @ signs.to(self.hidden.device)

    def as_stored(self, head: Tensor, level: Tensor) -> tuple[Tensor, Tensor | None]:
        """The model's head and bias, from rows that read centred states and each token's logit at the mean state."""
        bias = level - head @ self.mean
        return (head, bias / self.rule.scale) if self.has_bias else (head.addr(bias, self.constant), None)

    def loss(self, head: Tensor, bias: Tensor | None) -> float:
        """Nats per token, as the model itself would give them."""
        size = max(1, LOGITS_PER_BLOCK // len(head))
        blocks = zip((self.hidden / self.rule.scale).split(size), self.labels.split(size), strict=True)
        nats = [torch.nn.functional.cross_entropy(self.rule(h, head, bias), y, reduction="sum") for h, y in blocks]
        return float(sum(nats)) / len(self.labels)


class Probe:
    def __init__(self, graft: Graft) -> None:
        self.model, self.target, self.device = graft.load_model(), graft.target, graft.runtime.device
        move_pad(self.model, graft.target.roles.get("pad"))
        self.masked, self.rule = is_masked(self.model), LogitRule.of(self.model)
        self.has_bias = graft.stored_rows.bias is not None
        self.length = min(_LENGTH, context_limit(self.model) - 2)
        tokens = max(_FEWEST_TOKENS, _TOKENS_PER_DIMENSION * graft.stored_rows.head.shape[1])
        # A masked model predicts only at its masks, so it reads more text.
        self.windows = tokens * (3 if self.masked else 1) // self.length

    def states(self, table: Tensor, windows: np.ndarray, activity: str) -> States:
        embedding = self.model.get_input_embeddings()
        embedding.weight = torch.nn.Parameter(table.to(embedding.weight), requires_grad=False)
        embedding.padding_idx = None
        hidden, labels, previous = [], [], []
        for first in track(range(0, len(windows), _WINDOWS_PER_BATCH), activity):
            examples = make_examples(windows[first : first + _WINDOWS_PER_BATCH], self.target, self.masked)
            examples = examples.to(self.device)
            hidden.append(final_hidden(self.model, input_ids=examples.inputs).to(self.device)[examples.scored])
            labels.append(examples.labels)
            previous.append(examples.previous)
        scaled = torch.cat(hidden).float() * self.rule.scale
        return States(scaled, torch.cat(labels), torch.cat(previous), self.rule, self.has_bias)
