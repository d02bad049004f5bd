"""A model's logits in fp32, whatever its body runs in, and for a block of positions at a time."""

from collections.abc import Iterator

from torch import Tensor
from transformers import PreTrainedModel

from tokengraft.pipeline.model.logits import LogitRule
from tokengraft.pipeline.model.products import linear

# Each product repacks the whole head, so a few hundred positions must share it.
_LOGITS_PER_BLOCK = 1 << 26


class OutputHead:
    def __init__(self, model: PreTrainedModel) -> None:
        head = model.get_output_embeddings()
        self.rule, self.weight = LogitRule.of(model), head.weight.detach().float()
        self.bias = None if head.bias is None else head.bias.detach().float()

    def logits(self, hidden: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Of `hidden`, which is positions × width."""
        size = max(1, _LOGITS_PER_BLOCK // len(self.weight))
        for first in range(0, len(hidden), size):
            block = slice(first, first + size)
            yield block, self.rule.finish(linear(hidden[block].to(self.weight), self.weight, self.bias))
