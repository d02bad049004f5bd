"""The source as teacher: its predictions for the windows that it has read, weighed against the text."""

import logging
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from tokengraft.pipeline.align.signal import TokenizerPair
from tokengraft.pipeline.config.stages import TrainSettings
from tokengraft.pipeline.model.adapters.language import Examples
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.system.progress import parts
from tokengraft.pipeline.teacher.cache import TeacherCache
from tokengraft.pipeline.train import warm_start
from tokengraft.pipeline.train.loss import LossTerm
from tokengraft.pipeline.train.soft_targets import SoftTargets, mixture_weight
from tokengraft.pipeline.train.spec import TrainingSpec
from tokengraft.pipeline.train.student import Objective, Student

log = logging.getLogger(__name__)

_MOST_WEIGHT = 0.8
_SHORTLIST = 4096
_COUNTED_BLOCKS = 64


def objective(spec: TrainingSpec, pairing: TokenizerPair, student: Student) -> Objective | None:
    return Source(TeacherCache.open(spec.reading), student, spec.settings) if spec.reading else None


class Source(Objective):
    def __init__(self, reading: TeacherCache, student: Student, settings: TrainSettings) -> None:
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

        self.best_nats = self._held_out_nats(note)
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
        """The head is fitted to the source's states, which helps only where the student's have come close to them."""
        if self.settings.origin:  # its rows are past that, and its body may no longer give the source's states
            return
        student, rate = self.student, self.settings.learning_rate
        distilling, fitting = parts(6, 1)
        with distilling:
            is_closer = self._helps("input rows", lambda: warm_start.distil_input_rows(student, self.reading, rate))
        # The reading's remainder stands for exactly the rows that an extension keeps.
        if is_closer and not student.changes.tied and np.array_equal(self.trained, self.reading.changing):
            targets = self.targets.over(self.trained, remainder=True)
            with fitting:
                self._helps("head", lambda: warm_start.fit_head(student, targets, rate))

    def _helps(self, name: str, phase: Callable[[], None]) -> bool:
        """Runs it, and undoes it unless validation improves."""
        changes = self.student.changes
        before = {key: part.clone() for key, part in changes.state_dict().items()}
        phase()
        nats = self._held_out_nats()
        log.info("The warm start of the %s changed the held-out loss by %+.1f nats.", name, nats - self.best_nats)
        if nats < self.best_nats:
            self.best_nats = nats
            return True
        changes.load_state_dict(before)
        return False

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
