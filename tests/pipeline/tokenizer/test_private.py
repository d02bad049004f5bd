"""What only one or two documents hold is never published."""

import pytest
from families import CYRILLIC, ENGLISH, Stage, pieces_of
from running import write_jsonl

from tokengraft.pipeline.config.stages import CorpusSettings
from tokengraft.pipeline.corpus.build import build_corpus
from tokengraft.pipeline.corpus.folder import CorpusSample, read_texts
from tokengraft.pipeline.experimental.tokenizations import WordCounts
from tokengraft.pipeline.tokenizer.statistics import within_budget

SECRET, RETAINED_SECRET, SHARED = "zqxjvw", "qjzwxv", "уфхцчш"
LOGS = [f"{number} {f'{SECRET} ' * 200}" for number in "12"]
# A language with little text is repeated, which makes no more documents of it.
TRAIN = [*CYRILLIC[:10], *LOGS * 5, *(f"{number} {f'{SHARED} ' * 200}" for number in "123")]
TEXTS = CorpusSample(TRAIN, [*CYRILLIC[50:], SECRET], [*ENGLISH, f"{RETAINED_SECRET} " * 200])


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    return Stage(tmp_path_factory)


def spelling_secrets(texts):
    bare = (text.strip() for text in texts if text)
    return [text for text in bare if len(text) > 1 and text in f"{SECRET} {SECRET} {RETAINED_SECRET}"]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("byte_level", {"mode": "replace"}),
        ("byte_level", {"mode": "replace", "vocab_size": 2000}),
        ("byte_level", {"mode": "replace", "vocab_size": 2000, "algorithm": "unigram"}),
        ("byte_level", {"mode": "replace", "vocab_size": 2000, "algorithm": "wordpiece"}),
        ("byte_level", {"mode": "replace", "vocab_size": 2000, "supertokens": "superbpe"}),
        ("byte_level", {"mode": "replace", "vocab_size": 2000, "supertokens": "chunks"}),
        *(
            (name, {"mode": "extend", "vocab_size": 2000})
            for name in ("llama3", "sentencepiece", "unigram", "wordpiece")
        ),
    ],
)
def test_a_token_needs_three_documents(stage, family, settings):
    target = stage(family, TEXTS, **settings)
    assert not spelling_secrets(target.texts)
    assert any(SHARED in text for text in target.texts if text)


def test_a_listed_word_needs_none(stage):
    assert f" {SECRET}" in pieces_of(stage("llama3", TEXTS, mode="extend", words=[SECRET]), f"a {SECRET}")


def test_a_hypernetwork_counts_only_words_of_three_documents():
    words = WordCounts.of(TRAIN).words
    assert not any(SECRET in word for word in words) and any(SHARED in word for word in words)


def test_two_documents_give_no_token_and_the_run_says_why(stage, caplog):
    assert len(stage("llama3", CorpusSample(LOGS * 2), mode="extend", vocab_size=400)) == len(stage.source("llama3"))
    assert "leaves only 2 to train on" in caplog.text


def test_a_sample_of_long_documents_draws_on_many(tmp_path):
    books = [(text + " ") * 200 for text in CYRILLIC[:20]]
    settings = CorpusSettings(train=str(write_jsonl(tmp_path / "books.jsonl", books)))
    build_corpus(settings, {}, 0, tmp_path / "out")
    texts = read_texts(tmp_path / "out", None, None, settings, 0.3)
    assert len(texts.train) > 8 and texts.is_sampled and len(within_budget(books, 3e5)) > 8
    assert set(read_texts(tmp_path / "out", None, None, settings, 10).train) <= set(books)
