"""What one token costs a model, in multiply-adds. Planning imports this, so it must stay free of torch."""

from dataclasses import dataclass
from typing import Self

from tokengraft.pipeline.system.files import Json


@dataclass(frozen=True)
class ModelCost:
    """A weight costs one multiply-add for each token that passes it. Attention over the context is left out."""

    backbone: float
    """Its weights."""
    width: int
    """The LM head's weights for each token of the vocabulary."""

    @classmethod
    def of(cls, config: Json) -> Self:
        """From a config.json alone, by the usual estimate of a transformer's size."""
        config = config | (config.get("text_config") or {})

        def first(*keys: str, default: int) -> int:
            return next((config[key] for key in keys if isinstance(config.get(key), int)), default)

        width = first("hidden_size", "n_embd", "d_model", "dim", default=768)
        layers = first("num_hidden_layers", "n_layer", "n_layers", "num_layers", default=12)
        return cls(12 * layers * width**2, width)

    def prefill(self) -> float:
        """A prompt's token, for which an engine computes no logits."""
        return self.backbone

    def decode(self, vocab_size: int) -> float:
        """A token that is generated, scored or trained on, with logits over so many tokens."""
        return self.backbone + self.width * vocab_size
