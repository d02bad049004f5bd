"""The recipe for a translation model: the given pairs, and for its other directions the source's own translations."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from tokengraft.pipeline.corpus.pairs import rows_of
from tokengraft.pipeline.data.token_files import SENTENCES
from tokengraft.pipeline.model.adapters.translator import Example, Translator
from tokengraft.pipeline.system.files import read_json
from tokengraft.pipeline.train.context import TrainingContext
from tokengraft.pipeline.train.engine import Recipe, mean_losses
from tokengraft.pipeline.train.features import Features, TokenDescriber, standardized
from tokengraft.pipeline.train.spec import Validation
from tokengraft.pipeline.train.student import Loss, ParamGroup
from tokengraft.pipeline.train.task import TaskDelta, TaskStudent, new_shares, packed
from tokengraft.pipeline.vocab.languages import Framer, Languages, Table

# No pair is shorter, so a budget needs no more of them than that gives.
_FEWEST_TOKENS_PER_PAIR = 8
_VALIDATED_AT_ONCE = 16
# The size of a feature that all new tokens share. Through it a few steps make the whole language likely.
_SHARED_FEATURE = 16.0
# A tied row is also the LM head's, where a step is a change of several nats. Undamped, Adam would push down the row of
# a token that never came up as hard as any other. One label's gradient is about a typical logit over a row's length.
_RATE, _DAMPING, _TYPICAL_LOGIT = 0.25, 0.5, 3.0
# A new code starts as the related one. Until it has moved away, the model cannot tell the two directions apart.
_CODE_SHARE, _FIRST_TOKEN_WEIGHT = 12.0, 4.0
_FEWEST_VALIDATED, _TOKENS_PER_VALIDATED = 24, 1024


@dataclass(frozen=True)
class PairBatch:
    examples: Sequence[Example]

    @property
    def count(self) -> int:
        return sum(len(one.labels) - one.forced for one in self.examples)

    @property
    def size(self) -> float:
        return sum(one.bytes for one in self.examples) * math.log(2)


class TranslatorStudent(TaskStudent):
    adapter: Translator

    def outputs(self, batch: PairBatch, depths: Collection[int] = ()) -> Tensor:  # type: ignore[override]
        with self.runtime.autocast():
            return self.adapter.nats(batch.examples)


class Likelihood(Loss):
    def __call__(self, student: Tensor, teacher: None, batch: PairBatch) -> Tensor:
        return student.sum()


class FirstToken(Loss):
    """Where no code is forced, the first token settles the language, and is nearly all that teaches the prompt."""

    def __call__(self, student: Tensor, teacher: None, batch: PairBatch) -> Tensor:
        return student[:, 0].sum()


class LanguageDelta(TaskDelta):
    """A new script's tokens have no pieces to be known by, so the shared map goes by their first embeddings."""

    def __init__(self, context: TrainingContext, new_shares: np.ndarray) -> None:
        is_code = (context.pair.shared < 0) & ~context.pair.new
        super().__init__(context, np.where(is_code, _CODE_SHARE, new_shares))
        rows = context.source_stored().head
        self.damping = _DAMPING * _TYPICAL_LOGIT / float(rows[:: len(rows) // 256 + 1].float().norm(dim=1).median())

    def groups(self, rate: float) -> list[ParamGroup]:
        own = self.input.groups(_RATE * rate, self.damping)
        return own + ([] if self.head is self.input else self.head.groups(rate, self.damping))

    def describe(self, describer: TokenDescriber, ids: np.ndarray, source: Tensor, start: Tensor) -> Features:
        shared = torch.from_numpy(_SHARED_FEATURE * describer.pair.new[ids]).float()[:, None]
        return Features(ids, [standardized(start[ids].float())], [shared])


def recipe(context: TrainingContext) -> Recipe:
    spec, settings, languages = context.spec, context.settings, Languages.load(context.spec.tokens)
    assert languages
    translator, tables = Translator(context.model, context.pair.target), read_json(spec.tokens / SENTENCES)
    length, draw = settings.sequence_length, np.random.default_rng(spec.seed + spec.earlier_seed)
    budget = spec.windows_in_budget(length) * length

    def examples(own: Sequence[Table]) -> list[Example]:
        ways = ((way, table[way.source], table[way.target]) for table in own for way in languages.within(table))
        return [example for way in ways for example in translator.examples(*way)]

    given = [rows_of(table, budget // _FEWEST_TOKENS_PER_PAIR) for table in tables["given"]]
    share = 1 if not given else spec.retain_share if tables["replayed"] else 0
    taught = _drawn(examples(given), (1 - share) * budget, draw)
    replayed = _drawn(examples(tables["replayed"]), share * budget, draw)
    chosen = [*taught, *replayed]
    windows = packed(np.array([one.tokens for one in chosen]), length, settings.batch_size, draw)

    def batches(numbers: range, own: range) -> PairBatch:
        return PairBatch([chosen[i] for number in own for i in windows[number % len(windows)]])

    shares = _new_shares(context, translator, languages, [*given, *tables["replayed"]])
    embedder = (LanguageDelta if languages.adds else TaskDelta)(context, shares)
    student, losses = TranslatorStudent(translator, embedder, context.runtime), list[Loss]([Likelihood()])
    losses += [FirstToken(weight=_FIRST_TOKEN_WEIGHT)] if languages.adds else []
    rows = max(_FEWEST_VALIDATED, budget // _TOKENS_PER_VALIDATED)
    held = sorted(examples([rows_of(table, rows) for table in tables["validation"]]), key=lambda one: one.tokens)
    validation = [PairBatch(held[i : i + _VALIDATED_AT_ONCE]) for i in range(0, len(held), _VALIDATED_AT_ONCE)]

    def validate() -> Validation:
        return Validation(bits_per_byte=float(mean_losses(student, validation, losses, context.ranks)[0]))

    phases, write = [context.main_phase(embedder, batches, losses, length)], partial(context.write, embedder.fold_into)
    report = {"replayed_tokens": round(share * budget)}
    return Recipe(
        student, phases, length, "bits_per_byte", validate, sum(one.tokens for one in held), write, report=report
    )


def _drawn(examples: Sequence[Example], tokens: float, draw: np.random.Generator) -> Iterator[Example]:
    """Epoch after epoch, until they have so many tokens."""
    while examples and tokens > 0:
        for i in draw.permutation(len(examples)):
            if tokens > 0:
                tokens -= examples[i].tokens
                yield examples[i]


def _new_shares(
    context: TrainingContext, translator: Translator, languages: Languages, tables: Sequence[Table]
) -> np.ndarray:
    def read(framer: Framer, named: Languages) -> list[np.ndarray]:
        ways = [(way, table) for table in tables for way in named.within(table)]
        inputs = (framer.inputs(way, table[way.source]) for way, table in ways)
        return list(chain(*inputs, *(framer.labels(way, table[way.target]) for way, table in ways)))

    before = read(Framer(context.pair.source, translator.limit), languages.for_source())
    return new_shares(context.pair, read(translator.framer, languages), before)
