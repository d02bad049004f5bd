import copy
import html
import json
from unittest.mock import patch

import pytest
import tiny
from running import invoke, invoke_json, tiny_workflow, write_jsonl
from transformers import AutoModelForCausalLM

from tokengraft import tasks
from tokengraft.pipeline.config.workflow import dotted
from tokengraft.pipeline.evaluate.checks import check_run
from tokengraft.pipeline.evaluate.metrics import MEASURES, Metrics, Scores
from tokengraft.pipeline.export.card import CardFacts, cautions
from tokengraft.tasks.report.findings import judge
from tokengraft.tasks.runs.records import Record
from tokengraft.tasks.store.artifacts import Store

GROUPS = {"loss", "saving", "retention", "copying", "answering", "generation", "tokenizer", "export"}


@pytest.fixture(scope="module", autouse=True)
def one_round():
    """test_judge.py has the further rounds of generation."""
    with patch("tokengraft.pipeline.evaluate.generation.MOST_ROUNDS", 1):
        yield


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
    assert len(texts) == result["texts"] >= 4
    assert result["bytes_per_token"] == pytest.approx(
        sum(one["bytes"] for one in texts) / sum(one["tokens"] for one in texts), abs=1e-3
    )
    assert "stopped" not in result


def test_the_types_and_the_table_of_measures_name_what_is_stored(measured):
    metrics = Record(Store(measured), "sound").metrics
    assert set(metrics) <= set(Metrics.__annotations__)
    for name in ("source", "trained"):
        assert {key.removesuffix("_interval") for key in metrics[name]} <= set(Scores.__annotations__)
    others = ("agreement", "labelled", "long_context", "file_bytes", "speed.inputs", "quality_lost", "tokens_saved")
    others += ("generation.chat", "generation.json", "generation.tool_calls", "round_trip.export_problem")
    others += ("chrf", "unknown_share")
    stored = dotted(metrics["trained"] | {"round_trip": metrics["round_trip"]})
    assert {key for key in MEASURES if not key.startswith(others)} <= set(stored)


def test_a_randomly_initialized_run_fails_and_its_report_opens_with_that(measured):
    result = invoke_json("check", "random", "--outputs", measured, status=1)
    assert not result["passed"]
    assert {one["name"] for one in result["checks"]} == GROUPS
    assert "generation" in {one["name"] for one in result["checks"] if one["passed"] is False}
    page = (measured / "runs/random/report.html").read_text()
    assert page.index(result["verdict"]) < page.index('class="headline')
    assert "FAIL" in invoke("check", "random", "--outputs", measured).stdout


def test_run_export_and_the_card_name_every_check_that_fails(measured, tmp_path):
    checked = invoke_json("check", "random", "--outputs", measured, status=1)
    ended = invoke("rerun", "random", "--outputs", measured).stdout.splitlines()
    exported = invoke("export", "random", tmp_path / "out", "--outputs", measured)
    card = (tmp_path / "out/README.md").read_text()
    assert ended[-len(checked["failed"]) - 2] == f"FAIL. {checked['verdict']}"
    assert ended[-1].startswith("Next: keep the old tokens") and "--set tokenizer.mode=extend" in ended[-1]
    assert len(checked["failed"]) > 1
    for failure in checked["failed"]:
        assert all(failure[1:] in text for text in ("\n".join(ended), exported.stderr, card))
    assert invoke_json("rerun", "random", "--outputs", measured)["check"]["checks"] == checked["checks"]
    assert "untied" not in card


def test_export_and_the_card_say_that_the_head_was_untied(measured, tmp_path):
    said = invoke("export", "sound", tmp_path / "out", "--outputs", measured).stderr
    assert "head was untied" in said and "head was untied" in (tmp_path / "out/README.md").read_text()


@pytest.mark.parametrize("read_only", [False, True])
def test_a_read_only_model_warns_against_fine_tuning(tmp_path, read_only):
    said = cautions(tmp_path, CardFacts("source", has_read_only=read_only))
    assert said[0].startswith("Do not fine-tune it") == read_only


