"""A teacher with any vocabulary: approximate likelihood matching (Minixhofer et al., 2025).

The text is cut where both tokenizations have a boundary, and each chunk should be as likely to the student as it is to
the teacher. It goes with `CrossEntropy`, whose part for each chunk it replaces.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from tokengraft.pipeline.model.blocks import FINAL
from tokengraft.pipeline.teacher.teacher import Targets
from tokengraft.pipeline.train.losses import label_losses, teacher_positions, window_numbers
from tokengraft.pipeline.train.student import Batch, Loss, Predictions
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

# Where the teacher expects a word to go on, a chunk's likelihood says more of its tokenizer than of the text.
_LEAST_BOUNDARY = np.log(0.1)
# Added to each chunk's cross-entropy, so that one that the student is sure of does not swamp the gradient.
_FLOOR = 0.1


@dataclass(frozen=True, eq=False, kw_only=True)
class ALM(Loss):
    reads_logits: bool = True

    def __call__(self, student: Predictions, teacher: Targets, batch: Batch) -> Tensor:
        """A chunk that straddles two blocks of positions is left to the text alone, as is what no chunk covers."""
        starts, ends, wanted = self.chunks(student, teacher, batch)
        so_far = torch.nn.functional.pad(label_losses(student, batch).cumsum(0), (1, 0))
        cross_entropy = so_far[ends] - so_far[starts]
        openers = student.subset.columns(_word_openers(batch.vocabulary))
        given = cross_entropy - student.log_probabilities[ends][:, openers[openers >= 0]].logsumexp(1) + _FLOOR
        floored = given.new_tensor(wanted) + _FLOOR
        # The paper's binary divergence times its temperature, in the limit of a high one.
        return (given - floored - floored * (given / floored).log() - cross_entropy).sum()

    def chunks(self, student: Predictions, teacher: Targets, batch: Batch) -> tuple[np.ndarray, ...]:
        """Where each begins and ends among these positions, and what it and a word's end after it cost the teacher."""
        positions = teacher_positions(student, teacher, batch)
        aligned = np.flatnonzero(positions >= 0)
        if not len(aligned):
            return aligned, aligned, np.zeros(0)
        first, last = positions[aligned[0]], positions[aligned[-1]]
        openers, following, parts = _word_openers(self.teacher.vocabulary), teacher.ids[first + 1 : last + 2], []
        for block, logits in self.teacher.lm_head.logits(teacher.states[FINAL][first : last + 1]):
            logs = logits.log_softmax(-1)
            boundary = logs[:, openers[openers < logs.shape[1]]].logsumexp(1)
            parts.append(torch.stack([logs[np.arange(len(logs)), following[block]], boundary]))
        taken, boundaries = torch.cat(parts, 1).cpu().double().numpy()
        cuts = aligned[boundaries[positions[aligned] - first] > _LEAST_BOUNDARY]
        read, windows = positions[cuts] - first, window_numbers(student, batch)[cuts]
        costs = -np.diff(np.append(0, taken.cumsum())[read]) - boundaries[read[1:]]
        is_whole = windows[1:] == windows[:-1]
        return cuts[:-1][is_whole], cuts[1:][is_whole], costs[is_whole]


@lru_cache(maxsize=2)
def _word_openers(vocabulary: Vocabulary) -> np.ndarray:
    """The tokens after which the text before them is a whole word."""
    return np.flatnonzero(vocabulary.special | [token[:1].isspace() for token in vocabulary.tokens])
