"""A byte-level Unigram model. The `tokenizers` trainer sums in hash order, so no two of its results are the same."""

import numpy as np

from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.tokenizer.grow import grow
from tokengraft.pipeline.tokenizer.mixture import Mixture
from tokengraft.pipeline.tokenizer.words import count_words, spell
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_SEED_FACTOR = 2
_ROUNDS = 5
_SMOOTHING = 0.1
_NEVER = -1e4
"""A marker's score: text that happens to spell one is still text."""


def train_unigram(initial: Vocabulary, mixture: Mixture, size: int) -> Vocabulary:
    """Starts from a BPE vocabulary of twice the size, then alternates Viterbi counts with dropping the least useful."""
    seed = grow(initial, mixture, _SEED_FACTOR * size)
    words = [count_words(initial.definition, texts) for texts in (mixture.voters[0], mixture.retain)]
    retain_weight = mixture.retain_weights()[0]
    tokens = dict(zip(seed.names, seed.tokens, strict=True))

    def count(model: Json, names: list[str]) -> np.ndarray:
        own, retained = (
            np.bincount(spelled.ids, np.repeat(spelled.counts, spelled.lengths), len(names))
            for spelled in (spell(model, group) for group in words)
        )
        votes = zip(names, retained.tolist(), strict=True)
        return own + [mixture.retained_vote(tokens[name], times, retain_weight) for name, times in votes]

    names, markers = seed.names, len(initial.added)
    counts = count(seed.definition["model"], names)
    for wanted in track(np.geomspace(len(names), min(size, len(names)), _ROUNDS).round().tolist(), "fitting Unigram"):
        loss = _loss_if_dropped(names, counts)
        loss[: len(initial)] = np.inf
        kept = np.sort(np.argsort(-loss, kind="stable")[: int(wanted)])
        names = [names[i] for i in kept]
        counts = count(_model(names, counts[kept], markers), names)
    return initial.redefined(initial.definition | {"model": _model(names, counts, markers)})


def _scores(counts: np.ndarray) -> np.ndarray:
    # Rounded, so that the last bits of a platform's logarithm do not reach the file.
    return np.log((counts + _SMOOTHING) / (counts + _SMOOTHING).sum()).round(4)


def _model(names: list[str], counts: np.ndarray, markers: int) -> Json:
    scores = _scores(counts)
    scores[:markers] = _NEVER
    return {"type": "Unigram", "unk_id": None, "vocab": list(zip(names, scores.tolist(), strict=True))}


def _loss_if_dropped(names: list[str], counts: np.ndarray) -> np.ndarray:
    """The log-likelihood lost if each piece's uses fell to its best split into other pieces."""
    scores = _scores(counts)
    score = dict(zip(names, scores.tolist(), strict=True))

    def best_split(name: str) -> float:
        best = [0.0]
        for end in range(1, len(name) + 1):
            starts = range(end == len(name), end)
            best.append(max((best[i] + score[name[i:end]] for i in starts if name[i:end] in score), default=_NEVER))
        return best[-1]

    return counts * (scores - [best_split(name) for name in names])
