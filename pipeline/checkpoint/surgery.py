"""Writing a model folder with new embeddings and LM head, while everything else streams from file to file."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import MappingProxyType

from tokenizers import Tokenizer
from torch import Tensor

from tokengraft.pipeline.checkpoint.architecture import (
    pad_relative_positions,
    position_shift,
    shifted,
    vocabulary_names,
)
from tokengraft.pipeline.checkpoint.embeddings import Embeddings
from tokengraft.pipeline.checkpoint.layout import (
    FLOATS,
    AnyTensor,
    Layout,
    NewTensor,
    StoredTensor,
    copy_file,
    read_header,
    read_layout,
    safetensors_name,
    write_tensors,
)
from tokengraft.pipeline.checkpoint.token_ids import TokenIds, declared_tie, with_default_ids
from tokengraft.pipeline.hub.model_config import folder_kind
from tokengraft.pipeline.hub.repository import INDEX, PROCESSOR_FILES, SINGLE_FILE, listed_files, side_paths
from tokengraft.pipeline.system.errors import InputError, first_line
from tokengraft.pipeline.system.files import Json, read_json, write_json
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.vocab.files import load_vocabulary, save_vocabulary
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

# Making sure that AutoTokenizer, with a model's config.json beside it, does what tokenizer.json says.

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


def keep_pipeline(folder: Path) -> None:
    """Stop AutoTokenizer from swapping in the model type's own pipeline, if that differs from tokenizer.json's.

    For qwen2 it does so whatever class is declared, unless tokenizer_config.json has an `auto_map`. Given one,
    transformers 4 and 5 both use the declared class, and read the mapped file only under trust_remote_code=True.
    """
    from transformers.models.auto import tokenization_auto

    overruled = {*_OVERRULED, *getattr(tokenization_auto, "MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS", ())}
    kind = read_json(folder / "config.json").get("model_type")
    if kind in overruled and _difference(folder, _OVERRULED.get(kind, "AutoTokenizer"), strictly=True)[0]:
        (folder / PLAIN_TOKENIZER_FILE).write_text(_PLAIN_TOKENIZER)
        mapped = {"auto_map": {"AutoTokenizer": [None, f"{Path(PLAIN_TOKENIZER_FILE).stem}.PlainTokenizerFast"]}}
        write_json(folder / "tokenizer_config.json", read_json(folder / "tokenizer_config.json") | mapped)


def check_loads_faithfully(model_folder: Path) -> Json:
    """AutoTokenizer gives tokenizer.json's length and ids, on mixed scripts and on text made of its own tokens."""
    from transformers import __version__

    difference, report = _difference(model_folder)
    if difference:
        raise InputError(
            f"AutoTokenizer of transformers {__version__} does not load the new tokenizer as it was saved "
            f"({difference}); install another version of transformers, or set tokenizer.pretokenizer to source."
        )
    return {"transformers": __version__} | report


def _difference(folder: Path, loader: str = "AutoTokenizer", strictly: bool = False) -> tuple[str | None, Json]:
    import transformers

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


def _pipeline(tokenizer: Tokenizer) -> list[object]:
    """What decides the ids; offsets do not."""
    definition = json.loads(tokenizer.to_str())
    cuts = json.dumps(definition["pre_tokenizer"]).replace('"trim_offsets": false', '"trim_offsets": true')
    return [definition["normalizer"], cuts, definition["model"].get("ignore_merges")]


# Writing a model folder with new vocabulary tensors, while everything else streams from file to file.


