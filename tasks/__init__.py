"""The cached pipeline. The public names are `run`, `StageFailed` and the Luigi task `Transplant`."""

from typing import TYPE_CHECKING, Any

from tokengraft.tasks.api import StageFailed, run

if TYPE_CHECKING:
    from tokengraft.tasks.transplant import Transplant

__all__ = ["StageFailed", "Transplant", "run"]


def __getattr__(name: str) -> Any:
    # Lazy, so that `status` and a cached run do not import Luigi.
    if name == "Transplant":
        from tokengraft.tasks.transplant import Transplant

        return Transplant
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
