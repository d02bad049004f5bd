"""From a file, perhaps compressed, to text with `\\n` line ends."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import pyarrow as pa

from tokengraft.pipeline.system.errors import InputError, first_line
from tokengraft.pipeline.system.progress import listener

LONGEST_RECORD = 64_000_000
"""In characters: a line, a paragraph, a CSV field or a JSON value."""
LARGE_FILE_BYTES = 32_000_000
"""Larger files get a progress bar of their own."""

# By content alone. fsspec, smart_open and xopen trust the suffix, and so refuse a .gz file that a browser has unpacked.
_OPENERS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d(1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    # Arrow's reader, since that of `zstandard` takes a truncated file for a whole one.
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda file: io.BufferedReader(
        pa.CompressedInputStream(file, "zstd")
    ),
}
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)
_FIRST_BYTES = 1 << 16
_FIRST_LINES = 200
_ENCODING_FIX = "save the file as UTF-8, or set corpus.encoding (such as cp1251, cp1252 or utf-16-le)"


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


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    try:
        with io.BufferedReader(_WatchedFile(path), _FIRST_BYTES) as file:
            opener = next((opener for magic, opener in _OPENERS.items() if re.match(magic, file.peek(10))), None)
            with opener(file) if opener else file as stream:
                yield stream
    except (OSError, EOFError, lzma.LZMAError, zlib.error, pa.ArrowInvalid) as error:
        raise InputError(f"{path} could not be read ({first_line(error)}); check or replace the file.") from error


def first_bytes(path: Path) -> bytes:
    with open_bytes(path) as stream:
        return stream.read(_FIRST_BYTES)


@contextmanager
def open_text(path: Path, declared: str) -> Iterator[TextIO]:
    """Bytes that do not decode come through as lone surrogates, so that `undecodable` can name their line."""
    opening = first_bytes(path)
    encoding = _encoding_of(opening, declared)
    # A byte order mark overrides corpus.encoding, so that setting is no help.
    fix = "save the text again, as UTF-8" if opening.startswith(_MARKS) else _ENCODING_FIX
    try:
        # UTF-16 without a mark is often valid UTF-8, with a NUL at every space. A stray NUL is only text.
        if b"\0" in opening and opening.decode(encoding, "replace").count("\0") > 2 + len(opening) / 500:
            raise InputError(f"{path} is full of NUL bytes, as UTF-16 and binary files are; {fix}.")
        with open_bytes(path) as stream, io.TextIOWrapper(stream, encoding, "surrogateescape") as text:
            yield text
    except UnicodeError as error:
        raise InputError(f"{path} is not {encoding} text; {fix}.") from error


def _encoding_of(opening: bytes, declared: str) -> str:
    if opening.startswith(_MARKS):
        return json.detect_encoding(opening)
    # One setting serves all of a workflow's files, and a legacy encoding would garble those that are UTF-8.
    whole_characters = opening.decode(errors="replace").removesuffix("\ufffd")
    is_utf8 = not whole_characters.isascii() and not re.search("[\ufffd\0]", whole_characters)
    return "utf-8" if is_utf8 else declared


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Lines with their ends."""
    with open_text(path, encoding) as text:
        for number, line in enumerate(iter(lambda: text.readline(LONGEST_RECORD + 1), ""), 1):
            if len(line) > LONGEST_RECORD:
                raise too_long(path, number, "write shorter documents, one a line")
            yield line


def sample_lines(path: Path, encoding: str, characters: int) -> Iterator[str]:
    """Whole lines from the start, up to the one that goes over this many characters."""
    for line in read_lines(path, encoding):
        yield line
        if (characters := characters - len(line)) < 0:
            return


def first_lines(path: Path, encoding: str) -> list[str]:
    """The first lines that are not blank, perhaps cut short: enough to tell how a file is laid out."""
    with open_text(path, encoding) as text:
        lines = islice(iter(lambda: text.readline(_FIRST_BYTES), ""), _FIRST_LINES)
        return [line for line in lines if line.strip()]


def too_long(path: Path, line: int, fix: str) -> InputError:
    return InputError(f"{path}, line {line} starts a record of over {LONGEST_RECORD:,} characters; {fix}.")


def undecodable(decoded: str) -> tuple[int, str] | None:
    """If some bytes did not decode: how many lines into the text they are, and the cause and fix."""
    try:
        decoded.encode()
    except UnicodeEncodeError as error:
        cause = f"holds the byte 0x{ord(decoded[error.start]) & 255:02X} of another encoding"
        fix = f"correct it, or if all the file is in that encoding, {_ENCODING_FIX}"
        return decoded.count("\n", 0, error.start), f"{cause}; {fix}"
    return None
