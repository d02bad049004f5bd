"""Text that a tokenizer reads as unknown is not text that it compresses well."""

import families
import pytest
import task_models
from families import CYRILLIC, ENGLISH, Stage
from running import invoke_json, write_jsonl

from tokengraft.pipeline.audit.measures import measure_fit, token_premiums
from tokengraft.pipeline.audit.report import audit_model
from tokengraft.pipeline.tokenizer.statistics import bytes_per_token, saving


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    return Stage(tmp_path_factory)


@pytest.mark.parametrize("family", ["unigram", "wordpiece"])
def test_an_unknown_word_costs_a_token_for_each_of_its_bytes(stage, family):
    source = stage.source(family)
    assert len(families.ids_of(source, "словосполучення")) <= 2
    assert bytes_per_token(source, ["словосполучення"]) == pytest.approx(1, abs=0.05)
    assert saving(stage.source("byte_level"), source, CYRILLIC) < 0.1
    fit = measure_fit(source, CYRILLIC)
    assert fit["whole_words"] == 0 and fit["unknown"] > 0.85 and measure_fit(source, ENGLISH[:9])["unknown"] == 0
    assert token_premiums(source, {"en": ["the cat"], "uk": ["кішка"]})["uk"] >= 2
    assert audit_model(stage.folders[family], CYRILLIC, {})["trials"]["replace"]["saving"] > 0.7


def test_a_task_model_is_refused_text_that_its_source_cannot_read_and_the_advice_works(tmp_path):
    source, corpus = task_models.save(tmp_path / "t5", "t5", ENGLISH), write_jsonl(tmp_path / "uk.jsonl", CYRILLIC)
    advice = invoke_json("audit", source, "--corpus", corpus)["models"][str(source)]["recommendation"]
    assert advice["mode"] is None and "as <unk>" in advice["text"]
    run = "run", "--model", source, "--corpus", corpus, "--outputs", tmp_path / "out", "--until", "init", "--set"
    for mode in ("auto", "prune"):
        assert advice["text"][50:] in str(invoke_json(*run, f"tokenizer.mode={mode}", status=2))
    invoke_json(*run, "tokenizer.mode=extend", "--set", "train.tokens=0")
    assert audit_model(source, ENGLISH, {})["recommendation"]["text"] != advice["text"]
