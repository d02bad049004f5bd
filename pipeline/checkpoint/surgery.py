"""Writing a model folder with new embeddings, LM head and tokenizer, while the backbone streams from file to file."""

import json
import shutil
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
import transformers
from tokenizers import Tokenizer
from torch import Tensor
from transformers.models.auto import tokenization_auto

from tokengraft.pipeline.checkpoint.architecture import (
    pad_relative_positions,
    position_shift,
    shifted,
    vocabulary_names,
)
from tokengraft.pipeline.checkpoint.embeddings import Embeddings
from tokengraft.pipeline.checkpoint.layout import (
    FLOATS,
    Layout,
    LazyTensor,
    StoredTensor,
    read_header,
    read_layout,
    write_tensors,
)
from tokengraft.pipeline.checkpoint.token_ids import TokenIds, declared_tie, resized, with_default_ids, without_padding
from tokengraft.pipeline.hub.model_config import SPM_FILES, folder_kind, translator_class
from tokengraft.pipeline.hub.repository import INDEX, PROCESSOR_FILES, SINGLE_FILE, listed_files, side_paths
from tokengraft.pipeline.system.errors import InputError, first_line
from tokengraft.pipeline.system.files import Json, read_json, write_json
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.vocab.files import load_vocabulary, save_vocabulary
from tokengraft.pipeline.vocab.spm_files import other_side
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

PLAIN_TOKENIZER_FILE = "tokenization_plain.py"
_PLAIN_TOKENIZER = '''"""Loads tokenizer.json as it is. Read only with trust_remote_code=True."""

from transformers import PreTrainedTokenizerFast


class PlainTokenizerFast(PreTrainedTokenizerFast):
    pass
'''
# The class that some transformers 5 forces on a model type. The installed version may know of more, or of none.
_OVERRULED = {
    "qwen2": "Qwen2Tokenizer",
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5Tokenizer"),
}
PROBES = (
    "The cat's owner DIDN'T pay $1234567.89 for 12 books...",
    "  def f(x):\n\treturn x**2  # two spaces\r\n\n1. next\n",
    "Кіт бачить зелене дерево, а річка згадує п'ять міст.",
    "नमस्ते दुनिया தமிழ் மொழி สวัสดีที่นี่",
    "歯を磨く 한국어 العَرَبِيَّة می\u200cخواهم 🦙👩\u200d🔬",
    "caf\u00e9 cafe\u0301 \u095c ﬁ Größe",
)
_SAMPLED_TOKENS = 2000
_TOKENS_PER_TEXT = 20


