"""Tags, ids and headers are not taken for text, and text is not taken for them."""

import bz2

import pytest
from corpora import documents_in, table_text

SENTENCES = [
    "Київ стоїть на Дніпрі, і це знають усі.",
    '"Так", — сказав він, "звісно".',
    "2024 рік був високосним; лютий мав 29 днів.",
    '"Лапки тут так і не закрито.',
    "Останнє речення нічим не особливе.",
]
ARTICLES = [f"{sentence}\n\nДругий абзац, де 1 < 2." for sentence in SENTENCES]


def extracted(articles, title="Стаття"):
    return "".join(
        f'<doc id="{i}" url="https://uk.wikipedia.org/wiki?curid={i}" title="{title}">\n{title}\n\n{text}\n\n</doc>\n'
        for i, text in enumerate(articles)
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("wiki_00", extracted(ARTICLES)),
        ("wiki_00.bz2", bz2.compress(extracted(ARTICLES).encode())),
        ("windows.txt", extracted(ARTICLES).replace("\n", "\r\n").encode("utf-16")),
        ("quotes.txt", extracted(ARTICLES, title='Фільм "А > Б"')),
        ("redirects.txt", extracted(["", *ARTICLES, ""])),
        ("cut.txt", extracted(ARTICLES).removesuffix("</doc>\n")),
        ("untitled.xml", "".join(f'<doc id="{i}">{text}</doc>\n' for i, text in enumerate(ARTICLES))),
    ],
    ids=lambda value: value[:12],
)
def test_each_doc_element_is_a_document_without_its_tags_and_title(saved, caplog, name, content):
    assert documents_in(saved(name, content)) == ARTICLES
    assert not caplog.records


def test_wikiextractors_escapes_are_undone_once(saved):
    assert documents_in(saved("wiki_00", extracted(["AT&amp;T: 1 &lt; 2, &amp;gt;"]))) == ["AT&T: 1 < 2, &gt;"]


def test_many_files_of_articles_are_still_cut_by_article_or_as_asked(saved, tmp_path):
    for i in range(24):
        path = saved(f"text/AA/wiki_{i:02}", extracted(ARTICLES))
    assert documents_in(tmp_path / "text") == ARTICLES * 24
    assert documents_in(path, documents="paragraph") == [part for text in ARTICLES for part in text.split("\n\n")]


@pytest.mark.parametrize(
    "line", ["{i}\t{text}", "{i:6}\t{text}", "ukr-news_{i:04}\t{text}", "{i}:1\t{text}", "{i}\tukr\t{text}"]
)
@pytest.mark.parametrize("name", ["sentences.txt", "sentences", "sentences.tsv"])
def test_numbered_sentences_lose_their_ids_and_keep_their_quotes(saved, caplog, name, line):
    path = saved(name, "".join(line.format(i=i, text=text) + "\n" for i, text in enumerate(SENTENCES, 1)))
    assert documents_in(path) == documents_in(path, column=line.count("\t") + 1) == SENTENCES
    assert not caplog.records


@pytest.mark.parametrize("separator", ";,|\t")
@pytest.mark.parametrize("end", [(), ("",)])
@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
def test_numbered_sentences_may_be_saved_from_a_spreadsheet(saved, name, separator, end):
    rows = [(i, f" {text}" if separator == "\t" else text, *end) for i, text in enumerate(SENTENCES, 1)]
    assert documents_in(saved(name, table_text(rows, delimiter=separator))) == [row[1] for row in rows]


def test_a_tab_that_ends_a_numbered_line_is_not_text(saved):
    assert documents_in(saved("a.txt", "".join(f"{i}\t{text}\t\n" for i, text in enumerate(SENTENCES)))) == SENTENCES


@pytest.mark.parametrize("name", ["table.csv", "table.txt"])
@pytest.mark.parametrize("title", ["", "Відгуки клієнтів\r\n\r\n"])
@pytest.mark.parametrize("separator", ";,\t")
@pytest.mark.parametrize("number", ["№", "#", "№ п/п", "No.", "N°", "%", ""])
def test_a_header_may_have_signs_for_names(saved, name, title, separator, number):
    path = saved(name, title + table_text([(number, "Текст"), *enumerate(SENTENCES * 2, 1)], delimiter=separator))
    assert documents_in(path) == documents_in(path, column="текст") == SENTENCES * 2


@pytest.mark.parametrize("sign", ["§", "+/-", "★"])
def test_a_sign_is_a_name_above_words_and_a_value_above_signs(saved, sign):
    assert documents_in(saved("a.csv", table_text([("Відгук", sign), *((t, "ok") for t in SENTENCES)]))) == SENTENCES
    rows = [("Чудово", sign), *((text, "+") for text in SENTENCES)]
    assert documents_in(saved("b.csv", table_text(rows))) == ["Чудово", *SENTENCES]


def test_signs_and_years_may_head_any_column(saved):
    rows = [("Відгук", "#", "★", "2024"), *((text, i, 5, 17) for i, text in enumerate(SENTENCES))]
    assert documents_in(saved("a.csv", table_text(rows))) == SENTENCES


@pytest.mark.parametrize(
    "lines",
    [
        [f"{i}.\t{text}" for i, text in enumerate(SENTENCES, 1)],
        [f"{i} {text}" for i, text in enumerate(SENTENCES, 1)],
        [f"\t{text}" for text in SENTENCES],
        [*SENTENCES, "7\tOne line has a tab."],
        [*SENTENCES, '<doc id="1">', "is how WikiExtractor opens an article."],
        ["1,5", "2,25", "3,75", "4,5"],
        ["text, context", *SENTENCES],
    ],
)
def test_text_that_only_resembles_a_layout_stays_as_written(saved, lines):
    assert documents_in(saved("a.txt", "\n".join(lines))) == lines


@pytest.mark.parametrize(
    ("content", "settings", "cause"),
    [
        (extracted(ARTICLES), {"documents": "file"}, "<doc> tags"),
        ('<doc id="1">\n<p>\nWords\n</p>\n</doc>\n', {}, "tags inside its <doc> tags"),
        ('<?xml version="1.0"?>\n<page>Words</page>\n', {}, "is XML or HTML"),
        ("1\tOne sentence.\n2\tAnother one.\n", {"documents": "line"}, "has ids or columns"),
        ("good\tOne sentence.\nbad\tAnother one.\n", {}, "columns parted by tabs"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_tags_and_ids_that_are_read_as_text_are_warned_of(saved, caplog, content, settings, cause):
    assert documents_in(saved("a.txt", content), **settings)
    assert cause in caplog.text
