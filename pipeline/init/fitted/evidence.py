"""What `fitted` learns from text alone, and the held-out windows on which it weighs that evidence."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp
from torch import Tensor

from tokengraft.pipeline.data.bigrams import context_vectors, count_following, count_pairs
from tokengraft.pipeline.data.windows import with_repeated_span
from tokengraft.pipeline.init.graft import Graft
from tokengraft.pipeline.vocab.alignment import Alignment
from tokengraft.pipeline.vocab.chat import ChatEncoder
from tokengraft.pipeline.vocab.shared import shared_starts

_ALIGNED_CHARACTERS = 2_000_000
_MOST_HELD_OUT = 0.2
_CHARACTERS_HELD_PER_TOKEN = 6
_REPEAT_EVERY = 2
_ENOUGH_NEW_TOKENS = 16


@dataclass(frozen=True)
class Evidence:
    counts: np.ndarray
    """Of each target token."""
    retained_counts: np.ndarray
    """The part of `counts` that is retained text."""
    rates: np.ndarray
    """Each target token's smoothed frequency in the mixture of corpus and retained text."""
    retained: np.ndarray
    """For each target token, the share of that frequency which is retained text."""
    following: sp.csr_array
    follows: Tensor
    precedes: Tensor
    windows: np.ndarray
    """Of text that none of the above has seen. The first are rich in new tokens, so they tell embeddings apart."""
    is_retained: np.ndarray
    """For each window."""


def gather_evidence(graft: Graft, windows: int, length: int) -> Evidence:
    texts, target, size = graft.texts, graft.target, len(graft.target)
    share = graft.settings.corpus.retain_share if texts.retain else 0.0
    retained_windows = round(windows * share)
    counted, held = _hold_out(texts.train, texts.validation, (windows - retained_windows) * length)
    retain, retain_held = _hold_out(texts.retain if share else [], texts.retain_validation, retained_windows * length)

    streams = read = [np.append(target.end, target.stream(part)) for part in (counted, retain)]
    if graft.unmerge:  # only the contexts of read-only tokens are of use
        streams = list(map(graft.unmerge, read))
        read = read + streams
    counts = [np.bincount(stream, minlength=size) for stream in streams]
    rates = [weight * part / max(1, part.sum()) for weight, part in zip((1 - share, share), counts, strict=True)]
    mixed = rates[0] + rates[1] + 0.5 / (counts[0].sum() + size)

    rng = np.random.default_rng(graft.settings.seed)
    cut = [
        _cut(_as_read(graft, part), n, length)
        for part, n in ((held, windows - retained_windows), (retain_held, retained_windows))
    ]
    order = rng.permutation(len(cut[0]) + len(cut[1]))
    held_out = np.concatenate(cut)[order]
    held_out[::_REPEAT_EVERY] = [with_repeated_span(window, rng) for window in held_out[::_REPEAT_EVERY]]
    ordered = np.sort(held_out, 1)
    distinct_new = ((np.diff(ordered, prepend=-1) != 0) & ~graft.copied[ordered]).sum(1)
    telling = np.argsort(-distinct_new.clip(max=_ENOUGH_NEW_TOKENS), kind="stable")
    return Evidence(
        counts[0] + counts[1],
        counts[1],
        mixed / mixed.sum(),
        rates[1] / mixed,
        count_following(streams, size),
        *context_vectors(read, size),
        held_out[telling],
        order[telling] >= len(cut[0]),
    )


def count_starts(graft: Graft) -> sp.csr_array:
    """Target × source: how often both tokens begin at the same byte."""
    targets, sources = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    for texts in graft.texts.train, graft.texts.retain if graft.settings.corpus.retain_share else ():
        sample = texts[:: max(1, sum(map(len, texts)) // _ALIGNED_CHARACTERS)]
        for target_ids, source_ids in zip(graft.target.encode(sample), graft.source.encode(sample), strict=True):
            i, j = shared_starts(graft.target, target_ids, graft.source, source_ids)
            targets.append(target_ids[i])
            sources.append(source_ids[j])
    return count_pairs(np.concatenate(targets), np.concatenate(sources), graft.shape)


def respelled(graft: Graft, shared_too: bool) -> Graft:
    """With under-trained pieces spelled anew in trained ones. With `shared_too`, such a shared token counts as new.

    Pythia has tokens for indentation that its own tokenizer never produces. One made for code uses them all the time.
    """
    pieces, source, target = graft.links["pieces"], graft.source, graft.target
    affected = np.unique(pieces.targets[~graft.trained[pieces.sources]])
    spellings = {
        i: ids
        for i in affected.tolist()
        if (text := target.texts[i]) and (shared_too or not graft.copied[i])
        if len(ids := source.encode([text])[0]) and graft.trained[ids].all()
    }
    if not spellings:
        return graft
    kept = pieces.keep(~np.isin(pieces.targets, list(spellings)))
    targets = np.concatenate([kept.targets, *(np.full(len(ids), i) for i, ids in spellings.items())])
    sources = np.concatenate([kept.sources, *spellings.values()])
    pieces = Alignment.from_entries(targets, sources, np.ones(len(sources)), pieces.shape)
    result = replace(graft, links=graft.links | {"pieces": pieces})
    result.shared = np.where(np.isin(np.arange(len(target)), list(spellings)), -1, graft.shared)
    result.trained = graft.trained
    return result


def _hold_out(train: Sequence[str], validation: Sequence[str], tokens: int) -> tuple[Sequence[str], list[str]]:
    """Where the validation text is too short to fit on, some training documents join it."""
    lacking = tokens * _CHARACTERS_HELD_PER_TOKEN - sum(map(len, validation))
    ends = np.cumsum([len(text) for text in train])
    moved = int(np.searchsorted(ends, min(lacking, _MOST_HELD_OUT * ends[-1]))) if len(train) else 0
    return train[moved:], [*validation, *train[:moved]]


def _as_read(graft: Graft, texts: Sequence[str]) -> np.ndarray:
    """With conversations in their chat template, so that the fit sees its markers in use."""
    chat, conversations = ChatEncoder(graft.target), graft.texts.conversations
    pairs = zip(texts, graft.target.encode(texts), strict=True)
    documents = [chat.encode(conversations[text]) if text in conversations else ids for text, ids in pairs]
    stream = graft.target.joined(documents)
    return graft.unmerge(stream) if graft.unmerge else stream


def _cut(stream: np.ndarray, most: int, length: int) -> np.ndarray:
    """Evenly spread windows that do not overlap; a text shorter than one is repeated."""
    count = min(most, max(len(stream) // length, min(1, len(stream))))
    starts = np.arange(count) * (len(stream) // max(1, count))
    return stream[(starts[:, None] + np.arange(length)) % max(1, len(stream))]
