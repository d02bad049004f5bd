"""A vocabulary plan: which tokens are dropped, which are added to be written, and which to be only read.

`prune`, `extend` and `tokenizer.read_only` each move one of the three. With `tokenizer.reading_share`, all are chosen
together, for the most bytes a second within the limits on loss and size.
"""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self, cast

import numpy as np

from tokengraft.pipeline.config.tokenizer import DEARER_ANSWERS, DEFAULT_MAX_LOSS
from tokengraft.pipeline.hub.model_config import ModelCost, is_served_tied
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.tokenizer.grow import FEWEST_EXAMPLES, Grower, Prices
from tokengraft.pipeline.tokenizer.loss_limit import AIMED_SHARE
from tokengraft.pipeline.tokenizer.merges import Merges
from tokengraft.pipeline.tokenizer.prune import removal_order, removals_and_cuts
from tokengraft.pipeline.tokenizer.request import Built, PlanPoint, Request, Trade
from tokengraft.pipeline.tokenizer.statistics import count_tokens
from tokengraft.pipeline.vocab.editing import without_tokens
from tokengraft.pipeline.vocab.read_only import with_read_only
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

MOST_PARAMETERS = 1.05
"""Of the source's."""
_RETAINED_LIMIT = 0.6
"""Of `max_loss`. Its loss buys speed only through the LM head, and is not validated."""
# Rises in bits per byte: for the share of a text's tokens that is cut up, and for that saved by read-only tokens.
# A model expects the words of its best language whole, which is mostly the retained one.
_LOSS_PER_CUT, _RETAINED_LOSS_PER_CUT, _LOSS_PER_READ = 0.8, 3.1, 0.03
# Words are copied worse from inside any merged token, which bits per byte hardly show. As a share of those, this is
# what answers cost more for the share of the prompt that is saved.
_ANSWERING_PER_SAVED = 0.55
# One matrix must serve a new token both as its embedding and in the LM head, and its pieces' rows cannot give way.
# That costs this much for the share of tokens saved, however cheap the merges.
_TIED_LOSS_PER_SAVED = 0.39
# The costs were fitted one kind at a time. With all three, Granite lost so much more than their sum.
_TOGETHER = 1.8
# The source's states teach a read-only token, so it needs fewer examples than one that must be predicted.
_FEWEST_READ = 5
_MOST_NEW_TOKENS = 24_576
_STEPS = 48
_OPERATOR, _COMMON_RANKS = re.compile(r"\s*[!-/:-@\[-`{-~][\s!-/:-@\[-`{-~]*"), 32_768
_CHARTED_LIMITS = np.geomspace(0.005, 0.16, 21)


@dataclass(frozen=True)
class ServedModel:
    cost: ModelCost
    parameters: int
    rows: int
    is_tied: bool
    may_untie: bool

    @classmethod
    def of(cls, folder: Path, may_untie: bool) -> Self:
        from tokengraft.pipeline.checkpoint.architecture import skeleton
        from tokengraft.pipeline.model.blocks import blocks_of

        model = skeleton(folder)
        table, blocks = model.get_input_embeddings().weight, blocks_of(model)
        cost = ModelCost(sum(part.numel() for block in blocks for part in block.parameters()), table.shape[1])
        is_tied = model.get_output_embeddings().weight is table
        may_untie = may_untie and not is_served_tied(model.config.to_dict())
        return cls(cost, model.num_parameters(), len(table), is_tied, may_untie)

    def most_tokens(self, is_tied: np.ndarray) -> np.ndarray:
        """That a result may have."""
        rows = self.rows * (2 - self.is_tied) + (MOST_PARAMETERS - 1) * self.parameters / self.cost.width
        return (rows / (2 - is_tied)).astype(int)


