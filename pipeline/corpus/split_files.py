"""The Parquet files that the corpus stage writes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

COLUMNS = pa.schema(
    [
        ("text", pa.string()),
        ("language", pa.string()),
        ("messages", pa.list_(pa.struct([("role", pa.string()), ("content", pa.string())]))),
    ]
)
GROUP_BYTES = 4 << 20
PAIRS_FILE = "parallel.parquet"


def sizes_of(table: pa.Table) -> np.ndarray:
    return pc.binary_length(table["text"]).to_numpy().astype(np.int64)


def rows_by_language(table: pa.Table) -> Iterator[tuple[str | None, np.ndarray]]:
    """Each language in the table, with the indices of its rows."""
    if "language" not in table.column_names or table["language"].null_count:
        yield None, np.arange(len(table))
        return
    for language in sorted(table["language"].unique().to_pylist()):
        yield language, np.flatnonzero(pc.equal(table["language"], language).to_numpy())


def read_groups(path: Path) -> Iterator[pa.Table]:
    with pq.ParquetFile(path) as file:
        for group in range(file.num_row_groups):
            yield file.read_row_group(group, use_threads=False)


class SplitWriter:
    """Cuts row groups by the text alone, so that the same documents give the same bytes however they arrive."""

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self._columns = list(columns)
        schema = pa.schema([COLUMNS.field(name) for name in columns])
        self._writer = pq.ParquetWriter(path, schema, use_dictionary=["language"], write_statistics=False)
        self._waiting: list[pa.Table] = []
        self._room = GROUP_BYTES
        self.documents: Counter[str | None] = Counter()
        self.bytes: Counter[str | None] = Counter()

    def write(self, table: pa.Table) -> None:
        sizes = sizes_of(table)
        for language, rows in rows_by_language(table):
            self.documents[language] += len(rows)
            self.bytes[language] += int(sizes[rows].sum())
        while len(table):
            count = int(np.searchsorted(sizes.cumsum(), self._room)) + 1
            self._waiting.append(table.slice(0, count).select(self._columns))
            self._room -= int(sizes[:count].sum())
            if self._room <= 0:
                self._flush()
            table, sizes = table.slice(count), sizes[count:]

    def _flush(self) -> None:
        if self._waiting:
            self._writer.write_table(pa.concat_tables(self._waiting).combine_chunks())
        self._waiting, self._room = [], GROUP_BYTES

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        with self._writer:
            if failure is None:
                self._flush()
