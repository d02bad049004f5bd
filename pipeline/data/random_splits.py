"""Random segmentation for training, so that pieces which longer tokens usually hide get trained too."""

import numpy as np

from tokengraft.pipeline.vocab.vocabulary import Vocabulary


class RandomSplitter:
    """Cuts tokens into two tokens with the same bytes. Special tokens, markers and numbers are never cut."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        index = {token: i for token, i in vocabulary.index.items() if i not in vocabulary.added}
        cuts = [
            (i, index[token[:cut]], index[token[cut:]])
            for token, i in index.items()
            if not token.strip().isdigit()
            for cut in range(1, len(token))
            if token[:cut] in index and token[cut:] in index
        ]
        table = np.array(sorted(cuts), np.int64).reshape(-1, 3)
        self._halves = table[:, 1:]
        self._choices = np.bincount(table[:, 0], minlength=len(vocabulary))
        self._first = np.cumsum(self._choices) - self._choices

    def __call__(self, ids: np.ndarray, rate: float, rng: np.random.Generator) -> np.ndarray:
        """Each token of the 1-D `ids` is cut with probability `rate`, and so is each half. The result is longer."""
        undecided = np.ones(len(ids), bool)
        while (cut := undecided & (self._choices[ids] > 0) & (rng.random(len(ids)) < rate)).any():
            halves = self._halves[self._first[ids[cut]] + rng.integers(self._choices[ids[cut]])]
            ids, undecided = np.repeat(ids, 1 + cut), np.repeat(cut, 1 + cut)
            ids[undecided] = halves.ravel()
        return ids
