"""Which words translate which: the model of fast_align (Dyer, Chahuneau and Smith, 2013), in array operations."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from tokengraft.pipeline.align.links import Links, positions_in
from tokengraft.pipeline.progress import track

_ITERATIONS = 7
_NULL_CHANCE = 0.08
_TENSION = 4.0
_CELLS_PER_CHUNK = 1 << 22
LONGEST_SENTENCE = 512


@dataclass(frozen=True)
class _Chunk:
    """Every way to explain some target words: a cell for the null word, then one for each word of the source."""

    pairs: np.ndarray
    """The distinct pairs of a target word and a source word, each as one integer."""
    slots: np.ndarray
    """Each cell's place in `pairs`."""
    priors: np.ndarray
    widths: np.ndarray
    """Cells of each target word."""


def align_words(source: Links, target: Links) -> sp.coo_array:
    """How often each target word is expected to translate each source word. Rows of the arguments are sentences."""
    null = source.source_size
    usable = (source.counts > 0) & (np.maximum(source.counts, target.counts) <= LONGEST_SENTENCE)
    occurrences = np.flatnonzero(usable[target.targets])
    cells = (source.counts[target.targets[occurrences]] + 1).cumsum()
    parts = np.split(occurrences, np.flatnonzero(np.diff(cells // _CELLS_PER_CHUNK)) + 1)
    chunks = [_chunk(source, target, part) for part in parts]
    pairs = np.sort(np.concatenate([chunk.pairs for chunk in chunks]))
    pairs = pairs[np.diff(pairs, prepend=-1) > 0]
    targets, sources = np.divmod(pairs, null + 1)

    chances, counts = np.ones(len(pairs)), np.zeros(len(pairs))
    for _ in track(range(_ITERATIONS), "aligning words"):
        counts[:] = 0
        for chunk in chunks:
            places = np.searchsorted(pairs, chunk.pairs)
            posteriors = _shares(chunk.priors * chances[places][chunk.slots], chunk.widths)
            counts[places] += np.bincount(chunk.slots, posteriors, len(places))
        chances = counts / np.bincount(sources, counts)[sources]
    real = sources != null
    return sp.coo_array((counts[real], (targets[real], sources[real])), (target.source_size, null))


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
    return _Chunk(pairs, slots.astype(np.int32), priors.astype(np.float32), widths)


def _shares(values: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Each value over the sum of its run."""
    return values / np.add.reduceat(values, widths.cumsum() - widths).repeat(widths)
