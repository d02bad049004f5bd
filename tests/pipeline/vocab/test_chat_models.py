"""What a chat model keeps: its templates, the tokens that they name, and the token that ends its answers."""

import json
import logging

import pytest
import tiny
import torch
from running import invoke_json
from transformers import AutoModelForCausalLM, AutoTokenizer

from tokengraft import tasks
from tokengraft.pipeline.hub.repository import pin_model
from tokengraft.pipeline.teacher.generate import generate_documents
from tokengraft.pipeline.vocab.chat import ChatEncoder
from tokengraft.pipeline.vocab.files import as_vocabulary, load_vocabulary, read_vocabulary

SPECIALS = (tiny.END, "<|user|>", "<|bot|>", "<|done|>")
TEMPLATE = (
    "{% for m in messages %}{{ '<|user|>' if m.role == 'user' else '<|bot|>' }}{{ m.content }}<|done|>{% endfor %}"
    "{% if add_generation_prompt %}<|bot|>{% endif %}"
)
HELLO = [{"role": "user", "content": "the cat"}]


@pytest.fixture
def chat_tokenizer(english):
    tokenizer = tiny.byte_level(english, specials=SPECIALS, bos_token=tiny.END, eos_token="<|done|>")
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def exported(workflow, tmp_path, tokenizer, *options, **config):
    workflow["model"] = str(tiny.save(tmp_path / "chat", tokenizer, tiny.model(tokenizer, **config)))
    tasks.run(workflow, settings={"init.method": "retok"}, name="c", outputs=tmp_path / "o", until="init")
    invoke_json("export", "c", tmp_path / "out", *options, "--outputs", tmp_path / "o")
    return tmp_path / "out"


def test_adopting_a_base_models_tokenizer_keeps_the_stop_token(workflow, tmp_path, chat_tokenizer, ukrainian):
    base = tiny.byte_level(ukrainian, specials=SPECIALS)
    workflow["tokenizer"] = {"mode": "adopt", "from": str(tiny.save(tmp_path / "base", base))}
    model = AutoModelForCausalLM.from_pretrained(exported(workflow, tmp_path, chat_tokenizer))
    assert model.generation_config.eos_token_id == SPECIALS.index("<|done|>")
    assert model.lm_head.weight[:4].equal(tiny.model(chat_tokenizer).lm_head.weight[:4])


def test_replacing_a_chat_models_tokenizer_is_warned_of(workflow, tmp_path, chat_tokenizer):
    exported(workflow, tmp_path, chat_tokenizer)
    assert "does not suit this model: this is a chat model" in str(
        invoke_json("status", "c", "--outputs", tmp_path / "o")["stages"]["tokenizer"]["notes"]
    )


def test_every_template_and_named_token_and_the_processor_come_along(workflow, tmp_path, english):
    tokenizer = tiny.byte_level(
        english, specials=SPECIALS, eos_token=tiny.END, extra_special_tokens={"eot_token": "<|done|>"}
    )
    tokenizer.chat_template = {"default": "{{ messages[0].content }}{{ eot_token }}", "tool_use": "tools"}
    (tmp_path / "chat").mkdir()
    (tmp_path / "chat/preprocessor_config.json").write_text('{"size": 8}')
    out = exported(workflow, tmp_path, tokenizer)
    loaded = AutoTokenizer.from_pretrained(out)
    assert loaded.apply_chat_template(HELLO, tokenize=False) == "the cat<|done|>"
    assert loaded.apply_chat_template(HELLO, chat_template="tool_use", tokenize=False) == "tools"
    assert ChatEncoder(load_vocabulary(out)).render(HELLO) == "the cat<|done|>"
    assert as_vocabulary(tokenizer).named_tokens == {"eot_token": "<|done|>"}
    assert json.loads((out / "preprocessor_config.json").read_text()) == {"size": 8}


def test_a_named_token_that_the_new_tokenizer_lacks_is_not_added(workflow, tmp_path, target_tokenizer, english):
    source = tiny.byte_level(english, eos_token=tiny.END, extra_special_tokens={"image_token": "<image>"})
    source.chat_template = "{{ messages[0].content }}"
    workflow["tokenizer"] = {"mode": "adopt", "from": str(tiny.save(tmp_path / "adopted", target_tokenizer))}
    assert len(AutoTokenizer.from_pretrained(exported(workflow, tmp_path, source))) == len(target_tokenizer)


def test_gguf_keeps_a_stop_token_that_is_not_the_tokenizers_eos(workflow, tmp_path, english):
    gguf = pytest.importorskip("gguf")
    tokenizer = tiny.byte_level(english, specials=SPECIALS)
    out = exported(workflow | {"export": ["gguf"]}, tmp_path, tokenizer, "--format", "gguf", eos_token_id=3)
    fields = gguf.GGUFReader(out / "model.gguf").fields
    assert fields["tokenizer.ggml.token_type"].contents(3) == gguf.TokenType.CONTROL
    assert fields["tokenizer.ggml.tokens"].contents(fields["tokenizer.ggml.eot_token_id"].contents()) == "<|done|>"


def test_a_chat_model_converses_with_itself(chat_tokenizer, caplog):
    model, vocabulary = tiny.model(chat_tokenizer), as_vocabulary(chat_tokenizer)
    endless = tiny.model(chat_tokenizer, "phi")
    endless.lm_head.bias.data[: len(SPECIALS)] = -100
    with caplog.at_level(logging.WARNING):
        generate_documents(endless, vocabulary, 512, 0)
    assert "little chat is replayed" in caplog.text

    ids = torch.tensor([chat_tokenizer("<|user|>the cat<|done|><|bot|>the house<|done|>")["input_ids"]])
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(150):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert [*HELLO, {"role": "assistant", "content": "the house"}] in generate_documents(model, vocabulary, 512, 0)


@pytest.mark.parametrize(
    "content", ["{{ m.content }}", "{% for part in m.content | selectattr('type') %}{{ part.text }}{% endfor %}"]
)
def test_a_template_that_only_a_processor_has_makes_a_chat_model(tmp_path, source_tokenizer, source_model, content):
    folder = tiny.save(tmp_path, source_tokenizer, source_model)
    template = "{% for m in messages %}[{{ m.role }}]" + content + "{% endfor %}"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    assert pin_model(str(folder), "model").is_chat
    for vocabulary in (load_vocabulary(folder), read_vocabulary(folder)):
        assert ChatEncoder(vocabulary).render([{"role": "user", "content": "the cat"}]) == "[user]the cat"
