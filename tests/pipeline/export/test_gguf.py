"""What a GGUF file holds, and what is refused. test_llama_cpp.py runs the files."""

import json

import architectures
import numpy as np
import pytest
import serving_models
import tiny
from families import sentencepiece
from grafting import edit_json, stored
from running import invoke, invoke_json
from serving_models import FACTS, exported, gemma_style, trained_with, wrapped

from tokengraft import tasks
from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.export.gguf import check_gguf, export_gguf
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.vocab.files import as_vocabulary
from tokengraft.pipeline.vocab.gguf_pretokenizers import PRETOKENIZERS, llama_cpp_pretokenizer

gguf = pytest.importorskip("gguf")
WORKFLOW = Workflow(model="tiny")


def tokenizer_fields(reader):
    return {name.removeprefix("tokenizer.ggml."): field.contents() for name, field in reader.fields.items()}


def test_pretokenizers_are_matched_exactly(source_tokenizer, english):
    for name in PRETOKENIZERS:
        assert llama_cpp_pretokenizer(trained_with(name, english, 260).definition) == name
    plain = as_vocabulary(source_tokenizer).definition
    digits = {"type": "Digits", "individual_digits": True}

    def after(step):
        return plain | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [step, plain["pre_tokenizer"]]}}

    assert (llama_cpp_pretokenizer(plain), llama_cpp_pretokenizer(after(digits))) == ("gpt-2", "smollm")
    for other in (
        after(digits | {"individual_digits": False}),
        plain | {"normalizer": {"type": "Lowercase"}},
        plain | {"pre_tokenizer": plain["pre_tokenizer"] | {"add_prefix_space": True}},
        plain | {"model": plain["model"] | {"ignore_merges": True}},
        as_vocabulary(tiny.listed("a")).definition,
    ):
        assert llama_cpp_pretokenizer(other) is None


def test_the_file_names_its_pretokenizer_and_has_a_token_for_every_row(tmp_path, source_tokenizer, ukrainian):
    """The stock converter knows a pre-tokenizer by its ids for one text, which a new vocabulary changes."""
    source = tiny.save(tmp_path / "source", source_tokenizer, architectures.build("llama", source_tokenizer).bfloat16())
    target = trained_with("qwen35", ukrainian, 300)
    reader = gguf.GGUFReader(exported(source, target, tmp_path, size=320))
    fields = tokenizer_fields(reader)
    assert (fields["pre"], fields["add_bos_token"], fields["eos_token_id"]) == ("qwen35", False, 0)
    assert (fields["tokens"][: len(target)], len(fields["tokens"])) == (target.names, 320)
    assert [fields["token_type"][i] for i in (0, 1, 300, 301)] == [3, 1, 4, 5]
    tensors, weights = {tensor.name: tensor for tensor in reader.tensors}, stored(tmp_path / "model")
    assert len(tensors) == len(weights)
    assert (tensors["token_embd.weight"].tensor_type.name, tensors["output_norm.weight"].data.dtype) == ("BF16", "f4")
    keys = gguf.dequantize(tensors["blk.0.attn_k.weight"].data, gguf.GGMLQuantizationType.BF16)
    assert np.array_equal(keys[:4], weights["model.layers.0.self_attn.k_proj.weight"][[0, 8, 1, 9]].float())