class Plans(NamedTuple):
    """Candidates, as arrays of one length."""

    priced: np.ndarray
    """Each one's written tokens, by their place in `Prices`."""
    read_only: np.ndarray
    tied: np.ndarray
    dropped: np.ndarray
    vocab_size: np.ndarray
    saved: np.ndarray
    prefill: np.ndarray
    decode: np.ndarray
    speed: np.ndarray
    loss: np.ndarray
    retained_loss: np.ndarray

    def fastest(self, max_loss: float) -> int:
        """Within the limits, or else the nearest to them. Of those that are equally fast, the one that loses least."""
        answering = _ANSWERING_PER_SAVED * self.saved - max(DEARER_ANSWERS, max_loss)
        over = self.loss - AIMED_SHARE * max_loss, self.retained_loss - _RETAINED_LIMIT * max_loss, answering
        excess = np.max(over, 0).clip(min=0)
        return int(np.lexsort((self.loss + self.retained_loss, -self.speed.round(3), excess))[0])


@dataclass(frozen=True)
class Planner:
    model: ServedModel
    reading_share: float
    size: int
    """Before any token is dropped or merged."""
    prices: Prices
    cut: np.ndarray
    """After each number of dropped tokens, the share of the worst language's tokens that is cut up."""
    retained_cut: np.ndarray
    loss_scale: float = 1.0

    def plans(self, priced: np.ndarray, read_only: np.ndarray, saved: np.ndarray) -> Plans:
        """For these written tokens, and these read-only ones with what both save, each number of dropped tokens,
        tied and untied. Read-only tokens need an LM head of their own."""
        model, most = self.model, len(self.cut) - 1
        steps, ties = np.linspace(0, most, _STEPS).astype(int)[:, None], np.array([False, True])
        grid = np.broadcast_arrays(*(part[..., None, None] for part in (priced, read_only, saved)), steps, ties)
        priced, read_only, saved, dropped, is_tied = (part.ravel() for part in grid)
        grown = self.size + self.prices.counts[priced] + read_only
        dropped = np.maximum(dropped, grown - model.most_tokens(is_tied))
        is_possible = np.where(is_tied, model.is_tied & (read_only == 0), model.may_untie or not model.is_tied)
        is_possible &= dropped <= most
        dropped, written = dropped.clip(max=most), self.prices.saved[priced]
        cut, size = self.cut[dropped], grown - dropped
        loss = _TOGETHER * (self.prices.losses[priced] + _LOSS_PER_READ * (saved - written) + _LOSS_PER_CUT * cut)
        loss += _TIED_LOSS_PER_SAVED * is_tied * written
        # A token that is cut up becomes two.
        prefill = 1 / (1 - saved + cut)
        decode = model.cost.decode(model.rows) / (model.cost.backbone + model.cost.width * size) / (1 - written + cut)
        speed = 1 / (self.reading_share / prefill + (1 - self.reading_share) / decode)
        losses = self.loss_scale * loss, _RETAINED_LOSS_PER_CUT * self.retained_cut[dropped]
        found = priced, read_only, is_tied, dropped, size, saved, prefill, decode, speed, *losses
        return Plans(*(part[is_possible] for part in found))

    def point(self, plans: Plans, i: int) -> PlanPoint:
        point = {name: round(part[i].item(), 4) for name, part in plans._asdict().items()}
        written = int(self.prices.counts[point.pop("priced")])
        return cast(PlanPoint, point | {"written": written, "tied": bool(point["tied"])})


