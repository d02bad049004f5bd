"""The LM head: a blend of estimates and a logit bias for each token, with shares fitted to the held-out states.

A bias here is a token's logit at the mean state. A model that has no bias gets it folded into its weights.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from tokengraft.pipeline.align.signal import Families
from tokengraft.pipeline.init.fitted.evidence import count_starts
from tokengraft.pipeline.init.fitted.newton import Candidates, LinearHead, fit_shares
from tokengraft.pipeline.init.fitted.probe import HeldOutStates
from tokengraft.pipeline.init.fitted.signals import OUTLIER, Estimator, Guess
from tokengraft.pipeline.model.lm_head import indicator_direction
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.vocab.alignment import Alignment

_GROUPS = ("shared", "new", "shared, per log frequency", "new, per log frequency", "retained")
_STATES_PER_DIMENSION_FOR_BIGRAMS = 2
_SKETCH_SIZE = 16
_WIDEST_HINT = 15.0
_MOST_ROUNDS = 6
_WORTH_ANOTHER_ROUND = 0.985
_STEPS = (0.0, 0.1, 0.4, 0.7, 1.0)
_CHECKED_STATES = 1024
_CALIBRATED_LOGITS = 1 << 25
# No token may be predicted this many times more often than it occurs.
_LARGEST_EXCESS = 50
_ANCHORING_STATES = 256
# A bias that all logits share costs precision in bf16. Pythia's is about 1,000.
_HIGHEST_HARMLESS_BIAS = 48

_PRIOR_USES = 0.5
_PRIOR_RETAINED_USES = 5
_ACROSS_FAMILIES = ("contexts", "bigram lifts", "bigram states", "embedding")
# The source's own choice among first pieces holds in every domain, so it gives way only to a clear gain.
_CLEARLY_BETTER = 0.975
# A smaller extension leaves most of the text in old tokens, and it is their weights that copy it. A chat model needs
# that more than it needs the better predictions.
_FEWEST_TO_OVERRULE = 1024


@dataclass(frozen=True)
class FittedHead:
    weight: Tensor
    """A row for each of the estimator's `ids`."""
    bias: Tensor | None
    mixture: Alignment
    report: dict[str, dict[str, float]]
    """By group of tokens, the share of each signal."""
    at_source_level: bool = True

    def loss(self, states: HeldOutStates) -> float:
        return float(states.losses(self.weight, self.bias).mean())


