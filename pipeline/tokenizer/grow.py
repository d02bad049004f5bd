"""Growing a vocabulary by merges, and where to stop. `replace` starts from an alphabet, `extend` from the source."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from tokengraft.pipeline.hub.model_config import LANGUAGE_MODELS, ModelCost
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.teacher.passages import Surprisal
from tokengraft.pipeline.tokenizer.loss_limit import AIMED_SHARE
from tokengraft.pipeline.tokenizer.merge_costs import CostBaseline, MergeCosts
from tokengraft.pipeline.tokenizer.merges import MergeLearner, Merges, Spelled, count_words, spell, spell_lots
from tokengraft.pipeline.tokenizer.pretokenizers import across_words, parsed, within_words
from tokengraft.pipeline.tokenizer.request import Built, Mixture, Request, SizeCurve, SizePoint, Trade, TradePoint
from tokengraft.pipeline.tokenizer.statistics import count_tokens, size_in_bytes
from tokengraft.pipeline.vocab.editing import with_pretokenizer, with_tokens
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

TRADE_FILE = "trade.json"
FEWEST_EXAMPLES = 20
"""A token seen less often than this gives `init` and `train` too little to go on."""
ROUND_TO = 64
_MOST_NEW_TOKENS = 131_072
_STEPS_PER_DOUBLING = 4
_EXAMPLES_WINDOW = 32
_TOLERANCE = 0.01

# An extension of automatic size stays where `check` passes. Beside its loss, its saving is bounded, because words
# inside merged tokens are copied worse even where bits per byte do not show it.
# Its room is what the commonest merges need to save more than that, so that cheaper ones can take their place.
_ENOUGH_SAVING, _SAVING_OF_ROOM, _SAVING_OF_ROOM_FOR_A_TASK = 0.165, 0.19, 0.15
_TIE_BREAK = 1e-6

# Each gives one series of merges: the cost at which a merge is worth nothing, in the source's bits per token.
_MOST_COSTS = (0.3, 0.45, 0.7, 1.2, 3.0, math.inf)
# The loss that the default training leaves. The LM head's is a share of the merges' costs. The input embeddings' is the
# same for every token saved, however cheap its merge: a share of the mean cost of merges by frequency, which tells how
# much more than counts the source knew.
_HEAD_LOSS_PER_COST, _INPUT_LOSS_PER_COST = 0.23, 0.25
# A size is asked for to save tokens. So with no budget, a hundredth of the LM head's loss is given for this saving.
_SAVING_PER_LOSS = 0.5
_FEWEST_USES = 4
_TRADE_POINTS = 24

_WORD_LEVEL_SHARE = 0.5
"""Of SuperBPE's new tokens and of its budget, what is spent inside words before merges may cross them."""
_CHUNK_LENGTHS = np.arange(4, 24)
# TokenAdapt's weights for the lengths 4-5, 6-7, ... 22-23.
_CHUNK_WEIGHTS = np.repeat([0.044, 0.091, 0.146, 0.171, 0.185, 0.171, 0.146, 0.091, 0.044, 0.011], 2)


def grow_as_requested(base: Vocabulary, request: Request, longest_number: int | None = None) -> Built:
    """To the size asked for, or to the automatic size of a word-level BPE."""
    settings, source, surprisal = request.settings, request.source, request.surprisal
    grower, size, curve = Grower(base, request.mixture, longest_number), settings.size, None
    if size is None:
        merges, curve = grower.measure_sizes(request)
        size = curve["chosen"]
        if not (settings.supertokens or surprisal):
            return Built(grower.with_merges(merges, size - len(base)), curve)
    budget, scale, spent = settings.loss_limit, request.loss_scale, 0.0
    if settings.supertokens:
        mixture, loose = request.mixture, across_words(source, base.definition["pre_tokenizer"])
        if settings.supertokens == "chunks":
            mixture = replace(mixture, cut=lambda texts: _random_chunks(texts, request.seed))
        else:
            word_level = len(base) + round(_WORD_LEVEL_SHARE * (size - len(base)))
            # A new vocabulary's words are mostly the source's own, so there only merges across them have a cost.
            scored = surprisal if len(base) >= len(source) else None
            base, _, spent = grower.grow_by_cost(
                word_level, source, scored, budget and _WORD_LEVEL_SHARE * budget, scale
            )
        grower = Grower(with_pretokenizer(base, loose), mixture)
    enough = _ENOUGH_SAVING if request.is_sized_to_pass else 1
    target, trade, _ = grower.grow_by_cost(
        size, source, surprisal, budget, scale, spent, settings.is_filled_by_frequency, enough
    )
    return Built(target, curve, trade)


def grow_to_spell(base: Vocabulary, texts: Sequence[str]) -> Vocabulary:
    """Until each word of these texts is one token. The user listed them, so they are no secret."""
    grower = Grower(base, Mixture([texts]))
    grower.words = [spell(base.tokenizer.model, words) for words in (count_words(word_cutter(base), texts), {}, {})]
    return grower.grow(len(base) + len(grower.words[0].ids))


