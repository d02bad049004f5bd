"""Fitting a few weights to maximize the likelihood of the true next tokens, without a softmax at every step.

Each true token is set against rivals drawn from the current head. With the draw's own logits as an offset, the
conditional logit over those few is a consistent stand-in for the full softmax (McFadden, 1978), and it is convex.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokengraft.pipeline.init.fitted.probe import States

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
