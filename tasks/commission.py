"""One command's order for work, and who hears of its progress."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tokengraft.pipeline.system.json_files import Json
from tokengraft.tasks.runs import Run
from tokengraft.tasks.step import Step


class Observer:
    """Hears nothing. The terminal's display overrides these."""

    @contextmanager
    def step(self, run: str, step: Step) -> Iterator[None]:
        yield

    def estimate(self, run: str, estimate: Json) -> None:
        pass

    def refusal(self, run: str, problem: str) -> None:
        pass


@dataclass
class Commission:
    until: str | None = None
    workers: int = 1
    scheduler: str | None = None
    observer: Observer = field(default_factory=Observer)
    invocation: str = field(default_factory=lambda: uuid.uuid4().hex[:8])
    runs: list[Run] = field(default_factory=list)
    """Those that have work to do."""
    began: float = field(default_factory=time.time)
