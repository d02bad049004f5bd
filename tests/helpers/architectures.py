"""A tiny real configuration of each architecture, with a tokenizer that suits it."""

import re

import tiny
import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, PreTrainedTokenizerFast

_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 1200}
_DECODER = _SIZES | {"intermediate_size": 48, "num_key_value_heads": 1}
_GEMMA = _DECODER | {"head_dim": 16, "query_pre_attn_scalar": 16}
_ENCODER = _SIZES | {"intermediate_size": 48, "max_position_embeddings": 130}
CAUSAL = {
    "llama": _DECODER | {"tie_word_embeddings": True},
    "mistral": _DECODER,
    "qwen2": _DECODER | {"tie_word_embeddings": True},
    "qwen3": _DECODER | {"head_dim": 16},
    "gemma2": _GEMMA | {"final_logit_softcapping": 2.0},  # low enough to matter at this size
    "gemma3_text": _GEMMA,
    "phi": _DECODER,  # has a head bias
    "gpt2": _SIZES,
    "gpt_neox": _SIZES | {"intermediate_size": 48},  # stores its head under another name
    "opt": _SIZES | {"ffn_dim": 48, "word_embed_proj_dim": 16},  # projects in and out, as OPT-350m does
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 2},
    "mixtral": _DECODER | {"num_local_experts": 3, "num_experts_per_tok": 2},  # fuses its experts on loading
    "cohere": _DECODER | {"logit_scale": 0.5},
    "granite": _DECODER | {"logits_scaling": 2.0, "embedding_multiplier": 3.0},
}
MASKED = {"bert": _ENCODER, "roberta": _ENCODER, "xlm-roberta": _ENCODER}
ALL = CAUSAL | MASKED
_ROBERTA_ROLES = {"bos": "<s>", "pad": "<pad>", "eos": "</s>", "unk": "<unk>", "mask": "<mask>"}
_BERT_ROLES = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}


def tokenizer_for(architecture, texts):
    """WordPiece for BERT, Unigram for XLM-R, and byte-level BPE for the rest."""
    if architecture in CAUSAL:
        return tiny.byte_level(texts)
    roles = _BERT_ROLES if architecture == "bert" else _ROBERTA_ROLES
    options = {"special_tokens": list(roles.values()), "show_progress": False}
    if architecture == "roberta":
        backend = tiny.byte_level(texts, specials=roles.values(), eos_token="</s>").backend_tokenizer
    elif architecture == "bert":
        backend = Tokenizer(models.WordPiece(unk_token="[UNK]"))
        backend.normalizer = normalizers.BertNormalizer(lowercase=False)
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
        # The trainer numbers continuing letters in a random order, and breaks ties by number. So they are given first.
        inside = {f"##{letter}" for word in re.findall(r"\w+", " ".join(texts)) for letter in word[1:]}
        trainer = trainers.WordPieceTrainer(vocab_size=160, **options)
        trainer.special_tokens = [*roles.values(), *sorted(inside)]
        (draft := Tokenizer.from_str(backend.to_str())).train_from_iterator(texts, trainer)
        backend.model = draft.model
        backend.add_special_tokens(list(roles.values()))
    else:
        backend = Tokenizer(models.Unigram())
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        backend.train_from_iterator(texts, trainers.UnigramTrainer(vocab_size=160, unk_token="<unk>", **options))
    roles = {"cls": roles.get("bos"), "sep": roles.get("eos")} | roles
    first, last = roles["cls"], roles["sep"]
    backend.post_processor = processors.TemplateProcessing(
        single=f"{first} $A {last}",
        pair=f"{first} $A {last} $B {last}",
        special_tokens=[(name, backend.token_to_id(name)) for name in (first, last)],
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, **{f"{role}_token": roles[role] for role in roles})


def build(architecture, tokenizer, seed=0, **config):
    """An untrained model whose every parameter is random, so that no mistake hides behind a zero or a one."""
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    settings = ALL.get(architecture, _DECODER) | ids | {"vocab_size": len(tokenizer)} | config
    torch.manual_seed(seed)
    auto = AutoModelForMaskedLM if architecture in MASKED else AutoModelForCausalLM
    model = auto.from_config(AutoConfig.for_model(architecture, **settings)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model


def save(folder, architecture, texts, **config):
    """A model folder. For a masked LM, `texts` must hold every character that is not to be unknown."""
    tokenizer = tokenizer_for(architecture, texts)
    return tiny.save(folder, tokenizer, build(architecture, tokenizer, **config))
