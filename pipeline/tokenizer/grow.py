"""Growing a vocabulary by merges, and where to stop."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from tokengraft.pipeline.hub.cost import ModelCost
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.teacher.passages import Surprisal
from tokengraft.pipeline.tokenizer.merges import Merges, Rule, learn_merges
from tokengraft.pipeline.tokenizer.mixture import Mixture, size_in_bytes
from tokengraft.pipeline.tokenizer.pretokenizers import within_words
from tokengraft.pipeline.tokenizer.prices import Baseline, Prices
from tokengraft.pipeline.tokenizer.words import Spelled, count_words, spell, spell_lots
from tokengraft.pipeline.vocab.editing import with_tokens
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

# `vocab_size: auto`: the knee of the held-out compression curve.

FEWEST_EXAMPLES = 20
"""A token seen less often than this gives `init` and `train` too little to go on."""
MOST_NEW_TOKENS = 131_072
_TOLERANCE = 0.01
_STEPS_PER_DOUBLING = 4
_ROUND_TO = 64
_EXAMPLES_WINDOW = 32


def candidate_sizes(least: int, most: int, base: int = 0) -> list[int]:
    """Round sizes in the range, spaced geometrically above `base`, and both ends."""
    steps = base + _ROUND_TO * 2 ** (np.arange(16 * _STEPS_PER_DOUBLING) / _STEPS_PER_DOUBLING)
    sizes = (np.round(steps / _ROUND_TO) * _ROUND_TO).astype(int).tolist()
    return sorted({least, most, *(size for size in sizes if least < size < most)})


def choose_size(
    sizes: Sequence[int], tokens: Sequence[float], examples: Sequence[float | None], text_bytes: int, cost: ModelCost
) -> Json:
    """The curve, with `chosen`: the smallest size that reads held-out text within 1% as cheaply as the cheapest,
    of those whose newest tokens have enough examples."""
    work = np.maximum(tokens, 1) * [cost.decode(size) for size in sizes]
    eligible = np.logical_and.accumulate([count is None or count >= FEWEST_EXAMPLES for count in examples])
    chosen = sizes[int(np.argmax(eligible & (work <= (1 + _TOLERANCE) * work[eligible].min())))]
    points = [
        {
            "vocab_size": size,
            "bytes_per_token": round(text_bytes / max(1, length), 4),
            "relative_cost": round(float(own / work.min()), 4),
            "examples": count if count is None else round(count),
        }
        for size, length, own, count in zip(sizes, tokens, work, examples, strict=True)
    ]
    return {"chosen": chosen, "fewest_examples": FEWEST_EXAMPLES, "points": points}


def merge_curve(base: int, merges: Merges, text_bytes: int, cost: ModelCost) -> Json:
    """For a vocabulary of `base` tokens that grows by these merges."""
    frequent = sum(count >= FEWEST_EXAMPLES for count in merges.examples)
    sizes = candidate_sizes(base, base + len(merges), base)
    if frequent < _ROUND_TO * _STEPS_PER_DOUBLING:  # round sizes are too coarse for so few
        sizes = sorted({*sizes, base + frequent})
    counts = [size - base for size in sizes]
    examples = [float(np.median(merges.examples[max(0, n - _EXAMPLES_WINDOW) : n])) if n else None for n in counts]
    return choose_size(sizes, [merges.held_out_tokens[n] for n in counts], examples, text_bytes, cost)


# Growing a vocabulary by merges. `replace` starts from an alphabet, `extend` from the source's tokens.


def grow(base: Vocabulary, mixture: Mixture, size: int, longest_number: int | None = None) -> Vocabulary:
    """To `size` tokens, or as near as the text has pairs for."""
    if size <= len(base):
        return base
    words, rule = spelled_words(base, mixture), merge_rule(base, longest_number)
    return with_merges(base, learn_merges(words, mixture, base.tokens, size - len(base), rule))


def grow_to_spell(base: Vocabulary, texts: Sequence[str]) -> Vocabulary:
    """Until each word of these texts, which the user listed, is one token."""
    model = base.definition["model"]
    groups = [spell(model, words) for words in (count_words(word_cutter(base), texts), {}, {})]
    return with_merges(base, learn_merges(groups, Mixture([texts]), base.tokens, len(groups[0].ids), merge_rule(base)))


def grow_to_knee(
    base: Vocabulary, mixture: Mixture, cost: ModelCost, longest_number: int | None = None, enough: float = 0
) -> tuple[Vocabulary, Json]:
    """The vocabulary of the automatic size, and the curve that it was read from. See `learn_merges` for `enough`."""
    # A little past the last size that could be chosen, so that the curve shows what is given up.
    words, rule = spelled_words(base, mixture), merge_rule(base, longest_number)
    merges = learn_merges(words, mixture, base.tokens, MOST_NEW_TOKENS, rule, FEWEST_EXAMPLES // 2, enough=enough)
    curve = merge_curve(len(base), merges, size_in_bytes(mixture.held_out), cost)
    return with_merges(base, merges.first(curve["chosen"] - len(base))), curve


def word_cutter(base: Vocabulary) -> Json:
    """The tokenizer.json whose pre-tokens bound the merges."""
    if base.family in ("SentencePiece BPE", "Unigram") and not base.spelling.byte_level:
        return base.definition | {"pre_tokenizer": within_words(base)}
    return base.definition


def spelled_words(base: Vocabulary, mixture: Mixture) -> list[Spelled]:
    cutter, model = word_cutter(base), base.definition["model"]
    learned_from = [spell_lots(cutter, model, lots) for lots in mixture.lots()]
    return [*learned_from, spell(model, count_words(cutter, mixture.held_out))]


def merge_rule(base: Vocabulary, longest_number: int | None = None) -> Rule:
    # A fallback byte's name is not its text, so a merge of it would spell nothing.
    barred = {i for i, name in enumerate(base.names) if base.special[i] or base.spelling.is_fallback(name)}
    taken = {*base.tokens, *(base.spelling.to_bytes(base.names[i]) for i in base.added)}

    def allows(left: int, right: int, token: bytes) -> bool:
        if longest_number and sum(map(str.isdigit, token.decode(errors="ignore"))) > longest_number:
            return False
        return left not in barred and right not in barred and token not in taken

    return allows


def with_merges(base: Vocabulary, merges: Merges) -> Vocabulary:
    return with_tokens(base, [base.spelling.to_name(token) for token in merges.tokens], merges.pairs)


# Growing a vocabulary by price: the trade of tokens saved against loss, and the point on it that is chosen.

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


# Tokens of several words: SuperBPE's two stages, or TokenAdapt's random chunks.

WORD_LEVEL_SHARE = 0.5
"""Of SuperBPE's new tokens, those learned inside words before merges may cross them."""
_CHUNK_LENGTHS = np.arange(4, 24)
# TokenAdapt's weights for the lengths 4-5, 6-7, ... 22-23.
_CHUNK_WEIGHTS = np.repeat([0.044, 0.091, 0.146, 0.171, 0.185, 0.171, 0.146, 0.091, 0.044, 0.011], 2)


