"""An alignment: a sparse target × source matrix whose rows keep their order."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np
import scipy.sparse as sp
from safetensors.numpy import load_file, save_file


@dataclass(frozen=True)
class Alignment:
    """CSR arrays in which a row may repeat a source and is never sorted, as a token's pieces must not be."""

    offsets: np.ndarray
    sources: np.ndarray
    values: np.ndarray
    source_size: int

    @classmethod
    def from_lists(cls, rows: Sequence[Sequence[int]], source_size: int) -> "Alignment":
        """Every value is one."""
        offsets = np.cumsum([0, *map(len, rows)])
        sources = np.fromiter(chain.from_iterable(rows), np.int64, offsets[-1])
        return cls(offsets, sources, np.ones(len(sources), np.float32), source_size)

    @classmethod
    def from_entries(
        cls, targets: np.ndarray, sources: np.ndarray, values: np.ndarray, shape: tuple[int, int]
    ) -> "Alignment":
        order = np.argsort(targets, kind="stable")
        offsets = np.concatenate([[0], np.bincount(targets, minlength=shape[0]).cumsum()])
        return cls(offsets, sources[order].astype(np.int64), values[order].astype(np.float32), shape[1])

    @classmethod
    def from_table(
        cls, targets: np.ndarray, sources: np.ndarray, values: np.ndarray, shape: tuple[int, int]
    ) -> "Alignment":
        """`sources` and `values` have one row for each of `targets`."""
        return cls.from_entries(targets.repeat(sources.shape[1]), sources.ravel(), values.ravel(), shape)

    @classmethod
    def empty(cls, shape: tuple[int, int]) -> "Alignment":
        return cls.from_lists([()] * shape[0], shape[1])

    @classmethod
    def from_matrix(cls, matrix: sp.sparray) -> "Alignment":
        entries = sp.coo_array(matrix)
        return cls.from_entries(entries.row, entries.col, entries.data, entries.shape)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.offsets) - 1, self.source_size

    @cached_property
    def counts(self) -> np.ndarray:
        """Entries in each row."""
        return np.diff(self.offsets)

    @cached_property
    def targets(self) -> np.ndarray:
        """Each entry's row."""
        return np.repeat(np.arange(self.shape[0]), self.counts)

    @property
    def positions(self) -> np.ndarray:
        """Each entry's place in its row."""
        return positions_in(self.counts)

    def row(self, target: int) -> tuple[np.ndarray, np.ndarray]:
        span = slice(self.offsets[target], self.offsets[target + 1])
        return self.sources[span], self.values[span]

    def with_values(self, values: np.ndarray) -> "Alignment":
        return replace(self, values=values.astype(np.float32))

    def keep(self, entries: np.ndarray) -> "Alignment":
        return Alignment.from_entries(self.targets[entries], self.sources[entries], self.values[entries], self.shape)

    def of_rows(self, targets: np.ndarray) -> "Alignment":
        """Only these rows, in this order."""
        counts = self.counts[targets]
        entries = self.offsets[targets].repeat(counts) + positions_in(counts)
        return Alignment(np.append(0, counts.cumsum()), self.sources[entries], self.values[entries], self.source_size)

    def first(self, count: int | np.ndarray) -> "Alignment":
        """The first entries of each row; `count` is one number, or one for each row."""
        return self.keep(self.positions < np.broadcast_to(count, self.shape[:1])[self.targets])

    def followed_by(self, other: "Alignment") -> "Alignment":
        """Each row's entries, then those of the same row in `other`."""
        return Alignment.from_entries(
            np.concatenate([self.targets, other.targets]),
            np.concatenate([self.sources, other.sources]),
            np.concatenate([self.values, other.values]),
            self.shape,
        )

    def row_sums(self) -> np.ndarray:
        return np.bincount(self.targets, self.values, self.shape[0])

    def normalized(self) -> "Alignment":
        """Each row scaled to sum to one."""
        sums = self.row_sums()
        return self.with_values(self.values / np.where(sums == 0, 1, sums)[self.targets])

    def softmax(self, temperature: float = 1.0) -> "Alignment":
        largest = np.full(self.shape[0], -np.inf)
        np.maximum.at(largest, self.targets, self.values)
        return self.with_values(np.exp((self.values - largest[self.targets]) / temperature)).normalized()

    def matrix(self) -> sp.csr_array:
        """With repeated sources summed."""
        return sp.csr_array((self.values, (self.targets, self.sources)), self.shape)


def positions_in(counts: np.ndarray) -> np.ndarray:
    """0, 1, ... up to each count in turn: [2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)


def save_alignments(alignments: dict[str, Alignment], folder: Path) -> None:
    for name, matrix in alignments.items():
        arrays = {"indptr": matrix.offsets, "indices": matrix.sources, "data": matrix.values, "shape": matrix.shape}
        save_file({key: np.ascontiguousarray(array) for key, array in arrays.items()}, folder / f"{name}.safetensors")


def load_alignments(folder: Path) -> dict[str, Alignment]:
    files = {path.stem: load_file(path) for path in sorted(folder.glob("*.safetensors"))}
    return {
        key: Alignment(csr["indptr"], csr["indices"], csr["data"], int(csr["shape"][1])) for key, csr in files.items()
    }
