"""Sentence pairs, for methods that learn from translations."""

import math
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tokengraft.pipeline.corpus.readers.records import Tally
from tokengraft.pipeline.corpus.split_files import read_groups

FILE = "parallel.parquet"
_SCHEMA = pa.schema([("source", pa.string()), ("target", pa.string())])
_ROWS = 4096


def write_pairs(records: Iterable[list[str | None]], folder: Path, tally: Tally) -> int:
    """Returns how many had text on both sides."""
    folder.mkdir(parents=True, exist_ok=True)
    remaining, count = iter(records), 0
    with pq.ParquetWriter(folder / FILE, _SCHEMA) as writer:
        while batch := list(islice(remaining, _ROWS)):
            pairs = pa.table(list(zip(*batch, strict=True)), schema=_SCHEMA).drop_null()
            writer.write_table(pairs)
            tally.dropped["empty"] += len(batch) - len(pairs)
            count += len(pairs)
    return count


def read_pairs(folder: Path, max_mb: float | None = None) -> list[tuple[str, str]]:
    """In order; over the budget, evenly spread."""
    step = 1
    if max_mb:
        columns = (column for table in read_groups(folder / FILE) for column in table.columns)
        step = max(1, math.ceil(sum(pc.sum(pc.binary_length(c)).as_py() or 0 for c in columns) / (max_mb * 1e6)))
    pairs = (
        pair
        for table in read_groups(folder / FILE)
        for pair in zip(table["source"].to_pylist(), table["target"].to_pylist(), strict=True)
    )
    return list(islice(pairs, 0, None, step))
