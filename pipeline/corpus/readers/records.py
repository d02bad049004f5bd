"""What every reader yields, and how a record becomes a document or a conversation."""

import ast
import json
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import cycle
from typing import Any

from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.vocab.chat import Conversation

log = logging.getLogger(__name__)

CONVERSATION_NAMES = ("messages", "conversations", "conversation")
SYSTEM_NAMES = ("system", "system_prompt", "system_message")
REQUEST_NAMES = ("instruction", "prompt", "context", "input", "inputs", "question", "query", "problem", "user", "human")
_ANSWER_NAMES = (
    *("output", "outputs", "response", "completion", "solution", "answer", "answers", "assistant"),
    *("generation", "target", "targets", "chosen", "instances"),
)
ROLES = (
    dict.fromkeys(SYSTEM_NAMES, "system")
    | dict.fromkeys(("history", *REQUEST_NAMES), "user")
    | dict.fromkeys(_ANSWER_NAMES, "assistant")
)
"""The fields of instruction data in the order in which they are said, each with its speaker."""
_SHAREGPT_ROLES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bing", "bard"), "assistant")
_REASONING_NAMES = ("reasoning_content", "reasoning", "thinking")
_CALL_NAMES = ("refusal", "tool_calls", "function_call")
_ASIDE = "tool"
_ASIDE_ROLES = (_ASIDE, "function", "ipython", "observation", "function_call", "function_response", "tool_call")
CERTAIN_NAMES = (*CONVERSATION_NAMES, "text")
USUAL_NAMES = ("content", "contents", "body", "document", "article", "sentence", "paragraph", "code", "raw_content")
TEXT_NAMES = (*CERTAIN_NAMES, *USUAL_NAMES)
COLUMN_KEY = "corpus.column"
COLUMN_FLAG = "--column"
MISSING = object()
_BARE_NAME = re.compile(r"(?!null$)\w[\w.]*", re.IGNORECASE)
_MOST_LISTED = 20
_LONGEST_NAME = 200

Document = str | Conversation
Record = tuple[int, Any]
"""A line or row number, with a text, a mapping from column to value, or a `Broken`."""


class Broken(Exception):
    """A record that cannot be read. Its message, the cause and the fix, follows "FILE, line N" in a sentence."""


@dataclass
class Tally:
    """What happened while reading, for the stage's report."""

    skip_broken: bool | None = None
    """None for a command that has no such setting."""
    dropped: Counter[str] = field(default_factory=Counter)
    read_as: Counter[str] = field(default_factory=Counter)
    """How many files were cut by line, read by which column, and so on."""
    first_broken: str | None = None
    cut_short: bool = False
    warned: set[str] = field(default_factory=set)

    def warn(self, topic: str, message: str) -> None:
        """Once for each topic, since a thousand shards would all get the same warning."""
        if topic not in self.warned:
            self.warned.add(topic)
            log.warning("%s", message)

    def broken(self, place: str, problem: Broken) -> None:
        if not self.skip_broken:
            offer = "" if self.skip_broken is None else " (corpus.skip_broken: true skips such records)"
            raise InputError(f"{place} {problem}{offer}.")
        self.dropped["broken"] += 1
        self.first_broken = self.first_broken or f"{place} {problem}"

    def warn_of_broken(self) -> None:
        if self.first_broken:
            log.warning("Broken records skipped: %d. The first: %s.", self.dropped["broken"], self.first_broken)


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


def folded(name: str) -> str:
    """A column's name without case or outer blanks, for comparing."""
    return name.strip("\ufeff \t\u00a0\u200b").casefold()


def is_exchange(fields: Collection[str]) -> bool:
    """Whether these folded names include a request and an answer."""
    return any(name in fields for name in REQUEST_NAMES) and any(name in fields for name in _ANSWER_NAMES)


def is_conversation(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or {"from", "value"} <= first.keys())


def turns_in(value: Any, column: str) -> list[Any] | None:
    """The turns, if this column's value is a conversation in any of its spellings."""
    name = folded(column)
    if name not in ROLES and name not in CONVERSATION_NAMES:
        return value if is_conversation(value) else None
    value = _list_in_cell(value)
    if not isinstance(value, list):
        return None
    if is_conversation(value) or (not value and name == "history"):
        return value
    if name == "history" and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        value = [{"input": request, "output": answer} for request, answer in value]
    if value and all(isinstance(pair, dict) and is_exchange(pair) for pair in value):
        return [{"role": ROLES[key], "content": pair[key]} for pair in value for key in ROLES if pair.get(key)]
    return None


def unnamed_turns_in(value: Any, column: str) -> list[Any] | None:
    """In a column named for conversations, bare texts take turns, as in LIMA. Any other item is a broken turn."""
    if folded(column) not in CONVERSATION_NAMES:
        return None
    items = _list_in_cell(value)
    speakers = zip(items if isinstance(items, list) else (), cycle(("user", "assistant")))
    return [{"role": role, "content": item if type(item) is str else None} for item, role in speakers] or None


