"""Every container gives back the text that went into it, and what cannot be read is refused with its place."""

import bz2
import contextvars
import csv
import gzip
import json
import lzma
import tempfile
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import zstandard
from corpora import documents_in, json_lines, table_text
from hypothesis import given
from hypothesis import strategies as st

from tokengraft.pipeline.config.stages import CorpusSettings
from tokengraft.pipeline.corpus import read
from tokengraft.pipeline.corpus.paths import anchored, expand, sources_of
from tokengraft.pipeline.corpus.read import read_columns, read_documents
from tokengraft.pipeline.corpus.readers import arrow_tables, decoding, json_text, text_files
from tokengraft.pipeline.corpus.readers.records import Tally
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.progress import listener

AWKWARD = [
    'Привіт, світе; "так" | ні',
    "007",
    "NA",
    "null",
    "2024-01-02",
    "1.50",
    '"Quoted" at the start',
    "  indented, with a trailing space ",
    "<|endoftext|> and <s> stay text",
    "a\u2028line\x85separator\x0cand e\u0301\u00a0\x00",
]
PLAIN = ["The first document, with a comma.", "The second one; it differs.", "Le troisième est ici."]
SHORT_FIRST = ["A short one", *PLAIN[1:]]
PACKERS = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, ".zst": zstandard.compress}


def numbered(documents, header=("id", "text")):
    return [header, *enumerate(documents)]


WRITERS = {
    "lines.jsonl": lambda texts: json_lines({"id": i, "text": text} for i, text in enumerate(texts)),
    "lines.json": lambda texts: json_lines({" TEXT": text} for text in texts),
    "array.jsonl": lambda texts: json.dumps([{"text": text} for text in texts], indent=1),
    "strings.json": json.dumps,
    "wrapped.json": lambda texts: json.dumps({"version": 1, "data": [{"text": text} for text in texts]}, indent=1),
    "columns.json": lambda texts: json.dumps(
        {"id": dict(enumerate(range(len(texts)))), "text": dict(enumerate(texts))}
    ),
    "unnamed": lambda texts: json_lines({"text": text} for text in texts),
    "comma.csv": lambda texts: table_text(numbered(texts)),
    "semicolon.csv": lambda texts: "Export, May\n\n" + table_text(numbered(texts, ("ID", "Text ")), delimiter=";"),
    "excel.csv": lambda texts: "sep=|\n" + table_text(numbered(texts), delimiter="|", quoting=csv.QUOTE_ALL),
    "single.csv": lambda texts: table_text([text] for text in ["text", *texts]),
    "quoted.tsv": lambda texts: table_text(numbered(texts), delimiter="\t"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_text_is_never_retyped(saved, name):
    assert documents_in(saved(name, WRITERS[name](AWKWARD))) == AWKWARD


letters = st.one_of(st.sampled_from(',;|\t"\n \\{[1a'), st.characters(codec="utf-8", exclude_characters="\r\0\ufeff"))
corpora = st.lists(st.text(letters, min_size=1, max_size=30).filter(str.strip), min_size=2, max_size=8)


@given(corpora, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]), st.sampled_from(["\n", "\r\n", "\r"]))
def test_any_text_survives_any_container_mark_and_line_end(texts, encoding, line_end):
    with tempfile.TemporaryDirectory() as folder:
        for name, write in WRITERS.items():
            path = Path(folder) / name
            path.write_bytes(write(texts).replace("\r\n", "\n").replace("\n", line_end).encode(encoding))
            assert documents_in(path) == texts, name


@given(st.sampled_from(list(WRITERS)), st.integers(0, 400), st.integers(0, 40), st.binary(max_size=6))
def test_damaged_files_are_read_or_refused_but_never_crash(name, place, lost, inserted):
    whole = WRITERS[name](AWKWARD).encode()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / name
        path.write_bytes(whole[:place] + inserted + whole[place + lost :])
        try:
            assert all(text.encode() for text in documents_in(path))
        except InputError as error:
            assert str(path) in str(error) and "\n" not in str(error)


@pytest.mark.parametrize("suffix", PACKERS)
def test_compressed_files_are_read_whole_or_refused(saved, suffix):
    text = WRITERS["lines.jsonl"](AWKWARD).encode()
    packed = PACKERS[suffix](text)
    assert documents_in(saved(f"a.jsonl{suffix}", packed + packed)) == AWKWARD * 2
    with pytest.raises(InputError, match="if it is compressed, unpack it"):
        documents_in(saved("no-suffix.jsonl", packed))
    with pytest.raises(InputError, match=f"rename it if it is no {suffix}"):
        documents_in(saved(f"unpacked.jsonl{suffix}", text))
    with pytest.raises(InputError, match="could not be read"):
        documents_in(saved(f"cut.jsonl{suffix}", packed[:-12]))


