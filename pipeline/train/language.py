"""The recipes for language models, causal and masked."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tokengraft.pipeline.checkpoint.architecture import skeleton
from tokengraft.pipeline.data.token_files import TokenFiles
from tokengraft.pipeline.data.windows import DenseWindows, Windows
from tokengraft.pipeline.model.adapters.language import language_adapter
from tokengraft.pipeline.model.blocks import FINAL, hidden_states
from tokengraft.pipeline.model.loading import context_limit, load_model
from tokengraft.pipeline.model.softmax import VocabSubset
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.system.memory import give_back_memory
from tokengraft.pipeline.teacher.surprisal import choose_start
from tokengraft.pipeline.teacher.teacher import Targets, Teacher
from tokengraft.pipeline.train.alm import ALM
from tokengraft.pipeline.train.batches import WindowBatches, validation_tokens
from tokengraft.pipeline.train.context import TrainingContext
from tokengraft.pipeline.train.embedders import EmbeddingAndHeadDelta, EmbeddingDelta
from tokengraft.pipeline.train.engine import Phase, Recipe, mean_losses
from tokengraft.pipeline.train.features import TokenDescriber
from tokengraft.pipeline.train.losses import KL, Answers, CrossEntropy, HiddenStates, ProjectedKL, mixture_weight
from tokengraft.pipeline.train.spec import DISTILLING, FITTING_HEAD, Validation
from tokengraft.pipeline.train.student import Batch, LanguageStudent, Loss, Predictions
from tokengraft.pipeline.vocab.files import load_vocabulary

# A chat model is tuned to be surer than plain text warrants. The text would undo that, and its samples would ramble.
_MOST_SOURCE_WEIGHT, _MOST_WEIGHT_OF_A_CHAT_SOURCE = 0.5, 0.75
# Against one nat. The states tell far more than the next token does, and hold an adapted backbone near the source.
_HIDDEN_WEIGHT = 1.0
_ANSWER_WEIGHT = 3.0
_EMBEDDING_RATE, _TOKENS_PER_EMBEDDING_STEP, _TOKENS_PER_HEAD_STEP = 1.5, 384, 512
# Of trained embeddings in a window, as a share of the mean.
_FEWEST_USES = 0.25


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


def _self_distillation(context: TrainingContext, source: Teacher) -> list[Loss]:
    if (weight := context.settings.self_distillation) is None:
        weight = _HIDDEN_WEIGHT if context.teacher_cache or context.spec.read_only else 0
    if not weight:
        return []
    return [HiddenStates(weight=weight, teacher=source, depths=(source.depths["early"], source.depths["middle"]))]


LOSSES: list[Callable[[TrainingContext, Teacher], list[Loss]]] = [_another_teacher, _self_distillation]
"""What the settings add to the text's cross-entropy. Each is given the source as a teacher."""


def _answers(windows: Windows) -> list[Loss]:
    return [Answers(weight=_ANSWER_WEIGHT)] if windows.mix.questions else []


