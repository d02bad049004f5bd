"""Tokens and corpus text as a reader should see them. HTML escaping is left to the templates."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from tokengraft.pipeline.vocab.vocabulary import Vocabulary

# tokens.js spells a search the same way.
_BLANKS = {" ": "␣", "\n": "⏎", "\t": "⇥"}
_UNSEEN = {"Cc", "Cf", "Cs", "Zs", "Zl", "Zp"}
# Controls, and the marks that reorder the text around them. Joiners stay: Persian and Indic spelling needs them.
_DISRUPTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_STRAY_BYTES = range(0xDC80, 0xDD00)  # as surrogateescape decodes them
_JOINERS = "\u200c\u200d"
_VIRAMA = 9


def _code(character: str) -> str:
    return f"⟨{ord(character) - 0xDC00:02X}⟩" if ord(character) in _STRAY_BYTES else f"⟨U+{ord(character):04X}⟩"


def readable(text: str) -> str:
    """Running text, which can then neither hide nor reorder what stands beside it."""
    return _DISRUPTIVE.sub(lambda match: _code(match[0]), text)


def _is_mark(character: str) -> bool:
    return unicodedata.category(character).startswith("M")


def token_label(raw: bytes) -> str:
    """A token by itself, with every byte visible."""
    text = raw.decode(errors="surrogateescape").replace(" ", _BLANKS[" "])
    if not text.isprintable():
        text = "".join(_BLANKS.get(c) or (_code(c) if unicodedata.category(c) in _UNSEEN else c) for c in text)
    return "◌" + text if text and _is_mark(text[0]) else text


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

    def needs(self, token: bytes) -> bool:
        last, following = self.text[-1:], token.decode(errors="ignore")[:1]
        if not last or 0x80 <= token[0] < 0xC0:  # the rest of a character
            return True
        is_joined = last in _JOINERS or unicodedata.combining(last) == _VIRAMA
        return bool(following) and (_is_mark(following) or following in _JOINERS or (is_joined and following.isalpha()))


def stretches(vocabulary: Vocabulary, text: str) -> list[Stretch]:
    tokens = [_bytes_of(vocabulary, i) for i in vocabulary.encode([text])[0]]
    found = [Stretch(place, [token]) for place, token in enumerate(tokens) if token]
    # Twice: whether bytes are a combining mark shows only once they are whole characters.
    for _ in range(2):
        parts, found = found, []
        for part in parts:
            if found and found[-1].needs(b"".join(part.tokens)):
                found[-1].tokens += part.tokens
            else:
                found.append(part)
    return found
