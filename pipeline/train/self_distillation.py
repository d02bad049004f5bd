"""Self-distillation: where both tokenizations end a token on the same byte, match the source model's hidden state.

The states are those a third of the way up, where tokens have been assembled into words. The teacher's pass stops there.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from tokengraft.pipeline.checkpoint.models import context_limit
from tokengraft.pipeline.statistics.boundaries import shared_ends
from tokengraft.pipeline.train.body import blocks_of
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_DEPTH = 1 / 3


@contextmanager
def _output_of(block: torch.nn.Module) -> Iterator[list[Tensor]]:
    captured: list[Tensor] = []
    with block.register_forward_hook(
        lambda _, __, output: captured.append(output[0] if isinstance(output, tuple) else output)
    ):
        yield captured


class SourceTeacher:
    def __init__(self, model: PreTrainedModel, source: Vocabulary, target: Vocabulary) -> None:
        self.model, self.source, self.target, blocks = model, source, target, blocks_of(model)
        self.place = max(1, round(_DEPTH * len(blocks))) - 1
        del blocks[self.place + 1 :]
        self.block = blocks[-1]

    @contextmanager
    def watching(self, student: PreTrainedModel) -> Iterator[list[Tensor]]:
        with _output_of(blocks_of(student)[self.place]) as captured:
            yield captured

    def distance(self, inputs: Tensor, states: Tensor) -> Tensor:
        """The squared error of the student's `states`, relative to the teacher's spread, summed over paired places."""
        total = states.sum() * 0
        for ids, own in zip(inputs.cpu().numpy(), states, strict=True):
            source_ids, ours, theirs = self._retokenized(ids)
            if len(ours) > 1:
                with torch.no_grad(), _output_of(self.block) as captured:
                    self.model.base_model(
                        input_ids=torch.from_numpy(source_ids)[None].to(self.model.device), use_cache=False
                    )
                wanted = captured[0][0, theirs].to(own.device, torch.float32)
                # Place by place, since a few places hold huge activations.
                spread = (wanted - wanted.median(0).values).square().sum(1)
                total = total + ((own[ours] - wanted).square().sum(1) / spread.clamp(min=spread.median() + 1e-12)).sum()
        return total

    def _retokenized(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The source's ids for the same text, and the places in each that end on the same byte."""
        marks = np.union1d(np.flatnonzero(self.target.special[ids]), [0])
        parts, ours, theirs = [], [], []
        for mark, end in zip(marks, [*marks[1:], len(ids)], strict=True):
            parts.append(np.array([self.source.end if mark else self.source.start]))
            # A window may begin or end inside a character.
            while end > mark + 1 and not _ends_whole(
                raw := b"".join(self.target.tokens[i] for i in ids[mark + 1 : end])
            ):
                end -= 1
            if end > mark + 1:
                source_ids = self.source.encode([raw.decode(errors="ignore")])[0]
                i, j = shared_ends(self.target, ids[mark + 1 : end], self.source, source_ids)
                ours.append(i + mark + 1)
                theirs.append(j + sum(map(len, parts)))
                parts.append(source_ids)
        i, j = (np.concatenate([ids[:0], *places]) for places in (ours, theirs))
        limit = context_limit(self.model)
        return np.concatenate(parts)[:limit], i[j < limit], j[j < limit]


def _ends_whole(raw: bytes) -> bool:
    return not raw[-4:].decode(errors="replace").endswith("\ufffd")
