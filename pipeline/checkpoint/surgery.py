"""Writing a model folder with a new vocabulary, one shard at a time."""

from collections.abc import Callable
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from tokengraft.pipeline.checkpoint.layout import INDEX, read_layout, weight_files
from tokengraft.pipeline.checkpoint.rows import Rows
from tokengraft.pipeline.checkpoint.token_ids import TokenIds
from tokengraft.pipeline.json_files import read_json, write_json
from tokengraft.pipeline.progress import track
from tokengraft.pipeline.vocab.files import save_vocabulary
from tokengraft.pipeline.vocab.vocabulary import Vocabulary


def write_grafted(
    source_folder: Path,
    source: Vocabulary,
    target: Vocabulary,
    rows: Rows,
    out: Path,
    change_body: Callable[[str, Tensor], Tensor] | None = None,
) -> None:
    """The source model with these rows and the target tokenizer, in the source's dtype and shards."""
    _write_weights(source_folder, rows, out, change_body)
    ids = TokenIds(source, target)
    config = read_json(source_folder / "config.json")
    generation = read_json(source_folder / "generation_config.json") or {
        key: value for key, value in config.items() if key in ("bos_token_id", "eos_token_id", "pad_token_id")
    }
    write_json(out / "config.json", ids.config(config, len(rows), rows.tied))
    write_json(out / "generation_config.json", ids.generation_config(generation, len(rows)))
    save_vocabulary(target, out)


def _write_weights(folder: Path, rows: Rows, out: Path, change_body: Callable[[str, Tensor], Tensor] | None) -> None:
    layout = read_layout(folder)
    shards = weight_files(folder)
    weight_map, total_size = {}, 0
    for shard in track(shards, "writing weights"):
        tensors = load_file(shard)
        for name in (layout.head, layout.bias):
            tensors.pop(name or "", None)
        if change_body:
            tensors = {
                name: part if name == layout.input else change_body(name, part) for name, part in tensors.items()
            }
        dtype = tensors[layout.input].dtype if layout.input in tensors else None
        if dtype:
            tensors[layout.input] = rows.input.to(dtype).contiguous()
        tensors = {layout.missing_prefix + name: tensor for name, tensor in tensors.items()}
        if dtype and not rows.tied:
            tensors[layout.head] = rows.head.to(dtype).contiguous()
        if dtype and layout.bias and rows.bias is not None:
            tensors[layout.bias] = rows.bias.to(dtype).contiguous()
        save_file(tensors, out / shard.name, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(sorted(tensors), shard.name)
        total_size += sum(tensor.nbytes for tensor in tensors.values())
    if shards[0].name != "model.safetensors":
        write_json(out / INDEX, {"metadata": {"total_size": total_size}, "weight_map": weight_map})
