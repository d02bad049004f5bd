"""Extending and pruning, and the merge learner under both."""

from collections import Counter
from itertools import pairwise

import families
import pytest
from families import CYRILLIC, ENGLISH, WITH_MERGES, Stage, ids_of, pieces_of, round_trip
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import models

from tokengraft.pipeline.corpus.folder import CorpusSample
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.tokenizer.merges import MergeLearner, spell
from tokengraft.pipeline.tokenizer.request import Mixture
from tokengraft.pipeline.vocab.editing import unreachable


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    return Stage(tmp_path_factory)


def merged(word, pair):
    result = []
    for piece in word:
        joins = result and (result[-1], piece) == pair
        result[-1:] = [result[-1] + piece] if joins else [*result[-1:], piece]
    return result


@given(st.dictionaries(st.text("abc", min_size=1, max_size=12), st.integers(1, 5), min_size=1, max_size=8))
def test_each_merge_is_the_best_by_a_full_recount(words):
    model = models.BPE({"a": 0, "b": 1, "c": 2}, [])
    groups = [spell(model, words), spell(model, {}), spell(model, words)]
    merges = MergeLearner(groups, Mixture([list(words)]), [b"a", b"b", b"c"], lambda *_: True).learn(100)
    names = ["a", "b", "c", *(token.decode() for token in merges.tokens)]
    state = {word: list(word) for word in words}
    for (left, right), length in zip(merges.pairs, merges.held_out_tokens[1:], strict=True):
        gains = Counter()
        for word, pieces in state.items():
            for pair in set(pairwise(pieces)):
                gains[pair] += words[word] * (len(pieces) - len(merged(pieces, pair)))
        assert gains[names[left], names[right]] == max(gains.values())
        state = {word: merged(pieces, (names[left], names[right])) for word, pieces in state.items()}
        assert length == sum(words[word] * len(pieces) for word, pieces in state.items())
    assert all(len(pieces) == 1 for pieces in state.values())


@pytest.mark.parametrize("family", WITH_MERGES)
def test_extend_keeps_old_ids_and_adds_only_reachable_tokens(stage, family):
    source = stage.source(family)
    target = stage(family, mode="extend", vocab_size=len(source) + 200)
    assert (target.names[: len(source)], target.added, target.roles) == (source.names, source.added, source.roles)
    assert target.tokenizer.encode(ENGLISH[0]).ids == source.tokenizer.encode(ENGLISH[0]).ids
    assert stage.report["added"] == len(target) - len(source) == 200
    assert not unreachable(target)[len(source) :].any()
    assert len(ids_of(target, CYRILLIC[-1])) < len(ids_of(source, CYRILLIC[-1])) / 3


@pytest.mark.parametrize("settings", [{"mode": "extend", "vocab_size": 340}, {"mode": "prune", "vocab_size": 280}])
def test_bytes_that_the_source_drops_are_added(stage, settings):
    folder = stage.write(*families.byte_level(lacking="Ąð"))
    assert round_trip(stage.source(folder), "a\x04b") == "ab"
    assert round_trip(stage(folder, **settings), "a\x04b 🦙") == "a\x04b 🦙"


@pytest.mark.parametrize("family", WITH_MERGES)
def test_listed_words_become_merges_not_added_tokens(stage, family):
    """As added tokens they would match inside other words, and the decoder would garble them."""
    source, target = stage.source(family), stage(family, mode="extend", words=["café", "ca", "слово"])
    assert " café" in pieces_of(target, "un café noir")
    assert len(ids_of(target, "слово")) == 1
    assert round_trip(target, "un café noir") == "un café noir"
    assert ids_of(target, "the cat") == ids_of(source, "the cat")
    assert target.added == source.added
    assert len(target) < len(source) + 25


def test_words_that_merges_cannot_reach_are_set_apart_or_named(stage, caplog):
    words = ["New York", "café"]
    assert {" New York", " café"} <= set(pieces_of(stage("llama3", mode="extend", words=words), "a café in New York."))
    assert "Not one token" not in caplog.text
    stage("llama3", mode="extend", words=words, workflow={"export": ["gguf"]})
    assert "`export: [gguf]` allows nothing else: 'New York'." in caplog.text and stage.report["llama_cpp_pretokenizer"]
    for size in ("auto", 400):
        target = stage("llama3", mode="extend", words=["New York"], supertokens=True, vocab_size=size)
        assert pieces_of(target, "New York") == ["New York"]


def test_words_that_do_not_fit_are_refused(stage):
    with pytest.raises(InputError, match=r"tokenizer\.words needs"):
        stage("llama3", mode="extend", words=["слово"], vocab_size=336)


def test_new_merges_build_on_the_old_ones(stage):
    """Learned apart from the old ones, they would make tokens that encoding never reaches."""
    folder = stage.write(*families.byte_level(["ab"], 257))
    target = stage(folder, CorpusSample(families.held_by(3, "abc")), mode="extend", vocab_size=259)
    assert target.definition["model"]["merges"] == [["a", "b"], ["ab", "c"]]
    assert ids_of(target, "abc") == [258]


@pytest.mark.parametrize("family", WITH_MERGES)
def test_keep_size_gives_unused_tokens_ids_to_new_ones(stage, family):
    source = stage.source(family)
    texts = CorpusSample([*CYRILLIC, "a teacher"], CYRILLIC[:2])
    target = stage(family, texts, mode="extend", vocab_size=len(source) + 30, keep_size=True)
    changed = [i for i, (old, new) in enumerate(zip(source.names, target.names, strict=True)) if old != new]
    assert len(changed) == stage.report["pruned"] == 30
    assert not {target.names[i] for i in changed} & set(source.names)
    assert ids_of(target, "a teacher") == ids_of(source, "a teacher")
    assert not unreachable(target)[changed].any()


def test_pruning_keeps_the_pieces_that_a_used_token_is_built_from(stage):
    """A token needs each of its intermediate merges, even those that never occur in the corpus."""
    folder = stage.write(*families.byte_level([*ENGLISH, *["hello"] * 500], 400))
    target = stage(folder, CorpusSample(["hello"]), mode="prune", vocab_size=261)
    assert pieces_of(target, "hello") == ["hello"]
    assert sorted(target.tokenizer.get_vocab().values()) == list(range(261))
    assert target.names[target.end] == "<|endoftext|>"
    assert round_trip(target, "🦙") == "🦙"


def test_pruning_follows_the_merge_that_is_really_taken(stage):
    """Here the file lists every split of a token as a merge."""
    source = stage.source("sentencepiece")
    target = stage("sentencepiece", CorpusSample(["remembers"]), mode="prune", vocab_size=305)
    assert pieces_of(target, "remembers") == pieces_of(source, "remembers")