def grow_within_words(base: Vocabulary, mixture: Mixture, size: int, pricing: Pricing | None) -> Priced:
    """SuperBPE's first stage, on the way to `size` tokens."""
    word_level = len(base) + round(WORD_LEVEL_SHARE * (size - len(base)))
    # A new vocabulary's words are mostly the source's own, so there only merges across them have a price.
    share = pricing.within(WORD_LEVEL_SHARE) if pricing and len(base) >= len(pricing.source) else None
    return grow_by_price(base, mixture, word_level, share)


def in_random_chunks(mixture: Mixture, seed: int) -> Mixture:
    """With all the text that is learned from cut into chunks."""
    return replace(mixture, cut=lambda texts: _random_chunks(texts, np.random.default_rng(seed)))


def _random_chunks(texts: Sequence[str], rng: np.random.Generator) -> list[str]:
    """The texts, cut into consecutive runs of characters of random lengths."""
    chunks = []
    for text in texts:
        draws = len(text) // _CHUNK_LENGTHS[0] + 1
        ends = np.cumsum(rng.choice(_CHUNK_LENGTHS, draws, p=_CHUNK_WEIGHTS / _CHUNK_WEIGHTS.sum()))
        chunks += [text[start:end] for start, end in pairwise([0, *ends[ends < len(text)].tolist(), len(text)])]
    return chunks
