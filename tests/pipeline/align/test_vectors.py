"""Signals that learn token vectors from the corpus: TokAlign's co-occurrence and FOCUS's usage."""

import math
import random
from itertools import product

import numpy as np
import pytest
import scipy.sparse as sp
import tiny
import torch
from tokenizers import normalizers

from tokengraft.pipeline.align import token_vectors
from tokengraft.pipeline.align.distributional import Space, bleu_1, map_spaces, rank_shared, sparsemax
from tokengraft.pipeline.align.signal import compute_signal
from tokengraft.pipeline.align.token_vectors import Stream
from tokengraft.pipeline.vocab.alignment import Alignment
from tokengraft.pipeline.vocab.files import as_vocabulary


def test_rare_tokens_are_cut_from_the_stream():
    stream = Stream.of(as_vocabulary(tiny.listed("a", "b", "c")), ["abc", "cca"], min_count=2)
    assert (stream.tokens.tolist(), stream.counts.tolist()) == ([1, 3], [2, 3])
    assert (stream.words.tolist(), stream.documents.tolist()) == ([0, 1, 1, 1, 0], [0, 0, 1, 1, 1])


def test_pairs_count_by_distance_within_window_and_document(monkeypatch):
    monkeypatch.setattr(token_vectors, "_POSITIONS_PER_CHUNK", 23)
    words, documents = np.random.default_rng(0).integers(5, size=70), np.repeat([0, 1, 2], [40, 1, 29])
    expected = np.zeros((5, 5))
    for i, j in product(range(70), repeat=2):
        if 0 < abs(i - j) <= 15 and documents[i] == documents[j]:
            expected[words[i], words[j]] += 1 / abs(i - j)
    counted = token_vectors.count_cooccurrences(Stream(np.arange(5), np.bincount(words), words, documents))
    np.testing.assert_allclose(counted.toarray(), np.triu(expected), rtol=1e-5)


def test_sampled_glove_errors_average_to_those_of_the_full_objective():
    counts = np.array([[20.0, 0.2, 0.0], [0.2, 0.0, 4.0], [0.0, 4.0, 0.5]], np.float32)
    torch.manual_seed(0)
    vectors, biases = torch.randn(2, 3, 4), torch.randn(2, 3)
    predicted = (vectors[0] @ vectors[1].T + biases[0][:, None] + biases[1]).numpy()
    weights = np.minimum(1, (counts / 10) ** 0.75)
    expected = weights * (predicted - np.log(counts, where=counts > 0, out=np.zeros((3, 3))))
    upper = sp.csr_array(np.triu(counts))
    errors = token_vectors._weighted_errors(
        token_vectors._mirrored(upper, np.arange(upper.nnz)), vectors, biases
    ).toarray()
    np.testing.assert_allclose(errors * np.minimum(1, weights / token_vectors._LEAST_WEIGHT), expected, atol=1e-5)


@pytest.mark.parametrize(("assignment", "expected"), [("nearest", ["x", "x"]), ("one_to_one", ["y", "x"])])
def test_spaces_are_compared_through_their_anchors(assignment, expected):
    """The target's space is the source's turned by 90°. P and Q are both nearest to x, but P loses less with y."""
    pairing = tiny.pairing(
        tiny.listed("a", "b", "x", "y"), tiny.listed("P", "b", "a", "Q"), {"align.cooccurrence.assignment": assignment}
    )

    def space(degrees, lengths):
        angles = torch.tensor(degrees).deg2rad()
        vectors = torch.stack([angles.cos(), angles.sin()], 1) * torch.tensor(lengths)[:, None]
        return Space(np.arange(1, 5), np.full(4, 9), vectors)

    signal = map_spaces(pairing, space([0.0, 90, 30, 60], [1, 2, 1, 9]), space([130.0, 180, 90, 115], [1, 3, 1, 2]))
    mapping = signal.links["cooccurrence"]
    assert [pairing.source.label(i) for i in mapping.sources] == [tiny.END, expected[0], "b", "a", expected[1]]
    assert mapping.row(4)[1] == pytest.approx(math.cos(math.radians(5)))


