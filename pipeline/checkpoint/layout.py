"""Where a checkpoint stores each tensor, so that they can move between files one at a time."""

import json
import math
import zipfile
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import BinaryIO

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

FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_INTEGERS = {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8}
_DTYPES = FLOATS | _INTEGERS | {"BOOL": torch.bool, "C64": torch.complex64, "F8_E4M3": torch.float8_e4m3fn}
_BLOCK_BYTES = 1 << 22
_OTHER_FORMATS = (".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".gguf")


@dataclass(frozen=True)
class LazyTensor:
    """Loaded or computed only when its turn comes, and cast to `dtype` a block at a time."""

    dtype: str
    shape: tuple[int, ...]
    load: Callable[[], Tensor]

    @staticmethod
    def of(values: Tensor, dtype: str) -> "LazyTensor":
        return LazyTensor(dtype, tuple(values.shape), lambda: values)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _DTYPES[self.dtype].itemsize

    def write(self, out: BinaryIO) -> None:
        values = self.load().detach()
        if tuple(values.shape) != self.shape:
            raise ValueError(f"A tensor declared as {self.shape} came out as {tuple(values.shape)}.")
        values = torch.atleast_1d(values)
        for block in values.split(max(1, _BLOCK_BYTES * len(values) // max(1, self.nbytes))):
            out.write(block.to("cpu", _DTYPES[self.dtype]).contiguous().flatten().view(torch.uint8).numpy().data)


@dataclass(frozen=True)
class StoredTensor(LazyTensor):
    """Memory-mapped when it is loaded. Changes to it never reach the file."""

    path: Path
    name: str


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

    def stored_rows(self) -> Embeddings:
        """Memory-mapped, and in their stored dtype."""
        table = self.stored[self.input].load()
        head = table if self.tied or not self.head else self.stored[self.head].load()
        bias = self.stored[self.bias].load().flatten() if self.bias else None
        return Embeddings(table, head, bias, can_untie=not is_served_tied(self.model.config.to_dict()))

    def rows(self) -> Embeddings:
        return self.stored_rows().map(Tensor.float)

    def backbone(self) -> dict[str, StoredTensor]:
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
        suspects = [part.name for part in self.backbone().values() if part.shape[:1] == (size,)]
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
    needed = {input_name: embedding.weight} | ({head_name: head.weight} if head_name and not tied else {})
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


def read_header(path: Path) -> dict[str, StoredTensor]:
    """The tensors of a safetensors file or a pytorch_model.bin."""
    if path.suffix == ".bin":
        dtypes = {dtype: name for name, dtype in _DTYPES.items()}
        pickled = _unpickled(path, path.stat().st_mtime_ns)
        found = [(name, dtypes.get(part.dtype, ""), part.shape) for name, part in pickled.items()]
    else:
        try:
            with safe_open(path, "pt") as file:
                slices = {name: file.get_slice(name) for name in file.offset_keys()}
                found = [(name, part.get_dtype(), part.get_shape()) for name, part in slices.items()]
        except (SafetensorError, OSError) as error:
            raise InputError(f"{path} is damaged ({first_line(error)}); download or copy it again.") from error
    return {
        name: StoredTensor(dtype, tuple(shape), partial(_load, path, name), path, name) for name, dtype, shape in found
    }


def write_tensors(path: Path, tensors: Mapping[str, LazyTensor]) -> None:
    """As safetensors, one at a time. That library can only write a file whose tensors are all in memory at once."""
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


def _load(path: Path, name: str) -> Tensor:
    if path.suffix == ".bin":
        return _unpickled(path, path.stat().st_mtime_ns)[name].clone()  # it may share its bytes with others
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)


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
