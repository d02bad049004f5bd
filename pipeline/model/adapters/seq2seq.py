"""An encoder-decoder: a reply to a text, and how likely each word of a reply is."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tokengraft.pipeline.model.adapters.task import Batch, Input, Output, TaskAdapter, word_states

_LONGEST_REPLY = 64
# In nats. A word that the source itself finds unlikely need not be matched closely.
_FAINT = 8.0


class Seq2Seq(TaskAdapter):
    def prepared(self, inputs: Sequence[Input]) -> Sequence[Input]:
        """The source's own reply keeps what it does, and the text itself has the tokens of the new language."""
        own = iter(self.answers(inputs[::2]))
        return [one._replace(reply=one.text if i % 2 else next(own)) for i, one in enumerate(inputs)]

    def read(self, inputs: Sequence[Input], batch: Batch | None = None) -> Output:
        """`values` is the log-probability of each word of the reply, and last of the rest: its markers and spaces."""
        batch, reply = batch or self.batch(inputs), self.batch([Input(one.reply or "") for one in inputs])
        result = self.decode(batch, reply)
        chances = self.chances(result, reply)
        # A token that spans words counts for the first.
        owned = reply.words & (reply.words.cumsum(1) == 1)
        words = (owned * chances[:, None]).sum(2)
        values = torch.cat([words, (chances.sum(1) - words.sum(1))[:, None]], 1)
        layers = result.decoder_hidden_states
        before_words = torch.stack([reply.at_edge(layers[depth]) for depth in (len(layers) // 2, -1)], 2)
        states = torch.cat([word_states(batch, result), before_words], 1)
        return Output(values, states, torch.cat([batch.is_read, reply.is_read], 1))

    def decode(self, batch: Batch, reply: Batch) -> Any:
        labels = reply.ids.masked_fill(reply.mask == 0, -100)
        read = self.model.prepare_decoder_input_ids_from_labels(labels=labels)
        return self.run(batch, decoder_input_ids=read, use_cache=False)

    @staticmethod
    def chances(result: Any, reply: Batch) -> Tensor:
        """The log-probability of each token of the reply."""
        logits = result.logits.to(reply.ids.device, torch.float32).flatten(0, 1)
        return (
            -torch.nn.functional.cross_entropy(logits, reply.ids.flatten(), reduction="none").view_as(reply.ids)
            * reply.mask
        )

    def divergence(self, ours: Tensor, theirs: Tensor, is_read: Tensor) -> Tensor:
        errors = torch.nn.functional.smooth_l1_loss(ours, theirs, reduction="none") / (1 - theirs / _FAINT)
        return (errors.sum(1) / (theirs != 0).sum(1).clamp(min=1)).sum()

    @torch.no_grad()
    def answers(self, inputs: Sequence[Input]) -> list[Any]:
        """Greedy, with the model's own start and forced tokens."""
        batch = self.batch(inputs)
        greedy = {"do_sample": False, "num_beams": 1, "max_length": min(_LONGEST_REPLY, self.limit), "min_length": 0}
        written = self.model.generate(input_ids=batch.ids, attention_mask=batch.mask, max_new_tokens=None, **greedy)
        return [self.vocabulary.decode(ids).strip() for ids in written.tolist()]
