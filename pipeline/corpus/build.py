"""The corpus stage: from a workflow's sources to a folder of splits, with counts of all that was dropped."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tokengraft.pipeline.config.corpus import CorpusSettings
from tokengraft.pipeline.corpus.overlap import count_overlapping
from tokengraft.pipeline.corpus.paths import expand, sources_of
from tokengraft.pipeline.corpus.read import cleaned, read_columns, read_sources
from tokengraft.pipeline.corpus.readers.records import Tally
from tokengraft.pipeline.corpus.split import Part, write_splits
from tokengraft.pipeline.corpus.split_files import PAIRS_FILE, read_groups
from tokengraft.pipeline.hub.repository import Pin
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.vocab.chat import Conversation

log = logging.getLogger(__name__)

_OVERLAP_WORTH_A_WARNING = 0.01
_PAIR = pa.schema([("source", pa.string()), ("target", pa.string())])
_PAIRS_PER_GROUP = 4096


def build_corpus(
    settings: CorpusSettings, pins: Mapping[str, Pin], seed: int, out: Path, key: str = "corpus.train"
) -> Json:
    """Split the text at `key`, which may also be corpus.retain. `pins` is by dataset name."""
    tally = Tally(settings.skip_broken)
    by_line = settings.model_copy(update={"documents": "line"})

    def part(train: str) -> Part:
        test = train.removesuffix("train") + "test"
        return Part(
            train,
            read_sources(train, settings, pins, tally, seed),
            read_sources(test, settings, pins, tally) if test in sources_of(settings) else None,
            partial(read_sources, train, by_line, pins, Tally(skip_broken=True, warned=tally.warned)),
        )

    languages = sorted(settings.languages) if key == "corpus.train" else []
    parts: dict[str | None, Part] = {name: part(f"corpus.languages.{name}.train") for name in languages}
    report = write_splits(parts or {None: part(key)}, out, seed, tally, settings.max_mb)
    tally.warn_of_broken()
    if copies := tally.dropped["also_in_test"]:
        log.warning("The test text overlaps the training text: %d documents in both were left out of training.", copies)
    overlapping, checked = count_overlapping(read_groups(out / "test.parquet"), read_groups(out / "train.parquet"))
    if overlapping >= _OVERLAP_WORTH_A_WARNING * checked:
        log.warning(
            "The test text overlaps the training text: %d of %d test documents are mostly found in it, so scores "
            "will look better than they are; remove near-duplicates, or test on text from elsewhere.",
            overlapping,
            checked,
        )
    return report | {"test_overlap": {"documents": overlapping, "checked": checked}, "read_as": dict(tally.read_as)}


def build_parallel(settings: CorpusSettings, language: str | None, out: Path) -> Json:
    """Sentence pairs, for methods that learn from translations."""
    if settings.parallel is None:
        raise InputError("There is no parallel text; set corpus.parallel to a file of sentence pairs.")
    target = settings.parallel.target_column(language)
    tally, key = Tally(settings.skip_broken), "corpus.parallel.source and corpus.parallel.target"
    records = (
        record
        for path in expand(settings.parallel.path, "corpus.parallel")
        for record in read_columns(path, [settings.parallel.source, target], settings.encoding, key, tally)
    )
    out.mkdir(parents=True, exist_ok=True)
    pairs = 0
    with pq.ParquetWriter(out / PAIRS_FILE, _PAIR) as writer:
        while batch := list(islice(records, _PAIRS_PER_GROUP)):
            whole = pa.table(list(zip(*batch, strict=True)), schema=_PAIR).drop_null()
            writer.write_table(whole)
            tally.dropped["empty"] += len(batch) - len(whole)
            pairs += len(whole)
    if not pairs:
        raise InputError(f"{settings.parallel.path} holds no pair with text on both sides; check {key}.")
    tally.warn_of_broken()
    return {"pairs": pairs, "dropped": {reason: tally.dropped[reason] for reason in ("empty", "broken")}}


def write_generated(documents: Sequence[str | Conversation], seed: int, out: Path) -> Json:
    """Splits like those of corpus.retain, from text that the source model wrote."""
    part = Part("The text that the model generated (corpus.generated_tokens)", map(cleaned, documents))
    return write_splits({None: part}, out, seed, Tally())
