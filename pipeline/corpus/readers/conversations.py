"""Conversations, from lists of turns and from the fields of instruction data."""

import ast
import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import cycle
from typing import Any

from tokengraft.pipeline.corpus.readers.records import Broken, folded
from tokengraft.pipeline.vocab.chat import Conversation

CONVERSATION_NAMES = ("messages", "conversations", "conversation")
SYSTEM_NAMES = ("system", "system_prompt", "system_message")
REQUEST_NAMES = ("instruction", "prompt", "context", "input", "inputs", "question", "query", "problem", "user", "human")
ANSWER_NAMES = (
    *("output", "outputs", "response", "completion", "solution", "answer", "answers", "assistant"),
    *("generation", "target", "targets", "chosen", "instances"),
)
ROLES = (
    dict.fromkeys(SYSTEM_NAMES, "system")
    | dict.fromkeys(("history", *REQUEST_NAMES), "user")
    | dict.fromkeys(ANSWER_NAMES, "assistant")
)
"""The fields of instruction data in the order in which they are said, each with its speaker."""
_SHAREGPT_ROLES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bing", "bard"), "assistant")
_REASONING_NAMES = ("reasoning_content", "reasoning", "thinking")
_CALL_NAMES = ("refusal", "tool_calls", "function_call")
_ASIDE = "tool"
_ASIDE_ROLES = (_ASIDE, "function", "ipython", "observation", "function_call", "function_response", "tool_call")

Document = str | Conversation


def is_exchange(fields: Collection[str]) -> bool:
    """Whether these folded names include a request and an answer."""
    return any(name in fields for name in REQUEST_NAMES) and any(name in fields for name in ANSWER_NAMES)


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


def message_of(turn: Any) -> dict[str, str]:
    turn = turn if isinstance(turn, dict) else {}
    role, content = turn.get("role"), turn.get("content")
    if role is None and isinstance(speaker := turn.get("from"), str):
        role, content = _SHAREGPT_ROLES.get(folded(speaker), folded(speaker)), turn.get("value")
    # Reasoning beside a text is left out, as chat templates do with that of earlier turns.
    spoken = [part for part in content if not _is_reasoning(part)] if isinstance(content, list) else None
    said = content_text(spoken or content)
    has_asides = any(map(turn.get, _CALL_NAMES)) or (
        said is None and (type(content) is list or any(map(turn.get, _REASONING_NAMES)))
    )
    if isinstance(role, str) and (has_asides or (role in _ASIDE_ROLES and content is not None)):
        parts = [*map(turn.get, _REASONING_NAMES), content_text(content) or content, *map(turn.get, _CALL_NAMES)]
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


def as_trained_on(document: Document) -> Document:
    """Each chat template has its own form for tools, or none, so such a conversation is plain text."""
    is_plain = isinstance(document, list) and any(message["role"] == _ASIDE for message in document)
    return text_of(document) if is_plain else document


def content_text(content: Any) -> str | None:
    """A message's content, which is a text or a list of text parts."""
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        return "".join(part["text"] for part in content)
    return str(content) if isinstance(content, str) else None


def conversation_of(fields: Sequence[tuple[str, Document]]) -> Conversation:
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


def text_of(document: Document) -> str:
    """A conversation's text is what was said, without roles or any template's markers."""
    return document if isinstance(document, str) else "\n\n".join(message["content"] for message in document)
