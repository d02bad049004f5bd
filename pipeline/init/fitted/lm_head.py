"""Fitting the LM head, whole or within the families of an extension."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from tokengraft.pipeline.align.signal import Families
from tokengraft.pipeline.init.fitted.probe import States, calibrated_levels, draw_choices, fit_weights
from tokengraft.pipeline.init.fitted.signals import RowSignals, Signal, bigram_signals, swing_limit
from tokengraft.pipeline.model.lm_head import indicator_direction
from tokengraft.pipeline.model.loading import linear
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.vocab.alignment import Alignment

# The head: a blend of signals and a level for each token, with weights fitted to the held-out states.

_GROUPS = ("shared", "new", "shared, per log frequency", "new, per log frequency", "retained")
# Where the fit starts, and stays if there is too little text: the weight for shared tokens, and for new ones.
_PRIOR = {
    "first piece": (0.4, 0.5),
    "other pieces": (0.0, 0.2),
    "same start": (0.4, 0.1),
    "contexts": (0.2, 0.6),
    "donor": (0.0, 0.3),
    "calibrated": (1.0, 1.0),
}
_STATES_PER_DIMENSION_FOR_BIGRAMS = 2
# No token may be predicted this many times more often than it occurs.
_LARGEST_EXCESS = 50
_WIDEST_HINT = 15.0
_ROUNDS = 2
_MOST_ROUNDS = 6
_STEPS = (0.7, 0.4, 0.1)
_WORTH_A_SHORTER_STEP = 1.01
_CHECKED_STATES = 2048
_ANCHORING_STATES = 256
# A level that all logits share costs precision in bf16. Pythia's is about 1,000.
_HIGHEST_HARMLESS_LEVEL = 48


@dataclass(frozen=True)
class Head:
    rows: Tensor
    """One for each of the side's `ids`."""
    bias: Tensor | None
    links: Alignment
    report: Json
    at_source_level: bool = True


@dataclass(frozen=True)
class Origin:
    """The rows and levels to which weighted signals and hints are added."""

    rows: Tensor
    level: Tensor
    own_level: Tensor
    """The source's, for a token's own row or its first piece's."""


