"""Taking a document from a record."""

import json
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tokengraft.pipeline.corpus.readers.conversations import (
    CONVERSATION_NAMES,
    SYSTEM_NAMES,
    Document,
    content_text,
    conversation_of,
    is_conversation,
    is_exchange,
    message_of,
    turns_in,
    unnamed_turns_in,
)
from tokengraft.pipeline.corpus.readers.records import Broken, folded

CERTAIN_NAMES = (*CONVERSATION_NAMES, "text")
COLUMN_KEY = "corpus.column"
COLUMN_FLAG = "--column"
MISSING = object()
_BARE_NAME = re.compile(r"(?!null$)\w[\w.]*", re.IGNORECASE)
_MOST_LISTED = 20
_LONGEST_NAME = 200


@dataclass(frozen=True)
class Columns:
    """Where the records of one file keep their text."""

    key: str
    """The setting or flag that names columns."""
    names: Sequence[str] = ()
    """The first of them that a record fills is read, or all if they are `joined`."""
    joined: bool = False
    fields: Sequence[str] = ()
    """Of instruction data, for records that fill none of those."""
    passed_over: Collection[str] = ()
    """The sampled records' columns. They are never advised for a later record, as they would then be read from all."""


def value_at(record: Any, column: str) -> Any:
    """By exact name, then whatever its case, then as a dotted path; or MISSING."""
    if not isinstance(record, dict):
        return MISSING
    if column in record:
        return record[column]
    wanted = folded(column)
    for name, value in record.items():
        if folded(name) == wanted:
            return value
    outer, dot, inner = column.partition(".")
    return value_at(value_at(record, outer), inner) if dot else MISSING


def listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:_LONGEST_NAME]) for name in list(names)[:_MOST_LISTED]) or "its columns"


def advise_columns(key: str, names: Iterable[str]) -> str:
    """The advice to read these columns, spelled so that it can be pasted."""
    words = [
        name if _BARE_NAME.fullmatch(name) else json.dumps(name[:_LONGEST_NAME], ensure_ascii=False)
        for name in list(dict.fromkeys(names))[:_MOST_LISTED]
    ]
    if key == COLUMN_FLAG:
        return "give " + " ".join(f"{key} {word}" for word in words)
    return f"set {key} to " + (words[0] if len(words) == 1 else f"[{', '.join(words)}]")


def document_in(record: Any, columns: Columns) -> Document | None:
    """None stands for an empty document. Raises Broken."""
    if isinstance(record, Broken):
        raise record
    if not isinstance(record, dict):
        return _document(record, None, columns.key)
    present = {name: value for name in columns.names if (value := value_at(record, name)) is not MISSING}
    if columns.joined and present:
        parts = _parts(present, columns.key)
        texts = [part for _, part in parts if isinstance(part, str)]
        return "\n\n".join(texts) if len(texts) == len(parts) else conversation_of(parts)
    for name, value in present.items():
        if document := _document(value, name, columns.key):
            return document if isinstance(document, str) else _after_system(document, record, columns)
    fields = _fields(record, columns.fields)
    # In a file of instruction data, a record may lack its request or its answer.
    if is_exchange(fields) or (not columns.names and fields.keys() - SYSTEM_NAMES):
        if parts := _parts(fields, columns.key):
            return conversation_of(parts)
        present |= fields
    # A file may turn to another kind of record after those that its columns were chosen by.
    if all(folded(name) in CERTAIN_NAMES for name in columns.names) and (columns.fields or not present):
        others = [name for name in CERTAIN_NAMES if name in record]
        if others and columns.names != CERTAIN_NAMES:
            return document_in(record, replace(columns, names=CERTAIN_NAMES, joined=False))
    if present or not record:
        return None
    raise _no_column(record, columns)


def _no_column(record: dict[str, Any], columns: Columns) -> Broken:
    if not columns.names:
        return Broken(f"has no request or answer, only {listed(record)}; name its fields as in the other records")
    texts = [n for n, value in record.items() if type(value) is str and value.strip() and n not in columns.passed_over]
    fix = "add it, or remove the record"
    if texts and columns.key in (COLUMN_KEY, COLUMN_FLAG):
        longest = max(texts, key=lambda name: len(record[name]))
        fix = f"add it, or {advise_columns(columns.key, [*columns.names, longest])}"
    return Broken(f"has no column {columns.names[-1]!r}, only {listed(record)}; {fix}")


def _fields(record: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    by_name = {folded(name): value for name, value in record.items()}
    return {name: by_name[name] for name in names if name in by_name}


def _after_system(conversation: Document, record: dict[str, Any], columns: Columns) -> Document:
    fields = _fields(record, [name for name in SYSTEM_NAMES if name in columns.fields])
    system = [(name, text) for name, value in fields.items() if (text := content_text(value)) and text.strip()]
    return conversation_of([*system, ("messages", conversation)])


def _parts(values: dict[str, Any], key: str) -> list[tuple[str, Document]]:
    """Those that are not blank. As one part among several, a number or a list of texts is text too."""
    parts = []
    for name, value in values.items():
        if isinstance(value, int | float):
            value = json.dumps(value) if value == value else None  # NaN is how pandas writes an empty cell
        elif isinstance(value, list) and all(isinstance(item, str) for item in value):
            value = "\n".join(value)
        turns = turns_in(value, name)
        part = _document(value if turns is None else turns, name, key)
        if part and (isinstance(part, list) or part.strip()):
            parts.append((name, part))
    return parts


def _document(value: Any, column: str | None, key: str) -> Document | None:
    if column and folded(column) in CONVERSATION_NAMES:
        value = turns_in(value, column) or unnamed_turns_in(value, column) or value
    if value is None or isinstance(value, str) or (column and value == []):
        return str(value) if value else None
    where = repr(column) if column else "the record"
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeError:
            raise Broken(f"holds bytes that are not UTF-8 in {where}; store them as text") from None
    if is_conversation(value):
        return [message_of(turn) for turn in value]
    fix = "make it a string" + (f", or name other columns with {key}" if column else "")
    raise Broken(f"holds a value of type {type(value).__name__} in {where}, not text; {fix}")
