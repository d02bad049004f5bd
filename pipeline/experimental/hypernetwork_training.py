"""The recipes that train a hypernetwork, through a frozen model.

A language model predicts text under another sampled tokenizer at each step. A task model must give the outputs that it
gave, with pairs merged anew in each batch.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tokengraft.pipeline.align.signal import TokenizerPair
from tokengraft.pipeline.config.hypernetwork import WORDS
from tokengraft.pipeline.data.token_files import SENTENCES, TokenFiles
from tokengraft.pipeline.data.windows import Windows, with_repeated_span
from tokengraft.pipeline.experimental.hypernetwork import Composing, Hypernetwork, source_statistics
from tokengraft.pipeline.experimental.stored_hypernetwork import save_hypernetwork
from tokengraft.pipeline.experimental.tokenizations import WordCounts, merge_tokens
from tokengraft.pipeline.hub.model_config import folder_kind
from tokengraft.pipeline.model.adapters.language import language_adapter
from tokengraft.pipeline.model.adapters.task import Encoded, Input, Output, by_length, task_adapter
from tokengraft.pipeline.model.blocks import replaced_embeddings
from tokengraft.pipeline.model.lm_head import LogitRule
from tokengraft.pipeline.model.loading import final_hidden, linear, use_fast_matmul
from tokengraft.pipeline.model.softmax import VocabSubset
from tokengraft.pipeline.system.files import Json, read_json
from tokengraft.pipeline.teacher.aligned_positions import Retokenizer
from tokengraft.pipeline.train.batches import validation_tokens
from tokengraft.pipeline.train.context import TrainingContext
from tokengraft.pipeline.train.engine import Recipe, mean_losses
from tokengraft.pipeline.train.losses import CrossEntropy, HiddenStates
from tokengraft.pipeline.train.spec import Validation
from tokengraft.pipeline.train.student import Batch, Head, LanguageEmbedder, LanguageStudent, ParamGroup
from tokengraft.pipeline.train.task import TaskBatch, TaskStudent, TaskTeacher, TaskWindows
from tokengraft.pipeline.vocab.files import load_vocabulary
from tokengraft.pipeline.vocab.shared import pieces_in

# Multiples of train.learning_rate, which the other parameters get as it is.
_RATES = {"memory": 20.0, "correction": 20.0, "gates": 5.0, "hinted_gates": 10.0, "diagonal": 3.0}
_NEGATIVES, _FLATTENING = 1024, 0.5
_SPARE_TEXT = 1.3
_DISTILLATION_SHARE = 0.5
_WINDOWS_PER_PASS = 8
_SAVINGS = (0.1, 0.5)
_COUNTED_SENTENCES = 50_000


@dataclass(frozen=True, kw_only=True)
class _SampledBatch(Batch):
    composing: Composing


class _Composed(LanguageEmbedder):
    def __init__(self, context: TrainingContext, streams: Sequence[np.ndarray], hidden: Tensor | None) -> None:
        super().__init__()
        self.context, self.source, self.rule = context, context.stored(), LogitRule.of(context.model)
        self.network = Hypernetwork(source_statistics(self.source, streams, hidden))
        use_fast_matmul(self.network.to(context.runtime.device))

    def groups(self, rate: float) -> list[ParamGroup]:
        named = self.network.named_parameters()
        return [ParamGroup([part], rate * _RATES.get(name.rpartition(".")[2], 1.0)) for name, part in named]

    def embed(self, batch: _SampledBatch) -> Tensor:
        ids, places = batch.examples.inputs.unique(return_inverse=True)
        return batch.composing.embeddings_of(self.network, self.source, ids.numpy())[places]

    def lm_head(self, batch: _SampledBatch) -> Head:
        subset = batch.subset or VocabSubset.shortlist(np.arange(len(batch.vocabulary)))
        weight, bias = batch.composing.lm_head_rows(self.network, self.source, subset.ids, self.rule.scale)
        return Head(lambda hidden: self.rule.finish(linear(hidden, weight, bias)), subset)

    def write(self, losses: Json) -> None:
        context = self.context
        about = {
            "kind": folder_kind(context.spec.source),
            "logit_scale": self.rule.scale,
            "trained_tokens": losses["tokens_in_all"],
            "validation": losses["validation"],
        }
        if context.ranks.is_first:
            save_hypernetwork(self.network, context.pair.source, self.source, about, context.spec.out)


class _SampledTokenizer:
    def __init__(self, context: TrainingContext, folder: Path, words: WordCounts, length: int) -> None:
        spec, source, rows = context.spec, context.pair.source, len(context.model.get_input_embeddings().weight)
        self.adapter, self.length = language_adapter(context.model), length
        self.vocabulary = target = load_vocabulary(folder).starting_with(spec.start_text)
        pair = TokenizerPair(source, target, context.pair.settings)
        pieces, is_new = pieces_in(source, target, pair.shared), (pair.shared < 0) | (pair.shared >= rows)
        counts, source_counts = words.of_tokens(target), words.of_tokens(source)
        self.composing = Composing.of(pair, pieces.keep(pieces.sources < rows), is_new, counts, source_counts)
        # In the source's tokens, and long enough to fill a window of its own.
        enough = math.ceil(_SPARE_TEXT * length * (source_counts.sum() + 1) / (counts.sum() + 1))
        plain = spec.settings.model_copy(update={"repeated_spans": 0})
        self.windows = Windows(TokenFiles.open(spec.tokens), source, enough, plain, spec.retain_share, spec.seed)
        self._retokenize = Retokenizer(target, source)

    def respelled(self, windows: np.ndarray) -> np.ndarray:
        return np.stack([np.resize(self._retokenize(window).ids, self.length) for window in windows])

    def batch(self, windows: np.ndarray, subset: VocabSubset | None = None) -> _SampledBatch:
        examples = self.adapter.examples(windows, self.vocabulary)
        return _SampledBatch(windows, self.vocabulary, examples, subset, composing=self.composing)

    def subset(self, labels: np.ndarray, rng: np.random.Generator) -> VocabSubset:
        """The labels and some negative samples. Each logit is raised by the log of how seldom it is among them."""
        counts = self.composing.counts
        flat = (counts + 1) ** _FLATTENING
        inclusion = (_NEGATIVES * flat / flat.sum()).clip(max=1)
        ids = VocabSubset.sampled(inclusion, labels, rng).ids
        absent = (1 - inclusion[ids]) * np.exp(-len(labels) * counts[ids] / (counts.sum() + 1))
        return VocabSubset(ids, -np.log1p(-absent).astype(np.float32))


def language_recipe(context: TrainingContext) -> Recipe:
    spec, model, adapter = context.spec, context.model, language_adapter(context.model)
    assert spec.sampled
    longest, words = adapter.longest_window(model), WordCounts(**read_json(spec.sampled / WORDS))
    length, folders = min(spec.settings.sequence_length, longest), sorted(filter(Path.is_dir, spec.sampled.iterdir()))
    # Validation is under a tokenizer that training never uses.
    held_out, *sampled = (_SampledTokenizer(context, folder, words, length) for folder in folders)
    wanted = (
        validation_tokens(spec.settings.tokens, model.get_output_embeddings().weight.shape[1]) * adapter.text_factor
    )
    held = held_out.windows.validation(wanted * held_out.windows.length // length)
    passes = np.array_split(held, math.ceil(len(held) / _WINDOWS_PER_PASS))
    validation = [held_out.batch(held_out.respelled(windows)) for windows in passes]
    with torch.no_grad():
        examples = (adapter.examples(windows[:, :longest], context.pair.source) for windows in passes)
        hidden = [final_hidden(model, input_ids=one.inputs.to(model.device)).cpu()[one.scored] for one in examples]
    embedder = _Composed(
        context, held_out.windows.files.openings(), torch.cat(hidden).float() * LogitRule.of(model).scale
    )
    student = LanguageStudent(model, embedder, context.runtime)

    def batches(numbers: range, own: range) -> Batch:
        tokenizer = sampled[numbers[0] // spec.settings.batch_size % len(sampled)]
        windows, share = tokenizer.respelled(tokenizer.windows.training(numbers)), spec.settings.repeated_spans
        rng = np.random.default_rng([spec.seed, numbers[0]])
        for i, number in enumerate(numbers):
            if int((number + 1) * share) > int(number * share):
                windows[i] = with_repeated_span(windows[i], rng)
        return tokenizer.batch(windows[np.array(own) - numbers[0]], tokenizer.subset(windows.ravel(), rng))

    def validate() -> Validation:
        return {"bits_per_byte": float(mean_losses(student, validation, [CrossEntropy()], context.ranks)[0])}

    # Towards the source's own early hidden states, so that the unchanged source can read composed embeddings too.
    distilling = []
    if adapter.generates and (weight := spec.settings.self_distillation):
        source = context.source_teacher()
        distilling = [HiddenStates(weight=weight, teacher=source, depths=(source.early_depth,))]
    losses = [CrossEntropy(), *(replace(loss, weight=_DISTILLATION_SHARE * loss.weight) for loss in distilling)]
    phases, report = [context.main_phase(embedder, batches, losses, length)], [len(one.vocabulary) for one in sampled]
    return Recipe(
        student,
        phases,
        length,
        "bits_per_byte",
        validate,
        len(held) * length,
        embedder.write,
        None,
        {"tokenizers": report},
    )


@dataclass(frozen=True)
class _MergingBatch(TaskBatch):
    saving: float
    others: Sequence[Input] = ()
    """The rest of the batch, however it is shared out or cut up. They count for the merges alone."""


class _MergingStudent(TaskStudent):
    embedder: _Composed

    def outputs(self, batch: _MergingBatch, depths: Collection[int] = ()) -> Output:  # type: ignore[override]
        adapter, table = self.adapter, self.embedder.source.input
        parts = [adapter.encode(inputs) for inputs in (batch.inputs, batch.others) if inputs]
        texts = [ids[mask > 0].cpu().numpy() for part in parts for ids, mask in zip(part.ids, part.mask, strict=True)]
        pieces, lengths = merge_tokens(adapter.vocabulary, texts, saving=batch.saving)
        lengths = lengths[: batch.count]
        pieces = pieces.of_rows(np.arange(lengths.sum()))
        merged, several = _merged(parts[0], pieces.counts, lengths, adapter.pad), np.flatnonzero(pieces.counts > 1)
        embeddings = table[merged.ids.cpu()].to(merged.ids.device, torch.float32)
        composed = self.embedder.network.embeddings_of(pieces.of_rows(several), table)
        with replaced_embeddings(self.model, embeddings.index_put(tuple(merged.mask.nonzero()[several].T), composed)):
            return adapter.read(batch.inputs, merged)


def _merged(encoded: Encoded, counts: np.ndarray, lengths: np.ndarray, pad: int) -> Encoded:
    """A merged token has its first piece's id and type, and spells every word that a piece does."""
    device, is_read = encoded.ids.device, encoded.mask > 0
    mask = torch.from_numpy(np.arange(max(1, lengths.max())) < lengths[:, None]).to(device)
    firsts = torch.from_numpy(counts.cumsum() - counts).to(device)
    ids, types = torch.full(mask.shape, pad, device=device), torch.zeros_like(mask, dtype=torch.long)
    ids[mask], types[mask] = encoded.ids[is_read][firsts], encoded.types[is_read][firsts]
    row, place = mask.nonzero().repeat_interleave(torch.from_numpy(counts).to(device), 0).T
    words = torch.zeros(*mask.shape, encoded.words.shape[1], device=device)
    words.index_put_((row, place), encoded.words.mT[is_read].float(), accumulate=True)
    return Encoded(ids, mask.long(), types, words.mT > 0)


