"""TransTokenizer's mapping: the source tokens that each target token translates, learned from parallel text."""

import logging
import math
import re
import unicodedata
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from tokengraft.pipeline.align.signal import Signal, TokenizerPair, tokens_within
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.vocab.alignment import Alignment, positions_in
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_ITERATIONS = 7
_NULL_PROBABILITY = 0.08
_TENSION = 4.0
_CELLS_PER_CHUNK = 1 << 22
_LONGEST_SENTENCE = 512
_POOLED_SOURCES = 64
"""A single letter translates to thousands of tokens and is part of thousands, so pooling them all would be dense."""
# The first bytes of scripts that put no spaces between words: Thai to Tibetan, Myanmar, Khmer, kana and Han.
_UNSPACED = re.compile(rb"\xe0[\xb8-\xbf]|\xe1[\x80-\x82\x9e\x9f]|[\xe3-\xe9]")


def align_translations(pair: TokenizerPair) -> Signal:
    """Values are the probabilities of source tokens, given the target token."""
    sentences = _sample(pair.texts.parallel, pair.settings.align.sample_mb)
    source = split_words(pair.source, [known for known, _ in sentences])
    target = split_words(pair.target, [new for _, new in sentences])
    aligned = align_words(source.sentences, target.sentences, pair.settings.align.translations.min_count)
    if not len(aligned.sources):
        log.warning(
            "No two words translate each other often enough in corpus.parallel; "
            "give more sentences or lower align.translations.min_count."
        )
    translated = token_counts(aligned, source.spellings, target.spellings)
    mapped = Alignment.from_matrix(translated.matrix() + _same_spelling(pair).matrix()).normalized()
    pooled = _pool(pair, mapped)
    lengths = np.maximum(source.sentences.counts, target.sentences.counts)
    report = {
        "sentence_pairs": len(sentences),
        "word_pairs": len(aligned.sources),
        "sentences_too_long": int((lengths > _LONGEST_SENTENCE).sum()),
        "translated_tokens": int((translated.counts > 0).sum()),
        "pooled_tokens": int((pooled.counts > 0).sum()),
    }
    return Signal({"translations": mapped.followed_by(pooled)}, report)


