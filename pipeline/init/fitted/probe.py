"""The model's hidden states on held-out text, and fitting a few weights to predict that text from them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from tokengraft.pipeline.checkpoint.architecture import move_pad
from tokengraft.pipeline.init.fitted.evidence import Evidence
from tokengraft.pipeline.init.graft import Graft
from tokengraft.pipeline.model.adapters.language import language_adapter
from tokengraft.pipeline.model.lm_head import LMHead, LogitRule, constant_direction, fp32_linear
from tokengraft.pipeline.model.loading import context_limit, final_hidden, linear, map_over_devices

# The model's hidden states on held-out windows, under any input rows. Forward passes only.

_LENGTH = 128
_WINDOWS_PER_BATCH = 4
_FEWEST_TOKENS = 6144
_TOKENS_PER_DIMENSION = 8
_SKETCH_SIZE = 16
_STATES_PER_REMAINDER = 128
LOGITS_PER_BLOCK = 1 << 22


def held_out_tokens(width: int) -> int:
    return max(_FEWEST_TOKENS, _TOKENS_PER_DIMENSION * width)


@dataclass(frozen=True)
class States:
    hidden: Tensor
    """Scaled as the model scales its logits."""
    labels: Tensor
    """Places among the head rows that are fitted. One past the last stands for the remainder."""
    previous: Tensor
    is_retained: Tensor
    remainder: Tensor
    """One column: all the tokens whose rows are not fitted, as a single logit. No column if there are none."""
    within: Tensor
    """The nats that it takes to find a label within the remainder, which no fitted row can change."""
    rule: LogitRule
    has_bias: bool

    def __add__(self, other: "States") -> "States":
        names = ("hidden", "labels", "previous", "is_retained", "remainder", "within")
        joined: dict[str, Any] = {name: torch.cat([getattr(self, name), getattr(other, name)]) for name in names}
        return replace(self, **joined)

    def logits(self, head: Tensor, level: Tensor, some: slice) -> Tensor:
        return self._with_remainder(linear(self.centred[some], head).addr_(self.along[some], level), some)

    def _with_remainder(self, logits: Tensor, some: slice) -> Tensor:
        return torch.cat([logits, self.remainder[some]], 1) if self.remainder.numel() else logits

    def blocks(self, rows: int, stride: int = 1) -> list[slice]:
        size = max(1, LOGITS_PER_BLOCK // rows) * stride
        return [slice(first, first + size, stride) for first in range(0, len(self.labels), size)]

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
        """Nats per token, as the model itself would give them, but that a remainder cannot be capped."""
        rule, nats = replace(self.rule, cap=None) if self.remainder.numel() else self.rule, float(self.within.sum())
        for some in self.blocks(len(head)):
            logits = self._with_remainder(rule.finish(linear(self.hidden[some] / rule.scale, head, bias)), some)
            nats += float(torch.nn.functional.cross_entropy(logits, self.labels[some], reduction="sum"))
        return nats / len(self.labels)


class Probe:
    def __init__(self, graft: Graft, fitted: np.ndarray) -> None:
        """`fitted` are the target ids whose head rows are in play. The others must be the source's."""
        self.model, self.graft, self.device = graft.load_model(), graft, graft.runtime.device
        self.kind, self.rule = language_adapter(self.model), LogitRule.of(self.model)
        self.has_bias = graft.stored_rows.bias is not None
        self.length = min(_LENGTH, context_limit(self.model) - 2)
        tokens = held_out_tokens(graft.stored_rows.head.shape[1])
        self.windows = tokens * self.kind.text_factor // self.length
        places = np.full(len(graft.target), len(fitted))
        places[fitted] = np.arange(len(fitted))
        self.places = torch.from_numpy(places).to(self.device)
        self.is_other = np.isin(np.arange(len(graft.stored_rows)), graft.shared[places == len(fitted)])

    @cached_property
    def table(self) -> Tensor:
        """The model's input rows, which from here on are the target's. Shared tokens start with their own."""
        move_pad(self.model, self.graft.target.roles.get("pad"))
        embedding = self.model.get_input_embeddings()
        table = embedding.weight[self.graft.shared * self.graft.copied]
        embedding.weight, embedding.padding_idx = torch.nn.Parameter(table, requires_grad=False), None
        return table

    def set_rows(self, ids: np.ndarray, rows: Tensor) -> None:
        self.table[ids] = rows.to(self.table)

    def states(self, evidence: Evidence, numbers: np.ndarray, activity: str) -> States:
        """On these of the held-out windows."""

        def read(model: PreTrainedModel, batch: np.ndarray) -> tuple[Tensor, ...]:
            examples = self.kind.examples(evidence.windows[batch], self.graft.target).to(self.device)
            is_retained = torch.from_numpy(evidence.is_retained[batch]).to(self.device)[examples.scored.nonzero()[:, 0]]
            hidden = final_hidden(model, input_ids=examples.inputs.to(model.device)).to(self.device)[examples.scored]
            scaled, labels = hidden.float() * self.rule.scale, self.places[examples.labels]
            return scaled, labels, examples.previous, is_retained, *self._remainder(model, hidden, examples.labels)

        batches = np.split(numbers, range(_WINDOWS_PER_BATCH, len(numbers), _WINDOWS_PER_BATCH))
        parts = map_over_devices(self.model, read, batches, activity)
        scaled, labels, previous, is_retained, remainder, within = map(torch.cat, zip(*parts, strict=True))
        return States(scaled, labels, previous, is_retained, remainder, within, self.rule, self.has_bias)

    def _remainder(self, model: PreTrainedModel, hidden: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """`States.remainder` and `States.within`."""
        if not self.is_other.any():
            return hidden[:, :0].float(), torch.zeros_like(labels, dtype=torch.float32)
        head, shared = LMHead(model), self.graft.shared[labels.cpu().numpy()]
        left_out = torch.from_numpy(np.where(self.is_other, 0, -np.inf).astype(np.float32)).to(head.weight.device)
        totals, own = [], []
        for first in range(0, len(hidden), _STATES_PER_REMAINDER):
            some = slice(first, first + _STATES_PER_REMAINDER)
            logits = fp32_linear(hidden[some], head.weight, head.bias)
            logits = torch.add(left_out, logits, alpha=self.rule.scale, out=logits)
            own.append(logits[np.arange(len(logits)), shared[some].clip(0, len(left_out) - 1)])
            peak = logits.amax(1, keepdim=True)
            totals.append(logits.sub_(peak).exp_().sum(1).log() + peak[:, 0])
        total, is_within = torch.cat(totals).to(self.device), self.places[labels] == self.places.max()
        return total[:, None], torch.where(is_within, total - torch.cat(own).to(self.device), 0)


# The levels at which a head predicts each token as often as the text has it.

_MOST_LOGITS = 1 << 25
_FEWEST_STATES = 1024


def calibrated_levels(
    states: States, head: Tensor, level: Tensor, rates: Tensor, free: Tensor, steps: int = 4
) -> Tensor:
    """By iterative scaling, from `level`. Only the `free` tokens move."""
    count = max(_FEWEST_STATES, _MOST_LOGITS // len(head))
    chances = states.logits(head, level, slice(count))
    chances = chances.sub_(chances.amax(1, keepdim=True)).clamp_(min=-60).exp_()
    factors = torch.ones_like(chances[0])
    for _ in range(steps):
        predicted = (chances @ factors).reciprocal() @ chances / len(chances)
        factors[: len(head)] = torch.where(free, (rates / predicted[: len(head)]).clamp(1e-12, 1e12), 1.0)
    return level + factors[: len(head)].log()


# Fitting a few weights to maximize the likelihood of the true next tokens, without a softmax at every step.
# Each true token is set against rivals drawn from the current head. With the draw's own logits as an offset, the
# conditional logit over those few is a consistent stand-in for the full softmax (McFadden, 1978), and it is convex.

_RIVALS = 23
_FLATTENING = 0.8
# So that every kind of token is a rival at times, and no weight can raise unlikely ones unnoticed.
_UNIFORM_SHARE = 0.1
_STATES_PER_GATHER = 32
_NEWTON_STEPS = 8
# Where the softmax is saturated it has no curvature, and a whole step is far too long.
_STEP_SIZES = (1, 0.5, 0.25, 0.1, 1e-2, 1e-3, 1e-4, 1e-5)
_PRIOR_STRENGTH = 3.0


@dataclass(frozen=True)
class Choices:
    tokens: Tensor
    """States × (the true token, then its rivals)."""
    is_row: Tensor
    """False where the remainder was drawn instead of a token. Its logit is then in the offset."""
    offsets: Tensor

    def logits(self, hidden: Tensor, rows: Tensor) -> Tensor:
        blocks = zip(hidden.split(_STATES_PER_GATHER), self.tokens.split(_STATES_PER_GATHER), strict=True)
        return torch.cat([(torch.embedding(rows, tokens) @ states[:, :, None])[..., 0] for states, tokens in blocks])


def draw_choices(states: States, head: Tensor, level: Tensor, generator: torch.Generator) -> Choices:
    drawn, offsets = [], []
    for some in states.blocks(len(head)):
        chances = states.logits(head, level, some).mul_(_FLATTENING).softmax(-1).add_(_UNIFORM_SHARE / len(head))
        cumulative = chances.cumsum(-1)
        draws = torch.rand(len(chances), _RIVALS, generator=generator).to(head.device) * cumulative[:, -1:]
        rivals = torch.searchsorted(cumulative, draws).clamp_(max=chances.shape[1] - 1)
        drawn.append(torch.cat([states.labels[some, None], rivals], 1))
        offsets.append(-chances.gather(1, drawn[-1]).log())
    tokens = torch.cat(drawn)
    is_row = tokens < len(head)
    return Choices(tokens * is_row, is_row, torch.cat(offsets) + ~is_row * states.remainder.sum(1, keepdim=True))


def fit_weights(terms: Tensor, offsets: Tensor, prior: Tensor) -> Tensor:
    """The weights, near `prior` where evidence is thin, for logits of `terms @ weights + offsets`."""
    terms = terms - terms.mean(1, keepdim=True)

    def loss(weights: Tensor) -> Tensor:
        penalty = _PRIOR_STRENGTH / 2 * (weights - prior).square().sum()
        return penalty - (terms @ weights + offsets).log_softmax(-1)[:, 0].sum()

    weights, identity = prior, torch.eye(len(prior), dtype=torch.float64)
    for _ in range(_NEWTON_STEPS):
        chances = (terms @ weights + offsets).softmax(-1)
        surprises = terms - chances[:, None] @ terms
        gradient = _PRIOR_STRENGTH * (weights - prior) - surprises[:, 0].sum(0)
        spread = surprises.mul_(chances.sqrt()[..., None]).flatten(0, 1)
        hessian = (spread.T @ spread).cpu().double() + _PRIOR_STRENGTH * identity
        step, before = torch.linalg.solve(hessian, gradient.cpu().double()).to(weights), loss(weights)
        size = next((size for size in _STEP_SIZES if loss(weights - size * step) < before), 0)
        weights = weights - size * step
        if not size or float(step @ gradient) < 0.1:
            break
    return weights
