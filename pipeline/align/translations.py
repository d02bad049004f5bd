"""TransTokenizer's mapping: the source tokens that each target token translates, learned from parallel text."""

import logging
import math
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp

from tokengraft.pipeline.align.signal import Pairing, Signal
from tokengraft.pipeline.align.substrings import tokens_within
from tokengraft.pipeline.align.word_aligner import LONGEST_SENTENCE, align_words
from tokengraft.pipeline.align.words import split_words
from tokengraft.pipeline.vocab.links import Links, positions_in

log = logging.getLogger(__name__)

_POOLED_SOURCES = 64
"""A single letter translates to thousands of tokens and is part of thousands, so pooling them all would be dense."""


def compute(pairing: Pairing) -> Signal:
    """Values are the chances of source tokens, given the target token."""
    pairs = _sample(pairing.texts.parallel, pairing.settings.align.sample_mb)
    source = split_words(pairing.source, [known for known, _ in pairs])
    target = split_words(pairing.target, [new for _, new in pairs])
    aligned = align_words(source.sentences, target.sentences, pairing.settings.align.translations.min_count)
    if not len(aligned.sources):
        log.warning(
            "No two words translate each other often enough in corpus.parallel; "
            "give more sentences or lower align.translations.min_count."
        )
    translated = token_counts(aligned, source.spellings, target.spellings)
    mapped = Links.from_matrix(translated.matrix() + _same_spelling(pairing).matrix()).normalized()
    pooled = _pool(pairing, mapped)
    lengths = np.maximum(source.sentences.counts, target.sentences.counts)
    report = {
        "sentence_pairs": len(pairs),
        "word_pairs": len(aligned.sources),
        "sentences_too_long": int((lengths > LONGEST_SENTENCE).sum()),
        "translated_tokens": int((translated.counts > 0).sum()),
        "pooled_tokens": int((pooled.counts > 0).sum()),
    }
    return Signal({"translations": mapped.followed_by(pooled)}, report)


def _sample(pairs: Sequence[tuple[str, str]], megabytes: float) -> Sequence[tuple[str, str]]:
    """Evenly spaced pairs, of about this size at most."""
    size = sum(len(known.encode()) + len(new.encode()) for known, new in pairs)
    count = min(len(pairs), math.ceil(len(pairs) * megabytes * 1e6 / max(1, size)))
    return [pairs[i * len(pairs) // count] for i in range(count)]


def token_counts(aligned: Links, source_spellings: Links, target_spellings: Links) -> Links:
    """Every token of a target word takes the word pair's count: half spread over all source tokens, half in order."""
    source_sizes, target_sizes = source_spellings.counts[aligned.sources], target_spellings.counts[aligned.targets]
    cells = source_sizes * target_sizes
    pair = np.arange(len(cells)).repeat(cells)
    m, n = source_sizes[pair], target_sizes[pair]
    i, j = np.divmod(positions_in(cells), m)
    # With both words stretched to m × n, target token i covers m places and source token j covers n.
    overlap = np.maximum(0, np.minimum((i + 1) * m, (j + 1) * n) - np.maximum(i * m, j * n))
    return Links.from_entries(
        target_spellings.sources[target_spellings.offsets[aligned.targets[pair]] + i],
        source_spellings.sources[source_spellings.offsets[aligned.sources[pair]] + j],
        aligned.values[pair] / 2 * (1 + overlap) / m,
        (target_spellings.source_size, source_spellings.source_size),
    )


def _same_spelling(pairing: Pairing) -> Links:
    """One count from each shared token to itself, and from each new number to its pieces."""
    rows = [
        [match] if match >= 0 else pairing.source.split(token) if token.strip().isdigit() else []
        for token, match in zip(pairing.target.tokens, pairing.shared.tolist(), strict=True)
    ]
    return Links.from_lists(rows, len(pairing.source)).normalized()


def _pool(pairing: Pairing, mapped: Links) -> Links:
    """For tokens with no count: the chances of mapped tokens that start with them or are their largest parts."""
    index = {token: i for token, i in pairing.target.index.items() if mapped.counts[i]}
    ordered = sorted(index)
    relatives: list[list[int]] = [[] for _ in range(len(pairing.target))]
    for i in np.flatnonzero(pairing.new & (mapped.counts == 0)):
        token = pairing.target.tokens[i]
        first = bisect_left(ordered, token)
        last = bisect_left(ordered, True, first, key=lambda other: not other.startswith(token))
        relatives[i] = [index[longer] for longer in ordered[first:last]] + _largest_parts(token, index)
    doubled = sp.diags_array([2.0 if token.startswith(b" ") else 1.0 for token in pairing.source.tokens])
    pooled = Links.from_lists(relatives, len(pairing.target)).matrix() @ _likeliest(mapped).matrix() @ doubled
    return Links.from_matrix(pooled).normalized()


def _likeliest(chances: Links) -> Links:
    order = np.argsort(-chances.values, kind="stable")
    ranked = Links.from_entries(chances.targets[order], chances.sources[order], chances.values[order], chances.shape)
    return ranked.first(_POOLED_SOURCES).normalized()


def _largest_parts(token: bytes, index: dict[bytes, int]) -> list[int]:
    """The tokens inside this one that lie inside no other of them."""
    longest = {start: (end, found) for start, end, found in tokens_within(token, index)}
    parts, reached = [], 0
    for end, found in longest.values():
        if end > reached:
            parts.append(found)
            reached = end
    return parts
