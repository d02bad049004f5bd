"""Every architecture and every tokenizer mode, through every stage. The quick tests take four such runs."""

import json
import math
from pathlib import Path

import architectures
import families
import pytest
import tiny
from running import write_jsonl
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

from tokengraft import tasks
from tokengraft.pipeline.config.catalog import METHODS


def read(result, name):
    return json.loads(Path(result["model"], name).read_text())


def slow_but_for(quick, values):
    return [pytest.param(value, marks=() if value in quick else pytest.mark.slow) for value in values]


def assert_learns(result, auto=AutoModelForCausalLM):
    folder = result["model"]
    model, tokenizer = auto.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    assert model(**tokenizer("кіт бачить", return_tensors="pt")).logits.shape[-1] >= len(tokenizer)
    curve = read(result, "losses.json")["validation"]
    assert curve[-1]["bits_per_byte"] < curve[0]["bits_per_byte"]
    assert math.isfinite(result["metrics"]["trained"]["bits_per_byte"])


@pytest.fixture
def with_lora(workflow, tmp_path, english, ukrainian, architecture):
    """A workflow in which an untrained model of the architecture trains with every loss that it can."""
    workflow["model"] = str(architectures.save(tmp_path / "model", architecture, [*english, *ukrainian[:2]]))
    workflow["corpus"]["retain"] = str(write_jsonl(tmp_path / "en.jsonl", english))
    workflow["train"]["body"] = "lora"
    if architecture in architectures.CAUSAL:
        workflow["train"] |= {"self_distillation": 0.1, "read_tokens": 1024}
    return workflow


@pytest.mark.parametrize("architecture", architectures.ALL)
def test_an_architecture_takes_a_training_step(with_lora, tmp_path):
    settings = {"init.method": "retok", "train.tokens": 64, "train.body_start": 0}
    result = tasks.run(with_lora, settings=settings, outputs=tmp_path / "o", until="train")
    losses = read(result, "losses.json")
    assert losses["training"] and all(map(math.isfinite, losses["training"]))
    assert losses["validation"][-1]["bits_per_byte"] != losses["validation"][0]["bits_per_byte"]


@pytest.mark.parametrize("architecture", slow_but_for(("phi", "roberta"), architectures.ALL))
def test_an_architecture_learns(with_lora, tmp_path, architecture):
    result = tasks.run(with_lora, settings={"eval.samples": 0}, outputs=tmp_path / "o")
    assert_learns(result, AutoModelForMaskedLM if architecture in architectures.MASKED else AutoModelForCausalLM)
    assert result["metrics"]["init"]["bits_per_byte"] < result["metrics"]["source"]["bits_per_byte"]


MODES = {
    "auto": {},
    "extend": {"mode": "extend", "vocab_size": 380},
    "extend with supertokens": {"mode": "extend", "vocab_size": 380, "supertokens": True},
    "prune": {"mode": "prune", "vocab_size": 280},
    "chunks": {"vocab_size": 380, "supertokens": "chunks"},
    "unigram": {"vocab_size": 320, "algorithm": "unigram"},
    "wordpiece": {"vocab_size": 320, "algorithm": "wordpiece"},
}


@pytest.mark.parametrize("mode", slow_but_for(("extend", "prune"), MODES))
def test_a_tokenizer_mode(workflow, outputs, mode):
    assert_learns(tasks.run(workflow | {"tokenizer": MODES[mode]}, outputs=outputs))


@pytest.mark.slow
@pytest.mark.parametrize("family", families.FAMILIES)
def test_adopting_a_family(workflow, outputs, tmp_path, english, family):
    folder = families.write(tmp_path / "adopted", *families.FAMILIES[family]())
    workflow["corpus"]["train"] = str(write_jsonl(tmp_path / "en.jsonl", english))
    assert_learns(tasks.run(workflow | {"tokenizer": {"mode": "adopt", "from": str(folder)}}, outputs=outputs))


@pytest.mark.slow
def test_keep_size_keeps_the_number_of_parameters(workflow, outputs):
    tokenizer = {"mode": "extend", "vocab_size": 360, "keep_size": True}
    metrics = tasks.run(workflow | {"tokenizer": tokenizer}, outputs=outputs)["metrics"]
    assert metrics["trained"]["parameters"] == metrics["source"]["parameters"]
    assert metrics["trained"]["bits_per_byte"] < metrics["init"]["bits_per_byte"]


@pytest.mark.slow
def test_auto_runs_every_method_that_applies(workflow, outputs, tmp_path, target_tokenizer, english, ukrainian):
    pairs = tmp_path / "pairs.jsonl"
    pairs.write_text("".join(json.dumps({"en": a, "uk": b}) + "\n" for a, b in zip(english, ukrainian, strict=True)))
    donor = tiny.save(tmp_path / "donor", target_tokenizer, tiny.model(target_tokenizer))
    settings = {
        "tokenizer": {"mode": "adopt", "from": str(donor)},
        "corpus.parallel": str(pairs),
        "align.encoder": str(architectures.save(tmp_path / "encoder", "bert", [*english, *ukrainian])),
        "init": {"method": "auto", "probe_tokens": 256},
    }
    result = tasks.run(workflow, settings=settings, outputs=outputs, until="init")
    ranked = {one["method"] for one in read(result, "ranking.json")["ranking"]}
    assert ranked == set(METHODS) - {"random", "mean", "hypernetwork"}
