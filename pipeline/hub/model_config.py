"""What a config.json says a model is. Planning imports this, so it must stay free of torch."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from tokengraft.pipeline.system.json_files import Json

_ENCODERS = {"albert", "bert", "camembert", "distilbert", "electra", "modernbert", "roberta", "xlm-roberta"}


@dataclass(frozen=True)
class KindEntry:
    recognizes: Callable[[str, Json], bool]
    """Given the names of the config's `architectures`, and the config."""
    auto_class: str
    """The one in transformers that loads it."""
    task: str
    """Its `pipeline_tag` on the Hub."""


def _is_masked(classes: str, config: Json) -> bool:
    is_encoder = config.get("model_type") in _ENCODERS and not config.get("is_decoder")
    return "ForMaskedLM" in classes or (is_encoder and (not classes or "ForPreTraining" in classes))


def _is_causal(classes: str, config: Json) -> bool:
    return not classes or bool(re.search("CausalLM|LMHeadModel|ConditionalGeneration", classes))


KINDS = {
    "masked": KindEntry(_is_masked, "AutoModelForMaskedLM", "fill-mask"),
    "causal": KindEntry(_is_causal, "AutoModelForCausalLM", "text-generation"),
}
"""The first that recognizes a config wins. Kind NAME is `KIND` in model/kinds/NAME.py."""


def model_kind(config: Json) -> str | None:
    """None for a model without a language-model head."""
    classes = " ".join(config.get("architectures") or [])
    return next((name for name, entry in KINDS.items() if entry.recognizes(classes, config)), None)


def kind_entry(config: Json) -> KindEntry:
    return KINDS[model_kind(config) or "causal"]


def is_bf16(config: Json) -> bool:
    return "bfloat16" in (config.get("dtype"), config.get("torch_dtype"))


def config_problem(config: Json) -> str | None:
    """Why no transplant is possible, as the end of a sentence about the model."""
    if not config:
        return "has no config.json; name a folder or Hub id that holds a whole model"
    if quantization := config.get("quantization_config") or config.get("quantization"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        return f"is quantized{f' ({method})' if method else ''}; use its unquantized original, and quantize the result"
    if config.get("is_encoder_decoder"):
        return f"is an encoder-decoder ({config.get('model_type')}); choose a causal or masked language model"
    if model_kind(config) is None:
        return f"is a {config['architectures'][0]}, which has no language-model head; choose a causal or masked one"
    return None
