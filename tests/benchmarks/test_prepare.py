"""Building the benchmarks' folder, from made-up files in the layout of each source."""

import io
import json
import random
import string
import sys
import zipfile
from pathlib import Path

import prepare
import pytest
import sources
from runner import read_documents
from transformers import AutoTokenizer


class GitHub(dict):
    """The content at each address."""

    def add_file(self, repository, path, text):
        self[f"https://raw.githubusercontent.com/{repository.name}/{repository.commit}/{path}"] = text.encode()

    def add_archive(self, repository, files):
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as archive:
            for path, text in files.items():
                archive.writestr(f"name-and-commit/{path}", text)
        self[f"https://github.com/{repository.name}/archive/{repository.commit}.zip"] = content.getvalue()


@pytest.fixture(autouse=True)
def github(monkeypatch):
    """Stands in for the network, and gives each file once."""
    served = GitHub()
    monkeypatch.setattr(sources, "urlretrieve", lambda url, path: path.write_bytes(served.pop(url)))
    return served


def squad(title, *contexts):
    return json.dumps({"data": [{"title": title, "paragraphs": [{"context": text, "qas": []} for text in contexts]}]})


def paragraphs(seed, count):
    draw = random.Random(seed)
    return [" ".join("".join(draw.choices(string.ascii_lowercase, k=4)) for _ in range(60)) + "." for _ in range(count)]


def test_german_is_the_paragraphs_before_the_references(github, tmp_path):
    article = (
        "Der Bär ist groß.\nEr  schläft , wenn es schneit.\n\n== Warum?\n\nBraunbär\n\nEr frisst {{Beeren}}.\n\n"
        'Man nennt ihn "Petz".\n\nMan nennt ihn "Petz".\n\n== Literatur\n\nEin Buch. Berlin 1900.\n\n'
    )
    github.add_archive(sources.KLEXIKON, {"data/raw/wiki/Bär.txt": article, "data/raw/klexikon/Bär.txt": "Nein."})
    assert sources.german(tmp_path) == {
        "data/raw/wiki/Bär.txt": ["Der Bär ist groß. Er schläft, wenn es schneit.", 'Man nennt ihn "Petz".']
    }


def test_english_is_the_advanced_news_and_gums_free_genres(github, tmp_path):
    news = "Texts-SeparatedByReadingLevel/Adv-Txt/A bridge-adv.txt"
    easy = "Texts-SeparatedByReadingLevel/Ele-Txt/A bridge-ele.txt"
    github.add_archive(sources.ONE_STOP_ENGLISH, {news: "\ufeffIt opened. \r\n“At last.”\r\n\r\n", easy: "No."})
    token = "1\tWord\tword\tNOUN\tNN\t_\t0\troot\t0:root\t_\n\n"
    document = (
        f"# newdoc id = GUM_bio_ann\n# text = Early life\n# newpar = head (1 s)\n{token}"
        f"# newpar\n# newpar_block = p (2 s)\n# text = Ann was born. [12]\n{token}# text = She grew.\n{token}"
        f"# text = She left.\n# newpar = p (1 s)\n{token}"
    )
    github.add_archive(sources.GUM, {"dep/GUM_bio_ann.conllu": document, "dep/GUM_fiction_ann.conllu": document})
    assert sources.english(tmp_path) == {
        news: ["It opened.", "“At last.”"],
        "dep/GUM_bio_ann.conllu": ["Ann was born. She grew.", "She left."],
    }


