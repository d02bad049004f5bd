"""Training tokens that are only read: after them, the model must be in the state that their pieces leave it in.

Only their input rows change, so on the old tokens the model is still the source, and is its own teacher.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tokengraft.pipeline.checkpoint.embeddings import Embeddings
from tokengraft.pipeline.data.token_files import TokenFiles
from tokengraft.pipeline.model.adapters.task import softmax_divergence
from tokengraft.pipeline.model.blocks import blocks_of, early_depth, early_states, state_distance, watching
from tokengraft.pipeline.model.lm_head import LogitRule
from tokengraft.pipeline.model.loading import context_limit, final_hidden, linear, scale_of
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.teacher.aligned_positions import Retokenizer
from tokengraft.pipeline.teacher.cache import readable
from tokengraft.pipeline.teacher.surprisal import padded
from tokengraft.pipeline.train.features import Features, describe_new_inputs
from tokengraft.pipeline.train.ranks import Ranks
from tokengraft.pipeline.train.row_changes import RATES, Change, spread_of
from tokengraft.pipeline.train.schedule import Schedule
from tokengraft.pipeline.train.spec import TrainingSpec
from tokengraft.pipeline.train.trainer import Trainer
from tokengraft.pipeline.train.validation import Divergence, Loss
from tokengraft.pipeline.train.warm_start import INPUT_RATE, minimize

# Predictions are compared over the corpus's commonest old tokens, so that no step has a whole softmax.
_COMPARED_TOKENS = 8192
_VALIDATION_TOKENS = 1024
_WINDOWS_PER_BATCH = 3


@dataclass(frozen=True)
class Readings:
    """Some windows in both tokenizations, each after the start token."""

    merged: Tensor
    unmerged: Tensor
    ours: tuple[np.ndarray, np.ndarray]
    theirs: tuple[np.ndarray, np.ndarray]
    """The places at which each has read the same text."""


class InputChanges(nn.Module):
    def __init__(self, features: Features, start: Embeddings, dtype: torch.dtype) -> None:
        super().__init__()
        self.input, self.spread = Change(features, len(start), start.input.shape[1], dtype), spread_of(start.input)

    def forward(self, ids: Tensor) -> Tensor:
        is_new = self.input.slots[ids] < len(self.input.ids)
        slots = self.input.slots[ids] * is_new
        return (self.input.mapped(slots) + torch.embedding(self.input.residual, slots)) * is_new[..., None]

    def parameter_groups(self, rate: float) -> list[Json]:
        return [
            {"params": [part], "peak": rate * RATES[name] * self.spread, "body": False}
            for name, part in self.named_parameters()
        ]

    @torch.no_grad()
    def fold_into(self, rows: Embeddings) -> None:
        ids = self.input.ids
        rows.input[ids.cpu()] = (rows.input[ids.cpu()] + self(ids).cpu()).to(rows.input.dtype)


class PromptReader(nn.Module):
    head: Tensor
    bias: Tensor

    def __init__(self, model: PreTrainedModel, changes: InputChanges, start: Embeddings, compared: np.ndarray) -> None:
        super().__init__()
        self.model, self.changes, self.rule = model, changes, LogitRule.of(model)
        self.depths = early_depth(model), min(2 * early_depth(model), len(blocks_of(model)))
        bias = torch.zeros(len(start)) if start.bias is None else start.bias
        for name, part in (("head", start.head), ("bias", bias)):
            self.register_buffer(name, part[compared].to(changes.input.ids.device, torch.float32), persistent=False)
        scale = scale_of(embedding := model.get_input_embeddings())
        embedding.register_forward_hook(lambda _, given, rows: (rows + scale * changes(given[0])).to(rows.dtype))

    def _read(self, ids: Tensor, places: tuple[np.ndarray, np.ndarray]) -> list[Tensor]:
        with watching(self.model, self.depths) as states:
            hidden = final_hidden(self.model, input_ids=ids)[places].float()
        return [self.rule.finish(linear(hidden, self.head, self.bias)), *(states[one][places] for one in self.depths)]

    def forward(self, readings: Readings) -> tuple[Tensor, Tensor]:
        """The loss to minimize and the predictions' divergence, both summed."""
        with torch.no_grad():
            wanted, *their_states = self._read(readings.unmerged, readings.theirs)
        logits, *states = self._read(readings.merged, readings.ours)
        divergence = softmax_divergence(logits, wanted).sum()
        return divergence + sum(map(state_distance, states, their_states)), divergence.detach()

    def low_distance(self, readings: Readings) -> Tensor:
        with torch.no_grad():
            (wanted,) = early_states(self.model, readings.unmerged, self.depths[:1])
        (states,) = early_states(self.model, readings.merged, self.depths[:1])
        return state_distance(states[readings.ours], wanted[readings.theirs])


