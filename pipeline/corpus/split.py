"""Seeded splits by document, with no document in two of them."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tokengraft.pipeline.errors import InputError
from tokengraft.pipeline.json_files import Json

SPLITS = ("train", "validation", "test")
_SCHEMA = pa.schema([("text", pa.large_string())])
_BATCH = 1024


def held_out_count(documents: int) -> int:
    """For each held-out split: 2%, but at least 24 if a tenth allows it, and at most 1,000."""
    return min(1000, max(1, documents // 50, min(24, documents // 10)))


def hold_out(documents: Sequence[str], seed: int) -> tuple[list[str], list[str]]:
    """Train and validation documents, in memory. A single document has to serve as both."""
    distinct = list(dict.fromkeys(documents))
    held = sorted(distinct, key=lambda text: _rank(text, seed))[: held_out_count(len(distinct))]
    apart = set(held)
    return [text for text in distinct if text not in apart] or held, held


def write_splits(
    documents: Iterable[str | None],
    test: Iterable[str | None] | None,
    folder: Path,
    seed: int,
    max_bytes: float | None = None,
    key: str = "corpus.train",
) -> Json:
    """Write SPLIT.parquet for each split, and count what went in and what was dropped.

    A given test set is kept whole and in order, and its documents are dropped from the other splits.
    """
    dropped = Counter({"empty": 0, "duplicate": 0, "also_in_test": 0})
    in_test: set[int] = set()
    if test is not None:
        _write(folder / "test.parquet", _clean(test, dropped))
        in_test = {_rank(text, seed) for text in _read(folder / "test.parquet")}
        if not in_test:
            raise InputError("corpus.test holds no text; give it documents, or leave it out to split some off.")

    ranks: dict[int, None] = {}  # an ordered set
    size = 0

    def distinct() -> Iterator[str]:
        nonlocal size
        for text in _clean(documents, dropped):
            rank = _rank(text, seed)
            if rank in in_test or rank in ranks:
                dropped["also_in_test" if rank in in_test else "duplicate"] += 1
                continue
            ranks[rank] = None
            yield text
            size += len(text.encode())
            if max_bytes and size >= max_bytes:
                return

    unsplit = folder / "unsplit.parquet"
    _write(unsplit, distinct())
    splits = SPLITS if test is None else SPLITS[:2]
    if len(ranks) < len(splits):
        raise InputError(
            f"{key} holds {len(ranks) or 'no'} distinct document{'' if len(ranks) == 1 else 's'}"
            f"{' outside corpus.test' if dropped['also_in_test'] else ''}, and splitting takes {len(splits)}; "
            "give more text, or set corpus.documents to line."
        )
    _deal(unsplit, np.fromiter(ranks, np.uint64, len(ranks)), folder, splits)
    unsplit.unlink()
    report = {split: _measure(folder / f"{split}.parquet") for split in SPLITS}
    return report | {"dropped": dict(dropped), "stopped_at_max_mb": bool(max_bytes and size >= max_bytes)}


def _deal(unsplit: Path, ranks: np.ndarray, folder: Path, splits: Sequence[str]) -> None:
    """Validation takes the lowest ranks and test the highest, so adding text moves few documents."""
    order, held = np.argsort(ranks), held_out_count(len(ranks))
    place = np.zeros(len(ranks), np.int8)
    place[order[:held]] = 1
    if "test" in splits:
        place[order[-held:]] = 2
    with ExitStack() as files:
        writers = [files.enter_context(pq.ParquetWriter(folder / f"{split}.parquet", _SCHEMA)) for split in splits]
        start = 0
        for batch in pq.ParquetFile(unsplit).iter_batches(_BATCH):
            for i, writer in enumerate(writers):
                if (chosen := place[start : start + len(batch)] == i).any():
                    writer.write_batch(batch.filter(chosen))
            start += len(batch)


def _clean(documents: Iterable[str | None], dropped: Counter[str]) -> Iterator[str]:
    for given in documents:
        text = (given or "").lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        if text.strip():
            yield text
        else:
            dropped["empty"] += 1


def _rank(text: str, seed: int) -> int:
    # Outer whitespace does not make another document: scoring strips it.
    return int.from_bytes(hashlib.blake2b(text.strip().encode(), digest_size=8, key=seed.to_bytes(4)).digest())


def _write(path: Path, texts: Iterable[str]) -> None:
    remaining = iter(texts)
    with pq.ParquetWriter(path, _SCHEMA) as writer:
        while batch := [text for _, text in zip(range(_BATCH), remaining, strict=False)]:
            writer.write_table(pa.table({"text": batch}, _SCHEMA))


def _read(path: Path) -> Iterator[str]:
    for batch in pq.ParquetFile(path).iter_batches(_BATCH):
        yield from batch["text"].to_pylist()


def _sizes(path: Path) -> np.ndarray:
    batches = pq.ParquetFile(path).iter_batches(_BATCH)
    return np.concatenate([pc.binary_length(batch["text"]).to_numpy() for batch in batches])


def _measure(path: Path) -> Json:
    sizes = _sizes(path)
    return {"documents": len(sizes), "bytes": int(sizes.sum())}


def read_split(path: Path, max_mb: float | None = None) -> list[str]:
    """A split's documents in order; over the budget, an evenly spread sample of them."""
    if max_mb is None:
        return list(_read(path))
    sizes = _sizes(path)
    count = int(np.clip(len(sizes) * max_mb * 1e6 / sizes.sum(), 1, len(sizes)))
    chosen = np.zeros(len(sizes), bool)
    chosen[np.arange(count) * len(sizes) // count] = True
    batches = enumerate(pq.ParquetFile(path).iter_batches(_BATCH))
    return [
        text for i, batch in batches for text in batch["text"].filter(chosen[i * _BATCH :][: len(batch)]).to_pylist()
    ]
