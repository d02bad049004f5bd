"""This process's memory: how much it may use, giving it back, and what one step keeps there for the next."""

import ctypes
import gc
import os
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

_CGROUPS, _MEMBERSHIPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
Value = TypeVar("Value")
_shelves: ContextVar[dict[str, dict[Hashable, Any]] | None] = ContextVar("shelves", default=None)


def memory_limit() -> int:
    """The machine's, or the least that a container or a cluster's job allows."""
    import psutil  # here, since `status` imports this file and is to be quick

    limits = [psutil.virtual_memory().total]
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        name = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controllers)
        own = Path(group.lstrip("/"))
        for path in (_CGROUPS / controllers / one / name for one in (own, *own.parents)) if name else ():
            if os.access(path, os.R_OK) and (limit := path.read_text().strip()).isdigit():
                limits.append(int(limit))
    return min(limits)


def free_host_memory() -> int:
    import psutil

    return min(psutil.virtual_memory().available, memory_limit() - psutil.Process().memory_info().rss)


def give_back_memory(cycles: bool = False) -> None:
    """glibc keeps what is freed until it is asked. A model is full of reference `cycles`, which are slow to find."""
    if cycles:
        gc.collect()
    with suppress(AttributeError):  # another C library
        if sys.platform == "linux":
            ctypes.CDLL(None).malloc_trim(0)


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