@dataclass(frozen=True)
class Prices:
    """Every opening of every series of merges is a vocabulary that could be chosen, with an entry in each array."""

    series: list[Merges]
    which: np.ndarray
    counts: np.ndarray
    saved: np.ndarray
    head_losses: np.ndarray
    losses: np.ndarray

    def cheapest(self, count: int) -> list[int]:
        """The places of those that lose least, for evenly spaced savings."""
        savings = np.linspace(self.saved.min(), self.saved.max(), count)
        return list(dict.fromkeys(int(np.where(self.saved >= one, self.losses, np.inf).argmin()) for one in savings))

    def merges(self, place: int) -> tuple[Merges, int]:
        return self.series[self.which[place]], int(self.counts[place])


class Grower:
    """Learns merges on top of `base`. It counts the text once, however many series of merges it learns."""

    def __init__(self, base: Vocabulary, mixture: Mixture, longest_number: int | None = None) -> None:
        self.base, self.mixture, self.longest_number = base, mixture, longest_number
        # A fallback byte's name is not its text, so a merge of it would spell nothing.
        self.barred = {i for i, name in enumerate(base.names) if base.special[i] or base.spelling.is_fallback(name)}
        self.taken = {*base.tokens, *(base.spelling.to_bytes(base.names[i]) for i in base.added)}
        if len(kept := base.stream(mixture.unmerged)):
            lefts, rights = np.divmod(np.unique(kept[:-1] * len(base) + kept[1:]), len(base))
            self.taken |= {base.tokens[left] + base.tokens[right] for left, right in zip(lefts, rights, strict=True)}

    @cached_property
    def words(self) -> list[Spelled]:
        """Of each of the mixture's groups."""
        cutter, model = word_cutter(self.base), self.base.tokenizer.model
        learned_from = [spell_lots(cutter, model, lots) for lots in self.mixture.lots()]
        return [*learned_from, spell(model, count_words(cutter, self.mixture.held_out))]

    def grow(self, size: int) -> Vocabulary:
        """By frequency, to `size` tokens or as near as the text has pairs for."""
        room = size - len(self.base)
        return self.with_merges(self.learner().learn(room), room) if room > 0 else self.base

    def with_merges(self, merges: Merges, count: int) -> Vocabulary:
        names = [self.base.spelling.to_name(token) for token in merges.tokens[:count]]
        return with_tokens(self.base, names, merges.pairs[:count])

    def measure_sizes(self, request: Request) -> tuple[Merges, SizeCurve]:
        """The knee of the held-out compression curve, for merges by frequency."""
        saved = _SAVING_OF_ROOM if request.kind in LANGUAGE_MODELS else _SAVING_OF_ROOM_FOR_A_TASK
        enough = (1 - saved) * count_tokens(request.source, self.mixture.held_out) if request.is_sized_to_pass else 0
        # A little past the last size that could be chosen, so that the curve shows what is given up.
        merges, base = self.learner().learn(_MOST_NEW_TOKENS, FEWEST_EXAMPLES // 2, enough), len(self.base)
        frequent = sum(count >= FEWEST_EXAMPLES for count in merges.examples)
        sizes = candidate_sizes(base, base + len(merges), base)
        if frequent < ROUND_TO * _STEPS_PER_DOUBLING:  # round sizes are too coarse for so few
            sizes = sorted({*sizes, base + frequent})
        counts = [size - base for size in sizes]
        examples = [float(np.median(merges.examples[:n][-_EXAMPLES_WINDOW:])) if n else None for n in counts]
        tokens, cost = [merges.held_out_tokens[n] for n in counts], ModelCost.of(request.model_config)
        return merges, choose_size(sizes, tokens, examples, size_in_bytes(self.mixture.held_out), cost)

    def grow_by_cost(
        self,
        size: int,
        source: Vocabulary,
        surprisal: Surprisal | None,
        max_loss: float | None,
        scale: float = 1,
        spent: float = 0,
        by_frequency: bool = False,
        enough: float = 1,
    ) -> tuple[Vocabulary, Trade | None, float]:
        """To `size` tokens, or within `max_loss` to at most that. With no `surprisal`, merges go by frequency.

        Estimates are multiplied by `scale`, and `base` has `spent` some loss already. No loss is given for more saving
        than is `enough`. Returns the vocabulary, its trade and the loss that it has spent.
        """
        if surprisal is None or not surprisal.held_out or size <= len(self.base):
            return self.grow(size), None, spent
        limits = _MOST_COSTS[-1:] if by_frequency else _MOST_COSTS
        prices = self.prices(size - len(self.base), source, surprisal, limits, must_fill=max_loss is None)
        counts, saved, losses = prices.counts, prices.saved, spent + scale * prices.losses
        if max_loss is None:
            value = np.where(counts == counts.max(), saved - _SAVING_PER_LOSS * prices.head_losses, -np.inf)
        else:
            is_within = (losses <= AIMED_SHARE * max_loss) | (counts == 0)
            value = np.where(is_within, np.minimum(saved, enough) - _TIE_BREAK * losses, -np.inf)
        best = int(value.argmax())

        def point(i: int) -> TradePoint:
            size = len(self.base) + int(counts[i])
            return TradePoint(vocab_size=size, saved=round(float(saved[i]), 4), loss=round(float(losses[i]), 4))

        trade = Trade(points=list(map(point, prices.cheapest(_TRADE_POINTS))), chosen=point(best), max_loss=max_loss)
        return self.with_merges(*prices.merges(best)), trade, float(losses[best])

    def prices(
        self,
        room: int,
        source: Vocabulary,
        surprisal: Surprisal,
        limits: Sequence[float] = _MOST_COSTS,
        must_fill: bool = False,
    ) -> Prices:
        """Of up to `room` merges."""
        series = self._learn_series(room, source, surprisal, limits, must_fill)
        which = np.repeat(np.arange(len(series)), [len(merges) + 1 for merges in series])
        counts = np.concatenate([np.arange(len(merges) + 1) for merges in series])
        costs = np.concatenate([merges.losses for merges in series])
        before = sum(map(len, source.encode(self.mixture.held_out)))
        saved = 1 - np.concatenate([merges.held_out_tokens for merges in series]) / max(1, before)
        head_losses, gained = _HEAD_LOSS_PER_COST * costs, saved - saved[0]
        mean_cost = max(0, costs[-1]) / gained[-1] if gained[-1] > 0 else 0  # the last series goes by frequency
        losses = head_losses + _INPUT_LOSS_PER_COST * mean_cost * gained
        return Prices(series, which, counts, saved, head_losses, losses)

    def _learn_series(
        self, room: int, source: Vocabulary, surprisal: Surprisal, limits: Sequence[float], must_fill: bool
    ) -> list[Merges]:
        cutter = self.base.marker_reader()
        cutter.pre_tokenizer = parsed(word_cutter(self.base)["pre_tokenizer"])
        baseline = CostBaseline(surprisal, source, self.base, cutter, self.words[: len(self.mixture.voters)])

        def learn(most: float) -> Merges:
            # Only frequency alone fills the room. The others would fill it with pairs that are cheap by accident.
            fewest = 1 if must_fill and most == math.inf else _FEWEST_USES
            return self.learner(MergeCosts(baseline, most)).learn(room, fewest)

        return list(map(learn, limits))

    def learner(self, costs: MergeCosts | None = None) -> MergeLearner:
        return MergeLearner(self.words, self.mixture, self.base.tokens, self._allows, costs)

    def _allows(self, left: int, right: int, token: bytes) -> bool:
        if self.longest_number and sum(map(str.isdigit, token.decode(errors="ignore"))) > self.longest_number:
            return False
        return left not in self.barred and right not in self.barred and token not in self.taken


def word_cutter(base: Vocabulary) -> Json:
    """The tokenizer.json whose pre-tokens bound the merges."""
    if base.family in ("SentencePiece BPE", "Unigram") and not base.spelling.byte_level:
        return base.definition | {"pre_tokenizer": within_words(base)}
    return base.definition


def candidate_sizes(least: int, most: int, base: int = 0) -> list[int]:
    """Round sizes in the range, spaced geometrically above `base`, and both ends."""
    steps = base + ROUND_TO * 2 ** (np.arange(16 * _STEPS_PER_DOUBLING) / _STEPS_PER_DOUBLING)
    sizes = (np.round(steps / ROUND_TO) * ROUND_TO).astype(int).tolist()
    return sorted({least, most, *(size for size in sizes if least < size < most)})


def choose_size(
    sizes: Sequence[int], tokens: Sequence[float], examples: Sequence[float | None], text_bytes: int, cost: ModelCost
) -> SizeCurve:
    """The smallest size that decodes held-out text within 1% as cheaply as the cheapest, of those whose newest tokens
    have enough examples."""
    work = np.maximum(tokens, 1) * [cost.decode(size) for size in sizes]
    eligible = np.logical_and.accumulate([count is None or count >= FEWEST_EXAMPLES for count in examples])
    chosen = sizes[int(np.argmax(eligible & (work <= (1 + _TOLERANCE) * work[eligible].min())))]
    points = [
        SizePoint(
            vocab_size=size,
            bytes_per_token=round(text_bytes / max(1, length), 4),
            relative_cost=round(float(own / work.min()), 4),
            examples=count if count is None else round(count),
        )
        for size, length, own, count in zip(sizes, tokens, work, examples, strict=True)
    ]
    return SizeCurve(chosen=chosen, fewest_examples=FEWEST_EXAMPLES, points=points)


def _random_chunks(texts: Sequence[str], seed: int) -> list[str]:
    """TokenAdapt's: the texts, cut into consecutive runs of characters of random lengths."""
    rng, chunks = np.random.default_rng(seed), []
    for text in texts:
        draws = len(text) // _CHUNK_LENGTHS[0] + 1
        ends = np.cumsum(rng.choice(_CHUNK_LENGTHS, draws, p=_CHUNK_WEIGHTS / _CHUNK_WEIGHTS.sum()))
        chunks += [text[start:end] for start, end in pairwise([0, *ends[ends < len(text)].tolist(), len(text)])]
    return chunks