def test_hindi_is_stories_books_and_passages_without_titles_or_credits(github, tmp_path):
    rows = [(0, "दिन था ।"), (0, " धूप थी।"), (1, "रात थी।")]
    table = {
        i: {"Story_no": story, "Sentence": text, "Discourse Mode": "Narrative"} for i, (story, text) in enumerate(rows)
    }
    github.add_file(sources.HINDI_DISCOURSE, "discourse_dataset.json", json.dumps(table))
    book = "# नदी\n\n##\nनदी बहती है। \n\n##\n* License: [CC-BY]\n* Language: hi\n"
    github.add_archive(
        sources.PRATHAM_BOOKS, {"hi/0001_nadi.md": book, "hi/README.md": "A list", "en/0001_river.md": book}
    )
    github.add_file(sources.XQUAD, "xquad.hi.json", squad("Hill", "\ufeffपहाड़ ऊँचा है।"))
    assert sources.hindi(tmp_path) == {
        "story 0": ["दिन था। धूप थी।"],
        "story 1": ["रात थी।"],
        "hi/0001_nadi.md": ["नदी बहती है।"],
        "Hill": ["पहाड़ ऊँचा है।"],
    }


def test_japanese_is_grouped_by_article_across_files(github, tmp_path):
    files = {
        "data/dev/jaquad_dev_0000.json": squad("川", "川は長い。\n水は冷たい。"),
        "data/train/jaquad_train_0000.json": squad("川", "橋がある。"),
    }
    github.add_archive(sources.JAQUAD, files)
    assert sources.japanese(tmp_path) == {"川": ["川は長い。水は冷たい。", "橋がある。"]}


def test_chinese_keeps_spaces_only_between_latin_words(github, tmp_path):
    github.add_file(sources.XQUAD, "xquad.zh.json", squad("Hill", "山高 300 米。"))
    for split, text in (("dev", "河叫 Long River 。"), ("trial", "水很冷。")):
        passages = [{"context_id": "0", "context_text": text, "qas": [], "title": "河"}]
        github.add_file(sources.CMRC, f"data/cmrc2018_{split}.json", json.dumps(passages))
    assert sources.chinese(tmp_path) == {"Hill": ["山高300米。"], "河": ["河叫Long River。", "水很冷。"]}


@pytest.mark.slow
def test_ukrainian_has_each_document_once(tmp_path):
    works = sources.ukrainian(tmp_path)
    assert 4e6 < sum(len(paragraph.encode()) for work in works.values() for paragraph in work) < 5e6


def test_python_is_cut_at_definitions_and_otherwise_untouched(tmp_path, monkeypatch, saved):
    code = "import os\n\n\n@cache\ndef f():\n\treturn  1\n\n\nclass A:\n    pass\n"
    for name in ("json/tool.py", "test/test_json.py", "site-packages/six.py"):
        saved(name, code)
    monkeypatch.setattr(sources.sysconfig, "get_path", lambda name: tmp_path)
    ((name, parts),) = sources.python(tmp_path).items()
    assert (name, len(parts), "\n".join(parts)) == ("json/tool.py", 3, code)


def test_parallel_text_is_aligned_by_line(github, tmp_path):
    for code in ("src.eng", "ref.deu", "ref.ukr", "ref.hin", "ref.jpn", "ref.zho-CN"):
        github.add_file(sources.NTREX, f"NTREX-128/newstest2019-{code}.txt", f"{code}\u2028one\r\n{code} two\r\n")
    first, second = sources.ntrex(tmp_path)
    assert (first["en"], second["zh"]) == ("src.eng\u2028one", "ref.zho-CN two")


def test_flores_is_also_the_other_domain(github, tmp_path):
    for code in ("eng_Latn", "deu_Latn", "ukr_Cyrl", "hin_Deva", "jpn_Jpan", "zho_Hans"):
        path = f"datasets/facebook/flores/flores200_dataset/devtest/{code}.devtest"
        github.add_file(sources.OPUS_TEST_SETS, path, "".join(f"{code}{i}\n" for i in range(1012)))
    prepare.prepare_parallel(tmp_path, "flores")
    other = read_documents(tmp_path / "corpora/uk/other.jsonl")
    assert len(other) == 100 and other[1] == " ".join(f"ukr_Cyrl{i}" for i in range(10, 20))
    assert len((tmp_path / "corpora/flores.jsonl").read_bytes().splitlines()) == 1012


