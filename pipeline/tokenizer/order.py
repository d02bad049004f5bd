"""What every mode is asked for, and what it hands back."""

from dataclasses import dataclass, field

from tokengraft.pipeline.config.tokenizer import TokenizerSettings
from tokengraft.pipeline.corpus.sample import CorpusSample
from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.teacher.passages import Surprisal
from tokengraft.pipeline.tokenizer.grow import grow_to_knee
from tokengraft.pipeline.tokenizer.mixture import Mixture
from tokengraft.pipeline.tokenizer.pretokenizers import across_words
from tokengraft.pipeline.tokenizer.sizing import ModelCost
from tokengraft.pipeline.tokenizer.supertokens import grow_supertokens
from tokengraft.pipeline.tokenizer.trade import Pricing, grow_by_price
from tokengraft.pipeline.vocab.vocabulary import Vocabulary


@dataclass(frozen=True)
class Order:
    source: Vocabulary
    texts: CorpusSample
    settings: TokenizerSettings
    model_config: Json = field(default_factory=dict)
    retain_share: float = 0.0
    for_gguf: bool = False
    seed: int = 0
    surprisal: Surprisal | None = None
    """Without it, merges go by frequency."""

    @property
    def pricing(self) -> Pricing | None:
        return Pricing(self.source, self.surprisal, self.settings.max_loss) if self.surprisal else None

    @property
    def model_type(self) -> str:
        return self.model_config.get("model_type", "")

    @property
    def cost(self) -> ModelCost:
        return ModelCost.of(self.model_config)

    @property
    def mixture(self) -> Mixture:
        return Mixture.of(self.texts, self.retain_share, self.settings.parity, self.source.index)


@dataclass(frozen=True)
class Made:
    target: Vocabulary
    curve: Json | None = None
    """Only where the size was automatic."""
    details: Json = field(default_factory=dict)
    """The mode's own part of the report."""
    trade: Json | None = None
    """Only where merges were priced."""


def ordered_size(base: Vocabulary, order: Order) -> tuple[int, Json | None]:
    """The size asked for; or the automatic size of a word-level BPE, with its curve."""
    if order.settings.size is not None:
        return order.settings.size, None
    curve = grow_to_knee(base, order.mixture, order.cost)[1]
    return curve["chosen"], curve


def grow_as_ordered(base: Vocabulary, order: Order) -> Made:
    method = order.settings.supertoken_method
    if order.settings.size is None and not (method or order.pricing):
        return Made(*grow_to_knee(base, order.mixture, order.cost))
    size, curve = ordered_size(base, order)
    if method:
        loose = across_words(order.source, base.definition["pre_tokenizer"])
        priced = grow_supertokens(base, order.mixture, size, method, loose, order.seed, order.pricing)
    else:
        priced = grow_by_price(base, order.mixture, size, order.pricing)
    return Made(priced.target, curve, trade=priced.trade)
