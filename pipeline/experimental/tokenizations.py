"""The tokenizations that a hypernetwork meets: sampled tokenizers, pairs merged in a batch, and counted words."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
import regex

from tokengraft.pipeline.config.tokenizer import TokenizerSettings
from tokengraft.pipeline.corpus.folder import FEWEST_HOLDERS
from tokengraft.pipeline.tokenizer.extend import EXTENDABLE
from tokengraft.pipeline.tokenizer.merges import PairTable, Spelled
from tokengraft.pipeline.tokenizer.modes import MODES
from tokengraft.pipeline.tokenizer.request import Request
from tokengraft.pipeline.tokenizer.statistics import within_budget
from tokengraft.pipeline.vocab.alignment import Alignment
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

# Each recipe's settings, and the range of its number of learned tokens. The first is held out for validation.
_RECIPES: list[tuple[dict[str, object], int, int]] = [
    ({}, 6000, 12000),
    ({}, 1000, 3000),
    ({}, 3000, 6000),
    ({}, 6000, 12000),
    ({"pretokenizer": "qwen35"}, 6000, 12000),
    ({}, 12000, 32000),
    ({"algorithm": "unigram"}, 3000, 12000),
    ({"supertokens": True}, 6000, 16000),
    ({"mode": "extend"}, 2000, 8000),
]
_SAMPLE_BYTES = 1.5e6
_BYTES_PER_LEARNED_TOKEN = 32

_NOT_LETTERS = regex.compile(r"[^\p{L}\p{M}]+")
_MOST_PIECES = 8

# Text without spaces is cut at its punctuation, and then by length.
_WORD = regex.compile(r"\s*(?:[\p{L}\p{M}]{1,32}|\p{N}{1,4}|[^\s\p{L}\p{M}\p{N}]{1,4})|\s{1,32}")
_PHRASES = 4096
_MOST_WORDS = 1 << 16


def sample_tokenizers(request: Request) -> Iterator[Vocabulary]:
    """Each is learned from another sample of the corpus. Of `request.settings`, nothing is read."""
    draw, source = np.random.default_rng(request.seed), request.source
    for given, fewest, most in _RECIPES:
        seed, extends = int(draw.integers(2**31)), given.get("mode") == "extend"
        if extends and source.family not in EXTENDABLE:
            continue
        train = within_budget(request.texts.train, _SAMPLE_BYTES, seed)
        room = min(1.0, sum(map(len, train)) / _BYTES_PER_LEARNED_TOKEN / _RECIPES[0][2])
        learned = round(room * np.exp(draw.uniform(np.log(fewest), np.log(most))))
        size = learned + 512 + (len(source) if extends else len(source.added))
        settings = TokenizerSettings.model_validate({"mode": "replace"} | given | {"vocab_size": size})
        # Its model's type would only narrow the choice of pre-tokenizers, and these are never loaded beside it.
        asked = replace(request, texts=replace(request.texts, train=train), settings=settings, model_config={})
        yield MODES[settings.mode](replace(asked, seed=seed)).target


def merge_tokens(
    vocabulary: Vocabulary, texts: Sequence[np.ndarray], merges: float = math.inf, saving: float = 1.0
) -> tuple[Alignment, np.ndarray]:
    """The pieces of every merged token, text after text, and how many such tokens each text has.

    The most frequent pairs of the batch are merged (Feher et al., 2025). It stops after `merges` merges, or once
    that share of the tokens is saved.
    """
    ids = np.concatenate(texts).astype(np.int64)
    joins = np.concatenate([_inside_words(vocabulary, own) for own in texts])
    starts = np.flatnonzero(merge_pairs(ids, joins, merges, math.ceil(saving * len(ids))))
    pieces = Alignment(np.append(starts, len(ids)), ids, np.ones(len(ids), np.float32), len(vocabulary))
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


@dataclass(frozen=True)
class WordCounts:
    """The corpus's words and common phrases, from whose counts any tokenizer's frequencies follow."""

    words: list[str]
    counts: list[float]

    @classmethod
    def of(cls, texts: Sequence[str]) -> "WordCounts":
        """What only one or two documents hold is not kept, since it is published.

        The rarest that are kept stand in for those.
        """
        documents = [_WORD.findall(text) for text in texts]
        words, numbers = [word for document in documents for word in document], dict[str, int]()
        ids = np.array([numbers.setdefault(word, len(numbers)) for word in words], np.int64)
        joins = np.ones(len(ids) + 1, bool)
        joins[np.cumsum([0, *map(len, documents)])] = False
        starts = np.flatnonzero(merge_pairs(ids, joins[:-1], _PHRASES, fewest=8)).tolist()
        phrases = ["".join(words[a:b]) for a, b in zip(starts, [*starts[1:], len(words)], strict=True)]
        # A document's copies count as one.
        owners = np.repeat(list(map(dict[str, int]().setdefault, texts, count())), list(map(len, documents)))
        counted = Counter(phrases)
        holders = Counter(phrase for phrase, _ in set(zip(phrases, owners[starts].tolist(), strict=True)))
        kept = [(word, times) for word, times in counted.most_common() if holders[word] >= FEWEST_HOLDERS][:_MOST_WORDS]
        counts = np.array([times for _, times in kept], np.float64)
        if kept:
            is_rare = counts <= 2 * counts[-1]
            counts[is_rare] *= 1 + (counted.total() - counts.sum()) / counts[is_rare].sum()
        return cls([word for word, _ in kept], counts.round(2).tolist())

    def of_tokens(self, vocabulary: Vocabulary) -> np.ndarray:
        """How often the corpus would use each token."""
        adds_space = vocabulary.lengths[vocabulary.encode(["a"])[0]].sum() > 1
        encoded = vocabulary.encode([word.removeprefix(" " * int(adds_space)) for word in self.words])
        ids = np.concatenate([np.zeros(0, np.int64), *encoded])
        return np.bincount(ids, np.repeat(self.counts, list(map(len, encoded))), len(vocabulary))
