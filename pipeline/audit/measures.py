"""Measures of a tokenizer: what it holds, and how well it fits each language."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import combinations

import numpy as np
from scipy.spatial.distance import jensenshannon

from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.tokenizer.statistics import count_lossy, count_tokens, size_in_bytes, token_weights
from tokengraft.pipeline.vocab.editing import unreachable
from tokengraft.pipeline.vocab.spelling import NEVER_IN_UTF8
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_RENYI_ORDER = 2.5
_EXAMPLES = 10
_SCRIPT_NAMES = {"Cjk": "Han", "Ideographic": "Han", "Katakana-Hiragana": "Katakana"}
_NO_SCRIPT = {"Modifier", "Feminine", "Masculine", "Micro", "Mathematical", "Superscript", "Script", "Double-Struck"}


def describe_vocabulary(vocabulary: Vocabulary) -> Json:
    partial = (vocabulary.lengths > 1) & np.array([text is None for text in vocabulary.texts])
    scripts = Counter(script_of(text) for text in vocabulary.texts if text is not None)
    missing = vocabulary.missing_bytes
    return {
        "family": vocabulary.family,
        "vocab_size": len(vocabulary),
        "special_tokens": int(vocabulary.special.sum()),
        "has_chat_template": vocabulary.is_chat,
        "scripts": dict(scripts.most_common()),
        "unreachable": listing(vocabulary, np.flatnonzero(unreachable(vocabulary)).tolist()),
        "partial_utf8": listing(vocabulary, np.flatnonzero(partial).tolist()),
        "missing_bytes": [f"{byte:02X}" for byte in missing],
        "writes_any_text": vocabulary.reads_bytes and set(missing) <= set(NEVER_IN_UTF8),
    }


def measure_fit(vocabulary: Vocabulary, texts: Sequence[str]) -> Json:
    word = _word_pattern(texts)
    encodings = vocabulary.tokenizer.encode_batch(list(texts), add_special_tokens=False)
    ids = np.concatenate([np.array(encoding.ids, np.int64) for encoding in encodings])
    counts = np.bincount(ids[ids != vocabulary.unknown], minlength=len(vocabulary))
    spans = ([found.span() for found in word.finditer(text)] for text in texts)
    weights = [token_weights(vocabulary, *pair) for pair in zip(texts, encodings, strict=True)]
    per_word = np.concatenate(list(map(_tokens_per_word, spans, (encoding.offsets for encoding in encodings), weights)))
    size, counted = size_in_bytes(texts), np.concatenate(weights)
    return {
        "bytes_per_token": round(size / max(1, int(counted.sum())), 3),
        "unknown": round(int(counted[ids == vocabulary.unknown].sum()) / max(1, size), 4),
        "fertility": round(float(per_word.mean()), 3) if len(per_word) else None,
        "whole_words": round(float((per_word == 1).mean()), 4) if len(per_word) else None,
        "renyi_efficiency": round(renyi_efficiency(counts), 4),
        "vocabulary_used": round(float((counts > 0).mean()), 4),
        "lossy_documents": count_lossy(vocabulary, texts),
    }


def token_premiums(vocabulary: Vocabulary, parallel: Mapping[str, Sequence[str]]) -> dict[str, float]:
    """Each language's tokens, as a multiple of the first language's for the same sentences."""
    tokens = {name: count_tokens(vocabulary, sentences) for name, sentences in parallel.items()}
    reference = max(1, next(iter(tokens.values())))
    return {name: round(count / reference, 3) for name, count in tokens.items()}


def compare_languages(vocabulary: Vocabulary, languages: Mapping[str, Sequence[str]]) -> Json:
    """Vocabulary allocation and overlap (Limisiewicz et al., 2023).

    `overlap` holds Jensen-Shannon divergences in bits: 0 for the same tokens as often, and 1 for none in common.
    """
    counts = {
        name: np.bincount(np.concatenate(vocabulary.encode(texts)), minlength=len(vocabulary))
        for name, texts in languages.items()
    }
    counts = {name: own for name, own in counts.items() if own.any()}
    tokens = {name: count_tokens(vocabulary, languages[name]) for name in counts}
    ranks = np.arange(1, len(vocabulary) + 1)
    return {
        "allocation": {
            name: {
                "characters_per_token": round(sum(map(len, languages[name])) / tokens[name], 3),
                "average_rank": round(float(np.sort(own)[::-1] @ ranks / own.sum()), 1),
            }
            for name, own in counts.items()
        },
        "overlap": [
            {"languages": [a, b], "divergence": round(float(jensenshannon(counts[a], counts[b], 2) ** 2), 4)}
            for a, b in combinations(counts, 2)
        ],
    }


def listing(vocabulary: Vocabulary, ids: Sequence[int]) -> Json:
    spread = ids[:: max(1, len(ids) // _EXAMPLES)][:_EXAMPLES]
    return {"count": len(ids), "examples": [vocabulary.label(i) for i in spread]}


def renyi_efficiency(counts: np.ndarray) -> float:
    """The Rényi entropy of the tokens' frequencies, as a share of the most that the vocabulary allows."""
    if not counts.any() or len(counts) < 2:
        return 0.0
    return float(np.log(((counts / counts.sum()) ** _RENYI_ORDER).sum()) / (1 - _RENYI_ORDER) / np.log(len(counts)))


def script_of(text: str) -> str:
    """The script of its letters: `mixed` for several, `none` for digits, punctuation and space."""
    scripts = set(map(_script_of_character, text)) - {""}
    return scripts.pop() if len(scripts) == 1 else "mixed" if scripts else "none"


@cache
def _script_of_character(character: str) -> str:
    # The standard library has no script property, but a letter's name begins with its script.
    if not unicodedata.category(character).startswith(("L", "M")):
        return ""
    name = unicodedata.name(character, "").removeprefix("FULLWIDTH ").removeprefix("HALFWIDTH ")
    script = name.partition(" ")[0].title()
    return "" if script in _NO_SCRIPT or script in ("Combining", "Variation") else _SCRIPT_NAMES.get(script, script)


def _word_pattern(texts: Sequence[str]) -> re.Pattern[str]:
    """A word is a run of letters and marks; Python's own word class leaves marks out."""
    marks = "".join(c for c in sorted(set("".join(texts))) if unicodedata.category(c).startswith("M"))
    return re.compile(rf"[^\W\d_](?:[^\W\d_]|[{marks}\u200c\u200d])*")


def _tokens_per_word(words: list[tuple[int, int]], offsets: list[tuple[int, int]], weights: np.ndarray) -> np.ndarray:
    """What the tokens that overlap each word count for."""
    spans, tokens = np.array(words, np.int64).reshape(-1, 2), np.array(offsets, np.int64).reshape(-1, 2)
    spent = np.concatenate([[0], weights.cumsum()])
    first, end = np.searchsorted(tokens[:, 1], spans[:, 0], "right"), np.searchsorted(tokens[:, 0], spans[:, 1])
    return spent[end] - spent[first]
