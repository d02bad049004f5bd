"""The windows that a language model is trained on: as batches, and in the teacher's cache."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import count

import numpy as np
import torch
from transformers import PreTrainedModel

from tokengraft.pipeline.data.bigrams import Bigrams, count_following
from tokengraft.pipeline.data.token_files import TokenFiles
from tokengraft.pipeline.data.windows import DenseWindows, Windows
from tokengraft.pipeline.model.adapters.language import language_adapter
from tokengraft.pipeline.model.loading import context_limit, shared_model
from tokengraft.pipeline.model.softmax import VocabSubset, inclusion_probabilities
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.teacher.aligned_positions import Retokenizer, VocabularyProjection
from tokengraft.pipeline.teacher.surprisal import surprisal
from tokengraft.pipeline.teacher.teacher import Teacher, write_teacher_cache
from tokengraft.pipeline.train.context import TrainingContext
from tokengraft.pipeline.train.spec import SOFTMAX_TOKENS, TrainingSpec
from tokengraft.pipeline.train.student import Batch
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_HELD_OUT_TOKENS = 1024
# The engine then affords eight validations, enough to see a stall while there is time left to save.
_TRAINED_PER_HELD_OUT_TOKEN = 128
_MOST_VALIDATION_TOKENS, _TRIAL_TOKENS, _TOKENS_PER_PASS = 1 << 17, 512, 512
# Of a bigram table's bits. A source that needs more teaches no better than the text, at three times the cost.
_KNOWS_THE_TEXT = 0.8
_ENOUGH_USES = 64


class WindowBatches:
    def __init__(self, context: TrainingContext, windows: Windows, always: np.ndarray | None) -> None:
        """With tokens that `always` get a logit, the others are sampled, so that their number costs nothing."""
        self.windows, self.vocabulary, self.inclusion = windows, context.pair.target, None
        self.adapter, self.ranks, self.unmerge = language_adapter(context.model), context.ranks, context.pair.unmerge
        self.rows = rows = min(self.vocabulary.written, len(context.model.get_input_embeddings().weight))
        if always is not None and len(always) + SOFTMAX_TOKENS < rows:
            counts = np.delete(windows.files.counts(len(self.vocabulary))[:rows], always)
            self.inclusion = np.ones(rows)
            self.inclusion[np.delete(np.arange(rows), always)] = inclusion_probabilities(counts, SOFTMAX_TOKENS)

    def of(self, windows: np.ndarray) -> Batch:
        examples = self.adapter.examples(windows, self.vocabulary)
        if self.unmerge:
            examples = replace(examples, labels=torch.from_numpy(self._labels(windows)))
        return Batch(windows if self.adapter.generates else examples.inputs[:, 1:].numpy(), self.vocabulary, examples)

    def _labels(self, windows: np.ndarray) -> np.ndarray:
        """For a read-only token, its first piece."""
        return self.unmerge.firsts[windows.ravel()] if self.unmerge else windows.ravel()

    def __call__(self, numbers: Sequence[int], own: Sequence[int]) -> Batch:
        windows = self.windows.training(numbers)
        batch = self.of(windows[[numbers.index(number) for number in own]])
        is_prose = np.array(list(map(self.windows.is_prose, own)))
        return replace(
            batch, subset=self.subset(windows, numbers[0]), is_prose=is_prose, is_answer=self.windows.answers(own)
        )

    def subset(self, windows: np.ndarray, number: int = 0) -> VocabSubset | None:
        rng = np.random.default_rng([self.windows.seed, number, len(windows)])
        return None if self.inclusion is None else VocabSubset.sampled(self.inclusion, self._labels(windows), rng)

    def common_tokens(self, retokenize: Retokenizer) -> VocabSubset:
        """The corpus's commonest, as the source would be given it."""
        counts = np.bincount(retokenize(self.windows.files.openings()[0][: 32 * SOFTMAX_TOKENS]).ids)
        return VocabSubset.shortlist(np.argsort(-counts[: self.rows], kind="stable")[:SOFTMAX_TOKENS])

    def held_out(self, windows: np.ndarray) -> list[Batch]:
        size = max(1, self.windows.settings.batch_size // self.ranks.count, _TOKENS_PER_PASS // self.windows.length)
        return [self.of(windows[first : first + size]) for first in range(0, len(windows), size)]


def validation_tokens(trained_tokens: int, width: int | None) -> int:
    """With a `width`, their hidden states alone whiten the LM head, which takes a few for each dimension."""
    fewest = max(2 * _HELD_OUT_TOKENS, 4 * width) if width else _HELD_OUT_TOKENS
    return max(fewest, min(trained_tokens // _TRAINED_PER_HELD_OUT_TOKEN, _MOST_VALIDATION_TOKENS))


def cache_teacher(spec: TrainingSpec) -> Json:
    """Of `spec.start`, only the tokenizer is read. Nothing is written if the source has nothing to teach."""
    pair, files = spec.tokenizer_pair(), TokenFiles.open(spec.tokens)
    model, retokenize = shared_model(spec.source, pair.runtime), Retokenizer(pair.source, pair.target)
    windows = spec.windows(files, pair.target, context_limit(model), pair.added, pair.unmerge)
    # An extension is always taught, since its LM head is still the source's.
    if spec.settings.read_tokens is None and not pair.extends:
        scores = _source_and_bigrams(model, pair.source, pair.target, files, windows.validation(_TRIAL_TOKENS))
        if scores["source"] > _KNOWS_THE_TEXT * scores["bigram"]:
            return {"windows": 0, "bits_per_byte": scores}
    training, left, is_new = [], spec.settings.reading_size, pair.shared < 0
    # Past the windows that training reads, more serve only the warm starts, which a few new tokens soon have enough of.
    uses = _ENOUGH_USES * is_new.sum() if pair.extends and spec.settings.read_tokens is None else math.inf
    budget, dense = spec.windows_in_budget(windows.length), DenseWindows(windows, is_new) if pair.added else None
    for number in count():
        training.append(dense(number) if dense and number >= budget else windows.training([number])[0])
        left -= max(windows.length, len(retokenize(training[-1]).ids))
        uses -= is_new[training[-1]].sum()
        if left <= 0 or (uses <= 0 and len(training) * windows.length >= spec.settings.tokens):
            break
    VocabularyProjection.count(retokenize, [*files.corpus, files.retain], pair.unmerge).save(spec.out)
    held_out = windows.validation(_HELD_OUT_TOKENS)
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
