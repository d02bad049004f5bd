"""Each initializer on a case small enough to work out on paper.

The source's table is the identity, so a result's row reads as the weight of each source token.
"""

import math
from collections import Counter

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from tokengraft.pipeline.align.signal import compute_signal
from tokengraft.pipeline.checkpoint.embeddings import Embeddings
from tokengraft.pipeline.init.apply import initialize
from tokengraft.pipeline.init.baselines import similarity
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.vocab.alignment import Alignment


def paper_graft(source, target, settings=None, links=None, untrained=(), **inputs):
    """`links` gives each signal's values as {target token: {source token: value}}."""
    table = torch.diag(torch.tensor([float(token not in untrained) for token in [tiny.END, *source]]))
    graft = tiny.graft(tiny.listed(*source), tiny.listed(*target), table, settings, **inputs)
    for name, rows in (links or {}).items():
        ordered = [rows.get(token, {}) for token in [tiny.END, *target]]
        found = Alignment.from_lists([[source.index(token) + 1 for token in row] for row in ordered], len(source) + 1)
        graft.links[name] = found.with_values(np.array([value for row in ordered for value in row.values()]))
    return graft


def weights_of(token, method, graft):
    row = initialize(method, graft).rows.input[graft.target.index[token.encode()]]
    return {graft.source.label(i): pytest.approx(value, abs=1e-5) for i, value in enumerate(row.tolist()) if value}


def softmax(*scores):
    return [math.exp(score) / sum(map(math.exp, scores)) for score in scores]


def test_retok_is_the_mean_of_the_pieces():
    assert weights_of("aba", "retok", paper_graft(["a", "b"], ["aba"])) == {"a": 2 / 3, "b": 1 / 3}


def test_mean_leaves_untrained_rows_out():
    graft = paper_graft(["a", "b"], ["ab"], untrained=["b"])
    assert weights_of("ab", "mean", graft) == {tiny.END: 0.5, "a": 0.5}


def test_random_rows_follow_each_dimension_of_the_source():
    table = [[9.0, -0.1], [10.0, 0.0], [11.0, 0.1]]
    graft = tiny.graft(tiny.listed("a", "b"), tiny.listed(*map(str, range(2000))), table)
    deviation, mean = torch.std_mean(initialize("random", graft).rows.input[1:], dim=0)
    assert mean.tolist() == pytest.approx([10, 0], abs=0.1)
    assert deviation.tolist() == pytest.approx([1, 0.1], rel=0.1)


TOKENADAPT = {
    "piece_similarity": {"abc": {"ab": 0.9, "c": 0.1}},
    "neighbours": {"abc": {"x": 0.8, "y": 0.2}},
    "spare_neighbours": {"abc": {"z": 0.1, "c": 0.05}},
}


@pytest.mark.parametrize(("variant", "share"), [("hybrid", 0.3), ("local", 0), ("global", 1)])
def test_tokenadapt_blends_pieces_and_neighbours(variant, share):
    graft = paper_graft(["ab", "c", "x", "y", "z"], ["abc"], {"init.tokenadapt.variant": variant}, TOKENADAPT)
    attention = softmax(0.9, 0.1)
    local = softmax((attention[0] + 2 / 3) / 2 / 0.6, (attention[1] + 1 / 3) / 2 / 0.6)
    near = softmax(0.8 / 0.6, 0.2 / 0.6)
    blend = [(1 - share) * weight for weight in local] + [share * weight for weight in near]
    expected = {token: weight for token, weight in zip(["ab", "c", "x", "y"], blend, strict=True) if weight}
    assert weights_of("abc", "tokenadapt", graft) == expected


def test_tokenadapt_drops_far_neighbours_and_replaces_untrained_ones():
    source, only_global = ["ab", "c", "x", "y", "z"], {"init.tokenadapt.variant": "global"}
    graft = paper_graft(source, ["abc"], only_global | {"init.tokenadapt.threshold": 0.5}, TOKENADAPT)
    assert weights_of("abc", "tokenadapt", graft) == {"x": 1}
    graft = paper_graft(source, ["abc"], only_global | {"init.tokenadapt.threshold": 0.9}, TOKENADAPT)
    assert weights_of("abc", "tokenadapt", graft).keys() == {"ab", "c"}
    graft = paper_graft(source, ["abc"], only_global, TOKENADAPT, untrained=["x"])
    assert weights_of("abc", "tokenadapt", graft) == dict(zip("yz", softmax(0.2 / 0.6, 0.1 / 0.6), strict=True))


