"""Splits by document, shuffled in flat memory, with no test text in the other two.

A document's rank is a hash of its text. One rank in twenty is reserved: tests come from those and training never
does, so no other corpus, size or seed trains on what this one tests. Each split is in the order of ranks, so it does
not depend on files or on their order, and its start is a fair sample of it.
"""

import hashlib
import math
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokengraft.pipeline.corpus.folder import COLUMNS, GROUP_BYTES, SplitWriter, rows_by_language, sizes_of
from tokengraft.pipeline.corpus.overlap import find_copies, without
from tokengraft.pipeline.corpus.readers.records import Tally, text_of
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.vocab.chat import Conversation

SPLITS = ("train", "validation", "test")
_RANKED = COLUMNS.append(pa.field("rank", pa.uint64()))
_ROW_OVERHEAD = 100
_REASONS_TO_DROP = ("empty", "broken", "duplicate", "also_in_test", "trained_on", "reserved", "over_max_mb")
_RESERVED_ONE_IN = 20
_MOST_HELD_OUT = 1000
_IN_MEMORY_BYTES = 32 << 20
_BITS_A_PASS = 6

Documents = Iterable[str | Conversation | None]
_Counts = Counter[tuple[str | None, bool]]
"""Of documents, by their language and whether they are reserved."""


@dataclass(frozen=True)
class Part:
    """The text of one language, or all of it."""

    key: str
    """The workflow key that errors name."""
    train: Documents
    test: Documents | None = None
    """Kept whole and in order, and its documents are dropped from the other splits."""
    by_line: Callable[[], Documents] = tuple
    """Reads `train` again with `corpus.documents: line`, to learn whether that is worth advising."""
    is_generated: bool = False
    """No other corpus holds such text, so any of it may fill up the test."""


@dataclass(frozen=True)
class Elsewhere:
    """Text outside the splits that the same model meets."""

    tested: Documents = ()
    """Is kept out of training and validation."""
    trained: Callable[[], Iterable[pa.Table]] = tuple
    """Is kept out of the test."""


def hold_out(documents: Sequence[str]) -> tuple[list[str], list[str]]:
    """Train and validation documents, in memory. A single document has to serve as both."""
    distinct = list(dict.fromkeys(documents))
    held = sorted(distinct, key=_rank)[: _held_out_count(len(distinct))]
    apart = set(held)
    return [text for text in distinct if text not in apart] or held, held


