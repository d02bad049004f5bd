"""What a folder's config files say a model is. Planning imports this, so it must stay free of torch."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json, read_json

MODULE_FILES = (
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "[0-9]_*/config.json",
    "[0-9]_*/model.safetensors",
    "[0-9]_*/pytorch_model.bin",
)
"""Those that sentence-transformers keeps beside a model."""
_KNOWN_MODULES = ("Transformer", "Pooling", "Dense", "Normalize", "Dropout")
_ENCODERS = {"albert", "bert", "camembert", "distilbert", "electra", "modernbert", "roberta", "xlm-roberta"}
NLLB, MBART50, M2M100, MARIAN = TRANSLATORS = (
    "NllbTokenizer",
    "MBart50Tokenizer",
    "M2M100Tokenizer",
    "MarianTokenizer",
)
"""These classes choose the language in their own code, which a tokenizer.json cannot hold. So a result keeps them."""
SPM_FILES = {MARIAN: ("source.spm", "target.spm"), M2M100: ("sentencepiece.bpe.model",)}
"""Of those that have no tokenizer.json."""
_OTHER_TRANSLATORS = {"fsmt", "nllb-moe", "seamless_m4t", "seamless_m4t_v2"}
_OTHER_SWITCHES = re.compile(r"(fsmt|mbart|plbart|seamlessm4t|small100)tokenizer")
_TRANSLATES = "is a translation model of a kind that is not supported; choose an NLLB, M2M100, mBART-50 or Marian model"
_NOT_FROM_TEXT = re.compile(r"whisper|moonshine.*|speech.*|vision-encoder-decoder")
LANGUAGE_MODELS = ("causal", "masked")
"""The kinds that are judged by how they predict text. The others are judged by whether their outputs stay the same."""
CANDIDATES = 4
"""How many passages a reranker is given for each query."""
# As vLLM 0.36 and llama.cpp 9222 have them. Each of Cohere's and LFM2's variants has a name that begins so.
_ALWAYS_TIED = re.compile(r"cohere.*|lfm2.*|gemma2?|zamba2")


@dataclass(frozen=True)
class KindEntry:
    adapter: str
    """`module:class`, under model/adapters."""
    recognizes: Callable[[str, Json], object]
    """Given the names of the config's `architectures`, and the config."""
    auto_class: str
    """The one in transformers that loads it."""
    task: str
    """Its `pipeline_tag` on the Hub."""


def _named(pattern: str) -> Callable[[str, Json], object]:
    return lambda classes, config: re.search(pattern, classes)


def _is_reranker(classes: str, config: Json) -> bool:
    return "ForSequenceClassification" in classes and len(config.get("id2label") or ()) == 1


def _is_seq2seq(classes: str, config: Json) -> object:
    return config.get("is_encoder_decoder") and (not classes or re.search("Generation|MTModel|LMHeadModel", classes))


def _is_masked(classes: str, config: Json) -> bool:
    is_encoder = config.get("model_type") in _ENCODERS and not config.get("is_decoder")
    return "ForMaskedLM" in classes or (is_encoder and (not classes or "ForPreTraining" in classes))


def _is_causal(classes: str, config: Json) -> bool:
    return not classes or bool(re.search("CausalLM|LMHeadModel|ConditionalGeneration", classes))


def _is_bare(classes: str, config: Json) -> bool:
    return classes.split()[0].endswith("Model") and not config.get("is_encoder_decoder")


