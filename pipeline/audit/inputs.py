"""The text that an audit measures."""

import re
from collections.abc import Sequence
from glob import iglob
from itertools import islice
from pathlib import Path

from tokengraft.pipeline.config.corpus import CorpusSettings
from tokengraft.pipeline.corpus.paths import expand
from tokengraft.pipeline.corpus.read import format_of, read_columns, read_documents, read_records
from tokengraft.pipeline.corpus.readers.conversations import text_of
from tokengraft.pipeline.corpus.readers.documents import COLUMN_FLAG
from tokengraft.pipeline.corpus.readers.records import Tally
from tokengraft.pipeline.system.errors import InputError

CORPUS_BYTES = 1_000_000
_MOST_SENTENCES = 2000
_NOT_LANGUAGES = ("id", "url", "source", "domain", "topic")


def read_corpus(patterns: Sequence[str], column: str | list[str] | None = None, room: int = CORPUS_BYTES) -> list[str]:
    """The first megabyte, which is enough for every measure."""
    files = list(dict.fromkeys(file for pattern in patterns for file in expand(pattern, "--corpus")))
    texts = []
    for document in filter(None, read_documents(files, CorpusSettings(column=column), Tally(), COLUMN_FLAG)):
        raw = text_of(document).encode()
        texts.append(raw[:room].decode(errors="ignore"))
        if (room := room - len(raw)) <= 0:
            break
    if not texts:
        raise InputError("--corpus holds no text; give files with at least one document.")
    return texts


def read_languages(given: Sequence[str], column: str | list[str] | None = None) -> dict[str, list[str]]:
    """From `NAME=PATH`s, an equal share of the megabyte for each name. Empty if they are plain paths."""
    patterns: dict[str, list[str]] = {}
    for one in given:
        is_path = Path(one).exists() or any(iglob(one, recursive=True))  # noqa: PTH207 (Path.glob takes no absolute pattern)
        named = None if is_path else re.fullmatch(r"([\w-]+)=(.+)", one)
        patterns.setdefault(named[1] if named else "", []).append(named[2] if named else one)
    if "" in patterns and len(patterns) > 1:
        raise InputError(f"--corpus {patterns[''][0]} names no language, as others do; write it as NAME=PATH.")
    return {name: read_corpus(own, column, CORPUS_BYTES // len(patterns)) for name, own in patterns.items() if name}


def interleaved(languages: dict[str, list[str]]) -> list[str]:
    """Any stretch of the result has each language's share, whatever order they were named in."""
    placed = [((i + 0.5) / len(own), name, text) for name, own in languages.items() for i, text in enumerate(own)]
    return [text for _, _, text in sorted(placed)]


def read_parallel(pattern: str, languages: Sequence[str] = ()) -> dict[str, list[str]]:
    """The sentences that every language has. The first language is the reference: by default English, if present."""
    files = expand(pattern, "--parallel")
    names = list(dict.fromkeys(languages)) or sorted(_text_columns(files[0]), key=lambda name: name != "en")
    if len(names) < 2:
        raise InputError(
            f"--parallel needs two or more languages, and {files[0]} gives {len(names)}; "
            "use one column for each language, and name them with --language."
        )
    rows = (row for file in files for row in read_columns(file, names, "utf-8", "--language"))
    whole = list(islice(filter(all, rows), _MOST_SENTENCES))
    if not whole:
        raise InputError(f"No record of {pattern} has text in all of {', '.join(names)}; name fewer with --language.")
    return {name: [row[i] or "" for row in whole] for i, name in enumerate(names)}


def _text_columns(path: Path) -> list[str]:
    records = read_records(path, format_of(path, "utf-8"), "utf-8", [])
    first = next((record for _, record in islice(records, 100) if isinstance(record, dict)), {})
    if isinstance(first.get("translation"), dict):
        first = first["translation"]
    return [name for name, value in first.items() if type(value) is str and name.lower() not in _NOT_LANGUAGES]
