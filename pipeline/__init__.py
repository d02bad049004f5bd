"""The science, as plain functions. The public names are `transplant` and `InputError`; the rest may change."""

from typing import TYPE_CHECKING, Any

from tokengraft.pipeline.system.errors import InputError

if TYPE_CHECKING:
    from tokengraft.pipeline.api import transplant

__all__ = ["InputError", "transplant"]


def __getattr__(name: str) -> Any:
    # Lazy, so that planning a run does not import torch.
    if name == "transplant":
        from tokengraft.pipeline.api import transplant

        return transplant
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
