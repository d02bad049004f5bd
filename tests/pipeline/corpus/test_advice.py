"""Each refusal of a corpus gives advice, and a user who follows it gets their text."""

import gzip
import json
import os
import re
import shlex
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import running
from corpora import json_lines, table_text

from tokengraft.cli.runs import _overrides
from tokengraft.pipeline.audit.report import read_corpus
from tokengraft.pipeline.config.stages import CorpusSettings
from tokengraft.pipeline.config.workflow_file import build_workflow
from tokengraft.pipeline.corpus import read
from tokengraft.pipeline.corpus.build import build_corpus, build_parallel
from tokengraft.pipeline.corpus.folder import read_test
from tokengraft.pipeline.corpus.paths import anchored
from tokengraft.pipeline.corpus.readers import decoding, json_text, text_files
from tokengraft.pipeline.corpus.split import SPLITS
from tokengraft.pipeline.hub.repository import Pin
from tokengraft.pipeline.system.errors import InputError

TEXTS = [f"Це речення під номером {i}, і воно ціле." for i in range(5)]
LINES = "\n".join(TEXTS) + "\n"
RECORDS = json_lines({"text": text} for text in TEXTS)
ARRAY = json.dumps(TEXTS, indent=1)


def table(*header, **options):
    return table_text([header, *enumerate(TEXTS)], **options)


def parquet(**columns):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink)
    return sink.getvalue().to_pybytes()


def before_last(line):
    """RECORDS, with this in place of its last line."""
    return json_lines({"text": text} for text in TEXTS[:-1]) + line + "\n"


class User:
    """Builds the corpus of the folder `data`, and keeps the settings that they have added, as `--set` takes them."""

    def __init__(self, saved):
        self.save, self.settings = saved, ["corpus.train=data"]

    def texts(self, *settings):
        self.settings += settings
        workflow = build_workflow({"model": "tiny", "language": "uk"}, _overrides(self.settings, {}))
        corpus = anchored(workflow.corpus, Path.cwd())
        build_corpus(corpus, {str(Path("data").absolute()): Pin("data", None)}, 0, Path("out"))
        return sorted(text for split in SPLITS for text in read_test(Path("out"), split))

    def refused(self, advice, *settings):
        with pytest.raises(InputError, match=advice) as refusal:
            self.texts(*settings)
        return re.search(advice, str(refusal.value))