KINDS = {
    "reranker": KindEntry("classifiers:Reranker", _is_reranker, "AutoModelForSequenceClassification", "text-ranking"),
    "classifier": KindEntry(
        "classifiers:Classifier",
        _named("ForSequenceClassification"),
        "AutoModelForSequenceClassification",
        "text-classification",
    ),
    "tagger": KindEntry(
        "classifiers:Tagger",
        _named("ForTokenClassification"),
        "AutoModelForTokenClassification",
        "token-classification",
    ),
    "spans": KindEntry(
        "classifiers:Spans", _named("ForQuestionAnswering"), "AutoModelForQuestionAnswering", "question-answering"
    ),
    "seq2seq": KindEntry("seq2seq:Seq2Seq", _is_seq2seq, "AutoModelForSeq2SeqLM", "text-generation"),
    "masked": KindEntry("language:Masked", _is_masked, "AutoModelForMaskedLM", "fill-mask"),
    "causal": KindEntry("language:Causal", _is_causal, "AutoModelForCausalLM", "text-generation"),
    "embedding": KindEntry("embedding:Embedding", _is_bare, "AutoModel", "sentence-similarity"),
}
"""The first that recognizes a config wins."""


def model_kind(config: Json) -> str | None:
    """None for a model with a head of some other kind."""
    classes = " ".join(config.get("architectures") or [])
    return next((name for name, entry in KINDS.items() if entry.recognizes(classes, config)), None)


def folder_kind(folder: Path) -> str | None:
    """A sentence encoder's config may still name the language model that it began as."""
    return "embedding" if _is_sentence_encoder(folder) else model_kind(read_json(folder / "config.json"))


def kind_entry(folder: Path) -> KindEntry:
    return KINDS[folder_kind(folder) or "causal"]


def modules_of(folder: Path) -> list[tuple[str, Path]]:
    """Each module's class and folder, in the order that they run."""
    path = folder / "modules.json"
    try:
        listed = json.loads(path.read_bytes()) if path.exists() else []
        return [(module["type"].rpartition(".")[2], folder / module["path"]) for module in listed]
    except (ValueError, TypeError, KeyError, AttributeError):
        raise InputError(f"{path} is no list of modules; download or save the model again.") from None


def sentence_settings(folder: Path) -> Json:
    """`max_seq_length`, `do_lower_case`, `prompts` and `default_prompt_name`, where they are set."""
    return read_json(folder / "config_sentence_transformers.json") | read_json(folder / "sentence_bert_config.json")


def prompts_of(folder: Path) -> list[str]:
    """What the model puts before its inputs: a sentence encoder's prompts, or T5's prefixes."""
    tasks = read_json(folder / "config.json").get("task_specific_params") or {}
    prefixes = [task.get("prefix") for task in tasks.values() if isinstance(task, dict)]
    return [text for text in (*(sentence_settings(folder).get("prompts") or {}).values(), *prefixes) if text]


def is_bf16(config: Json) -> bool:
    parts = config, config.get("text_config") or {}
    return any(part.get(key) == "bfloat16" for part in parts for key in ("dtype", "torch_dtype"))


def translation_prefixes(config: Json) -> dict[tuple[str, str], str]:
    """T5's, by the two languages."""
    tasks = (config.get("task_specific_params") or {}).items()
    named = ((re.fullmatch("translation_(.+)_to_(.+)", name), task) for name, task in tasks if isinstance(task, dict))
    return {(found[1], found[2]): task["prefix"] for found, task in named if found and task.get("prefix")}


def translator_class(folder: Path) -> str | None:
    """Which of `TRANSLATORS` its tokenizer is, if any."""
    return next((name for name in TRANSLATORS if _tokenizer_class(folder).startswith(name.lower())), None)


def translator_problem(folder: Path) -> str | None:
    """By the tokenizer's class, since not every mBART has language codes."""
    if not (kind := translator_class(folder)):
        return _TRANSLATES if _OTHER_SWITCHES.match(_tokenizer_class(folder)) else None
    config, options = (read_json(folder / name) for name in ("config.json", "tokenizer_config.json"))
    if options.get("separate_vocabs") or config.get("share_encoder_decoder_embeddings") is False:
        return "has one vocabulary for its inputs and another for its outputs; choose a model that shares one"
    if kind == NLLB and options.get("legacy_behaviour"):
        return "puts its language code after the text; set legacy_behaviour to false in its tokenizer_config.json"
    if config and model_kind(config) != "seq2seq":
        return f"has a {kind}, which is kept only for a model that translates; choose the model that it was made from"
    return None


