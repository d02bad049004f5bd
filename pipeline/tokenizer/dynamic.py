"""Merging the most frequent pairs of one batch (Feher et al., 2025)."""

import heapq
import math
from collections.abc import Sequence

import numpy as np
import regex

from tokengraft.pipeline.tokenizer.pairs import PairTable
from tokengraft.pipeline.tokenizer.words import Spelled
from tokengraft.pipeline.vocab.links import Links
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_NOT_LETTERS = regex.compile(r"[^\p{L}\p{M}]+")
_MOST_PIECES = 8


def merge_tokens(
    vocabulary: Vocabulary, texts: Sequence[np.ndarray], merges: float = math.inf, saving: float = 1.0
) -> tuple[Links, np.ndarray]:
    """The pieces of every merged token, text after text, and how many such tokens each text has.

    It stops after `merges` merges, or once that share of the tokens is saved.
    """
    ids = np.concatenate(texts).astype(np.int64)
    joins = np.concatenate([_inside_words(vocabulary, own) for own in texts])
    starts = np.flatnonzero(merge_pairs(ids, joins, merges, math.ceil(saving * len(ids))))
    pieces = Links(np.append(starts, len(ids)), ids, np.ones(len(ids), np.float32), len(vocabulary))
    return pieces, np.diff(starts.searchsorted(np.cumsum([0, *map(len, texts)])))


def _inside_words(vocabulary: Vocabulary, ids: np.ndarray) -> np.ndarray:
    """Which tokens may join the one before: both must be letters, but for a space in front of the first.

    The text decides, since a digit or a mark of punctuation may be spelled in several tokens.
    """
    lengths = vocabulary.lengths[ids]
    text = b"".join(vocabulary.tokens[i] for i in ids[lengths > 0].tolist()).decode(errors="surrogateescape")
    blanked = _NOT_LETTERS.sub(lambda found: "\0" * len(found[0].encode(errors="surrogateescape")), text)
    ends = np.append(0, lengths.cumsum())
    others = np.diff(np.append(0, (np.frombuffer(blanked.encode(), np.uint8) == 0).cumsum())[ends])
    is_spaced = np.frombuffer(text.encode(errors="surrogateescape") + b"\0", np.uint8)[ends[:-1]] == ord(" ")
    is_text = (lengths > 0) & ~np.isin(ids, list(vocabulary.added))
    return is_text & (others == 0) & np.append(False, is_text & (others == is_spaced))[:-1]


def merge_pairs(
    ids: np.ndarray, joins: np.ndarray, merges: float, enough: float = math.inf, fewest: int = 1
) -> np.ndarray:
    """Marks the symbols that still begin a token, once `enough` are absorbed. `joins` marks those that may be.

    A pair gains occurrences only when one of its halves is made, so a queued count is an upper bound. Only the best
    pair is ever counted again, and only at its own places.
    """
    if not joins.any():
        return np.ones(len(ids), bool)
    lengths = np.diff(np.append(np.flatnonzero(~joins), len(ids)))
    table = PairTable([Spelled(ids.astype(np.int32), lengths, np.ones(len(lengths), np.int64))])
    queue: list[tuple[int, int, int, int, np.ndarray]] = []
    first_merged, sizes = int(ids.max()) + 1, dict[int, int]()

    def enqueue(places: np.ndarray) -> None:
        places, bounds, _ = table.by_pair(places)
        chosen = np.flatnonzero(np.diff(bounds) >= fewest)
        spans = zip(bounds[chosen].tolist(), bounds[chosen + 1].tolist(), strict=True)
        for left, right, (start, end) in zip(*table.pairs_at(places[bounds[chosen]]), spans, strict=True):
            if (size := sizes.get(left, 1) + sizes.get(right, 1)) <= _MOST_PIECES:
                # Of equally frequent pairs the shorter goes first, since its row is easier to compose.
                heapq.heappush(queue, (start - end, size, left, right, np.sort(places[start:end])))

    enqueue(table.all_places())
    while queue and len(sizes) < merges and len(ids) - table.tokens[0] < enough:
        queued, size, left, right, places = heapq.heappop(queue)
        live = table.still_holding(left, right, places)
        if len(live) == -queued:
            sizes[symbol := first_merged + len(sizes)] = size
            enqueue(table.merge(live, symbol))
        elif len(live) >= fewest:
            heapq.heappush(queue, (-len(live), size, left, right, places))
    return table.starts()
