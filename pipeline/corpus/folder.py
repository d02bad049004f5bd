"""The corpus stage's Parquet files, and the samples that later stages read from them."""

import logging
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tokengraft.pipeline.config.stages import CorpusSettings
from tokengraft.pipeline.vocab.chat import Conversation

log = logging.getLogger(__name__)

COLUMNS = pa.schema(
    [
        ("text", pa.string()),
        ("language", pa.string()),
        ("messages", pa.list_(pa.struct([("role", pa.string()), ("content", pa.string())]))),
    ]
)
GROUP_BYTES = 4 << 20
PAIRS_FILE = "parallel.parquet"
FEWEST_HOLDERS = 3
"""What fewer documents hold may be private, such as a key or an address, and is never published."""
SENTENCE_END = re.compile(r"[.!?।]\s+|[。！？\n]\s*")
_FEWEST_SAMPLED = 32
_NEVER_CUT_BYTES = 1 << 15
_REPEATS_WORTH_A_WARNING = 10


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


def longest_document(budget: float, documents: int) -> int:
    """The bytes that one of so many may take of a sample. A few long ones would fill it, and have little in common."""
    return max(_NEVER_CUT_BYTES, int(budget / min(documents, _FEWEST_SAMPLED)))


def opening(text: str, size: int) -> str:
    return text if 4 * len(text) <= size else text[:size].encode()[:size].decode(errors="ignore")


@dataclass(frozen=True)
class Language:
    train: Sequence[str]
    validation: Sequence[str]
    weight: float = 1.0


@dataclass(frozen=True)
class CorpusSample:
    """The text that signals, initializers and training may learn from. It never holds the test split."""

    train: Sequence[str] = ()
    """Of several languages: their documents mixed, with bytes in proportion to their weights."""
    validation: Sequence[str] = ()
    retain: Sequence[str] = ()
    """Replay text: what the model must not forget."""
    retain_validation: Sequence[str] = ()
    parallel: Sequence[tuple[str, str]] = ()
    """Sentences in the language that the model knows, each with its translation."""
    languages: Mapping[str, Language] = field(default_factory=dict)
    """Empty unless the corpus names several."""
    conversations: Mapping[str, Conversation] = field(default_factory=dict)
    """The messages of each document, in any of the above, that is a conversation; by the document's text."""
    is_sampled: bool = False
    """Whether the corpus has more training text than this."""


def read_texts(
    corpus: Path | None, retain: Path | None, parallel: Path | None, settings: CorpusSettings, max_mb: float | None
) -> CorpusSample:
    """Each split is sampled to the budget, which several languages share by weight."""
    budget = max_mb * 1e6 if max_mb else math.inf
    weights = {name: language.weight for name, language in sorted(settings.languages.items())}
    shares: dict[str | None, float] = {name: weight / sum(weights.values()) for name, weight in weights.items()}
    conversations: dict[str, Conversation] = {}
    sampled: set[Path] = set()

    def sample(folder: Path | None, split: str, among: Mapping[str | None, float]) -> dict[str | None, list[str]]:
        if not folder:
            return {name: [] for name in among}
        path = folder / f"{split}.parquet"
        texts, is_whole = _sample(path, {name: budget * share for name, share in among.items()}, conversations)
        sampled.update([] if is_whole else [path])
        return texts

    whole: dict[str | None, float] = {None: 1.0}
    train, validation = (sample(corpus, split, shares or whole) for split in ("train", "validation"))
    return CorpusSample(
        train=_mixed(train, shares, budget) if shares and corpus else train.get(None, []),
        validation=_interleaved(list(validation.values())),
        retain=sample(retain, "train", whole)[None],
        retain_validation=sample(retain, "validation", whole)[None],
        parallel=read_pairs(parallel, budget) if parallel else (),
        languages={name: Language(train[name], validation[name], weights[name]) for name in weights if corpus},
        conversations=conversations,
        is_sampled=bool(corpus and corpus / "train.parquet" in sampled),
    )


def read_test(folder: Path, split: str = "test") -> list[str]:
    return [text for table in read_groups(folder / f"{split}.parquet") for text in table["text"].to_pylist()]


