"""Training a task model to give, under its new tokenizer, the outputs that the source gives under the old."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from tokengraft.pipeline.data.token_files import SENTENCES
from tokengraft.pipeline.model.adapters.seq2seq import Seq2Seq
from tokengraft.pipeline.model.adapters.task import Input, Output, TaskAdapter, by_length, task_adapter
from tokengraft.pipeline.model.loading import load_model
from tokengraft.pipeline.model.overlap import overlap
from tokengraft.pipeline.system.files import read_json
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.pipeline.train.ranks import Ranks
from tokengraft.pipeline.train.schedule import Schedule
from tokengraft.pipeline.train.spec import TrainingSpec
from tokengraft.pipeline.train.task_rows import TaskRows
from tokengraft.pipeline.train.task_windows import TaskWindows
from tokengraft.pipeline.train.trainer import Trainer
from tokengraft.pipeline.train.validation import Divergence, Loss, is_clearly_lower

# An output says little about which word went wrong, and the words' states say much.
STATE_WEIGHT = 0.3


class Imitator(nn.Module):
    def __init__(self, task: TaskAdapter, changes: TaskRows, runtime: Runtime) -> None:
        super().__init__()
        self.task, self.model, self.changes, self.runtime = task, task.model, changes.to(runtime.device), runtime
        changes.attach(task.model)

    def forward(self, inputs: Sequence[Input], wanted: Output) -> tuple[Tensor, Tensor]:
        """The loss to minimize and the outputs' divergence, both summed."""
        with self.runtime.autocast():
            output = self.task.read(inputs)
        divergence, distance = self.task.distances(output, wanted)
        return divergence + STATE_WEIGHT * distance, divergence.detach()


class TaskTrainer(Trainer):
    def __init__(self, spec: TrainingSpec, ranks: Ranks) -> None:
        super().__init__(spec, ranks)
        pairing, runtime, sentences = self.pairing, ranks.runtime, read_json(spec.tokens / SENTENCES)
        self.source = task_adapter(load_model(spec.source, runtime, spread=False), pairing.source, spec.source)
        self.schedule = Schedule(self.settings, self.settings.sequence_length)
        inputs, held = (self.source.inputs(sentences[split]) for split in ("train", "validation"))
        self.windows = TaskWindows(inputs, pairing, self.schedule, spec.seed + spec.earlier_seed)
        changes = TaskRows(spec, pairing, self.start, self.windows.new_shares, runtime.dtype)
        self.student = Imitator(task_adapter(self.model, pairing.target, spec.source), changes, runtime)
        self.validation = [self._taught([held[i] for i in places]) for places in by_length(held)]
        self.validation_size = sum(map(len, pairing.target.encode(sentences["validation"]))) + 1
        self._begin()
        self.held = held if isinstance(self.source, Seq2Seq) else []
        self.replies = self.source.answer_all(self.held, "replying")
        self.start_divergences, self.start_misses = self._divergences(), self._misses()
        self.start_loss = self._loss(self.start_divergences, False)

    @torch.no_grad()
    def _taught(self, inputs: Sequence[Input]) -> tuple[Sequence[Input], Output]:
        inputs = self.source.prepared(inputs)
        return inputs, self.source.read(inputs)

    def _losses(self, numbers: range) -> tuple[Tensor, tuple[float, int, int]]:
        inputs, wanted = self._taught(self.windows.training(numbers))
        loss, divergence = self.replicated(inputs, wanted)
        return loss, (float(divergence), len(inputs), 0)

    def validate(self) -> Loss:
        """Every rank reads all of it, which is little."""
        divergences = self._divergences()
        is_gain = is_clearly_lower(divergences, self.start_divergences) and self._replies_hold()
        return self._loss(divergences, not is_gain)

    def _replies_hold(self) -> bool:
        """A decoder's probabilities can come nearer to the source's while what it writes moves away."""
        if not self.held:
            return True
        if (self.pairing.shared < 0).any():
            return bool(self._misses().mean() <= self.start_misses.mean())
        # Every row began as the source's own, so moving it risks all other text.
        return is_clearly_lower(self._misses(), self.start_misses)

    def _loss(self, divergences: np.ndarray, is_doubtful: bool) -> Loss:
        total, inputs, doubts = self.ranks.sum(float(divergences.sum()), len(divergences), is_doubtful)
        return Divergence(total, inputs, 0, is_doubtful=bool(doubts))

    @torch.no_grad()
    def _divergences(self) -> np.ndarray:
        """Of each validation input."""
        task = self.student.task
        found: list[Tensor] = []
        for inputs, wanted in self.validation:
            with self.ranks.runtime.autocast():
                output = task.read(inputs)
            parts = (part.split(1) for part in (output.values, wanted.values, output.is_read & wanted.is_read))
            found += map(task.divergence, *parts)
        return torch.stack(found).cpu().numpy()

    def _misses(self) -> np.ndarray:
        """How far each greedy reply is from the source's."""
        with self.ranks.runtime.autocast():
            replies = self.student.task.answer_all(self.held, "replying")
        return 1 - np.array(list(map(overlap, replies, self.replies)))
