"""Tokens that are read and never written, judged with stock transformers."""

import copy
import json
from pydoc_data.topics import topics

import numpy as np
import pytest
import tiny
import torch
from running import invoke_json, tiny_workflow, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer

from tokengraft import tasks
from tokengraft.pipeline import InputError, transplant
from tokengraft.pipeline.evaluate.passages import choose_passages, halves

READ_ONLY = {"tokenizer.mode": "extend", "tokenizer.read_only": True, "tokenizer.vocab_size": 370}


@pytest.fixture(scope="module", params=["llama", pytest.param("phi", marks=pytest.mark.slow)])
def made(request, tmp_path_factory, source_tokenizer, english, ukrainian):
    folder = tmp_path_factory.mktemp("read_only")
    source = tiny.pretrained(source_tokenizer, [*english[:20], *ukrainian], request.param)
    workflow = tiny_workflow(
        tiny.save(folder / "source", source_tokenizer, source), write_jsonl(folder / "uk.jsonl", ukrainian)
    )
    workflow["corpus"]["test"] = str(write_jsonl(folder / "test.jsonl", tiny.documents(tiny.UKRAINIAN, 2, seed=5)))
    settings = READ_ONLY | {"eval.prompts": 2, "train.tokens": 2048}
    result = tasks.run(workflow, settings=settings, name="r", outputs=folder / "o")
    invoke_json("export", "r", folder / "export", "--outputs", folder / "o")
    return source, AutoModelForCausalLM.from_pretrained(folder / "export"), folder, result["metrics"]


def test_old_tokens_give_the_sources_distribution(made, source_tokenizer, english):
    source, result, *_ = made
    ids = source_tokenizer(english[0], return_tensors="pt")["input_ids"]
    ours, theirs = (model(ids).logits.softmax(-1) for model in (result, source))
    torch.testing.assert_close(ours[..., : theirs.shape[-1]], theirs, atol=1e-5, rtol=0)


def test_no_new_token_is_likely_after_any_input(made, source_tokenizer):
    ids = torch.randint(made[1].config.vocab_size, (16, 40), generator=torch.Generator().manual_seed(0))
    assert made[1](ids).logits.softmax(-1)[..., len(source_tokenizer) :].sum(-1).max() < 1e-6
    assert made[3]["trained"]["generation"]["new_token_share"] == 0
    assert "segmentation" not in made[3]["trained"]


def test_it_is_scored_as_a_merged_prompt_and_an_old_continuation(made, source_tokenizer):
    source, result, folder, metrics = made
    merging, nats, size = AutoTokenizer.from_pretrained(folder / "export"), np.zeros(2), 0
    start = source_tokenizer(metrics["source"]["start"])["input_ids"]
    for prompt, rest in map(halves, choose_passages(tiny.documents(tiny.UKRAINIAN, 2, seed=5), 2)):
        old, size = source_tokenizer(rest)["input_ids"], size + len(rest.encode())
        for i, (model, tokenizer) in enumerate([(source, source_tokenizer), (result, merging)]):
            logs = model(torch.tensor([start + tokenizer(prompt)["input_ids"] + old])).logits[0].log_softmax(-1)
            nats[i] -= logs[-len(old) - 1 : -1][range(len(old)), old].sum().item()
    scores = [metrics[name]["bits_per_byte"] for name in ("source", "trained")]
    assert scores == pytest.approx(nats / np.log(2) / size, abs=2e-4)
    assert metrics["trained"]["bytes_per_token"] > 1.5 * metrics["source"]["bytes_per_token"]


def test_training_brings_it_nearer_the_source(made):
    curve = json.loads((made[2] / "o/runs/r/train/losses.json").read_text())["validation"]
    assert curve[-1]["divergence"] < curve[0]["divergence"]
    assert "second half" in (made[2] / "o/runs/r/report.html").read_text()


@pytest.mark.parametrize(
    "setting",
    [{"init.untie": False}, {"train.rows": "all"}, {"tokenizer.keep_size": True}, {"tokenizer.max_loss": 0.1}],
    ids=str,
)
def test_what_would_change_its_writing_is_refused(workflow, tmp_path, setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        tasks.run(workflow, settings=READ_ONLY | setting, outputs=tmp_path / "o")


def test_a_model_that_engines_keep_tied_is_refused(workflow, tmp_path, source_tokenizer):
    workflow["model"] = str(tiny.save(tmp_path / "gemma", source_tokenizer, tiny.model(source_tokenizer, "gemma2")))
    with pytest.raises(InputError, match="input embeddings"):
        tasks.run(workflow, settings=READ_ONLY, outputs=tmp_path / "o")


def test_a_tokenizer_that_drops_old_tokens_is_refused(source_model, source_tokenizer, target_tokenizer):
    with pytest.raises(InputError, match="keeps them all"):
        transplant(source_model, source_tokenizer, target_tokenizer, "retok", settings={"tokenizer.read_only": True})


def silenced(source, tokenizer, texts, words=200):
    target = copy.deepcopy(tokenizer)
    target.add_tokens([f" слово{i}" for i in range(words)])
    return transplant(source, tokenizer, target, "retok", texts, settings={"tokenizer.read_only": True})


@torch.no_grad()
def loudest(model, tokenizer, texts, length=64):
    chances = (model(torch.tensor([tokenizer.encode(text)[:length]])).logits.softmax(-1) for text in texts)
    return max(float(one[..., len(tokenizer) :].sum(-1).max()) for one in chances)


def test_new_tokens_are_silent_in_a_chat(english):
    tokenizer = tiny.byte_level(english, specials=(tiny.END, "<|turn|>", "<|done|>"))
    tokenizer.chat_template = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|done|>{% endfor %}"
    turns = (
        [{"role": "user", "content": text[:30]}, {"role": "assistant", "content": text[30:70]}] for text in english
    )
    chats = [tokenizer.apply_chat_template(one, tokenize=False) for one in turns]
    result = silenced(tiny.pretrained(tokenizer, chats[:-8]), tokenizer, english[:8])
    assert loudest(result, tokenizer, chats[-8:]) < 1e-6


def test_a_soft_cap_is_allowed_for_or_else_refused(source_tokenizer, english):
    def capped(cap):
        return tiny.pretrained(source_tokenizer, english, "gemma3_text", 30, head_dim=16, final_logit_softcapping=cap)

    assert loudest(silenced(capped(16.0), source_tokenizer, english[:8]), source_tokenizer, english[-8:]) < 1e-6
    with pytest.raises(InputError, match="caps its logits at 5"):
        silenced(capped(5.0), source_tokenizer, english[:8])


@pytest.mark.slow
def test_granite_is_silent_within_its_instructions_for_tools():
    """Some of its states there point away from all those of ordinary text."""
    name = "ibm-granite/granite-4.0-350m"
    tokenizer, source = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)
    city = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name"}}}
    tools = [{"type": "function", "function": {"name": "time", "description": "The time there", "parameters": city}}]
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "Is it noon in Graz?"}], tools, tokenize=False)
    result = silenced(source.float(), tokenizer, list(topics.values())[:12], 4096)
    assert loudest(result, tokenizer, [chat, "the " * 64], 256) < 1e-6