def test_what_llama_cpp_could_not_run_is_refused(tmp_path, english):
    with pytest.raises(InputError, match="not gpt2; export it as hf"):
        check_gguf(architectures.save(tmp_path / "gpt2", "gpt2", english), WORKFLOW)
    source = architectures.save(tmp_path / "llama", "llama", english)
    with pytest.raises(InputError, match="no pre-tokenizer"):
        exported(source, as_vocabulary(tiny.listed("a", " the")), tmp_path)
    assert not (tmp_path / "out").exists()
    edit_json(source / "config.json", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    with pytest.raises(InputError, match="dynamic rope scaling"):
        check_gguf(source, WORKFLOW)


def test_only_a_sentencepiece_tokenizer_that_just_marks_spaces_and_merges_is_matched():
    plain = as_vocabulary(tiny.sentencepiece()).definition
    assert llama_cpp_pretokenizer(plain) == llama_cpp_pretokenizer(json.loads(gemma_style()[0].to_str())) == "default"
    lacking = {name: i for name, i in plain["model"]["vocab"].items() if name != "<0xC3>"}
    for other in (
        plain | {"normalizer": {"type": "Sequence", "normalizers": [{"type": "NFKC"}, plain["normalizer"]]}},
        plain | {"pre_tokenizer": {"type": "Digits", "individual_digits": True}},
        plain | {"model": plain["model"] | {"vocab": lacking}},
    ):
        assert llama_cpp_pretokenizer(other) is None


@pytest.mark.parametrize(
    ("style", "has_space", "has_start"), [(sentencepiece, True, False), (gemma_style, False, True)]
)
def test_a_sentencepiece_file_says_how_a_text_starts(tmp_path, style, has_space, has_start):
    tokenizer = wrapped(*style())
    export_gguf(tiny.save(tmp_path / "model", tokenizer, tiny.model(tokenizer)), tmp_path / "out", FACTS)
    fields = tokenizer_fields(gguf.GGUFReader(tmp_path / "out/model.gguf"))
    assert (fields["model"], fields["add_space_prefix"], fields["add_bos_token"]) == ("llama", has_space, has_start)
    assert fields["token_type"][tokenizer.convert_tokens_to_ids("<0xC3>")] == gguf.TokenType.BYTE


def test_scores_follow_the_merges_and_a_token_that_no_merge_makes_is_named(tmp_path, caplog):
    tokenizer = tiny.sentencepiece(("▁", "t", "h", "e", "he", "th", "▁t"), [("t", "h"), ("h", "e")])
    export_gguf(tiny.save(tmp_path / "model", tokenizer, tiny.model(tokenizer)), tmp_path / "out", FACTS)
    he, th, unmerged = tokenizer_fields(gguf.GGUFReader(tmp_path / "out/model.gguf"))["scores"][-3:]
    assert th > he > unmerged
    assert "No merge makes 1 of the tokens, such as '▁t'" in caplog.text


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gemma2", {"query_pre_attn_scalar": 64}, "query_pre_attn_scalar were 16, not 64"),
        ("gemma2", {"tie_word_embeddings": False}, "no place for a gemma2 model's untied LM head"),
        ("gemma3", {"layer_types": ["full_attention"] * 6}, "layer_types"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob were True"),
        ("granite4_hybrid", {"mamba_n_groups": 2}, "mamba_n_groups were 1"),
        ("granite", {"hidden_act": "relu"}, "with silu, not its relu"),
    ],
)
def test_a_setting_that_llama_cpp_would_ignore_is_refused(tmp_path, english, name, changes, message):
    with pytest.raises(InputError, match=message):
        check_gguf(serving_models.save(tmp_path, name, english[:2], **changes), WORKFLOW)


@pytest.mark.parametrize(
    ("name", "architecture"),
    [("gemma3", "gemma3"), ("qwen3_5_moe", "qwen35moe"), ("granite4", "granite"), ("granite4_hybrid", "granitehybrid")],
)
def test_every_weight_is_written_under_a_name_that_its_architecture_has(tmp_path, english, name, architecture):
    source = serving_models.save(tmp_path / "source", name, english[:2])
    assert export_gguf(source, tmp_path / "out", FACTS)["architecture"] == architecture
    tensors = gguf.GGUFReader(tmp_path / "out/model.gguf").tensors
    assert sum(part.n_elements for part in tensors) == sum(part.numel() for part in stored(source).values())
    kinds = gguf.MODEL_TENSORS[next(key for key, value in gguf.MODEL_ARCH_NAMES.items() if value == architecture)]
    known = {gguf.TENSOR_NAMES[kind].format(bid=layer) for kind in kinds for layer in range(6)}
    assert {part.name.removesuffix(".weight").removesuffix(".bias") for part in tensors} <= known


def test_q8_0_takes_the_matrices_whose_rows_are_whole_blocks(tmp_path, workflow, outputs):
    workflow |= {"export": ["gguf"], "init": {"method": "retok"}}
    tasks.run(workflow, name="r", outputs=outputs, until="init")
    export = ("export", "r", tmp_path / "out", "--outputs", outputs)
    for wrong in (("--quantize", "q8_0"), ("--format", "gguf", "--quantize", "q4_0")):
        assert "--quantize takes only q8_0" in invoke(*export, *wrong).stderr
    report = invoke_json(*export, "--format", "gguf", "--quantize", "Q8_0")
    assert report["dtype"] == "Q8_0" and "Modelfile" in report["files"]
    tensors = {part.name: part for part in gguf.GGUFReader(tmp_path / "out/model.gguf").tensors}
    types = [tensors[f"blk.0.{name}.weight"].tensor_type.name for name in ("ffn_up", "ffn_down", "ffn_norm")]
    assert types == ["Q8_0", "F32", "F32"]
    table = stored(outputs / "runs/r/model")["model.embed_tokens.weight"].numpy()
    restored = gguf.dequantize(tensors["token_embd.weight"].data, gguf.GGMLQuantizationType.Q8_0)
    assert np.abs(restored - table).max() < np.abs(table).max() / 200