def test_focus_weighs_by_sparsemax_over_trained_tokens():
    """0.9 and 0.7 lose (1.6 - 1) / 2 each, which 0.1 does not reach. Without a, 0.7 and 0.1 gain 0.1 each."""
    tokens, links = ["a", "b", "c"], {"usage": {"new": {"a": 0.9, "b": 0.7, "c": 0.1}}}
    assert weights_of("new", "focus", paper_graft(tokens, [*tokens, "new"], links=links)) == {"a": 0.6, "b": 0.4}
    graft = paper_graft(tokens, [*tokens, "new"], links=links, untrained=["a"])
    assert weights_of("new", "focus", graft) == {"b": 0.8, "c": 0.2}


@pytest.mark.parametrize(("assignment", "stand_in"), [("nearest", "b"), ("one_to_one", "c")])
def test_tokalign_copies_one_row_and_passes_over_untrained_ones(assignment, stand_in):
    links = {
        "cooccurrence": {"P": {"a": 0.9}, "Q": {"b": 0.8}},
        "spare_cooccurrence": {"P": {"a": 0.9, "b": 0.7, "c": 0.6}},
    }
    settings = {"align.cooccurrence.assignment": assignment}
    assert weights_of("P", "tokalign", paper_graft(list("abcd"), ["P", "Q"], settings, links)) == {"a": 1}
    graft = paper_graft(list("abcd"), ["P", "Q"], settings, links, untrained=["a"])
    assert weights_of("P", "tokalign", graft) == {stand_in: 1}


def test_one_to_one_gives_tokens_without_vectors_unused_rows(caplog):
    settings = {"align.cooccurrence.assignment": "one_to_one"}
    links = {"cooccurrence": {"a": {"a": 1}, "P": {"c": 0.5}}, "spare_cooccurrence": {}}
    rows = initialize("tokalign", paper_graft(list("abcdef"), list("aPQRST"), settings, links)).rows.input
    assert rows.sum(0).tolist() == [1] * 7
    assert not caplog.text
    initialize("tokalign", paper_graft(list("abc"), list("aPQRST"), settings, links))
    assert "3 new tokens reuse one" in caplog.text


def test_transtokenizer_does_not_copy_shared_tokens():
    """The aligner gives the German "die" 92% of its 20 sightings as "the"; its spelling adds one count."""
    graft = paper_graft([" the", " die"], [" die"], parallel=[(" the", " die")] * 20)
    graft.links |= compute_signal("translations", graft).links
    assert weights_of(" die", "transtokenizer", graft) == {" the": 18.4 / 19.4, " die": 1 / 19.4}


def test_transtokenizer_keeps_old_rows_when_extending():
    graft = paper_graft([" the", " die"], [" die"], {"tokenizer.mode": "extend"}, parallel=[(" the", " die")] * 20)
    graft.links |= compute_signal("translations", graft).links
    assert weights_of(" die", "transtokenizer", graft) == {" die": 1}


def test_an_overrides_text_gains_no_space_in_front():
    source = tiny.sentencepiece()
    graft = tiny.graft(source, tiny.listed("ЖЖ"), torch.eye(len(source)), {"init.overrides": {"ЖЖ": " the"}})
    assert initialize("retok", graft).rows.input[1].nonzero().tolist() == [[source.convert_tokens_to_ids("▁the")]]


def test_transtokenizer_falls_back_on_the_unknown_token():
    source = tiny.sentencepiece()
    graft = tiny.graft(source, tiny.listed("ЖЖ"), torch.eye(len(source)), parallel=[("the", "ЖЖ")])
    graft.links |= compute_signal("translations", graft).links
    assert initialize("transtokenizer", graft).rows.input[1].nonzero().tolist() == [[source.unk_token_id]]


def test_morphological_averages_distinct_pieces_and_containers():
    graft = paper_graft(["a", "b", "abab", "xaba", "bab"], ["aba"])
    graft.links |= compute_signal("containers", graft).links
    assert weights_of("aba", "morphological", graft) == dict.fromkeys(["a", "b", "abab", "xaba"], 0.25)


def test_vipi_keeps_the_fewest_pieces_and_then_the_longest():
    """Of the splits in two, ab + cd has no piece of three."""
    source = ["a", "b", "c", "d", "ab", "cd", "abc", "bcd"]
    assert weights_of("abcd", "vipi", paper_graft(source, ["abcd"])) == dict.fromkeys(["a", "d", "abc", "bcd"], 0.25)
    assert weights_of("abcd", "vipi", paper_graft(source, ["abcd"], untrained=["a", "d"])) == {"ab": 0.5, "cd": 0.5}
    assert weights_of("ab?", "vipi", paper_graft(source, ["ab?"])) == {"ab": 1}


