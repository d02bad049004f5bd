"""Putting any number of documents in the order of their hashes, without duplicates, in flat memory."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokengraft.pipeline.system.progress import track

_IN_MEMORY_BYTES = 32 << 20
_BITS_A_PASS = 6


def by_rank(tables: Iterable[pa.Table], scratch: Path, bits_used: int = 0) -> Iterator[pa.Table]:
    """A radix sort on `rank`: what does not fit in memory is spilled to files by digit, each sorted in turn."""
    held: list[pa.Table] = []
    size = 0
    writers: dict[int, pa.RecordBatchStreamWriter] = {}

    def bucket(digit: int) -> Path:
        return scratch / f"{bits_used}-{digit}.arrow"

    with ExitStack() as files:

        def spill(table: pa.Table) -> None:
            digits = (table["rank"].to_numpy() << np.uint64(bits_used)) >> np.uint64(64 - _BITS_A_PASS)
            for digit, start, count in zip(*np.unique(digits, return_index=True, return_counts=True), strict=True):
                if digit not in writers:
                    sink = files.enter_context(bucket(digit).open("wb"))
                    writers[digit] = files.enter_context(pa.ipc.new_stream(sink, table.schema))
                writers[digit].write_table(table.slice(start, count))

        for table in tables:
            held.append(table)
            if (size := size + table.nbytes) > _IN_MEMORY_BYTES:
                held = [_distinct(held)]
                # Copies of one document never part, however often they are spilled.
                if len(held[0]) > 1 and held[0].nbytes > _IN_MEMORY_BYTES / 2:
                    spill(held.pop())
                size = sum(kept.nbytes for kept in held)
        if held and writers:
            spill(_distinct(held))
            held = []
    if held:
        yield _distinct(held)
    for digit in track(sorted(writers), "shuffling") if writers and not bits_used else sorted(writers):
        yield from by_rank(drain(bucket(digit)), scratch, bits_used + _BITS_A_PASS)


def read_scratch(path: Path) -> Iterator[pa.Table]:
    with pa.OSFile(str(path)) as file:
        yield from (pa.Table.from_batches([batch]) for batch in pa.ipc.open_stream(file))


def drain(path: Path) -> Iterator[pa.Table]:
    """The tables in a scratch file, which is then deleted."""
    yield from read_scratch(path)
    path.unlink()


def _distinct(tables: list[pa.Table]) -> pa.Table:
    # Language and text break ties, so that which copy stays does not depend on which came first.
    table = pa.concat_tables(tables).combine_chunks()
    order = pc.sort_indices(table, [(name, "ascending") for name in ("rank", "language", "text")]).to_numpy()
    ranks = table["rank"].to_numpy()[order]
    return table.take(order[np.r_[True, ranks[1:] != ranks[:-1]]])
