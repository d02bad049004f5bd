"""What a config.json says a model is. Planning imports this, so it must stay free of torch."""

import re
from typing import Literal

from tokengraft.pipeline.system.json_files import Json

Kind = Literal["causal", "masked"]

_ENCODERS = {"albert", "bert", "camembert", "distilbert", "electra", "modernbert", "roberta", "xlm-roberta"}


def model_kind(config: Json) -> Kind | None:
    """None for a model without a language-model head."""
    classes = " ".join(config.get("architectures") or [])
    is_encoder = config.get("model_type") in _ENCODERS and not config.get("is_decoder")
    if "ForMaskedLM" in classes or (is_encoder and (not classes or "ForPreTraining" in classes)):
        return "masked"
    return "causal" if not classes or re.search("CausalLM|LMHeadModel|ConditionalGeneration", classes) else None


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
