"""From hidden states to logits, as a model's own forward pass does it."""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

_CAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
# Granite divides its logits by `logits_scaling`, HyperCLOVA X multiplies, and MiniCPM3 applies it before the head.
_LOGITS_SCALING_POWER = {"hyperclovax": 1, "minicpm3": 0}


@dataclass(frozen=True)
class LogitRule:
    """Cohere, Granite and Falcon-H1 scale their logits, and Gemma caps them."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, model: PreTrainedModel) -> "LogitRule":
        config = model.config.get_text_config()

        def factor(name: str) -> float:
            return getattr(config, name, None) or 1.0

        scale = factor("lm_head_multiplier") * factor("output_multiplier")
        scale *= 1.0 if config.model_type == "mpt" else factor("logit_scale")  # MPT's is never applied
        scale *= factor("logits_scaling") ** _LOGITS_SCALING_POWER.get(config.model_type, -1)
        return cls(scale, next((cap for name in _CAPS if (cap := getattr(config, name, None))), None))

    def finish(self, logits: Tensor) -> Tensor:
        """What follows the head's linear layer."""
        if self.scale != 1:
            logits = logits * self.scale
        return torch.tanh(logits / self.cap) * self.cap if self.cap else logits