def test_eval_gives_the_result_its_own_scores_and_a_damaged_copy_worse_ones(measured, tmp_path):
    folder, run = tmp_path / "tuned", Record(Store(measured), "sound")
    invoke_json("export", "sound", folder, "--outputs", measured)
    before = sorted(measured.rglob("*"))
    same = invoke_json("eval", "sound", folder, "--outputs", measured)
    for key in ("bits_per_byte", "echo", "answering", "answering_change_interval", "retain", "generation"):
        assert same["metrics"][key] == run.metrics["trained"][key]
    assert same["checks"] == json.loads(invoke("check", "sound", "--outputs", measured, "--json").stdout)["checks"]
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.lm_head.weight.data = model.lm_head.weight.data.flip(0)
    model.save_pretrained(folder)
    header, bits, *_, verdict = invoke("eval", "sound", folder, "--outputs", measured).stdout.splitlines()
    assert header.split() == ["source", "this", "folder", "bigram"] and verdict.startswith("Fails")
    assert float(bits.split()[-2]) > 2 * same["metrics"]["bits_per_byte"]
    assert sorted(measured.rglob("*")) == before


def test_eval_refuses_another_tokenizer_and_what_is_no_model(measured, source_folder, tmp_path):
    assert "another tokenizer" in invoke_json("eval", "sound", source_folder, "--outputs", measured, status=2)["error"]
    assert "FOLDER" in invoke_json("eval", "sound", tmp_path, "--outputs", measured, status=2)["error"]


@pytest.mark.parametrize(("part", "title"), [("languages", "in de"), ("inside", "inside documents")])
def test_a_gain_elsewhere_hides_no_loss_in_one_language_or_inside_documents(measured, part, title):
    run = Record(Store(measured), "sound")
    metrics = copy.deepcopy(run.metrics)
    metrics["trained"] = copy.deepcopy(metrics["source"]) | {"bytes_per_token": 99, "bits_per_byte": 0.5, "echo": 0}
    for name, bits, length in (("source", 1.0, 2), ("trained", 1.2, 4)):
        own = {"bits_per_byte": bits, "bytes_per_token": length}
        metrics[name] |= {"inside": None} | {part: {"de": own} if part == "languages" else own}
    metrics["trained"]["generation"]["saving_shown"] = None
    assert [one.title for one in check_run(metrics, run.workflow) if one.passed is False] == [
        f"rise in bits per byte, {title}"
    ]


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
    assert invoke_json("check", "pruned", "--outputs", tmp_path / "out")["passed"]
    verdict, step = invoke("rerun", "pruned", "--outputs", tmp_path / "out").stdout.splitlines()[-2:]
    assert verdict.startswith("PASS. Passes all") and "tokengraft export pruned DIR" in step