class HeadFitter:
    """Builds rows afresh, as offsets from a typical one."""

    prior = _PRIOR

    def __init__(self, side: RowSignals, free: np.ndarray) -> None:
        """Of the side's tokens, those that are not `free` keep their source rows exactly."""
        graft, evidence, ids = side.graft, side.evidence, side.ids
        self.side, self.free = side, torch.from_numpy(free[ids]).to(side.device)
        first = side.pieces_weighted(first=1)
        self.first = side.mixture(first)
        assert self.first.links is not None
        self.first_links, bias = self.first.links, graft.stored_rows.bias
        self.own_bias = None if bias is None else side.mixed_bias(self.first_links)
        self.rates = self._tensor(evidence.rates[ids])
        # Of the times that its first piece occurred, how often a token now takes its place.
        pieces_seen = first.normalized().matrix() @ evidence.source_counts
        self.inherited = self._tensor(np.log((evidence.starts.sum(1) + 1) / (pieces_seen + 1))[ids])
        new, frequency = self._tensor(~graft.copied[ids]), self._tensor(np.log1p(evidence.counts[ids]))
        frequency = (frequency - self._mean(frequency)) / 2
        groups = [1 - new, new, (1 - new) * frequency, new * frequency, self._tensor(evidence.retained[ids])]
        self.groups = torch.stack(groups, 1) * self.free[:, None]

    @cached_property
    def signals(self) -> dict[str, Signal]:
        """Those that need no states."""
        side = self.side
        starts = Alignment.from_matrix(side.evidence.starts + side.pieces_weighted(first=1).matrix())
        signals = {
            "first piece": self.first,
            "other pieces": side.mixture(side.pieces).minus(self.first),
            # A token that the source spelled as the start of a longer one must now stand for that one too.
            "same start": side.mixture(starts, copy_shared=False),
            "contexts": side.contexts(),
        }
        return signals | side.donor() | side.linked()

    def _mean(self, values: Tensor) -> Tensor:
        return values @ self.rates / self.rates.sum()

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.side.device)

    def judge(self, states: States) -> Callable[[States], float]:
        """The loss under one rough head, calibrated to whatever states it is given. Nothing in it is random."""
        signals = self._tempered(self.signals, states)
        free, own = self.free[:, None], self.side.own
        head = _blend(torch.where(free, self.side.centre, own), signals, self.groups @ self._prior(list(signals)))

        def loss(given: States) -> float:
            level = calibrated_levels(given, head, self.rates.log(), self.rates, torch.ones_like(self.free))
            # Halfway, since a few states overstate how far rare tokens are off.
            return given.loss(*given.as_stored(head - self.side.centre, (level + self.rates.log()) / 2))

        return loss

    def _tempered(self, signals: dict[str, Signal], states: States) -> dict[str, Signal]:
        """A token's own row may be an outlier for good reason. One that it only borrows from is left out."""
        ceiling = swing_limit((self.first() @ states.sketch).norm(dim=1))
        return {
            name: signal.without_outliers(states.sketch, ceiling if name in ("other pieces", "input row") else math.inf)
            for name, signal in signals.items()
        }

    def _prior(self, names: list[str]) -> Tensor:
        weights = self.rates.new_zeros(len(_GROUPS), len(names))
        weights[:2] = self.rates.new_tensor([self.prior.get(name, (0.0, 0.0)) for name in names]).T
        return weights

    def plain(self) -> Head:
        """The mean of each token's pieces."""
        side, pieces = self.side, self.side.mixture(self.side.pieces)
        assert pieces.links is not None
        rows = torch.where(self.free[:, None], side.centre + pieces(), side.own)
        bias = None if self.own_bias is None else side.mixed_bias(pieces.links)
        return Head(rows, bias, side.links_of(pieces.links.matrix()), {})

    def fit(self, states: States, table: Tensor) -> Head:
        """`table` is the input rows that gave the states."""
        return self.fit_signals(states, self._signals_on(states, table))

    def _signals_on(self, states: States, table: Tensor) -> dict[str, Signal]:
        signals = self.signals | {"input row": self.side.carried_over(table)}
        if len(states.labels) > _STATES_PER_DIMENSION_FOR_BIGRAMS * states.hidden.shape[1]:
            signals |= bigram_signals(self.side.evidence, states, self.side.ids)
        return self._tempered(signals, states)

    def _own_level(self, states: States) -> Tensor:
        return self.side.own @ states.mean + (0 if self.own_bias is None else self.own_bias * states.rule.scale)

    def _origin(self, states: States) -> Origin:
        own_level = self._own_level(states)
        # Only differences between logits count, so free tokens are measured from those that are not.
        typical = float(own_level.logsumexp(0)) if not self.free.all() else 0.0
        rows = torch.where(self.free[:, None], self.side.centre, self.side.own)
        return Origin(rows, torch.where(self.free, typical, own_level), own_level)

    def _first_level(self, states: States, head: Tensor, origin: Origin) -> Tensor:
        return calibrated_levels(states, head, origin.level + self.free * self.rates.log(), self.rates, self.free)

    def fit_signals(self, states: States, signals: dict[str, Signal], fixed: Tensor | None = None) -> Head:
        """With `fixed` rows and no signals, only the levels are fitted."""
        generator, origin = torch.Generator().manual_seed(self.side.graft.settings.seed), self._origin(states)
        base = origin.rows if fixed is None else fixed
        names = [*signals, "calibrated", "frequency", "first piece's level", "inherited share", "variance", "constant"]
        weights = self._prior(names)
        head = _blend(base, signals, self.groups @ weights)
        level, whole_steps = self._first_level(states, head, origin), 0
        covariance = torch.cov(states.centred.T, correction=0)
        for number in track(range(_MOST_ROUNDS), "fitting the head"):
            calibrated = calibrated_levels(states, head, level, self.rates, self.free)
            choices = draw_choices(states, head, level, generator)
            offsets = head - origin.rows
            variance = (linear(offsets, covariance) * offsets).sum(1) / 2
            hints = [self._tamed(hint) for hint in (self.rates.log(), origin.own_level, self.inherited, variance)]
            levels = torch.stack([calibrated - origin.level, *hints, torch.ones_like(level)], 1)
            terms = [choices.logits(states.centred, signal())[..., None] for signal in signals.values()]
            terms.append(levels[choices.tokens] * states.along[:, None, None])
            groups = self.groups[choices.tokens] * choices.is_row[..., None]
            grouped = (groups[..., None] * torch.cat(terms, 2)[:, :, None]).flatten(2)
            known = choices.logits(states.centred, base) + origin.level[choices.tokens] * states.along[:, None]
            fitted = fit_weights(grouped, choices.offsets + known * choices.is_row, weights.flatten()).view_as(weights)
            by_token = self.groups @ fitted
            proposal = _blend(base, signals, by_token), origin.level + (by_token[:, len(signals) :] * levels).sum(1)
            step = _safe_step(states, (head, level), proposal)
            head, level, weights = (
                head.lerp(proposal[0], step),
                level.lerp(proposal[1], step),
                weights.lerp(fitted, step),
            )
            whole_steps += step == 1
            if whole_steps == _ROUNDS or (number and not step):
                break
        level, at_source_level = self._settled(states, head, level)
        return replace(self._finish(states, head, level, signals, weights, names), at_source_level=at_source_level)

    def _settled(self, states: States, head: Tensor, level: Tensor) -> tuple[Tensor, bool]:
        """The levels to store, and whether they are at the source's."""
        ceiling = calibrated_levels(states, head, level, _LARGEST_EXCESS * self.rates, self.free, steps=1)
        level = torch.minimum(level, ceiling)
        graft, kept = self.side.graft, ~self.free.cpu().numpy()
        if not graft.target.special[kept].all():
            return level, True
        shortfall = self._shortfall(states, head, level)
        is_harmless = not states.rule.cap and abs(shortfall) < _HIGHEST_HARMLESS_LEVEL
        at_source_level = bool(is_harmless or kept.any() or graft.settings.init.overrides)
        return level + self.free * shortfall * at_source_level, at_source_level

    def _shortfall(self, states: States, head: Tensor, level: Tensor) -> float:
        """How far the fitted logits lie below the source's.

        Rows that come from the source unfitted work only at its level: markers, overrides, and a sibling's markers.
        """
        hidden, source = states.hidden[:_ANCHORING_STATES], self.side.graft.stored_rows
        theirs = hidden.cpu() @ source.head.float().T
        theirs += 0 if source.bias is None else source.bias.float() * states.rule.scale
        ours = states.logits(head, level, slice(_ANCHORING_STATES))
        return float((theirs.logsumexp(1) - ours[:, self.free].logsumexp(1).cpu()).median())

    def _tamed(self, hint: Tensor) -> Tensor:
        """Centred, and without the outliers that a weight fitted on ordinary tokens would make huge."""
        hint = (hint - hint.median()).clamp(-_WIDEST_HINT, _WIDEST_HINT)
        return hint - self._mean(hint)

    def _keeps_own(self) -> np.ndarray:
        """Which rows have the token's own, or its first piece's, as their origin."""
        return ~self.free.cpu().numpy()

    def _finish(
        self, states: States, head: Tensor, level: Tensor, signals: dict[str, Signal], weights: Tensor, names: list[str]
    ) -> Head:
        rows, bias = states.as_stored(head, level)
        rows = torch.where(self.free[:, None], rows, self.side.own)
        if bias is not None and self.own_bias is not None:
            bias = torch.where(self.free, bias, self.own_bias)
        by_token = (self.groups @ weights).cpu().numpy()
        mixed = sp.diags_array(self._keeps_own().astype(np.float32)) @ self.first_links.matrix()
        for i, signal in enumerate(signals.values()):
            if signal.links is not None:
                mixed += sp.diags_array(by_token[:, i]) @ signal.links.matrix()
        report = {
            group: {name: round(weight, 2) for name, weight in zip(names, row, strict=True)}
            for group, row, used in zip(_GROUPS, weights.tolist(), self.groups.any(0), strict=True)
            if used
        }
        return Head(rows, bias, self.side.links_of(mixed), report)


