"""An encoder-decoder: a reply to a text, and how likely each word of a reply is."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tokengraft.pipeline.model.adapters.task import Encoded, Input, Output, TaskAdapter, word_states

_LONGEST_REPLY = 64
# In nats. A word that the source itself finds unlikely need not be matched closely.
_FAINT = 8.0


class Seq2Seq(TaskAdapter):
    generates = True

    def prepared(self, inputs: Sequence[Input]) -> Sequence[Input]:
        """The source's own reply keeps what it does, and the text itself has the tokens of the new language."""
        own = iter(self.answers(inputs[::2]))
        return [one._replace(reply=one.text if i % 2 else next(own)) for i, one in enumerate(inputs)]

    def read(self, inputs: Sequence[Input], encoded: Encoded | None = None) -> Output:
        """`values` is the log-probability of each word of the reply, and last of the rest: its markers and spaces."""
        encoded, reply = encoded or self.encode(inputs), self.encode([Input(one.reply or "") for one in inputs])
        result = self.decode(encoded, reply)
        log_probabilities = self.log_probabilities(result, reply)
        # A token that spans words counts for the first.
        owned = reply.words & (reply.words.cumsum(1) == 1)
        words = (owned * log_probabilities[:, None]).sum(2)
        values = torch.cat([words, (log_probabilities.sum(1) - words.sum(1))[:, None]], 1)
        layers = result.decoder_hidden_states
        before_words = torch.stack([reply.at_edge(layers[depth]) for depth in (len(layers) // 2, -1)], 2)
        states = torch.cat([word_states(encoded, result), before_words], 1)
        return Output(values, states, torch.cat([encoded.is_read, reply.is_read], 1))

    def decode(self, encoded: Encoded, reply: Encoded) -> Any:
        labels = reply.ids.masked_fill(reply.mask == 0, -100)
        return self.run(encoded, labels=labels, use_cache=False)

    @staticmethod
    def log_probabilities(result: Any, reply: Encoded) -> Tensor:
        """The log-probability of each token of the reply."""
        logits = result.logits.to(reply.ids.device, torch.float32).flatten(0, 1)
        return (
            -torch.nn.functional.cross_entropy(logits, reply.ids.flatten(), reduction="none").view_as(reply.ids)
            * reply.mask
        )

    def distance(self, student: Tensor, teacher: Tensor, is_read: Tensor) -> Tensor:
        errors = torch.nn.functional.smooth_l1_loss(student, teacher, reduction="none") / (1 - teacher / _FAINT)
        return (errors.sum(1) / (teacher != 0).sum(1).clamp(min=1)).sum()

    @torch.no_grad()
    def answers(self, inputs: Sequence[Input]) -> list[Any]:
        """Greedy, with the model's own start and forced tokens."""
        encoded = self.encode(inputs)
        greedy = {"do_sample": False, "num_beams": 1, "max_length": min(_LONGEST_REPLY, self.limit), "min_length": 0}
        written = self.model.generate(input_ids=encoded.ids, attention_mask=encoded.mask, max_new_tokens=None, **greedy)
        return [self.vocabulary.decode(ids).strip() for ids in written.tolist()]