@given(st.sets(st.text("ab", min_size=2, max_size=4), max_size=12), st.text("ab", min_size=5, max_size=9))
def test_vipi_agrees_with_listing_every_split(longer, token):
    source = ["a", "b", *sorted(longer)]

    def splits(text):
        starts = [piece for piece in source if text.startswith(piece)]
        return [[piece, *rest] for piece in starts for rest in splits(text[len(piece) :])] if text else [[]]

    def rank(split):
        return len(split), -max(map(len, split))

    every = splits(token)
    top = min(map(rank, every))
    uses = Counter(piece for split in every if rank(split) == top for piece in split)
    expected = {piece: count / uses.total() for piece, count in uses.items()}
    assert weights_of(token, "vipi", paper_graft(source, [token])) == expected


def test_omp_carries_signed_coefficients_from_donor_to_source():
    """The donor's new row is 2a - 3b, and its head's is c / 2. The donor is narrower than the source."""
    shared = [[0.0, 0, 1], [1, 0, 0], [1, 1, 0], [0, 0, 2]]
    donor = Embeddings(torch.tensor([*shared, [-1, -3, 0]]), torch.tensor([*shared, [0, 0, 1]]))
    source, target = tiny.listed("a", "b", "c"), tiny.listed("a", "b", "c", "new")
    rows = initialize("omp", tiny.graft(source, target, Embeddings(torch.eye(4), 10 * torch.eye(4)), donor=donor)).rows
    assert rows.input[4].tolist() == pytest.approx([0, 2, -3, 0], abs=1e-5)
    assert rows.head[4].tolist() == pytest.approx([0, 0, 0, 5], abs=1e-5)
    assert initialize("omp", tiny.graft(source, target, torch.eye(4), donor=donor)).rows.tied


def test_pursuit_agrees_with_solving_least_squares_at_every_step():
    generator = torch.Generator().manual_seed(0)
    atoms, goals = torch.randn(1000, 48, generator=generator) + 0.3, torch.randn(8, 48, generator=generator)
    chosen, coefficients = similarity.pursue(goals, atoms, 16, exact=True)
    for goal, picks, weights in zip(goals.numpy(), chosen, coefficients, strict=True):
        used, residual = [], goal
        for _ in range(16):
            used.append(int(np.abs(atoms.numpy() @ residual).argmax()))
            solution = np.linalg.lstsq(atoms[used].numpy().T, goal)[0]
            residual = goal - solution @ atoms[used].numpy()
        assert picks.tolist() == used
        np.testing.assert_allclose(weights, solution, atol=1e-4)


def test_the_shortlist_rebuilds_rows_nearly_as_well_as_exact_pursuit():
    generator = torch.Generator().manual_seed(0)
    atoms, goals = torch.randn(1000, 256, generator=generator) + 0.3, torch.randn(8, 256, generator=generator)

    def error(exact):
        chosen, coefficients = similarity.pursue(goals, atoms, 24, exact)
        return (goals - (coefficients[..., None] * atoms[chosen]).sum(1)).norm()

    assert error(exact=False) < 1.01 * error(exact=True)


def test_omp_says_what_it_lacks():
    with pytest.raises(InputError, match="needs a donor"):
        initialize("omp", paper_graft(["a"], ["a", "b"]))
    with pytest.raises(InputError, match="share none"):
        initialize("omp", paper_graft(["a"], ["b"], donor=Embeddings(torch.eye(2), torch.eye(2))))


def test_an_override_sets_input_head_and_bias_of_its_token_alone():
    stored = Embeddings(torch.eye(4), 2 * torch.eye(4), torch.tensor([0.0, 1, 2, 4]))
    settings = {"init.overrides": {" ab": "bc", "a": tiny.END}}
    result = initialize("retok", tiny.graft(tiny.listed(*"abc"), tiny.listed("a", " ab", "ab"), stored, settings))
    assert result.rows.input[1:].tolist() == [[1, 0, 0, 0], [0, 0, 0.5, 0.5], [0, 0.5, 0.5, 0]]
    assert (result.rows.head[2].tolist(), result.rows.bias[2]) == ([0, 0, 1, 1], 3)
    assert result.weights["input"].row(2)[0].tolist() == [2, 3]


@pytest.mark.parametrize(
    ("overrides", "message"), [({"aa": "a"}, r"splits into \['a', 'a'\]"), ({"a": "b"}, "no trained token for 'b'")]
)
def test_a_bad_override_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        initialize("retok", paper_graft(["a", "b"], ["a"], {"init.overrides": overrides}, untrained=["b"]))
