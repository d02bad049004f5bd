"""Tokenized sentences regrouped into words."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tokengraft.pipeline.vocab.links import Links, positions_in
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

# The first bytes of scripts that put no spaces between words: Thai to Tibetan, Myanmar, Khmer, kana and Han.
_UNSPACED = re.compile(rb"\xe0[\xb8-\xbf]|\xe1[\x80-\x82\x9e\x9f]|[\xe3-\xe9]")


@dataclass(frozen=True)
class Words:
    sentences: Links
    """The words of each sentence, in order."""
    spellings: Links
    """The tokens of each distinct word, in order."""


def split_words(vocabulary: Vocabulary, sentences: Sequence[str]) -> Words:
    """A word is a run of tokens that are letters. Where a script has no spaces, each token is a word."""
    encoded = Links.from_lists([ids.tolist() for ids in vocabulary.encode(sentences)], len(vocabulary))
    ids = encoded.sources
    opens, closes, mid_character = np.array([_edges(token) for token in vocabulary.tokens]).T
    begins = (opens[ids] | np.roll(closes[ids], 1)) & ~mid_character[ids] | (encoded.positions == 0)
    starts = np.flatnonzero(begins)
    lengths = np.diff(starts, append=len(ids))

    # Equal words are found by a 64-bit hash of their tokens and the tokens' places.
    random = np.random.default_rng(0)
    by_token, by_place = (
        random.integers(2**64, size=size, dtype=np.uint64) for size in (len(vocabulary), lengths.max(initial=0))
    )
    hashes = np.add.reduceat(by_token[ids] * (by_place[positions_in(lengths)] | 1), starts)
    _, examples, words = np.unique(hashes, return_index=True, return_inverse=True)

    sizes = lengths[examples]
    tokens = ids[starts[examples].repeat(sizes) + positions_in(sizes)]
    return Words(
        Links.from_entries(encoded.targets[starts], words, np.ones(len(words)), (len(sentences), len(sizes))),
        Links(np.concatenate([[0], sizes.cumsum()]), tokens, np.ones(len(tokens), np.float32), len(vocabulary)),
    )


def _edges(token: bytes) -> tuple[bool, bool, bool]:
    """Whether a word must begin at this token, whether one must end with it, and whether it starts mid-character."""
    text = token.decode(errors="replace") or " "
    opens = not _in_word(text[0]) or _UNSPACED.match(token) is not None
    # A lone space belongs to the word that follows it.
    return opens, token != b" " and not _in_word(text[-1]), b"\x80" <= token[:1] < b"\xc0"


def _in_word(character: str) -> bool:
    return character == "\ufffd" or unicodedata.category(character)[0] in "LMN"
