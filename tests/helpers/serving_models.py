"""A tiny real model of each family that GGUF takes, and tokenizers of the kinds that llama.cpp has."""

from pydoc_data.topics import topics

import architectures
import families
import tiny
from grafting import transplant
from running import tiny_workflow, write_jsonl
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from tokengraft.pipeline.export.card import CardFacts
from tokengraft.pipeline.export.gguf import export_gguf
from tokengraft.pipeline.vocab.gguf_pretokenizers import PRETOKENIZERS
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

FACTS = CardFacts("org/tiny", "abc123")
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}
_GEMMA3_ROPE = {"full_attention": _LINEAR_ROPE, "sliding_attention": {"rope_type": "default", "rope_theta": 100.0}}
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED = {"shared_expert_intermediate_size": 64}
_DELTA_NET = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
    },
}
_GRANITE = {"logits_scaling": 2.0, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.1}
_GRANITE_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
_GRANITE4 = _GRANITE | {
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 96,
    "layer_types": ["attention", "attention"],
    "position_embedding_type": "rope",
    "mamba_n_heads": 4,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
}
_HYBRID = _GRANITE4 | {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope"}
FAMILIES = {
    "llama": ("llama", {"attention_bias": True}),
    "llama3_rope": ("llama", {"rope_parameters": _LLAMA3_ROPE}),
    "linear_rope": ("llama", {"rope_parameters": _LINEAR_ROPE}),
    "mistral": ("mistral", {"head_dim": 32}),
    "qwen2": ("qwen2", {}),
    "qwen2_moe": ("qwen2_moe", _EXPERTS | _SHARED),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3_moe": ("qwen3_moe", _EXPERTS | {"norm_topk_prob": True}),
    "qwen3_5": ("qwen3_5_text", _DELTA_NET),
    "qwen3_5_moe": ("qwen3_5_moe_text", _DELTA_NET | _EXPERTS | _SHARED),
    "gemma": ("gemma", {"head_dim": 16}),
    "gemma2": ("gemma2", {"sliding_window": 8, "attn_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", {"sliding_window": 8, "num_hidden_layers": 6, "rope_parameters": _GEMMA3_ROPE}),
    "granite": ("granite", _GRANITE),
    "granite_moe": ("granitemoe", _GRANITE | _GRANITE_EXPERTS),
    "granite4": ("granitemoehybrid", _GRANITE4),
    "granite4_moe": ("granitemoehybrid", _GRANITE4 | _GRANITE_EXPERTS),
    "granite4_hybrid": ("granitemoehybrid", _HYBRID),
    "granite4_hybrid_moe": ("granitemoehybrid", _HYBRID | _GRANITE_EXPERTS),
}
"""The model type and the settings of each. Windows and caps are low enough to matter at this size."""


def save(folder, name, texts, **changes):
    model_type, config = FAMILIES[name]
    tokenizer, config = tiny.byte_level(texts), {"initializer_range": 0.2, "intermediate_size": 64} | config | changes
    return tiny.save(folder, tokenizer, architectures.build(model_type, tokenizer, **config))


def exported(source, target, folder, quantize=None, **options):
    transplant(source, target, folder / "model", **options)
    export_gguf(folder / "model", folder / "out", FACTS, quantize)
    return folder / "out/model.gguf"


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


def gemma_style():
    """SentencePiece-style with a start token, and no space in front."""
    tokenizer, roles = families.sentencepiece()
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer, roles


def wrapped(tokenizer, roles):
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **roles)


def serving_source(folder, test):
    """A workflow for `serve`. Its source has many tokens that no text uses, and its corpus is so short that only some
    merges have the examples to be written."""
    english, ukrainian = tiny.documents(tiny.ENGLISH, 20), tiny.documents(tiny.UKRAINIAN, 12, 8)
    tokenizer = tiny.byte_level([*english, topics["types"]], 900)
    source = tiny.save(folder / "source", tokenizer, tiny.pretrained(tokenizer, [*english, *ukrainian * 3], steps=80))
    workflow = tiny_workflow(source, write_jsonl(folder / "uk.jsonl", ukrainian))
    for key, texts in {"test": test, "retain": english}.items():
        workflow["corpus"][key] = str(write_jsonl(folder / f"{key}.jsonl", texts))
    return workflow | {"tokenizer": {"mode": "extend", "reading_share": 0.5, "max_loss": 0.9, "priced_tokens": 1024}}