def write_grafted(
    source_folder: Path,
    source: Vocabulary,
    target: Vocabulary,
    rows: Embeddings,
    out: Path,
    change_body: Callable[[str, Tensor], Tensor] | None = None,
) -> None:
    """The source model with these rows and the target tokenizer, in the source's dtype and shards.

    `change_body` is given each other floating-point tensor, by the name it is written under, and keeps its shape.
    """
    if len(rows) < len(target):
        raise ValueError(f"{len(rows)} rows are too few for {len(target)} tokens.")
    layout = read_layout(source_folder)
    ids = TokenIds(source, target)
    declared = with_default_ids(read_json(source_folder / "config.json"), layout.model.config.to_dict())
    config = ids.config(declared, len(rows), declared_tie(layout.model, rows))

    def changed(name: str, stored: StoredTensor) -> Tensor:
        return change_body(name, stored.load()) if change_body else stored.load()

    body: dict[str, AnyTensor] = {
        name: NewTensor(part.dtype, part.shape, partial(changed, name, part))
        for name, part in layout.body().items()
        if change_body and part.dtype in FLOATS
    }
    if shift := position_shift(layout.model, config.get("pad_token_id")):
        in_memory = f"{pad_relative_positions(layout.model)}.weight"
        (name,) = layout.as_stored({in_memory: layout.model.get_parameter(in_memory)})
        written, stored = layout.missing_prefix + name, layout.stored[name]
        body[written] = NewTensor.of(shifted(changed(written, stored), shift), stored.dtype)
        config["max_position_embeddings"] = body[written].shape[0]
    _write_weights(layout, rows, body, out)
    write_json(out / "config.json", config)
    generation = read_json(source_folder / "generation_config.json")
    if folder_kind(source_folder) == "causal" and not generation:
        generation = {key: declared.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    if generation:  # without one, an encoder-decoder reads its beams and forced tokens from config.json
        write_json(out / "generation_config.json", ids.generation_config(generation, len(rows)))
    write_tokenizer(target, source_folder, out)


def write_trained(
    start: Path, rows: Embeddings, out: Path, changed: Mapping[str, Tensor] = MappingProxyType({}), *, add: bool = False
) -> None:
    """The folder `start` with these rows, and with the body tensors in `changed`, which are named as in memory.

    With `add`, they are added to the stored tensors instead of replacing them.
    """
    layout = read_layout(start)
    vocabulary = vocabulary_names(layout.model)
    body: dict[str, AnyTensor] = {}
    for name, values in layout.as_stored(
        {name: part for name, part in changed.items() if name not in vocabulary}
    ).items():
        if name not in layout.stored or layout.stored[name].shape != tuple(values.shape):
            raise ValueError(f"{start} stores no {name} of shape {tuple(values.shape)}.")
        if (stored := layout.stored[name]).dtype in FLOATS:
            summed = NewTensor(stored.dtype, stored.shape, partial(_sum, stored, values))
            body[layout.missing_prefix + name] = summed if add else NewTensor.of(values, stored.dtype)
    target = load_vocabulary(start)
    size = layout.stored[layout.input].shape[0]
    if len(rows) < min(size, len(target)):
        raise ValueError(f"{len(rows)} rows are too few for {len(target)} tokens.")
    _write_weights(layout, rows, body, out)
    config = read_json(start / "config.json")
    write_json(out / "config.json", TokenIds.resized(config, len(rows), declared_tie(layout.model, rows)))
    if generation := read_json(start / "generation_config.json"):
        write_json(out / "generation_config.json", TokenIds.without_padding(generation, len(target), len(rows)))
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
            copy_file(path, copy)
        elif not path.with_name(SINGLE_FILE).exists():
            write_tensors(copy.with_name(SINGLE_FILE), read_header(path))


def _sum(stored: StoredTensor, change: Tensor) -> Tensor:
    return stored.load().float() + change


def _write_weights(layout: Layout, rows: Embeddings, body: Mapping[str, AnyTensor], out: Path) -> None:
    layout.check_whole()
    out.mkdir(parents=True, exist_ok=True)
    if out.samefile(layout.folder):
        raise ValueError(f"{out} is the folder being read.")
    shards: dict[Path, dict[str, AnyTensor]] = {path: {} for path in listed_files(layout.folder)}
    for name, stored in layout.body().items():
        shards[stored.path][name] = body.get(name, stored)

    def place(name: str, values: Tensor, like: str) -> None:
        stored = layout.stored[like]
        is_wrapped = values.ndim < len(stored.shape)  # as BART's bias is
        shards[stored.path][name] = NewTensor.of(values[None] if is_wrapped else values, stored.dtype)

    for name in (layout.input, *layout.copies):
        place(layout.missing_prefix + name, rows.input, name)
    if layout.head and not rows.tied:
        place(layout.head, rows.head, layout.head if layout.head in layout.stored else layout.input)
    if layout.bias and rows.bias is not None:
        # Untying the head also unties the two names of a masked LM's bias, so then each must be stored.
        for name in layout.bias_names:
            if name in layout.stored or not rows.tied:
                place(name, rows.bias, layout.bias)
    shards = {path: tensors for path, tensors in shards.items() if tensors}
    for path in track(list(shards), "writing weights"):
        if path.suffix != ".bin" and shards[path] == read_header(path):
            copy_file(path, out / path.name)
        else:
            write_tensors(out / safetensors_name(path), shards[path])
    if list(map(safetensors_name, shards)) != [SINGLE_FILE]:
        total = sum(part.nbytes for tensors in shards.values() for part in tensors.values())
        weight_map = {name: safetensors_name(path) for path, tensors in shards.items() for name in sorted(tensors)}
        write_json(out / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})
