"""Tiny tokenizer folders in the layouts of published ones, whose tokenizer.json is only a part of the tokenizer."""

import base64
import json

import families
import sentencepiece
import tiny
from families import ENGLISH, write
from tiny import END
from tokenizers import Tokenizer, processors

from tokengraft.pipeline.vocab.files import as_vocabulary

FLAGS = {"lstrip": False, "rstrip": False, "normalized": False, "single_word": False, "special": True}


def of(family, model_type=None, **config):
    def save(folder):
        tokenizer, roles = family()
        write(folder, tokenizer, roles | config, {"model_type": model_type} if model_type else None)

    return save


def qwen2_vl(folder):
    """Markers that only the config declares."""
    tokenizer, roles = families.byte_level()
    tokens = [FLAGS | {"content": END}, FLAGS | {"content": "<|image_pad|>"}, {"content": "<think>", "special": False}]
    declared = {str(i): token for i, token in enumerate(tokens, tokenizer.token_to_id(END))}
    write(folder, tokenizer, roles | {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": declared})


def added_tokens_file(folder):
    tokenizer, roles = families.byte_level()
    write(folder, tokenizer, roles)
    (folder / "added_tokens.json").write_text(json.dumps({"<think>": tokenizer.get_vocab_size()}))


def pythia():
    """Its pad token is a default of its class."""
    tokenizer, roles = families.byte_level()
    tokenizer.add_special_tokens(["<|padding|>"])
    return tokenizer, roles | {"tokenizer_class": "GPTNeoXTokenizer"}


def olmo():
    """Its file ends every text, and its config says not to."""
    tokenizer, roles = pythia()
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"$A {END}", special_tokens=[(END, tokenizer.token_to_id(END))]
    )
    return tokenizer, roles | {"add_eos_token": False, "add_bos_token": False}


def whisper():
    """An empty token, after the ordinary ones."""
    tokenizer, roles = families.byte_level()
    definition = json.loads(tokenizer.to_str())
    vocab = definition["model"]["vocab"]
    vocab[""] = len(vocab)
    definition["added_tokens"][0]["id"] = len(vocab)
    return Tokenizer.from_str(json.dumps(definition)), roles


def only_sentencepiece(name, algorithm, tokenizer_class):
    def save(folder):
        with (folder / name).open("wb") as model:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(ENGLISH),
                model_writer=model,
                model_type=algorithm,
                vocab_size=350,
                hard_vocab_limit=False,
                byte_fallback=algorithm == "bpe",
                minloglevel=2,
            )
        (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": tokenizer_class}))

    return save


def only_tekken(lists_markers):
    def save(folder):
        source = as_vocabulary(tiny.byte_level(ENGLISH))
        tokens = [bytes([byte]) for byte in range(256)] + [token for token in source.tokens[1:] if len(token) > 1]
        markers = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"]
        markers += ["[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "<pad>", "[PREFIX]", "[MIDDLE]", "[SUFFIX]"]
        markers += ["[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"]
        tekken = {
            "config": {
                "pattern": r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
                "num_vocab_tokens": len(tokens),
                "default_vocab_size": len(tokens) + 24,
                "default_num_special_tokens": 24,
                "version": "v7" if lists_markers else "v3",
            },
            "vocab": [
                {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
                for rank, token in enumerate(tokens)
            ],
        }
        if lists_markers:
            tekken["special_tokens"] = [
                {"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(markers)
            ]
        (folder / "tekken.json").write_text(json.dumps(tekken))
        (folder / "config.json").write_text('{"model_type": "mistral"}')

    return save


WITH_MERGES = {
    "qwen2_vl": qwen2_vl,
    "added_tokens_file": added_tokens_file,
    "pythia": of(pythia),
    "olmo": of(olmo),
    "whisper": of(whisper),
    "prefix_space": of(families.byte_level, tokenizer_class="GPT2Tokenizer", add_prefix_space=True),
    "listed": of(families.llama3, additional_special_tokens=["<|im_end|>"], padding_side="left"),
    "split": of(families.llama3, split_special_tokens=True),
    "llama": of(families.sentencepiece, tokenizer_class="LlamaTokenizer", legacy=False, pad_token="</s>"),
    "llama_legacy": of(families.sentencepiece, tokenizer_class="LlamaTokenizer", legacy=True),
    "llama_without_space": of(families.sentencepiece, tokenizer_class="LlamaTokenizer", add_prefix_space=False),
    "code_llama": of(families.sentencepiece, tokenizer_class="CodeLlamaTokenizer"),
    "only_sentencepiece": only_sentencepiece("tokenizer.model", "bpe", "LlamaTokenizer"),
    "only_tekken": only_tekken(lists_markers=True),
}
LAYOUTS = WITH_MERGES | {
    "bert": of(families.wordpiece, "bert"),
    "xlm_roberta": of(families.unigram, "xlm-roberta"),
    "only_spiece": only_sentencepiece("spiece.model", "unigram", "T5Tokenizer"),
}
