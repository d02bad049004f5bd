"""From a file, perhaps compressed, to text with `\\n` line ends."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import pyarrow as pa

from tokengraft.pipeline.corpus.paths import compression_of
from tokengraft.pipeline.corpus.readers.records import Broken, Record
from tokengraft.pipeline.system.errors import InputError, first_line
from tokengraft.pipeline.system.progress import listener

LONGEST_RECORD = 64_000_000
"""In characters: a line, a paragraph, a CSV field or a JSON value."""
LARGE_FILE_BYTES = 32_000_000
"""Larger files get a progress bar of their own."""
SAMPLE_CHARACTERS = 1_000_000
_OPENERS: dict[str | None, Callable[..., Any]] = {
    None: nullcontext,
    "gzip": gzip.open,
    "bzip2": bz2.open,
    "xz": lzma.open,
    # Arrow's reader, since that of `zstandard`, which fsspec uses, takes a truncated file for a whole one.
    "zstd": lambda file: io.BufferedReader(pa.CompressedInputStream(file, "zstd")),
}
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_FIRST_BYTES = 1 << 16
_ENCODING_FIX = (
    "save the file as UTF-8, or if it has no byte order mark, set corpus.encoding (such as cp1251, cp1252 or utf-16-le)"
)


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    try:
        with (
            io.BufferedReader(_WatchedFile(path), _FIRST_BYTES) as file,
            # pandas names a file `.parquet.gzip` when only its columns are compressed.
            _OPENERS[None if file.peek(4).startswith(b"PAR1") else compression_of(path)](file) as stream,
        ):
            yield stream
    except (OSError, EOFError, lzma.LZMAError, zlib.error, pa.ArrowInvalid) as error:
        raise InputError(
            f"{path} could not be read ({first_line(error)}); replace the file, or rename it if it is no {path.suffix}."
        ) from error


def first_bytes(path: Path) -> bytes:
    with open_bytes(path) as stream:
        return stream.read(_FIRST_BYTES)


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """Bytes that do not decode come through as lone surrogates, so that `checked` can name their line."""
    opening = first_bytes(path)
    if opening.startswith(_MARKS):
        encoding = json.detect_encoding(opening)
    elif not (as_utf8 := opening.decode(errors="replace").removesuffix("\ufffd")).isascii():
        # One setting serves all of a workflow's files, and a legacy encoding would garble those that are UTF-8.
        encoding = encoding if re.search("[\ufffd\0]", as_utf8) else "utf-8"
    try:
        # UTF-16 without a mark is often valid UTF-8, with a NUL at every space. A stray NUL is only text.
        if b"\0" in opening and opening.decode(encoding, "replace").count("\0") > 2 + len(opening) / 500:
            raise InputError(f"{path} is full of NUL bytes; if it is compressed, unpack it, and else {_ENCODING_FIX}.")
        with open_bytes(path) as stream, io.TextIOWrapper(stream, encoding, "surrogateescape") as text:
            yield text
    except UnicodeError as error:
        raise InputError(f"{path} is not {encoding} text; {_ENCODING_FIX}.") from error


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Lines with their ends."""
    with open_text(path, encoding) as text:
        for number, line in enumerate(iter(lambda: text.readline(LONGEST_RECORD + 1), ""), 1):
            if len(line) > LONGEST_RECORD:
                raise too_long(path, number, "write shorter documents, one a line")
            yield line


def sample_lines(path: Path, encoding: str) -> list[str]:
    """The first lines, the last perhaps cut short: enough to tell how a file is laid out."""
    with open_text(path, encoding) as text:
        return list(io.StringIO(text.read(SAMPLE_CHARACTERS)))


def checked(line: int, written: str, value: object) -> Record:
    """The record that was written so from this line on, which is broken if some of its bytes did not decode."""
    try:
        written.encode()
    except UnicodeEncodeError as error:
        cause = f"holds the byte 0x{ord(written[error.start]) & 255:02X} of another encoding"
        fix = f"correct it, or if all the file is in that encoding, {_ENCODING_FIX}"
        return line + written.count("\n", 0, error.start), Broken(f"{cause}; {fix}")
    return line, value


def require_decoded(path: Path, written: str, line: int = 1) -> None:
    """Of text that cannot be skipped as a broken record."""
    line, flaw = checked(line, written, None)
    if flaw:
        raise InputError(f"{path}, line {line} {flaw}.")


def too_long(path: Path, line: int, fix: str) -> InputError:
    return InputError(f"{path}, line {line} starts a record of over {LONGEST_RECORD:,} characters; {fix}.")


class _WatchedFile(io.FileIO):
    """Reports progress through a large file, once it is read further than a look at its start would go."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.activity, self.size = f"reading {path.name}", path.stat().st_size

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer)
        if count and self.size > LARGE_FILE_BYTES and self.tell() > LARGE_FILE_BYTES / 4:
            listener.get()(self.activity, self.tell(), self.size)
        return count
