"""How long loops report progress without knowing who listens."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from itertools import accumulate, pairwise
from typing import TypeVar

Item = TypeVar("Item")
Listener = Callable[..., None]
"""Gets an activity, how many of its items are done and how many there are. Inside `parts` it also gets the share of the
whole step that is done, which alone can tell the time that is left."""

listener: ContextVar[Listener] = ContextVar("listener", default=lambda *state: None)
_span: ContextVar[tuple[float, float] | None] = ContextVar("span", default=None)


def track(items: Sequence[Item], activity: str) -> Iterator[Item]:
    """Yield the items, and tell the listener how many are done."""
    report, span = listener.get(), _span.get()
    for done in range(len(items) + 1):
        share = [span[0] + (span[1] - span[0]) * done / max(1, len(items))] if span else []
        report(activity, done, len(items), *share)
        if done < len(items):
            yield items[done]


def parts(*costs: float, nested: bool = False) -> list[AbstractContextManager[None]]:
    """Divides the work at hand by these costs. Each part is entered in turn, and its loop fills its share.

    Work that is `nested` may be any share of its step, so it is divided only inside a part.
    Work that nobody can foresee is given no cost, and claims no share.
    """
    span, total = _span.get(), sum(costs) or 1
    start, end = span or (0.0, 1.0)
    edges = (start + (end - start) * done / total for done in accumulate(costs, initial=0))
    return [_within(own if own[0] < own[1] and (span or not nested) else None) for own in pairwise(edges)]


@contextmanager
def _within(span: tuple[float, float] | None) -> Iterator[None]:
    earlier = _span.set(span)
    try:
        yield
    finally:
        _span.reset(earlier)