def as_trained_on(document: Document) -> Document:
    """Each chat template has its own form for tools, or none, so such a conversation is plain text."""
    is_plain = isinstance(document, list) and any(message["role"] == _ASIDE for message in document)
    return text_of(document) if is_plain else document


def text_of(document: Document) -> str:
    """A conversation's text is what was said, without roles or any template's markers."""
    return document if isinstance(document, str) else "\n\n".join(message["content"] for message in document)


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
        return "\n\n".join(texts) if len(texts) == len(parts) else _conversation_of(parts)
    for name, value in present.items():
        if document := _document(value, name, columns.key):
            return document if isinstance(document, str) else _after_system(document, record, columns)
    fields = _fields(record, columns.fields)
    # In a file of instruction data, a record may lack its request or its answer.
    if is_exchange(fields) or (not columns.names and fields.keys() - SYSTEM_NAMES):
        if parts := _parts(fields, columns.key):
            return _conversation_of(parts)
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
    system = [(name, text) for name, value in fields.items() if (text := _content_text(value)) and text.strip()]
    return _conversation_of([*system, ("messages", conversation)])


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
        return [_message_of(turn) for turn in value]
    fix = "make it a string" + (f", or name other columns with {key}" if column else "")
    raise Broken(f"holds a value of type {type(value).__name__} in {where}, not text; {fix}")


def _list_in_cell(cell: Any) -> Any:
    """A CSV cell holds a list as JSON, or as pandas prints it. Any other value is returned as it is."""
    if not (isinstance(cell, str) and cell.startswith("[")):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError):
        # NumPy parts the items of an array by line ends.
        return ast.literal_eval(cell.replace("}\n {", "}, {")) if cell.startswith(("[{'", "[['", '[["')) else None
    return None


def _message_of(turn: Any) -> dict[str, str]:
    turn = turn if isinstance(turn, dict) else {}
    role, content = turn.get("role"), turn.get("content")
    if role is None and isinstance(speaker := turn.get("from"), str):
        role, content = _SHAREGPT_ROLES.get(folded(speaker), folded(speaker)), turn.get("value")
    # Reasoning beside a text is left out, as chat templates do with that of earlier turns.
    spoken = [part for part in content if not _is_reasoning(part)] if isinstance(content, list) else None
    said = _content_text(spoken or content)
    has_asides = any(map(turn.get, _CALL_NAMES)) or (
        said is None and (type(content) is list or any(map(turn.get, _REASONING_NAMES)))
    )
    if isinstance(role, str) and (has_asides or (role in _ASIDE_ROLES and content is not None)):
        parts = [*map(turn.get, _REASONING_NAMES), _content_text(content) or content, *map(turn.get, _CALL_NAMES)]
        return {"role": _ASIDE, "content": _written_out(parts)}
    if not isinstance(role, str) or said is None:
        raise Broken("has a message that is not a role with text; give each a `role` and a `content`")
    return {"role": str(role), "content": said}


def _is_reasoning(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in (*_REASONING_NAMES, "redacted_thinking")


def _written_out(part: Any) -> str:
    """Reasoning, a tool's call or its result, as text. Images and sounds have none."""
    if isinstance(part, list):
        return "\n\n".join(filter(None, map(_written_out, part)))
    if not isinstance(part, dict):
        return "" if part is None else str(part)
    if re.search("image|audio|video|file|document|redacted", str(part.get("type"))):
        return ""
    inner = [part[key] for key in ("function", "text", "thinking", "content") if part.get(key)]
    if inner and "type" in part:
        return _written_out(inner[0])
    kept = {key: value for key, value in part.items() if key not in ("id", "type") and value is not None}
    return json.dumps(kept, ensure_ascii=False, default=str)


def _content_text(content: Any) -> str | None:
    """A message's content, which is a text or a list of text parts."""
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        return "".join(part["text"] for part in content)
    return str(content) if isinstance(content, str) else None


def _conversation_of(fields: Sequence[tuple[str, Document]]) -> Conversation:
    """From columns' names and values, in this order. What a list of turns repeats from another column is said once."""
    said = {message["content"] for _, value in fields if isinstance(value, list) for message in value}
    whole: Conversation = []
    for name, value in fields:
        if isinstance(value, list):
            turns = value[len(whole) :] if value[: len(whole)] == whole else value
        else:
            turns = [] if value in said else [{"role": ROLES.get(folded(name), "user"), "content": value}]
        # Many chat templates refuse two turns running from one speaker.
        if whole and turns and whole[-1]["role"] == turns[0]["role"]:
            turns = [turns[0] | {"content": text_of([whole.pop(), turns[0]])}, *turns[1:]]
        whole += turns
    return whole