def recipe(context: TrainingContext) -> Recipe:
    """The text's cross-entropy. Where the source teaches, its KL too, after warm starts from its hidden states."""
    spec, model, cache, adapter = context.spec, context.model, context.teacher_cache, language_adapter(context.model)
    longest = min(adapter.longest_window(model), context_limit(skeleton(spec.teacher)) if spec.teacher else math.inf)
    added = context.pair.added if cache else 0
    windows = spec.windows(TokenFiles.open(spec.tokens), context.pair.target, int(longest), added, context.pair.unmerge)
    describer, start, budget = TokenDescriber(context), context.stored(), spec.windows_in_budget(windows.length)
    inputs, outputs = describer.trained_ids(start)
    # Another teacher's word boundaries need every logit.
    batches = WindowBatches(context, windows, None if spec.teacher else np.union1d(outputs, describer.new_or_piece))
    held, validation, known, hidden = _validation(context, batches, start.head.shape[1])
    features = describer.for_embeddings(inputs), describer.for_lm_head(outputs, start)
    embedder = EmbeddingAndHeadDelta(model, start, *features, hidden, context.runtime.dtype)
    student = LanguageStudent(model, embedder, context.runtime)
    del features, describer, start
    give_back_memory()

    source = context.source_teacher(cache.with_final < budget if cache else bool(spec.settings.self_distillation))
    losses = [CrossEntropy(judges=True), *(loss for make in LOSSES for loss in make(context, source))]
    judged = [loss for loss in losses if loss.judges]

    def validate(given: Sequence[Batch] = validation) -> Validation:
        scores = mean_losses(student, given, judged, context.ranks)
        taught = Validation(taught=float(scores @ [loss.weight for loss in judged]))
        return Validation(bits_per_byte=float(scores[0])) | (taught if len(judged) > 1 else Validation())

    phases, report = [], Json(replayed_tokens=windows.replayed(budget) * windows.length)
    kinds = {"chat_tokens": windows.chats(budget), "question_tokens": windows.questions(budget)}
    report |= {name: count * windows.length for name, count in kinds.items() if count}
    if cache:
        loss = ProjectedKL(teacher=source, projection=cache.projection)
        weighed = known if np.array_equal(held, cache.held_out) else batches.held_out(cache.held_out)
        weighed = [replace(batch, subset=batches.subset(batch.windows)) for batch in weighed]
        extends_chat = context.pair.extends and context.pair.source.is_chat
        most = _MOST_WEIGHT_OF_A_CHAT_SOURCE if extends_chat else _MOST_SOURCE_WEIGHT
        report["source_weight"] = round(most * _source_share(student, loss, weighed), 2)
        losses.append(loss := replace(loss, prose_weight=report["source_weight"]))
        # An earlier run's embeddings are past warm starts, and its backbone may no longer be the source's.
        if not spec.earlier:
            # Under `extend`, replayed text has hardly an embedding to teach.
            uses = np.isin(cache.windows, inputs).sum(1)
            # Backwards, so that the windows which the whole model is about to read are not yet stale.
            chosen = cache.windows[uses >= _FEWEST_USES * uses[:budget].mean()][::-1]
            phases.append(_embedding_warm_start(context, embedder, source, batches, chosen))
            if context.pair.extends and not embedder.tied:
                phases.append(_lm_head_warm_start(context, embedder, loss, batches, cache.with_final))
    phases.append(context.main_phase(embedder, batches, losses + _answers(windows), windows.length))
    write = partial(context.write, embedder.fold_into)
    return Recipe(student, phases, windows.length, "bits_per_byte", validate, held.size, write, validate(known), report)


