"""Every architecture and every tokenizer mode, through every stage."""

import json
import math

import architectures
import families
import pytest
import tiny
from running import write_jsonl
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

from tokengraft import tasks
from tokengraft.pipeline.config.catalog import METHODS


def assert_learns(result, auto=AutoModelForCausalLM):
    folder = result["model"]
    model, tokenizer = auto.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    assert model(**tokenizer("кіт бачить", return_tensors="pt")).logits.shape[-1] >= len(tokenizer)
    with open(f"{folder}/losses.json") as file:  # noqa: PTH123
        curve = json.load(file)["validation"]
    assert curve[-1]["bits_per_byte"] < curve[0]["bits_per_byte"]
    assert math.isfinite(result["metrics"]["trained"]["bits_per_byte"])


@pytest.mark.parametrize("architecture", architectures.ALL)
def test_an_architecture(workflow, tmp_path, english, ukrainian, architecture):
    workflow["model"] = str(architectures.save(tmp_path / "model", architecture, [*english, *ukrainian[:2]]))
    settings = {"train.body": "lora", "eval.samples": 0, "corpus.retain": write_jsonl(tmp_path / "en.jsonl", english)}
    if architecture in architectures.CAUSAL:
        settings |= {"train.self_distillation": 0.1, "train.read_tokens": 1024}
    result = tasks.run(workflow, settings=settings, outputs=tmp_path / "o")
    assert_learns(result, AutoModelForMaskedLM if architecture in architectures.MASKED else AutoModelForCausalLM)
    assert result["metrics"]["init"]["bits_per_byte"] < result["metrics"]["source"]["bits_per_byte"]


@pytest.mark.parametrize(
    "tokenizer",
    [
        {"mode": "extend", "vocab_size": 380},
        {"mode": "extend", "vocab_size": 380, "supertokens": True},
        {"mode": "prune", "vocab_size": 280},
        {"vocab_size": 380, "supertokens": "chunks"},
        {"vocab_size": 320, "algorithm": "unigram"},
        {"vocab_size": 320, "algorithm": "wordpiece"},
        {},
    ],
    ids=str,
)
def test_a_tokenizer_mode(workflow, outputs, tokenizer):
    assert_learns(tasks.run(workflow | {"tokenizer": tokenizer}, outputs=outputs))


@pytest.mark.parametrize("family", families.FAMILIES)
def test_adopting_a_family(workflow, outputs, tmp_path, english, family):
    folder = families.write(tmp_path / "adopted", *families.FAMILIES[family]())
    workflow["corpus"]["train"] = str(write_jsonl(tmp_path / "en.jsonl", english))
    assert_learns(tasks.run(workflow | {"tokenizer": {"mode": "adopt", "from": str(folder)}}, outputs=outputs))


def test_keep_size_keeps_the_number_of_parameters(workflow, outputs):
    tokenizer = {"mode": "extend", "vocab_size": 360, "keep_size": True}
    metrics = tasks.run(workflow | {"tokenizer": tokenizer}, outputs=outputs)["metrics"]
    assert metrics["trained"]["parameters"] == metrics["source"]["parameters"]
    assert metrics["trained"]["bits_per_byte"] < metrics["init"]["bits_per_byte"]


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
    with open(f"{result['model']}/ranking.json") as file:  # noqa: PTH123
        assert {one["method"] for one in json.load(file)["ranking"]} == set(METHODS) - {
            "random",
            "mean",
            "hypernetwork",
        }
