"""The recipes for language models, causal and masked, and the teacher cache that they begin from."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from tokengraft.pipeline.checkpoint.architecture import skeleton
from tokengraft.pipeline.data.bigrams import Bigrams, count_following
from tokengraft.pipeline.data.token_files import TokenFiles
from tokengraft.pipeline.data.windows import Windows
from tokengraft.pipeline.model.adapters.language import language_adapter
from tokengraft.pipeline.model.blocks import FINAL, blocks_of, early_depth, hidden_states
from tokengraft.pipeline.model.loading import context_limit, load_model, shared_model
from tokengraft.pipeline.model.softmax import VocabSubset, inclusion_probabilities
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.system.memory import give_back_memory
from tokengraft.pipeline.teacher.aligned_positions import Retokenizer, VocabularyProjection
from tokengraft.pipeline.teacher.surprisal import choose_start, surprisal
from tokengraft.pipeline.teacher.teacher import Targets, Teacher, write_teacher_cache
from tokengraft.pipeline.train.alm import ALM
from tokengraft.pipeline.train.context import TrainingContext
from tokengraft.pipeline.train.embedders import EmbeddingAndHeadDelta, EmbeddingDelta
from tokengraft.pipeline.train.engine import Phase, Recipe, mean_losses
from tokengraft.pipeline.train.features import TokenDescriber
from tokengraft.pipeline.train.losses import KL, CrossEntropy, HiddenStates, ProjectedKL, mixture_weight
from tokengraft.pipeline.train.spec import TrainingSpec
from tokengraft.pipeline.train.student import Batch, LanguageStudent, Loss, Predictions
from tokengraft.pipeline.vocab.files import load_vocabulary
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_SOFTMAX_TOKENS = 8192
_TOKENS_PER_PASS = 512
_TRIAL_TOKENS, _HELD_OUT_TOKENS, _MOST_VALIDATION_TOKENS = 512, 1024, 1 << 17
_MOST_SOURCE_WEIGHT = 0.8
# Of a bigram table's bits. A source that needs more teaches no better than the text, at three times the cost.
_KNOWS_THE_TEXT = 0.8
_ENOUGH_USES = 16
_EMBEDDING_RATE, _TOKENS_PER_EMBEDDING_STEP, _TOKENS_PER_HEAD_STEP = 1.5, 384, 512
# Of trained embeddings in a window, as a share of the mean.
_FEWEST_USES = 0.25
_UNMERGED_EVERY = 4


def _another_teacher(context: TrainingContext, source: Teacher) -> list[Loss]:
    if not (folder := context.spec.teacher):
        return []
    model, vocabulary = load_model(folder, context.runtime, spread=False), load_vocabulary(folder)
    weight = context.settings.teacher_weight
    if vocabulary.tokens == context.pair.target.tokens:
        teacher = Teacher(model, context.pair.target)
        return [KL(weight=weight, teacher=teacher, judges=True), CrossEntropy(weight=-weight, judges=True)]
    vocabulary = vocabulary.starting_with(choose_start(model, vocabulary, [])["text"])
    return [ALM(weight=weight, teacher=Teacher(model, vocabulary), judges=True)]


def self_distillation(context: TrainingContext, source: Teacher) -> list[Loss]:
    weight = context.settings.self_distillation
    return [HiddenStates(weight=weight, teacher=source, depths=(source.early_depth,))] if weight else []


LOSSES: list[Callable[[TrainingContext, Teacher], list[Loss]]] = [_another_teacher, self_distillation]
"""What the settings add to the text's cross-entropy. Each is given the source as a teacher."""


