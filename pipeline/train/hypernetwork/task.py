"""An encoder's hypernetwork: with pairs merged anew in each batch, the model must give the outputs that it gave."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tokengraft.pipeline.checkpoint.embeddings import Embeddings
from tokengraft.pipeline.data.token_files import SENTENCES
from tokengraft.pipeline.experimental.hypernetwork import Hypernetwork, source_statistics
from tokengraft.pipeline.experimental.tokenizations import merge_tokens
from tokengraft.pipeline.model.adapters.task import Batch, Input, TaskAdapter, by_length, task_adapter
from tokengraft.pipeline.system.files import read_json
from tokengraft.pipeline.train.hypernetwork.base import Composed, HypernetworkTrainer
from tokengraft.pipeline.train.ranks import Ranks
from tokengraft.pipeline.train.schedule import Schedule
from tokengraft.pipeline.train.spec import TrainingSpec
from tokengraft.pipeline.train.task_trainer import STATE_WEIGHT
from tokengraft.pipeline.train.task_windows import TaskWindows
from tokengraft.pipeline.train.validation import Divergence, Loss

_SAVINGS = (0.1, 0.5)
_COUNTED_SENTENCES = 50_000


class ComposedTask(Composed):
    def __init__(self, task: TaskAdapter, composer: Hypernetwork, source: Embeddings) -> None:
        super().__init__(task.model, composer)
        self.task, self.source = task, source

    def forward(self, inputs: Sequence[Input], saving: float, others: Sequence[Input] = ()) -> tuple[Tensor, Tensor]:
        """The loss to minimize and the outputs' divergence, both summed. `others` count for the merges alone."""
        task, batch = self.task, self.task.batch(inputs)
        with torch.no_grad():
            wanted = task.read(inputs, batch)
        parts = [batch, task.batch(others)] if others else [batch]
        texts = [ids[mask > 0].cpu().numpy() for part in parts for ids, mask in zip(part.ids, part.mask, strict=True)]
        pieces, lengths = merge_tokens(task.vocabulary, texts, saving=saving)
        lengths = lengths[: len(inputs)]
        pieces = pieces.of_rows(np.arange(lengths.sum()))
        merged, several = _merged(batch, pieces.counts, lengths, task.pad), np.flatnonzero(pieces.counts > 1)
        rows = self.source.input[merged.ids.cpu()].to(batch.ids.device, torch.float32)
        places = tuple(merged.mask.nonzero()[several].T)
        rows = rows.index_put(places, self.changes.input_rows(pieces.of_rows(several), self.source.input))
        with self.reading(rows):
            divergence, distance = task.distances(task.read(inputs, merged), wanted)
        return divergence + STATE_WEIGHT * distance, divergence.detach()


def _merged(batch: Batch, counts: np.ndarray, lengths: np.ndarray, pad: int) -> Batch:
    """A merged token has its first piece's id and type, and spells every word that a piece does."""
    device, is_read = batch.ids.device, batch.mask > 0
    mask = torch.from_numpy(np.arange(max(1, lengths.max())) < lengths[:, None]).to(device)
    firsts = torch.from_numpy(counts.cumsum() - counts).to(device)
    ids, types = torch.full(mask.shape, pad, device=device), torch.zeros_like(mask, dtype=torch.long)
    ids[mask], types[mask] = batch.ids[is_read][firsts], batch.types[is_read][firsts]
    row, place = mask.nonzero().repeat_interleave(torch.from_numpy(counts).to(device), 0).T
    words = torch.zeros(*mask.shape, batch.words.shape[1], device=device)
    words.index_put_((row, place), batch.words.mT[is_read].float(), accumulate=True)
    return Batch(ids, mask.long(), types, words.mT > 0)


class TaskHypernetworkTrainer(HypernetworkTrainer):
    def __init__(self, spec: TrainingSpec, ranks: Ranks) -> None:
        super().__init__(spec, ranks)
        source, sentences = self.pairing.source, read_json(spec.tokens / SENTENCES)
        task = task_adapter(self.model, source, spec.source)
        self.schedule = Schedule(self.settings, self.settings.sequence_length)
        inputs, held = (task.inputs(sentences[split]) for split in ("train", "validation"))
        self.windows = TaskWindows(inputs, self.pairing, self.schedule, spec.seed)
        self.validation = [[held[i] for i in places] for places in by_length(held)]
        self.validation_size = 2 * sum(map(len, source.encode(sentences["validation"]))) + 1
        statistics = source_statistics(self.start, [source.stream(sentences["train"][:_COUNTED_SENTENCES])], None)
        self.student = ComposedTask(task, Hypernetwork(statistics), self.start)
        self._begin()
        self.start_loss = self.validate()

    def _losses(self, numbers: range) -> tuple[Tensor, tuple[float, int, int]]:
        """Pairs are counted over the whole batch, however it is shared out or cut up."""
        inputs, size = self.windows.training(numbers), self.settings.batch_size
        batch = range(first := numbers[0] // size * size, min(first + size, self.schedule.windows))
        others = [one for n in batch if n not in numbers for one in self.windows.training(range(n, n + 1))]
        saving = np.random.default_rng([self.spec.seed, first // size]).uniform(*_SAVINGS)
        loss, divergence = self.replicated(inputs, saving, others)
        return loss, (float(divergence), len(inputs), 0)

    @torch.no_grad()
    def validate(self) -> Loss:
        total = sum(float(self.student(inputs, float(np.mean(_SAVINGS)))[1]) for inputs in self.validation)
        nats, inputs = self.ranks.sum(total, sum(map(len, self.validation)))
        return Divergence(nats, inputs, 0)
