"""One adapter for each kind of model. `KINDS` in hub/model_config.py is their table."""

from pkgutil import resolve_name
from typing import Any

from transformers import PreTrainedModel

from tokengraft.pipeline.checkpoint.architecture import kind_name
from tokengraft.pipeline.hub.model_config import KINDS


def adapter_class(model: PreTrainedModel) -> Any:
    return resolve_name(f"{__name__}.{KINDS[str(kind_name(model))].adapter}")