def _safe_step(states: States, start: tuple[Tensor, Tensor], end: tuple[Tensor, Tensor]) -> float:
    """How far toward a fit the full softmax improves. Sampled rivals can miss a token that the fit has blown up."""
    blocks = states.blocks(len(start[0]), stride=max(1, len(states.labels) // _CHECKED_STATES))

    def loss(step: float) -> float:
        head, level = (a.lerp(b, step) for a, b in zip(start, end, strict=True))
        nats = [
            cross_entropy(states.logits(head, level, some), states.labels[some], reduction="sum") for some in blocks
        ]
        return float(sum(nats))

    before, whole = loss(0), loss(1)
    if whole < before and whole < _WORTH_A_SHORTER_STEP * loss(_STEPS[0]):
        return 1
    return min((0, *_STEPS), key=loss)


def _blend(base: Tensor, signals: dict[str, Signal], weights: Tensor) -> Tensor:
    rows = base.clone()
    for i, signal in enumerate(signals.values()):
        rows.addcmul_(weights[:, i, None], signal())
    return rows


# The head of an extended vocabulary. It starts as the source's, with each first piece's probability split by counts
# among that piece and the new tokens that begin with it. Signals then say which of them suits the context.

_PRIOR_USES = 0.5
_PRIOR_RETAINED_USES = 5
_ACROSS_FAMILIES = ("contexts", "bigram lifts", "bigram states", "input row")


class SplitFitter(HeadFitter):
    prior = {"language": (1.0, 1.0)}  # noqa: RUF012

    def __init__(self, side: RowSignals, free: np.ndarray, across: bool = False) -> None:
        """With `across`, signals may also overrule the source's choice among first pieces."""
        super().__init__(side, free)
        self.across = across
        uses = self._tensor(side.evidence.counts - side.evidence.retained_counts)[side.ids]
        self.families = Families.of(side.pieces.of_rows(side.ids), uses + _PRIOR_USES)

    @cached_property
    def signals(self) -> dict[str, Signal]:
        side = self.side
        signals = {
            "second piece": side.mixture(side.pieces_weighted(second=1)).minus(self.first),
            "other pieces": side.mixture(side.pieces).minus(self.first),
            "contexts": side.contexts(),
        }
        return signals | side.donor() | side.linked()

    def _signals_on(self, states: States, table: Tensor) -> dict[str, Signal]:
        def centred(signal: Signal) -> Signal:
            return Signal(lambda: self.families.centred(signal.make()))

        whole = super()._signals_on(states, table)
        signals = {name: centred(signal) for name, signal in whole.items()} | self._language(states)
        if self.across:
            signals |= {f"{name}, across families": whole[name] for name in _ACROSS_FAMILIES if name in whole}
            signals["first piece"] = self.first
        return signals

    def _language(self, states: States) -> dict[str, Signal]:
        """In retained text, new tokens are rare and their pieces are not. The states tell which text this is."""
        if not states.is_retained.any() or states.is_retained.all():
            return {}
        direction = indicator_direction(states.centred, states.is_retained)
        return {"language": Signal(lambda: self._in_retained[:, None] * direction)}

    @cached_property
    def _in_retained(self) -> Tensor:
        """How each token's log share of its family changes from the corpus to retained text."""
        side, families = self.side, self.families
        uses, is_new = (self._tensor(part[side.ids]) for part in (side.evidence.retained_counts, ~side.graft.copied))
        rarer = (uses @ is_new + 1) / (families.summed(uses) * families.shares @ is_new + 1)
        expected = families.shares * rarer.clamp(max=1) ** is_new
        uses = uses + _PRIOR_RETAINED_USES * expected / families.summed(expected)
        return (uses / families.summed(uses) / families.shares).log()

    def judge(self, states: States) -> Callable[[States], float]:
        def loss(given: States) -> float:
            return given.loss(*given.as_stored(self.side.own, self._origin(given).level))

        return loss

    def _origin(self, states: States) -> Origin:
        own_level = self._own_level(states)
        shares = self.families.shares.log() + states.is_retained.float().mean() * self._in_retained
        return Origin(self.side.own, own_level + self.free * shares, own_level)

    def _first_level(self, states: States, head: Tensor, origin: Origin) -> Tensor:
        return origin.level

    def _settled(self, states: States, head: Tensor, level: Tensor) -> tuple[Tensor, bool]:
        return level, True

    def _keeps_own(self) -> np.ndarray:
        return np.ones(len(self.free), bool)
