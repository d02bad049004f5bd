"""What this machine has."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import psutil

from tokengraft.pipeline.system.hardware import gpu_memories


@dataclass(frozen=True)
class Machine:
    """In bytes."""

    memory: float
    gpus: tuple[float, ...]
    disk: float

    @classmethod
    def here(cls, device: str, outputs: Path) -> "Machine":
        existing = next(folder for folder in (outputs.absolute(), *outputs.absolute().parents) if folder.exists())
        return cls(_memory_limit(), gpu_memories(device), shutil.disk_usage(existing).free)


def _memory_limit() -> float:
    """The machine's memory, or its container's share."""
    limits = [psutil.virtual_memory().total]
    for path in (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if os.access(path, os.R_OK) and (limit := path.read_text().strip()).isdigit():
            limits.append(int(limit))
    return min(limits)
