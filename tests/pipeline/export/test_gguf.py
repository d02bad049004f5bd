"""The GGUF export. The tests that run llama.cpp need its programs on PATH; conda-forge has them."""

import json
import shutil
import subprocess

import architectures
import numpy as np
import pytest
import tiny
import torch
from grafting import edit_json, load, stored, transplant
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tokengraft.pipeline.checkpoint.auto_tokenizer import PROBES
from tokengraft.pipeline.export.gguf import check_gguf, export_gguf
from tokengraft.pipeline.hub.repository import fetch, pin_model
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.vocab.files import as_vocabulary, load_vocabulary
from tokengraft.pipeline.vocab.gguf_pretokenizers import PRETOKENIZERS, llama_cpp_pretokenizer
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

gguf = pytest.importorskip("gguf")
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-tokenize"), reason="llama.cpp is not on PATH")

FACTS = {"source": "org/tiny", "revision": "abc123"}
MIXED = "\n".join(PROBES)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def trained_with(name, texts, size=700):
    """Starts every text with END if it is Llama 3's kind, as that does."""
    patterns, whole_words = PRETOKENIZERS[name]
    tokenizer = Tokenizer(models.BPE(ignore_merges=whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    options = {"special_tokens": [tiny.END], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=size, show_progress=False, **options))
    tokenizer.add_tokens(["<think>"])
    if whole_words:
        tokenizer.post_processor = processors.TemplateProcessing(f"{tiny.END} $A", special_tokens=[(tiny.END, 0)])
    return Vocabulary(tokenizer.to_str(), {"bos": tiny.END, "eos": tiny.END})


def exported(source, target, folder, **options):
    transplant(source, target, folder / "model", **options)
    export_gguf(folder / "model", folder / "out", FACTS)
    return folder / "out/model.gguf"


def llama(program, *arguments, text=""):
    done = subprocess.run([program, *map(str, arguments)], input=text.encode(), capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace")


def llama_ids(path, text):
    return json.loads(llama("llama-tokenize", "-m", path, "--stdin", "--ids", "--no-escape", text=text))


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
    fields = {name.removeprefix("tokenizer.ggml."): field.contents() for name, field in reader.fields.items()}
    assert (fields["pre"], fields["add_bos_token"], fields["eos_token_id"]) == ("qwen35", False, 0)
    assert (fields["tokens"][: len(target)], len(fields["tokens"])) == (target.names, 320)
    assert [fields["token_type"][i] for i in (0, 1, 300, 301)] == [3, 1, 4, 5]
    tensors, weights = {tensor.name: tensor for tensor in reader.tensors}, stored(tmp_path / "model")
    assert len(tensors) == len(weights)
    assert (tensors["token_embd.weight"].tensor_type.name, tensors["output_norm.weight"].data.dtype) == ("BF16", "f4")
    keys = gguf.dequantize(tensors["blk.0.attn_k.weight"].data, gguf.GGMLQuantizationType.BF16)
    assert np.array_equal(keys[:4], weights["model.layers.0.self_attn.k_proj.weight"][[0, 8, 1, 9]].float())


def test_what_llama_cpp_could_not_run_is_refused(tmp_path, english, monkeypatch):
    with pytest.raises(InputError, match="not gpt2; export it as hf"):
        check_gguf(architectures.save(tmp_path / "gpt2", "gpt2", english))
    source = architectures.save(tmp_path / "llama", "llama", english)
    with pytest.raises(InputError, match="no pre-tokenizer"):
        exported(source, as_vocabulary(tiny.listed("a", " the")), tmp_path)
    assert not (tmp_path / "out").exists()
    edit_json(source / "config.json", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    with pytest.raises(InputError, match="dynamic rope scaling"):
        check_gguf(source)
    monkeypatch.setattr("tokengraft.pipeline.export.gguf.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"tokengraft\[gguf\]"):
        check_gguf(source)


@needs_llama_cpp
@pytest.mark.parametrize("name", PRETOKENIZERS)
def test_llama_cpp_gives_the_same_ids(tmp_path, source_folder, name):
    target, text = trained_with(name, [MIXED]), f"{MIXED}<think> {MIXED[::-1]}"
    assert llama_ids(exported(source_folder, target, tmp_path), text) == target.tokenizer.encode(text).ids


@needs_llama_cpp
@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("llama", {"attention_bias": True}),
        ("llama", {"rope_parameters": LLAMA3_ROPE}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}),
        ("mistral", {"head_dim": 32}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 32}),
    ],
)
def test_llama_cpp_gives_the_same_logits(tmp_path, english, ukrainian, target_tokenizer, architecture, config):
    source = architectures.save(tmp_path / "source", architecture, english, initializer_range=0.2, **config)
    path = exported(source, as_vocabulary(target_tokenizer), tmp_path, size=384, untie=True)
    saving = ("--save-logits", "--logits-output-dir", tmp_path)
    llama("llama-debug", "-m", path, "-p", ukrainian[0], "-t", 1, "-ctk", "f32", "-ctv", "f32", "-fa", "off", *saving)
    expected = load(tmp_path / "model")(torch.tensor([target_tokenizer.encode(ukrainian[0])])).logits[0, -1]
    assert np.fromfile(tmp_path / "llamacpp-model.bin", np.float32) == pytest.approx(expected.numpy(), abs=2e-3)


@pytest.mark.slow
@needs_llama_cpp
def test_a_transplanted_smollm2_continues_as_it_does_in_transformers(tmp_path, english, ukrainian):
    source = fetch(pin_model("HuggingFaceTB/SmolLM2-135M", "model"), "weights")
    words = [text for text in load_vocabulary(source).texts[:6000] if text]
    target = trained_with("qwen35", [*words, *english, *ukrainian, MIXED], 8192)
    path, model = exported(source, target, tmp_path), load(tmp_path / "model")
    assert llama_ids(path, MIXED) == target.tokenizer.encode(MIXED).ids
    prompt = "The best way to learn a new language is"
    ids = torch.tensor([target.tokenizer.encode(prompt).ids])
    expected = target.decode(model.generate(ids, max_new_tokens=24, do_sample=False)[0])
    greedy = ("-n", 24, "--temp", 0, "-t", 1, "-c", 128, "-no-cnv")
    assert llama("llama-completion", "-m", path, "-p", prompt, *greedy).strip() == expected.strip()
