"""Checkpoints in the layouts that publishers use."""

import json

import architectures
import pytest
import running
import tiny
import torch
import transformers
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from tokengraft import tasks
from tokengraft.pipeline.checkpoint.layout import check_model, read_layout
from tokengraft.pipeline.checkpoint.surgery import write_grafted, write_trained
from tokengraft.pipeline.config.stages import TrainSettings
from tokengraft.pipeline.model.loading import final_hidden
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.train.context import prepare_backbone
from tokengraft.pipeline.vocab.files import load_vocabulary

TEXT = architectures.CAUSAL["qwen3"] | {"max_position_embeddings": 512}
TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}
QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
LINEAR = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 2}
LINEAR |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
WRAPPERS = {
    "gemma3": ({}, TOWER, {"mm_tokens_per_image": 4}),
    "mistral3": ({"model_type": "mistral"}, TOWER | {"model_type": "pixtral", "head_dim": 16}, {}),
    "llava": ({"model_type": "llama"}, TOWER | {"model_type": "clip_vision_model"}, {}),
    "llama4": (
        {"num_local_experts": 2, "intermediate_size_mlp": 32},
        TOWER | {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32},
        {},
    ),
    "qwen3_5": (LINEAR | {"rope_parameters": ROPE}, QWEN_TOWER, {}),
    "qwen3_vl": (
        {"rope_parameters": ROPE | {"partial_rotary_factor": 1.0, "mrope_section": [4, 2, 2]}},
        QWEN_TOWER,
        {},
    ),
}


