"""Surgery on files: what changes, what must not, and what is refused."""

import json
import shutil

import architectures
import numpy as np
import pytest
import tiny
import torch
from grafting import edit_json, load, permutation, renumbered, stored, transplant
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

from tokengraft.pipeline.checkpoint.layout import LazyTensor, check_model, read_header, read_layout, write_tensors
from tokengraft.pipeline.checkpoint.surgery import write_trained
from tokengraft.pipeline.hub.repository import INDEX
from tokengraft.pipeline.model.loading import device_map
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import read_json
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.pipeline.vocab.files import as_vocabulary, load_vocabulary


def sharded(folder, tokenizer, dtype=torch.bfloat16):
    model = architectures.build("mistral", tokenizer).to(dtype)
    model.model.norm.float()  # checkpoints may mix dtypes
    return tiny.save(folder, tokenizer, model, max_shard_size="12KB")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_shards_dtypes_and_the_body_are_kept(tmp_path, source_tokenizer, target_tokenizer, dtype):
    source, out = sharded(tmp_path / "source", source_tokenizer, dtype), tmp_path / "out"
    rows = transplant(source, as_vocabulary(target_tokenizer), out).rows
    before, after = stored(source), stored(out)
    assert read_json(out / INDEX)["weight_map"] == read_json(source / INDEX)["weight_map"]
    assert read_json(out / INDEX)["metadata"]["total_size"] == sum(part.nbytes for part in after.values())
    expected = before | {"model.embed_tokens.weight": rows.input.to(dtype), "lm_head.weight": rows.head.to(dtype)}
    assert_close(after, expected, rtol=0, atol=0)
    assert all(path.stat().st_nlink == 1 and not path.is_symlink() for path in out.iterdir())

    name = "model.layers.1.mlp.up_proj.weight"
    write_trained(out, rows, tmp_path / "trained", {name: after[name].float() * 2})
    assert_close(stored(tmp_path / "trained"), after | {name: after[name] * 2}, rtol=0, atol=0)
    with pytest.raises(ValueError, match="stores no lora_A"):
        write_trained(out, rows, tmp_path / "wrong", {"lora_A": torch.ones(2)})


def test_written_files_are_what_the_safetensors_library_reads(tmp_path):
    old = {"flags": torch.tensor([True, False, True]), "step": torch.tensor(7), "none": torch.ones(0, 2)}
    save_file(old, tmp_path / "old")
    new = {"wide": torch.randn(1100, 2000).T, "scale": torch.tensor(0.5)}
    made = {name: LazyTensor.of(part, "BF16") for name, part in new.items()}
    write_tensors(tmp_path / "new", read_header(tmp_path / "old") | made)
    expected = old | {name: part.bfloat16() for name, part in new.items()}
    assert_close(load_file(tmp_path / "new"), expected, rtol=0, atol=0)


def test_every_id_in_the_configs_follows_its_token(tmp_path, english):
    """Ids left in the configs name other tokens, or lie beyond a smaller matrix and break loading."""
    specials = (tiny.END, "<pad>", "<stop>")
    large = tiny.byte_level(english, specials=specials, eos_token=tiny.END, bos_token=tiny.END, pad_token="<pad>")
    built = architectures.save(tmp_path / "built", "gemma2", english)
    large = renumbered(as_vocabulary(large), np.arange(len(large))[::-1])
    transplant(built, large, tmp_path / "source")
    end, pad, stop = map(large.tokenizer.token_to_id, specials)
    edit_json(tmp_path / "source/config.json", pad_token_id=pad, eos_token_id=[end, stop])
    phrase = large.split(b" teacher")
    edit_json(tmp_path / "source/generation_config.json", eos_token_id=[end, stop], bad_words_ids=[phrase])

    small = tiny.byte_level(english, 270, specials, eos_token=tiny.END, bos_token=tiny.END, pad_token="<pad>")
    transplant(tmp_path / "source", as_vocabulary(small), tmp_path / "out")
    model = load(tmp_path / "out")
    assert (model.config.pad_token_id, model.get_input_embeddings().padding_idx) == (1, 1)
    assert model.config.eos_token_id == model.generation_config.eos_token_id == [0, 2]
    assert small.decode(model.generation_config.bad_words_ids[0]) == " teacher"


def test_ids_that_the_config_leaves_to_its_class_move_too(tmp_path, english):
    source = architectures.save(tmp_path / "source", "roberta", english)
    config = {key: value for key, value in read_json(source / "config.json").items() if "token_id" not in key}
    (source / "config.json").write_text(json.dumps(config))
    new_ids = permutation(config["vocab_size"])
    transplant(source, renumbered(load_vocabulary(source), new_ids), tmp_path / "out")
    assert read_json(tmp_path / "out/config.json")["pad_token_id"] == new_ids[1]