def test_a_zstd_file_may_begin_as_pzstd_writes_it(saved):
    skippable_frame = b"\x50\x2a\x4d\x18\x04\0\0\0size"
    assert documents_in(saved("a.txt.zst", skippable_frame + zstandard.compress(b"text"))) == ["text"]


def test_parquet_arrow_and_saved_datasets(tmp_path, saved):
    table = pa.table({"id": range(len(AWKWARD) + 1), "Text": [*AWKWARD, None]})
    pq.write_table(table, tmp_path / "a [1].parquet")
    pyarrow.feather.write_feather(table, tmp_path / "b.arrow")
    packed = saved("c.parquet.gz", gzip.compress((tmp_path / "a [1].parquet").read_bytes()))
    renamed = saved("part-0", (tmp_path / "a [1].parquet").read_bytes())
    splits = {"train": datasets.Dataset(table), "test": datasets.Dataset.from_dict({"text": ["held out"]})}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    for path in (tmp_path / "a [1].parquet", tmp_path / "b.arrow", packed, renamed, tmp_path / "saved"):
        assert documents_in(path) == AWKWARD
    assert documents_in(tmp_path / "saved", "corpus.test") == ["held out"]
    with pytest.raises(InputError, match="row 1 holds a value of type int"):
        documents_in(renamed, column="id")
    with pytest.raises(InputError, match="not a whole Parquet file"):
        documents_in(saved("cut.parquet", renamed.read_bytes()[:-20]))


def test_a_large_file_reports_its_progress_to_the_end(saved, tmp_path, monkeypatch):
    for module in (decoding, arrow_tables):
        monkeypatch.setattr(module, "LARGE_FILE_BYTES", 100)
    pq.write_table(pa.table({"text": PLAIN * 200}), tmp_path / "a.parquet")
    for path in (saved("a.txt", "\n".join(PLAIN * 200)), tmp_path / "a.parquet"):
        reports = {}
        context = contextvars.copy_context()
        context.run(listener.set, lambda activity, done, total, seen=reports: seen.update({activity: done / total}))
        assert context.run(documents_in, path) == PLAIN * 200
        assert reports == {"reading files": 1, f"reading {path.name}": 1}


def test_json_numbers_keep_their_spelling(saved):
    assert documents_in(saved("a.jsonl", '{"text": 1.50}\n{"text": 1E3}\n{"text": NaN}')) == ["1.50", "1E3"]


def test_a_json_array_may_hold_what_strict_json_forbids(saved):
    path = saved("a.json", '[{"text": "a\traw tab", "score": NaN}, {"text": 1E3}]\n\ufeff[{"text": "joined"}]')
    assert documents_in(path) == ["a\traw tab", "1E3", "joined"]


@pytest.mark.parametrize("chunk", [1, 7])
def test_a_json_array_is_streamed_across_chunks(saved, monkeypatch, chunk):
    monkeypatch.setattr(json_text, "_CHUNK", chunk)
    records = [{"ok": False, "n": -1.5e3, "text": text} for text in AWKWARD]
    assert documents_in(saved("a.json", json.dumps(records, indent=1))) == AWKWARD
    with pytest.raises(InputError, match="line 15 is not valid JSON"):
        documents_in(saved("b.json", json.dumps(records, indent=1).replace('"NA"', "NA")))


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("raw.tsv", 'id\ttext\n1\t"Yes"\n2\t"No," he said\n', ['"Yes"', '"No," he said']),
        ("bare.tsv", 'id\ttext\n1\t"Yes"\n2\tHe said "no"\n', ['"Yes"', 'He said "no"']),
        ("unquoted.csv", "text\n" + "\n".join(PLAIN), PLAIN),
        ("headless.csv", "\n".join(PLAIN), PLAIN),
        ("headless.tsv", table_text(enumerate(PLAIN), delimiter="\t"), PLAIN),
        ("labels.csv", table_text([("type", "review"), *(("text", text) for text in PLAIN)]), PLAIN),
        ("groups.csv", "Who,What,\n" + table_text([("id", "review", "stars"), *((1, t, 5) for t in PLAIN)]), PLAIN),
        ("ids.csv", table_text(zip(("s1", "s2", "s3"), SHORT_FIRST, strict=True)), SHORT_FIRST),
        ("years.csv", table_text(zip((2024, 2023, 1999), SHORT_FIRST, strict=True)), SHORT_FIRST),
        ("error.csv", table_text(zip(("#DIV/0!", 2, 3), PLAIN, strict=True)), PLAIN),
        ("pandas.csv", table_text([("", "review"), *enumerate(PLAIN)]), PLAIN),
        ("padded.csv", 'id, text\n1, "One, two"\n,\n\n2, Three\nid, text\n3, Four', ["One, two", "Three", "Four"]),
        ("usual.jsonl", json_lines({"title": "A title of some length", "body": text} for text in PLAIN), PLAIN),
        ("nested.jsonl", json_lines({"url": "http://a.b/some/long/path", "a": {"b": t}} for t in PLAIN), PLAIN),
        ("joined.jsonl", '\ufeff{"text": "a"}\n\n\ufeff{"Text": "b"}\n', ["a", "b"]),
    ],
)
def test_the_text_is_found_where_that_is_clear(saved, name, content, expected):
    assert documents_in(saved(name, content)) == expected


