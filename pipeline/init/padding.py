"""How many rows the new embedding has."""

import logging
import math
from pathlib import Path

from tokengraft.pipeline.config.init import InitSettings
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.json_files import read_json

log = logging.getLogger(__name__)


def embedding_rows(tokens: int, settings: InitSettings, adopted: Path | None = None) -> int:
    """An adopted model's padded size is kept, since a draft model's logits must be as wide as its target's."""
    if settings.embedding_rows is not None and settings.embedding_rows < tokens:
        raise InputError(
            f"init.embedding_rows is {settings.embedding_rows}, but the tokenizer has {tokens} tokens; raise it."
        )
    config = read_json(adopted / "config.json") if adopted else {}
    theirs = (config.get("text_config") or config).get("vocab_size", tokens)
    if theirs < tokens:
        log.warning("The adopted model has %d rows for %d tokens, so the result cannot draft for it.", theirs, tokens)
    rows = settings.embedding_rows or max(tokens, theirs)
    return math.ceil(rows / settings.pad_to_multiple) * settings.pad_to_multiple
