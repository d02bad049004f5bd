"""The corpus stage: splits, counts, languages, conversations and datasets."""

import gzip
import json
import random
from collections import Counter

import datasets
import huggingface_hub.constants
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tokengraft.pipeline.config.stages import CorpusSettings
from tokengraft.pipeline.corpus import folder, split
from tokengraft.pipeline.corpus.build import build_corpus, build_parallel, write_generated
from tokengraft.pipeline.corpus.folder import read_test, read_test_by_language, read_texts, stream_training
from tokengraft.pipeline.corpus.read import WIKIPEDIA, wikipedia
from tokengraft.pipeline.corpus.split import SPLITS
from tokengraft.pipeline.hub.repository import Pin, pin_dataset
from tokengraft.pipeline.system.errors import InputError


def prose(count, seed=0, words=30):
    rng = random.Random(seed)
    return [" ".join("".join(rng.choices("abcdefgh", k=5)) for _ in range(words)) for _ in range(count)]


@pytest.fixture
def jsonl(tmp_path):
    def save(name, records):
        lines = (json.dumps(record if isinstance(record, dict) else {"text": record}) for record in records)
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
        return str(tmp_path / f"{name}.jsonl")

    return save


def splits_in(folder):
    return {name: pq.read_table(folder / f"{name}.parquet")["text"].to_pylist() for name in SPLITS}


def bytes_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_splits_are_disjoint_and_counted(jsonl, tmp_path, caplog):
    texts = prose(300)
    settings = CorpusSettings(train=jsonl("a", [*texts, *texts[:50], texts[0] + "\n", None, " "]))
    report = build_corpus(settings, {}, 0, tmp_path / "0")
    splits = splits_in(tmp_path / "0")
    assert sorted(text for part in splits.values() for text in part) == sorted(texts)
    assert [report[name]["documents"] for name in SPLITS] == [len(splits[name]) for name in SPLITS]
    assert len(splits["validation"]) == 24 and 5 < len(splits["test"]) < 25
    assert report["train"]["bytes"] == len(splits["train"]) * len(texts[0])
    assert (report["dropped"]["duplicate"], report["dropped"]["empty"]) == (51, 2)
    assert not caplog.records


def test_no_corpus_settings_train_on_what_others_test(jsonl, tmp_path, monkeypatch):
    monkeypatch.setattr(split, "_MOST_HELD_OUT", 30)  # so that the largest has reserved documents to spare
    texts = prose(2000)
    whole, part = jsonl("whole", texts), jsonl("part", texts[100:220])
    variants = [
        ({"train": whole}, 0),
        ({"train": whole}, 1),
        ({"train": whole, "max_mb": 0.03}, 2),
        ({"train": part}, 0),
        ({"train": whole, "test": jsonl("test", prose(3, seed=1))}, 0),
        ({"languages": {"de": part, "uk": jsonl("other", texts[300:700])}}, 0),
    ]
    reports = [
        build_corpus(CorpusSettings(**own), {}, seed, tmp_path / str(i)) for i, (own, seed) in enumerate(variants)
    ]
    trained, tested = ({t for i in range(6) for t in splits_in(tmp_path / str(i))[name]} for name in ("train", "test"))
    assert len(tested) > 40 and not tested & trained
    assert bytes_in(tmp_path / "0") == bytes_in(tmp_path / "1")
    assert sum(reports[0][name]["documents"] for name in SPLITS) == 2000 - reports[0]["dropped"]["reserved"] < 2000


def test_three_documents_fill_the_splits_however_many_are_reserved(jsonl, tmp_path):
    build_corpus(CorpusSettings(train=jsonl("a", prose(200))), {}, 0, tmp_path / "all")
    known = splits_in(tmp_path / "all")
    for count in range(4):
        texts = [*known["test"][:count], *known["train"][count:3]]
        build_corpus(CorpusSettings(train=jsonl("b", texts)), {}, 0, tmp_path / str(count))
        assert [len(part) for part in splits_in(tmp_path / str(count)).values()] == [1, 1, 1]