def plan_vocabulary(base: Vocabulary, request: Request) -> Built:
    """`base` is the source with any bytes and characters that it lacks."""
    settings, source, surprisal = request.settings, request.source, request.surprisal
    assert request.folder and surprisal and settings.reading_share is not None
    limit = DEFAULT_MAX_LOSS if settings.max_loss is None else settings.max_loss
    # The source already has the tokens that retained text needs.
    mixture = replace(request, retain_share=0.0).mixture
    grower, before = Grower(base, mixture), max(1, count_tokens(source, mixture.held_out))
    by_frequency = grower.learner().learn(_MOST_NEW_TOKENS, _FEWEST_READ)
    if not (by_frequency.pairs and surprisal.held_out):
        raise InputError("The corpus has too few examples for any new token; give more text, or run prune.")
    room = max(1, sum(count >= FEWEST_EXAMPLES for count in by_frequency.examples))
    prices = grower.prices(room, source, surprisal)

    lossless = replace(request, settings=settings.model_copy(update={"keep_characters": True}))
    spared = _beyond_prose(base) | (np.arange(len(base)) >= len(source))
    removals, most, cuts = removals_and_cuts(base, lossless, spared)
    retained_cut = cuts.pop("retained", np.zeros(len(removals) + 1))
    model = ServedModel.of(request.folder, request.may_untie)
    cut = np.max(list(cuts.values()), 0)[: most + 1]
    planner = Planner(model, settings.reading_share, len(base), prices, cut, retained_cut, request.loss_scale)

    rough = planner.plans(*_rough_savings(prices, by_frequency, before))
    if not len(rough.priced):
        raise InputError("No token of this vocabulary can be dropped to make room for a new one; run extend.")
    chosen = rough.priced[[rough.fastest(limit)]]
    written = grower.with_merges(*prices.merges(int(chosen[0])))

    grower = Grower(written, mixture)
    merges = grower.learner().learn(_MOST_NEW_TOKENS, _FEWEST_READ)
    counts = np.unique(np.linspace(0, len(merges), 8 * _STEPS).astype(int))
    plans = planner.plans(chosen, counts, 1 - np.array(merges.held_out_tokens)[counts] / before)
    plan = planner.point(plans, plans.fastest(limit))
    grown = grower.with_merges(merges, plan["read_only"])
    # The pieces of new tokens stay.
    free = removal_order(grown, np.zeros(len(grown)), ~np.isin(np.arange(len(grown)), removals))[0]
    dropped = np.array(removals, int)[np.isin(removals, free)][: plan["dropped"]].tolist()

    charted = dict.fromkeys(map(rough.fastest, _CHARTED_LIMITS))
    trade = Trade(points=[planner.point(rough, i) for i in charted], chosen=plan, max_loss=limit)
    details = {"added": len(grown) - len(source), "pruned": len(dropped), "read_only": plan["read_only"]}
    return Built(with_read_only(without_tokens(grown, dropped), plan["read_only"]), trade=trade, details=details)


def _rough_savings(prices: Prices, by_frequency: Merges, before: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Some places in `prices`, some numbers of read-only tokens, and what each pair saves.

    Learning those for every place would take minutes. They are taken to be the commonest merges that it lacks.
    """
    savings = 1 - np.array(by_frequency.held_out_tokens) / before
    counts = np.unique(np.append(0, np.geomspace(1, len(by_frequency), 2 * _STEPS).astype(int)))
    steps = np.geomspace(1, prices.counts.max(), _STEPS).round()
    priced, tokens, rows = np.flatnonzero(np.isin(prices.counts, steps)), np.array(by_frequency.tokens, object), []
    for place in priced:
        merges, count = prices.merges(int(place))
        is_written = np.frompyfunc(set(merges.tokens[:count]).__contains__, 1, 1)(tokens).astype(bool)
        gains = np.append(0, np.diff(savings)[~is_written].cumsum()).take(counts, mode="clip")
        # Two ways of merging a word save it only once.
        most = savings.take(count + counts, mode="clip").clip(min=prices.saved[place])
        rows.append(np.minimum(prices.saved[place] + gains, most))
    return priced[:, None], counts, np.stack(rows)


def _beyond_prose(base: Vocabulary) -> np.ndarray:
    """Numbers, indentation, emoji and the commoner operators. A corpus is no guide to them, so they stay."""
    texts = [text or "no text" for text in base.texts]
    is_operator = np.array([bool(_OPERATOR.fullmatch(text)) for text in texts])
    has_letters = np.array([any(map(str.isalpha, text)) for text in texts])
    return np.where(is_operator, np.arange(len(base)) < _COMMON_RANKS, ~has_letters)
