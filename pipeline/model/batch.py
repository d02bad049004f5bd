"""Inputs as tensors, with each token's word, so that two tokenizations of them can be compared word by word."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import regex
import torch
from torch import Tensor

from tokengraft.pipeline.vocab.vocabulary import Vocabulary

# In a script without spaces, each letter counts as a word.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"[^\W{_UNSPACED}]+|\S\p{{M}}*")


class Input(NamedTuple):
    text: str
    pair: str | None = None
    reply: str | None = None
    """What a decoder is to score."""
    words: list[tuple[int, int]] | None = None
    """Where a labelled file says that the words of `text` are."""

    @property
    def size(self) -> int:
        return len((self.text + (self.pair or "")).encode())


def word_spans(text: str) -> list[tuple[int, int]]:
    return [match.span() for match in _WORD.finditer(text)]


@dataclass(frozen=True)
class Batch:
    ids: Tensor
    mask: Tensor
    types: Tensor
    words: Tensor
    """Inputs × words × tokens: which tokens spell each word of the text, and then of its pair."""

    @classmethod
    def of(cls, inputs: Sequence[Input], vocabulary: Vocabulary, limit: int, pad: int, device: torch.device) -> "Batch":
        vocabulary.tokenizer.enable_truncation(limit, direction=vocabulary.options.get("truncation_side", "right"))
        try:
            encodings = vocabulary.tokenizer.encode_batch([one.text if one.pair is None else one[:2] for one in inputs])
        finally:
            vocabulary.tokenizer.no_truncation()
        spans = [
            np.array(
                [(0, *span) for span in one.words or word_spans(one.text)]
                + [(1, *span) for span in word_spans(one.pair or "")]
            ).reshape(-1, 3)
            for one in inputs
        ]
        length = max(1, *map(len, encodings))
        words = np.zeros((len(inputs), max(1, *map(len, spans)), length), bool)
        for row, (side, start, end), encoding in zip(
            words, (own.T[..., None] for own in spans), encodings, strict=True
        ):
            sides = np.array([-1 if which is None else which for which in encoding.sequence_ids])
            begins, ends = np.array(encoding.offsets).reshape(-1, 2).T
            row[: len(side), : len(sides)] = (side == sides) & (begins < end) & (ends > start)
            encoding.pad(length, pad_id=pad)
        columns = ([getattr(one, key) for one in encodings] for key in ("ids", "attention_mask", "type_ids"))
        return cls(*(torch.tensor(part, device=device) for part in (*columns, words)))

    @property
    def is_read(self) -> Tensor:
        """Inputs × words. A word may be cut off, or be dropped by a normalizer."""
        return self.words.any(2)

    def means(self, values: Tensor) -> Tensor:
        """Of inputs × tokens × width, over each word's tokens."""
        words = self.words.to(values.device, torch.float32)
        return words / words.sum(2, keepdim=True).clamp(min=1) @ values.float()

    def at_edge(self, values: Tensor, last: bool = False) -> Tensor:
        """Of inputs × tokens × width, at each word's first token or its last."""
        words = self.words.to(values.device, torch.uint8)
        places = words.shape[2] - 1 - words.flip(2).argmax(2) if last else words.argmax(2)
        return values.float().take_along_dim(places[..., None], 1)