def write_grafted(
    source_folder: Path,
    source: Vocabulary,
    target: Vocabulary,
    embeddings: Embeddings,
    out: Path,
    change_backbone: Callable[[str, Tensor], Tensor] | None = None,
) -> None:
    """The source model with these embeddings and the target tokenizer, in the source's dtype and shards.

    `change_backbone` is given each other floating-point tensor, by the name it is written under, and keeps its shape.
    """
    if len(embeddings) < len(target):
        raise ValueError(f"{len(embeddings)} embeddings are too few for {len(target)} tokens.")
    layout = read_layout(source_folder)
    ids = TokenIds(source, target)
    declared = with_default_ids(read_json(source_folder / "config.json"), layout.model.config.to_dict())
    config = ids.config(declared, len(embeddings), declared_tie(layout.model, embeddings))

    def changed(name: str, stored: StoredTensor) -> Tensor:
        return change_backbone(name, stored.load()) if change_backbone else stored.load()

    backbone: dict[str, LazyTensor] = {
        name: LazyTensor(part.dtype, part.shape, partial(changed, name, part))
        for name, part in layout.backbone().items()
        if change_backbone and part.dtype in FLOATS
    }
    if shift := position_shift(layout.model, config.get("pad_token_id")):
        in_memory = f"{pad_relative_positions(layout.model)}.weight"
        (name,) = layout.as_stored({in_memory: layout.model.get_parameter(in_memory)})
        written, stored = layout.missing_prefix + name, layout.stored[name]
        backbone[written] = LazyTensor.of(shifted(changed(written, stored), shift), stored.dtype)
        config["max_position_embeddings"] = backbone[written].shape[0]
    _write_weights(layout, embeddings, backbone, out)
    write_json(out / "config.json", config)
    generation = read_json(source_folder / "generation_config.json")
    if folder_kind(source_folder) == "causal" and not generation:
        generation = {key: declared.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    if generation:  # without one, an encoder-decoder reads its beams and forced tokens from config.json
        write_json(out / "generation_config.json", ids.generation_config(generation, len(embeddings)))
    write_tokenizer(target, source_folder, out)


def write_trained(
    start: Path,
    embeddings: Embeddings,
    out: Path,
    changed: Mapping[str, Tensor] = MappingProxyType({}),
    *,
    add: bool = False,
) -> None:
    """The folder `start` with these embeddings, and with the backbone tensors in `changed`, named as in memory.

    With `add`, they are added to the stored tensors instead of replacing them.
    """
    layout = read_layout(start)
    vocabulary = vocabulary_names(layout.model)
    backbone: dict[str, LazyTensor] = {}
    others = {name: part for name, part in changed.items() if name not in vocabulary}
    for name, values in layout.as_stored(others).items():
        if name not in layout.stored or layout.stored[name].shape != tuple(values.shape):
            raise ValueError(f"{start} stores no {name} of shape {tuple(values.shape)}.")
        if (stored := layout.stored[name]).dtype in FLOATS:
            summed = LazyTensor(stored.dtype, stored.shape, partial(_sum, stored, values))
            backbone[layout.missing_prefix + name] = summed if add else LazyTensor.of(values, stored.dtype)
    target = load_vocabulary(start)
    size = layout.stored[layout.input].shape[0]
    if len(embeddings) < min(size, len(target)):
        raise ValueError(f"{len(embeddings)} embeddings are too few for {len(target)} tokens.")
    _write_weights(layout, embeddings, backbone, out)
    config = read_json(start / "config.json")
    write_json(out / "config.json", resized(config, len(embeddings), declared_tie(layout.model, embeddings)))
    if generation := read_json(start / "generation_config.json"):
        write_json(out / "generation_config.json", without_padding(generation, len(target), len(embeddings)))
    write_tokenizer(target, start, out)


def write_tokenizer(vocabulary: Vocabulary, model_folder: Path, out: Path) -> None:
    """Beside a config.json, and with the model's processor or its pooling and dense layers."""
    save_vocabulary(vocabulary, out)
    keep_pipeline(out)
    copy_side_files(model_folder, out)
    has_processor = any((out / name).exists() for name in PROCESSOR_FILES)
    # A processor does not read the tokenizer's template, and may have one of its own.
    template = None if (out / "chat_template.json").exists() else vocabulary.options.get("chat_template")
    if has_processor and isinstance(template, str):
        (out / "chat_template.jinja").write_text(template, "utf-8")


def copy_side_files(folder: Path, out: Path) -> None:
    for path in side_paths(folder):
        copy = out / path.relative_to(folder)
        copy.parent.mkdir(exist_ok=True)
        if path.suffix != ".bin":
            shutil.copyfile(path, copy)
        elif not path.with_name(SINGLE_FILE).exists():
            write_tensors(copy.with_name(SINGLE_FILE), read_header(path))


def keep_pipeline(folder: Path) -> None:
    """Stop AutoTokenizer from swapping in the model type's own pipeline, if that differs from tokenizer.json's.

    For qwen2 it does so whatever class is declared, unless tokenizer_config.json has an `auto_map`. Given one,
    transformers 4 and 5 both use the declared class, and read the mapped file only under trust_remote_code=True.
    """
    overruled = {*_OVERRULED, *getattr(tokenization_auto, "MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS", ())}
    kind = read_json(folder / "config.json").get("model_type")
    if kind in overruled and _difference(folder, _OVERRULED.get(kind, "AutoTokenizer"), strictly=True)[0]:
        (folder / PLAIN_TOKENIZER_FILE).write_text(_PLAIN_TOKENIZER)
        mapped = {"auto_map": {"AutoTokenizer": [None, f"{Path(PLAIN_TOKENIZER_FILE).stem}.PlainTokenizerFast"]}}
        write_json(folder / "tokenizer_config.json", read_json(folder / "tokenizer_config.json") | mapped)


def check_loads_faithfully(model_folder: Path) -> Json:
    """AutoTokenizer gives tokenizer.json's length and ids, on mixed scripts and on text made of its own tokens."""
    difference, report = (_spm_difference if translator_class(model_folder) in SPM_FILES else _difference)(model_folder)
    if difference:
        raise InputError(
            f"AutoTokenizer of transformers {transformers.__version__} does not load the new tokenizer as it was saved "
            f"({difference}); install another version of transformers, or set tokenizer.pretokenizer to source."
        )
    return {"transformers": transformers.__version__} | report


def stock_tokenizer(folder: Path) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*sacremoses")  # Marian's class asks for it, and encodes without it
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def _sum(stored: StoredTensor, change: Tensor) -> Tensor:
    return stored.load().float() + change


def _write_weights(layout: Layout, embeddings: Embeddings, backbone: Mapping[str, LazyTensor], out: Path) -> None:
    layout.check_whole()
    out.mkdir(parents=True, exist_ok=True)
    if out.samefile(layout.folder):
        raise ValueError(f"{out} is the folder being read.")
    shards: dict[Path, dict[str, LazyTensor]] = {path: {} for path in listed_files(layout.folder)}
    for name, stored in layout.backbone().items():
        shards[stored.path][name] = backbone.get(name, stored)

    def place(name: str, values: Tensor, like: str) -> None:
        stored = layout.stored[like]
        is_wrapped = values.ndim < len(stored.shape)  # as BART's bias is
        shards[stored.path][name] = LazyTensor.of(values[None] if is_wrapped else values, stored.dtype)

    for name in (layout.input, *layout.copies):
        place(layout.missing_prefix + name, embeddings.input, name)
    if layout.head and not embeddings.tied:
        place(layout.head, embeddings.head, layout.head if layout.head in layout.stored else layout.input)
    if layout.bias and embeddings.bias is not None:
        # Untying the LM head also unties the two names of a masked LM's bias, so then each must be stored.
        for name in layout.bias_names:
            if name in layout.stored or not embeddings.tied:
                place(name, embeddings.bias, layout.bias)
    shards = {path: tensors for path, tensors in shards.items() if tensors}
    files = {path: path.name.replace("pytorch_model", "model").replace(".bin", ".safetensors") for path in shards}
    for path in track(list(shards), "writing weights"):
        before = {name: part for name, part in layout.stored.items() if part.path == path}
        if path.suffix != ".bin" and shards[path] == before:
            shutil.copyfile(path, out / path.name)
        else:
            write_tensors(out / files[path], shards[path])
    if list(files.values()) != [SINGLE_FILE]:
        total = sum(part.nbytes for tensors in shards.values() for part in tensors.values())
        weight_map = {name: files[path] for path, tensors in shards.items() for name in sorted(tensors)}
        write_json(out / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})