@pytest.fixture
def user(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return User(saved)


# The advice, then a file's name, its content, and its content once the advice is followed.
EDITS = {
    "replace the file": ("a.txt.gz", gzip.compress(LINES.encode())[:-9], gzip.compress(LINES.encode())),
    "write it again": ("a.parquet", parquet(text=TEXTS)[:-9], parquet(text=TEXTS)),
    "save the file as UTF-8": ("a.txt", LINES.encode("cp1251"), LINES),
    "not utf-16 text; save the file as UTF-8": ("a.txt", LINES.encode("utf-16") + b"\0\xd8a\0", LINES),
    "correct it, or if all": ("a.txt", LINES.encode() + b"\xff", LINES),
    "store them as text": ("a.parquet", parquet(text=[t.encode("cp1251") for t in TEXTS]), parquet(text=TEXTS)),
    "give text, JSON, CSV": ("a.txt", "", LINES),
    "give more text": ("a.txt", TEXTS[0], LINES),
    "cut it into several documents": ("a.jsonl", json.dumps({"text": LINES}), RECORDS),
    "write one whole object a line": ("a.jsonl", RECORDS[:-3], RECORDS),
    "not valid JSON .*; correct it": ("a.json", ARRAY.replace('",', '"', 1), ARRAY),
    "flatten it": ("a.jsonl", before_last("[" * 100_000), RECORDS),
    "surrogate pair.*; remove it": ("a.jsonl", RECORDS.replace("ціле", "ціле\\ud83d"), RECORDS),
    "make it a string": ("a.jsonl", before_last(json.dumps({"text": [TEXTS[-1]]})), RECORDS),
    "no column 'text'.*; add it": ("a.jsonl", before_last('{"id": 4}'), RECORDS),
    "only '№'; add it, or remove the record": ("a.csv", table("№", "Текст") + "Разом", table("№", "Текст")),
    "no column of text among '№'": ("a.csv", "№,Текст\n1,\n2,\n3,", table("№", "text")),
    "not a role with text": (
        "a.jsonl",
        json_lines({"id": "a", "conversations": [{"value": text}]} for text in TEXTS),
        json_lines({"id": "a", "conversations": [{"role": "user", "content": text}]} for text in TEXTS),
    ),
    "add one named text": ("a.jsonl", '{"id": 1}\n{"id": 2}', RECORDS),
    "give each a `role` and a `content`": (
        "a.jsonl",
        before_last(json.dumps({"messages": [{"role": "user", "text": TEXTS[-1]}]})),
        before_last(json.dumps({"messages": [{"role": "user", "content": TEXTS[-1]}]})),
    ),
    "name its fields as in the other records": (
        "a.jsonl",
        json_lines([*({"prompt": text, "completion": ""} for text in TEXTS[:-1]), {"q": TEXTS[-1], "a": ""}]),
        json_lines({"prompt": text, "completion": ""} for text in TEXTS),
    ),
    "rename all but one": ("a.csv", table("Text", "text"), table("id", "text")),
    "quote text that holds the separator": ("a.csv", table("id", "text").replace('"', ""), table("id", "text")),
    "close the quotation": ("a.csv", table("id", "text").replace('."', ".", 1), table("id", "text")),
    "replace the tabs in its text by spaces": (
        "a.tsv",
        table("id", "text", delimiter="\t").replace(" 4,", '\t"4",'),
        table("id", "text", delimiter="\t"),
    ),
}


@pytest.mark.parametrize("advice", EDITS)
def test_a_file_that_is_mended_as_advised_is_read(user, advice):
    name, broken, mended = EDITS[advice]
    user.save(f"data/{name}", broken)
    user.refused(advice)
    user.save(f"data/{name}", mended)
    assert user.texts() == TEXTS


@pytest.mark.parametrize("advice", EDITS)
def test_skipping_is_offered_only_where_it_skips(user, advice):
    name, broken, _ = EDITS[advice]
    user.save(f"data/{name}", broken)
    user.save("data/more.txt", LINES)
    refusals = []
    for skips in ("false", "true"):
        try:
            user.texts(f"corpus.skip_broken={skips}")
        except InputError as error:
            refusals.append(str(error))
    assert (len(refusals) == 1) == any("corpus.skip_broken: true" in refusal for refusal in refusals)


# The advice, then a file's name and content, the setting that was refused, and the one that follows the advice.
SETTINGS = {
    "set corpus.encoding .such as cp1251": ("a.txt", LINES.encode("cp1251"), "seed=0", "corpus.encoding=cp1251"),
    "NUL bytes.* or utf-16-le": ("a.txt", LINES.encode("utf-16-le"), "seed=0", "corpus.encoding=utf-16-le"),
    "use a name such as utf-8": ("a.txt", LINES, "corpus.encoding=unicode8", "corpus.encoding=utf-8"),
    "set corpus.documents to line": ("a.txt", LINES, "corpus.documents=file", "corpus.documents=line"),
    "within corpus.max_mb.*; raise that": ("a.txt", LINES, "corpus.max_mb=0.00001", "corpus.max_mb=1"),
    "does not exist; check the path": ("a.txt", LINES, "corpus.train=date", "corpus.train=data"),
    "download the file": ("a.txt", LINES, "corpus.train=file:///data/a.txt", "corpus.train=data/a.txt"),
    "one or several of 'id', 'body'": ("a.csv", table("id", "body"), "corpus.column=words", "corpus.column=body"),
    "name other columns with corpus.column": (
        "a.jsonl",
        json_lines({"text": [1], "body": text} for text in TEXTS),
        "seed=0",
        "corpus.column=body",
    ),
    "empty only in its first records, name it": (
        "a.jsonl",
        json_lines({"body": text} for text in [None] * 150 + TEXTS),
        "seed=0",
        "corpus.column=body",
    ),
}


@pytest.mark.parametrize("advice", SETTINGS)
def test_a_setting_that_is_changed_as_advised_gives_the_text(user, advice):
    name, content, refused, advised = SETTINGS[advice]
    user.save(f"data/{name}", content)
    user.refused(advice, refused)
    assert user.texts(advised) == TEXTS


@pytest.mark.parametrize("names", [("Запит", "Відповідь"), ("a, b", "#1: [c]"), ("no", "null"), ("1.10", "two words")])
def test_advised_columns_can_be_pasted_and_lose_no_field(user, names):
    path = user.save("data/a.jsonl", json_lines(dict(zip(names, (t, t.upper()), strict=True)) for t in TEXTS))
    whole = [f"{text}\n\n{text.upper()}" for text in TEXTS]
    pasted = user.refused(r"set corpus\.column to (\[.*?\]) to read them all")[1]
    assert user.texts(f"corpus.column={pasted}") == whole
    with pytest.raises(InputError) as refusal:
        read_corpus([str(path)])
    flags = shlex.split(re.search("give (.*) to read them all", str(refusal.value))[1])
    assert set(flags[::2]) == {"--column"} and read_corpus([str(path)], flags[1::2]) == whole


def test_the_command_prints_advice_that_it_then_takes(user, source_folder):
    user.save("data/a.jsonl", json_lines({"a, b": text, "[c]": text.upper()} for text in TEXTS))
    command = ("run", "--model", source_folder, "--language=uk", "--corpus=data", "--name=a", "--until=corpus")
    refusal = running.invoke(*command)
    assert refusal.exit_code == 2 and "Traceback" not in refusal.stderr
    pasted = re.search(r"set corpus\.column to (\[.*\]) to read them all", " ".join(refusal.stderr.split()))[1]
    assert running.invoke(*command, "--set", f"corpus.column={pasted}").exit_code == 0
    assert set(read_test(Path("outputs/runs/a/corpus"))) < {f"{text}\n\n{text.upper()}" for text in TEXTS}


def test_a_mistyped_column_among_several_is_corrected_and_never_left_out(user):
    user.save("data/a.jsonl", json_lines({"instruction": text, "output": "так"} for text in TEXTS))
    pasted = user.refused(r"set corpus\.column to (\[.*?\])", "corpus.column=[instruction, ouptut]")[1]
    assert user.texts(f"corpus.column={pasted}") == [f"{text}\n\nтак" for text in TEXTS]


def test_columns_that_differ_between_records_or_files_are_all_read_as_advised(user):
    user.save("data/a.jsonl", json_lines([{"review": TEXTS[0]}] * 150 + [{"note": text} for text in TEXTS[1:3]]))
    pasted = user.refused(r"set corpus\.column to (\[.*?\])")[1]
    user.save("data/b.jsonl", json_lines({"id": 1, "text": text} for text in TEXTS[3:]))
    pasted = user.refused(
        r"if other files have that column, set corpus\.column to (\[.*?\])", f"corpus.column={pasted}"
    )
    assert user.texts(f"corpus.column={pasted[1]}") == TEXTS


def test_a_field_that_is_left_out_is_warned_of_with_columns_that_read_it(user, caplog):
    user.save("data/a.jsonl", json_lines({"prompt": t, "reasoning": t.upper(), "answer": "так"} for t in TEXTS))
    user.texts()
    pasted = re.search(r"without the text in 'reasoning'.* set corpus\.column to (\[.*?\])", caplog.text)[1]
    assert user.texts(f"corpus.column={pasted}") == [f"{text}\n\n{text.upper()}\n\nтак" for text in TEXTS]


@pytest.mark.parametrize(
    "record",
    [
        lambda text: {"id": 1, "instruction": text, "відповідь": "так"},
        lambda text: {"Q": text, "A": "так"},
        lambda text: {"data": {"instruction": text, "output": "так"}},
        lambda text: {"question": text, "choices": ["так"], "answer": None},
        lambda text: {"question": text, "answers": {"text": ["так"], "answer_start": [0]}},
    ],
)
def test_what_goes_with_a_request_is_never_left_out_in_silence(user, caplog, record):
    user.save("data/a.jsonl", json_lines(map(record, TEXTS)))
    user.texts()
    pasted = re.search(r"without the text in .* set corpus\.column to (\[.*?\])", caplog.text)[1]
    assert user.texts(f"corpus.column={pasted}") == [f"{text}\n\nтак" for text in TEXTS]


def test_columns_advised_for_questions_include_their_short_answers(user):
    user.save("data/a.jsonl", json_lines({"context": t, "question": t, "answers": {"text": ["так"]}} for t in TEXTS))
    pasted = user.refused(r"set corpus\.column to (\[.*?\]) to read them all")[1]
    assert user.texts(f"corpus.column={pasted}") == [f"{text}\n\n{text}\n\nтак" for text in TEXTS]


def test_a_pipe_is_read_once_it_is_saved_to_a_file(user):
    os.mkfifo("pipe")
    user.refused("save its text to a file", "corpus.train=pipe")
    assert user.texts(f"corpus.train={user.save('a.txt', LINES)}") == TEXTS


def test_lines_are_not_advised_where_they_would_not_help(user):
    user.save("data/a.txt", " ".join(TEXTS))
    for unit in ("auto", "line", "file"):
        user.refused("takes 3; give more text, or cut it into several documents", f"corpus.documents={unit}")


def test_files_that_are_not_text_can_be_left_out_with_a_glob(user):
    user.save("data/a.txt", LINES)
    user.save("data/b.pdf", "%PDF")
    user.refused("leave it out of corpus.train with a glob")
    assert user.texts("corpus.train=data/*.txt") == TEXTS


def test_a_saved_dataset_is_read_from_the_folder_of_a_split(user):
    parts = {name: datasets.Dataset.from_dict({"text": TEXTS}) for name in ("first", "second")}
    datasets.DatasetDict(parts).save_to_disk("data")
    split = user.refused(r"set corpus\.train to the folder of one of \['(\w+)'")[1]
    assert user.texts(f"corpus.train=data/{split}") == TEXTS


def test_a_dataset_that_cannot_be_read_gives_way_to_another_split_or_local_text(user):
    user.save("data/train.jsonl", RECORDS)
    user.refused("check its config and split, or give local text", "corpus.train={dataset: ./data, split: dev}")
    assert user.texts("corpus.train={dataset: ./data, split: train}") == user.texts("corpus.train=data") == TEXTS


def test_advice_about_the_test_text_works(user):
    user.save("data/a.txt", "\n".join(TEXTS[:3]))
    user.save("test.txt", "\n\n")
    user.refused("give it documents, or leave it out", "corpus.test=test.txt")
    user.save("test.txt", "\n".join(TEXTS[:3]))
    user.refused("add documents that are not in it")
    user.save("data/a.txt", LINES)
    assert user.texts() == TEXTS


def test_train_is_moved_under_a_language_as_advised(user):
    user.save("data/a.txt", "\n".join(TEXTS[:3]))
    user.save("de.txt", "eins\nzwei\ndrei")
    user.refused(r"move corpus\.train to corpus\.languages\.NAME\.train", "corpus.languages.de=de.txt")
    user.settings.remove("corpus.train=data")
    assert user.texts("corpus.languages.uk.train=data") == ["drei", "eins", "zwei", *TEXTS[:3]]


def test_advice_about_sentence_pairs_works(saved, tmp_path):
    def pairs(content, **columns):
        settings = CorpusSettings(parallel={"path": str(saved("pairs.json", content)), **columns})
        return build_parallel(settings, "uk", tmp_path / "out")["pairs"]

    with pytest.raises(InputError, match=r"write an object with the keys \['en', 'uk'\]"):
        pairs('["one", "один"]')
    assert pairs('[{"en": "one", "uk": "один"}]') == 1
    with pytest.raises(InputError, match=r"corpus\.parallel\.target to one of 'en', 'ua'"):
        pairs('[{"en": "one", "ua": "один"}]')
    assert pairs('[{"en": "one", "ua": "один"}]', target="ua") == 1


@pytest.mark.parametrize(
    ("advice", "name", "long", "short"),
    [
        ("write shorter documents, one a line", "a.txt", " ".join(TEXTS), LINES),
        ("write shorter records, as JSON Lines", "a.json", json.dumps({"data": TEXTS}, indent=1), RECORDS),
        ("several <doc> elements", "a.txt", f"<doc>\n{LINES}</doc>", "".join(f"<doc>{t}</doc>\n" for t in TEXTS)),
        ("cut it into parts", "a.parquet", parquet(text=[LINES]), parquet(text=TEXTS)),
    ],
    ids=lambda value: str(value)[:20],
)
def test_records_over_a_limit_are_read_once_cut_as_advised(user, monkeypatch, advice, name, long, short):
    for module in (decoding, json_text, text_files):
        monkeypatch.setattr(module, "LONGEST_RECORD", 100)
    monkeypatch.setattr(json_text, "_CHUNK", 64)
    monkeypatch.setattr(read, "LARGEST_DOCUMENT_MB", 0.0001)
    user.save(f"data/{name}", long)
    user.refused(advice)
    user.save(f"data/{name}", short)
    assert user.texts() == TEXTS
