"""safetensors files as byte ranges, so that a tensor can move between files without entering memory.

The safetensors library can only write a file whose tensors are all in memory at once.
"""

import json
import math
import os
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tokengraft.pipeline.system.errors import InputError, first_line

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
