"""The source as teacher: its predictions for the windows that it has read, weighed against the text."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tokengraft.pipeline.align.signal import Pairing
from tokengraft.pipeline.config.train import TrainSettings
from tokengraft.pipeline.model.kinds import Examples
from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.teacher.reading import Reading
from tokengraft.pipeline.train import warm_start
from tokengraft.pipeline.train.loss import LossTerm
from tokengraft.pipeline.train.soft_targets import SoftTargets, mixture_weight
from tokengraft.pipeline.train.spec import TrainingSpec
from tokengraft.pipeline.train.student import Objective, Student

_MOST_WEIGHT = 0.8
_SHORTLIST = 8192
_COUNTED_BLOCKS = 64


def objective(spec: TrainingSpec, pairing: Pairing, student: Student) -> Objective | None:
    return Source(Reading.open(spec.reading), student, spec.settings) if spec.reading else None


class Source(Objective):
    def __init__(self, reading: Reading, student: Student, settings: TrainSettings) -> None:
        self.reading, self.student, self.settings = reading, student, settings
        targets, self.trained = SoftTargets.of(reading), student.changes.head.ids.cpu().numpy()
        self.weight = self._weigh(targets)
        self.targets = targets.weighing(self.weight)
        # A body that learns could raise the logits that are left out.
        self.frozen = self._likely_frozen() if settings.body == "frozen" else None
        self.listed = self.targets if self.frozen is None else self.targets.over(np.append(self.trained, self.frozen))

    @torch.no_grad()
    def _held_out_nats(self, *terms: LossTerm) -> float:
        states = self.student.states(self.reading.windows[self.reading.is_held_out])
        return float(self.student.head_loss(*states, terms)[0])

    def _weigh(self, targets: SoftTargets) -> float:
        """By how well the source and the student each foresee the next source token in validation text."""
        reading, held, found = self.reading, self.reading.is_held_out, []
        is_taught, following = targets.is_taught[held].ravel(), reading.following[held].clip(min=0).reshape(-1, 1)

        def note(positions: slice, log_probabilities: Tensor, loss: Tensor) -> Tensor:
            found.append(targets.chances(log_probabilities, following[positions])[:, 0])
            return loss

        self.start_nats = self._held_out_nats(note)
        weight = mixture_weight(reading.chance[held].ravel()[is_taught], torch.cat(found).cpu().numpy()[is_taught])
        return round(_MOST_WEIGHT * weight, 2)

    def _likely_frozen(self) -> np.ndarray:
        """Those that occur in the reading, and those that the source most expects there.

        The others hold so little probability that leaving them out of the softmax hardly changes a gradient, and a
        step's cost then does not grow with the old vocabulary.
        """
        reading = self.reading
        blocks = np.array_split(reading.draws, _COUNTED_BLOCKS)
        expected = reading.matrix @ sum(np.bincount(one.ravel(), minlength=reading.matrix.shape[1]) for one in blocks)
        expected[self.trained] = -1
        return np.setdiff1d(np.append(np.argsort(-expected, kind="stable")[:_SHORTLIST], reading.windows), self.trained)

    def warm_start(self) -> None:
        """Where the source hardly knows the text, its states may be worse than those that the head was fitted to."""
        if self.settings.origin:  # its rows are past that, and its body may no longer give the source's states
            return
        changes, rate = self.student.changes, self.settings.learning_rate
        before = {name: part.clone() for name, part in changes.input.state_dict().items()}
        warm_start.distil_input_rows(self.student, self.reading, rate)
        if self._held_out_nats() >= self.start_nats:
            changes.input.load_state_dict(before)
            return
        # The reading's remainder stands for exactly the rows that an extension keeps.
        if not changes.tied and np.array_equal(self.trained, self.reading.changing):
            warm_start.fit_head(self.student, self.targets.over(self.trained, remainder=True), rate)

    def _has_read(self, numbers: Sequence[int]) -> bool:
        return numbers[-1] < self.reading.training_windows

    def shortlist(self, numbers: Sequence[int]) -> Tensor | None:
        if self.frozen is None or not self._has_read(numbers):
            return None
        return torch.from_numpy(self.frozen).to(self.student.runtime.device)

    def on_predictions(self, examples: Examples, numbers: Sequence[int]) -> LossTerm | None:
        if numbers[0] >= self.reading.training_windows:
            return None
        length, targets = examples.inputs.shape[1], self.listed if self._has_read(numbers) else self.targets
        return targets.term(np.repeat(numbers, length), np.tile(range(length), len(numbers)))

    def report(self) -> Json:
        return {"source_weight": self.weight}
