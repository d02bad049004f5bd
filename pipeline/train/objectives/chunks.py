"""A teacher with another vocabulary: approximate likelihood matching (Minixhofer et al., 2025).

The text is cut where both tokenizations have a boundary, and each chunk should be as likely to the student as it is to
the teacher.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from tokengraft.pipeline.model.adapters.language import Examples
from tokengraft.pipeline.model.lm_head import LMHead
from tokengraft.pipeline.model.loading import final_hidden
from tokengraft.pipeline.teacher.aligned_positions import Retokenizer
from tokengraft.pipeline.teacher.cache import readable
from tokengraft.pipeline.teacher.surprisal import padded
from tokengraft.pipeline.train.loss import LossTerm
from tokengraft.pipeline.train.student import Objective
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

# Where the teacher expects a word to go on, a chunk's likelihood says more of its tokenizer than of the text.
_LEAST_BOUNDARY = np.log(0.1)
# Added to each chunk's nats, so that one that the student is sure of does not swamp the gradient.
_FLOOR = 0.1


class ChunkTeacher(Objective):
    judges = True

    def __init__(self, model: PreTrainedModel, theirs: Vocabulary, ours: Vocabulary, weight: float) -> None:
        self.model, self.head, self.retokenize, self.weight = (
            model,
            LMHead(model),
            Retokenizer(theirs, ours),
            weight,
        )
        self.our_openers, self.their_openers = (_word_openers(one).to(model.device) for one in (ours, theirs))

    def on_predictions(self, examples: Examples, numbers: Sequence[int]) -> LossTerm:
        windows = examples.labels.view(examples.inputs.shape).cpu().numpy()
        starts, ends, wanted = self._chunks(windows)

        def term(positions: slice, log_probabilities: Tensor, loss: Tensor) -> Tensor:
            """A chunk that straddles two slices of the loss is left to the text alone, as is what no chunk covers."""
            first, device = positions.start, log_probabilities.device
            inside = (starts >= first) & (ends < first + len(log_probabilities))
            begin, end = starts[inside] - first, ends[inside] - first
            places = np.arange(len(log_probabilities))
            # Each position's chunk. Those outside all of them go to one more, which is dropped.
            chunk = np.searchsorted(end, places, "right")
            chunk[places < np.append(begin, 0)[chunk]] = len(end)
            chunks, after, theirs = (
                torch.from_numpy(part).to(device) for part in (chunk, end, wanted[inside].astype(np.float32))
            )
            each = -log_probabilities.gather(1, examples.labels[positions, None])[:, 0]
            nats = each.new_zeros(len(end) + 1).index_add(0, chunks, each)[:-1]
            ours, theirs = nats - _boundary(log_probabilities[after], self.our_openers) + _FLOOR, theirs + _FLOOR
            # The paper's binary divergence times its temperature, in the limit of a high one.
            divergence = ours - theirs - theirs * (ours / theirs).log()
            return loss + self.weight * (divergence - nats).sum()

        return term

    @torch.no_grad()
    def _chunks(self, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Where each begins and ends among the student's positions, and its nats to the teacher."""
        spelled = [readable(self.model, self.retokenize(window)) for window in windows]
        ids = padded([np.append(self.retokenize.source.start, one.ids) for one in spelled]).to(self.model.device)
        hidden, following = final_hidden(self.model, input_ids=ids).flatten(0, 1), ids.roll(-1, 1).view(-1, 1)
        parts = []
        for block, logits in self.head.logits(hidden):
            chances = logits.log_softmax(-1)
            parts.append(
                torch.stack([chances.gather(1, following[block])[:, 0], _boundary(chances, self.their_openers)])
            )
        taken, boundary = torch.cat(parts, 1).view(2, *ids.shape).cpu().double().numpy()
        so_far = np.pad(taken.cumsum(1), ((0, 0), (1, 0)))
        # At each of the student's positions, how many of its own tokens the teacher has read.
        read = np.stack([np.append(0, np.where(one.ends <= len(one.ids), one.ends, -1)[:-1]) for one in spelled])
        is_cut = (read >= 0) & (np.take_along_axis(boundary, read.clip(min=0), 1) > _LEAST_BOUNDARY)
        row, place = np.nonzero(is_cut)
        at, whole = (row, read[row, place]), row[1:] == row[:-1]
        nats = -np.diff(so_far[at]) - boundary[at][1:]
        positions = row * windows.shape[1] + place
        return positions[:-1][whole], positions[1:][whole], nats[whole]


def _word_openers(vocabulary: Vocabulary) -> Tensor:
    """The tokens after which the text before them is a whole word."""
    return torch.from_numpy(np.flatnonzero(vocabulary.special | [token[:1].isspace() for token in vocabulary.tokens]))


def _boundary(log_probabilities: Tensor, openers: Tensor) -> Tensor:
    return log_probabilities[:, openers[openers < log_probabilities.shape[1]]].logsumexp(1)