def write_splits(
    parts: Mapping[str | None, Part], folder: Path, tally: Tally, elsewhere: Elsewhere, max_mb: float | None = None
) -> Json:
    """Write SPLIT.parquet for each split, and count what went in or was dropped. `parts` is by language, or None."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch, ExitStack() as files:
        splitter = _Splitter(parts, Path(scratch), tally)
        splitter.set_aside_given(elsewhere.tested)
        splitter.rank_the_rest(max_mb * 1e6 if max_mb else math.inf)
        splitter.set_aside_reserved()
        columns = ["text"] + ["language"] * (None not in parts) + ["messages"] * splitter.has_conversations
        writers = [files.enter_context(SplitWriter(folder / f"{split}.parquet", columns)) for split in SPLITS]
        splitter.write_test(writers[2], elsewhere.trained)
        splitter.write_the_rest(writers[0], writers[1])

    def counts(languages: Iterable[str | None]) -> Json:
        return {
            split: {"documents": sum(w.documents[x] for x in languages), "bytes": sum(w.bytes[x] for x in languages)}
            for split, w in zip(SPLITS, writers, strict=True)
        }

    report = counts(parts) | ({} if None in parts else {"languages": {name: counts([name]) for name in parts}})
    report["dropped"] = {reason: tally.dropped[reason] for reason in _REASONS_TO_DROP}
    return report | {"stopped_at_max_mb": tally.cut_short or bool(tally.dropped["over_max_mb"])}


class _Splitter:
    """Passes over the text, each of which leaves its result in a scratch file for the next."""

    def __init__(self, parts: Mapping[str | None, Part], scratch: Path, tally: Tally) -> None:
        self.parts, self.scratch, self.tally = parts, scratch, tally
        self.in_test = np.zeros(0, np.uint64)
        self.kept: Counter[str | None] = Counter()
        self.has_conversations = False

    def set_aside_given(self, tested: Documents) -> None:
        ranks = [self.in_test]
        with self._writer("given") as writer:
            for language, part in self.parts.items():
                before = len(ranks)
                for table in self._tables(part.test or (), language):
                    writer.write_table(table)
                    ranks.append(table["rank"].to_numpy())
                if part.test is not None and len(ranks) == before:
                    key = part.key.removesuffix("train") + "test"
                    raise InputError(f"{key} holds no text; give it documents, or leave it out to split some off.")
        with self._writer("elsewhere") as writer:
            for table in self._tables(map(text_of, filter(None, tested)), None):
                writer.write_table(table)
        self.in_test = np.unique(np.concatenate(ranks))

    def rank_the_rest(self, max_bytes: float) -> None:
        """Each language keeps its lowest ranks, up to the budget."""
        sizes: Counter[str | None] = Counter()
        with self._writer("ranked") as writer:
            for table in _by_rank(self._outside_test(), self.scratch):
                self.tally.dropped["duplicate"] -= len(table)
                keep, lengths = np.zeros(len(table), bool), sizes_of(table)
                for language, rows in rows_by_language(table):
                    keep[rows] = sizes[language] + lengths[rows].cumsum() - lengths[rows] < max_bytes
                    sizes[language] += int(lengths[rows].sum())
                    self.kept[language] += int(keep[rows].sum())
                self.tally.dropped["over_max_mb"] += int((~keep).sum())
                writer.write_table(table.filter(keep))
        for language, part in self.parts.items():
            if self.kept[language] < (needed := 3 if part.test is None else 2):
                raise self._too_few(part, self.kept[language], needed, sizes[language] >= max_bytes)

    def set_aside_reserved(self) -> None:
        """The test of each language that was given none."""
        counts, quotas = _counted(self._read("ranked")), _Counts()
        for language, part in self.parts.items():
            if part.test is None:
                total = self.kept[language]
                quotas += _quotas(counts, language, _held_out_count(total) if part.is_generated else 1, total - 2)
        elsewhere = np.concatenate([self.in_test[:0], *(table["rank"].to_numpy() for table in self._read("elsewhere"))])
        with self._writer("test") as test, self._writer("rest") as rest:
            for table, taken in _dealt(_drain(self.scratch / "ranked"), quotas):
                test.write_table(table.filter(taken))
                is_tested = ~taken & np.isin(table["rank"].to_numpy(), elsewhere)
                self.tally.dropped["also_in_test"] += int(is_tested.sum())
                rest.write_table(table.filter(~taken & ~is_tested))

    def write_test(self, test: SplitWriter, trained: Callable[[], Iterable[pa.Table]]) -> None:
        seen = find_copies(self._read("given", "test"), trained)[0]
        self.tally.dropped["trained_on"] = len(seen)
        for table in without(self._read("given", "test"), seen):
            test.write(table)

    def write_the_rest(self, train: SplitWriter, validation: SplitWriter) -> None:
        copies = find_copies(self._read("given", "test", "elsewhere"), lambda: self._read("rest"))[1]
        self.tally.dropped["also_in_test"] += len(copies)
        counts, quotas = _counted(without(self._read("rest"), copies)), _Counts()
        for language, part in self.parts.items():
            if (total := counts[language, True] + counts[language, False]) < 2:
                raise self._too_few(part, total, 2, False)
            quotas += _quotas(counts, language, _held_out_count(self.kept[language]), total - 1)
        for table, taken in _dealt(without(self._read("rest"), copies), quotas):
            validation.write(table.filter(taken))
            spare = np.zeros(len(table), bool)
            for (language, is_reserved), rows in _rows_by_kind(table):
                spare[rows] = is_reserved and counts[language, False] > 0
            self.tally.dropped["reserved"] += int((spare & ~taken).sum())
            train.write(table.filter(~spare & ~taken))

    def _writer(self, name: str) -> pa.RecordBatchStreamWriter:
        return pa.ipc.new_stream(str(self.scratch / name), _RANKED)

    def _read(self, *names: str) -> Iterator[pa.Table]:
        return chain.from_iterable(_read_scratch(self.scratch / name) for name in names)

    def _outside_test(self) -> Iterator[pa.Table]:
        for language, part in self.parts.items():
            for table in self._tables(part.train, language):
                if len(self.in_test):
                    ranks = table["rank"].to_numpy()
                    shared = self.in_test.take(np.searchsorted(self.in_test, ranks), mode="clip") == ranks
                    self.tally.dropped["also_in_test"] += int(shared.sum())
                    table = table.filter(~shared)
                self.tally.dropped["duplicate"] += len(table)  # until it comes out of the sort
                if len(table):
                    yield table

    def _tables(self, documents: Documents, language: str | None) -> Iterator[pa.Table]:
        texts: list[str] = []
        messages: list[Conversation | None] = []
        size = 0

        def table() -> pa.Table:
            self.has_conversations |= any(messages)
            ranks = [_rank(text) for text in texts]
            return pa.table([texts, [language] * len(texts), messages, ranks], schema=_RANKED)

        for document in documents:
            if document is None:
                self.tally.dropped["empty"] += 1
                continue
            texts.append(text_of(document))
            messages.append(None if isinstance(document, str) else document)
            if (size := size + len(texts[-1]) + _ROW_OVERHEAD) >= GROUP_BYTES:
                yield table()
                texts, messages, size = [], [], 0
        if texts:
            yield table()

    def _too_few(self, part: Part, count: int, needed: int, is_over_budget: bool) -> InputError:
        tally, where = self.tally, ""
        if is_over_budget and (tally.dropped["over_max_mb"] or tally.cut_short):
            where, fix = " within corpus.max_mb", "raise that"
        elif tally.dropped["also_in_test"]:
            where, fix = " outside the test text", "add documents that are not in it"
        elif tally.first_broken:
            where, fix = " that could be read", f"the first broken record, {tally.first_broken}"
        elif _has_distinct(part.by_line(), needed):
            fix = "set corpus.documents to line, or give more text"
        else:
            fix = "give more text" + ", or cut it into several documents" * bool(count)
        return InputError(
            f"{part.key} holds {count or 'no'} distinct document{'' if count == 1 else 's'}{where}, "
            f"and splitting takes {needed}; {fix}."
        )


def _by_rank(tables: Iterable[pa.Table], scratch: Path, bits_used: int = 0) -> Iterator[pa.Table]:
    """A radix sort without duplicates: what does not fit in memory is spilled to files by digit, sorted in turn."""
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
        yield from _by_rank(_drain(bucket(digit)), scratch, bits_used + _BITS_A_PASS)


def _read_scratch(path: Path) -> Iterator[pa.Table]:
    with pa.OSFile(str(path)) as file:
        yield from (pa.Table.from_batches([batch]) for batch in pa.ipc.open_stream(file))


def _drain(path: Path) -> Iterator[pa.Table]:
    """The tables in a scratch file, which is then deleted."""
    yield from _read_scratch(path)
    path.unlink()


def _distinct(tables: list[pa.Table]) -> pa.Table:
    # Language and text break ties, so that which copy stays does not depend on which came first.
    table = pa.concat_tables(tables).combine_chunks()
    order = pc.sort_indices(table, [(name, "ascending") for name in ("rank", "language", "text")]).to_numpy()
    ranks = table["rank"].to_numpy()[order]
    return table.take(order[np.r_[True, ranks[1:] != ranks[:-1]]])


def _rows_by_kind(table: pa.Table) -> Iterator[tuple[tuple[str | None, bool], np.ndarray]]:
    is_reserved = table["rank"].to_numpy() % _RESERVED_ONE_IN == 0
    for language, rows in rows_by_language(table):
        yield (language, True), rows[is_reserved[rows]]
        yield (language, False), rows[~is_reserved[rows]]


def _counted(tables: Iterable[pa.Table]) -> _Counts:
    return sum((Counter({kind: len(rows) for kind, rows in _rows_by_kind(table)}) for table in tables), _Counts())


def _held_out_count(documents: int) -> int:
    """The fewest for validation: 2%, but at least 24 if a tenth allows it, and at most 1,000."""
    return min(_MOST_HELD_OUT, max(1, documents // 50, min(24, documents // 10)))


def _quotas(counts: _Counts, language: str | None, fewest: int, most: int) -> _Counts:
    """For a held-out split: the reserved documents, and others only where those are too few."""
    reserved = min(counts[language, True], _MOST_HELD_OUT, most)
    return Counter({(language, True): reserved, (language, False): max(0, min(fewest, most) - reserved)})


def _dealt(tables: Iterable[pa.Table], quotas: _Counts) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """Each table, with a mark on the first documents of each kind."""
    left = quotas.copy()
    for table in tables:
        taken = np.zeros(len(table), bool)
        for kind, rows in _rows_by_kind(table):
            taken[rows[: left[kind]]] = True
            left[kind] = max(0, left[kind] - len(rows))
        yield table, taken


def _has_distinct(documents: Documents, count: int) -> bool:
    seen = set()
    for document in filter(None, documents):
        seen.add(text_of(document).strip())
        if len(seen) >= count:
            return True
    return False


def _rank(text: str) -> int:
    # Outer whitespace does not make another document: scoring strips it.
    return int.from_bytes(hashlib.blake2b(text.strip().encode(), digest_size=8).digest())
