"""Documents from files, Hub datasets and ready-made corpora, streamed."""

import random
import re
from collections.abc import Iterator, Mapping, Sequence
from importlib import metadata
from itertools import chain, islice, product
from pathlib import Path
from typing import Any

from tokengraft.pipeline.config.stages import CorpusSettings, HubDataset
from tokengraft.pipeline.corpus.paths import RECORD_KINDS, expand, kind_of, sources_of
from tokengraft.pipeline.corpus.readers.columns import choose_columns, warn_of_late_columns
from tokengraft.pipeline.corpus.readers.decoding import first_bytes
from tokengraft.pipeline.corpus.readers.delimited import read_table
from tokengraft.pipeline.corpus.readers.json_text import holds_json_lines, read_json_records
from tokengraft.pipeline.corpus.readers.records import (
    COLUMN_KEY,
    Broken,
    Columns,
    Document,
    Record,
    Tally,
    as_trained_on,
    document_in,
    folded,
    is_exchange,
    text_of,
)
from tokengraft.pipeline.corpus.readers.text_files import read_text_file
from tokengraft.pipeline.hub.repository import Pin
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.progress import track

LARGEST_DOCUMENT_MB = 32
_RECORDS_SAMPLED = 100
_SIGNATURES = {b"PAR1\x15": "parquet", b"ARROW1\0": "arrow"}
UA_GEC = "ua-gec"
"""As a `dataset`: the corpus in the package of that name (Grammarly, CC BY 4.0)."""
WIKIPEDIA = "wikimedia/wikipedia"
WIKIPEDIA_MB = 100
_OPENINGS = (
    *("Last week the team wrote about", "Nobody at the meeting had heard of", "This short guide explains"),
    *("Could you tell me more about", "A recent study compared it with", "We had serious trouble with"),
    *("She was very pleased with", "The second chapter deals with", "They decided to do without"),
)
_ENDINGS = (
    *("the new rules.", "an older method, which failed.", "the results from the first year."),
    *("a cheaper product and its risks.", "the usual treatment.", "one of the tools that we use every day."),
    *("his latest plan.", "the problem and its causes.", "two common mistakes."),
)


def wikipedia(language: str | None) -> HubDataset:
    if not language:
        raise InputError("There is no text to train a tokenizer on; give --corpus, or --language for its Wikipedia.")
    if not re.fullmatch(r"[a-z]{2,3}(-[a-z]+)*|simple", language.lower()):
        raise InputError(f"{language!r} is not the code of a Wikipedia; give your own text with --corpus.")
    return HubDataset(dataset=WIKIPEDIA, config=f"20231101.{language.lower()}")


def carrier_documents() -> list[str]:
    """Model-written English sentences, in which a model that cannot generate meets the listed words."""
    sentences = [" ".join(parts) for parts in product(_OPENINGS, _ENDINGS)]
    random.Random(0).shuffle(sentences)
    return [" ".join(sentences[i : i + 3]) for i in range(0, len(sentences), 3)]


def ua_gec_version() -> str:
    try:
        return metadata.version(UA_GEC)
    except metadata.PackageNotFoundError as error:
        raise InputError("The demo's text is not installed; run `pip install ua-gec`.") from error


def read_ua_gec() -> Iterator[str]:
    """The corrected side of each document that is not flagged as sensitive, from its first annotator."""
    from ua_gec import Corpus

    seen = set()
    for document in Corpus(partition="all"):
        if document.doc_id not in seen and not document.meta.is_sensitive:
            seen.add(document.doc_id)
            yield document.target


def read_sources(
    key: str, settings: CorpusSettings, pins: Mapping[str, Pin], tally: Tally, seed: int | None = None
) -> Iterator[Document | None]:
    """The files at this key, then its datasets, each up to corpus.max_mb. Without a seed they keep their order."""
    sources = sources_of(settings).get(key, [])
    files = dict.fromkeys(file for source in sources if isinstance(source, str) for file in expand(source, key))
    yield from read_documents(list(files), settings, tally)
    for dataset in (source for source in sources if isinstance(source, HubDataset)):
        room = settings.max_mb * 1e6 if settings.max_mb else float("inf")
        for document in _read_dataset(dataset, key, settings, pins, tally, seed if settings.max_mb else None):
            if room <= 0:
                tally.cut_short = True
                break
            room -= len(text_of(document or "").encode())
            yield document


def read_documents(
    files: Sequence[Path], settings: CorpusSettings, tally: Tally, key: str = COLUMN_KEY
) -> Iterator[Document | None]:
    """None stands for an empty record. `key` is the setting or flag that names columns."""
    plain_files = sum(kind_of(path) not in RECORD_KINDS for path in files)
    for path in track(files, "reading files") if files else ():
        kind = format_of(path, settings.encoding, may_be_json=settings.documents == "auto")
        if kind in RECORD_KINDS:
            records = read_records(path, kind, settings.encoding, settings.columns)
        else:
            records = read_text_file(path, settings, plain_files, key, tally)
        yield from (row[0] for row in _documents(records, [settings.columns], str(path), kind, key, tally))


