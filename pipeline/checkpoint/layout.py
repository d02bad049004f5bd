"""Where a checkpoint stores each tensor, so that one can move between files without entering memory."""

import json
import math
import os
import zipfile
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key, revert_weight_conversion

from tokengraft.pipeline.checkpoint.architecture import bias_names, check_supported, input_tables, module_name, skeleton
from tokengraft.pipeline.checkpoint.embeddings import Embeddings
from tokengraft.pipeline.hub.model_config import is_served_tied
from tokengraft.pipeline.hub.repository import listed_files
from tokengraft.pipeline.system.errors import InputError, first_line

# safetensors files as byte ranges, so that a tensor can move between files without entering memory.
# The safetensors library can only write a file whose tensors are all in memory at once.

FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_OTHERS = {"I64": torch.int64, "I32": torch.int32, "I8": torch.int8, "U8": torch.uint8, "BOOL": torch.bool}
_DTYPE_NAMES = {dtype: name for name, dtype in (FLOATS | _OTHERS).items()}
_BLOCK_BYTES = 1 << 22


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    nbytes: int

    def load(self) -> Tensor:
        """Memory-mapped, in its stored dtype. Changes to it never reach the file."""
        with safe_open(self.path, "pt") as stored:
            return stored.get_tensor(self.name)

    def write(self, out: BinaryIO) -> None:
        _copy_range(self.path, self.start, self.nbytes, out)


@dataclass(frozen=True)
class NewTensor:
    """Made only when its turn comes, and cast to `dtype` a block at a time."""

    dtype: str
    shape: tuple[int, ...]
    make: Callable[[], Tensor]

    @classmethod
    def of(cls, values: Tensor, dtype: str) -> "NewTensor":
        return cls(dtype, tuple(values.shape), lambda: values)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * FLOATS[self.dtype].itemsize

    def load(self) -> Tensor:
        return self.make()

    def write(self, out: BinaryIO) -> None:
        values = self.make().detach()
        if tuple(values.shape) != self.shape:
            raise ValueError(f"A tensor declared as {self.shape} came out as {tuple(values.shape)}.")
        values = torch.atleast_1d(values)
        for block in values.split(max(1, _BLOCK_BYTES * len(values) // max(1, self.nbytes))):
            out.write(block.to("cpu", FLOATS[self.dtype]).contiguous().flatten().view(torch.uint8).numpy().data)


class PickledTensor(StoredTensor):
    """One of a pytorch_model.bin, whose bytes may be shared with others or strided."""

    def load(self) -> Tensor:
        return _unpickled(self.path, self.path.stat().st_mtime_ns)[self.name].clone()

    def write(self, out: BinaryIO) -> None:
        out.write(self.load().contiguous().flatten().view(torch.uint8).numpy().data)


AnyTensor = StoredTensor | NewTensor


@lru_cache(maxsize=1)
def _unpickled(path: Path, modified: int) -> dict[str, Tensor]:
    """Through torch's weights-only reader, which runs no code from the file."""
    try:
        stored = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {name: part.detach() for name, part in stored.items()}
    except Exception as error:  # a damaged pickle fails in any way
        raise InputError(
            f"{path} is damaged, or holds more than tensors; download it again, or save the model with save_pretrained."
        ) from error


def read_header(path: Path) -> dict[str, StoredTensor]:
    if path.suffix == ".bin":
        return {
            name: PickledTensor(path, name, _DTYPE_NAMES.get(part.dtype, ""), tuple(part.shape), 0, part.nbytes)
            for name, part in _unpickled(path, path.stat().st_mtime_ns).items()
        }
    try:
        with safe_open(path, "pt"), path.open("rb") as file:  # safe_open validates what is parsed here
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is damaged ({first_line(error)}); download or copy it again.") from error
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        tensors[name] = StoredTensor(path, name, entry["dtype"], tuple(entry["shape"]), 8 + length + start, end - start)
    return tensors


def safetensors_name(path: Path) -> str:
    return path.name.replace("pytorch_model", "model").replace(".bin", ".safetensors")


def write_tensors(path: Path, tensors: Mapping[str, AnyTensor]) -> None:
    # Widest elements first keeps every tensor aligned to its own element size.
    names = sorted(tensors, key=lambda name: (-(tensors[name].nbytes // max(1, math.prod(tensors[name].shape))), name))
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name in names:
        tensor = tensors[name]
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [offset, offset + tensor.nbytes]}
        offset += tensor.nbytes
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as out:
        out.write(len(encoded).to_bytes(8, "little") + encoded)
        for name in names:
            tensors[name].write(out)


def copy_file(source: Path, destination: Path) -> None:
    """A real copy, never a hard link. File systems that can (XFS, Btrfs, ZFS) share its blocks until one changes."""
    with destination.open("wb") as out:
        _copy_range(source, 0, source.stat().st_size, out)


def _copy_range(source: Path, start: int, length: int, out: BinaryIO) -> None:
    out.flush()
    end = start + length
    with source.open("rb") as file:
        try:
            while start < end and (copied := os.copy_file_range(file.fileno(), out.fileno(), end - start, start)):
                start += copied
        except (AttributeError, OSError):  # not Linux, or two file systems; a full disk fails again below
            pass
        out.seek(0, os.SEEK_END)
        file.seek(start)
        while start < end:
            if not (block := file.read(min(_BLOCK_BYTES, end - start))):
                raise InputError(f"{source} ended early; download or copy it again.")
            start += out.write(block)


# Where a checkpoint stores each of its model's tensors, found without loading any weights.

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

    def stored_rows(self) -> Embeddings:
        """Memory-mapped and in their stored dtype, for `Graft.stored_rows`."""
        table = self.tensor(self.input)
        head = table if self.tied or not self.head else self.tensor(self.head)
        bias = self.tensor(self.bias).flatten() if self.bias else None
        return Embeddings(table, head, bias, can_untie=not is_served_tied(self.model.config.to_dict()))

    def rows(self) -> Embeddings:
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
