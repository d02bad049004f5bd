"""Records from JSON and JSON Lines.

Not through Arrow's reader, which turns date-like text into timestamps and gives no line numbers. Nor through ijson,
which refuses NaN and raw tabs in strings, respells numbers, and gives no line numbers either.
"""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from tokengraft.pipeline.corpus.paths import kind_of
from tokengraft.pipeline.corpus.readers.decoding import LONGEST_RECORD, open_text, read_lines, too_long, undecodable
from tokengraft.pipeline.corpus.readers.records import (
    CONVERSATION_NAMES,
    Broken,
    Record,
    folded,
    is_conversation,
    is_exchange,
    turns_in,
)
from tokengraft.pipeline.system.errors import InputError


class Number(str):
    """A JSON number, as it was spelled."""

    __slots__ = ()


# NaN is how pandas writes an empty cell.
_DECODER = json.JSONDecoder(strict=False, parse_float=Number, parse_int=Number, parse_constant=lambda name: None)
_BLANKS = re.compile(r"[\s\ufeff]*")
_CHUNK = 1 << 20
_TOO_DEEP = "is nested too deeply for JSON; flatten it"


def holds_json_lines(path: Path, encoding: str) -> bool:
    """For files whose name does not say."""
    first = _first_line(path, encoding)
    return first.startswith("{") and isinstance(_parse(first), dict)


def read_json_records(path: Path, encoding: str) -> Iterator[Record]:
    records = _by_line(path, encoding) if _is_by_line(path, encoding) else _by_value(path, encoding)
    opening = list(islice(records, 2))
    if len(opening) == 1 and isinstance(opening[0][1], dict):
        return ((opening[0][0], record) for record in _unwrapped(opening[0][1]))
    return chain(opening, records)


def _first_line(path: Path, encoding: str) -> str:
    with open_text(path, encoding) as text:
        return next(filter(None, map(str.strip, iter(lambda: text.readline(_CHUNK), ""))), "")


def _is_by_line(path: Path, encoding: str) -> bool:
    """By content first: arrays get saved as .jsonl, and lines as .json."""
    first = _first_line(path, encoding)
    if first.startswith("["):
        return is_conversation(_parse(first))
    return first != "{" and (kind_of(path) != "json" or not isinstance(_parse(first), Broken))


def _parse(line: str) -> Any:
    if flaw := undecodable(line):
        return Broken(flaw[1])
    try:
        return _DECODER.decode(line)
    except json.JSONDecodeError as error:
        return Broken(f"is not valid JSON ({error.msg.removesuffix(' at')}); write one whole object a line")
    except RecursionError:
        return Broken(_TOO_DEEP)


def _by_line(path: Path, encoding: str) -> Iterator[Record]:
    for number, line in enumerate(read_lines(path, encoding), 1):
        # Files that were joined end to end keep their encoding marks.
        if line := line.lstrip("\ufeff").strip():
            yield number, _parse(line)


def _by_value(path: Path, encoding: str) -> Iterator[Record]:
    """The items of top-level arrays, and any other top-level values, without holding the file in memory."""
    with open_text(path, encoding) as text:
        reader = _ValueReader(path, text)
        while mark := reader.peek():
            if mark != "[":
                yield reader.value()
                continue
            reader.advance(1)
            while reader.peek() != "]":
                yield reader.value()
                if reader.peek() == ",":
                    reader.advance(1)
                elif reader.peek() != "]":
                    raise reader.invalid("Expecting ',' or ']'", reader.place)
            reader.advance(1)


class _ValueReader:
    def __init__(self, path: Path, text: TextIO) -> None:
        self.path, self.text = path, text
        self.buffer, self.place, self.line = "", 0, 1

    def advance(self, characters: int) -> None:
        self.line += self.buffer.count("\n", self.place, self.place + characters)
        self.place += characters

    def peek(self) -> str:
        """The next character that is not blank, or nothing at the end of the file."""
        while True:
            blanks = _BLANKS.match(self.buffer, self.place)
            self.advance(len(blanks[0]) if blanks else 0)
            if self.place < len(self.buffer) or not self._read_more():
                return self.buffer[self.place : self.place + 1]

    def value(self) -> Record:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.buffer, self.place)
            except json.JSONDecodeError as error:
                # The buffer may end inside a string, or inside a word or an escape.
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - 16
                if not (may_go_on and self._read_more()):
                    raise self.invalid(error.msg.removesuffix(" at"), error.pos) from error
            except RecursionError:
                raise InputError(f"{self.path}, line {self.line} {_TOO_DEEP}.") from None
            else:
                line, flaw = self.line, undecodable(self.buffer[self.place : end])
                self.advance(end - self.place)
                return (line + flaw[0], Broken(flaw[1])) if flaw else (line, value)

    def invalid(self, cause: str, place: int) -> InputError:
        line = self.line + self.buffer.count("\n", self.place, place)
        flaw = undecodable(self.buffer[self.place : place + 4])
        problem = flaw[1] if flaw else f"is not valid JSON ({cause}); correct it"
        return InputError(f"{self.path}, line {line} {problem}.")

    def _read_more(self) -> bool:
        unread = len(self.buffer) - self.place
        if unread > LONGEST_RECORD:
            raise too_long(self.path, self.line, "write shorter records, as JSON Lines")
        if more := self.text.read(max(_CHUNK, unread)):  # doubling keeps the time for a long value linear
            self.buffer, self.place = self.buffer[self.place :] + more, 0
        return bool(more)


def _unwrapped(whole: dict[str, Any]) -> list[Any]:
    """The records in a file's only object: under one key, by id, or in pandas' `split` and `columns` layouts."""
    if any(isinstance(whole.get(name), list) and turns_in(whole[name], name) for name in CONVERSATION_NAMES):
        return [whole]
    said = [folded(name) for name, value in whole.items() if isinstance(value, str) or is_conversation(value)]
    if isinstance(whole.get("text"), str) or is_exchange(said):
        return [whole]
    lists = [value for value in whole.values() if isinstance(value, list) and value]
    if isinstance(whole.get("columns"), list) and isinstance(whole.get("data"), list):
        names = [str(name) for name in whole["columns"]]
        return [dict(zip(names, row, strict=False)) if isinstance(row, list) else row for row in whole["data"]]
    if len(lists) == 1:
        return lists[0]
    values = list(whole.values())
    if values and all(isinstance(value, dict) for value in values):
        if not all(key.isdigit() for key in values[0]):
            return values
        return [{name: column.get(row) for name, column in whole.items()} for row in values[0]]
    is_columnar = len(lists) == len(whole) and len({len(column) for column in lists}) == 1
    if is_columnar and not any(isinstance(column[0], dict) for column in lists):
        return [dict(zip(whole, row, strict=True)) for row in zip(*lists, strict=True)]
    return [whole]