class WindowBatches:
    def __init__(self, context: TrainingContext, windows: Windows, always: np.ndarray | None) -> None:
        """With tokens that `always` get a logit, the others are sampled, so that their number costs nothing."""
        self.windows, self.vocabulary, self.inclusion = windows, context.pair.target, None
        self.adapter, self.ranks = language_adapter(context.model), context.ranks
        if always is not None:
            rows = min(len(self.vocabulary), len(context.model.get_input_embeddings().weight))
            counts = np.delete(windows.files.counts(len(self.vocabulary))[:rows], always)
            self.inclusion = np.ones(rows)
            self.inclusion[np.delete(np.arange(rows), always)] = inclusion_probabilities(counts, _SOFTMAX_TOKENS)

    def of(self, windows: np.ndarray) -> Batch:
        examples = self.adapter.examples(windows, self.vocabulary)
        return Batch(windows if self.adapter.generates else examples.inputs[:, 1:].numpy(), self.vocabulary, examples)

    def __call__(self, numbers: Sequence[int], own: Sequence[int]) -> Batch:
        windows = self.windows.training(numbers)
        batch = self.of(windows[[numbers.index(number) for number in own]])
        is_prose = np.array(list(map(self.windows.is_prose, own)))
        return replace(batch, subset=self.subset(windows, numbers[0]), is_prose=is_prose)

    def subset(self, windows: np.ndarray, number: int = 0) -> VocabSubset | None:
        rng = np.random.default_rng([self.windows.seed, number, len(windows)])
        return None if self.inclusion is None else VocabSubset.sampled(self.inclusion, windows.ravel(), rng)

    def among(self, chosen: Sequence[int]) -> Callable[[range, range], Batch]:
        """For a phase whose windows are these."""
        return lambda numbers, own: self([chosen[i] for i in numbers], [chosen[i] for i in own])

    def held_out(self, windows: np.ndarray) -> list[Batch]:
        size = max(1, self.windows.settings.batch_size // self.ranks.count, _TOKENS_PER_PASS // self.windows.length)
        return [self.of(windows[first : first + size]) for first in range(0, len(windows), size)]


def validation_tokens(trained_tokens: int, width: int | None) -> int:
    """With a `width`, their hidden states alone whiten the LM head, which takes a few for each dimension."""
    fewest = max(2 * _HELD_OUT_TOKENS, 4 * width) if width else _HELD_OUT_TOKENS
    return max(fewest, min(trained_tokens // 64, _MOST_VALIDATION_TOKENS))


def recipe(context: TrainingContext) -> Recipe:
    """The text's cross-entropy. Where the source teaches, its KL too, after warm starts from its hidden states."""
    spec, model, cache, adapter = context.spec, context.model, context.teacher_cache, language_adapter(context.model)
    longest = min(adapter.longest_window(model), context_limit(skeleton(spec.teacher)) if spec.teacher else math.inf)
    added = context.pair.added if cache else 0
    windows = spec.windows(TokenFiles.open(spec.tokens), context.pair.target, int(longest), added)
    describer, start = TokenDescriber(context), context.stored()
    inputs, outputs = describer.trained_ids(start)
    # Another teacher's word boundaries need every logit.
    is_partial = len(outputs) + _SOFTMAX_TOKENS < len(start) and not spec.teacher
    batches = WindowBatches(context, windows, np.union1d(outputs, describer.new_or_piece) if is_partial else None)
    source = context.source_teacher(bool(cache and cache.with_final >= context.windows_in_budget(windows.length)))

    # An extension's hidden states are nearly the source's, of which the cache has plenty.
    width, borrows = start.head.shape[1], cache and context.pair.extends
    held = windows.validation(validation_tokens(spec.settings.tokens, None if borrows else width) * adapter.text_factor)
    validation = batches.held_out(held)
    known = [_with_hidden_states(context, batch) for batch in validation]
    sample = [batch.hidden for batch in known]
    if cache and borrows:
        sample.append(cache.states(cache.windows[: min(cache.with_final, 4 * width // windows.length + 1)], "final"))
    hidden = torch.cat([states.to("cpu", torch.float32) for states in sample if states is not None])
    features = describer.for_embeddings(inputs), describer.for_lm_head(outputs, start)
    embedder = EmbeddingAndHeadDelta(model, start, *features, hidden, context.runtime.dtype)
    student = LanguageStudent(model, embedder, context.runtime)
    del features, describer, start
    give_back_memory()

    losses = [CrossEntropy(judges=True), *(loss for make in LOSSES for loss in make(context, source))]
    judged = [loss for loss in losses if loss.judges]

    def validate(given: Sequence[Batch] = validation) -> Json:
        scores = mean_losses(student, given, judged, context.ranks)
        taught = {"taught": float(scores @ [loss.weight for loss in judged])} if len(judged) > 1 else {}
        return {"bits_per_byte": float(scores[0])} | taught

    budget, warm_starts = context.windows_in_budget(windows.length), []
    report: Json = {"replayed_tokens": windows.replayed(budget) * windows.length}
    if chats := windows.chats(budget):
        report["chat_tokens"] = chats * windows.length
    if cache:
        loss = ProjectedKL(teacher=source, projection=cache.projection)
        weighed = known if np.array_equal(held, cache.held_out) else batches.held_out(cache.held_out)
        weighed = [replace(batch, subset=batches.subset(batch.windows)) for batch in weighed]
        report["source_weight"] = _source_weight(student, loss, weighed)
        losses.append(loss := replace(loss, prose_weight=report["source_weight"]))
        # An earlier run's embeddings are past that, and its backbone may no longer give the source's hidden states.
        warm_starts = [] if spec.earlier else _warm_starts(context, embedder, batches, loss)
    phases = [*warm_starts, context.main_phase(embedder, batches, losses, windows.length)]
    write = partial(context.write, embedder.fold_into)
    return Recipe(student, phases, windows.length, "bits_per_byte", validate, held.size, write, validate(known), report)


@torch.no_grad()
def _with_hidden_states(context: TrainingContext, batch: Batch) -> Batch:
    """The untrained model's."""
    with context.runtime.autocast():
        states = hidden_states(context.model, batch.examples.inputs.to(context.runtime.device), [FINAL])[FINAL]
    if not states.isfinite().all():
        raise FloatingPointError(
            "The model's hidden states are not finite; check its weights, or set precision to fp32."
        )
    return replace(batch, hidden=states[batch.examples.scored].float())


@torch.no_grad()
def _source_weight(student: LanguageStudent, loss: ProjectedKL, batches: Sequence[Batch]) -> float:
    """By how well the source and the student each foresee the source's next token in validation text."""
    found: list[Tensor] = []

    def note(teacher: Targets, batch: Batch, predictions: Predictions) -> Tensor:
        taught, wanted, given, following = loss.distributions(predictions, teacher, batch)
        found.append(torch.stack([one[np.arange(len(taught)), following] for one in (wanted, given)]))
        return found[-1].sum()

    for batch in batches:
        student.outputs(batch, [FINAL]).sum_over_blocks(partial(note, loss.teacher.targets(batch, [FINAL]), batch))
    return round(_MOST_SOURCE_WEIGHT * mixture_weight(*torch.cat(found, 1).cpu().numpy()), 2)


def _warm_starts(
    context: TrainingContext, embedder: EmbeddingAndHeadDelta, batches: WindowBatches, loss: ProjectedKL
) -> list[Phase]:
    cached, source = context.teacher_cache, loss.teacher
    assert cached
    # Under `extend`, replayed text has hardly an embedding to teach.
    uses = np.isin(cached.windows, embedder.input.ids).sum(1)
    # Backwards, so that the windows which the whole model is about to read are not yet stale.
    chosen = np.flatnonzero(uses >= _FEWEST_USES * uses.mean())[::-1].tolist()
    phases = [_embedding_warm_start(context, embedder, source, batches, chosen)]
    if context.pair.extends and not embedder.tied:
        shuffled = batches.among(np.random.default_rng(0).permutation(cached.with_final).tolist())

        def on_teacher_states(numbers: range, own: range) -> Batch:
            batch = shuffled(numbers, own)
            return batch.on_teacher_states(source.targets(batch, [FINAL]))

        groups, size = (
            embedder.head_groups(context.settings.learning_rate),
            _TOKENS_PER_HEAD_STEP // batches.windows.length,
        )
        losses = [CrossEntropy(), loss]
        phases.append(
            Phase(
                "fitting the LM head", groups, on_teacher_states, losses, cached.with_final, max(1, size), 1, True, 0.15
            )
        )
    return phases


def _embedding_warm_start(
    context: TrainingContext, embedder: EmbeddingDelta, source: Teacher, batches: WindowBatches, chosen: Sequence[int]
) -> Phase:
    """Through the early blocks alone, towards the source's hidden states there."""
    groups = embedder.input.groups(_EMBEDDING_RATE * context.settings.learning_rate)
    losses = [HiddenStates(teacher=source, depths=(source.early_depth,))]
    size = max(1, _TOKENS_PER_EMBEDDING_STEP // batches.windows.length)
    return Phase("distilling embeddings", groups, batches.among(chosen), losses, len(chosen), size, 1, True, 0.35)


def read_only_recipe(context: TrainingContext) -> Recipe:
    """After new tokens, the model must be in the state that their pieces leave it in. Its LM head does not change."""
    spec, model, pair = context.spec, context.model, context.pair
    # Replayed text has hardly an embedding to teach, and with a frozen backbone nothing can be forgotten.
    spec = spec.model_copy(update={"retain_share": 0}) if spec.settings.body == "frozen" else spec
    windows = spec.windows(TokenFiles.open(spec.tokens), pair.target, context_limit(model) - 1)
    describer, start, source = TokenDescriber(context), context.stored(), context.source_teacher()
    features = describer.for_embeddings(describer.trained_ids(start)[0])
    embedder = EmbeddingDelta(model, start, features, context.runtime.dtype)
    student, batches = LanguageStudent(model, embedder, context.runtime), WindowBatches(context, windows, None)
    retokenize = source.retokenizer(pair.target)
    counts = np.bincount(retokenize(windows.files.openings()[0][: 32 * _SOFTMAX_TOKENS]).ids)
    common = VocabSubset.shortlist(np.argsort(-counts[: len(start)], kind="stable")[:_SOFTMAX_TOKENS])

    def compared(batch: Batch) -> Batch:
        return replace(batch, subset=common, in_bits_per_byte=False)

    def training(numbers: range, own: range) -> Batch:
        read = windows.training(own)
        # A backbone that trains must stay the source's on old tokens, which are all that it will write.
        for i in np.flatnonzero(np.array(own) % _UNMERGED_EVERY == 0) if spec.settings.body != "frozen" else ():
            read[i] = np.resize(retokenize(read[i]).ids, windows.length)
        return compared(batches.of(read))

    held = windows.validation(max(_HELD_OUT_TOKENS, spec.settings.tokens // 64))
    validation, divergence = list(map(compared, batches.held_out(held))), KL(teacher=source)
    depths = early_depth(model), min(2 * early_depth(model), len(blocks_of(model)))
    main = context.main_phase(
        embedder, training, [divergence, HiddenStates(teacher=source, depths=depths)], windows.length
    )
    beyond = range(main.windows, main.windows + spec.settings.reading_size // windows.length // 2)
    phases = [*([_embedding_warm_start(context, embedder, source, batches, beyond)] if beyond else []), main]

    def validate() -> Json:
        return {"divergence": float(mean_losses(student, validation, [divergence], context.ranks)[0])}

    return Recipe(
        student,
        phases,
        windows.length,
        "divergence",
        validate,
        2 * held.size,
        partial(context.write, embedder.fold_into),
    )


def cache_teacher(spec: TrainingSpec) -> Json:
    """Of `spec.start`, only the tokenizer is read. Nothing is written if the source has nothing to teach."""
    pair, files = spec.tokenizer_pair(), TokenFiles.open(spec.tokens)
    model, retokenize = shared_model(spec.source, pair.runtime), Retokenizer(pair.source, pair.target)
    windows = spec.windows(files, pair.target, context_limit(model), pair.added)
    # An extension is always taught, since its LM head is still the source's.
    if spec.settings.read_tokens is None and not pair.extends:
        scores = _source_and_bigrams(model, pair.source, pair.target, files, windows.validation(_TRIAL_TOKENS))
        if scores["source"] > _KNOWS_THE_TEXT * scores["bigram"]:
            return {"windows": 0, "bits_per_byte": scores}
    training, left, is_new = [], spec.settings.reading_size, pair.shared < 0
    # Past the windows that training reads, more serve only the warm starts, which a few new tokens soon have enough of.
    uses = _ENOUGH_USES * is_new.sum() if pair.extends and spec.settings.read_tokens is None else math.inf
    for number in count():
        training.append(windows.training([number])[0])
        left -= max(windows.length, len(retokenize(training[-1]).ids))
        uses -= is_new[training[-1]].sum()
        if left <= 0 or (uses <= 0 and len(training) * windows.length >= spec.settings.tokens):
            break
    VocabularyProjection.count(retokenize, [*files.corpus, files.retain]).save(spec.out)
    held_out, budget = windows.validation(_HELD_OUT_TOKENS), max(1, spec.settings.tokens // windows.length)
    return write_teacher_cache(model, retokenize, held_out, np.stack(training), budget, spec.out)


def _source_and_bigrams(
    model: PreTrainedModel, source: Vocabulary, target: Vocabulary, files: TokenFiles, windows: np.ndarray
) -> dict[str, float]:
    """The bits per byte of each on these windows."""
    spelled = [ids[1:] for ids in Teacher(model, source).spell(windows, target)[0] if len(ids) > 1]
    table = Bigrams.of(count_following(files.openings(), len(target)))
    bits = sum(float(one.sum()) for one in surprisal(model, source.start, spelled))
    counted = -np.log2(table.probabilities(windows[:, :-1].ravel(), windows[:, 1:].ravel())).sum()
    return {
        "source": round(bits / max(1, sum(int(source.lengths[ids].sum()) for ids in spelled)), 3),
        "bigram": round(float(counted / max(1, target.lengths[windows[:, 1:]].sum())), 3),
    }
