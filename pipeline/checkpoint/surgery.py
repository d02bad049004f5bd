"""Writing a model folder with new vocabulary tensors, while everything else streams from file to file."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import MappingProxyType

from torch import Tensor

from tokengraft.pipeline.checkpoint.architecture import bias_names, module_name, pad_relative_positions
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
    write_tensors,
)
from tokengraft.pipeline.checkpoint.token_ids import TokenIds, with_default_ids
from tokengraft.pipeline.hub.model_config import model_kind
from tokengraft.pipeline.hub.repository import INDEX, PROCESSOR_FILES, SINGLE_FILE, listed_files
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
    config = ids.config(declared, len(rows), rows.tied)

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
    if model_kind(declared) == "causal":
        generation = read_json(source_folder / "generation_config.json") or {
            key: value for key, value in declared.items() if key in ("bos_token_id", "eos_token_id", "pad_token_id")
        }
        write_json(out / "generation_config.json", ids.generation_config(generation, len(rows)))
    write_tokenizer(target, source_folder, out)


def write_trained(
    start: Path, rows: Rows, out: Path, changed: Mapping[str, Tensor] = MappingProxyType({}), *, add: bool = False
) -> None:
    """The folder `start` with these rows, and with the body tensors in `changed`, which are named as in memory.

    With `add`, they are added to the stored tensors instead of replacing them.
    """
    layout = read_layout(start)
    model = layout.model
    modules = (model.get_input_embeddings(), model.get_output_embeddings())
    vocabulary = {*(f"{module_name(model, module)}.weight" for module in modules), *bias_names(model)}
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
    write_json(out / "config.json", TokenIds.resized(config, len(rows), rows.tied))
    if generation := read_json(start / "generation_config.json"):
        write_json(out / "generation_config.json", TokenIds.without_padding(generation, len(target), len(rows)))
    write_tokenizer(target, start, out)


def write_tokenizer(vocabulary: Vocabulary, model_folder: Path, out: Path) -> None:
    """Beside a config.json, and with the settings of the model's image processor, if it has one."""
    save_vocabulary(vocabulary, out)
    keep_pipeline(out)
    processors = [name for name in PROCESSOR_FILES if (model_folder / name).exists()]
    for name in processors:
        copy_file(model_folder / name, out / name)
    if processors and isinstance(template := vocabulary.options.get("chat_template"), str):
        (out / "chat_template.jinja").write_text(template, "utf-8")  # a processor does not read the tokenizer's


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
        shards[layout.stored[like].path][name] = NewTensor.of(values, layout.stored[like].dtype)

    place(layout.missing_prefix + layout.input, rows.input, layout.input)
    if not rows.tied:
        place(layout.head, rows.head, layout.head if layout.head in layout.stored else layout.input)
    if layout.bias and rows.bias is not None:
        # Untying the head also unties the two names of a masked LM's bias, so then each must be stored.
        for name in layout.bias_names:
            if name in layout.stored or not rows.tied:
                place(name, rows.bias, layout.bias)
    shards = {path: tensors for path, tensors in shards.items() if tensors}
    for path in track(list(shards), "writing weights"):
        if shards[path] == read_header(path):
            copy_file(path, out / path.name)
        else:
            write_tensors(out / path.name, shards[path])
    if [path.name for path in shards] != [SINGLE_FILE]:
        total = sum(part.nbytes for tensors in shards.values() for part in tensors.values())
        weight_map = {name: path.name for path, tensors in shards.items() for name in sorted(tensors)}
        write_json(out / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})
