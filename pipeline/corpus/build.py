"""The corpus stage: from a workflow's sources to a folder of splits, with counts of all that was dropped."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from tokengraft.pipeline.config.corpus import CorpusSettings, HubDataset
from tokengraft.pipeline.corpus.overlap import count_overlapping
from tokengraft.pipeline.corpus.parallel import write_pairs
from tokengraft.pipeline.corpus.paths import expand
from tokengraft.pipeline.corpus.read import cleaned, read_columns, read_sources
from tokengraft.pipeline.corpus.readers.records import Tally
from tokengraft.pipeline.corpus.split import Part, write_splits
from tokengraft.pipeline.corpus.split_files import read_groups
from tokengraft.pipeline.hub.repository import Pin
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.vocab.chat import Conversation

log = logging.getLogger(__name__)

_REASONS = ("empty", "broken", "duplicate", "also_in_test", "over_max_mb")
_OVERLAP_WORTH_A_WARNING = 0.01

Sources = Sequence[str | HubDataset]


def build_corpus(settings: CorpusSettings, pins: Mapping[str, Pin], seed: int, out: Path) -> Json:
    """`pins` is by dataset name."""
    lists: dict[str | None, tuple[str, Sources, Sources]] = {
        name: (f"corpus.languages.{name}.train", language.train, language.test)
        for name, language in sorted(settings.languages.items())
    }
    return _build(lists or {None: ("corpus.train", settings.train, settings.test)}, settings, pins, seed, out)


def build_retain(settings: CorpusSettings, pins: Mapping[str, Pin], seed: int, out: Path) -> Json:
    return _build({None: ("corpus.retain", settings.retain, [])}, settings, pins, seed, out)


def build_parallel(settings: CorpusSettings, language: str | None, out: Path) -> Json:
    if settings.parallel is None:
        raise InputError("There is no parallel text; set corpus.parallel to a file of sentence pairs.")
    target = settings.parallel.target_column(language)
    tally, key = Tally(settings.skip_broken), "corpus.parallel.source and corpus.parallel.target"
    records = (
        record
        for path in expand(settings.parallel.path, "corpus.parallel")
        for record in read_columns(path, [settings.parallel.source, target], settings.encoding, key, tally)
    )
    pairs = write_pairs(records, out, tally)
    if not pairs:
        raise InputError(f"{settings.parallel.path} holds no pair with text on both sides; check {key}.")
    _warn_of_broken(tally)
    return {"pairs": pairs, "dropped": {reason: tally.dropped[reason] for reason in ("empty", "broken")}}


def write_generated(documents: Sequence[str | Conversation], seed: int, out: Path) -> Json:
    """Splits like those of corpus.retain, from text that the source model wrote."""
    tally = Tally()
    part = Part("The text that the model generated (corpus.generated_tokens)", map(cleaned, documents))
    return write_splits({None: part}, out, seed, tally) | _losses(tally)


def _build(
    lists: Mapping[str | None, tuple[str, Sources, Sources]],
    settings: CorpusSettings,
    pins: Mapping[str, Pin],
    seed: int,
    out: Path,
) -> Json:
    tally = Tally(settings.skip_broken)
    by_line = settings.model_copy(update={"documents": "line"})
    parts = {
        language: Part(
            key,
            read_sources(train, key, settings, pins, tally, seed),
            read_sources(test, key.removesuffix("train") + "test", settings, pins, tally) if test else None,
            partial(read_sources, train, key, by_line, pins, Tally(skip_broken=True, warned=tally.warned)),
        )
        for language, (key, train, test) in lists.items()
    }
    report = write_splits(parts, out, seed, tally, settings.max_mb)
    _warn_of_broken(tally)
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
    overlap = {"documents": overlapping, "checked": checked}
    return report | _losses(tally) | {"test_overlap": overlap, "read_as": dict(tally.read_as)}


def _losses(tally: Tally) -> Json:
    return {
        "dropped": {reason: tally.dropped[reason] for reason in _REASONS},
        "stopped_at_max_mb": tally.cut_short or bool(tally.dropped["over_max_mb"]),
    }


def _warn_of_broken(tally: Tally) -> None:
    if tally.first_broken:
        log.warning("Broken records skipped: %d. The first: %s.", tally.dropped["broken"], tally.first_broken)