def test_an_unclear_column_lists_the_candidates_and_the_setting(saved):
    path = saved("a.csv", table_text([("id", "summary", "review"), *((1, t, t.upper()) for t in PLAIN)]))
    with pytest.raises(InputError, match=r"set corpus\.column to \[summary, review\] to read them all"):
        documents_in(path)
    assert documents_in(path, column="Summary") == documents_in(path, column=2) == PLAIN
    with pytest.raises(InputError, match=r"no column 'text'; set corpus\.column to one or several of 'id', 'summary'"):
        documents_in(path, column="text")
    with pytest.raises(InputError, match="2 columns named 'text'"):
        documents_in(saved("b.csv", "text,Text\na,b\n"))


def test_a_file_with_only_a_text_column_is_read_whatever_the_setting(saved, caplog):
    assert documents_in(saved("a.jsonl", '{"text": "a"}'), column="body") == ["a"]
    assert "no column 'body'" in caplog.text


def test_named_columns(saved):
    nested = saved("a.jsonl", json_lines([{"translation": {"en": "one", "de": "eins"}}]))
    for path in (nested, saved("a.tsv", "DE\ten\neins\tone\n")):
        assert list(read_columns(path, ["en", "de"], "utf-8")) == [["one", "eins"]]


def test_a_legacy_encoding_is_refused_until_it_is_named_and_spares_utf8_files(saved):
    legacy = saved("a.txt", "one\nПривіт, світе\n".encode("cp1251"))
    with pytest.raises(InputError, match=r"a\.txt, line 2 holds the byte 0xCF.*corpus\.encoding"):
        documents_in(legacy)
    for path in (legacy, saved("b.txt", "one\nПривіт, світе\n")):
        assert documents_in(path, encoding="cp1251") == ["one", "Привіт, світе"]
    unmarked = saved("c.txt", "plain words\n".encode("utf-16-le"))
    with pytest.raises(InputError, match=r"NUL bytes.*utf-16-le"):
        documents_in(unmarked, skip_broken=True)
    assert documents_in(unmarked, encoding="utf-16-le") == ["plain words"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("cut.jsonl", '{"text": "a"}\n\n{"text": "x\n{"text": "b"}\n'),
        ("missing.jsonl", '{"text": "a"}\n\n{"id": 1}\n{"text": "b"}\n'),
        ("list.jsonl", '{"text": "a"}\n\n{"text": ["x"]}\n{"text": "b"}\n'),
        ("half.jsonl", '{"text": "a"}\n\n{"text": "\\ud83d"}\n{"text": "b"}\n'),
        ("deep.jsonl", '{"text": "a"}\n\n' + "[" * 100_000 + '\n{"text": "b"}\n'),
        ("item.json", '[\n"a",\ntrue,\n"b"]'),
        ("wide.csv", "id,text\n1,a\n2,x,y\n3,b\n"),
        ("quote.csv", 'id,text\n1,a\n2,"x" y\n3,b\n'),
        ("byte.txt", b"a\n\n\xff\nb\n"),
    ],
    ids=lambda value: value[:12],
)
def test_a_broken_record_is_reported_with_its_line_or_skipped_and_counted(saved, name, content):
    path = saved(name, content)
    with pytest.raises(InputError, match=rf"{name}, line 3 .*corpus\.skip_broken"):
        documents_in(path)
    tally = Tally(skip_broken=True)
    assert list(filter(None, read_documents([path], CorpusSettings(), tally))) == ["a", "b"]
    assert tally.dropped["broken"] == 1


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'id,text\n1,"open\n2,b\n'),
        *(("a.json", f'[\n"a"{end}') for end in (' "b"]', "", ",", ",,1]", "]]")),
    ],
)
def test_damage_that_hides_later_records_is_never_skipped(saved, name, content):
    with pytest.raises(InputError, match="line 2"):
        documents_in(saved(name, content), skip_broken=True)


