import pytest
from families import CYRILLIC, ENGLISH, FAMILIES, Stage, byte_level, ids_of, pieces_of, round_trip, unigram
from tokenizers import normalizers, pre_tokenizers
from transformers import AutoTokenizer

from tokengraft.pipeline.corpus.folder import CorpusSample
from tokengraft.pipeline.system.errors import InputError

TERMS = ["SARS-CoV-2", "np.ndarray", "akutes Nierenversagen", "C++", "np.nd", "green tea"]
OTHER = [*ENGLISH[:5], "jnp.ndarrays and SARS-CoV-21", "green teas,  12345\n\n\tC+ akutes", "evergreen tea"]


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    stage = Stage(tmp_path_factory)
    for name, (tokenizer, config), first in (
        ("digits", byte_level(), pre_tokenizers.Digits(True)),
        ("whitespace", unigram(), pre_tokenizers.WhitespaceSplit()),
    ):
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([first, tokenizer.pre_tokenizer])
        stage.folders[name] = stage.write(tokenizer, config)
    tokenizer, config = unigram()
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.NFKD(), normalizers.StripAccents(), normalizers.Lowercase()]
    )
    stage.folders["folding"] = stage.write(tokenizer, config)
    return stage


@pytest.mark.parametrize("family", [*FAMILIES, "digits", "whitespace"])
def test_each_term_is_one_token_and_other_text_is_cut_as_before(stage, family):
    source, target = stage.source(family), stage(family, terms=TERMS)
    assert {(one["fate"], one["tokens_after"]) for one in stage.report["terms"]} == {("new token", 1)}
    loaded = AutoTokenizer.from_pretrained(stage.out)
    for term in TERMS:
        for form in ("the cat {} sees", "{}, the cat", "the cat ({})", "a dog\n\n{}"):
            text = form.format(term)
            assert term in [piece.strip() for piece in pieces_of(target, text)], text
            assert loaded.encode(text, add_special_tokens=False) == ids_of(target, text)
            assert not source.reads_bytes or round_trip(target, text) == text
    # Unigram has no way to keep a piece out of longer words.
    for text in ENGLISH[:5] if source.family == "Unigram" else OTHER:
        assert ids_of(target, text) == ids_of(source, text), text


def test_line_ends_before_a_term_are_cut_as_before_a_word(stage):
    lines = stage.write(*byte_level(["a\n\n"] * 9, 270))
    assert pieces_of(stage(lines, terms=["C++"]), "a\n\nC++\n\n") == ["a", "\n", "\n", "C++", "\n\n"]


RUNNING = {
    "医院": "我们去了{}看",
    "コーヒー": "あの{}です",
    "โรงพยาบาล": "ไป{}แล้ว",
    "병원": "a {}에서",
    "अस्पताल": "a {} a",
    "Übelkeit": "a {}, a",
    "ＡＢ ﬁn": "a {} a",
    "1,3-Butadien": "a {}.",
}


@pytest.mark.parametrize("key", ["words", "terms"])
@pytest.mark.parametrize("family", [*FAMILIES, "folding"])
def test_what_is_listed_is_one_token_in_running_text_of_any_script(stage, family, key, caplog):
    target = stage(family, mode="extend", **{key: list(RUNNING)})
    assert [one["fate"] for one in stage.report["terms"]] == ["new token"] * len(RUNNING), caplog.text
    loaded = AutoTokenizer.from_pretrained(stage.out)
    for term, frame in RUNNING.items():
        encoding, start = loaded(frame.format(term), add_special_tokens=False), frame.index("{")
        (place,) = {encoding.char_to_token(start + i) for i in range(len(term))} - {None}
        assert encoding.input_ids[place] >= len(stage.source(family)), term
    assert len(set(target.names)) == len(target)


@pytest.mark.parametrize(
    ("family", "term", "why"),
    [("llama3", "a<think>b", "holds one of the added tokens"), ("folding", "\u0301", "normalizer deletes it")],
)
def test_a_term_that_stays_in_pieces_is_named_with_the_reason(stage, family, term, why, caplog):
    stage(family, terms=[term, "C++"])
    assert why in stage.report["terms"][0]["why"] and stage.report["terms"][1]["why"] is None
    assert why in caplog.text and repr(term) in caplog.text


def test_fates_tell_old_tokens_from_new_and_count_uses(stage):
    stage("byte_level", CorpusSample(["C++ and C++, (C++)"], ENGLISH[:2]), terms=["the", "C++", "np.nd"])
    fates = [(one["fate"], one["seen"]) for one in stage.report["terms"]]
    assert fates == [("already one token", 0), ("new token", 3), ("new token", 0)]


def test_merges_fill_the_rest_of_a_size(stage):
    terms = ["SARS-CoV-2", CYRILLIC[0].split()[0][:3]]
    target = stage("byte_level", terms=terms, vocab_size=420)
    assert len(set(target.names)) == 420
    assert [one["tokens_after"] for one in stage.report["terms"]] == [1, 1]
    with pytest.raises(InputError, match="words_file needs"):
        stage("byte_level", terms=TERMS, vocab_size=333)
