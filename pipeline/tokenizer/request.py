"""What every mode is given, which texts have a say in its new tokens, and what it gives back."""

import bz2
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypedDict

import numpy as np

from tokengraft.pipeline.config.tokenizer import TokenizerSettings
from tokengraft.pipeline.corpus.folder import CorpusSample, Language
from tokengraft.pipeline.hub.model_config import LANGUAGE_MODELS, folder_kind, prompts_of
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json, read_json
from tokengraft.pipeline.teacher.passages import Surprisal
from tokengraft.pipeline.tokenizer.statistics import size_in_bytes, unknown_share, within_budget
from tokengraft.pipeline.vocab.files import load_vocabulary
from tokengraft.pipeline.vocab.languages import Languages
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_MOST_HELD_OUT_BYTES = 2_000_000
_MOST_UNKNOWN, _UNKNOWN_SAMPLE_BYTES = 0.05, 200_000
_CONTENT_SAMPLE_BYTES = 400_000
_LOTS = 16


@dataclass(frozen=True)
class Request:
    source: Vocabulary
    texts: CorpusSample
    settings: TokenizerSettings
    model_config: Json = field(default_factory=dict)
    kind: str = "causal"
    prompts: Sequence[str] = ()
    """What the model puts before its inputs."""
    retain_share: float = 0.0
    for_gguf: bool = False
    seed: int = 0
    surprisal: Surprisal | None = None
    """Without it, merges go by frequency."""
    terms: Sequence[str] = ()
    loss_scale: float = 1.0
    """What a training of this model lost, over what was estimated."""
    languages: Languages | None = None
    """Of a translation model."""
    folder: Path | None = None
    """With the model's config."""
    may_untie: bool = True

    @classmethod
    def of(cls, folder: Path, texts: CorpusSample, settings: TokenizerSettings, seed: int = 0, **fields: Any) -> Self:
        """For the model in a folder, with the texts sampled to `settings.sample_mb`."""
        model = read_json(folder / "config.json"), folder_kind(folder) or "causal", prompts_of(folder)
        sample = sample_texts(texts, settings.sample_mb * 1e6, seed)
        return cls(load_vocabulary(folder), sample, settings, *model, seed=seed, folder=folder, **fields)

    @property
    def is_sized_to_pass(self) -> bool:
        """Whether it is an extension that is given neither a size nor a budget. A new language has nothing to lose."""
        if self.languages and self.languages.adds:
            return False
        return self.settings.mode == "extend" and self.settings.size is None and self.settings.max_loss is None

    @property
    def mixture(self) -> "Mixture":
        languages = [language.train for language in self.texts.languages.values() if language.train]
        voters = languages if self.settings.parity and languages else [self.texts.train]
        retain = self.texts.retain if self.retain_share else ()
        # A bare space is how the source begins a number. Prose seldom shows that, so a new token that began with one
        # would take its place, and the model would generate a word where it meant to copy a figure.
        alone = [b" "] if (self.is_sized_to_pass or self.settings.plans_for_speed) and self.kind == "causal" else []
        mixture = Mixture(
            voters, retain, self.texts.validation, self.retain_share, self.source.index, never_first=alone
        )
        return replace(mixture, unmerged=self.texts.retain) if self.languages else mixture

    def check_teachable(self) -> None:
        """A language model learns from the text itself. Any other has only its source's outputs to go by."""
        if self.kind in LANGUAGE_MODELS or (unknown := self.source.unknown) is None:
            return
        share = unknown_share(self.source, within_budget(self.texts.train, _UNKNOWN_SAMPLE_BYTES))
        if share > _MOST_UNKNOWN:
            raise InputError(
                f"This model reads {share:.0%} of the text as {self.source.names[unknown]}, and a new tokenizer cannot "
                "mend that: a model of this kind is taught by its source's outputs, and the source never sees those "
                "characters. Start from a model that reads them, such as mT5 for T5 or XLM-R for BERT. Or set "
                "tokenizer.mode to extend and train.tokens to 0, which gives it the tokens, and fine-tune the export "
                "on labelled text of your own."
            )