def _validation(
    context: TrainingContext, batches: WindowBatches, width: int
) -> tuple[np.ndarray, list[Batch], list[Batch], Tensor]:
    """Its windows; its batches, plain and with the untrained hidden states; and states to whiten the LM head."""
    # An extension's hidden states are nearly the source's, of which the cache has plenty.
    cache, windows = context.teacher_cache if context.pair.extends else None, batches.windows
    tokens = validation_tokens(context.settings.tokens, None if cache else width)
    plain = batches.held_out(held := windows.validation(tokens * batches.adapter.text_factor))
    known = [_with_hidden_states(context, batch) for batch in plain]
    sample = [batch.hidden for batch in known]
    if cache:
        sample.append(cache.states(cache.windows[: min(cache.with_final, 4 * width // windows.length + 1)], "final"))
    return held, plain, known, torch.cat([states.to("cpu", torch.float32) for states in sample if states is not None])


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
def _source_share(student: LanguageStudent, loss: ProjectedKL, batches: Sequence[Batch]) -> float:
    """By how well the source and the student each foresee the source's next token in validation text."""
    found: list[Tensor] = []

    def note(teacher: Targets, batch: Batch, predictions: Predictions) -> Tensor:
        taught, wanted, given, following = loss.distributions(predictions, teacher, batch)
        found.append(torch.stack([one[np.arange(len(taught)), following] for one in (wanted, given)]))
        return found[-1].sum()

    for batch in batches:
        noting = partial(note, loss.teacher.targets(batch, [FINAL]), batch)
        student.outputs(batch, [FINAL]).sum_over_blocks(noting, len(loss.teacher.lm_head.weight))
    return mixture_weight(*torch.cat(found, 1).cpu().numpy())


def _embedding_warm_start(
    context: TrainingContext, embedder: EmbeddingDelta, source: Teacher, batches: WindowBatches, windows: np.ndarray
) -> Phase:
    """Through the early blocks alone, towards the source's hidden states there."""
    groups = embedder.input.groups(_EMBEDDING_RATE * context.settings.learning_rate)
    losses = [HiddenStates(teacher=source, depths=(source.early_depth,))]
    size = max(1, _TOKENS_PER_EMBEDDING_STEP // batches.windows.length)

    def batch(numbers: range, own: range) -> Batch:
        return batches.of(windows[own])

    return Phase(DISTILLING, groups, batch, losses, len(windows), size, is_warm_start=True)


def _lm_head_warm_start(
    context: TrainingContext, embedder: EmbeddingAndHeadDelta, loss: ProjectedKL, batches: WindowBatches, windows: int
) -> Phase:
    """On the source's own final hidden states, so that no block is run."""
    shuffled = np.random.default_rng(0).permutation(windows)

    def on_teacher_states(numbers: range, own: range) -> Batch:
        batch = batches(shuffled[numbers].tolist(), shuffled[own].tolist())
        return batch.on_teacher_states(loss.teacher.targets(batch, [FINAL]))

    groups = embedder.head_groups(context.settings.learning_rate)
    size = max(1, _TOKENS_PER_HEAD_STEP // batches.windows.length)
    return Phase(FITTING_HEAD, groups, on_teacher_states, [CrossEntropy(), loss], windows, size, is_warm_start=True)


def read_only_recipe(context: TrainingContext) -> Recipe:
    """After new tokens, the model must be in the state that their pieces leave it in. Its LM head does not change."""
    spec, model, pair = context.spec, context.model, context.pair
    # Replayed text has hardly an embedding to teach, and with a frozen backbone nothing can be forgotten.
    spec = spec.model_copy(update={"retain_share": 0}) if spec.settings.body == "frozen" else spec
    describer, start, source = TokenDescriber(context), context.stored(), context.source_teacher()
    files, retokenize = TokenFiles.open(spec.tokens), source.retokenizer(pair.target)
    windows = spec.windows(files, pair.target, context_limit(model) - 1, unmerge=lambda ids: retokenize(ids).ids)
    features = describer.for_embeddings(describer.trained_ids(start)[0])
    embedder = EmbeddingDelta(model, start, features, context.runtime.dtype)
    student, batches = LanguageStudent(model, embedder, context.runtime), WindowBatches(context, windows, None)
    common = batches.common_tokens(retokenize)

    def compared(read: np.ndarray, among: np.ndarray) -> Batch:
        """A rare word that is quoted needs its logit, so the tokens of the whole batch `among` join the commonest."""
        ids = np.union1d(common.ids, np.concatenate([retokenize(window).ids for window in among]))
        return replace(batches.of(read), subset=VocabSubset.shortlist(ids[ids < batches.rows]), in_bits_per_byte=False)

    def training(numbers: range, own: range) -> Batch:
        return replace(compared(windows.training(own), windows.training(numbers)), is_answer=windows.answers(own))

    held = windows.validation(validation_tokens(spec.settings.tokens // 2, None))  # the source reads them too
    validation, divergence = [compared(one.windows, held) for one in batches.held_out(held)], KL(teacher=source)
    losses = [divergence, *_self_distillation(context, source), *_answers(windows)]
    phases = [context.main_phase(embedder, training, losses, windows.length)]
    if (count := spec.settings.reading_size // windows.length // 2) and not spec.earlier:
        dense = np.stack(list(map(DenseWindows(windows, pair.shared < 0), range(count))))
        phases.insert(0, _embedding_warm_start(context, embedder, source, batches, dense))

    def validate() -> Validation:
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
