"""Finding the column that holds the text, and taking a document from a record."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tokengraft.pipeline.corpus.records import Broken
from tokengraft.pipeline.corpus.texts import Conversation
from tokengraft.pipeline.errors import InputError

log = logging.getLogger(__name__)

CONVERSATION_NAMES = ("messages", "conversations", "conversation")
CERTAIN_NAMES = (*CONVERSATION_NAMES, "text")
USUAL_NAMES = ("content", "contents", "body", "document", "article", "sentence", "paragraph", "code", "raw_content")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_WORDS = re.compile(r"[^\W\d]\S*\s+\S|[^\x00-\u052f]{4}")  # several words, or a script that may need no spaces
_SHORTEST_PROSE = 12
_DEEPEST_COLUMN = 3
MISSING = object()


class Number(str):
    """A JSON number, as it was spelled."""

    __slots__ = ()


def folded(name: str) -> str:
    return name.strip("\ufeff \t\u00a0\u200b").casefold()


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


def choose_columns(sample: Sequence[dict[str, Any]], wanted: str | None, origin: str, key: str) -> list[str]:
    """The columns to try in each record. There are several only where conversations and plain texts are mixed."""
    values = defaultdict(list)
    for record in sample:
        for name, value in _leaves(record):
            values[name].append(value)
    if wanted:
        # Hub translation sets nest their languages in one column.
        for name in (wanted, f"translation.{wanted}"):
            if any(value_at(record, name) is not MISSING for record in sample):
                return [name]
        # One setting serves all of a workflow's files. Those that leave no choice, as our own splits do, need none.
        if key == "corpus.column" and "text" in values and values.keys() <= {"text", "language", "messages"}:
            log.warning("%s has no column %r, so its only text column was read.", origin, wanted)
            return choose_columns(sample, None, origin, key)
        raise InputError(f"{origin} has no column {wanted!r}; set {key} to one of {_listed(values)}.")

    chats = [name for name in values if folded(name) in CONVERSATION_NAMES and any(map(_as_turns, values[name]))]
    if certain := chats[:1] + [name for name in values if folded(name) == "text"][:1]:
        return certain
    texts = {name: [v for v in found if type(v) is str and v.strip()] for name, found in values.items()}
    texts = {name: found for name, found in texts.items() if found}
    prose = [name for name, found in texts.items() if _is_prose(found)]
    prose += [name for name, found in values.items() if any(map(is_conversation, found))]
    candidates = prose or list(texts)
    usual = [name for name in candidates if folded(name) in USUAL_NAMES]
    if len(usual or candidates) == 1:
        return usual or candidates
    if not candidates:
        raise InputError(f"{origin} has no column of text among {_listed(values)}; add one named text, or set {key}.")
    raise InputError(f"{origin} has several columns that may hold the text; set {key} to one of {_listed(candidates)}.")


def _leaves(record: dict[str, Any], prefix: str = "", depth: int = 1) -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        if isinstance(value, dict) and depth < _DEEPEST_COLUMN:
            yield from _leaves(value, f"{prefix}{name}.", depth + 1)
        else:
            yield prefix + name, value


def _is_prose(values: list[str]) -> bool:
    """Unlike ids, dates, labels and addresses."""
    worded = sum(bool(_WORDS.search(value[:200])) for value in values)
    return 2 * worded >= len(values) and sum(map(len, values)) >= _SHORTEST_PROSE * len(values)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in list(names)[:20]) or "its columns"


def is_conversation(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or {"from", "value"} <= first.keys())


def _as_turns(value: Any) -> list[Any] | None:
    if isinstance(value, str) and value.startswith("["):  # as a CSV cell holds them
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return None
    return value if is_conversation(value) else None


def document_in(record: Any, columns: Sequence[str], key: str) -> str | Conversation | None:
    """None stands for an empty document. Raises Broken."""
    if isinstance(record, Broken):
        raise record
    if not isinstance(record, dict):
        return _document(record, "the record", key)
    found = False
    for column in columns:
        value = value_at(record, column)
        found = found or value is not MISSING
        if value is not MISSING and value not in (None, "", []):
            turns = _as_turns(value) if folded(column) in CONVERSATION_NAMES else None
            return _document(turns or value, repr(column), key)
    if found or not record:
        return None
    # A file may turn from texts to conversations after the records that its columns were chosen by.
    if len(columns) == 1 and folded(columns[0]) in CERTAIN_NAMES and any(name in record for name in CERTAIN_NAMES):
        return document_in(record, CERTAIN_NAMES, key)
    raise Broken(f"has no column {columns[-1]!r}, only {_listed(record)}; add it, or set {key}")


def _document(value: Any, where: str, key: str) -> str | Conversation | None:
    if value is None or isinstance(value, str):
        return str(value) if value else None
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeError:
            raise Broken(f"holds bytes that are not UTF-8 in {where}; store them as text") from None
    if is_conversation(value):
        return [_message(turn) for turn in value]
    raise Broken(f"holds a value of type {type(value).__name__} in {where}, not text; make it a string, or set {key}")


def _message(turn: Any) -> dict[str, str]:
    turn = turn if isinstance(turn, dict) else {}
    role, content = turn.get("role"), turn.get("content")
    if role is None and isinstance(speaker := turn.get("from"), str):
        role, content = _SHAREGPT_ROLES.get(speaker, speaker), turn.get("value")
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(role, str) or not isinstance(content, str) or turn.get("tool_calls"):
        raise Broken(
            "has a message that is not a role with text; give each a `role` and a `content`, and no tool calls"
        )
    return {"role": str(role), "content": str(content)}


def text_of(document: str | Conversation) -> str:
    """A conversation's text is what was said, without roles or any template's markers."""
    return document if isinstance(document, str) else "\n\n".join(message["content"] for message in document)