def test_bleu_clips_matches_and_penalises_brevity():
    pairing = tiny.pairing(tiny.listed("a", "b"), tiny.listed("a", "b", "ab"))
    mapping = Alignment.from_lists([[0], [1], [1], [1]], 3)  # every token becomes a
    # 10 × ab and 2 × b give 12 a's, of which 10 are among the 22 true tokens. Five tokens are too few to score.
    score = bleu_1(pairing, mapping, ["ab" * 10 + "bb", "a" * 10, "bbbbb"])
    assert score == pytest.approx((10 / 12 * math.exp(1 - 22 / 12) + 1) / 2, abs=1e-4)
    assert bleu_1(pairing, mapping, ["ab"]) is None


def test_cooccurrence_finds_the_same_words_under_other_names():
    words = [f" {first}{second}" for first, second in product("abcdefgh", "klmno")]
    renamed = [word.upper() if i % 4 == 0 else word for i, word in enumerate(words)]
    draw = random.Random(0)
    topics = [draw.sample(renamed, 6) for _ in range(80)]
    texts = ["".join(draw.choices(topic, k=40)) for topic in topics * 3]
    source = tiny.listed(*words)
    source.backend_tokenizer.normalizer = normalizers.Lowercase()
    settings = {"align.cooccurrence.dimensions": 64}
    pairing = tiny.pairing(source, tiny.listed(*renamed[::-1]), settings, train=texts[20:], validation=texts[:20])
    signal = compute_signal("cooccurrence", pairing)
    found = [pairing.source.label(i) for i in signal.links["cooccurrence"].sources[1:]]
    wrong = [word for word, match in zip(words[::-1], found, strict=True) if word != match]
    assert len(wrong) <= 1, "of the ten renamed words; by chance it would be all of them"
    assert signal.report["bleu_1"] > 0.95


def test_usage_links_a_new_token_to_the_shared_ones_used_like_it(monkeypatch):
    monkeypatch.setattr(token_vectors, "_SUBSAMPLING", 1.0)  # with twelve words, every one counts as too common
    draw = random.Random(0)
    texts = ["".join(draw.choices(group, k=30)) for group in ("abcdeX", "fghijY") * 20]
    pairing = tiny.pairing(tiny.listed(*"abcdefghij"), tiny.listed("X", "Y", "Z", *"abcdefghij"), train=[*texts, "Z"])
    weights = sparsemax(compute_signal("usage", pairing).links["usage"])
    used = [{pairing.source.label(i) for i in weights.row(target)[0]} for target in (1, 2, 3)]
    assert used[0] and used[0] <= set("abcde")
    assert used[1] and used[1] <= set("fghij")
    assert not used[2], "Z is too rare to have a vector"


def test_ranking_shared_tokens_loses_none_that_sparsemax_keeps():
    names = [f"s{i}" for i in range(200)]
    pairing = tiny.pairing(tiny.listed(*names), tiny.listed(*names, "crowded", "lonely"))
    vectors = torch.randn(202, 16, generator=torch.Generator().manual_seed(0)) * 0.05
    vectors[:201, 0] += 1
    weights = sparsemax(rank_shared(pairing, np.arange(1, 203), vectors))
    assert weights.counts[201] > 64 > weights.counts[202]
    unit = torch.nn.functional.normalize(vectors.double(), dim=1).numpy()
    for row in (200, 201):
        cosines, low, high = unit[:200] @ unit[row], -2.0, 1.0
        for _ in range(50):  # bisect for the threshold that leaves a sum of one
            middle = (low + high) / 2
            low, high = (middle, high) if np.maximum(cosines - middle, 0).sum() > 1 else (low, middle)
        np.testing.assert_allclose(weights.matrix().toarray()[row + 1, 1:], np.maximum(cosines - low, 0), atol=1e-5)
