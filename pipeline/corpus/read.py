"""Documents from files and Hub datasets, streamed."""

import bz2
import codecs
import glob
import gzip
import json
import lzma
from collections.abc import Iterator, Sequence
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from tokengraft.pipeline.config.corpus import CorpusSettings, HubDataset
from tokengraft.pipeline.corpus.paths import kind_of
from tokengraft.pipeline.errors import InputError, first_line
from tokengraft.pipeline.hub import Pin
from tokengraft.pipeline.progress import track

datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# UTF-32's little-endian mark begins with UTF-16's, so it goes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_MANY_FILES = 20
_LARGEST_WHOLE_FILE = 1 << 20
_LINES_SAMPLED = 2000
_MOST_LINES_PER_PARAGRAPH = 50


def read_files(files: Sequence[Path], settings: CorpusSettings) -> Iterator[str | None]:
    many = sum(kind_of(path) == "text" for path in files) >= _MANY_FILES
    for path in track(files, "reading files"):
        if kind_of(path) != "text":
            yield from (record[0] for record in read_columns(path, [settings.column], settings.encoding))
        elif settings.documents == "file" or (
            settings.documents == "auto" and many and path.stat().st_size <= _LARGEST_WHOLE_FILE
        ):
            yield "\n".join(_lines(path, settings.encoding, whole=True))
        else:
            yield from _cut(_lines(path, settings.encoding), settings.documents)


def read_columns(
    path: Path, columns: list[str], encoding: str, key: str = "corpus.column"
) -> Iterator[list[str | None]]:
    """The named columns of each record of a JSONL or Parquet file."""
    records = _parquet_records(path, columns) if kind_of(path) == "parquet" else _json_records(path, encoding)
    for place, record in records:
        yield [_text_in(record, column, f"{path}, {place}", key) for column in columns]


def read_dataset(dataset: HubDataset, pin: Pin, column: str) -> Iterator[str | None]:
    try:
        rows = datasets.load_dataset(
            pin.reference, dataset.config, split=dataset.split, revision=pin.revision, streaming=True
        )
    except (ValueError, OSError, KeyError) as error:
        raise InputError(
            f"The dataset {dataset.dataset} could not be opened ({first_line(error)}); "
            "check its config and split, or give local text with --corpus."
        ) from error
    for row in rows.shuffle(
        seed=0, buffer_size=1
    ):  # shards in mixed order, so that a bounded sample is no alphabet's A
        yield _text_in(row, column, f"The dataset {dataset.dataset}", "corpus.column")


def _text_in(record: Any, column: str, place: str, key: str) -> str | None:
    if not isinstance(record, dict):
        raise InputError(f'{place} is not a JSON object; write one object a line, such as {{"{column}": "…"}}.')
    if column not in record:
        raise InputError(f"{place} has no column {column!r}; set {key} to one of {list(record)}.")
    text = record[column]
    if text is not None and not isinstance(text, str):
        raise InputError(f"{place} holds a {type(text).__name__} in {column!r}, not text; quote it, or set {key}.")
    try:
        (text or "").encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{place} holds half of a surrogate pair, which is not text; remove it.") from error
    return text


def _json_records(path: Path, encoding: str) -> Iterator[tuple[str, Any]]:
    # Parsed here, a line at a time: Arrow's reader turns date-like text into timestamps and gives no line numbers.
    for number, line in enumerate(_lines(path, encoding), 1):
        if line.strip():
            try:
                yield f"line {number}", json.loads(line.lstrip("\ufeff"), strict=False)
            except json.JSONDecodeError as error:
                raise InputError(
                    f"{path}, line {number} is not valid JSON ({error.msg}); write one whole object a line."
                ) from error


def _parquet_records(path: Path, columns: list[str]) -> Iterator[tuple[str, Any]]:
    try:
        present = set(columns) <= set(pq.read_schema(path).names)
        rows = _stream("parquet", path, columns=columns if present else None)
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a whole Parquet file ({first_line(error)}); write it again.") from error


def _lines(path: Path, declared: str, whole: bool = False) -> Iterator[str]:
    """The file's lines, or all of it as one."""
    opener = _OPENERS.get(path.suffix.lower(), open)
    try:
        with opener(path, "rb") as file:
            opening = file.read(4)
        encoding = next((name for mark, name in _MARKS.items() if opening.startswith(mark)), declared)
        if whole or not opening:
            with opener(path, "rt", encoding=encoding) as file:
                lines: Iterator[str] = iter([file.read()])
        else:
            lines = chain.from_iterable(batch["text"] for batch in _stream("text", path, encoding=encoding).iter(4096))
        for line in lines:
            if "\0" in line:
                raise UnicodeError("it holds NUL bytes")
            yield line
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {declared} text ({getattr(error, 'reason', error)}); "
            "save it as UTF-8, or set corpus.encoding (such as cp1251 or utf-16-le)."
        ) from error
    except (OSError, EOFError, lzma.LZMAError) as error:
        raise InputError(f"{path} could not be read ({first_line(error)}); check or replace the file.") from error


def _stream(builder: str, path: Path, **options: Any) -> datasets.IterableDataset:
    return datasets.load_dataset(builder, data_files=glob.escape(str(path)), split="train", streaming=True, **options)


def _cut(lines: Iterator[str], unit: str) -> Iterator[str]:
    """`auto` takes paragraphs if blank lines regularly part the text, and lines if not."""
    opening = list(islice(lines, _LINES_SAMPLED))
    if unit == "auto":
        paragraphs = sum(filled for filled, _ in groupby(opening, _is_filled))
        unit = "paragraph" if paragraphs >= max(3, len(opening) / _MOST_LINES_PER_PARAGRAPH) else "line"
    if unit == "line":
        return chain(opening, lines)
    return ("\n".join(group) for filled, group in groupby(chain(opening, lines), _is_filled) if filled)


def _is_filled(line: str) -> bool:
    return bool(line.strip())