def task_recipe(context: TrainingContext) -> Recipe:
    spec, source, sentences = context.spec, context.pair.source, read_json(context.spec.tokens / SENTENCES)
    adapter = task_adapter(context.model, source, spec.source)
    inputs, held = (adapter.inputs(sentences[split]) for split in ("train", "validation"))
    windows, losses = TaskWindows(context, inputs), TaskTeacher(adapter).losses()
    validation = [_MergingBatch([held[i] for i in places], float(np.mean(_SAVINGS))) for places in by_length(held)]
    embedder = _Composed(context, [source.stream(sentences["train"][:_COUNTED_SENTENCES])], None)
    student = _MergingStudent(adapter, embedder, context.runtime)

    def batches(numbers: range, own: range) -> _MergingBatch:
        saving = np.random.default_rng([spec.seed, numbers[0] // spec.settings.batch_size]).uniform(*_SAVINGS)
        return _MergingBatch(windows.training(own), saving, windows.training([n for n in numbers if n not in own]))

    def validate() -> Validation:
        return {"divergence": float(mean_losses(student, validation, losses[:1], context.ranks)[0])}

    length, tokens = spec.settings.sequence_length, 2 * sum(map(len, source.encode(sentences["validation"]))) + 1
    phases = [context.main_phase(embedder, batches, losses, length)]
    return Recipe(student, phases, length, "divergence", validate, tokens, embedder.write)
