"""One call of `run` or `rerun`: its options, and how it shows its progress."""

import logging
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

from tokengraft.pipeline.system.errors import InputError
from tokengraft.tasks.step import Step, check_stage


@dataclass(frozen=True)
class Invocation:
    until: str | None = None
    force: Sequence[str] = ()
    dry_run: bool = False
    workers: int = 1
    scheduler: str | None = None
    show_step: Callable[[str, Step], AbstractContextManager[None]] = lambda run, step: nullcontext()
    """Is entered while a step is built for the run of this name."""
    log: Callable[[int, str], None] = logging.getLogger(__name__).log
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:8])
    began: float = field(default_factory=time.time)
    stopping: threading.Event = field(default_factory=threading.Event)

    def __post_init__(self) -> None:
        for stage in (*self.force, *filter(None, [self.until])):
            check_stage(stage)
        if self.workers < 1:
            raise InputError(f"workers is {self.workers}; set it to 1 or more.")