def read_test_by_language(folder: Path, split: str = "test") -> dict[str, list[str]]:
    """Empty unless the corpus names its languages."""
    texts: dict[str, list[str]] = {}
    for table in read_groups(folder / f"{split}.parquet"):
        for language, rows in rows_by_language(table):
            if language is not None:
                texts.setdefault(language, []).extend(table["text"].take(rows).to_pylist())
    return dict(sorted(texts.items()))


def stream_training(folder: Path, settings: CorpusSettings) -> Iterator[tuple[str | None, list[str | Conversation]]]:
    """The whole train split once, already shuffled, a few megabytes at a time. Weights are the caller's to apply."""
    for table in read_groups(folder / "train.parquet"):
        for language, rows in rows_by_language(table):
            documents = [messages or text for text, messages in _with_messages(table.take(rows))]
            yield language if language in settings.languages else None, documents


def read_pairs(folder: Path, budget: float) -> list[tuple[str, str]]:
    """In order. If they are over the budget, an evenly spaced sample. A translation run may have none."""
    if not (path := folder / PAIRS_FILE).exists():
        return []
    size = sum(pc.sum(pc.binary_length(column)).as_py() or 0 for table in read_groups(path) for column in table.columns)
    pairs = ((row["source"], row["target"]) for table in read_groups(path) for row in table.to_pylist())
    return list(islice(pairs, 0, None, max(1, math.ceil(size / budget))))


def _with_messages(table: pa.Table) -> Iterator[tuple[str, Conversation | None]]:
    messages = table["messages"].to_pylist() if "messages" in table.column_names else [None] * len(table)
    return zip(table["text"].to_pylist(), messages, strict=True)


def _sample(
    path: Path, budgets: Mapping[str | None, float], conversations: dict[str, Conversation]
) -> tuple[dict[str | None, list[str]], bool]:
    """The first documents of each language, at least one, and whether they are all that there is.

    The split is shuffled, so they come from all over. Of a split that does not fit, the longest are cut short.
    """
    texts: dict[str | None, list[str]] = {name: [] for name in budgets}
    room, file, is_cut = dict(budgets), pq.read_metadata(path), False
    stored = sum(file.row_group(group).column(0).total_uncompressed_size for group in range(file.num_row_groups))
    for table in read_groups(path):
        sizes = sizes_of(table)
        for language, rows in [(None, np.arange(len(table)))] if None in budgets else rows_by_language(table):
            longest = longest_document(budgets[language], file.num_rows) if stored > sum(budgets.values()) else stored
            ends = sizes[rows].clip(max=longest).cumsum()
            count = max(int((ends <= room[language]).sum()), 0 if texts[language] else 1)
            room[language] -= int(ends[-1])
            is_cut |= bool((sizes[rows[:count]] > longest).any())
            for text, messages in _with_messages(table.take(rows[:count])):
                texts[language].append(opening(text, longest))
                if messages:
                    conversations[text] = messages
        if max(room.values()) <= 0:
            break
    return texts, not is_cut and sum(map(len, texts.values())) == file.num_rows


def _mixed(texts: Mapping[str | None, list[str]], shares: Mapping[str | None, float], budget: float) -> list[str]:
    """As many bytes as there are, in the given shares: a language with too few is repeated, and the others cut."""
    ends = {name: np.cumsum([len(text.encode()) for text in documents]) for name, documents in texts.items()}
    total = min(budget, sum(int(sizes[-1]) for sizes in ends.values()))
    chosen = []
    for name, documents in texts.items():
        repeats, rest = divmod(total * shares[name], int(ends[name][-1]))
        if repeats >= _REPEATS_WORTH_A_WARNING:
            log.warning(
                "The text in %s is repeated %d times to reach its share; add text or lower corpus.languages.%s.weight.",
                *(name, repeats, name),
            )
        chosen.append(documents * int(repeats) + documents[: int((ends[name] <= rest).sum())] or documents[:1])
    return _interleaved(chosen)


def _interleaved(lists: Sequence[list[str]]) -> list[str]:
    """Any stretch of the result holds the lists in the same proportions as the whole."""
    texts = [text for documents in lists for text in documents]
    places = np.concatenate([(np.arange(len(documents)) + 0.5) / max(1, len(documents)) for documents in lists])
    return [texts[i] for i in np.argsort(places, kind="stable")]