def read_columns(
    path: Path, columns: list[str], encoding: str, key: str = COLUMN_KEY, tally: Tally | None = None
) -> Iterator[list[str | None]]:
    """The named columns of each record of a file."""
    kind = format_of(path, encoding)
    bare = f"has no columns; write an object with the keys {columns}"
    records = (
        (number, record if isinstance(record, dict | Broken | None) else Broken(bare))
        for number, record in read_records(path, kind, encoding, columns)
    )
    for row in _documents(records, [[name] for name in columns], str(path), kind, key, tally or Tally()):
        yield [None if document is None else text_of(document) for document in row]


def cleaned(document: Document | None) -> Document | None:
    """Without encoding marks and with `\\n` line ends, or None if it is blank. Nothing else is ever changed."""
    if isinstance(document, list):
        document = [message | {"content": _clean(message["content"])} for message in document]
    elif document:
        document = _clean(document)
    return document if document and text_of(document).strip() else None


def format_of(path: Path, encoding: str, may_be_json: bool = True) -> str:
    """As `kind_of`, but by the content where that is clear."""
    opening, named = first_bytes(path), kind_of(path)
    if not opening:
        return "text"
    if signed := next((kind for signature, kind in _SIGNATURES.items() if opening.startswith(signature)), None):
        return signed
    return "jsonl" if may_be_json and named in ("text", "unknown") and holds_json_lines(path, encoding) else named


def read_records(path: Path, kind: str, encoding: str, wanted: Sequence[str]) -> Iterator[Record]:
    """A file that is not Parquet, Arrow or JSON is read as a table."""
    if kind in _SIGNATURES.values():
        # Imported late: `datasets` takes a second to load, and most corpora do without it.
        from tokengraft.pipeline.corpus.readers.arrow_tables import read_arrow_file

        return read_arrow_file(path, kind, wanted)
    return read_json_records(path, encoding) if kind in ("json", "jsonl") else read_table(path, encoding, wanted)


def _clean(text: str) -> str:
    text = text.lstrip("\ufeff")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def _read_dataset(
    dataset: HubDataset, key: str, settings: CorpusSettings, pins: Mapping[str, Pin], tally: Tally, seed: int | None
) -> Iterator[Document | None]:
    if dataset.dataset == UA_GEC:
        return map(cleaned, read_ua_gec())
    from tokengraft.pipeline.corpus.readers.arrow_tables import read_hub_dataset

    records = read_hub_dataset(dataset, key, pins[dataset.dataset], settings.columns, seed)
    rows = _documents(records, [settings.columns], f"The dataset {dataset.dataset}", "arrow", COLUMN_KEY, tally)
    return (row[0] for row in rows)


def _documents(
    records: Iterator[Record], wanted: Sequence[Sequence[str]], origin: str, kind: str, key: str, tally: Tally
) -> Iterator[list[Document | None]]:
    """From each record, a document for each list of wanted columns."""
    counted_in = "row" if kind in _SIGNATURES.values() else "line"
    columns = [Columns(key)] * len(wanted)
    for number, record, sample in _with_sample(records):
        if sample:
            columns = [choose_columns(sample, names, origin, key, tally) for names in wanted]
        try:
            row = [_checked(document_in(record, chosen)) for chosen in columns]
        except Broken as problem:
            tally.broken(f"{origin}, {counted_in} {number}", problem)
        else:
            if isinstance(record, dict) and not columns[0].names and is_exchange([*map(folded, record)]):
                warn_of_late_columns(record, columns[0], origin, tally)
            yield row


def _with_sample(records: Iterator[Record]) -> Iterator[tuple[int, Any, list[dict[str, Any]] | None]]:
    """The first record that has columns comes with a sample to choose among them: a hundred, or fewer long ones."""
    for number, record in records:
        if not (isinstance(record, dict) and record):
            yield number, record, None
            continue
        ahead, size = [], 0
        for following in islice(records, _RECORDS_SAMPLED):
            ahead.append(following)
            values = following[1].values() if isinstance(following[1], dict) else ()
            if (size := size + sum(len(v) for v in values if isinstance(v, str))) > LARGEST_DOCUMENT_MB * 1e6:
                break
        yield number, record, [record, *(found for _, found in ahead if isinstance(found, dict))]
        yield from ((number, record, None) for number, record in chain(ahead, records))


def _checked(document: Document | None) -> Document | None:
    try:
        size = len(text_of(document or "").encode())
        for message in document if isinstance(document, list) else ():
            message["role"].encode()
    except UnicodeEncodeError:
        raise Broken("holds half of a surrogate pair, which is not text; remove it") from None
    if size > LARGEST_DOCUMENT_MB * 1e6:
        raise Broken(f"holds a document of {size / 1e6:.0f} MB; cut it into parts of under {LARGEST_DOCUMENT_MB} MB")
    return as_trained_on(clean) if (clean := cleaned(document)) else None
