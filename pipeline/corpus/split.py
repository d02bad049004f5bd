"""Seeded splits by document, with no document in two of them.

A document's rank is a seeded hash of its text. The splits follow the order of ranks, so they do not depend on
files or on their order, and the start of a split is a fair sample of it.
"""

import hashlib
import math
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from tokengraft.pipeline.corpus.readers.conversations import text_of
from tokengraft.pipeline.corpus.readers.records import Tally
from tokengraft.pipeline.corpus.shuffle import by_rank, drain
from tokengraft.pipeline.corpus.split_files import COLUMNS, GROUP_BYTES, SplitWriter, rows_by_language, sizes_of
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.vocab.chat import Conversation

SPLITS = ("train", "validation", "test")
_RANKED = COLUMNS.append(pa.field("rank", pa.uint64()))
_ROW_OVERHEAD = 100
_REASONS_TO_DROP = ("empty", "broken", "duplicate", "also_in_test", "over_max_mb")

Documents = Iterable[str | Conversation | None]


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
    parts: Mapping[str | None, Part], folder: Path, seed: int, tally: Tally, max_mb: float | None = None
) -> Json:
    """Write SPLIT.parquet for each split, and count what went in or was dropped. `parts` is by language, or None."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch, ExitStack() as files:
        splitter = _Splitter(parts, Path(scratch), seed, tally)
        splitter.set_test_aside()
        splitter.rank_the_rest(max_mb * 1e6 if max_mb else math.inf)
        columns = ["text"] + ["language"] * (None not in parts) + ["messages"] * splitter.has_conversations
        writers = [files.enter_context(SplitWriter(folder / f"{split}.parquet", columns)) for split in SPLITS]
        splitter.assign(writers)

    def counts(languages: Iterable[str | None]) -> Json:
        return {
            split: {"documents": sum(w.documents[x] for x in languages), "bytes": sum(w.bytes[x] for x in languages)}
            for split, w in zip(SPLITS, writers, strict=True)
        }

    report = counts(parts) | ({} if None in parts else {"languages": {name: counts([name]) for name in parts}})
    report["dropped"] = {reason: tally.dropped[reason] for reason in _REASONS_TO_DROP}
    return report | {"stopped_at_max_mb": tally.cut_short or bool(tally.dropped["over_max_mb"])}


class _Splitter:
    """Three passes over the text, each of which leaves its result in a scratch file for the next."""

    def __init__(self, parts: Mapping[str | None, Part], scratch: Path, seed: int, tally: Tally) -> None:
        self.parts, self.scratch, self.seed, self.tally = parts, scratch, seed, tally
        self.in_test = np.zeros(0, np.uint64)
        self.kept: Counter[str | None] = Counter()
        self.has_conversations = False

    def set_test_aside(self) -> None:
        ranks = [self.in_test]
        with pa.ipc.new_stream(str(self.scratch / "test"), _RANKED) as writer:
            for language, part in self.parts.items():
                before = len(ranks)
                for table in self._tables(part.test or (), language):
                    writer.write_table(table)
                    ranks.append(table["rank"].to_numpy())
                if part.test is not None and len(ranks) == before:
                    key = part.key.removesuffix("train") + "test"
                    raise InputError(f"{key} holds no text; give it documents, or leave it out to split some off.")
        self.in_test = np.unique(np.concatenate(ranks))

    def rank_the_rest(self, max_bytes: float) -> None:
        """Each language keeps its lowest ranks, up to the budget."""
        sizes: Counter[str | None] = Counter()
        with pa.ipc.new_stream(str(self.scratch / "ranked"), _RANKED) as writer:
            for table in by_rank(self._outside_test(), self.scratch):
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

    def assign(self, writers: Sequence[SplitWriter]) -> None:
        """Of each language, validation takes the first documents, and test the next unless it was given."""
        for table in drain(self.scratch / "test"):
            writers[2].write(table)
        dealt: Counter[str | None] = Counter()
        for table in drain(self.scratch / "ranked"):
            split = np.zeros(len(table), np.int8)
            for language, rows in rows_by_language(table):
                turn = (dealt[language] + np.arange(len(rows))) // held_out_count(self.kept[language])
                split[rows] = np.where(turn < (2 if self.parts[language].test is None else 1), turn + 1, 0)
                dealt[language] += len(rows)
            for i, writer in enumerate(writers):
                writer.write(table.filter(split == i))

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
            ranks = [_rank(text, self.seed) for text in texts]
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


def _has_distinct(documents: Documents, count: int) -> bool:
    seen = set()
    for document in filter(None, documents):
        seen.add(text_of(document).strip())
        if len(seen) >= count:
            return True
    return False


def _rank(text: str, seed: int) -> int:
    # Outer whitespace does not make another document: scoring strips it.
    return int.from_bytes(hashlib.blake2b(text.strip().encode(), digest_size=8, key=seed.to_bytes(4)).digest())