def save_wrapper(folder, name, texts):
    tokenizer = tiny.byte_level(texts)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|image_pad|>"]})
    text, tower, outer = WRAPPERS[name]
    text = TEXT | text | {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    marker = {"image_token_id" if "qwen" in name else "image_token_index": len(tokenizer) - 1}
    config = AutoConfig.for_model(name, text_config=text, vision_config=tower, **marker, **outer)
    tiny.save(folder, tokenizer, AutoModelForImageTextToText.from_config(config))
    if name == "gemma3":  # as Google published it
        renamed = {
            key.replace("vision_tower.", "vision_tower.vision_model."): part
            for key, part in running.weights(folder).items()
        }
        save_file(renamed, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mode"), (dict.fromkeys(WRAPPERS, "extend") | {"gemma3": "replace", "qwen3_5": "adopt"}).items()
)
def test_a_wrappers_language_model_is_adapted_and_its_towers_are_copied(
    name, mode, tmp_path, english, workflow, target_tokenizer
):
    source = save_wrapper(tmp_path / "source", name, english)
    tokenizer = (
        {"from": str(tiny.save(tmp_path / "other", target_tokenizer))} if mode == "adopt" else {"vocab_size": 350}
    )
    content = workflow | {"model": str(source), "tokenizer": {"mode": mode} | tokenizer}
    settings = {
        "init.method": "retok",
        "train.body": "full",
        "train.tokens": 256,
        "train.read_tokens": 0,  # a random source would teach nothing, and training be undone
        "corpus.retain": workflow["corpus"]["train"],
    }
    tasks.run(content, name="run", outputs=tmp_path / "outputs", until="train", settings=settings)
    running.invoke_json("export", "run", out := tmp_path / "export", "--outputs", tmp_path / "outputs")

    model, loading = AutoModelForImageTextToText.from_pretrained(out, output_loading_info=True)
    original = AutoModelForImageTextToText.from_pretrained(source)
    assert not any(loading.values()) and type(model) is type(original)
    marker = model.config.image_token_id
    assert AutoTokenizer.from_pretrained(out).convert_ids_to_tokens(marker) == "<|image_pad|>"
    before, after = running.weights(source), running.weights(out)
    towers = [key for key in before if "vis" in key or "projector" in key]
    assert towers and all(before[key].equal(after[key]) for key in towers)
    assert any(not before[key].equal(after[key]) for key in before if "layers.0.input_layernorm" in key)


@pytest.mark.parametrize("name", WRAPPERS)
def test_each_wrappers_embeddings_are_found_and_replaced(name, tmp_path, english):
    source = save_wrapper(tmp_path / "source", name, english)
    check_model(source)
    doubled = read_layout(source).rows().map(lambda part: 2 * part)
    write_trained(source, doubled, tmp_path / "out")
    model, loading = AutoModelForImageTextToText.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(loading.values()) and model.get_input_embeddings().weight.equal(doubled.input)
    assert model.get_output_embeddings().weight.equal(doubled.head)


def test_the_export_of_a_wrapper_loads_with_its_processor(tmp_path, english, target_tokenizer):
    from PIL import Image

    source = save_wrapper(tmp_path / "source", "llava", english)
    tokenizer = AutoTokenizer.from_pretrained(source)
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 28}, crop_size=28)
    options = {"patch_size": 14, "image_token": "<|image_pad|>", "vision_feature_select_strategy": "default"}
    transformers.LlavaProcessor(images, tokenizer, num_additional_image_tokens=1, **options).save_pretrained(source)
    (source / "chat_template.json").write_text(json.dumps({"chat_template": "{{ messages[0].content }}!"}))
    target_tokenizer = tiny.byte_level(tiny.documents(tiny.UKRAINIAN), specials=("<|image_pad|>", tiny.END))
    target, rows = load_vocabulary(tiny.save(tmp_path / "target", target_tokenizer)), read_layout(source).rows()
    write_grafted(source, load_vocabulary(source), target, rows.fitted_to(len(target)), out := tmp_path / "out")

    processor = AutoProcessor.from_pretrained(out)
    inputs = processor(text="<|image_pad|> кіт", images=Image.new("RGB", (28, 28)), return_tensors="pt")
    assert processor.chat_template.endswith("!") and inputs["input_ids"][0, 0] == 0
    assert AutoModelForImageTextToText.from_pretrained(out)(**inputs).logits.shape[-1] == len(target)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("mamba", {"state_size": 4}),
        ("mamba2", {"num_heads": 4, "head_dim": 16, "state_size": 4, "n_groups": 1, "chunk_size": 8}),
        (
            "falcon_h1",
            {"mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8},
        ),
    ],
)
def test_lora_reaches_state_space_layers(name, config, source_tokenizer):
    model = architectures.build(name, source_tokenizer, **config).requires_grad_(False)
    prepare_backbone(model, TrainSettings(body="lora"))
    final_hidden(model, input_ids=torch.arange(9)[None]).square().sum().backward()
    ups = {key: part for key, part in model.named_parameters() if "lora_B" in key}
    assert any("in_proj" in key for key in ups) and all(part.grad.any() for part in ups.values())


@pytest.mark.parametrize("is_zip", [True, False])
def test_pytorch_model_bin_gives_what_safetensors_gives(
    is_zip, tmp_path, source_folder, source_tokenizer, source_model
):
    source = tiny.save(tmp_path / "source", source_tokenizer, source_model)
    (source / "model.safetensors").unlink()
    torch.save(source_model.state_dict(), source / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    vocabulary = load_vocabulary(source)
    write_grafted(source, vocabulary, vocabulary, read_layout(source).rows(), tmp_path / "out")
    assert running.same_weights(tmp_path / "out", source_folder) and not list((tmp_path / "out").glob("*.bin"))
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").lm_head.weight.equal(source_model.lm_head.weight)


def test_a_pickle_that_holds_more_than_tensors_is_refused(tmp_path, source_tokenizer, source_model):
    source = tiny.save(tmp_path, source_tokenizer, source_model)
    (source / "model.safetensors").unlink()
    torch.save({"config": source_model.config}, source / "pytorch_model.bin")
    with pytest.raises(InputError, match="holds more than tensors"):
        check_model(source)
