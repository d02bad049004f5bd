"""How often a language uses each of the source's tokens, beyond the text at hand.

A corpus lacks most words of other domains. The source's ranks say how common a token was over all its languages, and
the corpus says which scripts, shapes and runs of letters belong to this one.
"""

import re
import unicodedata
from collections.abc import Iterator

import numpy as np
from scipy import sparse

from tokengraft.pipeline.vocab.vocabulary import Vocabulary

BEYOND = 0.1
"""The share of a language's text that is taken to be unlike the corpus, however large that is."""
_LONGEST_GRAM = 4
# Every language borrows names in Latin letters, and writes emoji.
_LEAST_ASCII, _LEAST_SYMBOLS = 0.05, 0.02
_ZIPF_OFFSET = 256
_SCALINGS = 12
_PARTS = 10
# The first bytes of emoji, and of arrows, dingbats and the like.
_SYMBOL_STARTS = (b"\xf0\x9f", b"\xe2")


def script_of(character: str) -> str:
    """Empty for digits, punctuation and symbols."""
    if unicodedata.category(character)[0] not in "LM":
        return ""
    return unicodedata.name(character, "").partition(" ")[0].replace("VARIATION", "")  # that one follows an emoji


class Prior:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary, self.ranked = vocabulary, _ranked(vocabulary)
        joined = b"\0".join(token.replace(b"\0", b"\1") for token in vocabulary.tokens).decode(errors="surrogateescape")
        of_token = np.unique(np.array(_shapes(joined), object), return_inverse=True)[1]
        is_shape = sparse.csr_array((np.ones(len(of_token)), (np.arange(len(of_token)), of_token)))
        self.features = [is_shape, *_grams(joined.lower())]
        is_word = np.array([token.strip().isalpha() for token in vocabulary.tokens])
        is_symbol = np.array([token.strip().startswith(_SYMBOL_STARTS) for token in vocabulary.tokens])
        self.floors = ((is_word, _LEAST_ASCII), (is_symbol, _LEAST_SYMBOLS))

    def language(self, counts: np.ndarray) -> np.ndarray:
        """Each token's share of general text in the language that was counted.

        Only whether a token occurs is used, which depends far less on the domain than how often. Feature by feature,
        a token's rate is scaled by how many tokens with that feature occur, over how many were expected to.
        """
        seen, rates = (counts > 0) & (self.ranked > 0), self.ranked.copy()
        if not seen.any():
            return rates
        for _ in range(_SCALINGS):
            rates *= seen.sum() / -np.expm1(-rates).sum()
        for has in self.features:
            lifts = np.log((has.T @ seen + 1) / (has.T @ -np.expm1(-rates) + 1))
            rates *= np.exp(has @ lifts / has.sum(1).clip(min=1))
        rates /= rates.sum()
        for members, least in self.floors:
            if (own := self.ranked * members).any():
                rates += max(0, least - rates @ members) * own / own.sum()
        return rates / rates.sum()

    def shares(self, stream: np.ndarray) -> np.ndarray:
        """Each token's share of the text that the model will meet, from a sample's ids.

        Tokens that the sample lacks get the share that those in just one part of it have, after Good and Turing.
        """
        parts = np.stack([np.bincount(part, minlength=len(self.ranked)) for part in np.array_split(stream, _PARTS)])
        own = parts.sum(0) / max(1, len(stream))
        general, missed = self.language(own), own[np.count_nonzero(parts, 0) == 1].sum() * (1 - 1 / _PARTS)
        lacking = general * (own == 0)
        alike = (1 - missed) * own + missed * lacking / max(lacking.sum(), 1e-12)
        return (1 - BEYOND) * alike + BEYOND * general


def _ranked(vocabulary: Vocabulary) -> np.ndarray:
    """A Unigram model has its probabilities. Other families number their tokens from the commonest, and Zipf's law
    turns that into one."""
    model, shares = vocabulary.definition["model"], 1 / (_ZIPF_OFFSET + np.arange(len(vocabulary)))
    if model["type"] == "Unigram":
        scores = np.array([score for _, score in model["vocab"]])
        shares[: len(scores)] = np.exp(np.where(scores < 0, scores, scores.min()))  # 0 marks a piece that was listed
    shares[list(vocabulary.added)] = 0
    shares *= vocabulary.lengths > 0
    return shares / shares.sum()


def _shapes(joined: str) -> list[str]:
    """Each token as its runs of one script and case, or of digits, spaces or punctuation."""
    classes: dict[tuple[str, str], str] = {}
    table = {
        ord(character): classes.setdefault((script_of(character), _category(character)), character)
        for character in sorted(set(joined) - {"\0"})
    }
    return re.sub(r"([^\0])\1+", r"\1", joined.translate(table)).split("\0")


def _category(character: str) -> str:
    category = unicodedata.category(character)
    return category if category in ("Lu", "So") else category[0].replace("M", "L").replace("S", "P")


def _grams(joined: str) -> Iterator[sparse.csr_array]:
    """For each length, tokens × runs of characters."""
    codes = np.frombuffer(joined.encode("utf-32-le", "surrogatepass"), np.uint32).astype(np.uint64)
    owners, hashes, is_whole = np.cumsum(codes == 0), np.zeros_like(codes), np.ones(len(codes), bool)
    for skipped in range(_LONGEST_GRAM):
        following = np.pad(codes, (0, skipped))[skipped:]
        hashes, is_whole = hashes * np.uint64(1_114_117) + following, is_whole & (following > 0)
        distinct, grams = np.unique(hashes[is_whole], return_inverse=True)
        yield sparse.csr_array((np.ones(len(grams)), (owners[is_whole], grams)), (owners[-1] + 1, len(distinct)))
