"""Comparing what two tokenizers make of a text in transformers, however each cuts it into tokens."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from tokengraft.pipeline.vocab.files import as_vocabulary, with_implied_roles
from tokengraft.pipeline.vocab.loaded import load_tokenizer

Segments = list[tuple[Any, ...]]
"""An input's parts in order: a marker's name or a stretch of text's bytes, then its mask and type id if returned."""


class Loaded:
    """A folder's tokenizer, as AutoTokenizer gives it to a user."""

    def __init__(self, folder: Path) -> None:
        self.tokenizer = load_tokenizer(folder)[0]
        self.vocabulary = with_implied_roles(as_vocabulary(self.tokenizer), folder)
        self.ids: dict[str, int] = self.tokenizer.get_vocab()
        added = self.vocabulary.added.values()
        self.markers: list[str] = [token["content"] for token in added]
        self.special: set[str] = {token["content"] for token in added if token["special"]}
        self.unknown = None if self.vocabulary.unknown is None else self.vocabulary.names[self.vocabulary.unknown]

    @cached_property
    def words(self) -> tuple[str, str]:
        """Two words that this tokenizer can write, whatever its script."""
        vocabulary = self.vocabulary
        texts = (token.decode(errors="replace").strip() for token in vocabulary.tokens)
        words = (word for word in texts if word.isalpha() and word == word.lower() and self.is_plain(word))
        writable = (word for word in words if self._writes(word) and self._writes(f"{word} {word}"))
        first, second, *_ = (*islice(writable, 2), "a", "b")
        return first, second

    def _writes(self, text: str) -> bool:
        return self.vocabulary.decode(self.vocabulary.encode([text])[0]).replace(" ", "") == text.replace(" ", "")

    def is_plain(self, text: str) -> bool:
        """Whether the text spells no special token."""
        return not any(name in text for name in self.special)

    def sample(self, markers: Sequence[str], count: int) -> list[str]:
        """Those with a role, and about `count` of the others: Llama 3 reserves hundreds."""
        with_role = set(self.tokenizer.special_tokens_map.values())
        return list(dict.fromkeys([*(m for m in markers if m in with_role), *markers[:: len(markers) // count + 1]]))

    def pieces(self, text: str) -> list[str]:
        """As a batch, since Code Llama's class takes a single text that spells <FILL_ME> for a gap to fill."""
        (ids,) = self.tokenizer([text], add_special_tokens=False, verbose=False).input_ids
        return [self.vocabulary.names[i] for i in ids]

    def markers_in(self, text: str, markers: Collection[str]) -> list[str]:
        return [name for name in self.pieces(text) if name in markers and name != self.unknown]

    def opens_with_space(self) -> bool:
        return self.vocabulary.tokens[self.ids[self.pieces(self.words[0])[0]]].startswith(b" ")

    def finds_markers(self, text: str, markers: Collection[str]) -> bool:
        found = self.markers_in(text, markers)
        return all(found.count(name) == text.count(name) for name in markers if name in text)

    def reads_space_before(self, marker: str) -> bool:
        word = self.words[0]
        has_space = self.pieces(f"{word} {marker}") != [*self.pieces(word), marker]
        return has_space and not self.tokenizer.split_special_tokens

    def chats(self) -> dict[str, str]:
        """A conversation under each template that accepts it."""
        templates = self.tokenizer.chat_template or {}
        turns = zip(("user", "assistant", "user"), self.words * 2, strict=False)
        messages = [{"role": role, "content": word} for role, word in turns]
        rendered = {}
        for name, template in (templates if isinstance(templates, dict) else {"default": templates}).items():
            with suppress(Exception):  # a template may raise anything, as one that needs tools does
                rendered[name] = self.tokenizer.apply_chat_template(
                    messages, chat_template=template, tokenize=False, add_generation_prompt=True
                )
        return rendered

    def decode(self, names: Sequence[str], skip_special_tokens: bool) -> str:
        return self.tokenizer.decode([self.ids[name] for name in names], skip_special_tokens=skip_special_tokens)

    def compare(
        self, other: "Loaded", markers: Collection[str], exact: bool, *texts: list[str], **options: Any
    ) -> tuple[list[Segments], list[Segments]]:
        """Both tokenizers' segments of a batch. Unless `exact`, any stretch of text is like any other."""
        sides = [(side, side.tokenizer(*texts, verbose=False, **options)) for side in (self, other)]
        unknown = {self.unknown, other.unknown}
        used = {side.vocabulary.names[i] for side, batch in sides for ids in batch["input_ids"] for i in ids}
        # The other may have gained the bytes and characters that this one drops.
        exact = exact and not unknown & used and self._keeps("".join(text for part in texts for text in part), other)
        named = (set(markers) - unknown) & used
        ours, theirs = ([side._segments(row, named, exact) for row in _rows(batch)] for side, batch in sides)
        return ours, theirs

    def _keeps(self, text: str, other: "Loaded") -> bool:
        spelled = set(self.vocabulary.spelling.to_name(text.encode()))
        return not any(name in other.ids and name not in self.ids for name in spelled)

    def _segments(self, columns: Sequence[Sequence[int]], markers: Collection[str], exact: bool) -> Segments:
        names, tokens = self.vocabulary.names, self.vocabulary.tokens
        has_mask = "attention_mask" in self.tokenizer.model_input_names
        segments: Segments = []
        for (is_marker, *rest), run in groupby(zip(*columns, strict=True), lambda t: (names[t[0]] in markers, *t[1:])):
            ids = [token[0] for token in run]
            text = b"".join(tokens[i] for i in ids)
            if is_marker:  # how much padding there is depends on how the longest text is cut
                is_padding = rest[0] == 0 if has_mask else self.tokenizer.pad_token_id in ids
                segments += [(names[i], *rest) for i in (dict.fromkeys(ids) if is_padding else ids)]
            elif exact or text.strip():
                segments.append((text if exact else b"text", *rest))
        return segments


def _rows(batch: Any) -> Iterator[tuple[list[int], ...]]:
    """Each input's ids, then its mask and type ids where the batch has them."""
    return zip(batch["input_ids"], *(batch[key] for key in sorted(batch) if key != "input_ids"), strict=True)
