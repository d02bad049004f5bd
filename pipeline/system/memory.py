"""This process's memory: how much it may use, and giving back what it no longer does."""

import ctypes
import gc
import os
import sys
from contextlib import suppress
from pathlib import Path

_CGROUPS, _MEMBERSHIPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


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
