"""The head of an extended vocabulary. It starts as the source's, with each first piece's probability split by counts
among that piece and the new tokens that begin with it. Signals then say which of them suits the context."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from torch import Tensor

from tokengraft.pipeline.align.families import Families
from tokengraft.pipeline.init.fitted.head_rows import HeadFitter, Origin
from tokengraft.pipeline.init.fitted.probe import States
from tokengraft.pipeline.init.fitted.signals import RowSignals, Signal
from tokengraft.pipeline.model.states import indicator_direction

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