def test_a_download_that_breaks_off_leaves_no_file(tmp_path, monkeypatch):
    def break_off(url, path):
        path.write_text("half")
        raise ConnectionError

    monkeypatch.setattr(sources, "urlretrieve", break_off)
    with pytest.raises(ConnectionError):
        sources.german(tmp_path)
    assert not list(filter(Path.is_file, tmp_path.rglob("*")))


def test_the_splits_share_no_work_and_no_passage_in_any_order(monkeypatch):
    monkeypatch.setattr(prepare, "TEST_BYTES", 10_000)
    shared = paragraphs("in every work", 1)
    works = {f"work {i}": shared + paragraphs(i, 30) for i in range(10)}
    train, test = prepare.split(works, prepare.CORPORA["de"])
    assert train and len(test) == 6 and shared[0] not in "".join(train)
    for own in works.values():
        assert not (own[1] in "".join(test) and any(one in "".join(train) for one in own))
    assert prepare.split(dict(reversed(works.items())), prepare.CORPORA["de"]) == (train, test)


def test_the_command_builds_a_language_once(github, tmp_path, monkeypatch):
    monkeypatch.setattr(prepare, "TEST_BYTES", 10_000)
    monkeypatch.setattr(sys, "argv", ["prepare.py", str(tmp_path), "--only", "de"])
    github.add_archive(sources.KLEXIKON, {f"data/raw/wiki/{i}.txt": "\n\n".join(paragraphs(i, 30)) for i in range(20)})
    prepare.main()
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "tokenizers/de")
    text = read_documents(tmp_path / "corpora/de/test.jsonl")[0]
    assert len(tokenizer) == 8192 and tokenizer.decode(tokenizer.encode(text)) == text
    written = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    prepare.main()
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == written


def asked(articles):
    """SQuAD's format, from each article's passages: a context, and its questions with their answers."""

    def paragraph(context, pairs):
        return {"context": context, "qas": [{"question": q, "answers": [{"text": a}] * 2} for q, a in pairs]}

    return json.dumps({"data": [{"paragraphs": [paragraph(*one) for one in article]} for article in articles]})


def questions_in(folder, name):
    prepare.prepare_questions(folder, name)
    return [json.loads(line) for line in (folder / f"tasks/{name}.jsonl").read_bytes().splitlines()]


def test_questions_are_chosen_by_their_english_and_from_every_article(github, tmp_path, monkeypatch):
    monkeypatch.setattr(prepare, "_ASKED_PASSAGES", 3)
    for code, long_answer, long_passage in (("en", "a b c d e", "x" * 901), ("de", "kurz", "kurz")):
        pairs = [(f"{code} 0", long_answer), *((f"{code} {i}", "yes") for i in (1, 2, 3))]
        first = [(long_passage, pairs), ("few", pairs[:3]), *((f"\ufeffA{i} ", pairs) for i in range(3))]
        github.add_file(sources.XQUAD, f"xquad.{code}.json", asked([first, [("B0", pairs)]]))
    assert questions_in(tmp_path, "questions-de") == [
        {"context": context, "question": f"de {i}", "answers": ["yes"]}
        for context in ("A0", "A1", "B0")
        for i in (1, 2, 3)
    ]


def test_a_japanese_passage_has_its_title_on_a_line_of_its_own(github, tmp_path):
    pairs = [("一", "川"), ("二", "川" * 13), ("三", "川"), ("三", "川"), ("四", "川")]
    article = [("川 [SEP] 短い", pairs), ("川 [SEP] " + "水" * 200, pairs)]
    github.add_file(sources.JGLUE, "datasets/jsquad-v1.3/valid-v1.3.json", asked([article]))
    rows = questions_in(tmp_path, "questions-ja")
    assert [(row["context"], row["question"]) for row in rows] == [("川\n" + "水" * 200, one) for one in "一三四"]


def test_every_repository_is_credited():
    credits = (Path(prepare.__file__).parent / "SOURCES.md").read_text("utf-8")
    repositories = [value for value in vars(sources).values() if isinstance(value, sources.Repository)]
    assert repositories and all(f"`{repository.name}`" in credits for repository in repositories)
