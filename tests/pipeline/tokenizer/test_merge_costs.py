"""Merges chosen by what they cost a source whose surprisal is known exactly."""

import math
import random

import families
import numpy as np
import pytest

from tokengraft.pipeline.config.tokenizer import TokenizerSettings
from tokengraft.pipeline.corpus.folder import CorpusSample
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.teacher.passages import Passage, Surprisal
from tokengraft.pipeline.tokenizer.extend import extend_tokenizer
from tokengraft.pipeline.tokenizer.grow import Grower
from tokengraft.pipeline.tokenizer.loss_limit import AIMED_SHARE
from tokengraft.pipeline.tokenizer.merge_costs import CostBaseline, MergeCosts
from tokengraft.pipeline.tokenizer.merges import MergeLearner
from tokengraft.pipeline.tokenizer.request import Mixture, Request
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

LETTERS = " a c d f g h i x y"
BITS = {b" x": 1, b" y": 1, b"p": 1, b"q": 1, b" f": 2, b" g": 2, b" h": 2, b" i": 2}


def sentences(count, seed):
    """After "a", the next letter is a coin's toss. After "c", the word before settles it."""
    draw = random.Random(seed)

    def sentence():
        letter = draw.choice("xy")
        return f" {letter} c{letter} a{draw.choice('pq')} dem {draw.choice('fghi')}."

    return ["".join(sentence() for _ in range(12)) for _ in range(count)]


@pytest.fixture(scope="module")
def source():
    """A token for each letter, alone and after a space."""
    return Vocabulary(families.byte_level([LETTERS] * 4, 265)[0].to_str(), {})


def scored(source, texts, bits_of):
    return [Passage(text, ids, bits_of(ids)) for text, ids in zip(texts, source.encode(texts), strict=True)]


def extended(source, train=None, **settings):
    texts = CorpusSample(train or sentences(40, 0), train or sentences(20, 1))
    halves = (
        scored(source, part[:20], lambda ids: np.array([BITS.get(source.tokens[i], 0.0) for i in ids]))
        for part in (texts.train, texts.validation)
    )
    settings = TokenizerSettings(mode="extend", **settings)
    return extend_tokenizer(Request(source, texts, settings, surprisal=Surprisal(*halves)))


def test_a_budget_buys_obvious_merges_and_not_those_that_hide_a_choice(source):
    built = extended(source, vocab_size=280, max_loss=0.05 / AIMED_SHARE)
    new = set(built.target.tokens[len(source) :])
    assert {b" dem", b" ap"} <= new and not new & {b" cx", b" cy"}
    assert 0 < built.trade["chosen"]["loss"] <= 0.05
    assert {b" cx", b" cy"} <= set(extended(source, vocab_size=280, max_loss=0.9).target.tokens)


def test_a_size_with_no_budget_is_filled_and_its_loss_is_stated(source):
    built = extended(source, vocab_size=len(source) + 6)
    assert built.trade["chosen"]["vocab_size"] == len(built.target) == len(source) + 6
    losses = [point["loss"] for point in built.trade["points"]]
    assert losses == sorted(losses) and losses[0] < 0.01 < losses[-1]


def test_a_budget_that_buys_nothing_says_so(source):
    with pytest.raises(InputError, match=r"No new token .*max_loss"):
        extended(source, [LETTERS[: 2 * n] for n in range(1, 10)], vocab_size=280, max_loss=0.02)


@pytest.mark.parametrize("settings", [{"mode": "replace"}, {"mode": "extend", "words": ["de"]}])
def test_a_budget_with_nothing_to_choose_is_refused(settings):
    with pytest.raises(ValueError, match="max_loss"):
        TokenizerSettings(max_loss=0.1, **settings)


def test_the_running_loss_is_that_of_a_full_recount(source):
    """With no letter twice in a row, since the running one merges only the first pair of a run."""
    draw = np.random.default_rng(0)
    words = ["".join(draw.permutation(list("acdem"))[:length]) for length in draw.integers(2, 6, 1800)]
    texts = [" ".join(words[i::30]) for i in range(30)]
    train, held_out = texts[:20], scored(source, texts[20:], lambda ids: draw.uniform(0, 4, len(ids)))
    grower = Grower(source, Mixture([train]))
    baseline = CostBaseline(Surprisal([], held_out), source, source, source.marker_reader(), grower.words[:1])
    learner = MergeLearner(grower.words, grower.mixture, source.tokens, lambda *_: True, MergeCosts(baseline, math.inf))
    merges = learner.learn(40)

    def bits(count):
        target = grower.with_merges(merges, count)
        counts = np.bincount(np.concatenate(target.encode(train)), minlength=len(target))
        firsts = np.array([source.split(token)[0] for token in target.tokens])
        total = 0
        for passage, ids in zip(held_out, target.encode(texts[20:]), strict=True):
            old, new = source.lengths[passage.ids], target.lengths[ids]
            total += passage.bits[np.isin(old.cumsum() - old, new.cumsum() - new)].sum()
            total += np.log2((np.bincount(firsts, counts)[firsts[ids]] + 0.3) / (counts[ids] + 0.3)).sum()
        return total

    expected = [(bits(count) - bits(0)) / baseline.held_out_bits for count in (1, 10, 40)]
    assert [merges.losses[count] for count in (1, 10, 40)] == pytest.approx(expected, abs=1e-8)