@pytest.mark.slow
def test_the_files_do_not_depend_on_container_order_or_memory(jsonl, tmp_path, monkeypatch):
    """A tokenizer can only be reproducible if its text always comes in the same order."""
    monkeypatch.setattr(folder, "GROUP_BYTES", 5000)
    texts = prose(1500)
    build_corpus(CorpusSettings(train=jsonl("a", texts)), {}, 0, tmp_path / "whole")
    (tmp_path / "z.txt.gz").write_bytes(gzip.compress("\r\n".join(texts[:700][::-1]).encode("utf-16")))
    pq.write_table(pa.table({"content": texts[600:] + [texts[5]] * 500}), tmp_path / "b.parquet")
    monkeypatch.setattr(split, "_IN_MEMORY_BYTES", 4000)  # so that it sorts on disk, more than one level deep
    monkeypatch.setattr(split, "GROUP_BYTES", 2000)
    parts = CorpusSettings(train=[str(tmp_path / "z.txt.gz"), str(tmp_path / "b.parquet")])
    assert build_corpus(parts, {}, 0, tmp_path / "parts")["dropped"]["duplicate"] == 600
    assert bytes_in(tmp_path / "parts") == bytes_in(tmp_path / "whole")
    assert sorted(bytes_in(tmp_path / "parts")) == sorted(f"{name}.parquet" for name in SPLITS)


def test_a_given_test_set_keeps_its_order_and_leaves_training(jsonl, tmp_path, caplog):
    texts, test = prose(100), prose(10, seed=1)
    settings = CorpusSettings(train=jsonl("a", texts), test=jsonl("b", [*test, texts[3], test[0]]))
    assert build_corpus(settings, {}, 0, tmp_path / "out")["dropped"]["also_in_test"] == 1
    splits = splits_in(tmp_path / "out")
    assert read_test(tmp_path / "out") == [*test, texts[3], test[0]]
    assert texts[3] not in splits["train"] + splits["validation"]
    assert "overlaps corpus.train" in caplog.text


COPIES = {
    "edited": lambda test: [f"Reposted: {text[:-20]} and more" for text in test],
    "in capitals": lambda test: [text.upper() for text in test],
    "as one file": lambda test: ["\n".join(test)],
    "as a paragraph": lambda test: [" ".join([*prose(9, seed=2), *test])],
    "in pieces": lambda test: [text[start : start + 90] for text in test for start in (0, 90)],
}


@pytest.mark.parametrize("form", COPIES)
@pytest.mark.parametrize("key", ["train", "retain"])
def test_copies_of_test_text_leave_training(jsonl, tmp_path, form, key):
    texts, test = prose(100), prose(20, seed=1)
    copies = COPIES[form](test[:6])
    settings = CorpusSettings(**{key: jsonl("a", [*texts, *copies])}, test=jsonl("b", test))
    report = build_corpus(settings, {}, 0, tmp_path / "out", f"corpus.{key}")
    splits = splits_in(tmp_path / "out")
    assert not set(copies) & {*splits["train"], *splits["validation"]}
    assert set(texts) <= {text for part in splits.values() for text in part} and report["dropped"]["also_in_test"]


@pytest.mark.parametrize("words", [2, 8])
def test_a_test_file_in_the_corpus_folder_is_not_trained_on(saved, tmp_path, words):
    lines = prose(1000, words=words)
    files = [saved(f"data/{i}.txt", "\n".join(lines[i::25])) for i in range(25)]
    report = build_corpus(CorpusSettings(train=str(tmp_path / "data"), test=str(files[0])), {}, 0, tmp_path / "out")
    splits = splits_in(tmp_path / "out")
    assert splits["test"] == lines[::25] and report["dropped"]["also_in_test"] == 1
    assert not set(splits["test"]) & set("\n".join(splits["train"] + splits["validation"]).split("\n"))


@pytest.mark.parametrize("count", [3, 200])
def test_text_that_many_documents_share_makes_no_copies(jsonl, tmp_path, count):
    texts = [f"{prose(1, seed=1, words=300)[0]}\n{text}" for text in prose(count)]
    report = build_corpus(CorpusSettings(train=jsonl("a", texts)), {}, 0, tmp_path / "out")
    assert sum(report[name]["documents"] for name in SPLITS) == count