def _sample(pairs: Sequence[tuple[str, str]], megabytes: float) -> Sequence[tuple[str, str]]:
    """Evenly spaced pairs, of about this size at most."""
    size = sum(len(known.encode()) + len(new.encode()) for known, new in pairs)
    count = min(len(pairs), math.ceil(len(pairs) * megabytes * 1e6 / max(1, size)))
    return [pairs[i * len(pairs) // count] for i in range(count)]


@dataclass(frozen=True)
class Words:
    sentences: Alignment
    """The words of each sentence, in order."""
    spellings: Alignment
    """The tokens of each distinct word, in order."""


def split_words(vocabulary: Vocabulary, sentences: Sequence[str]) -> Words:
    """A word is a run of tokens that are letters. Where a script has no spaces, each token is a word."""
    encoded = Alignment.from_lists([ids.tolist() for ids in vocabulary.encode(sentences)], len(vocabulary))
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
        Alignment.from_entries(encoded.targets[starts], words, np.ones(len(words)), (len(sentences), len(sizes))),
        Alignment(np.concatenate([[0], sizes.cumsum()]), tokens, np.ones(len(tokens), np.float32), len(vocabulary)),
    )


def _edges(token: bytes) -> tuple[bool, bool, bool]:
    """Whether a word must begin at this token, whether one must end with it, and whether it starts mid-character."""
    text = token.decode(errors="replace") or " "
    opens = not _in_word(text[0]) or _UNSPACED.match(token) is not None
    # A lone space belongs to the word that follows it.
    return opens, token != b" " and not _in_word(text[-1]), b"\x80" <= token[:1] < b"\xc0"


def _in_word(character: str) -> bool:
    return character == "\ufffd" or unicodedata.category(character)[0] in "LMN"


@dataclass(frozen=True)
class _Chunk:
    """Every way to explain some target words: a cell for the null word, then one for each word of the source."""

    targets: np.ndarray
    sources: np.ndarray
    """With `targets`, the distinct pairs of words in the cells."""
    slots: np.ndarray
    """Each cell's pair."""
    priors: np.ndarray
    widths: np.ndarray
    """Cells of each target word."""


def align_words(source: Alignment, target: Alignment, at_least: float) -> Alignment:
    """How often each target word is expected to translate each source word, where that is `at_least`.

    This is the model of fast_align (Dyer, Chahuneau and Smith, 2013). A row of `source` or `target` holds the words of
    a sentence.
    """
    null = source.source_size
    usable = (source.counts > 0) & (np.maximum(source.counts, target.counts) <= _LONGEST_SENTENCE)
    occurrences = np.flatnonzero(usable[target.targets])
    # All of a target word's occurrences go into one chunk, so that no two chunks share a pair.
    occurrences = occurrences[np.argsort(target.sources[occurrences], kind="stable")]
    words = target.sources[occurrences]
    cells = (source.counts[target.targets[occurrences]] + 1).cumsum()
    cuts = np.flatnonzero(np.diff(cells[np.searchsorted(words, words)] // _CELLS_PER_CHUNK)) + 1
    chunks = [_chunk(source, target, part) for part in np.split(occurrences, cuts)]

    counts, totals = [np.ones(len(chunk.sources), np.float32) for chunk in chunks], np.ones(null + 1)
    for _ in track(range(_ITERATIONS), "aligning words"):
        next_totals = np.zeros(null + 1)
        for chunk, part in zip(chunks, counts, strict=True):
            probabilities = part / totals[chunk.sources]
            part[:] = np.bincount(
                chunk.slots, _shares(chunk.priors * probabilities[chunk.slots], chunk.widths), len(part)
            )
            next_totals += np.bincount(chunk.sources, part, null + 1)
        totals = np.maximum(next_totals, np.finfo(np.float32).tiny)

    kept = [(part >= at_least) & (chunk.sources != null) for chunk, part in zip(chunks, counts, strict=True)]
    found = [(part[k], chunk.targets[k], chunk.sources[k]) for chunk, part, k in zip(chunks, counts, kept, strict=True)]
    values, targets, sources = map(np.concatenate, zip(*found, strict=True))
    return Alignment.from_entries(targets, sources, values, (target.source_size, null))


def _chunk(source: Alignment, target: Alignment, occurrences: np.ndarray) -> _Chunk:
    sentences = target.targets[occurrences]
    widths = source.counts[sentences] + 1
    places = positions_in(widths)  # 0 is the null word
    words = source.sources[source.offsets[sentences].repeat(widths) + places - 1]
    words[places == 0] = source.source_size
    keys = target.sources[occurrences].repeat(widths) * (source.source_size + 1) + words
    pairs, slots = np.unique(keys, return_inverse=True)

    # Translations tend to keep their order, so a word is likelier to come from the same part of its sentence.
    along_target = (occurrences - target.offsets[sentences] + 1) / target.counts[sentences]
    nearness = np.exp(-_TENSION * np.abs(along_target.repeat(widths) - places / (widths - 1).repeat(widths)))
    priors = np.where(
        places == 0, _NULL_PROBABILITY, (1 - _NULL_PROBABILITY) * _shares(nearness * (places > 0), widths)
    )
    targets, sources = (part.astype(np.int32) for part in np.divmod(pairs, source.source_size + 1))
    return _Chunk(targets, sources, slots.astype(np.int32), priors.astype(np.float32), widths)


def _shares(values: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Each value over the sum of its run."""
    return values / np.add.reduceat(values, widths.cumsum() - widths).repeat(widths)


def token_counts(aligned: Alignment, source_spellings: Alignment, target_spellings: Alignment) -> Alignment:
    """Every token of a target word takes the word pair's count: half spread over all source tokens, half in order."""
    source_sizes, target_sizes = source_spellings.counts[aligned.sources], target_spellings.counts[aligned.targets]
    cells = source_sizes * target_sizes
    entry = np.arange(len(cells)).repeat(cells)
    m, n = source_sizes[entry], target_sizes[entry]
    i, j = np.divmod(positions_in(cells), m)
    # With both words stretched to m × n, target token i covers m places and source token j covers n.
    overlap = np.maximum(0, np.minimum((i + 1) * m, (j + 1) * n) - np.maximum(i * m, j * n))
    return Alignment.from_entries(
        target_spellings.sources[target_spellings.offsets[aligned.targets[entry]] + i],
        source_spellings.sources[source_spellings.offsets[aligned.sources[entry]] + j],
        aligned.values[entry] / 2 * (1 + overlap) / m,
        (target_spellings.source_size, source_spellings.source_size),
    )


def _same_spelling(pair: TokenizerPair) -> Alignment:
    """One count from each shared token to itself, and from each new number to its pieces."""
    rows = [
        [match] if match >= 0 else pair.source.split(token) if token.strip().isdigit() else []
        for token, match in zip(pair.target.tokens, pair.shared.tolist(), strict=True)
    ]
    return Alignment.from_lists(rows, len(pair.source)).normalized()


def _pool(pair: TokenizerPair, mapped: Alignment) -> Alignment:
    """For tokens with no count: the probabilities of mapped tokens that start with them or are their largest parts."""
    index = {token: i for token, i in pair.target.index.items() if mapped.counts[i]}
    ordered = sorted(index)
    relatives: list[list[int]] = [[] for _ in range(len(pair.target))]
    for i in np.flatnonzero(pair.new & (mapped.counts == 0)):
        token = pair.target.tokens[i]
        first = bisect_left(ordered, token)
        last = bisect_left(ordered, True, first, key=lambda other: not other.startswith(token))
        relatives[i] = [index[longer] for longer in ordered[first:last]] + _largest_parts(token, index)
    doubled = sp.diags_array([2.0 if token.startswith(b" ") else 1.0 for token in pair.source.tokens])
    pooled = Alignment.from_lists(relatives, len(pair.target)).matrix() @ _likeliest(mapped).matrix() @ doubled
    return Alignment.from_matrix(pooled).normalized()


def _likeliest(probabilities: Alignment) -> Alignment:
    order = np.argsort(-probabilities.values, kind="stable")
    ranked = Alignment.from_entries(
        probabilities.targets[order], probabilities.sources[order], probabilities.values[order], probabilities.shape
    )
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
