"""The inputs and the result that every mode shares, and growing a BPE as the settings ask."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tokengraft.pipeline.config.tokenizer import TokenizerSettings
from tokengraft.pipeline.corpus.folder import CorpusSample
from tokengraft.pipeline.hub.cost import ModelCost
from tokengraft.pipeline.hub.model_config import LANGUAGE_MODELS
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.teacher.passages import Surprisal
from tokengraft.pipeline.tokenizer.grow import (
    Pricing,
    grow_by_price,
    grow_to_knee,
    grow_within_words,
    in_random_chunks,
)
from tokengraft.pipeline.tokenizer.mixture import Mixture, count_tokens
from tokengraft.pipeline.tokenizer.pretokenizers import across_words
from tokengraft.pipeline.vocab.editing import with_pretokenizer
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

# An extension of automatic size stays where `check` passes; docs/tokenizers.md has the measurements. Its expected loss
# leaves room under the limit of 10% for the estimate's error. Its saving is bounded too, because words inside merged
# tokens are copied worse even where bits per byte do not show it.
_AUTOMATIC_LOSS = 0.08
_AUTOMATIC_LOSS_OF_A_BASE_MODEL = 0.09
"""Its training wins more back, with more prose and a freer head."""
_ENOUGH_SAVING, _ENOUGH_SAVING_FOR_A_TASK = 0.19, 0.15


@dataclass(frozen=True)
class Request:
    source: Vocabulary
    texts: CorpusSample
    settings: TokenizerSettings
    model_config: Json = field(default_factory=dict)
    retain_share: float = 0.0
    for_gguf: bool = False
    seed: int = 0
    surprisal: Surprisal | None = None
    """Without it, merges go by frequency."""
    kind: str = "causal"
    prompts: Sequence[str] = ()
    """What the model puts before its inputs."""
    terms: Sequence[str] = ()

    @property
    def cost(self) -> ModelCost:
        return ModelCost.of(self.model_config)

    @property
    def is_sized_to_pass(self) -> bool:
        settings = self.settings
        return settings.mode == "extend" and settings.size is None and settings.max_loss is None

    @property
    def enough_tokens(self) -> float:
        """How short the validation text need get."""
        saved = _ENOUGH_SAVING if self.kind in LANGUAGE_MODELS else _ENOUGH_SAVING_FOR_A_TASK
        return (1 - saved) * count_tokens(self.source, self.texts.validation) if self.is_sized_to_pass else 0

    @property
    def mixture(self) -> Mixture:
        languages = [language.train for language in self.texts.languages.values() if language.train]
        voters = languages if self.settings.parity and languages else [self.texts.train]
        retain = self.texts.retain if self.retain_share else ()
        # A bare space is how the source begins a number. Prose seldom shows that, so a new token that began with one
        # would take its place, and the model would write a word where it meant to copy a figure.
        alone = [b" "] if self.is_sized_to_pass and self.kind == "causal" else []
        return Mixture(voters, retain, self.texts.validation, self.retain_share, self.source.index, never_first=alone)


@dataclass(frozen=True)
class Built:
    target: Vocabulary
    curve: Json | None = None
    """Only where the size was automatic."""
    details: Json = field(default_factory=dict)
    """The mode's own part of the report."""
    trade: Json | None = None
    """Only where merges were priced."""


def requested_size(base: Vocabulary, request: Request) -> tuple[int, Json | None]:
    """The size asked for; or the automatic size of a word-level BPE, with its curve."""
    if request.settings.size is not None:
        return request.settings.size, None
    curve = grow_to_knee(base, request.mixture, request.cost, enough=request.enough_tokens)[1]
    return curve["chosen"], curve


def grow_as_requested(base: Vocabulary, request: Request) -> Built:
    settings, mixture = request.settings, request.mixture
    automatic = _AUTOMATIC_LOSS if request.source.is_chat else _AUTOMATIC_LOSS_OF_A_BASE_MODEL
    budget = automatic if request.is_sized_to_pass else settings.max_loss
    pricing = Pricing(request.source, request.surprisal, budget) if request.surprisal else None
    if settings.size is None and not (settings.supertokens or pricing):
        return Built(*grow_to_knee(base, mixture, request.cost, enough=request.enough_tokens))
    size, curve = requested_size(base, request)
    spent = 0.0
    if settings.supertokens:
        loose = across_words(request.source, base.definition["pre_tokenizer"])
        if settings.supertokens == "chunks":
            mixture = in_random_chunks(mixture, request.seed)
        else:
            words = grow_within_words(base, mixture, size, pricing)
            base, spent = words.target, words.loss
        base = with_pretokenizer(base, loose)
    priced = grow_by_price(base, mixture, size, pricing, spent)
    return Built(priced.target, curve, trade=priced.trade)
