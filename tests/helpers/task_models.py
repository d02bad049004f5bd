"""A tiny real model of each kind that is judged by its outputs."""

import architectures
import tiny
import torch
import transformers
from transformers import AutoConfig

_ENCODER = architectures.MASKED["bert"]
_T5 = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 2}
_BART = {"d_model": 32, "max_position_embeddings": 130} | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 2, "attention_heads": 2, "ffn_dim": 48}.items()
}
_LABELS = {"id2label": {0: "O", 1: "B-X", 2: "I-X"}}
# The architecture, its auto class, the architecture whose tokenizer it gets, and its config.
MODELS = {
    "embedding": ("bert", "AutoModel", "xlm-roberta", _ENCODER),
    "reranker": ("bert", "AutoModelForSequenceClassification", "bert", _ENCODER | {"num_labels": 1}),
    "classifier": ("roberta", "AutoModelForSequenceClassification", "roberta", _ENCODER | _LABELS),
    "tagger": ("bert", "AutoModelForTokenClassification", "bert", _ENCODER | _LABELS),
    "spans": ("xlm-roberta", "AutoModelForQuestionAnswering", "xlm-roberta", _ENCODER),
    "t5": ("t5", "AutoModelForSeq2SeqLM", "xlm-roberta", _T5),
    "bart": ("bart", "AutoModelForSeq2SeqLM", "roberta", _BART),
    "pegasus": ("pegasus", "AutoModelForSeq2SeqLM", "xlm-roberta", _BART),
}


def auto_class(name):
    return getattr(transformers, MODELS[name][1])


def build(name, texts):
    architecture, _, family, config = MODELS[name]
    tokenizer = architectures.tokenizer_for(family, texts)
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    if "Seq2Seq" in MODELS[name][1]:
        tokenizer.add_special_tokens({"extra_special_tokens": ["<extra_id_0>", "<extra_id_1>"]})
        ids["decoder_start_token_id"] = tokenizer.eos_token_id if name == "bart" else tokenizer.pad_token_id
        ids |= {"forced_eos_token_id": tokenizer.eos_token_id} if name != "t5" else {}
    torch.manual_seed(0)
    model = auto_class(name).from_config(AutoConfig.for_model(architecture, **config, **ids, vocab_size=len(tokenizer)))
    with torch.no_grad():
        for part in (*model.parameters(), *(b for n, b in model.named_buffers() if n == "final_logits_bias")):
            part += 0.1 * torch.randn_like(part) * (part.requires_grad or part.shape[0] == 1)
    if name == "t5":  # as flan-t5 is published
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    return tokenizer, model.eval()


def save(folder, name, texts):
    return tiny.save(folder, *build(name, texts))


def save_sentence_encoder(folder, texts, pooling="mean", **options):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

    inner = Transformer(str(save(folder.with_name("inner"), "embedding", texts)), max_seq_length=48)
    modules = [inner, Pooling(32, pooling, **options), Dense(32, 16), Normalize()]
    SentenceTransformer(modules=modules, prompts={"query": "my sister: "}, device="cpu").save(
        str(folder), create_model_card=False
    )
    return folder
