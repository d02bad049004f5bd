"""What vLLM needs of a model. It reads the `hf` folder, so there is nothing further to write."""

import logging
from pathlib import Path

from tokengraft.pipeline.checkpoint.architecture import skeleton
from tokengraft.pipeline.checkpoint.layout import read_layout
from tokengraft.pipeline.checkpoint.tying import is_served_tied
from tokengraft.pipeline.config.init import InitSettings
from tokengraft.pipeline.hub.model_config import folder_kind
from tokengraft.pipeline.hub.repository import listed_files
from tokengraft.pipeline.system.errors import InputError

log = logging.getLogger(__name__)

_UNSERVED = {"masked": "fills masks", "spans": "marks answer spans", "seq2seq": "is an encoder-decoder"}


def check_vllm(source: Path, init: InitSettings) -> None:
    if does := _UNSERVED.get(folder_kind(source) or ""):
        raise InputError(f"export names vllm, which does not serve a model that {does}; drop vllm from export.")
    if problem := ignored_head(source):
        raise InputError(f"export names vllm, but {problem}; choose a tied model, or drop vllm from export.")
    if init.embedding_rows or init.pad_to_multiple > 1:
        log.warning(
            "vLLM ignores suppress_tokens, so it may sample a spare row; "
            "remove init.embedding_rows and init.pad_to_multiple unless this is a draft model."
        )


def ignored_head(folder: Path) -> str | None:
    """Why vLLM would silently predict otherwise than transformers, if it would. It reads weights that are there."""
    model = skeleton(folder)
    head = model.get_output_embeddings()
    if head is None or not is_served_tied(model.config.to_dict()):
        return None
    has_weights = (files := listed_files(folder)) and all(map(Path.exists, files))
    if read_layout(folder).tied if has_weights else head.weight is model.get_input_embeddings().weight:
        return None
    return f"this {model.config.get_text_config().model_type} model has a head of its own, which vLLM would ignore"
