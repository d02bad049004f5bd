"""The corpus stage: from a workflow's sources to a folder of splits, with counts of all that was dropped."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokengraft.pipeline.config.stages import CorpusSettings
from tokengraft.pipeline.corpus.folder import PAIRS_FILE, read_groups, read_test
from tokengraft.pipeline.corpus.overlap import find_copies, without
from tokengraft.pipeline.corpus.paths import expand, sources_of
from tokengraft.pipeline.corpus.read import cleaned, read_columns, read_documents, read_sources
from tokengraft.pipeline.corpus.readers.records import Tally
from tokengraft.pipeline.corpus.split import Elsewhere, Part, write_splits
from tokengraft.pipeline.hub.repository import Pin
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.vocab.chat import Conversation

log = logging.getLogger(__name__)

_PAIR = pa.schema([("source", pa.string()), ("target", pa.string())])
_PAIRS_PER_GROUP = 4096


def build_corpus(
    settings: CorpusSettings,
    pins: Mapping[str, Pin],
    seed: int,
    out: Path,
    key: str = "corpus.train",
    beside: Path | None = None,
    labelled: Sequence[Path] = (),
) -> Json:
    """Split the text at `key`, which may also be corpus.retain. `pins` is by dataset name.

    `beside` holds the splits of other text for the same model. Neither's training gets the other's test text.
    Nor does it get that of the `labelled` files, which are among the sources.
    """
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
    quiet = Tally(skip_broken=True, warned=tally.warned)
    given = read_sources("corpus.test", settings, pins, quiet) if key == "corpus.retain" else ()
    tested = chain(read_test(beside) if beside else given, read_documents(labelled, settings, quiet))
    elsewhere = Elsewhere(tested, lambda: read_groups(beside / "train.parquet") if beside else ())
    report = write_splits(parts or {None: part(key)}, out, tally, elsewhere, settings.max_mb)
    tally.warn_of_broken()
    if (copies := tally.dropped["also_in_test"]) and any(name.endswith(".test") for name in sources_of(settings)):
        log.warning("The test text overlaps %s: %d documents were left out of training.", key, copies)
    return report | {"read_as": dict(tally.read_as)}


def build_parallel(settings: CorpusSettings, language: str | None, out: Path, beside: Sequence[Path] = ()) -> Json:
    """Sentence pairs, for methods that learn from translations, without the test text of the splits `beside`."""
    if settings.parallel is None:
        raise InputError("There is no parallel text; set corpus.parallel to a file of sentence pairs.")
    target = settings.parallel.target_column(language)
    tally, key = Tally(settings.skip_broken), "corpus.parallel.source and corpus.parallel.target"
    records = (
        record
        for path in expand(settings.parallel.path, "corpus.parallel")
        for record in read_columns(path, [settings.parallel.source, target], settings.encoding, key, tally)
    )

    def tables() -> Iterator[pa.Table]:
        while batch := list(islice(records, _PAIRS_PER_GROUP)):
            whole = pa.table(list(zip(*batch, strict=True)), schema=_PAIR).drop_null()
            tally.dropped["empty"] += len(batch) - len(whole)
            yield whole

    def copies_in(side: str) -> np.ndarray:
        test = chain.from_iterable(read_groups(folder / "test.parquet") for folder in beside)
        return find_copies(test, lambda: (pa.table({"text": table[side]}) for table in read_groups(unfiltered)))[1]

    out.mkdir(parents=True, exist_ok=True)
    unfiltered = out / "unfiltered.parquet"
    if not write_pairs(tables(), unfiltered):
        raise InputError(f"{settings.parallel.path} holds no pair with text on both sides; check {key}.")
    copies = np.union1d(*map(copies_in, _PAIR.names))
    if not (pairs := write_pairs(without(read_groups(unfiltered), copies), out / PAIRS_FILE)):
        raise InputError(f"Every pair in {settings.parallel.path} is test text; give corpus.parallel other pairs.")
    unfiltered.unlink()
    tally.warn_of_broken()
    dropped = {reason: tally.dropped[reason] for reason in ("empty", "broken")}
    return {"pairs": pairs, "dropped": dropped | {"also_in_test": len(copies)}}


def write_pairs(tables: Iterator[pa.Table], path: Path) -> int:
    with pq.ParquetWriter(path, _PAIR) as writer:
        for table in tables:
            writer.write_table(table)
    return pq.read_metadata(path).num_rows


def write_generated(documents: Sequence[str | Conversation], out: Path) -> Json:
    """Splits like those of corpus.retain, from text that the source model generated."""
    key = "The text that the model generated (corpus.generated_tokens)"
    return write_splits({None: Part(key, map(cleaned, documents), is_generated=True)}, out, Tally(), Elsewhere())
