import unicodedata

import pytest
from families import CYRILLIC, ENGLISH, FAMILIES, Stage, byte_level, ids_of, pieces_of, round_trip, unigram
from tokenizers import normalizers, pre_tokenizers
from transformers import AutoTokenizer

from tokengraft.pipeline.corpus.folder import CorpusSample
from tokengraft.pipeline.corpus.readers.glossary import read_glossary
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


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("terms.txt", "\ufeff# Kidneys\r\n\r\n akutes\u00a0 Nierenversagen \r\n- Übel\r\nÜbel\t\r\nC#".encode()),
        ("terms.txt", unicodedata.normalize("NFD", "akutes Nierenversagen\rÜbel\rC#\r").encode("utf-16")),
        ("terms.txt", "1. akutes Nierenversagen\n2. Übel\n3. C#".encode()),
        ("terms.csv", 'id;Term;meaning\n1;akutes Nierenversagen;"a; b"\n2;Übel;\n3;C#;c\n'.encode()),
        ("terms.csv", 'Term,\n"akutes Nierenversagen",\nÜbel,\n,\nC#,\n'.encode()),
    ],
)
def test_a_glossary_is_read_as_people_save_it(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_glossary(tmp_path / name) == ["akutes Nierenversagen", "Übel", "C#"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "Term\r\n1,3-Butadien\r\nN,N-Dimethylamin\r\n"),
        ("a.csv", "1,3-Butadien\nN,N-Dimethylamin"),
        ("a.csv", 'Begriff\n"1,3-Butadien"\n"N,N-Dimethylamin"\n\nTotal\n'),
        ("a.csv", "Our gases;\n;\nTerm;\n1,3-Butadien;\nN,N-Dimethylamin;\nTotal;2\n"),
        ("a.csv", "sep=;\nterm;note\n1,3-Butadien;gas\nN,N-Dimethylamin;\n"),
        ("a.csv", 'Glossary,,\n,,\nid,Term (de),uses\n1,"1,3-Butadien",3\n2,"N,N-Dimethylamin",4\nTotal,,7\n'),
        ("a.tsv", "term\tuses\n1,3-Butadien\t1\nterm\tuses\nN,N-Dimethylamin\t1\nSumme\t2\n"),
        ("a.txt", "Our gases\n\n1. 1,3-Butadien\n2. N,N-Dimethylamin\n"),
        ("a.txt", "Glossary\n========\n1,3-Butadien\nN,N-Dimethylamin\nTotal: 2 terms\n"),
        ("a.md", "## Gases\n\n| Term | Note |\n|---|---|\n| 1,3-Butadien | a |\n| N,N-Dimethylamin | b |\n"),
    ],
)
def test_commas_stay_in_terms_and_titles_and_totals_go(saved, name, content):
    assert read_glossary(saved(name, content)) == ["1,3-Butadien", "N,N-Dimethylamin"]


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
@pytest.mark.parametrize(
    "content",
    [
        "Name,Count\nNiere,3\nVitamin B12,7\n5-FU,1",
        "Our drugs\nName,Count\nNiere,3\nVitamin B12,7\n5-FU",
        "1,Niere\n2,Vitamin B12\n3,5-FU",
        "Glossary;Version 3\n\nTerm;Definition\nNiere;kidney\nVitamin B12;a\n5-FU;b",
        "Glossary,Version 3\nWord,Definition\nNiere,kidney\nVitamin B12,a\n5-FU,b",
        "Medical glossary\nTerm\nNiere\nVitamin B12\n5-FU",
        "Our drugs\nTerm\nNiere\nVitamin B12\n5-FU\nExported on 1 May 2024",
        "Term,Count\nNiere,3\nVitamin B12,3\n5-FU,1\nTotal,7\nExported 2024-01-01,",
        "Term,Count\nNiere,3\nVitamin B12,3\n5-FU,1\nTotal,7\nFor internal use,",
        "Term, Definition\nNiere, kidney\nVitamin B12, a\n5-FU",
    ],
)
def test_only_the_column_of_terms_is_read(saved, name, content):
    assert read_glossary(saved(name, content)) == ["Niere", "Vitamin B12", "5-FU"]


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
@pytest.mark.parametrize(
    "content",
    [
        "Aspirin\nIbuprofen\nEntry, Viral\nNiere\nLeber",
        "Entry, Viral\nNiere\nLeber",
        "Checklist\nWord\nSum 41\nPearl Jam",
        "Aspirin\nIbuprofen\nTerm, Birth",
        "Niere\n1,3-Butadien\n2,4-D\n(2R,3S)-Weinsäure\no,p'-DDT\nNaCl 0,9%",
    ],
)
def test_a_list_with_commas_stays_whole(saved, name, content):
    assert read_glossary(saved(name, content)) == content.split("\n")


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
@pytest.mark.parametrize(
    "content",
    [
        "Drug list\nName,Dose\nAspirin,100 mg\nIbuprofen,200 mg",
        "Deutsch,English\nNiere,kidney\nLeber\nHerz",
        "Niere;kidney\nWort;word\nLeber;liver",
    ],
)
def test_rows_of_several_texts_are_not_taken_for_terms(saved, name, content):
    with pytest.raises(InputError, match="has several columns"):
        read_glossary(saved(name, content))


def test_terms_that_resemble_headers_and_marks_stay(saved):
    terms = ["word", "1. FC Köln", "term", "\u095bरा", "Total"]
    assert read_glossary(saved("a.txt", "\n".join(terms))) == terms


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("terms.csv", "Übel;evil\n", "line 1 has several columns"),
        ("terms.txt", "a\nb\tits meaning\n", "line 2 has several columns"),
        ("terms.csv", "Übel,evil\nNiere,kidney\n", "line 1 has several columns"),
        ("terms.csv", "term,note\n1,3-Butadien,gas\n", "line 2 has too many fields"),
        ("terms.txt", "word " * 30, "is no term"),
        ("terms.json", '["a", "b"]', "is no term"),
        ("terms.csv", "id,term\n", "no terms"),
        ("terms.txt", "\n# none\n", "no terms"),
    ],
)
def test_an_ambiguous_glossary_is_refused(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=cause):
        read_glossary(tmp_path / name)
