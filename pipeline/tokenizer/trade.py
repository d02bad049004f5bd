"""Growing a vocabulary by price: the trade of tokens saved against loss, and the point on it that is chosen."""

import math
from dataclasses import dataclass, replace

import numpy as np

from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.teacher.passages import Surprisal
from tokengraft.pipeline.tokenizer.grow import grow, merge_rule, spelled_words, with_merges, word_cutter
from tokengraft.pipeline.tokenizer.merges import Merges, learn_merges
from tokengraft.pipeline.tokenizer.mixture import Mixture
from tokengraft.pipeline.tokenizer.prices import Baseline, Prices
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

TRADE_FILE = "trade.json"
# Each gives one series of merges: the price at which a merge is worth nothing, in the source's bits per token.
_LIMITS = (0.3, 0.45, 0.7, 1.2, 3.0, math.inf)
# The loss that the default training leaves; docs/tokenizers.md has the measurements. The head's is a share of the
# merges' prices. The input rows' is the same for every token saved, however cheap its merge: a share of the mean
# price of merges by frequency, which tells how much more than counts the source knew.
_HEAD_LOSS_PER_PRICE = 0.65
_INPUT_LOSS_PER_PRICE = 0.7
# A size is asked for to save tokens. So with no budget, a hundredth of the head's loss is given for this much saving.
_SAVING_PER_LOSS = 0.5
_FEWEST_USES = 4
_CURVE_POINTS = 24


@dataclass(frozen=True)
class Pricing:
    source: Vocabulary
    surprisal: Surprisal
    max_loss: float | None = None
    """The user's, or else that of an automatic size."""

    def within(self, share: float) -> "Pricing":
        """With a share of the budget."""
        return self if self.max_loss is None else replace(self, max_loss=share * self.max_loss)


@dataclass(frozen=True)
class Priced:
    target: Vocabulary
    loss: float = 0.0
    """The rise in bits per byte that is expected."""
    trade: Json | None = None
    """`points` is the least loss found for each saving, and `chosen` this vocabulary's."""


def grow_by_price(base: Vocabulary, mixture: Mixture, size: int, pricing: Pricing | None, spent: float = 0) -> Priced:
    """To `size` tokens, or within a budget to at most that. `base` has `spent` some loss already.

    With no `pricing`, merges go by frequency.
    """
    if pricing is None or size <= len(base) or not pricing.surprisal.held_out:
        return Priced(grow(base, mixture, size), spent)
    series = _learn_series(base, mixture, size - len(base), pricing)
    # Every opening of every series is a vocabulary that could be chosen.
    which = np.repeat(np.arange(len(series)), [len(merges) + 1 for merges in series])
    counts = np.concatenate([np.arange(len(merges) + 1) for merges in series])
    prices = np.concatenate([merges.losses for merges in series])
    before = sum(map(len, pricing.source.encode(mixture.held_out)))
    saved = 1 - np.concatenate([merges.held_out_tokens for merges in series]) / max(1, before)
    head_losses, gained = _HEAD_LOSS_PER_PRICE * prices, saved - saved[0]
    mean_price = max(0, prices[-1]) / gained[-1] if gained[-1] > 0 else 0  # the last series goes by frequency
    losses = spent + head_losses + _INPUT_LOSS_PER_PRICE * mean_price * gained
    if pricing.max_loss is None:
        value = np.where(counts == counts.max(), saved - _SAVING_PER_LOSS * head_losses, -np.inf)
    else:
        value = np.where((losses <= pricing.max_loss) | (counts == 0), saved, -np.inf)
    best = int(value.argmax())

    def point(i: int) -> Json:
        figures = {"saved": round(float(saved[i]), 4), "loss": round(float(losses[i]), 4)}
        return {"vocab_size": len(base) + int(counts[i])} | figures

    levels = np.linspace(saved.min(), saved.max(), _CURVE_POINTS)
    cheapest = dict.fromkeys(int(np.where(saved >= level, losses, np.inf).argmin()) for level in levels)
    trade = {"points": [point(i) for i in cheapest], "chosen": point(best), "max_loss": pricing.max_loss}
    return Priced(with_merges(base, series[which[best]].first(counts[best])), float(losses[best]), trade)


def _learn_series(base: Vocabulary, mixture: Mixture, room: int, pricing: Pricing) -> list[Merges]:
    words, rule = spelled_words(base, mixture), merge_rule(base)
    baseline = Baseline.of(pricing.surprisal, pricing.source, base, word_cutter(base), words[: len(mixture.voters)])

    def learn(limit: float) -> Merges:
        # Only frequency alone must fill the room. The others would fill it with pairs that are cheap by accident.
        fewest = 1 if limit == math.inf and pricing.max_loss is None else _FEWEST_USES
        prices = Prices(baseline, limit * baseline.bits_per_token, room)
        return learn_merges(words, mixture, base.tokens, room, rule, fewest, prices)

    return list(map(learn, _LIMITS))
