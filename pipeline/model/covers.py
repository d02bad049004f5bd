"""A causal model's probabilities of bytes, by the byte-token representation lemma (Phan et al., 2025).

A text's probability is the sum over its covers: the token sequences that spell it, and whose last token reaches its
end or goes past it. They are found by a beam search, which with no pruning finds them all.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from transformers import Cache, PreTrainedModel

from tokengraft.pipeline.model.generation import next_logits
from tokengraft.pipeline.model.lm_head import token_losses
from tokengraft.pipeline.model.loading import context_limit
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

END = 256
"""Beside the bytes: any special token."""


class Cover(NamedTuple):
    """Tokens that stop within the text or at its end, and each token that would take them past its end."""

    ids: tuple[int, ...]
    last: np.ndarray
    log_probabilities: np.ndarray
    """Of `ids` with each of `last`."""
    following: np.ndarray
    """The byte that each of `last` puts after the text."""


@dataclass
class Covered:
    covers: list[Cover] = field(default_factory=list)
    canonical: float = 0.0
    """The log-probability of the tokenizer's own ids."""
    spelled: float = -math.inf
    """That of all the sequences that end where the text does."""


class _Beam(NamedTuple):
    text: int
    ids: tuple[int, ...]
    place: int
    """The bytes that it has spelled."""
    log_probability: float


class ByteModel:
    def __init__(self, model: PreTrainedModel, vocabulary: Vocabulary, beams: float, margin: float) -> None:
        """A sequence is dropped once it is `margin` nats behind the tokenizer's own, or not among the best `beams`."""
        self.model, self.vocabulary, self.beams, self.margin = model, vocabulary, beams, margin
        rows = len(model.get_output_embeddings().weight)
        self.order = np.array(sorted(np.flatnonzero(vocabulary.lengths[:rows]), key=vocabulary.tokens.__getitem__))
        self.sorted = [vocabulary.tokens[i] for i in self.order]
        self.special = np.flatnonzero(vocabulary.special[:rows])
        self.flat = np.frombuffer(b"".join(self.sorted), np.uint8)
        self.starts = np.append(0, vocabulary.lengths[self.order].cumsum())

    @torch.inference_mode()
    def cover(self, given: np.ndarray, texts: Sequence[np.ndarray]) -> list[Covered]:
        """Each text comes as the tokenizer's own ids, and follows the tokens `given`, which are not respelled."""
        raw = [b"".join(self.vocabulary.tokens[i] for i in ids) for ids in texts]
        own = [self._own_path(given, ids) for ids in texts]
        found = [Covered(canonical=float(path[-1])) for path in own]
        beams, cache = [_Beam(i, (), 0, 0.0) for i in range(len(texts))], None
        rounds = min(max(map(len, raw)), context_limit(self.model) - len(given)) + 1
        for _ in track(range(rounds), "summing over tokenizations"):
            logs, cache = self._next(given, beams, cache)
            grown = []
            for row, (beam, after) in enumerate(zip(beams, logs, strict=True)):
                rest = raw[beam.text][beam.place :]
                self._note(found[beam.text], beam, rest, after)
                grown += [(row, child) for child in self._children(beam, rest, after)]
            if not (kept := self._pruned(grown, texts, own)):
                break
            beams = [beam for _, beam in kept]
            if cache is not None:
                cache.reorder_cache(torch.tensor([row for row, _ in kept]))
        return found

    def _own_path(self, given: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """For each number of bytes, the log-probability of the own ids that reach at least so far."""
        read = torch.from_numpy(np.append(given, ids)).to(self.model.device)
        losses = token_losses(self.model, read, len(given)).cpu().double().numpy() if len(ids) else np.zeros(0)
        return np.append(0, -losses.cumsum().repeat(self.vocabulary.lengths[ids]))

    def _next(self, given: np.ndarray, beams: list[_Beam], cache: Cache | None) -> tuple[np.ndarray, Cache | None]:
        """All beams have as many tokens, so none needs padding."""
        ids = np.array([(*given, *beam.ids) if cache is None else beam.ids[-1:] for beam in beams])
        logits, cache = next_logits(self.model, ids, cache, np.ones(len(beams), bool))
        return logits[:, : len(self.vocabulary)].log_softmax(-1).cpu().numpy(), cache

    def _beginning_with(self, raw: bytes) -> tuple[int, int, int]:
        """In `order`: where those that are just these bytes begin, where the longer ones do, and where all end."""
        first, longer = (bisect_left(self.sorted, key) for key in (raw, raw + b"\0"))
        return first, longer, bisect_left(self.sorted, True, longer, key=lambda token: not token.startswith(raw))

    def _children(self, beam: _Beam, rest: bytes, after: np.ndarray) -> Iterator[_Beam]:
        for size in range(1, len(rest) + 1):
            first, longer, end = self._beginning_with(rest[:size])
            for token in self.order[first:longer].tolist():
                yield _Beam(
                    beam.text, (*beam.ids, token), beam.place + size, beam.log_probability + float(after[token])
                )
            if longer == end:
                return

    def _note(self, found: Covered, beam: _Beam, rest: bytes, after: np.ndarray) -> None:
        _, longer, end = self._beginning_with(rest)
        last, following = self.order[longer:end], self.flat[self.starts[longer:end] + len(rest)].astype(np.int64)
        if not rest:
            found.spelled = float(np.logaddexp(found.spelled, beam.log_probability))
            last, following = np.append(last, self.special), np.append(following, np.full(len(self.special), END))
        if len(last):
            found.covers.append(Cover(beam.ids, last, beam.log_probability + after[last].astype(float), following))

    def _pruned(
        self, grown: list[tuple[int, _Beam]], texts: Sequence[np.ndarray], own: list[np.ndarray]
    ) -> list[tuple[int, _Beam]]:
        def lead(beam: _Beam) -> float:
            if beam.ids == tuple(texts[beam.text][: len(beam.ids)]):
                return math.inf
            return beam.log_probability - own[beam.text][beam.place]

        kept, counts = [], [0] * len(texts)
        for row, beam in sorted(grown, key=lambda pair: -lead(pair[1])):
            if lead(beam) >= -self.margin and counts[beam.text] < self.beams:
                counts[beam.text] += 1
                kept.append((row, beam))
        return kept
