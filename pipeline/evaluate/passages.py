"""The text that every model is scored on, chosen by bytes so that it does not depend on a tokenizer."""

import re
from collections.abc import Sequence
from typing import TypeVar

Item = TypeVar("Item")

PASSAGE_BYTES = 1000
_SENTENCE_END = re.compile(r"[.!?।]\s+|[。！？\n]\s*")


def evenly(items: Sequence[Item], count: int) -> list[Item]:
    count = min(count, len(items))
    return [items[i * len(items) // count] for i in range(count)]


def opening(text: str, size: int) -> str:
    return text.encode()[:size].decode(errors="ignore")


def choose_passages(documents: Sequence[str], count: int | str, size: int = PASSAGE_BYTES) -> list[str]:
    """The openings of evenly spaced documents; for `all`, every document whole, in consecutive passages."""
    if isinstance(count, int):
        return [_first_passage(document.strip(), size) for document in evenly(documents, count)]
    passages = []
    for document in documents:
        rest = document.strip()
        while rest:
            passages.append(_first_passage(rest[: size + 1], size) or rest[: len(rest) - len(rest.lstrip())][:size])
            rest = rest[len(passages[-1]) :]
    return passages


def passages_across(document: str, most: int) -> list[str]:
    """Its opening, and others at even steps after it, each from the start of a sentence if one is near."""
    text = document.strip()
    count = min(most, max(1, int(len(text.encode()) / PASSAGE_BYTES + 0.8)))
    passages: list[str] = []
    end = 0
    for place in (i * len(text) // count for i in range(count)):
        if place := max(place, end):
            near = place + len(passages[-1]) // 4
            sentence = _SENTENCE_END.search(text, place, near)
            place = sentence.end() if sentence else text.find(" ", place, near) + 1 or place
        if passage := _first_passage(text[place : place + 2 * PASSAGE_BYTES].lstrip(), PASSAGE_BYTES):
            passages.append(passage)
            end = place + len(passage)
    return passages


def _first_passage(text: str, size: int) -> str:
    """Cut at a space, if there is one near the end."""
    passage = opening(text, size)
    space = passage.rfind(" ")
    if len(passage) < len(text) and space > 0.9 * len(passage):
        passage = passage[:space]
    return passage.rstrip()


def halves(passage: str) -> tuple[str, str]:
    """Cut before a space, if there is one near the middle."""
    middle = len(passage) // 2
    space = passage.rfind(" ", middle // 2, middle + 1)
    prompt = passage[: space if space > 0 else middle].rstrip()
    return prompt, passage[len(prompt) :]
