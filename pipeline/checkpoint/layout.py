"""Where a checkpoint stores each of its model's tensors, found without loading any weights."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key, revert_weight_conversion

from tokengraft.pipeline.checkpoint.architecture import bias_names, check_supported, input_tables, module_name, skeleton
from tokengraft.pipeline.checkpoint.rows import Rows
from tokengraft.pipeline.checkpoint.tensor_files import FLOATS, StoredTensor, read_header
from tokengraft.pipeline.checkpoint.tying import is_served_tied
from tokengraft.pipeline.hub.repository import listed_files
from tokengraft.pipeline.system.errors import InputError

__all__ = ["Layout", "check_model", "check_supported", "read_layout", "skeleton"]

_OTHER_FORMATS = (".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".gguf")


@dataclass(frozen=True)
class Layout:
    folder: Path
    model: PreTrainedModel
    """The skeleton."""
    stored: dict[str, StoredTensor]
    names: dict[str, str]
    """The stored name of each tensor that transformers only renames on loading, by its name in memory."""
    input: str
    copies: list[str]
    """The other names that the input table is stored under."""
    head: str | None
    """Its stored name, or the name it would be stored under if it were untied."""
    bias: str | None
    bias_names: list[str]
    """Every name that the bias is loaded from, stored or not."""
    tied: bool
    missing_prefix: str
    """What the stored names lack, as GPT-2's lack `transformer.`."""

    def tensor(self, name: str) -> Tensor:
        return self.stored[name].load()

    def stored_rows(self) -> Rows:
        """Memory-mapped and in their stored dtype, for `Graft.stored_rows`."""
        table = self.tensor(self.input)
        head = table if self.tied or not self.head else self.tensor(self.head)
        bias = self.tensor(self.bias).flatten() if self.bias else None
        return Rows(table, head, bias, can_untie=not is_served_tied(self.model.config.to_dict()))

    def rows(self) -> Rows:
        return self.stored_rows().map(Tensor.float)

    def body(self) -> dict[str, StoredTensor]:
        """All but the vocabulary tensors, by the names that a written copy gives them."""
        vocabulary = {self.input, *self.copies, self.head, *self.bias_names}
        return {self.missing_prefix + name: part for name, part in self.stored.items() if name not in vocabulary}

    def as_stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Tensors named and shaped as in memory, as this checkpoint stores them: fused experts come apart."""
        found, others = {}, {}
        for name, tensor in tensors.items():
            stored = self.names.get(name)
            if stored and self.stored[stored].shape == tuple(tensor.shape):
                found[stored] = tensor
            else:
                others[name] = tensor
        for name, tensor in revert_weight_conversion(self.model, others).items():
            found[name if name in self.stored else name.removeprefix(self.missing_prefix)] = tensor
        return found

    def check_whole(self) -> None:
        """Refuse missing shards, and token-indexed tensors that the architecture never loads."""
        if missing := [path.name for path in listed_files(self.folder) if not path.exists()]:
            raise InputError(f"{self.folder} lacks {missing[0]}; download or copy the model again.")
        size = self.stored[self.input].shape[0]
        suspects = [part.name for part in self.body().values() if part.shape[:1] == (size,)]
        known = self.as_stored(self.model.state_dict()) if suspects else {}
        if unknown := [name for name in suspects if name not in known]:
            raise InputError(
                f"{unknown[0]} in {self.folder} has a row for each token but is no part of a "
                f"{type(self.model).__name__}; load the model and save it again without it, or choose another."
            )


def check_model(folder: Path) -> None:
    """Refuse a model that cannot be transplanted. Needs only config.json, but checks weights that are there."""
    check_supported(skeleton(folder))
    files = listed_files(folder)
    if not files and (others := sorted(path.name for path in folder.iterdir() if path.suffix in _OTHER_FORMATS)):
        raise InputError(f"{folder} has {others[0]} but no weights that can be read; convert it with save_pretrained.")
    if files and all(path.exists() for path in files):
        read_layout(folder).check_whole()


def read_layout(folder: Path) -> Layout:
    model = skeleton(folder)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    # Of a donor, only the shards with vocabulary tensors are downloaded.
    stored = {name: part for path in listed_files(folder) if path.exists() for name, part in read_header(path).items()}
    if not stored:
        raise InputError(f"{folder} has no weights; save them with save_pretrained.")
    names, tensors = _stored_names(model, stored), model.state_dict()

    def on_disk(name: str) -> str:
        """Its stored name, or else the one that every version of transformers reads."""
        return names.get(name) or next(iter(revert_weight_conversion(model, {name: tensors[name]})))

    in_memory = f"{module_name(model, embedding)}.weight"
    input_name = on_disk(in_memory)
    head_name = None if head is None else on_disk(f"{module_name(model, head)}.weight")
    copies = [name for table in input_tables(model) if (name := on_disk(f"{table}.weight")) in stored]
    biases = [on_disk(name) for name in bias_names(model)]
    bias = next((name for name in biases if name in stored), None)
    tied = head is None or head.weight is embedding.weight
    if input_name not in stored and (kept := next(iter(copies), head_name if tied else None)) in stored:
        stored[input_name] = stored.pop(kept)  # some tools keep another copy of a tied table
    copies = [name for name in copies if name in stored and name != input_name]
    needed: dict[Any, Any] = {input_name: embedding.weight} | ({} if tied else {head_name: head.weight})
    if bias or (biases and head.bias is not None):
        needed[bias or biases[0]] = tensors[bias_names(model)[0]]
    for name, parameter in needed.items():
        if name not in stored or stored[name].shape != tuple(parameter.shape) or stored[name].dtype not in FLOATS:
            raise InputError(
                f"The weights in {folder} lack a floating-point {name} of shape {tuple(parameter.shape)}; "
                "use a whole, unquantized checkpoint that matches its config.json."
            )
    if tied and head_name in stored:  # as transformers does, believe two different tensors over the config
        tied = torch.equal(stored[input_name].load(), stored[head_name].load())
    prefix = f"{model.base_model_prefix}."
    missing_prefix = prefix if in_memory == prefix + input_name else ""
    return Layout(folder, model, stored, names, input_name, copies, head_name, bias, biases, tied, missing_prefix)


def _stored_names(model: PreTrainedModel, stored: Collection[str]) -> dict[str, str]:
    """By the rules that transformers loads with."""
    renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
    tensors, names = model.state_dict(), {}
    for name in stored:
        spellings = (
            rename_source_key(name, rules, [], model.base_model_prefix, tensors)[0] for rules in (renamings, [])
        )
        if found := next((spelling for spelling in spellings if spelling in tensors), None):
            names[found] = name
    return names
