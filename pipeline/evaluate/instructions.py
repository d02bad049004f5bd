"""Instructions for a chat model, each with a check of the reply."""

import json
import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import Any

import regex

from tokengraft.pipeline.evaluate.wordings import WORDINGS
from tokengraft.pipeline.system.json_files import Json

ENGLISH_TEXT = [
    "The ferry leaves before sunrise on weekdays",
    "Our neighbour repairs bicycles in his garage",
    "Heavy traffic delayed the morning delivery",
    "She painted the kitchen ceiling last autumn",
    "Several students borrowed the same dictionary",
]
TOOLS: list[Json] = [
    {
        "type": "function",
        "function": {
            "name": "get_weather",
            "description": "The current weather in a city.",
            "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
        },
    }
]
_CITIES = (
    ("Lisbon", "Nairobi", "Osaka", "Denver"),
    ("Quito", "Tallinn", "Perth", "Accra"),
    ("Hanoi", "Calgary", "Naples", "Muscat"),
    ("Lima", "Bergen", "Dakar", "Busan"),
)
_WORD = regex.compile(r"\p{L}[\p{L}\p{M}]{4,11}")
_PHRASE = regex.compile(r"(?<!\S)(?:\p{L}[\p{L}\p{M}]{0,13} ){4}\p{L}[\p{L}\p{M}]{2,13}(?![\p{L}\p{M}])")
_PHRASE_CHARACTERS = 16


@dataclass(frozen=True)
class Instruction:
    kind: str
    text: str
    is_followed: Callable[[str], bool]


def instructions(language: str | None, texts: Sequence[str], count: int, seed: int = 0) -> list[Instruction]:
    """They quote `texts`. A language that has no wording gets the English one."""
    wording = WORDINGS.get(re.split("[-_]", (language or "").lower())[0], WORDINGS["en"])
    draw, made = random.Random(seed), []
    words = [word for text in texts for word in _WORD.findall(text)] or ["window"]
    phrases = [phrase for text in texts for phrase in _PHRASE.findall(text)]
    phrases = phrases or [" ".join(text.split())[:_PHRASE_CHARACTERS].strip() for text in texts]
    for kind in islice(cycle(wording), count):
        word, phrase, a, b = draw.choice(words), draw.choice(phrases), draw.randint(2, 4), draw.randint(5, 14)
        checks: dict[str, Callable[[str], bool]] = {
            "word": partial(_holds, word),
            "phrase": partial(_holds, phrase),
            "count": partial(_lists, a),
            "sum": partial(_holds, str(a + b)),
            "json": partial(_has_object, {"name": word}),
        }
        made.append(Instruction(kind, wording[kind].format(word=word, phrase=phrase, a=a, b=b), checks[kind]))
    return made


def tool_requests(seed: int = 0) -> list[Instruction]:
    cities = _CITIES[seed % len(_CITIES)]
    return [Instruction("tool", f"What is the weather in {city}?", partial(_calls_tool, city)) for city in cities]


def _holds(wanted: str, reply: str) -> bool:
    return bool(re.search(rf"(?<![0-9A-Za-z]){re.escape(wanted)}(?![0-9A-Za-z])", reply))


def _lists(count: int, reply: str) -> bool:
    return list(map(int, re.findall(r"(?m)^\s*(\d{1,3})[.)]", reply))) == list(range(1, count + 1))


def _has_object(wanted: Json, reply: str) -> bool:
    return any(wanted.items() <= found.items() for found in _objects(reply))


def _calls_tool(city: str, reply: str) -> bool:
    return any(found.get("name") == "get_weather" and city in str(found) for found in _objects(reply))


def _objects(reply: str) -> Iterator[dict[str, Any]]:
    for brace in re.finditer("{", reply):
        try:
            yield json.JSONDecoder().raw_decode(reply, brace.start())[0]
        except ValueError:
            continue
