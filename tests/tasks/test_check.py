import copy
import html
import json

import pytest
import tiny
from running import invoke, invoke_json, tiny_workflow, write_jsonl

from tokengraft import tasks
from tokengraft.tasks.records import Record
from tokengraft.tasks.report.checks import check_run
from tokengraft.tasks.store import Store

GROUPS = {"loss", "saving", "retention", "copying", "generation", "tokenizer", "export"}


@pytest.fixture(scope="module")
def measured(tmp_path_factory, source_folder, ukrainian):
    folder = tmp_path_factory.mktemp("checked")
    content = tiny_workflow(source_folder, write_jsonl(folder / "uk.jsonl", ukrainian))
    settings = {"eval.prompts": 4, "train.tokens": 0, "tokenizer.mode": "extend", "tokenizer.vocab_size": 420}
    tasks.run(content, settings=settings, name="sound", outputs=folder / "outputs")
    random = settings | {"init.method": "random", "tokenizer.mode": "replace"}
    tasks.run(content, settings=random, name="random", outputs=folder / "outputs")
    return folder / "outputs"


def failed(checks):
    return {one.name for one in checks if one.passed is False}


def test_generation_is_measured_for_both_models(measured):
    run = Record(Store(measured), "sound")
    source, result = (run.metrics[name]["generation"] for name in ("source", "trained"))
    assert source["new_token_share"] == 0 < result["new_token_share"]
    assert result["bytes_per_token"] > source["bytes_per_token"]
    texts = run.read("eval", "generation.json")["trained"]["continuations"]
    assert len(texts) == 4
    assert result["bytes_per_token"] == pytest.approx(
        sum(one["bytes"] for one in texts) / sum(one["tokens"] for one in texts), abs=1e-3
    )
    assert "stopped" not in result


def test_a_randomly_initialized_run_fails_and_its_report_opens_with_that(measured):
    result = invoke_json("check", "random", "--outputs", measured, status=1)
    assert not result["passed"]
    assert {one["name"] for one in result["checks"]} == GROUPS
    assert "generation" in {one["name"] for one in result["checks"] if one["passed"] is False}
    page = (measured / "runs/random/report.html").read_text()
    assert page.index(result["verdict"]) < page.index('class="headline')
    assert "FAIL" in invoke("check", "random", "--outputs", measured).stdout


def test_the_flags_set_the_limits_and_the_exit_status(outputs):
    def check(*flags):
        result = invoke("check", "first", "--outputs", outputs, "--json", *flags)
        return result.exit_code, {one["name"]: one["passed"] for one in json.loads(result.stdout).get("checks", [])}

    assert check("--max-loss", "-0.99")[1]["loss"] is False
    assert check("--max-loss", "1")[1]["loss"] is True
    status, passed = check("--min-saved", "0.99")
    assert (status, passed["saving"], passed["generation"]) == (1, False, None)
    assert check("--min-saved", "20")[0] == check("--max-loss", "nan")[0] == check("--max-loss", "5")[0] == 2


def test_a_run_that_keeps_every_limit_exits_with_0(workflow, tmp_path):
    settings = {"tokenizer.mode": "prune", "tokenizer.vocab_size": 328, "train.tokens": 0}
    settings["corpus.retain"] = workflow["corpus"]["train"]  # whose tokens pruning spares
    tasks.run(workflow, settings=settings, name="pruned", outputs=tmp_path / "out")
    assert invoke_json("check", "pruned", "--outputs", tmp_path / "out", "--min-saved", "-1")["passed"]


@pytest.mark.parametrize(
    ("key", "value", "name"),
    [
        ("trained.bits_per_byte", 99, "loss"),
        ("trained.retain.bits_per_byte", 99, "retention"),
        ("trained.generation.repetition", 0.9, "generation"),
        ("trained.generation.broken_utf8", 0.9, "generation"),
        ("trained.generation.drift", 0.9, "generation"),
        ("trained.generation.saving_shown", 0.1, "generation"),
        ("trained.generation.source_bits_per_byte", 99, "generation"),
        ("trained.generation.chat.new.stopped", 0.2, "generation"),
        ("trained.generation.copied", 0.2, "copying"),
        ("round_trip.changed_passages", 0.01, "tokenizer"),
        ("round_trip.other_ids", 0.01, "export"),
        ("round_trip.output_difference", 0.01, "export"),
        ("round_trip.export_problem", "It does not load.", "export"),
    ],
)
def test_each_check_can_fail_alone(measured, key, value, name):
    run = Record(Store(measured), "sound")
    metrics = copy.deepcopy(run.metrics)
    sound = {"repetition": 0, "broken_utf8": 0, "drift": 0, "saving_shown": 1, "copied": 1, "copied_interval": [0.8, 1]}
    metrics["source"]["generation"] |= sound | {"chat": {"new": {"stopped": 1, "stopped_interval": [0.8, 1]}}}
    metrics["trained"] = copy.deepcopy(metrics["source"]) | {"bytes_per_token": 99}
    assert not failed(check_run(metrics, run.workflow))
    *path, last = key.split(".")
    part = metrics
    for step in path:
        part = part[step]
    part[last] = value
    assert failed(check_run(metrics, run.workflow)) == {name}


def test_an_unfinished_run_is_refused(workflow, tmp_path):
    tasks.run(workflow, name="begun", outputs=tmp_path / "out", until="corpus")
    assert "is not done" in invoke_json("check", "begun", "--outputs", tmp_path / "out", status=2)["error"]


def test_a_chat_model_trains_on_its_own_replies_and_is_asked_through_its_template(workflow, tmp_path, english):
    tokenizer = tiny.byte_level(english)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}"
    chat = tiny.save(tmp_path / "chat", tokenizer, tiny.model(tokenizer))
    settings = {"model": str(chat), "eval.prompts": 2, "tokenizer.mode": "extend", "tokenizer.vocab_size": 360}
    tasks.run(workflow, settings=settings, name="chat", outputs=tmp_path / "out")
    run = Record(Store(tmp_path / "out"), "chat")
    assert run.read("replies")["conversations"] and run.read("train")["chat_tokens"]
    assert {"stopped", "followed"} <= run.metrics["trained"]["generation"]["chat"]["new"].keys()
    asked = run.read("eval", "generation.json")["trained"]["chat"]["new"][0]["prompt"]
    assert asked in html.unescape((run.folder / "report.html").read_text())