class ReadOnlyTrainer(Trainer):
    def __init__(self, spec: TrainingSpec, ranks: Ranks) -> None:
        super().__init__(spec, ranks)
        pairing, files = self.pairing, TokenFiles.open(spec.tokens)
        self.retokenize = Retokenizer(pairing.source, pairing.target)
        # Retained text has hardly a row to teach, and nothing can be forgotten.
        self.windows = spec.model_copy(update={"retain_share": 0}).windows(
            files, pairing.target, context_limit(self.model) - 1
        )
        self.schedule = Schedule(self.settings, self.windows.length)
        self.validation = self.windows.validation(max(_VALIDATION_TOKENS, self.settings.tokens // 64))
        self.validation_size = 2 * self.validation.size
        changes = InputChanges(describe_new_inputs(spec, pairing, self.start, files), self.start, ranks.runtime.dtype)
        counts = np.bincount(self.retokenize(files.openings()[0][: 32 * _COMPARED_TOKENS]).ids)
        compared = np.argsort(-counts[: len(self.start)], kind="stable")[:_COMPARED_TOKENS]
        self.student = PromptReader(self.model, changes.to(ranks.runtime.device), self.start, compared)
        self._begin()
        self.start_loss = self.validate()

    def _readings(self, windows: np.ndarray) -> Readings:
        spelled = [readable(self.model, self.retokenize(window)) for window in windows]
        ends = np.stack([np.append(0, np.where(one.ends <= len(one.ids), one.ends, -1)) for one in spelled])
        row, place = np.nonzero(ends >= 0)
        source, target, device = self.pairing.source, self.pairing.target, self.ranks.runtime.device
        merged = torch.from_numpy(np.insert(windows, 0, target.start, axis=1))
        unmerged = padded([np.append(source.start, one.ids) for one in spelled])
        return Readings(merged.to(device), unmerged.to(device), (row, place), (row, ends[row, place]))

    def warm_start(self) -> None:
        """Through the lowest third of the blocks, on windows beyond those that the whole model will read."""
        first, count = self.schedule.windows, self.settings.reading_size // self.schedule.length // 2
        batches = [np.arange(n, n + _WINDOWS_PER_BATCH) for n in range(first, first + count, _WINDOWS_PER_BATCH)]

        def loss(numbers: np.ndarray) -> Tensor:
            return self.student.low_distance(self._readings(self.windows.training(range(numbers[0], numbers[-1] + 1))))

        groups = self.student.changes.parameter_groups(INPUT_RATE * self.settings.learning_rate)
        minimize(loss, batches, groups, "distilling input rows")
        self.ranks.agree(list(self.student.changes.parameters()))

    def _losses(self, numbers: range) -> tuple[Tensor, tuple[float, int, int]]:
        readings = self._readings(self.windows.training(numbers))
        loss, divergence = self.replicated(readings)
        return loss, (float(divergence), len(readings.ours[0]), 0)

    @torch.no_grad()
    def validate(self) -> Loss:
        """Every rank reads all of it, which is little."""
        totals = np.zeros(2)
        for first in range(0, len(self.validation), _WINDOWS_PER_BATCH):
            readings = self._readings(self.validation[first : first + _WINDOWS_PER_BATCH])
            totals += float(self.student(readings)[1]), len(readings.ours[0])
        nats, places = self.ranks.sum(*totals.tolist())
        return Divergence(nats, places, 0)