@dataclass(frozen=True)
class Mixture:
    """Groups of text: the voters, then the retained text, then the held-out text, which is only measured."""

    voters: Sequence[Sequence[str]]
    """The texts that choose merges: the training text as one, or for parity each language's."""
    retain: Sequence[str] = ()
    held_out: Sequence[str] = ()
    retain_share: float = 0.0
    known: Container[bytes] = ()
    """The source's tokens."""
    cut: Callable[[Sequence[str]], Sequence[str]] = list
    """Makes of documents the texts that are learned from."""
    never_first: Container[bytes] = ()
    """Tokens with which no merge may begin."""
    unmerged: Sequence[str] = ()
    """Text whose neighbouring tokens no merge may join, so that it is cut as before."""

    def lots(self) -> list[list[Sequence[str]]]:
        """Each group that is learned from, dealt into lots. A document's copies fall together, so a string that is in
        some number of lots is in at least as many documents."""
        numbers: dict[str, int] = {}
        groups: list[list[Sequence[str]]] = []
        for texts in (*self.voters, self.retain):
            lots: list[list[str]] = [[] for _ in range(_LOTS)]
            for text in texts:
                lots[numbers.setdefault(text, len(numbers)) % _LOTS].append(text)
            groups.append(list(map(self.cut, lots)))
        return groups

    def retain_weights(self) -> list[float]:
        """For each voter, what one retained byte must count for if retained text is to have its share."""
        odds = self.retain_share / (1 - self.retain_share) / max(1, size_in_bytes(self.retain))
        return [odds * size_in_bytes(texts) for texts in self.voters]

    def retained_vote(self, token: bytes, count: float, weight: float) -> float:
        """A small retained text, scaled up by `weight`, would make tokens of its accidents. So only repeats are scaled,
        and only of the source's tokens, which keep their trained embeddings, or of parts of characters."""
        if weight <= 1 or not count:
            return weight * count
        is_partial = "\ufffd" in token.decode(errors="replace")
        return 1 + weight * (count - 1) if is_partial or token in self.known else count

    def compressed_sizes(self) -> np.ndarray:
        """How much each voter's text says, as its compressed size, which varies far less by script than bytes do."""
        if len(self.voters) == 1:
            return np.ones(1)
        # Longer samples and repeated documents compress better, so the samples are of one size and have no repeats.
        distinct = [list(dict.fromkeys(texts)) for texts in self.voters]
        size = min(_CONTENT_SAMPLE_BYTES, *map(size_in_bytes, distinct))
        samples = ["\n".join(within_budget(texts, size)).encode() + b"\n" for texts in distinct]
        rates = np.array([len(bz2.compress(sample)) / len(sample) for sample in samples])
        return rates * [size_in_bytes(texts) for texts in self.voters]


class SizePoint(TypedDict):
    vocab_size: int
    bytes_per_token: float
    relative_cost: float
    examples: int | None
    """How often the newest tokens occur in the training text."""


class SizeCurve(TypedDict):
    """The sizes that `vocab_size: auto` measured, as curve.json holds them."""

    chosen: int
    fewest_examples: int
    points: list[SizePoint]


class TradePoint(TypedDict):
    vocab_size: int
    saved: float
    loss: float
    """The rise in bits per byte that is expected."""


class PlanPoint(TradePoint):
    """Speeds are expected bytes a second, over the source's."""

    dropped: int
    written: int
    read_only: int
    tied: bool
    prefill: float
    decode: float
    speed: float
    retained_loss: float


class Trade(TypedDict):
    """The least loss that was found for each saving, as trade.json holds it."""

    points: list[TradePoint]
    chosen: TradePoint
    max_loss: float | None


@dataclass(frozen=True)
class Built:
    target: Vocabulary
    curve: SizeCurve | None = None
    """Only where the size was automatic."""
    trade: Trade | None = None
    """Only where merges were chosen by their cost."""
    details: Json = field(default_factory=dict)
    """The mode's own part of the report."""


def sample_texts(texts: CorpusSample, budget: float, seed: int) -> CorpusSample:
    """The texts within a budget of bytes, which the languages share equally."""

    def held_out(documents: Sequence[str]) -> Sequence[str]:
        return within_budget(documents, _MOST_HELD_OUT_BYTES)

    each = budget / max(1, len(texts.languages))
    languages = {
        name: Language(within_budget(own.train, each, seed), held_out(own.validation), own.weight)
        for name, own in texts.languages.items()
    }
    return replace(
        texts,
        train=within_budget(texts.train, budget, seed),
        validation=held_out(texts.validation or texts.train),
        retain=within_budget(texts.retain, budget / 4, seed),
        retain_validation=held_out(texts.retain_validation),
        languages=languages,
        is_sampled=texts.is_sampled or size_in_bytes(texts.train) > budget,
    )
