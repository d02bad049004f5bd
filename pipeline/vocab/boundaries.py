"""Where two tokenizations of one text agree on a boundary."""

import numpy as np

from tokengraft.pipeline.vocab.vocabulary import Vocabulary


def shared_ends(
    target: Vocabulary, target_ids: np.ndarray, source: Vocabulary, source_ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The places of the target tokens and of the source tokens that end at the same byte.

    Bytes are counted back from the end, since some tokenizers put a space in front.
    """
    remaining = [
        (lengths := vocabulary.lengths[ids]).sum() - lengths.cumsum()
        for vocabulary, ids in ((target, target_ids), (source, source_ids))
    ]
    _, ours, theirs = np.intersect1d(remaining[0], remaining[1], return_indices=True)
    return ours[::-1].copy(), theirs[::-1].copy()


def shared_starts(
    target: Vocabulary, target_ids: np.ndarray, source: Vocabulary, source_ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The places of the tokens that begin at the same byte. None if a tokenizer drops or adds bytes, which would
    shift every boundary."""
    size = target.lengths[target_ids].sum()
    if not size or not len(source_ids) or abs(size - source.lengths[source_ids].sum()) > 1:
        return target_ids[:0], source_ids[:0]
    ours, theirs = shared_ends(target, target_ids, source, source_ids)
    return np.append(0, ours[:-1] + 1), np.append(0, theirs[:-1] + 1)


def encode_after(vocabulary: Vocabulary, prompt: str, text: str) -> tuple[np.ndarray, np.ndarray]:
    """The ids of both, encoded together: alone, some tokenizers would put a space before the text."""
    alone, both = vocabulary.encode([prompt, prompt + text])
    size = min(len(alone), len(both))
    shared = int((alone[:size] == both[:size]).cumprod().sum())
    if shared < len(alone):  # a token spans the seam
        return alone, vocabulary.encode([text])[0]
    return alone, both[shared:]