class HeadFitter:
    """Builds each token's weights afresh, as offsets from a typical token's."""

    prior = {  # noqa: RUF012
        "first piece": (0.4, 0.5),
        "other pieces": (0.0, 0.2),
        "same start": (0.4, 0.1),
        "contexts": (0.2, 0.6),
        "donor": (0.0, 0.3),
        "calibrated": (1.0, 1.0),
    }
    """Where the fit starts, and stays if there is too little text: the share for shared tokens, and for new ones."""

    def __init__(self, estimator: Estimator, is_free: np.ndarray) -> None:
        """Of the estimator's tokens, those that are not free keep the source's weights exactly."""
        graft, evidence, ids = estimator.graft, estimator.evidence, estimator.ids
        self.estimator, self.is_free = estimator, torch.from_numpy(is_free[ids]).to(estimator.device)
        self.own_bias = None if graft.stored_rows.bias is None else estimator.mixed(estimator.first_piece, "bias")
        self.rates = self._tensor(evidence.rates[ids])
        new, frequency = self._tensor(~graft.copied[ids]), self._tensor(np.log1p(evidence.counts[ids]))
        frequency = (frequency - self._mean(frequency)) / 2
        groups = [1 - new, new, (1 - new) * frequency, new * frequency, self._tensor(evidence.retained[ids])]
        self.groups = torch.stack(groups, 1) * self.is_free[:, None]

    def plain(self) -> FittedHead:
        """The mean of each token's pieces."""
        estimator = self.estimator
        pieces = estimator.usable(estimator.pieces)
        bias = None if self.own_bias is None else estimator.mixed(pieces, "bias")
        return FittedHead(estimator.mixed(pieces), bias, estimator.for_all_tokens(pieces.matrix()), {})

    def rough_loss(self, states: HeldOutStates) -> float:
        """Under the head that a fit would start from, which is enough to tell embeddings apart."""
        start, bias = self._start(states)[0] - self.estimator.centre, self.rates.log()
        head = LinearHead(start, bias, self._tempered(self._estimates, states), {}, self.groups)
        weight, _ = head.at(self._prior(head))
        # Halfway, since a few states overstate how far rare tokens are off.
        bias = (bias + self._calibrated(states, weight, bias, self.rates)) / 2
        return float(states.losses(*states.as_stored(weight, bias)).mean())

    def best(self, states: HeldOutStates, embeddings: Tensor) -> tuple[FittedHead, dict[str, float]]:
        """With the loss of each head that was tried. The plain one may do better on a handful of tokens."""
        plain = self.plain()
        best, losses = plain, {"pieces": plain.loss(states)}
        for name, (estimates, margin) in self.blends(states, embeddings).items():
            head, to_beat = self.fit(states, estimates), margin * min(losses.values())
            losses[name] = head.loss(states)
            best = head if losses[name] < to_beat else best
        return best, losses

    def blends(self, states: HeldOutStates, embeddings: Tensor) -> dict[str, tuple[dict[str, Guess], float]]:
        """The sets of estimates to try, each with the share of the best loss so far that it must get below."""
        return {"blend": (self._all_estimates(states, embeddings), 1.0)}

    def fit(self, states: HeldOutStates, estimates: dict[str, Guess], fixed: Tensor | None = None) -> FittedHead:
        """With a `fixed` weight and no estimates, only the biases are fitted."""
        estimator, generator = self.estimator, torch.Generator().manual_seed(self.estimator.graft.settings.seed)
        start, start_bias, is_own = self._start(states)
        zeros, source_bias = torch.zeros_like(start_bias), self._tamed(self._source_bias(states))
        hints = {"calibrated": zeros, "variance": zeros, "first piece's bias": source_bias, "constant": zeros + 1}
        head = LinearHead(start if fixed is None else fixed, start_bias, estimates, hints, self.groups)
        shares = prior = self._prior(head)
        weight, bias = head.at(prior)
        for number in track(range(_MOST_ROUNDS), "fitting the LM head"):
            # These two hints depend on the weight, so each round makes them anew.
            calibrated = self._calibrated(states, weight, bias, self.rates)
            variance = self._tamed(states.variances(weight - start) / 2)
            head = replace(head, hints=hints | {"calibrated": calibrated - start_bias, "variance": variance})
            if not number and "calibrated" in self.prior:
                bias = calibrated
            terms, offsets = head.sampled(states, Candidates.draw(states, weight, bias, generator))
            found = fit_shares(terms, offsets, prior.flatten(), shares.flatten()).view_as(prior)
            new_weight, new_bias = head.at(found)
            step, ratio = _best_step(states, (weight, bias), (new_weight, new_bias))
            shares, weight, bias = shares.lerp(found, step), weight.lerp(new_weight, step), bias.lerp(new_bias, step)
            if number and ratio > _WORTH_ANOTHER_ROUND:
                break

        bias, at_source_level = self._settled(states, weight, bias)
        weight, stored_bias = states.as_stored(weight, bias)
        if stored_bias is not None and self.own_bias is not None:
            stored_bias = torch.where(self.is_free, stored_bias, self.own_bias)
        mixture = sp.diags_array(is_own.float().cpu().numpy()) @ estimator.first_piece.matrix()
        for by_token, estimate in zip((self.groups @ shares).T.cpu().numpy(), estimates.values(), strict=False):
            mixture += 0 if estimate.mixture is None else sp.diags_array(by_token) @ estimate.mixture
        report = {
            group: {name: round(share, 2) for name, share in zip(head.names, row, strict=True)}
            for group, row, is_used in zip(_GROUPS, shares.tolist(), self.groups.any(0), strict=True)
            if is_used
        }
        weight = torch.where(self.is_free[:, None], weight, estimator.own)
        return FittedHead(weight, stored_bias, estimator.for_all_tokens(mixture), report, at_source_level)

    def _first_estimates(self) -> dict[str, Guess]:
        """Of the source's choice among first pieces, which a head that is built afresh must be told."""
        first = self.estimator.weighted_pieces(first=1)
        # A token that the source spelled as the start of a longer one must now stand for that one too.
        starts = Alignment.from_matrix(count_starts(self.estimator.graft) + first.matrix())
        return {
            "first piece": self.estimator.mixture(first),
            "same start": self.estimator.mixture(starts, copy_shared=False),
        }

    @cached_property
    def _estimates(self) -> dict[str, Guess]:
        """Those that need no states."""
        others = {"other pieces": self.estimator.other_pieces(), "contexts": self.estimator.contexts()}
        return self._first_estimates() | others | self.estimator.optional()

    def _all_estimates(self, states: HeldOutStates, embeddings: Tensor) -> dict[str, Guess]:
        estimates = self._estimates | {"embedding": self.estimator.from_embeddings(embeddings)}
        if len(states.labels) > _STATES_PER_DIMENSION_FOR_BIGRAMS * states.hidden.shape[1]:
            estimates |= self.estimator.from_bigrams(states)
        return self._tempered(estimates, states)

    def _tempered(self, estimates: dict[str, Guess], states: HeldOutStates) -> dict[str, Guess]:
        estimator = self.estimator
        # A few random sums of the states. A token's products with them show how widely its logit swings.
        signs = torch.randn(len(states.labels), _SKETCH_SIZE, generator=torch.Generator().manual_seed(0))
        sketch = states.centred.T @ signs.to(estimator.device)
        # A token's own weights may be an outlier for good reason. One that it only borrows from is left out.
        ceiling = _swing_limit(((estimator.own - estimator.centre) @ sketch).norm(dim=1))
        return {
            name: _without_outliers(estimate, sketch, ceiling if name in ("other pieces", "embedding") else math.inf)
            for name, estimate in estimates.items()
        }

    def _prior(self, head: LinearHead) -> Tensor:
        shares = self.rates.new_zeros(len(_GROUPS), len(head.names))
        shares[:2] = shares.new_tensor([self.prior.get(name, (0.0, 0.0)) for name in head.names]).T
        return shares

    def _source_bias(self, states: HeldOutStates) -> Tensor:
        """Of a token itself, or of its first piece."""
        return self.estimator.own @ states.mean + (0 if self.own_bias is None else self.own_bias * states.rule.scale)

    def _start(self, states: HeldOutStates) -> tuple[Tensor, Tensor, Tensor]:
        """The weight and the bias that the fit adds to, and for which tokens that weight is the estimator's `own`."""
        bias = self._source_bias(states)
        # Only differences between logits count, so free tokens are measured from those that are not.
        typical = float(bias.logsumexp(0)) if not self.is_free.all() else 0.0
        weight = torch.where(self.is_free[:, None], self.estimator.centre, self.estimator.own)
        return weight, torch.where(self.is_free, typical + self.rates.log(), bias), ~self.is_free

    def _calibrated(self, states: HeldOutStates, weight: Tensor, bias: Tensor, rates: Tensor, steps: int = 4) -> Tensor:
        """The biases at which free tokens are predicted at these rates, by iterative scaling from `bias`."""
        logits = states.logits(weight, bias, slice(max(_CHECKED_STATES, _CALIBRATED_LOGITS // len(weight))))
        odds = logits.sub_(logits.amax(1, keepdim=True)).clamp_(min=-60).exp_()
        factors = torch.ones_like(odds[0])
        for _ in range(steps):
            predicted = ((odds @ factors).reciprocal() @ odds / len(odds))[: len(weight)]
            factors[: len(weight)] = torch.where(self.is_free, (rates / predicted).clamp(1e-12, 1e12), 1.0)
        return bias + factors[: len(weight)].log()

    def _settled(self, states: HeldOutStates, weight: Tensor, bias: Tensor) -> tuple[Tensor, bool]:
        """The biases to store, and whether they are as high as the source's.

        Weights that come from the source unfitted work only then: markers, overrides, and a sibling's markers.
        """
        bias = torch.minimum(bias, self._calibrated(states, weight, bias, _LARGEST_EXCESS * self.rates, steps=1))
        graft, some = self.estimator.graft, slice(_ANCHORING_STATES)
        source_logits = states.hidden[some].cpu() @ graft.stored_rows.head.float().T
        source_logits += 0 if graft.stored_rows.bias is None else graft.stored_rows.bias.float() * states.rule.scale
        fitted_total = states.logits(weight, bias, some)[:, self.is_free].logsumexp(1).cpu()
        shortfall = float((source_logits.logsumexp(1) - fitted_total).median())
        is_harmless = not states.rule.cap and abs(shortfall) < _HIGHEST_HARMLESS_BIAS
        at_source_level = bool(is_harmless or not self.is_free.all() or graft.settings.init.overrides)
        return bias + self.is_free * shortfall * at_source_level, at_source_level

    def _tamed(self, hint: Tensor) -> Tensor:
        """Centred, and without the outliers that a share fitted on ordinary tokens would make huge."""
        hint = (hint - hint.median()).clamp(-_WIDEST_HINT, _WIDEST_HINT)
        return hint - self._mean(hint)

    def _mean(self, values: Tensor) -> Tensor:
        return values @ self.rates / self.rates.sum()

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.estimator.device)


class SplitFitter(HeadFitter):
    """For an extension, whose LM head starts as the source's.

    Each first piece's probability is split by counts among its family: itself, and the new tokens that begin with it.
    The estimates then say which of them suits the context.
    """

    prior = {"language": (1.0, 1.0)}  # noqa: RUF012

    def rough_loss(self, states: HeldOutStates) -> float:
        return float(states.losses(*states.as_stored(*self._start(states)[:2])).mean())

    def blends(self, states: HeldOutStates, embeddings: Tensor) -> dict[str, tuple[dict[str, Guess], float]]:
        def centred(estimate: Guess) -> Guess:
            return Guess(lambda: self._families.centred(estimate()))

        estimator, graft, whole = self.estimator, self.estimator.graft, self._all_estimates(states, embeddings)
        within = {name: centred(estimate) for name, estimate in whole.items()}
        if states.is_retained.any() and not states.is_retained.all():
            # In retained text, new tokens are rare and their pieces are not. The states tell which text this is.
            direction = indicator_direction(states.centred, states.is_retained)
            within["language"] = Guess(lambda: self._in_retained[:, None] * direction)
        if graft.source.is_chat and 0 < graft.added < _FEWEST_TO_OVERRULE:
            return {"blend": (within, 1.0)}
        # In a language that the source hardly knows, the corpus also chooses first pieces better.
        across = {f"{name}, across families": whole[name] for name in _ACROSS_FAMILIES if name in whole}
        across["first piece"] = estimator.mixture(estimator.weighted_pieces(first=1))
        return {"blend": (within, 1.0), "across families": (within | across, _CLEARLY_BETTER)}

    def _first_estimates(self) -> dict[str, Guess]:
        return {}

    @cached_property
    def _families(self) -> Families:
        evidence, ids = self.estimator.evidence, self.estimator.ids
        uses = self._tensor((evidence.counts - evidence.retained_counts)[ids])
        return Families.of(self.estimator.pieces.of_rows(ids), uses + _PRIOR_USES)

    @cached_property
    def _in_retained(self) -> Tensor:
        """How each token's log share of its family changes from the corpus to retained text."""
        estimator, families = self.estimator, self._families
        uses = self._tensor(estimator.evidence.retained_counts[estimator.ids])
        is_new = self._tensor(~estimator.graft.copied[estimator.ids])
        rarer = (uses @ is_new + 1) / (families.summed(uses) * families.shares @ is_new + 1)
        expected = families.shares * rarer.clamp(max=1) ** is_new
        uses = uses + _PRIOR_RETAINED_USES * expected / families.summed(expected)
        return (uses / families.summed(uses) / families.shares).log()

    def _start(self, states: HeldOutStates) -> tuple[Tensor, Tensor, Tensor]:
        shares = self._families.shares.log() + states.is_retained.float().mean() * self._in_retained
        return self.estimator.own, self._source_bias(states) + self.is_free * shares, torch.ones_like(self.is_free)

    def _settled(self, states: HeldOutStates, weight: Tensor, bias: Tensor) -> tuple[Tensor, bool]:
        return bias, True


def _best_step(states: HeldOutStates, start: tuple[Tensor, Tensor], end: tuple[Tensor, Tensor]) -> tuple[float, float]:
    """How far toward a fit the whole softmax improves, and to what share of its loss.

    Negative samples can miss a token that the fit has blown up.
    """
    losses = start[1].new_zeros(len(_STEPS))
    for some in states.blocks(len(start[0]), stride=max(1, len(states.labels) // _CHECKED_STATES)):
        before, after, labels = states.logits(*start, some), states.logits(*end, some), states.labels[some]
        losses += torch.stack([cross_entropy(before.lerp(after, step), labels, reduction="sum") for step in _STEPS])
    return _STEPS[int(losses.argmin())], float(losses.min() / losses[0])


def _without_outliers(estimate: Guess, sketch: Tensor, ceiling: float) -> Guess:
    """Some tokens' logits would swing by hundreds. They are scaled back, or dropped if above the `ceiling`.

    In Pythia those are the unused tokens, and the bytes that continue a character.
    """

    def make() -> Tensor:
        weight = estimate()
        swings = (weight @ sketch).norm(dim=1)
        limit = _swing_limit(swings)
        return weight * (limit / swings.clamp(min=limit + 1e-12) * (swings <= ceiling))[:, None]

    return Guess(make, estimate.mixture)


def _swing_limit(swings: Tensor) -> float:
    return OUTLIER * float(swings[swings > 0].quantile(0.9)) if swings.any() else 1.0