def _tokenizer_class(folder: Path) -> str:
    """In lower case. Where none is declared, transformers goes by the model's type."""
    config = read_json(folder / "config.json")
    declared = read_json(folder / "tokenizer_config.json").get("tokenizer_class") or config.get("tokenizer_class")
    return str(declared or f"{config.get('model_type')}tokenizer").lower().replace("_", "")


def folder_problem(folder: Path) -> str | None:
    """Why no transplant is possible, as the end of a sentence about the model."""
    config = read_json(folder / "config.json")
    return translator_problem(folder) or _modules_problem(folder) or config_problem(config, folder_kind(folder))


def config_problem(config: Json, kind: str | None) -> str | None:
    if not config:
        return "has no config.json; name a folder or Hub id that holds a whole model"
    if config.get("model_type") in _OTHER_TRANSLATORS:
        return _TRANSLATES
    if _NOT_FROM_TEXT.fullmatch(str(config.get("model_type"))):
        return "writes from sound or images, so text alone cannot teach it new tokens; choose a model that reads text"
    if quantization := config.get("quantization_config") or config.get("quantization"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        return f"is quantized{f' ({method})' if method else ''}; use its unquantized original, and quantize the result"
    if kind is None:
        return (
            f"is a {config['architectures'][0]}, whose output cannot be compared with a result's; choose a language "
            "model, a sentence encoder, a reranker, a classifier, a question answerer or an encoder-decoder"
        )
    return None


def is_served_tied(config: Json) -> bool:
    """Whether vLLM or llama.cpp would predict with this model's embedding even if it had an LM head, and not say so."""
    return bool(_ALWAYS_TIED.fullmatch(str((config.get("text_config") or config).get("model_type"))))


def check_read_only(config: Json, is_causal: bool) -> None:
    if not is_causal:
        raise InputError("tokenizer.read_only is for a causal model, which generates text; remove it.")
    if is_served_tied(config):
        raise InputError(
            f"Engines generate with a {config['model_type']} model's input embeddings, so none of its tokens can be "
            "only read; remove tokenizer.read_only."
        )


def _is_sentence_encoder(folder: Path) -> bool:
    return any(name == "Pooling" for name, _ in modules_of(folder))


def _modules_problem(folder: Path) -> str | None:
    for name, place in modules_of(folder):
        if name not in _KNOWN_MODULES:
            return f"has a {name} module; only Transformer, Pooling, Dense and Normalize are carried over"
        if name == "Transformer" and place != folder:
            return f"keeps its transformer in {place.name}; load it with sentence-transformers and save it again"
        if name in ("Pooling", "Dense") and not (place.parent == folder and place.match("[0-9]_*")):
            return f"keeps its {name} module in {place}; load it with sentence-transformers and save it again"
        if name in ("Pooling", "Dense") and not (place / "config.json").exists():
            return f"lacks {place.name}/config.json; download or copy the model again"
    return None


@dataclass(frozen=True)
class ModelCost:
    """A weight costs one multiply-add for each token that passes it. Attention over the context is left out."""

    backbone: float
    """Its weights."""
    width: int
    """The LM head's weights for each token of the vocabulary."""
    blocks: int = 1

    @classmethod
    def of(cls, config: Json) -> Self:
        """From a config.json alone, by the usual estimate of a transformer's size."""
        config = config | (config.get("text_config") or {})

        def first(*keys: str, default: int) -> int:
            return next((config[key] for key in keys if isinstance(config.get(key), int)), default)

        width = first("hidden_size", "n_embd", "d_model", "dim", default=768)
        layers = first("num_hidden_layers", "n_layer", "n_layers", "num_layers", default=12)
        return cls(12 * layers * width**2, width, layers)

    def prefill(self) -> float:
        """A prompt's token, for which an engine computes no logits."""
        return self.backbone

    def decode(self, vocab_size: int) -> float:
        """A token that is generated, scored or trained on, with logits over so many tokens."""
        return self.backbone + self.width * vocab_size
