"""Every mode over every family."""

from itertools import product

import numpy as np
import pytest
from families import CYRILLIC, ENGLISH, FAMILIES, WITH_MERGES, Stage, ids_of, round_trip
from hypothesis import given
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from tokengraft.pipeline.corpus.folder import CorpusSample
from tokengraft.pipeline.data.windows import RandomSplitter
from tokengraft.pipeline.vocab.editing import unreachable
from tokengraft.pipeline.vocab.shared import match_shared

# SentencePiece itself cannot tell its own space marker from a space.
ANY_TEXT = st.text(st.characters(codec="utf-8", exclude_characters="▁")) | st.text("абв the\n\t<|>s12.")
LOSSLESS = [
    *((family, {"vocab_size": 400}) for family in FAMILIES),
    ("wordpiece", {"vocab_size": 400, "algorithm": "unigram"}),
    ("llama3", {"vocab_size": 400, "supertokens": "superbpe"}),
    ("sentencepiece", {"vocab_size": 400, "supertokens": "chunks"}),
    ("llama3", {"mode": "extend", "vocab_size": 450, "supertokens": True}),
    *((family, {"mode": "extend", "vocab_size": 450}) for family in WITH_MERGES),
    *((family, {"mode": "extend", "vocab_size": 390, "keep_size": True}) for family in WITH_MERGES),
    *((family, {"mode": "prune", "vocab_size": 300}) for family in WITH_MERGES),
]


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    return Stage(tmp_path_factory)


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


def test_any_text_comes_back_from_tokens_that_are_its_bytes(stage):
    targets = [stage(name, **settings) for name, settings in LOSSLESS]
    for target, (name, settings) in zip(targets, LOSSLESS, strict=True):
        assert len(target) == (len(stage.source(name)) if settings.get("keep_size") else settings["vocab_size"])

    @given(ANY_TEXT)
    def holds(text):
        for target, case in zip(targets, LOSSLESS, strict=True):
            space = b"" if target.spelling.byte_level or not text else b" "
            assert round_trip(target, text) == text, case
            assert b"".join(target.tokens[i] for i in ids_of(target, text)) == space + text.encode(), case

    holds()


@pytest.mark.parametrize(
    "settings",
    [*({"algorithm": name} for name in ("bpe", "unigram", "wordpiece")), {"supertokens": "chunks"}, {"mode": "extend"}],
    ids=str,
)
def test_the_same_corpus_gives_the_same_file(stage, settings):
    """Ties broken in hash order would give another tokenizer each time."""
    files = set()
    for _ in range(2):
        stage("llama3", CorpusSample(CYRILLIC[:10]), vocab_size=500, **settings)
        files.add((stage.out / "tokenizer.json").read_bytes())
    assert len(files) == 1


@pytest.mark.parametrize(
    ("family", "algorithm"),
    [*product(FAMILIES, ["bpe"]), *product(["llama3", "wordpiece"], ["unigram", "wordpiece"])],
)
def test_replace_keeps_roles_and_what_the_post_processor_adds(stage, family, algorithm):
    source, target = stage.source(family), stage(family, vocab_size=400, algorithm=algorithm)
    loaded = PreTrainedTokenizerFast.from_pretrained(stage.out)
    assert len(loaded) == len(target) == 400
    assert loaded(CYRILLIC[0], add_special_tokens=False).input_ids == ids_of(target, CYRILLIC[0])
    assert {role: target.names[target.roles[role]] for role in source.roles} == {
        role: source.names[i] for role, i in source.roles.items()
    }
    before, after = ([v.names[i] for i in v.tokenizer.encode("a", "a").ids if v.special[i]] for v in (source, target))
    assert before == after
    assert stage.report["target"]["bytes_per_token"] > 3


@pytest.mark.parametrize("name", ["unigram", "wordpiece"])
def test_masked_models_roles_are_found_where_no_file_names_them(stage, name):
    assert {"cls", "sep", "mask", "pad", "unk"} <= stage.source(name).roles.keys()


@pytest.mark.parametrize("adopted", FAMILIES)
def test_any_family_adopts_any_other(stage, family, adopted):
    source, target = stage.source(family), stage(family, adopt=adopted)
    assert target.names == stage.source(adopted).names
    shared = match_shared(source, target)
    assert source.tokens[shared[target.index[b" the"]]] == b" the"
    ordinary = np.flatnonzero((shared >= 0) & ~target.special)
    assert all(source.tokens[shared[i]] == target.tokens[i] for i in ordinary)
    assert shared[target.end] == source.end


def test_prune_only_removes_and_keeps_the_corpus_writable(stage, family):
    source = stage.source(family)
    target = stage(family, mode="prune", vocab_size=len(source) - 40)
    assert len(target) == len(source) - 40
    assert set(target.names) < set(source.names)
    assert round_trip(target, ENGLISH[0]) == round_trip(source, ENGLISH[0])
    assert unreachable(target).sum() <= unreachable(source).sum()
    before, after = ([v.names[i] for i in v.tokenizer.encode("a").ids if v.special[i]] for v in (source, target))
    assert before == after


def test_wordpiece_says_what_it_drops(stage, caplog):
    stage("byte_level", CorpusSample(CYRILLIC, ["аб\nвг 歯"]), algorithm="wordpiece", vocab_size=400)
    assert stage.report["target"]["dropped_characters"].keys() == {"\n", "歯"}
    assert "WordPiece cannot be lossless" in caplog.text


def test_random_splitting_keeps_bytes_and_markers(stage, family):
    vocabulary = stage.source(family)
    split, ids = RandomSplitter(vocabulary), vocabulary.stream(ENGLISH[:5])
    before = ids.copy()
    lengths = []
    for rate in (0.0, 0.2, 1.0):
        result = split(ids, rate, np.random.default_rng(0))
        assert b"".join(vocabulary.tokens[i] for i in result) == b"".join(vocabulary.tokens[i] for i in ids)
        assert vocabulary.special[result].sum() == vocabulary.special[ids].sum()
        assert np.array_equal(result, split(ids, rate, np.random.default_rng(0)))
        lengths.append(len(result))
    assert len(ids) == lengths[0] < lengths[1] < lengths[2]
    assert np.array_equal(ids, before)
