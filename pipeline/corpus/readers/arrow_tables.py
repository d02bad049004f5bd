"""Records from Parquet and Arrow files and from Hub datasets, streamed."""

import glob
import random
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from tokengraft.pipeline.config.stages import HubDataset
from tokengraft.pipeline.corpus.paths import compression_of
from tokengraft.pipeline.corpus.readers.decoding import LARGE_FILE_BYTES, open_bytes
from tokengraft.pipeline.corpus.readers.records import CERTAIN_NAMES, ROLES, Record, folded
from tokengraft.pipeline.hub.repository import Pin, hub_fault, retried
from tokengraft.pipeline.system.errors import InputError, first_line, redact
from tokengraft.pipeline.system.progress import track

datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False

_ROWS = 256
_SHARDS_AT_ONCE = 10


def read_arrow_file(path: Path, kind: str, wanted: Sequence[str]) -> Iterator[Record]:
    try:
        with _plain_copy(path) as plain:
            yield from _records(_parquet_tables(plain, wanted) if kind == "parquet" else _arrow_tables(plain), wanted)
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{path} is not a whole {kind.title()} file ({first_line(error)}); write it again.") from error


def read_hub_dataset(
    dataset: HubDataset, key: str, pin: Pin, wanted: Sequence[str], seed: int | None
) -> Iterator[Record]:
    """With a seed, shards come in mixed order, so that the start of the stream is not all of one kind."""
    try:
        rows = retried(
            lambda: datasets.load_dataset(
                pin.reference, dataset.config, split=dataset.split, revision=pin.revision, streaming=True
            )
        )
        yield from _records(_tables(rows), wanted) if seed is None else enumerate(_mixed(rows, wanted, seed), 1)
    except MemoryError:
        raise
    except Exception as error:  # those of the client, its transport and the readers share no base class
        # Only what is about the data is quoted: a message from the transport may hold a token.
        if type(error) in (ValueError, KeyError) or isinstance(error, pa.ArrowException | FileNotFoundError):
            cause = f"{redact(first_line(error))}; check its config and split"
        else:
            cause = hub_fault(error)
        instead = "--corpus" if key == "corpus.train" else key
        raise InputError(
            f"The dataset {dataset.dataset} cannot be read: {cause}, or give local text with {instead}."
        ) from None


def _parquet_tables(path: Path, wanted: Sequence[str]) -> Iterator[pa.RecordBatch]:
    # Page by page. One row group may be the whole file, and through `datasets` all of it ends up in memory.
    with path.open("rb") as source, pq.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False) as file:
        batches = file.iter_batches(_ROWS, columns=_needed(file.schema_arrow.names, wanted), use_threads=False)
        steps = range(0, file.metadata.num_rows, _ROWS)
        for _ in track(steps, f"reading {path.name}") if path.stat().st_size > LARGE_FILE_BYTES else ():
            yield from islice(batches, 1)
        yield from batches


def _arrow_tables(path: Path) -> Iterator[pa.Table]:
    files = glob.escape(str(path.absolute()))
    return _tables(datasets.load_dataset("arrow", data_files=files, split="train", streaming=True))


def _tables(rows: datasets.IterableDataset) -> Iterator[pa.Table]:
    # As Arrow, so that `datasets` decodes no images or sound.
    return rows.with_format("arrow").iter(_ROWS)


@contextmanager
def _plain_copy(path: Path) -> Iterator[Path]:
    """The file itself, unless it is compressed as a whole: these formats are not read from front to back."""
    if not compression_of(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        with open_bytes(path) as packed, (Path(folder) / "table").open("wb") as plain:
            shutil.copyfileobj(packed, plain)
        yield Path(folder) / "table"


def _mixed(rows: datasets.IterableDataset, wanted: Sequence[str], seed: int) -> Iterator[Any]:
    """A row from each of several shards in turn. `shuffle` would cut their tables into single rows, which is slow."""
    order = random.Random(seed).sample(range(rows.num_shards), rows.num_shards)
    for start in range(0, len(order), _SHARDS_AT_ONCE):
        shards = [rows.shard(len(order), index) for index in order[start : start + _SHARDS_AT_ONCE]]
        turns = zip_longest(*(_records(_tables(shard), wanted) for shard in shards))
        yield from (row for _, row in filter(None, chain.from_iterable(turns)))


def _needed(names: list[str], wanted: Sequence[str]) -> list[str]:
    """The columns that settle it by their names, or else all."""
    if not wanted:
        has_text = "text" in map(folded, names)
        return [name for name in names if not has_text or folded(name) in (*CERTAIN_NAMES, *ROLES)]
    asked = set(map(folded, wanted))
    return [name for name in names if folded(name) in asked] if asked <= set(map(folded, names)) else names


def _records(tables: Iterator[pa.Table], wanted: Sequence[str]) -> Iterator[Record]:
    number = 1
    for table in tables:
        yield from enumerate(table.select(_needed(table.column_names, wanted)).to_pylist(), number)
        number += len(table)
