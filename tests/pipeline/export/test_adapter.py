import copy
import json

import pytest
import tiny
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from running import invoke, invoke_json, tiny_workflow, write_jsonl
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tokengraft import tasks

pytestmark = pytest.mark.filterwarnings("ignore")


def extend(workflow, outputs, name="more"):
    settings = {"tokenizer.mode": "extend", "tokenizer.vocab_size": 350, "init.method": "retok", "train.tokens": 0}
    tasks.run(workflow, name=name, outputs=outputs, settings=settings | {"tokenizer.priced_tokens": 256}, until="init")
    return outputs


@pytest.fixture(scope="module")
def extended(tmp_path_factory, source_folder, ukrainian):
    """The run `more`, and `served`, which declares vllm."""
    folder = tmp_path_factory.mktemp("extended")
    workflow = tiny_workflow(source_folder, write_jsonl(folder / "uk.jsonl", ukrainian))
    return extend(workflow | {"export": ["vllm"]}, extend(workflow, folder / "outputs"), "served")


def save_adapter(folder, model, **config):
    torch.manual_seed(0)
    adapted = get_peft_model(copy.deepcopy(model), LoraConfig(r=2, **config))
    with torch.no_grad():
        for part in adapted.parameters():
            part += 0.1 * torch.randn_like(part) * part.requires_grad
    adapted.save_pretrained(folder)
    return adapted.eval()


ON_EMBEDDINGS = [
    {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
    {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
]


@pytest.mark.parametrize("config", ON_EMBEDDINGS)
def test_on_old_tokens_the_carried_adapter_does_what_it_did(config, extended, source_model, tmp_path):
    adapted = save_adapter(tmp_path / "adapter", source_model, **config)
    report = invoke_json(
        "export", "more", out := tmp_path / "out", "--adapter", tmp_path / "adapter", "--outputs", extended
    )
    assert len(report["adapter"]["carried_through_pieces"]) >= 2
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in out.iterdir())
    # Without an index, vLLM would read the adapter's file as a part of the model.
    listed = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    assert listed == dict.fromkeys(load_file(out / "model.safetensors"), "model.safetensors")
    base = AutoModelForCausalLM.from_pretrained(extended / "runs/more/model")
    ids, size = torch.arange(300, 320)[None], source_model.config.vocab_size
    expected = adapted(ids).logits
    assert not torch.allclose(expected, source_model(ids).logits, atol=0.1)
    for model in (
        PeftModel.from_pretrained(base, out),
        AutoModelForCausalLM.from_pretrained(out.rename(tmp_path / "moved")),
    ):
        torch.testing.assert_close(model(ids).logits[..., :size], expected, atol=1e-4, rtol=1e-4)


def test_an_adapter_of_another_model_is_refused(extended, source_tokenizer, tmp_path):
    save_adapter(tmp_path / "wide", tiny.model(source_tokenizer, hidden_size=64), target_modules=["q_proj"])
    save_adapter(
        tmp_path / "grown",
        tiny.model(source_tokenizer, vocab_size=400),
        target_modules=["q_proj"],
        modules_to_save=["lm_head"],
    )
    for name, cause in (
        ("wide", "no adapter of the run's source"),
        ("grown", "has 400 tokens"),
        ("none", "lacks adapter_config"),
    ):
        result = invoke("export", "more", tmp_path / "out", "--adapter", tmp_path / name, "--outputs", extended)
        assert result.exit_code == 2 and cause in result.stderr and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("config", "run"),
    [
        ({"target_modules": ["q_proj"]}, ["served"]),
        (ON_EMBEDDINGS[0], ["served"]),
        (ON_EMBEDDINGS[1], ["more", "--format=vllm"]),
    ],
)
def test_for_vllm_the_adapter_is_in_the_weights(config, run, extended, source_model, tmp_path):
    adapted, ids = save_adapter(tmp_path / "adapter", source_model, **config), torch.arange(300, 320)[None]
    invoke_json("export", *run, out := tmp_path / "out", "--adapter", tmp_path / "adapter", "--outputs", extended)
    assert not list(out.rglob("adapter*"))
    model, expected = AutoModelForCausalLM.from_pretrained(out), adapted(ids).logits
    assert model.config.tie_word_embeddings == (config not in ON_EMBEDDINGS)
    torch.testing.assert_close(model(ids).logits[..., : expected.shape[-1]], expected, atol=1e-4, rtol=1e-4)


def test_tokens_added_in_spare_rows_are_refused(workflow, source_tokenizer, tmp_path):
    size, grown = len(source_tokenizer), copy.deepcopy(source_tokenizer)
    padded = tiny.model(source_tokenizer, vocab_size=size + 8)
    outputs = extend(
        workflow | {"model": str(tiny.save(tmp_path / "padded", source_tokenizer, padded))}, tmp_path / "o"
    )
    grown.add_tokens(["<cite>"])
    for name in ("plain", "listed", "trained"):
        adapted = save_adapter(tmp_path / name, padded, **ON_EMBEDDINGS[1])
    source_tokenizer.save_pretrained(tmp_path / "plain")
    grown.save_pretrained(tmp_path / "listed")
    adapted.get_input_embeddings().weight.data[size] = 5.0
    adapted.save_pretrained(tmp_path / "trained")
    for name, status, words in (("listed", 2, "such as <cite>"), ("trained", 2, "spare embeddings"), ("plain", 0, "")):
        result = invoke("export", "more", tmp_path / "out", "--adapter", tmp_path / name, "--outputs", outputs)
        assert result.exit_code == status and words in result.stderr
