"""A glossary gives its terms however it was saved, or is refused where that is ambiguous."""

import unicodedata

import pytest

from tokengraft.pipeline.corpus.readers.glossary import read_glossary
from tokengraft.pipeline.system.errors import InputError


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
        ("a.csv", 'term,note\n"1,3-Butadien",a gas; toxic\n"N,N-Dimethylamin",b\n'),
        ("a.txt", "```text\n1,3-Butadien\nN,N-Dimethylamin\n```\n"),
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
        "Name;Q1\nNiere;3\nVitamin B12;7\n5-FU;1",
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
        "Glossary,\n,Name\n0,Niere\n1,Leber",
        "Niere;kidney\nWort;word\nLeber;liver",
    ],
)
def test_rows_of_several_texts_are_not_taken_for_terms(saved, name, content):
    with pytest.raises(InputError, match="has several columns"):
        read_glossary(saved(name, content))


def test_a_numbered_term_under_a_title_is_no_header(saved):
    assert read_glossary(saved("a.csv", "Glossary\nNo.;Name\n1;word\n2;Niere\n3;Leber")) == ["word", "Niere", "Leber"]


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
