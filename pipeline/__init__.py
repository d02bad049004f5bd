"""The science, as plain functions. The public names are those of `__all__`; the rest may change."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tokengraft.pipeline.system.errors import InputError

if TYPE_CHECKING:
    from tokengraft.pipeline.api import transplant
    from tokengraft.pipeline.experimental.completion import complete, next_byte_probabilities
    from tokengraft.pipeline.experimental.dynamic import DynamicTokenizer

__all__ = ["DynamicTokenizer", "InputError", "complete", "next_byte_probabilities", "transplant"]
_HOMES = {
    "DynamicTokenizer": "experimental.dynamic",
    "complete": "experimental.completion",
    "next_byte_probabilities": "experimental.completion",
    "transplant": "api",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that planning a run does not import torch.
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
