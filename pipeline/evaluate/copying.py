"""Strings that a model should copy exactly. New merges cut them in ways that it has never seen."""

import random
from collections.abc import Sequence

import regex

_TASK = "Original: {}\nCopy:"
# They teach a base model the task.
_EXAMPLES = "".join(f"{_TASK.format(text)} {text}\n" for text in ("Tilda Brennholt", "58,203.17", "queue.pop_left(n)"))
_EACH = 8
_WORD = regex.compile(r"\p{L}[\p{L}\p{M}]{4,8}")
_CODE = ("{}_{}[{}]", "self.{}.{}({})", "{}/{}-{}.json", "--{}-{}={}")
_IDENTIFIERS = ("index", "buffer", "render", "parse", "width", "token", "server", "cache", "item", "offset")


def strings_to_copy(texts: Sequence[str], seed: int = 0) -> list[tuple[str, str]]:
    """Each a kind and a string. Names are spliced from the text's words, so they hold its tokens in a new order."""
    draw = random.Random(seed)
    words = [word.lower() for text in texts for word in _WORD.findall(text)] or list(_IDENTIFIERS)
    made = []
    for i in range(_EACH):
        first, second = draw.choices(words, k=2)
        made += [
            ("numbers", f"{draw.randrange(10**3, 10**8):{',' * (i % 2)}}.{draw.randrange(100)}"),
            ("names", (first[:4] + second[1:]).capitalize()),
            ("code", _CODE[i % len(_CODE)].format(*draw.sample(_IDENTIFIERS, 2), draw.randrange(100))),
        ]
    return made


def copy_prompt(text: str) -> str:
    return _EXAMPLES + _TASK.format(text)
