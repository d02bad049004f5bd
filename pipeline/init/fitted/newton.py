"""Fitting a few shares to the likelihood of the true next tokens, without a whole softmax at every step.

Each true token is set against negative samples drawn from the current LM head. With the draw's own log-probabilities
as offsets, the softmax over those few is a consistent stand-in for the whole (McFadden, 1978), and it is convex.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokengraft.pipeline.init.fitted.probe import HeldOutStates
from tokengraft.pipeline.init.fitted.signals import Guess

_NEGATIVES = 23
_FLATTENING = 0.8
# So that every kind of token is drawn at times, and no share can raise unlikely ones unnoticed.
_UNIFORM_SHARE = 0.1
_STATES_PER_GATHER = 8
_NEWTON_STEPS = 8
# Where the softmax is saturated it has no curvature, and a whole step is far too long.
_STEP_SIZES = (1, 0.5, 0.25, 0.1, 1e-2, 1e-3, 1e-4, 1e-5)
_PRIOR_STRENGTH = 3.0


@dataclass(frozen=True)
class Candidates:
    """Unlike a `VocabSubset`, each state has its own, so a few are enough."""

    tokens: Tensor
    """States × (the true token, then its negative samples)."""
    is_fitted: Tensor
    """False where the tail bucket was drawn instead of a token. Its logit is then in the offset."""
    offsets: Tensor

    @classmethod
    def draw(cls, states: HeldOutStates, weight: Tensor, bias: Tensor, generator: torch.Generator) -> "Candidates":
        drawn, offsets = [], []
        for some in states.blocks(len(weight)):
            logits = states.logits(weight, bias, some)
            probabilities = logits.mul_(_FLATTENING).softmax(-1).add_(_UNIFORM_SHARE / len(weight))
            cumulative = probabilities.cumsum(-1)
            draws = torch.rand(len(logits), _NEGATIVES, generator=generator).to(weight.device) * cumulative[:, -1:]
            negatives = torch.searchsorted(cumulative, draws).clamp_(max=logits.shape[1] - 1)
            drawn.append(torch.cat([states.labels[some, None], negatives], 1))
            offsets.append(-probabilities.gather(1, drawn[-1]).log())
        tokens = torch.cat(drawn)
        is_fitted = tokens < len(weight)
        return cls(tokens * is_fitted, is_fitted, torch.cat(offsets) + ~is_fitted * states.tail.sum(1, keepdim=True))

    def logits(self, hidden: Tensor, weight: Tensor) -> Tensor:
        size = _STATES_PER_GATHER * (1 if hidden.is_cpu else 64)  # a CPU's gather must stay in its cache
        blocks = zip(hidden.split(size), self.tokens.split(size), strict=True)
        return torch.cat([(states[:, None] @ torch.embedding(weight, tokens).mT)[:, 0] for states, tokens in blocks])


@dataclass(frozen=True)
class LinearHead:
    """An LM head that is linear in its shares: groups × (the estimates, then the hints)."""

    weight: Tensor
    bias: Tensor
    estimates: dict[str, Guess]
    """Added to the weight."""
    hints: dict[str, Tensor]
    """Added to the bias."""
    groups: Tensor
    """Tokens × groups: how far each token takes each group's shares."""

    @property
    def names(self) -> list[str]:
        return [*self.estimates, *self.hints]

    def at(self, shares: Tensor) -> tuple[Tensor, Tensor]:
        weight, by_token = self.weight.clone(), dict(zip(self.names, (self.groups @ shares).T, strict=True))
        for name, estimate in self.estimates.items():
            weight.addcmul_(by_token[name][:, None], estimate())
        return weight, self.bias + sum(by_token[name] * hint for name, hint in self.hints.items())

    def sampled(self, states: HeldOutStates, drawn: Candidates) -> tuple[Tensor, Tensor]:
        """The terms and the offsets for `fit_shares`."""
        along = states.along[:, None]
        terms = [drawn.logits(states.centred, estimate()) for estimate in self.estimates.values()]
        terms += [hint[drawn.tokens] * along for hint in self.hints.values()]
        groups = self.groups[drawn.tokens] * drawn.is_fitted[..., None]
        known = drawn.logits(states.centred, self.weight) + self.bias[drawn.tokens] * along
        return (groups[..., None] * torch.stack(terms, 2)[:, :, None]).flatten(
            2
        ), drawn.offsets + known * drawn.is_fitted


def fit_shares(terms: Tensor, offsets: Tensor, prior: Tensor, start: Tensor) -> Tensor:
    """By Newton's method, for logits of `terms @ shares + offsets`. Where evidence is thin they stay near `prior`."""
    terms = terms - terms.mean(1, keepdim=True)

    def loss(shares: Tensor) -> Tensor:
        penalty = _PRIOR_STRENGTH / 2 * (shares - prior).square().sum()
        return penalty - (terms @ shares + offsets).log_softmax(-1)[:, 0].sum()

    shares, identity = start, torch.eye(len(prior), dtype=torch.float64)
    for _ in range(_NEWTON_STEPS):
        probabilities = (terms @ shares + offsets).softmax(-1)
        surprises = terms - probabilities[:, None] @ terms
        gradient = _PRIOR_STRENGTH * (shares - prior) - surprises[:, 0].sum(0)
        spread = surprises.mul_(probabilities.sqrt()[..., None]).flatten(0, 1)
        hessian = (spread.T @ spread).cpu().double() + _PRIOR_STRENGTH * identity
        step, before = torch.linalg.solve(hessian, gradient.cpu().double()).to(shares), loss(shares)
        size = next((size for size in _STEP_SIZES if loss(shares - size * step) < before), 0)
        shares = shares - size * step
        if not size or float(step @ gradient) < 1e-3 * len(terms):
            break
    return shares
