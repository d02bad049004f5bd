"""Which models must keep one matrix for the embedding and the head. Planning imports this, so it needs no torch."""

import re

from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.json_files import Json

# As vLLM 0.36 and llama.cpp 9222 have them. Each of Cohere's and LFM2's variants has a name that begins so.
_ALWAYS_TIED = re.compile(r"cohere.*|lfm2.*|gemma2?|zamba2")


def is_served_tied(config: Json) -> bool:
    """Whether vLLM or llama.cpp would predict with this model's embedding even if it had a head, and not say so."""
    return bool(_ALWAYS_TIED.fullmatch(str((config.get("text_config") or config).get("model_type"))))


def check_read_only(config: Json, is_causal: bool) -> None:
    if not is_causal:
        raise InputError("tokenizer.read_only is for a causal model, which writes text; remove it.")
    if is_served_tied(config):
        raise InputError(
            f"Engines write with a {config['model_type']} model's input rows, so none of its tokens can be only read; "
            "remove tokenizer.read_only."
        )
