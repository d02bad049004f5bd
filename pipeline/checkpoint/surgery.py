"""Writing a model folder with new vocabulary tensors, while everything else streams from file to file."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import MappingProxyType

from torch import Tensor

from tokengraft.pipeline.checkpoint.architecture import pad_relative_positions, vocabulary_names
from tokengraft.pipeline.checkpoint.auto_tokenizer import keep_pipeline
from tokengraft.pipeline.checkpoint.layout import Layout, read_layout
from tokengraft.pipeline.checkpoint.positions import position_shift, shifted
from tokengraft.pipeline.checkpoint.rows import Rows
from tokengraft.pipeline.checkpoint.tensor_files import (
    FLOATS,
    AnyTensor,
    NewTensor,
    StoredTensor,
    copy_file,
    read_header,
    safetensors_name,
    write_tensors,
)
from tokengraft.pipeline.checkpoint.token_ids import TokenIds, declared_tie, with_default_ids
from tokengraft.pipeline.hub.model_config import folder_kind
from tokengraft.pipeline.hub.repository import INDEX, PROCESSOR_FILES, SINGLE_FILE, listed_files, side_paths
from tokengraft.pipeline.system.json_files import read_json, write_json
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.vocab.files import load_vocabulary, save_vocabulary
from tokengraft.pipeline.vocab.vocabulary import Vocabulary


def write_grafted(
    source_folder: Path,
    source: Vocabulary,
    target: Vocabulary,
    rows: Rows,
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
    start: Path, rows: Rows, out: Path, changed: Mapping[str, Tensor] = MappingProxyType({}), *, add: bool = False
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


def _write_weights(layout: Layout, rows: Rows, body: Mapping[str, AnyTensor], out: Path) -> None:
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
