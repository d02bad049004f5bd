"""A translation run's sentences, as tables: pairs to train on, and those that are held out."""

import zlib
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokengraft.pipeline.config.stages import CorpusSettings
from tokengraft.pipeline.corpus.build import build_parallel, write_pairs
from tokengraft.pipeline.corpus.folder import PAIRS_FILE, read_groups
from tokengraft.pipeline.corpus.paths import expand
from tokengraft.pipeline.corpus.read import format_of, read_columns, read_records
from tokengraft.pipeline.corpus.readers.records import MISSING, Tally, value_at
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.vocab.languages import Languages, Table

_HELD_OUT_SHARE = 0.05
MOST_HELD_OUT = {"validation": 128, "test": 1000}
_FEWEST_PAIRS = 40


def read_test_table(pattern: str, languages: Languages, settings: CorpusSettings) -> Table:
    """The file's columns for the run's languages, without rows that lack one."""
    key, paths = "translation.test", expand(pattern, "translation.test")
    opening = islice(read_records(paths[0], format_of(paths[0], settings.encoding), settings.encoding, ()), 16)
    present = {name for _, record in opening for name in languages.names if _has_column(record, name)}
    names = [name for name in languages.names if name in (languages.pivot, languages.own, *present)]
    if lacking := [name for name in names if name not in present]:
        raise InputError(
            f"{key} has no column {lacking[0]}; name a table with a column for each of {', '.join(names)}."
        )
    tally = Tally(settings.skip_broken)
    rows = [row for path in paths for row in read_columns(path, names, settings.encoding, key, tally) if all(row)]
    tally.warn_of_broken()
    if not rows:
        raise InputError(f"No row of {key} has text in each of {', '.join(names)}; fill them in.")
    return {name: list(map(str, column)) for name, column in zip(names, zip(*rows, strict=True), strict=True)}


def split_pairs(
    settings: CorpusSettings, languages: Languages, test: Table | None, out: Path
) -> tuple[dict[str, Table], Json]:
    """Writes the pairs to train on, and returns the other splits and a report. No pair shares text with a given `test`.

    A pair's split goes by the hash of its first sentence, so the translations of one sentence stay together.
    """
    with TemporaryDirectory(dir=out) as scratch:
        whole, given = Path(scratch), [text for column in (test or {}).values() for text in column]
        pq.write_table(pa.table({"text": pa.array(given, pa.string())}), whole / "test.parquet")
        report = build_parallel(settings, languages.own, whole, [whole])
        hashes = np.concatenate([_hashes(table) for table in read_groups(whole / PAIRS_FILE)])
        if len(distinct := np.unique(hashes)) < _FEWEST_PAIRS:
            raise InputError(
                f"corpus.parallel has only {len(distinct)} different sentences outside the test, too few to train on "
                f"and hold out; give at least {_FEWEST_PAIRS}, and thousands for a good result."
            )
        splits = ["validation"] if test else ["validation", "test"]
        sizes = [min(MOST_HELD_OUT[split], round(_HELD_OUT_SHARE * len(distinct))) for split in splits]
        # From the two ends, so that validation text stays the same whether or not a test is given.
        chosen = dict(zip(splits, (distinct[: sizes[0]], distinct[-sizes[-1] :]), strict=False))
        held: dict[str, Table] = {split: {languages.pivot: [], languages.own: []} for split in splits}

        def training() -> Iterator[pa.Table]:
            for table in read_groups(whole / PAIRS_FILE):
                masks = {split: np.isin(_hashes(table), own) for split, own in chosen.items()}
                for split, mask in masks.items():
                    for texts, column in zip(held[split].values(), table.filter(mask).columns, strict=True):
                        texts += column.to_pylist()
                yield table.filter(~np.any(list(masks.values()), 0))

        report["pairs"] = write_pairs(training(), out / PAIRS_FILE)
    report["bytes"] = sum(table.nbytes for table in read_groups(out / PAIRS_FILE))
    return held | ({"test": test} if test else {}), report


def rows_of(table: Table, count: int) -> Table:
    """At most so many, evenly spaced."""
    size = len(next(iter(table.values())))
    places = np.arange(min(count, size)) * size // max(1, min(count, size))
    return {name: [texts[i] for i in places] for name, texts in table.items()}


def as_table(pairs: Sequence[tuple[str, str]], languages: Languages) -> Table:
    return {languages.pivot: [pair[0] for pair in pairs], languages.own: [pair[1] for pair in pairs]} if pairs else {}


def _has_column(record: object, language: str) -> bool:
    """Hub translation sets nest their languages in one column."""
    return any(value_at(record, name) is not MISSING for name in (language, f"translation.{language}"))


def _hashes(pairs: pa.Table) -> np.ndarray:
    return np.array([zlib.crc32(text.strip().casefold().encode()) for text in pairs["source"].to_pylist()], np.int64)
