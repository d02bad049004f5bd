"""A language model's hypernetwork: the frozen model predicts text under another sampled tokenizer at each step."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from tokengraft.pipeline.align.signal import TokenizerPair
from tokengraft.pipeline.checkpoint.embeddings import Embeddings
from tokengraft.pipeline.config.hypernetwork import WORDS
from tokengraft.pipeline.data.token_files import TokenFiles
from tokengraft.pipeline.data.windows import Windows, with_repeated_span
from tokengraft.pipeline.experimental.hypernetwork import Composing, Hypernetwork, source_statistics
from tokengraft.pipeline.experimental.tokenizations import WordCounts
from tokengraft.pipeline.model.adapters.language import Examples, language_adapter
from tokengraft.pipeline.model.blocks import early_depth, early_states, state_distance, watching
from tokengraft.pipeline.model.lm_head import LogitRule
from tokengraft.pipeline.model.loading import final_hidden, linear
from tokengraft.pipeline.system.files import Json, read_json
from tokengraft.pipeline.teacher.aligned_positions import Retokenizer
from tokengraft.pipeline.teacher.surprisal import padded
from tokengraft.pipeline.train.hypernetwork.base import Composed, HypernetworkTrainer
from tokengraft.pipeline.train.loss import next_token_loss
from tokengraft.pipeline.train.ranks import Ranks
from tokengraft.pipeline.train.schedule import Schedule
from tokengraft.pipeline.train.spec import TrainingSpec
from tokengraft.pipeline.train.validation import Loss, validation_tokens
from tokengraft.pipeline.vocab.files import load_vocabulary
from tokengraft.pipeline.vocab.shared import pieces_in

_RIVALS = 1024
_FLATTENING = 0.5
_SPARE_TEXT = 1.3
_DISTILLED_EVERY = 2
_WINDOWS_PER_BATCH = 4


@dataclass(frozen=True)
class Sampled:
    """One of the tokenizers."""

    composing: Composing
    respell: Retokenizer
    """From the source's tokens into its own."""
    windows: Windows
    """In the source's tokens, and long enough to fill a window of its own."""


@dataclass(frozen=True)
class Lesson:
    composing: Composing
    examples: Examples
    outputs: np.ndarray
    """The tokens whose head rows are composed, in order. Every label is among them."""
    offsets: Tensor
    """To add to their logits."""


class ComposedLanguageModel(Composed):
    def __init__(self, model: PreTrainedModel, composer: Hypernetwork, source: Embeddings) -> None:
        super().__init__(model, composer)
        self.source, self.rule, self.depth = source, LogitRule.of(model), early_depth(model)

    def forward(self, lesson: Lesson) -> tuple[Tensor, Tensor]:
        """The summed cross-entropy, and the states a third of the way up."""
        composing, examples = lesson.composing, lesson.examples
        ids, places = examples.inputs.unique(return_inverse=True)
        rows = composing.input_rows(self.changes, self.source, ids.cpu().numpy())[places]
        with watching(self.model, [self.depth]) as states, self.reading(rows):
            # No id is the pad id, from which some models count positions.
            blank = torch.full_like(places, int(getattr(self.model.config, "pad_token_id", None) == 0))
            hidden = final_hidden(self.model, input_ids=blank)[examples.scored].float()
        head, bias = composing.head_rows(self.changes, self.source, lesson.outputs, self.rule.scale)
        labels = torch.searchsorted(torch.from_numpy(lesson.outputs).to(hidden.device), examples.labels)

        def logits(some: Tensor) -> Tensor:
            return self.rule.finish(linear(some, head, bias)) + lesson.offsets

        return next_token_loss(hidden, labels, logits, len(head))[0], states[self.depth]


