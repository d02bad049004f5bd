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
from tokengraft.pipeline.corpus.readers.decoding import (
    LONGEST_RECORD,
    checked,
    open_text,
    read_lines,
    require_decoded,
    sample_lines,
    too_long,
)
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


class _Number(str):
    """A JSON number, as it was spelled."""

    __slots__ = ()


# NaN is how pandas writes an empty cell.
_DECODER = json.JSONDecoder(strict=False, parse_float=_Number, parse_int=_Number, parse_constant=lambda name: None)
_NOT_BLANK = re.compile(r"[^\s\ufeff]")
# The punctuation that may come at each place in a file. Except after an item, a value may come too.
_OUTSIDE_ARRAY, _BEFORE_ITEM, _AFTER_ITEM = {"["}, {"]"}, {",", "]"}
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
    return next(filter(None, map(str.strip, sample_lines(path, encoding))), "")


def _is_by_line(path: Path, encoding: str) -> bool:
    """By content first: arrays get saved as .jsonl, and lines as .json."""
    first = _first_line(path, encoding)
    if first.startswith("["):
        return is_conversation(_parse(first))
    return first != "{" and (kind_of(path) != "json" or not isinstance(_parse(first), Broken))


def _parse(line: str) -> Any:
    try:
        return _DECODER.decode(line)
    except json.JSONDecodeError as error:
        return Broken(f"{_invalid(error)}; write one whole object a line")
    except RecursionError:
        return Broken(_TOO_DEEP)


def _by_line(path: Path, encoding: str) -> Iterator[Record]:
    for number, line in enumerate(read_lines(path, encoding), 1):
        # Files that were joined end to end keep their encoding marks.
        if line := line.lstrip("\ufeff").strip():
            yield checked(number, line, _parse(line))


def _by_value(path: Path, encoding: str) -> Iterator[Record]:
    """The items of top-level arrays, and any other top-level values, without holding the file in memory."""
    buffer, place, line, expected = "", 0, 1, _OUTSIDE_ARRAY
    with open_text(path, encoding) as text:
        while True:
            start = found.start() if (found := _NOT_BLANK.search(buffer, place)) else len(buffer)
            place, line, mark = start, line + buffer.count("\n", place, start), buffer[start : start + 1]
            if mark in expected:
                place, expected = place + 1, _OUTSIDE_ARRAY if mark == "]" else _BEFORE_ITEM
                continue
            try:
                if expected == _AFTER_ITEM:
                    raise json.JSONDecodeError("Expecting ',' or ']'", buffer, place)
                value, end = _DECODER.raw_decode(buffer, place)
            except json.JSONDecodeError as error:
                if more := _more(path, text, error, place, line):
                    buffer, place = buffer[place:] + more, 0
                    continue
                if not mark and expected == _OUTSIDE_ARRAY:
                    return
                require_decoded(path, buffer[place : error.pos + 1], line)
                line += buffer.count("\n", place, error.pos)
                raise InputError(f"{path}, line {line} {_invalid(error)}; correct it.") from error
            except RecursionError:
                raise InputError(f"{path}, line {line} {_TOO_DEEP}.") from None
            yield checked(line, buffer[place:end], value)
            place, line = end, line + buffer.count("\n", place, end)
            expected = _AFTER_ITEM if expected == _BEFORE_ITEM else _OUTSIDE_ARRAY


def _more(path: Path, text: TextIO, error: json.JSONDecodeError, start: int, line: int) -> str:
    """The next chunk, if the error may only mean that the buffer ends inside a string, a word or an escape."""
    if not (error.msg.startswith("Unterminated") or error.pos > len(error.doc) - 16):
        return ""
    if (unread := len(error.doc) - start) > LONGEST_RECORD:
        raise too_long(path, line, "write shorter records, as JSON Lines")
    return text.read(max(_CHUNK, unread))  # doubling keeps the time for a long value linear


def _invalid(error: json.JSONDecodeError) -> str:
    return f"is not valid JSON ({error.msg.removesuffix(' at')})"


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
