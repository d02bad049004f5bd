"""Words, their alignment across parallel text, and TransTokenizer's token mapping."""

import math
import random
from collections import Counter, defaultdict

import numpy as np
import pytest
import tiny

from tokengraft.pipeline.align import translations
from tokengraft.pipeline.align.signal import compute_signal
from tokengraft.pipeline.align.translations import split_words, token_counts
from tokengraft.pipeline.vocab.alignment import Alignment
from tokengraft.pipeline.vocab.files import as_vocabulary


def chances(pairing, token):
    sources, values = compute_signal("translations", pairing).links["translations"].row(pairing.target.index[token])
    return {pairing.source.label(i): value for i, value in zip(sources, values, strict=True)}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("the cat, the cat", ["the", " cat", ",", " the", " cat"]),
        ("(кіт) नमस्ते", ["(", "кіт", ")", " नमस्ते"]),
        ("猫が好き", ["猫", "が", "好", "き"]),
    ],
)
def test_tokens_regroup_into_words(source_tokenizer, text, expected):
    vocabulary = as_vocabulary(source_tokenizer)
    words = split_words(vocabulary, ["a dog", text])
    assert [vocabulary.decode(words.spellings.row(word)[0]) for word in words.sentences.row(1)[0]] == expected
    assert words.spellings.shape[0] == len({"a", " dog", *expected})


def test_aligner_agrees_with_plain_expectation_maximisation(monkeypatch):
    monkeypatch.setattr(translations, "_CELLS_PER_CHUNK", 50)
    draw = random.Random(0)
    pairs = [[draw.choices(range(6), k=draw.randint(1, 5)) for _ in range(2)] for _ in range(20)]
    chance = defaultdict(lambda: 1.0)
    for _ in range(7):
        counts, totals = Counter(), Counter()
        for source, target in pairs:
            for i, word in enumerate(target, 1):
                near = [math.exp(-4 * abs(i / len(target) - j / len(source))) for j in range(1, len(source) + 1)]
                ways = [(None, 0.08), *((other, 0.92 * n / sum(near)) for other, n in zip(source, near, strict=True))]
                total = sum(prior * chance[word, other] for other, prior in ways)
                for other, prior in ways:
                    counts[word, other] += prior * chance[word, other] / total
                    totals[other] += prior * chance[word, other] / total
        chance = {pair: count / totals[pair[1]] for pair, count in counts.items()}
    source, target = (Alignment.from_lists(side, 6) for side in zip(*pairs, strict=True))
    expected = [[counts[word, other] for other in range(6)] for word in range(6)]
    np.testing.assert_allclose(translations.align_words(source, target, 0).matrix().toarray(), expected, atol=1e-4)


def test_a_word_pair_is_shared_half_evenly_and_half_in_order():
    """Count 12, three source tokens, two target tokens: 2 to every pair, and 6 split 2:1:0 and 0:1:2."""
    aligned = Alignment.from_lists([[0]], 1).with_values(np.array([12]))
    counts = token_counts(aligned, Alignment.from_lists([[0, 1, 2]], 3), Alignment.from_lists([[0, 1]], 2))
    assert counts.matrix().toarray().tolist() == [[6, 4, 2], [2, 4, 6]]


def test_translations_are_found_whatever_the_word_order():
    known, new = [" cat", " dog", " sees", " eats"], [" Katze", " Hund", " sieht", " frisst"]
    pairs = [(known[noun] + known[verb], new[verb] + new[noun]) for noun in (0, 1) for verb in (2, 3)] * 10
    pairs += list(zip(known, new, strict=True)) * 10
    pairing = tiny.pairing(tiny.listed(*known), tiny.listed(*new), parallel=pairs)
    for word, translation in zip(new, known, strict=True):
        assert chances(pairing, word.encode()) == {translation: pytest.approx(1)}


def test_an_unmapped_token_pools_longer_tokens_and_its_largest_parts():
    """abc has abcd (→ " z", which starts a word and counts double), ab and c; a lies inside ab."""
    source, target = tiny.listed(" z", "a", "ab", "c", "1", "2"), tiny.listed("abcd", "a", "ab", "c", "abc", "12")
    pairing = tiny.pairing(source, target, parallel=[(" z", "abcd")] * 20)
    assert chances(pairing, b"abc") == pytest.approx({" z": 0.5, "ab": 0.25, "c": 0.25})
    assert chances(pairing, b"12") == {"1": 0.5, "2": 0.5}


def test_a_token_lends_only_its_likeliest_sources_to_a_pool(monkeypatch):
    monkeypatch.setattr(translations, "_POOLED_SOURCES", 1)
    pairs = [("x", "a")] * 20 + [("y", "a")] * 30
    pairing = tiny.pairing(tiny.listed("x", "y"), tiny.listed("a", "aa"), parallel=pairs)
    assert chances(pairing, b"a").keys() == {"x", "y"}
    assert chances(pairing, b"aa") == {"y": 1}


def test_too_little_parallel_text_is_reported(caplog):
    pairs = [(" z", " y")] * 5 + [(" z" * 600, " y"), ("", " y")]
    report = compute_signal("translations", tiny.pairing(tiny.listed(" z"), tiny.listed(" y"), parallel=pairs)).report
    assert (report["word_pairs"], report["sentences_too_long"]) == (0, 1)
    assert "align.translations.min_count" in caplog.text


def test_parallel_text_is_sampled_down_to_the_budget():
    settings, pairs = {"align.sample_mb": 1e-4}, [(" z", " y")] * 100
    pairing = tiny.pairing(tiny.listed(" z"), tiny.listed(" y"), settings, parallel=pairs)
    assert compute_signal("translations", pairing).report["sentence_pairs"] == 25