def _difference(folder: Path, loader: str = "AutoTokenizer", strictly: bool = False) -> tuple[str | None, Json]:
    saved = Tokenizer.from_file(str(folder / "tokenizer.json"))
    saved.no_padding()
    saved.no_truncation()
    saved.encode_special_tokens = bool(read_json(folder / "tokenizer_config.json").get("split_special_tokens"))
    size = saved.get_vocab_size()
    try:
        loaded = getattr(transformers, loader).from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # a model's own class fails in its own way on a foreign vocabulary
        return first_line(error), {}
    sample = list(range(0, size, max(1, size // _SAMPLED_TOKENS)))
    groups = [sample[start : start + _TOKENS_PER_TEXT] for start in range(0, len(sample), _TOKENS_PER_TEXT)]
    texts = [*PROBES, *saved.decode_batch(groups, skip_special_tokens=False)]
    report = {"tokenizer_class": type(loaded).__name__, "tokens": size, "texts_compared": len(texts)}
    if len(loaded) != size:
        return f"it has {len(loaded)} tokens, not {size}", report
    for text, encoding, ids in zip(
        texts, saved.encode_batch(texts), loaded(texts, verbose=False).input_ids, strict=True
    ):
        if ids != encoding.ids:
            return f"it encodes {text[:30]!r} differently", report
    if strictly and _pipeline(loaded.backend_tokenizer) != _pipeline(saved):
        return "its pipeline differs", report
    return None, report


def _spm_difference(folder: Path) -> tuple[str | None, Json]:
    """On each side. SentencePiece may break a tie the other way, as between 0 00 and 00 0, so order does not count."""
    vocabulary, loaded = load_vocabulary(folder), stock_tokenizer(folder)
    sample = np.flatnonzero(vocabulary.lengths)[:: len(vocabulary) // _SAMPLED_TOKENS + 1]
    words = [word for i in sample if (word := vocabulary.label(i).strip()).isalpha()]
    texts = [" ".join(words[start : start + _TOKENS_PER_TEXT]) for start in range(0, len(words), _TOKENS_PER_TEXT)]
    report = {"tokenizer_class": type(loaded).__name__, "tokens": len(vocabulary), "texts_compared": len(texts)}
    if loaded.convert_tokens_to_ids(vocabulary.names) != list(range(len(vocabulary))):
        return "it numbers its tokens otherwise", report
    outputs = other_side(vocabulary)
    for key, side in ({"text": vocabulary} | ({} if outputs is vocabulary else {"text_target": outputs})).items():
        for text, ids in zip(texts, side.encode(texts), strict=True):
            if sorted(loaded(**{key: text}, add_special_tokens=False, verbose=False).input_ids) != sorted(ids):
                return f"it encodes {text[:30]!r} differently", report
    return None, report


def _pipeline(tokenizer: Tokenizer) -> list[object]:
    """What decides the ids; offsets do not."""
    definition = json.loads(tokenizer.to_str())
    cuts = json.dumps(definition["pre_tokenizer"]).replace('"trim_offsets": false', '"trim_offsets": true')
    return [definition["normalizer"], cuts, definition["model"].get("ignore_merges")]