def test_a_tied_config_with_two_different_tensors_is_untied(tmp_path, english):
    source = architectures.save(tmp_path / "source", "mistral", english)
    edit_json(source / "config.json", tie_word_embeddings=True)
    transplant(source, load_vocabulary(source), tmp_path / "out")
    assert_close(stored(tmp_path / "out"), stored(source))
    assert not read_json(tmp_path / "out/config.json")["tie_word_embeddings"]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "llama", "quantization_config": {"quant_method": "gptq"}}, r"quantized \(gptq\)"),
        ({"model_type": "bert", "architectures": ["BertForMultipleChoice"]}, "cannot be compared"),
        ({"model_type": "homemade", "auto_map": {"AutoConfig": "code.Config"}}, "code from its own repository"),
        ({"model_type": "gemma3n_text"}, "embed_tokens_per_layer.weight depends on token ids"),
        ({"model_type": "mobilebert", "architectures": ["MobileBertForMaskedLM"]}, "predictions.dense.weight depends"),
        ({}, "no config.json"),
    ],
)
def test_refusals_need_only_the_config(tmp_path, config, words):
    """A second table indexed by token id would silently keep the old vocabulary's order."""
    if config:
        (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=words):
        check_model(tmp_path)


def test_faulty_weights_are_refused_by_name(tmp_path, source_folder):
    folder = shutil.copytree(source_folder, tmp_path / "model")
    path, tensors = folder / "model.safetensors", stored(source_folder)
    table = tensors["model.embed_tokens.weight"]
    for change, words in [
        ({"draft_head.weight": table.clone()}, "draft_head.weight .* has a row for each token"),
        ({"model.embed_tokens.weight": table.to(torch.int8)}, "lack a floating-point model.embed_tokens.weight"),
        ({"model.embed_tokens.weight": table[:-1]}, "matches its config.json"),
    ]:
        save_file(tensors | change, path)
        with pytest.raises(InputError, match=words):
            check_model(folder)
    save_file({name: part for name, part in tensors.items() if name != "model.norm.weight"}, path)
    with pytest.raises(InputError, match=r"lack model\.norm\.weight"):
        load(folder)
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(InputError, match=r"model\.safetensors is damaged"):
        check_model(folder)
    path.rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"pytorch_model\.bin is damaged"):
        check_model(folder)


def test_a_missing_shard_does_for_a_donor_but_not_for_surgery(tmp_path, source_tokenizer):
    source = sharded(tmp_path / "source", source_tokenizer)
    shard = read_json(source / INDEX)["weight_map"]["model.layers.1.mlp.up_proj.weight"]
    (source / shard).unlink()
    assert len(read_layout(source).rows()) == len(source_tokenizer)
    with pytest.raises(InputError, match=f"lacks {shard}"):
        transplant(source, load_vocabulary(source), tmp_path / "out")


@pytest.mark.parametrize(
    ("device", "free", "spread"), [("cuda", 80e9, False), ("cuda", 16e9, True), ("cuda:1", 1, False)]
)
def test_a_model_is_spread_over_gpus_only_if_one_is_too_small(tmp_path, monkeypatch, device, free, spread):
    AutoConfig.for_model("llama").save_pretrained(tmp_path)  # 7B
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free, free))
    runtime = Runtime(torch.device(device), torch.bfloat16)
    assert device_map(tmp_path, runtime) == ("auto" if spread else {"": runtime.device})


@pytest.mark.slow
def test_new_rows_leave_gpt2s_english_alone(tmp_path):
    """GPT-2's logits are far below zero, so a small random head row outscores every real token."""
    from tokengraft.pipeline.hub.repository import fetch, pin_model
    from tokengraft.pipeline.vocab.vocabulary import Vocabulary

    folder = fetch(pin_model("openai-community/gpt2", "model"), "weights")
    source = load_vocabulary(folder)
    tokenizer = load_vocabulary(folder).tokenizer
    tokenizer.add_tokens([f"{chr(0x10D0 + i // 10)}{chr(0x10D0 + i % 10)}ება" for i in range(100)])
    target = Vocabulary(tokenizer.to_str(), {role: source.names[i] for role, i in source.roles.items()})
    ids = torch.from_numpy(source.encode(["The river rose all night, and by morning the lower town had been"])[0])[None]

    def behaviour(path):
        model = AutoModelForCausalLM.from_pretrained(path)
        return model.generate(ids, max_new_tokens=12, do_sample=False).tolist(), model(ids, labels=ids).loss.item()

    text, loss = behaviour(folder)
    for method in ("mean", "retok"):
        transplant(folder, target, tmp_path / method, method)
        assert behaviour(tmp_path / method) == (text, pytest.approx(loss, rel=0.01))