class LanguageHypernetworkTrainer(HypernetworkTrainer):
    def __init__(self, spec: TrainingSpec, ranks: Ranks) -> None:
        super().__init__(spec, ranks)
        assert spec.sampled
        self.kind, self.files, self.device = (
            language_adapter(self.model),
            TokenFiles.open(spec.tokens),
            ranks.runtime.device,
        )
        self.longest = self.kind.longest_window(self.model)
        self.schedule = Schedule(self.settings, min(self.settings.sequence_length, self.longest))
        self.words = WordCounts(**read_json(spec.sampled / WORDS))
        self.source_counts = self.words.of_tokens(self.pairing.source)
        self.held_out, *self.sampled = map(self._open, sorted(filter(Path.is_dir, spec.sampled.iterdir())))
        wanted = validation_tokens(self.settings.tokens, self.start.head.shape[1]) * self.kind.text_factor
        held = self.held_out.windows.validation(wanted * self.held_out.windows.length // self.schedule.length)
        self.validation = np.stack([self._respelled(self.held_out, window)[0] for window in held])
        self.validation_size = self.validation.size
        statistics = source_statistics(self.start, self.files.openings(), self._states(held))
        self.student = ComposedLanguageModel(self.model, Hypernetwork(statistics), self.start)
        self._begin()
        self.start_loss = self.validate()

    def _open(self, folder: Path) -> Sampled:
        source, target = self.pairing.source, load_vocabulary(folder).starting_with(self.spec.start_text)
        pairing = TokenizerPair(source, target, self.pairing.settings)
        pieces, counts = pieces_in(source, target, pairing.shared), self.words.of_tokens(target)
        pieces = pieces.keep(pieces.sources < len(self.start))
        is_new = (pairing.shared < 0) | (pairing.shared >= len(self.start))
        length = math.ceil(_SPARE_TEXT * self.schedule.length * (self.source_counts.sum() + 1) / (counts.sum() + 1))
        plain = self.settings.model_copy(update={"repeated_spans": 0})
        windows = Windows(self.files, source, length, plain, self.spec.retain_share, self.spec.seed)
        composing = Composing.of(pairing, pieces, is_new, counts, self.source_counts)
        return Sampled(composing, Retokenizer(target, source), windows)

    def _respelled(self, sampled: Sampled, window: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A window of its tokens, and for each of the source's how many of those spell the text up to its end."""
        spelled = sampled.respell(window)
        return np.resize(spelled.ids, self.schedule.length), spelled.ends

    @torch.no_grad()
    def _states(self, windows: np.ndarray) -> Tensor:
        batches = (self.kind.examples(some[:, : self.longest], self.pairing.source) for some in _batched(windows))
        hidden = [final_hidden(self.model, input_ids=one.inputs.to(self.device)).cpu()[one.scored] for one in batches]
        return torch.cat(hidden).float() * LogitRule.of(self.model).scale

    def _losses(self, numbers: range) -> tuple[Tensor, tuple[float, int, int]]:
        """Every rank works out the whole batch, so that the result does not depend on their number."""
        size, share = self.settings.batch_size, self.settings.repeated_spans
        first, batch = numbers[0] // size * size, numbers[0] // size
        size = min(size, self.schedule.windows - first)
        sampled, draw = self.sampled[batch % len(self.sampled)], np.random.default_rng([self.spec.seed, first])
        read = sampled.windows.training(range(first, first + size))
        windows, ends = map(list, zip(*(self._respelled(sampled, window) for window in read), strict=True))
        repeating = [n for n in range(first, first + size) if int((n + 1) * share) > int(n * share)]
        for number in repeating:
            windows[number - first] = with_repeated_span(windows[number - first], draw)
        target, own = sampled.respell.source, [number - first for number in numbers]
        examples = self.kind.examples(np.stack(windows)[own], target).to(self.device)
        outputs, offsets = _subset(sampled.composing.counts, np.concatenate(windows), draw)
        nats, low = self.replicated(Lesson(sampled.composing, examples, outputs, offsets.to(self.device)))
        sums = float(nats.detach()), len(examples.labels), int(target.lengths[examples.labels.cpu().numpy()].sum())
        taught = [i for i, n in enumerate(numbers) if n % _DISTILLED_EVERY == 0 and n not in repeating]
        if not ((taught or self.ranks.shards) and self.settings.self_distillation and self.kind.generates):
            return nats, sums
        # Ranks that share the blocks must all make the same passes through them.
        weight, taught = self.settings.self_distillation * bool(taught), taught or [0]
        gap = self._gap(low[taught], [read[own[i]] for i in taught], np.stack([ends[own[i]] for i in taught]))
        return nats + weight * gap, sums

    def _gap(self, low: Tensor, read: list[np.ndarray], ends: np.ndarray) -> Tensor:
        """From the source's own low states, so that the unchanged source can read composed rows too."""
        row, theirs = np.nonzero(((ends > 0) & (ends < low.shape[1]))[:, : self.longest - 1])
        ids = padded([np.append(self.pairing.source.start, one[: theirs.max(initial=0) + 1]) for one in read])
        with torch.no_grad():
            (wanted,) = early_states(self.model, ids.to(self.device), [self.student.depth])
        return state_distance(low[row, ends[row, theirs]], wanted[row, theirs + 1])

    @torch.no_grad()
    def validate(self) -> Loss:
        """Under a tokenizer that training never uses. Every rank reads all of it."""
        composing, target, totals = self.held_out.composing, self.held_out.respell.source, np.zeros(3)
        for windows in _batched(self.validation):
            examples, offsets = self.kind.examples(windows, target), torch.zeros(len(target), device=self.device)
            nats = self.student(Lesson(composing, examples.to(self.device), np.arange(len(target)), offsets))[0]
            totals += float(nats), len(examples.labels), target.lengths[examples.labels.numpy()].sum()
        return Loss(*self.ranks.sum(*totals.tolist()))

    def report(self) -> Json:
        return {"tokenizers": [len(one.respell.source) for one in self.sampled]}


def _batched(windows: np.ndarray) -> list[np.ndarray]:
    return np.array_split(windows, math.ceil(len(windows) / (2 * _WINDOWS_PER_BATCH)))


def _subset(counts: np.ndarray, batch: np.ndarray, draw: np.random.Generator) -> tuple[np.ndarray, Tensor]:
    """The batch's tokens and some rivals. Each logit is raised by the log of how seldom its token is among them."""
    flat = (counts + 1) ** _FLATTENING
    drawn = (_RIVALS * flat / flat.sum()).clip(max=1)
    outputs = np.union1d(batch, np.flatnonzero(draw.random(len(counts)) < drawn))
    absent = (1 - drawn[outputs]) * np.exp(-len(batch) * counts[outputs] / (counts.sum() + 1))
    return outputs, torch.from_numpy(-np.log1p(-absent)).float()
