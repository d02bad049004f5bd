"""Tokens and corpus text as a reader should see them. HTML escaping is left to the templates."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import regex

from tokengraft.pipeline.vocab.vocabulary import Vocabulary

# tokens.js spells a search the same way.
_BLANKS = {" ": "␣", "\n": "⏎", "\t": "⇥"}
_UNSEEN = {"Cc", "Cf", "Cs", "Zs", "Zl", "Zp"}
# Controls, and the marks that reorder the text around them. Joiners stay: Persian and Indic spelling needs them.
_DISRUPTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_STRAY_BYTES = range(0xDC80, 0xDD00)  # as surrogateescape decodes them


def _code(character: str) -> str:
    return f"⟨{ord(character) - 0xDC00:02X}⟩" if ord(character) in _STRAY_BYTES else f"⟨U+{ord(character):04X}⟩"


def readable(text: str) -> str:
    """Running text, which can then neither hide nor reorder what stands beside it."""
    return _DISRUPTIVE.sub(lambda match: _code(match[0]), text)


def token_label(raw: bytes) -> str:
    """A token by itself, with every byte visible."""
    text = raw.decode(errors="surrogateescape").replace(" ", _BLANKS[" "])
    if not text.isprintable():
        text = "".join(_BLANKS.get(c) or (_code(c) if unicodedata.category(c) in _UNSEEN else c) for c in text)
    return "◌" + text if text and unicodedata.category(text[0]).startswith("M") else text


def _bytes_of(vocabulary: Vocabulary, i: int) -> bytes:
    return vocabulary.names[i].encode() if vocabulary.special[i] else vocabulary.tokens[i]


def labels_of(vocabulary: Vocabulary, ids: Sequence[int]) -> list[str]:
    return [token_label(_bytes_of(vocabulary, i)) for i in ids]


@dataclass
class Stretch:
    """Text that cannot be cut without breaking a character or a cluster, and the tokens that spell it."""

    first: int
    """The place of its first token in the sentence."""
    tokens: list[bytes]

    @property
    def text(self) -> str:
        return b"".join(self.tokens).decode(errors="surrogateescape")

    @property
    def labels(self) -> list[str]:
        return [token_label(token) for token in self.tokens]


def stretches(vocabulary: Vocabulary, text: str) -> list[Stretch]:
    tokens = [_bytes_of(vocabulary, i) for i in vocabulary.encode([text])[0]]
    clusters = regex.findall(r"\X", b"".join(tokens).decode(errors="surrogateescape"))
    cuts = {0, *accumulate(len(cluster.encode(errors="surrogateescape")) for cluster in clusters)}
    found: list[Stretch] = []
    for place, (token, end) in enumerate(zip(tokens, accumulate(map(len, tokens)), strict=True)):
        if token and end - len(token) in cuts:
            found.append(Stretch(place, [token]))
        elif token:
            found[-1].tokens.append(token)
    return found
