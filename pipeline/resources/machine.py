"""What this machine has."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from tokengraft.pipeline.system.hardware import gpu_memories
from tokengraft.pipeline.system.memory import memory_limit


@dataclass(frozen=True)
class Machine:
    """In bytes."""

    memory: float
    gpus: tuple[float, ...]
    disk: float
    speed: float = 0
    """Multiply-adds a second on one device; 0 if that was not measured."""

    @classmethod
    def here(cls, device: str, outputs: Path, speed: float = 0) -> "Machine":
        existing = next(folder for folder in (outputs.absolute(), *outputs.absolute().parents) if folder.exists())
        return cls(memory_limit(), gpu_memories(device), shutil.disk_usage(existing).free, speed)
