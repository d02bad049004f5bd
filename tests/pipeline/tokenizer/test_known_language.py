"""Extending a model that knows the language: whole runs, on a source that is trained until it does."""

import json
import logging
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from running import built, invoke_json, states, tiny_workflow, write_jsonl
from transformers import AutoModelForCausalLM

from tokengraft import tasks
from tokengraft.pipeline.config.workflow import STAGES
from tokengraft.pipeline.resources.budget import Budget
from tokengraft.pipeline.tokenizer import grow, loss_limit
from tokengraft.pipeline.vocab.files import load_vocabulary
from tokengraft.tasks.plan import choices

pytestmark = pytest.mark.slow
# An adapted backbone soon learns so small a grammar anew, and then no merge costs it anything.
HEAD_ALONE = {"train__body": "frozen"}


def sentences(count, seed=0):
    """After "a", the next letter is a coin's toss. After "c", the word before settles it.

    Nothing else depends on what stands further back. A tiny model would find that by counting tokens, so that any merge
    ruined it or not as its seed had it, and no merge cost could tell.
    """
    draw = random.Random(seed)

    def sentence():
        letter = draw.choice("xy")
        return f"{letter} c{letter} a{draw.choice('pq')} dem {draw.choice('fghi')}."

    return [" ".join(sentence() for _ in range(12)) for _ in range(count)]


@pytest.fixture(scope="module")
def knowing(tmp_path_factory):
    """A workflow whose model has a token for each letter, alone and after a space, and knows the text."""
    folder, texts = tmp_path_factory.mktemp("knowing"), sentences(200)
    tokenizer = tiny.byte_level([" a c d f g h i x y"] * 4, 266)
    ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer.encode(sentences(1, seed=1)[0])[:47]]])
    after_c = ids[0, :-1] == tokenizer.encode(" c")[0]
    # Whether a start finds the rule for "c" hangs on a CPU's rounding, and to one that has not, those merges are free.
    for seed in range(12):
        source = tiny.pretrained(tokenizer, texts, steps=400, settles=True, max_position_embeddings=48, seed=seed)
        if source(ids).logits[0, :-1].softmax(-1).gather(1, ids[0, 1:, None])[after_c].mean() > 0.85:
            break
    model = tiny.save(folder / "model", tokenizer, source)
    return tiny_workflow(model, write_jsonl(folder / "text.jsonl", texts)) | {"eval": {"passages": 8, "samples": 0}}


def extended(workflow, outputs, name="e", until=None, **settings):
    dotted = {"tokenizer.mode": "extend", "tokenizer.vocab_size": 280, "tokenizer.priced_tokens": 4096}
    dotted |= {key.replace("__", "."): value for key, value in settings.items()}
    return tasks.run(workflow, settings=dotted, name=name, outputs=outputs, until=until), outputs / "runs" / name


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    return tmp_path_factory.mktemp("extended")


def test_a_budget_buys_obvious_merges_and_not_those_that_hide_a_choice(knowing, outputs):
    result, run = extended(knowing, outputs, tokenizer__max_loss=0.07, train__tokens=16384, **HEAD_ALONE)
    new = set(load_vocabulary(run / "tokenizer").tokens[266:])
    assert new and new <= {b" de", b"em", b" dem", b" ap", b" aq"}
    metrics = result["metrics"]
    assert metrics["budget"]["kept"] and metrics["budget"]["validation"] <= 0.07
    assert metrics["trained"]["bytes_per_token"] > 1.1 * metrics["source"]["bytes_per_token"]
    invoke_json("report", "e", "--outputs", outputs)
    assert "rise in bits per byte" in (run / "report.html").read_text()


def test_a_first_estimate_that_misses_is_corrected_and_the_outcome_is_stored(knowing, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "tokengraft.tasks")
    for constant in ("_HEAD_LOSS_PER_COST", "_INPUT_LOSS_PER_COST"):
        monkeypatch.setattr(grow, constant, getattr(grow, constant) / 20)
    settings = {"tokenizer__max_loss": 0.07, "train__tokens": None} | HEAD_ALONE
    result, run = extended(knowing, tmp_path, until="train", **settings)
    assert "over the limit of 7.0%, so it is made again with fewer" in caplog.text
    assert 266 < len(load_vocabulary(run / "model")) < 280 and not load_vocabulary(run / "model").index.get(b" cx")
    assert "earlier_models" not in result and list(result["stages"]) == list(STAGES)
    shown = invoke_json("inspect", "e", "train", "--outputs", tmp_path)["report"]
    assert "within the limit" in shown["against_the_source"] and shown["retries"]

    assert any("train-" in str(one) for one in invoke_json("gc", "--outputs", tmp_path)["removed"])
    assert states(invoke_json("status", "e", "--outputs", tmp_path))["train"] == "done"
    result, _ = extended(knowing, tmp_path, **settings)
    assert built(result) == ["eval"] and result["metrics"]["budget"]["kept"]
    assert not built(invoke_json("rerun", "e", "--outputs", tmp_path))
    assert built(invoke_json("rerun", "e", "--force", "train", "--until", "train", "--outputs", tmp_path)) == ["train"]
    assert states(invoke_json("status", "e", "--outputs", tmp_path))["train"] == "done"
    invoke_json("export", "e", tmp_path / "export", "--outputs", tmp_path)
    assert len(load_vocabulary(tmp_path / "export")) == len(load_vocabulary(run / "tokenizer"))

    further = {"train__from": str(run / "model"), "train__tokens": 256}
    assert "train" in built(extended(knowing, tmp_path, "on", until="train", **settings | further)[0])


