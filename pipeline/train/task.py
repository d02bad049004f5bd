"""The recipe for a task model: under its new tokenizer, it must give the source's outputs."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from tokengraft.pipeline.align.signal import TokenizerPair
from tokengraft.pipeline.checkpoint.architecture import input_tables
from tokengraft.pipeline.checkpoint.embeddings import Embeddings
from tokengraft.pipeline.data.token_files import SENTENCES
from tokengraft.pipeline.model.adapters.task import Input, Output, TaskAdapter, by_length, overlap, task_adapter
from tokengraft.pipeline.model.loading import load_model, scale_of
from tokengraft.pipeline.system.files import read_json
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.pipeline.train.context import TrainingContext
from tokengraft.pipeline.train.embedders import INPUT_RATES, Delta, add_rows, scaled_rates
from tokengraft.pipeline.train.engine import Recipe
from tokengraft.pipeline.train.features import Features, TokenDescriber
from tokengraft.pipeline.train.spec import Validation
from tokengraft.pipeline.train.student import Embedder, Loss, ParamGroup, Student

_RATES, _HEAD_RATE = INPUT_RATES | {"residual": 60.0}, 0.25
_LEAST_SHARE = 0.02
# An output says little about which word went wrong, and the words' hidden states say much.
_STATE_WEIGHT = 0.3
# The corpus is searched for this many times the budget.
_CHOICE = 32
_BYTES_PER_TOKEN = 4
# One-sided, at 95%.
_STANDARD_ERRORS = 1.645


@dataclass(frozen=True)
class TaskBatch:
    inputs: Sequence[Input]

    @property
    def count(self) -> int:
        return len(self.inputs)

    @property
    def size(self) -> float:
        return len(self.inputs)


@dataclass(frozen=True, eq=False)
class TaskTeacher:
    adapter: TaskAdapter

    @torch.no_grad()
    def targets(self, batch: TaskBatch, depths: Collection[int] = ()) -> Output:
        return self.adapter.read(batch.inputs)

    def losses(self) -> list[Loss]:
        return [OutputDistance(teacher=self), WordStates(teacher=self, weight=_STATE_WEIGHT)]


class OutputDistance(Loss):
    def __call__(self, student: Output, teacher: Output, batch: TaskBatch) -> Tensor:
        return self.teacher.adapter.distance(student.values, teacher.values, student.is_read & teacher.is_read)


class WordStates(Loss):
    def __call__(self, student: Output, teacher: Output, batch: TaskBatch) -> Tensor:
        return student.state_distance(teacher)


class TaskStudent(Student):
    def __init__(self, adapter: TaskAdapter, embedder: Embedder, runtime: Runtime) -> None:
        super().__init__(adapter.model, embedder, runtime)
        self.adapter = adapter

    def outputs(self, batch: TaskBatch, depths: Collection[int] = ()) -> Output:
        with self.runtime.autocast():
            return self.adapter.read(batch.inputs)


class TaskDelta(Embedder):
    """It hooks into the model, which may generate by itself. Only an encoder-decoder has an LM head, tied or not."""

    def __init__(self, context: TrainingContext, new_shares: np.ndarray) -> None:
        """An embedding that is mostly used as it was is right already, so it moves by its share of new uses."""
        super().__init__()
        describer, start = TokenDescriber(context), context.stored()
        ids = describer.trained_ids(start)[0]

        def delta(side: str, factor: float) -> Delta:
            source = getattr(describer.source, side)
            features = self.describe(describer, ids, source, getattr(start, side))
            features = replace(features, shares=new_shares[ids] + _LEAST_SHARE)
            return Delta(features, getattr(start, side), context.runtime.dtype, scaled_rates(_RATES, source, factor))

        self.input = delta("input", 1.0)
        self.head = self.input if start.tied else delta("head", _HEAD_RATE)
        for table in set(input_tables(context.model).values()):
            table.register_forward_hook(partial(self._embed, scale_of(table)))
        if (head := context.model.get_output_embeddings()) is not None:
            head.register_forward_hook(self._add_logits)

    def describe(self, describer: TokenDescriber, ids: np.ndarray, source: Tensor, start: Tensor) -> Features:
        """Given one of the source's tables, and the same one as training finds it."""
        return describer.by_pieces(ids, source)

    def _embed(self, scale: float, table: nn.Module, given: tuple[Tensor, ...], output: Tensor) -> Tensor:
        with torch.autocast(output.device.type, enabled=False):
            return (output + scale * self.input(given[0])).to(output.dtype)

    def _add_logits(self, head: nn.Module, given: tuple[Tensor, ...], logits: Tensor) -> Tensor:
        added = self.head.logits(given[0].float().flatten(0, -2)).view(*logits.shape[:-1], -1)
        return logits.index_add(-1, torch.cat(self.head.blocks()), added.to(logits.dtype))

    def groups(self, rate: float) -> list[ParamGroup]:
        return self.input.groups(rate) + ([] if self.head is self.input else self.head.groups(rate))

    @torch.no_grad()
    def fold_into(self, stored: Embeddings) -> None:
        for ids in self.input.blocks():
            add_rows(stored.input, ids, self.input(ids))
            if self.head is not self.input:
                add_rows(stored.head, ids, self.head(ids))


