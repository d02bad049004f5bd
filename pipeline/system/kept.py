"""What one step of a run leaves in memory for the next, so that it is not loaded again."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from tokengraft.pipeline.system.memory import give_back_memory

Value = TypeVar("Value")
_shelves: ContextVar[dict[str, dict[Hashable, Any]] | None] = ContextVar("shelves", default=None)


@contextmanager
def keeping() -> Iterator[None]:
    """Outside this, nothing is kept."""
    token = _shelves.set({})
    try:
        yield
    finally:
        _shelves.reset(token)


def kept(kind: str, key: Hashable, make: Callable[[], Value], most: int = 1) -> Value:
    """The oldest of its kind goes before another is made, so that both are never in memory."""
    if (shelves := _shelves.get()) is None:
        return make()
    shelf = shelves.setdefault(kind, {})
    if key not in shelf:
        drop(kind, most - 1)
        shelf[key] = make()
    shelf[key] = shelf.pop(key)
    return shelf[key]


def drop(kind: str, but: int = 0) -> None:
    """All but the newest."""
    shelf = (_shelves.get() or {}).get(kind, {})
    if gone := list(shelf)[: max(0, len(shelf) - but)]:
        for key in gone:
            del shelf[key]
        give_back_memory(cycles=kind == "model")
