"""How well a tokenizer fits a text, and what it charges for the same meaning in several languages."""

import re
import unicodedata
from collections.abc import Mapping, Sequence

import numpy as np

from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.tokenizer.statistics import bytes_per_token, count_lossy
from tokengraft.pipeline.tokenizer.unknown import count_tokens, token_costs, unknown_share
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

RENYI_ORDER = 2.5


def measure_fit(vocabulary: Vocabulary, texts: Sequence[str]) -> Json:
    word = _word_pattern(texts)
    encodings = vocabulary.tokenizer.encode_batch(list(texts), add_special_tokens=False)
    ids = np.concatenate([np.array(encoding.ids, np.int64) for encoding in encodings])
    counts = np.bincount(ids[ids != vocabulary.unknown], minlength=len(vocabulary))
    spans = ([found.span() for found in word.finditer(text)] for text in texts)
    offsets, costs = (encoding.offsets for encoding in encodings), (token_costs(vocabulary, text) for text in texts)
    per_word = np.concatenate(list(map(_tokens_per_word, spans, offsets, costs)))
    return {
        "bytes_per_token": round(bytes_per_token(vocabulary, texts), 3),
        "unknown": round(unknown_share(vocabulary, texts), 4),
        "fertility": round(float(per_word.mean()), 3) if len(per_word) else None,
        "whole_words": round(float((per_word == 1).mean()), 4) if len(per_word) else None,
        "renyi_efficiency": round(renyi_efficiency(counts), 4),
        "vocabulary_used": round(float((counts > 0).mean()), 4),
        "lossy_documents": count_lossy(vocabulary, texts),
    }


def renyi_efficiency(counts: np.ndarray) -> float:
    """The Rényi entropy of the tokens' frequencies, as a share of the most that the vocabulary allows."""
    if not counts.any() or len(counts) < 2:
        return 0.0
    return float(np.log(((counts / counts.sum()) ** RENYI_ORDER).sum()) / (1 - RENYI_ORDER) / np.log(len(counts)))


def token_premiums(vocabulary: Vocabulary, parallel: Mapping[str, Sequence[str]]) -> dict[str, float]:
    """Each language's tokens, as a multiple of the first language's for the same sentences."""
    tokens = {name: count_tokens(vocabulary, sentences) for name, sentences in parallel.items()}
    reference = max(1, next(iter(tokens.values())))
    return {name: round(count / reference, 3) for name, count in tokens.items()}


def _word_pattern(texts: Sequence[str]) -> re.Pattern[str]:
    """A word is a run of letters and marks; Python's own word class leaves marks out."""
    marks = "".join(c for c in sorted(set("".join(texts))) if unicodedata.category(c).startswith("M"))
    return re.compile(rf"[^\W\d_](?:[^\W\d_]|[{marks}\u200c\u200d])*")


def _tokens_per_word(words: list[tuple[int, int]], offsets: list[tuple[int, int]], costs: np.ndarray) -> np.ndarray:
    """The cost of the tokens that overlap each word."""
    spans, tokens = np.array(words, np.int64).reshape(-1, 2), np.array(offsets, np.int64).reshape(-1, 2)
    spent = np.concatenate([[0], costs.cumsum()])
    first, end = np.searchsorted(tokens[:, 1], spans[:, 0], "right"), np.searchsorted(tokens[:, 0], spans[:, 1])
    return spent[end] - spent[first]