class TaskWindows:
    """The inputs that the new tokenizer cuts in another way than the source's, about a sequence's length at a time."""

    def __init__(self, context: TrainingContext, inputs: Sequence[Input]) -> None:
        pair, length, size = context.pair, context.settings.sequence_length, context.settings.batch_size
        budget = context.spec.windows_in_budget(length) * length
        draw = np.random.default_rng(context.spec.seed + context.spec.earlier_seed)
        order = draw.permutation(len(inputs))
        enough = np.searchsorted(np.cumsum([inputs[i].size for i in order]), _CHOICE * _BYTES_PER_TOKEN * budget)
        inputs = [inputs[i] for i in order[: enough + 1]]
        texts = [f"{one.text} {one.pair}" if one.pair else one.text for one in inputs]
        in_target, in_source = pair.target.encode(texts), pair.source.encode(texts)
        lengths = np.array([len(ids) + 2 for ids in in_target])
        self.new_shares = new_shares(pair, in_target, in_source)
        dropped = ~np.isin(np.arange(len(pair.source)), pair.shared)
        interest = (_novelty(in_target, pair.shared < 0) + _novelty(in_source, dropped)) / lengths
        # Drawn without replacement, with probabilities that go by their interest.
        chosen = np.argsort(draw.exponential(size=len(inputs)) / (interest + 1e-12))
        most = np.count_nonzero(interest) or len(inputs)
        chosen = chosen[: min(int(np.searchsorted(lengths[chosen].cumsum(), budget)) + 1, most)]
        self.windows = [[inputs[i] for i in chosen[window]] for window in packed(lengths[chosen], length, size, draw)]

    def training(self, numbers: Collection[int]) -> list[Input]:
        return [one for number in numbers for one in self.windows[number % len(self.windows)]]


def new_shares(pair: TokenizerPair, in_target: list[np.ndarray], in_source: list[np.ndarray]) -> np.ndarray:
    """Of each token's uses, those that the source would not have made."""
    uses = np.bincount(np.concatenate(in_target), minlength=len(pair.target))
    before = np.bincount(np.concatenate(in_source), minlength=len(pair.source))[pair.shared]
    return np.where(pair.shared < 0, 1, (uses - before).clip(min=0) / (uses + 1))


def packed(lengths: np.ndarray, length: int, batch_size: int, draw: np.random.Generator) -> list[np.ndarray]:
    """The inputs' places, in windows of about `length`. A batch holds inputs of one length, so little is padding."""
    order = np.argsort(lengths, kind="stable")
    windows = np.split(order, np.flatnonzero(np.diff((lengths[order].cumsum() - lengths[order]) // length)) + 1)
    whole = np.arange(max(1, len(windows) // batch_size) * batch_size).reshape(-1, batch_size) % len(windows)
    return [windows[number] for number in draw.permutation(whole).ravel()]


def _novelty(documents: list[np.ndarray], is_changed: np.ndarray) -> np.ndarray:
    """A rare token counts for more, so that a small budget meets many."""
    ids = np.concatenate(documents)
    worth = is_changed / np.bincount(ids, minlength=len(is_changed)).clip(min=1) ** 0.25
    return np.bincount(np.repeat(np.arange(len(documents)), list(map(len, documents))), worth[ids], len(documents))


def is_clearly_lower(after: np.ndarray, before: np.ndarray) -> bool:
    """Of two losses on each of the same inputs: by more than the choice of inputs explains."""
    change = after - before
    return bool(change.mean() + _STANDARD_ERRORS * change.std() / math.sqrt(max(1, len(change) - 1)) < 0)


def recipe(context: TrainingContext) -> Recipe:
    spec, pair, sentences = context.spec, context.pair, read_json(context.spec.tokens / SENTENCES)
    source = task_adapter(load_model(spec.source, context.runtime, spread=False), pair.source, spec.source)
    inputs, held = (source.inputs(sentences[split]) for split in ("train", "validation"))
    windows, teacher = TaskWindows(context, inputs), TaskTeacher(source)
    embedder = TaskDelta(context, windows.new_shares)
    student = TaskStudent(task_adapter(context.model, pair.target, spec.source), embedder, context.runtime)
    validation = [TaskBatch(source.prepared([held[i] for i in places])) for places in by_length(held)]
    targets, asked = list(map(teacher.targets, validation)), held if source.generates else []
    replies = source.answer_all(asked, "replying")

    @torch.no_grad()
    def measure() -> tuple[np.ndarray, np.ndarray]:
        """How far each input's output is from the source's, and each greedy reply. Every rank reads them all."""
        distances: list[Tensor] = []
        for output, wanted in zip(map(student.outputs, validation), targets, strict=True):
            each = (part.split(1) for part in (output.values, wanted.values, output.is_read & wanted.is_read))
            distances += map(source.distance, *each)
        with context.runtime.autocast():
            own = student.adapter.answer_all(asked, "replying")
        return torch.stack(distances).cpu().numpy(), 1 - np.array(list(map(overlap, own, replies)))

    start_distances, start_misses = measure()

    def scores(distances: np.ndarray, is_doubtful: bool) -> Validation:
        total, doubts = context.ranks.sum(float(distances.mean()), is_doubtful)
        return Validation(divergence=total / context.ranks.count) | (
            Validation(doubtful=True) if doubts else Validation()
        )

    def validate() -> Validation:
        distances, misses = measure()
        is_gain = is_clearly_lower(distances, start_distances)
        # A decoder's probabilities can come nearer to the source's while what it generates moves away.
        if asked and (pair.shared < 0).any():
            is_gain &= bool(misses.mean() <= start_misses.mean())
        elif asked:  # every embedding began as the source's own, so moving it risks all other text
            is_gain &= is_clearly_lower(misses, start_misses)
        return scores(distances, not is_gain)

    def batches(numbers: range, own: range) -> TaskBatch:
        return TaskBatch(source.prepared(windows.training(own)))

    length, tokens = spec.settings.sequence_length, sum(map(len, pair.target.encode(sentences["validation"]))) + 1
    phases = [context.main_phase(embedder, batches, teacher.losses(), length)]
    write = partial(context.write, embedder.fold_into)
    return Recipe(student, phases, length, "divergence", validate, tokens, write, scores(start_distances, False))