@pytest.mark.parametrize(
    ("key", "value", "name"),
    [
        ("trained.bits_per_byte", 99, "loss"),
        ("trained.retain.bits_per_byte", 99, "retention"),
        ("trained.answering_change_interval", [98, 100], "answering"),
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
    sound = {"repetition": 0, "broken_utf8": 0, "drift": 0, "saving_shown": 1, "copied": 1, "copied_floor": 0.8}
    metrics["source"]["generation"] |= sound | {"chat": {"new": {"stopped": 1, "stopped_interval": [0.8, 1]}}}
    metrics["trained"] = copy.deepcopy(metrics["source"]) | {"bytes_per_token": 99, "inside": None}
    metrics["source"] |= {"inside": None, "answering_gain": 99}
    metrics["trained"] |= {"answering_change": 99, "answering_change_interval": [-1, 199]}  # which proves nothing
    assert not failed(check_run(metrics, run.workflow))
    *path, last = key.split(".")
    part = metrics
    for step in path:
        part = part[step]
    part[last] = value
    assert failed(check_run(metrics, run.workflow)) == {name}


@pytest.mark.parametrize(
    ("bits", "rise", "gain", "max_loss", "passed"),
    [
        pytest.param(1.240, 0.26, 0.5, None, False, id="Granite, which lost 0.08 of its F1"),
        pytest.param(1.207, 0.28, 0.5, 0.1, False, id="read-only Granite, which lost 0.06"),
        pytest.param(1.207, 0.14, 0.5, 0.02, True, id="half of that"),
        pytest.param(1.583, 1.09, 0.5, None, False, id="SmolLM2"),
        pytest.param(1.240, 0.26, 0.5, 0.3, True, id="more loss is allowed"),
        pytest.param(1.240, 0.26, 0.1, None, None, id="a source that guesses"),
        pytest.param(1.240, None, None, None, None, id="an earlier release"),
    ],
)
def test_the_limit_on_answering(measured, bits, rise, gain, max_loss, passed):
    run = Record(Store(measured), "sound")
    metrics = copy.deepcopy(run.metrics)
    for name in ("source", "trained"):
        metrics[name] = {key: value for key, value in metrics[name].items() if not key.startswith("answering")}
    if rise:
        metrics["source"] |= {"bits_per_byte": bits, "answering_gain": gain}
        metrics["trained"] |= {"answering_change": rise, "answering_change_interval": [rise - 0.08, rise + 0.08]}
    assert [one.passed for one in check_run(metrics, run.workflow, max_loss) if one.name == "answering"] == [passed]


def test_worse_answers_alone_are_met_with_a_size_that_merges_less(measured):
    run = Record(Store(measured), "sound")
    metrics = copy.deepcopy(run.metrics)
    metrics["source"] |= {"answering_gain": 99, "inside": None, "generation": {}}
    metrics["trained"] = metrics["source"] | {"bytes_per_token": run.metrics["trained"]["bytes_per_token"]}
    metrics["trained"] |= {"answering_change": 9, "answering_change_interval": [8, 10]}
    workflow = run.workflow.with_tokens(512)
    verdict = judge(metrics, workflow, run.finished("tokenizer").report, {})
    assert failed(verdict.checks) == {"answering"} and verdict.advice[0][1] == {"tokenizer.vocab_size": "auto"}
    assert [one.title for one in verdict.findings if verdict.tone_of(one) == "bad"] == ["Loss on answers"]


@pytest.mark.parametrize(("bits", "passed"), [(1.04, True), (1.06, False)])
def test_the_default_loss_is_a_twentieth(measured, bits, passed):
    run = Record(Store(measured), "sound")
    metrics = copy.deepcopy(run.metrics)
    metrics["source"]["bits_per_byte"], metrics["trained"]["bits_per_byte"] = 1, bits
    assert check_run(metrics, run.workflow)[0].passed is passed


def test_an_unfinished_run_is_refused(workflow, tmp_path):
    tasks.run(workflow, name="begun", outputs=tmp_path / "out", until="corpus")
    assert "is not done" in invoke_json("check", "begun", "--outputs", tmp_path / "out", status=2)["error"]


def test_a_chat_model_trains_on_its_own_replies_and_is_asked_through_its_template(workflow, tmp_path, english):
    tokenizer = tiny.byte_level(english)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}"
    chat = tiny.save(tmp_path / "chat", tokenizer, tiny.model(tokenizer))
    settings = {"model": str(chat), "eval.prompts": 2, "tokenizer.mode": "extend", "tokenizer.vocab_size": 360}
    settings |= {"init.method": "retok", "corpus.generated_tokens": 256, "tokenizer.priced_tokens": 256}
    tasks.run(workflow, settings=settings, name="chat", outputs=tmp_path / "out")
    run = Record(Store(tmp_path / "out"), "chat")
    assert run.read("replies")["conversations"] and run.read("train")["chat_tokens"]
    assert {"stopped", "followed"} <= run.metrics["trained"]["generation"]["chat"]["new"].keys()
    asked = run.read("eval", "generation.json")["trained"]["chat"]["new"][0]["prompt"]
    assert asked in html.unescape((run.folder / "report.html").read_text())
