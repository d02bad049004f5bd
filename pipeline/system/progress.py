"""How long loops report progress without knowing who listens."""

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TypeVar

Item = TypeVar("Item")
Listener = Callable[[str, int, int], None]

listener: ContextVar[Listener] = ContextVar("listener", default=lambda activity, done, total: None)


def track(items: Sequence[Item], activity: str) -> Iterator[Item]:
    """Yield the items, and tell the listener how many are done."""
    report = listener.get()
    for done, item in enumerate(items):
        report(activity, done, len(items))
        yield item
    report(activity, len(items), len(items))
