"""Which words translate which: the model of fast_align (Dyer, Chahuneau and Smith, 2013), in array operations."""

from dataclasses import dataclass

import numpy as np

from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.vocab.links import Links, positions_in

_ITERATIONS = 7
_NULL_CHANCE = 0.08
_TENSION = 4.0
_CELLS_PER_CHUNK = 1 << 22
LONGEST_SENTENCE = 512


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


def align_words(source: Links, target: Links, at_least: float) -> Links:
    """How often each target word is expected to translate each source word, where that is `at_least`.

    A row of `source` or `target` holds the words of a sentence.
    """
    null = source.source_size
    usable = (source.counts > 0) & (np.maximum(source.counts, target.counts) <= LONGEST_SENTENCE)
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
            chances = part / totals[chunk.sources]
            part[:] = np.bincount(chunk.slots, _shares(chunk.priors * chances[chunk.slots], chunk.widths), len(part))
            next_totals += np.bincount(chunk.sources, part, null + 1)
        totals = np.maximum(next_totals, np.finfo(np.float32).tiny)

    kept = [(part >= at_least) & (chunk.sources != null) for chunk, part in zip(chunks, counts, strict=True)]
    found = [(part[k], chunk.targets[k], chunk.sources[k]) for chunk, part, k in zip(chunks, counts, kept, strict=True)]
    values, targets, sources = map(np.concatenate, zip(*found, strict=True))
    return Links.from_entries(targets, sources, values, (target.source_size, null))


def _chunk(source: Links, target: Links, occurrences: np.ndarray) -> _Chunk:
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
    priors = np.where(places == 0, _NULL_CHANCE, (1 - _NULL_CHANCE) * _shares(nearness * (places > 0), widths))
    targets, sources = (part.astype(np.int32) for part in np.divmod(pairs, source.source_size + 1))
    return _Chunk(targets, sources, slots.astype(np.int32), priors.astype(np.float32), widths)


def _shares(values: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Each value over the sum of its run."""
    return values / np.add.reduceat(values, widths.cumsum() - widths).repeat(widths)
