"""How each tokenizer family spells bytes. No other module knows about Ġ, ▁, ## or <0x0A>."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tokengraft.pipeline.system.files import Json

# Byte-level tokenizers write printable Latin-1 bytes as themselves and number the others from U+0100.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_BYTE_TO_CHARACTER = {byte: 0x100 + i for i, byte in enumerate(b for b in range(256) if b not in _PRINTABLE)}
_CHARACTER_TO_BYTE = {character: byte for byte, character in _BYTE_TO_CHARACTER.items()}
NEVER_IN_UTF8 = (0xC0, 0xC1, *range(0xF5, 0x100))
_FALLBACK = re.compile(r"<0x[0-9A-F]{2}>")


def components(part: Any) -> Iterator[Json]:
    """Every component in a part of tokenizer.json, however deeply its sequences nest."""
    if isinstance(part, dict) and "type" in part:
        yield part
    if isinstance(part, dict | list):
        for child in part.values() if isinstance(part, dict) else part:
            yield from components(child)


def adds_space(pretokenizer: Json | None) -> bool:
    """Whether a byte-level pre-tokenizer puts a space before each text, as `add_prefix_space` asks."""
    return any(part.get("add_prefix_space") or part.get("replacement") == " " for part in components(pretokenizer))


def family_of(definition: Json) -> str:
    """The name that messages use for this kind of tokenizer.json."""
    model = definition["model"]
    # Early files do not name their model's type.
    kind = model.get("type") or (
        "BPE" if "merges" in model else "WordPiece" if "continuing_subword_prefix" in model else "Unigram"
    )
    if kind != "BPE":
        return kind
    spelling = Spelling.of(definition)
    if spelling.continuation_prefix or spelling.word_end_suffix:
        return "word-marked BPE"
    return "byte-level BPE" if spelling.byte_level else "SentencePiece BPE"


@dataclass(frozen=True)
class Spelling:
    byte_level: bool
    continuation_prefix: str
    word_end_suffix: str

    @classmethod
    def of(cls, definition: Json) -> "Spelling":
        kinds = {part["type"] for part in components([definition.get("pre_tokenizer"), definition.get("decoder")])}
        model = definition["model"]
        return cls(
            "ByteLevel" in kinds, model.get("continuing_subword_prefix") or "", model.get("end_of_word_suffix") or ""
        )

    def is_fallback(self, name: str) -> bool:
        return not self.byte_level and _FALLBACK.fullmatch(name) is not None

    def to_bytes(self, name: str) -> bytes:
        if self.is_fallback(name):
            return bytes([int(name[3:5], 16)])
        if self.word_end_suffix and name.endswith(self.word_end_suffix):
            name = name.removesuffix(self.word_end_suffix) + " "
        if self.continuation_prefix:
            continues = name.startswith(self.continuation_prefix) and name != self.continuation_prefix
            name = name.removeprefix(self.continuation_prefix) if continues else " " + name
        if not self.byte_level:
            return name.replace("▁", " ").encode()
        try:
            return name.translate(_CHARACTER_TO_BYTE).encode("latin-1")
        except UnicodeEncodeError:  # a marker stored as plain text among byte-level tokens
            return name.encode()

    def to_name(self, raw: bytes) -> str:
        """The bytes as this family's model reads them; a family that reads characters loses partial ones."""
        prefix = suffix = ""
        if self.continuation_prefix:
            prefix, raw = ("", raw[1:]) if raw.startswith(b" ") else (self.continuation_prefix, raw)
        if self.word_end_suffix and raw.endswith(b" "):
            suffix, raw = self.word_end_suffix, raw[:-1]
        if self.byte_level:
            return prefix + raw.decode("latin-1").translate(_BYTE_TO_CHARACTER) + suffix
        return prefix + raw.decode(errors="ignore").replace(" ", "▁") + suffix

    def joined(self, left: str, right: str) -> str:
        """The name that merging these two makes."""
        return left + right.removeprefix(self.continuation_prefix)

    def letters(self, word: str) -> list[str]:
        """The names of a pre-token's characters, before any merge."""
        names = [word[:1], *(self.continuation_prefix + character for character in word[1:])]
        return [*names[:-1], names[-1] + self.word_end_suffix]

    def bare(self, name: str) -> str:
        """Without the marks of its place in a word."""
        return name.removeprefix(self.continuation_prefix).removesuffix(self.word_end_suffix) or name

    def byte_name(self, byte: int) -> str:
        """The name of the token for one byte."""
        return chr(byte).translate(_BYTE_TO_CHARACTER) if self.byte_level else f"<0x{byte:02X}>"


BYTE_LEVEL = Spelling(True, "", "")