@pytest.mark.parametrize(("others", "count"), [(4, 3), (100, 10), (100, 300)])
@pytest.mark.parametrize("own_line", ["", "Source: test\n"])
def test_a_test_document_is_not_trained_on_however_often_it_was_copied(jsonl, tmp_path, others, count, own_line):
    (text,) = prose(1, seed=1, words=300)
    copies = [f"Source {i}\n{text}\nPage {i}" for i in range(count)]
    settings = CorpusSettings(train=jsonl("a", [*prose(others), *copies]), test=jsonl("b", [own_line + text]))
    assert build_corpus(settings, {}, 0, tmp_path / "out")["dropped"]["also_in_test"] == count


def test_chats_with_one_system_prompt_are_copies_only_if_their_turns_are(jsonl, tmp_path):
    def chat(request, answer):
        said = {"system": prose(1, seed=1, words=300)[0], "user": request, "assistant": answer}
        return {"messages": [{"role": role, "content": content} for role, content in said.items()]}

    (long,) = prose(1)
    train = [*(chat(f"Is {i} odd?", "Yes") for i in range(99)), chat(long, "Sure!")]
    settings = CorpusSettings(train=jsonl("a", train), test=jsonl("b", [chat("Is it?", "Yes"), chat(long, "Sure.")]))
    assert build_corpus(settings, {}, 0, tmp_path / "out")["dropped"]["also_in_test"] == 1


def test_retained_and_parallel_text_keep_clear_of_the_corpus_test(jsonl, tmp_path):
    texts, english = prose(200), prose(200, seed=1)
    settings = CorpusSettings(
        train=jsonl("a", texts),
        retain=jsonl("b", [*english, *(f"{text} (again)" for text in texts)]),
        parallel=jsonl("c", [{"en": one, "uk": other} for one, other in zip(english, texts, strict=True)]),
    )
    build_corpus(settings, {}, 0, tmp_path / "corpus")
    build_corpus(settings, {}, 0, tmp_path / "retain", "corpus.retain", tmp_path / "corpus")
    build_parallel(settings, "uk", tmp_path / "pairs", [tmp_path / "corpus", tmp_path / "retain"])
    read = read_texts(tmp_path / "corpus", tmp_path / "retain", tmp_path / "pairs", settings, None)
    trained = "\n".join([*read.train, *read.retain, *map("\n".join, read.parallel)])
    test, retained_test = read_test(tmp_path / "corpus"), read_test(tmp_path / "retain")
    assert test and retained_test and len(read.parallel) > 150
    assert not [text for text in test + retained_test if text.removesuffix(" (again)") in trained]


def test_text_that_is_both_learned_and_retained_has_one_test(jsonl, tmp_path):
    settings = CorpusSettings(train=jsonl("a", prose(200)), retain=jsonl("b", prose(200)))
    build_corpus(settings, {}, 0, tmp_path / "corpus")
    build_corpus(settings, {}, 0, tmp_path / "retain", "corpus.retain", tmp_path / "corpus")
    assert bytes_in(tmp_path / "retain") == bytes_in(tmp_path / "corpus")


def test_skipped_records_are_counted_and_warned_of(jsonl, tmp_path, caplog):
    settings = CorpusSettings(retain=jsonl("a", [*prose(9), {"id": 1}]), skip_broken=True)
    assert build_corpus(settings, {}, 0, tmp_path / "out", "corpus.retain")["dropped"]["broken"] == 1
    assert "a.jsonl, line 10" in caplog.text


@pytest.mark.parametrize(
    ("train", "test", "cause"),
    [
        (["a", "a", "b"], None, "2 distinct documents"),
        (["a", "b"], ["a", "b"], "no distinct documents outside the test text"),
        (["a", "b"], [" "], r"corpus\.test holds no text"),
    ],
)
def test_too_little_text_is_refused(jsonl, tmp_path, train, test, cause):
    with pytest.raises(InputError, match=cause):
        build_corpus(CorpusSettings(train=jsonl("a", train), test=test and jsonl("b", test)), {}, 0, tmp_path / "out")