def test_limits_are_refused_by_line(saved, monkeypatch):
    monkeypatch.setattr(read, "LARGEST_DOCUMENT_MB", 0.0001)
    with pytest.raises(InputError, match="line 2 holds a document of"):
        documents_in(saved("a.txt", "a\n" + "x" * 101))
    for module in (decoding, json_text, text_files):
        monkeypatch.setattr(module, "LONGEST_RECORD", 50)
    monkeypatch.setattr(json_text, "_CHUNK", 8)
    for path, unit in [
        (saved("b.txt", "x" * 60), "line"),
        (saved("c.txt", "x\n" * 60), "file"),
        (saved("d.json", json.dumps(["x" * 500])), "auto"),
    ]:
        with pytest.raises(InputError, match="line 1 starts a record of over 50"):
            documents_in(path, documents=unit)


def test_plain_text_by_line_paragraph_or_file(saved, tmp_path):
    paragraphs = [f"Paragraph {i} is\n  wrapped." for i in range(6)]
    path = saved("a.txt", "\n\n".join(paragraphs) + "\n")
    assert documents_in(path) == paragraphs
    assert documents_in(path, documents="line") == [line for text in paragraphs for line in text.split("\n")]
    assert documents_in(path, documents="file") == [path.read_text()]
    assert documents_in(saved("stray.txt", "\n".join([*AWKWARD[:4], "", *AWKWARD[4:], ""]))) == AWKWARD
    for i in range(20):
        saved(f"articles/{i:02}.txt", f"Title {i}\nBody\n")
        saved(f"shards/{i:02}.txt", "A sentence.\n" * 100)
    assert documents_in(tmp_path / "articles") == [f"Title {i}\nBody\n" for i in range(20)]
    assert len(documents_in(tmp_path / "shards")) == 2000


def test_a_source_tree_gives_its_files_whole_and_no_clutter(saved, tmp_path):
    sources = [saved(f"tree/src/{name}.py", f"def {name}():\n\n    pass\n").read_text() for name in "abc"]
    for name in (".git/HEAD", "node_modules/x.js", "logo.png", "package.json", "env/pyvenv.cfg", "env/x.py"):
        saved(f"tree/{name}", "{}")
    saved("tree/a.out", b"\x7fELF\0\0")
    (tmp_path / "tree/src/loop").symlink_to(tmp_path / "tree")
    assert documents_in(tmp_path / "tree") == sources


def test_a_data_folder_gives_its_data_and_not_its_readme(saved, tmp_path):
    for name in ("README.md", "LICENSE", "get.py", "clean.py"):
        saved(f"data/{name}", "about")
    saved("data/a.jsonl", WRITERS["lines.jsonl"](PLAIN))
    assert documents_in(tmp_path / "data") == PLAIN
    saved("data/b.docx", "PK")
    with pytest.raises(InputError, match=r"b\.docx is not text"):
        documents_in(tmp_path / "data")


def test_paths_are_anchored_as_they_were_meant(saved, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    file = saved("work [1]/data/a.txt", "text")
    languages = {"de": {"train": ["data\\*.txt", {"dataset": "org/name"}], "test": "~/b.txt"}}
    settings = anchored(
        CorpusSettings(languages=languages, retain={"dataset": "./data"}, parallel="p"), file.parents[1]
    )
    sources = sources_of(settings)
    pattern, hub = sources["corpus.languages.de.train"]
    assert expand(pattern, "key") == [file]
    assert (hub.dataset, sources["corpus.retain"][0].dataset) == ("org/name", str(file.parent))
    assert sources["corpus.languages.de.test"] == [str(tmp_path / "b.txt")]
    assert settings.parallel.path == str(file.parents[1] / "p")


def test_missing_and_empty_paths_are_refused(saved, tmp_path):
    for pattern, cause in [(tmp_path / "*.txt", "does not exist"), (saved("a.csv", ""), "is empty"), ("x" * 999, "")]:
        with pytest.raises(InputError, match=rf"corpus\.train names .*{cause}"):
            expand(str(pattern), "corpus.train")


def test_parquet_under_the_name_that_pandas_gives_it_is_read(tmp_path):
    pq.write_table(pa.table({"text": ["кіт бачить місто"]}), tmp_path / "df.parquet.gzip", compression="gzip")
    assert documents_in(tmp_path / "df.parquet.gzip") == ["кіт бачить місто"]


def test_a_first_row_of_words_above_numbers_is_no_second_header(saved):
    rows = "".join(f"It was fine on day {day},{day}\n" for day in range(1, 7))
    assert documents_in(saved("a.csv", f"review,stars\nGreat,five\n{rows}"))[0] == "Great"