def test_a_near_miss_doubles_a_budget_that_the_run_chose_and_no_other(knowing, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "tokengraft.tasks")
    monkeypatch.setattr(loss_limit, "_ROOM_FOR_TRAINING", 1e6)  # every loss is near
    monkeypatch.setattr(choices, "default_budget", lambda *_: Budget(2048, "this is a test"))
    settings = {"tokenizer__max_loss": 0.5, "train__tokens": None, "until": "train"}

    def shown():
        return invoke_json("inspect", "e", "train", "--outputs", tmp_path)["report"]

    _, run = extended(knowing, tmp_path, **settings)
    assert caplog.text.count("twice as many follow") == caplog.text.count("trained again on twice as many") == 1
    assert shown()["budget"] == 4096 and "Trained on 2,048 tokens" in shown()["retries"][0]["because"]
    assert json.loads((run / "run.json").read_text())["inputs"]["retries"]["cpu_seconds"] > 0
    invoke_json("report", "e", "--outputs", tmp_path)
    assert "given up. Trained on 2,048 tokens" in (run / "report.html").read_text()

    result, back = extended(knowing, tmp_path, "back", **settings | {"train__tokens": 2048})
    assert not built(result)
    shutil.rmtree(back)
    assert any("train-" in str(one) for one in invoke_json("gc", "--outputs", tmp_path)["removed"])
    assert not built(extended(knowing, tmp_path, **settings)[0])
    assert built(invoke_json("rerun", "e", "--force", "train", "--until", "train", "--outputs", tmp_path)) == ["train"]
    assert shown()["budget"] == 4096

    extended(knowing, tmp_path, **settings | {"train__tokens": 2048})
    assert shown()["budget"] == 2048 and not shown()["retries"]


def test_a_missed_budget_is_said(knowing, outputs):
    result, _ = extended(knowing, outputs, tokenizer__max_loss=0.05, init__method="mean", train__tokens=0)
    assert "over the limit of 5.0%, and " in " ".join(result["stages"]["init"]["notes"])
    assert not result["metrics"]["budget"]["kept"]
    assert "where at most 5.0% passes" in result["check"]["failed"][0]


def test_a_large_loss_is_said_with_what_would_help(knowing, outputs):
    result, _ = extended(knowing, outputs, init__method="mean", train__tokens=0)
    assert "worse than the source" in result["check"]["headline"] and not result["check"]["passed"]
    assert "init.method=fitted" in result["check"]["next"] and "mode=extend" not in result["check"]["next"]


def test_with_no_gradient_a_first_pieces_probability_is_shared_and_not_counted_twice(knowing, outputs):
    run = extended(knowing, outputs, until="init", tokenizer__words=["ap", "aq"], tokenizer__vocab_size="auto")[1]
    source, target = load_vocabulary(Path(knowing["model"])), load_vocabulary(run / "init")
    before, after = (AutoModelForCausalLM.from_pretrained(folder) for folder in (knowing["model"], run / "init"))
    ids = torch.tensor([[source.start, *source.encode([" x cx"])[0]]])
    family = [i for i, token in enumerate(target.tokens) if token.startswith(b" a")]
    chances = after(ids).logits[0, -1].softmax(-1)
    assert len(family) == 3 and chances[target.index[b" a"]] < 0.05
    assert before(ids).logits[0, -1].softmax(-1)[family[0]] > 0.9
    assert chances[family[1:]].sum() > 0.7 and chances[family[1:]].min() > 0.15


@pytest.mark.parametrize(
    ("settings", "pieces_change"), [({}, True), ({"train__rows": "new"}, False), ({"init__untie": False}, False)]
)
def test_old_input_rows_stay_and_only_the_pieces_head_rows_may_change(knowing, outputs, settings, pieces_change):
    run = extended(knowing, outputs, until="train", **settings)[1]
    source, start, end = map(AutoModelForCausalLM.from_pretrained, (knowing["model"], run / "init", run / "train"))
    old, target = source.lm_head.weight, load_vocabulary(run / "tokenizer")
    assert end.get_input_embeddings().weight[: len(old)].equal(old)
    assert not end.get_input_embeddings().weight.equal(start.get_input_embeddings().weight)
    pieces = np.concatenate([load_vocabulary(Path(knowing["model"])).split(token) for token in target.tokens[266:]])
    changed = (end.lm_head.weight[: len(old)] != old).any(1).nonzero()[:, 0].tolist()
    assert changed == (np.unique(pieces).tolist() if pieces_change else [])


def test_the_reading_is_shared_by_methods_and_can_be_turned_off(knowing, tmp_path):
    for method in ("fitted", "retok"):
        extended(knowing, tmp_path, until="train", init__method=method)
    run = extended(knowing, tmp_path, until="train", train__read_tokens=0)[1]
    assert len(list(tmp_path.glob("store/reading-*"))) == 1
    assert "source_weight" not in json.loads((run / "train/report.json").read_text())


def test_outside_extend_only_a_source_that_beats_bigrams_teaches(knowing, workflow, tmp_path, monkeypatch):
    monkeypatch.setattr("tokengraft.pipeline.train.batches._KNOWS_THE_TEXT", 1.0)

    def is_taught(content, size):
        tasks.run(content, settings={"tokenizer.vocab_size": size}, name="r", outputs=tmp_path, until="train")
        return "source_weight" in json.loads((tmp_path / "runs/r/train/report.json").read_text())

    assert is_taught(knowing, 264) and not is_taught(workflow, 340)