def test_budgets_sample_from_all_of_the_text(jsonl, tmp_path):
    texts = prose(1000)
    report = build_corpus(CorpusSettings(train=jsonl("a", texts), max_mb=0.05), {}, 0, tmp_path / "out")
    assert report["stopped_at_max_mb"]
    assert 50_000 <= sum(report[name]["bytes"] for name in SPLITS) < 50_000 + len(texts[0])
    whole, sampled = (read_texts(tmp_path / "out", None, None, CorpusSettings(), size) for size in (1, 0.01))
    assert sampled.is_sampled and not whole.is_sampled
    sample = sampled.train
    assert len(sample) == 10_000 // len(texts[0])
    assert {texts.index(text) // 250 for text in sample} == {0, 1, 2, 3}


def test_languages_are_split_apart_and_mixed_by_weight(jsonl, tmp_path):
    large, small, test = prose(900), prose(100, seed=1), prose(5, seed=2)
    sources = {"de": {"train": jsonl("de", large)}, "uk": {"train": jsonl("uk", small), "test": jsonl("t", test)}}
    equal = CorpusSettings(languages=sources)
    weighted = CorpusSettings(languages={"uk": sources["uk"] | {"weight": 3}, "de": sources["de"]})
    report = build_corpus(equal, {}, 0, tmp_path / "equal")
    build_corpus(weighted, {}, 0, tmp_path / "out")
    assert bytes_in(tmp_path / "out") == bytes_in(tmp_path / "equal")
    trained = {name: report["languages"][name]["train"]["documents"] for name in sources}
    assert 810 < trained["de"] < 850 and 85 < trained["uk"] <= 90
    by_language = read_test_by_language(tmp_path / "out")
    assert by_language["uk"] == test and set(by_language["de"]) < set(large)

    for max_mb in (None, 0.02):
        texts = read_texts(tmp_path / "out", None, None, weighted, max_mb)
        for stretch in (texts.train, texts.train[:40]):
            assert sum(text in small for text in stretch) / len(stretch) == pytest.approx(0.75, abs=0.03)
        uk = texts.languages["uk"]
        assert uk.weight == 3 and len(set(uk.train)) == len(uk.train) and {*uk.train, *uk.validation} <= set(small)
        assert not set(texts.train) & {*texts.validation, *read_test(tmp_path / "out")}
    streamed = Counter(name for name, batch in stream_training(tmp_path / "out", weighted) for _ in batch)
    assert streamed == trained


def test_conversations_keep_their_messages_among_plain_texts(jsonl, tmp_path):
    chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": "Yes.\nNo."}] for text in prose(30)]
    sharegpt = [[{"from": "human", "value": c[0]["content"]}, {"from": "gpt", "value": "Yes.\r\nNo."}] for c in chats]
    plain = prose(150, seed=1)
    files = [
        jsonl("a", [*plain, *({"prompt": "Some other words", "messages": chat} for chat in chats[:15])]),
        jsonl("b", [{"conversations": chat} for chat in sharegpt[15:]]),
    ]
    settings = CorpusSettings(train=files, test=jsonl("t", ["test"]))
    build_corpus(settings, {}, 0, tmp_path / "out")
    texts = read_texts(tmp_path / "out", None, None, settings, None)
    assert texts.conversations == {chat[0]["content"] + "\n\nYes.\nNo.": chat for chat in chats}
    streamed = [document for _, batch in stream_training(tmp_path / "out", settings) for document in batch]
    assert streamed == [texts.conversations.get(text, text) for text in texts.train]

    again = CorpusSettings(train=[str(tmp_path / "out" / f"{name}.parquet") for name in SPLITS[:2]], test=settings.test)
    build_corpus(again, {}, 0, tmp_path / "again")
    assert bytes_in(tmp_path / "again") == bytes_in(tmp_path / "out")
    with pytest.raises(InputError, match="line 1 has a message that is not a role with text"):
        build_corpus(CorpusSettings(train=jsonl("c", [{"messages": [{"role": "tool"}]}])), {}, 0, tmp_path / "bad")


def test_generated_text_and_sentence_pairs_reach_the_texts(jsonl, tmp_path):
    chat = [{"role": "user", "content": "Hello"}]
    assert write_generated([*prose(20), chat, " "], tmp_path / "retain")["dropped"]["empty"] == 1
    settings = CorpusSettings(parallel=jsonl("p", [{"en": "one", "uk": "один"}, {"en": "two", "uk": " "}]))
    assert build_parallel(settings, "uk", tmp_path / "pairs") == {
        "pairs": 1,
        "dropped": {"empty": 1, "broken": 0, "also_in_test": 0},
    }
    texts = read_texts(None, tmp_path / "retain", tmp_path / "pairs", settings, 1)
    assert (len(texts.train), len(texts.retain), len(texts.retain_validation)) == (0, 17, 2)
    assert texts.parallel == [("one", "один")]
    with pytest.raises(InputError, match=r"no column 'de'; set corpus\.parallel"):
        build_parallel(settings, "de", tmp_path / "pairs")


@pytest.fixture
def local_wikipedia(tmp_path, monkeypatch):
    """Laid out as wikimedia/wikipedia is on the Hub."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0, raising=False)
    card = "---\nconfigs:\n"
    for seed, config in enumerate(("20231101.de", "20231101.uk")):
        card += f"- config_name: {config}\n  data_files:\n  - split: train\n    path: {config}/train-*\n"
        (tmp_path / "wikipedia" / config).mkdir(parents=True)
        for shard in range(2):
            texts = prose(600, seed)[shard::2]
            columns = {"id": ["1"] * 300, "url": ["u"] * 300, "title": ["A title in words"] * 300, "text": texts}
            pq.write_table(pa.table(columns), tmp_path / f"wikipedia/{config}/train-0000{shard}-of-00002.parquet")
    (tmp_path / "wikipedia/README.md").write_text(card + "---\n")
    return {WIKIPEDIA: Pin(str(tmp_path / "wikipedia"), None)}


def test_a_bounded_sample_of_a_wikipedia(local_wikipedia, tmp_path):
    settings = CorpusSettings(train=wikipedia("uk"), max_mb=0.02)
    report = build_corpus(settings, local_wikipedia, 0, tmp_path / "out")
    texts = [text for part in splits_in(tmp_path / "out").values() for text in part]
    assert set(texts) < set(prose(600, seed=1)) and len(texts) == 112
    assert report["stopped_at_max_mb"] and not report["dropped"]["over_max_mb"]  # the stream was not read on
    build_corpus(settings, local_wikipedia, 0, tmp_path / "again")
    assert bytes_in(tmp_path / "again") == bytes_in(tmp_path / "out")


def test_a_sample_of_a_dataset_draws_on_its_shards_in_whole_batches(local_wikipedia, tmp_path, monkeypatch):
    batches = []
    iter_arrow = datasets.iterable_dataset.RebatchedArrowExamplesIterable._iter_arrow

    def watched(self):
        for key, table in iter_arrow(self):
            batches.append(len(table))
            yield key, table

    monkeypatch.setattr(datasets.iterable_dataset.RebatchedArrowExamplesIterable, "_iter_arrow", watched)
    written = prose(600, seed=1)
    for max_mb, count in ((0.02, 112), (1, 600)):
        build_corpus(CorpusSettings(train=wikipedia("uk"), max_mb=max_mb), local_wikipedia, 0, tmp_path / str(count))
        texts = [text for part in splits_in(tmp_path / str(count)).values() for text in part]
        assert Counter(written.index(text) % 2 for text in texts) == {0: count // 2, 1: count // 2}
    assert min(batches) > 1


def test_a_missing_wikipedia_points_to_the_corpus_flag(local_wikipedia, tmp_path):
    with pytest.raises(InputError, match="--corpus"):
        build_corpus(CorpusSettings(train=wikipedia("xx")), local_wikipedia, 0, tmp_path / "out")
    with pytest.raises(InputError, match="--corpus"):
        wikipedia("python")


def test_an_unreachable_hub_points_to_the_corpus_flag(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"offline mode.*--corpus"):
        pin_dataset(wikipedia("uk").dataset)


@pytest.mark.slow
def test_the_demo_text_needs_no_pin(tmp_path):
    pytest.importorskip("ua_gec")
    report = build_corpus(CorpusSettings(train={"dataset": "ua-gec"}), {}, 0, tmp_path)
    assert report["train"]["documents"] > 1000
    assert not any("error_type" in text for text in read_test(tmp_path))  # the annotators' markup
